"""Validation of scalar arguments. `argument` is the name that an error message reports."""

import math
from numbers import Integral, Real

import numpy as np


def validate_float(
    argument: str, value: object, minimum: float = 0, limit: float = math.inf
) -> float:
    """Check that `minimum <= value < limit`, and return `value` as a Python float.

    A NumPy float64 is converted too, because it would promote float32 arrays.
    """
    if not isinstance(value, Real):
        raise TypeError(f"{argument} must be a number, not {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{argument} must be finite, not {value}.")
    if not minimum <= float(value) < limit:
        upper_bound = f" and below {limit}" if limit < math.inf else ""
        raise ValueError(f"{argument} must be at least {minimum}{upper_bound}, not {value}.")
    return float(value)


def validate_bool(argument: str, value: object) -> bool:
    """Return `value` as a Python bool.

    Truthy values are rejected, to detect a misplaced positional argument: `Dense(2, 8, "relu")`.
    """
    if not isinstance(value, bool | np.bool):
        raise TypeError(f"{argument} must be True or False, not {value!r}.")
    return bool(value)


def check_named_functions(class_name: str, name: object, **functions: object) -> None:
    """Check the constructor arguments of `class_name`: a non-empty name, and callables."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"{class_name} takes a name first, under which it is saved, not {name!r}.")
    for argument, function in functions.items():
        if not callable(function):
            raise TypeError(f"{class_name}'s {argument} must be a function, not {function!r}.")


def validate_integer(argument: str, value: object, *, minimum: int) -> int:
    """Check that `value` is an integer of at least `minimum`, and return it as a Python int."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{argument} must be an integer, not {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{argument} must be at least {minimum}, not {value}.")
    return int(value)
