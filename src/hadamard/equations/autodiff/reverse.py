"""Reverse mode: records operations on a tape, and propagates adjoints through it backwards."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from hadamard.equations.autodiff.array import WrappedArray, is_variable, unwrap
from hadamard.equations.autodiff.namespace import DifferentiatingNamespace, LinearMap, Product
from hadamard.equations.autodiff.rules import Partial
from hadamard.program import Array, Namespace


class TapeArray(WrappedArray):
    is_constant = False

    def __init__(self, namespace: Namespace, value: Array, tape_index: int) -> None:
        super().__init__(namespace, value)
        self.tape_index = tape_index


class _Edge(NamedTuple):
    operand: TapeArray
    transpose: Callable[[Array], Array]  # from the result's adjoint to its share of the operand's


class TapeNamespace(DifferentiatingNamespace):
    def __init__(self, xp: Namespace) -> None:
        super().__init__(xp)
        self._tape: list[list[_Edge]] = []

    def create_variable(self, value: Array) -> TapeArray:
        return self._record(value, [])

    def compute_adjoints(
        self, result: Any, result_adjoint: Array, variables: Sequence[TapeArray]
    ) -> list[Array]:
        """Return the vector–Jacobian product of `result_adjoint` for each of `variables`."""
        adjoints = {result.tape_index: result_adjoint} if is_variable(result) else {}
        for index in reversed(range(len(self._tape))):
            if index not in adjoints:
                continue
            for operand, transpose in self._tape[index]:
                share = _sum_to_shape(self.xp, transpose(adjoints[index]), operand.shape)
                if operand.tape_index in adjoints:
                    share = adjoints[operand.tape_index] + share
                adjoints[operand.tape_index] = share
        return [
            adjoints[variable.tape_index]
            if variable.tape_index in adjoints
            else self.xp.zeros_like(variable.value)
            for variable in variables
        ]

    def _record(self, value: Array, edges: list[_Edge]) -> TapeArray:
        self._tape.append(edges)
        return TapeArray(self, value, len(self._tape) - 1)

    def _create_elementwise(
        self, value: Array, partials: Sequence[Partial], operands: Sequence[Any]
    ) -> TapeArray:
        xp = self.xp

        def transpose(compute_partial: Callable[..., Array], adjoint: Array) -> Array:
            factor = compute_partial(xp, value, *map(unwrap, operands))
            if self.has_branches:  # a branch that is not selected may have no finite derivative
                factor = xp.where((adjoint == 0) & ~xp.isfinite(factor), 0.0, factor)
            return adjoint * factor

        edges = [
            _Edge(operand, partial(transpose, compute_partial))
            for operand, compute_partial in zip(operands, partials, strict=True)
            if compute_partial and is_variable(operand)
        ]
        return self._record(value, edges)

    def _create_linear(self, value: Array, maps: Sequence[LinearMap]) -> TapeArray:
        return self._record(value, [_Edge(operand, transpose) for operand, _, transpose in maps])

    def _create_product(self, name: Product, x: Any, y: Any) -> TapeArray:
        left, right = x.value, y.value
        if name == "matmul":
            left_edge = _Edge(x, lambda adjoint: adjoint @ right.mT)
            return self._record(
                left @ right, [left_edge, _Edge(y, lambda adjoint: left.mT @ adjoint)]
            )
        left_edge = _Edge(x, lambda adjoint: adjoint * right)
        return self._record(left * right, [left_edge, _Edge(y, lambda adjoint: left * adjoint)])


def _sum_to_shape(xp: Namespace, adjoint: Array, shape: tuple[Any, ...]) -> Array:
    """Sum `adjoint` over the axes along which an operand of `shape` was broadcast."""
    while adjoint.ndim > len(shape):
        adjoint = xp.sum(adjoint, axis=0)
    for axis, length in enumerate(shape):
        if length == 1 and adjoint.shape[axis] != 1:
            adjoint = xp.sum(adjoint, axis=axis, keepdims=True)
    return adjoint
