"""The validated arguments of `fit` and `step`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple

from hadamard.equations.metrics import METRICS, resolve_metrics
from hadamard.inputs.weights import ClassWeight
from hadamard.runtime.loss_terms import validate_constraints
from hadamard.utils.validation import validate_bool, validate_float, validate_integer

type BatchSize = int | Literal["auto"] | None

_DEFAULT_BATCH_SIZE = 128


class GradientConfig(NamedTuple):
    """The reduction and clipping of a batch's gradient."""

    reduction: str = "mean"
    clip_norm: float | None = None
    clip_value: float | None = None

    def validate(self) -> "GradientConfig":
        if self.reduction not in ("mean", "sum"):
            raise ValueError(f'reduction must be "mean" or "sum", not {self.reduction!r}.')
        for name, limit in self.get_clip_limits().items():
            if not isinstance(limit, Real) or not 0 < limit < math.inf:
                raise ValueError(f"{name} must be a finite number above 0, or None, not {limit!r}.")
        return self

    def get_clip_limits(self) -> dict[str, float]:
        limits = {"clip_value": self.clip_value, "clip_norm": self.clip_norm}
        return {name: limit for name, limit in limits.items() if limit is not None}


@dataclass(frozen=True)
class FitConfig:
    """The options of `Network.fit`, which documents them. The constructor validates them."""

    epochs: int | None = None
    batch_size: BatchSize = "auto"
    shuffle: bool = True
    reduction: str = "mean"
    clip_norm: float | None = None
    clip_value: float | None = None
    sample_weight: Any = None
    class_weight: ClassWeight = None
    validation: Any = None
    patience: int | None = None
    monitor: bool = False
    callback: Callable[..., object] | None = None
    progress: bool | None = None
    constraints: Any = None  # a tuple after validation
    jacobian: Any = None
    metrics: Any = None  # a tuple after validation
    stop_on: str | None = None
    ema: float | None = None
    loss_parameters: Any = None
    checkpoint: Any = None  # a `CheckpointFile`

    def __post_init__(self) -> None:
        for name, minimum in {"epochs": 0, "batch_size": 1, "patience": 1}.items():
            value = getattr(self, name)
            is_automatic = name == "batch_size" and isinstance(value, str) and value == "auto"
            if value is not None and not is_automatic:
                object.__setattr__(self, name, validate_integer(name, value, minimum=minimum))
        validate_bool("shuffle", self.shuffle)
        validate_bool("monitor", self.monitor)
        if self.progress is not None:
            object.__setattr__(self, "progress", validate_bool("progress", self.progress))
        self.gradient_config.validate()
        object.__setattr__(self, "constraints", validate_constraints(self.constraints))
        if self.constraints and self.reduction == "sum":
            raise ValueError(
                'Each of the constraints is a mean over its points, so reduction="sum" does not '
                "apply. Scale a term with its weight."
            )
        if self.patience and self.validation is None:
            raise ValueError(
                f"patience={self.patience} needs a validation loss, but validation is None. "
                "Pass validation=0.1 or validation=(x, y)."
            )
        self._resolve_metrics()
        if self.ema is not None:
            object.__setattr__(self, "ema", validate_float("ema", self.ema, limit=1))
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback must be a function, not {self.callback!r}.")
        is_data = isinstance(self.validation, tuple | list) and len(self.validation) in (2, 3)
        is_fraction = isinstance(self.validation, Real) and 0 < float(self.validation) < 1
        if not (self.validation is None or is_data or is_fraction):
            raise ValueError(
                "validation must be (x, y), (x, y, sample_weight), or a fraction between 0 and 1, "
                f"not {_describe_value(self.validation)}."
            )

    def _resolve_metrics(self) -> None:
        """A built-in metric that only `stop_on` names is added."""
        metrics = resolve_metrics(() if self.metrics is None else self.metrics)
        names = [metric.name for metric in metrics]
        if self.stop_on == "loss":
            object.__setattr__(self, "stop_on", None)
        if self.stop_on is not None and not self.patience:
            raise ValueError(
                f"stop_on={self.stop_on!r} selects what patience follows. Pass patience."
            )
        if self.stop_on not in (None, *names):
            if self.stop_on not in tuple(METRICS):
                choices = ", ".join(dict.fromkeys(["loss", *names, *METRICS]))
                raise ValueError(f"stop_on must be one of {choices}, not {self.stop_on!r}.")
            metrics += resolve_metrics(self.stop_on)
        object.__setattr__(self, "metrics", metrics)

    @property
    def has_terms(self) -> bool:
        """Whether the loss has terms other than that of `x` and `y`."""
        return bool(self.constraints) or self.jacobian is not None

    @property
    def mini_batch_size(self) -> int | None:
        """`batch_size`, for an optimizer that trains on mini-batches."""
        return _DEFAULT_BATCH_SIZE if self.batch_size == "auto" else self.batch_size

    @property
    def gradient_config(self) -> GradientConfig:
        return GradientConfig(self.reduction, self.clip_norm, self.clip_value)


def _describe_value(value: object) -> str:
    """Describe `value` for an error message, without printing the contents of an array."""
    if isinstance(value, Real | str):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of length {len(value)}"
    return f"a value of type {type(value).__name__}"
