"""Validates sample and class weights, and combines them into one weight for each row."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from hadamard.backend import Backend
from hadamard.inputs.arrays import check_finite, convert_to_array, copy_to_host
from hadamard.program import Array
from hadamard.utils.indexing import iter_blocks

type ClassWeight = Mapping[int, float] | str | None


def compute_row_weights(
    sample_weight: Any,
    class_weight: ClassWeight,
    classes: Array | None,
    class_count: int,
    is_used: Array,
    dtype: str,
    backend: Backend,
) -> Array:
    """Return a float64 weight for each row, which is zero where the mask `is_used` is false."""
    row_count = len(is_used)
    weights = is_used.astype(np.float64)
    if sample_weight is not None:
        weights *= _validate_sample_weight(sample_weight, row_count, dtype, backend)
    if class_weight is not None:
        if classes is None:
            raise ValueError("class_weight needs one class for each row. Use sample_weight here.")
        class_weights = _compute_class_weights(class_weight, classes, is_used, class_count)
        for block in iter_blocks(row_count):
            weights[block] *= class_weights[classes[block]]
    if not weights.any():
        raise ValueError(
            "Every row has a weight of zero. Set sample_weight and class_weight so that at least "
            "one row has a positive weight."
        )
    return weights


def _validate_sample_weight(value: Any, row_count: int, dtype: str, backend: Backend) -> Array:
    weights = copy_to_host(convert_to_array(value, "sample_weight", backend), backend)
    if weights.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"x has {row_count} rows, but sample_weight has shape {weights.shape}. "
            "Pass one weight for each row."
        )
    check_finite(weights, "sample_weight", dtype)
    if weights.min() < 0:
        raise ValueError(
            f"sample_weight is negative at row {weights.argmin()}: {weights.min()}. "
            "Weights must be at least 0."
        )
    return weights.reshape(row_count)


def _compute_class_weights(
    class_weight: ClassWeight, classes: Array, is_used: Array, class_count: int
) -> Array:
    if isinstance(class_weight, str) and class_weight == "balanced":
        counts = count_class_rows(classes[is_used], class_count)
        return counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)
    if not isinstance(class_weight, Mapping):
        raise ValueError(f'class_weight must be a dict or "balanced", not {class_weight!r}.')
    weights = np.ones(class_count)
    for label, weight in class_weight.items():
        if label not in range(class_count):
            raise ValueError(
                f"class_weight names class {label!r}, but the classes are 0 to {class_count - 1}."
            )
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(
                f"class_weight[{label}] must be a number of at least 0, not {weight!r}."
            )
        weights[int(label)] = weight
    return weights


def count_class_rows(classes: Array, class_count: int) -> Array:
    """Return each class's row count. Blocks keep `bincount` from copying all labels to int64."""
    return sum(
        np.bincount(classes[block], minlength=class_count) for block in iter_blocks(len(classes))
    )
