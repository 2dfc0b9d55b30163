"""Evaluates candidate configurations, and formats the best as a recommendation with code snippets.

Each candidate is applied to a newly initialized copy of the network, which is measured on a sample
of the rows. The candidates that pass every check are recommended.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hadamard.backend import Options
from hadamard.diagnosis.candidates import (
    Candidate,
    format_optimizer,
    propose_hidden_changes,
    propose_initialization,
    propose_output_changes,
)
from hadamard.diagnosis.checks import FailedCheck, format_number, run_checks
from hadamard.diagnosis.probe import Measurement, measure_layers
from hadamard.equations.model import Model
from hadamard.equations.optimizer import Optimizer
from hadamard.equations.schedules import Schedule
from hadamard.equations.terms import Term
from hadamard.inputs.data import BatchFields
from hadamard.inputs.loader import DataLoader
from hadamard.model.initialization import initialize_parameters
from hadamard.program import Array, Arrays
from hadamard.runtime.engine import Engine, TrainState
from hadamard.training.scaling import fit_standardization

TRIAL_ROW_COUNT = 256  # the number of rows on which a candidate is measured
_MAX_RECOMMENDED_CANDIDATES = 3
_LARGE_GRADIENT_NORM = 7.0  # a candidate with a gradient norm above this is ranked after the others
# Factors by which the RMS of the data differs from 1. Above the first, the scale is reported if
# standardizing fixes a failed check. Above the second, it is always reported.
_MODERATE_SCALE_FACTOR = 4.0
_EXTREME_SCALE_FACTOR = 30.0
_MAX_WEIGHT_SCALE_FACTOR = 3.0  # by which the RMS of weights may differ from its initial value
_NO_CHANGE = Candidate({})
_STANDARDIZE = Candidate({"standardize": True})


class _CandidateRank(NamedTuple):
    """The sort key of a candidate. Lower is better."""

    failed_check_count: int
    has_large_gradient: bool


class Recommender:
    """Creates recommendations for one network and one data sample, and caches its measurements."""

    def __init__(
        self,
        engine: Engine,
        model: Model,
        sample: BatchFields,
        terms: tuple[Term, ...],
        *,
        can_recommend_clipping: bool,
    ) -> None:
        self.engine = engine
        self.model = model
        self.sample = sample
        self.terms = terms
        self.model_config = engine.model_config.sync_standardize(model)
        self.can_recommend_clipping = can_recommend_clipping  # only if it is known to be disabled
        self.scalars: Arrays = {}  # the constraints' trainable scalars
        self.measurement_cache: dict[str, Measurement] = {}

    def create_recommendation(
        self,
        train_state: TrainState,
        measurement: Measurement,
        failed_checks: Sequence[FailedCheck],
    ) -> str:
        """Return the `remedy` text shared by the findings for `failed_checks`."""
        first_failure = failed_checks[0]
        self.scalars = self.engine.fetch_values(train_state, self.model.scalar_keys)
        initial_failures = self._check_candidate(_NO_CHANGE)
        extreme_scale = _describe_data_scale(measurement, _EXTREME_SCALE_FACTOR)
        moderate_scale = _describe_data_scale(measurement, _MODERATE_SCALE_FACTOR)
        if self.model_config.is_standardized and extreme_scale:
            return _recommend_rescaling(extreme_scale)

        base_candidate, cause = _NO_CHANGE, ""
        if not self.model_config.is_standardized and moderate_scale:
            is_improved = len(self._check_candidate(_STANDARDIZE)) < len(initial_failures)
            if is_improved or extreme_scale:
                base_candidate = _STANDARDIZE
                cause = f"The data is on the wrong scale: {moderate_scale}. "
        if not initial_failures and not cause:
            recommendation = self._recommend_reinitialization(train_state, first_failure)
            if recommendation:
                return recommendation

        root_failure = initial_failures[0] if initial_failures else first_failure
        candidates = self._select_candidates(root_failure, base_candidate)
        if candidates:
            alternatives = ", or with ".join(map(str, candidates))
            recommendation = f"{cause}Build the network with {alternatives}."
        else:
            optimizer_source = format_reduced_lr(train_state.spec.optimizer)
            recommendation = f"Train with `optimizer={optimizer_source}`."
        if first_failure.kind == "exploding" and self.can_recommend_clipping and not cause:
            recommendation += " Passing `clip_norm=1.0` to fit bounds the gradient norm."
        return recommendation

    def _select_candidates(
        self, failed_check: FailedCheck, base_candidate: Candidate
    ) -> list[Candidate]:
        """Return the best candidates that pass every check, or else the one that fails fewest."""
        if base_candidate.arguments and not self._check_candidate(base_candidate):
            return [base_candidate]
        candidates = sorted(
            self._iter_candidates(failed_check, base_candidate), key=self._rank_candidate
        )
        passing_candidates = [
            candidate for candidate in candidates if not self._check_candidate(candidate)
        ]
        return passing_candidates[:_MAX_RECOMMENDED_CANDIDATES] or candidates[:1]

    def _iter_candidates(
        self, failed_check: FailedCheck, base_candidate: Candidate
    ) -> Iterator[Candidate]:
        """Yield candidates that may fix `failed_check`. Each includes `base_candidate`."""
        model_config, model = self.model_config, self.model
        init_change = propose_initialization(model_config, model)
        architecture_changes: list[Candidate] = []
        is_output_layer = failed_check.layer == model.dense_layers[-1].name
        if is_output_layer and failed_check.kind in ("saturated", "dead"):
            architecture_changes += propose_output_changes(model_config, model, self.sample)
        architecture_changes += self._propose_hidden_changes(failed_check)

        if base_candidate.arguments:
            yield base_candidate
        if init_change.arguments:
            yield base_candidate | init_change
        for change in architecture_changes:
            # Change the initializer as well only if the architecture change still fails a check.
            if init_change.arguments and self._check_candidate(base_candidate | change):
                yield base_candidate | init_change | change
            else:
                yield base_candidate | change

    def _propose_hidden_changes(self, failed_check: FailedCheck) -> Iterator[Candidate]:
        order = max((len(index) for term in self.terms for index in term.indices), default=0)
        return propose_hidden_changes(
            self.model_config,
            self.model,
            failed_check.kind,
            order if self.terms else None,
            allows_batch_norm=True,
        )

    def _build_model(self, candidate: Candidate) -> Model:
        model_config = candidate.apply_to(self.model_config)
        model = model_config.build_model(self.model.inputs, self.model.outputs)
        return replace(model, scalar_keys=self.model.scalar_keys)

    def _rank_candidate(self, candidate: Candidate) -> _CandidateRank:
        measurement = self._measure_candidate(candidate)
        return _CandidateRank(
            failed_check_count=len(run_checks(measurement)),
            has_large_gradient=max(measurement.gradient_norm) > _LARGE_GRADIENT_NORM,
        )

    def _check_candidate(self, candidate: Candidate) -> list[FailedCheck]:
        return run_checks(self._measure_candidate(candidate))

    def _measure_candidate(self, candidate: Candidate) -> Measurement:
        """Measure a newly initialized network with `candidate` applied."""
        cache_key = str(candidate)
        if cache_key not in self.measurement_cache:
            model_config = candidate.apply_to(self.model_config)
            # Run on NumPy without the JIT, because one pass is faster than compiling it.
            options = Options(self.engine.dtype, jit=False)
            engine = Engine(model_config, np, options, self.engine.seed)
            loader = DataLoader(engine.backend, self.sample, engine.dtype)
            loader.terms = self.terms
            row_indices = range(self.sample["x"].shape[0])
            train_state = engine.create_initial_state(self._build_model(candidate))
            train_state = engine.update_state(train_state, train_state.spec, self.scalars)
            train_state = fit_standardization(
                engine, train_state, self.sample, row_indices, self.terms
            )
            self.measurement_cache[cache_key] = measure_layers(
                engine, train_state, loader, row_indices, len(row_indices)
            )
        return self.measurement_cache[cache_key]

    def _recommend_reinitialization(
        self, train_state: TrainState, failed_check: FailedCheck
    ) -> str:
        """Return a recommendation for a network that passed every check at initialization.

        Return "" if neither training nor a changed parameter explains `failed_check`.
        """
        spec = train_state.spec
        hidden_changes = self._propose_hidden_changes(failed_check)
        candidate = next(hidden_changes, None)
        alternative = f" Or build the network with {candidate}." if candidate else ""
        was_trained = train_state.steps and failed_check.layer not in spec.frozen
        if was_trained and failed_check.kind != "vanishing":
            optimizer_source = format_reduced_lr(spec.optimizer)
            return (
                "The network had no findings at initialization, so the learning rate is probably "
                f"too high. Restart training with `optimizer={optimizer_source}`.{alternative}"
            )

        initial_rms = self._find_out_of_range_parameters(train_state)
        if not initial_rms:
            return ""
        entries = ", ".join(f'"{name}": {format_number(rms)}' for name, rms in initial_rms.items())
        code_snippet = (
            "net.set_parameters({name: np.random.normal(0, std, net.parameters[name].shape) "
            f"for name, std in {{{entries}}}.items()}})"
        )
        layer_names = {name.partition(".")[0] for name in initial_rms}
        if frozen_names := sorted(spec.frozen & layer_names):
            arguments = ", ".join(f'"{name}"' for name in frozen_names)
            code_snippet += f"; net.unfreeze({arguments})"
        return (
            "The cause is parameters that have changed since initialization. "
            f"Reinitialize them with `{code_snippet}`.{alternative}"
        )

    def _find_out_of_range_parameters(self, train_state: TrainState) -> dict[str, float]:
        """Return the initial RMS of each dense parameter whose scale is now far from it."""
        engine, model = self.engine, train_state.spec.model
        initial_values = initialize_parameters(
            model, engine.model_config.init, engine.seed, engine.dtype
        )
        names: list[str] = []
        for layer in model.dense_layers:
            names.extend(layer.parameter_shapes())
        initial_rms_by_name = {}
        for name, values in engine.fetch_values(train_state, names).items():
            rms, initial_rms = _compute_rms(values), _compute_rms(initial_values[name])
            if name.endswith(".bias"):
                is_within_range = rms <= max(1.0, initial_rms)
            else:
                # The lower bound is on the std, because equal weights make the units identical.
                std = np.std(values, dtype=np.float64) if values.size > 1 else rms
                min_std = initial_rms / _MAX_WEIGHT_SCALE_FACTOR
                max_rms = initial_rms * _MAX_WEIGHT_SCALE_FACTOR
                is_within_range = std >= min_std and rms <= max_rms
            if not is_within_range:
                initial_rms_by_name[name] = initial_rms
        return initial_rms_by_name


def format_reduced_lr(optimizer: Optimizer | None) -> str:
    """Return Python source that constructs `optimizer` with `lr = min(lr / 10, typical_lr)`."""
    if optimizer is None or optimizer.is_full_batch:
        return "hd.Adam(0.0001)"
    lr = optimizer.lr
    while isinstance(lr, Schedule):
        lr = lr.lr  # type: ignore[attr-defined]
    if callable(lr):
        return format_optimizer(optimizer, "lambda step: schedule(step) / 10")
    return format_optimizer(optimizer, f"{min(lr / 10, optimizer.get_typical_lr()):.2g}")


def _describe_data_scale(measurement: Measurement, max_factor: float) -> str:
    """Describe the data whose RMS differs from 1 by more than `max_factor`, or return ""."""
    input_rms, target_rms = measurement.input_rms, measurement.target_rms
    parts = []
    if input_rms > max_factor or 0 < input_rms < 1 / max_factor:
        parts.append(f"x, the inputs, has values of about {format_number(input_rms)}")
    if measurement.spec.model.can_scale_targets and target_rms > max_factor:
        parts.append(f"y, the targets, has values of about {format_number(target_rms)}")
    return ", and ".join(parts)


def _recommend_rescaling(scale_description: str) -> str:
    """Return a recommendation for data that does not match the fitted standardization."""
    if scale_description.startswith("x"):
        layer_name, array_source = "input_scaling", "x"
    else:
        layer_name, array_source = "target_scaling", "y.reshape(len(y), -1)"
    return (
        f"The data is on the wrong scale. Even after standardization, {scale_description}. "
        "Pass it in the units of the first training data, or refit the standardization with "
        f'`net.set_parameters({{"{layer_name}.mean": {array_source}.mean(0), '
        f'"{layer_name}.deviation": {array_source}.std(0) + 1e-8}})`.'
    )


def _compute_rms(array: Array) -> float:
    return float(np.sqrt(np.mean(np.square(array, dtype=np.float64))))
