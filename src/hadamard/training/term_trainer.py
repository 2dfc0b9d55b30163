"""The epoch loop for a loss with several terms."""

from collections.abc import Generator
from typing import Any

import numpy as np

from hadamard.backend import Chunk, Result, RowIndices
from hadamard.program import Array
from hadamard.runtime.engine import Engine, StateSpec
from hadamard.training.compiled_step import CompiledStep
from hadamard.training.config import FitConfig
from hadamard.training.fit_plan import FitPlan
from hadamard.training.hooks import MonitorFactory
from hadamard.training.table_cache import BatchLayout
from hadamard.training.trainer import Trainer


def create_trainer(
    engine: Engine, plan: FitPlan, fit_config: FitConfig, create_monitor: MonitorFactory | None
) -> Trainer:
    trainer_class = TermTrainer if plan.terms else Trainer
    return trainer_class(engine, plan, fit_config, create_monitor)


class TermTrainer(Trainer):
    """Trains on a `TermTable`, redraws its points, and records each term's loss."""

    can_resume_within_epoch = False

    def __init__(
        self,
        engine: Engine,
        plan: FitPlan,
        fit_config: FitConfig,
        create_monitor: MonitorFactory | None,
    ) -> None:
        super().__init__(engine, plan, fit_config, create_monitor)
        assert plan.terms
        self._plan = plan.terms
        self._table_epoch = plan.initial_state.epochs
        self._row_count = plan.terms.batches.row_count
        names = plan.terms.loss_terms.list_names(self._loader.terms)
        for name in names:
            self.history.term_losses.setdefault(name, [])
        # For each epoch of the last chunk, each term's mean loss so far.
        self._term_losses = np.zeros((1, len(names)))

    @property
    def calls_user_code(self) -> bool:
        return super().calls_user_code or self._plan.loss_terms.has_drawn_points

    def _run_iteration(self, progress_bar: Any) -> Generator[Chunk, Result, float]:
        if self._draw_points((self._initial_state or self.engine.require_state()).epochs):
            self._full_batch_run = None
        loss = yield from super()._run_iteration(progress_bar)
        assert self._full_batch_run
        self._term_losses = np.array([self._full_batch_run.term_losses]) / self._row_count
        return loss

    def _can_span_epochs(self) -> bool:
        return not self._plan.loss_terms.has_drawn_points and bool(self._loader.backend_arrays)

    def _count_chunk_steps(self, compiled_step: CompiledStep) -> int:
        max_steps = self.engine.backend.max_chunk_elements // self._capacity  # bounds the indices
        return max(1, min(super()._count_chunk_steps(compiled_step), max_steps))

    def _compute_layout(self, spec: StateSpec) -> BatchLayout:
        return self._plan.batches.layout

    def _start_epochs(self, epoch: int, epoch_count: int = 1) -> RowIndices:
        self._draw_points(epoch)
        self._term_losses = np.zeros((epoch_count, len(self._loader.terms)))
        batches, shuffle = self._plan.batches, self._fit_config.shuffle
        if batches.layout.batch_count == 1:  # every batch is the whole table
            return np.tile(np.arange(self._row_count), epoch_count)
        epochs = range(epoch, epoch + epoch_count)
        return np.concatenate([batches.compute_row_order(n, shuffle=shuffle) for n in epochs])

    def _get_scalar_table(
        self,
        compiled_step: CompiledStep,
        first_step: int,
        layout: BatchLayout,
        batch_indices: range,
    ) -> Array:
        table = super()._get_scalar_table(compiled_step, first_step, layout, batch_indices)
        return np.concatenate([table, self._plan.batches.compute_factors(batch_indices)], axis=1)

    def _sum_losses(
        self, initial_sum: float, result: Result, batch_sizes: Array, epoch_count: int = 1
    ) -> list[float]:
        """The terms' means replace `totals["loss"]`, since their batches differ in size."""
        step_losses = [result.totals[f"{term.key}.loss"] for term in self._loader.terms]
        with np.errstate(all="ignore"):
            losses = np.stack(step_losses, axis=1) * self._plan.batches.mean_factors
            row_sums = losses.sum(axis=1) * self._row_count
            epoch_losses = losses.reshape(epoch_count, -1, len(step_losses))
            epoch_losses[:, 0] += self._term_losses
            self._term_losses = epoch_losses.cumsum(axis=1)[:, -1]
        return self._accumulate_losses(initial_sum, row_sums, result, batch_sizes, epoch_count)

    def _record_losses(self, losses: list[float]) -> None:
        super()._record_losses(losses)
        all_series = self.history.term_losses.values()
        for series, term_losses in zip(all_series, self._term_losses.T, strict=True):
            series += term_losses.tolist()

    def _draw_points(self, epoch: int) -> bool:
        """Replace the table if `epoch` has other points, and return whether it does."""
        if epoch == self._table_epoch or not self._plan.loss_terms.has_drawn_points:
            return False
        self._loader, self._table_epoch = self._plan.create_table(epoch).loader, epoch
        return True
