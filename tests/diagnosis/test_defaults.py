"""Regression tests of the default initialization and of the accuracy of `diagnose`."""

import numpy as np
import pytest

import hadamard as hd


def compute_two_tone_r2(**options):
    t = np.linspace(-1, 1, 1000)
    y = np.sin(2 * np.pi * 3 * t) + 0.5 * np.sin(2 * np.pi * 11 * t)
    net = hd.Network([1, 64, 64, 1], activation="sine", seed=0, **options)
    net.fit(t[::2], y[::2], epochs=100)
    return 1 - np.mean((net.predict(t[1::2])[:, 0] - y[1::2]) ** 2) / y[1::2].var()


def test_sine_network_fits_two_tones_with_default_init_but_not_xavier():
    assert compute_two_tone_r2() > 0.99
    assert compute_two_tone_r2(init="xavier") < 0.2


@pytest.mark.slow
def test_diagnose_distinguishes_failing_from_healthy_networks():
    pytest.importorskip("sklearn")
    from bench.diagnosis_score import count_outcomes, generate_cases, load_tuning_tasks

    # A regression check. The score in docs/diagnosis.md uses another seed and more networks.
    counts = count_outcomes(generate_cases(load_tuning_tasks(), seed=2), 15)
    assert min(counts["flagged"], counts["improved"], counts["unflagged"]) >= 14
