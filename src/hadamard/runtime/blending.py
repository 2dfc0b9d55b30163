"""Implements `Network.update_from`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hadamard.equations.moving_average import blend_arrays, select_source
from hadamard.runtime.engine import Engine, StateSpec, TrainState
from hadamard.runtime.updates import add_scaling_layers, get_parameters, set_parameters


class _BlendPlan(NamedTuple):
    """For a target and a source whose arrays the backend can combine directly."""

    source_spec: StateSpec
    state_names: list[str]
    layer_array_count: int


def blend_networks(target: Engine, source: Engine, fraction: float) -> None:
    """The caller holds both locks."""
    if not 0 <= fraction <= 1:
        raise ValueError(f"fraction must be from 0 to 1, not {fraction}.")
    function = select_source if fraction == 1 else blend_arrays
    train_state, source_state = target.require_state(), source.require_state()
    plan = train_state.spec.cache.get(_BlendPlan)
    if plan is None or plan.source_spec is not source_state.spec:
        train_state = _match_source(target, train_state, source_state.spec)
        spec = train_state.spec
        if not _have_same_storage(target, spec, source, source_state.spec):
            arrays, source_arrays = (
                get_parameters(target, train_state),
                get_parameters(source, source_state),
            )
            keys = spec.model.layer_shapes
            target.commit(train_state)
            set_parameters(
                target,
                {key: function(np, arrays[key], source_arrays[key], fraction) for key in keys},
            )
            return
        plan = _BlendPlan(source_state.spec, list(spec.shapes), len(spec.model.layer_shapes))
        spec.cache[_BlendPlan] = plan
    spec, state, steps, epochs = train_state
    state = target.backend.combine_states(
        state, source_state.state, plan.state_names, plan.layer_array_count, function, fraction
    )
    target.commit(TrainState(spec, state, steps, epochs))


def _match_source(target: Engine, train_state: TrainState, source_spec: StateSpec) -> TrainState:
    """Return the target's state, with the scaling layers and column labels of the source."""
    if source_spec.model.input_scaling:
        train_state = add_scaling_layers(target, train_state)
    spec = train_state.spec
    shapes, source_shapes = spec.model.layer_shapes, source_spec.model.layer_shapes
    if list(shapes.items()) != list(source_shapes.items()):
        key = min(dict(shapes.items() ^ source_shapes.items()), default="the order of the layers")
        raise ValueError(
            f"The networks differ in {key}: its shape is {shapes.get(key)} in this one and "
            f"{source_shapes.get(key)} in source. Create one as the other's copy()."
        )
    if spec.columns and source_spec.columns and spec.columns != source_spec.columns:
        raise ValueError(
            f"This network has the columns {spec.columns}, but source has {source_spec.columns}."
        )
    changes = {
        "has_initial_weights": False,
        "is_scaling_fitted": spec.is_scaling_fitted or source_spec.is_scaling_fitted,
        "columns": spec.columns or source_spec.columns,
    }
    if all(getattr(spec, name) == value for name, value in changes.items()):
        return train_state
    return train_state._replace(spec=replace(spec, **changes))  # type: ignore[arg-type]


def _have_same_storage(
    target: Engine, spec: StateSpec, source: Engine, source_spec: StateSpec
) -> bool:
    """Raw copies and float64 offsets are outside the arrays that a backend combines."""
    is_same_backend = (type(target.backend), target.backend.name, target.options.devices) == (
        type(source.backend),
        source.backend.name,
        source.options.devices,
    )
    has_extra_values = spec.average or spec.offsets or source_spec.offsets
    return is_same_backend and target.dtype == source.dtype and not has_extra_values
