"""Changes to a network other than training: setting parameters, and freezing layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hadamard.inputs.arrays import check_finite, convert_to_array, copy_to_host
from hadamard.inputs.data import BatchFields
from hadamard.inputs.offsets import SCALING_LAYERS, compute_offset
from hadamard.model.config import add_scaling
from hadamard.model.initialization import initialize_parameters
from hadamard.model.user_functions import trace_loss
from hadamard.program import Array, Arrays
from hadamard.runtime.engine import Engine, StateSpec, TrainState


def get_parameters(engine: Engine, train_state: TrainState) -> dict[str, Array]:
    """Return NumPy copies of the model's arrays. A mean that includes an offset is float64."""
    values = engine.fetch_values(train_state, train_state.spec.model.shapes)
    for field, offset in train_state.spec.offsets.items():
        name = f"{SCALING_LAYERS[field]}.mean"
        values[name] = values[name] + offset
    return values


def set_parameters(engine: Engine, values: Mapping[str, Any]) -> None:
    """Validate all of `values`, and then replace those arrays of the model."""
    if not isinstance(values, Mapping):
        raise TypeError(
            f"values must be a dict with the keys of net.parameters, not a {type(values).__name__}."
        )
    train_state = engine.require_state()
    if any(str(name).partition(".")[0] in SCALING_LAYERS.values() for name in values):
        train_state = add_scaling_layers(engine, train_state)
    spec = train_state.spec
    exact_values = {
        name: _validate_parameter(engine, spec, name, value) for name, value in values.items()
    }
    changes = {name: array.astype(engine.dtype, copy=False) for name, array in exact_values.items()}

    offsets = dict(spec.offsets)
    for field, layer_name in SCALING_LAYERS.items():
        mean_name, std_name = f"{layer_name}.mean", f"{layer_name}.deviation"
        if mean_name not in exact_values:
            continue
        mean = exact_values[mean_name]
        std = (engine.fetch_values(train_state, [std_name]) | changes)[std_name]
        offsets.pop(field, None)
        offset = compute_offset(mean, std, engine.dtype)
        if offset is not None and not np.can_cast(mean.dtype, engine.dtype):
            offsets[field] = offset
            changes[mean_name] = mean - offset

    changes_weights = not changes.keys().isdisjoint(spec.model.get_trainable_parameters())
    has_initial_weights = spec.has_initial_weights and not changes_weights
    if has_initial_weights != spec.has_initial_weights or offsets or spec.offsets:
        spec = replace(spec, offsets=offsets, has_initial_weights=has_initial_weights)
    engine.commit(engine.update_state(train_state, spec, changes))


def add_scaling_layers(engine: Engine, train_state: TrainState) -> TrainState:
    """Add the scaling layers to a network that has `standardize=None` and lacks them."""
    spec = train_state.spec
    if engine.model_config.standardize is not None or spec.model.input_scaling:
        return train_state
    model = add_scaling(spec.model)
    values = initialize_parameters(model, engine.model_config.init, engine.seed, engine.dtype)
    new_values = {name: array for name, array in values.items() if name not in spec.shapes}
    return engine.update_state(train_state, replace(spec, model=model), new_values)


def _validate_parameter(engine: Engine, spec: StateSpec, name: str, value: Any) -> Array:
    """Return `value` as a NumPy array in its original dtype, if it is valid for `name`."""
    shapes = spec.model.shapes
    if name not in shapes:
        raise ValueError(
            f"There is no parameter {name!r}. The keys of values must be among {', '.join(shapes)}."
        )
    array = copy_to_host(convert_to_array(value, name, engine.backend), engine.backend)
    if array.shape != shapes[name]:
        raise ValueError(f"{name} must have shape {shapes[name]}, not {array.shape}.")
    check_finite(array, name, engine.dtype)
    if name.endswith((".variance", ".deviation")):
        minimum = array.astype(engine.dtype, copy=False).min()
        if name.endswith(".variance") and minimum < 0:
            raise ValueError(f"{name} must not be negative, but contains {minimum:g}.")
        if name.endswith(".deviation") and minimum <= 0:
            raise ValueError(
                f"{name} must be above zero, but contains {minimum:g} in {engine.dtype}."
            )
    return array


def replace_offsets(engine: Engine, train_state: TrainState, offsets: Arrays) -> TrainState:
    """Return an equivalent state, with the fitted means expressed relative to `offsets`."""
    spec = train_state.spec
    changed_fields = [
        field
        for field, offset in offsets.items()
        if not np.array_equal(spec.offsets.get(field, ()), offset)
    ]
    if not changed_fields:
        return train_state
    values = get_parameters(engine, train_state)
    changes = {}
    for field in changed_fields:
        name = f"{SCALING_LAYERS[field]}.mean"
        if values[name].any():
            changes[name] = values[name] - offsets[field]
    return engine.update_state(train_state, replace(spec, offsets=offsets), changes)


def set_frozen(engine: Engine, names: Sequence[str], *, frozen: bool) -> None:
    """Freeze or unfreeze the layers `names`, or all layers if `names` is empty."""
    train_state = engine.require_state()
    spec = train_state.spec
    trainable_names = list(dict.fromkeys(spec.model.get_trainable_parameters().values()))
    for name in names:
        if name not in trainable_names:
            raise ValueError(
                f"No layer called {name!r} has parameters. "
                f"Choose from {', '.join(trainable_names)}."
            )
    selected_names = frozenset(names or trainable_names)
    if frozen:
        frozen_names = spec.frozen | selected_names
        offset_change = -train_state.steps
    else:
        frozen_names = spec.frozen - selected_names
        offset_change = train_state.steps
    update_offsets = dict(spec.update_offsets)
    for name in frozen_names ^ spec.frozen:
        update_offsets[name] = update_offsets.get(name, 0) + offset_change
    spec = replace(spec, frozen=frozen_names, update_offsets=update_offsets)
    engine.commit(train_state._replace(spec=spec))


def trace_loss_for_targets(
    engine: Engine, train_state: TrainState, data: BatchFields
) -> TrainState:
    """Return `train_state` with a user-defined loss traced for the width of `data["y"]`."""
    spec = train_state.spec
    if not (engine.traces_functions and spec.model.loss.is_user_defined and "y" in data):
        return train_state
    model = trace_loss(spec.model, engine.record_function, data["y"].shape[1])
    if model is spec.model:
        return train_state
    return train_state._replace(spec=replace(spec, model=model))
