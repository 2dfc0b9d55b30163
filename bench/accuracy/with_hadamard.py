"""The optimizers through hadamard's public API, with default settings."""

from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import hadamard as hd
from bench.accuracy.numpy_model import Parameters
from bench.accuracy.problems import Problem
from bench.accuracy.runs import (
    HISTORY_SIZE,
    LEARNING_RATES,
    ErrorRecorder,
    Run,
    measure_best_rate,
    measure_minimization,
)
from bench.implementations.with_hadamard import create_network

_RUNS_PER_DOUBLING = 3  # so the search overestimates the epoch count by at most 26%
_MAX_ITERATIONS = 100_000  # of Levenberg–Marquardt, which the timeout stops much earlier


def search_soap_epochs(problem: Problem, reference: Run, min_epochs: int) -> list[Run]:
    """Increase the epochs geometrically, until SOAP reaches `reference`'s error or its time."""
    runs: list[Run] = []
    for index in count():
        epochs = round(min_epochs * 2 ** (index / _RUNS_PER_DOUBLING))
        if runs and epochs == runs[-1].epochs:
            continue
        runs.append(_measure_schedule(problem, hd.SOAP, epochs, LEARNING_RATES, not runs))
        if runs[-1].error <= reference.error or runs[-1].seconds >= reference.seconds:
            break
    return runs


def measure_adam(problem: Problem, reference: Run) -> Run:
    """Run Adam with the epochs and the learning rate of `reference`."""
    return _measure_schedule(problem, hd.Adam, reference.epochs, [reference.lr], True)


def measure_lbfgs(problem: Problem, iteration_count: int) -> Run:
    def minimize(epochs: int) -> tuple[Parameters, int]:
        net, history = _fit(problem, hd.LBFGS(history_size=HISTORY_SIZE), epochs)
        return net.parameters, len(history.loss)

    minimize(2)  # compiles
    return measure_minimization(problem, partial(minimize, iteration_count))


def trace_levenberg_marquardt(problem: Problem, target_error: float, timeout: float) -> list[Run]:
    _fit(problem, hd.LevenbergMarquardt(), 2)  # compiles
    recorder = ErrorRecorder(problem, target_error, timeout)
    _fit(
        problem,
        hd.LevenbergMarquardt(),
        _MAX_ITERATIONS,
        callback=lambda net, _: recorder.record_iteration(net.parameters),
    )
    return recorder.runs


def _measure_schedule(
    problem: Problem,
    optimizer_class: type[hd.Optimizer],
    epochs: int,
    rates: Sequence[float],
    needs_warmup: bool,
) -> Run:
    def train(epoch_count: int, lr: float) -> Parameters | None:
        optimizer, batch_size = optimizer_class(hd.Cosine(lr)), problem.workload.batch_size
        try:
            return _fit(problem, optimizer, epoch_count, batch_size=batch_size)[0].parameters
        except hd.DivergenceError:
            return None

    if needs_warmup:
        train(1, rates[0])  # compiles
    return measure_best_rate(problem, epochs, partial(train, epochs), rates)


def _fit(
    problem: Problem, optimizer: hd.Optimizer, epochs: int, **arguments: Any
) -> tuple[hd.Network, hd.History]:
    """Train a new network. Networks of one architecture share their compiled kernels."""
    net = create_network(problem.workload, "numpy")
    history = net.fit(
        problem.x, problem.y, epochs=epochs, optimizer=optimizer, progress=False, **arguments
    )
    return net, history
