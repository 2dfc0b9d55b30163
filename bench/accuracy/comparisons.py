"""The comparisons. Each one runs several implementations on one problem."""

from collections.abc import Sequence
from typing import NamedTuple

from bench.accuracy.problems import Problem
from bench.accuracy.runs import Run
from bench.isolation import run_in_process


class Comparison(NamedTuple):
    problem: str
    network: str
    steps_per_epoch: int
    runs: dict[str, list[Run]]  # by implementation
    target_error: float | None = None


def select_lowest_error(runs: Sequence[Run]) -> Run:
    return min(runs, key=lambda run: run.error)


def compare_soap(
    problem: Problem,
    adam_epoch_counts: Sequence[int],
    min_epochs: int,
    *,
    is_smooth: bool,
    tune: bool,
) -> Comparison:
    """Search for SOAP's time to JAX Adam's lowest error over `adam_epoch_counts`.

    It also runs JAX SOAP if `is_smooth`, and hadamard's Adam otherwise.
    """
    adam = run_in_process(
        "bench.accuracy.with_jax:measure_optimizer", problem, "adam", adam_epoch_counts, tune
    )
    reference = select_lowest_error(adam)
    soap = run_in_process(
        "bench.accuracy.with_hadamard:search_soap_epochs", problem, reference, min_epochs
    )
    runs = {"JAX Adam": adam, "hadamard SOAP": soap}
    if is_smooth:
        runs["JAX SOAP"] = run_in_process(
            "bench.accuracy.with_jax:measure_optimizer", problem, "soap", [soap[-1].epochs], tune
        )
    else:
        runs["hadamard Adam"] = [
            run_in_process("bench.accuracy.with_hadamard:measure_adam", problem, reference)
        ]
    return _create_comparison(problem, runs, reference.error)


def compare_levenberg_marquardt(
    problem: Problem, target_error: float, timeout: float
) -> Comparison:
    function_paths = {
        "hadamard": "bench.accuracy.with_hadamard:trace_levenberg_marquardt",
        "SciPy": "bench.accuracy.with_least_squares:trace_least_squares",
        "Optimistix": "bench.accuracy.with_optimistix:trace_levenberg_marquardt",
    }
    runs = {
        name: run_in_process(path, problem, target_error, timeout)
        for name, path in function_paths.items()
    }
    return _create_comparison(problem, runs, target_error)


def compare_lbfgs(problem: Problem, iteration_count: int) -> Comparison:
    function_paths = {
        "hadamard": "bench.accuracy.with_hadamard:measure_lbfgs",
        "SciPy": "bench.accuracy.lbfgs_baselines:measure_scipy",
        "Optax": "bench.accuracy.lbfgs_baselines:measure_optax",
    }
    runs = {
        name: [run_in_process(path, problem, iteration_count)]
        for name, path in function_paths.items()
    }
    return _create_comparison(problem, runs)


def _create_comparison(
    problem: Problem, runs: dict[str, list[Run]], target_error: float | None = None
) -> Comparison:
    workload = problem.workload
    network = f"{'-'.join(map(str, workload.widths))}, {workload.dtype}"
    return Comparison(problem.name, network, workload.steps_per_epoch, runs, target_error)
