"""Renders the generated sections of docs/speed.md as Markdown."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from bench.results import BASELINE_NAMES, Result, compute_mean_ratio, format_duration
from bench.workloads import CORE_WORKLOADS

_SLOWEST_CASE_COUNT = 5
_NOT_MEASURED = "Not measured."
_MANY_BASELINE_NAMES = {"jax": "JAX's `vmap`"}


class SavedResults(NamedTuple):
    machine: dict[str, Any]
    results: dict[str, list[Result]]  # by instruction set
    gflops: dict[str, float]  # the peak rate, by instruction set

    def select_results(self, test: str, isa: str = "native", **metadata: Any) -> list[Result]:
        return [
            result
            for result in self.results.get(isa, ())
            if result.test == test and metadata.items() <= result.metadata.items()
        ]


def render_section(name: str, saved: SavedResults) -> str:
    """Render the section `name`. An unregistered name gives a table of that test's results."""
    return _RENDERERS.get(name, partial(_render_comparison, name))(saved) or _NOT_MEASURED


def format_machine_name(machine: dict[str, Any]) -> str:
    hardware, brand = machine["hardware"], machine["cpu"].get("brand_raw", machine["machine"])
    cpu = f"{hardware['cores']} cores of {brand} ({hardware['microarchitecture']})"
    return ", ".join([cpu, *hardware["gpus"]])


def _render_table(header: Sequence[str], table_rows: Iterable[Sequence[str]]) -> str:
    table_rows = list(table_rows)
    if not table_rows:
        return ""
    return "\n".join(
        f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *table_rows]
    )


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.1f}x"


def _render_machine(saved: SavedResults) -> str:
    versions = sorted(saved.machine["hardware"]["versions"].items())
    peak_rates = [
        f"{rate:.0f} GFLOP/s" + ("" if isa == "native" else f" with {isa.upper()}")
        for isa, rate in saved.gflops.items()
    ]
    machine_name = format_machine_name(saved.machine)
    return (
        f"Measured on {machine_name}. Its peak rate is {', or '.join(peak_rates)}.\n"
        f"Python {saved.machine['python_version']}, {', '.join(map(' '.join, versions))}."
    )


def _render_fit(backend: str, isa: str, saved: SavedResults) -> str:
    results = saved.select_results("fit", isa, backend=backend)
    results_by_baseline = defaultdict(list)
    for result in results:
        results_by_baseline[result.baseline].append(result)
    baselines = [baseline for baseline in BASELINE_NAMES if baseline in results_by_baseline]
    results_by_case = {(result.metadata["workload"], result.baseline): result for result in results}
    table_rows = []
    for workload in CORE_WORKLOADS:
        row = [results_by_case.get((workload, baseline)) for baseline in baselines]
        first_result = next(filter(None, row), None)
        if first_result:
            total_flops = first_result.metadata["flops"] * first_result.metadata["step_count"]
            gflops = total_flops / first_result.seconds / 1e9
            peak_fraction = f"{gflops / saved.gflops[isa]:.0%}"
            ratios = [_format_ratio(result.ratio) if result else "" for result in row]
            table_rows.append([workload, first_result.format_time(), *ratios, peak_fraction])
    is_complete = len(results_by_case) == len(CORE_WORKLOADS) * len(baselines)
    if baselines and is_complete:  # a mean over a subset would mislead
        means = [compute_mean_ratio(results_by_baseline[baseline]) for baseline in baselines]
        table_rows.append(
            ["**geometric mean**", "", *(f"**{_format_ratio(mean)}**" for mean in means), ""]
        )
    header = [
        "workload",
        "step time",
        *(f"speedup over {BASELINE_NAMES[baseline]}" for baseline in baselines),
        "fraction of peak",
    ]
    if backend in ("cupy", "jax_gpu"):  # the peak rate is the CPU's, so omit the last column
        return _render_table(header[:-1], (row[:-1] for row in table_rows))
    return _render_table(header, table_rows)


def _render_fit_avx2(saved: SavedResults) -> str:
    flags = saved.machine["cpu"].get("flags", ())
    if "avx2" in flags and "avx512f" not in flags:
        return "This machine has no AVX-512, so every figure on this page uses AVX2."
    return _render_fit("numpy", "avx2", saved)


def _render_many(saved: SavedResults) -> str:
    table_rows = [
        [
            result.metadata["backend"],
            _MANY_BASELINE_NAMES.get(result.baseline, result.baseline),
            _format_ratio(result.ratio),
        ]
        for result in saved.select_results("many")
    ]
    return _render_table(["backend", "baseline", "speedup"], table_rows)


