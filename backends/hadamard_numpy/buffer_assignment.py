"""Assigns a buffer to every node that a plan reads from memory or writes to it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hadamard.compiler.graph import ROWS, Constant, Graph, Input, Node, Output, Transpose
from hadamard_numpy.abi import FIELD_BYTES, LaunchArguments, ThreadContext
from hadamard_numpy.kernel_specs import KernelArgument, Strides
from hadamard_numpy.memory import PaddedArena, compute_row_stride, get_state_layout


class BufferRef(NamedTuple):
    """A kernel argument, and the fields of its `abi.ArgumentAddress`."""

    argument: KernelArgument
    base_field: int
    offset: int = 0
    row_bytes: int = 0

    def slice_from(self, row: int, column: int) -> BufferRef:
        """Return a reference to the submatrix that starts at `[row, column]`."""
        strides = self.argument.strides
        element_offset = row * strides.row + column * strides.column
        item_size = np.dtype(self.argument.dtype).itemsize
        return self._replace(offset=self.offset + element_offset * item_size)

    def transpose(self) -> BufferRef:
        strides = self.argument.strides
        argument = self.argument._replace(strides=Strides(strides.column, strides.row))
        return self._replace(argument=argument)


def _compute_strides(node: Node, row_stride: int) -> Strides:
    """Return the strides of a row-major buffer for `node`, with 0 along each axis of length 1."""
    row_count, column_count = node.shape
    return Strides(row=0 if row_count == 1 else row_stride, column=0 if column_count == 1 else 1)


class BufferAssignment:
    """Allocates each node's buffer when it is first requested.

    Nodes in `live_out` get shared memory for a full batch. Other nodes with a batch axis get
    private memory for `tile_rows` rows.
    """

    def __init__(self, graph: Graph, tile_rows: int, live_out: set[Node]) -> None:
        self.program = graph.program
        self.tile_rows = tile_rows
        self.live_out = live_out
        self.state_layout = get_state_layout(self.program.state, self.program.dtype)
        self.arenas = {
            ThreadContext.SHARED: PaddedArena(),
            ThreadContext.PRIVATE: PaddedArena(),
            ThreadContext.PARTIAL: PaddedArena(),
        }
        self.returned_outputs = [output for output in graph.outputs if output.role != "state"]
        self.constants: dict[Constant, BufferRef] = {}
        self._buffers: dict[Node, BufferRef] = {}

    def get_buffer(self, node: Node) -> BufferRef:
        if node not in self._buffers:
            self._buffers[node] = self._assign_buffer(node)
        return self._buffers[node]

    def get_data_buffer(self, node: Input, data_dtypes: tuple[str, ...]) -> BufferRef:
        """Return the caller's array from which the batch input `node` is gathered."""
        index = [field.name for field in self.program.batch].index(node.name)
        argument = KernelArgument(data_dtypes[index], Strides(0, 1), "data")
        return BufferRef(argument, LaunchArguments.ARRAYS + index)

    def allocate_buffer(self, node: Node, base_field: ThreadContext, row_count: int) -> BufferRef:
        """Reserve `row_count` rows of the width and dtype of `node` in the arena `base_field`."""
        row_stride = compute_row_stride(node.shape[1], self.program.dtype)
        row_bytes = row_stride * np.dtype(node.dtype).itemsize
        offset = self.arenas[base_field].allocate_rows(row_count, row_bytes)
        argument = KernelArgument(node.dtype, _compute_strides(node, row_stride))
        holds_full_batch = node.shape[0] == ROWS and base_field == ThreadContext.SHARED
        return BufferRef(argument, base_field, offset, row_bytes if holds_full_batch else 0)

    def _assign_buffer(self, node: Node) -> BufferRef:
        match node:
            case Transpose():
                return self.get_buffer(node.operands[0]).transpose()
            case Input(role="state"):
                return self._get_state_buffer(node, ThreadContext.OLD_STATE)
            case Output(role="state"):
                return self._get_state_buffer(node, ThreadContext.NEW_STATE)
            case Input(role="scalars"):
                column = [field.name for field in self.program.scalars].index(node.name)
                argument = KernelArgument("float64", Strides(0, 0))
                return BufferRef(argument, ThreadContext.SCALARS, FIELD_BYTES * column)
            case Output(role="rows" | "totals" as role):
                row_count, column_count = node.shape
                # In an array of totals, one "row" is the complete output of one step.
                row_bytes = max(row_count, 1) * column_count * np.dtype(node.dtype).itemsize
                array_index = len(self.program.batch) + self.returned_outputs.index(node)
                argument = KernelArgument(node.dtype, _compute_strides(node, column_count), role)
                return BufferRef(argument, LaunchArguments.ARRAYS + array_index, 0, row_bytes)
            case Constant():
                buffer = self.allocate_buffer(node, ThreadContext.SHARED, node.shape[0])
                self.constants[node] = buffer
                return buffer
        if node.shape[0] != ROWS:
            return self.allocate_buffer(node, ThreadContext.SHARED, node.shape[0])
        if node in self.live_out:
            return self.allocate_buffer(node, ThreadContext.SHARED, self.program.capacity)
        return self.allocate_buffer(node, ThreadContext.PRIVATE, self.tile_rows)

    def _get_state_buffer(self, node: Input | Output, base_field: ThreadContext) -> BufferRef:
        entry = self.state_layout.entries[node.name]
        argument = KernelArgument(node.dtype, _compute_strides(node, entry.row_stride), "state")
        return BufferRef(argument, base_field, entry.offset)
