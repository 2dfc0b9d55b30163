"""Arrays that are on a device: their memory, their validation and their dtype."""

import numpy as np
import pytest

import hadamard as hd
from hadamard.inputs.arrays import check_finite

jax = pytest.importorskip("jax")

from hadamard_jax.backend import JaxBackend  # noqa: E402
from hadamard_jax.loop import JaxLoop  # noqa: E402

RNG = np.random.default_rng(0)


def test_predict_writes_each_chunk_into_one_output_buffer(monkeypatch):
    monkeypatch.setattr(JaxBackend, "max_chunk_elements", 4096 * 8)
    x = jax.numpy.asarray(RNG.integers(9, size=(10 * 4096 + 5, 8), dtype=np.uint8))
    net = hd.Network([8, 8], backend="jax", seed=0)
    live_bytes, pointers = [], set()
    run_chunk, write_rows = JaxLoop.__call__, JaxBackend.write_rows

    def count_live_bytes():
        return sum(array.nbytes for array in jax.live_arrays())

    def measure_chunk(*arguments):
        result = run_chunk(*arguments)
        live_bytes.append(count_live_bytes())
        return result

    def record_pointer(backend, target, start, rows):
        pointers.add(target.unsafe_buffer_pointer())
        return write_rows(backend, target, start, rows)

    monkeypatch.setattr(JaxLoop, "__call__", measure_chunk)
    monkeypatch.setattr(JaxBackend, "write_rows", record_pointer)
    initial_bytes = count_live_bytes()
    actual = net.predict(x)
    assert len(live_bytes) == 11
    assert pointers == {actual.unsafe_buffer_pointer()}
    # The output and two chunks. A float32 copy of `x` would be as large as the output.
    assert max(live_bytes) - initial_bytes < 1.25 * actual.nbytes
    np.testing.assert_allclose(actual, net.to("numpy").predict(np.asarray(x)), atol=1e-5)


@pytest.mark.parametrize("dtype", ["uint8", "bool", "bfloat16"])
def test_device_data_of_another_dtype_trains_like_float32(dtype):
    x = RNG.integers(2, size=(4096, 64)).astype(np.float32)  # wide enough for a gather in the loop
    actual, expected = (hd.Network([64, 2], backend="jax", seed=0) for _ in range(2))
    on_device = jax.numpy.asarray(x, dtype)
    actual.fit(on_device, on_device[:, :2], epochs=1, batch_size=512)
    expected.fit(x, x[:, :2], epochs=1, batch_size=512)
    np.testing.assert_allclose(actual.predict(x[:8]), expected.predict(x[:8]), atol=1e-6)


def test_float64_device_value_that_overflows_float32_is_rejected():
    with jax.enable_x64(True):
        x = jax.numpy.asarray([[1.0, 2.0], [-1e39, 0.0]])
        check_finite(x, "x", "float64")
        with pytest.raises(ValueError, match="row 1, column 0, which is too large for float32"):
            check_finite(x, "x", "float32")
