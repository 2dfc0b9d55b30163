"""Validates `y`, and determines whether it contains class indices or target outputs."""

from typing import Any, NamedTuple

import numpy as np

from hadamard.backend import Backend
from hadamard.equations.activations import Softmax
from hadamard.equations.losses import AnyLoss
from hadamard.equations.model import Model
from hadamard.inputs.arrays import check_finite, convert_to_array, copy_to_host, get_namespace
from hadamard.inputs.features import Labels, get_column_labels, select_columns
from hadamard.model.config import ModelConfig
from hadamard.program import Array, Arrays
from hadamard.utils.indexing import iter_blocks

_CLASS_KINDS = ("categorical", "binary")
_UNSIGNED_DTYPES = {4: np.uint32, 8: np.uint64}  # by item size
_MAX_INFERRED_CLASS_COUNT = 100_000  # for a network that takes its widths from the data


class _TargetRange(NamedTuple):
    minimum: float
    maximum: float
    description: str


_TARGET_RANGES = {
    "categorical": _TargetRange(
        0.0, 1.0, "probabilities from 0 to 1, or one column of class indices"
    ),
    "binary": _TargetRange(0.0, 1.0, "targets from 0 to 1"),
    "count": _TargetRange(0.0, np.inf, "counts, which are at least 0"),
}


def reorder_target_columns(y: Any, columns: Labels, backend: Backend) -> Any:
    """Return the `columns` of the frame `y` in order, or `y` itself if it has none of them."""
    if set(get_column_labels(y, "y") or ()).isdisjoint(columns):
        return y
    arrays = select_columns(y, columns, "y", backend)
    return np.stack(list(arrays.values()), axis=1)


def convert_targets(y: Any, row_count: int, dtype: str, backend: Backend) -> Array:
    """Return `y` as a finite array of shape `(row_count, k)`."""
    y = convert_to_array(y, "y", backend)
    if y.ndim > 2:
        raise ValueError(f"y must be (rows,) or (rows, outputs), but has shape {tuple(y.shape)}.")
    if y.ndim == 1 and row_count > 1:
        y = y[:, None]
    elif y.ndim < 2:
        is_single_row = row_count == 1 and y.size
        y = get_namespace(y).reshape(y, (1, -1) if is_single_row else (y.size, 1))
    if y.shape[0] != row_count:
        raise ValueError(
            f"x has {row_count} rows, but y has {y.shape[0]}. Pass one target for each row of x."
        )
    if not y.shape[1]:
        raise ValueError("y has no columns. Pass at least one target column.")
    check_finite(y, "y", dtype)
    return y


def infer_output_count(y: Array, model_config: ModelConfig) -> int:
    """Return the number of outputs that a network needs for the targets `y`."""
    xp = get_namespace(y)
    loss = model_config.resolve_loss()
    if model_config.loss is None and not xp.isdtype(y.dtype, "real floating"):
        raise ValueError(
            "y contains integers, which may be classes or counts. "
            'Pass loss="cross_entropy" for classification, '
            'or loss="quadratic" or loss="poisson" for regression.'
        )
    if y.shape[1] > 1 or loss.target_kind not in _CLASS_KINDS:
        return y.shape[1] * (len(loss.output_units) or 1)
    class_count = int(xp.max(y)) + 1
    if class_count > _MAX_INFERRED_CLASS_COUNT:
        raise ValueError(
            f"y contains class {class_count - 1:,}. Number the classes from 0, or pass the widths "
            "in `layers`."
        )
    if loss.target_kind == "binary" and class_count <= 2:
        return 1
    return max(class_count, 2)


def validate_targets(y: Array, model: Model) -> Arrays:
    """Return `y` as one batch field: "labels" for class indices, and "y" otherwise."""
    loss, column_count = model.loss, y.shape[1]
    if loss.output_units and column_count != model.target_count:
        raise ValueError(
            f"y has {column_count} columns, but the network has {model.outputs} outputs, and "
            f"loss={loss.name!r} uses {len(loss.output_units)} for each column."
        )
    if loss.target_kind == "any" or loss.output_units:
        return {"y": y}
    if column_count == model.outputs:
        if loss.target_kind in _TARGET_RANGES:
            _check_range(y, loss)
        return {"y": y}
    if column_count == 1 and loss.accepts_labels:
        return {"labels": _validate_labels(y[:, 0], model.outputs)}
    raise ValueError(
        f"y has {column_count} columns, but the network has {model.outputs} outputs. "
        "Pass one column for each output."
    )


