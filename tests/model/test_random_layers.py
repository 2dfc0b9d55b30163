"""For random sequences of layers, every backend matches the unfused equations."""

import random

import pytest

import hadamard as hd
from tests.helpers import SMOOTH_ACTIVATIONS, assert_close, generate_data, perturb_parameters

WIDTHS = [1, 2, 5, 16, 19]


def generate_layers(rng, width, layer_count, *, preserves_width=False):
    """Return `layer_count` random layers and their output width."""
    layers = []
    for _ in range(layer_count):
        match rng.choice(["dense"] * 3 + ["activation"] * 3 + ["norm", "dropout", "residual"]):
            case "dense":
                inputs = width
                if not preserves_width:
                    width = rng.choice(WIDTHS)
                layers.append(hd.Dense(inputs, width, bias=rng.random() < 0.7))
            case "activation":
                layers.append(
                    rng.choice([*SMOOTH_ACTIVATIONS, "softmax", "identity", "sine", "elu"])
                )
            case "norm":
                layers.append(hd.BatchNorm(width, eps=0.01))
            case "dropout":
                layers.append(hd.Dropout(0.3))
            case "residual":
                layers.append(hd.Residual(*generate_layers(rng, width, 2, preserves_width=True)[0]))
    return layers, width


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_random_layer_sequence_matches_direct(network_factory, seed):
    rng = random.Random(seed)
    inputs, outputs = rng.choice(WIDTHS), rng.choice(WIDTHS)
    hidden_layers, width = generate_layers(rng, inputs, rng.randrange(7))
    layers = [
        *hidden_layers,
        hd.Dense(width, outputs),
        *generate_layers(rng, outputs, 2, preserves_width=True)[0],
    ]
    arguments = {"dtype": "float64", "standardize": seed % 3 == 0, "l2": 0.01 * (seed % 2)}
    net, direct = (
        network_factory(layers, **arguments),
        hd.Network(layers, jit=False, seed=0, **arguments),
    )
    x, y = generate_data([inputs, outputs], 23, seed=seed)
    trainable_names = sorted({name.partition(".")[0] for name in direct.gradients(x, y)})
    frozen_names = rng.sample(trainable_names, len(trainable_names) // 2)
    for candidate in (net, direct):
        perturb_parameters(candidate).freeze()
        candidate.unfreeze(*(set(trainable_names) - set(frozen_names)))
        candidate.fit(x, y, epochs=2, batch_size=11, optimizer=hd.SGD(0.02, 0.5), clip_norm=1.0)
    print(net)
    assert_close(net.parameters, direct.parameters, 1e-10)
    assert_close(net.jacobian(x), direct.jacobian(x), 1e-10)
    for actual, expected in zip(net.backpropagate(x, y), direct.backpropagate(x, y), strict=True):
        assert_close(actual[1:], expected[1:], 1e-10, actual.name)
    per_sample = net.gradients(x, y, per_sample=True)
    means = {name: gradients.mean(axis=0) for name, gradients in per_sample.items()}
    assert_close(means, direct.gradients(x, y), 1e-10)
    assert hd.check_gradients(net, x, y) < 1e-6
