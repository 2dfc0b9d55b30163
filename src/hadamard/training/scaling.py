"""Decides whether a network standardizes its data, and fits the scaling to its first rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hadamard.backend import Backend, RowIndices
from hadamard.equations.model import Model
from hadamard.equations.terms import ConstraintTerm, Term
from hadamard.inputs.arrays import copy_rows_to_host, is_sparse
from hadamard.inputs.data import BatchFields
from hadamard.inputs.sparse import compute_column_magnitudes
from hadamard.program import Array
from hadamard.runtime.engine import Engine, TrainState
from hadamard.runtime.updates import add_scaling_layers
from hadamard.training.constant_columns import neutralize_columns, unmask_columns
from hadamard.training.statistics import (
    compute_statistics,
    exclude_unscaled_inputs,
    list_unfitted_layers,
)

_SAMPLE_ROW_COUNT = 256
# The thresholds of `standardize=None`, which docs/data.md states.
_MAX_RMS = 10.0
_MIN_LARGEST_STD = 0.02
_MIN_STD = 0.01
_MAX_MEAN_TO_STD = 10.0
_MIN_ROWS_FOR_STD = 16  # with fewer rows, a column may have a small std by chance


def may_enable_scaling(engine: Engine, train_state: TrainState) -> bool:
    """Return whether `standardize=None` still lets `fit` add scaling layers to this network."""
    spec, model_config = train_state.spec, engine.model_config
    return (
        not train_state.steps
        and model_config.standardize is None
        and not spec.model.input_scaling
        and spec.has_initial_weights
        and not (spec.frozen or callable(model_config.init))
    )


def enable_scaling(
    engines: Sequence[Engine],
    train_states: Sequence[TrainState],
    data: BatchFields,
    has_constraints: bool = False,
) -> list[TrainState]:
    """Add scaling layers to all of the networks that lack them, or to none."""
    unscaled_count = 0
    for engine, train_state in zip(engines, train_states, strict=True):
        if not train_state.spec.model.input_scaling:
            if not may_enable_scaling(engine, train_state):
                return list(train_states)
            unscaled_count += 1
    model, backend = train_states[0].spec.model, engines[0].backend
    if unscaled_count == len(engines) and not _needs_scaling(model, data, backend, has_constraints):
        return list(train_states)
    return list(map(add_scaling_layers, engines, train_states))


def _needs_scaling(
    model: Model, data: BatchFields, backend: Backend, has_constraints: bool
) -> bool:
    samples = []
    if is_sparse(data["x"]):
        if compute_column_magnitudes(data["x"]).max() > _MAX_RMS:
            return True
    elif model.unscaled_input_count < model.inputs and not model.layers[0].uses_batch_statistics:
        samples.append(_sample_rows(data["x"], backend)[:, model.unscaled_input_count :])
    if "y" in data and model.can_scale_targets:
        sample = _sample_rows(data["y"], backend)
        if not has_constraints or np.abs(sample).max() > _MAX_RMS:  # see `fit_standardization`
            samples.append(sample)
    return any(map(_is_badly_scaled, samples))


def _is_badly_scaled(sample: Array) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        mean, std = sample.mean(axis=0), sample.std(axis=0)
    if not np.hypot(mean, std).max() <= _MAX_RMS:
        return True
    if len(sample) < _MIN_ROWS_FOR_STD:
        return False
    std[np.ptp(sample, axis=0) == 0] = 0  # a constant's mean may be rounded
    if 0 < std.max() < _MIN_LARGEST_STD:
        return True
    if sample.min() >= 0 and sample.max() <= 1:
        return False
    # A column that is mostly one value, such as a corner pixel, is expected to have a small std.
    lower_quartile, upper_quartile = np.quantile(sample, [0.25, 0.75], axis=0)
    is_narrow = (std < _MIN_STD) | (np.abs(mean) > _MAX_MEAN_TO_STD * std)
    return bool(np.any(is_narrow & (upper_quartile > lower_quartile)))


def fit_standardization(
    engine: Engine,
    train_state: TrainState,
    data: BatchFields,
    row_indices: RowIndices,
    terms: Sequence[Term] = (),
) -> TrainState:
    """Fit the scaling layers to `row_indices` of `data`, whose offsets are already subtracted.

    If `data` is a table of `terms`, the inputs are fitted to all of their rows. Beside a
    constraint, targets are never magnified: they are often boundary values, which may be 0 up to
    rounding, and say little about the solution's range.
    """
    spec = train_state.spec
    if not spec.model.input_scaling:
        return train_state
    if spec.is_scaling_fitted:
        return unmask_columns(engine, train_state, data, row_indices)
    changes: BatchFields = {}
    has_constraints = any(isinstance(term, ConstraintTerm) for term in terms)
    for layer, field in list_unfitted_layers(engine, train_state, data):
        weights = None if has_constraints and field == "x" else data.get("weights")
        statistics = compute_statistics(
            data[field], row_indices, engine.dtype, engine.backend, weights
        )
        mean, std = exclude_unscaled_inputs(spec.model, field, statistics)
        if has_constraints and field == "y":
            std = np.maximum(std, 1.0)
        changes |= {layer.key("mean"): mean, layer.key("deviation"): np.where(std > 0, std, 1.0)}
        if not (train_state.steps or terms or std.all()):
            for name, value in neutralize_columns(engine, train_state, field, std).items():
                # With one dense layer, the inputs and the targets zero parts of the same array.
                is_repeated = name in changes and name.endswith(".weight")
                changes[name] = value * (changes[name] != 0) if is_repeated else value
    return engine.update_state(train_state, replace(spec, is_scaling_fitted=True), changes)


def _sample_rows(array: Array, backend: Backend) -> Array:
    """Return a fixed random sample of rows. A strided sample could alias with periodic data."""
    row_indices: RowIndices = range(array.shape[0])
    if len(row_indices) > _SAMPLE_ROW_COUNT:
        row_indices = np.sort(
            np.random.default_rng(0).choice(len(row_indices), _SAMPLE_ROW_COUNT, replace=False)
        )
    return copy_rows_to_host(array, row_indices, backend).astype(np.float64)
