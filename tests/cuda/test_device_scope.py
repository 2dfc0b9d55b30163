"""Public calls select the network's GPU, and return only when their results are complete."""

import numpy as np
import pytest

import hadamard as hd
from hadamard_cupy import device
from tests.cuda.emulator.arrays import DeviceArray, ForeignArray
from tests.cuda.programs import generate_examples

CALLS = {
    "fit": lambda net, x, y: net.fit(x, y, epochs=1).loss,
    "fit_many": lambda net, x, y: hd.fit_many([net], x, y, epochs=1)[0].loss,
    "step": lambda net, x, y: net.step(x, y),
    "predict": lambda net, x, y: net.predict(x),
    "classify": lambda net, x, y: net.classify(x),
    "cost": lambda net, x, y: net.cost(x, y),
    "jacobian": lambda net, x, y: net.jacobian(x),
}


@pytest.mark.parametrize("array_gpu", [0, 1])
@pytest.mark.parametrize("call", CALLS)
def test_call_selects_network_gpu_and_synchronizes(create_gpu, call, array_gpu):
    gpu, (x, y) = create_gpu(), generate_examples(9, 3, 2)
    net = gpu.create_network([3, 2])
    net._engine.backend.inference_batch_size, net._engine.backend.max_chunk_elements = (
        4,
        12,
    )  # several chunks
    expected = CALLS[call](net.to("numpy"), x, y)
    with gpu.cupy.cuda.Device(array_gpu):
        arrays = gpu.copy_to_device(x), gpu.copy_to_device(y)
    with gpu.cupy.cuda.Device(1):
        actual = CALLS[call](net, *arrays)
        assert gpu.cupy.cuda.runtime.getDevice() == 1
    assert not gpu.cupy.thread.has_queued_work
    np.testing.assert_allclose(np.asarray(actual), expected, atol=1e-5)


def test_each_converted_block_outlives_its_upload(create_gpu, monkeypatch):
    monkeypatch.setattr(device, "_BLOCK_ELEMENTS", 6)
    x = generate_examples(9, 3, 1)[0]
    copy = create_gpu().device.copy_to_device(
        x, "float32", "x"
    )  # the emulator checks the lifetimes
    np.testing.assert_array_equal(copy, x.astype(np.float32))


def test_foreign_arrays_are_exchanged_through_dlpack(create_gpu):
    gpu, (x, y) = create_gpu(), generate_examples(9, 3, 2)
    nets = [gpu.create_network([3, 2]) for _ in range(2)]
    foreign_x, foreign_y = (ForeignArray(gpu.copy_to_device(array)) for array in (x, y))
    nets[0].fit(foreign_x, foreign_y, epochs=2)
    nets[1].fit(x, y, epochs=2)
    predicted = nets[0].predict(foreign_x)
    assert isinstance(predicted, ForeignArray) and isinstance(predicted.device_array, DeviceArray)
    np.testing.assert_array_equal(predicted.device_array, nets[1].predict(x))


def test_bfloat16_is_converted_before_numpy_inspects_its_dtype(create_gpu):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    gpu, x = create_gpu(), generate_examples(9, 3, 2)[0].astype(bfloat16)
    net = gpu.create_network([3, 2])
    assert net._engine.backend.import_array(gpu.copy_to_device(x)).dtype == np.float32
    np.testing.assert_array_equal(net.predict(gpu.copy_to_device(x)), net.predict(x))
