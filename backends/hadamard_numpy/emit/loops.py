"""Single-pass kernels: elementwise loops, reductions, and combination of partial results."""

from collections.abc import Callable
from functools import partial

from hadamard.compiler.graph import ROWS
from hadamard.compiler.operations import REDUCTION_IDENTITIES
from hadamard.utils.indexing import ceil_div
from hadamard_numpy.abi import KernelCall, ThreadContext
from hadamard_numpy.emit.ir_builder import Index, Value
from hadamard_numpy.emit.kernel import Coordinate, ExpressionEmitter, KernelBuilder, VectorIndex
from hadamard_numpy.emit.operations import emit_operation
from hadamard_numpy.kernel_specs import CombineSpec, ElementwiseSpec, ReductionSpec

_ACCUMULATOR_COUNT = 4  # enough to hide the latency of an addition

# Emits the code for one vector, given its row, its first column and the mask of its valid lanes.
type LoopBody = Callable[[Index, Index, Value | None], object]


def emit_elementwise(kernel: KernelBuilder, spec: ElementwiseSpec) -> None:
    emitter = ExpressionEmitter(kernel, spec.expression)
    row_count, column_count = spec.expression.shape
    block_rows = min(emitter.choose_interleaved_rows(1), _ACCUMULATOR_COUNT)
    if block_rows == 1 or 1 in (row_count, column_count):
        emit_loop_nest(emitter, emitter.emit_vector)
        return
    builder, vectors = kernel.builder, kernel.vectors
    begin, end = kernel.load_row_bounds(row_count)
    with builder.emit_for(begin, end, block_rows) as row_loop:
        rows = kernel.list_clamped_rows(row_loop.index, block_rows, end)
        with builder.emit_for(0, column_count, vectors.lane_count) as column_loop:
            column = Coordinate(column_loop.index)
            mask = vectors.create_column_mask(column_count, column_loop.index)
            emitter.emit_vectors([VectorIndex(Coordinate(row), column, mask) for row in rows], {})


def emit_combine(kernel: KernelBuilder, spec: CombineSpec) -> None:
    builder, vectors = kernel.builder, kernel.vectors
    epilogue = ExpressionEmitter(kernel, spec.expression)
    stride = kernel.load_call_field(KernelCall.K_OR_STRIDE)
    partial_count = spec.partial_count or kernel.load_context_field(ThreadContext.GROUP_COUNT)
    end_offset = builder.multiply(partial_count, stride)

    def emit_body(row: Index, column: Index, mask: Value | None) -> None:
        pointer = kernel.compute_address(0, row, column)
        first_partial = vectors.load(spec.dtype, pointer)
        with builder.emit_for(stride, end_offset, stride, [first_partial]) as loop:
            next_partial = vectors.load(spec.dtype, builder.offset_pointer(pointer, loop.index))
            loop.carried = [emit_operation(vectors, spec.operation, loop.carried[0], next_partial)]
        epilogue.emit_vector(row, column, mask, loop.carried[0])

    emit_loop_nest(epilogue, emit_body)


def emit_reduction(kernel: KernelBuilder, spec: ReductionSpec) -> None:
    emitter = _ReductionEmitter(kernel, spec)
    if spec.axis == 1:
        emitter.reduce_each_row()
    elif spec.operand.shape[1] == 1:
        emitter.reduce_single_column()
    else:
        emitter.reduce_each_column()


def emit_loop_nest(emitter: ExpressionEmitter, emit_body: LoopBody) -> None:
    """Emit loops over the vectors of `emitter.expression` in this call's range of rows."""
    builder, vectors = emitter.kernel.builder, emitter.vectors
    row_count, column_count = emitter.expression.shape
    begin, end = emitter.kernel.load_row_bounds(row_count)
    row_step = vectors.lane_count if emitter.vector_axis == 0 else 1
    with builder.emit_for(begin, end, row_step) as row_loop:
        row = row_loop.index
        if emitter.vector_axis == 0:
            emit_body(row, 0, vectors.create_prefix_mask(builder.subtract(end, row)))
        elif column_count <= vectors.lane_count:
            emit_body(row, 0, vectors.create_prefix_mask(column_count))
        else:
            with builder.emit_for(0, column_count, vectors.lane_count) as column_loop:
                mask = vectors.create_column_mask(column_count, column_loop.index)
                emit_body(row, column_loop.index, mask)


