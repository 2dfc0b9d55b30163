"""Launches a compiled program for one network, and owns that network's scratch memory.

Every `step` and `predict` runs this code, so it avoids Python function calls.
"""

import struct
from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np

from hadamard.backend import Result, RowIndices
from hadamard.program import Array, Program
from hadamard.utils.indexing import round_up
from hadamard_numpy import memory
from hadamard_numpy.abi import FALSE_SHARING_BYTES, SYNC_BYTES_PER_PARTITION, LaunchArguments
from hadamard_numpy.executable import get_executable
from hadamard_numpy.memory import State
from hadamard_numpy.target import Target
from hadamard_numpy.thread_pool import THREAD_POOL, WorkRequest

_MIN_LARGE_ROWS = 256  # for fewer rows, a call of `allocate_output` is a measurable overhead


class FusedLoop:
    """Dispatches on the dtypes of the data, for which the gather kernels are specialized."""

    def __init__(
        self,
        program: Program,
        target: Target,
        choose_thread_count: Callable[[int], int],
        autotune: bool,
    ) -> None:
        """`choose_thread_count` maps the cost model's optimal thread count to the permitted one.

        If `autotune` is set, training uses fewer threads where that is measured to be faster.
        """
        self.program = program
        self.target = target
        self.choose_thread_count = choose_thread_count
        self.autotune = autotune
        self.launchers: dict[tuple[object, ...], _Launcher] = {}

    def __call__(
        self, state: State, data: Sequence[Array], row_indices: RowIndices, scalar_table: Array
    ) -> Result:
        dtypes = tuple([array.dtype for array in data])
        launcher = self.launchers.get(dtypes)
        if launcher is None:
            dtype_names = tuple(dtype.name for dtype in dtypes)
            launcher = self.launchers[dtypes] = _Launcher(self, dtype_names)
        return launcher.launch(state, data, row_indices, scalar_table)


class _Launcher:
    def __init__(self, loop: FusedLoop, data_dtypes: tuple[str, ...]) -> None:
        self.executable = executable = get_executable(loop.program, data_dtypes, loop.target)
        self.choose_thread_count = loop.choose_thread_count
        self.is_automatic = loop.autotune
        self.autotune = loop.autotune and bool(executable.written_names)
        array_count = len(data_dtypes) + len(executable.row_outputs) + len(executable.total_outputs)
        self.argument_struct = struct.Struct(f"{LaunchArguments.ARRAYS + array_count}q")
        self.arguments = memory.allocate_aligned(self.argument_struct.size)
        self.sync_flags_offset = round_up(self.argument_struct.size, FALSE_SHARING_BYTES)
        # Set by `_set_thread_count`.
        self.thread_count = 0
        self.command_buffer_address = 0
        self.scratch = memory.allocate_aligned(0)
        # The size of the previous call, and the cost model's estimates for that size.
        self.step_count = self.row_count = 0
        self.cycles = 0.0
        self.optimal_thread_count = 1

    def launch(
        self, state: State, data: Sequence[Array], row_indices: RowIndices, scalar_table: Array
    ) -> Result:
        executable = self.executable
        buffers, old_index = state
        new_index = old_index
        if executable.written_names:
            new_index = 1 - old_index
            if buffers.written_names is not executable.written_names:
                buffers.prepare_write(executable.written_names, old_index)
            # Equivalent to `State(buffers, new_index)`, whose `__new__` is a Python function.
            state = tuple.__new__(State, (buffers, new_index))

        step_count, row_count = len(scalar_table), len(row_indices)
        if step_count != self.step_count or row_count != self.row_count:
            self.step_count, self.row_count = step_count, row_count
            self.cycles = executable.estimate_cycles(step_count, row_count)
            self.optimal_thread_count = executable.estimate_optimal_threads(step_count, self.cycles)
        thread_count = self.optimal_thread_count
        if thread_count > 1 or not self.is_automatic:
            thread_count = self.choose_thread_count(thread_count)
        tuner = None
        if thread_count > 1 and self.autotune:
            tuner = executable.get_tuner(thread_count)
            thread_count = tuner.thread_count
        if thread_count != self.thread_count:
            self._set_thread_count(thread_count)

        allocate = np.empty if row_count < _MIN_LARGE_ROWS else memory.allocate_output
        row_outputs = {
            name: allocate((row_count, *shape), dtype)
            for name, shape, dtype in executable.row_outputs
        }
        totals = {
            name: np.empty((step_count, *shape), dtype)
            for name, shape, dtype in executable.total_outputs
        }
        arrays = (*data, *row_outputs.values(), *totals.values())

        arguments, sync_flags_address = self.arguments, 0
        if thread_count > 1:  # not reused: a worker that wakes late reads them after this returns
            sync_bytes = thread_count * SYNC_BYTES_PER_PARTITION
            arguments = memory.allocate_aligned(self.sync_flags_offset + sync_bytes)
            sync_flags_address = arguments.address + self.sync_flags_offset
        if type(row_indices) is range:
            row_indices_address, first_row = 0, row_indices.start
        elif row_indices.dtype == "int64" and row_indices.flags.c_contiguous:
            row_indices_address, first_row = id(row_indices), 0
        else:  # the kernels would read out of bounds
            raise TypeError(f"row_indices must be contiguous int64, not {row_indices!r}.")
        self.argument_struct.pack_into(
            arguments.bytes,
            0,
            True,  # LaunchArguments.IS_FINITE; the other fields follow in order
            self.command_buffer_address,
            step_count,
            id(scalar_table),
            row_indices_address,
            first_row,
            row_count,
            buffers.copies[old_index].address,
            buffers.copies[new_index].address,
            self.scratch.address,
            sync_flags_address,
            *map(id, arrays),
        )

        request = None
        if thread_count > 1:
            keep_alive = arguments, scalar_table, executable, self.scratch, buffers, row_indices
            request = WorkRequest(executable.run, arguments.address, (*keep_alive, arrays))
            THREAD_POOL.submit_request(request, thread_count - 1)
        start_time = perf_counter() if tuner else 0.0
        executable.run(arguments.address, 0)
        if request:
            request.keep_alive = None
        if tuner:
            tuner.record_timing(thread_count, (perf_counter() - start_time) / self.cycles)

        for name in executable.transposed_totals:
            totals[name] = totals[name].mT
        return tuple.__new__(Result, (state, row_outputs, totals, bool(arguments.bytes[0])))

    def _set_thread_count(self, thread_count: int) -> None:
        if len(self.scratch.bytes) < self.executable.compute_scratch_size(thread_count):
            self.scratch = self.executable.allocate_scratch(thread_count)
        self.command_buffer_address = self.executable.get_command_buffer(thread_count).ctypes.data
        self.thread_count = thread_count
