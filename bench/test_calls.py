"""The methods in `CALLS` at sizes 1x and 10x, against plain JAX or NumPy."""

import pytest

from bench.timing import BenchmarkCase
from bench.workloads import Workload

BASE_WORKLOAD = Workload(
    (54, 128, 128, 7), "relu", "cross_entropy", "adam", batch_size=100, row_count=1_000
)
# Each call's workload at sizes 1 and 10. A call that takes no rows scales the parameters.
WORKLOADS_BY_ROW_SCALE = {1: BASE_WORKLOAD, 10: BASE_WORKLOAD._replace(row_count=10_000)}
SMALL_WORKLOADS_BY_ROW_SCALE = {1: BASE_WORKLOAD._replace(row_count=100), 10: BASE_WORKLOAD}
SCALED_WIDTHS = {1: BASE_WORKLOAD, 10: BASE_WORKLOAD._replace(widths=(54, 468, 468, 7))}
CALLS = {
    "classify": WORKLOADS_BY_ROW_SCALE,
    "cost": WORKLOADS_BY_ROW_SCALE,
    "gradients": WORKLOADS_BY_ROW_SCALE,
    "per_sample_gradients": SMALL_WORKLOADS_BY_ROW_SCALE,
    "directional_derivative": WORKLOADS_BY_ROW_SCALE,
    "backpropagate": WORKLOADS_BY_ROW_SCALE,
    "jacobian": WORKLOADS_BY_ROW_SCALE,
    "diagnose": WORKLOADS_BY_ROW_SCALE,
    "pretrain": WORKLOADS_BY_ROW_SCALE,
    "save": SCALED_WIDTHS,
    "load": SCALED_WIDTHS,
    "fit_with_validation": WORKLOADS_BY_ROW_SCALE,
    "fit_with_weights": WORKLOADS_BY_ROW_SCALE,
    "fit_on_a_frame": WORKLOADS_BY_ROW_SCALE,
    "fit_on_blocks": WORKLOADS_BY_ROW_SCALE,
    "fit_with_metrics": WORKLOADS_BY_ROW_SCALE,
    "fit_with_checkpoint": WORKLOADS_BY_ROW_SCALE,
    "fit_with_ema": WORKLOADS_BY_ROW_SCALE,
    "step_with_loss_parameters": SMALL_WORKLOADS_BY_ROW_SCALE,
    "evaluate": WORKLOADS_BY_ROW_SCALE,
    "vjp": WORKLOADS_BY_ROW_SCALE,
    "as_function": WORKLOADS_BY_ROW_SCALE,
    "apply_gradients": SCALED_WIDTHS,
    "update_from": SCALED_WIDTHS,
    "copy": SCALED_WIDTHS,
    "slice_layers": SCALED_WIDTHS,
}


@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize("size", [1, 10])
@pytest.mark.parametrize("workload", CALLS)
def test_call(
    compare_timings, scale_workload, get_baseline_tuning_mode, tmp_path, workload, size, backend
):
    if workload == "fit_on_a_frame":
        pytest.importorskip("pandas")
    call_name = workload
    workload, epochs = scale_workload(CALLS[call_name][size])
    case = BenchmarkCase(
        f"hadamard on {backend}",
        "bench.implementations.hadamard_calls:prepare_call",
        (call_name, workload, backend, epochs, tmp_path),
    )
    baseline = BenchmarkCase(
        "jax",
        "bench.implementations.jax_calls:prepare_call",
        (call_name, workload, epochs, tmp_path, get_baseline_tuning_mode("short")),
    )
    compare_timings(case, baseline)
