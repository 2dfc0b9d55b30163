"""Small constraints that several test modules share."""

import numpy as np

import hadamard as hd

RNG = np.random.default_rng(0)
X, POINTS = RNG.uniform(-1, 1, (21, 2)), RNG.uniform(-1, 1, (50, 2))
Y = np.sin(X[:, :1]) * X[:, 1:]
JACOBIAN = np.stack([np.cos(X[:, :1]) * X[:, 1:], np.sin(X[:, :1])], axis=2)


def burgers(xp, x, u, nu):
    return u.derivative(1) + u.value * u.derivative(0) - nu * u.derivative(0, 0)


def draw_points(rng):
    return rng.uniform(-1, 1, (40, 2))


def create_constraints(points=POINTS, **options):
    return [hd.Constraint(burgers, points, weight=0.7, parameters={"nu": 0.2}, **options)]


def create_network(layers=(2, 6, 5, 1), **options):
    defaults = {"activation": "tanh"} if isinstance(layers[0], int) else {}
    return hd.Network(layers, **defaults | {"dtype": "float64", "jit": False, "seed": 0} | options)
