"""The time-to-accuracy benchmark runs, and its baselines implement the same algorithms."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hadamard as hd
from bench.accuracy import markdown
from bench.accuracy.comparisons import Comparison
from bench.accuracy.functions import FUNCTIONS
from bench.accuracy.numpy_model import compute_jacobian
from bench.accuracy.problems import create_smooth_problem
from bench.accuracy.runs import Run, measure_best_rate
from bench.implementations.with_hadamard import create_network
from bench.workloads import generate_parameters

PROBLEM = create_smooth_problem("borehole", dtype="float64").shrink()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_smooth_problem_has_standardized_targets(name):
    problem = create_smooth_problem(name)
    assert 2 <= problem.x.shape[1] <= 20
    assert problem.y.shape == (4096, 1)
    np.testing.assert_allclose([problem.y_test.mean(), problem.y_test.std()], [0, 1], atol=0.1)


def test_analytic_jacobian_matches_per_sample_gradients():
    net = create_network(PROBLEM.workload, "numpy")
    parameters = generate_parameters(PROBLEM.workload)
    gradients = net.gradients(PROBLEM.x, net.predict(PROBLEM.x) - 1, per_sample=True)
    expected = np.hstack([gradients[name].reshape(len(PROBLEM.x), -1) for name in parameters])
    np.testing.assert_allclose(compute_jacobian(parameters, PROBLEM.x), expected, atol=1e-12)


@pytest.mark.parametrize("optimizer", ["Adam", "SOAP"])
def test_jax_baseline_trains_to_the_same_parameters(optimizer):
    jax = pytest.importorskip("jax")
    from bench.accuracy.with_jax import compile_training

    epochs, lr = 45, 3e-3  # 90 steps: the early refreshes, a full interval and an incomplete one
    row_indices = np.tile(np.arange(len(PROBLEM.x)), epochs)
    with jax.enable_x64(True):
        parameters = compile_training(PROBLEM, optimizer.lower(), row_indices)(lr)
    net = create_network(PROBLEM.workload, "numpy")
    optimizer = getattr(hd, optimizer)(hd.Cosine(lr))
    net.fit(PROBLEM.x, PROBLEM.y, epochs=epochs, optimizer=optimizer, shuffle=False)
    for name, expected in net.parameters.items():
        np.testing.assert_allclose(parameters[name], expected, atol=1e-7, err_msg=name)


def test_diverged_learning_rates_are_not_selected():
    parameters = generate_parameters(PROBLEM.workload)
    results = {1: None, 2: {name: value * np.nan for name, value in parameters.items()}}
    run = measure_best_rate(PROBLEM, 1, lambda lr: results.get(lr, parameters), (1, 2, 3))
    assert run.lr == 3


@pytest.mark.parametrize(
    ("error", "baseline_error", "expected"),
    [(0.1, 0.1, "3.00x"), (0.1, 0.9, "> 3.00x"), (0.9, 0.1, "< 3.00x"), (0.9, 0.9, "unknown")],
)
def test_speedup_is_a_bound_if_the_target_error_is_not_reached(error, baseline_error, expected):
    runs = {
        "hadamard": [Run(1, 2.0, error)],
        "SciPy": [Run(1, 8.0, baseline_error)],
        "Optimistix": [Run(1, 6.0, baseline_error)],
    }
    text = markdown.format_levenberg_marquardt([Comparison("borehole", "8-1", 1, runs, 0.5)])
    assert text.endswith(f"**{expected}**")


def write_datasets(directory: Path) -> None:
    rng = np.random.default_rng(0)
    for split in ("train", "t10k"):
        for name, shape in {"images-idx3": (400, 3, 3), "labels-idx1": (400,)}.items():
            header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
            content = header + rng.integers(10, size=shape, dtype=np.uint8).tobytes()
            (directory / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    rows = [f"{income},{value},INLAND" for income, value in rng.uniform(size=(400, 2))]
    lines = ["median_income,median_house_value,ocean_proximity", ",0.5,INLAND", *rows]
    (directory / "california-housing.csv").write_text("\n".join(lines))


@pytest.mark.slow
def test_quick_run_writes_tables_json_and_plot(tmp_path):
    for module_name in ("matplotlib", "optax", "optimistix", "sklearn"):
        pytest.importorskip(module_name)
    write_datasets(tmp_path)
    json_path, plot_path = tmp_path / "results.json", tmp_path / "plot.png"
    options = ["--quick", "--data", tmp_path, "--json", json_path, "--plot", plot_path]
    output = subprocess.check_output(
        [sys.executable, "-X", "utf8", "-m", "bench.accuracy", *options],
        cwd=Path(__file__).parents[2],
        encoding="utf-8",
    )
    for label in ("borehole", "Optimistix", "Fashion-MNIST", "California", "geometric mean"):
        assert label in output
    results = json.loads(json_path.read_text())
    assert list(results) == ["soap", "lm", "lbfgs", "datasets"]
    assert all(runs[-1]["error"] <= 0.1 for runs in results["lm"][0]["runs"].values())
    assert all(run["epochs"] == 10 for (run,) in results["lbfgs"][0]["runs"].values())
    assert plot_path.stat().st_size
