"""Compares the gradients from backpropagation with finite differences."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hadamard.inputs.arrays import copy_to_host, is_sparse
from hadamard.inputs.data import prepare_evaluation_data
from hadamard.program import Array, Arrays
from hadamard.runtime.engine import Engine
from hadamard.runtime.inference import compute_gradients
from hadamard.runtime.updates import set_frozen

_STEP_SIZE = 1e-6
# Above this error, the step may cross a non-differentiable point, so one-sided differences follow.
_CENTRAL_TOLERANCE = 1e-7
_MAX_CHECKED_ENTRIES = 48  # in each parameter


def compute_gradient_error(engine: Engine, x: Any, y: Any) -> float:
    """Implement `hadamard.check_gradients`, on a float64 copy of `engine`."""
    engine = engine.copy(engine.backend_argument, "float64")
    with engine.activate():
        set_frozen(engine, (), frozen=False)
        gradients = compute_gradients(engine, x, y, per_sample=False)
        return _compare_gradients(engine, x, y, gradients)


def _compare_gradients(engine: Engine, x: Any, y: Any, gradients: Arrays) -> float:
    train_state = engine.require_state()
    model = train_state.spec.model
    values = engine.fetch_values(train_state)
    batch = {}
    for name, array in prepare_evaluation_data(engine.backend, train_state.spec, x, y).items():
        array = array.toarray() if is_sparse(array) else array
        dtype = "uint32" if name == "labels" else "float64"
        batch[name] = np.asarray(copy_to_host(array, engine.backend), dtype)

    def compute_perturbed_loss(parameter: Array, index: int, perturbation: float) -> float:
        original_value = parameter.flat[index]
        parameter.flat[index] += perturbation
        mean_loss = np.mean(model.compute_row_losses(np, values, batch))
        penalty = model.compute_penalty(np, values)
        parameter.flat[index] = original_value
        return mean_loss + penalty

    rng = np.random.default_rng(0)
    errors = []
    for name, gradient in gradients.items():
        max_magnitude = np.abs(gradient).max()
        entry_count = min(gradient.size, _MAX_CHECKED_ENTRIES)
        for index in rng.choice(gradient.size, entry_count, replace=False):
            compute_loss = partial(compute_perturbed_loss, values[name], index)
            with np.errstate(all="ignore"):
                error = _compute_relative_error(compute_loss, gradient.flat[index], max_magnitude)
            errors.append(error)
    return float(np.max(errors))


def _compute_relative_error(
    compute_loss: Callable[[float], float], analytic_derivative: float, max_magnitude: float
) -> float:
    """Compare `analytic_derivative` with the numerical derivative of `compute_loss` at 0."""
    losses = {step: compute_loss(step) for step in (-_STEP_SIZE, _STEP_SIZE)}
    rounding_error = 4 * np.spacing(abs(losses[_STEP_SIZE])) / _STEP_SIZE

    def compute_error(numerical_derivative: float) -> float:
        excess = np.maximum(abs(numerical_derivative - analytic_derivative) - rounding_error, 0)
        if excess == 0:
            return 0.0
        return excess / max(max_magnitude, abs(numerical_derivative))

    central_error = compute_error((losses[_STEP_SIZE] - losses[-_STEP_SIZE]) / (2 * _STEP_SIZE))
    if central_error < _CENTRAL_TOLERANCE:
        return central_error
    base_loss = compute_loss(0)
    one_sided_derivatives = [
        (4 * loss - 3 * base_loss - compute_loss(2 * step)) / (2 * step)
        for step, loss in losses.items()
    ]
    return min(central_error, *map(compute_error, one_sided_derivatives))
