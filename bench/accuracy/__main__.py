"""Measures the time to a given accuracy, and prints Markdown tables."""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from bench.accuracy import markdown
from bench.accuracy.comparisons import (
    Comparison,
    compare_lbfgs,
    compare_levenberg_marquardt,
    compare_soap,
)
from bench.accuracy.functions import FUNCTIONS
from bench.accuracy.plot import PANELS, draw_plot
from bench.accuracy.problems import (
    Problem,
    create_smooth_problem,
    load_california_problem,
    load_fashion_problem,
)

# By file name: the loader, and Adam's epoch counts. Adam can overfit, so its best count is used.
_DATASETS = {
    "train-images-idx3-ubyte.gz": (load_fashion_problem, (5, 10, 20)),
    "california-housing.csv": (load_california_problem, (25, 50, 100, 200, 400)),
}


def _create_smooth_problems(options: argparse.Namespace, dtype: str) -> list[Problem]:
    if options.quick:
        return [create_smooth_problem("borehole", dtype=dtype).shrink()]
    return [
        create_smooth_problem(name, dtype=dtype)
        for name, function in FUNCTIONS.items()
        if options.held_out or not function.is_held_out
    ]


def _run_soap(options: argparse.Namespace) -> Iterator[Comparison]:
    for index, problem in enumerate(_create_smooth_problems(options, "float32")):
        is_plotted = index == 0 and options.plot
        epoch_counts = (15, 60, 250, 1000, 4000) if is_plotted else (4000,)
        epochs = ((8,), 2) if options.quick else (epoch_counts, 16)
        yield compare_soap(problem, *epochs, is_smooth=True, tune=not options.quick)


def _run_levenberg_marquardt(options: argparse.Namespace) -> Iterator[Comparison]:
    problem = create_smooth_problem("borehole", width=20, dtype="float64")
    if options.quick:
        yield compare_levenberg_marquardt(problem.shrink(), 0.1, options.timeout)
    else:
        yield compare_levenberg_marquardt(problem, 1e-4, options.timeout)


def _run_lbfgs(options: argparse.Namespace) -> Iterator[Comparison]:
    for problem in _create_smooth_problems(options, "float64"):
        yield compare_lbfgs(problem, 10 if options.quick else 300)


def _run_datasets(options: argparse.Namespace) -> Iterator[Comparison]:
    for file_name, (load_problem, epoch_counts) in _DATASETS.items():
        directory = next((path for path in options.data if (path / file_name).exists()), None)
        if directory is None:
            print(f"Skipped {file_name}: it is in no --data directory.\n", flush=True)
        elif options.quick:
            problem = load_problem(directory).shrink()
            yield compare_soap(problem, (2,), 1, is_smooth=False, tune=False)
        else:
            yield compare_soap(load_problem(directory), epoch_counts, 1, is_smooth=False, tune=True)


# By name: the heading, the function that runs the part, and the function that formats it.
_PARTS = {
    "soap": ("SOAP: relative L2 test error", _run_soap, markdown.format_soap),
    "lm": (
        "Levenberg–Marquardt: relative L2 test error",
        _run_levenberg_marquardt,
        markdown.format_levenberg_marquardt,
    ),
    "lbfgs": ("L-BFGS: training loss", _run_lbfgs, markdown.format_lbfgs),
    "datasets": (
        "Noisy data: misclassification rate or relative L2 test error",
        _run_datasets,
        markdown.format_datasets,
    ),
}


def _write_json(results: Mapping[str, Sequence[Comparison]], path: Path) -> None:
    def convert_comparison(comparison: Comparison) -> dict[str, object]:
        runs = {name: [run._asdict() for run in runs] for name, runs in comparison.runs.items()}
        return comparison._asdict() | {"runs": runs}

    content = {part: list(map(convert_comparison, values)) for part, values in results.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1), encoding="utf-8")


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--held-out", action="store_true", help="adds the held-out functions")
    parser.add_argument(
        "--data",
        nargs="+",
        action="extend",
        type=Path,
        default=[],
        metavar="DIRECTORY",
        help="directories with Fashion-MNIST's gzipped IDX files or california-housing.csv",
    )
    parser.add_argument(
        "--timeout", type=float, default=60, help="seconds for each Levenberg–Marquardt run"
    )
    parser.add_argument("--json", type=Path, metavar="PATH", help="writes every run")
    parser.add_argument("--plot", type=Path, metavar="PATH", help="plots error against time")
    parser.add_argument("--quick", action="store_true", help="runs a smoke test")
    options = parser.parse_args()
    if options.plot and not PANELS.keys() & options.only:
        parser.error(f"--plot needs one of these parts in --only: {', '.join(PANELS)}")
    return options


def main() -> None:
    options, results = _parse_options(), {}
    for part in options.only:
        heading, run_part, format_part = _PARTS[part]
        print(f"## {heading}\n", flush=True)
        if comparisons := list(run_part(options)):
            results[part] = comparisons
            print(format_part(comparisons), end="\n\n", flush=True)
        if options.json:
            _write_json(results, options.json)
    if options.plot:
        draw_plot(results, options.plot)


if __name__ == "__main__":
    main()
