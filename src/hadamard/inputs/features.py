"""Validates `x`, and matches the columns of a data frame by label."""

import math
from collections import Counter
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from hadamard.backend import Backend
from hadamard.inputs.arrays import check_finite, convert_to_array, get_namespace, is_sparse
from hadamard.inputs.sparse import convert_to_csr
from hadamard.program import Array

type Label = str | int | float | tuple[Label, ...]
type Labels = tuple[Label, ...]

_BLOCK_ROWS = 2048  # rows that are transposed at once, so that they fit in cache


def get_column_labels(frame: Any, name: str = "x") -> Labels | None:
    """Return the normalized column labels of `frame`, or None if it is matched by position."""
    if hasattr(type(frame), "collect"):
        raise TypeError(f"{name} is a lazy frame. Pass {name}.collect().")
    labels = tuple(map(normalize_label, _get_raw_labels(frame)))
    duplicates = [label for label, count in Counter(labels).items() if count > 1]
    if duplicates and all(isinstance(label, int) for label in labels):
        return None  # a concatenation of frames that have the default labels
    if duplicates:
        raise ValueError(
            f"{name} has more than one column called {duplicates[0]!r}. "
            "Rename or drop the duplicates."
        )
    return labels or None


def normalize_label(label: object) -> Label:
    """Return an equal label that is JSON-serializable, or else `str(label)`."""
    if isinstance(label, tuple | list):
        return tuple(map(normalize_label, label))
    if isinstance(label, Integral):
        return int(label)
    if isinstance(label, Real) and math.isfinite(label):
        return float(label)
    return str(label)


def _get_raw_labels(frame: Any) -> Sequence[Any]:
    if hasattr(type(frame), "column_names"):  # PyArrow, whose `columns` are the arrays
        return frame.column_names
    return list(frame.columns) if hasattr(type(frame), "columns") else []


def has_default_labels(labels: Labels) -> bool:
    """Return whether `labels` are the default labels 0, 1, ..."""
    return labels == tuple(range(len(labels)))


def is_positional(labels: Labels, trained_labels: Labels) -> bool:
    """Return whether the columns must be matched by position, because the labels do not help."""
    if has_default_labels(labels) and has_default_labels(trained_labels):
        return len(labels) >= len(trained_labels)  # an extra column could be at any position
    is_disjoint = set(map(str, labels)).isdisjoint(map(str, trained_labels))
    return is_disjoint and (has_default_labels(labels) or has_default_labels(trained_labels))


def select_columns(frame: Any, labels: Labels, name: str, backend: Backend) -> dict[Label, Array]:
    """Return the columns of `frame` that have `labels`, as one-dimensional arrays.

    A label also matches one with the same `str`, because a CSV file turns labels into strings.
    """
    raw_labels = {normalize_label(label): label for label in _get_raw_labels(frame)}
    raw_labels_by_text = {str(label): raw_label for label, raw_label in raw_labels.items()}
    for label in labels:
        if label not in raw_labels and str(label) in raw_labels_by_text:
            raw_labels[label] = raw_labels_by_text[str(label)]
    missing_labels = [label for label in labels if label not in raw_labels]
    if missing_labels:
        raise ValueError(
            f"{name} lacks columns that the network was trained on: {missing_labels}. "
            "Add them, or pass an array to match columns by position."
        )
    columns = {}
    for label in labels:
        column_name = f"{name}'s column {label!r}"
        column = convert_to_array(frame[raw_labels[label]], column_name, backend)
        if column.ndim != 1:
            raise ValueError(
                f"{column_name} contains sequences. Put each number in a separate column."
            )
        columns[label] = column
    return columns


