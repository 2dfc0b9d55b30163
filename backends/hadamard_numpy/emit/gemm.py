"""The GEMM kernel: (m × k)(k × n) in register tiles, each followed by the fused epilogue.

Every element is one sequence of FMAs along k, whichever tile contains it, so the result does not
depend on how the rows are partitioned.
"""

from itertools import batched, chain, product
from typing import NamedTuple

import numpy as np

from hadamard_numpy.abi import CACHE_LINE_BYTES, FIELD_BYTES, KernelCall, ThreadContext
from hadamard_numpy.emit.data_movement import SourceRows
from hadamard_numpy.emit.ir_builder import TRUE, Index, Value
from hadamard_numpy.emit.kernel import (
    Coordinate,
    ExpressionEmitter,
    KernelBuilder,
    ValueCache,
    VectorIndex,
)
from hadamard_numpy.emit.vectors import get_element_type
from hadamard_numpy.kernel_specs import TRANSCENDENTAL_OPERATIONS, GemmSpec
from hadamard_numpy.tiling import (
    PACKED_ROW_BLOCK_SIZE,
    ROW_BLOCK_SIZE,
    SMALL_TILE_ROWS,
    PanelRange,
    split_into_panels,
)

LEFT, RIGHT, PACKING_BUFFER, _DATA = range(4)  # argument indices
# An epilogue with more instructions is a loop over the spilled tile, and is not unrolled.
_MAX_UNROLLED_INSTRUCTIONS = 6
_PREFETCH_DISTANCE = 12  # in iterations along k

# The accumulators of one register tile, by row and then by vector.
type Tile = list[tuple[Value, ...]]


class Panel(NamedTuple):
    """The columns of the result and of the right operand that one column of tiles covers."""

    first_column: Value
    vector_count: int
    mask: Value | None  # of the last vector
    right_pointer: Value
    right_k_bytes: int  # the right operand's stride along k


def emit_gemm(kernel: KernelBuilder, spec: GemmSpec) -> None:
    GemmEmitter(kernel, spec).emit_kernel()


