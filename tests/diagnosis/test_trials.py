"""`diagnose(optimizer=...)`, `Report.apply` and `find_learning_rate`."""

import pickle

import numpy as np
import pytest

import hadamard as hd
from hadamard.diagnosis.search import MAX_STEP_COUNT

X = np.random.default_rng(0).normal(size=(400, 4))
LABELS = (X[:, 0] * X[:, 1] > 0).astype(int)
VALUES = X[:, 0] - X[:, 1]


def list_kinds(findings):
    return [finding.kind for finding in findings]


def create_linear_network(**options):
    return hd.Network([4, 1], seed=0, **options)


def test_deep_sigmoid_network_is_cured_and_stays_unchanged():
    net = hd.Network([4, *[16] * 6, 2], activation="sigmoid", loss="cross_entropy", seed=0)
    state = pickle.dumps(net)
    report = net.diagnose(X, LABELS, optimizer=hd.SGD(0.1), batch_size=32)
    assert "vanishing" in list_kinds(report.findings)
    assert report.remedies[0].loss < 0.5 * report.unchanged.loss
    assert report.remedies[0].change in report.findings[0].remedy
    assert "unchanged" in str(report)

    cured, options = report.apply()
    assert cured.steps == 0
    cured.fit(X, LABELS, epochs=50, **options)
    assert np.mean(cured.classify(X) == LABELS) > 0.9
    assert report.apply()[0].steps == 0
    assert pickle.dumps(net) == state


@pytest.mark.slow
def test_low_learning_rate_is_found_on_each_backend(network_factory):
    report = network_factory([4, 1]).diagnose(X, VALUES, optimizer=hd.Adam(1e-7), batch_size=16)
    assert list_kinds(report.findings) == ["learning_rate_too_low"]
    assert report.apply()[1]["optimizer"].lr > 1e-4


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (hd.SGD(8.0), ["learning_rate_too_high"]),
        (hd.SGD(hd.Cosine(1e-7)), ["learning_rate_too_low"]),
        (hd.SGD(0.05), []),
        (hd.LBFGS(), []),
    ],
    ids=str,
)
def test_findings_depend_on_the_optimizer(optimizer, expected):
    report = create_linear_network().diagnose(X, VALUES, optimizer=optimizer)
    assert list_kinds(report.findings) == expected
    net, options = report.apply()
    assert net.fit(X, VALUES, epochs=300, **options).loss[-1] < 0.01


def test_finding_that_costs_nothing_is_not_confirmed():
    net = hd.Network([4, 16, 2], loss="cross_entropy", standardize=False, seed=0)
    x, labels = 300 * X, (X[:, 0] > 0).astype(int)
    assert list_kinds(net.diagnose(x, labels).findings) == ["exploding"]
    report = net.diagnose(x, labels, optimizer=hd.Adam(0.003))
    assert not report.findings
    assert list_kinds(report.unconfirmed) == ["exploding"]


def test_targets_that_are_noise_give_no_finding():
    noise = np.random.default_rng(1).normal(size=len(X))
    assert not hd.Network([4, 16, 1], seed=0).diagnose(X, noise, optimizer=hd.Adam()).findings


def test_trial_is_repeatable_and_bounded(capsys):
    x = np.tile(X, (500, 1))
    first, second = (
        create_linear_network().diagnose(x, x[:, 0], optimizer=hd.SGD(1e-9), progress=True)
        for _ in range(2)
    )
    assert first.remedies == second.remedies
    step_count = sum(trial.steps[-1] for trial in (first.unchanged, *first.remedies))
    assert step_count <= MAX_STEP_COUNT <= 10_000
    assert "100%" in capsys.readouterr().err


def test_combinations_never_have_two_normalizations():
    net = hd.Network([4, 8, 1], activation="elu", seed=0)
    noise = np.random.default_rng(1).normal(size=len(X))
    changes = [each.change for each in net.diagnose(X, noise, optimizer=hd.SGD(0.01)).remedies]
    assert any("layer_norm=True` and" in change for change in changes)
    assert not any("layer_norm" in change and "batch_norm" in change for change in changes)


def test_trial_includes_constraints():
    constraint = hd.Constraint(lambda xp, x, u: u.derivative(0) - 3, X)
    report = create_linear_network().diagnose(optimizer=hd.SGD(1e-8), constraints=[constraint])
    assert list_kinds(report.findings) == ["learning_rate_too_low"]


def test_trial_accepts_sparse_rows_and_unknown_widths():
    x = pytest.importorskip("scipy.sparse").csr_array(np.maximum(X, 0))
    net = hd.Network(seed=0, jit=False)
    assert net.find_learning_rate(x, VALUES, rates=[1e-8, 1e-3], batch_size=8).lr == 1e-3


def test_apply_requires_a_trial():
    with pytest.raises(ValueError, match="optimizer="):
        create_linear_network(jit=False).diagnose(X, VALUES).apply()


def test_find_learning_rate(network_factory):
    net = network_factory([4, 1])
    sweep = net.find_learning_rate(X, VALUES, hd.SGD(1, momentum=0.5), rates=[30, 1e-5, 0.1])
    assert (sweep.lr, sweep.optimizer) == (0.1, hd.SGD(0.1, momentum=0.5))
    assert sweep.rates == [1e-5, 0.1, 30]
    assert sweep.losses[1] < 1e-6 < sweep.losses[0] < sweep.losses[2] == np.inf
    assert net.steps == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"optimizer": "adam"}, TypeError, "optimizer must be"),
        ({"optimizer": hd.LBFGS}, ValueError, "have a learning rate"),
        ({"rates": []}, ValueError, "rates must be"),
        ({"optimizer": hd.SGD, "rates": [50]}, hd.DivergenceError, "every learning rate"),
    ],
)
def test_find_learning_rate_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        create_linear_network(jit=False).find_learning_rate(X, VALUES, **arguments)


def test_plots_show_the_trial_and_the_sweep():
    pytest.importorskip("matplotlib")
    net = create_linear_network()
    report = net.diagnose(X, VALUES, optimizer=hd.SGD(1e-7))
    curves = report.plot().axes[-1].get_lines()
    assert list(curves[0].get_ydata()) == report.unchanged.losses
    assert list(curves[1].get_ydata()) == report.remedies[0].losses
    sweep = net.find_learning_rate(X, VALUES)
    assert list(sweep.plot().axes[0].get_lines()[0].get_xdata()) == sweep.rates
