"""The problems in JAX, with each epoch in one jitted scan."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.jet import jet

from bench.fields import problems
from bench.fields.with_hadamard import create_burgers_network, create_hash_grid_network
from bench.timing import Call, UnavailableError, find_fastest
from hadamard.program import Array

type Layers = list[tuple[Array, Array]]  # each weight has shape (inputs, outputs)


def convert_layers(parameters: Mapping[str, Array]) -> Layers:
    names = [key.partition(".")[0] for key in parameters if key.endswith(".bias")]
    return [(parameters[f"{name}.weight"].T.copy(), parameters[f"{name}.bias"]) for name in names]


def apply_layers(layers: Layers, activation: Callable[[Array], Array], a: Array) -> Array:
    for weight, bias in layers[:-1]:
        a = activation(a @ weight + bias)
    return a @ layers[-1][0] + layers[-1][1]


class Trainer:
    """Adam on `compute_loss(parameters, batch)`."""

    def __init__(
        self, compute_loss: Callable[..., Array], parameters: Any, lr: Any, **adam_options: float
    ) -> None:
        optimizer = optax.adam(lr, **adam_options)

        def step(state: Any, batch: Any) -> tuple[Any, Array]:
            loss, gradients = jax.value_and_grad(compute_loss)(state[0], batch)
            updates, optimizer_state = optimizer.update(gradients, state[1])
            return (optax.apply_updates(state[0], updates), optimizer_state), loss

        self._initial_state = parameters, optimizer.init(parameters)
        self._scan = jax.jit(partial(jax.lax.scan, step))
        self.reset()

    def reset(self) -> None:
        self._state = self._initial_state

    def run_epoch(self, batches: Any) -> None:
        self._state, _ = self._scan(self._state, batches)

    def get_parameters(self) -> Any:
        return jax.block_until_ready(self._state[0])


class BurgersVariant(NamedTuple):
    method: str  # of the derivatives
    rows_first: bool  # the layout of the activations

    def __str__(self) -> str:
        return f"{self.method}, {'rows' if self.rows_first else 'features'} first"


def compute_burgers_loss(variant: BurgersVariant, layers: Layers, batch: Any) -> Array:
    points, boundary_points, boundary_values = batch

    def predict(x: Array) -> Array:
        if variant.rows_first:
            return apply_layers(layers, jnp.tanh, x)
        a = x.T
        for weight, bias in layers[:-1]:
            a = jnp.tanh(weight.T @ a + bias[:, None])
        return (layers[-1][0].T @ a + layers[-1][1][:, None]).T

    along_x, along_t = (jnp.broadcast_to(row, points.shape) for row in jnp.eye(2))
    u_t = jax.jvp(predict, [points], [along_t])[1]
    if variant.method == "jet":
        u, (u_x, u_xx) = jet(predict, [points], [[along_x, jnp.zeros_like(points)]])
    else:
        (u, u_x), (_, u_xx) = jax.jvp(
            lambda x: jax.jvp(predict, [x], [along_x]), [points], [along_x]
        )
    residual = u_t + u * u_x - problems.VISCOSITY * u_xx
    return 0.5 * (
        problems.RESIDUAL_WEIGHT * jnp.mean(residual**2)
        + jnp.mean((predict(boundary_points) - boundary_values) ** 2)
    )


def create_burgers_trainer(variant: BurgersVariant, lr: Any) -> Trainer:
    layers = convert_layers(create_burgers_network(jit=False).parameters)
    return Trainer(partial(compute_burgers_loss, variant), layers, lr)


def fit_burgers(trainer: Trainer, epochs: int) -> Layers:
    rng, boundary = np.random.default_rng(0), problems.create_burgers_boundary()
    step_count = problems.STEPS_PER_EPOCH
    for _ in range(epochs):  # NumPy draws an epoch's points while the previous epoch runs
        points = problems.draw_burgers_points(rng, step_count * problems.INTERIOR_BATCH_SIZE)
        rows = rng.integers(len(boundary[0]), size=(step_count, problems.BOUNDARY_BATCH_SIZE))
        trainer.run_epoch((points.reshape(step_count, -1, 2), *(array[rows] for array in boundary)))
    return trainer.get_parameters()


def choose_burgers_variant() -> BurgersVariant:
    variants = itertools.starmap(
        BurgersVariant, itertools.product(["nested jvp", "jet"], [True, False])
    )
    calls = {
        variant: partial(fit_burgers, create_burgers_trainer(variant, 1e-3), 1)
        for variant in variants
    }
    return find_fastest(calls)


def prepare_burgers(device: str, epochs: int) -> Call:
    if jax.default_backend() != device:
        raise UnavailableError(f"JAX has no {device} device")
    jax.config.update("jax_enable_x64", False)
    jax.config.update("jax_default_matmul_precision", "highest" if device == "gpu" else None)
    variant = choose_burgers_variant()
    call = partial(fit_burgers, create_burgers_trainer(variant, 1e-3), epochs)
    call()
    call.variant = str(variant)
    return call


def apply_hash_grid_network(parameters: tuple[Array, Layers], x: Array) -> Array:
    """The table has shape (levels · table_size, features), so that one gather reads an entry."""
    table, layers = parameters
    indices, weights = problems.locate_corners(jnp, x)
    entries = table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    features = jnp.sum(entries * weights[..., None], axis=0)
    return apply_layers(layers, jax.nn.relu, features.reshape(len(x), -1))


def create_image_trainer(batch_size: int) -> problems.ImageTrainer:
    coordinates, colors = problems.load_image()
    values, rng = create_hash_grid_network().parameters, np.random.default_rng(0)
    parameters = problems.convert_table(values["hash_grid1.weight"]), convert_layers(values)

    def compute_loss(parameters: Any, rows: Array) -> Array:
        x, y = jnp.asarray(coordinates)[rows], jnp.asarray(colors)[rows]
        return 0.5 * jnp.sum((apply_hash_grid_network(parameters, x) - y) ** 2) / len(rows)

    lr, (b1, b2), eps = problems.HASH_GRID_ADAM.values()
    trainer = Trainer(compute_loss, parameters, lr, b1=b1, b2=b2, eps=eps)

    def run_epochs(count: int) -> None:
        for _ in range(count):
            trainer.run_epoch(rng.permutation(len(colors)).reshape(-1, batch_size))
        trainer.get_parameters()

    run_epochs(1)  # compiles it
    trainer.reset()
    predict = jax.jit(apply_hash_grid_network)
    return problems.ImageTrainer(
        run_epochs, lambda: np.asarray(predict(trainer.get_parameters(), coordinates))
    )
