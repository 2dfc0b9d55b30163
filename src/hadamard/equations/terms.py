"""The terms of a loss on derivatives. Each is ½‖r‖² for the residuals r of a row.

A batch holds the rows of all terms. The field `weights_key` is 0 in the rows of other terms.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from hadamard.equations.autodiff.reverse import TapeNamespace
from hadamard.equations.autodiff.taylor import (
    MultiIndex,
    TaylorNamespace,
    get_derivative,
    list_required_indices,
)
from hadamard.equations.model import INPUT_SCALING, TARGET_SCALING
from hadamard.program import EMPTY, Array, Arrays, Function, Namespace

type Derivatives = Mapping[MultiIndex, Array]  # of the network's output, in the data's units


class TermGradients(NamedTuple):
    derivatives: Derivatives  # the gradient with respect to each
    scalars: Arrays = EMPTY  # each row's gradient for each trainable scalar, by key


class Residuals(NamedTuple):
    blocks: list[Array]  # each has shape (rows, width)
    backward: Callable[[Sequence[Array]], TermGradients]  # of a gradient for each block


def get_derivative_key(index: MultiIndex) -> str:
    """Return the name of the batch field in which a constraint's function receives a derivative."""
    return f"u{list(index)}"


@dataclass(frozen=True)
class DataTerm:
    """The network's own loss on `x` and `y`, which `Model` computes."""

    key: ClassVar[str] = "data"
    weights_key: ClassVar[str] = "weights"
    indices: ClassVar[tuple[MultiIndex, ...]] = ()
    residual_count: int  # in each row


@dataclass(frozen=True)
class JacobianTerm:
    """r = ∂output/∂input − target, in the standardized units of the data's loss."""

    key: ClassVar[str] = "jacobian"
    weights_key: ClassVar[str] = "jacobian.weights"
    input_count: int
    output_count: int

    @property
    def indices(self) -> tuple[MultiIndex, ...]:
        return tuple((column,) for column in range(self.input_count))

    @property
    def residual_count(self) -> int:
        return self.input_count * self.output_count

    @staticmethod
    def get_target_key(column: int) -> str:
        return f"jacobian.y{column}"

    def compute_residuals(
        self, xp: Namespace, values: Arrays, batch: Arrays, derivatives: Derivatives
    ) -> Residuals:
        input_std = values.get(f"{INPUT_SCALING}.deviation")
        target_std = values.get(f"{TARGET_SCALING}.deviation", 1.0)
        factors, blocks = [], []
        for column in range(self.input_count):
            factor = 1.0
            if input_std is not None:  # indexed in each row, which adds no stage to the plan
                row_stds = xp.broadcast_to(input_std, batch["x"].shape)
                factor = row_stds[:, column : column + 1] / target_std
            factors.append(factor)
            blocks.append((derivatives[column,] - batch[self.get_target_key(column)]) * factor)

        def backward(gradients: Sequence[Array]) -> TermGradients:
            products = (
                gradient * factor for gradient, factor in zip(gradients, factors, strict=True)
            )
            return TermGradients(dict(zip(self.indices, products, strict=True)))

        return Residuals(blocks, backward)


@dataclass(frozen=True)
class ConstraintTerm:
    """r = function(x, derivatives, scalars) − target.

    `function` reads the scalars from its state, and "x" and the derivatives from its batch. It
    returns the rows "residual".
    """

    key: str
    function: Function
    indices: tuple[MultiIndex, ...]
    scalar_keys: tuple[str, ...]
    residual_count: int
    # The constant factor of each derivative in which r is linear, or 0 if that is not known.
    coefficients: tuple[tuple[MultiIndex, float], ...] = ()

    @property
    def weights_key(self) -> str:
        return f"{self.key}.weights"

    @property
    def target_key(self) -> str:
        return f"{self.key}.y"

    def compute_residuals(
        self, xp: Namespace, values: Arrays, batch: Arrays, derivatives: Derivatives
    ) -> Residuals:
        scalars = {key: values[key] for key in self.scalar_keys if key in values}
        fields = {get_derivative_key(index): derivatives[index] for index in self.indices}

        def call_function(mode: Namespace, state: Arrays, variables: Arrays) -> Array:
            inputs = mode.create_constants({"x": batch["x"], **fields}) | variables
            state = mode.create_constants(scalars) | state
            row_count = {"rows": batch["x"].shape[0]}
            return self.function(mode, state, inputs, row_count).rows["residual"]

        tape = TapeNamespace(xp)
        variables = {key: tape.create_variable(value) for key, value in fields.items()}
        result = call_function(tape, EMPTY, variables)

        def backward(gradients: Sequence[Array]) -> TermGradients:
            [gradient] = gradients
            adjoints = tape.compute_adjoints(result, gradient, list(variables.values()))
            scalar_gradients = {}
            for key, scalar in scalars.items():  # in forward mode, which keeps the rows separate
                taylor = TaylorNamespace(xp)
                jet = taylor.create_jet({(): scalar, (0,): xp.ones_like(scalar)})
                slope = get_derivative(call_function(taylor, {key: jet}, EMPTY), (0,))
                if slope is not None:
                    scalar_gradients[key] = xp.sum(gradient * slope, axis=1)
            return TermGradients(dict(zip(self.indices, adjoints, strict=True)), scalar_gradients)

        if self.target_key in batch:
            return Residuals([result.value - batch[self.target_key]], backward)
        return Residuals([result.value], backward)


type DerivativeTerm = JacobianTerm | ConstraintTerm
type Term = DataTerm | DerivativeTerm


class MergedDerivative(NamedTuple):
    """A term reads ∂u/∂x[column] only as ∂^target(u) + ratio · ∂u/∂x[column], as in u_t − ν u_xx.

    By the chain rule, that sum is the derivative `target` of u when the same derivative of x is
    `ratio` in `column`. So it takes one pass through the network instead of two.
    """

    column: int
    target: MultiIndex
    ratio: float


def find_merged_derivatives(terms: Sequence[Term]) -> list[MergedDerivative]:
    """Return the first derivatives that can be merged into a higher one of the same term."""
    use_counts = Counter(
        required
        for term in terms
        for index in term.indices
        for required in list_required_indices([index])
    )
    merged = []
    for term in terms:
        pairs = term.coefficients if isinstance(term, ConstraintTerm) else ()
        coefficients = {index: value for index, value in pairs if value and use_counts[index] == 1}
        highest = max(coefficients, key=len, default=())
        for index, value in coefficients.items():
            if len(index) == 1 and index != highest:
                merged.append(MergedDerivative(index[0], highest, value / coefficients[highest]))
    return merged
