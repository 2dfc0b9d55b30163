"""Assembles a schedule into a module of CUDA C, whose one kernel runs every step of a chunk."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import groupby
from typing import NamedTuple

from hadamard.compiler.graph import ROWS, Graph, Node
from hadamard.utils.indexing import round_up
from hadamard_cupy import indexing
from hadamard_cupy.buffers import BufferAssignment
from hadamard_cupy.device_functions import write_device_function
from hadamard_cupy.expressions import TYPES, write_block
from hadamard_cupy.memory import ALIGNMENT, GlobalMemory, JobHeader, count_bytes
from hadamard_cupy.sequences import Phase, Schedule, TaskSequence
from hadamard_cupy.target import THREADS, WARP_THREADS, Resources
from hadamard_cupy.tasks import Task, is_state
from hadamard_cupy.tiles import SequentialReduction

_HEADERS = ("primitives", "batches", "tiles", *indexing.HEADERS, "direct_product", "staged_product")
_MAX_INLINED = 3  # uses of one device function; more share one copy of its instructions
_LOOKAHEAD_BYTES = 32 << 10  # of staged arrays, requested before the segment that reads them
_PREFETCH_STEPS = 3  # see `BatchPrefetcher` in batches.cuh


class KernelSource(NamedTuple):
    """A kernel that takes the address of its jobs. Its grid is `block_count` by their number."""

    code: str
    name: str
    block_count: int = 1
    shared_size: int = 0  # bytes
    is_cooperative: bool = False  # whether all blocks must be resident at once


@dataclass(frozen=True, eq=False)
class Module:
    kernel: KernelSource
    schedule: Schedule
    memory: GlobalMemory
    writes_state: bool


@cache
def read_header(name: str) -> str:
    return files("hadamard_cupy").joinpath("headers", f"{name}.cuh").read_text(encoding="utf-8")


def write_module(
    graph: Graph, buffers: BufferAssignment, resources: Resources, blocks_per_multiprocessor: int
) -> Module:
    return _ModuleWriter(graph, buffers, resources).write_module(blocks_per_multiprocessor)


class _CopyGroup(NamedTuple):
    segment_index: int  # of the first segment that reads these arrays
    size: int  # bytes
    lines: list[str]


class _ModuleWriter:
    def __init__(self, graph: Graph, buffers: BufferAssignment, resources: Resources) -> None:
        self.program, self.buffers, self.resources = graph.program, buffers, resources
        self.schedule, self.memory = buffers.schedule, buffers.global_memory
        self.writes_state = any(map(is_state, graph.outputs))
        self.functions = {
            task: write_device_function(self.program, buffers, task)
            for sequence in self.schedule.sequences
            for task in sequence.tasks
        }
        self.use_counts = Counter(function.definition for function in self.functions.values())
        self.names = {text: f"task{index}" for index, text in enumerate(self.use_counts)}
        # If every block only processes its own rows, no grid barrier is needed.
        first, *others = self.schedule.sequences
        is_row_local = first.is_fused_rowwise and not others and not self.writes_state
        self.barrier_blocks = 1 if is_row_local else self.schedule.block_count

    def write_module(self, blocks_per_multiprocessor: int) -> Module:
        shared_memory = self.buffers.shared_memory
        name = "run_block" if self.schedule.is_resident else "run_grid"
        bounds = f"__launch_bounds__(THREADS, {blocks_per_multiprocessor})"
        head = f'extern "C" __global__ void {bounds} {name}(Job* jobs)'
        kernel = write_block(head, self._write_body())
        array_count = max(1, len(self.program.batch) + len(self.memory.row_outputs))
        definitions = [
            f"typedef {TYPES[self.program.dtype]} real;",
            f"constexpr int THREADS = {THREADS}, SCRATCH_OFFSET = {shared_memory.scratch_offset};",
            f"constexpr int TF32_PRODUCTS = {self.resources.tf32_products};",
            f"struct Job {{ long long {', '.join(JobHeader._fields)}, arrays[{array_count}]; }};",
        ]
        functions = []
        for text, function_name in self.names.items():
            inlining = "__noinline__" if self.use_counts[text] > _MAX_INLINED else "__forceinline__"
            functions.append(f"static __device__ {inlining} void {function_name}{text}")
        sections = ["\n".join(definitions), *map(read_header, _HEADERS), *functions]
        code = "\n\n".join([*sections, "\n".join(kernel)]) + "\n"
        source = KernelSource(
            code, name, self.schedule.block_count, shared_memory.size, self.barrier_blocks > 1
        )
        return Module(source, self.schedule, self.memory, self.writes_state)

    def _write_body(self) -> list[str]:
        schedule = self.schedule
        state_bytes = self.memory.state_length * self.resources.itemsize
        state = "job.state"
        if schedule.is_resident:
            state = f"(shared_memory + {self.buffers.shared_memory.state_offset})"
        prefetcher = f"BatchPrefetcher<{len(self.program.scalars) + 1}, {schedule.block_rows}>"
        lines = [
            "const Job job = jobs[blockIdx.y];",
            f"real* state = (real*){state};",
            "char* workspace = (char*)job.workspace;",
            "char* constants = (char*)job.constants;",
            "unsigned* diverged = (unsigned*)job.diverged;",
            "unsigned* arrival_count = (unsigned*)&jobs[blockIdx.y].arrival_count;",
            f"GridBarrier<{self.barrier_blocks}> barrier{{arrival_count, 0}};",
            f"auto& prefetcher = *({prefetcher}*)shared_memory;",
            *write_block("const auto prefetch = [&](int step)", self._write_prefetch(), "};"),
        ]
        if self.writes_state or schedule.is_resident:
            arguments = f"(void*)job.input_state, {state_bytes}, blockIdx.x, {schedule.block_count}"
            lines.append(f"copy_array<{ALIGNMENT}>(state, {arguments});")
        lines += [
            "barrier.arrive();",
            *write_block(
                f"#pragma unroll 1\nfor (int step = -{_PREFETCH_STEPS}; step < 0; step++)",
                ["prefetch(step);", "wait_for_copies<0>();", "__syncthreads();"],
            ),
            *write_block(
                "#pragma unroll 1\nfor (int step = 0; step < (int)job.step_count; step++)",
                self._write_step(),
            ),
        ]
        if self.writes_state and schedule.is_resident:
            arguments = f"(void*)job.state, state, {state_bytes}, 0, 1"
            lines += ["barrier.wait();", f"copy_array<{ALIGNMENT}>({arguments});"]
        return lines

    def _write_prefetch(self) -> list[str]:
        lines = [
            "if (get_thread() >= prefetcher.THREAD_COUNT) return;",
            "prefetcher.prefetch_scalars(job, step + 3);",
        ]
        fields = self.buffers.shared_memory.fields
        if fields:
            lines += [
                "const Rows next_rows = prefetcher.get_block_rows(job, step + 1);",
                "prefetcher.prefetch_indices(step + 2, prefetcher.get_block_rows(job, step + 2));",
            ]
        for field, offset in fields.items():
            arguments = f"next_rows, shared_memory + {offset}, {self.memory.get_address(field)}"
            lines.append(
                f"prefetcher.prefetch_rows<{count_bytes(field, 1)}>(step + 1, {arguments});"
            )
        return [*lines, "commit_copies();"]

    def _write_step(self) -> list[str]:
        lines = [
            f"char* totals = (char*)job.totals + step * {self.memory.totals.size}LL;",
            "const double* scalars = prefetcher.get_scalars(step);",
            "const Rows batch = prefetcher.get_batch(job, step);",
        ]
        phases = self.schedule.phases
        pointers = ["workspace"] if self.schedule.is_resident else ["workspace", "state"]
        for index, phase in enumerate(phases):
            # The prefetch overlaps the first grid barrier, or else the only phase.
            lines.append("barrier.wait();")
            if len(phases) == 1:
                lines.append("prefetch(step);")
            lines += (f"MAKE_OPAQUE({pointer});" for pointer in pointers)
            lines += [*self._write_phase(phase), "barrier.arrive();"]
            if index == 0 and len(phases) > 1:
                lines.append("prefetch(step);")
        return [*lines, "wait_for_copies<0>();"]

    def _write_phase(self, phase: Phase) -> list[str]:
        block_count = self.schedule.block_count
        work_item_count = sum(sequence.work_item_count for sequence in phase)
        lines = self._write_dispatch(phase, 0)
        if work_item_count <= block_count:
            return write_block(f"if (const int item = blockIdx.x; item < {work_item_count})", lines)
        loop = f"for (int item = blockIdx.x; item < {work_item_count}; item += {block_count})"
        barrier = f"if (item >= {block_count}) __syncthreads();  // the previous item is finished"
        return write_block(f"#pragma unroll 1\n{loop}", [barrier, *lines])

    def _write_dispatch(self, sequences: Sequence[TaskSequence], first_item: int) -> list[str]:
        """A binary search for the sequence to which `item` belongs."""
        if len(sequences) == 1:
            return self._write_item(sequences[0], f"(item - {first_item})")
        lower, upper = sequences[: len(sequences) // 2], sequences[len(sequences) // 2 :]
        middle = first_item + sum(sequence.work_item_count for sequence in lower)
        return [
            *write_block(f"if (item < {middle})", self._write_dispatch(lower, first_item)),
            *write_block("else", self._write_dispatch(upper, middle)),
        ]

    def _write_item(self, sequence: TaskSequence, item: str) -> list[str]:
        items_per_partition = sequence.work_item_count // sequence.partition_count
        if sequence.block_per_tile:
            lines = [self._write_call(sequence.tasks[0], f"{item} % {items_per_partition}")]
        else:
            lines = self._write_segments(sequence)
        if sequence.partition_rows is None or self.schedule.is_resident:
            return ["const Rows rows = batch;", *lines]
        rows = f"batch.get_partition({item} / {items_per_partition}, {sequence.partition_rows})"
        return write_block(f"if (const Rows rows = {rows}; rows.count > 0)", lines)

    def _write_segments(self, sequence: TaskSequence) -> list[str]:
        """The tasks of a sequence. Staged arrays are requested ahead of their first use."""
        unrequested, in_flight = self._group_copies(sequence), deque[_CopyGroup]()
        lines: list[str] = []

        def request_copies() -> None:
            while unrequested and sum(group.size for group in in_flight) < _LOOKAHEAD_BYTES:
                in_flight.append(unrequested.popleft())
                lines.extend([*in_flight[-1].lines, "commit_copies();"])

        request_copies()
        for index, segment in enumerate(sequence.segments):
            needs_copies = bool(in_flight) and in_flight[0].segment_index == index
            if needs_copies:
                in_flight.popleft()
                lines.append(f"wait_for_copies<{len(in_flight)}>();")
            if index > 0 or needs_copies:
                lines.append("__syncthreads();  // the segment's operands are written")
            request_copies()
            lines += self._write_segment(segment)
        if sequence is self.buffers.gathering_chain:
            lines += map(self._write_gathering, self.buffers.gathered_fields)
        return lines

    def _group_copies(self, sequence: TaskSequence) -> deque[_CopyGroup]:
        groups: deque[_CopyGroup] = deque()
        staged_arrays = self.buffers.shared_memory.staged_arrays[sequence]
        for segment_index, arrays in groupby(staged_arrays, lambda array: array.segment_index):
            lines, group_size = [], 0
            for node, offset, _ in arrays:
                size = count_bytes(node, self.schedule.block_rows)
                arguments = f"{self.memory.get_address(node)}, {_write_byte_count(node)}"
                constants = f"{size}, {_get_copy_size(node)}"
                lines.append(f"stage_array<{constants}>(shared_memory + {offset}, {arguments});")
                group_size += size
            groups.append(_CopyGroup(segment_index, group_size, lines))
        return groups

    def _write_segment(self, tasks: Sequence[Task]) -> list[str]:
        lines, first_thread = [], 0
        for task in tasks:
            if isinstance(task.tile, SequentialReduction):
                lines.append(self._write_call(task, str(first_thread % THREADS)))
                first_thread += round_up(task.tile.result_count, WARP_THREADS)
            elif task.tile_count == 1:
                lines.append(self._write_call(task, "0"))
            else:
                loop = f"#pragma unroll 1\nfor (int tile = 0; tile < {task.tile_count}; tile++)"
                barrier = "if (tile > 0) __syncthreads();  // the scratch space is free"
                lines += write_block(loop, [barrier, self._write_call(task, "tile")])
        return lines

    def _write_call(self, task: Task, tile: str) -> str:
        definition, arguments = self.functions[task]
        return f"{self.names[definition]}({', '.join([tile, 'rows', 'diverged', *arguments])});"

    def _write_gathering(self, field: Node) -> str:
        target = self.memory.get_workspace_address(field)
        source = self.buffers.get_prefetched_address(field)
        arguments = f"{target}, {source}, {_write_byte_count(field)}, 0, 1"
        return f"copy_array<{_get_copy_size(field)}>({arguments});"


def _write_byte_count(node: Node) -> str:
    """Return the size of the current rows of `node`, or its full size if it has no batch axis."""
    return f"{'rows.count * ' if node.shape[0] == ROWS else ''}{count_bytes(node, 1)}"


def _get_copy_size(node: Node) -> int:
    return math.gcd(ALIGNMENT, count_bytes(node, 1))
