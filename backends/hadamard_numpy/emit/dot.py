"""A matmul of a few rows and a transposed weight matrix, computed as dot products along k.

The GEMM kernel would first pack the weights, which takes longer than such a small matmul.
"""

from functools import partial

from hadamard_numpy.abi import KernelCall
from hadamard_numpy.emit.ir_builder import Index, Value
from hadamard_numpy.emit.kernel import Coordinate, ExpressionEmitter, KernelBuilder, ValueCache
from hadamard_numpy.emit.operations import emit_operation
from hadamard_numpy.kernel_specs import DotSpec

_LEFT, _RIGHT = range(2)  # argument indices
_MIN_ACCUMULATORS = 8  # needed to hide the latency of an FMA


def emit_dot(kernel: KernelBuilder, spec: DotSpec) -> None:
    builder, vectors = kernel.builder, kernel.vectors
    epilogue = ExpressionEmitter(kernel, spec.expression)
    m, n = spec.expression.shape
    with builder.emit_for(0, n, vectors.lane_count) as column_loop:
        mask = vectors.create_column_mask(n, column_loop.index)
        with builder.emit_for(*kernel.load_row_bounds(m)) as row_loop:
            result = _emit_dot_products(kernel, row_loop.index, column_loop.index)
            epilogue.emit_vector(row_loop.index, column_loop.index, mask, result)


def _emit_dot_products(kernel: KernelBuilder, row: Value, column: Value) -> Value:
    """Return the vector of the matmul's result that starts at `[row, column]`."""
    builder, vectors = kernel.builder, kernel.vectors
    k = kernel.load_call_field(KernelCall.K_OR_STRIDE)
    lane_count, zero = vectors.lane_count, vectors.splat_constant(0)
    k_step = max(lane_count, _MIN_ACCUMULATORS)  # also the number of accumulators

    def emit_iteration(accumulators: list[Value], k_start: Index, is_last: bool) -> list[Value]:
        cache: ValueCache = {}
        updated_accumulators = []
        for k_offset in range(0, k_step, lane_count):
            k_index = Coordinate(k_start, k_offset)
            left_pointer = kernel.compute_cached_address(_LEFT, Coordinate(row), k_index, cache)
            left = builder.load(vectors.float_type, left_pointer)
            if is_last:  # the padding of the weights is zero, but that of a row is undefined
                remaining_k = builder.subtract(k, builder.add(k_start, k_offset))
                mask = vectors.create_prefix_mask(remaining_k)
                left = builder.select(mask, left, zero) if mask else left
            for lane in range(lane_count):
                right_pointer = kernel.compute_cached_address(
                    _RIGHT, k_index, Coordinate(column, lane), cache
                )
                right = builder.load(vectors.float_type, right_pointer)
                accumulator = accumulators[k_offset + lane]
                updated_accumulators.append(vectors.multiply_add(left, right, accumulator))
        return updated_accumulators

    last_k_start = builder.emit_index_op("and", builder.add(k, -1), -k_step)
    with builder.emit_for(0, last_k_start, k_step, [zero] * k_step) as k_loop:
        k_loop.carried = emit_iteration(k_loop.carried, k_loop.index, is_last=False)
    accumulators = emit_iteration(k_loop.carried, last_k_start, is_last=True)
    add = partial(emit_operation, vectors, "add")
    for index in range(lane_count, k_step):
        lane = index % lane_count
        accumulators[lane] = add(accumulators[lane], accumulators[index])
    return vectors.reduce_rows(accumulators[:lane_count], add)
