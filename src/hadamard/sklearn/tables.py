"""Copies input arrays to the host, and matches a table's columns by label."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from array_api_compat import is_array_api_obj
from sklearn.utils import get_tags
from sklearn.utils.validation import check_array, validate_data

from hadamard.inputs.arrays import convert_to_numpy
from hadamard.inputs.features import Labels, get_column_labels, is_positional
from hadamard.program import Array

type ColumnLabels = Labels | None


def convert_to_host(value: Any, name: str) -> Any:
    """Convert a tensor or a device array to NumPy. Return frames, lists and None unchanged."""
    if not isinstance(value, np.ndarray | np.generic) and (
        is_array_api_obj(value) or hasattr(value, "__dlpack__")
    ):
        value = convert_to_numpy(value, name)
    is_extension_dtype = isinstance(value, np.ndarray) and value.dtype.kind == "V"
    if is_extension_dtype and np.can_cast(value.dtype, np.float32):  # such as bfloat16
        return value.astype(np.float32)
    return value


def get_frame_labels(table: Any) -> ColumnLabels:
    """Return the column labels of a data frame, which may have any type, or None for an array."""
    return get_column_labels(table, "X") if nw.dependencies.is_into_dataframe(table) else None


def align_columns(table: Any, expected_labels: ColumnLabels, name: str) -> Any:
    """Return `table` with its columns in the order of `expected_labels`."""
    labels = get_frame_labels(table)
    if expected_labels is None or labels is None or labels == expected_labels:
        return table
    if is_positional(labels, expected_labels):
        return table
    index_by_label = {label: index for index, label in enumerate(labels)}
    missing_labels = [label for label in expected_labels if label not in index_by_label]
    if missing_labels or len(labels) != len(expected_labels):
        unexpected_labels = [label for label in labels if label not in expected_labels]
        raise ValueError(
            f"The column labels of {name} must be those seen in training. "
            f"Missing: {missing_labels[:10]}. Unexpected: {unexpected_labels[:10]}."
        )
    column_indices = [index_by_label[label] for label in expected_labels]
    if nw.dependencies.is_pandas_like_dataframe(table):
        return table.iloc[:, column_indices]
    return nw.from_native(table, eager_only=True)[:, column_indices].to_native()


def validate_columns(estimator: Any, table: Any, *, reset: bool) -> Any:
    """Record the columns of `table` in `estimator` if `reset`, or else check them against it.

    Return a data frame, a two-dimensional NumPy array or a CSR matrix, with the column order of
    training.
    """
    table = convert_to_host(table, "X")
    labels = get_frame_labels(table)
    if labels is None:
        table = _convert_to_matrix(table, accept_sparse=get_tags(estimator).input_tags.sparse)
    is_arrow = nw.dependencies.is_pyarrow_table(table)
    has_string_labels = labels is not None and (
        is_arrow or all(isinstance(label, str) for label in table.columns)
    )
    # scikit-learn's checks require an error for reordered names, which validate_data raises.
    requires_same_order = (
        has_string_labels and hasattr(estimator, "feature_names_in_") and not is_arrow
    )
    if reset:
        estimator._column_labels = labels
    elif not requires_same_order:
        table = align_columns(table, estimator._column_labels, "X")
    # validate_data rejects labels of mixed types, so it checks only the width of such a table.
    table_to_check = table if labels is None or has_string_labels else np.empty((0, len(labels)))
    validate_data(estimator, table_to_check, skip_check_array=True, reset=reset)
    return table


def _convert_to_matrix(table: Any, *, accept_sparse: bool) -> Array:
    if np.ma.isMaskedArray(table):
        raise TypeError(
            "X is a masked array. Replace its masked values with NaN: X.filled(np.nan)."
        )
    # NumPy would convert a list's numbers to strings if any of its values were a string.
    dtype = object if isinstance(table, list | tuple) else None
    sparse_format = "csr" if accept_sparse else False
    return check_array(table, sparse_format, dtype=dtype, ensure_all_finite=False, input_name="X")
