"""`vjp` and `apply_gradients`."""

import pickle

import numpy as np
import pytest

import hadamard as hd

X = np.random.default_rng(0).normal(size=(12, 3))
Y = X[:, :2] ** 2


@pytest.mark.parametrize(
    "optimizer", [hd.Adam(0.1), hd.SOAP(0.1, precondition_frequency=2)], ids=["adam", "soap"]
)
def test_external_quadratic_loss_equals_step(network_factory, optimizer):
    net, expected = (
        network_factory([3, 3, 2], activation="tanh", dtype="float64") for _ in range(2)
    )
    for _ in range(4):
        result = net.vjp(X, (net.predict(X) - Y) / len(X))
        net.apply_gradients(result.gradients, optimizer=optimizer, clip_norm=0.5)
        expected.step(X, Y, optimizer=optimizer, clip_norm=0.5)
    for each in (net, expected):
        each.fit(X, Y, epochs=2)
    np.testing.assert_allclose(net.predict(X), expected.predict(X), atol=1e-7)
    assert net.steps == 6


@pytest.mark.parametrize("row_count", [1, 5000])
def test_vjp_is_in_the_units_of_the_data(row_count):
    net, rng = hd.Network([3, 4, 2], standardize=True, seed=0), np.random.default_rng(0)
    net.fit(5 * X, 30 * Y, epochs=1)
    x, gradient = rng.normal(size=(row_count, 3)), rng.normal(size=(row_count, 2))
    result = net.vjp(x, gradient)
    expected = np.einsum("ro,roi->ri", gradient, net.jacobian(x))
    np.testing.assert_allclose(result.input_gradient, expected, rtol=1e-4, atol=1e-4)
    bias_gradient = gradient.sum(axis=0) * net.parameters["target_scaling.deviation"]
    np.testing.assert_allclose(result.gradients["dense2.bias"], bias_gradient, rtol=1e-4)


def test_frozen_layers_are_ignored_and_gradients_are_not_saved():
    net = hd.Network([3, 4, 2], seed=0)
    gradients, before = net.gradients(X, Y), net.parameters
    net.freeze("dense1")
    net.apply_gradients(gradients, optimizer=hd.SGD(1))
    after = pickle.loads(pickle.dumps(net)).parameters
    np.testing.assert_equal(after["dense1.weight"], before["dense1.weight"])
    np.testing.assert_equal(after["dense2.bias"], -gradients["dense2.bias"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dense1.bias": None}, "lacks 'dense1.bias'"),
        ({"dense1.bias": [1.0]}, r"must have shape \(2,\)"),
        ({"dense1.bias": np.float32([1, np.nan])}, r"gradients\['dense1.bias'\] contains NaN"),
        ({"dense2.bias": [1.0]}, "'dense2.bias', which is not a parameter"),
    ],
)
def test_invalid_gradients_change_nothing(changes, message):
    net = hd.Network([3, 2], seed=0)
    net.apply_gradients(net.gradients(X, Y))
    before = net.parameters
    with pytest.raises(ValueError, match=message):
        net.apply_gradients(net.gradients(X, Y) | changes)
    np.testing.assert_equal(net.parameters, before)


def test_output_gradient_must_match_the_outputs():
    with pytest.raises(ValueError, match=r"output_gradient must have shape \(12, 2\)"):
        hd.Network([3, 2], jit=False).vjp(X, np.ones(12))
