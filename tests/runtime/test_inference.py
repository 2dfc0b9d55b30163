"""Predictions, losses, gradients and Jacobians."""

import numpy as np
import pytest

import hadamard as hd
from tests.helpers import assert_close, generate_data, perturb_parameters

WIDTHS = [4, 5, 5, 3]
X, Y = generate_data(WIDTHS, 11)
REGULARIZATION = {
    "batch_norm": True,
    "residual": True,
    "dropout": 0.5,
    "standardize": True,
    "l2": 0.1,
}


def create_regularized_network(network_factory=hd.Network, **arguments):
    return perturb_parameters(
        network_factory(WIDTHS, activation="tanh", dtype="float64", **REGULARIZATION, **arguments)
    )


@pytest.fixture
def reference():
    return create_regularized_network(jit=False, seed=0)


def test_backpropagate_follows_the_four_equations(network_factory):
    net = perturb_parameters(
        network_factory([4, 5, 3], activation="sigmoid", output="sigmoid", dtype="float64")
    )
    w1, b1, w2, b2 = net.parameters.values()
    hidden, output = net.backpropagate(X, Y)
    assert (hidden.name, output.name) == ("dense1", "dense2")
    for layer, z in ((hidden, X @ w1.T + b1), (output, hidden.a @ w2.T + b2)):
        assert_close(layer.z, z, 1e-12)
        assert_close(layer.a, 1 / (1 + np.exp(-z)), 1e-12)
    assert_close(output.delta, (output.a - Y) * output.a * (1 - output.a), 1e-12)
    assert_close(hidden.delta, output.delta @ w2 * hidden.a * (1 - hidden.a), 1e-12)
    expected = {
        "dense1.weight": hidden.delta.T @ X / len(X),
        "dense1.bias": hidden.delta.mean(axis=0),
        "dense2.weight": output.delta.T @ hidden.a / len(X),
        "dense2.bias": output.delta.mean(axis=0),
    }
    assert_close(net.gradients(X, Y), expected, 1e-12)


def test_jacobian_is_in_unscaled_units(network_factory, reference):
    perturbations = 1e-6 * np.eye(4)
    derivatives = [
        (reference.predict(X + perturbation) - reference.predict(X - perturbation)) / 2e-6
        for perturbation in perturbations
    ]
    assert_close(
        create_regularized_network(network_factory).jacobian(X), np.stack(derivatives, axis=2), 1e-7
    )


@pytest.mark.parametrize("outputs", [1, 3, 19])
def test_jacobian_of_one_input(outputs):
    net = perturb_parameters(hd.Network([1, outputs], jit=False))
    weight = net.parameters["dense1.weight"]
    assert_close(net.jacobian([0.5, 2.0]), [weight, weight], 1e-6)


def test_per_sample_gradients_match_single_row_gradients(network_factory, reference):
    actual = create_regularized_network(network_factory).gradients(X, Y, per_sample=True)
    for row in range(len(X)):
        expected = reference.gradients(X[row : row + 1], Y[row : row + 1])
        assert_close({name: array[row] for name, array in actual.items()}, expected, 1e-10)
    means = {name: array.mean(axis=0) for name, array in actual.items()}
    assert_close(means, reference.gradients(X, Y), 1e-10)


def test_per_sample_gradients_of_a_first_layer_inside_a_block():
    net = perturb_parameters(
        hd.Network([hd.Residual(hd.Dense(4, 4), "tanh"), hd.Dense(4, 3)], jit=False)
    )
    means = {name: array.mean(0) for name, array in net.gradients(X, Y, per_sample=True).items()}
    assert_close(means, net.gradients(X, Y), 1e-5)


def test_predict_returns_the_activations_of_any_layer(network_factory, reference):
    net, values = create_regularized_network(network_factory), reference.parameters
    z = (
        (X - values["input_scaling.mean"])
        / values["input_scaling.deviation"]
        @ values["dense1.weight"].T
    )
    z = (z - values["batch_norm1.mean"]) / np.sqrt(values["batch_norm1.variance"] + 1e-5)
    z = z * values["batch_norm1.scale"] + values["batch_norm1.shift"]
    assert_close(net.predict(X, layer="dense1"), np.tanh(z), 1e-12)
    assert_close(reference.predict(X, layer="batch_norm1"), z, 1e-12)
    block = reference.predict(X, layer="dense2")
    assert_close(reference.predict(X, layer="residual1"), np.tanh(z) + block, 1e-12)


