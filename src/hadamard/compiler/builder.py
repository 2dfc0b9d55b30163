"""Creates nodes in a canonical form, which minimizes the cases that a code generator handles.

Equal nodes are deduplicated (common subexpression elimination). A transpose of the operands of an
elementwise operation or reduction becomes a transpose of its result, where it usually cancels
another. A matrix product with m, n or k equal to 1 becomes elementwise operations and reductions.
A sum of scatters becomes one scatter.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hadamard.compiler.graph import (
    ROWS,
    SCALAR,
    Constant,
    ElementwiseOp,
    Gather,
    Iota,
    MatMul,
    Node,
    Reduction,
    ScatterAdd,
    Shape2D,
    Transpose,
    get_base_node,
)
from hadamard.compiler.operations import COMPARISONS


class Builder:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self._node_cache: dict[tuple[object, ...], Any] = {}

    @property
    def nodes(self) -> list[Node]:
        return list(self._node_cache.values())

    def create_node[T: Node](self, node_type: type[T], *arguments: Any) -> T:
        """Return `node_type(*arguments)`, or the existing node with the same arguments."""
        key = (node_type, *arguments)
        if key not in self._node_cache:
            self._node_cache[key] = node_type(*arguments)
        return self._node_cache[key]

    def create_constant(self, values: Any, dtype: str) -> Node:
        array = np.atleast_2d(np.asarray(values, dtype))
        return self.create_node(Constant, (), array.shape, dtype, array.tobytes())

    def create_iota(self, length: int) -> Node:
        if length == 1:
            return self.create_constant(0, "uint32")
        return self.create_node(Iota, (), (ROWS, 1) if length == ROWS else (1, length), "uint32")

    def transpose(self, node: Node) -> Node:
        if isinstance(node, Transpose) or node.shape == SCALAR:
            return get_base_node(node)
        return self.create_node(Transpose, (node,), node.shape[::-1], node.dtype)

    def apply_elementwise(self, operation: str, *operands: Node, dtype: str | None = None) -> Node:
        non_scalars = [operand for operand in operands if operand.shape != SCALAR]
        if non_scalars and all(isinstance(operand, Transpose) for operand in non_scalars):
            base_nodes = map(get_base_node, operands)
            return self.transpose(self.apply_elementwise(operation, *base_nodes, dtype=dtype))
        are_scatters = all(isinstance(operand, ScatterAdd) for operand in operands)
        if operation == "add" and are_scatters and operands[0].shape == operands[1].shape:
            pairs = operands[0].operands + operands[1].operands
            return self.create_node(ScatterAdd, pairs, operands[0].shape, operands[0].dtype)
        if any(operand.shape[1] == ROWS for operand in operands):
            raise TypeError(
                f"An operand of `{operation}` has the batch axis as axis 1. A compiled function "
                "can use such an array only in a matrix product."
            )
        if dtype is None:
            dtype = "bool" if operation in COMPARISONS else operands[-1].dtype
        shape = (_get_broadcast_length(operands, axis=0), _get_broadcast_length(operands, axis=1))
        return self.create_node(ElementwiseOp, operands, shape, dtype, operation)

    def copy(self, node: Node, shape: Shape2D) -> Node:
        """Return a node that broadcasts `node` to `shape`, and does not share its memory."""
        return self.create_node(ElementwiseOp, (node,), shape, node.dtype, "astype")

    def reduce(self, operation: str, node: Node, axis: int) -> Node:
        if node.shape[axis] == 1:
            return node
        if isinstance(node, Transpose):
            return self.transpose(self.reduce(operation, get_base_node(node), 1 - axis))
        shape = (node.shape[0], 1) if axis else (1, node.shape[1])
        return self.create_node(Reduction, (node,), shape, node.dtype, operation, axis)

    def gather(self, table: Node, indices: Node) -> Node:
        return self.create_node(
            Gather, (self.transpose(table), indices), indices.shape, table.dtype
        )

    def scatter_add(self, indices: Node, updates: Node, length: int) -> Node:
        shape = (updates.shape[1], length)
        return self.transpose(
            self.create_node(ScatterAdd, (indices, updates), shape, updates.dtype)
        )

    def matmul(self, left: Node, right: Node) -> Node:
        m, k = left.shape
        n = right.shape[1]
        if n == ROWS:
            return self.transpose(self.matmul(self.transpose(right), self.transpose(left)))
        if k == 1 and m not in (1, ROWS) and n != 1:  # transposed, like the static result below
            operands = (self.transpose(right), self.transpose(left))
            product = self.create_node(ElementwiseOp, operands, (n, m), left.dtype, "multiply")
            return self.transpose(product)
        if k == 1:
            return self.apply_elementwise("multiply", left, right)
        if n == 1:
            products = self.apply_elementwise("multiply", left, self.transpose(right))
            return self.reduce("add", products, axis=1)
        if m == 1:
            products = self.apply_elementwise("multiply", self.transpose(left), right)
            return self.reduce("add", products, axis=0)
        if m != ROWS:
            # A static result is combined with the state or totals, which are stored transposed.
            operands = (self.transpose(right), self.transpose(left))
            return self.transpose(self.create_node(MatMul, operands, (n, m), left.dtype))
        return self.create_node(MatMul, (left, right), (m, n), left.dtype)


def _get_broadcast_length(operands: Sequence[Node], axis: int) -> int:
    for operand in operands:
        if operand.shape[axis] != 1:
            return operand.shape[axis]
    return 1
