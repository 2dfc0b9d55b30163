"""Draws the test error against the training time."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from bench.accuracy.comparisons import Comparison

# By part: the panel's title, and the marker of a run.
PANELS = {
    "soap": ("SOAP and Adam: each point is a complete run", "o"),
    "lm": ("Levenberg–Marquardt", ""),
}
_HADAMARD_COLOR, _BASELINE_COLORS, _TARGET_COLOR = "#2a6fb0", ("#c2571a", "#7a7a7a"), "#444444"


def draw_plot(results: Mapping[str, Sequence[Comparison]], path: Path) -> None:
    """Draw the first problem of each part that is in both `results` and `PANELS`."""
    parts = [part for part in PANELS if part in results]
    figure = Figure(figsize=(4.5 * len(parts), 3.6), layout="constrained")
    for panel, part in zip(figure.subplots(1, len(parts), squeeze=False)[0], parts, strict=True):
        comparison, (title, marker) = results[part][0], PANELS[part]
        baseline_colors = iter(_BASELINE_COLORS)
        for name, runs in comparison.runs.items():
            color = _HADAMARD_COLOR if name.startswith("hadamard") else next(baseline_colors)
            seconds, errors = [run.seconds for run in runs], [run.error for run in runs]
            panel.loglog(seconds, errors, marker=marker, markersize=4, color=color, label=name)
        panel.axhline(comparison.target_error, color=_TARGET_COLOR, linewidth=0.8, linestyle=":")
        panel.set_title(f"{title}\n{comparison.problem}, {comparison.network}", loc="left", size=10)
        panel.set(xlabel="training time (s)", ylabel="relative L2 test error")
        panel.tick_params(axis="x", which="minor", labelbottom=False)
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
