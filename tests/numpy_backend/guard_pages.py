"""Trains with a guard page next to every array, so an out-of-bounds access kills the process.

Usage: python -m tests.numpy_backend.guard_pages TARGET RANDOM_CASE_COUNT [overrun]
"""

import ctypes
import mmap
import sys
import types

import numpy as np

import hadamard as hd
from hadamard.utils.indexing import round_up
from hadamard_numpy import backend, jit, loop, memory
from hadamard_numpy.target import BFLOAT16_TARGETS
from tests.numpy_backend.shapes import (
    BFLOAT16_CASES,
    FIXED_CASES,
    collect_outputs,
    generate_data,
    generate_random_case,
)
from tests.numpy_backend.simulated_target import (
    compile_with_emulation,
    get_native_or_simulated_target,
)

LIBC = ctypes.CDLL(None)
PROT_NONE = 0
ORIGINAL_CALL = loop.FusedLoop.__call__


def allocate_guarded(shape, dtype, *, guard_end):
    """Return an array whose end (if `guard_end`) or start is adjacent to a guard page."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    accessible_size = round_up(size, mmap.PAGESIZE)
    pages = np.frombuffer(mmap.mmap(-1, accessible_size + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + accessible_size):
        address = ctypes.c_void_p(pages.ctypes.data + offset)
        assert LIBC.mprotect(address, mmap.PAGESIZE, PROT_NONE) == 0
    start = mmap.PAGESIZE + (accessible_size - size if guard_end else 0)
    return pages[start : start + size].view(dtype).reshape(shape)


def install_guards(guard_end):
    """Patch the backend so that every array that a kernel accesses has a guard page."""

    def allocate_array(shape, dtype):
        return allocate_guarded(shape, dtype, guard_end=guard_end)

    def allocate_bytes(size):
        array = allocate_array(size, np.uint8)
        return memory.Allocation(array, array.ctypes.data)

    def copy_array(array):
        copy = allocate_array(array.shape, array.dtype)
        copy[...] = array
        return copy

    def call_with_guards(self, state, data, row_indices, scalar_table):
        if not isinstance(row_indices, range):
            row_indices = copy_array(row_indices)
        data = [copy_array(array) for array in data]
        return ORIGINAL_CALL(self, state, data, row_indices, copy_array(scalar_table))

    memory.allocate_aligned = allocate_bytes
    loop.FusedLoop.__call__ = call_with_guards
    memory.allocate_output = allocate_array
    loop.np = types.SimpleNamespace(empty=allocate_array)


def inject_overrun():
    """Drop the last row of the data, so that the gather kernel reads the guard page."""
    install_guards(guard_end=True)
    call_with_guards = loop.FusedLoop.__call__

    def call_with_truncated_data(self, state, data, row_indices, scalar_table):
        return call_with_guards(self, state, [data[0][:-1]], row_indices, scalar_table)

    loop.FusedLoop.__call__ = call_with_truncated_data


if __name__ == "__main__":
    target_name, random_case_count, *mode = sys.argv[1:]
    backend.get_host_target = lambda precision: get_native_or_simulated_target(target_name)
    jit.compile_to_object = compile_with_emulation
    fixed_cases = BFLOAT16_CASES if target_name in BFLOAT16_TARGETS else FIXED_CASES
    random_cases = map(generate_random_case, range(int(random_case_count)))
    for arguments, row_count, batch_size in [*fixed_cases, *random_cases]:
        x, y = generate_data(arguments, row_count)
        for guard_end, thread_count in ((True, 2), (False, 1)):
            install_guards(guard_end)
            net = hd.Network(**arguments, seed=0, threads=thread_count)
            assert np.isfinite(collect_outputs(net, x, y, batch_size)).all()
            net.jacobian((x[:3] > 0).astype(np.uint8))
    print("no invalid access", flush=True)
    if mode == ["overrun"]:
        inject_overrun()
        net.predict(x)
