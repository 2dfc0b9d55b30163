"""Kernels without arithmetic: gather, finiteness check and transpose."""

import numpy as np

from hadamard_numpy.abi import ARRAY_STRIDES_OFFSET, KernelCall, LaunchArguments, ThreadContext
from hadamard_numpy.emit.ir_builder import FunctionBuilder, Index, Value
from hadamard_numpy.emit.kernel import KernelBuilder, load_array_data
from hadamard_numpy.emit.vectors import VectorBuilder, get_element_type
from hadamard_numpy.kernel_specs import FiniteCheckSpec, GatherSpec
from hadamard_numpy.target import Target

_SOURCE, _DESTINATION = range(2)  # argument indices
# The hardware prefetcher cannot predict shuffled rows, so the gather prefetches this far ahead.
_PREFETCH_BYTES = 4096
_MAX_PREFETCH_ROWS = 16


def emit_gather(kernel: KernelBuilder, spec: GatherSpec) -> None:
    builder, vectors = kernel.builder, kernel.vectors
    column_count = spec.expression.shape[1]
    source_dtype, destination_dtype = (argument.dtype for argument in spec.arguments)
    item_size = np.dtype(source_dtype).itemsize
    prefetch_rows = max(1, min(_MAX_PREFETCH_ROWS, _PREFETCH_BYTES // (column_count * item_size)))

    tile_rows = kernel.load_context_field(ThreadContext.TILE_ROWS)
    source = SourceRows(kernel, _SOURCE)
    first_index = builder.add(
        kernel.load_context_field(ThreadContext.BATCH_OFFSET),
        kernel.load_context_field(ThreadContext.TILE_OFFSET),
    )
    with builder.emit_for(0, tile_rows) as row_loop:
        row = row_loop.index
        row_pointer = source.compute_row_address(builder.add(first_index, row))
        prefetch_pointer = source.compute_clamped_address(
            builder.add(first_index, row, prefetch_rows)
        )

        def copy_vector(column: Index, count: int | None = None) -> None:
            offset = builder.multiply(column, item_size)
            builder.prefetch(builder.offset_pointer(prefetch_pointer, offset), cache_level=2)
            vector = vectors.load(source_dtype, builder.offset_pointer(row_pointer, offset), count)
            destination = kernel.compute_address(_DESTINATION, row, column)
            vectors.store(vectors.convert(vector, source_dtype, destination_dtype), destination)

        if column_count == 1:
            vector = vectors.splat(builder.load(get_element_type(source_dtype), row_pointer))
            vector = vectors.convert(vector, source_dtype, destination_dtype)
            if destination_dtype == "bool":
                vector = builder.cast("zext", vector, vectors.get_vector_type("i8"))
            destination = kernel.compute_address(_DESTINATION, row, 0)
            element_type = get_element_type(destination_dtype)
            scalar = builder.emit_value(element_type, f"extractelement {vector}, i32 0")
            builder.store(scalar, destination)
        else:
            tail_length = column_count % vectors.lane_count
            tail_start = column_count - tail_length
            with builder.emit_for(0, tail_start, vectors.lane_count) as column_loop:
                copy_vector(column_loop.index)
            if tail_length:
                copy_vector(tail_start, tail_length)


class SourceRows:
    """Addresses the rows of the caller's array through the launch's row indices."""

    def __init__(self, kernel: KernelBuilder, argument_index: int) -> None:
        self.builder = builder = kernel.builder
        arguments = kernel.load_context_field(ThreadContext.LAUNCH_ARGUMENTS, "ptr")
        self.last_index = builder.add(builder.load_field(arguments, LaunchArguments.ROW_COUNT), -1)
        self.data = kernel.pointers[argument_index]
        array_object = kernel.load_array_object(argument_index)
        strides = builder.load("ptr", builder.offset_pointer(array_object, ARRAY_STRIDES_OFFSET))
        self.row_bytes = builder.load_field(strides, 0)
        self.row_indices = builder.load_field(arguments, LaunchArguments.ROW_INDICES, "ptr")
        self.first_row = builder.load_field(arguments, LaunchArguments.FIRST_ROW)
        row_indices_address = builder.load_field(arguments, LaunchArguments.ROW_INDICES)
        self.has_row_indices = builder.compare("ne", row_indices_address, 0)

    def compute_row_address(self, index: Index) -> Value:
        """Return the address of row `row_indices[index]`, or of row `first_row + index`."""
        builder = self.builder
        row_variable = builder.create_variable(builder.add(self.first_row, index))
        with builder.emit_if(self.has_row_indices):
            row_indices = load_array_data(builder, self.row_indices)
            builder.store(builder.load_field(row_indices, index), row_variable)
        row = builder.load("i64", row_variable)
        return builder.offset_pointer(self.data, builder.multiply(row, self.row_bytes))

    def compute_clamped_address(self, index: Index) -> Value:
        """Like `compute_row_address`, but `index` may be past the launch's last row."""
        return self.compute_row_address(self.builder.minimum(index, self.last_index))


def emit_finite_check(kernel: KernelBuilder, spec: FiniteCheckSpec) -> None:
    """Clear `LaunchArguments.IS_FINITE` if the call's byte range contains NaN or infinity."""
    builder, vectors = kernel.builder, kernel.vectors

    def shift_out_sign(floats: Value) -> Value:
        """Without the sign bit, infinity and NaN are the largest unsigned integers."""
        bits = builder.cast("bitcast", floats, vectors.integer_type)
        return builder.emit_binary("shl", bits, vectors.splat_integer(1))

    begin, end = kernel.load_call_field(KernelCall.BEGIN), kernel.load_call_field(KernelCall.END)
    zero = vectors.splat_integer(0)
    with builder.emit_for(begin, end, vectors.target.vector_bytes, [zero]) as loop:
        floats = vectors.load(spec.dtype, builder.offset_pointer(kernel.pointers[0], loop.index))
        loop.carried = [vectors.call_intrinsic("umax", loop.carried[0], shift_out_sign(floats))]
    (max_bits,) = loop.carried
    is_non_finite = vectors.compare("uge", max_bits, shift_out_sign(vectors.splat_constant(np.inf)))
    with builder.emit_if(vectors.reduce_any(is_non_finite)):
        launch_arguments = kernel.load_context_field(ThreadContext.LAUNCH_ARGUMENTS, "ptr")
        builder.store_field(launch_arguments, LaunchArguments.IS_FINITE, 0)


def emit_transpose_function(dtype: str, target: Target) -> FunctionBuilder:
    """Emit the function that packs a GEMM operand by transposing it.

    Its parameters are `source, source_stride, destination, destination_stride, block_count,
    column_count`. The source has `block_count · lane_count` rows. Strides are in bytes per row.
    """
    builder = FunctionBuilder(f"transpose_{dtype}", ["ptr", "i64", "ptr", "i64", "i64", "i64"])
    source, source_stride, destination, destination_stride, block_count, column_count = (
        builder.parameters
    )
    vectors = VectorBuilder(builder, target, dtype)
    lane_count = vectors.lane_count
    with (
        builder.emit_for(0, block_count) as block_loop,
        builder.emit_for(0, column_count, lane_count) as column_loop,
    ):
        block, column = block_loop.index, column_loop.index
        row_offset = builder.multiply(builder.multiply(block, lane_count), source_stride)
        source_offset = builder.add(row_offset, builder.multiply(column, vectors.item_size))
        source_block = builder.offset_pointer(source, source_offset)
        rows = []
        for lane in range(lane_count):
            pointer = builder.offset_pointer(source_block, builder.multiply(source_stride, lane))
            rows.append(vectors.load(dtype, pointer))
        transposed_rows = vectors.transpose(rows)
        destination_offset = builder.add(
            builder.multiply(column, destination_stride),
            builder.multiply(block, target.vector_bytes),
        )
        for lane, row in enumerate(transposed_rows):
            offset = builder.add(destination_offset, builder.multiply(destination_stride, lane))
            builder.store(row, builder.offset_pointer(destination, offset))
    return builder
