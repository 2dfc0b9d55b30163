"""A user-defined function is traced, with its variables, at construction and at each `fit`."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import hadamard as hd

X = np.random.default_rng(0).normal(size=(24, 3))
Y = X[:, :2] * X[:, 2:]


@pytest.fixture
def compiled_network(network_factory):
    if not network_factory([1, 1])._engine.traces_functions:
        pytest.skip("this backend does not trace functions")
    return network_factory


def create_activation(settings):
    return hd.Activation(
        "scaled_tanh",
        lambda xp, z: settings.gain * xp.tanh(z),
        lambda xp, z, a: settings.gain * (1 - xp.tanh(z) ** 2),
    )


def create_loss(weights):
    """Return a weighted squared error between one output and two target columns."""
    return hd.Loss(
        "weighted",
        lambda xp, a, y: 0.5 * xp.sum(xp.asarray(weights, dtype=a.dtype) * (a - y) ** 2, axis=1),
        lambda xp, a, y: xp.sum(
            xp.asarray(weights, dtype=a.dtype) * (a - y), axis=1, keepdims=True
        ),
    )


def test_each_network_and_each_fit_reads_the_current_value(network_factory):
    settings = SimpleNamespace(gain=1.0)
    options = {"activation": create_activation(settings), "seed": 0}
    for settings.gain in (0.5, 2.0):
        net, expected = (
            network_factory([3, 4, 5, 2], **options),
            hd.Network([3, 4, 5, 2], jit=False, **options),
        )
        np.testing.assert_allclose(net.predict(X), expected.predict(X), atol=1e-5)
    for settings.gain in (3.0, 0.25):
        losses = [candidate.fit(X, Y, epochs=2).loss for candidate in (net, expected)]
        np.testing.assert_allclose(*losses, rtol=1e-5)


def test_other_calls_keep_the_traced_value(compiled_network):
    settings = SimpleNamespace(gain=2.0)
    net = compiled_network([3, 4, 2], activation=create_activation(settings))
    expected = hd.Network(
        [3, 4, 2], activation=create_activation(SimpleNamespace(gain=2.0)), seed=0
    )
    for candidate in (net, expected):
        candidate.fit(X, Y, epochs=1)
    settings.gain = -7.0
    np.testing.assert_allclose(net.predict(X), expected.predict(X), atol=1e-5)
    np.testing.assert_allclose(net.jacobian(X), expected.jacobian(X), atol=1e-5)
    np.testing.assert_allclose(net.to("numpy").predict(X), expected.predict(X), atol=1e-5)
    assert net.step(X, Y) == pytest.approx(expected.step(X, Y), rel=1e-5)


def test_loss_reads_an_array_that_was_modified_in_place(network_factory):
    """The target width differs from the output width, and is unknown at construction."""
    weights = np.zeros(2)
    loss = create_loss(weights)
    for weights[:] in ([1.0, 0.0], [0.25, 3.0]):
        net = network_factory([3, 1], loss=loss)
        expected = 0.5 * np.mean((net.predict(X) - Y) ** 2 @ weights)
        assert net.cost(X, Y) == pytest.approx(expected, rel=1e-5)


def test_equal_graphs_share_their_compiled_code():
    models = []
    for gain in (1.5, 1.5, 2.5):
        net = hd.Network([3, 4, 2], activation=create_activation(SimpleNamespace(gain=gain)))
        models.append(net._engine.require_state().spec.model)
    assert models[0] == models[1] != models[2]


def test_fit_many_traces_every_network_again(compiled_network):
    settings, nets = SimpleNamespace(gain=1.0), []
    activation = create_activation(settings)
    for settings.gain in (1.0, 2.0):
        nets.append(compiled_network([3, 4, 2], activation=activation))
    first, second = hd.fit_many(nets, X, Y, epochs=2)
    assert first.loss == pytest.approx(second.loss, rel=1e-6)


def test_jax_only_function_does_not_share_compiled_code():
    jax = pytest.importorskip("jax")
    settings = SimpleNamespace(gain=1.0)
    activation = hd.Activation(
        "erf",
        lambda xp, z: settings.gain * jax.scipy.special.erf(z),
        lambda xp, z, a: a,
        check=False,
    )
    outputs = []
    for settings.gain in (1.0, 2.0):
        outputs.append(hd.Network([3, 2], output=activation, backend="jax", seed=0).predict(X))
    np.testing.assert_allclose(outputs[1], 2 * outputs[0], rtol=1e-6)


def compute_cube(xp, z):
    return z**3


def compute_cube_derivative(xp, z, a):
    return 3 * z**2


def test_pickle_contains_the_original_functions_without_traces():
    net = hd.Network(
        [3, 4, 2], activation=hd.Activation("cube", compute_cube, compute_cube_derivative)
    )
    content = pickle.dumps(net)
    assert b"Traced" not in content
    np.testing.assert_array_equal(pickle.loads(content).predict(X), net.predict(X))


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize(
    "compute_center",
    [lambda xp, a, y: xp.mean(a, axis=0), lambda xp, a, y: xp.max(y)],
    ids=["a", "y"],
)
def test_loss_that_couples_rows_is_rejected(compute_center, check):
    loss = hd.Loss(
        "centered",
        lambda xp, a, y: 0.5 * xp.sum((a - compute_center(xp, a, y) - y) ** 2, axis=1),
        lambda xp, a, y: a - compute_center(xp, a, y) - y,
        check=check,
    )
    with pytest.raises(ValueError, match="'centered' couples the rows of a batch"):
        hd.Network([3, 2], loss=loss).cost(X, Y)


def create_scaled_loss(settings):
    return hd.Loss(
        "scaled",
        lambda xp, a, y: settings.gain * xp.sum((a - y[:, :1]) ** 2, axis=1) / 2,
        lambda xp, a, y: settings.gain * (a - y[:, :1]),
    )


def test_loss_with_one_target_column_is_traced_at_construction(compiled_network):
    settings, nets = SimpleNamespace(), []
    for settings.gain in (1.0, 3.0):
        nets.append(compiled_network([3, 4], loss=create_scaled_loss(settings)))
    first, second = (net.step(X, Y[:, 0]) for net in nets)
    assert second == pytest.approx(3 * first, rel=1e-5)


def test_loaded_loss_is_traced_for_its_last_target_width(tmp_path):
    settings = SimpleNamespace(gain=1.0)
    loss, y = create_scaled_loss(settings), np.tile(X, 3)[:, :7]
    net = hd.Network([3, 4], loss=loss, seed=0)
    net.fit(X, y, epochs=1)
    net.save(tmp_path / "net")
    loaded = hd.load(tmp_path / "net", custom=[loss])
    settings.gain = 5.0
    assert loaded.cost(X, y) == net.cost(X, y)


@pytest.mark.parametrize("copy_network", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_the_traces_and_is_independent(compiled_network, copy_network):
    settings = SimpleNamespace(gain=1.0)
    net = compiled_network([3, 4, 2], activation=create_activation(settings))
    expected, settings.gain = net.predict(X), 3.0
    duplicate = copy_network(net)
    np.testing.assert_array_equal(duplicate.predict(X), expected)
    duplicate.step(X, Y)
    np.testing.assert_array_equal(net.predict(X), expected)


def test_pretraining_uses_the_traces_of_the_network(compiled_network):
    settings, losses = SimpleNamespace(), []
    for later_gain in (1.0, 3.0):
        settings.gain = 1.0
        net = compiled_network([3, 4, 2], activation=create_activation(settings))
        settings.gain = later_gain
        losses.append(net.pretrain(X, epochs=2)["dense1"].loss)
    assert losses[0] == losses[1]


def test_loss_that_couples_rows_is_rejected_for_imbalanced_targets():
    loss = hd.Loss(
        "relative",
        lambda xp, a, y: xp.sum((a - y) ** 2, axis=1) / (xp.max(y) + 1),
        lambda xp, a, y: 2 * (a - y) / (xp.max(y) + 1),
    )
    y = np.zeros(1000)
    y[123] = 1
    with pytest.raises(ValueError, match="couples the rows"):
        hd.Network([1, 1], loss=loss).fit(np.linspace(0, 1, 1000), y)


def test_function_that_calls_jax_is_traced():
    jax = pytest.importorskip("jax")
    settings = SimpleNamespace(gain=1.0)
    native = hd.Activation(
        "native_tanh",
        lambda xp, z: settings.gain * jax.numpy.tanh(z),
        lambda xp, z, a: settings.gain * (1 - jax.numpy.tanh(z) ** 2),
        check=False,
    )
    net, reference = (
        hd.Network([3, 4, 2], activation=activation, init="he", backend="jax", seed=0)
        for activation in (native, "tanh")
    )
    net.fit(X, Y, epochs=2, batch_size=10)
    reference.fit(X, Y, epochs=2, batch_size=10)
    settings.gain = 3.0
    np.testing.assert_allclose(net.predict(X), reference.predict(X), atol=1e-5)
    np.testing.assert_allclose(net.jacobian(X), reference.jacobian(X), atol=1e-5)


class ActivationSubclass(hd.Activation):
    pass


class LossSubclass(hd.Loss):
    pass


class LeakyReLUSubclass(hd.LeakyReLU):
    pass


def test_subclasses_of_activation_and_loss_are_traced(compiled_network):
    settings, losses = SimpleNamespace(gain=1.0), []
    activation, loss = create_activation(settings), create_scaled_loss(settings)
    activation = ActivationSubclass(activation.name, activation.forward, activation.derivative)
    loss = LossSubclass(loss.name, loss.value, loss.gradient)
    for settings.gain in (1.0, 2.0):
        net = compiled_network([3, 1], output=activation, loss=loss)
        losses.append(net.cost(X, np.zeros(len(X))))
    assert losses[1] == pytest.approx(8 * losses[0], rel=1e-5)


def test_derivative_of_an_activation_subclass_is_checked():
    activation = ActivationSubclass("cube", compute_cube, lambda xp, z, a: z)
    with pytest.raises(ValueError, match="finite differences"):
        hd.Network([3, 2], output=activation)


def test_leaky_relu_subclass_can_be_pickled():
    net = hd.Network([3, 4, 2], activation=LeakyReLUSubclass(0.2), jit=False)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(net)).predict(X), net.predict(X))
