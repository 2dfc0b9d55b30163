"""Dropout masks are distributed like independent Bernoulli samples."""

import numpy as np
import pytest

import hadamard as hd
from hadamard.equations.layer import INFERENCE, Mode
from hadamard.model.random_streams import compute_random_keys

LAYER = hd.Dropout(0.5, name="dropout1")


def run_training_forward(layer, step=0, layer_index=0, seed=0, shape=(64, 256)):
    key = compute_random_keys(seed, layer_index, np.array([step]))[0]
    return layer.forward(np, {}, np.ones(shape), Mode(True, scalars={layer.key("key"): key}))


def generate_mask_signs(**key_arguments):
    return run_training_forward(LAYER, **key_arguments).output - 1


def assert_independent(first, second):
    assert abs(np.mean(first * second)) < 4.5 / np.sqrt(first.size)


@pytest.mark.parametrize("rate", [0, 0.01, 0.3, 0.9])
def test_drop_fraction_equals_rate_and_other_values_are_scaled(rate):
    forward = run_training_forward(hd.Dropout(rate), shape=(500, 400))
    is_dropped = forward.output == 0
    assert abs(is_dropped.mean() - rate) <= 4.5 * np.sqrt(rate * (1 - rate) / is_dropped.size)
    np.testing.assert_allclose(forward.output[~is_dropped], 1 / (1 - rate))
    np.testing.assert_array_equal(
        forward.backward(np.ones((500, 400))).input_gradient, forward.output
    )


@pytest.mark.parametrize("key_arguments", [{"step": 1}, {"layer_index": 1}, {"seed": 1}], ids=str)
def test_masks_are_independent_across_steps_layers_and_seeds(key_arguments):
    assert_independent(generate_mask_signs(), generate_mask_signs(**key_arguments))


def test_mask_elements_are_uncorrelated():
    masks = np.stack([generate_mask_signs(step=step) for step in range(64)])
    for axis in range(3):
        for distance in (1, 2, 16):
            assert_independent(masks, np.roll(masks, distance, axis))
    rows = masks.reshape(-1, masks.shape[2])
    assert len(np.unique(rows, axis=0)) == len(rows)
    assert np.abs(rows.mean(axis=0)).max() < 4.5 / np.sqrt(len(rows))


def test_inference_returns_the_input():
    a = np.ones((4, 4))
    assert LAYER.forward(np, {}, a, INFERENCE).output is a
