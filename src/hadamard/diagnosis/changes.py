"""The changes to a network and to its optimizer that a trial tries."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from hadamard.diagnosis.candidates import (
    Candidate,
    format_optimizer,
    propose_hidden_changes,
    propose_initialization,
    propose_output_changes,
)
from hadamard.diagnosis.checks import FailedCheck
from hadamard.equations.optimizer import Optimizer, replace_lr
from hadamard.equations.optimizers import Adam
from hadamard.equations.schedules import Schedule
from hadamard.equations.terms import Term
from hadamard.inputs.data import BatchFields
from hadamard.model.config import ModelConfig
from hadamard.runtime.engine import TrainState
from hadamard.training.compiled_step import compute_learning_rates

_TYPICAL_RATE_FACTORS = (0.1, 1, 10)
_MIN_RATE_RATIO = 2  # a learning rate closer than this to one that is tried is not a change


class Change(NamedTuple):
    network: Candidate | None = None  # with new initial weights. None keeps the weights.
    optimizer: Optimizer | None = None
    clip_norm: float | None = None

    def __str__(self) -> str:
        parts = [] if self.network is None else [str(self.network) or "new initial weights"]
        if self.optimizer:
            parts.append(f"`optimizer={format_optimizer(self.optimizer)}`")
        if self.clip_norm:
            parts.append(f"`clip_norm={self.clip_norm}`")
        return " and ".join(parts) or "no change"


def remove_schedule(optimizer: Optimizer, step_count: int) -> Optimizer:
    """Return `optimizer` at the highest learning rate of its first `step_count` steps."""
    lr = optimizer.lr
    if not callable(lr):
        return optimizer
    schedule = lr.resolve_length(step_count) if isinstance(lr, Schedule) else lr
    return replace_lr(
        optimizer, float(compute_learning_rates(schedule, np.arange(step_count)).max())
    )


def compute_relative_lr(optimizer: Optimizer) -> float:
    """Return the constant learning rate, as a multiple of the optimizer's typical one."""
    assert not callable(optimizer.lr)
    return optimizer.lr / optimizer.get_typical_lr()


class ChangeProposer:
    def __init__(
        self,
        model_config: ModelConfig,
        train_state: TrainState,
        sample: BatchFields,
        terms: tuple[Term, ...],
        failed_checks: list[FailedCheck],
        optimizer: Optimizer,
        batch_size: float,
    ) -> None:
        model, self._optimizer = train_state.spec.model, optimizer
        self._model_config = model_config = model_config.sync_standardize(model)
        # Changes that correct the network's inputs, initial weights and output.
        corrections = [propose_initialization(model_config, model)]
        if not (model_config.is_standardized or terms):
            corrections.append(Candidate({"standardize": True}))
        last_name = model.dense_layers[-1].name
        if not terms and model.output.name != "identity":
            has_output_fault = any(check.layer == last_name for check in failed_checks)
            if has_output_fault or model.output.name in ("sigmoid", "softmax"):
                corrections += propose_output_changes(model_config, model, sample)
        self._corrections = [candidate for candidate in corrections if candidate.arguments]
        self._may_reinitialize = bool(train_state.steps) or not train_state.spec.has_initial_weights

        order = max((len(index) for term in terms for index in term.indices), default=None)
        allows_batch_norm = batch_size > 1 and not optimizer.is_full_batch
        kind = "dead" if any(check.kind == "dead" for check in failed_checks) else "vanishing"
        self._architectures = list(
            propose_hidden_changes(model_config, model, kind, order, allows_batch_norm)
        )

    def iter_single_changes(self) -> Iterator[Change]:
        yield from map(Change, [*self._corrections, *self._architectures])
        if self._may_reinitialize:
            yield Change(Candidate({}))
        if not self._optimizer.is_full_batch:
            yield from (Change(optimizer=optimizer) for optimizer in self._list_optimizers())
            yield Change(clip_norm=1.0)

    def iter_combinations(self) -> Iterator[Change]:
        """Yield pairs of an optimizer and a change to the network, then all changes together."""
        optimizer: Optimizer | None = Adam(3e-3)
        if self._optimizer.is_full_batch or self._optimizer == optimizer:
            optimizer = None
        corrections = reduce(Candidate.__or__, self._corrections, Candidate({}))
        candidates = [*self._corrections, *self._architectures] if optimizer else []
        if len(self._corrections) > 1 or self._may_reinitialize:
            candidates.append(corrections)
        if self._corrections:
            candidates += (corrections | architecture for architecture in self._architectures)
        if len(self._architectures) > 1 and self._model_config.is_width_list:
            pair = self._architectures[0] | self._architectures[1]
            if pair.arguments.keys() != {"batch_norm", "layer_norm"}:  # which exclude each other
                candidates.append(corrections | pair)
        yield from (Change(candidate, optimizer) for candidate in candidates)

    def _list_optimizers(self) -> list[Optimizer]:
        """Return other learning rates near the current and the typical one, and then Adam."""
        current, typical_lr = self._optimizer, self._optimizer.get_typical_lr()
        lr = compute_relative_lr(current) * typical_lr
        rates = [factor * typical_lr for factor in _TYPICAL_RATE_FACTORS]
        if 1e-3 < compute_relative_lr(current) < 1e3:
            rates += [lr / 10, lr * 10]
        distinct_rates = [lr or math.ulp(0)]
        for rate in rates:
            if all(max(rate / each, each / rate) >= _MIN_RATE_RATIO for each in distinct_rates):
                distinct_rates.append(float(f"{rate:.2g}"))
        optimizers = [replace_lr(current, rate) for rate in distinct_rates[1:]]
        return optimizers if type(current) is Adam else [*optimizers, Adam(1e-3), Adam(1e-2)]
