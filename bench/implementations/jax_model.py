"""A workload's network in plain JAX and Optax. It shares no code with hadamard."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bench.workloads import LEARNING_RATE, MOMENTUM, Workload

type Arrays = dict[str, jax.Array]

_ACTIVATIONS = {"sine": jnp.sin, "tanh": jnp.tanh}  # the others have the same names in `jax.nn`
# Each takes the last layer's z and the targets, and returns terms that sum to the batch loss.
_LOSSES = {
    "quadratic": optax.l2_loss,
    "cross_entropy": optax.softmax_cross_entropy_with_integer_labels,
    "binary_cross_entropy": optax.sigmoid_binary_cross_entropy,
    "absolute": lambda z, y: jnp.abs(z - y),
    "huber": optax.huber_loss,
    "poisson": lambda z, y: jnp.exp(z) - y * z,
}
_OUTPUT_ACTIVATIONS = {
    "cross_entropy": jax.nn.softmax,
    "binary_cross_entropy": jax.nn.sigmoid,
    "poisson": jnp.exp,
}
_OPTIMIZERS = {
    "sgd": optax.sgd,
    "momentum": partial(optax.sgd, momentum=MOMENTUM),
    "adam": optax.adam,
    "adamw": partial(optax.adamw, weight_decay=0.01),
    "rmsprop": partial(optax.rmsprop, decay=0.99, eps_in_sqrt=False),
}


class State(NamedTuple):
    parameters: Arrays
    statistics: Arrays  # batch norm's running mean and variance
    optimizer_state: Any


class Model:
    def __init__(self, workload: Workload, *, inputs_first: bool = True) -> None:
        """With `inputs_first`, weights are stored as `(inputs, outputs)`, as in Flax."""
        self.workload, self.inputs_first = workload, inputs_first
        self.activation = _ACTIVATIONS.get(workload.activation) or getattr(
            jax.nn, workload.activation
        )
        self.output = _OUTPUT_ACTIVATIONS.get(workload.loss, lambda z: z)
        self.optimizer = _OPTIMIZERS[workload.optimizer](LEARNING_RATE)
        if workload.clip_norm:
            self.optimizer = optax.chain(
                optax.clip_by_global_norm(workload.clip_norm), self.optimizer
            )

    def create_state(self, values: Mapping[str, np.ndarray]) -> State:
        """Return the initial state for `values`, which are keyed like `Network.parameters`."""
        arrays = {name: value.copy() for name, value in self.convert_layout(values).items()}
        statistic_names = [name for name in arrays if name.endswith((".mean", ".variance"))]
        statistics = {name: arrays.pop(name) for name in statistic_names}
        # Every optimizer here starts from zeros. Creating them with NumPy avoids a compilation.
        shapes = jax.eval_shape(self.optimizer.init, arrays)
        optimizer_state = jax.tree.map(lambda spec: np.zeros(spec.shape, spec.dtype), shapes)
        return jax.device_put(State(arrays, statistics, optimizer_state))

    def convert_layout(self, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Convert weights between hadamard's layout and this model's, in either direction."""
        return {
            name: np.asarray(value).T if self.inputs_first else np.asarray(value)
            for name, value in values.items()
        }

    def predict(self, parameters: Arrays, x: jax.Array) -> jax.Array:
        return self.output(self.forward(parameters, x)[0])

    def compute_loss(self, parameters: Arrays, x: jax.Array, y: jax.Array) -> jax.Array:
        return self.compute_mean_loss(self.forward(parameters, x)[0], y)

    def compute_mean_loss(
        self, z: jax.Array, y: jax.Array, weights: jax.Array | None = None
    ) -> jax.Array:
        terms = _LOSSES[self.workload.loss](z, y)
        if weights is not None:
            terms = terms.reshape(len(z), -1) * weights[:, None]
        return terms.sum() / len(z)

    def step(
        self,
        state: State,
        x: jax.Array,
        y: jax.Array,
        weights: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> tuple[State, jax.Array]:
        def compute_batch_loss(parameters: Arrays) -> tuple[jax.Array, Arrays]:
            z, batch_statistics = self.forward(parameters, x, key)
            return self.compute_mean_loss(z, y, weights), batch_statistics

        (loss, batch_statistics), gradients = jax.value_and_grad(compute_batch_loss, has_aux=True)(
            state.parameters
        )
        updates, optimizer_state = self.optimizer.update(
            gradients, state.optimizer_state, state.parameters
        )
        statistics = optax.incremental_update(batch_statistics, state.statistics, 0.1)
        return State(
            optax.apply_updates(state.parameters, updates), statistics, optimizer_state
        ), loss

    def forward(
        self, parameters: Arrays, a: jax.Array, key: jax.Array | None = None
    ) -> tuple[jax.Array, Arrays]:
        """Return the last layer's z and the batch statistics. Always runs in training mode."""
        workload, batch_statistics, last_layer = self.workload, {}, len(self.workload.widths) - 1
        for layer_number in range(1, last_layer):
            z = self.apply_dense(parameters, layer_number, a)
            if workload.batch_norm:
                name, mean, variance = f"batch_norm{layer_number}", z.mean(axis=0), z.var(axis=0)
                batch_statistics[f"{name}.mean"] = mean
                batch_statistics[f"{name}.variance"] = variance * (len(z) / (len(z) - 1))
                scale = parameters[f"{name}.scale"] * jax.lax.rsqrt(variance + 1e-5)
                z = (z - mean) * scale + parameters[f"{name}.shift"]
            block_output = self.activation(z)
            if workload.dropout:
                bits = jax.random.bits(jax.random.fold_in(key, layer_number), z.shape, jnp.uint32)
                keep_mask = bits >= np.uint32(workload.dropout * 2**32)
                block_output = jnp.where(keep_mask, block_output * (1 / (1 - workload.dropout)), 0)
            a = (
                a + block_output
                if workload.residual and a.shape == block_output.shape
                else block_output
            )
        return self.apply_dense(parameters, last_layer, a), batch_statistics

    def apply_dense(self, parameters: Arrays, layer_number: int, a: jax.Array) -> jax.Array:
        weight = parameters[f"dense{layer_number}.weight"]
        bias = parameters.get(f"dense{layer_number}.bias")
        weight = weight if self.inputs_first else weight.T
        if self.workload.precision == "bfloat16":
            z = (a.astype(jnp.bfloat16) @ weight.astype(jnp.bfloat16)).astype(a.dtype)
        else:
            z = a @ weight
        return z if bias is None else z + bias
