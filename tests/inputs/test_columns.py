"""Input and target columns are matched by name, and a missing column raises an error."""

import numpy as np
import pytest

import hadamard as hd

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")

VALUES = np.random.default_rng(0).normal(size=(8, 4))
TABLE = dict(zip("abuv", VALUES.T, strict=True))


def test_single_input_network_accepts_a_row_or_a_column():
    frame, net = pd.DataFrame(TABLE, index=list("abcdefgh")), hd.Network([1, 1], jit=False)
    net.fit(frame[["a"]], frame["u"], epochs=1)
    expected = net.predict(frame)
    np.testing.assert_array_equal(net.predict(frame.iloc[2]), expected[2:3])
    np.testing.assert_array_equal(net.predict(frame["a"]), expected)


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
def test_targets_are_matched_by_name_even_after_loading(frame_class, tmp_path):
    frame, x, net = frame_class(TABLE), VALUES[:, :2], hd.Network([2, 2], jit=False)
    net.fit(x, frame[["u", "v"]], epochs=1)
    net.save(tmp_path / "net")
    for candidate in (net, hd.load(tmp_path / "net")):
        assert candidate.cost(x, frame[["v", "u"]]) == candidate.cost(x, VALUES[:, 2:])
        assert candidate.cost(x, frame[["a", "b"]]) == candidate.cost(x, VALUES[:, :2])
        with pytest.raises(ValueError, match=r"y lacks columns.*'u'"):
            candidate.cost(x, frame[["v", "a"]])


def test_lazy_frame_is_rejected():
    with pytest.raises(TypeError, match=r"x\.collect\(\)"):
        hd.Network([4, 1]).predict(pl.LazyFrame(TABLE))


def test_rounding_error_in_a_constant_column_is_not_scaled():
    y = np.arange(1.0, 201.0)
    net = hd.Network(jit=False)
    net.fit(np.column_stack([y, 0.1 * y / y]), y, epochs=1)
    assert net.parameters["input_scaling.deviation"][1] == 1
