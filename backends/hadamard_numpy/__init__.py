"""The NumPy backend: kernels generated as LLVM IR and compiled in the process."""

import numpy as np

from hadamard.backend import Backend, DirectBackend, Options
from hadamard_numpy.backend import FusedBackend


def create(options: Options) -> Backend:
    """The entry point of `backend="numpy"`."""
    if options.devices is not None:
        raise ValueError(
            f'devices={options.devices!r} requires backend="jax". '
            'With backend="numpy", set threads instead.'
        )
    return FusedBackend(options) if options.jit else DirectBackend(np, "numpy")
