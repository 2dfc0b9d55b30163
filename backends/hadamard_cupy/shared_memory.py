"""Decides which arrays have copies in shared memory, and where.

A block's shared memory holds, in this order:

- the batch prefetcher, a resident state, and the block's prefetched rows of the data;
- values that a block carries from one row chain to a later one;
- the current sequence's scratch space, local values and staged arrays.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from hadamard.compiler.graph import MatMul, Node, Output, get_base_node
from hadamard.program import Program
from hadamard.utils.indexing import Arena, round_up
from hadamard_cupy.memory import ALIGNMENT, compute_state_offsets, count_bytes
from hadamard_cupy.sequences import Schedule, TaskSequence
from hadamard_cupy.tasks import PartialSums, Task, is_batch_field
from hadamard_cupy.tiles import SUBTILE_SIZE, get_scratch_size

_MAX_STAGED_BYTES = 64 << 10  # a larger array is streamed through registers


class SharedCopy(NamedTuple):
    offset: int
    is_swizzled: bool = False  # see `get_swizzled_offset` in staged_product.cuh


class StagedArray(NamedTuple):
    """An array that a sequence copies from global memory before segment `segment_index`."""

    node: Node
    offset: int
    segment_index: int


def get_prefetcher_size(program: Program, block_rows: int) -> int:
    """Bytes of `BatchPrefetcher` in batches.cuh."""
    return 4 * 8 * (len(program.scalars) + 1) + 2 * 4 * block_rows


class SharedMemory:
    """`size` exceeds `limit` only if the state or the scratch space does not fit."""

    def __init__(self, program: Program, schedule: Schedule, limit: int) -> None:
        self.schedule, self.limit = schedule, limit
        self.itemsize = np.dtype(program.dtype).itemsize
        self.copies: dict[tuple[Task, Node], SharedCopy] = {}  # that a task reads or writes
        self.fields: dict[Node, int] = {}  # the offset of each prefetched field's two buffers
        self.staged_arrays: defaultdict[TaskSequence, list[StagedArray]] = defaultdict(list)

        arena = Arena(ALIGNMENT, get_prefetcher_size(program, schedule.block_rows))
        _, state_length = compute_state_offsets(field[:2] for field in program.state)
        self.state_offset = arena.allocate(self.itemsize * state_length * schedule.is_resident)
        chains = [sequence for sequence in schedule.sequences if sequence.is_fused_rowwise]
        if chains and chains[0].partition_count <= schedule.block_count:
            self._allocate_persistent(chains, arena)
        self.scratch_offset = arena.size
        self.size = max(map(self._allocate_sequence, schedule.sequences))

    def _allocate_persistent(self, chains: Sequence[TaskSequence], arena: Arena) -> None:
        """Allocates the copies that outlive a phase. Block b has the same rows in every chain."""
        all_tasks = [task for sequence in self.schedule.sequences for task in sequence.tasks]
        limit = self.limit - self._get_scratch_bytes(all_tasks)
        producers: dict[Node, tuple[TaskSequence, Task]] = {}
        readers = defaultdict(list)
        for chain in chains:
            for task in chain.tasks:
                producers |= {target: (chain, task) for target, _ in task.work.stores}
                for node in task.work.reads:
                    if node not in task.staged_operands:
                        readers[node].append((chain, task))

        for node in sorted(readers, key=lambda node: count_bytes(node, 1)):
            size = count_bytes(node, self.schedule.block_rows)
            tasks = [task for _, task in readers[node]]
            if is_batch_field(node) and count_bytes(node, 1) % 4 == 0:
                size *= 2
            elif node in producers and producers[node][0] is not readers[node][-1][0]:
                # The values that stay within one chain need the space more.
                if arena.size + size > self.limit // 4:
                    continue
                tasks.append(producers[node][1])
            else:
                continue
            if arena.size + round_up(size, ALIGNMENT) <= limit:
                offset = arena.allocate(size)
                self.copies |= {(task, node): SharedCopy(offset) for task in tasks}
                if is_batch_field(node):
                    self.fields[node] = offset

    def _allocate_sequence(self, sequence: TaskSequence) -> int:
        """Allocates what only this sequence uses, and returns the end of it."""
        if sequence.block_per_tile:
            return self.scratch_offset + self._get_scratch_bytes(sequence.tasks)
        local_nodes = [
            target
            for task in sequence.tasks
            for target, _ in task.work.stores
            if not isinstance(target, Output | PartialSums) and (task, target) not in self.copies
        ]
        operands = {node for task in sequence.tasks for node in task.staged_operands}
        # Staged products use shared operands only if every local value fits.
        copies, end, is_complete = self._assign_offsets(sequence, local_nodes, operands)
        if operands and not is_complete:
            copies, end, _ = self._assign_offsets(sequence, local_nodes, ())
        self.copies |= copies
        if operands or self.schedule.is_resident:
            return end
        return self._stage_arrays(sequence, end)

    def _assign_offsets(
        self, sequence: TaskSequence, nodes: Sequence[Node], shared_operands: Collection[Node]
    ) -> tuple[dict[tuple[Task, Node], SharedCopy], int, bool]:
        """First-fit allocation over live ranges: the copies, their end, and whether all fit."""
        swizzled = {node for node in nodes if node in shared_operands}
        users: dict[Node, list[tuple[int, Task]]] = {node: [] for node in nodes}
        for index, segment in enumerate(sequence.segments):
            for task in segment:
                reads = (
                    node
                    for node in task.work.reads
                    if node in swizzled or node not in task.staged_operands
                )
                for node in (*reads, *(target for target, _ in task.work.stores)):
                    if node in users:
                        users[node].append((index, task))

        start = end = self.scratch_offset + self._get_scratch_bytes(sequence.tasks, swizzled)
        copies: dict[tuple[Task, Node], SharedCopy] = {}
        is_complete = True
        live: list[tuple[int, int, int]] = []  # the offset, the end and the last segment
        for node, uses in users.items():
            if len(uses) == 1:  # the producer
                continue
            size = count_bytes(node, self.schedule.block_rows)
            if node in swizzled:
                size = size // node.shape[1] * round_up(node.shape[1], SUBTILE_SIZE)
            size, offset = round_up(size, ALIGNMENT), start
            live = sorted(entry for entry in live if entry[2] >= uses[0][0])
            for other_offset, other_end, _ in live:
                if offset + size > other_offset:
                    offset = other_end
            if offset + size > self.limit:
                is_complete = False
                continue
            live.append((offset, offset + size, uses[-1][0]))
            end = max(end, offset + size)
            copies |= {(task, node): SharedCopy(offset, node in swizzled) for _, task in uses}
        return copies, end, is_complete

    def _stage_arrays(self, sequence: TaskSequence, start: int) -> int:
        """Allocates copies of the arrays in global memory that the sequence only reads."""
        arena, offsets = Arena(ALIGNMENT, start), dict[Node, int]()
        written = {target for task in sequence.tasks for target, _ in task.work.stores}
        for index, segment in enumerate(sequence.segments):
            for task in segment:
                root = task.work.kernel.root
                # A copy for the first segment overlaps no computation. It is worthwhile only for a
                # left operand, which many threads read.
                first_reads = [get_base_node(root.operands[0])] if isinstance(root, MatMul) else []
                for node in task.work.reads if index else first_reads:
                    if node in written or is_batch_field(node) or (task, node) in self.copies:
                        continue
                    size = round_up(count_bytes(node, self.schedule.block_rows), ALIGNMENT)
                    fits = size <= _MAX_STAGED_BYTES and arena.size + size <= self.limit
                    if node not in offsets and fits and count_bytes(node, 1) % 4 == 0:
                        offsets[node] = arena.allocate(size)
                        self.staged_arrays[sequence].append(StagedArray(node, offsets[node], index))
                    if node in offsets:
                        self.copies[task, node] = SharedCopy(offsets[node])
        return arena.size

    def _get_scratch_bytes(self, tasks: Sequence[Task], shared_nodes: Collection[Node] = ()) -> int:
        sizes = [0]
        for task in tasks:
            is_shared = tuple(node in shared_nodes for node in task.staged_operands)
            sizes.append(get_scratch_size(task.tile, task.work.shape.depth, is_shared))
        return round_up(self.itemsize * max(sizes), ALIGNMENT)
