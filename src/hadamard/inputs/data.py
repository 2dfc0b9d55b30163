"""Validates a call's data, and returns it as the fields of a batch."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np

from hadamard.backend import Backend
from hadamard.equations.losses import Loss
from hadamard.equations.model import Model
from hadamard.inputs.arrays import copy_rows_to_host, copy_to_host, get_namespace, is_sparse
from hadamard.inputs.features import Labels, validate_features
from hadamard.inputs.offsets import subtract_offsets
from hadamard.inputs.sparse import check_sparse_model
from hadamard.inputs.targets import convert_targets, reorder_target_columns, validate_targets
from hadamard.model.derivative_check import check_loss
from hadamard.program import Array, Arrays

# "x", then "y" or "labels" if there are targets, then "weights" if there are any.
type BatchFields = dict[str, Array]


@dataclass(frozen=True, eq=False)
class DataSpec:
    """The properties of a network that determine how its data is validated."""

    model: Model
    dtype: str
    columns: Labels | None = None  # the column labels of the training frame
    target_columns: Labels | None = None  # those of its targets, if there were several
    is_scaling_fitted: bool = False
    offsets: Arrays = field(default_factory=dict)  # see offsets.py
    has_initial_weights: bool = False  # whether only training has changed the weights
    # Values derived from the fields that are too slow to compute at every call.
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def may_have_offsets(self) -> bool:
        """Whether the inputs have offsets, or may get them when the scaling is fitted."""
        may_get_scaling = self.has_initial_weights or self.model.input_scaling is not None
        return "x" in self.offsets or (may_get_scaling and not self.is_scaling_fitted)


def prepare_inference_data(backend: Backend, spec: DataSpec, x: Any) -> BatchFields:
    """Validate `x` and subtract its offsets."""
    data = {"x": validate_inputs(backend, spec, x)}
    return center_data(backend, spec, data) if spec.offsets else data


def prepare_evaluation_data(backend: Backend, spec: DataSpec, x: Any, y: Any) -> BatchFields:
    """Validate `x` and `y`, and subtract their offsets."""
    return center_data(backend, spec, validate_training_data(backend, spec, x, y))


def center_data(backend: Backend, spec: DataSpec, data: BatchFields) -> BatchFields:
    """Subtract the network's offsets from validated `data`."""
    return subtract_offsets(data, spec.offsets, spec.dtype, backend)


def validate_inputs(backend: Backend, spec: DataSpec, x: Any) -> Array:
    """Return `x` as an array, with its offsets not yet subtracted."""
    model = spec.model
    x = validate_features(x, model.inputs, spec.columns, spec.dtype, backend, spec.may_have_offsets)
    if type(x) is not np.ndarray and is_sparse(x):
        check_sparse_model(model, "x" in spec.offsets)
        if model.inputs == 1:  # a graph has no matrix of one row
            return x.toarray()
    if model.unscaled_input_count:
        check_unscaled_inputs(backend, model, x)
    return x


def check_unscaled_inputs(backend: Backend, model: Model, x: Array) -> None:
    columns = copy_to_host(x[:, : model.unscaled_input_count], backend)
    model.configured_layers[0].check_inputs(columns)


def check_dense(x: Any, feature: str) -> None:
    if is_sparse(x):
        raise TypeError(f"x is sparse, but {feature} needs dense rows. Pass x.toarray().")


def validate_training_data(backend: Backend, spec: DataSpec, x: Any, y: Any) -> BatchFields:
    """Return `x` and `y` as batch fields, with their offsets not yet subtracted."""
    return add_targets(backend, spec, validate_inputs(backend, spec, x), y)


def add_targets(backend: Backend, spec: DataSpec, x: Array, y: Any) -> BatchFields:
    """Like `validate_training_data`, for an `x` that is already validated."""
    model = spec.model
    if spec.target_columns:
        y = reorder_target_columns(y, spec.target_columns, backend)
    y = convert_targets(y, x.shape[0], spec.dtype, backend)
    targets = validate_targets(y, model)
    if model.loss.is_user_defined:
        cache_key = ("loss checked", y.shape[1])
        if cache_key not in spec.cache:
            sample = _sample_targets(y, backend)
            check_loss(cast(Loss, model.loss), model.output, model.outputs, sample)
            spec.cache[cache_key] = True
    return {"x": x, **targets}


def validate_optional_data(backend: Backend, spec: DataSpec, x: Any, y: Any) -> BatchFields:
    """Like `validate_training_data`, for a loss with other terms: `y`, or both, may be None."""
    if y is None:
        return {} if x is None else {"x": validate_inputs(backend, spec, x)}
    return validate_training_data(backend, spec, x, y)


def _sample_targets(y: Array, backend: Backend) -> Array:
    """Return 16 rows of `y` in a NumPy array, for checking the gradient of a user-defined loss."""
    xp = get_namespace(y)
    row_count, column_count = y.shape
    row_indices = np.linspace(0, row_count - 1, 16, dtype=np.int64)
    # The minimum and the maximum make the sample vary, however imbalanced the targets are.
    row_indices[1] = int(xp.argmin(y)) // column_count
    row_indices[2] = int(xp.argmax(y)) // column_count
    return copy_rows_to_host(y, row_indices, backend)
