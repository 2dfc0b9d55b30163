"""Under standardization, a constant input has no effect until it varies in the training data."""

import pickle

import numpy as np
import pytest

import hadamard as hd

X = np.random.default_rng(0).normal(size=(200, 4))
CONSTANT_X = np.where([False, False, True, False], 7.3, X)


def assert_column_has_no_effect(net):
    np.testing.assert_array_equal(net.predict(X * [1, 1, 100, 1]), net.predict(CONSTANT_X))


def test_skip_connection_ignores_constant_column_until_it_varies(network_factory):
    net = network_factory([4, 4, 4, 1], residual=True, standardize=True)
    net.fit(CONSTANT_X, X[:, 0], epochs=2)
    net.step(CONSTANT_X, X[:, 0])
    net = pickle.loads(pickle.dumps(net))
    assert_column_has_no_effect(net)
    net.fit(CONSTANT_X + X * [0, 0, 1, 0], X[:, 2], epochs=40, optimizer=hd.Adam(0.03))
    assert np.corrcoef(net.predict(CONSTANT_X + X * [0, 0, 1, 0])[:, 0], X[:, 2])[0, 1] > 0.9


def test_constant_column_is_ignored_after_setting_another_layer():
    net = hd.Network([4, 6, 1], standardize=True, seed=0)
    net.set_parameters({"dense2.bias": [0.5]})
    net.fit(CONSTANT_X, X[:, 0], epochs=2)
    assert_column_has_no_effect(net)


@pytest.mark.parametrize("method", ["fit", "step"])
def test_zero_weight_rows_do_not_make_a_column_vary(method):
    net = hd.Network([4, 6, 1], standardize=True, seed=0)
    weights = np.arange(200) >= 20
    getattr(net, method)(np.where(weights[:, None], CONSTANT_X, X), X[:, 0], sample_weight=weights)
    assert_column_has_no_effect(net)


def test_one_layer_handles_a_constant_input_and_a_constant_target():
    net = hd.Network([4, 2], standardize=True, seed=0)
    net.fit(CONSTANT_X, np.c_[X[:, 0], np.full(200, 2.5)], epochs=2)
    assert_column_has_no_effect(net)
    assert set(net.predict(X)[:, 1]) == {2.5}
