"""Transfers validated data to a backend: all at once if possible, and otherwise in blocks."""

import copy
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from hadamard.backend import Backend, RowIndices
from hadamard.equations.sparse import INDICES_FIELD, VALUES_FIELD
from hadamard.equations.terms import Term
from hadamard.inputs.arrays import copy_to_host, is_sparse
from hadamard.inputs.data import BatchFields
from hadamard.inputs.sparse import count_slots, pad_rows
from hadamard.program import Array, Field, Shape

# An array up to this size is converted once. A larger one is converted in blocks, at each epoch.
_MAX_CONVERTED_BYTES = 32 << 20
_BLOCK_BYTES = 8 << 20
_SPARSE_BLOCK_BYTES = 64 << 20  # longer, because each call of a loop checks all of the large state


def get_batch_fields(data: BatchFields, dtype: str) -> tuple[Field, ...]:
    """Return the `Field` of each array in `data`."""
    return tuple([_create_field(name, array.shape[1:], dtype) for name, array in data.items()])


@lru_cache(maxsize=256)  # creating a `Field` is a measurable part of one `step`
def _create_field(name: str, shape: Shape, dtype: str) -> Field:
    return Field(name, tuple(shape), "uint32" if name == "labels" else dtype)


def convert_to_index(row_indices: RowIndices) -> slice | Array:
    """Return the NumPy index that selects `row_indices`."""
    if type(row_indices) is range:
        return slice(row_indices.start, row_indices.stop)
    return row_indices


def _gather_rows(array: Array, row_indices: RowIndices) -> Array:
    # `take` is faster than indexing, but copies a non-contiguous or unaligned array in full.
    if type(row_indices) is not range and array.flags.c_contiguous and array.flags.aligned:
        return array.take(row_indices, axis=0)
    return array[convert_to_index(row_indices)]


class DataLoader:
    """Provides the rows of `data` to compiled loops.

    Either `backend_arrays` contains all the data, or it is empty and the data is streamed: each
    call of `load_rows` then transfers a block of at most `max_block_rows` rows.
    """

    terms: tuple[Term, ...] = ()  # of the loss, if `data` is a table of several terms' rows

    slot_count = 0  # the length of a padded row, if `x` is sparse

    def __init__(
        self, backend: Backend, data: BatchFields, dtype: str, *, is_read_once: bool = False
    ) -> None:
        """With `is_read_once`, a device receives large data one chunk at a time."""
        self.backend = backend
        self.data = data
        self.row_count: int = data["x"].shape[0]
        self.max_block_rows = self.row_count
        self.backend_arrays: list[Array] = []  # empty if the data is streamed
        if type(data["x"]) is not np.ndarray and is_sparse(data["x"]):
            self._load_sparse_data(dtype)
            return
        self.fields = get_batch_fields(data, dtype)
        if is_read_once and backend.has_device_memory:
            row_elements = sum(math.prod(field.shape) for field in self.fields)
            self.max_block_rows = max(1, backend.max_chunk_elements // row_elements)
            if self.max_block_rows < self.row_count:
                return
        for field in self.fields:
            array = data[field.name]
            backend_array = backend.place(array, field.dtype)
            if backend_array is None:
                if array.size * np.dtype(field.dtype).itemsize > _MAX_CONVERTED_BYTES:
                    self._enable_streaming()
                    break
                backend_array = self._convert_and_transfer(array, field.dtype)
            self.backend_arrays.append(backend_array)

    def copy_with_weights(self, weights: Array) -> "DataLoader":
        """Return a loader that shares this data, and adds the NumPy array of row `weights`."""
        dtype = weights.dtype.name
        loader = copy.copy(self)
        loader.data = {**self.data, "weights": weights}
        loader.fields = (*self.fields, *get_batch_fields({"weights": weights}, dtype))
        if self.backend_arrays:
            backend_weights = self._convert_and_transfer(weights, dtype)
            loader.backend_arrays = [*self.backend_arrays, backend_weights]
        return loader

    def load_rows(self, row_indices: RowIndices) -> tuple[Sequence[Array], RowIndices]:
        """Return a loop's data and row-index arguments, such that it reads `row_indices`."""
        if self.backend_arrays:
            return self.backend_arrays, row_indices
        blocks: BatchFields = {}
        for name, array in self.data.items():
            if self.slot_count and name == "x":
                rows = array[convert_to_index(row_indices)]
                blocks |= pad_rows(rows, self.slot_count, self.fields[1].dtype)
            else:
                blocks[name] = _gather_rows(array, row_indices)
        arrays = [self._convert_and_transfer(blocks[name], dtype) for name, _, dtype in self.fields]
        return arrays, range(len(row_indices))

    def _load_sparse_data(self, dtype: str) -> None:
        """Pad all rows at once if that takes little memory, and otherwise one block at a time."""
        self.slot_count = count_slots(self.data["x"])
        targets = {name: array for name, array in self.data.items() if name != "x"}
        self.fields = (
            Field(INDICES_FIELD, (self.slot_count,), "uint32"),
            Field(VALUES_FIELD, (self.slot_count,), dtype),
            *get_batch_fields(targets, dtype),
        )
        self._enable_streaming(_SPARSE_BLOCK_BYTES)
        if self.row_count <= self.max_block_rows:
            self.backend_arrays = list(self.load_rows(range(self.row_count))[0])

    def _enable_streaming(self, block_bytes: int = _BLOCK_BYTES) -> None:
        row_bytes = 8 * sum(math.prod(field.shape) for field in self.fields)
        self.max_block_rows = max(1, block_bytes // row_bytes)
        self.backend_arrays = []
        self.data = {name: copy_to_host(array, self.backend) for name, array in self.data.items()}

    def _convert_and_transfer(self, array: Array, dtype: str) -> Array:
        if not self.backend.has_device_memory:
            array = np.require(array, dtype, ["C", "A"])
        return self.backend.place(array, dtype)
