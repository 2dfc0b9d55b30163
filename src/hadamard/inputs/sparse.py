"""Validates a SciPy sparse `x`, and converts blocks of its rows to the fields of a batch."""

import numpy as np

from hadamard.equations.layers import is_user_defined
from hadamard.equations.model import Model
from hadamard.equations.sparse import INDICES_FIELD, VALUES_FIELD
from hadamard.inputs.arrays import check_finite
from hadamard.program import Array

_MIN_SLOT_COUNT = 16


def convert_to_csr(x: Array, dtype: str) -> Array:
    """Return a finite CSR array with sorted indices and no duplicates. `x` is not modified."""
    from scipy.sparse import csr_array

    if x.dtype.kind not in "fiub":
        raise TypeError(f"x is a sparse matrix of {x.dtype}. Pass one of real numbers.")
    matrix = csr_array(x if x.ndim == 2 else x.reshape((1, -1)))
    if not matrix.has_canonical_format:
        matrix = matrix.astype(np.result_type(matrix.dtype, dtype))
        matrix.sum_duplicates()
    try:
        if matrix.nnz:
            check_finite(matrix.data, "x", dtype)
    except ValueError:  # report the same value with its row and column
        entry = np.argmin(np.abs(matrix.data) <= np.finfo(dtype).max)
        row = int(np.searchsorted(matrix.indptr, entry, side="right")) - 1
        check_finite(matrix[row : row + 1].toarray(), "x", dtype, first_row=row)
        raise
    return matrix


def check_sparse_model(model: Model, has_offsets: bool) -> None:
    first_layer = model.configured_layers[0]
    if first_layer is not model.dense_layers[0] or is_user_defined(first_layer):
        raise TypeError(
            f"x is sparse, so the first layer must be an hd.Dense, not {first_layer.name}. "
            "Remove that layer, or pass x.toarray()."
        )
    if has_offsets:
        raise TypeError("x is sparse, but this network centers large offsets. Pass x.toarray().")


def count_slots(matrix: Array) -> int:
    """Return the row length of a batch: a power of two, so that few lengths are compiled."""
    max_length = int(np.diff(matrix.indptr).max())
    return max(_MIN_SLOT_COUNT, 1 << (max_length - 1).bit_length())


def pad_rows(matrix: Array, slot_count: int, dtype: str) -> dict[str, Array]:
    """Return the rows of `matrix` in the format of `hadamard.utils.sparse`."""
    row_count, column_count = matrix.shape
    row_shifts = np.arange(row_count) * slot_count - matrix.indptr[:-1]
    offsets = np.repeat(row_shifts, np.diff(matrix.indptr)) + np.arange(matrix.nnz)
    indices = np.full((row_count, slot_count), column_count, np.uint32)
    values = np.zeros((row_count, slot_count), dtype)
    indices.ravel()[offsets], values.ravel()[offsets] = matrix.indices, matrix.data
    return {INDICES_FIELD: indices, VALUES_FIELD: values}


def compute_column_magnitudes(matrix: Array) -> Array:
    """Return the largest absolute value in each column."""
    magnitudes = np.zeros(matrix.shape[1])
    np.maximum.at(magnitudes, matrix.indices, np.abs(matrix.data, dtype=np.float64))
    return magnitudes
