"""The compiled training step, and its scalar table: the values that differ between steps."""

import math
from collections import defaultdict
from numbers import Real
from typing import NamedTuple

import numpy as np

from hadamard.backend import Result, State
from hadamard.equations.autodiff.taylor import list_required_indices
from hadamard.equations.moving_average import AVERAGE_FRACTION, compute_average_fraction
from hadamard.equations.optimizer import Optimizer, Rate, replace_lr
from hadamard.equations.schedules import Schedule
from hadamard.equations.sparse import INDICES_FIELD
from hadamard.equations.term_model import add_terms
from hadamard.equations.terms import Term
from hadamard.equations.training_step import (
    GradientStep,
    Observer,
    StateRefresh,
    TrainingStep,
    get_coefficient_key,
)
from hadamard.errors import DivergenceError
from hadamard.model.random_streams import compute_random_keys
from hadamard.model.user_classes import fingerprint_optimizer
from hadamard.program import Array, Field
from hadamard.runtime.engine import Engine, MovingAverage, StateSpec
from hadamard.runtime.executor import compile_program
from hadamard.training.config import GradientConfig
from hadamard.utils.system import SERIAL_BLAS

UNUSED_FIELDS = (Field("unused", (), "uint32"),)  # the batch of a `GradientStep`
_MAX_CHUNK_STEPS = 1 << 14
_PRECOMPUTED_STEPS = 128  # the length of the table that `get_single_step_table` caches
_UPDATE_COST_IN_ROWS = 10  # the optimizer's update takes about as long as this many rows


class _TableKey(NamedTuple):
    """Equal for steps whose scalar tables differ by at most a constant learning rate."""

    update_rule: Optimizer
    schedule: Rate | None
    schedule_start: int | None
    update_offsets: list[int]
    clip_limits: dict[str, float]
    random_layer_seeds: list[int]
    average: MovingAverage | None


