"""Implements `Network.slice_layers`."""

from numbers import Integral
from typing import Any

from hadamard.conversion.description import LayerState, NetworkDescription
from hadamard.equations.configurable import replace_fields
from hadamard.equations.layer import Layer
from hadamard.equations.layer_sequences import iter_layers
from hadamard.equations.layers import select_dense_layers
from hadamard.equations.model import INPUT_SCALING, TARGET_SCALING
from hadamard.model.user_functions import restore_functions
from hadamard.runtime.engine import Engine
from hadamard.runtime.updates import get_parameters


def describe_slice(engine: Engine, start: Any, stop: Any) -> NetworkDescription:
    train_state = engine.require_state()
    spec, model = train_state.spec, restore_functions(train_state.spec.model)
    names = [layer.name for layer in model.configured_layers]
    indices = range(len(names))[
        _find_index(names, "start", start) : _find_index(names, "stop", stop)
    ]
    layers = [model.configured_layers[index] for index in indices]
    if not select_dense_layers(iter_layers(layers)):
        raise ValueError(
            f"The slice from {start!r} to {stop!r} contains no dense layer. The layers are "
            f"{', '.join(names)}."
        )
    has_input, has_output = indices.start == 0, indices.stop == len(names)
    options = engine.options
    arguments = {
        **vars(options),
        "layers": [replace_fields(layer, name="") for layer in layers],
        "init": "auto" if callable(engine.model_config.init) else engine.model_config.init,
        **vars(model.penalty),
        "backend": engine.backend_argument,
        "seed": engine.seed,
    }
    values = get_parameters(engine, train_state)
    prefixes: tuple[str, ...] = (f"{INPUT_SCALING}.",) if has_input else ()
    if has_output:
        arguments["loss"] = model.loss
        prefixes += (f"{TARGET_SCALING}.", "loss.")
    # A last activation stays a hidden one, so that `predict(layer=...)` has the same names.
    arguments["layers"].append(model.output if has_output else "identity")
    return NetworkDescription(
        arguments,
        [
            _copy_state(layer, values, spec.frozen)
            for layer in iter_layers(layers)
            if _list_keys(layer)
        ],
        {key: array for key, array in values.items() if key.startswith(prefixes)},
        spec.columns if has_input else None,
        spec.target_columns if has_output else None,
        has_class_targets=has_output and spec.has_class_targets,
        is_scaling_fitted=spec.is_scaling_fitted,
    )


def _find_index(names: list[str], argument: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, Integral) and abs(int(value)) <= len(names):
        return int(value)
    if value not in names:
        raise ValueError(
            f"{argument} must be an index up to {len(names)}, or one of {', '.join(names)}, "
            f"not {value!r}."
        )
    return names.index(value)


def _list_keys(layer: Layer) -> list[str]:
    return [*layer.parameter_shapes(), *layer.statistic_shapes()]


def _copy_state(layer: Layer, values: dict[str, Any], frozen: frozenset[str]) -> LayerState:
    arrays = {key.removeprefix(layer.key("")): values[key] for key in _list_keys(layer)}
    return LayerState(arrays, layer.name in frozen)
