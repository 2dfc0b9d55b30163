"""Resolves the `backend` argument of `Network` to a `Backend`."""

import os
from dataclasses import replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from hadamard.backend.direct import DirectBackend
from hadamard.backend.protocol import Backend, Options
from hadamard.errors import BackendError
from hadamard.program import Namespace


def choose_backend(backend_argument: str | Namespace, options: Options) -> Backend:
    """Create the backend for a name or an Array API namespace.

    The environment variable HADAMARD_BACKEND overrides a name, but not a namespace.
    """
    if not isinstance(backend_argument, str):
        if not hasattr(backend_argument, "asarray"):
            raise TypeError(
                f"backend must be a name or an Array API namespace, not {backend_argument!r}."
            )
        return DirectBackend(backend_argument, backend_argument.__name__)
    name = os.environ.get("HADAMARD_BACKEND") or backend_argument
    if name != backend_argument:  # `devices` is specific to the overridden backend
        options = replace(options, devices=None)
    if name != "auto":
        return _create_backend(name, options)
    try:
        return _create_backend("cupy", options)
    except BackendError:
        return _create_backend("numpy", options)


def _create_backend(name: str, options: Options) -> Backend:
    return _find_entry_point(name).load()(options)


@cache
def _find_entry_point(name: str) -> EntryPoint:
    installed = entry_points(group="hadamard.backends")
    if name not in installed.names:
        valid_names = ", ".join(sorted({"auto", *installed.names}))
        raise BackendError(
            f"No backend named {name!r} is installed. Set backend= or HADAMARD_BACKEND to one of: "
            f"{valid_names}."
        )
    return installed[name]
