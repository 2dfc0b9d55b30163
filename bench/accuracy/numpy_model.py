"""A problem's network in NumPy, which evaluates every implementation's parameters."""

import math
from collections.abc import Mapping
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from bench.accuracy.problems import Problem

type Parameters = Mapping[str, np.ndarray]  # keyed like `Network.parameters`

_ACTIVATIONS = {"tanh": np.tanh, "relu": lambda z: np.maximum(z, 0)}
_get_thread_controller = cache(ThreadpoolController)


def compute_activations(parameters: Parameters, activation: str, x: np.ndarray) -> list[np.ndarray]:
    """Return the input of each layer, and then the last layer's z."""
    values, layer_count = [x], len(parameters) // 2
    for number in range(1, layer_count + 1):
        z = values[-1] @ parameters[f"dense{number}.weight"].T + parameters[f"dense{number}.bias"]
        values.append(z if number == layer_count else _ACTIVATIONS[activation](z))
    return values


def compute_jacobian(parameters: Parameters, x: np.ndarray) -> np.ndarray:
    """Return ∂output/∂parameters of a tanh network with one output: weight, then bias, by layer."""
    *layer_inputs, z = compute_activations(parameters, "tanh", x)
    delta, blocks = np.ones_like(z), []
    for number, a in reversed(list(enumerate(layer_inputs, start=1))):
        blocks[:0] = (delta[:, :, None] * a[:, None, :]).reshape(len(x), -1), delta
        delta = delta @ parameters[f"dense{number}.weight"] * (1 - a**2)
    return np.hstack(blocks)


def compute_test_error(problem: Problem, parameters: Parameters) -> float:
    """Return the misclassification rate or the relative L2 error. It is inf after divergence."""
    z = _predict(problem, parameters, problem.x_test)
    if not np.isfinite(z).all():
        return math.inf
    if problem.workload.loss == "cross_entropy":
        return float(np.mean(z.argmax(axis=1) != problem.y_test))
    return math.sqrt(np.sum((z - problem.y_test) ** 2) / np.sum(problem.y_test**2))


def compute_training_loss(problem: Problem, parameters: Parameters) -> float:
    """Return the quadratic loss: half the mean squared error."""
    return float(np.mean((_predict(problem, parameters, problem.x) - problem.y) ** 2) / 2)


def _predict(problem: Problem, parameters: Parameters, x: np.ndarray) -> np.ndarray:
    # Additional BLAS threads would spin afterwards, and slow down the next timed call.
    with _get_thread_controller().limit(limits=1, user_api="blas"), np.errstate(all="ignore"):
        return compute_activations(parameters, problem.workload.activation, x.astype(float))[-1]
