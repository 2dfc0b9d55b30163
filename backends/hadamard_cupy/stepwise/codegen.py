"""Assembles a plan's device functions and kernels into one module of CUDA C."""

from collections import Counter
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple

from hadamard.compiler.plan import Plan
from hadamard.utils.indexing import ceil_div
from hadamard_cupy import indexing
from hadamard_cupy.codegen import read_header
from hadamard_cupy.expressions import TYPES, write_block
from hadamard_cupy.memory import JobHeader
from hadamard_cupy.stepwise.memory import Memory
from hadamard_cupy.stepwise.schedule import TaskSequence, schedule_launches, schedule_persistent
from hadamard_cupy.stepwise.tiling import TARGET_BLOCK_COUNT
from hadamard_cupy.target import THREADS
from hadamard_cupy.tasks import is_state

_TILES_HEADER = files("hadamard_cupy.stepwise").joinpath("tiles.cuh").read_text(encoding="utf-8")
_DEFAULT_SHARED_BYTES = 48 << 10  # available on every GPU, and allows several resident blocks
# A function with more uses is not inlined, which bounds compile time for deep networks.
_MAX_INLINED = 3


class Launch(NamedTuple):
    """A kernel of `(Job* jobs, int step_offset)`. Its grid is `block_count` by the job count."""

    name: str
    block_count: int
    shared_size: int = 0  # bytes


@dataclass(frozen=True, eq=False)
class Module:
    source: str
    memory: Memory
    writes_state: bool
    chunk_launches: tuple[Launch, ...]  # run once at the start of a chunk
    step_launches: tuple[Launch, ...] = ()  # run for each step

    @property
    def launches(self) -> tuple[Launch, ...]:
        if not self.step_launches:
            return self.chunk_launches
        return (*self.chunk_launches, *self.step_launches, ADVANCE_STEPS)


ADVANCE_STEPS = Launch("advance_steps", 1)  # adds `step_offset` to each job's `first_step`


def write_stepwise_module(plan: Plan) -> Module:
    """Write kernels that are launched for each step, and that use the entire GPU."""
    launches = schedule_launches(plan)
    sequences = [sequence for launch in launches for sequence in launch]
    memory = Memory(plan.graph, sequences, _DEFAULT_SHARED_BYTES, is_resident=False)
    writer, state_length = _ModuleWriter(memory, sequences), memory.state_length
    writes_state = any(map(is_state, plan.graph.outputs))
    chunk_launches = []
    if writes_state:
        block_count = min(8 * TARGET_BLOCK_COUNT, ceil_div(state_length, THREADS))
        arguments = (
            f"(real*)job.state, (real*)job.input_state, {state_length}, blockIdx.x, {block_count}"
        )
        writer.add_kernel("copy_state", [f"copy_array({arguments});"])
        chunk_launches.append(Launch("copy_state", block_count))
    writer.add_kernel(ADVANCE_STEPS.name, ["if (threadIdx.x == 0) job.first_step += step_offset;"])
    step_launches = tuple(
        writer.add_step_kernel(f"step{index}", launch) for index, launch in enumerate(launches)
    )
    return Module(writer.write_source(), memory, writes_state, tuple(chunk_launches), step_launches)


def write_persistent_module(plan: Plan, shared_limit: int) -> Module | None:
    """Write one kernel that keeps the state in shared memory. Return None if it does not fit."""
    sequence = schedule_persistent(plan)
    memory = Memory(plan.graph, [sequence], shared_limit, is_resident=True)
    launch = Launch("run_persistent", 1, memory.shared_arenas[sequence].size)
    if launch.shared_size > shared_limit:
        return None
    writer, state_length = _ModuleWriter(memory, [sequence]), memory.state_length
    writes_state = any(map(is_state, plan.graph.outputs))
    step_lines = [*writer.write_step_variables(), *writer.write_calls(sequence)]
    lines = [
        f"real* state = (real*)(shared_memory + {memory.resident_state_offset});",
        f"copy_array(state, (real*)job.input_state, {state_length}, 0, 1);",
        "__syncthreads();",
        *write_block("for (long long step = 0; step < job.step_count; step++)", step_lines),
    ]
    if writes_state:
        lines.append(f"copy_array((real*)job.state, state, {state_length}, 0, 1);")
    writer.add_kernel(launch.name, lines, allows_two_blocks=2 * launch.shared_size < shared_limit)
    return Module(writer.write_source(), memory, writes_state, (launch,))


