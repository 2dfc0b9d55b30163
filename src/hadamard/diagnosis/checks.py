"""Compares a measurement's statistics with thresholds. Each failed check becomes a finding.

The thresholds were set on the `tuning` networks of bench/diagnosis_score.py.
"""

import math
from typing import NamedTuple

from hadamard.diagnosis.probe import Measurement

# Thresholds on 1 − R².
_LEARNING_UNEXPLAINED_VARIANCE = 0.5  # below this, the network is learning
_PLATEAU_UNEXPLAINED_VARIANCE = 0.95  # below this, a small gradient may indicate a minimum

# Limits on the ratio of the first trainable layer's δ to the last layer's.
_MIN_DELTA_RATIO = 4e-3
_MIN_SHALLOW_DELTA_RATIO = 4e-4  # across at most two layers, the cause is small weights, which grow
_MAX_DELTA_RATIO = 50.0

_MIN_GRADIENT_NORM = 4e-3  # of the first trainable layer
_MAX_GRADIENT_NORM = 100.0  # of any trainable layer

_MIN_INPUT_RMS, _MAX_INPUT_RMS = 0.01, 100.0
_MIN_BATCH_NORM_INPUT_RMS = 1e-4  # batch norm rescales small inputs until its eps dominates

_MAX_SATURATED_FRACTION = 0.6
_MAX_DEAD_FRACTION = 0.65
_RELAXED_MAX_FRACTION = 0.9  # replaces the two limits above where they give false positives
_MIN_RELIABLE_ROW_COUNT = 32  # with fewer rows, many units are inactive on every row by chance


class FailedCheck(NamedTuple):
    kind: str
    layer: str | None
    message: str


def format_number(value: float) -> str:
    """Format `value` with two significant digits, as in 4200 and not 4.2e+03."""
    rounded_value = float(f"{value:.2g}")
    return f"{rounded_value:g}"


def is_learning(measurement: Measurement) -> bool:
    return measurement.unexplained_variance < _LEARNING_UNEXPLAINED_VARIANCE


def run_checks(measurement: Measurement) -> list[FailedCheck]:
    """Return at most one failed check of each kind, with causes before their effects."""
    if failed_check := _check_finite(measurement):
        return [failed_check]
    if is_learning(measurement):
        # Successful training also saturates units and enlarges gradients, so skip those checks.
        checks = [_check_dead]
    else:
        checks = [_check_saturated, _check_dead, _check_exploding, _check_vanishing]
    failed_checks = []
    for check in checks:
        if failed_check := check(measurement):
            failed_checks.append(failed_check)
    return failed_checks or _check_plateau(measurement)


def _check_finite(measurement: Measurement) -> FailedCheck | None:
    for index, max_abs_z in enumerate(measurement.max_abs_z):
        if not math.isfinite(max_abs_z):
            name = measurement.get_layer_name(index)
            message = f"The forward pass first produces NaN or infinity at {name}."
            return FailedCheck("non_finite", name, message)
    if not math.isfinite(measurement.loss):
        name = measurement.get_layer_name(-1)
        return FailedCheck("non_finite", name, f"The loss is {measurement.loss}.")
    for index in reversed(measurement.trainable_indices):
        if not math.isfinite(measurement.gradient_norm[index]):
            name = measurement.get_layer_name(index)
            message = f"The backward pass first produces NaN or infinity at {name}."
            return FailedCheck("non_finite", name, message)
    return None


def _check_saturated(measurement: Measurement) -> FailedCheck | None:
    model = measurement.spec.model
    # Inside a residual block the limit is relaxed, because the skip connection carries gradient.
    limits = [
        _MAX_SATURATED_FRACTION if dense in model.layers else _RELAXED_MAX_FRACTION
        for dense in model.dense_layers
    ]
    description = "activations are saturated: their derivative is near 0, which blocks the gradient"
    return _check_fractions(measurement, "saturated", measurement.saturated, limits, description)


def _check_dead(measurement: Measurement) -> FailedCheck | None:
    is_relaxed = is_learning(measurement) or measurement.row_count < _MIN_RELIABLE_ROW_COUNT
    limit = _RELAXED_MAX_FRACTION if is_relaxed else _MAX_DEAD_FRACTION
    limits = [limit] * len(measurement.dead)
    description = "units are dead: they are inactive on every row, so they receive no gradient"
    return _check_fractions(measurement, "dead", measurement.dead, limits, description)


