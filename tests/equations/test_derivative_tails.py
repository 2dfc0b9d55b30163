"""Each built-in derivative keeps its relative precision where the activation saturates."""

import math

import numpy as np
import pytest

from hadamard.equations.activations import ACTIVATIONS

MAGNITUDES = np.concatenate([np.geomspace(1e-20, 1, 21), np.geomspace(1.5, 700, 200), [1e4, 1e30]])
# Values that are exact in float32, so that both dtypes get equal inputs.
Z = np.concatenate([-MAGNITUDES, MAGNITUDES]).astype(np.float32).astype(np.float64)


def sigmoid(z):
    return np.exp(-np.logaddexp(0, -z))


def compute_gated_derivative(z, u, u_derivative):
    """Return the two terms of the derivative of z · sigmoid(u)."""
    return [sigmoid(u), z * u_derivative * sigmoid(u) * sigmoid(-u)]


GELU_SCALE = 2 * math.sqrt(2 / math.pi)
# The terms whose sum is σ′, in float64 and computed from z only.
DERIVATIVE_TERMS = {
    "sigmoid": lambda z: [sigmoid(z) * sigmoid(-z)],
    "tanh": lambda z: [np.cosh(z) ** -2],
    "relu": lambda z: [np.where(z > 0, 1.0, 0.0)],
    "leaky_relu": lambda z: [np.where(z > 0, 1.0, 0.01)],
    "elu": lambda z: [np.where(z > 0, 1.0, np.exp(z))],
    "gelu": lambda z: compute_gated_derivative(
        z, GELU_SCALE * (z + 0.044715 * z**3), GELU_SCALE * (1 + 3 * 0.044715 * z**2)
    ),
    "gelu_exact": lambda z: [
        np.vectorize(math.erfc)(-z / math.sqrt(2)) / 2,
        z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi),
    ],
    "silu": lambda z: compute_gated_derivative(z, z, 1.0),
    "softplus": lambda z: [sigmoid(z)],
    "sine": lambda z: [np.cos(z)],
    "exp": lambda z: [np.exp(z)],
    "identity": lambda z: [np.ones_like(z)],
}


def assert_relatively_close(actual, terms, dtype, epsilon_count):
    """The error is relative to the terms' magnitudes, since σ′ itself may cross zero."""
    limits = np.finfo(dtype)
    # Subnormal intermediate values may be flushed to zero, and GELU multiplies one by up to 2,200.
    tolerance = epsilon_count * float(limits.eps) * sum(map(np.abs, terms)) + 1e4 * float(
        limits.tiny
    )
    is_close = np.abs(actual - sum(terms)) <= tolerance
    assert is_close.all(), (actual[~is_close], sum(terms)[~is_close])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", sorted(set(ACTIVATIONS) - {"softmax"}))
def test_derivative_matches_float64(network_factory, name, dtype):
    z = Z[Z < 80] if name == "exp" else Z
    net = network_factory([1, 1], output=name, loss="quadratic", dtype=dtype)
    net.set_parameters({"dense1.weight": [[1.0]], "dense1.bias": [0.0]})
    with np.errstate(all="ignore"):
        terms = DERIVATIVE_TERMS[name](z)
    epsilon_count = 16
    if name == "gelu":
        # exp(u) amplifies the rounding errors of the cubic u by |u|, until it underflows.
        epsilon_count += 3 * np.minimum(np.abs(GELU_SCALE * (z + 0.044715 * z**3)), 750)
    if name == "gelu_exact":  # likewise for u = z² / 2
        epsilon_count += 3 * np.minimum(z * z / 2, 750)
    assert_relatively_close(net.jacobian(z[:, None])[:, 0, 0], terms, dtype, epsilon_count)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_softmax_jacobian_matches_float64(network_factory, dtype):
    z = np.arange(-80.0, 81.0)[:, None] * [1, 0, 0] + [0, 0.5, -1]
    net = network_factory([3, 3], loss="cross_entropy", dtype=dtype)
    net.set_parameters({"dense1.weight": np.eye(3), "dense1.bias": np.zeros(3)})
    a = np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)
    expected = -a[:, :, None] * a[:, None, :]
    expected[:, range(3), range(3)] = a * (a @ (1 - np.eye(3)))  # 1 − aⱼ as the sum of the others
    assert_relatively_close(net.jacobian(z), [expected], dtype, 16)
