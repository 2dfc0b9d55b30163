"""`fit(ema=...)` and `update_from`."""

import pickle

import numpy as np
import pytest

import hadamard as hd

X = np.random.default_rng(0).normal(size=(40, 3))
Y = X[:, 0] * X[:, 1]


def assert_close_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_allclose(actual[key], array, rtol=1e-5, atol=1e-6, err_msg=key)


def test_prediction_uses_the_corrected_average_and_training_the_raw_arrays(network_factory):
    net, raw = (network_factory([3, 4, 1], batch_norm=True) for _ in range(2))
    snapshots, optimizer = [], hd.SGD(0.1)
    raw.fit(
        X, Y, epochs=5, optimizer=optimizer, callback=lambda n, _: snapshots.append(n.parameters)
    )
    net.fit(X, Y, epochs=3, optimizer=optimizer, ema=0.8)
    net = pickle.loads(pickle.dumps(net.to("numpy"))).to(net._engine.backend_argument)
    net.fit(X, Y, epochs=1)
    net.step(X, Y)

    weights = 0.8 ** np.arange(4, -1, -1)
    average = {
        key: np.average([each[key] for each in snapshots], axis=0, weights=weights)
        for key in snapshots[0]
    }
    assert_close_arrays(net.parameters, average)
    raw.set_parameters(average)
    np.testing.assert_allclose(net.predict(X), raw.predict(X), atol=1e-5)
    net.fit(X, Y, epochs=0, ema=0)
    assert_close_arrays(net.parameters, snapshots[-1])


def test_raw_arrays_survive_a_new_optimizer_and_follow_set_parameters():
    net, raw = (hd.Network([3, 1], seed=0, jit=False) for _ in range(2))
    for each, ema in ((net, 0.9), (raw, None)):
        each.fit(X, Y, epochs=3, ema=ema)
        each.set_parameters({"dense1.bias": [5.0]})
        each.fit(X, Y, epochs=3, optimizer=hd.SGD(0.1))
    with pytest.raises(ValueError, match="Pass ema=0"):
        net.fit(X, Y, optimizer=hd.LBFGS())
    net.fit(X, Y, epochs=0, ema=0)
    np.testing.assert_equal(net.parameters, raw.parameters)


def test_fit_many_averages_as_fit_does(network_factory):
    nets = [network_factory([3, 1]) for _ in range(3)]
    for net in (nets[0], nets[2]):
        net.fit(X, Y, epochs=2, ema=0.9)
    nets[1].fit(X, Y, epochs=2)
    hd.fit_many(nets[:2], X, Y, epochs=3, ema=0.9)
    nets[2].fit(X, Y, epochs=3)
    assert_close_arrays(nets[0].parameters, nets[2].parameters)


def blend_parameters(target, source, fraction):
    arrays = source.parameters
    return {
        key: (1 - fraction) * a + fraction * arrays[key] for key, a in target.parameters.items()
    }


def test_update_from_blends_arrays_and_keeps_the_optimizer(network_factory):
    target, source = (network_factory([3, 5, 1], batch_norm=True, seed=seed) for seed in range(2))
    target.fit(X, Y, epochs=2)
    reference = target.copy()
    for fraction in (0.25, 0.5, 0):
        source.step(X, Y)
        expected, source_arrays = blend_parameters(target, source, fraction), source.parameters
        target.update_from(source, fraction)
        assert_close_arrays(target.parameters, expected)
        np.testing.assert_equal(source.parameters, source_arrays)
    target.update_from(source, 1)
    reference.set_parameters(source.parameters)
    for net in (target, reference):
        net.fit(X, Y, epochs=3)
    np.testing.assert_equal(target.parameters, reference.parameters)


@pytest.mark.parametrize("options", [{}, {"jit": False}, {"dtype": "float64"}], ids=str)
@pytest.mark.parametrize("offset", [100, 1.7e9])
def test_update_from_adopts_scaling_across_backends(options, offset):
    target, source = hd.Network([3, 1], **options), hd.Network([3, 1])
    source.fit(offset + X, Y, epochs=1)
    target.update_from(source, 1)
    target.fit(2 * X + offset, Y, epochs=0)
    np.testing.assert_allclose(target.predict(offset + X), source.predict(offset + X), atol=1e-4)


def test_update_from_names_invalid_arguments():
    net = hd.Network([3, 4, 1], jit=False)
    with pytest.raises(ValueError, match=r"differ in dense1.bias: its shape is \(4,\)"):
        net.update_from(hd.Network([3, 5, 1], jit=False), 0.5)
    with pytest.raises(ValueError, match="from 0 to 1"):
        net.update_from(net, 1.5)
    with pytest.raises(TypeError, match="source must be"):
        net.update_from(net.parameters, 0.5)
