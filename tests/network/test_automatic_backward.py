"""Activations, losses and layers without hand-written derivatives."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import hadamard as hd
from tests.helpers import assert_close, assert_same_parameters, generate_data, perturb_parameters


def softsign(xp, z):
    return z / (1 + xp.abs(z))


def log_cosh(xp, a, y):
    return xp.sum(xp.log(xp.cosh(a - y)), axis=1)


@dataclass(frozen=True)
class GatedUnit(hd.Layer):
    inputs: int
    outputs: int

    def parameter_shapes(self):
        return {self.key("weight"): (self.outputs, self.inputs), self.key("scale"): (self.outputs,)}

    def initialize(self, context):
        return {
            key: context.rng.normal(size=shape) for key, shape in self.parameter_shapes().items()
        }

    def forward(self, xp, values, a, mode):
        z = a @ values[self.key("weight")].mT
        return z * xp.tanh(z * values[self.key("scale")])


ACTIVATION, LOSS = hd.Activation("softsign", softsign), hd.Loss("log_cosh", log_cosh)
LAYERS = [hd.Dense(3, 6), ACTIVATION, GatedUnit(6, 4), hd.Dense(4, 2)]
X, Y = generate_data([3, 2], 20)


def test_gradients_match_finite_differences(network_factory):
    net = perturb_parameters(network_factory(LAYERS, loss=LOSS, dtype="float64"))
    assert hd.check_gradients(net, X, Y) < 1e-6
    per_sample = net.gradients(X, Y, per_sample=True)
    means = {key: gradient.mean(axis=0) for key, gradient in per_sample.items()}
    assert_close(means, net.gradients(X, Y), 1e-12)


def test_trains_like_hand_written_derivatives(network_factory):
    activation = hd.Activation("softsign", softsign, lambda xp, z, a: (1 - xp.abs(a)) ** 2)
    loss = hd.Loss("log_cosh", log_cosh, lambda xp, a, y: xp.tanh(a - y))
    net = network_factory([3, 6, 2], activation=ACTIVATION, loss=LOSS)
    expected = hd.Network([3, 6, 2], activation=activation, loss=loss, jit=False, seed=0)
    for each in (net, expected):
        each.fit(X, Y, epochs=3, batch_size=8, optimizer=hd.SGD(0.1))
    assert_close(net.parameters, expected.parameters, 1e-5)


def test_round_trip(tmp_path):
    net = hd.Network(LAYERS, loss=LOSS, jit=False, seed=0)
    net.save(tmp_path / "net")
    copies = [hd.load(tmp_path / "net", custom=[ACTIVATION, LOSS, GatedUnit])]
    copies.append(pickle.loads(pickle.dumps(net)))
    for each in (net, *copies):
        each.fit(X, Y, epochs=2)
    for copy in copies:
        assert_same_parameters(copy, net)


def test_derivative_follows_the_variables_of_each_fit():
    slope = 1.0
    net = hd.Network([1, 1], output=hd.Activation("scaled", lambda xp, z: slope * z), seed=0)
    net.set_parameters({"dense1.weight": [[1.0]]})
    slope = 3.0
    assert net.jacobian([1.0]).item() == 1
    net.fit([1.0], [1.0], epochs=0)
    assert net.jacobian([1.0]).item() == 3


def test_numpy_function_is_an_error():
    with pytest.raises(TypeError, match="derivative by hand"):
        hd.Network([1, 2, 1], activation=hd.Activation("tanh", lambda xp, z: np.tanh(z)))