class _ReductionEmitter:
    def __init__(self, kernel: KernelBuilder, spec: ReductionSpec) -> None:
        self.kernel = kernel
        self.spec = spec
        self.builder = kernel.builder
        self.vectors = kernel.vectors
        self.vector_bytes = kernel.vectors.target.vector_bytes
        self.operand = ExpressionEmitter(kernel, spec.operand)
        self.epilogue = ExpressionEmitter(kernel, spec.expression)
        self.identity = self.vectors.splat_constant(REDUCTION_IDENTITIES[spec.operation])
        self.combine = partial(emit_operation, self.vectors, spec.operation)
        self.row_count, self.column_count = spec.operand.shape

    def reduce_each_row(self) -> None:
        """Reduce each row to one vector, then reduce `lane_count` of those vectors at once."""
        builder, vectors, lane_count = self.builder, self.vectors, self.vectors.lane_count
        buffer = builder.allocate_stack(lane_count * self.vector_bytes)
        pointers = [
            builder.offset_pointer(buffer, lane * self.vector_bytes) for lane in range(lane_count)
        ]
        for pointer in pointers:
            builder.store(self.identity, pointer)
        begin, end = self.kernel.load_row_bounds(self.row_count)
        with builder.emit_for(begin, end, lane_count) as block_loop:
            first_row = block_loop.index
            block_rows = builder.minimum(builder.subtract(end, first_row), lane_count)
            with builder.emit_for(0, block_rows) as row_loop:
                row_vector = self._reduce_row_to_vector(builder.add(first_row, row_loop.index))
                offset = builder.multiply(row_loop.index, self.vector_bytes)
                builder.store(row_vector, builder.offset_pointer(buffer, offset))
            row_vectors = [builder.load(vectors.float_type, pointer) for pointer in pointers]
            result = vectors.reduce_rows(row_vectors, self.combine)
            self.epilogue.emit_vector(first_row, 0, vectors.create_prefix_mask(block_rows), result)

    def reduce_single_column(self) -> None:
        builder, vectors = self.builder, self.vectors
        row_count = self._load_row_count()
        with builder.emit_for(0, row_count, vectors.lane_count, [self.identity]) as row_loop:
            mask = vectors.create_prefix_mask(builder.subtract(row_count, row_loop.index))
            value = self._emit_masked_operand(row_loop.index, 0, mask)
            row_loop.carried = [self.combine(row_loop.carried[0], value)]
        result = vectors.reduce_lanes(row_loop.carried[0], self.combine)
        self._emit_column_epilogue(0, vectors.create_prefix_mask(1), result)

    def reduce_each_column(self) -> None:
        """Reduce along axis 0, in panels that are `_ACCUMULATOR_COUNT` vectors wide."""
        lane_count = self.vectors.lane_count
        buffer = self.builder.allocate_stack(_ACCUMULATOR_COUNT * self.vector_bytes)
        vector_count = ceil_div(self.column_count, lane_count)
        full_panels, tail_vectors = divmod(vector_count, _ACCUMULATOR_COUNT)
        panel_width = _ACCUMULATOR_COUNT * lane_count
        tail_start = full_panels * panel_width
        if full_panels:
            with self.builder.emit_for(0, tail_start, panel_width) as panel_loop:
                self._reduce_panel(panel_loop.index, _ACCUMULATOR_COUNT, buffer)
        if tail_vectors:
            self._reduce_panel(tail_start, tail_vectors, buffer)

    def _reduce_panel(self, first_column: Index, vector_count: int, buffer: Value) -> None:
        """The accumulators are spilled to `buffer`, so that the epilogue need not be unrolled."""
        builder, vectors, lane_count = self.builder, self.vectors, self.vectors.lane_count
        columns = [builder.add(first_column, index * lane_count) for index in range(vector_count)]
        masks = [vectors.create_column_mask(self.column_count, column) for column in columns]
        identities = [self.identity] * vector_count
        with builder.emit_for(0, self._load_row_count(), 1, identities) as row_loop:
            row_loop.carried = [
                self.combine(accumulator, self.operand.emit_vector(row_loop.index, column, mask))
                for accumulator, column, mask in zip(row_loop.carried, columns, masks, strict=True)
            ]
        for index, accumulator in enumerate(row_loop.carried):
            builder.store(accumulator, builder.offset_pointer(buffer, index * self.vector_bytes))
        with builder.emit_for(0, vector_count * lane_count, lane_count) as column_loop:
            offset = builder.multiply(column_loop.index, vectors.item_size)
            pointer = builder.offset_pointer(buffer, offset)
            column = builder.add(first_column, column_loop.index)
            mask = vectors.create_column_mask(self.column_count, column)
            self._emit_column_epilogue(column, mask, builder.load(vectors.float_type, pointer))

    def _reduce_row_to_vector(self, row: Index) -> Value:
        vectors, column_count = self.vectors, self.column_count
        if column_count <= vectors.lane_count:
            return self._emit_masked_operand(row, 0, vectors.create_prefix_mask(column_count))
        with self.builder.emit_for(0, column_count, vectors.lane_count, [self.identity]) as loop:
            mask = vectors.create_column_mask(column_count, loop.index)
            value = self._emit_masked_operand(row, loop.index, mask)
            loop.carried = [self.combine(loop.carried[0], value)]
        return loop.carried[0]

    def _emit_masked_operand(self, row: Index, column: Index, mask: Value | None) -> Value:
        """Evaluate the operand, with the reduction's identity in the lanes outside `mask`."""
        value = self.operand.emit_vector(row, column, mask)
        return self.builder.select(mask, value, self.identity) if mask else value

    def _load_row_count(self) -> Index:
        if self.row_count == ROWS:
            return self.kernel.load_context_field(ThreadContext.TILE_ROWS)
        return self.row_count

    def _emit_column_epilogue(self, column: Index, mask: Value | None, result: Value) -> None:
        if self.spec.accumulate:
            result = self.combine(result, self._load_partial_result(column))
        self.epilogue.emit_vector(0, column, mask, result)

    def _load_partial_result(self, column: Index) -> Value:
        """Return the result of the group's earlier tiles, or the identity in its first tile."""
        builder, kernel = self.builder, self.kernel
        pointer = kernel.compute_address(len(kernel.arguments) - 1, 0, column)
        accumulate = builder.compare("ne", kernel.load_context_field(ThreadContext.ACCUMULATE), 0)
        return builder.select(accumulate, builder.load(self.identity.type, pointer), self.identity)
