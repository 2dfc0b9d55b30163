"""The cost of batch norm, residuals, dropout and clipping, custom activations and monitoring."""

import pytest

from bench.cases import create_fit_cases, create_hadamard_case
from bench.workloads import BACKENDS, WORKLOADS


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("workload", ["remedies"])
def test_remedies(compare_timings, scale_workload, get_baseline_tuning_mode, workload, backend):
    """Batch norm, residual blocks, dropout and gradient norm clipping, combined."""
    workload, epochs = scale_workload(WORKLOADS[workload])
    compare_timings(
        *create_fit_cases("jax", workload, backend, epochs, get_baseline_tuning_mode("full")),
        rounds=3,
        step_count=epochs * workload.steps_per_epoch,
        flops=workload.flops_per_step,
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("workload", ["small"])
def test_custom_tanh(compare_timings, scale_workload, workload, backend):
    workload, epochs = scale_workload(WORKLOADS[workload])
    custom_case = create_hadamard_case(
        "prepare_fit", workload._replace(activation="custom_tanh"), backend, epochs
    )
    builtin_case = create_hadamard_case("prepare_fit", workload, backend, epochs)._replace(
        name="the built-in tanh"
    )
    compare_timings(
        custom_case, builtin_case, rounds=7, step_count=epochs * workload.steps_per_epoch
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("workload", ["classic", "default", "small", "deep"])
def test_monitor(compare_timings, scale_workload, workload, backend):
    workload, epochs = scale_workload(WORKLOADS[workload], 5)
    monitored_case = create_hadamard_case(
        "prepare_fit", workload, backend, epochs, {"monitor": True}
    )
    unmonitored_case = create_hadamard_case("prepare_fit", workload, backend, epochs)._replace(
        name="no monitoring"
    )
    compare_timings(monitored_case, unmonitored_case, step_count=epochs * workload.steps_per_epoch)
