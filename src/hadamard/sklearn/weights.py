"""Edits a network's parameters: by assignment, or after its inputs or targets are re-encoded."""

from typing import Any

import numpy as np

from hadamard.network import Network
from hadamard.program import Array
from hadamard.sklearn.architecture import INPUT_WEIGHT
from hadamard.sklearn.preparation import TablePreparation, is_embedded

# Singular values below this fraction of the largest are dropped. A column's bin features are nearly
# collinear with its scaled value, so an exact solution would have very large weights.
_SINGULAR_VALUE_CUTOFF = 1e-3


class ParameterList(list[Array]):
    """An estimator's weights or biases. Assigning an element sets that parameter."""

    def __init__(self, estimator: Any, suffix: str) -> None:
        self._estimator = estimator
        self._names = [
            name
            for name in estimator.network_.parameters
            if name.startswith("dense") and name.endswith(suffix)
        ]
        super().__init__(self._read_arrays())

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, slice):
            names, arrays = self._names[index], list(value)
        else:
            names, arrays = [self._names[index]], [value]
        if len(arrays) != len(names):
            raise ValueError(
                f"Expected {len(names)} arrays, one for each layer, not {len(arrays)}."
            )
        network = self._estimator.network_
        parameters = network.parameters
        new_parameters = {}
        for name, array in zip(names, map(np.asarray, arrays), strict=True):
            expected_shape = parameters[name].T.shape
            if array.shape != expected_shape:
                raise ValueError(
                    f"The array for {name} must have shape {expected_shape}, not {array.shape}."
                )
            new_parameters[name] = array.T
        network.set_parameters(new_parameters)
        super().__setitem__(slice(None), self._read_arrays())

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle as a plain list, detached from the estimator."""
        return list, (list(self),)

    def _read_arrays(self) -> list[Array]:
        parameters = self._estimator.network_.parameters
        return [parameters[name].T for name in self._names]


def transfer_input_layer(
    parameters: dict[str, Array], previous: TablePreparation, current: TablePreparation
) -> dict[str, Array]:
    """Return `parameters` adapted from the features of `previous` to those of `current`.

    Each column's previous features are regressed on its current features, over the values seen so
    far, so that the network computes approximately the same function.
    """
    weight = parameters[INPUT_WEIGHT].astype(np.float64)
    previous_slices = previous._get_feature_slices()
    # Embeddings precede the other features, and never change.
    offset = weight.shape[1] - previous._count_features()
    weight_blocks = [weight[:, : offset + len(previous._get_table_sizes())]]
    bias_shift = np.zeros(len(weight))
    for index, encoder in current.encoders_.items():
        if is_embedded(encoder):
            continue
        weight_block = weight[:, offset:][:, previous_slices[index]]
        if type(encoder) is not type(previous.encoders_[index]):
            weight_block = np.zeros((len(weight), encoder.feature_count))
        elif encoder is not previous.encoders_[index]:
            summary = current._summaries[index]
            previous_features = previous._encode_sample(index, summary)
            current_features = current._encode_sample(index, summary)
            previous_mean = previous_features.mean(axis=0)
            current_mean = current_features.mean(axis=0)
            coefficients, *_ = np.linalg.lstsq(
                current_features - current_mean,
                previous_features - previous_mean,
                _SINGULAR_VALUE_CUTOFF,
            )
            bias_shift += weight_block @ (previous_mean - current_mean @ coefficients)
            weight_block = weight_block @ coefficients.T
        weight_blocks.append(weight_block)
    new_parameters = parameters | {INPUT_WEIGHT: np.hstack(weight_blocks)}
    if "dense1.bias" in parameters:
        return new_parameters | {"dense1.bias": parameters["dense1.bias"] + bias_shift}
    return new_parameters | {"batch_norm1.mean": parameters["batch_norm1.mean"] - bias_shift}


def rescale_outputs(network: Network, factor: Array, shift: Array) -> None:
    """Change each pre-activation `z` of the output layer to `factor * z + shift`."""
    parameters = network.parameters
    weight_name = [name for name in parameters if name.endswith(".weight")][-1]
    bias_name = weight_name.removesuffix(".weight") + ".bias"
    network.set_parameters(
        {
            weight_name: parameters[weight_name] * factor[:, None],
            bias_name: parameters[bias_name] * factor + shift,
        }
    )
