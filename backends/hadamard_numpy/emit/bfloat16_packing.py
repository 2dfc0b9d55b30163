"""Functions that round a float32 matmul operand to bfloat16, and pack it.

A pair is two bfloat16 values that are adjacent along k, and fills one 32-bit lane. A line is a row
of the left operand, or a column of the right one. The packed left operand is indexed
`[line, pair]`, and the packed right operand `[pair, line]`. Both are padded with zeros along k.
"""

from itertools import batched, chain, product
from typing import NamedTuple

from hadamard_numpy.emit.ir_builder import FunctionBuilder, Index, Value
from hadamard_numpy.emit.vectors import VectorBuilder
from hadamard_numpy.target import Target


class Packing(NamedTuple):
    """Identifies one function. Its parameters are those of `_PackingEmitter`."""

    is_left: bool
    is_contiguous_along_k: bool  # of the source

    @property
    def function_name(self) -> str:
        side = "left" if self.is_left else "right"
        return f"pack_{side}_along_{'k' if self.is_contiguous_along_k else 'lines'}"


PACKINGS = tuple(Packing(*flags) for flags in product((True, False), repeat=2))


def emit_packing_function(packing: Packing, target: Target) -> FunctionBuilder:
    return _PackingEmitter(packing, target).builder


class _PackingEmitter:
    """Packs blocks of `lane_count` lines and `lane_count` pairs. Strides are in bytes."""

    def __init__(self, packing: Packing, target: Target) -> None:
        self.packing = packing
        parameter_types = ["ptr", "i64", "ptr", "i64", "i64", "i64"]
        self.builder = builder = FunctionBuilder(packing.function_name, parameter_types)
        self.source, self.source_stride, self.packed, self.packed_stride, line_count, self.k = (
            builder.parameters
        )
        self.vectors = VectorBuilder(builder, target, "float32")
        self.lane_count = lane_count = self.vectors.lane_count
        loops = [(line_count, lane_count), (self.k, 2 * lane_count)]
        direction = 1 if packing.is_contiguous_along_k else -1  # read the source in memory order
        outer_range, inner_range = loops[::direction]
        with builder.emit_for(0, *outer_range) as outer, builder.emit_for(0, *inner_range) as inner:
            line, k_start = (outer.index, inner.index)[::direction]
            k_end = builder.add(k_start, 2 * lane_count)
            for predicate in ("sle", "sgt"):
                with builder.emit_if(builder.compare(predicate, k_end, self.k)):
                    self._pack_block(line, k_start, is_partial=predicate == "sgt")

    def _pack_block(self, line: Value, k_start: Value, is_partial: bool) -> None:
        builder, packing = self.builder, self.packing
        load = self._load_lines if packing.is_contiguous_along_k else self._load_pairs
        rows = load(line, k_start, is_partial)
        if packing.is_left != packing.is_contiguous_along_k:
            rows = self.vectors.transpose(rows)
        if not packing.is_left and self.vectors.target.bfloat16_instruction == "bfmmla":
            rows = self._interleave_rows(rows)
        pair = builder.floor_div(k_start, 2)
        first_row, column = (line, pair) if packing.is_left else (pair, line)
        for offset, row in enumerate(rows):
            row_index = builder.add(first_row, offset)
            builder.store(row, self._locate(self.packed, self.packed_stride, row_index, column))

    def _load_lines(self, line: Value, k_start: Value, is_partial: bool) -> list[Value]:
        """Return one vector of pairs for each line."""
        builder, vectors = self.builder, self.vectors
        columns = [builder.add(k_start, offset) for offset in (0, self.lane_count)]
        masks = [vectors.create_prefix_mask(builder.subtract(self.k, start)) for start in columns]
        rows = []
        for offset in range(self.lane_count):
            first, second = (
                self._load_source(builder.add(line, offset), column, mask if is_partial else None)
                for column, mask in zip(columns, masks, strict=True)
            )
            rows.append(self._round_to_bfloat16(first, second, interleave=False))
        return rows

    def _load_pairs(self, line: Value, k_start: Value, is_partial: bool) -> list[Value]:
        """Return one vector of lines for each pair."""
        builder = self.builder

        def load_row(offset: int) -> Value:
            row = builder.add(k_start, offset)
            if not is_partial:
                return self._load_source(row, line, None)
            clamped_row = builder.minimum(row, builder.add(self.k, -1))
            return self._load_source(clamped_row, line, builder.compare("slt", row, self.k))

        return [
            self._round_to_bfloat16(load_row(offset), load_row(offset + 1), interleave=True)
            for offset in range(0, 2 * self.lane_count, 2)
        ]

    def _load_source(self, row: Index, column: Index, mask: Value | None) -> Value:
        pointer = self._locate(self.source, self.source_stride, row, column)
        value = self.vectors.load("float32", pointer)
        return self.builder.select(mask, value, self.vectors.splat_constant(0)) if mask else value

    def _locate(self, base: Value, stride: Value, row: Index, column: Index) -> Value:
        builder = self.builder
        column_offset = builder.multiply(column, self.vectors.item_size)
        offset = builder.add(builder.multiply(row, stride), column_offset)
        return builder.offset_pointer(base, offset)

    def _round_to_bfloat16(self, first: Value, second: Value, interleave: bool) -> Value:
        """Round two vectors to nearest even, and concatenate or interleave them in one."""
        builder, lane_count = self.builder, self.lane_count
        result_type = f"<{2 * lane_count} x bfloat>"
        if self.vectors.target.bfloat16_instruction == "bfmmla":
            both = self.vectors.shuffle(first, second, range(2 * lane_count))
            rounded = builder.cast("fptrunc", both, result_type)
        else:
            intrinsic = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
            rounded = builder.call(result_type, intrinsic, second, first)
        if interleave:
            bits = builder.cast("bitcast", rounded, f"<{2 * lane_count} x i16>")
            lanes = chain.from_iterable((lane, lane_count + lane) for lane in range(lane_count))
            rounded = self.vectors.shuffle(bits, bits, lanes)
        return builder.cast("bitcast", rounded, self.vectors.float_type)

    def _interleave_rows(self, rows: list[Value]) -> list[Value]:
        """BFMMLA reads two lines of two pairs: one row gets lines 0 and 1, the next 2 and 3."""
        return [
            self.vectors.shuffle(first, second, lanes)
            for first, second in batched(rows, 2)
            for lanes in ((0, 4, 1, 5), (2, 6, 3, 7))
        ]
