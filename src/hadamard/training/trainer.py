"""The epoch loop of one network, as a job that yields chunks of steps to a backend."""

import copy
import math
from collections.abc import Generator
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from hadamard.backend import Chunk, EpochOrder, Job, Result, RowIndices, run_chunk, to_index_array
from hadamard.equations.metrics import METRICS
from hadamard.equations.queries import TotalLoss
from hadamard.errors import DivergenceError
from hadamard.model.random_streams import get_shuffle_seed, shuffle_rows
from hadamard.program import Array
from hadamard.runtime.engine import Engine, StateSpec, TrainState
from hadamard.runtime.evaluation import compute_metrics
from hadamard.runtime.executor import compile_query, iter_chunks
from hadamard.runtime.inference import compute_mean_loss
from hadamard.training import preparation
from hadamard.training.compiled_step import CompiledStep, create_divergence_error, get_compiled_step
from hadamard.training.config import FitConfig
from hadamard.training.fit_plan import DataRows, FitPlan
from hadamard.training.full_batch import FullBatchRun
from hadamard.training.hooks import MonitorFactory
from hadamard.training.resuming import CheckpointSchedule, FitProgress, Snapshot, Termination
from hadamard.training.table_cache import BatchLayout, TableCache, compute_batch_layout
from hadamard.utils.system import SERIAL_BLAS

_MAX_HOST_INDICES = 1 << 17  # in a chunk of several epochs


