"""`fit_many` on small networks, against sequential `fit` calls and against JAX's `vmap`."""

import pytest

from bench.timing import BenchmarkCase
from bench.workloads import BACKENDS, CORE_WORKLOADS

CASES = [
    ("numpy", "sequential", 32),
    ("numpy", "vmap", 32),
    ("jax", "vmap", 32),
    ("cupy", "vmap", 256),
    ("jax_gpu", "vmap", 256),
]


@pytest.mark.parametrize(("backend", "baseline", "network_count"), CASES)
def test_many(compare_timings, scale_workload, quick, backend, baseline, network_count):
    workload, epochs = scale_workload(CORE_WORKLOADS["small"]._replace(row_count=16_000))
    device = BACKENDS[backend][1]
    if quick:
        network_count = 3

    def create_case(name, function_name, backend_or_device):
        setup_path = f"bench.implementations.many_networks:{function_name}"
        return BenchmarkCase(
            name, setup_path, (workload, backend_or_device, network_count, epochs), device
        )

    baseline_cases = {
        "sequential": create_case(
            "sequential fits on one thread", "prepare_sequential_fits", backend
        ),
        "vmap": create_case("jax", "prepare_vmapped_fit", device),
    }
    case = create_case(f"hadamard on {backend}", "prepare_fit_many", backend)
    compare_timings(
        case,
        baseline_cases[baseline],
        rounds=3,
        step_count=network_count * epochs * workload.steps_per_epoch,
        flops=workload.flops_per_step,
    )
