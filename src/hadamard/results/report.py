"""The return value of `diagnose`, and its text and HTML representations."""

from __future__ import annotations

import copy
import html
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hadamard.results import plotting
from hadamard.results.trials import Trial

_COLUMN_HEADINGS = ("layer", "gradient norm", "learning speed", "saturated", "dead")
_CODE_SNIPPET_PATTERN = re.compile("`([^`]*)`")
_LINE_WIDTH = 88
_TRIAL_HEADINGS = ("change", "steps", "loss", "unchanged")
_MAX_SHOWN_REMEDIES = 5


@dataclass(frozen=True)
class LayerStatistics:
    """Gradient and activation statistics of one dense layer and the activation that follows it.

    Attributes
    ----------
    name : str
        The dense layer's name, as in `"dense1"`.
    gradient_norm : float
        The L2 norm of its weight and bias gradients together, including the `l1` and `l2` terms.
    learning_speed : float
        The L2 norm of its bias gradient, ‖∂C/∂b‖. If batch norm follows the layer, the gradient of
        the batch norm's shift is used instead.
    saturated : float
        The fraction of its activations, from 0 to 1, at which the derivative is near zero. It is 0
        unless the activation is flat in both tails, like `"sigmoid"`, or is `"softmax"`.
    dead : float
        The fraction of its units, from 0 to 1, whose derivative is near zero on every row. It
        applies to the other activations, such as `"relu"`.
    frozen : bool
        Whether the layer is frozen.
    activation_sample : ndarray
        Up to 512 of its activations, each from another row.
    gradient_sample : ndarray
        The same for δ, the gradient of one row's loss with respect to the layer's output.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([1, 2, 1], activation="relu", seed=0)
    >>> net.set_parameters({"dense1.bias": [10.0, -10.0]})
    >>> layer = net.diagnose([0.0, 1.0], [0.0, 1.0]).layers[0]
    >>> layer.name, layer.dead, layer.frozen
    ('dense1', 0.5, False)
    """

    name: str
    gradient_norm: float
    learning_speed: float
    saturated: float
    dead: float
    frozen: bool = False
    activation_sample: Any = field(default=(), compare=False, repr=False)
    gradient_sample: Any = field(default=(), compare=False, repr=False)


@dataclass(frozen=True)
class Finding:
    """A training problem that `diagnose` or `fit(monitor=True)` detected.

    Attributes
    ----------
    kind : str
        `"vanishing"`, `"exploding"`, `"saturated"`, `"dead"`, or `"non_finite"`. A trial adds
        `"learning_rate_too_high"`, `"learning_rate_too_low"` and, for any other cause,
        `"underfitting"`. `fit(monitor=True)` adds `"unstable"`.
    layer : str or None
        The name of the affected dense layer, or `None` if the finding is about the whole network.
    message : str
        What was measured.
    remedy : str
        The recommended change, with code snippets in backticks.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([1, 8, 1], standardize=False, seed=0)
    >>> finding = net.diagnose([-1000.0, 1000.0], [0.0, 1.0]).findings[0]
    >>> finding.kind
    'exploding'
    >>> "standardize=True" in finding.remedy
    True
    """

    kind: str
    layer: str | None
    message: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message} {self.remedy}"


class Remedy(NamedTuple):
    network: Any
    fit_options: dict[str, Any]


