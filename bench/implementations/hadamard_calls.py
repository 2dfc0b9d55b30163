"""hadamard's remaining public methods. `jax_calls` has an equivalent of each, by the same name."""

from pathlib import Path

import hadamard as hd
from bench.implementations.with_hadamard import create_network, train_network
from bench.timing import Call
from bench.workloads import (
    Workload,
    generate_data,
    generate_data_frame,
    generate_parameters,
    generate_sample_weights,
    split_blocks,
)


def prepare_call(name: str, workload: Workload, backend: str, epochs: int, directory: Path) -> Call:
    call = getattr(CallFactory(workload, backend, epochs, directory), f"prepare_{name}")()
    call()
    return call


class CallFactory:
    def __init__(self, workload: Workload, backend: str, epochs: int, directory: Path) -> None:
        self.workload, self.epochs, self.path = workload, epochs, directory / "network.safetensors"
        self.net, (self.x, self.y) = create_network(workload, backend), generate_data(workload)

    def prepare_classify(self) -> Call:
        return lambda: self.net.classify(self.x)

    def prepare_cost(self) -> Call:
        return lambda: self.net.cost(self.x, self.y)

    def prepare_gradients(self) -> Call:
        return lambda: self.net.gradients(self.x, self.y)

    def prepare_per_sample_gradients(self) -> Call:
        return lambda: self.net.gradients(self.x, self.y, per_sample=True)

    def prepare_directional_derivative(self) -> Call:
        direction = generate_parameters(self.workload)
        return lambda: self.net.directional_derivative(self.x, self.y, direction)

    def prepare_backpropagate(self) -> Call:
        return lambda: self.net.backpropagate(self.x, self.y)

    def prepare_jacobian(self) -> Call:
        return lambda: self.net.jacobian(self.x)

    def prepare_diagnose(self) -> Call:
        return lambda: self.net.diagnose(self.x, self.y)

    def prepare_pretrain(self) -> Call:
        arguments = {
            "epochs": self.epochs,
            "batch_size": self.workload.batch_size,
            "progress": False,
        }
        return lambda: self.net.pretrain(self.x, **arguments)

    def prepare_save(self) -> Call:
        train_network(
            self.net, self.workload, self.x, self.y, epochs=1
        )  # creates optimizer state to save
        return lambda: self.net.save(self.path)

    def prepare_load(self) -> Call:
        self.prepare_save()()
        return lambda: hd.load(self.path, backend=self.net.backend)

    def prepare_fit_with_validation(self) -> Call:
        validation_data = (
            self.x[: self.workload.row_count // 5],
            self.y[: self.workload.row_count // 5],
        )
        return self._prepare_fit(self.x, validation=validation_data)

    def prepare_fit_with_weights(self) -> Call:
        return self._prepare_fit(self.x, sample_weight=generate_sample_weights(self.workload))

    def prepare_fit_on_a_frame(self) -> Call:
        return self._prepare_fit(generate_data_frame(self.workload))

    def prepare_fit(self) -> Call:
        return self._prepare_fit(self.x)

    def prepare_fit_on_blocks(self) -> Call:
        blocks = split_blocks(self.x, self.y)
        return lambda: train_network(self.net, self.workload, blocks, None, epochs=self.epochs)

    def prepare_fit_with_metrics(self) -> Call:
        return self._prepare_fit(self.x, metrics=["accuracy"])

    def prepare_fit_with_checkpoint(self) -> Call:
        fit = self._prepare_fit(self.x, checkpoint=self.path)
        return lambda: (self.path.unlink(missing_ok=True), fit())

    def prepare_fit_with_ema(self) -> Call:
        return self._prepare_fit(self.x, ema=0.999)

    def prepare_step_with_loss_parameters(self) -> Call:
        net = hd.Network(
            [*self.workload.widths[:-1], 1], loss=hd.Quantile(0.5), backend=self.net.backend
        )
        return lambda: net.step(self.x, self.x[:, :1], loss_parameters={"level1": 0.9})

    def prepare_evaluate(self) -> Call:
        return lambda: self.net.evaluate(self.x, self.y, metrics=["accuracy"])

    def prepare_vjp(self) -> Call:
        output_gradient = self.net.predict(self.x)
        return lambda: self.net.vjp(self.x, output_gradient)

    def prepare_as_function(self) -> Call:
        import jax

        function, parameters = jax.jit(self.net.as_function()), jax.device_put(self.net.parameters)
        return lambda: jax.device_get(function(parameters, self.x))

    def prepare_apply_gradients(self) -> Call:
        gradients = self.net.gradients(self.x, self.y)
        return lambda: self.net.apply_gradients(gradients)

    def prepare_update_from(self) -> Call:
        target = self.net.copy()
        return lambda: target.update_from(self.net, 0.01)

    def prepare_copy(self) -> Call:
        return self.net.copy

    def prepare_slice_layers(self) -> Call:
        return lambda: self.net.slice_layers("dense2")

    def _prepare_fit(self, x: object, **arguments: object) -> Call:
        return lambda: train_network(
            self.net, self.workload, x, self.y, epochs=self.epochs, **arguments
        )
