"""The problems in hadamard."""

import math
from functools import partial
from typing import Any

import hadamard as hd
from bench.fields import problems
from bench.implementations.with_hadamard import skip_if_unavailable
from bench.timing import Call
from bench.workloads import BACKENDS
from hadamard.program import Array, Namespace


def compute_burgers_residual(xp: Namespace, x: Array, u: Any) -> Array:
    return u.derivative(1) + u.value * u.derivative(0) - problems.VISCOSITY * u.derivative(0, 0)


def create_burgers_network(**options: Any) -> hd.Network:
    return hd.Network(problems.BURGERS_WIDTHS, activation="tanh", **{"seed": 0} | options)


def fit_burgers(net: hd.Network, epochs: int, optimizer: hd.Optimizer) -> hd.History:
    count = problems.STEPS_PER_EPOCH * problems.INTERIOR_BATCH_SIZE
    constraint = hd.Constraint(
        compute_burgers_residual,
        partial(problems.draw_burgers_points, count=count),
        weight=problems.RESIDUAL_WEIGHT,
        batch_size=problems.INTERIOR_BATCH_SIZE,
    )
    return net.fit(
        *problems.create_burgers_boundary(),
        constraints=[constraint],
        epochs=epochs,
        batch_size=problems.BOUNDARY_BATCH_SIZE,
        optimizer=optimizer,
        progress=False,
    )


def prepare_burgers(backend: str, epochs: int) -> Call:
    with skip_if_unavailable(backend):
        net = create_burgers_network(backend=BACKENDS[backend][0])
    call = partial(fit_burgers, net, epochs, hd.Adam())
    call()
    return call


def compute_poisson_residual(xp: Namespace, x: Array, u: Any) -> Array:
    return -u.derivative(0, 0) - u.derivative(1, 1)


def fit_poisson(epochs: int) -> hd.Network:
    interior, edge = problems.create_poisson_points()
    source = 2 * math.pi**2 * problems.solve_poisson(interior)
    net = hd.Network([2, 20, 20, 1], activation="tanh", standardize=True, dtype="float64", seed=0)
    net.fit(
        edge,
        problems.solve_poisson(edge),
        constraints=[hd.Constraint(compute_poisson_residual, interior, source, weight=1e-3)],
        epochs=epochs,
        optimizer=hd.LevenbergMarquardt(),
        progress=False,
    )
    return net


def fit_siren(epochs: int, batch_size: int, lr: float) -> Array:
    coordinates, colors = problems.load_image()
    net = hd.Network([2, 256, 256, 256, 3], activation=hd.Sine(), seed=0)
    options = {"epochs": epochs, "batch_size": batch_size, "optimizer": hd.Adam(hd.Cosine(lr))}
    net.fit(2 * coordinates - 1, colors, progress=False, **options)
    return net.predict(2 * coordinates - 1)


def create_hash_grid_network() -> hd.Network:
    layers = [problems.HASH_GRID, hd.Dense(24, 64), "relu", hd.Dense(64, 64), "relu"]
    return hd.Network([*layers, hd.Dense(64, 3)], standardize=False, seed=0)


def create_image_trainer(batch_size: int) -> problems.ImageTrainer:
    net, (coordinates, colors) = create_hash_grid_network(), problems.load_image()
    optimizer = hd.Adam(**problems.HASH_GRID_ADAM)
    fit = partial(
        net.fit, coordinates, colors, batch_size=batch_size, optimizer=optimizer, progress=False
    )
    return problems.ImageTrainer(lambda count: fit(epochs=count), partial(net.predict, coordinates))
