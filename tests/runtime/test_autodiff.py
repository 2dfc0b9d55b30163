"""Compares training with JAX's automatic differentiation and Optax's optimizers."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import hadamard as hd
from tests.helpers import assert_close, generate_data

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
jnp = jax.numpy

WIDTHS, ROW_COUNT, BATCH_SIZE, EPOCHS = [5, 9, 9, 3], 40, 16, 5
X, Y = generate_data(WIDTHS, ROW_COUNT, "cross_entropy")


def apply_dense(values, name, a):
    return a @ values[f"{name}.weight"].T + values.get(f"{name}.bias", 0)


def compute_plain_loss(values, x, y):
    a = jax.nn.sigmoid(
        apply_dense(values, "dense2", jax.nn.sigmoid(apply_dense(values, "dense1", x)))
    )
    z = apply_dense(values, "dense3", a)
    return optax.softmax_cross_entropy_with_integer_labels(z, y).mean(), {}


def compute_regularized_loss(values, x, y):
    """Return the loss in training mode, and the updated running statistics."""
    statistics = {}

    def apply_block(index, a):
        z, name = apply_dense(values, f"dense{index}", a), f"batch_norm{index}"
        for statistic, batch_value in {"mean": z.mean(0), "variance": z.var(0, ddof=1)}.items():
            statistics[f"{name}.{statistic}"] = (
                0.9 * values[f"{name}.{statistic}"] + 0.1 * batch_value
            )
        normalized = (z - z.mean(0)) / jnp.sqrt(z.var(0) + 1e-5)
        return jax.nn.gelu(normalized * values[f"{name}.scale"] + values[f"{name}.shift"])

    a = apply_block(1, x)
    z = apply_dense(values, "dense3", a + apply_block(2, a))
    weights = [array for name, array in values.items() if name.endswith("weight")]
    penalty = sum(1e-3 * jnp.abs(w).sum() + 1e-2 / 2 * jnp.square(w).sum() for w in weights)
    return optax.softmax_cross_entropy_with_integer_labels(z, y).mean() + penalty, statistics


class Case(NamedTuple):
    network_arguments: dict
    fit_arguments: dict
    compute_loss: Callable
    optax_optimizer: object


CASES = {
    "plain": Case(
        {"activation": "sigmoid"},
        {"optimizer": hd.Adam(0.01)},
        compute_plain_loss,
        optax.adam(0.01),
    ),
    "regularized": Case(
        {"activation": "gelu", "batch_norm": True, "residual": True, "l1": 1e-3, "l2": 1e-2},
        {"optimizer": hd.SGD(0.1, 0.9, nesterov=True), "clip_value": 0.2, "clip_norm": 0.7},
        compute_regularized_loss,
        optax.chain(optax.clip(0.2), optax.clip_by_global_norm(0.7), optax.sgd(0.1, 0.9, True)),
    ),
}


@functools.cache
def train_with_autodiff(case_name):
    case = CASES[case_name]
    arguments, optimizer = case.network_arguments, case.optax_optimizer
    values = hd.Network(WIDTHS, dtype="float64", seed=0, jit=False, **arguments).parameters

    @jax.jit
    def train_step(values, optimizer_state, x, y):
        compute_gradients = jax.value_and_grad(case.compute_loss, has_aux=True)
        (loss, statistics), gradients = compute_gradients(values, x, y)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return optax.apply_updates(values, updates) | statistics, optimizer_state, loss

    names, losses = list(values), np.zeros(EPOCHS)
    with jax.enable_x64(True):
        optimizer_state = optimizer.init(values)
        for epoch in range(EPOCHS):
            for start in range(0, ROW_COUNT, BATCH_SIZE):
                x, y = X[start : start + BATCH_SIZE], Y[start : start + BATCH_SIZE]
                values, optimizer_state, loss = train_step(values, optimizer_state, x, y)
                losses[epoch] += float(loss) * len(x) / ROW_COUNT
    return {name: np.asarray(values[name]) for name in names}, losses


@pytest.mark.parametrize("case_name", CASES)
def test_training_matches_autodiff(network_factory, case_name):
    case = CASES[case_name]
    net = network_factory(WIDTHS, loss="cross_entropy", dtype="float64", **case.network_arguments)
    history = net.fit(
        X, Y, epochs=EPOCHS, batch_size=BATCH_SIZE, shuffle=False, **case.fit_arguments
    )
    parameters, losses = train_with_autodiff(case_name)
    assert_close(net.parameters, parameters, 1e-8)
    assert_close(history.loss, losses, 1e-8)
