"""Code that all kernels share: argument addressing, and evaluation of expressions on vectors."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hadamard.compiler.graph import ROWS
from hadamard_numpy.abi import ARRAY_DATA_OFFSET, ArgumentAddress, KernelCall, ThreadContext
from hadamard_numpy.emit.ir_builder import FunctionBuilder, Index, Value
from hadamard_numpy.emit.operations import emit_operation
from hadamard_numpy.emit.vectors import VectorBuilder, get_element_type
from hadamard_numpy.kernel_specs import (
    TRANSCENDENTAL_OPERATIONS,
    Expression,
    Instruction,
    KernelSpec,
)
from hadamard_numpy.target import Target

# The sine and cosine contain branches, which prevent interleaving.
_INTERLEAVED_OPERATIONS = TRANSCENDENTAL_OPERATIONS - {"sin", "cos"}

# Values and addresses already computed in straight-line code, for common subexpression elimination.
type ValueCache = dict[object, Value]
# The result of each instruction of an expression, by instruction index.
type _Results = Mapping[int, Value]


class Coordinate(NamedTuple):
    """The row or column `base + offset`. Elements with equal bases share one computed address."""

    base: Index
    offset: int = 0


class VectorIndex(NamedTuple):
    """The first element of a vector at which an expression is evaluated."""

    row: Coordinate
    column: Coordinate
    mask: Value | None = None  # of the lanes that are in bounds
    root: Value | None = None  # the result of the kernel's matmul or reduction at this index


class _AxisDependence(NamedTuple):
    """Whether an instruction's result depends on the row index, and on the column index."""

    row: bool
    column: bool


class KernelBuilder:
    """Builds the function `kernel(KernelCall*, ThreadContext*)` for one spec."""

    def __init__(self, name: str, spec: KernelSpec, target: Target) -> None:
        self.builder = FunctionBuilder(name, ["ptr", "ptr"])
        self._call, self._context = self.builder.parameters
        self.vectors = VectorBuilder(self.builder, target, spec.dtype)
        self.arguments = spec.arguments
        self.pointers = [self._load_pointer(index) for index in range(len(spec.arguments))]

    def load_call_field(self, field: int) -> Value:
        return self.builder.load_field(self._call, field)

    def load_context_field(self, field: Index, result_type: str = "i64") -> Value:
        return self.builder.load_field(self._context, field, result_type)

    def load_row_bounds(self, row_count: int) -> tuple[Index, Index]:
        """Return the begin and end of this call's range of a first axis of length `row_count`."""
        if row_count == ROWS:
            return 0, self.load_context_field(ThreadContext.TILE_ROWS)
        if row_count == 1:
            return 0, 1
        return self.load_call_field(KernelCall.BEGIN), self.load_call_field(KernelCall.END)

    def list_clamped_rows(self, first_row: Value, count: int, end: Index) -> list[Value]:
        """Return `count` consecutive rows, each clamped to `end - 1`."""
        builder = self.builder
        last_row = builder.add(end, -1)
        rows = [builder.add(first_row, offset) for offset in range(1, count)]
        return [first_row, *(builder.minimum(row, last_row) for row in rows)]

    def load_array_object(self, argument_index: int) -> Value:
        """Return the `PyArrayObject*` of an argument that is one of the caller's arrays."""
        launch_arguments = self.load_context_field(ThreadContext.LAUNCH_ARGUMENTS, "ptr")
        field = self._load_address_field(argument_index, ArgumentAddress.BASE_FIELD)
        return self.builder.load_field(launch_arguments, field, "ptr")

    def compute_address(self, argument_index: int, row: Index, column: Index) -> Value:
        """Return the address of the element `[row, column]` of an argument."""
        return self.compute_cached_address(argument_index, Coordinate(row), Coordinate(column), {})

    def compute_cached_address(
        self, argument_index: int, row: Coordinate, column: Coordinate, cache: ValueCache
    ) -> Value:
        """Like `compute_address`, but reuse the address of `[row.base, column.base]` in `cache`."""
        builder, argument = self.builder, self.arguments[argument_index]
        item_size = np.dtype(argument.dtype).itemsize
        row_bytes = argument.strides.row * item_size
        column_bytes = argument.strides.column * item_size
        key = ("address", argument_index, row.base, column.base)
        if key not in cache:
            base_offset = builder.add(
                builder.multiply(row.base, row_bytes), builder.multiply(column.base, column_bytes)
            )
            cache[key] = builder.offset_pointer(self.pointers[argument_index], base_offset)
        constant_offset = row.offset * row_bytes + column.offset * column_bytes
        return builder.offset_pointer(cache[key], constant_offset)

    def _load_address_field(self, argument_index: int, field: ArgumentAddress) -> Value:
        first_field = KernelCall.FIELD_COUNT + argument_index * ArgumentAddress.FIELD_COUNT
        return self.load_call_field(first_field + field)

    def _load_pointer(self, argument_index: int) -> Value:
        """Return the address of an argument's first element for the current step and tile."""
        builder, argument = self.builder, self.arguments[argument_index]
        if argument.kind in ("scratch", "state"):
            base_field = self._load_address_field(argument_index, ArgumentAddress.BASE_FIELD)
            base = self.load_context_field(base_field, "ptr")
        else:
            base = load_array_data(builder, self.load_array_object(argument_index))
        is_total = argument.kind == "totals"
        row_field = ThreadContext.STEP if is_total else ThreadContext.TILE_OFFSET
        row: Index = self.load_context_field(row_field)
        if argument.kind == "rows":
            row = builder.add(row, self.load_context_field(ThreadContext.BATCH_OFFSET))
        row_offset: Index = 0
        if is_total or (argument.kind != "state" and any(argument.strides)):
            row_bytes = self._load_address_field(argument_index, ArgumentAddress.ROW_BYTES)
            row_offset = builder.multiply(row, row_bytes)
        offset = self._load_address_field(argument_index, ArgumentAddress.OFFSET)
        return builder.offset_pointer(base, builder.add(offset, row_offset))


