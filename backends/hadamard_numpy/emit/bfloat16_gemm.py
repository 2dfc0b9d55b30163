"""GEMM kernels that multiply in bfloat16, and accumulate in float32.

They differ from the float32 kernel in the packing of both operands (see `bfloat16_packing`) and in
the loop along k. As there, the result does not depend on how the rows are partitioned.
"""

import struct
from itertools import batched, chain, product

from hadamard.utils.indexing import ceil_div
from hadamard_numpy.abi import ThreadContext
from hadamard_numpy.emit.bfloat16_packing import Packing
from hadamard_numpy.emit.gemm import LEFT, PACKING_BUFFER, RIGHT, GemmEmitter, Panel, Tile
from hadamard_numpy.emit.ir_builder import Index, Value
from hadamard_numpy.emit.kernel import KernelBuilder
from hadamard_numpy.kernel_specs import Bfloat16GemmSpec
from hadamard_numpy.tiling import PanelRange

_AMX_TILE_ROWS = 16  # of one tile register, whose rows are one vector wide
_AMX_TILE_COUNT = 8
# Registers 0 to 3 hold 2 × 2 accumulators. These are the first of two registers for each operand.
_AMX_LEFT_TILE, _AMX_RIGHT_TILE = 4, 6


def emit_bfloat16_gemm(kernel: KernelBuilder, spec: Bfloat16GemmSpec) -> None:
    instruction = kernel.vectors.target.bfloat16_instruction
    assert instruction
    _EMITTER_CLASSES[instruction](kernel, spec).emit_kernel()


class _Bfloat16Emitter(GemmEmitter):
    """After packing, `k` counts pairs, and each pair is addressed like one float32."""

    spec: Bfloat16GemmSpec

    def __init__(self, kernel: KernelBuilder, spec: Bfloat16GemmSpec) -> None:
        super().__init__(kernel, spec)
        self.element_count = self.k
        self.k = self.builder.ceil_div(self.k, 2)
        self.left_row_bytes = spec.packed_left_stride * self.item_size
        self.left_k_bytes = self.item_size

    def emit_kernel(self) -> None:
        builder, block_rows = self.builder, self.spec.block_rows
        packed = self.kernel.pointers[PACKING_BUFFER]
        begin, end = self.kernel.load_row_bounds(self.m)
        with builder.emit_for(begin, end, block_rows) as block_loop:
            first_row = block_loop.index
            block_end = builder.minimum(builder.add(first_row, block_rows), end)
            row_count = builder.subtract(block_end, first_row)
            source = self.kernel.compute_address(LEFT, first_row, 0)
            self._pack_operand(LEFT, source, packed, self.left_row_bytes, row_count)
            offset = builder.multiply(first_row, -self.left_row_bytes)
            self.left_pointer = builder.offset_pointer(packed, offset)
            self._emit_panels(first_row, block_end)

    def _prepare_panel(self, column: Value, vector_count: int, mask: Value | None) -> Panel:
        left_bytes = self.spec.block_rows * self.left_row_bytes
        packed = self.builder.offset_pointer(self.kernel.pointers[PACKING_BUFFER], left_bytes)
        source, stride = (
            self.kernel.compute_address(RIGHT, 0, column),
            vector_count * self.vector_bytes,
        )
        self._pack_operand(RIGHT, source, packed, stride, vector_count * self.vectors.lane_count)
        return Panel(column, vector_count, mask, packed, stride)

    def _pack_operand(
        self, argument_index: int, source: Value, packed: Value, stride: int, line_count: Index
    ) -> None:
        strides, is_left = self.kernel.arguments[argument_index].strides, argument_index == LEFT
        k_stride = strides.column if is_left else strides.row
        name = Packing(is_left, is_contiguous_along_k=k_stride == 1).function_name
        source_stride = max(strides) * self.item_size
        arguments = (source, source_stride, packed, stride, line_count, self.element_count)
        self.builder.call("void", name, *arguments)

    def _call_on_pairs(self, intrinsic: str, addend: Value, left: Value, right: Value) -> Value:
        operand_type = f"<{2 * self.vectors.lane_count} x bfloat>"
        operands = (self.builder.cast("bitcast", value, operand_type) for value in (left, right))
        return self.builder.call(addend.type, intrinsic, addend, *operands)


