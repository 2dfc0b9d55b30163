"""Device arrays as input to every method that takes data."""

import numpy as np
import pytest

import hadamard as hd
from tests.cuda.programs import generate_examples


@pytest.fixture
def cupy(network_factory):
    """The CuPy module, or its emulator."""
    backend = network_factory([1, 1])._engine.backend
    if not backend.name.startswith(("cupy", "emulated")):
        pytest.skip("only a CUDA backend accepts CuPy arrays")
    return backend.device.cupy


def test_device_arrays_give_same_results_as_numpy_arrays(network_factory, cupy):
    x = generate_examples(40, 4, 1)[0]
    labels = np.arange(40) % 3
    weights = np.linspace(0.5, 1.5, 40)

    def compute_results(x, labels, weights):
        net = network_factory([4, 6, 3], loss="cross_entropy", activation="tanh", standardize=True)
        options = {"epochs": 2, "batch_size": 8, "class_weight": "balanced", "validation": 0.25}
        history = net.fit(x, labels, sample_weight=weights, optimizer=hd.SGD(0.1), **options)
        arrays = [net.predict(x), net.predict(x[::3]), net.classify(x), net.jacobian(x)]
        assert {type(array) for array in arrays} == {type(x)}
        return [
            *map(cupy.asnumpy, arrays),
            history.validation_loss,
            net.cost(x, labels),
            net.gradients(x, labels)["dense1.weight"],
            [layer.gradient_norm for layer in net.diagnose(x, labels).layers],
            net.step(x[:8], labels[:8]),
        ]

    device_arrays = [
        cupy.asarray(array, dtype=array.dtype, order="C") for array in (x, labels, weights)
    ]
    for actual, expected in zip(
        compute_results(*device_arrays), compute_results(x, labels, weights), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_array_equal(cupy.asnumpy(device_arrays[0]), x)


def test_nan_in_device_array_is_reported(network_factory, cupy):
    x, y = generate_examples(10, 4, 2)
    x[7, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 7, column 2"):
        network_factory([4, 2]).fit(cupy.asarray(x, dtype="float32", order="C"), y)


def test_kernels_run_on_the_current_stream(network_factory, cupy, backend):
    if backend.startswith("emulated"):
        pytest.skip("the emulator has no streams")
    net, (x, _) = network_factory([4, 6, 3]), generate_examples(100_000, 4, 3)
    with cupy.cuda.Stream(non_blocking=True):
        pending_x = cupy.asarray(x, dtype="float32")
        for _ in range(500):  # still queued when `predict` is called
            pending_x *= -1
        predicted = cupy.asnumpy(net.predict(pending_x))
    np.testing.assert_array_equal(predicted, net.predict(x))


@pytest.mark.parametrize("library", ["torch", "torch bfloat16", "jax"])
def test_torch_and_jax_arrays_are_not_copied_to_host(
    network_factory, cupy, backend, library, monkeypatch
):
    if backend.startswith("emulated"):
        pytest.skip("PyTorch and JAX cannot use the emulator")
    x, y = (array.round().astype(np.float32) for array in generate_examples(40, 4, 3))
    if library == "jax":
        arrays = pytest.importorskip("jax").device_put((x, y))
    else:
        torch = pytest.importorskip("torch")
        dtype = torch.bfloat16 if "bfloat16" in library else torch.float32
        arrays = [
            torch.tensor(array, dtype=dtype, device="cuda").requires_grad_() for array in (x, y)
        ]
    net, expected = network_factory([4, 6, 3]), network_factory([4, 6, 3])
    expected.fit(x, y, epochs=2)
    with monkeypatch.context() as patch:
        patch.delattr(
            "hadamard.inputs.arrays.convert_to_numpy"
        )  # the only path that copies to the host
        net.fit(*arrays, epochs=2)
        predicted, classes = net.predict(arrays[0]), net.classify(arrays[0])
    assert type(predicted) is type(classes) is type(arrays[0])
    np.testing.assert_array_equal(cupy.from_dlpack(predicted).get(), expected.predict(x))


def test_predict_accepts_bfloat16_device_array(network_factory, cupy):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    net, x = network_factory([4, 3]), generate_examples(10, 4, 3)[0].astype(bfloat16)
    predicted = net.predict(cupy.asarray(x, dtype=bfloat16, order="C"))
    np.testing.assert_array_equal(cupy.asnumpy(predicted), net.predict(x))
