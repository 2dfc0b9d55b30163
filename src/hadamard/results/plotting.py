"""Plots of losses and layer statistics. They require matplotlib, from the `plot` extra."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_MAX_LEGEND_ENTRIES = 7
_MAX_TICK_COUNT = 24
_MAX_MARKER_COUNT = 30  # a line with more points has no markers
_LOG_SCALE_LOSS_RATIO = 20  # losses that span a larger ratio are plotted on a log scale
_BAR_WIDTH = 0.4
_SATURATED_COLOR, _DEAD_COLOR = "C3", "C7"


class InactiveFractions(NamedTuple):
    """Fractions of saturated activations and of dead units, with one entry for each x value."""

    saturated: Sequence[float]
    dead: Sequence[float]


def plot_report(
    *,
    layer_names: Sequence[str],
    learning_speeds: Sequence[float],
    gradient_norms: Sequence[float],
    fractions: InactiveFractions,
    activations: Sequence[Any],
    gradients: Sequence[Any],
    curves: Mapping[str, tuple[Sequence[int], Sequence[float]]],
    title: str,
) -> Any:
    """Return a figure of per-layer statistics. Each sequence has one entry for each layer.

    `curves` has the steps and the losses of each trial run, the unchanged network's first.
    """
    figure = _create_figure(2, title, row_count=2)
    layer_axes = gradient_axes, fraction_axes, activation_axes, magnitude_axes = figure.axes
    _draw_distributions(activation_axes, activations)
    activation_axes.set_title("Activations")
    with np.errstate(divide="ignore"):
        _draw_distributions(magnitude_axes, [np.log10(np.abs(sample)) for sample in gradients])
    magnitude_axes.set(title="Gradient magnitudes", ylabel="log₁₀ |δ|, where δ ≠ 0")
    indices = range(len(layer_names))
    gradient_axes.plot(indices, learning_speeds, marker="o", label="learning speed")
    gradient_axes.plot(indices, gradient_norms, marker="o", label="gradient norm")
    _set_log_scale(gradient_axes)
    gradient_axes.set_title("Gradients by layer")

    left_centers = [index - _BAR_WIDTH / 2 for index in indices]
    right_centers = [index + _BAR_WIDTH / 2 for index in indices]
    fraction_axes.bar(
        left_centers, fractions.saturated, _BAR_WIDTH, label="saturated", color=_SATURATED_COLOR
    )
    fraction_axes.bar(right_centers, fractions.dead, _BAR_WIDTH, label="dead", color=_DEAD_COLOR)
    _set_percent_scale(fraction_axes)
    fraction_axes.set_title("Saturated and dead units")

    tick_indices = _select_evenly_spaced_indices(len(layer_names), _MAX_TICK_COUNT)
    tick_labels = [layer_names[index] for index in tick_indices]
    for axes in layer_axes:
        axes.set_xticks(tick_indices, tick_labels, rotation=60, ha="right")
    gradient_axes.legend()
    fraction_axes.legend()
    if curves:
        _add_trial_panel(figure, curves)
    return figure


def _draw_distributions(axes: Any, samples: Sequence[Any]) -> None:
    """Draw a violin for each sample's finite values."""
    for index, sample in enumerate(samples):
        values = np.asarray(sample, np.float64)
        values = values[np.isfinite(values)]
        if len(values):
            parts = axes.violinplot(
                values, [index], widths=0.8, showextrema=False, showmedians=True
            )
            parts["bodies"][0].set(facecolor="C0", alpha=0.5)
            parts["cmedians"].set_color("C0")


def _add_trial_panel(
    figure: Any, curves: Mapping[str, tuple[Sequence[int], Sequence[float]]]
) -> None:
    """Add a column to the right of the four panels."""
    grid = figure.add_gridspec(2, 3, width_ratios=[1, 1, 1.3])
    for index, axes in enumerate(figure.axes):
        axes.set_subplotspec(grid[divmod(index, 2)])
    figure.set_figwidth(14)
    axes = figure.add_subplot(grid[:, 2])
    for index, (label, (steps, losses)) in enumerate(curves.items()):
        style = {} if index else {"color": "black", "linestyle": "--"}
        label = textwrap.fill(_escape_label(label), 56)
        axes.plot(steps, losses, marker=".", label=label, **style)
    if min(min(losses) for _, losses in curves.values()) > 0:
        _set_log_scale(axes)
    axes.set(title="Trial runs", xlabel="step", ylabel="loss")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def plot_sweep(rates: Sequence[float], losses: Sequence[float], best_rate: float) -> Any:
    figure = _create_figure(1, "")
    [axes] = figure.axes
    axes.semilogx(rates, losses, marker="o")
    if min(losses) > 0:
        _set_log_scale(axes)
    axes.axvline(best_rate, color="gray", linestyle=":", label=f"best: {best_rate:g}")
    diverged = [rate for rate, loss in zip(rates, losses, strict=True) if loss == math.inf]
    if diverged:
        heights, transform = [0.97] * len(diverged), axes.get_xaxis_transform()
        axes.plot(diverged, heights, "x", color="C3", transform=transform, label="diverged")
    axes.set(title="Loss by learning rate", xlabel="learning rate")
    axes.legend()
    return figure


