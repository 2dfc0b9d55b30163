"""`fit` on the core workloads, against each baseline that supports the backend's device."""

import pytest

from bench.cases import create_baseline_case, create_fit_cases, create_hadamard_case
from bench.workloads import CORE_WORKLOADS
from hadamard_numpy.target import get_host_target

BACKENDS_AND_BASELINES = [
    ("numpy", "jax"),
    ("numpy", "torch"),
    ("numpy", "sklearn"),
    ("jax", "jax"),
    ("cupy", "jax"),
    ("cupy", "torch"),
    ("jax_gpu", "jax"),
]


@pytest.mark.parametrize(("backend", "baseline"), BACKENDS_AND_BASELINES)
@pytest.mark.parametrize("workload", CORE_WORKLOADS)
def test_fit(
    compare_timings, scale_workload, get_baseline_tuning_mode, workload, backend, baseline
):
    # The slower baselines run fewer epochs. This raises the relative cost of hadamard's input
    # validation, so it does not inflate the speedup.
    epochs, rounds = (10, 3) if baseline == "jax" else (3, 2)
    workload, epochs = scale_workload(CORE_WORKLOADS[workload], epochs)
    compare_timings(
        *create_fit_cases(baseline, workload, backend, epochs, get_baseline_tuning_mode("full")),
        rounds=rounds,
        step_count=epochs * workload.steps_per_epoch,
        flops=workload.flops_per_step,
    )


@pytest.mark.parametrize("backend", ["numpy"])
@pytest.mark.parametrize(
    ("baseline", "baseline_precision"),
    [("jax", "full"), ("jax", "bfloat16"), ("torch", "bfloat16")],
)
@pytest.mark.parametrize("workload", CORE_WORKLOADS)
def test_bfloat16(
    compare_timings,
    scale_workload,
    get_baseline_tuning_mode,
    workload,
    baseline,
    baseline_precision,
    backend,
):
    if not get_host_target("fast").bfloat16_instruction:
        pytest.skip("this CPU has no bfloat16 instructions")
    workload, epochs = scale_workload(CORE_WORKLOADS[workload], 3)
    baseline_workload = workload._replace(precision=baseline_precision)
    compare_timings(
        create_hadamard_case("prepare_fit", workload._replace(precision="fast"), backend, epochs),
        create_baseline_case(
            baseline,
            "prepare_fit",
            baseline_workload,
            backend,
            epochs,
            get_baseline_tuning_mode("full"),
        ),
        rounds=3,
        step_count=epochs * workload.steps_per_epoch,
    )


@pytest.mark.parametrize("backend", ["numpy"])
@pytest.mark.parametrize("workload", ["classic", "default", "wide"])
def test_fashion_mnist(
    compare_timings, scale_workload, get_baseline_tuning_mode, pytestconfig, workload, backend
):
    if not (data_directory := pytestconfig.getoption("data")):
        pytest.skip("--data is not set")
    workload = CORE_WORKLOADS[workload]._replace(data_directory=data_directory)
    workload, epochs = scale_workload(workload, 3)
    compare_timings(
        *create_fit_cases("jax", workload, backend, epochs, get_baseline_tuning_mode("short")),
        rounds=3,
        step_count=epochs * workload.steps_per_epoch,
    )
