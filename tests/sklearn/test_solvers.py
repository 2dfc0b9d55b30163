"""The solvers, schedules and fitted attributes that come from scikit-learn's MLP."""

import functools
import pickle

import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge

import hadamard as hd
from hadamard.sklearn import NetworkClassifier, NetworkRegressor

X, Y = load_iris(return_X_y=True)
create_classifier = functools.partial(NetworkClassifier, (8,), jit=False, random_state=0)
create_regressor = functools.partial(NetworkRegressor, (8,), jit=False, random_state=0)


def test_lbfgs_without_hidden_layers_equals_ridge_regression(tmp_path):
    options = {"prepare": False, "dtype": "float64", "jit": False, "tol": 1e-9}
    model = NetworkRegressor((), solver="lbfgs", alpha=30.0, batch_size=7, **options).fit(X, Y)
    np.testing.assert_allclose(model.coefs_[0][:, 0], Ridge(30.0).fit(X, Y).coef_, atol=1e-6)
    model.network_.save(tmp_path / "network.safetensors")
    loaded = hd.load(tmp_path / "network.safetensors")
    np.testing.assert_array_equal(loaded.predict(X)[:, 0], model.predict(X))
    assert not hasattr(model, "partial_fit")


def test_lbfgs_stopping_criteria():
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        assert create_classifier(solver="lbfgs", max_iter=3).fit(X, Y).n_iter_ == 3
    with pytest.warns(ConvergenceWarning, match="max_fun=6"):
        assert 0 < create_classifier(solver="lbfgs", max_fun=6).fit(X, Y).n_iter_ < 6
    coarse, fine = (create_classifier(solver="lbfgs", tol=tol).fit(X, Y) for tol in (0.05, 0.005))
    assert coarse.n_iter_ < fine.n_iter_ < 200


def test_lbfgs_that_starts_at_the_optimum_has_a_loss():
    model = create_regressor(solver="lbfgs").fit(X, np.full(len(X), 3.0))
    assert (model.n_iter_, model.loss_, model.best_loss_) == (1, 0, 0)


def test_invscaling_divides_the_rate_by_a_power_of_the_rows_seen():
    options = {"solver": "sgd", "power_t": 0.25}
    model = create_classifier(learning_rate="invscaling", max_iter=3, **options).fit(X, Y)
    streamed_model = create_classifier(learning_rate="invscaling", **options)
    reference = create_classifier(**options)
    for epoch in range(3):
        streamed_model.partial_fit(X, Y, classes=[0, 1, 2])
        reference.set_params(learning_rate_init=0.006 / (150 * epoch + 1) ** 0.25)
        reference.partial_fit(X, Y, classes=[0, 1, 2])
    assert model.loss_curve_ == streamed_model.loss_curve_ == reference.loss_curve_


def test_adaptive_divides_the_rate_at_each_plateau():
    options = {"solver": "sgd", "tol": 10.0, "n_iter_no_change": 2, "max_iter": 100}
    assert create_classifier(**options).fit(X, Y).n_iter_ == 3
    model = create_classifier(learning_rate="adaptive", **options).fit(X, Y)
    assert model.n_iter_ == 3 + 6 * 2  # six divisions by 5 take 0.006 below 1e-6
    first_gain, *_, last_gain = -np.diff(model.loss_curve_)
    assert abs(last_gain) < 1e-3 * first_gain


@pytest.mark.parametrize("learning_rate", ["auto", "constant"])
def test_large_max_iter_stops_before_overfitting(learning_rate):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 8))
    y = x[:, 0] + rng.normal(size=1000)
    model = NetworkRegressor((64,), learning_rate=learning_rate, max_iter=500, jit=False)
    model.set_params(random_state=0).fit(x[:500], y[:500])
    assert model.n_iter_ < 40
    assert model.score(x[500:], y[500:]) > 0.35


def test_infinite_patience_runs_every_epoch():
    with pytest.warns(ConvergenceWarning, match="max_iter=25"):
        model = create_regressor(max_iter=25, n_iter_no_change=np.inf).fit(X, Y[::-1] % 2)
    assert model.n_iter_ == 25


@pytest.mark.parametrize("n_estimators", [1, 4])
def test_warm_start_loop_equals_one_fit(n_estimators):
    reference = create_classifier(max_iter=6, n_estimators=n_estimators).fit(X, Y)
    model = create_classifier(max_iter=1, warm_start=True, n_estimators=n_estimators)
    for _ in range(6):
        model = pickle.loads(pickle.dumps(model.fit(X, Y)))
    assert (model.n_iter_, model.t_, model.loss_curve_) == (1, 900, reference.loss_curve_)
    np.testing.assert_array_equal(model.predict_proba(X), reference.predict_proba(X))


def test_warm_start_resumes_from_assigned_weights():
    model = create_regressor(max_iter=1, warm_start=True, n_estimators=2).fit(X, Y)
    model.intercepts_[-1] = [100.0]
    assert model.fit(X, Y).predict(X).min() > 50


def test_fitted_attributes():
    model = create_classifier(max_iter=3).fit(X, Y)
    assert (model.n_layers_, model.n_outputs_, model.out_activation_) == (3, 3, "softmax")
    assert (model.n_iter_, model.t_, model.best_loss_) == (3, 450, min(model.loss_curve_))
    assert model.validation_scores_ is model.best_validation_score_ is None
    assert create_classifier(max_iter=1).fit(X, X > 3).out_activation_ == "logistic"
    assert create_regressor(max_iter=1, loss="poisson").fit(X, Y).out_activation_ == "exp"


@pytest.mark.parametrize("create_model", [create_classifier, create_regressor])
def test_validation_scores_equal_score(create_model):
    model = create_model(max_iter=5).fit(X[::2], Y[::2], X_val=X[::2], y_val=Y[::2])
    expected = model.score(X[::2], Y[::2])
    assert model.validation_scores_[model.best_iter_] == pytest.approx(expected, abs=1e-5)
    assert (len(model.validation_scores_), model.best_loss_) == (5, None)


def test_verbose_prints_each_epoch_and_changes_nothing(capsys):
    model = create_classifier(max_iter=14, verbose=True).fit(X, Y)
    assert capsys.readouterr().out.count("Iteration") == 14
    assert model.loss_curve_ == create_classifier(max_iter=14).fit(X, Y).loss_curve_
