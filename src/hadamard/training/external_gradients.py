"""Implements `Network.apply_gradients`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hadamard.equations.optimizer import Optimizer
from hadamard.equations.training_step import get_gradient_key
from hadamard.errors import DivergenceError
from hadamard.inputs.arrays import check_finite, convert_to_array, copy_to_host
from hadamard.program import Array, Arrays, Shape
from hadamard.runtime.engine import Engine, StateSpec, TrainState
from hadamard.training import preparation
from hadamard.training.compiled_step import UNUSED_FIELDS, get_compiled_step
from hadamard.training.config import GradientConfig


class _GradientInputs:
    """The values that `apply_gradients` derives from a spec."""

    def __init__(self, engine: Engine, spec: StateSpec) -> None:
        assert spec.optimizer
        if spec.optimizer.is_full_batch:
            raise ValueError(
                f"{type(spec.optimizer).__name__} evaluates the loss itself, so it cannot apply "
                "gradients. Pass another optimizer."
            )
        preparation.check_batch_size(spec, spec.min_batch_size)  # raises if every layer is frozen
        self.entries: list[tuple[str, str, Shape]] = [
            (key, get_gradient_key(key), spec.model.shapes[key])
            for key in spec.model.get_trainable_parameters(spec.frozen)
        ]
        self.state_names = list(spec.shapes)
        self.data = [engine.backend.place(np.zeros(1, np.uint32), "uint32")]


def apply_gradients(
    engine: Engine, gradients: Any, optimizer: Optimizer | None, gradient_config: GradientConfig
) -> None:
    train_state = preparation.apply_optimizer(engine, engine.require_state(), optimizer)
    if not train_state.spec.has_gradient_inputs:
        # The gradients are for the current scaling, so a later `fit` must not change it.
        spec = train_state.spec
        is_fitted = spec.model.input_scaling is not None
        spec = replace(spec, has_gradient_inputs=True, is_scaling_fitted=is_fitted)
        train_state = engine.update_state(train_state, spec)
    spec, state, steps, epochs = train_state
    inputs = spec.cache.get(_GradientInputs)
    if inputs is None:
        inputs = spec.cache[_GradientInputs] = _GradientInputs(engine, spec)
    if steps >= spec.lr_schedule_end_step:
        preparation.check_schedule(train_state)
    values = _validate_gradients(engine, spec, inputs, gradients)
    compiled_step = get_compiled_step(
        engine, spec, UNUSED_FIELDS, 1, gradient_config, is_single_batch=True
    )
    state = engine.backend.write_inputs(state, inputs.state_names, values)
    result = compiled_step.loop(
        state, inputs.data, range(1), compiled_step.get_single_step_table(steps, 1)
    )
    if not result.finite:
        for key, state_key, _ in inputs.entries:
            check_finite(values[state_key], f"gradients[{key!r}]", engine.dtype)
        raise DivergenceError(
            f"The weights or the optimizer's state became non-finite at step {steps + 1}, so the "
            "network is unchanged. Try a lower learning rate, or clip_norm=1.0."
        )
    state = result.state
    if compiled_step.has_refreshes:
        state = compiled_step.refresh_state(state, steps + 1)
    engine.commit(TrainState(spec, state, steps + 1, epochs))


def _validate_gradients(
    engine: Engine, spec: StateSpec, inputs: _GradientInputs, gradients: Any
) -> Arrays:
    """Return the arrays by state key. Those of frozen layers and of statistics are omitted."""
    if type(gradients) is not dict and not isinstance(gradients, Mapping):
        raise TypeError(
            "gradients must be a dict with the keys of net.gradients, such as "
            f"net.vjp(...).gradients, not a {type(gradients).__name__}."
        )
    values: dict[str, Array] = {}
    for key, state_key, shape in inputs.entries:
        array = gradients.get(key)
        if array is None:
            raise ValueError(f"gradients lacks {key!r}. Pass it, or freeze its layer.")
        if type(array) is not np.ndarray or array.dtype != engine.dtype:
            name = f"gradients[{key!r}]"
            array = copy_to_host(convert_to_array(array, name, engine.backend), engine.backend)
            check_finite(array, name, engine.dtype)
            array = array.astype(engine.dtype)
        if array.shape != shape:
            raise ValueError(f"gradients[{key!r}] must have shape {shape}, not {array.shape}.")
        values[state_key] = array
    if len(gradients) > len(values) and (unknown_keys := gradients.keys() - spec.model.shapes):
        raise ValueError(f"gradients has the key {unknown_keys.pop()!r}, which is not a parameter.")
    return values
