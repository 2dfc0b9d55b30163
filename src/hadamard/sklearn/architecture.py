"""The layers of an estimator's network, and the merging of an ensemble into one network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from scipy.linalg import block_diag

from hadamard.equations.activations import get_activation
from hadamard.equations.encodings import Embedding
from hadamard.equations.layers import BatchNorm, Dense, Dropout, Residual
from hadamard.equations.losses import resolve_loss
from hadamard.network import Network
from hadamard.program import Array, Arrays, Shape
from hadamard.sklearn.defaults import EMBEDDING_WIDTH

INPUT_WEIGHT = "dense1.weight"


@dataclass(frozen=True)
class Architecture:
    """A multilayer perceptron, whose leading inputs may be indices into embedding tables."""

    is_constant_input: Array  # one element per input
    table_sizes: tuple[int, ...]  # one element per index input
    hidden_widths: tuple[int, ...]  # of one member
    output_count: int
    activation: Any
    batch_norm: bool
    residual: bool
    dropout: float
    network_options: dict[str, Any]  # the other arguments of `Network`
    is_ensemble: bool = False  # whether the network is a member, or members that were merged
    merged_count: int = 1  # the number of members that the network contains

    def create_network(self, seed: int, *trailing_layers: Any) -> Network:
        """Return an untrained network. Embeddings and the weights of constant inputs are zero."""
        layers = [*self._create_layers(), *trailing_layers]
        network = Network(layers, standardize=False, seed=seed, **self.network_options)
        is_constant = self.is_constant_input[len(self.table_sizes) :]
        if self.table_sizes or is_constant.any():
            parameters = network.parameters
            changes = {
                key: np.zeros_like(array)
                for key, array in parameters.items()
                if key.startswith("embedding")
            }
            weight = changes[INPUT_WEIGHT] = parameters[INPUT_WEIGHT].copy()
            weight[:, self.embedded_width + np.flatnonzero(is_constant)] = 0
            network.set_parameters(changes)
        return network

    @property
    def embedded_width(self) -> int:
        """The number of leading inputs of the first dense layer that are embeddings."""
        return len(self.table_sizes) * EMBEDDING_WIDTH * self.merged_count

    @property
    def output_keys(self) -> tuple[str, str]:
        """The keys of the output layer's weight and bias."""
        name = f"dense{len(self.hidden_widths) + 1}"
        return f"{name}.weight", f"{name}.bias"

    def get_input_shapes(self) -> tuple[Shape, ...]:
        """Return the shapes of a member's embedding tables and first weight matrix."""
        input_width, output_width, *_ = self._get_widths()
        return *((size, EMBEDDING_WIDTH) for size in self.table_sizes), (output_width, input_width)

    def scale_learning_rate(self, lr: float) -> float:
        """Return the rate that changes a merged network's units as `lr` changes a member's."""
        return lr / self.merged_count

    @property
    def output_activation(self) -> str:
        return resolve_loss(self.network_options["loss"]).output_activation or "identity"

    def compute_outputs(self, logits: Array) -> Array:
        return get_activation(self.output_activation).forward(np, logits)

    def remove_output_activation(self) -> Self:
        """Return an architecture with the same parameters, whose networks predict logits."""
        return replace(self, network_options=self.network_options | {"loss": "quadratic"})

    def merge_parameters(self, members: Sequence[Arrays], weights: Array) -> dict[str, Array]:
        """Return the parameters of one network, whose logits are the weighted mean of `members`'.

        Each of its hidden layers concatenates that layer of every member.
        """
        output_weight_key, output_bias_key = self.output_keys
        merged = {}
        for key in members[0]:
            arrays = [member[key] for member in members]
            if key in self.output_keys:
                arrays = [weight * array for weight, array in zip(weights, arrays, strict=True)]
            if key == output_bias_key:
                merged[key] = np.sum(arrays, axis=0)
            elif key.startswith("embedding") or arrays[0].ndim == 1:
                merged[key] = np.hstack(arrays)
            else:
                matrix = self._merge_inputs(arrays) if key == INPUT_WEIGHT else block_diag(*arrays)
                if key == output_weight_key:
                    matrix = matrix.reshape(len(members), self.output_count, -1).sum(axis=0)
                merged[key] = matrix
        return merged

    def _merge_inputs(self, matrices: list[Array]) -> Array:
        """Stack first weight matrices. Members share numeric inputs, but not their embeddings."""
        blocks = []
        for start in range(0, self.embedded_width, EMBEDDING_WIDTH):
            columns = slice(start, start + EMBEDDING_WIDTH)
            blocks.append(block_diag(*(matrix[:, columns] for matrix in matrices)))
        blocks.append(np.vstack([matrix[:, self.embedded_width :] for matrix in matrices]))
        return np.hstack(blocks)

    def _count_numeric_inputs(self) -> int:
        return len(self.is_constant_input) - len(self.table_sizes)

    def _get_widths(self) -> list[int]:
        hidden_widths = [width * self.merged_count for width in self.hidden_widths]
        input_width = self.embedded_width + self._count_numeric_inputs()
        return [input_width, *hidden_widths, self.output_count]

    def _create_layers(self) -> list[Any]:
        layers: list[Any] = []
        if self.table_sizes:
            embedding_width = EMBEDDING_WIDTH * self.merged_count
            layers.append(
                Embedding(self.table_sizes, embedding_width, self._count_numeric_inputs())
            )
        widths, dropout = self._get_widths(), Dropout(self.dropout)
        for index, (inputs, outputs) in enumerate(pairwise(widths[:-1])):
            block: list[Any] = [Dense(inputs, outputs, bias=not self.batch_norm)]
            if self.batch_norm:
                block.append(BatchNorm(outputs))
            block.append(self.activation)
            if dropout.rate:
                block.append(dropout)
            # Merging widens the first layer's output but not its input, so they cannot be added.
            is_shared_input = index == 0 and self.is_ensemble
            if self.residual and inputs == outputs and not is_shared_input:
                block = [Residual(*block)]
            layers += block
        return [*layers, Dense(widths[-2], widths[-1])]
