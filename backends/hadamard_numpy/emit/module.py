"""Assembles complete LLVM IR modules as text."""

from collections.abc import Callable, Sequence
from typing import Any

from hadamard_numpy import kernel_specs
from hadamard_numpy.emit import (
    bfloat16_gemm,
    bfloat16_packing,
    column_shift,
    data_movement,
    dot,
    gemm,
    indexing,
    loops,
    sparse,
)
from hadamard_numpy.emit.ir_builder import FunctionBuilder
from hadamard_numpy.emit.kernel import KernelBuilder
from hadamard_numpy.emit.runtime import emit_runtime_function
from hadamard_numpy.target import Target

_EMITTERS: dict[type, Callable[[KernelBuilder, Any], None]] = {
    kernel_specs.ElementwiseSpec: loops.emit_elementwise,
    kernel_specs.CombineSpec: loops.emit_combine,
    kernel_specs.ReductionSpec: loops.emit_reduction,
    kernel_specs.GemmSpec: gemm.emit_gemm,
    kernel_specs.Bfloat16GemmSpec: bfloat16_gemm.emit_bfloat16_gemm,
    kernel_specs.ColumnShiftSpec: column_shift.emit_column_shift,
    kernel_specs.DotSpec: dot.emit_dot,
    kernel_specs.TableGatherSpec: indexing.emit_table_gather,
    kernel_specs.ScatterAddSpec: indexing.emit_scatter_add,
    kernel_specs.SparseGatherSpec: sparse.emit_sparse_gather,
    kernel_specs.SparseScatterSpec: sparse.emit_sparse_scatter,
    kernel_specs.GatherSpec: data_movement.emit_gather,
    kernel_specs.FiniteCheckSpec: data_movement.emit_finite_check,
}


def list_runtime_helpers(target: Target) -> list[str]:
    """Return the names of the runtime module's functions that kernels call."""
    packings = bfloat16_packing.PACKINGS if target.bfloat16_instruction else ()
    return ["transpose_float32", "transpose_float64", *(item.function_name for item in packings)]


def kernel_module(kernels: dict[str, kernel_specs.KernelSpec], target: Target) -> str:
    """Return a module with one function for each spec in `kernels`, named by its key."""
    functions = []
    for name, spec in kernels.items():
        kernel = KernelBuilder(name, spec, target)
        _EMITTERS[type(spec)](kernel, spec)
        functions.append(kernel.builder)
    return _format_module(functions, target)


def emit_runtime_module(target: Target) -> str:
    """Return the module that defines `run` and the functions of `list_runtime_helpers`."""
    functions = [emit_runtime_function(target)]
    for dtype in ("float32", "float64"):
        functions.append(data_movement.emit_transpose_function(dtype, target))
    if target.bfloat16_instruction:
        for packing in bfloat16_packing.PACKINGS:
            functions.append(bfloat16_packing.emit_packing_function(packing, target))
    return _format_module(functions, target)


def _format_module(functions: Sequence[FunctionBuilder], target: Target) -> str:
    declarations: set[str] = set()
    for function in functions:
        declarations |= function.declarations
    bits = 8 * target.vector_bytes
    attributes = f'nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    lines = [
        f'target triple = "{target.triple}"',
        *sorted(declarations),
        *map(str, functions),
        f"attributes #0 = {{ {attributes} }}",
    ]
    return "\n".join(lines)
