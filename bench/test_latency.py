"""`predict` and `step`, from NumPy arrays, against jitted JAX functions."""

import pytest

from bench.cases import create_baseline_case, create_hadamard_case
from bench.workloads import WORKLOADS

STEP_COUNT = 200


@pytest.mark.parametrize("backend", ["numpy"])
@pytest.mark.parametrize("row_count", [1, 100, 1_000_000])
@pytest.mark.parametrize("workload", ["small", "tabular"])
def test_predict(compare_timings, quick, workload, row_count, backend):
    workload = WORKLOADS[workload]._replace(row_count=min(row_count, 1000) if quick else row_count)
    rounds = 3 if row_count > 1000 else 9
    compare_timings(
        create_hadamard_case("prepare_predict", workload, backend),
        create_baseline_case("jax", "prepare_predict", workload, backend),
        rounds=rounds,
    )


@pytest.mark.parametrize("backend", ["numpy"])
@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize("workload", ["small"])
def test_step(compare_timings, workload, batch_size, backend):
    workload = WORKLOADS[workload]._replace(
        batch_size=batch_size, row_count=batch_size * STEP_COUNT
    )
    compare_timings(
        create_hadamard_case("prepare_step", workload, backend),
        create_baseline_case("jax", "prepare_step", workload, backend),
        rounds=9,
        step_count=STEP_COUNT,
    )
