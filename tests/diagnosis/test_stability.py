"""Jump detection on synthetic series of losses and gradient norms."""

from types import SimpleNamespace

import numpy as np
import pytest

from hadamard.diagnosis.stability import InstabilityDetector

INITIAL_MEASUREMENT = SimpleNamespace(loss=2.0, baseline_loss=2.0, loss_std=0.5, row_count=512)


def find_first_jump(losses, gradient_norms, batch_size, chunk_size):
    detector = InstabilityDetector(INITIAL_MEASUREMENT, batch_size, 0)
    for start in range(0, len(losses), chunk_size):
        chunk = slice(start, start + chunk_size)
        if jump := detector.detect_jump(losses[chunk], gradient_norms[chunk]):
            return jump.message
    return None


@pytest.mark.parametrize("chunk_size", [1, 2, 7, 400])
@pytest.mark.parametrize("batch_size", [16, 128])
def test_detection_is_independent_of_chunk_size(chunk_size, batch_size):
    decreasing, constant = np.geomspace(2, 0.01, 400), np.full(400, 0.1)
    assert find_first_jump(decreasing, constant, batch_size, chunk_size) is None
    step_down = np.where(np.arange(400) < 40, 2, 0.01)
    assert find_first_jump(step_down, constant, batch_size, chunk_size) is None
    increase = np.zeros(400)
    increase[200:220] = 5
    loss_message = find_first_jump(decreasing + increase, constant, batch_size, chunk_size)
    gradient_message = find_first_jump(decreasing, constant + increase, batch_size, chunk_size)
    assert loss_message.endswith("at step 201.")
    assert gradient_message.endswith("at step 201.")


def test_single_batch_spike_is_ignored():
    series = np.full(100, 0.1)
    series[50] = 1e6
    assert find_first_jump(series, series, 128, 100) is None
