"""Chooses the kernel for an (m × k)(k × n) matmul, from its shapes and strides."""

import numpy as np

from hadamard.compiler.graph import ROWS, Constant, Node, get_base_node
from hadamard.utils.indexing import ceil_div, round_up
from hadamard_numpy.kernel_specs import (
    Bfloat16GemmSpec,
    ColumnShiftSpec,
    DotSpec,
    Expression,
    GemmSpec,
    KernelArgument,
    KernelSpec,
)
from hadamard_numpy.memory import MAX_LANES, compute_row_stride
from hadamard_numpy.strategy import L2_CACHE_BYTES
from hadamard_numpy.tiling import MAX_TILE_ROWS, PACKED_ROW_BLOCK_SIZE, ROW_BLOCK_SIZE

_MAX_PANEL_ROW_BYTES = 512
# The hardware prefetcher follows a panel poorly if its rows are this far apart.
_PREFETCH_MIN_ROW_BYTES = 1024
_PREFETCH_MIN_K = 128
_DOT_MAX_M = 8
# The ratio k / m above which horizontal sums cost less than packing the right operand.
_DOT_MIN_K_RATIO = 6
_PACK_LEFT_K_RANGE = range(96, 4097)
# The size of a result row that amortizes the cost of packing the left operand.
_PACK_LEFT_MIN_ROW_BYTES = 768
_BFLOAT16_MIN_LENGTH = 32  # of m, n and k; below it, packing costs more than bfloat16 saves
_BFLOAT16_BLOCK_ROWS = 288  # a multiple of every tile's rows, and more than a tile of the batch


class MatMulSelection:
    def __init__(self, matmul: Node, max_rows: int, allows_bfloat16: bool) -> None:
        """One call of the kernel processes at most `max_rows` rows of the batch."""
        self.matmul = matmul
        self.max_rows = max_rows
        self.item_size = np.dtype(matmul.dtype).itemsize
        self.m, self.n = matmul.shape
        self.k = matmul.operands[1].shape[0]
        self.max_m = max_rows if self.m == ROWS else self.m
        self.max_k = max_rows if self.k == ROWS else self.k
        # A matmul with a constant selects columns, which must not round them.
        self.uses_bfloat16 = (
            allows_bfloat16
            and min(self.max_m, self.n, self.max_k) >= _BFLOAT16_MIN_LENGTH
            and not any(isinstance(get_base_node(node), Constant) for node in matmul.operands)
        )
        self.block_rows = PACKED_ROW_BLOCK_SIZE
        self.packed_left_stride = self._choose_packed_left_stride()
        if self.uses_bfloat16:
            self.block_rows = min(_BFLOAT16_BLOCK_ROWS, round_up(self.max_m, MAX_LANES))
            self.packed_left_stride = compute_row_stride(ceil_div(self.max_k, 2), matmul.dtype)

    @property
    def packing_bytes(self) -> int:
        """The size of the buffer into which the kernel may pack its operands."""
        left_bytes = self.block_rows * self.packed_left_stride * self.item_size
        if self.uses_bfloat16:
            return left_bytes + self.packed_left_stride * _MAX_PANEL_ROW_BYTES
        return left_bytes or round_up(max(1, self.k), MAX_LANES) * _MAX_PANEL_ROW_BYTES

    def create_spec(
        self, arguments: tuple[KernelArgument, ...], epilogue: Expression, accumulate: bool
    ) -> KernelSpec:
        dtype, reduces_batch = self.matmul.dtype, self.k == ROWS
        left, right = arguments[:2]
        if left.strides.column == 1 and (shift := self._find_column_shift()) is not None:
            return ColumnShiftSpec(dtype, arguments, epilogue, shift, self.k)
        is_contiguous_along_k = left.strides.column == right.strides.row == 1
        max_dot_rows = min(_DOT_MAX_M, self.k // _DOT_MIN_K_RATIO)
        has_few_rows = self.m == ROWS and self.max_rows <= max_dot_rows
        if is_contiguous_along_k and right.kind == "state" and has_few_rows:
            return DotSpec(dtype, arguments, epilogue)
        if self.uses_bfloat16:
            return Bfloat16GemmSpec(
                dtype,
                arguments,
                epilogue,
                accumulate=accumulate,
                packed_left_stride=self.packed_left_stride,
                block_rows=self.block_rows,
            )

        row_bytes = self.n * self.item_size
        right_exceeds_cache = self.max_k * row_bytes > L2_CACHE_BYTES
        is_right_strided = row_bytes >= _PREFETCH_MIN_ROW_BYTES and self.max_k >= _PREFETCH_MIN_K
        update_exceeds_cache = reduces_batch and 3 * self.m * row_bytes > 2 * L2_CACHE_BYTES
        reads_data = any(argument.kind == "data" for argument in arguments)
        return GemmSpec(
            dtype,
            arguments,
            epilogue,
            accumulate=accumulate,
            small_m=self.max_m if self.max_m <= MAX_TILE_ROWS else 0,
            rows_outermost=reduces_batch and not right_exceeds_cache and self.m > ROW_BLOCK_SIZE,
            use_prefetch=right_exceeds_cache or update_exceeds_cache or is_right_strided,
            packed_left_stride=self.packed_left_stride,
            prefetched_rows=self.max_rows if reads_data else 0,
        )

    def _find_column_shift(self) -> int | None:
        """Return `shift` if the right operand is the constant `eye(k, n, shift)`."""
        right = self.matmul.operands[1]
        constant = get_base_node(right)
        if not isinstance(constant, Constant):
            return None
        values = constant.values if right is constant else constant.values.T
        row, column = np.unravel_index(np.argmax(values), values.shape)
        shift = int(column - row)
        diagonal = np.diagonal(values, shift)
        is_shift = (diagonal == 1).all() and np.count_nonzero(values) == len(diagonal)
        return shift if is_shift else None

    def _choose_packed_left_stride(self) -> int:
        """Return the row stride of the packed left operand, or 0 if packing it is not profitable.

        If k is the batch axis, the left operand is read by columns, which wastes cache lines.
        """
        is_wide = self.n * self.item_size >= _PACK_LEFT_MIN_ROW_BYTES
        if self.k == ROWS and is_wide and self.max_rows in _PACK_LEFT_K_RANGE:
            return compute_row_stride(self.max_rows, self.matmul.dtype)
        return 0
