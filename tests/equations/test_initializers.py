"""Initial weights have the published distributions."""

import math

import numpy as np
import pytest

import hadamard as hd

FAN_IN, FAN_OUT = 200, 300
XAVIER_BOUND = math.sqrt(6 / (FAN_IN + FAN_OUT))


def create_parameters(widths=(FAN_IN, FAN_OUT, 1), seed=0, **arguments):
    return hd.Network(widths, seed=seed, jit=False, **arguments).parameters


def assert_uniform(weight, bound):
    assert 0.999 * bound < np.abs(weight).max() <= np.float32(bound)
    assert weight.std() == pytest.approx(bound / math.sqrt(3), rel=0.01)


def assert_normal(weight, std):
    assert weight.std() == pytest.approx(std, rel=0.01)
    assert abs(weight.mean()) < 0.02 * std
    assert np.mean(np.abs(weight) > 2 * std) == pytest.approx(0.0455, abs=0.004)


@pytest.mark.parametrize(
    "arguments", [{"init": "xavier"}, {"activation": "tanh"}, {"activation": "sigmoid"}], ids=str
)
def test_xavier_weights_are_uniform(arguments):
    parameters = create_parameters(**arguments)
    assert parameters["dense1.weight"].shape == (FAN_OUT, FAN_IN)
    assert_uniform(parameters["dense1.weight"], XAVIER_BOUND)
    assert not parameters["dense1.bias"].any()


@pytest.mark.parametrize(
    ("arguments", "gain"),
    [
        ({}, 2),
        ({"activation": "gelu", "batch_norm": True, "dropout": 0.1}, 2),
        ({"activation": "tanh", "init": "he"}, 2),
        ({"activation": hd.LeakyReLU(0.5)}, 2 / 1.25),
        ({"init": "lecun"}, 1),
        ({"init": "standard_normal"}, FAN_IN),
    ],
    ids=str,
)
def test_normal_initializers_have_the_expected_std(arguments, gain):
    assert_normal(create_parameters(**arguments)["dense1.weight"], math.sqrt(gain / FAN_IN))


def test_standard_normal_initializes_biases_randomly():
    assert create_parameters(init="standard_normal")["dense1.bias"].std() == pytest.approx(
        1, rel=0.15
    )


def test_auto_selects_an_initializer_for_each_activation():
    parameters = create_parameters([FAN_IN, FAN_IN, FAN_IN, FAN_OUT], activation="sine")
    assert_uniform(parameters["dense1.weight"], 30 / FAN_IN)
    assert_uniform(parameters["dense2.weight"], math.sqrt(6 / FAN_IN))
    assert_uniform(parameters["dense3.weight"], XAVIER_BOUND)


def test_callable_init_provides_the_weights():
    parameters = create_parameters([2, 3, 1], init=lambda rng, shape: np.full(shape, shape[0]))
    assert parameters["dense1.weight"].tolist() == [[3, 3]] * 3
    assert parameters["dense2.weight"].tolist() == [[1, 1, 1]]


def test_weights_differ_across_layers_and_seeds():
    first, same_seed, other_seed = (create_parameters([8, 8, 8, 8], seed) for seed in (0, 0, 1))
    assert (first["dense1.weight"] == same_seed["dense1.weight"]).all()
    assert (first["dense1.weight"] != other_seed["dense1.weight"]).all()
    assert (first["dense1.weight"] != first["dense2.weight"]).all()
