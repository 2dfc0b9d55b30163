"""Activations, losses and clipping match independently written reference formulas."""

import math

import numpy as np
import pytest

import hadamard as hd
from hadamard.equations.activations import ACTIVATIONS
from hadamard.equations.clipping import clip_by_norm, clip_by_value
from hadamard.equations.losses import LOSSES

xp = pytest.importorskip("array_api_strict")

REFERENCE_ACTIVATIONS = {
    "sigmoid": lambda z: 0.5 + 0.5 * np.tanh(z / 2),
    "tanh": np.tanh,
    "relu": lambda z: z * (z > 0),
    "leaky_relu": lambda z: np.maximum(z, 0.01 * z),
    "elu": lambda z: np.where(z > 0, z, np.exp(z) - 1),
    "softmax": lambda z: np.exp(z) / np.exp(z).sum(axis=1, keepdims=True),
    "gelu": lambda z: z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))),
    "gelu_exact": lambda z: z * np.vectorize(math.erfc)(-z / math.sqrt(2)) / 2,
    "silu": lambda z: z / (1 + np.exp(-z)),
    "softplus": lambda z: np.logaddexp(0, z),
    "sine": np.sin,
    "exp": np.exp,
    "identity": lambda z: z,
}
REFERENCE_LOSSES = {
    "quadratic": lambda a, y: (y - a) ** 2 / 2,
    "cross_entropy": lambda a, y: -y * np.log(a),
    "binary_cross_entropy": lambda a, y: -y * np.log(a) - (1 - y) * np.log(1 - a),
    "absolute": lambda a, y: np.abs(y - a),
    "huber": lambda a, y: np.minimum(abs(y - a), 1) * (abs(y - a) - np.minimum(abs(y - a), 1) / 2),
    "poisson": lambda a, y: a - y * np.log(a),
}
Z = np.random.default_rng(0).normal(0, 2, (9, 5))
Y = np.random.default_rng(1).uniform(0, 1, Z.shape)


def estimate_row_gradients(function):
    """Return the central-difference gradient at `Z` of a function with one result per row."""
    perturbations = 1e-6 * np.eye(Z.shape[1])
    differences = [function(Z + offset) - function(Z - offset) for offset in perturbations]
    return np.stack(differences, axis=1) / 2e-6


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_forward_and_backward_match_the_reference(name):
    activation, reference, z = ACTIVATIONS[name], REFERENCE_ACTIVATIONS[name], xp.asarray(Z)
    a = activation.forward(xp, z)
    np.testing.assert_allclose(np.from_dlpack(a), reference(Z), 1e-12, 1e-15)
    input_gradient = np.from_dlpack(activation.backward(xp, z, a, xp.asarray(Y)))
    expected = estimate_row_gradients(lambda z: np.sum(Y * reference(z), axis=1))
    np.testing.assert_allclose(input_gradient, expected, 1e-6, 1e-7)


@pytest.mark.parametrize("name", sorted(set(ACTIVATIONS) - {"exp"}))
def test_activation_is_finite_for_large_float32_inputs_and_propagates_nan(name):
    z = xp.asarray([[-1e6, -1000, -100, 0, 100, 1000, 1e6], [math.nan] * 7], dtype=xp.float32)
    with np.errstate(all="ignore"):
        a = ACTIVATIONS[name].forward(xp, z)
        input_gradient = ACTIVATIONS[name].backward(xp, z, a, xp.ones_like(z))
    assert a.dtype == input_gradient.dtype == xp.float32
    assert xp.all(xp.isfinite(a[0, :])) and xp.all(xp.isfinite(input_gradient[0, :]))
    assert xp.all(xp.isnan(a[1, :]))


@pytest.mark.parametrize("slope", [-0.5, 0.2, 3])
def test_leaky_relu_accepts_any_slope(slope):
    z, activation = np.array([[-2.0, 3.0]]), hd.LeakyReLU(slope)
    a = activation.forward(np, z)
    assert a.tolist() == [[-2 * slope, 3]]
    assert activation.backward(np, z, a, np.ones_like(z)).tolist() == [[slope, 1]]


@pytest.mark.parametrize("name", REFERENCE_LOSSES)
def test_loss_and_delta_match_the_reference(name):
    loss, z, y = LOSSES[name], xp.asarray(Z), xp.asarray(Y)
    output = ACTIVATIONS[loss.output_activation or "silu"]

    def compute_reference_losses(z):
        return np.sum(REFERENCE_LOSSES[name](REFERENCE_ACTIVATIONS[output.name](z), Y), axis=1)

    a = output.forward(xp, z)
    np.testing.assert_allclose(
        np.from_dlpack(loss.compute_row_losses(xp, z, a, y)), compute_reference_losses(Z), 1e-12
    )
    delta = np.from_dlpack(loss.compute_delta(xp, output, z, a, y))
    np.testing.assert_allclose(delta, estimate_row_gradients(compute_reference_losses), 1e-6, 1e-7)


def clip_and_concatenate(clip, limit, *arrays):
    gradients = {
        str(index): xp.asarray(array, dtype=xp.float32) for index, array in enumerate(arrays)
    }
    with np.errstate(all="ignore"):
        result = clip(xp, gradients, xp.asarray(limit, dtype=xp.float32))
    return np.concat([np.from_dlpack(array) for array in result.values()])


@pytest.mark.parametrize(
    ("magnitude", "limit", "factor"),
    [(1, 10, 1), (1, 1, 0.2), (0, 1, 1), (1e25, 1, 2e-26), (1e-25, 1e-25, 0.2), (1, 1e30, 1)],
)
def test_clip_by_norm_scales_all_gradients_by_one_factor(magnitude, limit, factor):
    actual = clip_and_concatenate(clip_by_norm, limit, [3.0 * magnitude], [0.0, -4.0 * magnitude])
    np.testing.assert_allclose(actual, np.array([3, 0, -4]) * magnitude * factor, 1e-6)


def test_clip_by_value_clamps_each_component():
    assert clip_and_concatenate(clip_by_value, 2, [3.0, -0.5], [-7.0]).tolist() == [2, -0.5, -2]


@pytest.mark.parametrize("clip", [clip_by_norm, clip_by_value])
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_clipping_propagates_non_finite_values(clip, value):
    assert not np.isfinite(clip_and_concatenate(clip, 1, [value, 1.0])).all()
