"""The plain JAX and NumPy equivalent of each call in `hadamard_calls`.

Each takes and returns NumPy arrays, as hadamard does. None validates its input.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bench.implementations.jax_model import Arrays, Model, State
from bench.implementations.with_jax import Trainer, configure_jax, create_tuned_trainer
from bench.timing import Call
from bench.workloads import (
    Workload,
    generate_data,
    generate_data_frame,
    generate_parameters,
    generate_sample_weights,
    split_blocks,
)


def prepare_call(
    name: str, workload: Workload, epochs: int, directory: Path, search_mode: str
) -> Call:
    configure_jax(workload, "cpu")
    call = getattr(CallFactory(workload, epochs, directory, search_mode), f"prepare_{name}")()
    call()
    return call


def _compute_accuracy(model: Model, parameters: Arrays, x: jax.Array, y: jax.Array) -> jax.Array:
    return (model.forward(parameters, x)[0].argmax(1) == y).mean()


def _track_average(decay: float) -> optax.GradientTransformation:
    """Keep a moving average of the parameters in the optimizer's state."""

    def update_average(
        updates: Arrays, average: Arrays, parameters: Arrays
    ) -> tuple[Arrays, Arrays]:
        new_parameters = optax.apply_updates(parameters, updates)
        return updates, optax.incremental_update(new_parameters, average, 1 - decay)

    return optax.GradientTransformation(lambda parameters: parameters, update_average)


