"""On a GPU: TF32, `predict`, XLA's command buffers, the other schedules, and cuBLAS."""

import pytest

from bench.cases import create_baseline_case, create_hadamard_case
from bench.implementations.cuda_matmul import BATCH_COUNT, MatMulShape
from bench.timing import BenchmarkCase
from bench.workloads import BACKENDS, CORE_WORKLOADS

# With these flags, XLA captures the entire scan as a CUDA graph, including its loop.
COMMAND_BUFFER_FLAGS = (
    "--xla_gpu_enable_command_buffer=FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,WHILE,CONDITIONAL "
    "--xla_gpu_graph_min_graph_size=1"
)
MATMUL_SHAPES = {
    "16384x64x64": MatMulShape(16384, 64, 64),
    "512x1024x1024": MatMulShape(512, 1024, 1024),
    "512x1024x1024 gradient": MatMulShape(512, 1024, 1024, is_gradient=True),
    "4096x2048x2048": MatMulShape(4096, 2048, 2048),
    "4096x2048x2048 gradient": MatMulShape(4096, 2048, 2048, is_gradient=True),
}
SCHEDULE_CASES = [
    *((workload, 1, "grid") for workload in CORE_WORKLOADS),
    # The state of these two fits in shared memory.
    *((workload, 1, "block") for workload in ("classic", "small")),
    *(("small", 256, schedule) for schedule in ("grid", "block")),
]

on_gpu = pytest.mark.parametrize("backend", ["cupy"])
on_gpu_or_cpu = pytest.mark.parametrize("backend", ["cupy", "numpy"])


@pytest.fixture(autouse=True)
def _run_on_cpu_only_when_quick(backend, quick):
    """The CPU cases exist so that `bench.gpu_bundle` can check that these benchmarks run."""
    if BACKENDS[backend][1] == "cpu" and not quick:
        pytest.skip("on a CPU, this benchmark runs only under --quick")


@on_gpu_or_cpu
@pytest.mark.parametrize("workload", CORE_WORKLOADS)
def test_command_buffers(
    compare_timings, scale_workload, get_baseline_tuning_mode, workload, backend
):
    workload, epochs = scale_workload(CORE_WORKLOADS[workload])
    baseline = create_baseline_case(
        "jax", "prepare_fit", workload, backend, epochs, get_baseline_tuning_mode("short")
    )
    baseline = baseline._replace(name="jax_command_buffers", xla_flags=COMMAND_BUFFER_FLAGS)
    compare_timings(
        create_hadamard_case("prepare_fit", workload, backend, epochs),
        baseline,
        rounds=3,
        step_count=epochs * workload.steps_per_epoch,
    )


@on_gpu_or_cpu
@pytest.mark.parametrize("workload", ["field", "wide"])  # dominated by matrix multiplication
def test_tf32(compare_timings, scale_workload, get_baseline_tuning_mode, workload, backend):
    workload, epochs = scale_workload(CORE_WORKLOADS[workload]._replace(precision="fast"))
    baseline = create_baseline_case(
        "jax", "prepare_fit", workload, backend, epochs, get_baseline_tuning_mode("short")
    )
    compare_timings(
        create_hadamard_case("prepare_fit", workload, backend, epochs),
        baseline,
        rounds=3,
        step_count=epochs * workload.steps_per_epoch,
    )


@on_gpu_or_cpu
@pytest.mark.parametrize("workload", ["tabular", "field", "wide"])
def test_device_predict(compare_timings, scale_workload, workload, backend):
    workload, _ = scale_workload(CORE_WORKLOADS[workload])
    function_name = "prepare_predict_on_device"
    compare_timings(
        create_hadamard_case(function_name, workload, backend),
        create_baseline_case("jax", function_name, workload, backend),
        row_count=workload.row_count,
    )


@on_gpu_or_cpu
@pytest.mark.parametrize(("workload", "network_count", "schedule"), SCHEDULE_CASES)
def test_schedules(compare_timings, scale_workload, workload, network_count, schedule, backend):
    """A ratio below 1 means that `schedule` is faster than the default."""
    workload = CORE_WORKLOADS[workload]
    if network_count > 1:
        workload = workload._replace(row_count=16_000)
    workload, epochs = scale_workload(workload, 4)
    default_backend = "cupy" if backend == "cupy" else "emulated"
    if default_backend == "emulated":
        workload = workload._replace(widths=(4, 6, workload.widths[-1]))
        network_count = min(network_count, 2)

    def create_case(name, variant):
        setup_path = "bench.implementations.cuda_schedules:prepare_fit"
        return BenchmarkCase(
            name, setup_path, (workload, variant, network_count, epochs), BACKENDS[backend][1]
        )

    forced_case = create_case(schedule, f"{default_backend}_{schedule}")
    compare_timings(
        create_case("default", default_backend),
        forced_case,
        rounds=2,
        step_count=epochs * workload.steps_per_epoch,
    )


@on_gpu
@pytest.mark.parametrize("precision", ["full", "fast"])
@pytest.mark.parametrize("shape", MATMUL_SHAPES)
def test_products(compare_timings, shape, precision, backend):
    arguments, module = (MATMUL_SHAPES[shape], precision), "bench.implementations.cuda_matmul"
    generated = BenchmarkCase("hadamard on cupy", f"{module}:prepare_generated", arguments, "gpu")
    cublas = BenchmarkCase("cuBLAS", f"{module}:prepare_cublas", arguments, "gpu")
    compare_timings(generated, cublas, rounds=2, step_count=BATCH_COUNT)
