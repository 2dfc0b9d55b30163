"""Batch normalization and layer normalization."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hadamard.equations.layer import (
    Backward,
    Forward,
    InitContext,
    Layer,
    Mode,
    is_user_defined,
    validate_widths,
)
from hadamard.program import Array, Arrays, Namespace, Shape
from hadamard.utils.validation import validate_float


def _validate_eps(layer: BatchNorm | LayerNorm) -> None:
    argument = f"{type(layer).__name__}'s eps"
    object.__setattr__(layer, "eps", validate_float(argument, layer.eps))
    if not layer.eps:
        raise ValueError(f"{argument} must be above 0, not {layer.eps}.")


@dataclass(frozen=True)
class BatchNorm(Layer, is_built_in=True):
    """Batch normalization (Ioffe and Szegedy, 2015), like PyTorch's `nn.BatchNorm1d`.

    For each feature, the output is scale · (a − mean) / √(variance + eps) + shift. Training uses
    the mean and variance of the batch. Inference, and a frozen layer, use their running averages.

    Its arrays in `Network.parameters` are `batch_norm1.scale` and `batch_norm1.shift`, which are
    trained, and the running averages `batch_norm1.mean` and `batch_norm1.variance`.

    Parameters
    ----------
    width : int
        The number of features.
    eps : float, default=1e-5
        Added to the variance. It must be positive.
    momentum : float, default=0.1
        The weight of the current batch in the running averages, from 0 to 1.

    Attributes
    ----------
    name : str
        Assigned by the network: `batch_norm1`, `batch_norm2` and so on.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([hd.Dense(3, 2, bias=False), hd.BatchNorm(2), "relu", hd.Dense(2, 1)])
    >>> net.parameters["batch_norm1.variance"].tolist()
    [1.0, 1.0]
    """

    width: int
    eps: float = 1e-5
    momentum: float = 0.1

    uses_batch_statistics: ClassVar[bool] = True
    is_columnwise: ClassVar[bool] = True

    def __post_init__(self) -> None:
        validate_widths(self, "width")
        _validate_eps(self)
        object.__setattr__(self, "momentum", validate_float("BatchNorm's momentum", self.momentum))
        if self.momentum > 1:
            raise ValueError(f"BatchNorm's momentum must be from 0 to 1, not {self.momentum}.")

    def parameter_shapes(self) -> dict[str, Shape]:
        return {self.key("scale"): (self.width,), self.key("shift"): (self.width,)}

    def statistic_shapes(self) -> dict[str, Shape]:
        return {self.key("mean"): (self.width,), self.key("variance"): (self.width,)}

    def forward(self, xp: Namespace, values: Arrays, a: Array, mode: Mode) -> Forward:
        uses_batch = mode.training and self.name not in mode.frozen
        mean, variance = values[self.key("mean")], values[self.key("variance")]
        statistics = {}
        if uses_batch:
            row_count = mode.scalars["rows"]
            mean = xp.sum(a, axis=0) / row_count
            variance = xp.sum(xp.square(a - mean), axis=0) / row_count
            unbiased_variance = variance * (row_count / (row_count - 1))
            for part, batch_value in (("mean", mean), ("variance", unbiased_variance)):
                average = values[self.key(part)]
                statistics[self.key(part)] = average + self.momentum * (batch_value - average)
        inverse_std = 1 / xp.sqrt(variance + self.eps)
        normalized = (a - mean) * inverse_std
        scale = values[self.key("scale")]

        def backward(gradient: Array) -> Backward:
            shift_gradient = xp.sum(gradient, axis=0)
            scale_gradient = xp.sum(gradient * normalized, axis=0)
            if uses_batch:  # the mean and the variance depend on every row
                gradient = gradient - shift_gradient / row_count
                gradient = gradient - normalized * (scale_gradient / row_count)
            gradients = {self.key("scale"): scale_gradient, self.key("shift"): shift_gradient}
            return Backward(gradient * (scale * inverse_std), gradients)

        return Forward(normalized * scale + values[self.key("shift")], backward, statistics)

    def initialize(self, context: InitContext) -> dict[str, Array]:
        return {self.key(part): np.ones(self.width) for part in ("scale", "variance")}

    def compute_per_sample_gradients(
        self, values: Arrays, a: Array, output_gradient: Array
    ) -> dict[str, Array]:
        if is_user_defined(self):  # a subclass may override `forward`
            return super().compute_per_sample_gradients(values, a, output_gradient)
        std = (values[self.key("variance")] + self.eps) ** 0.5
        normalized = (a - values[self.key("mean")]) / std
        return {self.key("scale"): output_gradient * normalized, self.key("shift"): output_gradient}

    def format_details(self) -> str:
        return ""


@dataclass(frozen=True)
class LayerNorm(Layer, is_built_in=True):
    """Layer normalization (Ba et al., 2016), like PyTorch's `nn.LayerNorm`.

    The output is scale · (a − mean) / √(variance + eps) + shift, with the mean and variance of each
    row. Unlike batch norm, it is the same in training and in inference, at any batch size. Its
    arrays in `Network.parameters` are `layer_norm1.scale` and `layer_norm1.shift`.

    Parameters
    ----------
    width : int
        The number of features, at least 2.
    eps : float, default=1e-5
        Added to the variance. It must be positive.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([hd.LayerNorm(2), hd.Dense(2, 1)])
    >>> net.predict([[3.0, 7.0]], layer="layer_norm1").round(3).tolist()
    [[-1.0, 1.0]]
    """

    width: int
    eps: float = 1e-5

    is_normalization: ClassVar[bool] = True

    def __post_init__(self) -> None:
        validate_widths(self, "width")
        _validate_eps(self)
        if self.width == 1:
            raise ValueError("The layer norm of one feature is constant. Use a width of 2 or more.")

    def parameter_shapes(self) -> dict[str, Shape]:
        return {self.key("scale"): (self.width,), self.key("shift"): (self.width,)}

    def forward(self, xp: Namespace, values: Arrays, a: Array, mode: Mode) -> Forward:
        normalized, inverse_std = self._normalize(xp, a)
        scale = values[self.key("scale")]

        def backward(gradient: Array) -> Backward:
            gradients = {
                self.key("scale"): xp.sum(gradient * normalized, axis=0),
                self.key("shift"): xp.sum(gradient, axis=0),
            }
            gradient = gradient * scale
            projection = normalized * xp.mean(gradient * normalized, axis=1, keepdims=True)
            centered = gradient - xp.mean(gradient, axis=1, keepdims=True)
            return Backward((centered - projection) * inverse_std, gradients)

        return Forward(normalized * scale + values[self.key("shift")], backward)

    def compute_per_sample_gradients(
        self, values: Arrays, a: Array, output_gradient: Array
    ) -> dict[str, Array]:
        if is_user_defined(self):  # a subclass may override `forward`
            return super().compute_per_sample_gradients(values, a, output_gradient)
        normalized, _ = self._normalize(a.__array_namespace__(), a)
        return {self.key("scale"): output_gradient * normalized, self.key("shift"): output_gradient}

    def format_details(self) -> str:
        return ""

    def _normalize(self, xp: Namespace, a: Array) -> tuple[Array, Array]:
        """Return the normalized rows, and the reciprocal of each one's standard deviation."""
        centered = a - xp.mean(a, axis=1, keepdims=True)
        inverse_std = 1 / xp.sqrt(xp.mean(xp.square(centered), axis=1, keepdims=True) + self.eps)
        return centered * inverse_std, inverse_std
