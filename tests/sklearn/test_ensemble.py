"""Ensembles: their merged network, their regularization and their predictive uncertainty."""

import copy
from dataclasses import replace

import numpy as np
import pytest

import hadamard as hd
from hadamard.equations.average_layer import WeightAverage
from hadamard.equations.proximal import ProximalAdamW
from hadamard.sklearn import NetworkRegressor
from hadamard.sklearn.architecture import Architecture

X = np.random.default_rng(0).normal(size=(3000, 6))
Y = 100 * (np.sin(X[:, 0]) + X[:, 1] + np.random.default_rng(1).normal(0, 0.5, 3000))


@pytest.fixture(scope="module")
def regressor():
    return NetworkRegressor(random_state=0).fit(X[:1000], Y[:1000])


@pytest.mark.parametrize("table_sizes", [(), (5, 7)])
@pytest.mark.parametrize("hidden_widths", [(), (4,), (4, 4, 3)])
@pytest.mark.parametrize("has_extra_layers", [False, True])
def test_merged_network_is_the_weighted_mean(table_sizes, hidden_widths, has_extra_layers):
    architecture = Architecture(
        np.zeros(4, bool),
        table_sizes,
        hidden_widths,
        output_count=2,
        activation="tanh",
        batch_norm=has_extra_layers,
        residual=has_extra_layers,
        dropout=0.1,
        network_options={"jit": False, "dtype": "float64"},
        is_ensemble=True,
    )
    rng, weights = np.random.default_rng(0), np.array([0.5, 0.2, 0.3])
    x, network, members, expected = (
        rng.integers(0, 5, (9, 4)),
        architecture.create_network(0),
        [],
        0,
    )
    for weight in weights:
        members.append({key: rng.random(array.shape) for key, array in network.parameters.items()})
        network.set_parameters(members[-1])
        expected = expected + weight * network.predict(x)
    merged = replace(architecture, merged_count=3).create_network(0)
    merged.set_parameters(architecture.merge_parameters(members, weights))
    np.testing.assert_allclose(merged.predict(x), expected)


def test_network_and_coefs_compute_the_whole_prediction(regressor, tmp_path):
    x = X[:50]
    expected = (regressor.predict(x) - regressor.target_offset_) / regressor.target_scale_
    features = activations = regressor.preparation_.transform(x)
    for weight, bias in zip(regressor.coefs_, regressor.intercepts_, strict=True):
        outputs = activations @ weight + bias
        activations = np.maximum(outputs, 0)
    np.testing.assert_allclose(outputs[:, 0], expected, atol=1e-5)
    regressor.network_.save(tmp_path / "network.safetensors")
    outputs = hd.load(tmp_path / "network.safetensors").predict(features)
    np.testing.assert_allclose(outputs[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize(("n_estimators", "width"), [("auto", 5), (1, 5), (2, 10), (5, 25)])
def test_hidden_layers_concatenate_the_members(n_estimators, width):
    model = NetworkRegressor((5,), n_estimators=n_estimators, max_iter=1, jit=False)
    assert model.fit(X[:100], Y[:100]).coefs_[1].shape == (width, 1)


def test_irrelevant_columns_cost_little_accuracy(regressor):
    assert np.std(regressor.predict(X[1000:]) - Y[1000:]) < 1.06 * 50


def test_std_covers_the_test_errors(regressor):
    predictions, std = regressor.predict(X[1000:], return_std=True)
    np.testing.assert_array_equal(predictions, regressor.predict(X[1000:]))
    z_scores = np.abs(predictions - Y[1000:]) / std
    assert np.mean(z_scores < 1) == pytest.approx(0.68, abs=0.05)
    assert np.mean(z_scores < 1.96) == pytest.approx(0.95, abs=0.02)
    assert regressor.predict(np.full((1, 6), 3.0), return_std=True)[1] > np.median(std)


def test_std_needs_held_out_rows():
    model = NetworkRegressor((4,), max_iter=1, jit=False).fit(X[:100], X[:100, :2])
    assert model.predict(X[:3], return_std=True)[1].shape == (3, 2)
    with pytest.raises(ValueError, match="held out none"):
        model.partial_fit(X[:100], X[:100, :2]).predict(X, return_std=True)


def test_partial_fit_on_a_few_rows_keeps_the_accuracy(regressor):
    model = copy.deepcopy(regressor)
    for start in (0, 30, 60):
        model.partial_fit(X[start : start + 30], Y[start : start + 30])
    assert model.score(X[1000:], Y[1000:]) > regressor.score(X[1000:], Y[1000:]) - 0.01


def test_weight_average_follows_its_recurrence(network_factory):
    network = network_factory([hd.Dense(1, 1), WeightAverage((("dense1.weight", (1, 1)),))])
    expected = 0.0
    for step in range(4):
        expected += 6 / (step + 6) * (network.parameters["dense1.weight"] - expected)
        network.step([1.0], [5.0], optimizer=hd.SGD(0.1))
    actual = network.parameters["weight_average1.dense1_weight"]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_proximal_adamw_thresholds_only_the_listed_shapes(network_factory):
    network = network_factory([2, 1])
    network.set_parameters({"dense1.weight": [[1.0, 0.01]], "dense1.bias": [1.0]})
    network.step([[1.0, 0.0]], [0.0], optimizer=ProximalAdamW(0.1, threshold=0.5, shapes=((1, 2),)))
    np.testing.assert_allclose(network.parameters["dense1.weight"], [[0.85, 0]], atol=1e-6)
    np.testing.assert_allclose(network.parameters["dense1.bias"], [0.9], atol=1e-6)