class CompiledStep:
    """A compiled `TrainingStep`, and the source of the scalar tables that its `loop` reads."""

    def __init__(
        self,
        engine: Engine,
        spec: StateSpec,
        fields: tuple[Field, ...],
        capacity: int,
        gradient_config: GradientConfig,
        observer: Observer | None,
        terms: tuple[Term, ...],
        is_single_batch: bool,
    ) -> None:
        assert spec.optimizer
        model, self.optimizer = spec.model, spec.optimizer
        self.seed, self.schedule_start = engine.seed, spec.schedule_start
        self.backend, self.fields, self.capacity = engine.backend, fields, capacity
        self.cache_key = (fields, capacity, gradient_config, observer, terms, is_single_batch)
        self.clip_limits = gradient_config.get_clip_limits()
        self.random_layers = model.random_layers
        pass_count = len(list_required_indices(index for term in terms for index in term.indices))
        row_count = pass_count * capacity + _UPDATE_COST_IN_ROWS
        self.step_work = 3 * model.multiply_add_count * row_count
        if fields[0].name == INDICES_FIELD:  # the first layer reads only the rows' slots
            skipped_inputs = max(0, model.inputs - fields[0].shape[0])
            self.step_work -= 3 * capacity * skipped_inputs * (model.dense_layers[0].outputs + 16)
        layer_by_parameter = model.get_trainable_parameters(spec.frozen)
        self._parameters_by_offset = defaultdict(list)
        for key, layer in layer_by_parameter.items():
            self._parameters_by_offset[spec.update_offsets.get(layer, 0)].append(key)
        self.update_offsets = list(self._parameters_by_offset)
        parameter_groups = [
            tuple(dict.fromkeys(layer_by_parameter[key] for key in keys))
            for keys in self._parameters_by_offset.values()
        ]

        # The learning rate is a scalar input, so changing it does not recompile the program.
        update_rule = replace_lr(self.optimizer, 0.0)
        step_class = GradientStep if fields == UNUSED_FIELDS else TrainingStep
        training_step = step_class(
            model=add_terms(model, terms),
            optimizer=update_rule,
            frozen=spec.frozen,
            parameter_groups=tuple(parameter_groups),
            is_mean_reduction=gradient_config.reduction == "mean",
            observer=observer,
            optimizer_fingerprint=fingerprint_optimizer(update_rule, model, engine.dtype),
        )
        scalars = []
        for group_index in range(len(parameter_groups)):
            for name in update_rule.compute_coefficients(0.0, 1):
                scalars.append(Field(get_coefficient_key(group_index, name), (), engine.dtype))
        scalars += [Field(name, (), engine.dtype) for name in self.clip_limits]
        scalars += [Field(layer.key("key"), (), "uint32") for layer in self.random_layers]
        self._average = spec.average
        scalars += [Field(AVERAGE_FRACTION, (), engine.dtype)] if spec.average else []
        self.loss_parameter_columns = {}  # of the value. The next column says whether it is set.
        for name, key in model.loss_parameter_keys.items():
            self.loss_parameter_columns[name] = 1 + len(scalars)
            scalars += [Field(key, (), engine.dtype), Field(f"{key}.is_set", (), engine.dtype)]
        # The caller appends these columns to the table.
        scalars += [Field(f"{term.key}.factor", (), engine.dtype) for term in terms]
        self.loop = compile_program(
            engine, spec, training_step, fields, scalars, capacity, is_single_batch
        )

        # A user-defined schedule may read the training progress, so it is not precomputed.
        lr = self.optimizer.lr
        self.has_pure_lr = isinstance(lr, float | Schedule)
        self.table_key = _TableKey(
            update_rule=update_rule,
            schedule=lr if callable(lr) else None,
            schedule_start=self.schedule_start if callable(lr) else None,
            update_offsets=self.update_offsets,
            clip_limits=self.clip_limits,
            random_layer_seeds=[self.seed] * len(self.random_layers),
            average=spec.average,
        )
        self.has_refreshes = update_rule.find_next_refresh(0) < math.inf
        self._update_rule, self._state_names = update_rule, list(spec.shapes)
        self._precomputed_table = np.empty((0, 0))
        self._first_precomputed_step = 0

    def count_chunk_steps(self, job_count: int) -> int:
        """Return the maximum number of steps in a chunk, in a batch of `job_count` jobs."""
        backend = self.backend
        max_steps = backend.max_chunk_multiply_adds / self.step_work
        if backend.evaluates_epoch_orders:
            max_steps = min(max_steps, backend.max_chunk_elements / self.capacity)
        max_steps_per_job = int(max_steps / backend.count_concurrent_jobs(job_count))
        return max(1, min(_MAX_CHUNK_STEPS, max_steps_per_job))

    def count_steps_to_refresh(self, step: int) -> float:
        """Return the number of steps that may follow `step` updates before `refresh_state`."""
        counts = (step - offset for offset in self.update_offsets)
        return min(self._update_rule.find_next_refresh(count) - count for count in counts)

    def refresh_state(self, state: State, step: int) -> State:
        """Return `state`, with the optimizer's refreshes that are due after `step` updates."""
        due_names = []
        for offset, parameter_names in self._parameters_by_offset.items():
            if self._update_rule.find_next_refresh(step - offset - 1) == step - offset:
                due_names += parameter_names
        if not due_names:
            return state
        refresh = StateRefresh(self._update_rule, tuple(due_names))
        with SERIAL_BLAS:
            return self.backend.transform_state(state, self._state_names, refresh)

    def get_single_step_table(self, step: int, batch_size: int) -> Array:
        """Return `compute_table(step, 1, batch_size)`, from a precomputed table if possible.

        Computing `_PRECOMPUTED_STEPS` rows takes about as long as computing one.
        """
        index = step - self._first_precomputed_step
        if not 0 <= index < len(self._precomputed_table):
            if not self.has_pure_lr:
                return self.compute_table(step, 1, batch_size)
            self._precomputed_table = self.compute_table(step, _PRECOMPUTED_STEPS, batch_size)
            self._first_precomputed_step = step
            index = 0
        self._precomputed_table[index, 0] = batch_size
        return self._precomputed_table[index : index + 1]

    def compute_table(
        self, first_step: int, step_count: int, batch_sizes: int | Array, lr: Array | None = None
    ) -> Array:
        """Return the scalar table of the `step_count` steps that follow `first_step` updates.

        `lr` overrides the optimizer's learning rate. If its shape is (n, 1), the result is a stack
        of n tables.
        """
        steps = np.arange(first_step, first_step + step_count)
        stack_shape = () if lr is None else lr.shape[:-1]
        if lr is None:
            lr = compute_learning_rates(self.optimizer.lr, steps, self.schedule_start)
        columns: list[Array] = [batch_sizes]
        for update_offset in self.update_offsets:
            update_counts = steps + (1.0 - update_offset)
            columns += self.optimizer.compute_coefficients(lr, update_counts).values()
        columns += self.clip_limits.values()
        for layer_index in range(len(self.random_layers)):
            columns.append(compute_random_keys(self.seed, layer_index, steps))
        if self._average:
            decay, start = self._average
            columns.append(compute_average_fraction(decay, steps + (1.0 - start)))
        columns += [0.0, 0.0] * len(self.loss_parameter_columns)
        table = np.empty((*stack_shape, step_count, len(columns)))
        for index, column in enumerate(columns):
            table[..., index] = column
        return table


