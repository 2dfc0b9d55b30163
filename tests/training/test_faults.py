"""Divergence and KeyboardInterrupt."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import hadamard as hd
from tests.helpers import (
    assert_same_parameters,
    collect_state,
    flatten_parameters,
    generate_regression_data,
)


def diverging_schedule(step):
    return 0.01 if step < 6 else 1e38


def test_divergence_restores_a_trainable_snapshot(network_factory):
    x, y = generate_regression_data()
    net, reference = network_factory([3, 1]), network_factory([3, 1])
    with pytest.raises(hd.DivergenceError, match=r"at step 8 in epoch 3.*after 6 steps") as raised:
        net.fit(x, y, batch_size=16, optimizer=hd.SGD(diverging_schedule))
    expected_losses = reference.fit(x, y, epochs=2, batch_size=16, optimizer=hd.SGD(0.01)).loss
    assert raised.value.history.loss == expected_losses
    assert_same_parameters(net, reference)
    assert net.fit(x, y, batch_size=16, optimizer=hd.SGD(0.1)).loss[-1] < expected_losses[-1]


def test_a_step_that_diverges_changes_nothing(network_factory):
    x, y = generate_regression_data()
    net = network_factory([3, 1])
    net.step(x, y)
    before = collect_state(net)
    for _ in range(3):  # a backend may double-buffer the state
        with pytest.raises(hd.DivergenceError, match="optimizer's state"):
            net.step(x * 1e12, y)  # the square of the gradient overflows, and no weight does
        assert collect_state(net) == before


def test_divergence_with_early_stopping_restores_best_epoch():
    x, y = generate_regression_data()
    net = hd.Network([3, 1], seed=0, jit=False)
    with pytest.raises(hd.DivergenceError) as raised:
        net.fit(
            x, y, batch_size=16, optimizer=hd.SGD(diverging_schedule), validation=(x, y), patience=5
        )
    assert "restored to its best epoch, number 2" in str(raised.value)
    assert net.cost(x, y) == min(raised.value.history.validation_loss)


def test_divergence_before_first_update_does_not_suggest_lower_lr():
    x, y = generate_regression_data()
    with pytest.raises(hd.DivergenceError, match=r"before any update.*standardize=True") as raised:
        hd.Network([3, 1], standardize=False, jit=False).fit(x * 1e30, y)
    assert "learning rate" not in str(raised.value)


def fit_until_interrupted(net, x, y, signal_delay, **options):
    """Send SIGINT `signal_delay` seconds after the first step. Return the history and latency."""
    signal_times = []

    def send_interrupt():
        while not net.steps:
            time.sleep(0.001)
        time.sleep(signal_delay)
        signal_times.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    # A background process may have inherited an ignored SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sender = threading.Thread(target=send_interrupt, daemon=True)
    try:
        sender.start()
        with pytest.raises(KeyboardInterrupt) as raised:
            net.fit(x, y, epochs=10**9, **options)
        latency = time.perf_counter() - signal_times[0]
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    sender.join()
    return raised.value.history, latency


def test_interrupt_stops_at_a_step_boundary(network_factory):
    x, y = generate_regression_data(48)
    net, reference = network_factory([3, 1]), network_factory([3, 1])
    options = {"batch_size": 16, "shuffle": False}
    history, _ = fit_until_interrupted(net, x, y, 0.002, **options)
    epochs, steps = divmod(net.steps, 3)
    assert reference.fit(x, y, epochs=epochs, **options).loss[: len(history.loss)] == history.loss
    if steps:
        reference.fit(x[: 16 * steps], y[: 16 * steps], epochs=1, **options)
    assert_same_parameters(net, reference)
    assert net.fit(x, y, epochs=1, **options).loss == reference.fit(x, y, epochs=1, **options).loss


@pytest.mark.slow
@pytest.mark.parametrize(
    ("widths", "batch_size"), [([3, 2, 1], 1), ([3, 64, 64, 1], 32), ([3, 1024, 1024, 1], 256)]
)
@pytest.mark.parametrize("jit", [True, False])
def test_interrupt_stops_a_long_epoch_within_a_second(widths, batch_size, jit):
    x, y = generate_regression_data(10_000_000)
    net = hd.Network(widths, seed=0, jit=jit)
    history, latency = fit_until_interrupted(net, x, y, 0.1, batch_size=batch_size)
    print(f"stopped after {latency:.3f} s")
    assert latency < 1
    assert not history.loss
    assert np.isfinite(flatten_parameters(net)).all()
