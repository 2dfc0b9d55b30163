"""Writes saved results into the marked sections of docs/speed.md, and draws the README's chart.

If a benchmark was saved more than once, the latest result is used, even if it is slower.
"""

import argparse
import json
import re
from collections.abc import Iterable
from pathlib import Path

from bench import page
from bench.chart import draw_chart
from bench.results import Result, parse_results

ROOT = Path(__file__).parents[1]
_SECTION_PATTERN = re.compile(r"(<!-- bench: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def load_saved_results(files: Iterable[Path]) -> page.SavedResults:
    """Load the latest result of each benchmark, ignoring runs with `--quick` or `--alone`."""
    runs = sorted((json.loads(file.read_text()) for file in files), key=lambda run: run["datetime"])
    results_by_isa: dict[str, list[Result]] = {}
    gflops: dict[str, float] = {}
    machines = {}
    for run in runs:
        new_results = [result for result in parse_results(run) if result.is_reportable]
        if not new_results:
            continue
        machine = run["machine_info"]
        machines[page.format_machine_name(machine)] = machine
        isa, peak_rate = machine["hardware"]["isa"], machine["hardware"]["gflops"]
        gflops[isa] = max(peak_rate, gflops.get(isa, 0))  # noise can only lower the measurement
        results_by_isa[isa] = _merge_results(results_by_isa.get(isa, []), new_results)
    if not machines:
        raise ValueError("There is no saved result of a full run. Run `make bench` first.")
    if len(machines) > 1:
        raise ValueError(
            f"The result files must come from one machine, but come from: {'; '.join(machines)}."
        )
    return page.SavedResults(machines.popitem()[1], results_by_isa, gflops)


def _merge_results(old_results: list[Result], new_results: list[Result]) -> list[Result]:
    """Replace old results by new ones. A new seed discards all random networks of other seeds."""
    seeds = {result.metadata["seed"] for result in new_results if "seed" in result.metadata}
    if seeds:
        old_results = [
            result for result in old_results if result.metadata.get("seed") in (None, *seeds)
        ]
    merged = {(result.test, result.case): result for result in old_results + new_results}
    return list(merged.values())


def update_sections(text: str, saved: page.SavedResults) -> str:
    return _SECTION_PATTERN.sub(
        lambda match: f"{match[1]}{page.render_section(match[2], saved)}\n{match[3]}", text
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument(
        "files", nargs="*", type=Path, help="result files; by default, all in .benchmarks/"
    )
    parser.add_argument("--gflops", type=float, help="overrides the measured peak rate")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs", help="directory of speed.md")
    options = parser.parse_args()
    try:
        saved = load_saved_results(options.files or ROOT.glob(".benchmarks/*/*.json"))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if options.gflops:
        saved.gflops["native"] = options.gflops
    page_path, chart_path = options.docs / "speed.md", options.docs / "images" / "speed.png"
    page_path.write_text(
        update_sections(page_path.read_text(encoding="utf-8"), saved), encoding="utf-8"
    )
    print(f"Wrote {page_path}")
    if fit_results := saved.select_results("fit", backend="numpy"):
        draw_chart(fit_results, page.format_machine_name(saved.machine), chart_path)
        print(f"Wrote {chart_path}")


if __name__ == "__main__":
    main()
