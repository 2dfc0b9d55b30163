"""`fit` on randomly generated networks, for which the library cannot have been tuned."""

import pytest

from bench.cases import create_fit_cases
from bench.workloads import generate_workload

NETWORK_COUNT = 40


@pytest.mark.parametrize("backend", ["numpy"])
@pytest.mark.parametrize("workload", [f"{index:02}" for index in range(NETWORK_COUNT)])
def test_random(
    compare_timings, scale_workload, get_baseline_tuning_mode, pytestconfig, workload, backend
):
    seed = pytestconfig.getoption("seed")
    workload, epochs = scale_workload(generate_workload(seed, int(workload)))
    widths = "-".join(map(str, workload.widths))
    compare_timings(
        *create_fit_cases("jax", workload, backend, epochs, get_baseline_tuning_mode("short")),
        rounds=3,
        seed=seed,
        step_count=epochs * workload.steps_per_epoch,
        description=f"{widths}, {workload.activation}, {workload.loss}, {workload.optimizer}, "
        f"{workload.dtype}, batch {workload.batch_size}",
    )
