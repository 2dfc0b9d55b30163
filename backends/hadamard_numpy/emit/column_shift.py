"""A matmul with a shifted identity matrix, which is how the compiler slices and joins columns."""

from hadamard_numpy.emit.ir_builder import Index, Value
from hadamard_numpy.emit.kernel import ExpressionEmitter, KernelBuilder
from hadamard_numpy.emit.loops import emit_loop_nest
from hadamard_numpy.kernel_specs import ColumnShiftSpec


def emit_column_shift(kernel: KernelBuilder, spec: ColumnShiftSpec) -> None:
    builder, vectors = kernel.builder, kernel.vectors
    epilogue = ExpressionEmitter(kernel, spec.expression)

    def emit_body(row: Index, column: Index, mask: Value | None) -> None:
        start = builder.add(column, -spec.shift)
        columns = builder.emit_binary(
            "add", vectors.splat_index(start), vectors.create_lane_indices()
        )
        is_in_bounds = vectors.compare("ult", columns, vectors.splat_integer(spec.length, "i32"))
        root = vectors.load_masked(kernel.compute_address(0, row, start), is_in_bounds)
        epilogue.emit_vector(row, column, mask, root)

    emit_loop_nest(epilogue, emit_body)
