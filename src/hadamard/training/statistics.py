"""The column statistics to which a network's scaling is fitted."""

from typing import NamedTuple

import numpy as np

from hadamard.backend import Backend, RowIndices
from hadamard.equations.layers import Standardize
from hadamard.equations.model import Model
from hadamard.inputs.arrays import copy_rows_to_host, is_sparse
from hadamard.inputs.data import BatchFields
from hadamard.inputs.loader import convert_to_index
from hadamard.inputs.sparse import compute_column_magnitudes
from hadamard.program import Array
from hadamard.runtime.engine import Engine, TrainState
from hadamard.utils.indexing import iter_blocks


class ColumnStatistics(NamedTuple):
    mean: Array
    std: Array  # 0 for a constant column


class ScalingLayer(NamedTuple):
    layer: Standardize
    field: str  # the data field that it standardizes


def exclude_unscaled_inputs(
    model: Model, field: str, statistics: ColumnStatistics
) -> ColumnStatistics:
    """Return the `statistics` of `field`, with mean 0 and std 1 for the unscaled inputs."""
    is_unscaled = np.arange(len(statistics.mean)) < model.unscaled_input_count * (field == "x")
    return ColumnStatistics(
        np.where(is_unscaled, 0.0, statistics.mean), np.where(is_unscaled, 1.0, statistics.std)
    )


def list_unfitted_layers(
    engine: Engine, train_state: TrainState, data: BatchFields
) -> list[ScalingLayer]:
    """Return the scaling layers that neither training nor `set_parameters` has assigned."""
    if train_state.spec.is_scaling_fitted:
        return []
    model = train_state.spec.model
    layers = []
    for layer, field in ((model.input_scaling, "x"), (model.target_scaling, "y")):
        if layer and field in data:
            values = engine.fetch_values(train_state, layer.statistic_shapes())
            if not values[layer.key("mean")].any() and (values[layer.key("deviation")] == 1).all():
                layers.append(ScalingLayer(layer, field))
    return layers


def compute_statistics(
    array: Array,
    row_indices: RowIndices,
    dtype: str,
    backend: Backend,
    weights: Array | None = None,
) -> ColumnStatistics:
    """Return each column's mean and standard deviation, after rounding the values to `dtype`.

    Rows whose entry in `weights` is 0 are excluded. A sparse array is scaled to the range from
    −1 to 1 instead, because dividing by the std would magnify its rare columns.
    """
    if is_sparse(array):
        rows = array[convert_to_index(row_indices)]
        if weights is not None:
            rows = rows[weights[convert_to_index(row_indices)] != 0]
        return ColumnStatistics(np.zeros(array.shape[1]), compute_column_magnitudes(rows))
    row_count = 0
    center = sums = square_sums = np.zeros(array.shape[1])
    for block in iter_blocks(len(row_indices), array.shape[1]):
        # Round to `dtype` in C order, so that the input's dtype and layout do not affect the bits.
        block_values = np.ascontiguousarray(
            copy_rows_to_host(array, row_indices[block], backend), dtype
        )
        block_values = block_values.astype(np.float64, copy=False)
        if weights is not None:
            block_values = block_values[weights[convert_to_index(row_indices[block])] != 0]
        if len(block_values) and not row_count:
            # Centering on the first block's mean avoids catastrophic cancellation.
            center = np.mean(block_values, axis=0)
        block_values = block_values - center
        row_count += len(block_values)
        sums = sums + np.einsum("ij->j", block_values)
        square_sums = square_sums + np.einsum("ij,ij->j", block_values, block_values)
    mean = center + sums / row_count
    std = np.sqrt(np.maximum(square_sums / row_count - (sums / row_count) ** 2, 0))
    float_info = np.finfo(dtype)
    is_varying = (std > np.abs(mean) * float_info.eps) & (std > float_info.tiny)
    return ColumnStatistics(mean, np.where(is_varying, std, 0.0))
