"""Levenberg–Marquardt: damped Gauss–Newton steps for the quadratic loss."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hadamard.equations.full_batch import (
    JACOBIAN_BLOCK_ROWS,
    Evaluation,
    FullBatchOptimizer,
    Iteration,
    Objective,
)
from hadamard.equations.model import Model
from hadamard.program import Array, Arrays, Shape
from hadamard.utils.system import get_memory_limit

type _Solver = Callable[[float], Array]  # from the damping μ to the step δ

# The damping is kept relative to the mean diagonal of JᵀJ, so that it suits data of any scale.
_INITIAL_DAMPING, _MIN_DAMPING, _MAX_DAMPING = 1e-1, 1e-15, 1e15
_DAMPING_DECREASE, _DAMPING_INCREASE = 3.0, 2.0
_SYSTEM_COPIES = 4  # Gram matrices, the damped matrix and the solver's factors
_BLOCK_COPIES = 3  # a Jacobian block, its predecessor, and the per-sample gradients


@dataclass(frozen=True)
class LevenbergMarquardt(FullBatchOptimizer):
    """Damped Gauss–Newton steps, for small networks under the quadratic loss.

    An epoch is one iteration on all rows. With the residuals r and their Jacobian J, it solves
    (JᵀJ + μ I) δ = Jᵀr in float64, in the smaller of parameter space and residual space, and
    subtracts δ. The damping μ rises until the loss falls, and is lowered after each success
    (Hagan and Menhaj, 1994). Sample weights and `l2` are part of the system; `l1` is refused.

    For n parameters and m = rows × outputs residuals, an iteration takes about
    m · n · min(m, n) multiply-adds, on the host. Without `epochs`, `fit` runs at most 100. It
    stops, and sets `History.converged`, when no damping lowers the loss in the network's dtype.

    Examples
    --------
    >>> import hadamard as hd
    >>> import numpy as np
    >>> x = np.linspace(-1, 2, 64)
    >>> net = hd.Network([1, 8, 1], activation="tanh", seed=0)
    >>> net.fit(x, np.sin(2 * x), optimizer=hd.LevenbergMarquardt()).loss[-1] < 1e-6
    True
    """

    default_epochs: ClassVar[int] = 100
    needs_jacobian: ClassVar[bool] = True

    def get_global_state_shapes(self, parameter_count: int) -> dict[str, Shape]:
        return {"damping": (1,)}  # 0 before the first iteration

    def check_problem(self, model: Model, parameter_count: int, residual_count: int) -> None:
        if not model.loss.is_least_squares:
            raise ValueError(
                f'LevenbergMarquardt needs loss="quadratic", but the loss is {model.loss.name!r}. '
                "Use hd.LBFGS() or hd.SOAP(), which take any loss."
            )
        if model.penalty.l1:
            raise ValueError(
                f"LevenbergMarquardt needs a sum of squares, which l1={model.penalty.l1} is not. "
                "Use l2, or hd.SOAP()."
            )
        size = min(parameter_count, residual_count)
        required_bytes = 8 * _SYSTEM_COPIES * size**2
        required_bytes += (
            8 * _BLOCK_COPIES * min(residual_count, JACOBIAN_BLOCK_ROWS) * parameter_count
        )
        if residual_count < parameter_count:
            required_bytes += 8 * residual_count * parameter_count
        if required_bytes > get_memory_limit():
            raise ValueError(
                f"LevenbergMarquardt needs {required_bytes / 1e9:,.1f} GB for "
                f"{parameter_count:,} parameters and {residual_count:,} residuals (rows times "
                f"outputs), but this process may use {get_memory_limit() / 1e9:,.1f} GB. "
                "Use hd.SOAP(), or a smaller network."
            )

    def iterate(self, objective: Objective, start: Evaluation, state: Arrays) -> Iteration | None:
        is_overdetermined = objective.residual_count >= len(start.parameters)
        create_solver = _create_parameter_solver if is_overdetermined else _create_residual_solver
        solve, mean_diagonal = create_solver(objective, start.parameters)
        damping = float(state["damping"][0]) or _INITIAL_DAMPING
        increase = _DAMPING_INCREASE
        while damping < _MAX_DAMPING:
            with suppress(np.linalg.LinAlgError):  # singular in float64, at this damping
                end = objective.evaluate(start.parameters - solve(damping * (mean_diagonal or 1.0)))
                if end.loss < start.loss and math.isfinite(end.gradient.sum()):
                    next_damping = max(damping / _DAMPING_DECREASE, _MIN_DAMPING)
                    return Iteration(end, {"damping": np.array([next_damping])})
                if np.array_equal(end.parameters, start.parameters):
                    break  # the dtype cannot resolve a smaller step
            damping, increase = damping * increase, 2 * increase
        return None


def _create_parameter_solver(objective: Objective, parameters: Array) -> tuple[_Solver, float]:
    """Solve (JᵀJ + D + μ I) δ = Jᵀr + D θ, where the diagonal matrix D is the L2 penalty's."""
    l2 = objective.l2_coefficients
    gram, gradient = np.zeros((len(parameters), len(parameters))), l2 * parameters
    for block in objective.iter_jacobian_blocks(parameters):
        gram += block.jacobian.T @ block.jacobian
        gradient += block.residuals @ block.jacobian
    diagonal = gram.diagonal().copy()

    def solve(damping: float) -> Array:
        np.fill_diagonal(gram, diagonal + l2 + damping)
        return np.linalg.solve(gram, gradient)

    return solve, float(diagonal.mean())


def _create_residual_solver(objective: Objective, parameters: Array) -> tuple[_Solver, float]:
    """Solve the same system through Woodbury's identity.

    With A = D + μ I and p = A⁻¹ D θ, it is δ = p + A⁻¹ Jᵀ (I + J A⁻¹ Jᵀ)⁻¹ (r − J p).
    """
    l2, count = objective.l2_coefficients, objective.residual_count
    # Sorted by coefficient, the columns with one value of A are contiguous.
    order = np.argsort(l2, kind="stable")
    residuals, jacobian, start = np.empty(count), np.empty((count, len(parameters))), 0
    for block in objective.iter_jacobian_blocks(parameters):
        stop = start + len(block.residuals)
        residuals[start:stop], jacobian[start:stop] = block.residuals, block.jacobian[:, order]
        start = stop
    l2, parameters = l2[order], parameters[order]
    coefficients, first_columns = np.unique(l2, return_index=True)
    grams = [part @ part.T for part in np.split(jacobian, first_columns[1:], axis=1)]

    def solve(damping: float) -> Array:
        system = np.eye(count)
        for coefficient, gram in zip(coefficients, grams, strict=True):
            system += gram / (coefficient + damping)
        penalty_step = l2 * parameters / (l2 + damping)
        multipliers = np.linalg.solve(system, residuals - jacobian @ penalty_step)
        step = np.empty_like(parameters)
        step[order] = penalty_step + multipliers @ jacobian / (l2 + damping)
        return step

    return solve, float(sum(map(np.trace, grams)) / len(parameters))
