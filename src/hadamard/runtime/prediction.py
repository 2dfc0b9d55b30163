"""Implements `Network.predict` and `Network.classify`."""

from typing import Any, NamedTuple

import numpy as np

from hadamard.backend import Loop
from hadamard.equations.model import INPUT_SCALING, OUTPUT, Model
from hadamard.equations.queries import (
    Prediction,
)
from hadamard.inputs.arrays import (
    check_finite,
    convert_to_array,
    convert_to_namespace,
    get_namespace,
    is_sparse,
)
from hadamard.inputs.data import (
    prepare_inference_data,
)
from hadamard.inputs.loader import DataLoader
from hadamard.inputs.offsets import expand_target_offset
from hadamard.program import Array
from hadamard.runtime.engine import Engine
from hadamard.runtime.executor import (
    compile_query,
    compute_row_outputs,
    create_scalar_table,
)


class _RepeatablePrediction(NamedTuple):
    """A spec's last prediction. With the same signature, only the values of `x` need validation."""

    signature: tuple[object, ...]
    loop: Loop
    row_indices: range
    scalar_table: Array


def predict(engine: Engine, x: Any, layer: str | None = None) -> Array:
    if type(x) is np.ndarray:
        spec, state, _, _ = engine.require_state()
        last_call = spec.cache.get(_RepeatablePrediction)
        if last_call and last_call.signature == (x.shape, x.strides, x.dtype, layer):
            check_finite(x, "x", engine.dtype)
            data = [engine.backend.place(x, engine.dtype)]
            result = last_call.loop(state, data, last_call.row_indices, last_call.scalar_table)
            return result.rows["a"]
    return convert_to_namespace(x, _compute_activations(engine, x, layer), engine.backend)


def _compute_activations(engine: Engine, x: Any, layer: str | None = None) -> Array:
    train_state = engine.require_state()
    spec, backend = train_state.spec, engine.backend
    if type(x) is list:
        x = convert_to_array(x, "x", engine.backend)
    if getattr(x, "ndim", 0) > 2 and x.shape[-1] == spec.model.inputs:  # a grid of rows
        x = convert_to_array(x, "x", engine.backend)
        rows = _compute_activations(engine, get_namespace(x).reshape(x, (-1, x.shape[-1])), layer)
        return get_namespace(rows).reshape(rows, (*x.shape[:-1], -1))
    if layer == INPUT_SCALING:
        x = convert_to_dense(x)
    data = prepare_inference_data(engine.backend, spec, x)
    loader = DataLoader(engine.backend, data, engine.dtype, is_read_once=True)
    output_layer = None if layer is None else resolve_output_layer(spec.model, layer)
    query = compile_query(engine, spec, loader, Prediction, output_layer)
    activations = compute_row_outputs(query, train_state, loader)["a"]
    is_repeatable = (
        type(x) is np.ndarray
        and data["x"] is x
        and len(x) <= query.capacity
        and not (spec.offsets or spec.model.unscaled_input_count or backend.has_device_memory)
        and type(activations) is np.ndarray
        and backend.place(x, engine.dtype) is not None
    )
    if is_repeatable:
        signature = (x.shape, x.strides, x.dtype, layer)
        scalar_table = create_scalar_table(len(x), query.capacity, ())
        spec.cache[_RepeatablePrediction] = _RepeatablePrediction(
            signature, query.loop, range(len(x)), scalar_table
        )
    if "y" in spec.offsets and layer is None:
        offset = expand_target_offset(spec.offsets["y"], spec.model.output_units)
        return engine.backend.to_numpy(activations) + offset
    return activations


def classify(engine: Engine, x: Any) -> Array:
    if not engine.require_state().spec.has_class_targets:
        raise ValueError(
            "classify needs a network that was trained on classes, but this one's targets were not "
            "class indices, one-hot rows, or 0 and 1. Use predict, or build the network with "
            'loss="cross_entropy" and an output for each class.'
        )
    return convert_to_namespace(x, select_classes(_compute_activations(engine, x)), engine.backend)


def select_classes(outputs: Array) -> Array:
    xp = get_namespace(outputs)
    if outputs.shape[-1] > 1:
        return xp.argmax(outputs, axis=-1)
    return xp.astype(outputs[..., 0] > 0.5, xp.argmax(outputs[:1, ...], axis=-1).dtype)


def convert_to_dense(x: Any) -> Any:
    """For a call whose result is at least as large as the dense `x`."""
    return x.toarray() if is_sparse(x) else x


def resolve_output_layer(model: Model, name: str) -> str:
    """Return the name of the activation after the dense layer `name`, or else `name` itself."""
    layers = {layer.name: layer for layer in model.all_layers if layer is not model.target_scaling}
    if name not in [*layers, OUTPUT]:
        raise ValueError(
            f"There is no layer called {name!r}. Set layer to one of {', '.join(layers)}."
        )
    is_dense = any(layer.name == name for layer in model.dense_layers)
    activation_layer = model.find_activation_after(layers[name]) if is_dense else None
    return activation_layer.name if activation_layer else name
