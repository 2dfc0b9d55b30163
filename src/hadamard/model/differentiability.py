"""Checks that a model has the derivatives by its inputs that a call asks for."""

from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral

import numpy as np

from hadamard.equations.activations import AnyActivation, Softmax
from hadamard.equations.autodiff.taylor import MultiIndex
from hadamard.equations.autodiff.transforms import differentiate_elementwise
from hadamard.equations.layers import Activate
from hadamard.equations.model import OUTPUT, Model

MAX_ORDER = 4
_GRID_STEP = 1e-3
_GRID = (np.arange(-8000, 8000)[:, None] + 0.37) * _GRID_STEP  # avoids integers and their halves


def validate_derivative(model: Model, inputs: Sequence[object]) -> MultiIndex:
    """Return the multi-index for the arguments of `derivative`, if `model` has that derivative."""
    columns = []
    for column in inputs:
        if isinstance(column, bool) or not isinstance(column, Integral):
            raise TypeError(f"derivative takes input indices, as in (0, 0), not {column!r}.")
        if not 0 <= int(column) < model.inputs:
            raise ValueError(
                f"derivative got the input index {column}, but the network has {model.inputs} "
                f"inputs, numbered 0 to {model.inputs - 1}."
            )
        columns.append(int(column))
    if len(columns) > MAX_ORDER:
        raise ValueError(f"derivative got {len(columns)} indices, but the limit is {MAX_ORDER}.")
    index = tuple(sorted(columns))
    if index:
        check_derivative(model, index)
    return index


def check_derivative(model: Model, index: MultiIndex) -> None:
    for layer in (*model.all_layers, Activate(model.output, name=OUTPUT)):
        layer.check_derivative(index)
        activation = layer.get_activation()
        if activation and _has_jump(activation, len(index) - 1):
            raise ValueError(
                f"The activation {activation.name!r} has no derivative of order {len(index)}, "
                "because the one below it is discontinuous. Use a smooth activation, such as "
                '"tanh", "gelu", "silu" or hd.Sine().'
            )


@lru_cache(maxsize=256)
def _has_jump(activation: AnyActivation, order: int) -> bool:
    """Return whether a derivative of `activation` of an order from 1 to `order` is discontinuous.

    Between two points of a fine grid, it then changes by more than the next derivative allows.
    """
    if order < 1 or isinstance(activation, Softmax):
        return False
    with np.errstate(all="ignore"):
        lower, higher = (
            differentiate_elementwise(np, activation.forward, _GRID, n)[:, 0]
            for n in (order, order + 1)
        )
        # The largest slope within two points, because the slope may peak between them.
        slopes = np.lib.stride_tricks.sliding_window_view(np.abs(higher), 6).max(axis=1)
        tolerance = 1e-9 * (1 + np.abs(lower[2:-3]))
        is_jump = np.abs(np.diff(lower))[2:-2] > 4 * _GRID_STEP * slopes + tolerance
    return bool(is_jump.any()) or _has_jump(activation, order - 1)
