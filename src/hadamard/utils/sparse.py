"""Products with a sparse batch, which the Array API standard lacks, for any namespace.

The batch is two arrays of shape (rows, slots): `indices` and `values`. A row's column indices are
in increasing order. They are followed by padding, whose index is the column count.
"""

from typing import Any

import numpy as np

from hadamard.utils.scatter import convert_to_host


def multiply_sparse(xp: Any, indices: Any, values: Any, table: Any) -> Any:
    """Return the batch times `table`, which has one row for each column of the batch."""
    if hasattr(xp, "gather_sparse_rows"):  # the tracing namespace
        return xp.gather_sparse_rows(indices, values, table)
    if hasattr(table, "at"):  # JAX
        rows = table.at[indices].get(mode="fill", fill_value=0)
        return xp.sum(values[:, :, None] * rows, axis=1)
    return xp.asarray(_create_matrix(indices, values, table.shape[0]) @ convert_to_host(table))


def multiply_sparse_transposed(xp: Any, indices: Any, values: Any, rows: Any, length: int) -> Any:
    """Return the transpose of the batch, which has `length` columns, times `rows`."""
    if hasattr(xp, "scatter_sparse_rows"):
        return xp.scatter_sparse_rows(indices, values, rows, length)
    if hasattr(rows, "at"):
        sums = xp.zeros((length, rows.shape[1]), dtype=rows.dtype)
        return sums.at[indices].add(values[:, :, None] * rows[:, None, :], mode="drop")
    return xp.asarray(_create_matrix(indices, values, length).T @ convert_to_host(rows))


def _create_matrix(indices: Any, values: Any, column_count: int) -> Any:
    from scipy.sparse import csr_array  # sparse input comes from SciPy, so it is installed

    indices, values = convert_to_host(indices), convert_to_host(values)
    is_stored = indices < column_count
    row_offsets = np.cumulative_sum(is_stored.sum(axis=1), include_initial=True)
    arrays = values[is_stored], indices[is_stored], row_offsets
    return csr_array(arrays, shape=(len(indices), column_count))
