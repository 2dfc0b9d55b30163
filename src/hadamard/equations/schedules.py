"""Learning rate schedules. Each maps the step count since its first use to a learning rate."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from hadamard.program import Array
from hadamard.utils.validation import validate_float

_MIN_LR = float(np.finfo(np.float32).tiny)  # a lower learning rate is treated as 0


class Schedule:
    """Base class of the built-in schedules. `step` may be a number or a NumPy array."""

    def __call__(self, step: Array) -> Array:
        raise NotImplementedError

    @property
    def spans_fit(self) -> bool:
        """Whether each `fit` restarts the schedule, with that call's step count as its length."""
        return False

    def resolve_length(self, step_count: int) -> Schedule:
        """Return the schedule for a `fit` of `step_count` steps."""
        return self

    def get_end_step(self) -> float:
        """Return the step from which the learning rate stays at 0, or infinity."""
        return math.inf

    def _validate_floats(self, *names: str, minimum: float = 0) -> None:
        for name in names:
            value = validate_float(f"{type(self).__name__}'s {name}", getattr(self, name), minimum)
            object.__setattr__(self, name, value)

    def _validate_step_count(self, name: str) -> None:
        self._validate_floats(name, minimum=1)  # a float such as 1e4 is accepted
        object.__setattr__(self, name, int(getattr(self, name)))


@dataclass(frozen=True)
class Cosine(Schedule):
    """Cosine annealing of the learning rate, from `lr` to `final`.

    The learning rate is final + (lr − final) · (1 + cos(π t / steps)) / 2, and `final` after
    `steps` steps.

    Pass it as an optimizer's `lr`. t is the number of steps since the schedule's first use, and
    passing an equal schedule in a later call continues that count.

    Parameters
    ----------
    lr : float
        The initial learning rate.
    steps : int, optional
        The number of steps of the decay. With None, the schedule restarts in each `fit` and spans
        all of that call's steps.
    final : float, default=0
        The learning rate at the end.

    Examples
    --------
    >>> import hadamard as hd
    >>> schedule = hd.Cosine(0.1, steps=100)
    >>> [round(float(schedule(step)), 3) for step in (0, 50, 100, 200)]
    [0.1, 0.05, 0.0, 0.0]
    >>> optimizer = hd.Adam(schedule)
    """

    lr: float
    steps: int | None = None
    final: float = 0.0
    is_resolved: bool = field(default=False, init=False, repr=False)  # `fit` has set `steps`

    def __post_init__(self) -> None:
        self._validate_floats("lr", "final")
        if self.steps is not None:
            self._validate_step_count("steps")

    def __call__(self, step: Array) -> Array:
        fraction = (1 + np.cos(np.pi * np.minimum(step / self._get_length(), 1))) / 2
        return self.final + (self.lr - self.final) * fraction

    @property
    def spans_fit(self) -> bool:
        return self.steps is None or self.is_resolved

    def resolve_length(self, step_count: int) -> Cosine:
        if not self.spans_fit:
            return self
        resolved = replace(self, steps=step_count)
        object.__setattr__(resolved, "is_resolved", True)
        return resolved

    def get_end_step(self) -> float:
        return math.inf if self.final else self._get_length()

    def _get_length(self) -> int:
        if self.steps is None:
            raise ValueError(
                "Cosine with steps=None takes its length from fit, but in this call the number of "
                "updates is unknown. Pass steps, as in hd.Cosine(lr, steps=1000)."
            )
        return self.steps


@dataclass(frozen=True)
class StepDecay(Schedule):
    """Step decay of the learning rate, like PyTorch's `StepLR`.

    The learning rate is lr · factor^⌊t / every⌋.

    Pass it as an optimizer's `lr`. t is the number of steps since the schedule's first use, and
    passing an equal schedule in a later call continues that count.

    Parameters
    ----------
    lr : float
        The initial learning rate.
    every : int
        The number of steps, not epochs, between decays.
    factor : float, default=0.1
        The factor by which each decay multiplies the learning rate.

    Examples
    --------
    >>> import hadamard as hd
    >>> schedule = hd.StepDecay(1.0, every=10, factor=0.5)
    >>> [float(schedule(step)) for step in (0, 9, 10, 20)]
    [1.0, 1.0, 0.5, 0.25]
    """

    lr: float
    every: int
    factor: float = 0.1

    def __post_init__(self) -> None:
        self._validate_floats("lr", "factor")
        self._validate_step_count("every")

    def __call__(self, step: Array) -> Array:
        return self.lr * np.power(self.factor, step // self.every)

    def get_end_step(self) -> float:
        if self.factor >= 1 or not self.lr:
            return math.inf
        decay_count = math.log(_MIN_LR / self.lr, self.factor) if self.factor else 1
        return self.every * math.ceil(decay_count)


@dataclass(frozen=True)
class WarmUp(Schedule):
    """Linear warm-up of the learning rate.

    The learning rate is lr · min((t + 1) / steps, 1).

    Pass it as an optimizer's `lr`. t is the number of steps since the schedule's first use, and
    passing an equal schedule in a later call continues that count.

    Parameters
    ----------
    lr : float or schedule
        The learning rate after the warm-up. A built-in schedule starts when the warm-up ends, and
        the warm-up rises to its initial value.
    steps : int
        The number of warm-up steps.

    Examples
    --------
    >>> import hadamard as hd
    >>> schedule = hd.WarmUp(1.0, steps=4)
    >>> [float(schedule(step)) for step in range(5)]
    [0.25, 0.5, 0.75, 1.0, 1.0]
    >>> optimizer = hd.Adam(hd.WarmUp(hd.Cosine(1e-3), steps=100))
    """

    lr: float | Schedule
    steps: int

    def __post_init__(self) -> None:
        if callable(self.lr) and not isinstance(self.lr, Schedule):
            raise TypeError(
                f"WarmUp's lr must be a number or a built-in schedule, not {self.lr!r}. "
                "To warm up your own schedule, include the warm-up in that function."
            )
        if not callable(self.lr):
            self._validate_floats("lr")
        self._validate_step_count("steps")

    def __call__(self, step: Array) -> Array:
        lr = self.lr(np.maximum(step - self.steps, 0)) if callable(self.lr) else self.lr
        return lr * np.minimum((step + 1) / self.steps, 1)

    @property
    def spans_fit(self) -> bool:
        return isinstance(self.lr, Schedule) and self.lr.spans_fit

    def resolve_length(self, step_count: int) -> WarmUp:
        if not isinstance(self.lr, Schedule):
            return self
        return replace(self, lr=self.lr.resolve_length(max(1, step_count - self.steps)))

    def get_end_step(self) -> float:
        return self.steps + self.lr.get_end_step() if isinstance(self.lr, Schedule) else math.inf
