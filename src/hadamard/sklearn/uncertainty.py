"""The predictive standard deviation of a regressor, in the units of its scaled targets."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hadamard.network import Network
from hadamard.program import Array
from hadamard.sklearn.architecture import Architecture
from hadamard.sklearn.dataset import Dataset
from hadamard.sklearn.ensemble import Mixture


@dataclass(frozen=True)
class Uncertainty:
    residual_variance: Array  # on held-out rows, for each target
    members: list[tuple[float, Network]]  # with their weights; empty for a single network

    @classmethod
    def from_holdout(
        cls, architecture: Architecture, mixture: Mixture, logits: Array, holdout: Dataset
    ) -> Self:
        residuals = holdout.y - architecture.compute_outputs(logits)
        variance = np.average(np.square(residuals), axis=0, weights=holdout.sample_weight)
        member_architecture, members = replace(architecture, merged_count=1), []
        for parameters, weight in zip(*mixture, strict=True):
            if 0 < weight < 1:
                network = member_architecture.create_network(0)
                network.set_parameters(parameters)
                members.append((weight, network))
        return cls(variance, members)

    def compute_std(self, features: Array, outputs: Array) -> Array:
        """Return the standard deviations of `outputs`, the ensemble's outputs for `features`."""
        variance = np.tile(self.residual_variance, (len(outputs), 1))
        for weight, network in self.members:
            variance += weight * np.square(network.predict(features) - outputs)
        return np.sqrt(variance)
