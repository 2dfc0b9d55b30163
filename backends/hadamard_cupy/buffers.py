"""Resolves each node that a task reads or writes to a buffer in global or shared memory."""

from typing import Literal, NamedTuple

from hadamard.compiler.graph import Graph, Node, Output, Shape2D
from hadamard_cupy.expressions import TYPES
from hadamard_cupy.memory import GlobalMemory, count_bytes
from hadamard_cupy.sequences import Schedule
from hadamard_cupy.shared_memory import SharedCopy, SharedMemory
from hadamard_cupy.tasks import PartialSums, Task, is_batch_field, is_state


class Buffer(NamedTuple):
    address: str  # a C expression of type `char*`
    element_type: str
    shape: Shape2D
    is_shared: bool = False
    # "indexed" is an entire field of the data, which the task indexes with `Rows`.
    layout: Literal["row_major", "indexed", "swizzled"] = "row_major"


class BufferAssignment:
    def __init__(self, graph: Graph, schedule: Schedule, shared_limit: int) -> None:
        self.schedule = schedule
        self.global_memory = GlobalMemory(graph)
        self.shared_memory = SharedMemory(graph.program, schedule, shared_limit)
        self._global_reads: set[Node] = set()
        row_chains = (sequence for sequence in schedule.sequences if sequence.is_fused_rowwise)
        # The first row chain writes its prefetched rows to the workspace, in the batch's order.
        # The tasks of later phases read them there, without a dependent load of the row index.
        self.gathering_chain = next(row_chains, None)
        self.gathered_fields: dict[Node, None] = {}
        self._gathered_reads: set[tuple[Task, Node]] = set()
        is_gathered = False
        for phase in schedule.phases:
            for sequence in phase:
                staged_arrays = self.shared_memory.staged_arrays[sequence]
                self._global_reads.update(array.node for array in staged_arrays)
                for task in sequence.tasks:
                    self._record_global_reads(task, is_gathered=is_gathered)
            is_gathered |= self.gathering_chain in phase

    def _record_global_reads(self, task: Task, *, is_gathered: bool) -> None:
        for node in task.work.reads:
            if (task, node) not in self.shared_memory.copies:
                self._global_reads.add(node)
                if is_gathered and node in self.shared_memory.fields:
                    self.gathered_fields[node] = None
                    self._gathered_reads.add((task, node))

    def get_source(self, task: Task, node: Node) -> Buffer:
        if copy := self.shared_memory.copies.get((task, node)):
            return self._get_shared_buffer(node, copy)
        if (task, node) in self._gathered_reads:
            address = self.global_memory.get_workspace_address(node)
            return Buffer(address, _get_element_type(node), node.shape)
        return self._get_global_buffer(node)

    def get_targets(self, task: Task, node: Node) -> list[Buffer]:
        targets = []
        if copy := self.shared_memory.copies.get((task, node)):
            targets.append(self._get_shared_buffer(node, copy))
        if node in self._global_reads or isinstance(node, Output | PartialSums):
            targets.append(self._get_global_buffer(node))
        return targets

    def get_prefetched_address(self, field: Node) -> str:
        """Return the address of the block's rows for the current step."""
        buffer_size = count_bytes(field, self.schedule.block_rows)
        return f"shared_memory + {self.shared_memory.fields[field]} + (step & 1) * {buffer_size}"

    def _get_shared_buffer(self, node: Node, copy: SharedCopy) -> Buffer:
        address = f"shared_memory + {copy.offset}"
        if is_batch_field(node):
            address = self.get_prefetched_address(node)
        buffer = Buffer(address, _get_element_type(node), node.shape, is_shared=True)
        return buffer._replace(layout="swizzled") if copy.is_swizzled else buffer

    def _get_global_buffer(self, node: Node) -> Buffer:
        """Return the node's primary buffer. That of a resident state is in shared memory."""
        is_shared = is_state(node) and self.schedule.is_resident
        address = self.global_memory.get_address(node)
        buffer = Buffer(address, _get_element_type(node), node.shape, is_shared)
        return buffer._replace(layout="indexed") if is_batch_field(node) else buffer


def _get_element_type(node: Node) -> str:
    return "real" if is_state(node) else TYPES[node.dtype]
