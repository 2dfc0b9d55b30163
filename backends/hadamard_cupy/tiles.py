"""The kinds of tile. Each one's fields are the leading template arguments of its CUDA function."""

from collections.abc import Sequence
from typing import NamedTuple

from hadamard.utils.indexing import ceil_div, round_up
from hadamard_cupy.indexing import ScatterTile

SUBTILE_SIZE = 32  # rows and columns of the smallest staged tile


class TaskShape(NamedTuple):
    """The largest result of a task, and the number of terms in each of its elements."""

    height: int
    width: int
    depth: int


class MapTile(NamedTuple):
    """For `map_tile` in tiles.cuh."""

    height: int
    width: int


class ReductionTile(NamedTuple):
    """For `reduce_tile` in tiles.cuh."""

    result_count: int
    lane_count: int


class SequentialReduction(NamedTuple):
    """For `reduce_sequentially` in tiles.cuh."""

    result_count: int


class UnstagedMatmulTile(NamedTuple):
    """For `DirectAccumulator` in direct_product.cuh."""

    height: int
    width: int
    thread_height: int
    thread_width: int
    thread_depth: int
    split_k_group_count: int
    unroll_factor: int


class StagedTile(NamedTuple):
    """For `multiply_staged` in staged_product.cuh."""

    height: int
    width: int
    depth: int
    subtile_count: int
    split_k_group_count: int
    stage_count: int


type Tile = (
    MapTile | ReductionTile | SequentialReduction | UnstagedMatmulTile | StagedTile | ScatterTile
)


def count_tiles(tile: Tile, shape: TaskShape) -> int:
    if isinstance(tile, ReductionTile | SequentialReduction):
        return ceil_div(shape.height * shape.width, tile.result_count)
    return ceil_div(shape.height, tile.height) * ceil_div(shape.width, tile.width)


def get_scratch_size(
    tile: Tile, depth: int, is_operand_shared: Sequence[bool] = (False, False)
) -> int:
    """Elements of shared memory. A staged tile has no panels for an operand that is shared."""
    match tile:
        case ReductionTile():
            return tile.lane_count * (tile.result_count | 1)
        case UnstagedMatmulTile():
            return tile.split_k_group_count * (round_up(tile.height * tile.width, 8) + 4)
        case StagedTile():
            lengths = zip((tile.height, tile.width), is_operand_shared, strict=True)
            stage_size = tile.depth * sum(length for length, is_shared in lengths if not is_shared)
            panels_size = stage_size * min(tile.stage_count, ceil_div(depth, tile.depth))
            return max(panels_size, tile.split_k_group_count * tile.height * (tile.width + 1))
        case ScatterTile():
            return tile.scratch_size
        case _:
            return 0
