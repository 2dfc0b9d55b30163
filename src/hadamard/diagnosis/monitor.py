"""The hook for `fit(monitor=True)`: per-step losses and learning speeds, and periodic reports."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from hadamard.backend import RowIndices
from hadamard.diagnosis.checks import FailedCheck, is_learning, run_checks
from hadamard.diagnosis.probe import Measurement, copy_batch_to_host, measure_layers, sample_rows
from hadamard.diagnosis.recommendations import TRIAL_ROW_COUNT, Recommender, format_reduced_lr
from hadamard.diagnosis.reporting import create_finding, create_report
from hadamard.diagnosis.stability import InstabilityDetector
from hadamard.equations.diagnostics import compute_squared_speeds
from hadamard.inputs.loader import DataLoader
from hadamard.program import Array, Arrays
from hadamard.results.history import History
from hadamard.results.report import Finding
from hadamard.runtime.engine import Engine
from hadamard.training.config import FitConfig

_REPORT_ROW_COUNT = 512
# Between two reports, training does this many times the work of one report. Work is counted in
# multiply-adds, not timed, so that the history is deterministic.
_TRAINING_WORK_PER_REPORT = 40
_REPORT_OVERHEAD_FRACTION = 1 / 400  # a report's fixed overhead, relative to a chunk's work
_MAX_EPOCHS_PER_REPORT = 1000


class _ChunkStatistics(NamedTuple):
    """Statistics of consecutive training steps. Axis 0 of each array is the step."""

    losses: Array
    squared_speeds: Array  # (steps, dense layers)
    row_counts: Array


class Monitor:
    """Fills in the `learning_speeds`, `reports` and `findings` of a `History` during training."""

    observer = staticmethod(compute_squared_speeds)

    def __init__(
        self,
        engine: Engine,
        loader: DataLoader,
        row_indices: RowIndices,
        history: History,
        fit_config: FitConfig,
    ) -> None:
        self.engine = engine
        self.loader = loader
        self.history = history
        self.fit_config = fit_config
        self.row_count = len(row_indices)
        self.sample_indices = sample_rows(row_indices, _REPORT_ROW_COUNT)
        self.epochs_per_report = 0
        # The steps since the last report.
        self.pending_chunks: list[_ChunkStatistics] = []
        self.pending_step_count = 0
        self.epoch_end_offsets: list[int] = []
        self.detector: InstabilityDetector | None = None
        self.had_large_gradients = False  # in the last report
        # Findings about past steps, by kind. A report's findings describe only its own step.
        self.event_findings: dict[str, Finding] = {}
        self.recommendations_by_kinds: dict[tuple[str, ...], str] = {}

    def record_chunk(self, totals: Arrays, row_counts: Array) -> None:
        """Buffer a chunk's statistics, even if it diverged. `row_counts` has each batch's size."""
        chunk = _ChunkStatistics(totals["loss"], totals["squared_speeds"], row_counts)
        self.pending_chunks.append(chunk)
        self.pending_step_count += len(row_counts)

    def record_epoch(self) -> None:
        """Mark the end of an epoch, and record a report if one is due.

        An epoch may take microseconds, so its statistics stay buffered until the next report.
        """
        self.epoch_end_offsets.append(self.pending_step_count)
        if len(self.epoch_end_offsets) >= self.epochs_per_report:
            self.record_report()

    def record_divergence(self) -> None:
        """Record that the last chunk diverged. The engine's state is the last finite snapshot."""
        losses = self.pending_chunks[-1].losses
        non_finite_indices = np.flatnonzero(~np.isfinite(losses))
        step_offset = non_finite_indices[0] + 1 if len(non_finite_indices) else len(losses)
        step = self.engine.require_state().steps + step_offset
        message = f"The loss or the parameters became NaN or infinite by step {step}."
        self.record_report()
        self._record_event(FailedCheck("unstable", None, message))
        self._record_event(FailedCheck("non_finite", None, message))
        self._update_findings()

    def record_report(self) -> None:
        """Append a report for the current step, unless it has one, and update the findings."""
        train_state, reports = self.engine.require_state(), self.history.reports
        with np.errstate(all="ignore"):  # the last steps may have diverged
            self._process_pending_steps()
        if not reports or reports[-1].step != train_state.steps:
            measurement = measure_layers(
                self.engine, train_state, self.loader, self.sample_indices, _REPORT_ROW_COUNT
            )
            failed_checks = run_checks(measurement)
            kinds = tuple(failed_check.kind for failed_check in failed_checks)
            if failed_checks and kinds not in self.recommendations_by_kinds:
                self.recommendations_by_kinds[kinds] = self._recommender.create_recommendation(
                    train_state, measurement, failed_checks
                )
            recommendation = self.recommendations_by_kinds.get(kinds, "")
            if not reports:
                self._initialize_state(measurement)
            else:
                self._check_learning_speeds(measurement)
                self._check_new_findings(kinds)
            report = create_report(measurement, failed_checks, recommendation, train_state.steps)
            reports.append(report)
        self._update_findings()

    def _initialize_state(self, measurement: Measurement) -> None:
        train_state, model = self.engine.require_state(), measurement.spec.model
        self.history.learning_speeds.update({layer.name: [] for layer in model.dense_layers})
        batch_size = min(self.fit_config.mini_batch_size or self.row_count, self.row_count)
        self.detector = InstabilityDetector(measurement, batch_size, train_state.steps)
        overhead_work = _REPORT_OVERHEAD_FRACTION * self.engine.backend.max_chunk_multiply_adds
        overhead_in_rows = overhead_work / model.multiply_add_count
        rows_per_report = _TRAINING_WORK_PER_REPORT * (len(self.sample_indices) + overhead_in_rows)
        self.epochs_per_report = min(int(rows_per_report / self.row_count), _MAX_EPOCHS_PER_REPORT)

    def _process_pending_steps(self) -> None:
        """Append each buffered epoch's mean learning speeds, and check the steps for jumps."""
        chunks, end_offsets = self.pending_chunks, self.epoch_end_offsets
        self.pending_chunks, self.epoch_end_offsets, self.pending_step_count = [], [], 0
        if not (chunks and self.detector):
            return
        losses, squared_speeds, row_counts = (
            np.concatenate(arrays, dtype=np.float64) for arrays in zip(*chunks, strict=True)
        )
        speeds = np.sqrt(squared_speeds)
        if self.fit_config.reduction == "sum":
            losses, speeds = losses / row_counts, speeds / row_counts[:, None]
        if end_offsets:
            weighted_speeds = (speeds * row_counts[:, None])[: end_offsets[-1]]
            start_offsets = [0, *end_offsets[:-1]]
            epoch_row_counts = np.add.reduceat(row_counts[: end_offsets[-1]], start_offsets)
            epoch_means = (
                np.add.reduceat(weighted_speeds, start_offsets) / epoch_row_counts[:, None]
            )
            layer_series = self.history.learning_speeds.values()
            for series, layer_means in zip(layer_series, epoch_means.T, strict=True):
                series.extend(layer_means.tolist())
        if "unstable" not in self.event_findings and not self._is_maximizing:
            jump = self.detector.detect_jump(losses, np.einsum("ij->i", speeds))
            if jump:
                self._record_event(jump)

    def _check_learning_speeds(self, measurement: Measurement) -> None:
        """Record instability if all learning speeds exceed 1 in two consecutive reports.

        This uses the report's sample, because noise alone can raise a small batch's speeds above 1.
        """
        speeds = [measurement.learning_speed[index] for index in measurement.trainable_indices]
        has_large_gradients = (
            min(speeds, default=0) > 1 and not is_learning(measurement) and not self._is_maximizing
        )
        if has_large_gradients and self.had_large_gradients:
            message = "Every layer's bias gradient norm is above 1 in two consecutive reports."
            self._record_event(FailedCheck("unstable", None, message))
        self.had_large_gradients = has_large_gradients

    def _check_new_findings(self, kinds: tuple[str, ...]) -> None:
        """Record an earlier loss spike as instability if `kinds` were not all in report 0."""
        initial_kinds = {finding.kind for finding in self.history.reports[0].findings}
        if self.detector and self.detector.first_spike and set(kinds) - initial_kinds:
            self._record_event(self.detector.first_spike)

    def _record_event(self, failed_check: FailedCheck) -> None:
        optimizer = self.engine.require_state().spec.optimizer
        alternatives = f"`optimizer={format_reduced_lr(optimizer)}`"
        if not self.fit_config.gradient_config.get_clip_limits():
            alternatives += ", or with `clip_norm=1.0`"
        # A finding from before the first step is the more likely cause, unless it is a vanishing
        # gradient, which only slows learning.
        initial_findings = self.history.reports[0].findings
        if initial_findings and initial_findings[0].kind != "vanishing":
            recommendation = (
                f"{initial_findings[0].remedy} Or reduce the step size with {alternatives}."
            )
        else:
            recommendation = f"The step size is too large. Restart training with {alternatives}."
        finding = create_finding(failed_check, recommendation)
        self.event_findings.setdefault(finding.kind, finding)

    def _update_findings(self) -> None:
        current_findings = self.history.reports[-1].findings
        self.history.findings[:] = [
            *self.event_findings.values(),
            *(finding for finding in current_findings if finding.kind not in self.event_findings),
        ]

    @property
    def _is_maximizing(self) -> bool:
        optimizer = self.engine.require_state().spec.optimizer
        return bool(optimizer and optimizer.maximize)

    @cached_property
    def _recommender(self) -> Recommender:
        trial_indices = sample_rows(self.sample_indices, TRIAL_ROW_COUNT)
        sample = copy_batch_to_host(self.loader.data, trial_indices, self.engine.backend)
        model = self.engine.require_state().spec.model
        return Recommender(
            self.engine, model, sample, self.loader.terms, can_recommend_clipping=False
        )
