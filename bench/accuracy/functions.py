"""Standard smooth test functions. Each takes one array per input."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class SmoothFunction(NamedTuple):
    evaluate: Callable[[np.ndarray], np.ndarray]  # from shape (inputs, rows) to shape (rows,)
    lower_bounds: tuple[float, ...]
    upper_bounds: tuple[float, ...]
    is_held_out: bool = False  # not used to tune an optimizer or this benchmark


def compute_borehole(x: np.ndarray) -> np.ndarray:
    """Water flow through a borehole, in m³ per year."""
    r_w, r, t_u, h_u, t_l, h_l, length, k_w = x
    log_ratio = np.log(r / r_w)
    resistance = log_ratio * (1 + 2 * length * t_u / (log_ratio * r_w**2 * k_w) + t_u / t_l)
    return 2 * np.pi * t_u * (h_u - h_l) / resistance


def compute_franke(x: np.ndarray) -> np.ndarray:
    u, v = 9 * x
    return (
        0.75 * np.exp(-((u - 2) ** 2 + (v - 2) ** 2) / 4)
        + 0.75 * np.exp(-((u + 1) ** 2) / 49 - (v + 1) / 10)
        + 0.5 * np.exp(-((u - 7) ** 2 + (v - 3) ** 2) / 4)
        - 0.2 * np.exp(-((u - 4) ** 2) - (v - 7) ** 2)
    )


def compute_welch(x: np.ndarray) -> np.ndarray:
    """The screening function of Welch et al. (1992)."""
    linear_coefficients = np.array(
        [0, 5, 8, 0, 100, -3, 3, 0, -9, -1, -7, 0, 0, -4, 6, 0, -1, -3, -500, 0]
    )
    return (
        5 * x[11] / (1 + x[0])
        + 5 * (x[3] - x[19]) ** 2
        + 40 * x[18] ** 3
        + 0.25 * x[12] ** 2
        + linear_coefficients @ x / 100
    )


def compute_ishigami(x: np.ndarray) -> np.ndarray:
    return np.sin(x[0]) * (1 + 0.1 * x[2] ** 4) + 7 * np.sin(x[1]) ** 2


def compute_piston(x: np.ndarray) -> np.ndarray:
    """The cycle time of a piston, in seconds."""
    mass, area, initial_volume, spring, pressure, ambient_temperature, gas_temperature = x
    force = pressure * area + 19.62 * mass - spring * initial_volume / area
    energy = pressure * initial_volume * ambient_temperature / gas_temperature
    volume = area / (2 * spring) * (np.sqrt(force**2 + 4 * spring * energy) - force)
    return 2 * np.pi * np.sqrt(mass / (spring + area**2 * energy / volume**2))


FUNCTIONS = {
    "borehole": SmoothFunction(
        compute_borehole,
        (0.05, 100, 63_070, 990, 63.1, 700, 1120, 9855),
        (0.15, 50_000, 115_600, 1110, 116, 820, 1680, 12_045),
    ),
    "Franke": SmoothFunction(compute_franke, (0, 0), (1, 1)),
    "Welch": SmoothFunction(compute_welch, (-0.5,) * 20, (0.5,) * 20),
    "Ishigami": SmoothFunction(compute_ishigami, (-np.pi,) * 3, (np.pi,) * 3, is_held_out=True),
    "piston": SmoothFunction(
        compute_piston,
        (30, 0.005, 0.002, 1000, 90_000, 290, 340),
        (60, 0.020, 0.010, 5000, 110_000, 296, 360),
        is_held_out=True,
    ),
}
