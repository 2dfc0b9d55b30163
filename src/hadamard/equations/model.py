"""A network as pure functions: its output, its loss and the gradient of the loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

from hadamard.equations.activations import AnyActivation, Identity
from hadamard.equations.layer import INFERENCE, Forward, Layer, Mode, is_user_defined
from hadamard.equations.layer_sequences import apply_layers, iter_layers
from hadamard.equations.layers import Activate, Dense, Standardize, select_dense_layers
from hadamard.equations.losses import AnyLoss, encode_one_hot
from hadamard.equations.penalties import Penalty
from hadamard.program import EMPTY, Array, Arrays, Namespace, Shape

OUTPUT = "output"  # the layer name of the output activation
INPUT_SCALING, TARGET_SCALING = "input_scaling", "target_scaling"


class BackpropResult(NamedTuple):
    """The result of one forward and backward pass over a batch."""

    loss: Array
    gradients: Arrays  # of the loss, by parameter key
    outputs: Arrays  # by layer name
    output_gradients: Arrays  # the gradient with respect to each layer's output
    statistics: Arrays
    # For a loss with several terms: the sum of each one's weighted losses, and the gradients with
    # respect to the derivatives of a layer's output, by the layer's name.
    term_losses: Arrays = EMPTY
    list_derivative_gradients: Callable[[str], list[Array]] = lambda name: []


@dataclass(frozen=True)
class Model:
    """A network's architecture and loss. Parameter values are passed to each method."""

    layers: tuple[Layer, ...]  # named, and without the output activation
    output: AnyActivation
    loss: AnyLoss
    penalty: Penalty
    inputs: int
    outputs: int
    target_scaling: Standardize | None = None
    # The trainable scalars of constraints. Each key is also the layer name by which it is frozen.
    scalar_keys: tuple[str, ...] = ()

    @cached_property
    def all_layers(self) -> tuple[Layer, ...]:
        layers = tuple(iter_layers(self.layers))
        return (*layers, self.target_scaling) if self.target_scaling else layers

    @cached_property
    def input_scaling(self) -> Standardize | None:
        first_layer = self.layers[0]
        return cast(Standardize, first_layer) if first_layer.name == INPUT_SCALING else None

    @cached_property
    def configured_layers(self) -> tuple[Layer, ...]:
        """`layers`, without the input scaling that `standardize` adds."""
        return self.layers[1:] if self.input_scaling else self.layers

    @cached_property
    def unscaled_input_count(self) -> int:
        """The number of leading inputs, such as indices, that `standardize` leaves unchanged."""
        return self.configured_layers[0].count_unscaled_inputs()

    @property
    def can_scale_targets(self) -> bool:
        """Whether `standardize` applies to the targets."""
        is_regression = isinstance(self.output, Identity) and not self.loss.is_user_defined
        return is_regression or bool(self.loss.output_units)

    @cached_property
    def output_units(self) -> tuple[str, ...]:
        """The unit of each block of the outputs, which has one column for each target."""
        return tuple(self.loss.output_units) or ("location",)

    @cached_property
    def target_count(self) -> int:
        return self.outputs // len(self.output_units)

    @cached_property
    def loss_parameter_keys(self) -> dict[str, str]:
        """The key in the state of each of the loss's parameters, by name."""
        return {name: f"loss.{name}" for name in self.loss.parameters}

    def get_loss_parameters(self, values: Arrays) -> Arrays:
        return {name: values[key] for name, key in self.loss_parameter_keys.items()}

    @cached_property
    def dense_layers(self) -> tuple[Dense, ...]:
        return select_dense_layers(self.all_layers)

    @cached_property
    def random_layers(self) -> tuple[Layer, ...]:
        """The layers that receive a random key at each training step."""
        return tuple(layer for layer in self.all_layers if layer.uses_random_key)

    @cached_property
    def penalized_keys(self) -> tuple[str, ...]:
        return tuple(layer.key("weight") for layer in self.dense_layers)

    @cached_property
    def layer_shapes(self) -> dict[str, Shape]:
        """The shape of each layer's parameters and statistics, by key, in layer order."""
        shapes = {}
        for layer in self.all_layers:
            shapes.update(layer.parameter_shapes())
            shapes.update(layer.statistic_shapes())
        return shapes

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """`layer_shapes`, and then the scalars of constraints and of the loss."""
        scalar_keys = (*self.scalar_keys, *self.loss_parameter_keys.values())
        return self.layer_shapes | dict.fromkeys(scalar_keys, ())

    @cached_property
    def trained_keys(self) -> tuple[str, ...]:
        """The keys of the arrays that a training step may change, other than the loss's."""
        scaling_prefixes = f"{INPUT_SCALING}.", f"{TARGET_SCALING}."
        keys = (key for key in self.layer_shapes if not key.startswith(scaling_prefixes))
        return (*keys, *self.scalar_keys)

    @cached_property
    def multiply_add_count(self) -> int:
        """The multiply-adds in one row's forward pass, plus an estimate for elementwise work."""
        return sum((layer.inputs + 32) * (layer.outputs + 16) for layer in self.dense_layers)

    @property
    def weight_field(self) -> str | None:
        """`Program.weight_field` for the loss and its gradient, in inference mode."""
        return None if any(map(is_user_defined, self.all_layers)) else "weights"

    def get_trainable_parameters(self, frozen: frozenset[str] = frozenset()) -> dict[str, str]:
        """Return a map from parameter key to layer name, for the layers not in `frozen`."""
        layer_names = {}
        for layer in self.all_layers:
            if layer.name not in frozen:
                layer_names.update(dict.fromkeys(layer.parameter_shapes(), layer.name))
        return layer_names | {key: key for key in self.scalar_keys if key not in frozen}

    def select_trainable_layers(self, frozen: frozenset[str]) -> list[Layer]:
        """Return the layers that have parameters and are not in `frozen`."""
        layers = (layer for layer in self.all_layers if layer.name not in frozen)
        return [layer for layer in layers if layer.parameter_shapes()]

    def count_parameters(self, frozen: frozenset[str] = frozenset()) -> int:
        return sum(math.prod(self.shapes[key]) for key in self.get_trainable_parameters(frozen))

    def find_activation_after(self, layer: Layer) -> Activate | None:
        """Return the next activation layer after `layer`, or None if a dense layer comes first."""
        return self._next_activations[layer.name]

    @cached_property
    def _next_activations(self) -> dict[str, Activate | None]:
        dense_names = {layer.name for layer in self.dense_layers}
        next_activations = {}
        next_activation: Activate | None = Activate(self.output, name=OUTPUT)
        for layer in reversed(self.all_layers):
            next_activations[layer.name] = next_activation
            if layer.get_activation():
                next_activation = cast(Activate, layer)
            elif layer.name in dense_names:
                next_activation = None
        return next_activations

    def forward(self, xp: Namespace, values: Arrays, x: Array) -> Forward:
        """Run inference. The output is in the original units of the targets."""
        hidden = apply_layers(xp, self.layers, values, x, INFERENCE)
        head = self.apply_output(xp, values, hidden.output)
        return Forward(
            head.output,
            lambda gradient: hidden.backward(head.backward(gradient).input_gradient),
            outputs={**hidden.outputs, **head.outputs},
        )

    def apply_output(self, xp: Namespace, values: Arrays, z: Array) -> Forward:
        """Apply the output activation, and convert the result to the units of the targets."""
        result = apply_layers(xp, [Activate(self.output, name=OUTPUT)], values, z, INFERENCE)
        if self.target_scaling is None:
            return result
        unscaled = self.target_scaling.apply_inverse(xp, values, result.output, self.output_units)
        return result._replace(
            output=unscaled.output,
            backward=lambda gradient: result.backward(unscaled.backward(gradient).input_gradient),
        )

    def compute_row_losses(self, xp: Namespace, values: Arrays, batch: Arrays) -> Array:
        """Return each row's loss Cₓ in inference mode, times its weight if `batch` has weights."""
        z = apply_layers(xp, self.layers, values, batch["x"], INFERENCE).output
        return self.compute_output_losses(xp, values, batch, z)

    def compute_output_losses(
        self, xp: Namespace, values: Arrays, batch: Arrays, z: Array
    ) -> Array:
        """Return the weighted losses of the targets, given the last layer's output `z`."""
        y = self.compute_targets(xp, values, batch, z)
        a, parameters = self.output.forward(xp, z), self.get_loss_parameters(values)
        row_losses = self.loss.compute_row_losses(xp, z, a, y, parameters)
        return row_losses * batch["weights"] if "weights" in batch else row_losses

    def compute_constant_losses(
        self, xp: Namespace, values: Arrays, batch: Arrays, z: Array
    ) -> Array:
        """Return each row's loss for a network whose last layer outputs the constant `z`."""
        return self.compute_output_losses(xp, values, batch, z)

    def backpropagate(
        self,
        xp: Namespace,
        values: Arrays,
        batch: Arrays,
        reduction_scale: Array,
        mode: Mode = INFERENCE,
    ) -> BackpropResult:
        """Compute `reduction_scale` · Σₓ Cₓ and its gradient. A scale of 1/m gives the mean."""
        hidden = apply_layers(xp, self.layers, values, batch["x"], mode)
        z = hidden.output
        a = self.output.forward(xp, z)
        y = self.compute_targets(xp, values, batch, z)
        parameters = self.get_loss_parameters(values)
        row_losses = self.loss.compute_row_losses(xp, z, a, y, parameters)
        delta = self.loss.compute_delta(xp, self.output, z, a, y, parameters)  # BP1
        if "weights" in batch:
            row_losses = row_losses * batch["weights"]
            delta = delta * batch["weights"][:, None]
        _, gradients, output_gradients = hidden.backward(delta * reduction_scale)  # BP2 to BP4
        outputs = {**hidden.outputs, OUTPUT: a}
        loss = xp.sum(row_losses) * reduction_scale
        return BackpropResult(loss, gradients, outputs, output_gradients, hidden.statistics)

    def compute_penalty(self, xp: Namespace, values: Arrays) -> Array:
        if not self.penalty:
            return 0.0
        return sum(self.penalty.compute_loss(xp, values[key]) for key in self.penalized_keys)

    def add_penalty_gradients(
        self, xp: Namespace, values: Arrays, gradients: Arrays
    ) -> dict[str, Array]:
        """Return `gradients` plus the gradients of the L1 and L2 penalties."""
        total_gradients = dict(gradients)
        for key, gradient in gradients.items():
            if key in self.penalized_keys:
                total_gradients[key] = self.penalty.add_to_gradient(xp, gradient, values[key])
        return total_gradients

    def compute_targets(self, xp: Namespace, values: Arrays, batch: Arrays, z: Array) -> Array:
        """Return the targets for the loss: one-hot for labels, or scaled by `target_scaling`."""
        if "labels" in batch:
            return encode_one_hot(xp, batch["labels"], z)
        if self.target_scaling:
            return self.target_scaling.forward(xp, values, batch["y"], INFERENCE).output
        return batch["y"]
