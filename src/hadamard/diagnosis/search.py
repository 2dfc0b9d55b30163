"""Finds the best change by successive halving, and decides whether the network has a fault."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hadamard.diagnosis.changes import Change, ChangeProposer, compute_relative_lr
from hadamard.diagnosis.checks import FailedCheck, format_number
from hadamard.diagnosis.trial_runs import TrialRun, TrialSample
from hadamard.equations.optimizer import Optimizer
from hadamard.results.trials import Trial
from hadamard.runtime.engine import Engine


class _Round(NamedTuple):
    """The best `run_count` runs of the previous round continue until `step`."""

    step: int
    run_count: int


# Single changes go through the first two rounds. If none helps, so do combinations of changes.
_ROUNDS = (_Round(60, 14), _Round(180, 5), _Round(495, 3), _Round(1500, 1))
HORIZON = _ROUNDS[-1].step
_CHECKPOINTS = (60, 180, 330, 495, 750, 1005, 1245, HORIZON)
_FULL_BATCH_DIVISOR = 15  # of the step counts, since one iteration does the work of many steps
MAX_STEP_COUNT = HORIZON + sum(
    (2 if index < 2 else 1) * count * (step - (_ROUNDS[index - 1].step if index else 0))
    for index, (step, count) in enumerate(_ROUNDS)
)

# The network has a fault if it makes less than this fraction of the best change's progress, both
# from the loss of a constant prediction and, for classes, from the accuracy of one.
_MIN_LOSS_PROGRESS, _MIN_ACCURACY_PROGRESS = 0.5, 0.7
_NOISE_FRACTION = 0.05  # of the loss scale. A smaller difference between two runs proves nothing.
_MIN_RATE_RATIO = 3  # between two learning rates, each relative to its optimizer's typical one


class RemedySearch:
    """`loss_scale` is the largest plausible difference between a constant's loss and the lowest."""

    def __init__(
        self,
        reference: Engine,
        sample: TrialSample,
        optimizer: Optimizer,
        constant_loss: float,
        loss_scale: float,
        progress_bar: Any,
    ) -> None:
        self._reference, self._sample, self._optimizer = reference, sample, optimizer
        self._constant_loss, self._loss_scale = constant_loss, loss_scale
        self._progress_bar = progress_bar
        self._divisor = _FULL_BATCH_DIVISOR if optimizer.is_full_batch else 1
        self._unchanged = self._create_run(Change())
        self._runs: list[tuple[Change, TrialRun]] = []  # from the lowest loss to the highest

    def run_search(self, proposer: ChangeProposer) -> None:
        self._train_to(self._unchanged, HORIZON)
        self._run_early_rounds(proposer.iter_single_changes())
        best_loss = min(run.losses[-1] for run in (self._unchanged, *(r for _, r in self._runs)))
        if best_loss > self._constant_loss - self._loss_scale / 2:
            self._run_early_rounds(proposer.iter_combinations())
        for step, run_count in _ROUNDS[2:]:
            self._run_round(self._runs, step, run_count)

    @property
    def best_change(self) -> Change:
        is_better = self._runs and self._runs[0][1].losses[-1] < self._unchanged.losses[-1]
        return self._runs[0][0] if is_better else Change()

    def list_trials(self) -> list[Trial]:
        """Return the unchanged network's trial, and then the others from best to worst."""
        runs = [(Change(), self._unchanged), *self._runs]
        return [Trial(str(change), run.steps, run.losses) for change, run in runs]

    def create_engine(self, change: Change) -> Engine:
        """Return the network with `change`, before any trial step."""
        reference = self._reference
        if change.network is None:
            return reference.copy(reference.backend_argument, reference.dtype)
        model = reference.require_state().spec.model
        model_config = change.network.apply_to(reference.model_config.sync_standardize(model))
        engine = Engine(model_config, reference.backend_argument, reference.options, reference.seed)
        with engine.activate():
            engine.commit(
                engine.create_initial_state(model_config.build_model(model.inputs, model.outputs))
            )
            self._sample.copy_loss_parameters(engine)
        return engine

    def confirm_faults(self, failed_checks: Sequence[FailedCheck]) -> list[FailedCheck]:
        """Return the checks that the trial confirms, and a finding about the learning rate."""
        remedies = [change for change, run in self._runs if self._is_remedy(run)]
        has_diverged = self._unchanged.has_diverged
        if not has_diverged and not (remedies and self._has_low_accuracy()):
            return []
        rate_check = self._check_learning_rate(remedies)
        is_network_at_fault = any(change.network or change.clip_norm for change in remedies)
        faults = list(failed_checks) if is_network_at_fault or not rate_check else []
        if rate_check:
            faults.insert(
                0 if remedies and remedies[0].network is None else len(faults), rate_check
            )
        return faults or [FailedCheck("underfitting", None, self._describe_unchanged_run())]

    def _is_remedy(self, run: TrialRun) -> bool:
        loss, unchanged_loss = run.losses[-1], self._unchanged.losses[-1]
        if not loss < unchanged_loss - _NOISE_FRACTION * self._loss_scale:
            return False
        progress, best_progress = (
            self._constant_loss - each.losses[-1] for each in (run, self._runs[0][1])
        )
        is_comparable = progress >= _MIN_LOSS_PROGRESS * best_progress or run is self._runs[0][1]
        is_unchanged_behind = self._constant_loss - unchanged_loss < _MIN_LOSS_PROGRESS * progress
        return is_comparable and is_unchanged_behind

    def _has_low_accuracy(self) -> bool:
        """A classifier can be accurate long before it is confident. Regression has no accuracy."""
        gain = self._sample.measure_accuracy_gain(self._unchanged.engine)
        best_run = next(run for _, run in self._runs if run.is_active)
        best_gain = self._sample.measure_accuracy_gain(best_run.engine)
        return gain is None or not best_gain or gain < _MIN_ACCURACY_PROGRESS * max(best_gain, 0.05)

    def _check_learning_rate(self, remedies: Sequence[Change]) -> FailedCheck | None:
        """Compare the learning rate with that of the best remedy, unless that remedy keeps it."""
        if self._optimizer.is_full_batch:
            return None
        single_remedies = [change for change in remedies if change.optimizer and not change.network]
        remedy = next(iter(single_remedies or remedies), Change())
        relative_lr = compute_relative_lr(self._optimizer)
        remedy_lr = compute_relative_lr(remedy.optimizer or self._optimizer)
        if not remedies or relative_lr >= _MIN_RATE_RATIO * remedy_lr:
            direction = "high"
        elif _MIN_RATE_RATIO * relative_lr <= remedy_lr and (single_remedies or relative_lr < 0.1):
            direction = "low"
        else:
            return None
        message = f"The learning rate {self._optimizer.lr:.2g} is too {direction}. "
        return FailedCheck(
            f"learning_rate_too_{direction}", None, message + self._describe_unchanged_run()
        )

    def _describe_unchanged_run(self) -> str:
        step, loss = self._unchanged.steps[-1], self._unchanged.losses[-1]
        if loss == math.inf:
            return f"Training diverged within {step:,} steps."
        return (
            f"After {step:,} steps the loss is {format_number(loss)}, and that of a constant "
            f"prediction is {format_number(self._constant_loss)}."
        )

    def _create_run(self, change: Change) -> TrialRun:
        optimizer = change.optimizer or self._optimizer
        return TrialRun(self.create_engine(change), self._sample, optimizer, change.clip_norm)

    def _run_early_rounds(self, changes: Iterable[Change]) -> None:
        (first_step, max_count), second_round = _ROUNDS[:2]
        runs: list[tuple[Change, TrialRun]] = []
        for change in list(changes)[-max_count:]:
            runs.append((change, self._create_run(change)))
            self._train_to(runs[-1][1], first_step)
            self._keep_best(runs, second_round.run_count)
        self._run_round(runs, *second_round)
        self._runs += runs
        self._keep_best(self._runs, _ROUNDS[2].run_count)

    def _run_round(self, runs: list[tuple[Change, TrialRun]], step: int, run_count: int) -> None:
        for _, run in [entry for entry in runs if entry[1].is_active][:run_count]:
            self._train_to(run, step)
        runs.sort(key=lambda entry: entry[1].losses[-1])

    @staticmethod
    def _keep_best(runs: list[tuple[Change, TrialRun]], run_count: int) -> None:
        """Sort `runs`, and release the networks of all but the best `run_count`."""
        runs.sort(key=lambda entry: entry[1].losses[-1])
        for _, run in [entry for entry in runs if entry[1].is_active][run_count:]:
            run.release_network()

    def _train_to(self, run: TrialRun, step: int) -> None:
        previous_step = 0
        for checkpoint in _CHECKPOINTS:
            is_done = run.steps and checkpoint // self._divisor <= run.steps[-1]
            if checkpoint <= step and not (is_done or run.has_diverged):
                run.train_to(checkpoint // self._divisor)
                if self._progress_bar is not None:
                    self._progress_bar.update(checkpoint - previous_step)
            previous_step = checkpoint
