"""Arrays in the emulated GPU's memory: CuPy's, and those of another library."""

from types import SimpleNamespace

import numpy as np

DLPACK_CUDA = 2


class DeviceArray(np.ndarray):
    """As in CuPy, an operation is queued on the current stream, and needs the array's own GPU."""

    __array_priority__ = 1.0
    cupy = device = None

    def __array_finalize__(self, original):
        if isinstance(original, DeviceArray):
            self.cupy, self.device = original.cupy, original.device

    def __array_wrap__(self, *arguments, **options):
        self._queue_operation()
        return super().__array_wrap__(*arguments, **options)

    def __array_function__(self, *arguments):
        self._queue_operation()
        return super().__array_function__(*arguments)

    def __setitem__(self, index, values):
        self._queue_operation()
        super().__setitem__(index, values)

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.device.id

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def set(self, values):
        assert type(values) is np.ndarray
        assert (values.shape, values.dtype) == (self.shape, self.dtype)
        assert self.flags.c_contiguous
        self[...] = values
        self.cupy.track_upload(values)

    def _queue_operation(self):
        if self.cupy is not None:
            self.cupy.queue_operation(self.device.id)


class ForeignArray:
    """Like a PyTorch or JAX array on a GPU, except that any copy to the host is an error."""

    def __init__(self, device_array):
        self.device_array = device_array
        self.shape = device_array.shape
        self.dtype = device_array.dtype

    def __dlpack_device__(self):
        return self.device_array.__dlpack_device__()

    def __array__(self, dtype=None, copy=None):
        raise AssertionError("A foreign array was copied to the host.")

    def __array_namespace__(self, api_version=None):
        return _ForeignNamespace


class _ForeignNamespace:
    from_dlpack = ForeignArray
