"""Products with a sparse batch. Arguments 0 and 1 are its indices and its values."""

from collections.abc import Iterator
from contextlib import contextmanager

from hadamard_numpy.abi import ThreadContext
from hadamard_numpy.emit.indexing import emit_sums
from hadamard_numpy.emit.ir_builder import Index, Value
from hadamard_numpy.emit.kernel import KernelBuilder
from hadamard_numpy.emit.vectors import get_element_type
from hadamard_numpy.kernel_specs import SparseGatherSpec, SparseScatterSpec, SparseSpec

_INDICES, _VALUES, _DENSE_OPERAND, _SUMS = range(4)  # argument indices


def emit_sparse_gather(kernel: KernelBuilder, spec: SparseGatherSpec) -> None:
    with (
        emit_sums(kernel, spec, _SUMS) as (begin, end),
        kernel.builder.emit_for(begin, end) as row_loop,
        _emit_entry_loop(kernel, spec, row_loop.index, 0, spec.length) as (index, value),
    ):
        _add_scaled_row(kernel, spec, value, source_row=index, target_row=row_loop.index)


def emit_sparse_scatter(kernel: KernelBuilder, spec: SparseScatterSpec) -> None:
    """Each call owns whole rows of the result, and adds to them in the order of the batch."""
    with (
        emit_sums(kernel, spec, _SUMS) as (begin, end),
        kernel.builder.emit_for(0, kernel.load_context_field(ThreadContext.TILE_ROWS)) as row_loop,
        _emit_entry_loop(kernel, spec, row_loop.index, begin, end) as (index, value),
    ):
        _add_scaled_row(kernel, spec, value, source_row=row_loop.index, target_row=index)


@contextmanager
def _emit_entry_loop(
    kernel: KernelBuilder, spec: SparseSpec, row: Index, begin: Index, end: Index
) -> Iterator[tuple[Value, Value]]:
    """Loop over the entries of `row` whose index is in `begin:end`. Yield the index and value."""
    builder = kernel.builder
    with builder.emit_block() as row_end, builder.emit_for(0, spec.slot_count) as slot_loop:
        index = builder.load("i32", kernel.compute_address(_INDICES, row, slot_loop.index))
        index = builder.cast("zext", index, "i64")
        builder.emit_branch(row_end, builder.compare("sge", index, end))
        with builder.emit_if(builder.compare("sge", index, begin)):
            pointer = kernel.compute_address(_VALUES, row, slot_loop.index)
            yield index, builder.load(get_element_type(spec.dtype), pointer)


def _add_scaled_row(
    kernel: KernelBuilder, spec: SparseSpec, factor: Value, *, source_row: Index, target_row: Index
) -> None:
    builder, vectors, width = kernel.builder, kernel.vectors, spec.expression.shape[1]
    is_vectorized = kernel.arguments[_DENSE_OPERAND].strides.column == 1
    # A whole vector may extend into a row's padding. A single column has no padding.
    with builder.emit_for(0, width, vectors.lane_count if is_vectorized else 1) as column_loop:
        source = kernel.compute_address(_DENSE_OPERAND, source_row, column_loop.index)
        target = kernel.compute_address(_SUMS, target_row, column_loop.index)
        scale = vectors.splat(factor) if is_vectorized else factor
        product = builder.emit_binary("fmul", scale, builder.load(scale.type, source))
        builder.store(
            builder.emit_binary("fadd", builder.load(scale.type, target), product), target
        )
