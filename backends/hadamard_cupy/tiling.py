"""Chooses tiles with a cost model. Costs are estimates, in clock cycles of an H100."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from hadamard.compiler.graph import AnyScatter
from hadamard.utils.indexing import ceil_div, round_up
from hadamard_cupy.indexing import choose_scatter_tile
from hadamard_cupy.target import THREADS, WARP_THREADS, Resources, round_up_to_power_of_two
from hadamard_cupy.tiles import (
    SUBTILE_SIZE,
    MapTile,
    ReductionTile,
    SequentialReduction,
    StagedTile,
    TaskShape,
    Tile,
    UnstagedMatmulTile,
    count_tiles,
    get_scratch_size,
)

_WARP_COUNT = THREADS // WARP_THREADS
_MAX_LANES = 32  # partial sums of one result
_MAX_STAGES = 4
_STREAMED_BYTES = 256  # that one thread of a direct product loads at once
_UNROLLED_TERMS = 256  # float32 multiply-adds of one thread in an unrolled loop
_MIN_TWO_SUBTILE_DEPTH = 256  # below it, the additional groups cost more than the loads they save

_LOAD_CYCLES = 700  # latency of the L2 cache
_TASK_CYCLES = 300  # for the block barriers and the epilogue of a task in shared memory
_BYTES_PER_CYCLE = 36  # between the L2 cache and one multiprocessor, when all of them are busy
_STREAMED_BYTES_PER_CYCLE = 50  # the same, when all read the same addresses
_EXPOSED_FRACTION = 0.3  # of the shorter of copying and multiplying, which the other does not hide
_ELEMENT_CYCLES = 0.25  # for an element of an epilogue
_SCALAR_BYTES_PER_CYCLE = 320  # multiply-adds of one multiprocessor, times the itemsize
_TF32_TERMS_PER_CYCLE = {1: 450, 3: 180}  # by the number of TF32 products


class Candidate(NamedTuple):
    """One way to divide a task into tiles."""

    tile_count: int
    cycles: float  # for one tile
    tile: Tile


def choose_direct_tile(
    shape: TaskShape, is_k_major: tuple[bool, bool], itemsize: int, *, reads_global_memory: bool
) -> Candidate:
    """Choose the tile of a direct product.

    `is_k_major` says which operands are contiguous in depth. `reads_global_memory` says that the
    right operand may be in global memory.
    """
    height, width, depth = shape
    is_left_k_major, is_right_k_major = is_k_major
    thread_depth = math.gcd(4, depth) if any(is_k_major) else 1
    thread_height = math.gcd(4, height)
    if is_left_k_major:
        thread_height = min(height, 32 // itemsize if reads_global_memory else 4)
    thread_width = math.gcd(4, width)
    if is_right_k_major:  # with 8 groups, a warp reads whole cache lines
        is_wide = width > 4 * THREADS // 8 and depth >= 32 and thread_height * itemsize <= 16
        thread_width = 8 if is_wide else 4
    column_lanes = _divide_evenly(ceil_div(width, thread_width), THREADS)
    row_lanes = _divide_evenly(ceil_div(height, thread_height), THREADS // column_lanes)
    max_groups = min(THREADS // (row_lanes * column_lanes), _MAX_LANES)
    split_k_group_count = _divide_evenly(depth // thread_depth, max_groups)

    iteration_bytes = itemsize * thread_width * thread_depth
    if reads_global_memory:
        unroll_factor = min(16, _STREAMED_BYTES // iteration_bytes)
    else:
        unroll_factor = min(8, 4 * _UNROLLED_TERMS // (iteration_bytes * thread_height))
    unroll_factor = max(1, min(unroll_factor, ceil_div(depth, split_k_group_count * thread_depth)))
    tile_shape = row_lanes * thread_height, column_lanes * thread_width
    tile = UnstagedMatmulTile(
        *tile_shape, thread_height, thread_width, thread_depth, split_k_group_count, unroll_factor
    )

    right_bytes = tile.width * depth * itemsize
    cycles = tile.height * right_bytes / _SCALAR_BYTES_PER_CYCLE
    if reads_global_memory:
        cycles = max(cycles, right_bytes / _STREAMED_BYTES_PER_CYCLE)
    return _create_candidate(tile, shape, cycles + tile.height * tile.width * _ELEMENT_CYCLES)


def choose_reduction_tile(shape: TaskShape, axis: int) -> Candidate:
    """Choose a tile for one block.

    Sequential reductions along rows have bank conflicts, so their depth limit is lower.
    """
    length = shape.height * shape.width
    cycles = length * shape.depth * _ELEMENT_CYCLES / 4
    if shape.depth <= (16 if axis else 64):
        return _create_candidate(SequentialReduction(length), shape, cycles)
    # Along a row, at least 8 lanes read a whole memory sector.
    result_count = _divide_evenly(length, THREADS // 8 if axis and shape.depth > 64 else THREADS)
    max_lanes = min(_MAX_LANES, 2 * math.isqrt(shape.depth), THREADS // result_count)
    tile = ReductionTile(result_count, _divide_evenly(shape.depth, max_lanes))
    return _create_candidate(tile, shape, cycles * result_count / length)


def choose_map_tile(shape: TaskShape) -> Candidate:
    """Choose a tile for one block."""
    tile = MapTile(shape.height, shape.width)
    return _create_candidate(tile, shape, shape.height * shape.width * _ELEMENT_CYCLES)


def create_scatter_candidate(node: AnyScatter, shape: TaskShape) -> Candidate:
    tile = choose_scatter_tile(node)
    load_count = ceil_div(shape.depth, THREADS) + ceil_div(tile.height * tile.width, THREADS)
    return _create_candidate(tile, shape, load_count * _LOAD_CYCLES)


def choose_staged_tile(shape: TaskShape, element_bytes: int, resources: Resources) -> Candidate:
    """Choose a tile for one block. No warp reads beyond the subtiles that `shape` covers."""
    row_subtiles = ceil_div(shape.height, SUBTILE_SIZE)
    return min(
        (
            candidate
            for candidate in list_staged_candidates(shape, element_bytes, resources)
            if isinstance(candidate.tile, StagedTile)
            and row_subtiles % candidate.tile.subtile_count == 0
        ),
        key=lambda candidate: candidate.tile_count * candidate.cycles,
    )


@lru_cache(maxsize=4096)
def list_staged_candidates(
    shape: TaskShape, element_bytes: int, resources: Resources
) -> tuple[Candidate, ...]:
    """For a product whose epilogue reads and writes `element_bytes` for each element."""
    terms_per_cycle = _TF32_TERMS_PER_CYCLE.get(
        resources.tf32_products, _SCALAR_BYTES_PER_CYCLE / resources.itemsize
    )
    candidates = []
    for tile in _iter_staged_tiles(shape, resources):
        height, width = min(tile.height, shape.height), min(tile.width, shape.width)
        terms = tile.height * tile.width * round_up(shape.depth, tile.depth)
        operand_bytes = (height + width) * shape.depth * resources.itemsize
        shorter, longer = sorted((terms / terms_per_cycle, operand_bytes / _BYTES_PER_CYCLE))
        cycles = longer + _EXPOSED_FRACTION * shorter
        cycles += height * width * (_ELEMENT_CYCLES + element_bytes / _BYTES_PER_CYCLE)
        candidates.append(_create_candidate(tile, shape, 2 * _LOAD_CYCLES + cycles))
    return tuple(candidates)


def _iter_staged_tiles(shape: TaskShape, resources: Resources) -> Iterator[StagedTile]:
    """For each height and width, the tile with the deepest panels that fits the scratch space."""

    def list_tile_sizes(length: int) -> list[int]:
        return [size for size in (32, 64, 128) if size < 2 * max(length, SUBTILE_SIZE)]

    heights, widths = list_tile_sizes(shape.height), list_tile_sizes(shape.width)
    for height, width in product(heights, widths):
        subtiles = height * width // SUBTILE_SIZE**2
        has_long_sums = shape.depth >= _MIN_TWO_SUBTILE_DEPTH and resources.tf32_products > 0
        subtile_counts = [2, 1] if height >= 64 and subtiles >= 4 and has_long_sums else [1]
        if subtiles > _WARP_COUNT:
            subtile_counts = [2] if resources.itemsize == 4 else []
        for subtile_count in subtile_counts:
            max_groups = _WARP_COUNT * subtile_count // subtiles
            max_depth = min(32 * max_groups, max(32, round_up_to_power_of_two(shape.depth)))
            tiles = (
                StagedTile(
                    height, width, depth, subtile_count, min(max_groups, depth // 16), stages
                )
                for stage_counts in (range(_MAX_STAGES, 2, -1), [2])
                for depth in (128, 64, 32)
                if depth <= max_depth
                for stages in stage_counts
            )
            for tile in tiles:
                if get_scratch_size(tile, shape.depth) <= resources.scratch_limit:
                    yield tile
                    break


@lru_cache(maxsize=4096)
def list_reduction_candidates(
    shape: TaskShape, axis: int, term_bytes: int
) -> tuple[Candidate, ...]:
    """For reductions in global memory, each term of which reads `term_bytes`."""
    length = shape.height * shape.width
    candidates = []
    for max_results in (8, 16, 32) if axis else (8, 16, 32, 64, 128, 256):
        result_count = min(max_results, length)
        lane_count = min(THREADS // result_count, _MAX_LANES, ceil_div(shape.depth, 4))
        latency = _LOAD_CYCLES * ceil_div(shape.depth, 32 * lane_count)
        cycles = latency + shape.depth * result_count * term_bytes / _BYTES_PER_CYCLE
        candidates.append(_create_candidate(ReductionTile(result_count, lane_count), shape, cycles))
    return tuple(dict.fromkeys(candidates))


@lru_cache(maxsize=4096)
def list_map_candidates(shape: TaskShape, element_bytes: int) -> tuple[Candidate, ...]:
    """For an elementwise kernel that reads and writes `element_bytes` for each element."""
    width = min(shape.width, THREADS)
    candidates = []
    for pass_count in (1, 2, 4, 8, 16, 32, 64):
        tile = MapTile(min(shape.height, pass_count * THREADS // width), width)
        element_cycles = _ELEMENT_CYCLES + element_bytes / _BYTES_PER_CYCLE
        cycles = _LOAD_CYCLES + tile.height * tile.width * element_cycles
        candidates.append(_create_candidate(tile, shape, cycles))
    return tuple(dict.fromkeys(candidates))


def _create_candidate(tile: Tile, shape: TaskShape, cycles: float) -> Candidate:
    return Candidate(count_tiles(tile, shape), _TASK_CYCLES + cycles, tile)


def _divide_evenly(length: int, max_size: int) -> int:
    """The smallest size that divides `length` into as few blocks as `max_size` does."""
    return ceil_div(length, ceil_div(length, max_size))
