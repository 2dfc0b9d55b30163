"""Chooses the float64 offsets that inputs/offsets.py subtracts from the data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hadamard.backend import RowIndices
from hadamard.inputs.arrays import copy_rows_to_host, is_sparse
from hadamard.inputs.data import BatchFields
from hadamard.inputs.offsets import SCALING_LAYERS, compute_offset
from hadamard.program import Array, Arrays
from hadamard.runtime.engine import Engine, TrainState
from hadamard.runtime.updates import get_parameters
from hadamard.training.statistics import (
    ColumnStatistics,
    compute_statistics,
    exclude_unscaled_inputs,
    list_unfitted_layers,
)

type Statistics = dict[str, ColumnStatistics]  # by data field

# The rounding error allowed in the mean of a constant target, which is scaled with a std of 1.
_MAX_CONSTANT_ERROR = 1e-3


def choose_centering_offsets(
    engine: Engine, train_state: TrainState, data: BatchFields
) -> TrainState:
    """Return `train_state` with the offsets that `data` needs, if its scaling is not yet fitted."""
    offsets = choose_shared_offsets([engine], [train_state], data, [range(data["x"].shape[0])])
    if offsets.keys() == train_state.spec.offsets.keys():
        return train_state
    return train_state._replace(spec=replace(train_state.spec, offsets=offsets))


def choose_shared_offsets(
    engines: Sequence[Engine],
    train_states: Sequence[TrainState],
    data: BatchFields,
    rows_by_network: Sequence[RowIndices],
) -> Arrays:
    """Return offsets with which one copy of `data` is precise enough for every network's rows."""
    offsets: dict[str, Array] = {}
    for train_state in train_states:
        offsets.update(train_state.spec.offsets)
    dtype = engines[0].dtype
    cache: dict[object, ColumnStatistics] = {}
    all_statistics = [
        _measure_unfitted_fields(engine, train_state, data, row_indices, cache)
        for engine, train_state, row_indices in zip(
            engines, train_states, rows_by_network, strict=True
        )
    ]
    for statistics in all_statistics:
        for field, (mean, std) in statistics.items():
            if field == "y":
                is_inexact = np.abs(mean.astype(dtype) - mean) > _MAX_CONSTANT_ERROR
                std = np.where((std == 0) & is_inexact, 1.0, std)
            offset = compute_offset(mean, std, dtype)
            if offset is not None:
                previous = offsets.get(field, 0)
                offsets[field] = np.where(previous == 0, offset, previous)
    if offsets and len(engines) > 1:
        for index, statistics in enumerate(all_statistics):
            _check_resolution(index, engines[index], train_states[index], statistics, offsets)
    return offsets


def _measure_unfitted_fields(
    engine: Engine,
    train_state: TrainState,
    data: BatchFields,
    row_indices: RowIndices,
    cache: dict[object, ColumnStatistics],
) -> Statistics:
    """Return float64 statistics of the unfitted fields whose dtype is wider than the network's."""
    rows_key = row_indices if isinstance(row_indices, range) else id(row_indices)
    statistics = {}
    for _, field in list_unfitted_layers(engine, train_state, data):
        array = data[field]
        data_dtype = copy_rows_to_host(array, range(1), engine.backend).dtype
        if not (np.can_cast(data_dtype, engine.dtype) or is_sparse(array)):
            key = field, rows_key
            if key not in cache:
                cache[key] = compute_statistics(array, row_indices, "float64", engine.backend)
            statistics[field] = exclude_unscaled_inputs(train_state.spec.model, field, cache[key])
    return statistics


def _check_resolution(
    index: int, engine: Engine, train_state: TrainState, statistics: Statistics, offsets: Arrays
) -> None:
    """Raise if the shared `offsets` leave too little precision for the data of `nets[index]`."""
    for field, offset in offsets.items():
        if field in statistics:
            mean, std = statistics[field]
        else:
            values, layer = get_parameters(engine, train_state), SCALING_LAYERS[field]
            is_changed = offset != train_state.spec.offsets.get(field, 0)
            mean, std = values[f"{layer}.mean"], values[f"{layer}.deviation"] * is_changed
        residual_offset = compute_offset(mean - offset, std, engine.dtype)
        if residual_offset is not None:
            column = np.flatnonzero(residual_offset)[0]
            raise ValueError(
                f"Column {column} of {field} has a mean of {mean[column]:.10g} for nets[{index}] "
                f"and {offset[column]:.10g} for another network. One {engine.dtype} copy cannot "
                'resolve both. Call fit for each network, or use dtype="float64".'
            )
