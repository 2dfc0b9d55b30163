"""Columns whose offset float32 cannot resolve are centered in float64."""

import numpy as np
import pytest

import hadamard as hd

SECONDS = np.arange(0.0, 400, 2)
X = np.c_[np.cos(SECONDS), SECONDS]
Y = np.sin(SECONDS / 80)[:, None]
UNIX_TIME_OFFSET = np.array([0, 1.7e9])


def train_network(network_factory, x, y):
    net = network_factory([2, 8, 1], activation="tanh")
    net.fit(x, y, epochs=3, validation=(x[:9], y[:9]))
    return net


@pytest.mark.parametrize("array_format", ["array", "frame"])
def test_input_offset_does_not_change_results(network_factory, array_format):
    convert = pytest.importorskip("pandas").DataFrame if array_format == "frame" else np.asarray
    x = convert(X + UNIX_TIME_OFFSET)
    net, expected = train_network(network_factory, x, Y), train_network(network_factory, X, Y)
    np.testing.assert_allclose(net.predict(x), expected.predict(X), atol=1e-5)
    np.testing.assert_allclose(net.jacobian(x), expected.jacobian(X), atol=1e-5)
    assert net.step(x, Y) == pytest.approx(expected.step(X, Y), rel=1e-4)
    assert net.parameters["input_scaling.mean"][1] == pytest.approx(1.7e9 + 199, abs=1e-3)


def test_target_offset_is_predicted_in_float64(network_factory):
    y = 20 * Y
    net, expected = train_network(network_factory, X, y + 4e9), train_network(network_factory, X, y)
    np.testing.assert_allclose(net.predict(X) - 4e9, expected.predict(X), atol=1e-3)


def test_offsets_are_preserved_by_load_copy_and_set_parameters(tmp_path):
    x, y = (X + UNIX_TIME_OFFSET).astype(np.int64), Y + 1e8
    net = hd.Network([2, 8, 1], standardize=True, activation="tanh", seed=0)
    net.pretrain(x, epochs=1)
    net.step(x, y)
    net.save(tmp_path / "net")
    assigned = hd.Network([2, 8, 1], standardize=True, activation="tanh")
    assigned.set_parameters(net.parameters)
    assert np.std(net.predict(x)) > 0.01
    for copy in (hd.load(tmp_path / "net"), net.to("numpy"), assigned):
        np.testing.assert_allclose(copy.predict(x), net.predict(x), rtol=0, atol=1e-5)
    assert hd.check_gradients(net, x, y) < 1e-6


def test_fit_many_accepts_networks_with_different_offsets():
    nets = [train_network(hd.Network, X + UNIX_TIME_OFFSET + [0, shift], Y) for shift in (0, 150)]
    expected = [net.to("numpy").fit(X + UNIX_TIME_OFFSET, Y, epochs=1).loss for net in nets]
    histories = hd.fit_many(nets, X + UNIX_TIME_OFFSET, Y, epochs=1)
    np.testing.assert_allclose([history.loss for history in histories], expected, rtol=1e-4)


@pytest.mark.parametrize(("x_offset", "y_offset"), [(0, 0), (1, 0), (1, 1)])
def test_onnx_uses_float64_only_where_float32_cannot_resolve(tmp_path, x_offset, y_offset):
    onnx = pytest.importorskip("onnx")
    reference = pytest.importorskip("onnx.reference")
    x = X + x_offset * UNIX_TIME_OFFSET
    net = train_network(hd.Network, x, Y + y_offset * 1e8)
    net.export_onnx(tmp_path / "net.onnx")
    model = onnx.load(tmp_path / "net.onnx")
    onnx.checker.check_model(model, full_check=True)
    onnx_inputs = {"input": x.astype("float64" if x_offset else "float32")}
    [output] = reference.ReferenceEvaluator(model).run(None, onnx_inputs)
    is_double = model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.DOUBLE
    assert (is_double, output.dtype == np.float64) == (x_offset, y_offset)
    np.testing.assert_allclose(output, net.predict(x), rtol=0, atol=1e-5)


def test_offset_is_detected_for_rare_and_for_small_differences():
    rare_signal = np.where(np.arange(5000) >= 4990, 1.0, 0.0)
    for signal, span in ((rare_signal, 60), (np.linspace(0, 1, 5000), 0.01)):
        net = hd.Network([1, 1], standardize=True, seed=0)
        net.fit(1.7e9 + span * signal, signal, optimizer=hd.SGD(0.5), batch_size=None, epochs=50)
        np.testing.assert_allclose(net.predict(1.7e9 + span * signal)[:, 0], signal, atol=1e-3)


def test_fit_many_chooses_offsets_from_the_rows_of_its_networks():
    signal = np.linspace(0, 1, 100)
    x = 1.7e9 + np.concatenate([60 * signal, 3e7 * signal, 3e7 + 60 * signal])
    y, windows = np.tile(signal, 3), [slice(start, start + 100) for start in (0, 100, 200)]
    options = {"optimizer": hd.SGD(0.5), "batch_size": None, "epochs": 50}
    nets = [hd.Network([1, 1], standardize=True, seed=0) for _ in range(4)]
    hd.fit_many(nets[:2], x, y, rows=windows[:2], **options)
    for net, window in zip(nets, windows[:2], strict=False):
        np.testing.assert_allclose(net.predict(x[window])[:, 0], signal, atol=1e-3)
    for pair in (nets[2:], [nets[0], nets[2]]):
        with pytest.raises(ValueError, match=r"Column 0 of x .* for nets\[1\]"):
            hd.fit_many(pair, x, y, rows=windows[::2], **options)


def test_constant_target_beyond_float32_precision_is_exact():
    net, x = hd.Network([1, 4, 1], standardize=True, seed=0), np.linspace(0, 1, 30)
    net.fit(x, np.full(30, 1700000001.0), epochs=2)
    assert set(net.predict(x).flat) == {1700000001.0}
