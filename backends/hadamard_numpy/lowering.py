"""Lowers a plan to phases of tasks. A task is a kernel spec with the buffers of its arguments."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from hadamard.compiler.graph import (
    ROWS,
    Gather,
    Input,
    MatMul,
    Node,
    Reduction,
    ScatterAdd,
    SparseGather,
    SparseScatter,
    get_base_node,
)
from hadamard.compiler.plan import Kernel, Plan
from hadamard_numpy.abi import ThreadContext
from hadamard_numpy.buffer_assignment import BufferAssignment, BufferRef
from hadamard_numpy.expressions import ExpressionBuilder
from hadamard_numpy.kernel_specs import (
    CombineSpec,
    ElementwiseSpec,
    Expression,
    FiniteCheckSpec,
    GatherSpec,
    KernelArgument,
    KernelSpec,
    ReductionSpec,
    ScatterAddSpec,
    SparseGatherSpec,
    SparseScatterSpec,
    SparseSpec,
    Strides,
    TableGatherSpec,
)
from hadamard_numpy.matmul_selection import MatMulSelection
from hadamard_numpy.strategy import choose_strategy, find_root_reads, is_weight_gradient

_SPLIT_FEATURES_STAGE = -1  # the partial matmuls over feature ranges precede the plan's stages
_MAX_PREFETCHED_ELEMENTS = 1 << 15  # of a batch; a larger one would evict the weights from cache


@dataclass(frozen=True)
class Task:
    spec: KernelSpec
    buffers: tuple[BufferRef, ...]
    # See `abi.KernelCall`. The command buffer supplies the stride between groups' partial results.
    k_or_stride: int = 0


@dataclass
class Phase:
    """The tasks that run between two barriers."""

    # Each tile of rows runs through each pipeline in order. Pipelines may run concurrently.
    pipelines: list[list[Task]] = field(default_factory=list)
    is_grouped: bool = False  # whether a pipeline accumulates partial sums for each group of rows
    parallel: list[Task] = field(default_factory=list)
    # The weight gradient of `Strategy.split_k_features`, as one task for each feature range.
    feature_aligned: list[Task] = field(default_factory=list)
    serial: list[Task] = field(default_factory=list)


class _Use(NamedTuple):
    """One kernel's read of a node that has a batch axis."""

    node: Node
    stage: int  # the last stage whose pipeline can produce the node
    is_in_pipeline: bool


