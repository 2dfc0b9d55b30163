"""L-BFGS with a strong Wolfe line search."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from hadamard.equations.full_batch import Evaluation, FullBatchOptimizer, Iteration, Objective, dot
from hadamard.program import Array, Arrays, Shape
from hadamard.utils.validation import validate_integer

# The constants c₁ and c₂ of the Wolfe conditions.
_SUFFICIENT_DECREASE, _CURVATURE = 1e-4, 0.9
_MAX_EVALUATIONS = 25  # in one line search
_MAX_GROWTH = 10.0  # of the step size between two evaluations
_MARGIN = 0.05  # of a bracket's width, that separates a new step size from each of its ends
_LOSS_RESOLUTION = 1e-6  # relative; a few units in the last place of float32
_HISTORY_NAMES = ("steps", "gradient_changes")


@dataclass(frozen=True)
class LBFGS(FullBatchOptimizer):
    """Limited-memory BFGS on the full-batch gradient of any loss (Liu and Nocedal, 1989).

    An epoch is one iteration on all rows, with a strong Wolfe line search. Without `epochs`, `fit`
    runs at most 1,000. It stops, and sets `History.converged`, when not even the steepest descent
    direction lowers the loss in the network's dtype.

    Parameters
    ----------
    history_size : int, default=10
        The number of past steps from which the curvature is estimated. Each one keeps two copies
        of the parameters.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([1, 1], seed=0)
    >>> net.fit([0, 1, 2], [1, 3, 5], optimizer=hd.LBFGS()).converged
    True
    >>> round(net.predict([3]).item(), 3)
    7.0
    """

    history_size: int = 10

    default_epochs: ClassVar[int] = 1000

    def __post_init__(self) -> None:
        history_size = validate_integer("LBFGS's history_size", self.history_size, minimum=1)
        object.__setattr__(self, "history_size", history_size)

    def get_global_state_shapes(self, parameter_count: int) -> dict[str, Shape]:
        """Each array holds `history_size` vectors, the newest last. Unused ones are zero."""
        return dict.fromkeys(_HISTORY_NAMES, (self.history_size * parameter_count,))

    def iterate(self, objective: Objective, start: Evaluation, state: Arrays) -> Iteration | None:
        # Frozen parameters leave the ends of the vectors unused.
        count = len(start.parameters)
        history = [state[name].reshape(self.history_size, -1) for name in _HISTORY_NAMES]
        steps, gradient_changes = (
            vectors[:, :count].astype(np.float64, copy=False) for vectors in history
        )
        end = _search_line(objective, start, _compute_direction(start, steps, gradient_changes))
        if end is None and steps.any():  # the history may describe other data
            history = [np.zeros_like(vectors) for vectors in history]
            end = _search_line(objective, start, _compute_direction(start, steps[:0], steps[:0]))
        if end is None:
            return None
        newest = end.parameters - start.parameters, end.gradient - start.gradient
        next_state = {}
        for name, vectors, vector in zip(_HISTORY_NAMES, history, newest, strict=True):
            shifted = np.concatenate([vectors[1:], np.zeros_like(vectors[:1])])
            limit = np.finfo(vectors.dtype).max  # a difference of finite values may exceed it
            shifted[-1, :count] = np.clip(vector, -limit, limit)
            next_state[name] = shifted.ravel()
        return Iteration(end, next_state)


def _compute_direction(start: Evaluation, steps: Array, gradient_changes: Array) -> Array:
    """The two-loop recursion. Without a history, the steepest descent direction of length 1."""
    direction = -start.gradient
    curvatures = np.einsum("ij,ij->i", steps, gradient_changes)
    indices = np.flatnonzero(curvatures > np.finfo(np.float64).tiny).tolist()
    if not indices:
        return direction / (math.sqrt(dot(direction, direction)) or 1.0)
    weights = {}
    for index in reversed(indices):
        weights[index] = dot(steps[index], direction) / curvatures[index]
        direction -= weights[index] * gradient_changes[index]
    newest_change = gradient_changes[indices[-1]]
    direction *= curvatures[indices[-1]] / dot(newest_change, newest_change)
    for index in indices:
        correction = dot(gradient_changes[index], direction) / curvatures[index]
        direction += (weights[index] - correction) * steps[index]
    return direction


class _LinePoint(NamedTuple):
    step_size: float
    loss: float
    derivative: float  # of the loss by the step size
    evaluation: Evaluation


def _search_line(objective: Objective, start: Evaluation, direction: Array) -> Evaluation | None:
    """Return a point that meets the strong Wolfe conditions (Nocedal and Wright, section 3.5).

    Failing that, return the lowest point with a sufficient decrease, or None if there is none.
    """
    origin = _LinePoint(0.0, start.loss, dot(start.gradient, direction), start)
    if not -math.inf < origin.derivative < 0:
        return None
    # `best` has the lowest loss so far. A minimum lies between it and `bound`, once that is known.
    best, bound, step_size = origin, None, 1.0
    for _ in range(_MAX_EVALUATIONS):
        evaluation = objective.evaluate(start.parameters + step_size * direction)
        derivative = dot(evaluation.gradient, direction)
        point = _LinePoint(step_size, evaluation.loss, derivative, evaluation)
        max_loss = start.loss + _SUFFICIENT_DECREASE * step_size * origin.derivative
        previous = best
        is_unresolved = math.isclose(point.loss, best.loss, rel_tol=_LOSS_RESOLUTION)
        if bound is None and is_unresolved and derivative < _CURVATURE * origin.derivative:
            if point.loss < best.loss:
                best = point
            step_size *= _MAX_GROWTH  # the step is too short to change the rounded loss reliably
            continue
        if not (point.loss <= max_loss and point.loss < best.loss and math.isfinite(derivative)):
            if np.array_equal(evaluation.parameters, best.evaluation.parameters):
                break  # the dtype cannot resolve a smaller step
            bound = point
        elif abs(derivative) <= -_CURVATURE * origin.derivative:
            return evaluation
        else:
            if derivative * (point.step_size - best.step_size) > 0:
                bound = best
            best = point
        if bound is None:
            step_size = _interpolate(previous, best, 2 * step_size, _MAX_GROWTH * step_size)
        else:
            lower, upper = sorted((best.step_size, bound.step_size))
            margin = _MARGIN * (upper - lower)
            step_size = _interpolate(best, bound, lower + margin, upper - margin)
    return None if best is origin else best.evaluation


def _interpolate(first: _LinePoint, second: _LinePoint, lower: float, upper: float) -> float:
    """Return the minimizer of the cubic through two points, clipped to `lower` and `upper`."""
    if not math.isfinite(second.loss):
        return lower if first.step_size < second.step_size else upper
    width = np.float64(second.step_size - first.step_size)
    excess = first.derivative + second.derivative - 3 * (second.loss - first.loss) / width
    root = np.sign(width) * np.sqrt(excess**2 - first.derivative * second.derivative)
    denominator = second.derivative - first.derivative + 2 * root
    minimizer = second.step_size - width * (second.derivative + root - excess) / denominator
    return float(
        np.clip(minimizer, lower, upper) if np.isfinite(minimizer) else (lower + upper) / 2
    )
