"""The data types of a schedule: a step is a list of phases, with a grid barrier after each."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hadamard.utils.indexing import round_up
from hadamard_cupy.tasks import Task, split_at_barriers

BARRIER_CYCLES = 2600  # for a grid barrier on an H100


@dataclass(frozen=True, eq=False)
class TaskSequence:
    """Tasks that one block runs in order. The sequences of a phase are independent.

    A work item is the whole sequence on one part of the batch. With `block_per_tile` it is one
    tile of the only task, on one part.
    """

    tasks: tuple[Task, ...]
    partition_rows: int | None = None  # None for the whole batch as one part
    partition_count: int = 1
    block_per_tile: bool = False

    @property
    def work_item_count(self) -> int:
        return self.partition_count * (self.tasks[0].tile_count if self.block_per_tile else 1)

    @property
    def item_cycles(self) -> float:
        if self.block_per_tile:
            return self.tasks[0].tile_cycles
        return sum(task.cycles for task in self.tasks)

    @property
    def is_fused_rowwise(self) -> bool:
        """Whether each block runs all the tasks on its own rows of the batch."""
        return self.partition_rows is not None and not self.block_per_tile

    @cached_property
    def segments(self) -> tuple[tuple[Task, ...], ...]:
        return split_at_barriers(self.tasks)


# Its work items go to the blocks round-robin. A row chain is first, so block b has part b.
type Phase = tuple[TaskSequence, ...]


@dataclass(frozen=True)
class Schedule:
    phases: tuple[Phase, ...]
    block_count: int
    block_rows: int  # in one part of a row chain
    is_resident: bool = False  # whether one block keeps the state in shared memory

    @property
    def sequences(self) -> list[TaskSequence]:
        return [sequence for phase in self.phases for sequence in phase]


def estimate_phase_cycles(phase: Iterable[TaskSequence], block_count: int) -> float:
    items = [(sequence.work_item_count, sequence.item_cycles) for sequence in phase]
    return estimate_makespan(items, block_count) + BARRIER_CYCLES * (block_count > 1)


def estimate_makespan(items: Iterable[tuple[int, float]], block_count: int) -> float:
    """The cycles of the busiest block, for pairs of an item count and the cycles of one item."""
    counts, cycles = zip((0, 0.0), *items, strict=True)
    padding = round_up(sum(counts), block_count) - sum(counts)
    item_cycles = np.repeat([*cycles, 0.0], [*counts, padding])
    return float(item_cycles.reshape(-1, block_count).sum(axis=0).max())