class _Avx512Emitter(_Bfloat16Emitter):
    """VDPBF16PS adds the dot product of two pairs to each lane."""

    def _multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        return self._call_on_pairs("llvm.x86.avx512bf16.dpbf16ps.512", addend, left, right)


class _NeonEmitter(_Bfloat16Emitter):
    """BFMMLA adds the product of a 2 × 4 and a 4 × 2 matrix to a vector that is a 2 × 2 matrix."""

    def _emit_microkernel(self, panel: Panel, row: Value, tile_rows: int) -> Tile:
        builder, vectors, width = self.builder, self.vectors, panel.vector_count
        tile = list(batched(self._initialize_accumulators(panel, row, tile_rows), width))
        tile += tile[: tile_rows % 2]  # an extra row, whose result is discarded
        accumulators: list[Value] = []
        for rows in batched(tile, 2):
            accumulators += chain.from_iterable(map(self._swap_halves, *rows))
        left = builder.offset_pointer(self.left_pointer, builder.multiply(row, self.left_row_bytes))
        with builder.emit_for(0, self.k, 2, [left, panel.right_pointer, *accumulators]) as k_loop:
            left, right, *accumulators = k_loop.carried
            left_vectors = [self._load_two_rows(left, offset) for offset in range(0, len(tile), 2)]
            for vector_index, half in product(range(width), range(2)):
                offset = vector_index * self.vector_bytes + half * panel.right_k_bytes
                right_vector = vectors.load("float32", builder.offset_pointer(right, offset))
                for row_pair, left_vector in enumerate(left_vectors):
                    index = 2 * (row_pair * width + vector_index) + half
                    accumulators[index] = self._call_on_pairs(
                        "llvm.aarch64.neon.bfmmla", accumulators[index], left_vector, right_vector
                    )
            next_left = builder.offset_pointer(left, 2 * self.left_k_bytes)
            next_right = builder.offset_pointer(right, 2 * panel.right_k_bytes)
            k_loop.carried = [next_left, next_right, *accumulators]
        tile = []
        for matrices in batched(k_loop.carried[2:], 2 * width):
            tile += zip(*map(self._swap_halves, matrices[::2], matrices[1::2]), strict=True)
        return tile[:tile_rows]

    def _load_two_rows(self, left: Value, row_offset: int) -> Value:
        builder = self.builder
        first, second = (
            builder.load("<2 x float>", builder.offset_pointer(left, row * self.left_row_bytes))
            for row in (row_offset, row_offset + 1)
        )
        return self.vectors.shuffle(first, second, range(4))

    def _swap_halves(self, first: Value, second: Value) -> tuple[Value, Value]:
        """Convert two rows of four columns to two 2 × 2 matrices, or back."""
        shuffle = self.vectors.shuffle
        return shuffle(first, second, (0, 1, 4, 5)), shuffle(first, second, (2, 3, 6, 7))