class Trainer:
    """Executes a `FitPlan`. The engine is unchanged until the job from `create_job` runs."""

    can_resume_within_epoch = True

    def __init__(
        self,
        engine: Engine,
        plan: FitPlan,
        fit_config: FitConfig,
        create_monitor: MonitorFactory | None,
    ) -> None:
        self.engine = engine
        self._first_step, self._epoch_count, self.history, self._best_snapshot = plan.progress[:4]
        self._epoch_position = plan.progress.batch_index, plan.progress.loss_sum
        self.checkpoint_schedule = None
        if fit_config.checkpoint:
            self.checkpoint_schedule = CheckpointSchedule(engine, fit_config.checkpoint)
        self._metric_rows, self._loss_parameters = plan.metric_rows, plan.loss_parameters
        self.validation = plan.validation
        self._fit_config = fit_config
        self._loader = plan.loader
        self._batch_size = plan.batch_size
        self._capacity = plan.capacity
        # `plan` is not stored, and this is cleared when training starts, to release their arrays.
        self._initial_state: TrainState | None = plan.initial_state
        optimizer = plan.initial_state.spec.optimizer
        self._is_full_batch = bool(optimizer and optimizer.is_full_batch)
        self._full_batch_run: FullBatchRun | None = None
        self._job_count = 1
        self._table_cache = TableCache()

        row_indices = plan.row_indices
        self._monitor = None
        if fit_config.monitor and create_monitor:
            self._monitor = create_monitor(
                engine, plan.loader, row_indices, self.history, fit_config
            )
        self._is_shuffled = fit_config.shuffle and plan.batch_size < len(row_indices)
        fits_uint32 = plan.loader.row_count <= 1 << 32
        if self._is_shuffled and fits_uint32 and not isinstance(row_indices, range):
            # This halves their memory. A loop receives only shuffled copies, which are int64.
            row_indices = row_indices.astype(np.uint32)
        self._row_indices = row_indices
        self._row_count = len(row_indices)  # in an epoch

    @property
    def calls_user_code(self) -> bool:
        """Whether the job calls a function of the user's that may read any network."""
        has_user_schedule = self._loss_parameters and self._loss_parameters.has_user_schedule
        has_user_metric = any(metric not in METRICS.values() for metric in self._fit_config.metrics)
        return bool(self._fit_config.callback or has_user_schedule or has_user_metric)

    @property
    def capacity(self) -> int:
        """The batch size that the training step is compiled for."""
        return self._capacity

    @property
    def total_row_count(self) -> int | None:
        """The number of training rows, summed over the remaining epochs, if it is known."""
        row_count = (self._epoch_count - len(self.history.loss)) * self._row_count
        return max(0, row_count - self._epoch_position[0] * self._batch_size)

    @property
    def initial_spec(self) -> StateSpec:
        """The spec of the first step. It is available only until the job starts."""
        assert self._initial_state
        return self._initial_state.spec

    def join_ensemble(self, job_count: int, capacity: int, table_cache: TableCache) -> None:
        """Share a compiled step of `capacity` rows, and `table_cache`, among `job_count` jobs."""
        self._job_count = job_count
        self._capacity = capacity
        self._table_cache = table_cache

    def record_error(self, error: DivergenceError) -> None:
        """Store `error` in the history, without its traceback, whose frames reference the data."""
        self.history.error = error.with_traceback(None)

    def create_job(self, network: object, progress_bar: Any) -> Job:
        """Return the training job. The callback receives `network`. `progress_bar` may be None."""
        engine, monitor, fit_config = self.engine, self._monitor, self._fit_config
        if monitor or not self._epoch_count:
            assert self._initial_state
            engine.commit(self._initial_state)
        if monitor:
            monitor.record_report()
        has_hooks = fit_config.callback or fit_config.metrics or self.checkpoint_schedule or monitor
        try:
            if not (self.validation or has_hooks or self._is_full_batch):
                yield from self._run_multi_epoch_chunks(progress_bar)
            yield from self._run_epochs(network, progress_bar)
            if self.checkpoint_schedule:
                self.checkpoint_schedule.write_progress(self._get_progress())
        except Termination:
            return
        except DivergenceError as error:
            error.history = self.history
            raise
        finally:
            if self._best_snapshot:
                engine.restore_state(*self._best_snapshot)
        if monitor:
            monitor.record_report()

    def _run_epochs(self, network: object, progress_bar: Any) -> Job:
        history, callback = self.history, self._fit_config.callback
        schedule = self.checkpoint_schedule
        while not self._is_finished():
            run_epoch = self._run_iteration if self._is_full_batch else self._run_epoch
            self._record_losses([(yield from run_epoch(progress_bar))])
            if self.validation:
                validation_loss = yield from self._compute_validation_loss(self.validation)
                history.validation_loss.append(validation_loss)
            if self._fit_config.metrics:
                self._record_metrics()
            if self._monitor:
                self._monitor.record_epoch()
            if self._fit_config.patience and self._is_last_epoch_best():
                history.best_epoch = len(history.loss) - 1
                self._best_snapshot = self._take_snapshot()
            if progress_bar is not None:
                progress_bar.set_postfix_str(self._format_losses(), refresh=False)
            if callback and _is_stop_request(callback(network, history)):
                break
            if callback:
                self._check_optimizer_kind()
            if schedule and not self._is_finished():
                self._record_epoch_checkpoint(schedule)

    def _is_finished(self) -> bool:
        history, patience = self.history, self._fit_config.patience or math.inf
        epochs_since_best = len(history.loss) - 1 - (history.best_epoch or 0)
        is_stopped = history.converged or epochs_since_best >= patience
        return is_stopped or len(history.loss) >= self._epoch_count

    def _get_progress(self, batch_index: int = 0, loss_sum: float = 0.0) -> FitProgress:
        if self._epoch_position != (0, 0.0):  # a resumed epoch that has not continued
            batch_index, loss_sum = self._epoch_position
        return FitProgress(
            self._first_step,
            self._epoch_count,
            self.history,
            self._best_snapshot,
            batch_index,
            loss_sum,
        )

    def _record_epoch_checkpoint(self, schedule: CheckpointSchedule) -> None:
        schedule.write_if_due(self._get_progress)

    def _run_multi_epoch_chunks(self, progress_bar: Any) -> Generator[Chunk, Result, None]:
        """Run several complete epochs per chunk, if the backend and its chunk limits allow it.

        A chunk that diverges is discarded. `_run_epoch` then repeats it, and so stops closer to
        the step that diverged.
        """
        if self._epoch_count < 2 or not self._can_span_epochs():
            return
        assert self._initial_state
        spec, state, steps, epochs = self._initial_state
        compiled_step, layout = self._get_compiled_step(spec), self._compute_layout(spec)
        if compiled_step.has_refreshes or not compiled_step.has_pure_lr:
            return
        history, row_count = self.history, self._row_count
        max_epochs = self._count_chunk_steps(compiled_step) // layout.batch_count
        if not self.engine.backend.evaluates_epoch_orders:
            max_epochs = min(max_epochs, _MAX_HOST_INDICES // row_count)
        while (epoch_count := min(max_epochs, self._epoch_count - len(history.loss))) > 1:
            batch_indices = range(epoch_count * layout.batch_count)
            scalar_table = self._get_scalar_table(compiled_step, steps, layout, batch_indices)
            row_order = self._start_epochs(epochs, epoch_count)
            result = yield Chunk(
                compiled_step.loop, state, *self._loader.load_rows(row_order), scalar_table
            )
            loss_sums = self._sum_losses(0.0, result, scalar_table[:, 0], epoch_count)
            if not (result.finite and all(map(math.isfinite, loss_sums))):
                return
            state = result.state
            steps += len(scalar_table)
            epochs += epoch_count
            self.engine.commit(TrainState(spec, state, steps, epochs))
            self._initial_state = None
            self._record_losses([loss_sum / row_count for loss_sum in loss_sums])
            if progress_bar is not None:
                progress_bar.set_postfix_str(self._format_losses(), refresh=False)
                progress_bar.update(epoch_count * row_count)

    def _run_epoch(self, progress_bar: Any) -> Generator[Chunk, Result, float]:
        """Run one epoch, and return its mean loss."""
        engine, batch_size = self.engine, self._batch_size
        # The state is read again for each epoch, because a callback may have replaced it.
        spec, state, steps, epochs = self._initial_state or engine.require_state()
        self._initial_state = None
        compiled_step, layout = self._get_compiled_step(spec), self._compute_layout(spec)
        (stop_batch, loss_sum), self._epoch_position = self._epoch_position, (0, 0.0)
        if stop_batch:  # a resumed epoch is already counted
            epochs -= 1
        row_order, row_count = self._start_epochs(epochs), self._row_count
        schedule = self.checkpoint_schedule if self.can_resume_within_epoch else None
        loader = self._loader
        chunk_steps = self._count_chunk_steps(compiled_step)
        if not loader.backend_arrays:
            chunk_steps = max(1, min(chunk_steps, loader.max_block_rows // batch_size))

        while stop_batch < layout.batch_count:
            start_batch = stop_batch
            step_count = int(min(chunk_steps, compiled_step.count_steps_to_refresh(steps)))
            stop_batch = min(start_batch + step_count, layout.batch_count)
            scalar_table = self._get_scalar_table(
                compiled_step, steps, layout, range(start_batch, stop_batch)
            )
            start_row = start_batch * batch_size
            stop_row = row_count if stop_batch == layout.batch_count else stop_batch * batch_size
            chunk_rows = row_order[start_row:stop_row]
            if start_row and stop_row == row_count:
                # A view would keep `row_order` allocated while the next epoch's is computed.
                chunk_rows = copy.copy(chunk_rows)
            result = yield Chunk(
                compiled_step.loop, state, *loader.load_rows(chunk_rows), scalar_table
            )
            # Commit only now, so that an invalid schedule or a compile error changes nothing.
            engine.commit(TrainState(spec, state, steps, epochs + 1))
            batch_sizes = scalar_table[:, 0]
            [loss_sum] = self._sum_losses(loss_sum, result, batch_sizes)
            if self._monitor:
                self._monitor.record_chunk(result.totals, batch_sizes)
            if not (result.finite and math.isfinite(loss_sum)):
                raise self._report_divergence(result, steps, spec)
            steps += len(scalar_table)
            state = compiled_step.refresh_state(result.state, steps)
            engine.commit(TrainState(spec, state, steps, epochs + 1))
            if progress_bar is not None:
                progress_bar.update(stop_row - start_row)
            if schedule and stop_batch < layout.batch_count:
                schedule.write_if_due(partial(self._get_progress, stop_batch, loss_sum))
        return loss_sum / row_count

    def _run_iteration(self, progress_bar: Any) -> Generator[Chunk, Result, float]:
        """Run one iteration of a full-batch optimizer, and return the loss after it."""
        engine, run = self.engine, self._full_batch_run
        train_state = self._initial_state or engine.require_state()
        self._initial_state = None
        if run is None or run.train_state is not train_state:  # a callback may have replaced it
            gradient_config = self._fit_config.gradient_config
            run = FullBatchRun(
                engine, train_state, self._loader, self._row_indices, gradient_config
            )
            self._full_batch_run = run
        with SERIAL_BLAS if self._job_count > 1 else nullcontext():  # the jobs occupy the cores
            self.history.converged = not run.iterate(epoch_increment=1)
        if self._job_count > 1:  # a batch of jobs switches jobs, and is cancelled, only at a chunk
            loss_query = compile_query(engine, run.train_state.spec, self._loader, TotalLoss)
            yield next(iter_chunks(loss_query, run.train_state, self._loader, range(1)))
        if progress_bar is not None:
            progress_bar.update(len(self._row_indices))
        return run.loss / (1 if self._fit_config.reduction == "mean" else len(self._row_indices))

    def _compute_validation_loss(self, validation: DataRows) -> Generator[Chunk, Result, float]:
        """Return the mean loss. The chunks are yielded only if the backend batches jobs."""
        engine, train_state = self.engine, self.engine.require_state()
        loader, row_indices = validation
        is_batched = engine.backend.count_concurrent_jobs(self._job_count) > 1
        loss_query = compile_query(engine, train_state.spec, loader, TotalLoss)
        results = []
        for chunk in iter_chunks(loss_query, train_state, loader, row_indices):
            result = (yield chunk) if is_batched else run_chunk(chunk)
            results.append(result)
        row_count = loader.row_count if row_indices is None else len(row_indices)
        return compute_mean_loss(results, row_count)

    def _get_compiled_step(self, spec: StateSpec) -> CompiledStep:
        preparation.check_batch_size(spec, self._batch_size)
        capacity = self._capacity + spec.min_batch_size - 1  # for a merged last batch
        observer = self._monitor.observer if self._monitor else None
        gradient_config, loader = self._fit_config.gradient_config, self._loader
        return get_compiled_step(
            self.engine, spec, loader.fields, capacity, gradient_config, observer, loader.terms
        )

    def _count_chunk_steps(self, compiled_step: CompiledStep) -> int:
        return compiled_step.count_chunk_steps(self._job_count)

    def _get_scalar_table(
        self,
        compiled_step: CompiledStep,
        first_step: int,
        layout: BatchLayout,
        batch_indices: range,
    ) -> Array:
        table = self._table_cache.get_table(compiled_step, first_step, layout, batch_indices)
        if self._loss_parameters:
            return self._loss_parameters.fill_table(table, compiled_step, first_step)
        return table

    def _compute_layout(self, spec: StateSpec) -> BatchLayout:
        return compute_batch_layout(len(self._row_indices), self._batch_size, spec.min_batch_size)

    def _can_span_epochs(self) -> bool:
        """Without compilation, a long chunk would save little time, and delay an interrupt."""
        return self.engine.traces_functions and bool(self._loader.backend_arrays)

    def _start_epochs(self, epoch: int, epoch_count: int = 1) -> RowIndices:
        """Return the row order of these epochs."""
        row_indices, seed = self._row_indices, self.engine.seed
        if self.engine.backend.evaluates_epoch_orders and self._can_span_epochs():
            shuffle_seed = get_shuffle_seed(seed) if self._is_shuffled else None
            window = range(epoch * len(row_indices), (epoch + epoch_count) * len(row_indices))
            return EpochOrder(row_indices, shuffle_seed, window)
        if self._is_shuffled:
            return shuffle_rows(row_indices, seed, epoch, epoch_count)
        return (
            row_indices if epoch_count == 1 else np.tile(to_index_array(row_indices), epoch_count)
        )

    def _sum_losses(
        self, initial_sum: float, result: Result, batch_sizes: Array, epoch_count: int = 1
    ) -> list[float]:
        """Return the sum over rows of the loss and the penalty, for each epoch of a chunk.

        The first sum starts from `initial_sum`.
        """
        weights = batch_sizes if self._fit_config.reduction == "mean" else 1.0
        with np.errstate(all="ignore"):
            losses = np.multiply(result.totals["loss"], weights, dtype=np.float64)
        return self._accumulate_losses(initial_sum, losses, result, batch_sizes, epoch_count)

    @staticmethod
    def _accumulate_losses(
        initial_sum: float, losses: Array, result: Result, batch_sizes: Array, epoch_count: int
    ) -> list[float]:
        """Add the penalty to each step's sum in `losses`, and sum the steps of each epoch."""
        with np.errstate(all="ignore"):
            if "penalty" in result.totals:
                losses += result.totals["penalty"] * batch_sizes
            losses[0] += initial_sum
            # `cumsum` adds sequentially, so the result is bitwise independent of the chunk length.
            return losses.reshape(epoch_count, -1).cumsum(axis=1)[:, -1].tolist()

    def _record_losses(self, losses: list[float]) -> None:
        self.history.loss += losses

    def _record_metrics(self) -> None:
        history = self.history
        for rows, series in (
            (self._metric_rows, history.metrics),
            (self.validation, history.validation_metrics),
        ):
            values = compute_metrics(self.engine, self._fit_config.metrics, *rows) if rows else {}
            for name, value in values.items():
                series.setdefault(name, []).append(value)

    def _report_divergence(
        self, result: Result, first_step: int, spec: StateSpec
    ) -> DivergenceError:
        """Notify the monitor that `result` is not finite, and return the error to raise."""
        if self._monitor:
            self._monitor.record_divergence()
        return create_divergence_error(
            result,
            first_step,
            spec,
            self._fit_config.gradient_config,
            epoch_number=len(self.history.loss) + 1,
            best_epoch=self.history.best_epoch,
        )

    def _check_optimizer_kind(self) -> None:
        optimizer = self.engine.require_state().spec.optimizer
        if optimizer and optimizer.is_full_batch != self._is_full_batch:
            raise ValueError(
                f"callback changed the optimizer to {type(optimizer).__name__}, but one fit cannot "
                "mix minibatch and full-batch optimizers. Return True, and call fit again."
            )

    def _is_last_epoch_best(self) -> bool:
        values, sign = self.history.validation_loss, 1
        for metric in self._fit_config.metrics:
            if metric.name == self._fit_config.stop_on:
                values = self.history.validation_metrics[metric.name]
                sign = -1 if metric.greater_is_better else 1
        best_epoch = self.history.best_epoch
        return sign * values[-1] < (math.inf if best_epoch is None else sign * values[best_epoch])

    def _take_snapshot(self) -> Snapshot:
        train_state = self.engine.require_state()
        return Snapshot(train_state._replace(state=None), self.engine.fetch_values(train_state))

    def _format_losses(self) -> str:
        history = self.history
        text = f"epoch {len(history.loss)}, loss {history.loss[-1]:.4g}"
        if self.validation:
            text += f", validation {history.validation_loss[-1]:.4g}"
        for name, values in history.metrics.items():
            text += f", {name} {values[-1]:.4g}"
            if self.validation:
                text += f", validation {history.validation_metrics[name][-1]:.4g}"
        return text


def _is_stop_request(return_value: object) -> bool:
    """Return whether a callback returned `True`, as a Python bool or an array library's bool.

    Other truthy values do not stop training, since a lambda may return one unintentionally.
    """
    if return_value is True:
        return True
    is_boolean_array = "bool" in str(getattr(return_value, "dtype", ""))
    return is_boolean_array and bool(return_value)
