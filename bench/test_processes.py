"""The costs of a new process: startup, compilation, and contention for cores."""

import os

import numpy as np
import pytest

from bench.timing import BenchmarkCase
from bench.workloads import CORE_WORKLOADS, WORKLOADS, generate_data

_MODULE_PREFIX = "bench.processes:"


@pytest.mark.parametrize("workload", CORE_WORKLOADS)
def test_startup(compare_timings, scale_workload, tmp_path, workload):
    """Time from interpreter startup to the end of the first epoch, on data in .npy files."""
    workload, _ = scale_workload(WORKLOADS[workload])
    for name, array in zip("xy", generate_data(workload), strict=True):
        np.save(tmp_path / name, array)
    case, baseline = (
        BenchmarkCase(library, _MODULE_PREFIX + "prepare_startup", (workload, library, tmp_path))
        for library in ("hadamard", "jax")
    )
    compare_timings(case, baseline, rounds=2)
    for file in tmp_path.iterdir():
        file.unlink()  # pytest would retain these large files


@pytest.mark.parametrize("workload", WORKLOADS)
def test_compile(compare_timings, workload):
    compare_timings(
        BenchmarkCase("hadamard", _MODULE_PREFIX + "prepare_compile", (WORKLOADS[workload],)),
        None,
        rounds=2,
    )


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot pin processes to cores")
@pytest.mark.parametrize("workload", ["classic", "default", "small", "deep"])
def test_contention(compare_timings, scale_workload, workload):
    """Four processes that train concurrently on two cores, against a single process."""
    workload, epochs = scale_workload(WORKLOADS[workload], 3)
    contended_case, single_case = (
        BenchmarkCase(
            name, _MODULE_PREFIX + "prepare_contention", (workload, process_count, epochs)
        )
        for name, process_count in {"four processes": 4, "one process": 1}.items()
    )
    compare_timings(contended_case, single_case, rounds=3)