def _render_random(saved: SavedResults) -> str:
    results = sorted(saved.select_results("random"), key=lambda result: result.ratio)
    if not results:
        return ""
    slowest_rows = [
        [result.metadata["description"], _format_ratio(result.ratio)]
        for result in results[:_SLOWEST_CASE_COUNT]
    ]
    seed = results[0].metadata["seed"]
    mean_speedup = _format_ratio(compute_mean_ratio(results))
    max_speedup = _format_ratio(results[-1].ratio)
    return (
        f"Over {len(results)} networks (`--seed={seed}`) the geometric mean speedup over JAX is "
        f"**{mean_speedup}**, and the highest is {max_speedup}. "
        f"The lowest:\n\n{_render_table(['network', 'speedup over JAX'], slowest_rows)}"
    )


def _render_comparison(test: str, saved: SavedResults) -> str:
    results = saved.select_results(test)
    baseline_names = {BASELINE_NAMES.get(result.baseline, result.baseline) for result in results}
    baseline = baseline_names.pop() if len(baseline_names) == 1 else "baseline"
    table_rows = [
        [
            _format_label(result),
            result.format_time(),
            result.format_time(baseline=True),
            _format_ratio(result.ratio),
        ]
        for result in results
    ]
    return _render_table(["case", "hadamard", baseline, "speedup"], table_rows)


def _format_label(result: Result) -> str:
    metadata = result.metadata
    if "workload" not in metadata:
        return result.case
    parts = [metadata["workload"]]
    for key, label in {"row_count": "rows", "batch_size": "batch"}.items():
        if key in metadata:
            parts.append(f"{label} {metadata[key]:,}")
    if "baseline_precision" in metadata:
        parts.append(
            f"{BASELINE_NAMES[metadata['baseline']]} in {metadata['baseline_precision']} precision"
        )
    if metadata.get("backend", "numpy") != "numpy":
        parts.append(metadata["backend"])
    return ", ".join(parts)


def _render_overhead(
    test: str, heading: str, format_cell: Callable[[Result], str], saved: SavedResults
) -> str:
    return _render_table(
        ["workload", heading],
        ([_format_label(result), format_cell(result)] for result in saved.select_results(test)),
    )


def _format_overhead(result: Result) -> str:
    return f"{1 / result.ratio - 1:+.0%}"


def _render_calls(saved: SavedResults) -> str:
    results = {}
    for result in saved.select_results("call"):
        metadata = result.metadata
        results[metadata["workload"], metadata["backend"], metadata["size"]] = result
    table_rows = []
    for (call, backend, size), small_result in results.items():
        large_result = results.get((call, backend, 10))
        if size == 1 and large_result:
            growth = f"{large_result.seconds / small_result.seconds:.1f}x"
            ratios = _format_ratio(small_result.ratio), _format_ratio(large_result.ratio)
            table_rows.append(
                [call.replace("_", " "), backend, small_result.format_time(), *ratios, growth]
            )
    header = ["call", "backend", "time", "speedup over JAX", "speedup at 10x size", "time growth"]
    return _render_table(header, table_rows)


def _render_slower_cases(saved: SavedResults) -> str:
    """List the cases in which a baseline is faster. Their ratios are in the other sections."""
    slower_cases: dict[tuple[str, str], list[str]] = defaultdict(list)
    for isa, results in saved.results.items():
        for result in results:
            if result.baseline in BASELINE_NAMES and result.ratio < 1:
                test = result.test.replace("_", " ") + ("" if isa == "native" else f", {isa}")
                size = " (large)" if result.metadata.get("size") == 10 else ""
                slower_cases[test, BASELINE_NAMES[result.baseline]].append(
                    _format_label(result) + size
                )
    table_rows = [[*key, "; ".join(cases)] for key, cases in slower_cases.items()]
    return (
        _render_table(["benchmark", "faster baseline", "cases"], table_rows)
        or "No baseline was faster in any saved benchmark."
    )


_RENDERERS: dict[str, Callable[[SavedResults], str]] = {
    "machine": _render_machine,
    "fit": partial(_render_fit, "numpy", "native"),
    "fit_avx2": _render_fit_avx2,
    "fit_jax": partial(_render_fit, "jax", "native"),
    "fit_jax_gpu": partial(_render_fit, "jax_gpu", "native"),
    "random": _render_random,
    "many": _render_many,
    "compile": partial(
        _render_overhead, "compile", "compile time", lambda result: format_duration(result.seconds)
    ),
    "contention": partial(
        _render_overhead,
        "contention",
        "time relative to one process",
        lambda result: _format_ratio(1 / result.ratio),
    ),
    "custom_tanh": partial(
        _render_overhead, "custom_tanh", "overhead over the built-in", _format_overhead
    ),
    "monitor": partial(_render_overhead, "monitor", "overhead of monitoring", _format_overhead),
    "calls": _render_calls,
    "slower_cases": _render_slower_cases,
}
