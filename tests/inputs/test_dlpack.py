"""Arrays on a device, whose `__array__` raises, are read through DLPack."""

import numpy as np
import pytest

strict = pytest.importorskip("array_api_strict")


def test_array_on_another_device_is_read_and_returned_there(network_factory):
    x = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
    device = strict.Device("device1")
    on_device = strict.asarray(x, device=device)
    with pytest.raises(RuntimeError, match="device1"):
        np.asarray(on_device)
    actual, expected = network_factory([3, 2]), network_factory([3, 2])
    assert actual.step(on_device, on_device[:, :2]) == expected.step(x, x[:, :2])
    predictions = actual.predict(on_device)
    assert predictions.device == device
    np.testing.assert_array_equal(np.from_dlpack(predictions, device="cpu"), expected.predict(x))
