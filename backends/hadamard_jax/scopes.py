"""Thread-local JAX settings for the duration of one call. Global settings are never modified."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax

from hadamard.errors import BackendError

_NULL_CONTEXT = nullcontext()
_MATMUL_PRECISIONS = {"full": "highest", "fast": "default"}  # on a GPU the default is TF32
_PERMISSIVE_GUARD_LEVELS = (None, "allow")
_PROCESS_ID = os.getpid()  # `create` imports this module after it has initialized JAX


def enter_backend_scope(dtype: str) -> AbstractContextManager[Any]:
    """Return the context manager within which the backend may call JAX on arrays of `dtype`.

    Outside it, JAX downcasts a float64 array to float32 at its next operation, and applies the
    caller's mesh, promotion rules and transfer guard.
    """
    check_not_forked()
    scope = jax.enable_x64(True) if dtype == "float64" else _NULL_CONTEXT
    # Reading the settings takes far less time than overriding them.
    return scope if has_default_settings() else _override_settings(scope)


def check_not_forked() -> None:
    """Raise in a forked process, where a call would deadlock because JAX's threads are missing."""
    if os.getpid() != _PROCESS_ID:
        raise BackendError(
            "This process was forked after JAX was initialized, and cannot use the jax backend. "
            'Start it with multiprocessing.get_context("spawn"), or use backend="numpy".'
        )


def has_default_settings() -> bool:
    """Return whether this thread has no mesh, no strict promotion rule and no transfer guard."""
    return (
        jax.sharding.get_abstract_mesh().empty
        and jax.numpy_rank_promotion.value == "allow"
        and jax.numpy_dtype_promotion.value == "standard"
        and jax.transfer_guard_host_to_device.value in _PERMISSIVE_GUARD_LEVELS
        and jax.transfer_guard_device_to_device.value in _PERMISSIVE_GUARD_LEVELS
        and jax.transfer_guard_device_to_host.value in _PERMISSIVE_GUARD_LEVELS
    )


@contextmanager
def _override_settings(dtype_scope: AbstractContextManager[Any]) -> Iterator[None]:
    with (
        dtype_scope,
        jax.set_mesh(None),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
    ):
        yield


def set_matmul_precision(precision: str) -> AbstractContextManager[Any]:
    return jax.default_matmul_precision(_MATMUL_PRECISIONS[precision])
