"""A training step of Burgers' equation, against the fastest of four forms in JAX."""

import pytest

from bench.fields.problems import STEPS_PER_EPOCH
from bench.timing import BenchmarkCase
from bench.workloads import BACKENDS


@pytest.mark.parametrize("backend", BACKENDS)
def test_burgers(compare_timings, quick, backend):
    epochs, device = 1 if quick else 10, BACKENDS[backend][1]
    setup_path = "bench.fields.with_{}:prepare_burgers"
    compare_timings(
        BenchmarkCase(
            f"hadamard on {backend}", setup_path.format("hadamard"), (backend, epochs), device
        ),
        BenchmarkCase("jax", setup_path.format("jax"), (device, epochs), device),
        rounds=3,
        step_count=epochs * STEPS_PER_EPOCH,
    )