class CallFactory:
    def __init__(
        self, workload: Workload, epochs: int, directory: Path, search_mode: str = "none"
    ) -> None:
        self.search_mode = search_mode
        self.workload, self.epochs, self.path = workload, epochs, directory / "state.npz"
        self.model, (self.x, self.y) = Model(workload), generate_data(workload)
        self.state = self.model.create_state(generate_parameters(workload))

    def prepare_classify(self) -> Call:
        return self._prepare_jitted(
            lambda parameters, x: self.model.forward(parameters, x)[0].argmax(1), self.x
        )

    def prepare_cost(self) -> Call:
        return self._prepare_jitted(self.model.compute_loss, self.x, self.y)

    def prepare_gradients(self) -> Call:
        return self._prepare_jitted(jax.grad(self.model.compute_loss), self.x, self.y)

    def prepare_per_sample_gradients(self) -> Call:
        per_sample_gradient = jax.vmap(jax.grad(self.model.compute_loss), in_axes=(None, 0, 0))
        return self._prepare_jitted(per_sample_gradient, self.x[:, None], self.y[:, None])

    def prepare_directional_derivative(self) -> Call:
        def compute_derivative(
            parameters: Arrays, x: jax.Array, y: jax.Array, direction: Arrays
        ) -> jax.Array:
            _, derivative = jax.jvp(
                lambda point: self.model.compute_loss(point, x, y), (parameters,), (direction,)
            )
            return derivative / optax.tree.norm(direction)

        return self._prepare_jitted(
            compute_derivative, self.x, self.y, jax.device_get(self.state.parameters)
        )

    def prepare_backpropagate(self) -> Call:
        return self._prepare_jitted(self._compute_layer_values, self.x, self.y)

    def prepare_jacobian(self) -> Call:
        row_jacobian = jax.jacrev(
            lambda parameters, row: self.model.predict(parameters, row[None])[0], argnums=1
        )
        return self._prepare_jitted(jax.vmap(row_jacobian, in_axes=(None, 0)), self.x)

    def prepare_diagnose(self) -> Call:
        """Compute only each layer's gradient norm, learning speed and dead units."""

        def compute_statistics(
            parameters: Arrays, x: jax.Array, y: jax.Array
        ) -> list[tuple[jax.Array, ...]]:
            statistics, layer_input = [], x
            for _, a, delta in self._compute_layer_values(parameters, x, y):
                learning_speed = jnp.linalg.norm(delta.mean(axis=0))
                norm = jnp.hypot(jnp.linalg.norm(layer_input.T @ delta) / len(x), learning_speed)
                statistics.append((norm, learning_speed, (a == 0).all(axis=0).mean()))
                layer_input = a
            return statistics

        return self._prepare_jitted(compute_statistics, self.x, self.y)

    def prepare_pretrain(self) -> Call:
        """Train each hidden layer as an autoencoder on the outputs of the previous layer."""
        encode = jax.jit(
            lambda model, parameters, a: model.activation(model.apply_dense(parameters, 1, a)),
            static_argnums=0,
        )
        trainers = []
        for input_width, hidden_width in pairwise(self.workload.widths[:-1]):
            workload = self.workload._replace(
                widths=(input_width, hidden_width, input_width), loss="quadratic"
            )
            trainers.append(
                create_tuned_trainer(
                    workload, jax.device_put(generate_data(workload)), self.search_mode
                )
            )

        def call() -> None:
            a = jax.device_put(self.x)
            for trainer in trainers:
                trainer.arrays = a, a
                trainer.fit(self.epochs)
                if trainer is not trainers[-1]:
                    a = encode(trainer.model, trainer.state.parameters, a)

        return call

    def prepare_save(self) -> Call:
        return lambda: np.savez(self.path, *jax.device_get(jax.tree.leaves(self.state)))

    def prepare_load(self) -> Call:
        self.prepare_save()()
        structure = jax.tree.structure(self.state)

        def call() -> Any:
            with np.load(self.path) as file:
                leaves = jax.device_put(list(file.values()))
            return jax.block_until_ready(jax.tree.unflatten(structure, leaves))

        return call

    def prepare_fit_with_validation(self) -> Call:
        trainer = create_tuned_trainer(
            self.workload, jax.device_put((self.x, self.y)), self.search_mode
        )
        validation_data = jax.device_put(
            (self.x[: self.workload.row_count // 5], self.y[: self.workload.row_count // 5])
        )
        compute_loss = jax.jit(trainer.model.compute_loss)

        def call() -> Any:
            losses = []
            for _ in range(self.epochs):
                training_loss = trainer.run_epoch(trainer.rng.permutation(self.workload.row_count))
                losses.append(
                    (training_loss, compute_loss(trainer.state.parameters, *validation_data))
                )
            return jax.device_get(losses)

        return call

    def prepare_fit_with_weights(self) -> Call:
        trainer = create_tuned_trainer(
            self.workload,
            jax.device_put((self.x, self.y, generate_sample_weights(self.workload))),
            self.search_mode,
        )
        return lambda: trainer.fit(self.epochs)

    def prepare_fit_on_a_frame(self) -> Call:
        trainer = create_tuned_trainer(
            self.workload, jax.device_put((self.x, self.y)), self.search_mode
        )
        frame = generate_data_frame(self.workload)

        def call() -> list[float]:
            trainer.arrays = jax.device_put((frame.to_numpy(self.workload.dtype), self.y))
            return trainer.fit(self.epochs)

        return call

    def prepare_fit_on_blocks(self) -> Call:
        blocks = split_blocks(self.x, self.y)
        workload = self.workload._replace(row_count=len(blocks[0][0]))
        trainer = create_tuned_trainer(workload, jax.device_put(blocks[0]), self.search_mode)

        def call() -> Any:
            for block in blocks * self.epochs:
                trainer.arrays = jax.device_put(block)
                loss = trainer.run_epoch(trainer.rng.permutation(workload.row_count))
            return float(loss)

        return call

    def prepare_fit_with_metrics(self) -> Call:
        trainer = self._create_trainer()
        compute_accuracy = jax.jit(partial(_compute_accuracy, trainer.model))

        def call() -> Any:
            accuracies = []
            for _ in range(self.epochs):
                trainer.run_epoch(trainer.rng.permutation(self.workload.row_count))
                accuracies.append(compute_accuracy(trainer.state.parameters, *trainer.arrays))
            return jax.device_get(accuracies)

        return call

    def prepare_fit_with_checkpoint(self) -> Call:
        """Save only at the end, with no checksum of the data and no atomic replacement."""
        trainer = self._create_trainer()

        def call() -> None:
            trainer.fit(self.epochs)
            np.savez(self.path, *jax.device_get(jax.tree.leaves(trainer.state)))

        return call

    def prepare_fit_with_ema(self) -> Call:
        trainer = Trainer(
            self.workload, jax.device_put((self.x, self.y)), self._create_trainer().variant
        )
        trainer.model.optimizer = optax.chain(trainer.model.optimizer, _track_average(0.999))
        trainer.state = trainer.model.create_state(generate_parameters(self.workload))
        return lambda: trainer.fit(self.epochs)

    def prepare_step_with_loss_parameters(self) -> Call:
        workload = self.workload._replace(widths=(*self.workload.widths[:-1], 1))
        model = Model(workload)
        self.state = model.create_state(generate_parameters(workload))

        def compute_loss(parameters: Arrays, x: jax.Array, y: jax.Array, level: float) -> jax.Array:
            error = y - model.forward(parameters, x)[0]
            return jnp.maximum(level * error, (level - 1) * error).mean()

        def step(state: State, *arguments: Any) -> State:
            return self._apply_gradients(
                state, jax.grad(compute_loss)(state.parameters, *arguments)
            )

        return self._prepare_update(step, self.x, self.x[:, :1], 0.9)

    def prepare_evaluate(self) -> Call:
        return self._prepare_jitted(partial(_compute_accuracy, self.model), self.x, self.y)

    def prepare_vjp(self) -> Call:
        output_gradient = np.asarray(self.model.predict(self.state.parameters, self.x))
        return self._prepare_jitted(
            lambda parameters, x, gradient: jax.vjp(self.model.predict, parameters, x)[1](gradient),
            self.x,
            output_gradient,
        )

    def prepare_as_function(self) -> Call:
        return self._prepare_jitted(self.model.predict, self.x)

    def prepare_apply_gradients(self) -> Call:
        return self._prepare_update(self._apply_gradients, self.prepare_gradients()())

    def prepare_update_from(self) -> Call:
        def blend_parameters(state: State, source: Arrays) -> State:
            return state._replace(
                parameters=optax.incremental_update(source, state.parameters, 0.01)
            )

        source, self.state = (
            jax.tree.map(jnp.copy, self.state.parameters),
            self.state._replace(optimizer_state=()),
        )
        return self._prepare_update(blend_parameters, source)

    def prepare_copy(self) -> Call:
        return lambda: jax.block_until_ready(jax.tree.map(jnp.copy, self.state.parameters))

    def prepare_slice_layers(self) -> Call:
        arrays = [array for key, array in self.state.parameters.items() if "dense1" not in key]
        return lambda: jax.block_until_ready(list(map(jnp.copy, arrays)))

    def _create_trainer(self) -> Trainer:
        return create_tuned_trainer(
            self.workload, jax.device_put((self.x, self.y)), self.search_mode
        )

    def _apply_gradients(self, state: State, gradients: Arrays) -> State:
        updates, optimizer_state = self.model.optimizer.update(gradients, state.optimizer_state)
        return State(optax.apply_updates(state.parameters, updates), {}, optimizer_state)

    def _prepare_update(self, function: Callable[..., State], *arguments: Any) -> Call:
        compiled = jax.jit(function, donate_argnums=0)

        def call() -> None:
            self.state = jax.block_until_ready(compiled(self.state, *arguments))

        return call

    def _prepare_jitted(self, function: Callable[..., Any], *arguments: Any) -> Call:
        compiled = jax.jit(function)
        return lambda: jax.tree.map(np.asarray, compiled(self.state.parameters, *arguments))

    def _compute_layer_values(
        self, parameters: Arrays, x: jax.Array, y: jax.Array
    ) -> list[tuple[jax.Array, ...]]:
        """Return each layer's z, a and δ. δ is the gradient with respect to a zero added to z."""

        def compute_total_loss(
            zeros: list[jax.Array],
        ) -> tuple[jax.Array, list[tuple[jax.Array, ...]]]:
            a, layers = x, []
            for layer_number, zero in enumerate(zeros, start=1):
                z = self.model.apply_dense(parameters, layer_number, a) + zero
                a = self.model.activation(z) if layer_number < len(zeros) else self.model.output(z)
                layers.append((z, a))
            return self.model.compute_mean_loss(z, y) * len(x), layers

        zeros = [jnp.zeros((len(x), width), x.dtype) for width in self.workload.widths[1:]]
        deltas, layers = jax.grad(compute_total_loss, has_aux=True)(zeros)
        return [(*layer, delta) for layer, delta in zip(layers, deltas, strict=True)]
