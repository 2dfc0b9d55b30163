"""Embeddings of many categories, calendar cycles of dates, and long tails."""

import functools

import numpy as np
import pytest

from hadamard.sklearn import NetworkRegressor, TablePreparation

pd = pytest.importorskip("pandas")

create_regressor = functools.partial(NetworkRegressor, (32,), jit=False, random_state=0)


def create_shop_table():
    rng = np.random.default_rng(0)
    shop_indices, size = rng.integers(0, 300, 5000), rng.normal(size=5000)
    frame = pd.DataFrame({"size": size, "shop": [f"shop {index}" for index in shop_indices]})
    return frame, rng.normal(size=300)[shop_indices] + 0.3 * size


@pytest.mark.slow
def test_many_categories_are_embedded():
    frame, y = create_shop_table()
    model = create_regressor(max_iter=8).fit(frame[:4000], y[:4000])
    assert model.score(frame[4000:], y[4000:]) > 0.95
    assert model.preparation_.get_feature_names_out()[:2].tolist() == ["shop_index", "size"]
    unseen_row = pd.DataFrame({"size": [0.0], "shop": ["new"]})
    assert model.predict(unseen_row)[0] == pytest.approx(y.mean(), abs=0.3)


def test_embedding_survives_a_refit_of_other_columns():
    frame, y = create_shop_table()
    model = create_regressor(max_iter=3, n_estimators=2).fit(frame, y)
    expected, feature_count = model.predict(frame), len(model.coefs_[0])
    batch = pd.DataFrame({"size": [np.nan, 1.0], "shop": ["new", "shop 1"]})
    model.set_params(learning_rate_init=1e-9).partial_fit(batch, [0.0, 0.0])
    assert len(model.coefs_[0]) == feature_count + 1
    np.testing.assert_allclose(model.predict(frame), expected, atol=0.02)


def test_calendar_effects_continue_after_the_training_range():
    seconds = np.random.default_rng(0).integers(0, 3 * 365 * 86_400, 2000)
    dates = pd.Timestamp("2021-01-01") + pd.to_timedelta(seconds, "s")
    y = (dates.day_of_week >= 5) + np.sin(dates.day_of_year / 58) + np.cos(dates.hour / 3.8)
    frame, is_training = pd.DataFrame({"date": dates}), dates < "2023-09-01"
    model = create_regressor(max_iter=20).fit(frame[is_training], y[is_training])
    assert model.score(frame[~is_training], y[~is_training]) > 0.9


@pytest.mark.parametrize(
    ("frequency", "expected"),
    [
        ("s", set()),
        ("h", {"time_of_day", "day_of_week"}),
        ("D", {"day_of_week", "day_of_year"}),
    ],
)
def test_only_cycles_that_the_training_rows_cover_are_encoded(frequency, expected):
    frame = pd.DataFrame({"t": pd.date_range("2021-01-01", periods=800, freq=frequency)})
    names = TablePreparation().fit(frame).get_feature_names_out()
    assert {name[2:-5] for name in names if name.endswith("_sin1")} == expected


def test_linear_feature_is_proportional_to_a_long_tail():
    column = np.random.default_rng(0).lognormal(size=(500, 1))
    features = TablePreparation(linear_tails=True).fit_transform(column)
    np.testing.assert_allclose(features[:, -1:], (column - column.mean()) / column.std(), atol=1e-5)
