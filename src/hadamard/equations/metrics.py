"""Measures of a network's predictions. They run on the host, and need no derivative."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from hadamard.program import Array
from hadamard.utils.validation import check_named_functions, validate_bool

_RESERVED_NAMES = ("epoch", "loss")  # the keys of `History.to_dict`


@dataclass(frozen=True)
class Metric:
    """A user-defined metric for `fit` and `evaluate`, such as one of scikit-learn's.

    The built-in metrics are `"accuracy"`, `"rmse"`, `"mae"` and `"r2"`.

    Parameters
    ----------
    function : callable
        `function(y, response)` returns a number for all of the rows. Its arguments are NumPy arrays
        in the data's units. An array with one column is passed as a vector.
    response : {"outputs", "classes"}
        Whether it takes the result of `predict` or that of `classify`. With `"classes"`, `y` holds
        class indices too. For several independent binary outputs, both are matrices of 0 and 1.
    greater_is_better : bool
        The direction that `stop_on` follows.
    name : str, optional
        Its key in the results. The default is the function's name.

    Examples
    --------
    >>> import hadamard as hd
    >>> worst = hd.Metric(
    ...     lambda y, a: abs(y - a).max(), response="outputs", greater_is_better=False, name="worst"
    ... )
    >>> hd.Network([1, 1]).evaluate([0.0, 0.0], [1.0, 3.0], metrics=[worst])
    {'worst': 3.0}
    """

    function: Callable[[Array, Array], Any]
    _: KW_ONLY
    response: str
    greater_is_better: bool
    name: str = ""

    def __post_init__(self) -> None:
        function = getattr(self.function, "func", self.function)  # of a `functools.partial`
        default_name = getattr(function, "__name__", type(function).__name__)
        object.__setattr__(self, "name", self.name or default_name)
        check_named_functions("Metric", self.name, function=self.function)
        validate_bool("Metric's greater_is_better", self.greater_is_better)
        if self.response not in ("outputs", "classes"):
            raise ValueError(
                f'Metric\'s response must be "outputs" or "classes", not {self.response!r}.'
            )


class RegressionMetric(Metric):
    """It takes float64 targets and predictions of equal shape."""


def _compute_accuracy(y: Array, classes: Array) -> float:
    """The fraction of rows whose classes are all right."""
    return float(np.mean((y == classes).reshape(len(y), -1).all(axis=1)))


def _compute_r2(y: Array, a: Array) -> float:
    """The mean over columns of 1 − MSE / variance. A constant column scores 1 if exact, else 0."""
    error, variance = np.mean(np.square(y - a), axis=0), np.var(y, axis=0)
    is_varying = np.ptp(y, axis=0) > 0
    return float(
        np.where(is_varying, 1 - error / np.where(is_varying, variance, 1), error == 0).mean()
    )


_REGRESSION_FUNCTIONS: dict[str, Callable[[Array, Array], Any]] = {
    "rmse": lambda y, a: np.sqrt(np.mean(np.square(y - a))),
    "mae": lambda y, a: np.mean(np.abs(y - a)),
    "r2": _compute_r2,
}
METRICS: dict[str, Metric] = {
    "accuracy": Metric(
        _compute_accuracy, response="classes", greater_is_better=True, name="accuracy"
    ),
    **{
        name: RegressionMetric(
            function, response="outputs", greater_is_better=name == "r2", name=name
        )
        for name, function in _REGRESSION_FUNCTIONS.items()
    },
}


def resolve_metrics(metrics: Any) -> tuple[Metric, ...]:
    """Return the metrics of a `metrics` argument, which may also be a single one."""
    is_list = isinstance(metrics, Iterable) and not isinstance(metrics, str)
    resolved: dict[str, Metric] = {}
    for item in metrics if is_list else [metrics]:
        metric = METRICS.get(item) if isinstance(item, str) else item
        if not isinstance(metric, Metric):
            raise (ValueError if isinstance(item, str) else TypeError)(
                f"metrics contains {item!r}. Choose from {', '.join(METRICS)}, or pass "
                "hd.Metric(function, response=..., greater_is_better=...)."
            )
        if metric.name in (*resolved, *_RESERVED_NAMES):
            raise ValueError(
                f"The metric name {metric.name!r} is already in use. Pass hd.Metric(..., name=...)."
            )
        resolved[metric.name] = metric
    return tuple(resolved.values())
