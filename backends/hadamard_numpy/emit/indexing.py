"""Kernels that index a table: gather and scatter-add. Both clamp their indices."""

from collections.abc import Iterator
from contextlib import contextmanager

from hadamard_numpy.abi import ThreadContext
from hadamard_numpy.emit.ir_builder import Index, Value
from hadamard_numpy.emit.kernel import ExpressionEmitter, KernelBuilder
from hadamard_numpy.emit.loops import emit_loop_nest
from hadamard_numpy.emit.vectors import get_element_type
from hadamard_numpy.kernel_specs import KernelSpec, ScatterAddSpec, TableGatherSpec

_PREFETCH_ROWS = 8


def emit_table_gather(kernel: KernelBuilder, spec: TableGatherSpec) -> None:
    builder, vectors = kernel.builder, kernel.vectors
    epilogue = ExpressionEmitter(kernel, spec.expression)
    strides = spec.arguments[0].strides
    # With 32-bit offsets, a vector needs one gather instruction instead of two.
    extent = (spec.expression.shape[1] + vectors.lane_count) * strides.row
    offset_type = "i32" if extent + spec.length * strides.column < 1 << 31 else "i64"
    lane_offsets = vectors.create_constant_vector(
        (lane * strides.row for lane in range(vectors.lane_count)), offset_type
    )

    def emit_body(row: Index, column: Index, mask: Value | None) -> None:
        indices = vectors.load("uint32", kernel.compute_address(1, row, column))
        indices = vectors.call_intrinsic(
            "umin", indices, vectors.splat_integer(spec.length - 1, "i32")
        )
        if offset_type == "i64":
            indices = builder.cast("zext", indices, lane_offsets.type)
        offsets = builder.emit_binary(
            "mul", indices, vectors.splat_integer(strides.column, offset_type)
        )
        offsets = builder.emit_binary("add", offsets, lane_offsets)
        table = kernel.compute_address(0, column, 0)
        epilogue.emit_vector(row, column, mask, vectors.gather(spec.dtype, table, offsets, mask))

    emit_loop_nest(epilogue, emit_body)


@contextmanager
def emit_sums(
    kernel: KernelBuilder, spec: KernelSpec, argument: int
) -> Iterator[tuple[Index, Index]]:
    """Zero this call's rows of `argument`, and yield their bounds. They then become the root."""
    vectors, epilogue = kernel.vectors, ExpressionEmitter(kernel, spec.expression)

    def clear_vector(row: Index, column: Index, mask: Value | None) -> None:
        vectors.store(
            vectors.splat_constant(0), kernel.compute_address(argument, row, column), mask
        )

    def finish_vector(row: Index, column: Index, mask: Value | None) -> None:
        sums = vectors.load(spec.dtype, kernel.compute_address(argument, row, column))
        epilogue.emit_vector(row, column, mask, sums)

    emit_loop_nest(epilogue, clear_vector)
    yield kernel.load_row_bounds(spec.expression.shape[0])
    emit_loop_nest(epilogue, finish_vector)


def emit_scatter_add(kernel: KernelBuilder, spec: ScatterAddSpec) -> None:
    """Each call owns whole rows of the result, and adds to them in the order of the batch."""
    builder, element_type = kernel.builder, get_element_type(spec.dtype)
    last_index = spec.expression.shape[1] - 1

    def add_update(argument: int, row: Index, column: Index) -> None:
        index = builder.load("i32", kernel.compute_address(argument, row, column))
        clamped_index = builder.minimum(builder.cast("zext", index, "i64"), last_index)
        update = builder.load(element_type, kernel.compute_address(argument + 1, row, column))
        pointer = kernel.compute_address(0, column, clamped_index)
        builder.store(
            builder.emit_binary("fadd", builder.load(element_type, pointer), update), pointer
        )

    with (
        emit_sums(kernel, spec, 0) as (begin, end),
        builder.emit_for(0, kernel.load_context_field(ThreadContext.TILE_ROWS)) as row_loop,
    ):
        later_row = builder.add(row_loop.index, _PREFETCH_ROWS)
        for argument in range(1, 2 * spec.pair_count + 1):  # other threads wrote most of them
            builder.prefetch(kernel.compute_address(argument, later_row, begin))
        with builder.emit_for(begin, end) as column_loop:
            for argument in range(1, 2 * spec.pair_count, 2):
                add_update(argument, row_loop.index, column_loop.index)
