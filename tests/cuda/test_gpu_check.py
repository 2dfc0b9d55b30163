"""bench/gpu_check.py continues after a failure, and fails a stage whose GPU tests were skipped."""

import json

import pytest

from bench import gpu_check
from bench.gpu_check import Stage
from bench.results import Result
from bench.workloads import CORE_WORKLOADS

TEST_BODIES = {
    "failing": "assert 0",
    "hanging": "import time; time.sleep(600)",
    "no_gpu": "import pytest; pytest.skip('the cupy backend cannot run')",
    "passing": "pass",
}


def create_stage(directory, name):
    path = directory / f"test_{name}.py"
    path.write_text(f"def test_first(): pass\ndef test_second(): {TEST_BODIES[name]}\n")
    return Stage(name, 1, [str(path), f"--rootdir={directory}"])


def test_later_stages_run_after_a_failure_and_write_logs(tmp_path):
    stages = [create_stage(tmp_path, name) for name in ("failing", "no_gpu", "passing")]
    stages.append(Stage("sanitizer", 1, [], ("no-such-sanitizer",)))
    assert not gpu_check.run_stages(stages, tmp_path, 600, report_speed=True)
    outcomes = json.loads((tmp_path / "summary.json").read_text())["stages"]
    expected = ["failed", "failed", "passed", "not installed"]
    assert [outcome["outcome"] for outcome in outcomes.values()] == expected
    assert "assert 0" in (tmp_path / "failing.log").read_text()


def test_stage_is_terminated_on_timeout(tmp_path):
    assert (
        gpu_check.run_stage(create_stage(tmp_path, "hanging"), tmp_path, 2)["outcome"]
        == "timed out"
    )


def test_grace_period_does_not_shorten_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "_GRACE_SECONDS", 600)
    assert (
        gpu_check.run_stage(create_stage(tmp_path, "passing"), tmp_path, 60)["outcome"] == "passed"
    )


@pytest.mark.parametrize("dry_run", [False, True])
def test_no_stage_loads_the_benchmark_plugin_under_xdist(tmp_path, dry_run):
    stages = gpu_check.create_stages(tmp_path, dry_run=dry_run)
    xdist_arguments = [stage.arguments for stage in stages if "-n" in stage.arguments]
    assert xdist_arguments and all("no:benchmark" in arguments for arguments in xdist_arguments)


def test_each_workload_is_compared_with_fastest_baseline(tmp_path):
    def save_results(baseline, timings):
        results = [
            Result("fit", workload, 1.0, baseline, seconds, None, {"workload": workload}, False)
            for workload, seconds in zip(CORE_WORKLOADS, timings, strict=True)
        ]
        benchmarks = [{"extra_info": {"comparison": result._asdict()}} for result in results]
        (tmp_path / f"fit_{baseline}.json").write_text(json.dumps({"benchmarks": benchmarks}))

    save_results("jax", [4.0] * 7)
    assert gpu_check.summarize_speedups(tmp_path)["targets"] == {}
    save_results("torch", [9.0] * 6 + [0.5])
    mean, worst = gpu_check.summarize_speedups(tmp_path)["targets"].values()
    assert mean == {"ratio": pytest.approx(2 ** (11 / 7)), "target": 2.0, "met": True}
    assert worst == {"ratio": 0.5, "target": 1.2, "met": False}


def test_summary_names_fastest_schedule_per_workload(tmp_path):
    results = [
        Result(
            "schedules",
            "",
            4e-6,
            name,
            seconds,
            None,
            {"workload": workload, "network_count": 1},
            False,
        )
        for workload, name, seconds in [
            ("a", "grid", 3e-6),
            ("a", "block", 2e-6),
            ("b", "grid", 5e-6),
        ]
    ]
    benchmarks = [{"extra_info": {"comparison": result._asdict()}} for result in results]
    (tmp_path / "schedules.json").write_text(json.dumps({"benchmarks": benchmarks}))
    assert gpu_check.summarize_speedups(tmp_path)["schedules"] == {
        "a x 1": "block should be the default: 2 µs per step against 4 µs",
        "b x 1": "the default should stay: 4 µs per step",
    }
