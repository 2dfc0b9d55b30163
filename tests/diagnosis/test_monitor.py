"""The learning speeds, reports and findings that `fit(monitor=True)` records."""

import numpy as np
import pytest

import hadamard as hd


def get_kinds(history):
    return [finding.kind for finding in history.findings]


@pytest.mark.parametrize("options", [{}, {"batch_norm": True, "dropout": 0.2}])
def test_monitored_training_is_bit_identical_and_matches_diagnose(network_factory, blobs, options):
    x, y = blobs[0][:96], blobs[1][:96]
    monitored_net, reference_net = (
        network_factory([12, 8, 4], loss="cross_entropy", **options) for _ in range(2)
    )
    history = monitored_net.fit(x, y, epochs=3, batch_size=32, monitor=True)
    assert history.loss == reference_net.fit(x, y, epochs=3, batch_size=32).loss
    for name, array in reference_net.parameters.items():
        np.testing.assert_array_equal(monitored_net.parameters[name], array)

    assert history.findings == []
    assert [report.step for report in history.reports] == [0, 9]
    assert [len(series) for series in history.learning_speeds.values()] == [3, 3]
    for actual, expected in zip(
        history.reports[-1].layers, reference_net.diagnose(x, y).layers, strict=True
    ):
        assert actual.gradient_norm == pytest.approx(expected.gradient_norm, rel=1e-4)
        assert actual.learning_speed == pytest.approx(expected.learning_speed, rel=1e-4)
        assert actual.dead == expected.dead


def test_diagnostics_are_empty_without_monitor(create_classifier, blobs):
    history = create_classifier([12, 4]).fit(*blobs, epochs=1)
    assert (history.findings, history.reports, history.learning_speeds) == ([], [], {})


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_learning_speeds_use_mean_loss(create_classifier, blobs, reduction):
    net = create_classifier([12, 8, 4])
    expected = [layer.learning_speed for layer in net.diagnose(*blobs).layers]
    history = net.fit(*blobs, epochs=1, batch_size=None, reduction=reduction, monitor=True)
    assert [speed for (speed,) in history.learning_speeds.values()] == pytest.approx(expected, 1e-4)


def test_long_run_has_intermediate_reports(create_classifier, blobs):
    x, y = np.tile(blobs[0], (50, 1)), np.tile(blobs[1], 50)
    history = create_classifier([12, 64, 4]).fit(x, y, epochs=3, batch_size=1000, monitor=True)
    assert [report.step for report in history.reports] == [0, 30, 60, 90]


@pytest.mark.parametrize("batch_size", [1, 8, 599, None])
def test_batch_noise_is_not_a_finding(create_classifier, blobs, batch_size):
    net = create_classifier([12, 16, 4], dropout=0.3)
    epochs = min(2 * (batch_size or 30), 60)
    for _ in range(2):  # the second run starts from a low loss
        history = net.fit(
            *blobs, epochs=epochs, batch_size=batch_size, optimizer=hd.SGD(0.05), monitor=True
        )
        assert get_kinds(history) == []


def test_outliers_and_large_sample_weights_are_not_a_finding(create_classifier, blobs):
    x = blobs[0]
    y, weights = x[:, 0].copy(), np.ones(len(x))
    y[7], weights[11] = 300, 500
    net = create_classifier([12, 16, 1], loss="quadratic", standardize=False)
    history = net.fit(x, y, epochs=20, batch_size=32, sample_weight=weights, monitor=True)
    assert get_kinds(history) == []


def test_gradient_ascent_is_not_a_finding(create_classifier, blobs):
    optimizer = hd.SGD(0.05, maximize=True)
    history = create_classifier([12, 4]).fit(*blobs, epochs=10, optimizer=optimizer, monitor=True)
    assert history.loss[-1] > 3 * history.loss[0]
    assert get_kinds(history) == []


@pytest.mark.parametrize("clip_norm", [None, 5.0])
def test_high_learning_rate_is_unstable(create_classifier, blobs, clip_norm):
    net = create_classifier([12, 16, 16, 4], activation="tanh")
    history = net.fit(*blobs, optimizer=hd.SGD(20.0), clip_norm=clip_norm, monitor=True)
    finding = history.findings[0]
    assert finding.kind == "unstable"
    assert "`optimizer=hd.SGD(0.1)`" in finding.remedy
    assert ("clip_norm" in finding.remedy) == (clip_norm is None)


def test_spike_followed_by_new_findings_is_unstable(create_classifier, blobs):
    history = create_classifier([12, *[16] * 5, 4]).fit(
        *blobs, optimizer=hd.Adam(0.3), monitor=True
    )
    assert get_kinds(history)[:2] == ["unstable", "dead"]


def test_late_loss_jump_is_reported_with_its_step(create_classifier, blobs):
    optimizer = hd.SGD(lambda step: 300.0 if step == 50 else 0.1)
    net = create_classifier([12, 16, 4], activation="tanh")
    history = net.fit(*blobs, epochs=20, optimizer=optimizer, monitor=True)
    assert history.findings[0].message.endswith("step 52.")


def test_divergence_error_history_contains_findings(network_factory, blobs):
    x = blobs[0]
    net = network_factory([12, 8, 1], standardize=False)
    with pytest.raises(hd.DivergenceError) as exception_info:
        net.fit(x * 1000, x[:, 0], optimizer=hd.SGD(0.1), monitor=True)
    history = exception_info.value.history
    assert get_kinds(history)[:2] == ["unstable", "non_finite"]
    assert "`standardize=True`" in history.findings[0].remedy


def test_findings_describe_final_parameters(create_classifier, blobs):
    def fit_with_monitor(optimizer):
        net = create_classifier([12, *[16] * 5, 4], activation="sigmoid")
        return net.fit(*blobs, epochs=25, batch_size=64, optimizer=optimizer, monitor=True)

    assert get_kinds(fit_with_monitor(hd.SGD(0.1))) == ["vanishing"]
    recovered_history = fit_with_monitor(hd.Adam(0.02))
    assert (get_kinds(recovered_history.reports[0]), get_kinds(recovered_history)) == (
        ["vanishing"],
        [],
    )


def test_last_report_describes_best_epoch_after_early_stopping(create_classifier, blobs):
    x, y = blobs
    net = create_classifier([12, 16, 4])
    history = net.fit(x, y, epochs=9, validation=(x, (y + 1) % 4), patience=2, monitor=True)
    assert history.reports[-1].step == net.steps < 5 * len(history.loss)


def test_fit_many_reports_findings_per_network(create_classifier, blobs):
    nets = [create_classifier([12, 16, 4], activation="tanh") for _ in range(2)]
    stable_history, unstable_history = hd.fit_many(
        nets, *blobs, optimizers=[hd.SGD(0.1), hd.SGD(100.0)], monitor=True
    )
    assert (get_kinds(stable_history), get_kinds(unstable_history)[:1]) == ([], ["unstable"])
