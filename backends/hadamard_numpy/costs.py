"""An approximate cost model, in CPU cycles, for load balancing and for choosing a thread count."""

from hadamard.compiler.graph import ROWS
from hadamard.utils.indexing import ceil_div
from hadamard_numpy.kernel_specs import (
    TRANSCENDENTAL_OPERATIONS,
    Bfloat16GemmSpec,
    CombineSpec,
    DotSpec,
    Expression,
    GatherSpec,
    GemmSpec,
    ReductionSpec,
    ScatterAddSpec,
    SparseSpec,
    TableGatherSpec,
)
from hadamard_numpy.lowering import Task

_OPERATION_CYCLES = {
    "constant": 0,
    "root": 0,
    "divide": 3,
    "sqrt": 4,
    **dict.fromkeys(TRANSCENDENTAL_OPERATIONS, 9),
}
_DEFAULT_OPERATION_CYCLES = 0.3
_LOOP_OVERHEAD_CYCLES = 0.5
_CALL_OVERHEAD_CYCLES = 30
_INDEXED_ACCESS_CYCLES = 3


def estimate_cycles(task: Task, batch_rows: int, group_count: int, lane_count: int) -> float:
    """Estimate the cost of all of `task` on a batch of `batch_rows` rows."""
    spec = task.spec

    def count_vectors(expression: Expression) -> int:
        row_count, column_count = (
            batch_rows if length == ROWS else length for length in expression.shape
        )
        if column_count == 1:
            return ceil_div(row_count, lane_count)
        return row_count * ceil_div(column_count, lane_count)

    def estimate_expression_cycles(expression: Expression) -> float:
        operation_cycles = sum(
            _OPERATION_CYCLES.get(instruction.operation, _DEFAULT_OPERATION_CYCLES)
            for instruction in expression.instructions
        )
        cycles_per_vector = operation_cycles + len(expression.stores) + _LOOP_OVERHEAD_CYCLES
        return count_vectors(expression) * cycles_per_vector

    cycles = _CALL_OVERHEAD_CYCLES + estimate_expression_cycles(spec.expression)
    match spec:
        case Bfloat16GemmSpec():
            cycles += count_vectors(spec.expression) * (task.k_or_stride or batch_rows) / 4
        case GemmSpec() | DotSpec():
            cycles += count_vectors(spec.expression) * (task.k_or_stride or batch_rows) / 2
        case ReductionSpec():
            cycles += estimate_expression_cycles(spec.operand)
        case CombineSpec():
            cycles += count_vectors(spec.expression) * 2 * (spec.partial_count or group_count)
        case TableGatherSpec():
            cycles += count_vectors(spec.expression) * lane_count * _INDEXED_ACCESS_CYCLES
        case ScatterAddSpec():
            update_count = batch_rows * spec.expression.shape[0] * spec.pair_count
            cycles += update_count * _INDEXED_ACCESS_CYCLES
        case SparseSpec():  # about a quarter of the slots hold an entry
            vector_count = ceil_div(spec.expression.shape[1], lane_count)
            cycles += batch_rows * spec.slot_count / 4 * vector_count * _INDEXED_ACCESS_CYCLES
        case GatherSpec():
            cycles += count_vectors(spec.expression) * 2
    return cycles
