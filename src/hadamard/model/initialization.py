"""Computes the initial values of a model's parameters and statistics."""

import math

import numpy as np

from hadamard.equations.initializers import Initializer
from hadamard.equations.layer import InitContext
from hadamard.equations.model import Model
from hadamard.model.random_streams import StreamKind, create_generator
from hadamard.program import Array, Shape
from hadamard.utils.system import get_memory_limit

# The parameters and two optimizer state arrays, each with a snapshot.
_COPIES_IN_TRAINING = 6


def initialize_parameters(
    model: Model, init: str | Initializer, seed: int, dtype: str
) -> dict[str, Array]:
    check_memory(model, dtype)
    values = {key: np.zeros(shape, dtype) for key, shape in model.shapes.items()}
    for name, key in model.loss_parameter_keys.items():
        values[key] = np.asarray(model.loss.parameters[name], dtype)
    dense_indices = {layer.name: index for index, layer in enumerate(model.dense_layers)}
    dense_count, input_activation = 0, None
    for layer in model.all_layers:
        input_activation = layer.get_activation() or input_activation
        shapes = layer.parameter_shapes() | layer.statistic_shapes()
        if not shapes:
            continue
        # The index is independent of other layer types, so `standardize` does not change it.
        stream_index = dense_indices.get(layer.name, int.from_bytes(layer.name.encode()))
        rng = create_generator(seed, StreamKind.WEIGHTS, stream_index)
        activation_layer = model.find_activation_after(layer)
        activation = activation_layer.get_activation() if activation_layer else None
        context = InitContext(rng, init, activation, dense_count == 0, input_activation)
        for key, value in layer.initialize(context).items():
            values[key] = np.asarray(value, dtype)
            source = "init" if layer.name in dense_indices else f"{type(layer).__name__}.initialize"
            _check_initial_value(source, key, values[key], shapes)
        if layer.name in dense_indices:
            dense_count, input_activation = dense_count + 1, None
    return values


def _check_initial_value(source: str, key: str, value: Array, shapes: dict[str, Shape]) -> None:
    if key not in shapes:
        raise ValueError(f"{source} returned the key {key!r}. Use one of {list(shapes)}.")
    if value.shape != shapes[key]:
        raise ValueError(f"{source} must return shape {shapes[key]} for {key}, not {value.shape}.")
    if not np.isfinite(value).all():
        raise ValueError(f"{source} must return finite values, but {key} has a NaN or an infinity.")


def check_memory(model: Model, dtype: str) -> None:
    parameter_count = sum(math.prod(shape) for shape in model.shapes.values())
    required_bytes = parameter_count * np.dtype(dtype).itemsize * _COPIES_IN_TRAINING
    available_bytes = get_memory_limit()
    if required_bytes > available_bytes:
        raise ValueError(
            f"Training {parameter_count:,} parameters needs {required_bytes / 1e9:,.1f} GB of "
            f"memory, but this process is limited to {available_bytes / 1e9:,.1f} GB. "
            "Reduce the widths in layers."
        )
