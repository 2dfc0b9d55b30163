"""Detects jumps in the loss and in the gradient norm between training steps.

A difficult batch or an outlier causes a spike that lasts one step, whereas a bad update also raises
the loss of the following batches. So only a sustained jump is a finding. The monitor reports a
spike only if a later report has new findings.
"""

import math

import numpy as np

from hadamard.diagnosis.checks import FailedCheck, format_number
from hadamard.diagnosis.probe import Measurement
from hadamard.program import Array

_BLOCK_ROW_COUNT = 64  # smaller batches are averaged into blocks of this many rows
_WINDOW_SIZE = 3  # a sustained jump lasts this many blocks
# A loss jump must exceed both of these.
_MIN_JUMP_BASELINE_FRACTION = 0.5  # of the loss of a constant prediction
_MIN_JUMP_STANDARD_ERRORS = 8.0  # of a block's mean loss
_MIN_GRADIENT_JUMP_RATIO = 20.0  # to the largest gradient norm in the preceding window


class InstabilityDetector:
    """A streaming detector. It receives every step in order, any number of steps per call."""

    def __init__(self, initial_measurement: Measurement, batch_size: int, first_step: int) -> None:
        self.steps_per_block = math.ceil(_BLOCK_ROW_COUNT / batch_size)
        row_count = min(self.steps_per_block * batch_size, initial_measurement.row_count)
        standard_error = initial_measurement.loss_std / math.sqrt(row_count)
        self.loss_margin = max(
            _MIN_JUMP_BASELINE_FRACTION * abs(initial_measurement.baseline_loss),
            _MIN_JUMP_STANDARD_ERRORS * standard_error,
        )
        self.best_loss = initial_measurement.loss
        self.first_spike: FailedCheck | None = None
        # The losses (row 0) and gradient norms (row 1) of the steps that the next call reuses.
        self.buffer = np.empty((2, 0))
        self.buffer_start_step = first_step

    def detect_jump(self, losses: Array, gradient_norms: Array) -> FailedCheck | None:
        """Return the first sustained jump in these steps, and update `first_spike`."""
        series = np.concatenate([self.buffer, [losses, gradient_norms]], axis=1)
        start_step, steps_per_block = self.buffer_start_step, self.steps_per_block
        block_count = series.shape[1] // steps_per_block
        consumed_block_count = max(0, block_count - 2 * _WINDOW_SIZE + 1)
        self.buffer = series[:, consumed_block_count * steps_per_block :]
        self.buffer_start_step += consumed_block_count * steps_per_block
        if block_count < _WINDOW_SIZE:
            return None

        blocks = series[:, : block_count * steps_per_block].reshape(2, block_count, steps_per_block)
        block_means = blocks.mean(axis=2)
        window_count = block_count - _WINDOW_SIZE + 1
        # shifted_means[offset][:, index] is block `offset` of the sliding window at `index`.
        shifted_means = [
            block_means[:, offset : offset + window_count] for offset in range(_WINDOW_SIZE)
        ]
        min_losses, min_norms = np.minimum.reduce(shifted_means)
        max_losses, max_norms = np.maximum.reduce(shifted_means)
        best_losses = np.minimum(np.minimum.accumulate(max_losses), self.best_loss)
        if consumed_block_count:
            self.best_loss = best_losses[consumed_block_count - 1]

        loss_limits = best_losses + self.loss_margin
        if not self.first_spike:
            block_losses = block_means[0, :window_count]
            self.first_spike = self._find_first_jump(
                "loss", best_losses, block_losses, loss_limits, start_step
            )
        loss_jump = self._find_first_jump("loss", best_losses, min_losses, loss_limits, start_step)
        if loss_jump:
            return loss_jump

        previous_norms, next_norms = max_norms[:-_WINDOW_SIZE], min_norms[_WINDOW_SIZE:]
        norm_limits = np.maximum(_MIN_GRADIENT_JUMP_RATIO * previous_norms, 1)
        next_start_step = start_step + _WINDOW_SIZE * steps_per_block
        return self._find_first_jump(
            "bias gradient norm", previous_norms, next_norms, norm_limits, next_start_step
        )

    def _find_first_jump(
        self, quantity: str, old_values: Array, new_values: Array, limits: Array, start_step: int
    ) -> FailedCheck | None:
        """Report the first block where `new_values > limits`. Block 0 follows `start_step`."""
        jump_indices = np.flatnonzero(new_values > limits)
        if not len(jump_indices):
            return None
        index = jump_indices[0]
        step = start_step + index * self.steps_per_block + 1
        old_value, new_value = format_number(old_values[index]), format_number(new_values[index])
        message = f"The {quantity} jumped from {old_value} to {new_value} at step {step}."
        return FailedCheck("unstable", None, message)
