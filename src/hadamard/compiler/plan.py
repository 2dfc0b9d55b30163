"""Fuses a graph's nodes into kernels, and schedules the kernels in stages.

A kernel has at most one root, such as a `MatMul`, followed by elementwise operations.
A stage is a sequence of kernels that needs no barrier. There are three kinds of kernel:

- `rows` kernels compute one output row for each row of the batch. They run in order, and the rows
  can be partitioned among workers in any way.
- `parallel` kernels reduce over the batch, or process a matrix of static shape. They read nothing
  that their stage writes, so they can be partitioned in any way and run in any order.
- `serial` kernels process vectors and scalars. They run in order, on one worker.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Literal, NamedTuple

from hadamard.compiler.graph import (
    ROWS,
    AnyGather,
    AnyScatter,
    Constant,
    ElementwiseOp,
    Graph,
    Input,
    Iota,
    MatMul,
    Node,
    Output,
    Root,
    Shape2D,
    Transpose,
    get_base_node,
    is_matrix,
)
from hadamard.compiler.linearize import linearize

type KernelKind = Literal["rows", "parallel", "serial"]


@dataclass(eq=False)
class Kernel:
    """A set of fused nodes, which one loop nest computes."""

    kind: KernelKind
    shape: Shape2D
    stage: int
    index: int  # the execution order within a stage
    root: Root | None = None
    # The root, and the elementwise nodes of `shape` that are computed once, in topological order.
    results: list[Node] = field(default_factory=list)
    # The results that other kernels read, and that therefore need memory.
    live_out: list[Node] = field(default_factory=list)
    # A state output may alias its input, so an element's loads must precede its stores.
    outputs: list[Output] = field(default_factory=list)
    # Inputs, transposes and other kernels' results. Every other operand is inlined at each use.
    reads: list[Node] = field(default_factory=list)

    @property
    def reduces_batch(self) -> bool:
        """Whether the root is a matmul or a reduction over the batch axis, which can be split."""
        if self.kind != "parallel" or self.root is None or isinstance(self.root, AnyScatter):
            return False
        return any(ROWS in operand.shape for operand in self.root.operands)


@dataclass(frozen=True)
class Plan:
    """The kernels of `graph`, in stages. `str(plan)` lists them, one on each line."""

    graph: Graph
    stages: tuple[tuple[Kernel, ...], ...]

    def __str__(self) -> str:
        labels = {node: f"%{index}" for index, node in enumerate(self.graph.nodes)}

        def format_nodes(nodes: list[Node]) -> str:
            return " ".join(labels[node] for node in nodes) or "nothing"

        lines = []
        for kernel in chain.from_iterable(self.stages):
            lines.append(
                f"stage {kernel.stage}, {kernel.kind}: reads {format_nodes(kernel.reads)}; "
                f"computes {format_nodes(kernel.results)}; "
                f"writes {format_nodes([*kernel.live_out, *kernel.outputs])}"
            )
        return "\n".join(lines)


def make_plan(graph: Graph) -> Plan:
    """Fuse the nodes of a graph into kernels, and schedule the kernels in stages.

    Parameters
    ----------
    graph : Graph
        The return value of `trace`.

    Returns
    -------
    Plan
        `plan.stages` has a tuple of kernels for each stage, in execution order. A backend needs a
        barrier between stages, and none within a stage.

    Examples
    --------
    Centering a batch takes two stages, because every row depends on a reduction over all rows:

    >>> from hadamard.compiler import trace
    >>> from hadamard.program import Field, Outputs, Program
    >>> def center(xp, state, batch, scalars):
    ...     return Outputs(rows={"y": batch["x"] - xp.mean(batch["x"], axis=0)})
    >>> batch, scalars = (Field("x", (4,), "float32"),), (Field("rows", (), "float32"),)
    >>> print(make_plan(trace(Program(center, "float32", (), batch, scalars, capacity=8))))
    stage 0, parallel: reads %0 %1; computes %2 %3; writes %3
    stage 1, rows: reads %0 %3; computes %4; writes %5
    """
    results = _find_results(graph)
    fusion = _FusionPass(results)
    for node in graph.nodes:
        if node in results:
            fusion.assign_kernel(node)
    for output in graph.outputs:
        fusion.assign_output_kernel(output)

    loaded_nodes: set[Node] = set()
    for kernel in fusion.kernels:
        loaded_nodes.update(map(get_base_node, kernel.reads))
    stages: defaultdict[int, list[Kernel]] = defaultdict(list)
    for kernel in fusion.kernels:
        kernel.live_out = [node for node in kernel.results if node in loaded_nodes]
        stages[kernel.stage].append(kernel)
    return Plan(graph, tuple(tuple(stages[stage]) for stage in sorted(stages)))


def _find_rematerialized(graph: Graph) -> set[Node]:
    """Return the nodes that cost less to recompute at every use than to store."""
    rematerialized: set[Node] = set()
    for node in graph.nodes:
        match node:
            case Constant() | Iota() | Input(role="scalars"):
                rematerialized.add(node)
            case ElementwiseOp() if ROWS not in node.shape and not is_matrix(node):
                if rematerialized.issuperset(node.operands):
                    rematerialized.add(node)
    return rematerialized


def _find_results(graph: Graph) -> set[Node]:
    """Return the nodes that are computed once. Other elementwise nodes are inlined at each use."""
    rematerialized = _find_rematerialized(graph)
    results: set[Node] = set()
    # The results that use each node, directly or through inlined nodes.
    consumers: defaultdict[Node, set[Node]] = defaultdict(set)
    for node in reversed(graph.nodes):
        is_elementwise = isinstance(node, ElementwiseOp)
        is_shared = is_elementwise and node not in rematerialized and len(consumers[node]) > 1
        if isinstance(node, Root) or is_shared:
            results.add(node)
        reads_from_memory = isinstance(node, MatMul | AnyGather | AnyScatter | Transpose | Output)
        for operand in node.operands:
            is_broadcast = is_elementwise and operand.shape != node.shape
            must_materialize = reads_from_memory or (is_broadcast and operand not in rematerialized)
            if must_materialize and isinstance(operand, ElementwiseOp | Iota):
                results.add(operand)
            consumers[operand] |= {node} if node in results else consumers[node]
    return results


class _StateRead(NamedTuple):
    """A kernel's read of a state entry."""

    kernel: Kernel
    is_elementwise: bool  # if True, `kernel` can overwrite each element after reading it


