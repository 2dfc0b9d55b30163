"""Gradient and activation statistics of a network, as pure functions of one batch."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hadamard.equations.activations import AnyActivation, Softmax
from hadamard.equations.layer import Mode
from hadamard.equations.layer_sequences import iter_layers
from hadamard.equations.layers import Dense
from hadamard.equations.model import OUTPUT, BackpropResult, Model
from hadamard.equations.sparse import SparseBatch
from hadamard.program import Array, Arrays, Namespace, Outputs

# Thresholds on |σ′|, as fractions of its maximum. A sigmoid is saturated within 0.026 of 0 or 1.
_SATURATED_DERIVATIVE_FRACTION = 0.1
_DEAD_DERIVATIVE_FRACTION = 1e-3
_SATURATED_SOFTMAX_PROBABILITY = 0.975


class ActivationProfile(NamedTuple):
    """Properties of the derivative σ′ of an elementwise activation."""

    max_derivative: float  # the largest |σ′| sampled in [-1, 1]
    saturates: bool  # σ′ ≈ 0 in both tails and σ′ ≠ 0 around z = 0: true of sigmoid, not of ReLU


def profile_activation(activation: AnyActivation) -> ActivationProfile:
    """Sample σ′ numerically, which works for user-defined and built-in activations alike."""
    z = np.array([[-0.25, 0.25, -1.0, 0.0, 1.0, -41.0, -40.0, 40.0, 41.0]])
    with np.errstate(all="ignore"):
        derivatives = activation.backward(np, z, activation.forward(np, z), np.ones_like(z))
    derivatives = np.nan_to_num(np.abs(derivatives[0]), posinf=0.0)
    max_derivative = float(derivatives[:5].max())
    has_flat_tails = derivatives[5:].max() < _SATURATED_DERIVATIVE_FRACTION * max_derivative
    is_nonzero_around_origin = derivatives[:2].min() > 0
    return ActivationProfile(max_derivative, bool(has_flat_tails and is_nonzero_around_origin))


def compute_norm(xp: Namespace, *arrays: Array) -> Array:
    """Return the L2 norm of all elements of `arrays`.

    Elements are divided by the largest magnitude first, so that their squares do not underflow.
    """
    scale = 1e-30
    for array in arrays:
        scale = xp.maximum(xp.max(xp.abs(array)), scale)
    return scale * xp.sqrt(sum(xp.sum(xp.square(array / scale)) for array in arrays))


def compute_bias_gradients(model: Model, backprop: BackpropResult) -> list[Array]:
    """Return δ, the per-row bias gradient, of each dense layer.

    Batch norm cancels the bias of the preceding layer, so the δ of its shift is used instead.
    """
    next_layers = {layer.name: next_layer for layer, next_layer in pairwise(model.all_layers)}
    gradients = []
    for layer in model.dense_layers:
        next_layer = next_layers.get(layer.name, layer)
        source = next_layer if next_layer.uses_batch_statistics else layer
        gradients.append(backprop.output_gradients[source.name])
    return gradients


def compute_squared_speeds(xp: Namespace, model: Model, backprop: BackpropResult) -> Arrays:
    """Return ‖∂C/∂bˡ‖² of each dense layer, from row sums that a training step already computes."""
    deltas = compute_bias_gradients(model, backprop)
    squared_speeds = [xp.sum(xp.square(xp.sum(delta, axis=0))) for delta in deltas]
    return {"squared_speeds": xp.stack(squared_speeds)}


@dataclass(frozen=True)
class Probe:
    """A program that runs a training step's forward and backward passes, without the update.

    Its totals are statistics. A per-layer statistic has one entry for each dense layer. Its rows
    "{layer}.activation" and "{layer}.gradient" hold one unit's value for each row.
    """

    model: Model
    frozen_names: frozenset[str]

    def __call__(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        model, row_count = self.model, scalars["rows"]
        mode = Mode(True, self.frozen_names, scalars)
        backprop = model.backpropagate(xp, state, batch, 1 / row_count, mode)
        outputs = backprop.outputs
        names = [*(layer.name for layer in iter_layers(model.layers)), OUTPUT]
        inputs = {name: outputs[previous_name] for previous_name, name in pairwise(names)}
        inputs[names[0]] = batch["x"]
        gradients = model.add_penalty_gradients(xp, state, backprop.gradients)

        layer_statistics, samples = [], {}
        deltas = compute_bias_gradients(model, backprop)
        for dense, delta in zip(model.dense_layers, deltas, strict=True):
            parameter_gradients = [gradients[name] for name in dense.parameter_shapes()]
            statistics = {
                "gradient_norm": compute_norm(xp, *parameter_gradients),
                "learning_speed": compute_norm(xp, xp.sum(delta, axis=0)),  # BP3
                # The RMS norm of one row's δ. Unlike the sum, it does not cancel near a minimum.
                "delta_norm": compute_norm(
                    xp, delta, *backprop.list_derivative_gradients(dense.name)
                )
                * xp.sqrt(row_count),
                "max_abs_z": xp.max(xp.abs(outputs[dense.name])),
                **self._compute_inactive_fractions(xp, dense, inputs, outputs, row_count),
            }
            layer_statistics.append(statistics)
            a = outputs[(model.find_activation_after(dense) or dense).name]
            samples[dense.key("activation")] = _sample_units(xp, a)
            samples[dense.key("gradient")] = _sample_units(xp, delta) * row_count
        totals = {}
        for name in layer_statistics[0]:
            totals[name] = xp.stack([statistics[name] for statistics in layer_statistics])

        # A table's entries start small, and most sparse inputs are 0, so their RMS says nothing.
        input_rms = xp.ones_like(backprop.loss)
        if not (model.unscaled_input_count or isinstance(batch["x"], SparseBatch)):
            input_rms = _compute_max_column_rms(xp, inputs[model.dense_layers[0].name])
        totals |= {
            "loss": backprop.loss,
            "input_rms": input_rms,
            **self._compute_loss_statistics(xp, state, batch, inputs[OUTPUT], backprop),
        }
        return Outputs(rows=samples, totals=totals)

    def _compute_inactive_fractions(
        self, xp: Namespace, dense: Dense, inputs: Arrays, outputs: Arrays, row_count: Array
    ) -> dict[str, Array]:
        """Return the fractions of saturated activations and of dead units after `dense`."""
        fractions = {"saturated": 0 * row_count, "dead": 0 * row_count}
        layer = self.model.find_activation_after(dense)
        if not layer or (layer.name == OUTPUT and self.model.loss.output_activation):
            return fractions  # the δ of `dense` has no factor σ′
        z, a = inputs[layer.name], outputs[layer.name]
        if isinstance(layer.activation, Softmax):
            is_saturated = xp.max(a, axis=1) > _SATURATED_SOFTMAX_PROBABILITY
            return fractions | {"saturated": xp.mean(xp.astype(is_saturated, a.dtype))}
        profile = profile_activation(layer.activation)
        derivatives = xp.abs(layer.activation.backward(xp, z, a, xp.ones_like(a)))
        if profile.saturates:
            is_saturated = derivatives < _SATURATED_DERIVATIVE_FRACTION * profile.max_derivative
            return fractions | {"saturated": xp.mean(xp.astype(is_saturated, a.dtype))}
        is_dead = xp.max(derivatives, axis=0) < _DEAD_DERIVATIVE_FRACTION * profile.max_derivative
        return fractions | {"dead": xp.mean(xp.astype(is_dead, a.dtype))}

    def _compute_loss_statistics(
        self, xp: Namespace, state: Arrays, batch: Arrays, z: Array, backprop: BackpropResult
    ) -> dict[str, Array]:
        """Return the std of the row losses, the loss of a constant prediction, and 1 − R²."""
        model, a = self.model, backprop.outputs[OUTPUT]
        constant_z = xp.zeros_like(z) + xp.mean(z, axis=0)
        baseline_loss = xp.mean(model.compute_constant_losses(xp, state, batch, constant_z))
        if backprop.term_losses:
            row_losses = model.compute_row_losses(xp, state, batch)
            unexplained_variance = backprop.loss / baseline_loss
            target_rms = xp.ones_like(baseline_loss)
        else:
            row_losses = model.compute_output_losses(xp, state, batch, z)
            y = model.compute_targets(xp, state, batch, z)
            target_rms = _compute_max_column_rms(xp, y)
            # R² is undefined if a user-defined loss takes targets of another width than the output.
            unexplained_variance = xp.full_like(baseline_loss, math.nan)
            if y.shape[1] == a.shape[1]:
                residual_sum_of_squares = xp.sum(xp.square(a - y))
                total_sum_of_squares = xp.sum(xp.square(y - xp.mean(y, axis=0)))
                unexplained_variance = residual_sum_of_squares / total_sum_of_squares
        return {
            "loss_std": xp.sqrt(xp.mean(xp.square(row_losses - xp.mean(row_losses)))),
            "baseline_loss": baseline_loss,
            "unexplained_variance": unexplained_variance,
            "target_rms": target_rms,
        }


def _sample_units(xp: Namespace, array: Array) -> Array:
    """Return column i mod width of each row i."""
    row_indices, column_indices = (xp.arange(length, dtype=array.dtype) for length in array.shape)
    is_selected = (row_indices % array.shape[1])[:, None] == column_indices
    return xp.sum(xp.where(is_selected, array, 0.0), axis=1)


def _compute_max_column_rms(xp: Namespace, array: Array) -> Array:
    """Return the largest root mean square of any column of `array`."""
    return xp.sqrt(xp.max(xp.mean(xp.square(array), axis=0)))
