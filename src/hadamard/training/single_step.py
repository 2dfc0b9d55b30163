"""Implements `Network.step`. Function calls dominate the latency of a small step."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hadamard.backend import RowIndices
from hadamard.equations.optimizer import Optimizer
from hadamard.inputs.arrays import check_finite
from hadamard.inputs.data import add_targets
from hadamard.inputs.loader import DataLoader
from hadamard.inputs.weights import ClassWeight
from hadamard.program import Array
from hadamard.runtime.engine import Engine, TrainState
from hadamard.training import preparation
from hadamard.training.compiled_step import CompiledStep, create_divergence_error, get_compiled_step
from hadamard.training.config import GradientConfig
from hadamard.training.full_batch import FullBatchRun
from hadamard.training.loss_parameters import LossParameters
from hadamard.training.scaling import fit_standardization


class _RepeatableStep(NamedTuple):
    """A spec's last step. For a step with the same signature, only the values need validation."""

    signature: tuple[object, ...]
    compiled_step: CompiledStep
    row_indices: range


def step(
    engine: Engine,
    x: Any,
    y: Any,
    optimizer: Optimizer | None,
    gradient_config: GradientConfig,
    sample_weight: Any,
    class_weight: ClassWeight,
    loss_parameters: Any,
) -> float:
    """Run one optimizer step, and return the loss before the update."""
    signature = None
    has_options = not (sample_weight is class_weight is loss_parameters is None)
    if type(x) is type(y) is np.ndarray and not has_options:
        layouts = x.shape, x.strides, x.dtype, y.shape, y.strides, y.dtype
        signature = (layouts, optimizer, gradient_config)
        train_state = engine.train_state
        last_step = train_state and train_state.spec.cache.get(_RepeatableStep)
        if train_state and last_step and last_step.signature == signature:
            return _repeat_step(engine, train_state, last_step, x, y, gradient_config)

    train_state, data = preparation.prepare_data(engine, x, y)
    train_state, data = preparation.prepare_step(engine, train_state, data)
    loader = DataLoader(engine.backend, data, engine.dtype)
    row_count = loader.row_count
    row_indices = range(row_count)
    if sample_weight is not None or class_weight is not None:
        loader = preparation.apply_weights(
            engine,
            train_state.spec,
            loader,
            row_indices,
            sample_weight,
            class_weight,
            normalize=False,
        )
    preparation.check_batch_size(train_state.spec, row_count)
    train_state = preparation.apply_optimizer(engine, train_state, optimizer)
    preparation.check_schedule(train_state)
    train_state = fit_standardization(engine, train_state, loader.data, row_indices)

    spec, steps = train_state.spec, train_state.steps
    if loss_parameters is not None:
        loss_parameters = LossParameters(spec.model, loss_parameters)
    if spec.optimizer and spec.optimizer.is_full_batch:
        if loss_parameters:
            train_state = loss_parameters.assign_constants(engine, train_state)
        run = FullBatchRun(engine, train_state, loader, row_indices, gradient_config)
        initial_loss = run.loss
        run.iterate(epoch_increment=0)
        return initial_loss
    capacity = preparation.choose_capacity(row_count)
    compiled_step = get_compiled_step(
        engine, spec, loader.fields, capacity, gradient_config, is_single_batch=True
    )
    if signature and _is_repeatable(train_state, loader, x):
        spec.cache[_RepeatableStep] = _RepeatableStep(signature, compiled_step, row_indices)
    scalar_table = compiled_step.get_single_step_table(steps, row_count)
    if loss_parameters:
        scalar_table = loss_parameters.fill_table(scalar_table, compiled_step, steps)
    arrays, loaded_indices = loader.load_rows(row_indices)
    return _run_step(
        engine, train_state, compiled_step, arrays, loaded_indices, scalar_table, gradient_config
    )


def _is_repeatable(train_state: TrainState, loader: DataLoader, x: Array) -> bool:
    """Whether no values of `x` and `y` can change the spec, and the backend reads them in place."""
    spec, backend = train_state.spec, loader.backend
    return (
        loader.data["x"] is x
        and spec.has_class_targets == ("labels" in loader.data)
        and not (spec.model.input_scaling or spec.model.unscaled_input_count)
        and not backend.has_device_memory
        and all(
            backend.place(loader.data[name], dtype) is not None for name, _, dtype in loader.fields
        )
    )


def _repeat_step(
    engine: Engine,
    train_state: TrainState,
    last_step: _RepeatableStep,
    x: Array,
    y: Array,
    gradient_config: GradientConfig,
) -> float:
    spec, backend, dtype = train_state.spec, engine.backend, engine.dtype
    _, compiled_step, row_indices = last_step
    check_finite(x, "x", dtype)
    data = add_targets(backend, spec, x, y)
    if train_state.steps >= spec.lr_schedule_end_step:
        preparation.check_schedule(train_state)
    arrays = [backend.place(data[name], dtype) for name, _, dtype in compiled_step.fields]
    scalar_table = compiled_step.get_single_step_table(train_state.steps, len(row_indices))
    return _run_step(
        engine, train_state, compiled_step, arrays, row_indices, scalar_table, gradient_config
    )


def _run_step(
    engine: Engine,
    train_state: TrainState,
    compiled_step: CompiledStep,
    arrays: Sequence[Array],
    row_indices: RowIndices,
    scalar_table: Array,
    gradient_config: GradientConfig,
) -> float:
    spec, state, steps, epochs = train_state
    state, _, totals, is_finite = result = compiled_step.loop(
        state, arrays, row_indices, scalar_table
    )
    loss = totals["loss"].item()
    if "penalty" in totals:
        loss += totals["penalty"].item()
    if not (is_finite and math.isfinite(loss)):
        raise create_divergence_error(result, steps, spec, gradient_config)
    if compiled_step.has_refreshes:
        state = compiled_step.refresh_state(state, steps + 1)
    engine.commit(TrainState(spec, state, steps + 1, epochs))
    return loss