class _FusionPass:
    def __init__(self, results: set[Node]) -> None:
        self.results = results
        self.kernels: list[Kernel] = []
        self.producer_kernels: dict[Node, Kernel] = {}
        self.state_reads: defaultdict[str, list[_StateRead]] = defaultdict(list)

    def assign_kernel(self, node: Node) -> None:
        """Fuse `node` into the last kernel that it depends on if possible, or create a kernel."""
        reads = self._find_reads(node)
        producers = [
            self.producer_kernels[base_node]
            for base_node in map(get_base_node, reads)
            if base_node in self.producer_kernels
        ]
        last_producer = max(producers, key=attrgetter("stage", "index"), default=None)
        if last_producer and self._can_fuse(node, reads, last_producer, producers):
            kernel = last_producer
        else:
            kind = _get_kernel_kind(node)
            stage = max((_get_earliest_stage(producer, kind) for producer in producers), default=0)
            kernel = self._create_kernel(kind, node.shape, stage)
            kernel.root = node if isinstance(node, Root) else None
        kernel.results.append(node)
        self.producer_kernels[node] = kernel
        for read in reads:
            if self.producer_kernels.get(read) is not kernel and read not in kernel.reads:
                kernel.reads.append(read)
            base_node = get_base_node(read)
            if isinstance(base_node, Input) and base_node.role == "state":
                is_elementwise = base_node is read and node is not kernel.root
                self.state_reads[base_node.name].append(_StateRead(kernel, is_elementwise))

    def assign_output_kernel(self, output: Output) -> None:
        """Write `output` in its producer kernel, or later to avoid a write-after-read hazard."""
        (value,) = output.operands
        kernel = self.producer_kernels[value]
        stage = 0
        if output.role == "state":
            for read in self.state_reads[output.name]:
                if read.kernel is not kernel or not read.is_elementwise:
                    stage = max(stage, read.kernel.stage + 1)
        if stage > kernel.stage:
            kernel = self._create_kernel(_get_kernel_kind(output), output.shape, stage)
            kernel.reads.append(value)
        kernel.outputs.append(output)

    def _create_kernel(self, kind: KernelKind, shape: Shape2D, stage: int) -> Kernel:
        self.kernels.append(Kernel(kind, shape, stage, len(self.kernels)))
        return self.kernels[-1]

    def _can_fuse(
        self, node: Node, reads: list[Node], kernel: Kernel, producers: list[Kernel]
    ) -> bool:
        if not isinstance(node, ElementwiseOp) or node.shape != kernel.shape:
            return False
        for read in reads:
            producer = self.producer_kernels.get(get_base_node(read))
            if isinstance(read, Transpose) and producer is kernel:
                return False
        return all(
            producer is kernel or _get_earliest_stage(producer, kernel.kind) <= kernel.stage
            for producer in producers
        )

    def _find_reads(self, node: Node) -> list[Node]:
        """Return the inputs, transposes and results that `node` and its inlined operands read."""

        def is_read(operand: Node) -> bool:
            return operand in self.results or isinstance(operand, Input | Transpose)

        return list(filter(is_read, linearize(node.operands, is_leaf=is_read)))


def _get_kernel_kind(node: Node) -> KernelKind:
    if node.shape[0] == ROWS:
        return "rows"
    is_large = any(is_matrix(array) or ROWS in array.shape for array in (node, *node.operands))
    return "parallel" if is_large else "serial"


def _get_earliest_stage(producer: Kernel, kind: KernelKind) -> int:
    """Return the first stage in which a kernel of `kind` may read the results of `producer`."""
    runs_in_order = producer.kind == kind and kind != "parallel"
    return producer.stage if runs_in_order else producer.stage + 1