@pytest.mark.parametrize("layer", ["dense9", "", 0])
def test_unknown_layer_is_rejected(reference, layer):
    with pytest.raises(ValueError, match=r"no layer called.*dense1"):
        reference.predict(X, layer=layer)


def test_row_count_above_batch_capacity(network_factory):
    net = perturb_parameters(network_factory([2, 2], dtype="float64", l1=0.5))
    x, y = generate_data([2, 2], 2 * net._engine.backend.inference_batch_size + 3)
    weight, bias = net.parameters.values()
    residuals = x @ weight.T + bias - y
    assert_close(net.predict(x), residuals + y, 1e-12)
    assert_close(net.cost(x, y), np.sum(residuals**2) / 2 / len(x) + 0.5 * abs(weight).sum(), 1e-12)
    expected = residuals.T @ x / len(x) + 0.5 * np.sign(weight)
    assert_close(net.gradients(x, y)["dense1.weight"], expected, 1e-12)


def test_classify_uses_argmax_or_thresholds_a_single_output():
    single_output, two_outputs = (
        hd.Network([1, outputs], output="sigmoid", jit=False) for outputs in (1, 2)
    )
    single_output.set_parameters({"dense1.weight": [[1]]})
    two_outputs.set_parameters({"dense1.weight": [[-1], [1]]})
    for net in (single_output, two_outputs):
        classes = net.classify([-2.0, 0.0, 0.1])
        assert classes.tolist() == [0, 0, 1]
        assert classes.dtype.kind == "i"


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_directional_derivative_normalizes_the_direction(reference, scale):
    initial_bias, direction = reference.parameters["dense3.bias"], np.array([2.0, -1.0, 2.0])
    actual = reference.directional_derivative(X, Y, {"dense3.bias": scale * direction})
    losses = []
    for distance in (1e-6, -1e-6):
        reference.set_parameters({"dense3.bias": initial_bias + distance * direction / 3})
        losses.append(reference.cost(X, Y))
    assert actual == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-7)


def test_derivative_along_the_gradient_is_its_norm(reference):
    gradients = reference.gradients(X, Y)
    norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients.values()))
    assert reference.directional_derivative(X, Y, gradients) == pytest.approx(norm, rel=1e-12)


@pytest.mark.parametrize(
    ("direction", "error", "message"),
    [
        ([1, 2, 3], TypeError, "dict of arrays"),
        ({}, ValueError, "unit length"),
        ({"dense3.bias": [0, 0, 0]}, ValueError, "is zero"),
        ({"dense3.bias": 1}, ValueError, "must have shape"),
        ({"dense3.bias": [1, np.nan, 0]}, ValueError, "NaN"),
        ({"batch_norm1.mean": np.ones(5)}, ValueError, "not a trained parameter"),
    ],
)
def test_invalid_direction_is_rejected(reference, direction, error, message):
    with pytest.raises(error, match=message):
        reference.directional_derivative(X, Y, direction)


def test_queries_do_not_change_the_network(reference):
    unqueried = create_regularized_network(jit=False, seed=0)
    for query in (reference.predict, reference.classify, reference.jacobian):
        query(X)
    for query in (reference.cost, reference.gradients, reference.backpropagate):
        query(X, Y)
    hd.check_gradients(reference, X, Y)
    assert reference.step(X, Y) == unqueried.step(X, Y)
    assert_close(reference.parameters, unqueried.parameters, 0)


def test_parameters_are_read_only_copies_in_layer_order(reference):
    parameters = reference.parameters
    assert [name for name in parameters if "1." in name] == [
        *("dense1.weight", "batch_norm1.scale", "batch_norm1.shift"),
        *("batch_norm1.mean", "batch_norm1.variance"),
    ]
    assert not any(array.flags.writeable for array in parameters.values())
    reference.step(X, Y)
    assert (parameters["dense1.weight"] != reference.parameters["dense1.weight"]).all()
