"""Every supported array format gives results bit-identical to those of a contiguous array."""

from decimal import Decimal

import numpy as np
import pytest

import hadamard as hd
from hadamard.inputs import loader
from tests.helpers import assert_same_parameters

# Every dtype below represents these values exactly.
X = np.random.default_rng(0).integers(0, 2, (24, 3)).astype(np.float32)
LABELS = np.arange(24) % 2


def create_read_only_copy(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def create_unaligned_copy(array):
    unaligned = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    unaligned[...] = array
    return unaligned


def create_memory_map(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def create_frame(module, array, *dtypes):
    if array.ndim == 1:
        return pytest.importorskip(module).Series(array)
    columns = zip("abc", array.T, dtypes or [array.dtype] * 3, strict=True)
    return pytest.importorskip(module).DataFrame(
        {name: column.astype(dtype) for name, column, dtype in columns}
    )


DTYPES = "float64 float16 longdouble uint8 int8 int32 uint32 uint64 bool object >f4 >f8 >i2 >i8"
CONVERTERS = {
    **{dtype: lambda a, dtype=dtype: a.astype(dtype) for dtype in DTYPES.split()},
    "list": lambda a: a.tolist(),
    "tuple of arrays": tuple,
    "decimals": np.vectorize(lambda value: Decimal(int(value)), otypes=[object]),
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "every other row": lambda a: np.repeat(a, 2, axis=0)[::2],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "read-only": create_read_only_copy,
    "unaligned": create_unaligned_copy,
    "dlpack": OnlyDLPack,
    "pandas": lambda a: create_frame("pandas", a),
    "pandas mixed": lambda a: create_frame("pandas", a, bool, np.int8, np.float64),
    "pandas nullable": lambda a: create_frame("pandas", a).convert_dtypes(),
    "pandas categories": lambda a: create_frame("pandas", a).astype("category"),
    "pandas unnamed": lambda a: pytest.importorskip("pandas").DataFrame(
        a, index=np.arange(len(a))[::-1]
    ),
    "polars": lambda a: create_frame("polars", a),
    "polars mixed": lambda a: create_frame("polars", a, bool, np.int8, np.float64),
    "strict": lambda a: pytest.importorskip("array_api_strict").asarray(a),
    "jax": lambda a: pytest.importorskip("jax.numpy").asarray(a.astype(np.float32)),
    "jax bfloat16": lambda a: pytest.importorskip("jax.numpy").asarray(a, "bfloat16"),
    "torch": lambda a: pytest.importorskip("torch").tensor(a),
    "torch with gradient": lambda a: (
        pytest.importorskip("torch").tensor(a).double().requires_grad_()
    ),
    "torch bfloat16": lambda a: pytest.importorskip("torch").tensor(a).bfloat16(),
}


def train_network(network_factory, x, y, weights):
    net = network_factory([3, 2], loss="cross_entropy", standardize=True)
    history = net.fit(
        x, y, epochs=1, batch_size=8, validation=0.25, sample_weight=weights, optimizer=hd.SGD(0.5)
    )
    return net, history.loss + history.validation_loss


def assert_matches_reference(network_factory, x, y, weights):
    net, losses = train_network(network_factory, x, y, weights)
    reference, expected = train_reference_network(network_factory)
    assert losses == expected
    assert_same_parameters(net, reference)
    assert (np.asarray(net.predict(x)) == reference.predict(X)).all()


def train_reference_network(network_factory):
    return train_network(network_factory, X, LABELS, X[:, 0].copy())


@pytest.mark.parametrize("array_format", CONVERTERS)
def test_each_format_of_x_labels_and_weights(network_factory, array_format):
    assert_matches_reference(
        network_factory, *map(CONVERTERS[array_format], (X, LABELS, X[:, 0].copy()))
    )


def test_memory_maps(network_factory, tmp_path):
    arrays = X.astype(np.uint8), LABELS, X[:, 0]
    assert_matches_reference(
        network_factory,
        *(create_memory_map(a, tmp_path / f"{i}.npy") for i, a in enumerate(arrays)),
    )


@pytest.mark.parametrize("array_format", ["uint8", "fortran", "unaligned", ">f8"])
def test_data_converted_in_blocks(network_factory, array_format, monkeypatch):
    reference, expected = train_reference_network(network_factory)
    monkeypatch.setattr(loader, "_MAX_CONVERTED_BYTES", 0)
    monkeypatch.setattr(loader, "_BLOCK_BYTES", 300)
    net, losses = train_network(network_factory, CONVERTERS[array_format](X), LABELS, X[:, 0])
    assert losses == expected
    assert_same_parameters(net, reference)
    np.testing.assert_allclose(
        net.predict(CONVERTERS[array_format](X)), reference.predict(X), rtol=1e-6
    )


@pytest.mark.parametrize("array_format", CONVERTERS)
def test_each_format_of_regression_targets_in_step(array_format):
    net, reference = (hd.Network([3, 3], seed=0) for _ in range(2))
    assert net.step(CONVERTERS[array_format](X), CONVERTERS[array_format](1 - X)) == reference.step(
        X, 1 - X
    )
    assert_same_parameters(net, reference)


def test_input_arrays_are_not_modified(network_factory):
    x, y, weights = X.copy(), LABELS.astype(np.uint32), np.full(24, 3.0)
    train_network(network_factory, x, y, weights)
    assert (x == X).all()
    assert (y == LABELS).all()
    assert (weights == 3).all()


@pytest.mark.parametrize("array_format", ["strict", "jax", "torch"])
def test_predictions_use_the_array_library_of_x(network_factory, array_format):
    x, net = CONVERTERS[array_format](X), train_reference_network(network_factory)[0]
    assert type(net.predict(x)) is type(net.classify(x)) is type(x)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_maximum_finite_values_pass_without_a_warning(dtype):
    net = hd.Network([3, 1], init=lambda rng, shape: np.zeros(shape), dtype="float64", jit=False)
    assert not net.predict(np.full((2, 3), np.finfo(dtype).max, dtype)).any()


@pytest.mark.parametrize("module", ["pandas", "polars"])
def test_columns_are_matched_by_name(module):
    table = create_frame(module, X)
    net = hd.Network([3, 1], jit=False)
    net.fit(table, LABELS, epochs=1, validation=(table[["c", "a", "b"]], LABELS))
    wider_frame = pytest.importorskip(module).DataFrame(
        {"id": ["n"] * 24, "c": X[:, 2], "b": X[:, 1], "a": X[:, 0]}
    )
    assert (net.predict(wider_frame) == net.predict(X)).all()
    with pytest.raises(ValueError, match=r"lacks columns.*\['a', 'c'\]"):
        net.predict(table[["b"]])


def test_one_row_of_a_pandas_frame_is_matched_by_name():
    net = hd.Network([3, 1], jit=False)
    net.fit(create_frame("pandas", X), LABELS, epochs=1)
    row = pytest.importorskip("pandas").Series({"c": 3, "a": 1, "id": "n", "b": 2})
    assert net.predict(row) == net.predict([1, 2, 3])


def test_vector_is_a_column_for_one_input_and_otherwise_a_row():
    assert hd.Network([1, 2], jit=False).predict([1, 2, 3]).shape == (3, 2)
    assert hd.Network([3, 2], jit=False).predict([1, 2, 3]).shape == (1, 2)
