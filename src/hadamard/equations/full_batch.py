"""The interface of optimizers that iterate on the loss of all rows, with all parameters at once."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from hadamard.equations.model import Model
from hadamard.equations.optimizer import Optimizer, Rate
from hadamard.program import Array, Arrays

# A `JacobianBlock` has up to this many rows, or more while it is small. Each one adds a whole
# matrix to JᵀJ, so shorter blocks would be slower.
JACOBIAN_BLOCK_ROWS = 1024


class Evaluation(NamedTuple):
    """The loss and its gradient at one point. The vectors are flat NumPy float64 arrays."""

    parameters: Array  # rounded to the network's dtype
    loss: float
    gradient: Array
    term_losses: tuple[float, ...] = ()  # for the history


class JacobianBlock(NamedTuple):
    """Some of the weighted residuals r, where the loss is ½‖r‖² plus the penalty, in float64."""

    residuals: Array
    jacobian: Array  # ∂r/∂parameters


class Objective(Protocol):
    """The training loss, as a function of the parameters that are not frozen."""

    @property
    def residual_count(self) -> int:
        """The number of rows times the number of outputs, summed over the loss's terms."""

    @property
    def l2_coefficients(self) -> Array:
        """Each parameter's second derivative of the L2 penalty."""

    def evaluate(self, parameters: Array) -> Evaluation: ...

    def iter_jacobian_blocks(self, parameters: Array) -> Iterator[JacobianBlock]:
        """Yield all residuals of the quadratic loss, in blocks of bounded size."""


class Iteration(NamedTuple):
    evaluation: Evaluation
    state: Arrays


@dataclass(frozen=True)
class FullBatchOptimizer(Optimizer):
    """An optimizer for which an epoch is one iteration on all rows. It chooses its step size."""

    lr: Rate = field(default=1.0, init=False, repr=False)
    weight_decay: float = field(default=0.0, init=False, repr=False)
    maximize: bool = field(default=False, init=False, repr=False)

    is_full_batch: ClassVar[bool] = True
    has_independent_state: ClassVar[bool] = False
    default_epochs: ClassVar[int]
    needs_jacobian: ClassVar[bool] = False  # whether it calls `Objective.iter_jacobian_blocks`

    def check_problem(self, model: Model, parameter_count: int, residual_count: int) -> None:
        """Raise `ValueError` if the optimizer cannot train `model` of this size."""

    def iterate(self, objective: Objective, start: Evaluation, state: Arrays) -> Iteration | None:
        """Return a point with a lower loss than `start`, or None if the optimizer has converged.

        `state` has the arrays of `get_global_state_shapes`, in the network's dtype.
        """
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.init}

    @classmethod
    def from_config(cls, lr: Rate, config: Mapping[str, Any]) -> Self:
        return cls(**config)


def dot(left: Array, right: Array) -> float:
    """The dot product without BLAS, whose threads would spin and slow down the next kernel."""
    return float(np.einsum("i,i", left, right))
