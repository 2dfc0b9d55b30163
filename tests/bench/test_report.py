"""Generation of docs/speed.md from saved results."""

import json
import re
import subprocess
import sys

import pytest

from bench.results import Result, format_duration
from bench.workloads import CORE_WORKLOADS

report = pytest.importorskip("bench.report")
SPEED_PAGE = (report.ROOT / "docs" / "speed.md").read_text(encoding="utf-8")


def create_result(test, workload, ratio, *, is_reportable=True, **metadata):
    metadata = {
        "workload": workload,
        "backend": "numpy",
        "step_count": 1000,
        "flops": 10**8,
        **metadata,
    }
    return Result(test, workload, 1.0, "jax", ratio, None, metadata, is_reportable)


@pytest.fixture
def save_run(tmp_path):
    """`save_run(*results)` saves a run in pytest-benchmark's format, with a rising timestamp."""
    files = []

    def write_run(*results, cores=2, isa="native"):
        hardware = {"cores": cores, "isa": isa, "gflops": 400, "microarchitecture": "test"}
        machine = {"cpu": {}, "machine": "x86_64", "python_version": "3.15"}
        run = {
            "datetime": str(len(files)),
            "machine_info": machine | {"hardware": hardware | {"gpus": [], "versions": {}}},
            "benchmarks": [{"extra_info": {"comparison": result._asdict()}} for result in results],
        }
        files.append(tmp_path / f"{len(files)}.json")
        files[-1].write_text(json.dumps(run))
        return files

    return write_run


def render_section(name, files):
    return report.update_sections(
        f"<!-- bench: {name} -->\nold\n<!-- end -->", report.load_saved_results(files)
    )


def test_fit_table_shows_speedups_geometric_mean_and_fraction_of_peak(save_run):
    table = render_section(
        "fit",
        save_run(
            *(
                create_result("fit", workload, 128 if workload == "wide" else 1)
                for workload in CORE_WORKLOADS
            )
        ),
    )
    assert "| classic | 1 ms | 1.00x | 25% |" in table
    assert "**2.00x**" in table and "old" not in table


def test_mean_is_omitted_for_a_subset_of_workloads(save_run):
    assert "mean" not in render_section("fit", save_run(create_result("fit", "small", 5)))


def test_latest_full_run_is_reported_even_if_slower(save_run):
    save_run(create_result("fit", "small", 5))
    save_run(create_result("fit", "small", 0.5))
    save_run(create_result("fit", "small", 7), isa="avx2")
    files = save_run(create_result("fit", "small", 9, is_reportable=False))
    assert "0.50x" in render_section("fit", files) and "7.00x" in render_section("fit_avx2", files)
    assert "| fit | JAX | small |" in render_section("slower_cases", files)


def test_new_seed_replaces_all_random_network_results(save_run):
    save_run(
        *(
            create_result("random", workload, 9, seed=1, description="first")
            for workload in ("00", "01")
        )
    )
    text = render_section(
        "random", save_run(create_result("random", "00", 3, seed=2, description="second"))
    )
    assert "--seed=2" in text and "**3.00x**" in text and "first" not in text


def test_results_from_different_machines_are_rejected(save_run):
    save_run(create_result("fit", "small", 5))
    with pytest.raises(ValueError, match=r"2 cores.*64 cores"):
        report.load_saved_results(save_run(create_result("fit", "deep", 5), cores=64))


def test_main_updates_page_and_writes_chart(save_run, tmp_path, monkeypatch):
    (tmp_path / "speed.md").write_text(SPEED_PAGE, encoding="utf-8")
    (file,) = save_run(*(create_result("fit", workload, 3) for workload in CORE_WORKLOADS))
    monkeypatch.setattr(sys, "argv", ["report", str(file), f"--docs={tmp_path}", "--gflops=200"])
    report.main()
    text = (tmp_path / "speed.md").read_text(encoding="utf-8")
    assert "| wide | 1 ms | 3.00x | 50% |" in text
    section_pattern = re.compile(r"<!-- bench.*?end -->", re.DOTALL)
    assert section_pattern.sub("", text) == section_pattern.sub("", SPEED_PAGE)
    assert (tmp_path / "images" / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_durations_have_three_significant_digits():
    assert [*map(format_duration, (6.123e-6, 999.7e-6, 0.25, 12.34))] == [
        "6.12 µs",
        "1 ms",
        "250 ms",
        "12.3 s",
    ]


@pytest.mark.slow
def test_benchmark_run_saves_result_and_hardware(tmp_path, monkeypatch):
    pytest.importorskip("optax")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # this variable disables benchmarks
    options = [
        "--quick",
        "--jobs=small",
        "--peers=jax",
        f"--benchmark-json={tmp_path / 'run.json'}",
    ]
    command = [sys.executable, "-m", "pytest", "bench/test_fit.py", "--on=numpy", *options]
    subprocess.run(command, cwd=report.ROOT, check=True, timeout=300)
    run = json.loads((tmp_path / "run.json").read_text())
    (benchmark,) = run["benchmarks"]
    result = Result(**benchmark["extra_info"]["comparison"])
    assert result.seconds == pytest.approx(benchmark["stats"]["min"])
    assert result.baseline == "jax" and "unroll" in result.variant and not result.is_reportable
    assert run["machine_info"]["hardware"]["gflops"] > 0


def test_fit_many_results_are_listed_by_backend(save_run):
    assert "| numpy | JAX's `vmap` | 2.00x |" in render_section(
        "many", save_run(create_result("many", "small", 2))
    )
