"""Running statistics of a regressor's targets, and the offset and scale derived from them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hadamard.program import Array
from hadamard.sklearn.histogram import is_constant_range


@dataclass(frozen=True)
class TargetStatistics:
    """Each array has one element per column of `y`."""

    total_weight: float
    mean: Array
    variance: Array
    minimum: Array
    maximum: Array

    @classmethod
    def from_targets(cls, y: Array, sample_weight: Array | None) -> Self:
        mean = np.average(y, axis=0, weights=sample_weight)
        variance = np.average(np.square(y - mean), axis=0, weights=sample_weight)
        total_weight = len(y) if sample_weight is None else sample_weight.sum()
        return cls(total_weight, mean, variance, y.min(axis=0), y.max(axis=0))

    @property
    def is_constant(self) -> Array:
        return is_constant_range(self.minimum, self.maximum)

    def merge(self, other: Self) -> Self:
        total_weight = self.total_weight + other.total_weight
        fraction = other.total_weight / total_weight
        mean_difference = other.mean - self.mean
        variance = (1 - fraction) * (self.variance + fraction * mean_difference**2)
        return type(self)(
            total_weight,
            self.mean + fraction * mean_difference,
            variance + fraction * other.variance,
            np.minimum(self.minimum, other.minimum),
            np.maximum(self.maximum, other.maximum),
        )

    def compute_scaling(self, *, is_poisson: bool, standardize: bool) -> tuple[Array, Array]:
        """Return the offset and the scale, such that zero weights predict a constant target."""
        zeros, ones = np.zeros_like(self.mean), np.ones_like(self.mean)
        if is_poisson:
            # An offset could make targets negative. With zero weights the output is exp(0) = 1.
            scale = self.mean if standardize else ones
            return zeros, np.where(self.is_constant, self.minimum, scale)
        offset, scale = zeros, ones
        if standardize:
            offset, scale = self.mean, np.sqrt(self.variance)
        return (
            np.where(self.is_constant, self.minimum, offset),
            np.where(self.is_constant | (scale == 0), 1.0, scale),
        )
