"""Taylor mode: propagates partial derivatives of any order forward, each when it is first read.

A *jet* is an array with its partial derivatives. An *adjoint jet* holds the gradient of a loss with
respect to each of those derivatives. A backward pass is linear in its gradient, so it also
backpropagates through jets if it runs on them: only the product of an adjoint jet and a jet
differs, as it is the transpose of Leibniz's rule.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import combinations
from typing import Any, NamedTuple

from hadamard.equations.autodiff.array import WrappedArray, is_variable, unwrap
from hadamard.equations.autodiff.namespace import DifferentiatingNamespace, LinearMap, Product
from hadamard.equations.autodiff.rules import Partial
from hadamard.program import Array, Namespace

# The variables by which a derivative is taken, in sorted order: (0, 0, 1) is ∂³/∂x₀²∂x₁.
type MultiIndex = tuple[int, ...]


class _Split(NamedTuple):
    """One term of Leibniz's rule: `multiplicity` · ∂^left(f) · ∂^right(g)."""

    left: MultiIndex
    right: MultiIndex
    multiplicity: int


@cache
def _list_splits(index: MultiIndex) -> list[_Split]:
    lefts = Counter(left for size in range(len(index) + 1) for left in combinations(index, size))
    return [
        _Split(left, tuple((Counter(index) - Counter(left)).elements()), multiplicity)
        for left, multiplicity in lefts.items()
    ]


def list_required_indices(indices: Iterable[MultiIndex]) -> list[MultiIndex]:
    """Return `indices` and the lower derivatives that they depend on, lowest order first."""
    required = {split.left for index in (*indices, ()) for split in _list_splits(index)}
    return sorted(required, key=lambda index: (len(index), index))


class Jet(WrappedArray):
    """`compute(index)` returns a derivative with the shape of `value`, or None if it is 0.

    For an adjoint jet, `adjoint_indices` lists the derivatives whose gradients it may hold.
    """

    is_constant = False

    def __init__(
        self,
        namespace: Namespace,
        value: Array,
        compute: Callable[[MultiIndex], Array | None],
        adjoint_indices: Sequence[MultiIndex] = (),
    ) -> None:
        super().__init__(namespace, value)
        self.compute, self.adjoint_indices = cache(compute), adjoint_indices


def get_derivative(array: Any, index: MultiIndex) -> Array | None:
    """Return a derivative of a jet or of a constant, or None if it is 0."""
    if not index:
        return unwrap(array)
    return array.compute(index) if is_variable(array) else None


def get_derivatives(array: Any, indices: Iterable[MultiIndex]) -> dict[MultiIndex, Array]:
    """Return those of the derivatives `indices` that may be nonzero."""
    derivatives = {index: get_derivative(array, index) for index in indices}
    return {index: value for index, value in derivatives.items() if value is not None}


