"""Implements `Network.diagnose`, and converts measurements to reports."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hadamard.diagnosis.checks import FailedCheck, run_checks
from hadamard.diagnosis.probe import Measurement, copy_batch_to_host, measure_layers, sample_rows
from hadamard.diagnosis.recommendations import TRIAL_ROW_COUNT, Recommender
from hadamard.equations.model import Model
from hadamard.equations.terms import Term
from hadamard.inputs.data import BatchFields
from hadamard.inputs.loader import DataLoader
from hadamard.results.report import Finding, LayerStatistics, Report
from hadamard.runtime.engine import Engine, TrainState
from hadamard.runtime.loss_terms import LossTerms, validate_constraints
from hadamard.training import preparation
from hadamard.training.scaling import fit_standardization
from hadamard.training.terms import prepare_terms

_MAX_ROW_COUNT = 8192
_MAX_MULTIPLY_ADD_COUNT = 1 << 32  # in the forward pass
_MAX_ACTIVATION_COUNT = 1 << 22  # elements in the input and in all dense layers' outputs


class Inspection(NamedTuple):
    """A network's gradients on a call's data, in the state that `fit` would start from."""

    train_state: TrainState
    data: BatchFields  # validated, with no offsets subtracted
    loss_terms: LossTerms | None
    sample: BatchFields  # the measured rows, centered, or those of the terms' table
    terms: tuple[Term, ...]
    measurement: Measurement
    failed_checks: list[FailedCheck]


def diagnose(engine: Engine, x: Any, y: Any, constraints: Any, jacobian: Any) -> Report:
    """Return a report on the network for the data `x` and `y`, without modifying `engine`."""
    train_state, _, _, data, terms, measurement, failed_checks = inspect_network(
        engine, x, y, constraints, jacobian
    )
    recommendation = ""
    if failed_checks:
        rows = sample_rows(range(measurement.row_count), TRIAL_ROW_COUNT)
        sample = copy_batch_to_host(data, rows, engine.backend)
        # The clipping arguments of earlier training are not stored, so they may be in use already.
        is_untrained = train_state.steps == 0
        recommender = Recommender(
            engine, train_state.spec.model, sample, terms, can_recommend_clipping=is_untrained
        )
        recommendation = recommender.create_recommendation(train_state, measurement, failed_checks)
    return create_report(measurement, failed_checks, recommendation, train_state.steps)


def inspect_network(engine: Engine, x: Any, y: Any, constraints: Any, jacobian: Any) -> Inspection:
    constraints = validate_constraints(constraints)
    has_terms = bool(constraints) or jacobian is not None
    train_state, data = preparation.prepare_data(engine, x, y, has_terms)
    [train_state], uncentered_data, [loss_terms] = prepare_terms(
        [engine], [train_state], data, constraints, jacobian
    )
    train_state, data = preparation.prepare_step(engine, train_state, uncentered_data)
    model = train_state.spec.model
    row_indices = range(data["x"].shape[0])
    terms: tuple[Term, ...] = ()
    if loss_terms:
        table = loss_terms.create_table(train_state.spec, data, row_indices, train_state.epochs)
        data, terms = table.loader.data, table.loader.terms
        row_indices = range(table.loader.row_count)
    if model.get_trainable_parameters(train_state.spec.frozen):
        preparation.check_batch_size(train_state.spec, len(row_indices))
    train_state = fit_standardization(engine, train_state, data, row_indices, terms)
    max_row_count = _compute_max_row_count(model)
    if len(row_indices) > max_row_count:
        data = copy_batch_to_host(data, sample_rows(row_indices, max_row_count), engine.backend)
        row_indices = range(max_row_count)

    loader = DataLoader(engine.backend, data, engine.dtype)
    loader.terms = terms
    capacity = preparation.choose_capacity(len(row_indices))
    measurement = measure_layers(engine, train_state, loader, row_indices, capacity)
    return Inspection(
        train_state, uncentered_data, loss_terms, data, terms, measurement, run_checks(measurement)
    )


def create_report(
    measurement: Measurement, failed_checks: Sequence[FailedCheck], recommendation: str, step: int
) -> Report:
    layers = [
        LayerStatistics(
            name=layer.name,
            gradient_norm=measurement.gradient_norm[index],
            learning_speed=measurement.learning_speed[index],
            saturated=measurement.saturated[index],
            dead=measurement.dead[index],
            frozen=layer.name in measurement.spec.frozen,
            activation_sample=measurement.samples[f"{layer.name}.activation"],
            gradient_sample=measurement.samples[f"{layer.name}.gradient"],
        )
        for index, layer in enumerate(measurement.spec.model.dense_layers)
    ]
    findings = [create_finding(failed_check, recommendation) for failed_check in failed_checks]
    return Report(layers, findings, step, measurement.row_count)


def create_finding(failed_check: FailedCheck, recommendation: str) -> Finding:
    return Finding(failed_check.kind, failed_check.layer, failed_check.message, recommendation)


def _compute_max_row_count(model: Model) -> int:
    """Return the largest sample size within the limits on time and memory."""
    activations_per_row = model.inputs + sum(layer.outputs for layer in model.dense_layers)
    row_count = min(
        _MAX_ROW_COUNT,
        _MAX_MULTIPLY_ADD_COUNT // model.multiply_add_count,
        _MAX_ACTIVATION_COUNT // activations_per_row,
    )
    row_count = max(row_count, TRIAL_ROW_COUNT)
    return 1 << (row_count.bit_length() - 1)  # a batch's capacity is a power of two
