"""The algorithm of `hd.SOAP` with its default settings, in plain JAX.

A parameter's state has the moments in the rotated basis, and a covariance and a basis by axis.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

REFRESH_INTERVAL = 40
EARLY_REFRESH_STEPS = (1, 2, 4, 8, 16, 32)
_BETA, _EPS, _EIGENVALUE_SHIFT = 0.95, 1e-8, 1e-6


class SoapState(NamedTuple):
    mean: jax.Array
    square: jax.Array
    covariances: dict[int, jax.Array]
    bases: dict[int, jax.Array]


def create_state(parameter: jax.Array) -> SoapState:
    shape = parameter.shape if parameter.ndim == 2 else ()
    bases = {
        axis: jnp.eye(size, dtype=parameter.dtype) for axis, size in enumerate(shape) if size > 1
    }
    zeros = jnp.zeros_like(parameter)
    return SoapState(zeros, zeros, jax.tree.map(jnp.zeros_like, bases), bases)


def compute_direction(
    gradient: jax.Array, state: SoapState, count: jax.Array
) -> tuple[jax.Array, SoapState]:
    """Return the update at a learning rate of 1, and the next state. `count` starts at 1."""
    rotated, covariances = gradient, {}
    for axis, basis in state.bases.items():
        product = gradient @ gradient.T if axis == 0 else gradient.T @ gradient
        covariances[axis] = _BETA * state.covariances[axis] + (1 - _BETA) * product
        rotated = _rotate(rotated, basis, axis)
    mean = _BETA * state.mean + (1 - _BETA) * rotated
    square = _BETA * state.square + (1 - _BETA) * rotated**2
    correction = 1 / (1 - _BETA ** count.astype(gradient.dtype))
    direction = mean * correction / (jnp.sqrt(square * correction) + _EPS)
    for axis, basis in state.bases.items():
        direction = _rotate(direction, basis.T, axis)
    return direction, SoapState(mean, square, covariances, state.bases)


def refresh_bases(state: SoapState) -> SoapState:
    """Apply one power iteration and a QR factorization, with the eigenvalues kept in order."""
    mean, square, bases = state.mean, state.square, {}
    for axis, basis in state.bases.items():
        product = state.covariances[axis] @ basis
        eigenvalues = jnp.sum(basis * product, axis=0)
        order = jnp.argsort(-eigenvalues)
        scale = jnp.maximum(eigenvalues.max(), jnp.finfo(basis.dtype).smallest_normal)
        bases[axis] = jnp.linalg.qr((product / scale + _EIGENVALUE_SHIFT * basis)[:, order])[0]
        mean = _rotate(mean, basis.T @ bases[axis], axis)
        square = jnp.take(square, order, axis=axis)
    return SoapState(mean, square, state.covariances, bases)


def _rotate(matrix: jax.Array, basis: jax.Array, axis: int) -> jax.Array:
    return basis.T @ matrix if axis == 0 else matrix @ basis
