"""Creates benchmark cases for the functions in `implementations/`."""

from typing import Any

from bench.timing import BenchmarkCase
from bench.workloads import BACKENDS, Workload


def create_hadamard_case(
    function_name: str, workload: Workload, backend: str, *arguments: Any
) -> BenchmarkCase:
    setup_path = f"bench.implementations.with_hadamard:{function_name}"
    return BenchmarkCase(
        f"hadamard on {backend}", setup_path, (workload, backend, *arguments), BACKENDS[backend][1]
    )


def create_baseline_case(
    baseline: str, function_name: str, workload: Workload, backend: str, *arguments: Any
) -> BenchmarkCase:
    """Return a case for `baseline`, on the device that hadamard's `backend` uses."""
    device = BACKENDS[backend][1]
    return BenchmarkCase(
        baseline,
        f"bench.implementations.with_{baseline}:{function_name}",
        (workload, device, *arguments),
        device,
    )


def create_fit_cases(
    baseline: str, workload: Workload, backend: str, epochs: int, search_mode: str
) -> tuple[BenchmarkCase, BenchmarkCase]:
    """Return the cases that train `workload` with hadamard and with `baseline`."""
    return (
        create_hadamard_case("prepare_fit", workload, backend, epochs),
        create_baseline_case(baseline, "prepare_fit", workload, backend, epochs, search_mode),
    )
