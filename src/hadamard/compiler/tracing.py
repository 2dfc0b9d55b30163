"""Records the graph of a program by calling its function on tracers."""

from typing import Any

from hadamard.compiler.builder import Builder
from hadamard.compiler.graph import (
    SCALAR,
    ElementwiseOp,
    Graph,
    Input,
    Node,
    Output,
    Root,
    eliminate_dead_nodes,
)
from hadamard.compiler.layout import get_storage_shape, is_transposed
from hadamard.compiler.namespace import TracingNamespace, get_node_shape
from hadamard.compiler.tracer import BATCH, Tracer, TracerShape
from hadamard.program import Field, Program


def trace(program: Program) -> Graph:
    """Call `program.function` on tracers, and return the graph of its operations.

    Common subexpressions are merged, and nodes that no output depends on are eliminated.

    Parameters
    ----------
    program : Program
        The function, and the shapes and dtypes of its inputs.

    Returns
    -------
    Graph
        The nodes in topological order. The graph is valid for every batch size.

    Raises
    ------
    TypeError, AttributeError
        If the function reads an array's values, or uses an operation that cannot be compiled.
    ValueError
        If the shapes of operands are incompatible, or an output has an invalid shape.

    Examples
    --------
    >>> from hadamard.program import Outputs
    >>> def apply_tanh(xp, state, batch, scalars):
    ...     return Outputs(rows={"y": xp.tanh(batch["x"])})
    >>> batch, scalars = (Field("x", (4,), "float32"),), (Field("rows", (), "float32"),)
    >>> print(trace(Program(apply_tanh, "float32", (), batch, scalars, capacity=8)))
    %0: float32[rows, 4] = input('batch', 'x')
    %1: float32[rows, 4] = elementwise('tanh', %0)
    %2: float32[rows, 4] = output('rows', 'y', (4,), %1)
    """
    builder = Builder(program.dtype)
    xp = TracingNamespace(builder)
    state = {field.name: _create_state_input(xp, field) for field in program.state}
    batch = {field.name: _create_batch_input(xp, field) for field in program.batch}
    scalars = {field.name: _create_scalar_input(xp, field) for field in program.scalars}
    outputs = program.function(xp, state, batch, scalars)

    state_shapes = {field.name: field.shape for field in program.state}
    for name, array in outputs.state.items():
        if array.shape != state_shapes[name]:
            raise ValueError(
                f"Outputs.state[{name!r}] has shape {array.shape}, but Program.state declares "
                f"shape {state_shapes[name]}."
            )
    output_nodes = []
    for role, arrays in outputs._asdict().items():
        for name, array in arrays.items():
            output_nodes.append(_create_output(builder, role, name, array))
    return Graph(program, eliminate_dead_nodes(output_nodes, builder.nodes))


def _create_state_input(xp: TracingNamespace, field: Field) -> Tracer:
    storage_shape = get_storage_shape(field.shape)
    node: Node = xp.builder.create_node(Input, (), storage_shape, field.dtype, "state", field.name)
    if is_transposed(field.shape):
        node = xp.builder.transpose(node)
    return xp.wrap(node, field.shape)


def _create_batch_input(xp: TracingNamespace, field: Field) -> Tracer:
    shape: TracerShape = (BATCH, *field.shape)
    node = xp.builder.create_node(
        Input, (), get_node_shape(shape), field.dtype, "batch", field.name
    )
    return xp.wrap(node, shape)


def _create_scalar_input(xp: TracingNamespace, field: Field) -> Tracer:
    node = xp.builder.create_node(Input, (), SCALAR, field.dtype, "scalars", field.name)
    return xp.wrap(node, ())


def _create_output(builder: Builder, role: str, name: str, array: Any) -> Output:
    starts_with_batch_axis = array.shape[:1] == (BATCH,)
    if starts_with_batch_axis != (role == "rows") or BATCH in array.shape[1:]:
        raise ValueError(
            f"Outputs.{role}[{name!r}] has shape {array.shape}. The batch axis must be axis 0 in "
            "Outputs.rows, and absent elsewhere."
        )
    node: Node = array.node
    shape = array.shape[1:] if role == "rows" else array.shape
    if role != "rows" and is_transposed(shape):
        node = builder.transpose(node)
    if not isinstance(node, ElementwiseOp | Root):
        node = builder.copy(node, node.shape)
    return builder.create_node(Output, (node,), node.shape, node.dtype, role, name, shape)
