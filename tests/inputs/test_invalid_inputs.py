"""Invalid or ambiguous input raises an error that names the cause, and changes no state."""

import numpy as np
import pytest

import hadamard as hd
from hadamard.utils.system import get_memory_limit
from tests.helpers import collect_state, generate_classification_data

X, Y = generate_classification_data(8)


def inject_value(array, value, dtype=np.float64):
    array = array.astype(dtype)
    array[(5, 2)[: array.ndim]] = value
    return array


def create_frame(module, last_column):
    return pytest.importorskip(module).DataFrame({"a": X[:, 0], "b": X[:, 1], "c": last_column})


COLUMN_WITH_NULL = [1, 1, 1, 1, 1, None, 1, 1]
INVALID_X = {
    "nan": (lambda: inject_value(X, np.nan, np.float32), "x contains NaN at row 5, column 2"),
    "infinity": (lambda: inject_value(X, -np.inf, np.float16), "infinity at row 5, column 2"),
    "too large": (lambda: inject_value(X, 1e39), "row 5, column 2, which is too large for float32"),
    "huge integer": (lambda: inject_value(X, 10**400, object), "too large"),
    "none": (lambda: inject_value(X, None, object).tolist(), "None at row 5, column 2"),
    "masked": (lambda: np.ma.masked_less(X, 0), "masked"),
    "masked rows": (lambda: list(np.ma.masked_less(X, 0)), "masked"),
    "sparse tensor": (lambda: pytest.importorskip("torch").tensor(X).to_sparse(), "sparse"),
    "text": (lambda: X.astype(str), "text"),
    "StringDType": (lambda: X.astype(np.dtypes.StringDType()), "text"),
    "text in objects": (lambda: inject_value(X, "1.5", object), "text: '1.5' at row 5, column 2"),
    "complex": (lambda: X.astype(complex), "complex"),
    "complex in objects": (lambda: inject_value(X, np.complex64(1), object), "complex"),
    "dates": (lambda: np.zeros((8, 3), "datetime64[s]"), "dates"),
    "records": (lambda: np.zeros(8, "f4,f4,f4"), "records"),
    "ragged": (lambda: [[1, 2, 3], [1, 2]], "rows differ in length"),
    "generator": (lambda: (row for row in X), "must be an array"),
    "no rows": (lambda: X[:0], "no rows"),
    "empty list": (list, "no rows"),
    "images": (lambda: np.zeros((8, 3, 1)), "Flatten"),
    "transposed": (lambda: X.T, "transposed"),
    "narrow": (lambda: X[:, :2], "2 columns, but the network has 3 inputs"),
    "pandas null": (
        lambda: create_frame("pandas", COLUMN_WITH_NULL).convert_dtypes(),
        "column 'c' contains NaN at row 5",
    ),
    "polars null": (
        lambda: create_frame("polars", COLUMN_WITH_NULL),
        "column 'c' contains NaN at row 5",
    ),
    "pandas text": (lambda: create_frame("pandas", ["red"] * 8), "column 'c' contains text"),
    "polars text": (lambda: create_frame("polars", ["red"] * 8), "column 'c' contains text"),
    "pandas lists": (
        lambda: create_frame("pandas", [[1, 2]] * 8),
        "column 'c' contains a sequence",
    ),
    "polars lists": (
        lambda: create_frame("polars", [[1, 2]] * 8),
        "column 'c' contains a sequence",
    ),
    "repeated name": (lambda: create_frame("pandas", Y)[["a", "a", "b"]], "more than one column"),
    "empty frame": (lambda: create_frame("pandas", Y)[:0], "no rows"),
    "jax nan": (
        lambda: pytest.importorskip("jax.numpy").asarray(inject_value(X, np.nan)),
        "row 5, column 2",
    ),
}
INVALID_Y = {
    "short": (lambda: Y[:7], "x has 8 rows, but y has 7"),
    "empty": (list, "x has 8 rows, but y has 0"),
    "missing": (lambda: None, "y must be an array"),
    "nan": (lambda: inject_value(Y, np.nan), "y contains NaN at row 5"),
    "class too high": (lambda: inject_value(Y, 3, int), "class 3 at row 5.*classes 0 to 2"),
    "negative class": (lambda: inject_value(Y, -1, np.int8), "class -1 at row 5"),
    "negative wide class": (
        lambda: inject_value(Y, -(2**32), np.int64),
        "class -4294967296 at row 5",
    ),
    "class that wraps": (lambda: inject_value(Y, 2**32, np.uint64), "class 4294967296 at row 5"),
    "jax class": (
        lambda: pytest.importorskip("jax.numpy").asarray(inject_value(Y, 3, np.int32)),
        "class 3 at row 5",
    ),
    "fraction": (lambda: inject_value(Y, 0.5), "0.5 at row 5.*integer class indices"),
    "text": (lambda: Y.astype(str), "y contains text"),
    "masked": (lambda: np.ma.masked_equal(Y, 0), "masked"),
    "two columns": (lambda: np.zeros((8, 2)), "2 columns, but the network has 3 outputs"),
    "three axes": (lambda: np.zeros((8, 3, 1)), r"shape \(8, 3, 1\)"),
    "not probabilities": (lambda: inject_value(np.eye(3)[Y], 2), "2 at row 5, column 2"),
}


