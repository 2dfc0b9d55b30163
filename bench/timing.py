"""Times calls in worker processes.

This module must not import a library that reads environment variables at import time, because
workers set those variables after importing it.
"""

import ctypes
import gc
import math
import multiprocessing
import os
import pkgutil
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

type Call = Callable[[], object]

_MIN_TIMING_SECONDS = 0.03  # a shorter call is repeated
_COOLDOWN_SECONDS = 0.01  # for the other process's threads to stop spinning
# Variables that slow NumPy's matmul or Python's imports, or override the backend under test.
_REMOVED_VARIABLES = (
    "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE",
    "PYTHONDONTWRITEBYTECODE",
    "HADAMARD_BACKEND",
)


class BenchmarkCase(NamedTuple):
    """One side of a comparison. Cases with the same name and device share a process."""

    name: str
    setup_path: str  # "module:function", which takes `arguments` and returns the call to time
    arguments: tuple[Any, ...] = ()
    device: str = "cpu"
    xla_flags: str = ""  # appended to the XLA_FLAGS of its process


class ElapsedSeconds(float):
    """A duration, returned by a call that does its own timing."""


class UnavailableError(Exception):
    """A required library or device is not available on this machine."""


def time_call(call: Call) -> float:
    """Return the duration of `call` in seconds, averaged over repetitions if it is short."""
    call_count, start = 0, time.perf_counter()
    while True:
        result = call()
        call_count, seconds = call_count + 1, time.perf_counter() - start
        if type(result) is ElapsedSeconds:
            return float(result)
        if seconds >= _MIN_TIMING_SECONDS:
            return seconds / call_count


def find_fastest[Key](calls: Mapping[Key, Call], rounds: int = 3) -> Key:
    """Return the key of the call with the lowest time over `rounds` interleaved rounds."""
    min_seconds = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for key, call in calls.items():
            min_seconds[key] = min(min_seconds[key], time_call(call))
    return min(min_seconds, key=min_seconds.__getitem__)


class Worker:
    """A process that holds one prepared call at a time."""

    def __init__(self, environment: Mapping[str, str], cpuid_shim: str | None = None) -> None:
        """`cpuid_shim` is the compiled hide_avx512.c, which limits the process to AVX2."""
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, _initialize_worker, (environment, cpuid_shim))

    def prepare_case(self, case: BenchmarkCase) -> str | None:
        """Set up `case`, and return the call's `variant`: the configuration it chose, if any."""
        return self._pool.submit(_prepare_case, case).result()

    def time_call(self) -> float:
        time.sleep(_COOLDOWN_SECONDS)
        return self._pool.submit(_time_prepared_call).result()

    def close(self) -> None:
        self._pool.shutdown()


_prepared_calls: list[Call] = []


def _initialize_worker(environment: Mapping[str, str], cpuid_shim: str | None) -> None:
    for name in _REMOVED_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(environment)
    if cpuid_shim and ctypes.CDLL(cpuid_shim).hide_avx512():
        raise OSError("This machine cannot intercept CPUID, so --isa=avx2 is not supported.")


def _prepare_case(case: BenchmarkCase) -> str | None:
    _prepared_calls.clear()
    try:
        setup_function = pkgutil.resolve_name(case.setup_path)
    except ModuleNotFoundError as error:
        if str(error.name).startswith(("bench", "hadamard")):
            raise
        raise UnavailableError(f"{error.name} is not installed") from error
    _prepared_calls.append(setup_function(*case.arguments))
    gc.collect()
    return getattr(_prepared_calls[0], "variant", None)


def _time_prepared_call() -> float:
    return time_call(_prepared_calls[0])