def _check_fractions(
    measurement: Measurement,
    kind: str,
    fractions: list[float],
    limits: list[float],
    description: str,
) -> FailedCheck | None:
    """Fail at the first layer whose fraction exceeds its limit, and list the later ones."""
    failed_indices = [index for index, fraction in enumerate(fractions) if fraction > limits[index]]
    if not failed_indices:
        return None
    name, *later_names = map(measurement.get_layer_name, failed_indices)
    message = f"{fractions[failed_indices[0]]:.0%} of {name}'s {description}."
    if later_names:
        message += f" Also affected: {', '.join(later_names)}."
    return FailedCheck(kind, name, message)


def _check_exploding(measurement: Measurement) -> FailedCheck | None:
    if not measurement.trainable_indices:
        return None
    first_index = measurement.trainable_indices[0]
    first_name, last_name = measurement.get_layer_name(first_index), measurement.get_layer_name(-1)
    first_delta, last_delta = measurement.delta_norm[first_index], measurement.delta_norm[-1]
    has_grown = first_delta > _MAX_DELTA_RATIO * last_delta > 0
    if has_grown and measurement.learning_speed[first_index] > 1:
        ratio = format_number(first_delta / last_delta)
        message = f"The gradient at {first_name} is {ratio} times the gradient at {last_name}."
        return FailedCheck("exploding", first_name, message)

    max_index = max(measurement.trainable_indices, key=measurement.gradient_norm.__getitem__)
    max_norm = measurement.gradient_norm[max_index]
    if max_norm > _MAX_GRADIENT_NORM:
        name = measurement.get_layer_name(max_index)
        message = (
            f"The gradient norm of {name} is {format_number(max_norm)}, "
            "so a typical learning rate overshoots."
        )
        return FailedCheck("exploding", name, message)

    has_large_inputs = first_index == 0 and measurement.input_rms > _MAX_INPUT_RMS
    if has_large_inputs and not _has_batch_norm(measurement):
        message = (
            f"The inputs of {first_name} are so large that a small weight update "
            "causes a large change in its output."
        )
        return FailedCheck("exploding", first_name, message)
    return None


def _check_vanishing(measurement: Measurement) -> FailedCheck | None:
    if not measurement.trainable_indices:
        return None
    first_index = measurement.trainable_indices[0]
    first_name, last_name = measurement.get_layer_name(first_index), measurement.get_layer_name(-1)
    first_delta, last_delta = measurement.delta_norm[first_index], measurement.delta_norm[-1]
    depth = len(measurement.delta_norm) - first_index
    min_ratio = _MIN_DELTA_RATIO if depth > 3 else _MIN_SHALLOW_DELTA_RATIO
    if first_delta < min_ratio * last_delta:
        ratio = first_delta / last_delta
        if ratio:
            message = (
                f"The gradient at {first_name} is only {format_number(ratio)} times "
                f"the gradient at {last_name}."
            )
        else:
            message = f"No gradient propagates from {last_name} back to {first_name}."
        return FailedCheck("vanishing", first_name, message)

    min_input_rms = _MIN_BATCH_NORM_INPUT_RMS if _has_batch_norm(measurement) else _MIN_INPUT_RMS
    if first_index == 0 and measurement.input_rms < min_input_rms:
        message = f"The inputs of {first_name} are near zero, and so is its weight gradient."
        return FailedCheck("vanishing", first_name, message)
    return None


def _check_plateau(measurement: Measurement) -> list[FailedCheck]:
    is_untrained = measurement.unexplained_variance > _PLATEAU_UNEXPLAINED_VARIANCE
    has_input_table = measurement.spec.model.unscaled_input_count  # whose entries may start near 0
    if has_input_table or not (measurement.trainable_indices and is_untrained):
        return []
    first_index = measurement.trainable_indices[0]
    name, norm = measurement.get_layer_name(first_index), measurement.gradient_norm[first_index]
    message = (
        f"The loss is on a plateau: the network has not learned, and the gradient norm of {name} "
        f"is only {format_number(norm)}."
    )
    return [FailedCheck("vanishing", name, message)] if norm < _MIN_GRADIENT_NORM else []


def _has_batch_norm(measurement: Measurement) -> bool:
    return any(layer.uses_batch_statistics for layer in measurement.spec.model.all_layers)
