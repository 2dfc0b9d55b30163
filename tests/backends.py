"""The backends that the shared suite runs on, each as arguments for `Network`."""

import functools
import shutil

import pytest

import hadamard as hd
from tests.cuda import variants


def _get_strict_arguments():
    return {"backend": pytest.importorskip("array_api_strict")}


def _get_variant_arguments(name):
    if name.startswith("emulated") and not shutil.which("g++"):
        pytest.fail("The CUDA emulator needs g++.")
    variants.register_backends()
    return {"backend": name}


DEFAULT_BACKENDS = {
    "fused": lambda: {"backend": "numpy"},
    "direct": lambda: {"backend": "numpy", "jit": False},
    "strict": _get_strict_arguments,
    "jax": lambda: {"backend": "jax"},
    "cupy": lambda: {"backend": "cupy"},
}
# These run only when `--backends` names them.
BACKENDS = DEFAULT_BACKENDS | {
    "cupy_direct": lambda: {"backend": "cupy", "jit": False},
    **{name: functools.partial(_get_variant_arguments, name) for name in variants.NAMES},
}


def create_network_factory(name):
    """`hd.Network` on this backend, seeded. Skips the test if the backend cannot run here."""
    if name not in BACKENDS:  # a third-party backend, which was requested and must not be skipped
        return functools.partial(hd.Network, seed=0, backend=name)
    try:
        create_network = functools.partial(hd.Network, seed=0, **BACKENDS[name]())
        create_network([1, 1])
    except (hd.BackendError, pytest.skip.Exception) as error:
        pytest.skip(f"the {name} backend cannot run: {error}")
    return create_network
