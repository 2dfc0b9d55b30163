"""Burgers' equation, Poisson's equation and an image, in NumPy."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import hadamard as hd
from hadamard.program import Array, Namespace

VISCOSITY = 0.01 / math.pi
BURGERS_WIDTHS = (2, 32, 32, 32, 32, 1)
INTERIOR_BATCH_SIZE, BOUNDARY_BATCH_SIZE = 1024, 128
RESIDUAL_WEIGHT = 0.1  # of the equation, relative to the boundary values
STEPS_PER_EPOCH = 100  # each epoch has new interior points
HASH_GRID = hd.HashGrid(2, levels=12, features=2, table_size=1 << 14, max_resolution=320)
HASH_GRID_ADAM = {"lr": 1e-2, "betas": (0.9, 0.99), "eps": 1e-15}  # as in Instant NGP


def solve_burgers(points: Array) -> Array:
    """Return u(x, t) from the Cole–Hopf transform, by Gauss–Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(150)
    x, t = points.astype(np.float64).T[:, :, None]
    sources = np.pi * (x - np.sqrt(4 * VISCOSITY * t) * nodes)
    kernel = weights * np.exp(-np.cos(sources) / (2 * np.pi * VISCOSITY))
    return -np.sum(np.sin(sources) * kernel, axis=1, keepdims=True) / kernel.sum(1, keepdims=True)


def draw_burgers_points(rng: np.random.Generator, count: int) -> Array:
    return rng.random((count, 2), np.float32) * np.float32([2, 1]) - np.float32([1, 0])


def create_burgers_boundary() -> tuple[Array, Array]:
    """Return 2,048 points at t = 0 and 1,024 on each wall, and the solution at each."""
    points = draw_burgers_points(np.random.default_rng(1), 4096)
    points[:2048, 1], points[2048:3072, 0], points[3072:, 0] = 0, -1, 1
    return points, -np.sin(np.pi * points[:, :1])


def create_test_points(lowest: tuple[float, float]) -> Array:
    """Return a grid of 256 × 100 points, from `lowest` to (1, 1)."""
    axes = np.linspace(lowest[0], 1, 256), np.linspace(lowest[1], 1, 100)
    return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)


def solve_poisson(points: Array) -> Array:
    return np.prod(np.sin(np.pi * points), axis=1, keepdims=True)


def create_poisson_points() -> tuple[Array, Array]:
    """Return 1,000 points inside the unit square, and 200 on its edge."""
    rng = np.random.default_rng(0)
    edge = rng.random((200, 2))
    edge[:50, 0], edge[50:100, 0], edge[100:150, 1], edge[150:, 1] = 0, 1, 0, 1
    return rng.random((1000, 2)), edge


def compute_relative_error(predicted: Array, expected: Array) -> float:
    return float(np.linalg.norm(predicted - expected) / np.linalg.norm(expected))


def load_image() -> tuple[Array, Array]:
    """Return the coordinates and colors, from 0 to 1, of scikit-learn's china.jpg at half size."""
    from sklearn.datasets import load_sample_image

    pixels = load_sample_image("china.jpg")[:426] / 255
    image = pixels.reshape(213, 2, 320, 2, 3).mean(axis=(1, 3))
    axes = [(np.arange(length) + 0.5) / length for length in image.shape[:2]]
    coordinates = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    return coordinates.reshape(-1, 2).astype(np.float32), image.reshape(-1, 3).astype(np.float32)


def compute_psnr(predicted: Array, colors: Array) -> float:
    return -10 * math.log10(np.mean(np.square(predicted - colors), dtype=np.float64))


class ImageTrainer(NamedTuple):
    run_epochs: Callable[[int], object]
    predict: Callable[[], Array]  # every pixel's color


def convert_table(table: Array) -> Array:
    """Convert `HASH_GRID`'s table to the baselines' shape, (levels · table_size, features)."""
    by_level = table.reshape(len(table), HASH_GRID.levels, HASH_GRID.features).swapaxes(0, 1)
    return by_level.reshape(-1, HASH_GRID.features)


def locate_corners(xp: Namespace, x: Array) -> tuple[Array, Array]:
    """Return the baselines' table indices and weights, each of shape (4, rows, levels)."""
    grid = HASH_GRID
    sizes = np.geomspace(grid.min_resolution, grid.max_resolution, grid.levels).round()
    is_hashed = (sizes + 1) ** 2 > grid.table_size
    strides = xp.asarray(
        np.where(is_hashed, 2654435761 % grid.table_size, sizes + 1), dtype=xp.int32
    )
    offsets = xp.asarray(np.arange(grid.levels) * grid.table_size, dtype=xp.int32)
    positions = [x[:, axis, None] * xp.asarray(sizes, dtype=xp.float32) for axis in (0, 1)]
    row, column = (xp.astype(position, xp.int32) for position in positions)
    row_fraction, column_fraction = positions[0] - row, positions[1] - column
    indices, weights = [], []
    for first, row_weight in ((row, 1 - row_fraction), (row + 1, row_fraction)):
        for second, column_weight in ((column, 1 - column_fraction), (column + 1, column_fraction)):
            index = xp.where(
                xp.asarray(is_hashed), first ^ second * strides, first + second * strides
            )
            indices.append((index & (grid.table_size - 1)) + offsets)
            weights.append(row_weight * column_weight)
    return xp.stack(indices), xp.stack(weights)
