"""The return value of `fit`."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from hadamard.errors import DivergenceError
from hadamard.results import plotting
from hadamard.results.report import Finding, Report, summarize_findings


@dataclass
class History:
    """The losses and diagnostics of one call of `fit`.

    `findings`, `learning_speeds` and `reports` are empty unless `fit` had `monitor=True`.

    Attributes
    ----------
    loss : list of float
        For each epoch, the mean training loss of its rows. Each row's loss is computed during the
        training step that uses it. For `LBFGS` and `LevenbergMarquardt`, it is the loss after the
        iteration.
    validation_loss : list of float
        For each epoch, `Network.cost` on the validation rows at the end of the epoch.
    term_losses : dict of str to list of float
        With `constraints` or `jacobian`, each weighted term of `loss` in each epoch. The keys are
        `"data"`, `"jacobian"` and the constraints' names.
    metrics, validation_metrics : dict of str to list of float
        Each of `fit`'s `metrics` at the end of each epoch, on the training and the validation rows.
    best_epoch : int or None
        With `patience`, the index of the epoch whose parameters were restored.
    converged : bool
        Whether `LBFGS` or `LevenbergMarquardt` stopped because it could not lower the loss.
    error : DivergenceError or None
        In `fit_many`, the `hd.DivergenceError` that stopped this network.
    findings : list of Finding
        Any `"unstable"` or `"non_finite"` finding from during training, followed by the findings
        of the last report.
    learning_speeds : dict of str to list of float
        For each dense layer, by name, the norm of its bias gradient in each epoch, averaged over
        the epoch's batches.
    reports : list of Report
        Reports from before the first step, after the last step, and the ends of some epochs in
        between.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([1, 4, 1], seed=0)
    >>> history = net.fit([0.0, 1.0, 2.0], [0.0, 2.0, 4.0], epochs=3, monitor=True)
    >>> len(history.loss)
    3
    >>> list(history.learning_speeds)
    ['dense1', 'dense2']
    >>> [report.step for report in history.reports]
    [0, 3]
    """

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    best_epoch: int | None = None
    error: DivergenceError | None = None
    findings: list[Finding] = field(default_factory=list)
    learning_speeds: dict[str, list[float]] = field(default_factory=dict, repr=False)
    reports: list[Report] = field(default_factory=list, repr=False)
    converged: bool = False
    term_losses: dict[str, list[float]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    validation_metrics: dict[str, list[float]] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A field that an earlier release did not pickle gets its default."""
        vars(self).update(vars(History()) | state)

    def to_dict(self) -> dict[str, Any]:
        """Return one list for each recorded series, for a data frame or an experiment tracker.

        Returns
        -------
        dict of str to list
            `epoch` from 1, `loss`, `validation_loss`, each metric by its name and with the prefix
            `validation_`, and each term as `loss/` and its name. A missing value is NaN.

        Examples
        --------
        >>> import hadamard as hd
        >>> history = hd.Network([1, 1]).fit([0.0, 1.0], [0.0, 2.0], epochs=3, metrics=["mae"])
        >>> list(history.to_dict())
        ['epoch', 'loss', 'mae']
        """
        series = {"validation_loss": self.validation_loss} if self.validation_loss else {}
        series |= self.metrics
        series |= {f"validation_{name}": values for name, values in self.validation_metrics.items()}
        series |= {f"loss/{name}": values for name, values in self.term_losses.items()}
        epoch_count = len(self.loss)
        return {"epoch": list(range(1, epoch_count + 1)), "loss": list(self.loss)} | {
            name: values + [math.nan] * (epoch_count - len(values))
            for name, values in series.items()
        }

    def plot(self) -> Any:
        """Plot the training and validation losses by epoch. Requires the `plot` extra.

        Returns
        -------
        matplotlib.figure.Figure
            The loss curves, and a panel for each metric. After `fit(monitor=True)`, two more show
            each layer's learning speed, and the largest saturated and dead fractions of any layer.

        Examples
        --------
        >>> import hadamard as hd
        >>> history = hd.Network([1, 1], seed=0).fit([0.0, 1.0], [0.0, 2.0], epochs=3)
        >>> [axes.get_title() for axes in history.plot().axes]
        ['Loss']
        """
        steps, max_saturated, max_dead = [], [], []
        for report in sorted(self.reports, key=lambda report: report.step):
            steps.append(report.step)
            max_saturated.append(max(layer.saturated for layer in report.layers))
            max_dead.append(max(layer.dead for layer in report.layers))
        return plotting.plot_history(
            losses=self.loss,
            validation_losses=self.validation_loss,
            term_losses=self.term_losses,
            metrics=self.metrics,
            validation_metrics=self.validation_metrics,
            best_epoch=self.best_epoch,
            learning_speeds=self.learning_speeds,
            report_steps=steps,
            fractions=plotting.InactiveFractions(max_saturated, max_dead),
            title=summarize_findings(self.findings),
        )
