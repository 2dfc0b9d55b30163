"""The result of a comparison, and its summary for the terminal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

BASELINE_NAMES = {"jax": "JAX", "torch": "PyTorch", "sklearn": "scikit-learn"}


class Result(NamedTuple):
    test: str
    case: str
    seconds: float
    baseline: str | None
    baseline_seconds: float | None
    variant: str | None  # the fastest configuration of the baseline
    metadata: dict[str, Any]  # the test's parameters, and the keyword arguments of `compare`
    is_reportable: bool  # False under --quick or --alone

    @property
    def ratio(self) -> float:
        """The speedup over the baseline: its time divided by that of the case."""
        assert self.baseline_seconds
        return self.baseline_seconds / self.seconds

    def format_time(self, *, baseline: bool = False) -> str:
        """Format the time per step if the metadata has "step_count", or else per call."""
        seconds = self.baseline_seconds if baseline else self.seconds
        return format_duration(seconds / self.metadata.get("step_count", 1)) if seconds else ""


def parse_results(run: dict[str, Any]) -> list[Result]:
    """Return the comparisons in `run`, the contents of a pytest-benchmark JSON file."""
    extra_infos = (benchmark["extra_info"] for benchmark in run["benchmarks"])
    return [Result(**info["comparison"]) for info in extra_infos if "comparison" in info]


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in {"µs": 1e-6, "ms": 1e-3}.items():
        if seconds < 999.5 * unit_seconds:
            return f"{seconds / unit_seconds:.3g} {unit}"
    return f"{seconds:.3g} s"


def compute_mean_ratio(results: Iterable[Result]) -> float:
    return geometric_mean(result.ratio for result in results)


def format_summary(results: Iterable[Result]) -> Iterator[str]:
    groups = defaultdict(list)
    for result in results:
        groups[result.test, result.metadata.get("backend"), result.baseline].append(result)
    for (test, backend, baseline), group in groups.items():
        heading = f"{test} on {backend}" if backend else test
        yield f"{heading}, against {baseline}" if baseline else heading
        for result in group:
            columns = f"{result.case:30} {result.format_time():>10}"
            if baseline:
                columns += f" {result.format_time(baseline=True):>10} {result.ratio:6.2f}x"
            notes = "; ".join(filter(None, [result.metadata.get("description"), result.variant]))
            yield f"  {columns}  {notes}".rstrip()
        if baseline and len(group) > 1:
            mean_ratio = compute_mean_ratio(group)
            min_ratio = min(result.ratio for result in group)
            seed = f", --seed={group[0].metadata['seed']}" if "seed" in group[0].metadata else ""
            yield f"  geometric mean {mean_ratio:.2f}x, minimum {min_ratio:.2f}x{seed}"
