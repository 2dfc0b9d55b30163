"""Implements the trial of `diagnose(optimizer=...)`, and `find_learning_rate`."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hadamard.diagnosis.changes import ChangeProposer, remove_schedule
from hadamard.diagnosis.checks import format_number
from hadamard.diagnosis.monitor import Monitor
from hadamard.diagnosis.probe import copy_batch_to_host
from hadamard.diagnosis.reporting import Inspection, create_finding, create_report, inspect_network
from hadamard.diagnosis.search import HORIZON, MAX_STEP_COUNT, RemedySearch
from hadamard.diagnosis.trial_runs import TrialSample
from hadamard.equations.activations import MEAN_AND_STD
from hadamard.equations.optimizer import Optimizer, replace_lr
from hadamard.errors import DivergenceError
from hadamard.results.report import Remedy, Report
from hadamard.results.trials import LearningRateSweep
from hadamard.runtime.engine import Engine
from hadamard.training import preparation
from hadamard.training.config import FitConfig
from hadamard.training.ensemble import fit_ensemble
from hadamard.training.progress import open_progress_bar
from hadamard.utils.validation import validate_float

_SWEEP_RATES = tuple(factor * 10.0**power for power in range(-6, 1) for factor in (1, 3))
_SWEEP_STEPS = 400


def diagnose_by_trial(
    engine: Engine,
    x: Any,
    y: Any,
    optimizer: Optimizer,
    fit_config: FitConfig,
    create_network: Callable[[Engine], Any],
) -> Report:
    """Return a report whose findings a trial has confirmed, without modifying `engine`."""
    inspection = inspect_network(engine, x, y, fit_config.constraints, fit_config.jacobian)
    preparation.apply_optimizer(engine, inspection.train_state, optimizer)  # validates it
    if optimizer.maximize:
        raise ValueError("A trial looks for a low loss, but the optimizer has maximize=True.")
    trial_optimizer = remove_schedule(optimizer, HORIZON)
    batch_size = None if optimizer.is_full_batch else fit_config.mini_batch_size
    reference = _copy_engine(engine, inspection)
    sample = TrialSample(reference, inspection.data, inspection.loss_terms, batch_size)
    proposer = ChangeProposer(
        engine.model_config,
        inspection.train_state,
        copy_batch_to_host(
            inspection.sample, range(inspection.measurement.row_count), engine.backend
        ),
        inspection.terms,
        inspection.failed_checks,
        trial_optimizer,
        min(batch_size or math.inf, inspection.measurement.row_count),
    )
    with open_progress_bar(fit_config.progress, MAX_STEP_COUNT, unit=" steps") as progress_bar:
        loss_range = _estimate_loss_range(inspection, sample)
        search = RemedySearch(reference, sample, trial_optimizer, *loss_range, progress_bar)
        search.run_search(proposer)
        if progress_bar is not None:  # some rounds are skipped or have few runs
            progress_bar.total = progress_bar.n

    unchanged, *remedies = search.list_trials()
    faults, change = search.confirm_faults(inspection.failed_checks), search.best_change
    recommendation = "No change that was tried lowered the loss."
    if any(change):
        recommendation = (
            f"Use {change}. In the trial, that reached a loss of "
            f"{format_number(remedies[0].loss)} instead of {format_number(unchanged.loss)}."
        )
    fit_options: dict[str, Any] = {"optimizer": change.optimizer or optimizer}
    fit_options["batch_size"] = fit_config.batch_size
    if change.clip_norm:
        fit_options["clip_norm"] = change.clip_norm
    if change.network is None:  # without the scaling that the inspection fitted
        remedied_engine = engine.copy(engine.backend_argument, engine.dtype)
    else:
        remedied_engine = search.create_engine(change)
    unconfirmed = [check for check in inspection.failed_checks if check not in faults]
    return replace(
        create_report(inspection.measurement, faults, recommendation, inspection.train_state.steps),
        unconfirmed=[create_finding(check, "") for check in unconfirmed],
        unchanged=unchanged,
        remedies=remedies,
        _remedy=Remedy(create_network(remedied_engine), fit_options),
    )


class _LossRange(NamedTuple):
    constant_loss: float
    scale: float


def _estimate_loss_range(inspection: Inspection, sample: TrialSample) -> _LossRange:
    measurement = inspection.measurement
    if sample.has_terms:
        return _LossRange(measurement.baseline_loss, measurement.baseline_loss)
    constant_loss, loss = sample.compute_constant_loss(), measurement.spec.model.loss
    if (
        loss.target_kind in ("any", "count") or loss.output_activation == MEAN_AND_STD.name
    ):  # its minimum is not 0
        return _LossRange(constant_loss, min(abs(constant_loss), measurement.loss_std))
    return _LossRange(constant_loss, constant_loss)


def _copy_engine(engine: Engine, inspection: Inspection) -> Engine:
    """Return a copy in the state that `fit` would start from."""
    reference = engine.copy(engine.backend_argument, engine.dtype)
    train_state = inspection.train_state
    reference.restore_state(
        train_state._replace(spec=replace(train_state.spec)), engine.fetch_values(train_state)
    )
    return reference


def find_learning_rate(
    engine: Engine,
    x: Any,
    y: Any,
    optimizer: Optimizer | type[Optimizer],
    rates: Iterable[float] | None,
    fit_config: FitConfig,
) -> LearningRateSweep:
    is_class = isinstance(optimizer, type) and issubclass(optimizer, Optimizer)
    if not (is_class or isinstance(optimizer, Optimizer)):
        raise TypeError(f"optimizer must be an optimizer or its class, not {optimizer!r}.")
    template = optimizer if isinstance(optimizer, Optimizer) else None
    if optimizer.is_full_batch or (template and template.maximize):
        raise ValueError(f"optimizer must minimize, and have a learning rate, but is {optimizer}.")
    rates = _SWEEP_RATES if rates is None else rates
    sorted_rates = sorted({float(f"{validate_float('A rate', rate):.12g}") for rate in rates})
    if not sorted_rates or not sorted_rates[0]:
        raise ValueError(f"rates must be a list of numbers above 0, not {sorted_rates}.")
    template = template or optimizer(sorted_rates[0])  # type: ignore[operator]
    optimizers = [replace_lr(template, rate) for rate in sorted_rates]

    inspection = inspect_network(engine, x, y, fit_config.constraints, fit_config.jacobian)
    reference = _copy_engine(engine, inspection)
    sample = TrialSample(
        reference, inspection.data, inspection.loss_terms, fit_config.mini_batch_size
    )
    engines = [reference.copy(engine.backend_argument, engine.dtype) for _ in optimizers]
    rows, trial_config = sample.select_steps(0, _SWEEP_STEPS)
    histories = fit_ensemble(
        engines,
        [None] * len(engines),
        sample.x,
        sample.y,
        optimizers,
        None if rows is None else [rows] * len(engines),
        None,
        vars(trial_config) | {"progress": fit_config.progress},
        Monitor,
    )
    losses = [
        math.inf if history.error else max(sample.measure_losses(each))
        for each, history in zip(engines, histories, strict=True)
    ]
    best_index = int(np.argmin(losses))
    if losses[best_index] == math.inf:
        raise DivergenceError(
            f"Training diverged at every learning rate, down to {sorted_rates[0]:g}. "
            "Call net.diagnose(x, y) to find the cause."
        )
    return LearningRateSweep(sorted_rates[best_index], optimizers[best_index], sorted_rates, losses)
