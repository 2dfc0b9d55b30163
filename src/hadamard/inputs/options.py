"""Validates the arguments that configure a backend."""

from typing import Any

import numpy as np

from hadamard.backend import Options
from hadamard.utils.validation import validate_bool, validate_integer


def validate_backend_options(
    dtype: Any, precision: str, jit: bool, threads: int | None, devices: Any
) -> Options:
    if dtype is None or np.dtype(dtype).name not in ("float32", "float64"):
        raise ValueError(f'dtype must be "float32" or "float64", not {dtype!r}.')
    if precision not in ("full", "fast"):
        raise ValueError(f'precision must be "full" or "fast", not {precision!r}.')
    if threads is not None:
        threads = validate_integer("threads", threads, minimum=1)
    return Options(np.dtype(dtype).name, precision, validate_bool("jit", jit), threads, devices)
