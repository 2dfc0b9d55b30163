"""Backpropagation matches finite differences, and the checks detect wrong derivatives."""

import numpy as np
import pytest

import hadamard as hd
from hadamard.equations.activations import ACTIVATIONS
from hadamard.equations.losses import LOSSES
from tests.helpers import assert_trains_like_direct, generate_data, perturb_parameters

WIDTHS = [4, 6, 6, 3]


def compute_mish_derivative(xp, z, a):
    gate = xp.tanh(xp.log1p(xp.exp(z)))
    return gate + z * (1 - gate**2) / (1 + xp.exp(-z))


MISH = hd.Activation(
    "mish", lambda xp, z: z * xp.tanh(xp.log1p(xp.exp(z))), compute_mish_derivative
)
# The first column of y selects one of three outputs, and the second is its target.
SELECTED_OUTPUT_LOSS = hd.Loss(
    "selected_output",
    lambda xp, a, y: 0.5 * xp.sum(compute_selected_residual(xp, a, y) ** 2, axis=1),
    lambda xp, a, y: compute_selected_residual(xp, a, y),
)


def compute_selected_residual(xp, a, y):
    return xp.where(y[:, :1] == xp.arange(3, dtype=a.dtype), a - y[:, 1:2], 0.0)


FEATURES = [
    *({"activation": name} for name in ACTIVATIONS if name != "exp"),
    *({"loss": name} for name in LOSSES if name != "gaussian"),  # which needs two outputs
    *({"output": name} for name in ("softmax", "sigmoid", "relu")),
    *({name: True} for name in ("batch_norm", "residual", "standardize")),
    {"activation": hd.LeakyReLU(0.3)},
    {"activation": MISH},
    {"dropout": 0.3},
    {"l1": 0.1},
    {"l2": 0.1},
]


def format_test_id(arguments):
    ((name, value),) = arguments.items()
    if isinstance(value, str | float | bool):
        return f"{name}={value}"
    return f"{name}={value.name} object"


def check_feature(network_factory, arguments):
    x, y = generate_data(WIDTHS, 13, arguments.get("loss"))
    fit_arguments = {"epochs": 2, "batch_size": 5, "optimizer": hd.SGD(0.01)}
    net, _ = assert_trains_like_direct(
        network_factory, WIDTHS, x, y, fit_arguments, dtype="float64", **arguments
    )
    assert hd.check_gradients(perturb_parameters(net), x, y) < 1e-6


@pytest.mark.parametrize("arguments", FEATURES, ids=format_test_id)
def test_each_feature_on_array_api_strict(arguments):
    strict = pytest.importorskip("array_api_strict")
    check_feature(
        lambda *a, **options: hd.Network(*a, backend=strict, seed=0, **options), arguments
    )


@pytest.mark.slow
@pytest.mark.parametrize("arguments", FEATURES, ids=format_test_id)
def test_each_feature(network_factory, arguments):
    check_feature(network_factory, arguments)


def test_all_features_combined(network_factory):
    def create_dense(**options):
        return hd.Dense(5, 5, **options)

    layers = [
        *(hd.Dropout(0.1), hd.BatchNorm(4), hd.Dense(4, 5), "sine", hd.LeakyReLU(0.3), "gelu"),
        hd.Residual(
            create_dense(bias=False), hd.BatchNorm(5), "relu", hd.Residual("softmax"), "sigmoid"
        ),
        *(hd.Residual("tanh", "exp", create_dense(), MISH), "elu", "silu", "identity", "softplus"),
        hd.Dense(5, 3),
    ]
    x, y = generate_data(WIDTHS, 13)
    net = perturb_parameters(
        network_factory(layers, loss="huber", l1=0.01, l2=0.02, standardize=True)
    )
    assert hd.check_gradients(net, x, 2 * y) < 1e-6


@pytest.mark.parametrize("loss", ["absolute", "poisson"])
def test_losses_that_random_network_tests_omit(network_factory, loss):
    assert (
        hd.check_gradients(network_factory([4, 3], loss=loss), *generate_data(WIDTHS, 13, loss))
        < 1e-6
    )