class TaylorNamespace(DifferentiatingNamespace):
    def create_jet(self, derivatives: Mapping[MultiIndex, Array]) -> Jet:
        """Return a jet from its nonzero derivatives, among them its value, under `()`."""
        return Jet(self, derivatives[()], derivatives.get)

    def create_adjoint_jet(
        self, gradients: Mapping[MultiIndex, Array], indices: Sequence[MultiIndex]
    ) -> Jet:
        """`indices` is a result of `list_required_indices`, with every key of `gradients`."""
        value = gradients.get(())
        if value is None:
            value = self.xp.zeros_like(next(iter(gradients.values())))
        return Jet(self, value, gradients.get, indices)

    def create_input(
        self, x: Array, extra_slopes: Iterable[tuple[int, MultiIndex, float]] = ()
    ) -> Jet:
        """Return a jet whose variables are the columns of the matrix `x`.

        Each of `extra_slopes` is a column, a derivative of that column, and the derivative's value.
        """
        xp = self.xp

        def compute(index: MultiIndex) -> Array | None:
            slopes = {index[0]: 1.0} if len(index) == 1 else {}
            slopes |= {column: slope for column, target, slope in extra_slopes if target == index}
            if not slopes:
                return None
            row = [slopes.get(column, 0.0) for column in range(x.shape[1])]
            return xp.broadcast_to(xp.asarray(row, dtype=x.dtype), x.shape)

        return Jet(self, x, compute)

    def _create_elementwise(
        self, value: Array, partials: Sequence[Partial], operands: Sequence[Any]
    ) -> Jet:
        if _find_adjoint_indices(operands):
            raise TypeError(_NONLINEAR_BACKWARD_MESSAGE)
        compute_partials = {
            position: compute_partial
            for position, compute_partial in enumerate(partials)
            if compute_partial and is_variable(operands[position])
        }

        @cache
        def get_partial(position: int) -> Any:
            return compute_partials[position](self, result, *operands)

        def compute(index: MultiIndex) -> Array | None:
            """Apply Leibniz's rule to ∂ᵢ(result) = Σ partial · ∂ᵢ(operand)."""
            terms = []
            for position in compute_partials:
                for left, right, multiplicity in _list_splits(index[1:]):
                    tangent = get_derivative(operands[position], (index[0], *right))
                    if tangent is not None:
                        factor = get_derivative(get_partial(position), left)
                        terms.append(_compute_term(self.xp.multiply, multiplicity, factor, tangent))
            return self._add_terms(terms, value)

        result = Jet(self, value, compute)
        return result

    def _create_linear(self, value: Array, maps: Sequence[LinearMap]) -> Jet:
        def compute(index: MultiIndex) -> Array | None:
            terms = []
            for operand, apply, _ in maps:
                derivative = get_derivative(operand, index)
                terms.append(None if derivative is None else apply(derivative))
            return self._add_terms(terms, value)

        adjoint_indices = _find_adjoint_indices(linear_map.operand for linear_map in maps)
        return Jet(self, value, compute, adjoint_indices)

    def _create_product(self, name: Product, x: Any, y: Any) -> Jet:
        if x.adjoint_indices and y.adjoint_indices:
            raise TypeError(_NONLINEAR_BACKWARD_MESSAGE)
        adjoint_indices = _find_adjoint_indices([x, y])
        compute_term = partial(_compute_term, getattr(self.xp, name))

        def list_splits(index: MultiIndex) -> list[_Split]:
            if not adjoint_indices:
                return _list_splits(index)
            splits = []
            for adjoint_index in adjoint_indices:
                for left, right, multiplicity in _list_splits(adjoint_index):
                    if left == index:
                        pair = (
                            (adjoint_index, right) if x.adjoint_indices else (right, adjoint_index)
                        )
                        splits.append(_Split(*pair, multiplicity))
            return splits

        def compute(index: MultiIndex) -> Array | None:
            terms = [
                compute_term(multiplicity, get_derivative(x, left), get_derivative(y, right))
                for left, right, multiplicity in list_splits(index)
            ]
            return self._add_terms(terms)

        return Jet(self, compute(()), compute, adjoint_indices)

    def _add_terms(self, terms: Sequence[Array | None], like: Array | None = None) -> Array | None:
        """Return the sum of the terms that are not None, broadcast to the shape of `like`."""
        nonzero_terms = [term for term in terms if term is not None]
        if not nonzero_terms:
            return None
        total = sum(nonzero_terms[1:], start=nonzero_terms[0])
        if like is None or total.shape == like.shape:
            return total
        return self.xp.broadcast_to(total, like.shape)


_NONLINEAR_BACKWARD_MESSAGE = (
    "A loss on derivatives needs backward functions that are linear in their gradient. "
    "Return only the output from the layer's forward, so that its backward function is automatic."
)


def _find_adjoint_indices(operands: Iterable[Any]) -> Sequence[MultiIndex]:
    return max((operand.adjoint_indices for operand in filter(is_variable, operands)), key=len)


def _compute_term(
    multiply: Callable[[Array, Array], Array],
    multiplicity: int,
    left: Array | None,
    right: Array | None,
) -> Array | None:
    if left is None or right is None:
        return None
    return multiply(left, right) if multiplicity == 1 else multiplicity * multiply(left, right)
