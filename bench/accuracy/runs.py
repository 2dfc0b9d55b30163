"""The measurements that all implementations share."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from bench.accuracy.numpy_model import Parameters, compute_test_error, compute_training_loss
from bench.accuracy.problems import Problem

LEARNING_RATES = (1e-3, 3e-3, 1e-2)
HISTORY_SIZE = 10  # of L-BFGS
_TUNING_SECONDS = 1.5


class Run(NamedTuple):
    """The result of training from the initial weights."""

    epochs: int  # or iterations, for a full-batch optimizer
    seconds: float
    error: float  # the test error, or the training loss for L-BFGS
    lr: float | None = None


def measure_best_rate(
    problem: Problem,
    epochs: int,
    train: Callable[[float], Parameters | None],
    rates: Sequence[float] = LEARNING_RATES,
) -> Run:
    """Return the lowest error of `train(lr)` over `rates`. `train` returns None if it diverges.

    All rates do the same work, so they are also the timed rounds, and the minimum is reported.
    """
    runs = []
    for lr in rates:
        start = time.perf_counter()
        parameters = train(lr)
        seconds = time.perf_counter() - start
        if parameters is not None:
            runs.append(Run(epochs, seconds, compute_test_error(problem, parameters), lr))
    best = min(runs, key=lambda run: run.error, default=Run(epochs, math.inf, math.inf))
    return best._replace(seconds=min((run.seconds for run in runs), default=math.inf))


def measure_minimization(
    problem: Problem, minimize: Callable[[], tuple[Parameters, int]], round_count: int = 2
) -> Run:
    """Time `minimize`, which returns the parameters and the number of iterations that it ran."""
    min_seconds = math.inf
    for _ in range(round_count):
        start = time.perf_counter()
        parameters, iteration_count = minimize()
        min_seconds = min(min_seconds, time.perf_counter() - start)
    return Run(iteration_count, min_seconds, compute_training_loss(problem, parameters))


def trace_with_tuned_blas(trace: Callable[[float], list[Run]], timeout: float) -> list[Run]:
    """Return `trace(timeout)` with one BLAS thread or the default, whichever is faster."""
    trials = {}
    for limit in (1, None):
        with threadpool_limits(limit, "blas"):
            trials[limit] = trace(min(timeout, _TUNING_SECONDS))
    last_index = min(map(len, trials.values())) - 1
    with threadpool_limits(min(trials, key=lambda key: trials[key][last_index].seconds), "blas"):
        return trace(timeout)


class ErrorRecorder:
    """Records the test error of each iteration. Its timer starts on construction."""

    def __init__(self, problem: Problem, target_error: float, timeout: float) -> None:
        self.problem, self.target_error, self.timeout = problem, target_error, timeout
        self.runs: list[Run] = []
        self._seconds, self._resume_time = 0.0, time.perf_counter()

    def record_iteration(self, parameters: Parameters) -> bool:
        """Return whether `target_error` or `timeout` is reached. This call is not timed."""
        self._seconds += time.perf_counter() - self._resume_time
        error = compute_test_error(self.problem, parameters)
        self.runs.append(Run(len(self.runs) + 1, self._seconds, error))
        self._resume_time = time.perf_counter()
        return error <= self.target_error or self._seconds >= self.timeout