def load_array_data(builder: FunctionBuilder, array_object: Value) -> Value:
    """Return the data pointer of a `PyArrayObject*`."""
    return builder.load("ptr", builder.offset_pointer(array_object, ARRAY_DATA_OFFSET))


class ExpressionEmitter:
    """Emits an expression, vectorized along axis 1, or along axis 0 if it has one column.

    The constructor emits the loop-invariant instructions, so call it outside the kernel's loops.
    """

    def __init__(self, kernel: KernelBuilder, expression: Expression) -> None:
        self.kernel = kernel
        self.expression = expression
        self.vectors = kernel.vectors
        row_count, column_count = expression.shape
        self.vector_axis = 0 if column_count == 1 and row_count != 1 else 1
        self.invariants: dict[int, Value] = {}
        self._dependences: list[_AxisDependence] = []
        origin = VectorIndex(Coordinate(0), Coordinate(0))
        for instruction_index, instruction in enumerate(expression.instructions):
            dependence = self._find_dependence(instruction)
            self._dependences.append(dependence)
            if not dependence.row and not dependence.column:
                value = self._emit_instruction(instruction, origin, {}, self.invariants)
                self.invariants[instruction_index] = value

    def choose_interleaved_rows(self, vectors_per_row: int) -> int:
        """Return how many rows to evaluate together, to overlap long dependency chains."""
        operations = {
            instruction.operation
            for index, instruction in enumerate(self.expression.instructions)
            if index not in self.invariants
        }
        if operations.isdisjoint(_INTERLEAVED_OPERATIONS):
            return 1
        return max(1, self.vectors.target.register_count // 4 // vectors_per_row)

    def emit_vector(
        self, row: Index, column: Index, mask: Value | None, root: Value | None = None
    ) -> Value:
        """Emit the instructions and stores for one vector. Return the last instruction's result."""
        index = VectorIndex(Coordinate(row), Coordinate(column), mask, root)
        return self.emit_vectors([index], {})[0]

    def emit_vectors(self, indices: Sequence[VectorIndex], cache: ValueCache) -> list[Value]:
        """Like `emit_vector` for several vectors, whose instructions are interleaved."""
        vector_results: list[dict[int, Value]] = [{} for _ in indices]
        for instruction_index, instruction in enumerate(self.expression.instructions):
            keys = [self._create_cache_key(instruction_index, index) for index in indices]
            if instruction_index in self.invariants:
                cache.update(dict.fromkeys(keys, self.invariants[instruction_index]))
            emitters = {
                key: partial(self._emit_instruction, instruction, index, cache, results)
                for key, index, results in zip(keys, indices, vector_results, strict=True)
                if key not in cache
            }
            new_values = self.kernel.builder.emit_interleaved(emitters.values())
            cache.update(zip(emitters, new_values, strict=True))
            for key, results in zip(keys, vector_results, strict=True):
                results[instruction_index] = cache[key]
        for index, results in zip(indices, vector_results, strict=True):
            self._emit_stores(index, results, cache)
        last_index = len(self.expression.instructions) - 1
        return [results[last_index] for results in vector_results]

    def _create_cache_key(self, instruction_index: int, index: VectorIndex) -> object:
        dependence = self._dependences[instruction_index]
        row = index.row if dependence.row else None
        column = index.column if dependence.column else None
        return instruction_index, row, column

    def _emit_stores(self, index: VectorIndex, results: _Results, cache: ValueCache) -> None:
        kernel = self.kernel
        for store in self.expression.stores:
            value = results[store.instruction_index]
            kind = kernel.arguments[store.argument_index].kind
            if index.mask and kind == "state":  # keep the padding zero
                zeros = Value(value.type, "zeroinitializer")
                value = kernel.builder.select(index.mask, value, zeros)
            # Outputs have no padding, and the rows after a column vector belong to another thread.
            needs_mask = kind in ("rows", "totals") or self.vector_axis == 0
            pointer = kernel.compute_cached_address(
                store.argument_index, index.row, index.column, cache
            )
            self.vectors.store(value, pointer, index.mask if needs_mask else None)

    def _find_dependence(self, instruction: Instruction) -> _AxisDependence:
        match instruction:
            case Instruction("root"):
                return _AxisDependence(row=True, column=True)
            case Instruction("iota", immediate=axis):
                return _AxisDependence(row=axis == 0, column=axis == 1)
            case Instruction("load", immediate=int(argument_index)):
                strides = self.kernel.arguments[argument_index].strides
                return _AxisDependence(row=strides.row != 0, column=strides.column != 0)
        operands = [self._dependences[operand] for operand in instruction.operands]
        return _AxisDependence(
            row=any(operand.row for operand in operands),
            column=any(operand.column for operand in operands),
        )

    def _emit_instruction(
        self, instruction: Instruction, index: VectorIndex, cache: ValueCache, results: _Results
    ) -> Value:
        dtype = instruction.dtype
        match instruction:
            case Instruction("root"):
                assert index.root
                return index.root
            case Instruction("constant", immediate=bytes(bits)):
                return self.vectors.splat_constant(np.frombuffer(bits, dtype)[0], dtype)
            case Instruction("iota", immediate=int(axis)):
                return self._emit_iota(axis, index)
            case Instruction("load", immediate=int(argument_index)):
                return self._emit_load(argument_index, dtype, index, cache)
            case Instruction("astype", operands=(operand,)):
                source_dtype = self.expression.instructions[operand].dtype
                return self.vectors.convert(results[operand], source_dtype, dtype)
        operands = [results[operand] for operand in instruction.operands]
        return emit_operation(self.vectors, instruction.operation, *operands)

    def _emit_iota(self, axis: int, index: VectorIndex) -> Value:
        builder = self.kernel.builder
        tile_offset: Index = 0
        if self.expression.shape[axis] == ROWS:
            tile_offset = self.kernel.load_context_field(ThreadContext.TILE_OFFSET)
        coordinate = index.row if axis == 0 else index.column
        start = self.vectors.splat_index(
            builder.add(tile_offset, coordinate.base, coordinate.offset)
        )
        if axis != self.vector_axis:
            return start
        return builder.emit_binary("add", start, self.vectors.create_lane_indices())

    def _emit_load(
        self, argument_index: int, dtype: str, index: VectorIndex, cache: ValueCache
    ) -> Value:
        kernel, vectors = self.kernel, self.vectors
        argument = kernel.arguments[argument_index]
        pointer = kernel.compute_cached_address(argument_index, index.row, index.column, cache)
        stride = argument.strides[self.vector_axis]
        if stride == 0:
            value = vectors.splat(kernel.builder.load(get_element_type(argument.dtype), pointer))
        elif stride == 1:
            value = vectors.load(argument.dtype, pointer)
        else:
            value = vectors.load_strided(argument.dtype, pointer, stride, index.mask)
        return vectors.convert(value, argument.dtype, dtype)