def assert_rejected(net, x, y, message, *calls):
    initial_state = collect_state(net)
    for call in (net.fit, net.step, net.cost, net.gradients, *calls):
        with pytest.raises((ValueError, TypeError), match=message):
            call(x, y)
    assert collect_state(net) == initial_state


@pytest.mark.parametrize("case", INVALID_X)
def test_invalid_x(network_factory, case):
    create_data, message = INVALID_X[case]
    net = network_factory([3, 3], loss="cross_entropy", standardize=True)
    assert_rejected(net, create_data(), Y, message, lambda x, _: net.predict(x))


@pytest.mark.parametrize("case", INVALID_Y)
def test_invalid_y(network_factory, case):
    create_data, message = INVALID_Y[case]
    assert_rejected(
        network_factory([3, 3], loss="cross_entropy", standardize=True), X, create_data(), message
    )


@pytest.mark.parametrize(
    ("loss", "outputs", "message"),
    [
        ("poisson", 1, "counts, which are at least 0"),
        ("binary_cross_entropy", 1, "targets from 0 to 1"),
        ("huber", 3, "1 columns, but the network has 3 outputs"),
    ],
)
def test_targets_that_are_invalid_for_the_loss(loss, outputs, message):
    assert_rejected(hd.Network([3, outputs], loss=loss), X, Y - 1, message)


def test_nan_is_located_in_a_later_block():
    x = np.zeros((100_000, 3), np.float32)
    x[99_998, 1] = np.nan
    with pytest.raises(ValueError, match="row 99998, column 1"):
        hd.Network([3, 1]).predict(x)


def test_unflattened_image_is_rejected():
    with pytest.raises(ValueError, match="flatten"):
        hd.Network([784, 10]).predict(np.zeros((28, 28)))


def test_invalid_data_does_not_set_the_widths():
    net = hd.Network(jit=False)
    for y in (Y, Y.astype(object)):
        with pytest.raises(ValueError, match="classes or counts"):
            net.fit(X, y)
    with pytest.raises(ValueError, match="In validation"):
        net.fit(X, Y / 2, validation=(X[:, :2], Y))
    net.fit(X[:, :2], Y / 2, epochs=1)
    assert net.parameters["dense1.weight"].shape == (128, 2)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"dense9.bias": [0, 0]}, "no parameter 'dense9.bias'"),
        ({"dense2.bias": [1], "dense1.weight": np.ones((3, 2))}, r"shape \(2, 3\)"),
        ({"dense2.bias": [np.inf]}, "infinity"),
        ({"batch_norm1.variance": [1, -1]}, "negative"),
        ({"target_scaling.deviation": [1e-60]}, "above zero"),
        ([np.ones((2, 3))], "must be a dict"),
    ],
)
def test_invalid_parameters(values, message):
    net = hd.Network([3, 2, 1], batch_norm=True, standardize=True)
    initial_state = collect_state(net)
    with pytest.raises((ValueError, TypeError), match=message):
        net.set_parameters(values)
    assert collect_state(net) == initial_state


def test_activation_in_a_list_of_widths_is_rejected():
    with pytest.raises(TypeError, match="activation= and output="):
        hd.Network([3, 4, "softmax"])


def test_network_too_large_for_memory_is_rejected():
    with pytest.raises(ValueError, match=r"1,000,001,000,000 parameters needs .* GB"):
        hd.Network([10**6, 10**6])


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "1000"}),
        ("0::/jobs/7", {"jobs/memory.max": "1000", "jobs/7/memory.max": "max"}),
        ("3:cpu:/\n2:memory:/job", {"memory/job/memory.limit_in_bytes": "1000"}),
    ],
)
def test_cgroup_memory_limit_is_used(tmp_path, membership, files):
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for path, text in (paths | {"proc/self/cgroup": membership}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")
    assert get_memory_limit(tmp_path) == 1000
