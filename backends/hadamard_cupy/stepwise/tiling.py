"""Chooses tile sizes. They depend only on the shapes, and so does the order of each sum.

The sizes suit a GPU of about 128 multiprocessors. They are not tuned.
"""

from typing import NamedTuple

from hadamard.utils.indexing import ceil_div
from hadamard_cupy.target import THREADS, round_up_to_power_of_two

TARGET_BLOCK_COUNT = 128  # enough to occupy the GPU

_MAX_TILE_ELEMENTS = 16 * THREADS  # results, at 4 x 4 for each thread
_MAX_PANEL_ELEMENTS = 5120  # elements staged at once: 40 KiB in float64
_MAX_LANES = 32  # partial sums of one result, which one thread combines


def _clamp_to_power_of_two(length: int, minimum: int, maximum: int) -> int:
    """Round `length` up to a power of two, and clamp it to `minimum`..`maximum`."""
    return max(minimum, min(maximum, round_up_to_power_of_two(length)))


class MatMulTile(NamedTuple):
    """The leading template arguments of `multiply_tile` in tiles.cuh."""

    height: int
    width: int
    depth: int
    quad_count: int
    group_count: int

    def count_tiles(self, height: int, width: int) -> int:
        return ceil_div(height, self.height) * ceil_div(width, self.width)

    @property
    def scratch_size(self) -> int:
        """Elements of shared memory, for the panels and then for the sums."""
        panel_size = self.depth * (self.height + self.width + 8)
        return max(panel_size, self.group_count * self.height * self.width)


def choose_matmul_tile(
    height: int, width: int, depth: int, block_count: int, dtype: str
) -> MatMulTile:
    """Return the largest tile that gives each of `block_count` blocks at least one tile."""
    tile_width = _clamp_to_power_of_two(
        width, 4, min(256, _MAX_TILE_ELEMENTS // _clamp_to_power_of_two(height, 4, 64))
    )
    tile_height = _clamp_to_power_of_two(height, 4, min(256, _MAX_TILE_ELEMENTS // tile_width))
    while (
        ceil_div(height, tile_height) * ceil_div(width, tile_width) < block_count
        and tile_height * tile_width > THREADS
    ):
        if tile_height > tile_width:
            tile_height //= 2
        else:
            tile_width //= 2
    is_large = ceil_div(height, 128) * ceil_div(width, 64) >= block_count > 1
    quad_count = 2 if is_large and tile_height == tile_width == 64 and dtype == "float32" else 1
    tile_depth = _clamp_to_power_of_two(depth, 8, 128)
    while tile_depth * (quad_count * tile_height + tile_width + 8) > _MAX_PANEL_ELEMENTS:
        tile_depth //= 2
    group_count = min(_MAX_TILE_ELEMENTS // (tile_height * tile_width), tile_depth // 2, _MAX_LANES)
    return MatMulTile(quad_count * tile_height, tile_width, tile_depth, quad_count, group_count)


def choose_reduction_lanes(length: int, depth: int, axis: int, block_count: int) -> int:
    """Return the threads for each of `length` reductions over `depth` elements."""
    useful_lanes = _clamp_to_power_of_two(ceil_div(depth, 4), 1, _MAX_LANES)
    available_lanes = (
        THREADS * block_count // _clamp_to_power_of_two(length, 1, THREADS * block_count)
    )
    # Along a row, eight lanes together read one full memory sector.
    return min(useful_lanes, max(available_lanes, 8 if axis else 1))


def choose_block_rows(capacity: int) -> int:
    """Return the number of rows that one block processes through all layers of a stage."""
    return _clamp_to_power_of_two(ceil_div(capacity, TARGET_BLOCK_COUNT), 4, 64)


def choose_split_rows(capacity: int, height: int, width: int) -> int | None:
    """Return the rows in each part of a split sum over the batch, or None for no split.

    A sum is split if the batch is long, and it has too few results to occupy the GPU.
    """
    if capacity <= 1024 or height * width >= TARGET_BLOCK_COUNT * _MAX_TILE_ELEMENTS:
        return None
    return max(256, 64 * ceil_div(capacity, 64 * 64))
