"""Constant columns and targets, and predictions outside the training range."""

import functools

import numpy as np
import pytest

from hadamard.sklearn import NetworkClassifier, NetworkRegressor

pd = pytest.importorskip("pandas")

X = np.random.default_rng(3).normal(size=(400, 2))
create_regressor = functools.partial(NetworkRegressor, jit=False, random_state=0)
create_compiled_regressor = functools.partial(NetworkRegressor, random_state=0)  # for long fits


@pytest.mark.parametrize("estimator_class", [NetworkClassifier, NetworkRegressor])
@pytest.mark.parametrize(
    ("training_value", "test_value"),
    [(5.0, -80.0), (5.0, None), (None, 3.0), (None, "text"), ("on", "off"), ("?", "2020-01-01")],
)
def test_constant_column_has_no_effect(estimator_class, training_value, test_value):
    frame = pd.DataFrame({"a": X[:, 0], "b": training_value})
    model = estimator_class(max_iter=3, jit=False).fit(frame, (X[:, 0] > 0).astype(int))
    predict = getattr(model, "predict_proba", model.predict)
    np.testing.assert_array_equal(predict(frame.assign(b=test_value)), predict(frame))
    assert not model.coefs_[0][-1].any()


@pytest.mark.parametrize("options", [{}, {"residual": True}, {"batch_norm": True}])
def test_constant_column_has_no_effect_without_preparation(options):
    x = np.c_[X, np.full(400, 1e4)]
    model = create_regressor((3,), prepare=False, max_iter=3, **options).fit(x, X[:, 0])
    np.testing.assert_array_equal(model.predict(x * [1, 1, -2]), model.predict(x))


@pytest.mark.parametrize("prepare", [True, False])
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "huber", "poisson"])
def test_constant_target_is_exact(loss, prepare):
    constants = [0.0, 0.1, 3e11]
    y = np.c_[np.tile(constants, (400, 1)), np.abs(X[:, 0])]
    model = create_regressor(loss=loss, prepare=prepare, max_iter=3).fit(X, y)
    np.testing.assert_array_equal(model.predict(2 * X)[:, :3], y[:, :3])


@pytest.mark.parametrize("prepare", [True, False])
@pytest.mark.slow
def test_warm_start_learns_from_formerly_constant_column_and_target(prepare):
    model = create_regressor((128, 64), warm_start=True, prepare=prepare)
    model.fit(X * [1, 0], np.full(400, 2.0))
    assert model.fit(X, X[:, 1]).score(X, X[:, 1]) > 0.95


def test_trend_is_extrapolated_in_both_directions_for_each_group():
    days, slopes = np.tile(np.arange(600), 2), np.repeat([2.0, -1.0], 600)

    def create_frame(days, slopes):
        dates = pd.Timestamp("2022-01-01") + pd.to_timedelta(days, "D")
        return pd.DataFrame({"date": dates, "shop": np.where(slopes > 0, "up", "down")})

    model = create_compiled_regressor().fit(create_frame(days, slopes), days * slopes)
    days, slopes = np.array([900, 900, -300, -300]), np.array([2.0, -1.0, 2.0, -1.0])
    np.testing.assert_allclose(model.predict(create_frame(days, slopes)), days * slopes, atol=120)


@pytest.mark.slow
def test_trend_is_extrapolated_despite_training_outliers():
    x = np.r_[np.arange(500.0), 99999, 99999, -1e7]
    model = create_compiled_regressor().fit(x[:, None], np.r_[x[:500], 250, 250, 250])
    assert model.predict([[650]])[0] == pytest.approx(650, rel=0.1)


def test_outliers_at_prediction_stay_near_the_target_range():
    y = X @ [1, 2]
    predictions = create_compiled_regressor().fit(X, y).predict([[50, 0], [0, -999], [1e300, 1e9]])
    assert np.abs(predictions).max() < 1.5 * np.abs(y).max()


@pytest.mark.slow
def test_decreasing_poisson_trend_stays_positive():
    x = np.arange(300.0)[:, None]
    model = create_compiled_regressor(loss="poisson").fit(x, 330 - x[:, 0])
    at_boundary, extrapolated = model.predict([[299], [400]])
    assert 0 < extrapolated < at_boundary / 2


@pytest.mark.parametrize("is_exponential", [False, True])
@pytest.mark.slow
def test_forecast_from_lags_of_a_trending_series(is_exponential):
    times, noise = np.arange(1000), np.random.default_rng(0).normal(size=1000)
    series = 0.1 * times + 3 * np.sin(times / 4) + noise
    if is_exponential:
        series = np.exp(times / 330) * (1 + 0.1 * np.sin(times / 2) + 0.02 * noise)
    windows = np.lib.stride_tricks.sliding_window_view(series, 13)
    x, y = windows[:, :-1], windows[:, -1]
    assert create_compiled_regressor().fit(x[:800], y[:800]).score(x[800:], y[800:]) > 0.85
