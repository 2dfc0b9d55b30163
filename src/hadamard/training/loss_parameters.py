"""The `loss_parameters` argument of `fit` and `step`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hadamard.equations.model import Model
from hadamard.equations.optimizer import Rate
from hadamard.equations.schedules import Schedule
from hadamard.program import Array
from hadamard.runtime.engine import Engine, TrainState
from hadamard.training.compiled_step import CompiledStep
from hadamard.utils.validation import validate_float


class LossParameters:
    """A schedule is a function of the network's step count, unless it spans the `fit_steps`."""

    def __init__(self, model: Model, values: Any, fit_steps: range | None = None) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(
                f"loss_parameters must be a dict of numbers and schedules, not {values!r}."
            )
        self._values: dict[str, Rate] = {}
        self._first_step = fit_steps.start if fit_steps else 0
        for name, value in values.items():
            if name not in model.loss.parameters:
                raise ValueError(
                    f"loss_parameters has the key {name!r}, but the parameters of the loss "
                    f"{model.loss.name!r} are {list(model.loss.parameters)}. Declare it in "
                    "hd.Loss(..., parameters=...)."
                )
            if isinstance(value, Schedule) and fit_steps:
                value = value.resolve_length(len(fit_steps))
            self._values[name] = value if callable(value) else _validate_value(name, value)

    @property
    def has_user_schedule(self) -> bool:
        return not all(isinstance(value, float | Schedule) for value in self._values.values())

    def assign_constants(self, engine: Engine, train_state: TrainState) -> TrainState:
        """Return `train_state` with the values that are numbers."""
        spec = train_state.spec
        changes = {}
        for name, value in self._values.items():
            if not callable(value):
                changes[spec.model.loss_parameter_keys[name]] = value
            elif spec.optimizer and spec.optimizer.is_full_batch:
                raise ValueError(
                    f"{type(spec.optimizer).__name__} compares losses between steps, so "
                    f"loss_parameters[{name!r}] must be a number, not a schedule."
                )
        return engine.update_state(train_state, spec, changes) if changes else train_state

    def fill_table(self, table: Array, compiled_step: CompiledStep, first_step: int) -> Array:
        """Return a copy of the scalar `table` that sets the parameters at each step."""
        table, steps = table.copy(), range(first_step, first_step + len(table))
        for name, value in self._values.items():
            values: Array = value
            if isinstance(value, Schedule):
                values = value(np.array(steps) - (self._first_step if value.spans_fit else 0))
            elif callable(value):
                values = [_validate_value(name, value(step)) for step in steps]
            column = compiled_step.loss_parameter_columns[name]
            table[:, column], table[:, column + 1] = values, 1
        return table


def _validate_value(name: str, value: Any) -> float:
    return validate_float(f"loss_parameters[{name!r}]", value, -math.inf)
