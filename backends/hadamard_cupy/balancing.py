"""Chooses the tiles of independent kernels so that the blocks of a grid finish together."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hadamard.compiler.graph import AnyScatter, MatMul, Reduction
from hadamard.utils.indexing import ceil_div, round_up
from hadamard_cupy import tiling
from hadamard_cupy.sequences import TaskSequence, estimate_makespan, estimate_phase_cycles
from hadamard_cupy.target import Resources
from hadamard_cupy.tasks import KernelSlice, PartialSums, count_element_bytes, create_task
from hadamard_cupy.tiles import TaskShape
from hadamard_cupy.tiling import Candidate

_MIN_PARTITION_ROWS = 128  # in one part of a split sum
_PARTITION_COUNTS = (2, 3, 4, 6, 8, 11, 16, 22, 32, 44, 64, 128)
_LIMIT_COUNT = 48  # limits on the cycles of a work item that are tried
_ITEM_CYCLES = 2  # that one more block adds to the grid barriers of a step


class _Option(NamedTuple):
    work_item_count: int
    candidate: Candidate
    partition_rows: int | None  # None unless the sum over the batch is split


def schedule_tiles(
    work_list: Sequence[KernelSlice], reserved: Sequence[TaskSequence], resources: Resources
) -> list[list[TaskSequence]]:
    """The sequences of one phase, or of two if it is faster to split sums over the batch.

    The first phase also runs `reserved`, which the result does not include.
    """
    if not work_list:
        return []

    def estimate_cycles(phases: list[list[TaskSequence]]) -> float:
        first, *others = phases
        with_reserved = [[*reserved, *first], *others]
        return sum(estimate_phase_cycles(phase, resources.block_count) for phase in with_reserved)

    unsplit = [_list_options(work, resources, allows_split=False) for work in work_list]
    split = [_list_options(work, resources, allows_split=True) for work in work_list]
    option_sets = [unsplit] if split == unsplit else [unsplit, split]
    alternatives = (
        _create_phases(work_list, _select_options(options, reserved, resources), resources)
        for options in option_sets
    )
    return min(alternatives, key=estimate_cycles)


def _list_options(
    work: KernelSlice, resources: Resources, *, allows_split: bool
) -> tuple[_Option, ...]:
    root, axis, term_bytes = work.kernel.root, None, 0
    if isinstance(root, AnyScatter):
        candidate = tiling.create_scatter_candidate(root, work.shape)
        return (_Option(candidate.tile_count, candidate, None),)
    if work.partial_input:
        axis, term_bytes = 0, resources.itemsize
    elif isinstance(root, Reduction):
        arrays = (node for node in work.root_reads if node.shape == root.operands[0].shape)
        axis, term_bytes = root.axis, count_element_bytes(arrays)
    allows_split = allows_split and work.kernel.reduces_batch and not work.partial_input
    is_product = isinstance(root, MatMul) and not work.partial_input
    return _list_efficient_options(
        work.shape, is_product, axis, term_bytes, work.element_bytes, allows_split, resources
    )


@lru_cache(maxsize=1024)
def _list_efficient_options(
    shape: TaskShape,
    is_product: bool,
    reduction_axis: int | None,
    term_bytes: int,
    element_bytes: int,
    allows_split: bool,
    resources: Resources,
) -> tuple[_Option, ...]:
    """The Pareto front, by rising cycles for one item and falling cycles for all items."""

    def list_candidates(depth: int, element_bytes: int) -> Iterable[Candidate]:
        part_shape = shape._replace(depth=depth)
        if is_product:
            return tiling.list_staged_candidates(part_shape, element_bytes, resources)
        if reduction_axis is None:
            return tiling.list_map_candidates(part_shape, element_bytes)
        return tiling.list_reduction_candidates(part_shape, reduction_axis, term_bytes)

    options = [
        _Option(candidate.tile_count, candidate, None)
        for candidate in list_candidates(shape.depth, element_bytes)
    ]
    for partition_count in _PARTITION_COUNTS if allows_split else ():
        partition_rows = round_up(ceil_div(shape.depth, partition_count), _MIN_PARTITION_ROWS)
        if partition_rows < shape.depth:
            options += (
                _Option(
                    candidate.tile_count * ceil_div(shape.depth, partition_rows),
                    candidate,
                    partition_rows,
                )
                for candidate in list_candidates(partition_rows, 2 * resources.itemsize)
            )
    front: list[_Option] = []
    for option in sorted(
        options, key=lambda option: (option.candidate.cycles, option.work_item_count)
    ):
        if not front or _get_total_cycles(option) < _get_total_cycles(front[-1]):
            front.append(option)
    return tuple(front)


def _get_total_cycles(option: _Option) -> float:
    return option.work_item_count * option.candidate.cycles


def _select_options(
    fronts: Sequence[Sequence[_Option]], reserved: Sequence[TaskSequence], resources: Resources
) -> list[_Option]:
    """For each limit on an item's cycles, the most efficient options within it. The best wins."""
    cycles = []
    for front in fronts:
        cycles.append([option.candidate.cycles for option in front])
    reserved_items = [(sequence.work_item_count, sequence.item_cycles) for sequence in reserved]

    def select_within(limit: float) -> tuple[int, ...]:
        return tuple(max(0, bisect_right(front_cycles, limit) - 1) for front_cycles in cycles)

    def get_options(indices: Sequence[int]) -> list[_Option]:
        return [front[index] for front, index in zip(fronts, indices, strict=True)]

    def estimate_cycles(indices: Sequence[int]) -> float:
        items = [
            (option.work_item_count, option.candidate.cycles) for option in get_options(indices)
        ]
        items = reserved_items + sorted(items, key=lambda item: -item[1])
        work_item_count = sum(count for count, _ in items)
        return estimate_makespan(items, resources.block_count) + _ITEM_CYCLES * work_item_count

    limits = np.geomspace(min(map(min, cycles)), max(map(max, cycles)) + 1, _LIMIT_COUNT)
    return get_options(min(dict.fromkeys(map(select_within, limits)), key=estimate_cycles))


def _create_phases(
    work_list: Sequence[KernelSlice], options: Sequence[_Option], resources: Resources
) -> list[list[TaskSequence]]:
    sequences, combining_work_list = [], []
    for work, (_, candidate, partition_rows) in zip(work_list, options, strict=True):
        partition_count = ceil_div(work.row_count, partition_rows or work.row_count)
        if partition_rows:
            kernel = work.kernel
            assert kernel.root
            sums = PartialSums((), kernel.shape, kernel.root.dtype, partition_rows)
            combining_work_list.append(KernelSlice(kernel, work.row_count, partial_input=sums))
            work = KernelSlice(kernel, partition_rows, partial_output=sums)
        task = create_task(work, candidate)
        sequences.append(
            TaskSequence((task,), partition_rows, partition_count, block_per_tile=True)
        )
    sequences.sort(key=lambda sequence: -sequence.item_cycles)
    return [sequences, *schedule_tiles(combining_work_list, (), resources)]
