"""Tests and benchmarks the CUDA backend on a GPU, offline and in under 15 minutes.

    python -m bench.gpu_check OUTPUT_DIRECTORY

Each stage is a subprocess with a fraction of the total time as its timeout. A failure or timeout
does not stop the later stages. Logs are written to the output directory as the stages run, and
`summary.json` after each stage.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple
from xml.etree import ElementTree

from bench.results import Result, parse_results
from bench.workloads import CORE_WORKLOADS

ROOT = Path(__file__).parents[1]
_GRACE_SECONDS = 8  # for pytest to write its report after SIGINT
_SCHEDULE_TESTS = "tests/cuda/test_schedules.py"
_FIT_STAGES = ("fit_jax", "fit_torch", "command_buffers")
# The benchmarks in bench/test_gpu.py, each with its `Stage.time_weight`.
_GPU_BENCHMARKS = {
    "schedules": 70, "products": 25, "device_predict": 20, "tf32": 35, "command_buffers": 85,
}  # fmt: skip


class Stage(NamedTuple):
    name: str
    time_weight: float  # relative time budget; unused time goes to the later stages
    arguments: list[str]  # for pytest
    wrapper: tuple[str, ...] = ()  # a command that runs pytest


def create_stages(output_directory: Path, *, dry_run: bool) -> list[Stage]:
    """A dry run uses the emulator and the CPU instead of a GPU, and `--quick` benchmarks."""
    cuda_backend, benchmark_backend = ("emulated", "numpy") if dry_run else ("cupy", "cupy")
    schedule_backends = ",".join(
        f"{cuda_backend}_{name}" for name in ("persistent", "grid", "block")
    )
    other_backends = f"{schedule_backends},{'direct' if dry_run else 'cupy_direct'},jax"
    # Before version 5.3, pytest-benchmark warns at start-up under xdist, and warnings are errors.
    xdist_options = ["-p", "no:benchmark", "-n", str(max(1, min(12, (os.cpu_count() or 1) - 1)))]
    shared_suite_options = [
        "-m",
        "shared and not slow",
        "--continue-on-collection-errors",
        *xdist_options,
    ]
    agreement_tests = [_SCHEDULE_TESTS, "tests/network/test_agreement.py"]

    def create_sanitizer_stage(tool: str) -> Stage:
        wrapper = ("compute-sanitizer", f"--tool={tool}", "--error-exitcode=1")
        tests = [
            _SCHEDULE_TESTS,
            "-k",
            "each_schedule",
            f"--backends={cuda_backend},{schedule_backends}",
        ]
        return Stage(tool, 50, tests, () if dry_run else wrapper)

    def create_benchmark_stage(name: str, time_weight: float, file: str, *options: str) -> Stage:
        duration_options = ["--quick"] if dry_run else ["--rounds=3"]
        json_option = f"--benchmark-json={output_directory / name}.json"
        return Stage(name, time_weight, [f"bench/{file}", *options, *duration_options, json_option])

    fit_arguments = [
        "test_fit.py::test_fit",
        f"--on={benchmark_backend}",
        *(["--jobs=small"] if dry_run else []),
    ]
    gpu_benchmarks = [
        create_benchmark_stage(
            name, time_weight, f"test_gpu.py::test_{name}", f"--on={benchmark_backend}"
        )
        for name, time_weight in _GPU_BENCHMARKS.items()
        if not (dry_run and name == "products")
    ]
    return [
        Stage("calls", 15, ["tests/cuda/test_creation.py"]),
        Stage("suite", 90, ["tests", *shared_suite_options, f"--backends={cuda_backend}"]),
        Stage(
            "grid_suite", 90, ["tests", *shared_suite_options, f"--backends={cuda_backend}_grid"]
        ),
        Stage(
            "variants",
            35,
            [*agreement_tests, *shared_suite_options, f"--backends={other_backends}"],
        ),
        create_sanitizer_stage("memcheck"),
        create_sanitizer_stage("racecheck"),
        create_benchmark_stage("many", 30, "test_many.py", f"--on={benchmark_backend}"),
        create_benchmark_stage("fit_jax", 130, *fit_arguments, "--peers=jax"),
        # `torch.compile` on seven workloads would exceed the timeout.
        create_benchmark_stage("fit_torch", 45, *fit_arguments, "--peers=torch", "--search=short"),
        *gpu_benchmarks,
    ]


def run_stage(stage: Stage, output_directory: Path, timeout: float) -> dict[str, Any]:
    if stage.wrapper and not shutil.which(stage.wrapper[0]):
        return {"outcome": "not installed"}
    report_path, start = output_directory / f"{stage.name}.xml", time.monotonic()
    report_path.unlink(missing_ok=True)
    pytest_command = [
        sys.executable,
        "-m",
        "pytest",
        "-v",
        "-rfEs",
        "--tb=short",
        f"--junitxml={report_path}",
    ]
    # Several processes share the GPU, and by default JAX preallocates 75% of its memory.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    with (output_directory / f"{stage.name}.log").open("w") as log:
        process = subprocess.Popen(
            [*stage.wrapper, *pytest_command, *stage.arguments],
            stdout=log,
            stderr=subprocess.STDOUT,
            cwd=ROOT,
            env=environment,
            start_new_session=True,
        )
        finished = _wait_for_process(process, timeout)
    counts = _count_outcomes(report_path)
    if not finished:
        outcome = "timed out"
    elif process.returncode == 0 and counts["passed"] > 0 and not counts["unavailable"]:
        outcome = "passed"
    else:
        outcome = "failed"
    return {"outcome": outcome, "seconds": round(time.monotonic() - start), **counts}


def _wait_for_process(process: subprocess.Popen[bytes], timeout: float) -> bool:
    """Return whether `process` exited within `timeout`. Always terminate its process group."""
    try:
        process.wait(max(0.0, timeout))
        return True
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        return False
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _count_outcomes(report_path: Path) -> dict[str, int]:
    """Count test outcomes. A skip for a missing backend or GPU counts as unavailable."""
    counts = dict.fromkeys(("passed", "failed", "skipped", "unavailable"), 0)
    with suppress(FileNotFoundError, ElementTree.ParseError):  # the process was killed
        for case in ElementTree.parse(report_path).iterfind(".//testcase[@name]"):
            if (skip := case.find("skipped")) is not None:
                reason = skip.get("message", "")
                is_unavailable = "backend cannot run" in reason or "no GPU" in reason
                counts["unavailable" if is_unavailable else "skipped"] += 1
            else:
                has_failed = case.find("failure") is not None or case.find("error") is not None
                counts["failed" if has_failed else "passed"] += 1
    return counts


def load_results(path: Path) -> list[Result]:
    with suppress(FileNotFoundError, json.JSONDecodeError):  # the stage ended before writing it
        return parse_results(json.loads(path.read_text()))
    return []


def summarize_speedups(output_directory: Path) -> dict[str, Any]:
    """Return hadamard's speedup over each baseline, and the targets that have enough results."""
    ratios: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for name in _FIT_STAGES:
        for result in load_results(output_directory / f"{name}.json"):
            ratios[result.metadata["workload"]][str(result.baseline)] = result.ratio
    other_ratios = {}
    for name in ("many", "tf32", "device_predict", "products"):
        results = load_results(output_directory / f"{name}.json")
        other_ratios[name] = {result.case: result.ratio for result in results if result.baseline}
    ratios_and_targets = {}
    if all({"jax", "torch"} <= ratios.get(workload, {}).keys() for workload in CORE_WORKLOADS):
        ratios_to_best = [min(ratios[workload].values()) for workload in CORE_WORKLOADS]
        ratios_and_targets["geometric mean against the best baseline"] = (
            geometric_mean(ratios_to_best),
            2.0,
        )
        ratios_and_targets["worst workload against the best baseline"] = min(ratios_to_best), 1.2
    if other_ratios["many"]:
        ratios_and_targets["many networks against vmap"] = min(other_ratios["many"].values()), 5.0
    return {
        "fit": ratios,
        **other_ratios,
        "schedules": _describe_fastest_schedules(load_results(output_directory / "schedules.json")),
        "targets": {
            name: {"ratio": ratio, "target": target, "met": ratio >= target}
            for name, (ratio, target) in ratios_and_targets.items()
        },
    }


