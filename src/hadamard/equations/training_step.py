"""One training step: backpropagation, penalties, gradient clipping and the optimizer's update."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from hadamard.equations.clipping import clip_by_norm, clip_by_value
from hadamard.equations.configurable import replace_fields
from hadamard.equations.layer import Mode
from hadamard.equations.model import BackpropResult, Model
from hadamard.equations.moving_average import AVERAGE_FRACTION, blend_arrays, get_raw_key
from hadamard.equations.optimizer import Optimizer
from hadamard.program import Array, Arrays, Namespace, Outputs

# Returns additional totals for each step. It is part of the compilation cache key, so observers
# that compute the same totals must compare equal.
type Observer = Callable[[Namespace, Model, BackpropResult], Arrays]

GLOBAL_STATE_OWNER = "optimizer"  # in place of a parameter name, in `get_state_key`


def get_state_key(parameter_name: str, state_name: str) -> str:
    """Return the key of one of a parameter's optimizer arrays in the training state."""
    return f"{parameter_name}:{state_name}"


def get_gradient_key(parameter_name: str) -> str:
    """Return the key of a parameter's gradient in the state that `GradientStep` reads."""
    return f"gradient:{parameter_name}"


def get_coefficient_key(group_index: int, coefficient_name: str) -> str:
    """Return the key of one of a parameter group's optimizer coefficients in the scalars."""
    return f"group{group_index}.{coefficient_name}"


@dataclass(frozen=True)
class TrainingStep:
    """The function of the program that trains `model` on one batch."""

    model: Model
    optimizer: Optimizer  # `lr` is ignored: the coefficients in `scalars` include it
    frozen: frozenset[str]
    # The names of the trainable layers, grouped by update count. Each group has separate
    # coefficients, so a layer that was unfrozen later gets the right bias correction.
    parameter_groups: tuple[tuple[str, ...], ...]
    is_mean_reduction: bool = True
    observer: Observer | None = None
    # Distinguishes user-defined optimizers that compare equal but read different variable values.
    optimizer_fingerprint: Hashable = None

    @property
    def weight_field(self) -> str | None:
        """See `Program.weight_field`. Batch statistics and an observer ignore the weights."""
        layers = (layer for layer in self.model.all_layers if layer.name not in self.frozen)
        if self.observer or any(layer.uses_batch_statistics for layer in layers):
            return None
        return self.model.weight_field

    def __call__(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        if AVERAGE_FRACTION not in scalars:
            return self._train(xp, state, batch, scalars)
        raw_arrays = {key: state[get_raw_key(key)] for key in self.model.trained_keys}
        outputs = self._train(xp, {**state, **raw_arrays}, batch, scalars)
        updates = dict(outputs.state)
        for key in filter(updates.__contains__, raw_arrays):
            updates[get_raw_key(key)] = updates[key]
            updates[key] = blend_arrays(xp, state[key], updates[key], scalars[AVERAGE_FRACTION])
        return outputs._replace(state=updates)

    def _train(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        model = self.model
        loss_parameters = {
            key: xp.where(scalars[f"{key}.is_set"] > 0, scalars[key], state[key])
            for key in model.loss_parameter_keys.values()
        }
        state = {**state, **loss_parameters}
        reduction_scale = 1 / scalars["rows"] if self.is_mean_reduction else 1.0
        mode = Mode(True, self.frozen, scalars)
        backprop = model.backpropagate(xp, state, batch, reduction_scale, mode)
        # A trainable scalar has no gradient, and no update, in a loss without its constraint.
        names = filter(backprop.gradients.__contains__, model.get_trainable_parameters(self.frozen))
        gradients = {name: backprop.gradients[name] for name in names}
        gradients = model.add_penalty_gradients(xp, state, gradients)
        updates = self._compute_updates(xp, state, gradients, scalars)

        totals = {"loss": backprop.loss, **backprop.term_losses}
        if model.penalty:
            totals["penalty"] = model.compute_penalty(xp, state)
        if self.observer:
            totals.update(self.observer(xp, model, backprop))
        return Outputs(state={**backprop.statistics, **updates, **loss_parameters}, totals=totals)

    def _compute_updates(
        self, xp: Namespace, state: Arrays, gradients: Arrays, scalars: Arrays
    ) -> dict[str, Array]:
        """Return the new parameters and the new optimizer state."""
        model, optimizer = self.model, self.optimizer
        layer_by_parameter = model.get_trainable_parameters(self.frozen)
        if "clip_value" in scalars:
            gradients = clip_by_value(xp, gradients, scalars["clip_value"])
        if "clip_norm" in scalars:
            gradients = clip_by_norm(xp, gradients, scalars["clip_norm"])

        coefficient_names = optimizer.compute_coefficients(0.0, 1)
        coefficients_by_layer: dict[str, Arrays] = {}
        for group_index, layer_names in enumerate(self.parameter_groups):
            for layer_name in layer_names:
                coefficients_by_layer[layer_name] = {
                    name: scalars[get_coefficient_key(group_index, name)]
                    for name in coefficient_names
                }

        updates = {}
        for name, gradient in gradients.items():
            optimizer_state: Arrays = {
                state_name: state[get_state_key(name, state_name)]
                for state_name in optimizer.get_state_shapes(model.shapes[name])
            }
            coefficients = coefficients_by_layer[layer_by_parameter[name]]
            update_rule = optimizer
            if name in model.scalar_keys:  # weight decay would bias its estimate
                update_rule = replace_fields(optimizer, weight_decay=0.0)
            updates[name], next_state = update_rule.apply_update(
                xp, state[name], gradient, optimizer_state, coefficients
            )
            for state_name, value in next_state.items():
                if value is not optimizer_state[state_name]:  # an unchanged array is not copied
                    updates[get_state_key(name, state_name)] = value
        return updates


class GradientStep(TrainingStep):
    """The optimizer's update for gradients that are in the state. It ignores the batch."""

    def _train(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        names = self.model.get_trainable_parameters(self.frozen)
        gradients = {name: state[get_gradient_key(name)] for name in names}
        return Outputs(state=self._compute_updates(xp, state, gradients, scalars))


@dataclass(frozen=True)
class StateRefresh:
    """The `Transform` that applies `optimizer.refresh_state` to the state of some parameters."""

    optimizer: Optimizer
    parameter_names: tuple[str, ...]

    def __call__(self, xp: Namespace, arrays: Arrays) -> Arrays:
        changes = {}
        for name in self.parameter_names:
            state_names = self.optimizer.get_state_shapes(arrays[name].shape)
            keys = {state_name: get_state_key(name, state_name) for state_name in state_names}
            state = {state_name: arrays[key] for state_name, key in keys.items()}
            for state_name, array in self.optimizer.refresh_state(xp, state).items():
                changes[keys[state_name]] = array
        return changes