def extract_classes(field: str, y: Array, model: Model, backend: Backend) -> Array | None:
    """Return each row's class index in a NumPy array, or None if a row has no single class."""
    if field == "y" and model.loss.target_kind not in _CLASS_KINDS:
        return None
    y = copy_to_host(y, backend)
    if field == "labels":
        return y
    if model.loss.target_kind == "binary":
        return (y[:, 0] > 0.5).view(np.uint8) if model.outputs == 1 else None
    classes = np.empty(len(y), np.uint32)
    for block in iter_blocks(len(y), model.outputs):  # argmax copies a non-contiguous array
        classes[block] = np.argmax(y[block], axis=1)
    return classes


def are_class_targets(data: Arrays, model: Model) -> bool:
    """Return whether the targets are class indices or probabilities, one-hot rows, or 0 and 1."""
    if "labels" in data or isinstance(model.output, Softmax):
        return True
    if model.loss.target_kind == "binary":
        return True
    if "y" not in data or model.loss.output_units:  # without "y", the loss has only constraints
        return False
    y = data["y"]
    xp = get_namespace(y)
    may_be_indices = y.shape[1] == 1 and model.outputs > 1
    max_class = model.outputs - 1 if may_be_indices else 1
    blocks = iter_blocks(*y.shape) if xp is np else [slice(None)]
    for block in blocks:
        values = xp.astype(y[block, :], xp.float32)
        if not xp.all(xp.clip(xp.round(values), 0.0, float(max_class)) == values):
            return False
    return True


def _check_range(y: Array, loss: AnyLoss) -> None:
    xp = get_namespace(y)
    valid_range = _TARGET_RANGES[loss.target_kind]
    if float(xp.min(y)) < valid_range.minimum or float(xp.max(y)) > valid_range.maximum:
        is_invalid = (y < valid_range.minimum) | (y > valid_range.maximum)
        row, column = (int(axis_indices[0]) for axis_indices in xp.nonzero(is_invalid))
        raise ValueError(
            f"y contains {float(y[row, column]):g} at row {row}, column {column}, "
            f"but loss={loss.name!r} needs {valid_range.description}."
        )


def _validate_labels(y: Array, output_count: int) -> Array:
    """Check that the vector `y` contains integers in `range(output_count)`, and cast to uint32."""
    if type(y) is np.ndarray and y.dtype.kind in "iu" and y.dtype.isnative:
        # A negative label wraps around to a large unsigned value, so one pass checks both bounds.
        unsigned = y.view(_UNSIGNED_DTYPES[y.itemsize]) if y.itemsize >= 4 else y.astype(np.uint32)
        if unsigned[unsigned.argmax()] < output_count:
            return unsigned.astype(np.uint32, copy=False)
    xp = get_namespace(y)
    if xp.isdtype(y.dtype, "real floating") and not xp.all(xp.floor(y) == y):
        row = int(xp.nonzero(xp.floor(y) != y)[0][0])
        raise ValueError(
            f"y contains {float(y[row]):g} at row {row}. With {output_count} outputs, a single "
            "column of y must contain integer class indices. To predict one value, set layers[-1] "
            "to 1."
        )
    has_negative_label = int(xp.min(y)) < 0
    if has_negative_label or int(xp.max(y)) >= output_count:
        row = int(xp.argmin(y) if has_negative_label else xp.argmax(y))
        raise ValueError(
            f"y contains class {int(y[row])} at row {row}, but the network has {output_count} "
            f"outputs (classes 0 to {output_count - 1}). "
            "Number the classes from 0, or increase layers[-1]."
        )
    return xp.astype(y, xp.uint32)