def validate_features(
    x: Any,
    input_count: int | None,
    columns: Labels | None,
    dtype: str,
    backend: Backend,
    may_have_offsets: bool = False,
) -> Array:
    """Return `x` as a finite array of shape `(rows, input_count)`.

    `input_count=None` accepts any width. `columns` are the labels of the training frame. With
    `may_have_offsets`, a frame's values are not rounded to `dtype`.
    """
    if type(x) is not np.ndarray:
        if is_sparse(x):
            return _check_shape(convert_to_csr(x, dtype), input_count)
        if columns and _is_frame_row(x, columns):
            x = x.to_frame().T
        labels = get_column_labels(x)
        if labels:
            if columns and not is_positional(labels, columns):
                labels = columns
            x = _stack_columns(select_columns(x, labels, "x", backend), dtype, may_have_offsets)
    x = convert_to_array(x, "x", backend)
    if x.ndim == 1:
        length = x.shape[0]
        is_column = input_count in (1, None) or not length
        x = get_namespace(x).reshape(x, (length, 1) if is_column else (1, length))
    elif x.ndim != 2:
        hint = " Flatten each sample first: x.reshape(len(x), -1)." if x.ndim else ""
        if x.ndim and x.shape[-1] == input_count:
            hint = f" For a grid of samples, pass x.reshape(-1, {input_count})."
        elif x.ndim and input_count not in (None, math.prod(x.shape[1:])):
            hint = (
                f" Neither its last axis nor its samples have the network's {input_count} inputs."
            )
        raise ValueError(f"x must be (rows, inputs), but has shape {tuple(x.shape)}.{hint}")
    row_count, column_count = x.shape
    if not row_count or column_count != input_count:
        _check_shape(x, input_count)
    check_finite(x, "x", dtype)
    return x


def _check_shape(x: Array, input_count: int | None) -> Array:
    row_count, column_count = x.shape
    if not row_count or not column_count:
        raise ValueError(f"x is empty: it has no {'columns' if row_count else 'rows'}.")
    if column_count != input_count and input_count is not None:
        raise _create_width_error(row_count, column_count, input_count)
    return x


def _create_width_error(row_count: int, column_count: int, input_count: int) -> ValueError:
    if row_count * column_count == input_count and column_count > 1:
        hint = "If it is one image, flatten it: x.reshape(1, -1)."
    elif row_count == input_count:
        hint = "Is it transposed? Each row is one sample."
    else:
        hint = "Pass one column for each input."
    return ValueError(
        f"x has {column_count} columns, but the network has {input_count} inputs. {hint}"
    )


def _is_frame_row(x: Any, columns: Labels) -> bool:
    """Return whether `x` is one row of a pandas frame: a series indexed by column labels."""
    if not (hasattr(type(x), "to_frame") and hasattr(type(x), "index")):
        return False
    if len(columns) > 1:
        labels = set(map(normalize_label, x.index))
        return not labels.isdisjoint(columns) or all(isinstance(label, str) for label in labels)
    # With one input, the series may also be that column, indexed by row labels.
    column = columns[0]
    has_string_index = all(isinstance(label, str) for label in x.index)
    could_be_row = column in x.index and x.name not in (column, None)
    if could_be_row and not has_string_index and not x.index.equals(x.reset_index().index):
        raise ValueError(
            f"x is a series called {x.name!r} whose index contains {column!r}, so it could be "
            "a row or a column. Pass a frame, such as frame.iloc[[0]] or x.to_frame()."
        )
    return has_string_index and column in x.index and x.name != column


def _stack_columns(columns: dict[Label, Array], dtype: str, may_have_offsets: bool) -> Array:
    """Copy `columns` into a row-major matrix, because training reads one row at a time."""
    for label, column in columns.items():
        check_finite(column, f"x's column {label!r}", dtype)
    arrays = list(columns.values())
    if may_have_offsets and not all(np.can_cast(array.dtype, dtype) for array in arrays):
        dtype = "float64"
    matrix = np.empty((len(arrays[0]), len(arrays)), dtype)
    for start in range(0, len(matrix), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        matrix[block] = np.array([array[block] for array in arrays], dtype).T
    return matrix
