"""Partitions a program's tasks among threads, and encodes them as a command buffer (see `abi`)."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from hadamard.program import Array
from hadamard.utils.indexing import round_up
from hadamard_numpy.abi import (
    CACHE_LINE_BYTES,
    ArgumentAddress,
    CommandHeader,
    KernelCall,
    ThreadContext,
    WorkItem,
)
from hadamard_numpy.costs import estimate_cycles
from hadamard_numpy.kernel_specs import CombineSpec, KernelSpec, ScatterAddSpec
from hadamard_numpy.lowering import Lowering, Phase, Task

# A task is split at multiples of these row counts: register tiles of a matrix, and full vectors of
# a single column.
_MATRIX_ROW_ALIGNMENT = 12
_COLUMN_ROW_ALIGNMENT = 16


class TaskSlice(NamedTuple):
    """A task, restricted to the range `begin:end` of its first axis."""

    task: Task
    begin: int
    end: int


class _Assignment(NamedTuple):
    """The items that a partition processes. If partitions outnumber items, it gets one shard."""

    item_indices: range
    shard_index: int
    shard_count: int


class CommandBufferBuilder:
    """Builds the command buffer of one lowered program for any partition count."""

    def __init__(
        self,
        lowering: Lowering,
        checked_ranges: list[range],
        kernel_addresses: Mapping[KernelSpec, int],
        lane_count: int,
    ) -> None:
        """`checked_ranges` are the bytes of the new state that the finiteness check reads."""
        self.lowering = lowering
        self.checked_ranges = checked_ranges
        self.kernel_addresses = kernel_addresses
        self.lane_count = lane_count
        self.strategy = lowering.strategy

        # Scratch layout: shared memory, each group's partial sums, each partition's private memory.
        arenas = lowering.buffers.arenas
        self.partials_offset = arenas[ThreadContext.SHARED].padded_size
        self.partial_size = arenas[ThreadContext.PARTIAL].padded_size
        self.private_offset = self.partials_offset + self.partial_size * self.strategy.max_groups
        self.private_size = arenas[ThreadContext.PRIVATE].padded_size

        tasks = list(lowering.iter_tasks())
        self.full_batch_cycles = sum(map(self._estimate_cycles, tasks))
        self.empty_batch_cycles = sum(estimate_cycles(task, 0, 1, lane_count) for task in tasks)

    def compute_scratch_size(self, partition_count: int) -> int:
        return self.private_offset + partition_count * self.private_size

    def build(self, partition_count: int) -> Array:
        phases = self.lowering.phases
        header = {
            CommandHeader.PARTITION_COUNT: partition_count,
            CommandHeader.PHASE_COUNT: len(phases),
            CommandHeader.SCALAR_COUNT: len(self.lowering.program.scalars),
            CommandHeader.MIN_GROUP_ROWS: self.strategy.min_group_rows,
            CommandHeader.MAX_GROUPS: self.strategy.max_groups,
            CommandHeader.PARTIALS_OFFSET: self.partials_offset,
            CommandHeader.PARTIAL_SIZE: self.partial_size,
            CommandHeader.PRIVATE_OFFSET: self.private_offset,
            CommandHeader.PRIVATE_SIZE: self.private_size,
        }
        work_item_count = (len(phases) + 1) * partition_count
        fields = [0] * (CommandHeader.FIELD_COUNT + work_item_count * WorkItem.FIELD_COUNT)
        for header_field, value in header.items():
            fields[header_field] = value

        work_items: list[dict[WorkItem, int]] = []
        for phase in phases:
            for partition, task_slices in enumerate(self._partition_tasks(phase, partition_count)):
                assignment = _assign_items(len(phase.pipelines), partition, partition_count)
                tile_slices: list[TaskSlice] = []
                for pipeline_index in assignment.item_indices:
                    tile_slices += map(_create_full_slice, phase.pipelines[pipeline_index])
                work_item = {
                    WorkItem.TILE_CALLS: self._append_calls(fields, tile_slices),
                    WorkItem.SHARD_INDEX: assignment.shard_index,
                    WorkItem.SHARD_COUNT: assignment.shard_count,
                    WorkItem.MAX_TILE_ROWS: self.strategy.tile_rows,
                    WorkItem.IS_GROUPED: phase.is_grouped,
                    WorkItem.BATCH_CALLS: self._append_calls(fields, task_slices),
                }
                work_items.append(work_item)
        for partition in range(partition_count):
            check_slices = self._iter_finite_checks(partition, partition_count)
            work_items.append({WorkItem.BATCH_CALLS: self._append_calls(fields, check_slices)})

        for item_index, work_item in enumerate(work_items):
            item_offset = CommandHeader.FIELD_COUNT + item_index * WorkItem.FIELD_COUNT
            for item_field, value in work_item.items():
                fields[item_offset + item_field] = value
        return np.array(fields, np.int64)

    def _iter_finite_checks(self, partition: int, partition_count: int) -> Iterable[TaskSlice]:
        for byte_range in self.checked_ranges:
            size = len(byte_range)
            begin = round_up(size * partition // partition_count, CACHE_LINE_BYTES)
            end = round_up(size * (partition + 1) // partition_count, CACHE_LINE_BYTES)
            yield TaskSlice(
                self.lowering.finite_check, byte_range.start + begin, byte_range.start + end
            )

    def _partition_tasks(self, phase: Phase, partition_count: int) -> list[list[TaskSlice]]:
        """Return each partition's slices of the tasks that `phase` runs once per batch."""
        partitions: list[list[TaskSlice]] = [[] for _ in range(partition_count)]
        loads = [0.0] * partition_count  # in cycles
        feature_count = sum(map(len, self.strategy.feature_ranges))
        for partition in range(partition_count):
            assignment = _assign_items(len(phase.feature_aligned), partition, partition_count)
            for index in assignment.item_indices:
                task, features = phase.feature_aligned[index], self.strategy.feature_ranges[index]
                begin, end = (
                    features.start + len(features) * shard // assignment.shard_count
                    for shard in (assignment.shard_index, assignment.shard_index + 1)
                )
                partitions[partition].append(TaskSlice(task, begin, end))
                loads[partition] += self._estimate_cycles(task) * (end - begin) / feature_count
        partitions[-1] += map(_create_full_slice, phase.serial)
        loads[-1] += sum(map(self._estimate_cycles, phase.serial))
        self._balance_tasks(phase.parallel, partitions, loads)
        return partitions

    def _balance_tasks(
        self, tasks: list[Task], partitions: list[list[TaskSlice]], loads: list[float]
    ) -> None:
        """Fill `partitions` in order up to the mean load, which splits few of the `tasks`."""
        mean_load = (sum(loads) + sum(map(self._estimate_cycles, tasks))) / len(partitions)
        partition = 0
        for task in tasks:
            task_rows, column_count = task.spec.expression.shape
            alignment = _COLUMN_ROW_ALIGNMENT if column_count == 1 else _MATRIX_ROW_ALIGNMENT
            if isinstance(task.spec, ScatterAddSpec):
                alignment = 1
            cycles_per_row = self._estimate_cycles(task) / task_rows
            begin = 0
            while begin < task_rows:
                row_count = task_rows - begin
                available_rows = (mean_load - loads[partition]) / cycles_per_row
                is_overloaded = available_rows < row_count - min(row_count, alignment) / 2
                if is_overloaded and partition < len(partitions) - 1:
                    aligned_rows = round(available_rows / alignment) * alignment
                    row_count = min(row_count, max(0, aligned_rows))
                if row_count:
                    partitions[partition].append(TaskSlice(task, begin, begin + row_count))
                loads[partition] += row_count * cycles_per_row
                begin += row_count
                if begin < task_rows:
                    partition += 1

    def _append_calls(self, fields: list[int], task_slices: Iterable[TaskSlice]) -> int:
        """Append a null-terminated list of `KernelCall`s to `fields`, and return its index."""
        list_index = len(fields)
        for task, begin, end in task_slices:
            k_or_stride, buffers = task.k_or_stride, list(task.buffers)
            if isinstance(task.spec, CombineSpec) and not task.spec.partial_count:
                # It reads every group's partial sum, so its base is not the current group's.
                k_or_stride = self.partial_size
                offset = self.partials_offset + buffers[0].offset
                buffers[0] = buffers[0]._replace(base_field=ThreadContext.SHARED, offset=offset)
            entry_length = KernelCall.FIELD_COUNT + ArgumentAddress.FIELD_COUNT * len(buffers)
            fields += [self.kernel_addresses[task.spec], entry_length, begin, end, k_or_stride]
            for buffer in buffers:
                fields += [buffer.base_field, buffer.offset, buffer.row_bytes]
        fields.append(0)
        return list_index

    def _estimate_cycles(self, task: Task) -> float:
        capacity = self.lowering.program.capacity
        return estimate_cycles(task, capacity, self.strategy.max_groups, self.lane_count)


def _create_full_slice(task: Task) -> TaskSlice:
    return TaskSlice(task, 0, task.spec.expression.shape[0])


def _assign_items(item_count: int, partition: int, partition_count: int) -> _Assignment:
    """Distribute `item_count` items evenly over the partitions. Return those of `partition`."""
    if item_count == 0:
        return _Assignment(range(0), shard_index=0, shard_count=0)
    first_item = partition * item_count // partition_count
    if partition_count <= item_count:
        end_item = (partition + 1) * item_count // partition_count
        return _Assignment(range(first_item, end_item), shard_index=0, shard_count=1)
    partition_items = [index * item_count // partition_count for index in range(partition_count)]
    return _Assignment(
        range(first_item, first_item + 1),
        shard_index=partition - partition_items.index(first_item),
        shard_count=partition_items.count(first_item),
    )
