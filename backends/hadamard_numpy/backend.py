"""The fused NumPy backend."""

__lazy_modules__ = ["concurrent.futures"]

import concurrent.futures
import threading
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress

import numpy as np

from hadamard.backend import Backend, Combination, Job, Loop, Options, Transform, run_chunk
from hadamard.program import Array, Arrays, Program
from hadamard.utils.system import count_usable_cores
from hadamard_numpy.loop import FusedLoop
from hadamard_numpy.memory import State, StateBuffers
from hadamard_numpy.target import get_host_target

# NumPy's type codes for the dtypes that the gather kernel converts to the program's dtype.
_CONVERTIBLE_TYPE_CODES = frozenset("?bBhHiIlLqQfd")
_COMBINATION_BLOCK_BYTES = 96 << 10  # so that NumPy's temporary arrays stay in cache


class _ThreadLocals(threading.local):
    thread_limit: int | None = None  # set in the threads of `run_job_batch`


_thread_locals = _ThreadLocals()


class FusedBackend(Backend):
    name = "numpy"
    max_chunk_multiply_adds = 1.6e10

    def __init__(self, options: Options) -> None:
        self.dtype = options.dtype
        self.requested_thread_count = options.threads
        self.target = get_host_target(options.precision)

    def store(self, values: Arrays) -> State:
        return State(StateBuffers(values, self.dtype), copy_index=0)

    def fetch(self, state: State, names: Iterable[str]) -> dict[str, Array]:
        return state.buffers.read_arrays(state.copy_index, names)

    def copy_state(self, state: State) -> State:
        return State(state.buffers.clone(state.copy_index), copy_index=0)

    def transform_state(self, state: State, names: Sequence[str], function: Transform) -> State:
        buffers = state.buffers.clone(state.copy_index)
        arrays = buffers.get_views(0)
        for name, array in function(np, arrays).items():
            arrays[name][...] = array
        return State(buffers, copy_index=0)

    def combine_states(
        self,
        state: State,
        source: State,
        names: Sequence[str],
        count: int,
        function: Combination,
        fraction: float,
    ) -> State:
        """Compute the entries as one flat array, into the other copy of the buffers."""
        buffers, index = state
        layout = buffers.layout
        stop = layout.entries[names[count]].offset if count < len(names) else layout.used_size
        if buffers.written_names is None or buffers.combined_size != stop:
            buffers.prepare_write(frozenset(names[:count]), index)
            buffers.combined_size = stop
        old_bytes, new_bytes = buffers.copies[index].bytes, buffers.copies[1 - index].bytes
        source_bytes, dtype = source.buffers.copies[source.copy_index].bytes, self.dtype
        for start in range(0, stop, _COMBINATION_BLOCK_BYTES):
            block = slice(start, min(start + _COMBINATION_BLOCK_BYTES, stop))
            new_bytes[block].view(dtype)[:] = function(
                np, old_bytes[block].view(dtype), source_bytes[block].view(dtype), fraction
            )
        return State(buffers, 1 - index)

    def write_inputs(self, state: State, names: Sequence[str], values: Arrays) -> State:
        views = state.buffers.get_views(state.copy_index)
        for name, array in values.items():
            views[name][...] = array
        return state

    def place(self, array: Array, dtype: str) -> Array | None:
        """Return `array` itself if the gather kernel can read it as `dtype`, otherwise None."""
        source_dtype = array.dtype
        has_contiguous_rows = (
            array.ndim == 1 or array.strides[1] == source_dtype.itemsize or array.shape[1] == 1
        )
        is_convertible = source_dtype == dtype or (
            source_dtype.char in _CONVERTIBLE_TYPE_CODES and dtype == self.dtype
        )
        return array if has_contiguous_rows and is_convertible and source_dtype.isnative else None

    def compile(self, program: Program) -> Loop:
        autotune = self.requested_thread_count is None
        return FusedLoop(program, self.target, self._choose_thread_count, autotune)

    def run_job_batch(self, jobs: Sequence[Job]) -> None:
        """Run each job in one thread of a pool, so that no barrier spans several jobs."""
        core_count = self.requested_thread_count or count_usable_cores()
        cancelled = threading.Event()

        def run_until_cancelled(job: Job) -> None:
            _thread_locals.thread_limit = max(1, core_count // len(jobs))
            with closing(job), suppress(StopIteration):
                chunk = next(job)
                while not cancelled.is_set():
                    chunk = job.send(run_chunk(chunk))

        with concurrent.futures.ThreadPoolExecutor(core_count, "hadamard") as pool:
            try:
                futures = [pool.submit(run_until_cancelled, job) for job in jobs]
                for future in concurrent.futures.as_completed(futures):
                    future.result()
            finally:
                cancelled.set()
                pool.shutdown(cancel_futures=True)

    def _choose_thread_count(self, optimal_thread_count: int) -> int:
        """Apply the `threads` option and the core limits to the cost model's estimate."""
        if _thread_locals.thread_limit:
            return min(optimal_thread_count, _thread_locals.thread_limit)
        return self.requested_thread_count or min(optimal_thread_count, count_usable_cores())
