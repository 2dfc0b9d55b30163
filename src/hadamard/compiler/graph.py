"""The intermediate representation: a list of nodes in topological order.

Every node has exactly two axes. A scalar has shape (1, 1), a vector of static length has shape
(1, n), and a vector with one value for each row of the batch has shape (ROWS, 1).
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Literal

import numpy as np

from hadamard.program import Array, Program, Shape

ROWS = -1  # the batch size, which is the only dynamic length
SCALAR = (1, 1)

type Shape2D = tuple[int, int]


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    operands: tuple[Node, ...]
    shape: Shape2D
    dtype: str

    def get_attributes(self) -> tuple[object, ...]:
        """Return the values of the fields that the subclass adds to `Node`."""
        subclass_fields = fields(self)[len(fields(Node)) :]
        return tuple(getattr(self, field.name) for field in subclass_fields)


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    role: Literal["state", "batch", "scalars"]
    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    data: bytes  # compared bitwise, because 0.0 == -0.0 and NaN != NaN

    @property
    def values(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Node):
    """The uint32 sequence 0, 1, 2, ... along the axis whose length is not 1."""


@dataclass(frozen=True, eq=False, repr=False)
class Transpose(Node):
    """A transposed view. Only the left operand of a `MatMul` has the batch axis as axis 1."""


@dataclass(frozen=True, eq=False, repr=False)
class ElementwiseOp(Node):
    """An elementwise operation. Operands broadcast to the node's shape."""

    operation: str


@dataclass(frozen=True, eq=False, repr=False)
class Reduction(Node):
    operation: str
    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class MatMul(Node):
    """The product of an (m, k) and a (k, n) matrix, where none of m, n and k is 1."""


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """Element [i, j] is `table[j, indices[i, j]]`, for the operands `table` and `indices`.

    The table is transposed, like every matrix in the state. An index past its end is clamped.
    """


@dataclass(frozen=True, eq=False, repr=False)
class ScatterAdd(Node):
    """The transpose of `Gather`. The operands are pairs of `indices` and `updates`.

    Element [j, n] is the sum of every `updates[i, j]` for which `indices[i, j]` is n.
    """


@dataclass(frozen=True, eq=False, repr=False)
class SparseGather(Node):
    """A sparse batch times a table. The operands are `indices`, `values` and `table`.

    `hadamard.utils.sparse` defines the format. An index past the table ends its row.
    """


@dataclass(frozen=True, eq=False, repr=False)
class SparseScatter(Node):
    """The transpose of a sparse batch, times `rows`: the operand after `indices` and `values`."""


AnyGather = Gather | SparseGather
AnyScatter = ScatterAdd | SparseScatter
# The nodes that a kernel computes first, before its elementwise operations.
Root = MatMul | Reduction | AnyGather | AnyScatter


@dataclass(frozen=True, eq=False, repr=False)
class Output(Node):
    """A result of the program. Its operand is a computed node of the same shape."""

    role: Literal["state", "rows", "totals"]
    name: str
    logical_shape: Shape  # the shape that the function returned, without the batch axis


@dataclass(frozen=True)
class Graph:
    """The nodes that `trace` recorded for `program`. `str(graph)` lists them, one on each line."""

    program: Program
    nodes: tuple[Node, ...]

    @property
    def outputs(self) -> list[Output]:
        return [node for node in self.nodes if isinstance(node, Output)]

    def __str__(self) -> str:
        node_indices = {node: index for index, node in enumerate(self.nodes)}
        return "\n".join(_format_node(node, node_indices) for node in self.nodes)


def _format_node(node: Node, node_indices: dict[Node, int]) -> str:
    attributes = [node.values.tolist()] if isinstance(node, Constant) else node.get_attributes()
    arguments = [repr(attribute) for attribute in attributes]
    arguments += [f"%{node_indices[operand]}" for operand in node.operands]
    shape = ", ".join("rows" if length == ROWS else str(length) for length in node.shape)
    type_name = type(node).__name__.lower().replace("elementwiseop", "elementwise")
    return f"%{node_indices[node]}: {node.dtype}[{shape}] = {type_name}({', '.join(arguments)})"


def eliminate_dead_nodes(outputs: Iterable[Node], nodes: list[Node]) -> tuple[Node, ...]:
    """Return the elements of `nodes` that `outputs` depend on, in their original order."""
    live_nodes = set(outputs)
    for node in reversed(nodes):
        if node in live_nodes:
            live_nodes.update(node.operands)
    return tuple(node for node in nodes if node in live_nodes)


def get_base_node(node: Node) -> Node:
    """Return the operand of a `Transpose`, whose memory it shares, or else `node`."""
    return node.operands[0] if isinstance(node, Transpose) else node


def is_matrix(node: Node) -> bool:
    return 1 not in node.shape
