"""Gathers batches from one data array, and transfers them to a compiled function.

By default, a block of consecutive batches is gathered before the loop runs. The compiled code is
then independent of the data's row count, dtype conversion needs no full copy, and each process
reads only its own rows. For large arrays with wide rows that extra copy is significant, so the
gather is deferred to the compiled loop.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import as_strided

from hadamard.backend import RowIndices, to_index_array
from hadamard.program import Array, Shape
from hadamard.utils.indexing import round_up
from hadamard_jax.devices import Devices

_ALIGNMENT = 64  # in bytes. On the CPU, JAX reads a NumPy array with this alignment without a copy.
# A gather is deferred only for rows of at least this many elements, and for these array sizes. The
# upper bound keeps element offsets within int32.
_MIN_DEFERRED_ROW_ELEMENTS = 16
_DEFERRED_ARRAY_SIZES = range(1 << 18, (1 << 31) - _ALIGNMENT)
_OFFSET_BYTES = np.dtype(np.int32).itemsize


class DeferredGather(NamedTuple):
    """Rows of `array` that the compiled loop gathers."""

    array: Array
    row_offsets: Array  # the index of each row's first element in the flattened array

    def gather_rows(self, row_shape: Shape) -> Array:
        dimension_numbers = lax.GatherDimensionNumbers(
            offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,)
        )
        flat_rows = lax.gather(
            self.array.reshape(-1),
            self.row_offsets[:, None],
            dimension_numbers,
            slice_sizes=(math.prod(row_shape),),
            mode="promise_in_bounds",
        )
        return flat_rows.reshape(-1, *row_shape)


class _GatherOperand(NamedTuple):
    array: Array  # on the device
    first_row_offset: int  # in elements


class DataSource:
    """A NumPy or JAX array, from which batches of `dtype` are gathered.

    A block has shape `(steps_per_block, ...)`. If `indices` has fewer steps than that, the rest of
    the block is padding that is never read.
    """

    def __init__(self, array: Array, dtype: str, devices: Devices) -> None:
        self.array = array
        self.dtype = dtype
        self.devices = devices
        self.is_on_host = isinstance(array, np.ndarray)

    @cached_property
    def device_array(self) -> Array | None:
        """The full array on the device, or None if it exceeds `get_upload_limit`."""
        if not self.is_on_host:
            return self.array
        if self.array.size * np.dtype(self.dtype).itemsize > get_upload_limit(self.devices):
            return None
        return jax.device_put(np.asarray(self.array, self.dtype), self.devices.primary_device)

    @cached_property
    def _gather_operand(self) -> _GatherOperand | None:
        """The array that a `DeferredGather` reads, or None if gathers are not deferred."""
        array = self.array
        has_wide_rows = array.size >= _MIN_DEFERRED_ROW_ELEMENTS * array.shape[0]
        if array.size not in _DEFERRED_ARRAY_SIZES or not has_wide_rows:
            return None
        if self.device_array is not None:
            return _GatherOperand(self.device_array, 0)
        if not self.devices.is_cpu or self._needs_conversion:
            return None
        # JAX would copy an unaligned array. This view starts at the beginning of the same cache
        # line, and no row includes the `offset` extra elements.
        itemsize = array.itemsize
        offset = array.ctypes.data % _ALIGNMENT // itemsize
        aligned_start = as_strided(array, (offset + 1,), (-itemsize,), writeable=False)[offset:]
        view = as_strided(aligned_start, (offset + array.size,), (itemsize,), writeable=False)
        return _GatherOperand(jax.device_put(view, self.devices.primary_device), offset)

    @property
    def _needs_conversion(self) -> bool:
        flags = self.array.flags
        return not (self.array.dtype == self.dtype and flags.c_contiguous and flags.aligned)

    def get_bytes_per_row(self) -> int:
        """Return the number of bytes that each gathered row adds to a loop's input."""
        if not self.devices.is_multi_device and self._gather_operand:
            return _OFFSET_BYTES
        return math.prod(self.array.shape[1:]) * np.dtype(self.dtype).itemsize

    def gather_batch(self, row_indices: RowIndices, padded_size: int) -> Array:
        """Return `array[row_indices]`. A NumPy array repeats its last row up to `padded_size`."""
        array = self.array
        row_count = len(row_indices)
        if not self.is_on_host:
            if type(row_indices) is range and row_count == array.shape[0]:
                return array
            return _take_rows(array, to_index_array(row_indices))
        if type(row_indices) is range:
            batch = array[row_indices.start : row_indices.stop]
        else:
            batch = array[row_indices]
        if padded_size == row_count:
            return np.asarray(batch, self.dtype)
        padded_batch = _allocate_aligned((padded_size, *array.shape[1:]), self.dtype)
        padded_batch[:row_count] = batch
        padded_batch[row_count:] = batch[-1]
        return padded_batch

    def gather_block(self, indices: Array, steps_per_block: int) -> Array:
        """Return `array[indices]` as a block."""
        if self.device_array is None:
            return self._gather_on_host(indices, steps_per_block)
        return _take_rows(self.device_array, _pad_indices(indices, steps_per_block))

    def gather_or_defer_block(self, indices: Array, steps_per_block: int) -> Array | DeferredGather:
        """Return the result of `gather_block`, or a `DeferredGather` of the same rows."""
        operand = self._gather_operand
        if operand is None:
            return self.gather_block(indices, steps_per_block)
        row_offsets = indices * math.prod(self.array.shape[1:]) + operand.first_row_offset
        return DeferredGather(operand.array, _pad_indices(row_offsets, steps_per_block))

    def gather_sharded(self, indices: Array, steps_per_block: int | None = None) -> Array:
        """Return a block, or one batch if `steps_per_block` is None, sharded along the batch axis.

        The last row is repeated until the batch size is a multiple of the device count.
        """
        batch_axis = indices.ndim - 1
        batch_size = indices.shape[batch_axis]
        padded_size = round_up(batch_size, len(self.devices.jax_devices))
        indices = indices[..., np.minimum(np.arange(padded_size), batch_size - 1)]

        def gather_shard(shard_slices: Any) -> Array:
            shard_indices = indices[..., shard_slices[batch_axis]]
            return self._gather_on_host(shard_indices, steps_per_block or len(shard_indices))

        shape = (padded_size, *self.array.shape[1:])
        if steps_per_block:
            shape = (steps_per_block, *shape)
        sharding = self.devices.get_batch_sharding(batch_axis)
        return jax.make_array_from_callback(shape, sharding, gather_shard)

    def _gather_on_host(self, indices: Array, padded_length: int) -> Array:
        array = self.array
        block = _allocate_aligned((padded_length, *indices.shape[1:], *array.shape[1:]), self.dtype)
        if self._needs_conversion:
            block[: len(indices)] = array[indices]
        else:
            # `take` makes a temporary copy if the array needs conversion, or with mode="raise".
            np.take(array, indices, axis=0, out=block[: len(indices)], mode="clip")
        return block


def get_upload_limit(devices: Devices) -> int:
    """Return the size in bytes above which an array is transferred in blocks, not all at once."""
    if devices.is_cpu:
        return 0
    memory_stats = devices.primary_device.memory_stats() or {}
    available_bytes = memory_stats.get("bytes_limit", 0) - memory_stats.get("bytes_in_use", 0)
    return available_bytes // 2


@jax.jit
def _take_rows(array: Array, indices: Array) -> Array:
    return jnp.take(array, indices, axis=0, mode="clip")


def _pad_indices(indices: Array, steps_per_block: int) -> Array:
    padded_indices = np.zeros((steps_per_block, *indices.shape[1:]), np.int32)
    padded_indices[: len(indices)] = indices
    return padded_indices


def _allocate_aligned(shape: Shape, dtype: str) -> Array:
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + _ALIGNMENT, np.uint8)
    offset = -buffer.ctypes.data % _ALIGNMENT
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)
