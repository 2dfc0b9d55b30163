"""Draws the README's chart: the speedup of `fit` over each baseline, by workload."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from bench.results import BASELINE_NAMES, Result, compute_mean_ratio
from bench.workloads import CORE_WORKLOADS

_FASTER_COLOR, _SLOWER_COLOR, _TEXT_COLOR = "#2a6fb0", "#c2571a", "#444444"


def draw_chart(fit_results: Sequence[Result], machine_name: str, path: Path) -> None:
    baselines = [
        baseline
        for baseline in BASELINE_NAMES
        if any(result.baseline == baseline for result in fit_results)
    ]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, len(baselines), sharey=True, squeeze=False)[0]
    for panel, baseline in zip(panels, baselines, strict=True):
        baseline_results = [result for result in fit_results if result.baseline == baseline]
        ratios = [result.ratio for result in baseline_results]
        y_positions = [
            list(CORE_WORKLOADS).index(result.metadata["workload"]) for result in baseline_results
        ]
        colors = [_FASTER_COLOR if ratio >= 1 else _SLOWER_COLOR for ratio in ratios]
        bars = panel.barh(y_positions, ratios, height=0.66, color=colors)
        panel.bar_label(bars, fmt="{:.1f}×", padding=3, color=_TEXT_COLOR)
        panel.axvline(1, color=_TEXT_COLOR, linewidth=0.8, linestyle=":")
        title = BASELINE_NAMES[baseline]
        if len(baseline_results) == len(CORE_WORKLOADS):
            title += f" (geometric mean {compute_mean_ratio(baseline_results):.1f}×)"
        panel.set_title(title, loc="left", fontsize=10)
        panel.set_xlim(0, 1.2 * max(1, *ratios))
        panel.set_xticks([1], ["1×"])
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(CORE_WORKLOADS)), CORE_WORKLOADS)
    panels[0].invert_yaxis()
    figure.suptitle("Training speed of hadamard, as a multiple of each baseline's", weight="bold")
    figure.supxlabel(
        f"float32, on {machine_name}. Each panel has its own scale.", size=9, color=_TEXT_COLOR
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
