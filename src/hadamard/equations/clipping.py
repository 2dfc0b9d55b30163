"""Gradient clipping. An infinite gradient becomes NaN, so divergence is still detected."""

from hadamard.program import Array, Arrays, Namespace

# Gradients are divided by `_NORM_SCALE * limit` before squaring. A component that then underflows
# is negligible, and in float32 the square stays finite for a gradient up to `1e28 * limit`.
_NORM_SCALE = 2.0**32


def clip_by_value(xp: Namespace, gradients: Arrays, limit: Array) -> Arrays:
    """Clamp each component to ±`limit`. The term `0 * gradient` converts infinity to NaN."""
    return {
        name: xp.minimum(xp.maximum(gradient, -limit), limit) + 0 * gradient
        for name, gradient in gradients.items()
    }


def clip_by_norm(xp: Namespace, gradients: Arrays, limit: Array) -> Arrays:
    """Scale all gradients by one factor, so that their global L2 norm is at most `limit`."""
    inverse_scale = 1 / _NORM_SCALE / limit
    square_sum = sum(xp.sum(xp.square(gradient * inverse_scale)) for gradient in gradients.values())
    relative_norm = xp.sqrt(square_sum) * _NORM_SCALE  # norm / limit
    factor = 1 / xp.maximum(relative_norm, 1.0) + 0 * relative_norm
    return {name: gradient * factor for name, gradient in gradients.items()}