@dataclass(frozen=True, repr=False)
class Report:
    """Per-layer statistics and findings, from `diagnose` or `fit(monitor=True)`.

    A report prints as a table followed by its findings. In a notebook it displays as HTML.

    Attributes
    ----------
    layers : list of LayerStatistics
        One entry for each dense layer, from input to output.
    findings : list of Finding
        The detected problems: at most one of each kind, with causes before their effects.
    step : int
        The number of training steps before the measurement.
    rows : int
        The number of rows that were measured.
    unchanged : Trial or None
        After a trial, the run of the network as it is.
    remedies : sequence of Trial
        After a trial, the run of each change, from the lowest loss to the highest.
    unconfirmed : sequence of Finding
        After a trial, the signs of a problem that cost nothing in it. They are not in `findings`.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([1, *[8] * 8, 1], activation="sigmoid", seed=0)
    >>> report = net.diagnose([-1.0, 0.0, 1.0], [1.0, 0.0, 1.0])
    >>> len(report.layers), report.step, report.rows
    (9, 0, 3)
    >>> [(finding.kind, finding.layer) for finding in report.findings]
    [('vanishing', 'dense1')]
    """

    layers: list[LayerStatistics]
    findings: list[Finding]
    step: int
    rows: int
    unchanged: Trial | None = None
    remedies: Sequence[Trial] = ()
    unconfirmed: Sequence[Finding] = ()
    _remedy: Remedy | None = field(default=None, compare=False)

    def apply(self) -> tuple[Any, dict[str, Any]]:
        """Return a new network with the trial's best remedy, and the arguments for its `fit`.

        If the remedy changes only those arguments, or if none helped, the network is a copy of the
        diagnosed one. Otherwise it has new initial weights. The diagnosed network is unchanged.

        Returns
        -------
        network : Network
            A new one at each call.
        fit_options : dict
            `optimizer`, `batch_size` and, if it is part of the remedy, `clip_norm`.

        Examples
        --------
        >>> import hadamard as hd
        >>> x, y, net = [0.0, 1.0], [1.0, 3.0], hd.Network([1, 1], jit=False, seed=0)
        >>> net, options = net.diagnose(x, y, optimizer=hd.SGD(1e-7)).apply()
        >>> net.fit(x, y, **options).loss[-1] < 1e-3
        True
        """
        if self._remedy is None:
            raise ValueError(
                "This report has no trial, so it has no measured remedy. "
                "Call net.diagnose(x, y, optimizer=hd.Adam()), with the optimizer that you use."
            )
        return copy.copy(self._remedy.network), dict(self._remedy.fit_options)

    def plot(self) -> Any:
        """Plot the statistics by layer. Requires the `plot` extra.

        Returns
        -------
        matplotlib.figure.Figure
            The learning speeds and gradient norms on a log scale, the saturated and dead
            fractions, the distributions of the activations and of the gradients, and the loss
            curves of a trial.

        Examples
        --------
        >>> import hadamard as hd
        >>> report = hd.Network([1, 4, 1], seed=0).diagnose([0.0, 1.0], [0.0, 1.0])
        >>> [axes.get_title() for axes in report.plot().axes]
        ['Gradients by layer', 'Saturated and dead units', 'Activations', 'Gradient magnitudes']
        """
        return plotting.plot_report(
            layer_names=[layer.name for layer in self.layers],
            learning_speeds=[layer.learning_speed for layer in self.layers],
            gradient_norms=[layer.gradient_norm for layer in self.layers],
            fractions=plotting.InactiveFractions(
                saturated=[layer.saturated for layer in self.layers],
                dead=[layer.dead for layer in self.layers],
            ),
            activations=[layer.activation_sample for layer in self.layers],
            gradients=[layer.gradient_sample for layer in self.layers],
            curves={
                trial.change.replace("`", ""): (trial.steps, trial.losses)
                for trial in (
                    [self.unchanged, *self._list_best_remedies()] if self.unchanged else ()
                )
            },
            title=summarize_findings(self.findings),
        )

    def __repr__(self) -> str:
        paragraphs = [
            _wrap_text(f"{paragraph.label}: {paragraph.text}")
            for paragraph in _create_paragraphs(self.findings, self.unconfirmed)
        ]
        if not self.findings:
            paragraphs.insert(0, "No findings.")
        return "\n\n".join([*map(_format_text_table, self._list_tables()), "\n".join(paragraphs)])

    def _repr_html_(self) -> str:
        tables = "".join(map(_format_html_table, self._list_tables()))
        paragraphs = map(
            _format_html_paragraph, _create_paragraphs(self.findings, self.unconfirmed)
        )
        return tables + ("" if self.findings else "<p>No findings.</p>") + "".join(paragraphs)

    def _list_best_remedies(self) -> Sequence[Trial]:
        return self.remedies[:_MAX_SHOWN_REMEDIES]

    def _list_tables(self) -> list[list[Sequence[str]]]:
        """Return the table of the layers and that of a trial, each with its headings first."""
        tables: list[list[Sequence[str]]] = [[_COLUMN_HEADINGS, *map(_format_cells, self.layers)]]
        if self.unchanged:
            tables.append([_TRIAL_HEADINGS])
            for trial in self._list_best_remedies():
                step = trial.steps[-1]
                losses = (f"{loss:.3g}" for loss in (trial.loss, self.unchanged.get_loss_at(step)))
                tables[-1].append([trial.change.replace("`", ""), str(step), *losses])
        return tables


class _Paragraph(NamedTuple):
    label: str
    text: str


def summarize_findings(findings: Sequence[Finding]) -> str:
    """Return a plot title that lists each finding's kind and layer, or "" if there are none."""
    labels = [
        f"{finding.kind} at {finding.layer}" if finding.layer else finding.kind
        for finding in findings
    ]
    return f"Findings: {', '.join(labels)}" if labels else ""


def _format_cells(layer: LayerStatistics) -> list[str]:
    """Return the text of `layer` for each of `_COLUMN_HEADINGS`."""
    return [
        f"{layer.name} (frozen)" if layer.frozen else layer.name,
        f"{layer.gradient_norm:.2e}",
        f"{layer.learning_speed:.2e}",
        f"{layer.saturated:.0%}",
        f"{layer.dead:.0%}",
    ]


def _create_paragraphs(
    findings: Sequence[Finding], unconfirmed: Sequence[Finding]
) -> list[_Paragraph]:
    """Return one paragraph for each finding's message, then one for each distinct `remedy`."""
    paragraphs = [_Paragraph(finding.kind, finding.message) for finding in findings]
    recommendations = dict.fromkeys(finding.remedy for finding in findings)
    paragraphs += (_Paragraph("remedy", text) for text in recommendations)
    return paragraphs + [_Paragraph("not confirmed", finding.message) for finding in unconfirmed]


def _format_text_table(table: Sequence[Sequence[str]]) -> str:
    name_width, *value_widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, values, value_widths)])
        for name, *values in table
    )


def _format_html_table(table: Sequence[Sequence[str]]) -> str:
    header = _format_html_row("th", table[0])
    body = "".join(_format_html_row("td", cells) for cells in table[1:])
    return f"<table><thead>{header}</thead><tbody>{body}</tbody></table>"


def _wrap_text(text: str) -> str:
    """Wrap `text` to `_LINE_WIDTH` columns, without breaking a line inside a code snippet."""
    escaped_text = _CODE_SNIPPET_PATTERN.sub(lambda match: match[0].replace(" ", "\0"), text)
    wrapped_text = textwrap.fill(
        escaped_text,
        _LINE_WIDTH,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return wrapped_text.replace("\0", " ")


def _format_html_row(tag: str, cells: Sequence[str]) -> str:
    elements = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)
    return f"<tr>{elements}</tr>"


def _format_html_paragraph(paragraph: _Paragraph) -> str:
    escaped_text = html.escape(paragraph.text, quote=False)
    content = _CODE_SNIPPET_PATTERN.sub(r"<code>\1</code>", escaped_text)
    return f"<p><b>{html.escape(paragraph.label)}:</b> {content}</p>"
