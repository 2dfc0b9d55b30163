"""Derivatives by the inputs, and the parameter gradients of losses on them."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import hadamard as hd
from hadamard.equations.terms import find_merged_derivatives
from hadamard.model.constraints import create_term
from tests.constraints.problems import JACOBIAN, POINTS, X, Y, create_constraints, create_network
from tests.helpers import assert_close, perturb_parameters

INDICES = [(1,), (0, 1), (0, 0, 1), (1, 1, 1, 1), (0, 0, 1, 1)]


def compute_residual(xp, x, u, nu, index):
    return u.derivative(*index) * xp.exp(nu * x[:, :1]) + u.value * u.derivative(0)


def compute_reference_gradients(library, parameters, index):
    """Differentiate the loss of `compute_residual` with PyTorch's or JAX's autograd."""

    class Output:
        def __init__(self, values):
            self.values, self.value = values, self.evaluate(values, (), x)

        def derivative(self, *inputs):
            return self.evaluate(self.values, inputs, x)

        def evaluate(self, values, inputs, points):
            if not inputs:
                hidden = xp.tanh(points @ values["dense1.weight"].T + values["dense1.bias"])
                z = hidden @ values["dense2.weight"].T + values["dense2.bias"]
                return z / (1 + xp.exp(-z)) @ values["dense3.weight"].T + values["dense3.bias"]
            return differentiate(partial(self.evaluate, values, inputs[1:]), points, inputs[0])

    def compute_loss(values):
        residual = compute_residual(xp, x, Output(values), values["constraint.nu"], index)
        return 0.5 * ((residual - 0.25) ** 2).sum() / len(POINTS)

    if library == "torch":
        xp = pytest.importorskip("torch")
        x = xp.tensor(POINTS, requires_grad=True)
        values = {key: xp.tensor(array, requires_grad=True) for key, array in parameters.items()}

        def differentiate(function, points, column):
            gradients = [
                xp.autograd.grad(output.sum(), points, create_graph=True)[0][:, column]
                for output in function(points).T
            ]
            return xp.stack(gradients, dim=1)

        compute_loss(values).backward()
        return {key: value.grad.numpy() for key, value in values.items()}

    jax = pytest.importorskip("jax")
    xp, x = jax.numpy, POINTS

    def differentiate(function, points, column):
        return jax.jvp(function, [points], [np.eye(2)[[column] * len(POINTS)]])[1]

    with jax.enable_x64(True):
        gradients = jax.jit(jax.grad(compute_loss))(parameters)
    return {key: np.asarray(gradients[key]) for key in parameters}


def create_case(create, index):
    layers = [hd.Dense(2, 5), "tanh", hd.Dense(5, 4), "silu", hd.Dense(4, 2)]
    function = partial(compute_residual, index=index)
    constraint = hd.Constraint(function, POINTS, 0.25, parameters={"nu": 0.3})
    return perturb_parameters(create(layers, dtype="float64")), [constraint]


@pytest.mark.parametrize(
    ("library", "index"), [*(("torch", index) for index in INDICES), ("jax", (0, 0, 1))]
)
def test_gradients_match_autograd(library, index):
    net, constraints = create_case(create_network, index)
    parameters = net.parameters | {"constraint.nu": np.array(0.3)}
    expected = compute_reference_gradients(library, parameters, index)
    assert_close(net.gradients(constraints=constraints), expected, 1e-11)


def test_backends_agree_on_fourth_order_gradients(network_factory):
    net, constraints = create_case(network_factory, (0, 0, 0, 1))
    expected = create_case(create_network, (0, 0, 0, 1))[0].gradients(constraints=constraints)
    assert_close(net.gradients(constraints=constraints), expected, 1e-11)


@dataclass(frozen=True)
class ManualGain(hd.Layer):
    def parameter_shapes(self):
        return {self.key("scale"): (4,)}

    def forward(self, xp, values, a, mode):
        scale = values[self.key("scale")]

        def backward(gradient):
            scale_gradient = xp.sum(gradient * xp.sin(a), axis=0)
            return hd.Backward(gradient * scale * xp.cos(a), {self.key("scale"): scale_gradient})

        return hd.Forward(xp.sin(a) * scale, backward)


@dataclass(frozen=True)
class AutomaticGain(ManualGain):
    def forward(self, xp, values, a, mode):
        return xp.sin(a * values[self.key("scale")]) * a


HIDDEN_LAYERS = {
    "gelu_exact": "gelu_exact",
    **{name: name for name in ("sigmoid", "gelu", "softplus", "softmax", "sine", "exp", "elu")},
    "scaled_sine": hd.Sine(2),
    "layer_norm": hd.LayerNorm(4),
    "batch_norm": hd.BatchNorm(4),
    "residual": hd.Residual(hd.Dense(4, 4), "tanh"),
    "fourier": hd.FourierFeatures(4, 4, 0.2),
    "custom": hd.Activation("bump", lambda xp, z: 1 / (1 + z * z)),
    "manual_layer": ManualGain(),
    "automatic_layer": AutomaticGain(),
}


def check_directional_derivative(net, **data):
    gradients, start = net.gradients(**data), net.parameters
    direction = {key: np.random.default_rng(0).normal(size=g.shape) for key, g in gradients.items()}
    costs = []
    for step in (1e-6, -1e-6):
        net.set_parameters({key: start[key] + step * direction[key] for key in direction})
        costs.append(net.cost(**data))
    expected = sum(np.sum(gradients[key] * direction[key]) for key in gradients)
    assert (costs[0] - costs[1]) / 2e-6 == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("name", HIDDEN_LAYERS)
def test_each_layer_matches_finite_differences(name):
    layers = [hd.Dense(2, 4), HIDDEN_LAYERS[name], hd.Dense(4, 1), "tanh"]
    net = create_network(layers, standardize=True, l2=0.01)
    net.fit(3 * X + 5, Y, epochs=0)
    net.freeze()
    net.unfreeze("dense1")
    net.fit(constraints=create_constraints(), epochs=0)
    net.unfreeze()
    perturb_parameters(net)
    step = np.array([0, 1e-6])
    upper, lower = net.derivative(X + step, 0), net.derivative(X - step, 0)
    assert_close(net.derivative(X, 1, 0), (upper - lower) / 2e-6, 1e-6)
    assert_close(net.derivative(X, 0), net.jacobian(X)[:, :, 0], 1e-12)
    check_directional_derivative(net, x=X, y=Y, constraints=create_constraints(), jacobian=JACOBIAN)


def test_traced_user_code_is_differentiated(network_factory):
    layers = [
        hd.Dense(2, 4),
        ManualGain(),
        HIDDEN_LAYERS["custom"],
        AutomaticGain(),
        hd.Dense(4, 1),
    ]
    data = {"x": X, "y": Y, "constraints": create_constraints()}
    net = network_factory(layers, dtype="float64")
    assert_close(net.gradients(**data), create_network(layers).gradients(**data), 1e-11)


def test_first_derivative_of_a_hash_grid(network_factory):
    grid = hd.HashGrid(2, 2, table_size=32, min_resolution=2, max_resolution=9, bounds=(-1, 1))
    net = network_factory([grid, hd.Dense(4, 3), "relu", hd.Dense(3, 1)], dtype="float64")
    check_directional_derivative(perturb_parameters(net), x=X, y=Y, jacobian=JACOBIAN)


def test_derivatives_are_in_the_units_of_the_data(network_factory):
    x, y = X * [300, 0.01] + [1000, 0], 50 * Y + 7
    net = network_factory([2, 6, 1], activation="tanh", standardize=True, dtype="float64")
    net.fit(x, y, epochs=0)
    step = np.array([1e-3, 0])
    upper, lower = net.derivative(x + step, 1), net.derivative(x - step, 1)
    assert_close(net.derivative(x, 0, 1), (upper - lower) / 2e-3, 1e-7)
    constraint = hd.Constraint(lambda xp, x, u: u.derivative(0, 1) * x[:, :1] + u.value, x)
    expected = 0.5 * np.mean((net.derivative(x, 0, 1) * x[:, :1] + net.predict(x)) ** 2)
    assert net.cost(constraints=[constraint]) == pytest.approx(expected, rel=1e-12)


def test_function_receives_uncentered_values():
    time = 1.7e9 + np.linspace(0, 60, 30)
    net = create_network((1, 4, 1), dtype="float32")
    constraint = hd.Constraint(lambda xp, x, u: x / 1e9 + 0 * u.value, time)
    history = net.fit(time[:1], [0.0], constraints=[constraint], epochs=1)
    assert net.parameters["input_scaling.deviation"].item() == pytest.approx(18, abs=1)
    assert history.term_losses["constraint1"] == pytest.approx([0.5 * 1.7**2])


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "gelu", "silu", "softplus"])
def test_derivatives_at_zero_and_in_the_tails(activation):
    net = create_network((1, 1), output=activation, dtype="float32")
    net.set_parameters({"dense1.weight": [[1.0]]})
    at_zero, *nearby = net.derivative([0.0, 1e-6, -1e-6], 0, 0, 0, 0)
    np.testing.assert_allclose(nearby, [at_zero] * 2, atol=1e-4)
    assert np.abs(net.derivative([-200.0, 200.0], 0, 0, 0, 0)).max() < 1e-20


def test_deep_network_does_not_recurse():
    net = create_network((2, *[2] * 300, 1))
    assert np.isfinite(net.gradients(constraints=create_constraints(X))["dense1.weight"]).all()


@pytest.mark.parametrize(
    ("activation", "order"),
    [
        ("relu", 2),
        ("leaky_relu", 2),
        ("elu", 3),
        (hd.Activation("hard_tanh", lambda xp, z: xp.clip(z, -1.0, 1.0)), 2),
        (hd.Activation("relu_cubed", lambda xp, z: xp.maximum(z, 0.0) ** 3), 4),
    ],
)
def test_derivative_through_a_kink_is_an_error(activation, order):
    net = create_network(activation=activation)
    assert net.derivative(X, *[0] * (order - 1)).any()
    constraint = hd.Constraint(lambda xp, x, u: u.derivative(*[0] * order), X)
    with pytest.raises(ValueError, match=rf'constraints\[0\].*order {order}.*"tanh"'):
        net.fit(constraints=[constraint])


@pytest.mark.parametrize(
    ("layer", "inputs", "message"),
    [
        (hd.HashGrid(2, 1), (0, 1), "piecewise linear"),
        (hd.Embedding(3, 1, numeric_inputs=1), (0,), "is an index"),
        (hd.Dense(2, 2), (2,), "numbered 0 to 1"),
        (hd.Dense(2, 2), (0,) * 5, "limit is 4"),
    ],
)
def test_invalid_derivative_is_an_error(layer, inputs, message):
    with pytest.raises(ValueError, match=message):
        create_network([layer, hd.Dense(2, 1)]).derivative([[0, 0]], *inputs)


MERGING_CASES = {
    "heat": ([lambda u, d: d(1) - 0.3 * d(0, 0) + u * d(0)], 1),
    "advection": ([lambda u, d: -(d(1) + 2 * d(0)) / 3], 1),
    "third_order": ([lambda u, d: d(1) + d(0, 0, 0), lambda u, d: d(0, 0)], 1),
    "varying_factor": ([lambda u, d: u * d(1) + d(0, 0)], 0),
    "nonlinear": ([lambda u, d: d(1) + d(0, 0) + d(1) ** 2], 0),
    "needed_by_another_derivative": ([lambda u, d: d(1) + d(0, 1)], 0),
    "needed_by_another_term": ([lambda u, d: d(1) + d(0, 0), lambda u, d: d(0, 0)], 0),
}


@pytest.mark.parametrize(("functions", "merged_count"), MERGING_CASES.values(), ids=MERGING_CASES)
def test_merging_derivatives_changes_no_result(functions, merged_count):
    def apply_function(xp, x, u, function):
        return function(u.value, u.derivative)

    constraints = [hd.Constraint(partial(apply_function, function=f), POINTS) for f in functions]
    net, expected = create_network((2, 4, 1), jit=True), create_network((2, 4, 1))
    model = net._engine.train_state.spec.model
    terms = [create_term(each, "key", model, {}, POINTS, "float64") for each in constraints]
    assert len(find_merged_derivatives(terms)) == merged_count
    for each in (net, expected):
        each.fit(X, Y, constraints=constraints, epochs=2, optimizer=hd.SGD(0.1))
    if merged_count:
        for each in (net, expected):
            each.fit(X, Y, constraints=constraints, epochs=1, optimizer=hd.LevenbergMarquardt())
    assert_close(net.parameters, expected.parameters, 1e-11)
