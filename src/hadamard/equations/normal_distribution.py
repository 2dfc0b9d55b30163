"""The standard normal distribution. The Array API has no error function to compute it from."""

import math
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from hadamard.equations.autodiff.rules import define_partials
from hadamard.program import Array, Namespace

_MAX_MAGNITUDE = 37.5  # of z. Beyond it, the tail probability underflows in float64.
_TAIL_SCALE = 4.0
_FLOAT32_DEGREE, _FLOAT64_DEGREE = 9, 19


@define_partials(lambda xp, density, z: -z * density)
def compute_normal_density(xp: Namespace, z: Array) -> Array:
    """φ(z) = exp(−z²/2) / √(2π)."""
    return xp.exp(-0.5 * (z * z)) * (1 / math.sqrt(2 * math.pi))


@define_partials(lambda xp, probability, z: compute_normal_density(xp, z))
def compute_normal_cdf(xp: Namespace, z: Array) -> Array:
    """Φ(z), from Φ(−|z|) = φ(z) · t · p(2t − 1), for t = 4 / (4 + |z|) and a polynomial p."""
    t = _TAIL_SCALE / (_TAIL_SCALE + xp.abs(z))
    u = 2 * t - 1
    degree = _FLOAT64_DEGREE if z.dtype == xp.float64 else _FLOAT32_DEGREE
    polynomial, *coefficients = _interpolate_tail(degree)
    for coefficient in coefficients:
        polynomial = polynomial * u + coefficient
    tail = compute_normal_density(xp, z) * (t * polynomial)
    return xp.where(z < 0, tail, 1 - tail)


@cache
def _interpolate_tail(degree: int) -> list[float]:
    """Return the coefficients of p, highest power first."""

    def compute_exact_value(u: float) -> float:
        t = (u + 1) / 2
        x = (_TAIL_SCALE / t - _TAIL_SCALE) / math.sqrt(2)
        return math.erfc(x) * math.exp(x * x) * math.sqrt(math.pi / 2) / t

    domain = (2 * _TAIL_SCALE / (_TAIL_SCALE + _MAX_MAGNITUDE) - 1, 1)
    series = Chebyshev.interpolate(np.vectorize(compute_exact_value), degree, domain)
    return series.convert(kind=Polynomial, domain=(-1, 1)).coef[::-1].tolist()