def _escape_label(text: str) -> str:
    """Return a legend label that is not math text, and is shown even if it starts with `_`."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def plot_history(
    *,
    losses: Sequence[float],
    validation_losses: Sequence[float],
    term_losses: Mapping[str, Sequence[float]],
    metrics: Mapping[str, Sequence[float]],
    validation_metrics: Mapping[str, Sequence[float]],
    best_epoch: int | None,
    learning_speeds: Mapping[str, Sequence[float]],
    report_steps: Sequence[int],
    fractions: InactiveFractions,
    title: str,
) -> Any:
    """Return a figure of the losses and the metrics, with two more panels for `report_steps`.

    `fractions` has one entry for each of `report_steps`, and the other series one for each epoch.
    """
    figure = _create_figure(len(metrics) + (3 if report_steps else 1), title)
    _draw_losses(figure.axes[0], losses, validation_losses, term_losses, best_epoch)
    for axes, (name, series) in zip(figure.axes[1:], metrics.items(), strict=False):
        _draw_epoch_series(axes, series, label="training")
        if name in validation_metrics:
            _draw_epoch_series(axes, validation_metrics[name], label="validation")
        axes.set(title=_escape_label(name), xlabel="epoch")
        axes.legend()
    if report_steps:
        _draw_learning_speeds(figure.axes[-2], learning_speeds)
        _draw_fractions(figure.axes[-1], report_steps, fractions)
    return figure


def _draw_losses(
    axes: Any,
    losses: Sequence[float],
    validation_losses: Sequence[float],
    term_losses: Mapping[str, Sequence[float]],
    best_epoch: int | None,
) -> None:
    _draw_epoch_series(axes, losses, label="training")
    if validation_losses:
        _draw_epoch_series(axes, validation_losses, label="validation")
    for name, series in term_losses.items():
        _draw_epoch_series(axes, series, label=_escape_label(name), linewidth=0.8)
    if best_epoch is not None:
        axes.axvline(best_epoch + 1, color="gray", linestyle=":", label="best epoch")
    all_losses = [*losses, *validation_losses]
    if all_losses and 0 < _LOG_SCALE_LOSS_RATIO * min(all_losses) < max(all_losses):
        _set_log_scale(axes)
    axes.set(title="Loss", xlabel="epoch")
    axes.legend()


def _draw_learning_speeds(axes: Any, learning_speeds: Mapping[str, Sequence[float]]) -> None:
    from matplotlib import colormaps

    layer_count = len(learning_speeds)
    legend_indices = _select_evenly_spaced_indices(layer_count, _MAX_LEGEND_ENTRIES)
    for index, (name, series) in enumerate(learning_speeds.items()):
        color = colormaps["viridis"](0.9 * index / max(layer_count - 1, 1))
        label = name if index in legend_indices else None
        _draw_epoch_series(axes, series, color=color, label=label)
    _set_log_scale(axes)
    axes.set(title="Learning speed", xlabel="epoch")
    axes.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), reverse=True)


def _draw_fractions(axes: Any, steps: Sequence[int], fractions: InactiveFractions) -> None:
    axes.plot(steps, fractions.saturated, ".-", color=_SATURATED_COLOR, label="saturated")
    axes.plot(steps, fractions.dead, ".-", color=_DEAD_COLOR, label="dead")
    _set_percent_scale(axes)
    axes.set(title="Largest fraction in any layer", xlabel="step")
    axes.legend()


def _create_figure(column_count: int, title: str, row_count: int = 1) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            'plot() requires matplotlib. Run `pip install matplotlib`, or `pip install ".[plot]"` '
            "in a clone of hadamard."
        ) from error
    figure, _ = pyplot.subplots(
        row_count,
        column_count,
        figsize=(1 + 4 * column_count, 3.8 * row_count),
        layout="constrained",
    )
    if title:
        figure.suptitle(title, color="C3")
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    return figure


def _draw_epoch_series(axes: Any, values: Sequence[float], **style: Any) -> None:
    marker = "." if len(values) <= _MAX_MARKER_COUNT else None
    axes.plot(range(1, len(values) + 1), values, marker=marker, **style)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)


def _set_log_scale(axes: Any) -> None:
    """Use a logarithmic y axis that masks zeros, unless no value is positive and finite."""
    for line in axes.lines:
        if any(0 < value < math.inf for value in line.get_ydata()):
            axes.set_yscale("log", nonpositive="mask")
            return


def _set_percent_scale(axes: Any) -> None:
    axes.set_ylim(-0.02, 1.02)
    axes.yaxis.set_major_formatter("{x:.0%}")


def _select_evenly_spaced_indices(length: int, max_count: int) -> list[int]:
    """Return at most `max_count` indices in `range(length)`, including the first and the last."""
    count = min(length, max_count)
    return [round(index * (length - 1) / max(count - 1, 1)) for index in range(count)]