class Lowering:
    def __init__(self, plan: Plan, data_dtypes: tuple[str, ...], allows_bfloat16: bool) -> None:
        """`data_dtypes` are those of the caller's arrays, one for each field of the batch."""
        self.data_dtypes = data_dtypes
        self.allows_bfloat16 = allows_bfloat16
        self.program = plan.graph.program
        self.dtype = self.program.dtype
        self.strategy = choose_strategy(plan)
        self.kernels = list(chain.from_iterable(plan.stages))

        uses = self._find_uses()
        gather_stages = _find_gather_stages(uses)
        live_out = self._find_live_out(uses, gather_stages)
        self.buffers = BufferAssignment(plan.graph, self.strategy.tile_rows, live_out)
        self.packing_buffer = self._allocate_packing_buffer()

        self._feature_buffers = self._allocate_feature_buffers()

        self._phases: defaultdict[int, Phase] = defaultdict(Phase)
        for node, stage in gather_stages.items():
            if not self._is_split_input(node):
                self._append_to_pipeline(
                    stage,
                    self._create_gather(node, range(node.shape[1]), self.buffers.get_buffer(node)),
                )
        for kernel in self.kernels:
            self._lower_kernel(kernel)
        self.phases = [self._phases[stage] for stage in sorted(self._phases)]
        self.finite_check = self._create_finite_check()

    def iter_tasks(self) -> Iterator[Task]:
        """Yield the tasks of one step, without `finite_check`, and a split weight gradient once."""
        for phase in self.phases:
            weight_gradient = phase.feature_aligned[:1]
            yield from chain(*phase.pipelines, phase.parallel, weight_gradient, phase.serial)

    def _find_uses(self) -> list[_Use]:
        uses = []
        for kernel in self.kernels:
            is_row_kernel = kernel.kind == "rows"
            stage = kernel.stage if is_row_kernel else kernel.stage - 1
            # The root of such a kernel moves into the pipeline of the previous stage.
            hoisted_reads = find_root_reads(kernel) if kernel in self.strategy.split_k_batch else []
            for node in kernel.reads:
                if ROWS in node.shape:
                    is_in_pipeline = is_row_kernel or node in hoisted_reads
                    uses.append(_Use(get_base_node(node), stage, is_in_pipeline))
        return uses

    def _find_live_out(self, uses: list[_Use], gather_stages: dict[Node, int]) -> set[Node]:
        """Return the nodes with a batch axis that are read outside their producer's pipeline."""
        producer_stages = dict(gather_stages)
        for kernel in self.kernels:
            producer_stages.update(dict.fromkeys(kernel.results, kernel.stage))
        live_out = set()
        for use in uses:
            if not use.is_in_pipeline or use.stage != producer_stages[use.node]:
                live_out.add(use.node)
        return live_out

    def _allocate_packing_buffer(self) -> BufferRef:
        sizes = [
            self._select_matmul(kernel).packing_bytes
            for kernel in self.kernels
            if isinstance(kernel.root, MatMul)
        ]
        offset = self.buffers.arenas[ThreadContext.PRIVATE].allocate(max(sizes, default=0))
        return BufferRef(KernelArgument(self.dtype, Strides(0, 0)), ThreadContext.PRIVATE, offset)

    def _allocate_feature_buffers(self) -> list[BufferRef]:
        """Return a buffer for each feature range of the split input, indexed by feature.

        In one buffer, each core's hardware prefetcher would fetch the other range's cache lines.
        """
        kernel, feature_ranges = self.strategy.split_k_features, self.strategy.feature_ranges
        if not (kernel and kernel.root):
            return []
        data = kernel.root.operands[0]
        node = replace(data, shape=(ROWS, max(map(len, feature_ranges))))
        buffers = []
        for features in feature_ranges:
            buffer = self.buffers.allocate_buffer(node, ThreadContext.SHARED, self.program.capacity)
            buffers.append(buffer.slice_from(0, -features.start))
        return buffers

    def _select_matmul(self, kernel: Kernel) -> MatMulSelection:
        assert kernel.root
        is_tiled = kernel in self.strategy.split_k_batch
        max_rows = self.strategy.tile_rows if is_tiled else self.program.capacity
        return MatMulSelection(kernel.root, max_rows, self.allows_bfloat16)

    def _is_split_input(self, node: Node) -> bool:
        """Whether `node` is the left operand of the matmul that is split by features."""
        kernel = self.strategy.split_k_features
        return bool(kernel and kernel.root and node is kernel.root.operands[0])

    def _lower_kernel(self, kernel: Kernel) -> None:
        if is_weight_gradient(kernel, self.strategy.split_k_features):
            self._phases[kernel.stage].feature_aligned += [
                self._create_task(kernel, left=buffer.transpose())
                for buffer in self._feature_buffers
            ]
            return
        if kernel is self.strategy.split_k_features:
            task = self._lower_split_k_features(kernel)
        elif kernel in self.strategy.split_k_batch:
            task = self._lower_split_k_batch(kernel)
        else:
            task = self._create_task(kernel)
        phase = self._phases[kernel.stage]
        if kernel.kind == "rows":
            self._append_to_pipeline(kernel.stage, task)
        elif kernel.kind == "serial":
            phase.serial.append(task)
        else:
            phase.parallel.append(task)

    def _append_to_pipeline(self, stage: int, task: Task) -> None:
        pipelines = self._phases[stage].pipelines
        if not pipelines:
            pipelines.append([])
        pipelines[0].append(task)

    def _lower_split_k_batch(self, kernel: Kernel) -> Task:
        """Schedule each group's partial sum one stage early. Return the task that combines them."""
        assert kernel.root
        partial = self.buffers.allocate_buffer(kernel.root, ThreadContext.PARTIAL, kernel.shape[0])
        self._append_to_pipeline(kernel.stage - 1, self._create_task(kernel, partial))
        self._phases[kernel.stage - 1].is_grouped = True
        operation = kernel.root.operation if isinstance(kernel.root, Reduction) else "add"
        return self._create_combine(kernel, partial, operation, stride=0, partial_count=0)

    def _lower_split_k_features(self, kernel: Kernel) -> Task:
        """Schedule a gather and a matmul for each feature range. Return the task that adds them."""
        assert kernel.root
        data = kernel.root.operands[0]
        partials = []
        for features, buffer in zip(
            self.strategy.feature_ranges, self._feature_buffers, strict=True
        ):
            partial = self.buffers.allocate_buffer(
                kernel.root, ThreadContext.SHARED, self.program.capacity
            )
            partials.append(partial)
            task = self._create_task(kernel, partial, buffer)
            left, right, *other_buffers = task.buffers
            operands = left.slice_from(0, features.start), right.slice_from(features.start, 0)
            matmul = replace(task, buffers=(*operands, *other_buffers), k_or_stride=len(features))
            pipeline = [self._create_gather(data, features, buffer), matmul]
            self._phases[_SPLIT_FEATURES_STAGE].pipelines.append(pipeline)
        stride = partials[1].offset - partials[0].offset
        return self._create_combine(kernel, partials[0], "add", stride, len(partials))

    def _create_combine(
        self, kernel: Kernel, partial: BufferRef, operation: str, stride: int, partial_count: int
    ) -> Task:
        builder = ExpressionBuilder(kernel, self.buffers, [partial])
        epilogue = builder.build_epilogue()
        spec = CombineSpec(self.dtype, builder.arguments, epilogue, operation, partial_count)
        return Task(spec, tuple(builder.buffers), stride)

    def _create_task(
        self, kernel: Kernel, partial: BufferRef | None = None, left: BufferRef | None = None
    ) -> Task:
        """Lower all of `kernel` or, if `partial` is given, only its root, which is stored there.

        `left` replaces the buffer of a matmul's left operand.
        """
        root = kernel.root
        accumulate = kernel in self.strategy.split_k_batch
        builder = ExpressionBuilder(kernel, self.buffers)

        def build_expression() -> Expression:
            return builder.build_root_store(partial) if partial else builder.build_epilogue()

        spec: KernelSpec
        k = 0
        if isinstance(root, MatMul):
            left = left or self.buffers.get_buffer(root.operands[0])
            builder.buffers += [
                left,
                self.buffers.get_buffer(root.operands[1]),
                self.packing_buffer,
            ]
            is_small_batch = self.program.capacity * root.shape[0] <= _MAX_PREFETCHED_ELEMENTS
            if is_small_batch and is_weight_gradient(kernel, self.strategy.split_k_features):
                data = get_base_node(root.operands[0])  # for `GemmSpec.prefetched_rows`
                assert isinstance(data, Input)
                builder.buffers.append(self.buffers.get_data_buffer(data, self.data_dtypes))
            expression = build_expression()
            spec = self._select_matmul(kernel).create_spec(
                builder.arguments, expression, accumulate
            )
            if root.operands[1].shape[0] != ROWS:
                k = root.operands[1].shape[0]
        elif isinstance(root, Reduction):
            operand = builder.build_operand(root.operands[0])
            expression = build_expression()
            spec = ReductionSpec(
                self.dtype,
                builder.arguments,
                expression,
                operation=root.operation,
                axis=root.axis,
                operand=operand,
                accumulate=accumulate,
            )
        elif isinstance(root, Gather):
            builder.buffers += map(self.buffers.get_buffer, root.operands)
            expression, length = build_expression(), root.operands[0].shape[1]
            spec = TableGatherSpec(self.dtype, builder.arguments, expression, length)
        elif isinstance(root, ScatterAdd):
            sums = self.buffers.allocate_buffer(root, ThreadContext.SHARED, root.shape[0])
            builder.buffers += [sums, *map(self.buffers.get_buffer, root.operands)]
            expression, pair_count = build_expression(), len(root.operands) // 2
            spec = ScatterAddSpec(self.dtype, builder.arguments, expression, pair_count)
        elif isinstance(root, SparseGather | SparseScatter):
            indices, _, dense_operand = root.operands
            if isinstance(root, SparseGather):
                spec_class: type[SparseSpec] = SparseGatherSpec
                length, memory = dense_operand.shape[0], ThreadContext.PRIVATE
                sums = self.buffers.allocate_buffer(root, memory, self.strategy.tile_rows)
            else:
                spec_class, length = SparseScatterSpec, root.shape[0]
                sums = self.buffers.allocate_buffer(root, ThreadContext.SHARED, length)
            builder.buffers += [*map(self.buffers.get_buffer, root.operands), sums]
            expression = build_expression()
            spec = spec_class(self.dtype, builder.arguments, expression, indices.shape[1], length)
        else:
            expression = build_expression()
            spec = ElementwiseSpec(self.dtype, builder.arguments, expression)
        return Task(spec, tuple(builder.buffers), k)

    def _create_gather(self, node: Node, columns: range, buffer: BufferRef) -> Task:
        assert isinstance(node, Input)
        source = self.buffers.get_data_buffer(node, self.data_dtypes).slice_from(0, columns.start)
        destination = buffer.slice_from(0, columns.start)
        expression = Expression((ROWS, len(columns)), ())
        spec = GatherSpec(self.dtype, (source.argument, destination.argument), expression)
        return Task(spec, (source, destination))

    def _create_finite_check(self) -> Task:
        argument = KernelArgument(self.dtype, Strides(0, 0), "state")
        spec = FiniteCheckSpec(self.dtype, (argument,), Expression((0, 1), ()))
        return Task(spec, (BufferRef(argument, ThreadContext.NEW_STATE),))


def _find_gather_stages(uses: list[_Use]) -> dict[Node, int]:
    """Map each batch input to the stage that gathers it, which is the stage of its first use."""
    stages: dict[Node, int] = {}
    for use in sorted(uses, key=lambda use: use.stage):
        if isinstance(use.node, Input):
            stages.setdefault(use.node, use.stage)
    return stages