class _ModuleWriter:
    def __init__(self, memory: Memory, sequences: list[TaskSequence]) -> None:
        self.memory, self.program = memory, memory.program
        self.use_counts = Counter(
            task.definition for sequence in sequences for task in sequence.tasks
        )
        self.function_names = {
            definition: f"task{index}" for index, definition in enumerate(self.use_counts)
        }
        self.kernels: list[str] = []

    def write_source(self) -> str:
        array_count = max(1, len(self.program.batch) + len(self.memory.row_outputs))
        definitions = [
            f"typedef {TYPES[self.program.dtype]} real;",
            f"constexpr int THREADS = {THREADS};",
            f"struct Job {{ long long {', '.join(JobHeader._fields)}, arrays[{array_count}]; }};",
        ]
        functions = []
        for definition, name in self.function_names.items():
            inlining = (
                "__noinline__" if self.use_counts[definition] > _MAX_INLINED else "__forceinline__"
            )
            functions.append(f"static __device__ {inlining} void {name}{definition}")
        headers = _TILES_HEADER, *map(read_header, indexing.HEADERS)
        return "\n\n".join(["\n".join(definitions), *headers, *functions, *self.kernels]) + "\n"

    def add_kernel(self, name: str, lines: list[str], *, allows_two_blocks: bool = False) -> None:
        """`allows_two_blocks` limits registers so that two blocks fit on a multiprocessor.

        It is ignored in float64, where the limit would cause spills.
        """
        min_blocks_per_sm = 2 if allows_two_blocks and self.program.dtype == "float32" else 1
        bounds = f"__launch_bounds__(THREADS, {min_blocks_per_sm})"
        head = f'extern "C" __global__ void {bounds} {name}(Job* jobs, int step_offset)'
        self.kernels.append("\n".join(write_block(head, ["Job& job = jobs[blockIdx.y];", *lines])))

    def add_step_kernel(self, name: str, sequences: list[TaskSequence]) -> Launch:
        lines = [
            "const long long step = job.first_step + step_offset;",
            "if (step >= job.step_count) return;",
            "real* state = (real*)job.state;",
            *self.write_step_variables(),
        ]
        block_count = 0
        for sequence in sequences:
            body = [
                f"const int block = blockIdx.x - {block_count};",
                *self.write_calls(sequence),
                "return;",
            ]
            block_count += sequence.count_blocks(self.program.capacity)
            lines += write_block(f"if (blockIdx.x < {block_count})", body)
        self.add_kernel(name, lines, allows_two_blocks=block_count > TARGET_BLOCK_COUNT)
        shared_size = max(self.memory.shared_arenas[sequence].size for sequence in sequences)
        return Launch(name, block_count, shared_size)

    def write_step_variables(self) -> list[str]:
        column_count = len(self.program.scalars)
        return [
            "char* workspace = (char*)job.workspace;",
            "char* constants = (char*)job.constants;",
            f"char* totals = (char*)job.totals + step * {self.memory.totals.size};",
            "unsigned* diverged = (unsigned*)job.diverged;",
            f"const double* scalars = (double*)job.scalar_table + step * {column_count + 1};",
            f"const long long start = (long long)scalars[{column_count}];",
            "const unsigned* row_indices = (unsigned*)job.row_indices;",
            "const Rows batch{row_indices, job.first_row + start, 0, (int)scalars[0]};",
        ]

    def write_calls(self, sequence: TaskSequence) -> list[str]:
        lines = ["const Rows rows = batch;"]
        if sequence.partition_rows:
            lines = [
                f"const int part = block / {sequence.blocks_per_partition};",
                f"const Rows rows = batch.get_partition(part, {sequence.partition_rows});",
                "if (rows.count <= 0) return;",
            ]
        for task in sequence.tasks:
            pointers = (self.memory.write_argument(node, sequence) for node in task.arguments)
            name = self.function_names[task.definition]
            arguments = ", ".join(["rows, diverged", *pointers])
            if sequence.block_per_tile:
                lines.append(f"{name}(block % {task.tile_count}, {arguments});")
            elif task.tile_count == 1:
                lines += [f"{name}(0, {arguments});", "__syncthreads();"]
            else:
                loop = f"#pragma unroll 1\nfor (int tile = 0; tile < {task.tile_count}; tile++)"
                lines += write_block(loop, [f"{name}(tile, {arguments});", "__syncthreads();"])
        return lines
