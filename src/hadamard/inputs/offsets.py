"""Columns whose offset is too large for float32, such as Unix time, are centered before the cast.

A network's `offsets` has a float64 array for the field "x" or "y", with 0 for the other columns.
The mean in its state is what remains after that offset.
"""

from collections.abc import Sequence

import numpy as np

from hadamard.backend import Backend
from hadamard.inputs.arrays import copy_rows_to_host
from hadamard.program import Array, Arrays
from hadamard.utils.indexing import iter_blocks

SCALING_LAYERS = {"x": "input_scaling", "y": "target_scaling"}
_MAX_SPACING = 1e-3  # between a column's float32 values, as a fraction of its standard deviation
_MIN_RELATIVE_STD = 1e-14  # a smaller std / mean is float64 rounding error in a constant


def compute_offset(mean: Array, std: Array, dtype: str) -> Array | None:
    """Return `mean` in the columns that `dtype` cannot resolve, or None if there are none."""
    if dtype == "float64":
        return None
    magnitude = np.abs(mean, dtype=np.float64)
    is_varying = std > np.maximum(magnitude * _MIN_RELATIVE_STD, np.finfo(dtype).tiny)
    is_unresolved = is_varying & (magnitude * np.finfo(dtype).eps > std * _MAX_SPACING)
    return np.where(is_unresolved, mean, 0.0) if is_unresolved.any() else None


def expand_target_offset(offset: Array, output_units: Sequence[str]) -> Array:
    """Return the offset of each output, from that of each target."""
    return np.concatenate([offset * (unit == "location") for unit in output_units])


def subtract_offsets(
    data: Arrays, offsets: Arrays, dtype: str, backend: Backend
) -> dict[str, Array]:
    """Return `data` with a centered NumPy copy of each field that has an offset."""
    centered = dict(data)
    for field in offsets.keys() & data.keys():
        array = data[field]
        centered[field] = np.empty(array.shape, dtype)
        for block in iter_blocks(*array.shape):
            rows = copy_rows_to_host(array, range(block.start, block.stop), backend)
            centered[field][block] = rows - offsets[field]
    return centered
