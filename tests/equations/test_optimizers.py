"""The optimizers match the algorithms in PyTorch's documentation, and PyTorch itself."""

import inspect

import numpy as np
import pytest

import hadamard as hd

OPTIMIZER_CASES = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.01, "maximize": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.1, "maximize": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3, "betas": (0.0, 0.9), "maximize": True}),
    ("RMSProp", {}),
    ("RMSProp", {"alpha": 0.8, "eps": 0.01, "momentum": 0.5, "weight_decay": 0.1}),
    ("RMSProp", {"maximize": True}),
]
INITIAL_POINT, STEP_COUNT = np.array([1.5, -2.0, 0.1]), 25


def compute_gradient(point):
    return np.array([1.0, 3.0, 0.2]) * point + np.sin(3 * point[::-1])


def compute_reference_trajectory(name, options):
    defaults = {"lr": 1e-2 if name == "RMSProp" else 1e-3, "eps": 1e-8, "betas": (0.9, 0.999)}
    defaults |= {"weight_decay": 0.01 * (name == "AdamW"), "momentum": 0, "alpha": 0.99}
    arguments = defaults | options
    lr, eps, (beta1, beta2) = arguments["lr"], arguments["eps"], arguments["betas"]
    decay, mu, alpha = arguments["weight_decay"], arguments["momentum"], arguments["alpha"]
    trajectory, m, v = [INITIAL_POINT], 0, 0
    for t in range(1, STEP_COUNT + 1):
        theta = trajectory[-1]
        g = compute_gradient(theta) * (-1 if options.get("maximize") else 1)
        if name == "AdamW":
            theta = theta - lr * decay * theta
        else:
            g = g + decay * theta
        if name == "SGD":
            m = mu * m + g
            direction = g + mu * m if options.get("nesterov") else m
        elif name == "RMSProp":
            v = alpha * v + (1 - alpha) * g**2
            direction = m = mu * m + g / (np.sqrt(v) + eps)
        else:
            m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
            direction = m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + eps)
        trajectory.append(theta - lr * direction)
    return trajectory


@pytest.mark.parametrize(("name", "options"), OPTIMIZER_CASES, ids=str)
def test_trajectory_matches_the_reference_algorithm(name, options):
    trajectory = hd.descend(
        compute_gradient, INITIAL_POINT, getattr(hd, name)(**options), STEP_COUNT
    )
    np.testing.assert_allclose(
        trajectory, compute_reference_trajectory(name, options), 1e-11, 1e-13
    )


@pytest.mark.parametrize(("name", "options"), OPTIMIZER_CASES, ids=str)
@pytest.mark.slow
def test_defaults_and_trajectory_match_pytorch(name, options):
    torch = pytest.importorskip("torch")
    hadamard_class, torch_class = (
        getattr(hd, name),
        getattr(torch.optim, name.replace("Prop", "prop")),
    )
    for argument, parameter in inspect.signature(hadamard_class).parameters.items():
        assert parameter.default == inspect.signature(torch_class).parameters[argument].default
    point = torch.tensor(INITIAL_POINT)
    optimizer = torch_class([point], **options)
    for expected in hd.descend(
        compute_gradient, INITIAL_POINT, hadamard_class(**options), STEP_COUNT
    ):
        np.testing.assert_allclose(point.numpy(), expected, 1e-11, 1e-13)
        point.grad = torch.tensor(compute_gradient(point.numpy()))
        optimizer.step()


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("SGD", {"lr": -0.1}, ValueError, "SGD's lr must be at least 0"),
        ("SGD", {"lr": "0.1"}, TypeError, "must be a number"),
        ("SGD", {"momentum": 1}, ValueError, "momentum must be at least 0 and below 1"),
        ("SGD", {"nesterov": True}, ValueError, "requires momentum"),
        ("SGD", {"momentum": 0.9, "nesterov": 0.1}, TypeError, "True or False"),
        ("Adam", {"lr": float("nan")}, ValueError, "Adam's lr"),
        ("Adam", {"betas": 0.9}, ValueError, "two numbers"),
        ("Adam", {"betas": (0.9, 1)}, ValueError, "below 1"),
        ("AdamW", {"weight_decay": -1}, ValueError, "weight_decay"),
        ("RMSProp", {"alpha": 1.5}, ValueError, "alpha"),
    ],
    ids=str,
)
def test_invalid_arguments_are_rejected(name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(hd, name)(**options)