class GemmEmitter:
    spill_vector_count = 32  # the capacity of the spill buffer

    def __init__(self, kernel: KernelBuilder, spec: GemmSpec) -> None:
        self.kernel = kernel
        self.spec = spec
        self.builder = builder = kernel.builder
        self.vectors = vectors = kernel.vectors
        self.item_size = vectors.item_size
        self.vector_bytes = vectors.target.vector_bytes
        self.epilogue = ExpressionEmitter(kernel, spec.expression)

        # `_pack_left` redirects these three to the packing buffer.
        self.left_pointer = kernel.pointers[LEFT]
        self.left_row_bytes = kernel.arguments[LEFT].strides.row * self.item_size
        self.left_k_bytes = kernel.arguments[LEFT].strides.column * self.item_size

        self.m, self.n = spec.expression.shape
        static_k = kernel.load_call_field(KernelCall.K_OR_STRIDE)
        has_static_k = builder.compare("ne", static_k, 0)
        batch_rows = kernel.load_context_field(ThreadContext.TILE_ROWS)
        self.k = builder.select(has_static_k, static_k, batch_rows)
        self.spill_buffer = builder.allocate_stack(self.spill_vector_count * self.vector_bytes)

        self.next_batch = self._locate_next_batch() if spec.prefetched_rows else None

        instructions = spec.expression.instructions
        is_short = len(instructions) - len(self.epilogue.invariants) <= _MAX_UNROLLED_INSTRUCTIONS
        operations = {instruction.operation for instruction in instructions}
        self.unroll_epilogue = is_short and operations.isdisjoint(TRANSCENDENTAL_OPERATIONS)

    def emit_kernel(self) -> None:
        builder, spec = self.builder, self.spec
        begin, end = self.kernel.load_row_bounds(self.m)
        if not (spec.rows_outermost or spec.packed_left_stride):
            self._emit_panels(begin, end)
            return
        block_size = PACKED_ROW_BLOCK_SIZE if spec.packed_left_stride else ROW_BLOCK_SIZE
        with builder.emit_for(begin, end, block_size) as block_loop:
            block_end = builder.minimum(builder.add(block_loop.index, block_size), end)
            if spec.packed_left_stride:
                self._pack_left(block_loop.index, block_end)
            self._emit_panels(block_loop.index, block_end)

    def _locate_next_batch(self) -> Value:
        """Return a table of the addresses of the next batch's rows in the caller's array."""
        builder, source = self.builder, SourceRows(self.kernel, _DATA)
        table = builder.allocate_stack(self.spec.prefetched_rows * FIELD_BYTES)
        first_index = builder.add(
            self.kernel.load_context_field(ThreadContext.BATCH_OFFSET), self.k
        )
        with builder.emit_for(0, self.k) as loop:
            address = source.compute_clamped_address(builder.add(first_index, loop.index))
            builder.store_field(table, loop.index, address)
        return table

    def _pack_left(self, begin: Value, end: Value) -> None:
        """Copy rows `begin:end` of the left operand so that they are contiguous along k."""
        builder = self.builder
        row_bytes = self.spec.packed_left_stride * self.item_size
        source = self.kernel.compute_address(LEFT, begin, 0)
        block_count = builder.ceil_div(self.k, self.vectors.lane_count)
        row_count = builder.subtract(end, begin)
        packed = self._emit_packing(source, self.left_k_bytes, row_bytes, block_count, row_count)
        self.left_pointer = builder.offset_pointer(packed, builder.multiply(begin, -row_bytes))
        self.left_row_bytes, self.left_k_bytes = row_bytes, self.item_size

    def _emit_packing(
        self,
        source: Value,
        source_stride: int,
        packed_stride: int,
        block_count: Index,
        column_count: Value,
    ) -> Value:
        """Transpose `source` into the packing buffer, and return that buffer's address."""
        packed = self.kernel.pointers[PACKING_BUFFER]
        arguments = (source, source_stride, packed, packed_stride, block_count, column_count)
        self.builder.call("void", f"transpose_{self.spec.dtype}", *arguments)
        return packed

    def _emit_panels(self, begin: Index, end: Index) -> None:
        """Compute all columns of the rows `begin:end`."""
        lane_count = self.vectors.lane_count
        panel_ranges = self._split_into_panels()
        for panel_range in panel_ranges:
            panel_width = panel_range.vector_count * lane_count
            end_column = panel_range.first_column + panel_range.panel_count * panel_width
            with self.builder.emit_for(panel_range.first_column, end_column, panel_width) as loop:
                mask = None
                # Only the last vector of the last panel can extend past column n.
                if panel_range is panel_ranges[-1] and self.n % lane_count:
                    mask = self._create_last_vector_mask(panel_range, loop.index)
                panel = self._prepare_panel(loop.index, panel_range.vector_count, mask)
                self._emit_panel(panel, panel_range.tile_rows, begin, end)

    def _split_into_panels(self) -> list[PanelRange]:
        vectors = self.vectors
        return split_into_panels(self.n, vectors.lane_count, vectors.target, self.spec.small_m)

    def _create_last_vector_mask(self, panel_range: PanelRange, column: Value) -> Value | None:
        lane_count = self.vectors.lane_count
        last_vector_offset = (panel_range.vector_count - 1) * lane_count
        valid_lanes = self.builder.subtract(self.n - last_vector_offset, column)
        if panel_range.panel_count == 1:
            return self.vectors.create_prefix_mask(self.n % lane_count)
        return self.vectors.create_prefix_mask(valid_lanes)

    def _prepare_panel(self, column: Value, vector_count: int, mask: Value | None) -> Panel:
        """Locate the right operand's panel, and pack it unless its rows are contiguous."""
        strides = self.kernel.arguments[RIGHT].strides
        source = self.kernel.compute_address(RIGHT, 0, column)
        if strides.column == 1:
            return Panel(column, vector_count, mask, source, strides.row * self.item_size)
        source_stride = strides.column * self.item_size
        packed_stride = vector_count * self.vector_bytes
        packed = self._emit_packing(source, source_stride, packed_stride, vector_count, self.k)
        return Panel(column, vector_count, mask, packed, packed_stride)

    def _emit_panel(self, panel: Panel, max_tile_rows: int, begin: Index, end: Index) -> None:
        """Loop over the tiles of the rows `begin:end`, choosing each tile's size at run time."""
        builder = self.builder
        tile_sizes = sorted({max_tile_rows, min(max_tile_rows, SMALL_TILE_ROWS), 1})
        next_row = builder.create_variable(begin)
        with builder.emit_while() as panel_end:
            row = builder.load("i64", next_row)
            remaining_rows = builder.subtract(end, row)
            builder.emit_branch(panel_end, builder.compare("sle", remaining_rows, 0))
            with builder.emit_block() as after_epilogue:
                with builder.emit_block() as after_spill:
                    for tile_rows in tile_sizes:
                        is_selected = self._emit_size_test(tile_rows, max_tile_rows, remaining_rows)
                        with builder.emit_if(is_selected):
                            tile_end = builder.minimum(builder.add(row, tile_rows), end)
                            builder.store(tile_end, next_row)
                            tile = self._emit_microkernel(panel, row, tile_rows)
                            if self.unroll_epilogue and tile_rows > 1:
                                is_full_tile = builder.compare("sge", remaining_rows, tile_rows)
                                with builder.emit_if(is_full_tile):
                                    self._emit_unrolled_epilogue(panel, row, tile)
                                    builder.emit_branch(after_epilogue)
                            self._spill_tile(tile)
                            builder.emit_branch(after_spill)
                self._emit_spilled_epilogue(
                    panel, row, builder.load("i64", next_row), max_tile_rows
                )

    def _emit_size_test(self, tile_rows: int, max_tile_rows: int, remaining_rows: Value) -> Value:
        """Return whether the next tile has `tile_rows` rows, given that no smaller size matched.

        A tile may extend past the last row. Discarding those rows is cheaper than computing single
        rows, which have too few accumulators to hide the latency of an FMA.
        """
        builder = self.builder
        if tile_rows == max_tile_rows:
            return TRUE
        covers_remainder = builder.compare("sle", remaining_rows, tile_rows)
        if tile_rows == SMALL_TILE_ROWS and max_tile_rows < 2 * tile_rows:
            # Use two small tiles if max_tile_rows < remaining_rows <= 2 * tile_rows.
            excess_rows = builder.subtract(remaining_rows, max_tile_rows + 1)
            fits_two_tiles = builder.compare("ult", excess_rows, 2 * tile_rows - max_tile_rows)
            return builder.emit_binary("or", covers_remainder, fits_two_tiles)
        return covers_remainder

    def _emit_microkernel(self, panel: Panel, row: Value, tile_rows: int) -> Tile:
        """Emit the loop along k for one register tile, and return its accumulators."""
        builder, vectors = self.builder, self.vectors
        element_type = get_element_type(self.spec.dtype)
        left = builder.offset_pointer(self.left_pointer, builder.multiply(row, self.left_row_bytes))
        if self.spec.use_prefetch:
            self._prefetch_epilogue_arguments(panel, row, tile_rows)
        accumulators = self._initialize_accumulators(panel, row, tile_rows)
        if self.next_batch:
            data_offset = builder.multiply(
                row, np.dtype(self.kernel.arguments[_DATA].dtype).itemsize
            )
        with builder.emit_for(0, self.k, 1, [left, panel.right_pointer, *accumulators]) as k_loop:
            left, right, *accumulators = k_loop.carried
            right_pointers = self._compute_vector_addresses(right, panel.vector_count)
            right_row = [builder.load(vectors.float_type, pointer) for pointer in right_pointers]
            if self.spec.use_prefetch:
                self._prefetch_operands(panel, left, right, tile_rows)
            if self.next_batch:
                data_row = builder.load_field(self.next_batch, k_loop.index, "ptr")
                builder.prefetch(builder.offset_pointer(data_row, data_offset), cache_level=2)
            for row_offset in range(tile_rows):
                left_address = builder.offset_pointer(left, row_offset * self.left_row_bytes)
                left_vector = vectors.splat(builder.load(element_type, left_address))
                for index, right_vector in enumerate(right_row, row_offset * panel.vector_count):
                    accumulators[index] = self._multiply_add(
                        left_vector, right_vector, accumulators[index]
                    )
            next_left = builder.offset_pointer(left, self.left_k_bytes)
            next_right = builder.offset_pointer(right, panel.right_k_bytes)
            k_loop.carried = [next_left, next_right, *accumulators]
        _, _, *accumulators = k_loop.carried
        return list(batched(accumulators, panel.vector_count))

    def _multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        return self.vectors.multiply_add(left, right, addend)

    def _initialize_accumulators(self, panel: Panel, row: Value, tile_rows: int) -> list[Value]:
        """Return zeros, or the partial sums of the group's earlier tiles."""
        builder, kernel, vectors = self.builder, self.kernel, self.vectors
        zeros = [vectors.splat_constant(0)] * (tile_rows * panel.vector_count)
        if not self.spec.accumulate:
            return zeros
        partial_index = len(kernel.arguments) - 1
        cache: ValueCache = {}
        # A loop of 0 or 1 iterations acts as a conditional that produces values.
        iteration_count = kernel.load_context_field(ThreadContext.ACCUMULATE)
        with builder.emit_for(0, iteration_count, 1, zeros) as loop:
            loop.carried = []
            for row_offset, vector_index in product(range(tile_rows), range(panel.vector_count)):
                column = Coordinate(panel.first_column, vector_index * vectors.lane_count)
                pointer = kernel.compute_cached_address(
                    partial_index, Coordinate(row, row_offset), column, cache
                )
                loop.carried.append(builder.load(vectors.float_type, pointer))
        return loop.carried

    def _prefetch_operands(self, panel: Panel, left: Value, right: Value, tile_rows: int) -> None:
        builder = self.builder
        right_offset = _PREFETCH_DISTANCE * panel.right_k_bytes
        for line_offset in range(0, panel.vector_count * self.vector_bytes, CACHE_LINE_BYTES):
            builder.prefetch(builder.offset_pointer(right, right_offset + line_offset))
        if self.left_k_bytes > self.left_row_bytes:  # column-major: prefetch for later tiles
            left_offset = CACHE_LINE_BYTES + tile_rows * self.left_row_bytes
            builder.prefetch(builder.offset_pointer(left, left_offset), cache_level=2)

    def _prefetch_epilogue_arguments(self, panel: Panel, row: Value, tile_rows: int) -> None:
        """Prefetch this tile of each row-major matrix that the epilogue loads or stores."""
        builder, kernel = self.builder, self.kernel
        written_indices = {store.argument_index for store in self.spec.expression.stores}
        argument_indices = [
            index
            for index, argument in enumerate(kernel.arguments)
            if index > PACKING_BUFFER
            and argument.strides.row
            and argument.strides.column == 1
            # The epilogue has already loaded the state that it overwrites.
            and not (index in written_indices and argument.kind == "state")
        ]
        if not argument_indices:
            return
        panel_width = panel.vector_count * self.vectors.lane_count
        column_offsets = range(0, panel_width, CACHE_LINE_BYTES // self.item_size)
        with builder.emit_for(row, builder.add(row, tile_rows)) as row_loop:
            cache: ValueCache = {}
            for argument_index, column_offset in product(argument_indices, column_offsets):
                column = Coordinate(panel.first_column, column_offset)
                pointer = kernel.compute_cached_address(
                    argument_index, Coordinate(row_loop.index), column, cache
                )
                is_write = argument_index in written_indices
                builder.prefetch(pointer, cache_level=1 if is_write else 2, is_write=is_write)

    def _emit_unrolled_epilogue(self, panel: Panel, row: Value, tile: Tile) -> None:
        cache: ValueCache = {}
        for row_offset, accumulators in enumerate(tile):
            indices = self._list_vector_indices(panel, Coordinate(row, row_offset), accumulators)
            self.epilogue.emit_vectors(indices, cache)

    def _spill_tile(self, tile: Tile) -> None:
        for index, accumulator in enumerate(chain.from_iterable(tile)):
            pointer = self.builder.offset_pointer(self.spill_buffer, index * self.vector_bytes)
            self.builder.store(accumulator, pointer)

    def _emit_spilled_epilogue(self, panel: Panel, begin: Value, end: Value, max_rows: int) -> None:
        builder, float_type = self.builder, self.vectors.float_type
        block_rows = min(max_rows, self.epilogue.choose_interleaved_rows(panel.vector_count))
        row_bytes = panel.vector_count * self.vector_bytes
        with builder.emit_for(begin, end, block_rows) as row_loop:
            indices = []
            for row in self.kernel.list_clamped_rows(row_loop.index, block_rows, end):
                offset = builder.multiply(builder.subtract(row, begin), row_bytes)
                row_pointer = builder.offset_pointer(self.spill_buffer, offset)
                pointers = self._compute_vector_addresses(row_pointer, panel.vector_count)
                accumulators = tuple(builder.load(float_type, pointer) for pointer in pointers)
                indices += self._list_vector_indices(panel, Coordinate(row), accumulators)
            self.epilogue.emit_vectors(indices, {})

    def _list_vector_indices(
        self, panel: Panel, row: Coordinate, accumulators: tuple[Value, ...]
    ) -> list[VectorIndex]:
        indices = []
        for vector_index, accumulator in enumerate(accumulators):
            column = Coordinate(panel.first_column, vector_index * self.vectors.lane_count)
            mask = panel.mask if vector_index == panel.vector_count - 1 else None
            indices.append(VectorIndex(row, column, mask, accumulator))
        return indices

    def _compute_vector_addresses(self, pointer: Value, count: int) -> list[Value]:
        offsets = range(0, count * self.vector_bytes, self.vector_bytes)
        return [self.builder.offset_pointer(pointer, offset) for offset in offsets]
