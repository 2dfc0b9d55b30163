"""`evaluate`, `fit(metrics=...)` and `stop_on`."""

import functools

import numpy as np
import pytest

import hadamard as hd

scores = pytest.importorskip("sklearn.metrics")

X = np.random.default_rng(0).normal(size=(120, 3))
LABELS = np.argmax(X, axis=1)


def test_history_matches_evaluate(network_factory):
    net, evaluations = network_factory([3, 8, 3], loss="cross_entropy", dropout=0.2), []

    def record_evaluations(net, history):
        evaluations.append(
            [net.evaluate(X[rows], LABELS[rows]) for rows in (np.s_[:90], np.s_[90:])]
        )

    history = net.fit(
        X[:90],
        LABELS[:90],
        epochs=2,
        validation=(X[90:], LABELS[90:]),
        metrics=["accuracy"],
        callback=record_evaluations,
    )
    table = history.to_dict()
    assert list(table) == ["epoch", "loss", "validation_loss", "accuracy", "validation_accuracy"]
    assert table["accuracy"] == [each[0]["accuracy"] for each in evaluations]
    assert table["validation_accuracy"] == [each[1]["accuracy"] for each in evaluations]
    assert table["accuracy"][-1] == np.mean(net.classify(X[:90]) == LABELS[:90])


@pytest.mark.parametrize("y", [X[:, 0], 1.7e9 + 50 * X[:, :2], np.full(120, 0.1)], ids=np.shape)
def test_regression_metrics_match_sklearn_in_the_units_of_the_data(y):
    net = hd.Network(seed=0, jit=False)
    history = net.fit(X, y, epochs=2, metrics=["rmse", "mae", "r2"])
    predicted = net.predict(X).astype(np.float64)
    expected = {
        "rmse": scores.mean_squared_error(y, predicted) ** 0.5,
        "mae": scores.mean_absolute_error(y, predicted),
        "r2": scores.r2_score(y, predicted) if np.ptp(y) else 0,
    }
    assert net.evaluate(X, y) == pytest.approx(expected, rel=1e-5)
    assert {name: values[-1] for name, values in history.metrics.items()} == net.evaluate(X, y)


@pytest.mark.parametrize(
    ("loss", "width", "y", "classes"),
    [
        ("cross_entropy", 3, LABELS, LABELS),
        ("cross_entropy", 3, np.eye(3)[LABELS], LABELS),
        ("binary_cross_entropy", 1, LABELS == 0, LABELS == 0),
        ("binary_cross_entropy", 3, X > 0, X > 0),
    ],
)
def test_sklearn_functions_receive_classes_or_outputs(loss, width, y, classes):
    net = hd.Network([3, width], loss=loss, seed=0, jit=False)
    f1_score = functools.partial(scores.f1_score, average="macro")
    auc = functools.partial(scores.roc_auc_score, multi_class="ovr")
    metrics = [
        "accuracy",
        hd.Metric(f1_score, response="classes", greater_is_better=True),
        hd.Metric(auc, response="outputs", greater_is_better=True, name="auc"),
    ]
    predicted = net.predict(X) > 0.5 if classes.ndim == 2 else net.classify(X)
    assert net.evaluate(X, y, metrics=metrics) == {
        "accuracy": scores.accuracy_score(classes, predicted),
        "f1_score": f1_score(classes, predicted),
        "auc": auc(y, net.predict(X).squeeze()),
    }


@pytest.mark.parametrize(("greater_is_better", "best_epoch"), [(True, 1), (False, 0)])
def test_patience_follows_stop_on(greater_is_better, best_epoch):
    values, parameters = iter(np.repeat([1, 5, 3, 4, 9], 2)), []
    metric = hd.Metric(
        lambda y, a: next(values), response="outputs", greater_is_better=greater_is_better, name="m"
    )
    net = hd.Network([3, 1], seed=0, jit=False)
    history = net.fit(
        X,
        X[:, 0],
        validation=0.2,
        patience=2,
        metrics=[metric],
        stop_on="m",
        callback=lambda net, history: parameters.append(net.parameters),
    )
    assert (history.best_epoch, len(history.loss)) == (best_epoch, best_epoch + 3)
    np.testing.assert_equal(net.parameters, parameters[best_epoch])


def test_metrics_appear_in_fit_many_the_progress_bar_and_the_plot(capsys):
    pytest.importorskip("matplotlib")
    nets = [hd.Network([3, 3], loss="cross_entropy", seed=seed, jit=False) for seed in range(2)]
    options = {"validation": 0.2, "patience": 1, "stop_on": "accuracy", "progress": True}
    _, history = hd.fit_many(nets, X, LABELS, epochs=2, **options)
    assert "accuracy 0." in capsys.readouterr().err
    panel = history.plot().axes[1]
    assert list(panel.get_lines()[1].get_ydata()) == history.validation_metrics["accuracy"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["accuracy"]}, "needs classes"),
        ({"metrics": ["acuracy"]}, "Choose from accuracy"),
        ({"metrics": [np.mean]}, r"hd\.Metric\(function"),
        ({"metrics": ["mae", "mae"]}, "already in use"),
        ({"stop_on": "mae"}, "Pass patience"),
        ({"stop_on": "f1", "patience": 1, "validation": 0.1}, "stop_on must be one of"),
    ],
)
def test_invalid_metrics_raise_before_training(options, message):
    net = hd.Network([3, 1], jit=False)
    with pytest.raises((TypeError, ValueError), match=message):
        net.fit(X, X[:, 0], **options)
    assert net.steps == 0
