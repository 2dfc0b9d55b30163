"""Runs L-BFGS with the stopping criteria of scikit-learn's MLP."""

from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from hadamard.equations.full_batch import Evaluation, Iteration, Objective
from hadamard.equations.lbfgs import LBFGS
from hadamard.network import Network
from hadamard.program import Array, Arrays
from hadamard.sklearn.dataset import Dataset


class _EvaluationCounter:
    """Counts the calls to `evaluate`, which is all that L-BFGS uses of an `Objective`."""

    objective: Objective
    count = 1  # the evaluation at the initial parameters

    def evaluate(self, parameters: Array) -> Evaluation:
        self.count += 1
        return self.objective.evaluate(parameters)


@dataclass(frozen=True)
class _CountingLBFGS(LBFGS):
    """Counts evaluations, and converges when no gradient component exceeds `tolerance`."""

    tolerance: float = 0.0
    counter: _EvaluationCounter = field(default_factory=_EvaluationCounter)

    def iterate(self, objective: Objective, start: Evaluation, state: Arrays) -> Iteration | None:
        if np.abs(start.gradient).max() <= self.tolerance:
            return None
        self.counter.objective = objective
        return super().iterate(cast(Objective, self.counter), start, state)


def run_lbfgs(
    network: Network, training: Dataset, max_iter: int, max_fun: int, tolerance: float
) -> tuple[list[float], bool]:
    """Train `network`. Return the loss of each iteration, and whether it converged."""
    optimizer = _CountingLBFGS(tolerance=tolerance)

    def is_out_of_evaluations(*_: Any) -> bool:
        return optimizer.counter.count >= max_fun

    history = network.fit(
        training.x,
        training.y,
        epochs=max_iter,
        optimizer=optimizer,
        sample_weight=training.sample_weight,
        callback=is_out_of_evaluations,
        progress=False,
    )
    # Zero epochs replace the private optimizer, which `hadamard.load` could not restore.
    network.fit(training.x, training.y, epochs=0, optimizer=LBFGS(), progress=False)
    return history.loss, bool(history.converged)
