"""Helpers for the frozen dataclasses that define layers, optimizers, activations and losses."""

import copy
from dataclasses import fields, is_dataclass
from functools import cached_property, lru_cache
from typing import Any, cast

import numpy as np


def check_dataclass(instance: Any) -> None:
    """Raise unless `instance` is hashable, and all of its attributes are dataclass fields."""
    cls = type(instance)
    field_names = {field.name for field in fields(instance)}
    for name in sorted(vars(instance).keys() - field_names):
        if not isinstance(getattr(cls, name, None), cached_property):
            raise TypeError(
                f"{cls.__name__}.{name} is not a dataclass field. Decorate the class with "
                "@dataclass(frozen=True), and declare each attribute as a field."
            )
    try:
        hash(instance)
    except TypeError as error:
        raise TypeError(
            f"{cls.__name__} has a field that is not hashable ({error}). "
            "Use a tuple for a sequence."
        ) from error


@lru_cache(maxsize=256)
def check_fields_are_compared(cls: Any) -> None:
    """Raise if `==` on instances of the dataclass `cls` ignores a constructor argument."""
    comparing_class = next(base for base in cls.__mro__ if "__eq__" in vars(base))
    if not is_dataclass(comparing_class):
        return
    compared_names = {field.name for field in fields(comparing_class) if field.compare}
    for field in fields(cls):
        if field.init and field.name not in compared_names:
            raise TypeError(
                f"{cls.__name__}.{field.name} is ignored by ==, so a change to it would have no "
                "effect. Remove eq=False or compare=False."
            )


def convert_numpy_scalars[T](instance: T) -> T:
    """Return a copy in which each field that is a NumPy scalar is the equal Python scalar.

    A NumPy float64 would promote float32 arrays.
    """
    values = {
        field.name: getattr(instance, field.name, None) for field in fields(cast(Any, instance))
    }
    scalars = {name: value for name, value in values.items() if isinstance(value, np.generic)}
    return replace_fields(instance, **{name: scalar.item() for name, scalar in scalars.items()})


def replace_fields[T](instance: T, **values: object) -> T:
    """Return a copy with these field values. Unlike `dataclasses.replace`, skip the constructor."""
    duplicate = copy.copy(instance)
    for name, value in values.items():
        object.__setattr__(duplicate, name, value)
    return duplicate
