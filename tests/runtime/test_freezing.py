"""Frozen layers do not change, and resume with their optimizer state when they are unfrozen."""

import numpy as np
import pytest

import hadamard as hd
from tests.helpers import assert_close, generate_data, perturb_parameters

X, Y = generate_data([3, 2], 12)


def get_changed_layers(before, after):
    return {name.partition(".")[0] for name in before if (before[name] != after[name]).any()}


def test_frozen_layers_do_not_change(network_factory):
    net = perturb_parameters(
        network_factory([3, 5, 5, 2], activation="tanh", batch_norm=True, l2=0.1)
    )
    net.freeze("dense2", "batch_norm1")
    before = net.parameters
    net.fit(X, Y, epochs=2, batch_size=5, optimizer=hd.AdamW(0.1, 0.5))
    assert get_changed_layers(before, net.parameters) == {"dense1", "batch_norm2", "dense3"}


def test_bias_correction_uses_the_update_count_of_each_layer(network_factory):
    net = network_factory([3, 5, 2], activation="tanh", dtype="float64")
    reference = hd.Network([3, 5, 2], activation="tanh", dtype="float64", jit=False)
    expected = net.parameters
    means, squares, counts = (dict.fromkeys(expected, 0) for _ in range(3))
    for frozen_name in ["dense1"] * 3 + [None] * 2 + ["dense1"] * 2 + [None]:
        reference.set_parameters(expected)
        for name, gradient in reference.gradients(X, Y).items():
            if name.partition(".")[0] != frozen_name:
                count = counts[name] = counts[name] + 1
                means[name] = 0.9 * means[name] + 0.1 * gradient
                squares[name] = 0.999 * squares[name] + 0.001 * gradient**2
                denominator = np.sqrt(squares[name] / (1 - 0.999**count)) + 1e-8
                expected[name] = (
                    expected[name] - 0.01 * means[name] / (1 - 0.9**count) / denominator
                )
        if frozen_name:
            net.freeze(frozen_name)
        else:
            net.unfreeze()
        net.step(X, Y, optimizer=hd.Adam(0.01))
        assert_close(net.parameters, expected, 1e-10)


def test_frozen_batch_norm_uses_running_statistics_in_training():
    net = perturb_parameters(
        hd.Network([3, 5, 2], batch_norm=True, dtype="float64", jit=False, seed=0)
    )
    net.freeze("batch_norm1")
    before, gradients = net.parameters, net.gradients(X[:1], Y[:1])
    assert list(gradients) == ["dense1.weight", "dense2.weight", "dense2.bias"]
    net.step(X[:1], Y[:1], optimizer=hd.SGD(1.0))
    updates = {name: before[name] - net.parameters[name] for name in gradients}
    assert_close(updates, gradients, 1e-12)


def test_fully_frozen_network_cannot_be_trained():
    net = hd.Network([3, 5, 2], jit=False)
    net.freeze()
    assert net.gradients(X, Y) == {}
    with pytest.raises(ValueError, match="Every layer is frozen"):
        net.fit(X, Y)


def test_unknown_layer_name_freezes_nothing():
    net = hd.Network([3, 5, 2], jit=False)
    with pytest.raises(ValueError, match=r"activation1.*dense1"):
        net.freeze("dense1", "activation1")
    assert len(net.gradients(X, Y)) == 4
