"""Benchmarks that start new processes. `python -m bench.processes` is the child's entry point."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from bench.timing import BenchmarkCase, Call, ElapsedSeconds, UnavailableError, Worker
from bench.workloads import Workload, generate_data


def prepare_startup(workload: Workload, library: str, directory: Path) -> Call:
    if not importlib.util.find_spec(library):
        raise UnavailableError(f"{library} is not installed")

    def call() -> ElapsedSeconds:
        start = time.time()  # wall-clock time, which is comparable between processes
        return ElapsedSeconds(
            _run_in_subprocess("first_epoch", workload, library, str(directory)) - start
        )

    return call


def prepare_compile(workload: Workload) -> Call:
    return lambda: ElapsedSeconds(_run_in_subprocess("compile", workload))


def prepare_contention(workload: Workload, process_count: int, epochs: int) -> Call:
    """Train in `process_count` processes on the same two cores, and time the slowest."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # inherited by the workers
    case = BenchmarkCase(
        "hadamard", "bench.implementations.with_hadamard:prepare_fit", (workload, "numpy", epochs)
    )
    workers = [Worker({}) for _ in range(process_count)]
    thread_pool = ThreadPoolExecutor(process_count)
    list(thread_pool.map(lambda worker: worker.prepare_case(case), workers))
    return lambda: ElapsedSeconds(max(thread_pool.map(Worker.time_call, workers)))


def _run_in_subprocess(task: str, *arguments: Any) -> float:
    command = [sys.executable, "-m", __name__, task, json.dumps(arguments)]
    root = Path(__file__).parents[1]
    return float(subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout)


def _run_first_epoch(workload: Workload, library: str, directory: str) -> float:
    """Return the wall-clock time after one epoch. JAX uses unroll=1, which compiles fastest."""
    x, y = (np.load(Path(directory, f"{name}.npy")) for name in "xy")
    if library == "jax":
        import jax

        from bench.implementations.with_jax import Trainer, Variant

        Trainer(workload, jax.device_put((x, y)), Variant()).fit(1)
    else:
        from bench.implementations.with_hadamard import create_network, train_network

        train_network(create_network(workload, "numpy"), workload, x, y, epochs=1)
    return time.time()


def _measure_compile_time(workload: Workload) -> float:
    """Return the time of a process's first `fit` minus that of its second, on two batches."""
    from bench.implementations.with_hadamard import create_network, train_network

    net = create_network(workload, "numpy")
    x, y = generate_data(workload._replace(row_count=2 * workload.batch_size))
    start = time.perf_counter()
    train_network(net, workload, x, y, epochs=1)
    first_fit_end = time.perf_counter()
    train_network(net, workload, x, y, epochs=1)
    second_fit_end = time.perf_counter()
    return (first_fit_end - start) - (second_fit_end - first_fit_end)


def main() -> None:
    task = {"first_epoch": _run_first_epoch, "compile": _measure_compile_time}[sys.argv[1]]
    (widths, *other_fields), *arguments = json.loads(sys.argv[2])
    print(task(Workload(tuple(widths), *other_fields), *arguments))


if __name__ == "__main__":
    main()
