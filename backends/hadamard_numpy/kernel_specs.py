"""Address-free kernel descriptions: operations, shapes and strides.

Layers of the same shape have equal specs, and therefore share one compiled function. A kernel
receives the addresses of its arguments at each call.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from hadamard.compiler.graph import Shape2D

TRANSCENDENTAL_OPERATIONS = frozenset({"cos", "exp", "expm1", "log", "log1p", "sin", "tanh"})


class Strides(NamedTuple):
    """Strides in elements. A broadcast axis has stride 0."""

    row: int
    column: int


class KernelArgument(NamedTuple):
    """An array that a kernel reads or writes."""

    dtype: str
    strides: Strides
    # Kernels may overwrite the row padding of "scratch", and must keep that of "state" zero. The
    # other kinds are the caller's arrays, which have no padding.
    kind: Literal["scratch", "state", "rows", "totals", "data"] = "scratch"


class Instruction(NamedTuple):
    """One vector operation, in SSA form."""

    # An elementwise operation of the compiler, or constant, iota, load, multiply_add,
    # multiply_subtract or root (the result of the kernel's matmul or reduction).
    operation: str
    dtype: str
    operands: tuple[int, ...] = ()  # indices of earlier instructions
    immediate: int | bytes = 0  # a constant's bits, an iota's axis or a load's argument index


class Store(NamedTuple):
    """Writes the result of an instruction to a kernel argument."""

    instruction_index: int
    argument_index: int


class Expression(NamedTuple):
    """Instructions that are evaluated, and stores that are made, at every element of `shape`."""

    shape: Shape2D
    instructions: tuple[Instruction, ...]
    stores: tuple[Store, ...] = ()


@dataclass(frozen=True)
class KernelSpec:
    dtype: str
    arguments: tuple[KernelArgument, ...]
    expression: Expression  # the epilogue, if the kernel has a root


@dataclass(frozen=True)
class ElementwiseSpec(KernelSpec):
    """Evaluates an expression that has no root."""


@dataclass(frozen=True)
class CombineSpec(KernelSpec):
    """The root reduces partial results in order. Argument 0 is the first of them."""

    operation: str
    partial_count: int  # 0 means the group count of the current batch


@dataclass(frozen=True)
class ReductionSpec(KernelSpec):
    """The root reduces the last instruction of `operand` along `axis`."""

    operation: str
    axis: int
    operand: Expression
    accumulate: bool  # add to the group's partial result, which is the last argument


@dataclass(frozen=True)
class GemmSpec(KernelSpec):
    """The root is argument 0 (m × k) times argument 1 (k × n). Argument 2 is the packing buffer."""

    accumulate: bool  # add to the group's partial result, which is the last argument
    small_m: int = 0  # the typical m of one call if it fits in one register tile, otherwise 0
    rows_outermost: bool = False  # whether the outer loop is over row blocks, not column panels
    use_prefetch: bool = False  # set if the operands exceed the L2 cache, or have long rows
    packed_left_stride: int = 0  # the row stride of the packed left operand, or 0 if not packed
    # If positive, the left operand is a transposed batch of at most this many rows, and argument 3
    # is the caller's array that it was gathered from. The kernel prefetches the next batch.
    prefetched_rows: int = 0


@dataclass(frozen=True)
class Bfloat16GemmSpec(GemmSpec):
    """Rounds both operands to bfloat16. `packed_left_stride` counts pairs of elements."""

    block_rows: int = 0  # rows of the left operand that are packed together


@dataclass(frozen=True)
class ColumnShiftSpec(KernelSpec):
    """Column j of the root is column `j - shift` of argument 0, or 0 if that is out of bounds."""

    shift: int
    length: int  # the number of columns of argument 0


@dataclass(frozen=True)
class DotSpec(KernelSpec):
    """The root is a matmul with small m, where both operands are contiguous along k."""


@dataclass(frozen=True)
class TableGatherSpec(KernelSpec):
    """The root is a `Gather` from argument 0, whose rows have `length` elements, by argument 1."""

    length: int


@dataclass(frozen=True)
class ScatterAddSpec(KernelSpec):
    """The root is a `ScatterAdd`, summed in argument 0. Its pairs of operands follow."""

    pair_count: int


@dataclass(frozen=True)
class SparseSpec(KernelSpec):
    """The arguments are a sparse batch's indices and values, the other operand, and the sums."""

    slot_count: int
    length: int  # the number of columns of the sparse batch


@dataclass(frozen=True)
class SparseGatherSpec(SparseSpec):
    """The root is a `SparseGather`."""


@dataclass(frozen=True)
class SparseScatterSpec(SparseSpec):
    """The root is a `SparseScatter`."""


@dataclass(frozen=True)
class GatherSpec(KernelSpec):
    """Copies the tile's rows from argument 0, the caller's data, to argument 1."""


@dataclass(frozen=True)
class FiniteCheckSpec(KernelSpec):
    """Searches a byte range of argument 0 for NaN and infinity."""
