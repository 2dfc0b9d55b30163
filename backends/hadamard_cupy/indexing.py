"""The CUDA C of gathers and scatters, dense and sparse, which every schedule shares."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hadamard.compiler.graph import AnyGather, AnyScatter, Gather, Node, ScatterAdd
from hadamard.utils.indexing import ceil_div, round_up
from hadamard_cupy.target import THREADS

# Returns the C expression of a node's element, given those of its row and its column.
type ElementWriter = Callable[[Node, str, str], str]

HEADERS = ("scatter", "sparse")
_MAX_TILE_SIZE = 2048
_MAX_SPARSE_TILE_WIDTH = 128


class ScatterTile(NamedTuple):
    """For `scatter_tile` in scatter.cuh, and `scatter_sparse_tile` in sparse.cuh."""

    height: int
    width: int

    @property
    def scratch_size(self) -> int:
        """Elements of shared memory: the sums, and each thread's update, offset and masks."""
        return self.height * self.width + THREADS * (2 + THREADS // 32)


def choose_scatter_tile(node: AnyScatter) -> ScatterTile:
    height, width = node.shape
    if isinstance(node, ScatterAdd):
        return ScatterTile(1, min(_MAX_TILE_SIZE, round_up(width, 4)))
    tile_width = min(_MAX_SPARSE_TILE_WIDTH, round_up(width, 4))
    return ScatterTile(min(height, _MAX_TILE_SIZE // tile_width), tile_width)


def count_scatter_tiles(node: AnyScatter) -> int:
    (height, width), tile = node.shape, choose_scatter_tile(node)
    return ceil_div(height, tile.height) * ceil_div(width, tile.width)


def write_gather(node: AnyGather, write_element: ElementWriter, column: str) -> str:
    """Return the element of `node` at row `i` and `column`."""
    if isinstance(node, Gather):
        table, indices = node.operands
        index = f"minimum({write_element(indices, 'i', column)}, {table.shape[1] - 1}u)"
        return write_element(table, column, index)
    indices, values, table = node.operands
    get_index = f"[&](int slot) {{ return {write_element(indices, 'i', 'slot')}; }}"
    term = f"{write_element(values, 'i', 'slot')} * {write_element(table, 'index', column)}"
    get_term = f"[&](int slot, unsigned index) {{ return {term}; }}"
    return f"sum_sparse_row<{indices.shape[1]}>({table.shape[0]}, {get_index}, {get_term})"


def write_scatter_call(
    node: AnyScatter, write_element: ElementWriter, scratch: str
) -> tuple[str, list[str]]:
    """Return the tile's function, and its arguments between the tile index and the epilogue."""

    def write_pair_reader(operands: Sequence[Node]) -> str:
        *elements, last = (write_element(operand, "i", "j") for operand in operands)
        branches = (f"pair == {pair} ? {element} : " for pair, element in enumerate(elements))
        return f"[&](int pair, int i, int j) {{ return {''.join(branches)}{last}; }}"

    (height, width), tile = node.shape, choose_scatter_tile(node)
    if isinstance(node, ScatterAdd):
        indices, updates = node.operands[::2], node.operands[1::2]
        readers = [write_pair_reader(indices), write_pair_reader(updates)]
        function = f"scatter_tile<{tile.width}, {len(indices)}>"
        return function, [f"{width}, rows.count, {scratch}", *readers]
    elements = (write_element(operand, "i", "j") for operand in node.operands)
    readers = [f"[&](int i, int j) {{ return {element}; }}" for element in elements]
    function = f"scatter_sparse_tile<{tile.height}, {tile.width}, {node.operands[0].shape[1]}>"
    return function, [f"{height}, {width}, rows.count, {scratch}", *readers]
