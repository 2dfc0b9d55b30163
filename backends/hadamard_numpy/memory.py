"""Memory layout and allocation. Arrays are row-major, with rows padded to full cache lines."""

import copy
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hadamard.compiler.graph import Shape2D
from hadamard.compiler.layout import from_storage_layout, get_storage_shape, to_storage_layout
from hadamard.program import Array, Arrays, Field, Shape
from hadamard.utils.indexing import Arena, ceil_div, round_up
from hadamard_numpy.abi import CACHE_LINE_BYTES, FALSE_SHARING_BYTES

MAX_LANES = 16  # of a vector, on any target
_HUGE_PAGE_BYTES = 2 << 20
_VECTOR_OVERREAD_BYTES = 2 * CACHE_LINE_BYTES


def compute_row_stride(column_count: int, dtype: str) -> int:
    """Return the padded row stride in elements. `dtype` is the program's floating-point dtype."""
    if column_count == 1:
        return 1
    elements_per_line = CACHE_LINE_BYTES // np.dtype(dtype).itemsize
    line_count = ceil_div(column_count, elements_per_line)
    if line_count % 8 == 0:  # such a stride would map a column to only a few cache sets
        line_count += 1
    return line_count * elements_per_line


class PaddedArena(Arena):
    """An arena with padding for vectors, tiles and transposes that read past an array's end."""

    def __init__(self) -> None:
        super().__init__(CACHE_LINE_BYTES)
        self._overread_end = 0

    @property
    def padded_size(self) -> int:
        end = max(self._overread_end, self.size + _VECTOR_OVERREAD_BYTES)
        return round_up(end, FALSE_SHARING_BYTES)

    def allocate_rows(self, row_count: int, row_bytes: int) -> int:
        """Reserve a matrix and return its offset. Kernels may read `MAX_LANES` extra rows."""
        offset = self.allocate(row_count * row_bytes)
        if row_count > 1:
            overread_end = offset + (row_count + MAX_LANES) * row_bytes
            self._overread_end = max(self._overread_end, overread_end)
        return offset


class Allocation(NamedTuple):
    bytes: Array
    address: int


def allocate_aligned(size: int) -> Allocation:
    """Return `size` zeroed bytes that start at a multiple of `FALSE_SHARING_BYTES`."""
    unaligned = np.zeros(size + FALSE_SHARING_BYTES, np.uint8)
    offset = -unaligned.ctypes.data % FALSE_SHARING_BYTES
    return Allocation(unaligned[offset : offset + size], unaligned.ctypes.data + offset)


def allocate_output(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`, but a large array consists of whole huge pages, if the system has them.

    NumPy requests huge pages without aligning its arrays. The page faults at their ends then take
    longer than most kernels that fill them.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE_BYTES:
        return np.empty(shape, dtype)
    unaligned = np.empty(round_up(size, _HUGE_PAGE_BYTES) + _HUGE_PAGE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, unaligned, -unaligned.ctypes.data % _HUGE_PAGE_BYTES)


class StateEntry(NamedTuple):
    field: Field
    storage_shape: Shape2D
    offset: int  # in bytes
    row_stride: int  # in elements


class StateLayout:
    """Depends only on the state's fields, so all the programs of a network can share one state."""

    def __init__(self, fields: tuple[Field, ...], dtype: str) -> None:
        arena = PaddedArena()
        self.entries: dict[str, StateEntry] = {}
        for field in fields:
            shape = get_storage_shape(field.shape)
            row_stride = compute_row_stride(shape[1], dtype)
            offset = arena.allocate_rows(shape[0], row_stride * np.dtype(field.dtype).itemsize)
            self.entries[field.name] = StateEntry(field, shape, offset, row_stride)
        self.used_size, self.size = round_up(arena.size, CACHE_LINE_BYTES), arena.padded_size

    def find_byte_ranges(self, names: frozenset[str], dtype: str) -> list[range]:
        """Return the byte ranges of the entries in `names` of `dtype`, merging adjacent ones."""
        byte_ranges: list[range] = []
        for name, entry in self.entries.items():
            if name not in names or entry.field.dtype != dtype:
                continue
            size = entry.storage_shape[0] * entry.row_stride * np.dtype(dtype).itemsize
            begin = entry.offset
            end = begin + round_up(size, CACHE_LINE_BYTES)
            if byte_ranges and byte_ranges[-1].stop == begin:
                begin = byte_ranges.pop().start
            byte_ranges.append(range(begin, end))
        return byte_ranges

    def create_view(self, allocation: Allocation, name: str) -> Array:
        field, storage_shape, offset, row_stride = self.entries[name]
        item_size = np.dtype(field.dtype).itemsize
        byte_strides = (row_stride * item_size, item_size)
        return np.ndarray(storage_shape, field.dtype, allocation.bytes, offset, byte_strides)


get_state_layout = lru_cache(maxsize=64)(StateLayout)


class StateBuffers:
    """Double buffering: a chunk reads one copy and writes the other, so snapshots are free."""

    def __init__(self, values: Arrays, dtype: str) -> None:
        fields = tuple(Field(name, array.shape, array.dtype.name) for name, array in values.items())
        self.layout = get_state_layout(fields, dtype)
        self.copies = [allocate_aligned(self.layout.size)]  # the first write allocates the second
        self.written_names: frozenset[str] | None = None  # the copies agree in all other entries
        self.combined_size = 0  # the bytes of those entries, if `combine_states` wrote them
        self._views: dict[int, dict[str, Array]] = {}  # by copy index
        for name, array in values.items():
            self.layout.create_view(self.copies[0], name)[...] = to_storage_layout(array)

    def read_arrays(self, copy_index: int, names: Iterable[str]) -> dict[str, Array]:
        views = self.get_views(copy_index)
        return {name: views[name].copy() for name in names}

    def clone(self, copy_index: int) -> "StateBuffers":
        """Return new buffers whose only copy equals the copy `copy_index` of these."""
        buffers = copy.copy(self)
        buffers.copies, buffers.written_names = [allocate_aligned(self.layout.size)], None
        buffers._views = {}
        buffers.copies[0].bytes[:] = self.copies[copy_index].bytes
        return buffers

    def get_views(self, copy_index: int) -> dict[str, Array]:
        """Return writable views of a copy's entries, in their logical shapes."""
        if copy_index not in self._views:
            self._views[copy_index] = {
                name: from_storage_layout(
                    self.layout.create_view(self.copies[copy_index], name), entry.field.shape
                )
                for name, entry in self.layout.entries.items()
            }
        return self._views[copy_index]

    def prepare_write(self, names: frozenset[str], source_index: int) -> None:
        """Synchronize the other copy with `source_index`, before a program writes `names` to it."""
        if len(self.copies) == 1:
            self.copies.append(allocate_aligned(self.layout.size))
        self.copies[1 - source_index].bytes[:] = self.copies[source_index].bytes
        self.written_names, self.combined_size = names, 0


class State(NamedTuple):
    """The backend's state handle: one of the two copies in `buffers`."""

    buffers: StateBuffers
    copy_index: int
