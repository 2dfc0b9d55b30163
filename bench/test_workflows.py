"""An actor-critic update against PyTorch, and `fit` on blocks against `fit` on arrays."""

import pytest

from bench.timing import BenchmarkCase
from bench.workloads import WORKLOADS


def test_actor_critic(compare_timings, quick):
    pytest.importorskip("torch")
    update_count, setup_path = 5 if quick else 300, "bench.implementations.actor_critic:prepare_{}"
    compare_timings(
        BenchmarkCase("hadamard on numpy", setup_path.format("hadamard"), (update_count,)),
        BenchmarkCase("torch", setup_path.format("torch"), (update_count,)),
        step_count=update_count,
    )


@pytest.mark.parametrize("workload", ["default", "small", "tabular", "deep"])
def test_blocks(compare_timings, scale_workload, workload, tmp_path):
    workload, epochs = scale_workload(WORKLOADS[workload])
    cases = (
        BenchmarkCase(
            label,
            "bench.implementations.hadamard_calls:prepare_call",
            (call_name, workload, "numpy", epochs, tmp_path),
        )
        for label, call_name in (("hadamard on blocks", "fit_on_blocks"), ("arrays", "fit"))
    )
    compare_timings(*cases)
