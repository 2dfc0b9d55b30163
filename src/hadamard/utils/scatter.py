"""Scatter-add, which the Array API standard lacks, for any namespace."""

from typing import Any

import numpy as np


def scatter_add(xp: Any, indices: Any, updates: Any, length: int) -> Any:
    """Return the transpose of `take_along_axis` on axis 0, with shape `(length, columns)`.

    Each `updates[i, j]` is added to the element `[indices[i, j], j]`. The two arrays have one
    shape. The order of the additions is the same at every call.
    """
    if hasattr(xp, "scatter_add_rows"):  # a tracing or a differentiating namespace
        return xp.scatter_add_rows(indices, updates, length)
    width = updates.shape[1]
    if hasattr(updates, "at"):  # JAX
        sums = xp.zeros((length, width), dtype=updates.dtype)
        return sums.at[indices, xp.arange(width, dtype=indices.dtype)].add(updates, mode="clip")
    host_indices, host_updates = convert_to_host(indices), convert_to_host(updates)
    sums = np.zeros(length * width, host_updates.dtype)
    offsets = host_indices.astype(np.intp) * width + np.arange(width)
    np.add.at(sums, offsets.ravel(), host_updates.ravel())
    return xp.asarray(sums.reshape(length, width))


def convert_to_host(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else np.from_dlpack(array, device="cpu")
