"""SciPy's `least_squares` with an analytic Jacobian.

It uses the trust-region method "trf". MINPACK's "lm" has an unblocked QR factorization, which is
slower for a Jacobian of this size.
"""

from functools import partial

import numpy as np
from scipy.optimize import least_squares

from bench.accuracy.numpy_model import Parameters, compute_activations, compute_jacobian
from bench.accuracy.problems import Problem
from bench.accuracy.runs import ErrorRecorder, Run, trace_with_tuned_blas
from bench.workloads import generate_parameters


def trace_least_squares(problem: Problem, target_error: float, timeout: float) -> list[Run]:
    return trace_with_tuned_blas(partial(_trace_iterations, problem, target_error), timeout)


def _trace_iterations(problem: Problem, target_error: float, timeout: float) -> list[Run]:
    initial = generate_parameters(problem.workload)
    boundaries = np.cumsum([value.size for value in initial.values()])[:-1]

    def convert_vector(vector: np.ndarray) -> Parameters:
        parts = zip(initial.items(), np.split(vector, boundaries), strict=True)
        return {name: part.reshape(value.shape) for (name, value), part in parts}

    def compute_residuals(vector: np.ndarray) -> np.ndarray:
        z = compute_activations(convert_vector(vector), "tanh", problem.x)[-1]
        return (z - problem.y).ravel()

    def record_iteration(vector: np.ndarray) -> None:
        if recorder.record_iteration(convert_vector(vector)):
            raise StopIteration

    recorder = ErrorRecorder(problem, target_error, timeout)
    least_squares(
        compute_residuals,
        np.concatenate([value.ravel() for value in initial.values()]),
        lambda vector: compute_jacobian(convert_vector(vector), problem.x),
        method="trf",
        ftol=None,
        xtol=1e-15,
        gtol=None,
        callback=record_iteration,
    )
    return recorder.runs
