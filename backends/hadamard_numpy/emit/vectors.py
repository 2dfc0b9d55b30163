"""SIMD vectors of the target's width: their types, constants, memory accesses and shuffles."""

import struct
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from hadamard_numpy.emit.ir_builder import FunctionBuilder, Index, Value, to_value
from hadamard_numpy.target import Target

_FLOAT_TYPES = {"float32": "float", "float64": "double"}
_INTRINSIC_SUFFIXES = {"float": "f32", "double": "f64"}

# Emits one step of a reduction, such as an addition.
type Combiner = Callable[[Value, Value], Value]


def get_element_type(dtype: str) -> str:
    """Return the LLVM type of one element of `dtype` in memory."""
    return _FLOAT_TYPES.get(dtype) or f"i{8 * np.dtype(dtype).itemsize}"


class VectorBuilder:
    """Emits vector instructions. Every vector has as many lanes as a register of `dtype`."""

    def __init__(self, builder: FunctionBuilder, target: Target, dtype: str) -> None:
        self.builder = builder
        self.target = target
        self.dtype = dtype
        self.item_size = np.dtype(dtype).itemsize
        self.lane_count = target.vector_bytes // self.item_size
        self.float_type = self.get_vector_type(get_element_type(dtype))
        self.integer_type = self.get_vector_type(f"i{8 * self.item_size}")
        self.mask_type = self.get_vector_type("i1")

    def get_vector_type(self, element_type: str) -> str:
        return f"<{self.lane_count} x {element_type}>"

    def splat_constant(self, value: float, dtype: str | None = None) -> Value:
        dtype = dtype or self.dtype
        element_type = "i1" if dtype == "bool" else get_element_type(dtype)
        if dtype not in _FLOAT_TYPES:
            return self.splat_integer(int(value), element_type)
        (bits,) = struct.unpack("Q", struct.pack("d", np.dtype(dtype).type(value)))
        return Value(self.get_vector_type(element_type), f"splat ({element_type} 0x{bits:016X})")

    def splat_integer(self, value: int, element_type: str | None = None) -> Value:
        element_type = element_type or f"i{8 * self.item_size}"
        return Value(self.get_vector_type(element_type), f"splat ({element_type} {value})")

    def create_constant_vector(self, values: Iterable[int], element_type: str = "i32") -> Value:
        elements = [f"{element_type} {int(value)}" for value in values]
        return Value(f"<{len(elements)} x {element_type}>", f"<{', '.join(elements)}>")

    def create_lane_indices(self) -> Value:
        return self.create_constant_vector(range(self.lane_count))

    def splat(self, scalar: Value) -> Value:
        vector_type = self.get_vector_type(scalar.type)
        vector = self.builder.emit_value(
            vector_type, f"insertelement {vector_type} poison, {scalar}, i32 0"
        )
        indices = f"{self.get_vector_type('i32')} zeroinitializer"
        return self.builder.emit_value(
            vector_type, f"shufflevector {vector}, {vector_type} poison, {indices}"
        )

    def splat_index(self, index: Index) -> Value:
        return self.splat(self.builder.cast("trunc", to_value(index), "i32"))

    def create_prefix_mask(self, count: Index) -> Value | None:
        """Return a mask of the first `count` lanes, or None if `count` is known to cover all."""
        if isinstance(count, Value):
            limit = self.splat_index(count)
            return self.compare("slt", self.create_lane_indices(), limit)
        if count >= self.lane_count:
            return None
        return self.create_constant_vector((lane < count for lane in range(self.lane_count)), "i1")

    def create_column_mask(self, column_count: int, column: Index) -> Value | None:
        """Return the mask of the vector that starts at `column`, or None if none is needed."""
        if column_count % self.lane_count == 0:
            return None
        if isinstance(column, int):
            return self.create_prefix_mask(column_count - column)
        return self.create_prefix_mask(self.builder.subtract(column_count, column))

    def call_intrinsic(self, name: str, *operands: Value) -> Value:
        vector_type = operands[0].type
        intrinsic = f"llvm.{name}.{self._mangle_type(vector_type)}"
        return self.builder.call(vector_type, intrinsic, *operands)

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        return self.call_intrinsic("fmuladd", left, right, addend)

    def negate(self, value: Value) -> Value:
        return self.builder.emit_value(value.type, f"fneg {value}")

    def compare(self, predicate: str, left: Value, right: Value) -> Value:
        opcode = "fcmp" if left.type == self.float_type else "icmp"
        return self.builder.emit_value(self.mask_type, f"{opcode} {predicate} {left}, {right.text}")

    def reduce_any(self, mask: Value) -> Value:
        intrinsic = f"llvm.vector.reduce.or.{self._mangle_type(mask.type)}"
        return self.builder.call("i1", intrinsic, mask)

    def load(self, dtype: str, pointer: Value, count: int | None = None) -> Value:
        """Load without conversion. With `count`, read that many lanes and zero the others."""
        element_type = get_element_type(dtype)
        vector_type = self.get_vector_type(element_type)
        if count is None:
            return self.builder.load(vector_type, pointer)
        prefix = self.builder.load(f"<{count} x {element_type}>", pointer)
        indices = self.create_constant_vector(min(lane, count) for lane in range(self.lane_count))
        padding = f"{prefix.type} zeroinitializer"
        return self.builder.emit_value(vector_type, f"shufflevector {prefix}, {padding}, {indices}")

    def load_masked(self, pointer: Value, mask: Value) -> Value:
        """Load floats. Lanes outside `mask` are 0, and their memory is not accessed."""
        intrinsic = f"llvm.masked.load.{self._mangle_type(self.float_type)}.p0"
        return self.builder.call(self.float_type, intrinsic, pointer, mask, self.splat_constant(0))

    def load_strided(self, dtype: str, pointer: Value, stride: int, mask: Value | None) -> Value:
        offsets = self.create_constant_vector(range(0, self.lane_count * stride, stride), "i64")
        return self.gather(dtype, pointer, offsets, mask)

    def gather(self, dtype: str, pointer: Value, offsets: Value, mask: Value | None) -> Value:
        """Load the elements at `offsets` from `pointer`. Lanes outside `mask` are 0."""
        element_type = get_element_type(dtype)
        vector_type = self.get_vector_type(element_type)
        pointers = self.builder.emit_value(
            self.get_vector_type("ptr"), f"getelementptr {element_type}, {pointer}, {offsets}"
        )
        intrinsic = f"llvm.masked.gather.{self._mangle_type(vector_type)}.v{self.lane_count}p0"
        mask = mask or self.splat_integer(1, "i1")
        zeros = Value(vector_type, "zeroinitializer")
        return self.builder.call(vector_type, intrinsic, pointers, mask, zeros)

    def store(self, value: Value, pointer: Value, mask: Value | None = None) -> None:
        if value.type == self.mask_type:
            value = self.builder.cast("zext", value, self.get_vector_type("i8"))
        if mask is None:
            self.builder.store(value, pointer)
        else:
            intrinsic = f"llvm.masked.store.{self._mangle_type(value.type)}.p0"
            self.builder.call("void", intrinsic, value, pointer, mask)

    def convert(self, value: Value, source_dtype: str, result_dtype: str) -> Value:
        """Convert `value` between two NumPy dtypes. A boolean result is a mask."""
        if source_dtype == "bool" and value.type != self.mask_type:
            source_dtype = "uint8"
        if source_dtype == result_dtype:
            return value
        source, result = np.dtype(source_dtype), np.dtype(result_dtype)
        result_type = self.get_vector_type(get_element_type(result_dtype))
        if result_dtype == "bool":
            zeros = Value(value.type, "zeroinitializer")
            return self.compare("une" if source.kind == "f" else "ne", value, zeros)
        if source_dtype == "bool":
            one, zero = self.splat_constant(1, result_dtype), self.splat_constant(0, result_dtype)
            return self.builder.select(value, one, zero)
        if result.kind != "f":
            suffix = f"{self._mangle_type(result_type)}.{self._mangle_type(value.type)}"
            return self.builder.call(result_type, f"llvm.fptoui.sat.{suffix}", value)
        float_opcode = "fpext" if result.itemsize > source.itemsize else "fptrunc"
        opcode = {"f": float_opcode, "i": "sitofp", "u": "uitofp"}[source.kind]
        return self.builder.cast(opcode, value, result_type)

    def shuffle(self, left: Value, right: Value, lanes: Iterable[int]) -> Value:
        indices = self.create_constant_vector(lanes)
        result_type = indices.type.replace("i32>", left.type.rpartition(" ")[2])
        return self.builder.emit_value(result_type, f"shufflevector {left}, {right}, {indices}")

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """Transpose a square matrix of `lane_count` vectors."""
        rows = list(rows)
        for block_size in self._list_block_sizes():
            for upper in range(self.lane_count):
                if not upper & block_size:
                    lower = upper + block_size
                    rows[upper], rows[lower] = self._transpose_blocks(
                        rows[upper], rows[lower], block_size
                    )
        return rows

    def reduce_rows(self, rows: Sequence[Value], combine: Combiner) -> Value:
        """Return a vector whose lane i is the reduction of `rows[i]`, in one order for every i."""
        for block_size in self._list_block_sizes():
            rows = [
                combine(*self._transpose_blocks(rows[index], rows[index + block_size], block_size))
                for index in range(block_size)
            ]
        return rows[0]

    def reduce_lanes(self, vector: Value, combine: Combiner) -> Value:
        """Return a vector whose first lane is the horizontal reduction of `vector`."""
        for block_size in self._list_block_sizes():
            vector = combine(*self._transpose_blocks(vector, vector, block_size))
        return vector

    def _transpose_blocks(self, upper: Value, lower: Value, block_size: int) -> tuple[Value, Value]:
        """Transpose each 2 × 2 matrix of blocks of `block_size` lanes in two rows."""
        upper_lanes, lower_lanes = [], []
        for lane in range(self.lane_count):
            if lane & block_size:  # shuffle indices from `lane_count` select from `lower`
                upper_lanes.append(self.lane_count + lane - block_size)
                lower_lanes.append(self.lane_count + lane)
            else:
                upper_lanes.append(lane)
                lower_lanes.append(lane + block_size)
        return self.shuffle(upper, lower, upper_lanes), self.shuffle(upper, lower, lower_lanes)

    def _list_block_sizes(self) -> list[int]:
        """Return the powers of two from `lane_count / 2` down to 1."""
        return [self.lane_count >> shift for shift in range(1, self.lane_count.bit_length())]

    def _mangle_type(self, vector_type: str) -> str:
        """Return the suffix of an overloaded intrinsic: `v8f32` for `<8 x float>`."""
        element_type = vector_type.rpartition(" ")[2].removesuffix(">")
        return f"v{self.lane_count}{_INTRINSIC_SUFFIXES.get(element_type, element_type)}"
