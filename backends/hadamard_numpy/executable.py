"""A compiled program. It holds no data, so networks of the same architecture share one."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hadamard.compiler import make_plan, trace
from hadamard.compiler.layout import is_transposed
from hadamard.program import Array, Program, Shape
from hadamard_numpy import memory
from hadamard_numpy.command_buffer import CommandBufferBuilder
from hadamard_numpy.jit import get_jit
from hadamard_numpy.lowering import Lowering
from hadamard_numpy.target import Target
from hadamard_numpy.thread_tuner import ThreadCountTuner

# Waking a thread takes tens of microseconds, so each thread needs at least this much work.
_THREAD_WAKEUP_CYCLES = 250_000
# The cost that each thread adds to each barrier. It makes the optimal thread count proportional to
# the square root of the work between barriers.
_BARRIER_CYCLES_PER_THREAD = 1_000


class OutputSpec(NamedTuple):
    """An array that each call allocates and returns."""

    name: str
    shape: Shape  # without the leading axis of rows or steps
    dtype: np.dtype[Any]


class Executable:
    def __init__(self, program: Program, data_dtypes: tuple[str, ...], target: Target) -> None:
        graph = trace(program)
        allows_bfloat16 = bool(target.bfloat16_instruction) and program.dtype == "float32"
        self.lowering = lowering = Lowering(make_plan(graph), data_dtypes, allows_bfloat16)
        self.written_names = frozenset(node.name for node in graph.outputs if node.role == "state")

        self.row_outputs: list[OutputSpec] = []
        self.total_outputs: list[OutputSpec] = []
        self.transposed_totals: list[str] = []
        for node in lowering.buffers.returned_outputs:
            output = OutputSpec(node.name, node.logical_shape, np.dtype(node.dtype))
            if node.role == "rows":
                self.row_outputs.append(output)
            elif is_transposed(node.logical_shape):
                self.total_outputs.append(output._replace(shape=node.shape))
                self.transposed_totals.append(node.name)
            else:
                self.total_outputs.append(output)

        jit = get_jit(target)
        self.run = jit.run
        specs = [task.spec for task in (*lowering.iter_tasks(), lowering.finite_check)]
        self.kernels = jit.get_kernels(specs)  # these references keep the machine code loaded

        addresses = {spec: kernel.address for spec, kernel in self.kernels.items()}
        lane_count = target.vector_bytes // np.dtype(program.dtype).itemsize
        state_layout = lowering.buffers.state_layout
        checked_ranges = state_layout.find_byte_ranges(self.written_names, program.dtype)
        builder = CommandBufferBuilder(lowering, checked_ranges, addresses, lane_count)
        self._builder = builder
        self.compute_scratch_size = builder.compute_scratch_size
        self._cycles_per_step = builder.empty_batch_cycles
        self._cycles_per_row = (
            builder.full_batch_cycles - builder.empty_batch_cycles
        ) / program.capacity
        # Threads share these caches. `setdefault` keeps the first value if two threads race.
        self._command_buffers: dict[int, Array] = {}
        self._tuners: dict[int, ThreadCountTuner] = {}

    def estimate_cycles(self, step_count: int, row_count: int) -> float:
        return step_count * self._cycles_per_step + row_count * self._cycles_per_row

    def estimate_optimal_threads(self, step_count: int, cycles: float) -> int:
        if cycles < 2 * _THREAD_WAKEUP_CYCLES:
            return 1
        barrier_cycles = step_count * len(self.lowering.phases) * _BARRIER_CYCLES_PER_THREAD
        thread_count = min(math.sqrt(cycles / barrier_cycles), cycles / _THREAD_WAKEUP_CYCLES)
        return max(1, int(thread_count))

    def get_tuner(self, max_threads: int) -> ThreadCountTuner:
        if max_threads not in self._tuners:
            cycles_per_phase = self._builder.full_batch_cycles / len(self.lowering.phases)
            self._tuners.setdefault(max_threads, ThreadCountTuner(max_threads, cycles_per_phase))
        return self._tuners[max_threads]

    def get_command_buffer(self, thread_count: int) -> Array:
        if thread_count not in self._command_buffers:
            self._command_buffers.setdefault(thread_count, self._builder.build(thread_count))
        return self._command_buffers[thread_count]

    def allocate_scratch(self, thread_count: int) -> memory.Allocation:
        """Return scratch memory for `thread_count` threads, with the constants initialized."""
        scratch = memory.allocate_aligned(self.compute_scratch_size(thread_count))
        for node, buffer in self.lowering.buffers.constants.items():
            byte_strides = [stride * node.values.itemsize for stride in buffer.argument.strides]
            view = np.ndarray(node.shape, node.dtype, scratch.bytes, buffer.offset, byte_strides)
            view[...] = node.values
        return scratch


get_executable = lru_cache(maxsize=64)(Executable)