def test_user_defined_loss_receives_y_unchanged(network_factory):
    x, y = generate_data([4, 2], 13)
    y[:, 0] = np.arange(13) % 3
    assert (
        hd.check_gradients(network_factory([4, 3], loss=SELECTED_OUTPUT_LOSS, output="tanh"), x, y)
        < 1e-6
    )


def create_tanh(derivative, **options):
    return hd.Activation("my_tanh", lambda xp, z: xp.tanh(z), derivative, **options)


def test_check_detects_a_wrong_derivative(network_factory):
    wrong_activation = create_tanh(lambda xp, z, a: 1 - a, check=False)
    net = network_factory([4, 6, 3], activation=wrong_activation)
    assert hd.check_gradients(net, *generate_data(WIDTHS, 13)) > 0.1


@pytest.mark.parametrize("error", [1e-2, 1e-4, np.nan])
def test_check_includes_frozen_layers(error):
    wrong_activation = create_tanh(lambda xp, z, a: (1 - a * a) * (1 + error), check=False)
    net = hd.Network([4, 6, 3], activation=wrong_activation, jit=False, seed=0)
    net.freeze("dense1")
    actual = hd.check_gradients(net, *generate_data(WIDTHS, 13))
    assert actual == pytest.approx(error, rel=0.02, nan_ok=True)
    assert "dense1.weight" not in net.gradients(*generate_data(WIDTHS, 13))


def test_check_accepts_a_non_differentiable_point():
    net = hd.Network([2, 8, 8, 1], jit=False, seed=0)  # the first row gives z = 0 throughout
    assert hd.check_gradients(net, [[0, 0], [0, 1], [1, 0]], [1.0, 0.0, 0.5]) < 1e-6


@pytest.mark.parametrize(
    ("derivative", "message"),
    [
        (lambda xp, z, a: 1 - z * z, "finite differences give.*check=False"),
        (lambda xp, z, a: (1 - a * a) * 1.01, "finite differences give"),
        (lambda xp, z, a: a * np.nan, "is nan at z"),
        (lambda xp, z, a: xp.sum(a, axis=0), "has shape"),
    ],
)
def test_wrong_derivative_is_rejected_at_first_use(derivative, message):
    with pytest.raises(ValueError, match=f"my_tanh.*{message}"):
        hd.Network([2, 3, 1], activation=create_tanh(derivative))


def compute_squared_error(xp, a, y):
    return xp.sum((a - y) ** 2, axis=1)


@pytest.mark.parametrize(
    ("value", "gradient", "message"),
    [
        (
            compute_squared_error,
            lambda xp, a, y: a - y,
            "gradient of the loss 'my_loss'.*finite differences",
        ),
        (compute_squared_error, compute_squared_error, "gradient of the loss 'my_loss' has shape"),
        (
            lambda xp, a, y: (a - y) ** 2,
            compute_squared_error,
            "value of the loss 'my_loss' has shape",
        ),
    ],
)
def test_wrong_loss_is_rejected_before_training(value, gradient, message):
    net = hd.Network(WIDTHS, loss=hd.Loss("my_loss", value, gradient))
    with pytest.raises(ValueError, match=message):
        net.fit(*generate_data(WIDTHS, 13))
    assert net.steps == 0


def test_loss_may_use_either_one_sided_derivative():
    pinball = hd.Loss(
        "pinball",
        lambda xp, a, y: xp.sum(xp.maximum(0.9 * (y - a), 0.1 * (a - y)), axis=1),
        lambda xp, a, y: xp.where(a < y, -0.9, 0.1),
    )
    net = hd.Network([1, 1], loss=pinball, output="relu", jit=False)
    assert net.cost([0.0, 0.0], [0.0, 2.0]) == pytest.approx(0.9)


def test_straight_through_estimator_has_gradients():
    straight_through = hd.Activation(
        "sign", lambda xp, z: xp.sign(z), lambda xp, z, a: 1.0, check=False
    )
    net = hd.Network([4, 6, 3], activation=straight_through, seed=0)
    assert net.gradients(*generate_data(WIDTHS, 13))["dense1.weight"].all()
