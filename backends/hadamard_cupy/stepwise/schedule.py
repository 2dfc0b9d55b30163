"""Assigns a plan's kernels to launches, and each launch's tasks to blocks."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby, zip_longest

from hadamard.compiler.graph import MatMul
from hadamard.compiler.plan import Kernel, Plan
from hadamard.program import Program
from hadamard.utils.indexing import ceil_div
from hadamard_cupy.stepwise.device_functions import Task, TaskWriter
from hadamard_cupy.stepwise.tiling import (
    TARGET_BLOCK_COUNT,
    choose_block_rows,
    choose_matmul_tile,
    choose_split_rows,
)
from hadamard_cupy.tasks import PartialSums

# Above this weight count, reading all weights in every block costs more than a separate launch.
_MAX_NARROW_WEIGHTS = 1 << 17


@dataclass(frozen=True, eq=False)
class TaskSequence:
    """Tasks that run in order. The sequences of one launch do not depend on each other."""

    tasks: tuple[Task, ...]
    partition_rows: int | None = (
        None  # rows in each part of the batch; each part has its own blocks
    )
    block_per_tile: bool = False  # whether each tile of the only task runs on its own block

    @property
    def blocks_per_partition(self) -> int:
        return self.tasks[0].tile_count if self.block_per_tile else 1

    def count_blocks(self, capacity: int) -> int:
        return ceil_div(capacity, self.partition_rows or capacity) * self.blocks_per_partition


def schedule_launches(plan: Plan) -> list[list[TaskSequence]]:
    """Return the launches of a step. A stage has one, unless a matmul or a reduction is split."""
    program = plan.graph.program
    launches: list[list[TaskSequence]] = []
    for stage in plan.stages:
        kernels_by_kind = defaultdict(list)
        for kernel in stage:
            kernels_by_kind[kernel.kind].append(kernel)
        # The sequences of one list run in consecutive launches. The lists are independent.
        sequence_lists = [_schedule_row_kernels(program, kernels_by_kind["rows"])]
        for kernel in kernels_by_kind["parallel"]:
            sequence_lists.append(_schedule_parallel_kernel(program, kernel))
        if kernels_by_kind["serial"]:
            sequence_lists.append([_schedule_on_one_block(program, kernels_by_kind["serial"])])
        for concurrent_sequences in zip_longest(*sequence_lists):
            launches.append([sequence for sequence in concurrent_sequences if sequence is not None])
    return launches


def schedule_persistent(plan: Plan) -> TaskSequence:
    """Schedule one step on one block, with barriers instead of separate launches."""
    return _schedule_on_one_block(
        plan.graph.program, [kernel for stage in plan.stages for kernel in stage]
    )


def _schedule_on_one_block(
    program: Program, kernels: list[Kernel], partition_rows: int | None = None
) -> TaskSequence:
    max_rows = partition_rows or program.capacity
    tasks = tuple(TaskWriter(program, kernel, max_rows, 1).write_task() for kernel in kernels)
    return TaskSequence(tasks, partition_rows)


def _schedule_row_kernels(program: Program, kernels: list[Kernel]) -> list[TaskSequence]:
    sequences = []
    for is_wide, kernel_group in groupby(kernels, _is_wide):
        if is_wide:
            sequences += [_schedule_wide_layer(program, kernel) for kernel in kernel_group]
        else:
            sequences.append(
                _schedule_on_one_block(
                    program, list(kernel_group), choose_block_rows(program.capacity)
                )
            )
    return sequences


def _is_wide(kernel: Kernel) -> bool:
    root = kernel.root
    return (
        isinstance(root, MatMul) and root.operands[0].shape[1] * root.shape[1] > _MAX_NARROW_WEIGHTS
    )


def _schedule_wide_layer(program: Program, kernel: Kernel) -> TaskSequence:
    assert kernel.root
    depth, width = kernel.root.operands[1].shape
    tile = choose_matmul_tile(program.capacity, width, depth, TARGET_BLOCK_COUNT, program.dtype)
    task = TaskWriter(program, kernel, tile.height, TARGET_BLOCK_COUNT).write_task(tile)
    return TaskSequence((task,), tile.height, block_per_tile=True)


def _schedule_parallel_kernel(program: Program, kernel: Kernel) -> list[TaskSequence]:
    writer = TaskWriter(program, kernel, program.capacity, TARGET_BLOCK_COUNT)
    partition_rows = kernel.reduces_batch and choose_split_rows(program.capacity, *kernel.shape)
    if not partition_rows:
        return [TaskSequence((writer.write_task(),), block_per_tile=True)]
    partial_sums = PartialSums((), kernel.shape, program.dtype, partition_rows)
    partial_task = TaskWriter(program, kernel, partition_rows, 1).write_partial_task(partial_sums)
    return [
        TaskSequence((partial_task,), partition_rows, block_per_tile=True),
        TaskSequence((writer.write_combining_task(partial_sums),), block_per_tile=True),
    ]
