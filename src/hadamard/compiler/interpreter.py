"""The reference interpreter. It distinguishes a bug in tracing from a bug in a code generator."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hadamard.compiler.graph import (
    ROWS,
    Constant,
    ElementwiseOp,
    Gather,
    Graph,
    Input,
    Iota,
    MatMul,
    Node,
    Output,
    Reduction,
    ScatterAdd,
    SparseGather,
    SparseScatter,
    Transpose,
)
from hadamard.compiler.layout import from_storage_layout, to_storage_layout
from hadamard.program import Array, Arrays, Namespace, Outputs, Shape
from hadamard.utils.scatter import scatter_add
from hadamard.utils.sparse import multiply_sparse, multiply_sparse_transposed

_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min"}


def evaluate(graph: Graph, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
    """Evaluate a graph on one batch with NumPy, one node at a time.

    Parameters
    ----------
    graph : Graph
        The return value of `trace`.
    state : mapping of str to numpy.ndarray
        An array for each field of `Program.state` that the graph reads.
    batch : mapping of str to numpy.ndarray
        An array for each field of `Program.batch` that the graph reads. Axis 0 is the batch axis.
    scalars : mapping of str to float
        A value for each field of `Program.scalars`. `scalars["rows"]` is the batch size.

    Returns
    -------
    Outputs
        The NumPy arrays that the traced function returns for these inputs.

    Examples
    --------
    >>> from hadamard.compiler import trace
    >>> from hadamard.program import Field, Program
    >>> def sum_rows(xp, state, batch, scalars):
    ...     return Outputs(rows={"sum": xp.sum(batch["x"], axis=1)})
    >>> batch, scalars = (Field("x", (3,), "float64"),), (Field("rows", (), "float64"),)
    >>> graph = trace(Program(sum_rows, "float64", (), batch, scalars, capacity=8))
    >>> evaluate(graph, {}, {"x": np.ones((2, 3))}, {"rows": 2}).rows
    {'sum': array([3., 3.])}
    """
    row_count = int(scalars["rows"])
    inputs = {"state": state, "batch": batch, "scalars": scalars}
    values: dict[Node, Array] = {}
    results: dict[str, dict[str, Array]] = {role: {} for role in Outputs._fields}
    for node in graph.nodes:
        shape = tuple(row_count if length == ROWS else length for length in node.shape)
        operands = [values[operand] for operand in node.operands]
        match node:
            case Input(role="state"):
                values[node] = to_storage_layout(np.asarray(state[node.name], node.dtype))
            case Input():
                values[node] = np.asarray(inputs[node.role][node.name], node.dtype).reshape(shape)
            case Output(role="rows"):
                results["rows"][node.name] = operands[0].reshape(row_count, *node.logical_shape)
            case Output():
                results[node.role][node.name] = from_storage_layout(operands[0], node.logical_shape)
            case _:
                with np.errstate(all="ignore"):
                    values[node] = compute_node(np, node, operands, shape, node.dtype)
    return Outputs(**results)


def compute_node(
    xp: Namespace, node: Node, operands: Sequence[Array], shape: Shape, dtype: Any
) -> Array:
    """Return the value of `node`, which is not an `Input` or `Output`, in the namespace `xp`."""
    match node:
        case Constant():
            return xp.asarray(node.values, dtype=dtype)
        case Iota():
            axis = 1 if node.shape[0] == 1 else 0
            return xp.reshape(xp.arange(shape[axis], dtype=dtype), shape)
        case Transpose():
            return operands[0].mT
        case ElementwiseOp(operation="astype"):
            return xp.broadcast_to(xp.astype(operands[0], dtype), shape)
        case ElementwiseOp():
            return getattr(xp, node.operation)(*operands)
        case Reduction():
            reduce = getattr(xp, _REDUCTIONS[node.operation])
            return reduce(operands[0], axis=node.axis, keepdims=True)
        case MatMul():
            return operands[0] @ operands[1]
        case Gather():
            table, indices = operands
            return xp.take_along_axis(table.mT, xp.minimum(indices, table.shape[1] - 1), axis=0)
        case ScatterAdd():
            first, *others = (
                scatter_add(xp, xp.minimum(indices, shape[1] - 1), updates, shape[1])
                for indices, updates in zip(operands[::2], operands[1::2], strict=True)
            )
            return sum(others, start=first).mT
        case SparseGather():
            return multiply_sparse(xp, *operands)
        case SparseScatter():
            return multiply_sparse_transposed(xp, operands[0], operands[1], operands[2], shape[0])
    raise TypeError(f"compute_node cannot evaluate a node of type {type(node).__name__}.")