def _describe_fastest_schedules(results: list[Result]) -> dict[str, str]:
    """For each workload and network count, name the schedule that should be the default."""
    cases = defaultdict(list)
    for result in results:
        cases[f"{result.metadata['workload']} x {result.metadata['network_count']}"].append(result)
    descriptions = {}
    for case, case_results in cases.items():
        best = min(case_results, key=lambda result: result.ratio)
        descriptions[case] = f"the default should stay: {best.format_time()} per step"
        if best.ratio < 1:
            times = f"{best.format_time(baseline=True)} per step against {best.format_time()}"
            descriptions[case] = f"{best.baseline} should be the default: {times}"
    return descriptions


def run_stages(
    stages: list[Stage], output_directory: Path, timeout: float, *, report_speed: bool
) -> bool:
    """Run the stages and return whether all passed. A missed speed target is not a failure."""
    deadline, outcomes = time.monotonic() + timeout, {}
    for index, stage in enumerate(stages):
        time_fraction = stage.time_weight / sum(later.time_weight for later in stages[index:])
        outcomes[stage.name] = run_stage(
            stage, output_directory, (deadline - time.monotonic()) * time_fraction
        )
        print(f"{stage.name}: {outcomes[stage.name]}", flush=True)
        speedups = summarize_speedups(output_directory) if report_speed else None
        summary = {"python": sys.version, "stages": outcomes, "speed": speedups}
        (output_directory / "summary.json").write_text(json.dumps(summary, indent=2))
    if speedups:
        print(json.dumps(speedups, indent=2))
    return all(outcome["outcome"] in ("passed", "not installed") for outcome in outcomes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output_directory", type=Path, help="for logs and results")
    parser.add_argument("--only", nargs="+", metavar="STAGE", help="run only these stages")
    parser.add_argument("--minutes", type=float, default=13)
    parser.add_argument(
        "--dry-run", "--rehearse", action="store_true", help="run on the CPU and the emulator"
    )
    options = parser.parse_args()
    output_directory = options.output_directory.resolve()
    stages_by_name = {
        stage.name: stage for stage in create_stages(output_directory, dry_run=options.dry_run)
    }
    if not set(options.only or ()) <= set(stages_by_name):
        parser.error(f"--only got {options.only}, but the stages are: {' '.join(stages_by_name)}")
    output_directory.mkdir(parents=True, exist_ok=True)
    stages = [stages_by_name[name] for name in options.only or stages_by_name]
    sys.exit(
        not run_stages(
            stages, output_directory, 60 * options.minutes, report_speed=not options.dry_run
        )
    )


if __name__ == "__main__":
    main()
