import numpy as np
import pytest

import hadamard as hd
from tests.helpers import (
    assert_same_parameters,
    collect_state,
    flatten_parameters,
    generate_classification_data,
    generate_regression_data,
)


def test_integer_weights_equal_repeated_rows(network_factory):
    (x, y), repeat_counts = generate_regression_data(), np.arange(40) % 4
    weighted, repeated = network_factory([3, 1]), network_factory([3, 1])
    expected_losses = weighted.fit(
        x, y, epochs=3, optimizer=hd.SGD(0.1), sample_weight=repeat_counts
    ).loss
    repeated_data = np.repeat(x, repeat_counts, axis=0), np.repeat(y, repeat_counts)
    assert repeated.fit(*repeated_data, epochs=3, optimizer=hd.SGD(0.1)).loss == pytest.approx(
        expected_losses, 1e-5
    )
    np.testing.assert_allclose(
        flatten_parameters(weighted), flatten_parameters(repeated), atol=1e-6
    )


def test_step_does_not_normalize_weights(network_factory):
    net = network_factory([3, 1])
    assert net.step(np.zeros(3), 1.0, optimizer=hd.SGD(0.5), sample_weight=[3]) == 1.5
    assert net.parameters["dense1.bias"].item() == 1.5


@pytest.mark.parametrize("weight", [1e-300, 3, 1e308])
def test_fit_scales_weights_to_a_mean_of_one(weight):
    x, y = generate_regression_data()
    weighted, unweighted = (
        hd.Network([3, 1], dtype="float64", seed=0, jit=False) for _ in range(2)
    )
    weighted.fit(x, y, epochs=2, batch_size=1, validation=0.2, sample_weight=np.full(40, weight))
    unweighted.fit(x, y, epochs=2, batch_size=1, validation=0.2)
    assert_same_parameters(weighted, unweighted)


@pytest.mark.parametrize("one_hot", [False, True])
def test_class_weights_are_sample_weights(network_factory, one_hot):
    x, labels = generate_classification_data()
    y, sample_weight = np.eye(3)[labels] if one_hot else labels, np.linspace(1, 2, 40)
    for class_weight, weight_by_class in (
        ({1: 5}, [1, 5, 1]),
        ("balanced", 1 / np.bincount(labels)),
    ):
        class_weighted, sample_weighted = (
            network_factory([3, 3], loss="cross_entropy") for _ in range(2)
        )
        options = {"epochs": 2, "optimizer": hd.SGD(0.5)}
        class_weighted.fit(x, y, class_weight=class_weight, sample_weight=sample_weight, **options)
        sample_weighted.fit(
            x, y, sample_weight=sample_weight * np.take(weight_by_class, labels), **options
        )
        np.testing.assert_allclose(
            flatten_parameters(class_weighted), flatten_parameters(sample_weighted), atol=1e-6
        )


def test_balanced_classes_are_equally_likely():
    net = hd.Network([1, 1], loss="binary_cross_entropy", jit=False)
    net.set_parameters({"dense1.bias": [-3.0]})
    y = np.arange(100) < 10
    net.fit(np.zeros(100), y, epochs=20, optimizer=hd.SGD(2), class_weight="balanced")
    assert net.predict([0]).item() == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"sample_weight": np.ones(39)}, r"40 rows, but sample_weight has shape \(39,\)"),
        ({"sample_weight": np.arange(40) - 1}, "negative at row 0"),
        ({"sample_weight": np.full(40, np.nan)}, "sample_weight .*NaN at row 0"),
        ({"class_weight": {3: 1.0}}, "classes are 0 to 2"),
        ({"class_weight": {"cat": 1.0}}, "names class 'cat'"),
        ({"class_weight": {0: -1}}, "at least 0"),
        ({"class_weight": {0: "high"}}, "must be a number"),
        ({"class_weight": [1, 2, 3]}, "a dict or"),
    ],
)
def test_invalid_weights_are_rejected(weights, message):
    net = hd.Network([3, 3], loss="cross_entropy")
    before = collect_state(net)
    for train in (net.fit, net.step):
        with pytest.raises(ValueError, match=message):
            train(*generate_classification_data(), **weights)
    assert collect_state(net) == before


def test_class_weight_needs_classes():
    with pytest.raises(ValueError, match="Use sample_weight"):
        hd.Network([3, 1]).fit(*generate_regression_data(), class_weight="balanced")
