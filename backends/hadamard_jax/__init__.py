"""The JAX backend: runs programs under `jax.jit`, on any device that JAX supports."""

from hadamard.backend import Backend, Options
from hadamard.errors import BackendError


def create(options: Options) -> Backend:
    """Create the backend. This is the `jax` entry point of the group `hadamard.backends`."""
    try:
        import jax

        jax.devices()
    except ImportError as error:
        raise BackendError(
            'The jax backend needs JAX. In a clone of hadamard, run: pip install ".[jax]"'
        ) from error
    except RuntimeError as error:
        raise BackendError(
            f"JAX cannot start: {error} Set JAX_PLATFORMS=cpu to run without an accelerator."
        ) from error
    from hadamard_jax.backend import EagerBackend, JaxBackend

    return JaxBackend(options) if options.jit else EagerBackend(options)
