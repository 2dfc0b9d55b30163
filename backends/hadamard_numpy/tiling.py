"""Splits a GEMM's result into panels of columns, and each panel into register tiles."""

from typing import NamedTuple

from hadamard.utils.indexing import ceil_div
from hadamard_numpy.target import Target

ROW_BLOCK_SIZE = 24  # a multiple of the row count of every common tile
PACKED_ROW_BLOCK_SIZE = 96  # rows of a left operand that are packed together
SMALL_TILE_ROWS = 4
MAX_TILE_ROWS = 12
_MIN_ACCUMULATORS = 8  # needed to saturate two FMA units


class PanelRange(NamedTuple):
    """Consecutive panels of equal width."""

    first_column: int
    panel_count: int
    vector_count: int  # the width of one panel
    tile_rows: int


def split_into_panels(n: int, lane_count: int, target: Target, small_m: int) -> list[PanelRange]:
    """Return one or two ranges that cover `n` columns. `small_m` is that of `GemmSpec`."""
    total_vectors = ceil_div(n, lane_count)
    panel_vectors, fallback_vectors = (4, 3) if target.register_count >= 32 else (2, 3)
    # A panel of one vector needs a load for every FMA, so avoid a remainder of one.
    if total_vectors % panel_vectors == 1 and total_vectors % fallback_vectors != 1:
        panel_vectors = fallback_vectors
    panel_vectors = min(total_vectors, panel_vectors)
    if 0 < small_m * panel_vectors < _MIN_ACCUMULATORS:  # widen the panels evenly
        wide_panel_count = ceil_div(total_vectors, ceil_div(_MIN_ACCUMULATORS, small_m))
        panel_vectors = ceil_div(total_vectors, wide_panel_count)

    def create_range(first_column: int, panel_count: int, vector_count: int) -> PanelRange:
        max_accumulators = target.register_count * 3 // 4
        tile_rows = min(small_m or MAX_TILE_ROWS, max_accumulators // vector_count)
        return PanelRange(first_column, panel_count, vector_count, tile_rows)

    full_panels, remaining_vectors = divmod(total_vectors, panel_vectors)
    ranges = [create_range(0, full_panels, panel_vectors)]
    if remaining_vectors:
        ranges.append(create_range(full_panels * panel_vectors * lane_count, 1, remaining_vectors))
    return ranges
