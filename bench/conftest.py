"""Command-line options, the `compare` fixture, and the output and metadata of a run."""

import secrets
from pathlib import Path

import pytest

from bench import hardware, results
from bench.timing import UnavailableError, Worker

_FILTER_OPTIONS = {"workload": "--jobs", "baseline": "--peers", "backend": "--on"}
_RESULTS_KEY = pytest.StashKey[list[results.Result]]()


def pytest_addoption(parser):
    add_option = parser.getgroup("hadamard benchmarks").addoption
    for parameter, option in _FILTER_OPTIONS.items():
        add_option(
            option, type=lambda text: text.split(","), help=f"run only these values of {parameter}"
        )
    add_option("--alone", action="store_true", help="do not time the baseline")
    add_option("--data", type=Path, help="the directory of Fashion-MNIST's gzipped IDX files")
    add_option("--epochs", type=int, help="epochs in a timed fit, overriding the default")
    add_option("--rounds", type=int, help="timed rounds for each case, overriding the default")
    add_option(
        "--seed", type=int, default=secrets.randbelow(10**6), help="seed of the random networks"
    )
    add_option(
        "--isa",
        choices=hardware.ENVIRONMENT_BY_ISA,
        default="native",
        help="instruction set for both cases",
    )
    add_option(
        "--search",
        choices=["none", "short", "full"],
        help="how many variants of a baseline are tried",
    )
    add_option("--quick", action="store_true", help="run a smoke test; reports ignore the results")


def pytest_configure(config):
    config.stash[_RESULTS_KEY] = []


def pytest_report_header(config):
    return f"random networks: --seed={config.getoption('seed')}"


def pytest_collection_modifyitems(config, items):
    deselected = set()
    for parameter, option in _FILTER_OPTIONS.items():
        requested_values = config.getoption(option)
        if requested_values:
            values = {item: _get_parameters(item).get(parameter) for item in items}
            unknown_values = set(requested_values) - set(values.values())
            if unknown_values:
                raise pytest.UsageError(
                    f"{option}: no collected benchmark has {', '.join(sorted(unknown_values))}."
                )
            deselected |= {
                item for item, value in values.items() if value not in (None, *requested_values)
            }
    config.hook.pytest_deselected(items=list(deselected))
    items[:] = [item for item in items if item not in deselected]


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info.pop("node", None)
    machine_info["hardware"] = hardware.describe_hardware(config.getoption("isa"))


def pytest_terminal_summary(terminalreporter, config):
    if run_results := config.stash[_RESULTS_KEY]:
        terminalreporter.section("minimum time of each case")
        for line in results.format_summary(run_results):
            terminalreporter.line(line)


@pytest.fixture
def quick(pytestconfig):
    return pytestconfig.getoption("quick")


@pytest.fixture(scope="session")
def get_worker(pytestconfig, tmp_path_factory):
    """`get_worker(case)` returns the case's process, reused so that libraries are imported once."""
    workers_by_key, isa = {}, pytestconfig.getoption("isa")
    cpuid_shim = hardware.build_cpuid_shim(isa, tmp_path_factory.mktemp("cpuid_shim"))

    def get_or_start_worker(case):
        key = case.name, case.device
        if key not in workers_by_key:
            environment = hardware.get_environment(isa, case.device)
            if case.xla_flags:
                environment["XLA_FLAGS"] = (
                    f"{environment.get('XLA_FLAGS', '')} {case.xla_flags}".strip()
                )
            workers_by_key[key] = Worker(environment, cpuid_shim)
        return workers_by_key[key]

    yield get_or_start_worker
    for worker in workers_by_key.values():
        worker.close()


@pytest.fixture
def compare_timings(request, get_worker, quick):
    """`compare(case, baseline, rounds=5, **metadata)` times two cases in interleaved rounds.

    `baseline` may be None. pytest-benchmark's statistics are those of `case`. The other
    measurements are saved in `extra_info`.
    """
    config, clock = request.config, _WorkerClock()
    request.applymarker(
        pytest.mark.benchmark(timer=clock.get_time, group=request.node.originalname)
    )

    def run_comparison(case, baseline, *, rounds=5, **metadata):
        if baseline and baseline.name == case.name:
            raise ValueError(
                f"case and baseline are both named {case.name!r}. "
                "They need different names to run in different processes."
            )
        if config.getoption("alone"):
            baseline = None
        try:
            get_worker(case).prepare_case(case)
            variant = get_worker(baseline).prepare_case(baseline) if baseline else None
        except UnavailableError as error:
            pytest.skip(str(error))
        baseline_timings = []

        def time_case():
            clock.timings.append(get_worker(case).time_call())

        def time_baseline():
            baseline_timings.append(get_worker(baseline).time_call())

        benchmark = request.getfixturevalue("benchmark")
        default_rounds = 1 if quick else rounds
        benchmark.pedantic(
            time_case,
            setup=time_baseline if baseline else None,
            rounds=config.getoption("rounds") or default_rounds,
        )
        result = results.Result(
            test=request.node.originalname.removeprefix("test_"),
            case=request.node.callspec.id if hasattr(request.node, "callspec") else "",
            seconds=min(clock.timings),
            baseline=baseline.name if baseline else None,
            baseline_seconds=min(baseline_timings, default=None),
            variant=variant,
            metadata=_get_parameters(request.node) | metadata,
            is_reportable=not (quick or config.getoption("alone")),
        )
        benchmark.extra_info["comparison"] = result._asdict()
        config.stash[_RESULTS_KEY].append(result)

    return run_comparison


@pytest.fixture
def scale_workload(pytestconfig, quick):
    """`scale_workload(workload, epochs)` applies `--quick` and `--epochs` to its arguments."""

    def scale(workload, epochs=10):
        epochs = pytestconfig.getoption("epochs") or (1 if quick else epochs)
        if quick:
            workload = workload.shrink()
        return workload, epochs

    return scale


@pytest.fixture
def get_baseline_tuning_mode(pytestconfig, quick):
    """`get_baseline_tuning_mode(default)` applies `--search` and `--quick` to the default mode."""
    return lambda default: pytestconfig.getoption("search") or ("none" if quick else default)


class _WorkerClock:
    """A timer that advances by the workers' measurements, which exclude communication time."""

    def __init__(self):
        self.timings = []

    def get_time(self):
        return sum(self.timings)


def _get_parameters(item):
    return dict(item.callspec.params) if hasattr(item, "callspec") else {}
