"""The results of trial runs: the remedies of `diagnose`, and `find_learning_rate`."""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

from hadamard.results import plotting


@dataclass(frozen=True)
class Trial:
    """One short training run of `diagnose`, on a sample of the rows.

    Attributes
    ----------
    change : str
        What differs from the network and its optimizer, with code in backticks.
    steps : list of int
        The step counts at which the loss was measured. Worse changes are stopped earlier.
    losses : list of float
        The loss at each of `steps`, in the units of the unchanged network and without penalties.
        It is infinite after a divergence.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([1, 1], jit=False, seed=0)
    >>> best = net.diagnose([0.0, 1.0], [1.0, 3.0], optimizer=hd.SGD(1e-7)).remedies[0]
    >>> best.loss < 1e-3
    True
    """

    change: str
    steps: list[int]
    losses: list[float]

    @property
    def loss(self) -> float:
        """The last of `losses`."""
        return self.losses[-1]

    def get_loss_at(self, step: int) -> float:
        """Return the last loss that was measured up to `step`."""
        return self.losses[bisect_right(self.steps, step) - 1]


@dataclass(frozen=True)
class LearningRateSweep:
    """The return value of `Network.find_learning_rate`.

    Attributes
    ----------
    lr : float
        The learning rate with the lowest loss.
    optimizer : Optimizer
        The optimizer with that learning rate.
    rates : list of float
        The learning rates that were tried, in increasing order.
    losses : list of float
        The loss after training with each. It is infinite after a divergence.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([1, 1], jit=False, seed=0)
    >>> sweep = net.find_learning_rate([0.0, 1.0], [1.0, 3.0], optimizer=hd.SGD, rates=[0.01, 1, 9])
    >>> sweep.lr, sweep.losses[-1]
    (1.0, inf)
    """

    lr: float
    optimizer: Any = field(repr=False)
    rates: list[float] = field(repr=False)
    losses: list[float] = field(repr=False)

    def plot(self) -> Any:
        """Plot the loss against the learning rate. Requires the `plot` extra.

        Returns
        -------
        matplotlib.figure.Figure
            One panel, in which `lr` and the rates that diverged are marked.
        """
        return plotting.plot_sweep(self.rates, self.losses, self.lr)