def get_compiled_step(
    engine: Engine,
    spec: StateSpec,
    fields: tuple[Field, ...],
    capacity: int,
    gradient_config: GradientConfig,
    observer: Observer | None = None,
    terms: tuple[Term, ...] = (),
    is_single_batch: bool = False,
) -> CompiledStep:
    """Return the compiled step for these arguments. `spec.cache` stores the most recent one."""
    compiled_step = spec.cache.get(CompiledStep)
    cache_key = (fields, capacity, gradient_config, observer, terms, is_single_batch)
    if compiled_step is None or compiled_step.cache_key != cache_key:
        gradient_config.validate()
        compiled_step = CompiledStep(engine, spec, *cache_key)
        spec.cache[CompiledStep] = compiled_step
    return compiled_step


def create_divergence_error(
    result: Result,
    first_step: int,
    spec: StateSpec,
    gradient_config: GradientConfig,
    epoch_number: int | None = None,
    best_epoch: int | None = None,
) -> DivergenceError:
    """Return the error for the non-finite `result` of a chunk that followed `first_step` updates.

    `epoch_number` counts from 1. `best_epoch` is the index of the epoch that will be restored.
    """
    assert spec.optimizer
    losses = result.totals["loss"]
    is_finite = np.isfinite(losses) & np.isfinite(result.totals.get("penalty", 0))
    is_loss_finite = is_finite.all()
    if is_loss_finite:
        # The state is checked only after the last step of the chunk.
        subject = "the weights or the optimizer's state"
        step = first_step + len(losses)
        location = f"at step {step}" if len(losses) == 1 else f"by step {step}"
    else:
        subject = "the loss"
        step = first_step + int(np.argmin(is_finite)) + 1
        location = f"at step {step}"
    if epoch_number:
        location += f" in epoch {epoch_number}"

    if step == 1 and not is_loss_finite:  # the learning rate has not been applied yet
        subject = "before any update, the loss"
        remedies = ["smaller initial weights"]
    else:
        lr = spec.optimizer.lr
        example = "" if callable(lr) else f" such as {lr / 10:g}"
        remedies = [f"a lower learning rate{example}"]
        if not gradient_config.clip_norm:
            remedies.append("clip_norm=1.0")
    if not spec.is_scaling_fitted:
        remedies.append("standardize=True")

    restored_state = f"its state after {first_step} steps"
    if best_epoch is not None:
        restored_state = f"its best epoch, number {best_epoch + 1}"
    return DivergenceError(
        f"Training diverged {location}: {subject} became non-finite. "
        f"The network is restored to {restored_state}. Try {', or '.join(remedies)}."
    )


def raise_missing_schedule(step: int) -> float:
    """Raise ValueError. A loaded network has this in place of a user-defined schedule."""
    raise ValueError(
        "This network was trained with a user-defined learning rate schedule, which was not "
        "stored. Pass the optimizer again, as in optimizer=hd.Adam(schedule). An optimizer of the "
        "same type keeps the optimizer state."
    )


def compute_learning_rates(lr: Rate, steps: Array, schedule_start: int = 0) -> Array:
    """Return the learning rate after each update count in `steps`, or `lr` if it is constant."""
    if not callable(lr):
        return lr
    if isinstance(lr, Schedule):
        return lr(steps - schedule_start)
    return np.array([_validate_learning_rate(lr(step), step) for step in steps.tolist()])


def _validate_learning_rate(lr: object, step: int) -> float:
    lr = lr.item() if hasattr(lr, "item") else lr
    if not isinstance(lr, Real) or not 0 <= float(lr) < math.inf:
        raise ValueError(
            f"The schedule passed as lr returned {lr!r} at step {step}. "
            "Return a finite number of at least 0."
        )
    return float(lr)