class _AmxEmitter(_Bfloat16Emitter):
    """TDPBF16PS adds the product of a 16 × 32 and a 32 × 16 matrix to a tile register."""

    spill_vector_count = 4 * _AMX_TILE_ROWS

    def emit_kernel(self) -> None:
        builder, palette = self.builder, 1
        row_bytes, row_counts = (
            [self.vector_bytes] * _AMX_TILE_COUNT,
            [_AMX_TILE_ROWS] * _AMX_TILE_COUNT,
        )
        encoded = struct.pack("<B15x8H16x8B8x", palette, *row_bytes, *row_counts)
        configuration = builder.allocate_stack(len(encoded))
        builder.store(self.vectors.create_constant_vector(encoded, "i8"), configuration)
        builder.call("void", "llvm.x86.ldtilecfg", configuration)
        super().emit_kernel()
        builder.call("void", "llvm.x86.tilerelease")

    def _split_into_panels(self) -> list[PanelRange]:
        lane_count, tile_rows = self.vectors.lane_count, 2 * _AMX_TILE_ROWS
        panel_count, remainder = divmod(ceil_div(self.n, lane_count), 2)
        panel_ranges = [
            PanelRange(0, panel_count, 2, tile_rows),
            PanelRange(panel_count * 2 * lane_count, remainder, 1, tile_rows),
        ]
        return [panel_range for panel_range in panel_ranges if panel_range.panel_count]

    def _emit_panel(self, panel: Panel, max_tile_rows: int, begin: Index, end: Index) -> None:
        builder = self.builder
        with builder.emit_for(begin, end, max_tile_rows) as row_loop:
            row = row_loop.index
            remaining_rows = builder.subtract(end, row)
            for predicate, register_rows in (("sle", 1), ("sgt", 2)):
                with builder.emit_if(builder.compare(predicate, remaining_rows, _AMX_TILE_ROWS)):
                    self._multiply_into_spill_buffer(panel, row, register_rows)
            tile_end = builder.minimum(builder.add(row, max_tile_rows), end)
            self._emit_spilled_epilogue(panel, row, tile_end, max_tile_rows)

    def _multiply_into_spill_buffer(self, panel: Panel, row: Value, register_rows: int) -> None:
        builder = self.builder
        # The position of each accumulator register, in registers.
        positions = list(product(range(register_rows), range(panel.vector_count)))
        for register, (i, j) in enumerate(positions):
            self._initialize_register(register, builder.add(row, i * _AMX_TILE_ROWS), panel, j)
        left = builder.offset_pointer(self.left_pointer, builder.multiply(row, self.left_row_bytes))
        pair_count = self.vectors.lane_count
        with builder.emit_for(0, self.k, pair_count, [left, panel.right_pointer]) as k_loop:
            left, right = k_loop.carried
            for register, (i, j) in enumerate(positions):
                left_tile, right_tile = _AMX_LEFT_TILE + i, _AMX_RIGHT_TILE + j
                if j == 0:
                    pointer = builder.offset_pointer(left, i * _AMX_TILE_ROWS * self.left_row_bytes)
                    self._call_amx("tileloadd64", [left_tile], pointer, self.left_row_bytes)
                if i == 0:
                    pointer = builder.offset_pointer(right, j * self.vector_bytes)
                    self._call_amx("tileloadd64", [right_tile], pointer, panel.right_k_bytes)
                self._call_amx("tdpbf16ps", [register, left_tile, right_tile])
            k_loop.carried = [
                builder.offset_pointer(left, pair_count * self.left_k_bytes),
                builder.offset_pointer(right, pair_count * panel.right_k_bytes),
            ]
        row_bytes = panel.vector_count * self.vector_bytes
        for register, (i, j) in enumerate(positions):
            offset = i * _AMX_TILE_ROWS * row_bytes + j * self.vector_bytes
            pointer = builder.offset_pointer(self.spill_buffer, offset)
            self._call_amx("tilestored64", [register], pointer, row_bytes)

    def _initialize_register(self, register: int, row: Index, panel: Panel, vector: int) -> None:
        """Set `register` to zero, or to the partial sums of the group's earlier tiles."""
        builder, kernel = self.builder, self.kernel
        self._call_amx("tilezero", [register])
        if self.spec.accumulate:
            accumulate = kernel.load_context_field(ThreadContext.ACCUMULATE)
            with builder.emit_if(builder.compare("ne", accumulate, 0)):
                column = builder.add(panel.first_column, vector * self.vectors.lane_count)
                pointer = kernel.compute_address(len(kernel.arguments) - 1, row, column)
                row_bytes = kernel.arguments[-1].strides.row * self.item_size
                self._call_amx("tileloadd64", [register], pointer, row_bytes)

    def _call_amx(self, name: str, registers: list[int], *operands: Index) -> None:
        register_operands = (Value("i8", str(register)) for register in registers)
        self.builder.call("void", f"llvm.x86.{name}", *register_operands, *operands)


_EMITTER_CLASSES = {"tdpbf16ps": _AmxEmitter, "vdpbf16ps": _Avx512Emitter, "bfmmla": _NeonEmitter}
