"""Records, by content hash, which partition of a validation split each row has been in."""

from typing import NamedTuple

import numpy as np

from hadamard.backend import Backend
from hadamard.inputs.arrays import copy_rows_to_host, is_sparse
from hadamard.program import Array, Arrays
from hadamard.utils.indexing import iter_blocks


class PartitionCounts(NamedTuple):
    """How often each of some hashes occurs in each partition."""

    training: Array
    validation: Array


class RowHistory(NamedTuple):
    """Sorted uint32 hashes, one for each row. Equal rows repeat a hash, perhaps in both arrays."""

    training: Array = np.empty(0, np.uint32)
    validation: Array = np.empty(0, np.uint32)

    def add_rows(self, hashes: Array, is_validation: Array) -> "RowHistory":
        """Return a history with each of `hashes` added to the partition that the mask selects."""
        return RowHistory(
            training=_merge_hashes(self.training, hashes[~is_validation]),
            validation=_merge_hashes(self.validation, hashes[is_validation]),
        )

    def count_rows(self, hashes: Array) -> PartitionCounts:
        """Return how often each of `hashes` has been a training row, and a validation row."""
        return PartitionCounts(
            training=count_occurrences(self.training, hashes),
            validation=count_occurrences(self.validation, hashes),
        )


def _merge_hashes(previous_hashes: Array, new_hashes: Array) -> Array:
    """Return both arrays as one sorted array. To save memory, this may reuse `new_hashes`."""
    merged = np.concatenate([previous_hashes, new_hashes]) if len(previous_hashes) else new_hashes
    merged.sort()
    return merged


def count_occurrences(sorted_values: Array, keys: Array) -> Array:
    """Return how often each of `keys` occurs in `sorted_values`."""
    return sorted_values.searchsorted(keys, "right") - sorted_values.searchsorted(keys)


def hash_rows(
    data: Arrays, offsets: Arrays, class_count: int, dtype: str, backend: Backend
) -> Array:
    """Hash each row of `data`, before `offsets` are subtracted. This is part of the file format.

    A row is its inputs and its targets as `dtype`, with a class index as a one-hot row. If there
    are offsets, the rounding error of each of those values follows, or 0 where the offset is 0.
    The hash is the top 32 bits, modulo 2⁶⁴, of the sum of the row's 32-bit words, each multiplied
    by an odd output of PCG64(0).
    """
    row_count, input_count = data["x"].shape
    target_count = class_count if "labels" in data else data["y"].shape[1]
    has_offset = np.concatenate(
        [offsets.get("x", np.zeros(input_count)), offsets.get("y", np.zeros(target_count))]
    ).astype(bool)
    value_count = len(has_offset) * (2 if offsets else 1)
    word_count = value_count * np.dtype(dtype).itemsize // 4
    multipliers = np.random.PCG64(0).random_raw(word_count) | 1
    hashes = np.empty(row_count, np.uint32)
    input_sums = np.zeros(1, np.uint64)
    if is_sparse(data["x"]):  # zeros add nothing, so the other words follow without the inputs
        by_value = multipliers.reshape(value_count // len(has_offset), len(has_offset), -1)
        input_sums = _sum_sparse_words(data["x"], by_value[0], dtype)
        multipliers, has_offset = by_value[:, input_count:].ravel(), has_offset[input_count:]
        data = {**data, "x": np.empty((row_count, 0))}
    input_sums = np.broadcast_to(input_sums, row_count)
    for block in iter_blocks(row_count, len(multipliers)):
        row_indices = range(block.start, block.stop)
        x = copy_rows_to_host(data["x"], row_indices, backend)
        if "labels" in data:
            labels = copy_rows_to_host(data["labels"], row_indices, backend)
            y = labels[:, None] == np.arange(class_count)
        else:
            y = copy_rows_to_host(data["y"], row_indices, backend)
        rows = np.concatenate([x, y], axis=1, dtype=dtype)
        if offsets:
            errors = (np.concatenate([x, y], axis=1, dtype=np.float64) - rows) * has_offset
            rows = np.concatenate([rows, errors], axis=1, dtype=dtype)
        words = np.ascontiguousarray(rows + 0).view(np.uint32)  # the sum turns -0.0 into 0.0
        hashes[block] = (input_sums[block] + np.einsum("ij,j->i", words, multipliers)) >> 32
    return hashes


def _sum_sparse_words(matrix: Array, multipliers: Array, dtype: str) -> Array:
    """`multipliers` has a row for each column of `matrix`, with an entry for each word."""
    words = (matrix.data.astype(dtype) + 0).view(np.uint32).reshape(-1, multipliers.shape[1])
    entry_sums = np.einsum("ij,ij->i", words, multipliers[matrix.indices])
    return np.diff(np.cumulative_sum(entry_sums, include_initial=True)[matrix.indptr])
