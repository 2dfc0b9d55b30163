"""Formats the comparisons as Markdown tables."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

from bench.accuracy.comparisons import Comparison, select_lowest_error
from bench.accuracy.runs import Run
from bench.results import format_duration


class _Ratio(NamedTuple):
    value: float
    relation: str = ""  # "<" or ">" if `value` is only a bound

    def __str__(self) -> str:
        return f"{self.relation} {self.value:.2f}x".lstrip()


type _Row = dict[str, str | _Ratio]  # by column heading


def format_soap(comparisons: Sequence[Comparison]) -> str:
    step_rows: list[_Row] = []
    for comparison in comparisons:
        soap, baseline = (comparison.runs[name][-1] for name in ("hadamard SOAP", "JAX SOAP"))
        step_count = soap.epochs * comparison.steps_per_epoch
        step_rows.append(
            {
                "problem": comparison.problem,
                "SOAP step time": format_duration(soap.seconds / step_count),
                "JAX SOAP step time": format_duration(baseline.seconds / step_count),
                "SOAP error": f"{soap.error:.2e}",
                "JAX SOAP error": f"{baseline.error:.2e}",
                "speedup": _Ratio(baseline.seconds / soap.seconds),
            }
        )
    time_rows = [_create_soap_row(comparison) for comparison in comparisons]
    return "\n\n".join(_format_table(_append_means(rows)) for rows in (time_rows, step_rows))


def format_datasets(comparisons: Sequence[Comparison]) -> str:
    rows = []
    for comparison in comparisons:
        (adam,) = comparison.runs["hadamard Adam"]
        adam_cell = f"{adam.error:.2e} in {format_duration(adam.seconds)}"
        rows.append(_create_soap_row(comparison) | {"hadamard Adam": adam_cell})
    return _format_table(rows)


def format_levenberg_marquardt(comparisons: Sequence[Comparison]) -> str:
    (comparison,) = comparisons
    target_error, rows = comparison.target_error, []
    last_runs = {name: runs[-1] for name, runs in comparison.runs.items()}
    for name, run in last_runs.items():
        prefix = "" if run.error <= target_error else "> "
        speedup = _compute_speedup(last_runs["hadamard"], run, target_error)
        rows.append(
            {
                "implementation": name,
                "iterations": f"{run.epochs:,}",
                "error": f"{run.error:.2e}",
                f"time to {target_error:.0e}": prefix + format_duration(run.seconds),
                "speedup of hadamard": "" if name == "hadamard" else speedup,
            }
        )
    baseline = min(last_runs["SciPy"], last_runs["Optimistix"], key=lambda run: run.seconds)
    speedup = _compute_speedup(last_runs["hadamard"], baseline, target_error)
    return (
        f"{_format_table(rows)}\n\nSpeedup over the faster baseline on {comparison.problem} "
        f"({comparison.network}): **{speedup}**"
    )


def format_lbfgs(comparisons: Sequence[Comparison]) -> str:
    rows: list[_Row] = []
    for comparison in comparisons:
        runs = {name: run for name, (run,) in comparison.runs.items()}
        rows.append(
            {
                "problem": comparison.problem,
                "network": comparison.network,
                **{
                    name: f"{run.error:.2e} in {format_duration(run.seconds)} "
                    f"({run.epochs:,} iterations)"
                    for name, run in runs.items()
                },
                "loss relative to SciPy": _Ratio(runs["hadamard"].error / runs["SciPy"].error),
                **{
                    f"speedup over {name}": _Ratio(
                        _get_iteration_time(runs[name]) / _get_iteration_time(runs["hadamard"])
                    )
                    for name in ("SciPy", "Optax")
                },
            }
        )
    return _format_table(_append_means(rows))


def _get_iteration_time(run: Run) -> float:
    return run.seconds / run.epochs


def _create_soap_row(comparison: Comparison) -> _Row:
    adam = select_lowest_error(comparison.runs["JAX Adam"])
    soap = comparison.runs["hadamard SOAP"][-1]
    return {
        "problem": comparison.problem,
        "network": comparison.network,
        **{
            name: f"{run.error:.2e} in {format_duration(run.seconds)} "
            f"({run.epochs:,} epochs, lr {run.lr})"
            for name, run in {"JAX Adam": adam, "SOAP": soap}.items()
        },
        "speedup of SOAP": _compute_speedup(soap, adam, adam.error),
    }


def _compute_speedup(run: Run, baseline: Run, target_error: float) -> _Ratio | str:
    """The time of a run that has not reached `target_error` is a lower bound."""
    is_reached = run.error <= target_error, baseline.error <= target_error
    relation = {(True, True): "", (True, False): ">", (False, True): "<"}.get(is_reached)
    return "unknown" if relation is None else _Ratio(baseline.seconds / run.seconds, relation)


def _append_means(rows: Sequence[_Row]) -> list[_Row]:
    """Append a row with the geometric mean of each column of ratios."""
    means: _Row = dict.fromkeys(rows[0], "") | {"problem": "**geometric mean**"}
    for heading in rows[0]:
        cells = [row[heading] for row in rows]
        if all(isinstance(cell, _Ratio) and cell.value > 0 for cell in cells):
            relation = max(cell.relation for cell in cells)  # a column has one kind of bound
            means[heading] = f"**{_Ratio(geometric_mean(cell.value for cell in cells), relation)}**"
    return [*rows, means]


def _format_table(rows: Sequence[_Row]) -> str:
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)
