"""Traced functions as values that can be compared, and replayed in any Array API namespace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hadamard.compiler.graph import ROWS, Input, Node, Output
from hadamard.compiler.interpreter import compute_node
from hadamard.compiler.layout import is_transposed
from hadamard.compiler.tracing import trace
from hadamard.program import EMPTY, Array, Arrays, Field, Namespace, Outputs, Program


class ProgramRecording:
    """A callable trace of `program.function`. Equal graphs give equal recordings.

    Values that the function reads from its closure or from globals become constants.
    """

    def __init__(self, program: Program) -> None:
        self.nodes = trace(program).nodes
        self.dtype = program.dtype
        indices = {node: index for index, node in enumerate(self.nodes)}
        keys = []
        for node in self.nodes:
            operand_indices = tuple(indices[operand] for operand in node.operands)
            keys.append(
                (type(node), node.shape, node.dtype, node.get_attributes(), operand_indices)
            )
        self._key = tuple(keys)
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProgramRecording) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __call__(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        """Replay the graph. The first array of `batch` gives the row count and the float dtype."""
        first_array = next(iter(batch.values()))
        row_count = first_array.shape[0]
        values: dict[Node, Array] = {}
        results: dict[str, dict[str, Array]] = {role: {} for role in Outputs._fields}
        for node in self.nodes:
            operands = [values[operand] for operand in node.operands]
            shape = tuple(row_count if length == ROWS else length for length in node.shape)
            dtype = first_array.dtype if node.dtype == self.dtype else getattr(xp, node.dtype)
            match node:
                case Input(role="batch"):
                    values[node] = batch[node.name]
                case Input(role="state") if is_transposed(state[node.name].shape):
                    values[node] = state[node.name].mT
                case Input(role="state"):
                    values[node] = xp.reshape(state[node.name], shape)
                case Input():
                    values[node] = xp.reshape(xp.asarray(scalars[node.name], dtype=dtype), shape)
                case Output(role="rows"):
                    logical_shape = row_count, *node.logical_shape
                    results["rows"][node.name] = xp.reshape(operands[0], logical_shape)
                case Output() if is_transposed(node.logical_shape):
                    results[node.role][node.name] = operands[0].mT
                case Output():
                    results[node.role][node.name] = xp.reshape(operands[0], node.logical_shape)
                case _:
                    values[node] = compute_node(xp, node, operands, shape, dtype)
        return Outputs(**results)


@dataclass(frozen=True)
class _FunctionRecording:
    recording: ProgramRecording

    def __call__(self, xp: Namespace, *arrays: Array) -> Array:
        inputs = {str(index): array for index, array in enumerate(arrays)}
        return self.recording(xp, EMPTY, inputs, inputs | {"rows": arrays[0].shape[0]}).rows[
            "result"
        ]


def record_function(
    function: Callable[..., Array], widths: Sequence[int], dtype: str
) -> Callable[..., Array]:
    """Record `function(xp, *arrays)`, where `arrays[i]` has shape `(row_count, widths[i])`.

    Trailing arguments may have the width 0, which stands for a scalar.
    """

    def call_function(xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        arrays = [(batch if width else scalars)[str(index)] for index, width in enumerate(widths)]
        result = xp.asarray(function(xp, *arrays))
        if not result.ndim:
            result = xp.broadcast_to(result, arrays[0].shape)
        return Outputs(rows={"result": result})

    fields = tuple(
        Field(str(index), (width,), dtype) for index, width in enumerate(widths) if width
    )
    scalar_names = ["rows", *map(str, range(len(fields), len(widths)))]
    scalars = tuple(Field(name, (), dtype) for name in scalar_names)
    program = Program(call_function, dtype, state=(), batch=fields, scalars=scalars, capacity=1)
    return _FunctionRecording(ProgramRecording(program))
