"""Preprocessing of raw tables by `TablePreparation`, alone and inside an estimator."""

import datetime
import decimal
import io

import numpy as np
import pytest
import sklearn

from hadamard.sklearn import NetworkClassifier, NetworkRegressor, TablePreparation

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")

ROW_COUNT = 400
parametrize_frame_class = pytest.mark.parametrize(
    "frame_class", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"]
)


def insert_missing_values(values, period):
    return [None if row % period == 0 else value for row, value in enumerate(values.tolist())]


def create_raw_table():
    rng = np.random.default_rng(0)
    large_values, small_values = rng.normal(1e12, 1e9, ROW_COUNT), rng.normal(0, 1e-9, ROW_COUNT)
    color, day = rng.choice(["red", "green", "blue"], ROW_COUNT), rng.integers(0, 300, ROW_COUNT)
    table = {
        "large_values": large_values,
        "small_values": insert_missing_values(small_values, 37),
        "color": insert_missing_values(color, 41),
        "flag": insert_missing_values(rng.random(ROW_COUNT) < 0.5, 7),
        "count": insert_missing_values(rng.integers(0, 5, ROW_COUNT), 5),
        "day": insert_missing_values(
            np.datetime64("2020-01-01") + day.astype("timedelta64[D]"), 53
        ),
        "constant": np.full(ROW_COUNT, 7.0),
        "empty": [None] * ROW_COUNT,
    }
    return table, (large_values - 1e12) / 1e9 + small_values * 1e9 + 2 * (
        color == "red"
    ) + day / 100


def compute_features(table, **options):
    return TablePreparation(**options).fit_transform(table)


@parametrize_frame_class
def test_regressor_fits_raw_table(frame_class):
    table, y = create_raw_table()
    x, y = frame_class(table), 1e9 + 1e-2 * y
    model = NetworkRegressor(random_state=0).fit(x[:300], y[:300])
    assert model.score(x[300:], y[300:]) > 0.9
    assert model.feature_names_in_.tolist() == list(table)


def test_all_table_representations_give_equal_features():
    table, _ = create_raw_table()
    frame = pd.DataFrame(table)
    expected = compute_features(frame)
    assert np.abs(expected).max() <= 3
    nullable = frame.astype(
        {"small_values": "Float64", "color": "string", "flag": "boolean", "count": "Int8"}
    )
    representations = [
        pl.DataFrame(table),
        pl.DataFrame(table).with_columns(pl.col("color").cast(pl.Categorical)),
        nullable,
        nullable.to_numpy(object),
        frame.astype({"color": "category"}),
        frame.astype(object),
        frame.set_axis(range(len(table)), axis=1).set_axis(range(ROW_COUNT, 0, -1)),
        frame.assign(day=pd.to_datetime(frame["day"]).dt.tz_localize("UTC")),
        frame.to_numpy(),
        frame.to_numpy().tolist(),
    ]
    preparation = TablePreparation().fit(frame)
    for representation in representations:
        np.testing.assert_array_equal(compute_features(representation), expected)
    np.testing.assert_array_equal(preparation.transform(representations[0]), expected)
    np.testing.assert_array_equal(
        preparation.transform(frame[:1]), expected[:1]
    )  # mostly missing values


def test_decimals_and_durations_are_numbers():
    expected = compute_features(np.arange(5.0)[:, None])
    for convert_number in (decimal.Decimal, lambda seconds: datetime.timedelta(seconds=seconds)):
        for frame_class in (pd.DataFrame, pl.DataFrame):
            column = [convert_number(number) for number in range(5)]
            np.testing.assert_array_equal(compute_features(frame_class({"a": column})), expected)


@parametrize_frame_class
def test_unseen_values_give_bounded_features(frame_class):
    preparation = TablePreparation().fit(
        frame_class({"a": np.arange(200.0), "b": ["x", "y"] * 100})
    )
    features = preparation.transform(
        frame_class({"a": [1e308, -1e308, None], "b": ["z", None, "x"]})
    )
    assert np.abs(features).max() <= 3
    np.testing.assert_array_equal(features[:, -2:], [[0, 0], [0, 0], [1, 0]])
    median = preparation.transform(frame_class({"a": [99.5], "b": ["x"]}))
    np.testing.assert_array_equal(features[2:], median)


def test_declared_categories_match_after_dtype_change():
    preparation = TablePreparation().fit(pd.DataFrame({"a": pd.Categorical([10, 20, 30])}))
    assert preparation.get_feature_names_out().tolist() == ["a_10", "a_20", "a_30"]
    features = preparation.transform(pd.DataFrame({"a": [20.0, np.nan]}))
    np.testing.assert_array_equal(features, [[0, 1, 0], [0, 0, 0]])


@parametrize_frame_class
def test_identifiers_and_free_text_are_dropped_with_warning(frame_class):
    row_indices = np.arange(ROW_COUNT)
    table = {
        "note": [f"the customer rang on day {row}" for row in row_indices],
        "order_id": row_indices * 7,
        "paid": row_indices * 7,  # ends in "id", but is not an identifier
        "shop_id": row_indices % 9,
    }
    with pytest.warns(
        UserWarning, match="identifiers or free text.*'note', 'order_id'"
    ) as warning_records:
        model = NetworkClassifier(learning_rate="cosine", max_iter=1, jit=False)
        model.fit(frame_class(table), row_indices % 2)
    assert [warning.filename for warning in warning_records] == [__file__]
    assert model.preparation_.ignored_columns_ == ["note", "order_id"]
    assert model.coefs_[0].shape[0] < 40
    assert model.predict(frame_class(table)).shape == (ROW_COUNT,)
    with pytest.raises(ValueError, match=r"'note'.*No other column"):
        compute_features(frame_class({"note": table["note"]}))


def test_feature_count_is_bounded():
    rng = np.random.default_rng(0)
    assert compute_features("shop " + rng.integers(0, 400, (4000, 1)).astype(str)).shape[1] == 100
    assert compute_features(rng.normal(size=(2000, 100))).shape[1] <= 100 + 512
    assert compute_features(rng.normal(size=(2000, 784))).shape[1] == 784


def test_mostly_zero_column_has_distinct_knots():
    column = np.zeros((5000, 1))
    column[:400, 0] = np.random.default_rng(0).lognormal(8, 1, 400)
    assert compute_features(column, ramps=16).shape[1] >= 16


def test_bin_features_span_piecewise_linear_functions():
    column = np.random.default_rng(0).exponential(size=(5000, 1))
    preparation = TablePreparation(dtype="float64").fit(column)
    knots = preparation.encoders_[0].knots
    y = np.interp(column[:, 0], knots, np.cos(np.arange(len(knots)) ** 2))
    design_matrix = np.column_stack([preparation.transform(column), np.ones(len(y))])
    np.testing.assert_allclose(design_matrix @ np.linalg.lstsq(design_matrix, y)[0], y, atol=1e-9)


@pytest.mark.parametrize(
    ("frame_class", "values", "error_class", "message"),
    [
        (pd.DataFrame, [1.0, np.inf], ValueError, "'a' contains infinity at row 1"),
        (pl.DataFrame, [-np.inf, 1.0], ValueError, "'a' contains infinity at row 0"),
        (pd.DataFrame, [1j, 2j], TypeError, "'a' contains complex"),
        (pd.DataFrame, [[1], [2, 3]], TypeError, "'a' contains list"),
        (pl.DataFrame, [[1], [2, 3]], TypeError, "'a' contains"),
        (pl.DataFrame, [{"b": 1}, {"b": 2}], TypeError, "'a' contains"),
        (pd.DataFrame, [], ValueError, "empty"),
    ],
)
def test_unsupported_column_error_names_column(frame_class, values, error_class, message):
    with pytest.raises(error_class, match=message):
        compute_features(frame_class({"a": values}))


def test_text_in_numeric_column_error_names_cell():
    preparation = TablePreparation().fit(pd.DataFrame({"age": [1.0, 2.0]}))
    with pytest.raises(ValueError, match=r"'age' must contain numbers.*unknown"):
        preparation.transform(pd.DataFrame({"age": ["unknown"]}))


def test_preparation_is_fitted_on_training_rows_only():
    x, y = np.arange(20.0)[:, None], np.arange(20.0)
    options = {"learning_rate": "cosine", "max_iter": 1, "jit": False, "random_state": 0}
    reference = NetworkRegressor(**options).fit(x[:10], y[:10])
    validated_model = NetworkRegressor(**options).fit(x[:10], y[:10], X_val=x[10:], y_val=y[10:])
    weighted_model = NetworkRegressor(**options).fit(x, y, sample_weight=y < 10)
    for model in (validated_model, weighted_model):
        np.testing.assert_allclose(model.predict(x), reference.predict(x), rtol=1e-6)
    names = np.array(list("abcdefghij"))[:, None]
    early_stopping_model = NetworkRegressor(early_stopping=True, validation_fraction=0.3, **options)
    is_training_row = (
        early_stopping_model.fit(names, y[:10]).preparation_.transform(names).any(axis=1)
    )
    assert is_training_row.sum() == 7
    assert early_stopping_model.target_offset_ == pytest.approx(y[:10][is_training_row].mean())


def test_prepare_false_disables_preprocessing():
    x = np.random.default_rng(0).normal(size=(50, 3))
    model = NetworkRegressor(prepare=False, max_iter=2, jit=False).fit(x, 5 + x[:, 0])
    assert model.preparation_ is None
    np.testing.assert_array_equal(model.predict(x), model.network_.predict(x)[:, 0])
    with pytest.raises(ValueError, match="NaN"):
        model.predict(x * np.nan)


def test_transform_output_config_does_not_affect_predictions():
    table, y = create_raw_table()
    model = NetworkRegressor(max_iter=1, jit=False, random_state=0)
    x = pd.DataFrame(table)
    expected = model.fit(x, y).predict(x)
    with sklearn.config_context(transform_output="pandas"):
        np.testing.assert_array_equal(model.fit(x, y).predict(x), expected)


@pytest.mark.parametrize("codes", [["01", "02"], ["1.50", "2.0"], ["TRUE", "false"]])
def test_code_matches_regardless_of_inferred_csv_dtype(codes):
    def read_csv_column(cells):
        return pd.read_csv(io.StringIO("\n".join(["code", *cells])))

    preparation = TablePreparation().fit(read_csv_column([*codes, "XX"]))
    expected = preparation.transform(read_csv_column([*codes, "XX"]))[:2]
    np.testing.assert_array_equal(preparation.transform(read_csv_column(codes)), expected)


def test_number_matching_two_codes_is_rejected():
    preparation = TablePreparation().fit(pd.DataFrame({"code": ["1", "01"]}))
    with pytest.raises(ValueError, match=r"'code'.*'01' or '1'"):
        preparation.transform(pd.DataFrame({"code": [1]}))


@pytest.mark.parametrize(
    "values",
    [
        pd.cut([0, 9], 2),
        [10**16 + 1, 10**16 + 3],
        pd.to_datetime(["2020-01-01", "2020-01-02 03:00"], format="ISO8601").as_unit("ns"),
        pd.to_timedelta([1, 2], unit="D").as_unit("ns"),
    ],
    ids=["intervals", "large integers", "dates", "durations"],
)
def test_categories_match_by_value(values):
    frame = pd.DataFrame({"a": pd.Categorical(values)})
    preparation = TablePreparation().fit(frame)
    expected = preparation.transform(frame)
    assert sorted(expected.tolist()) == [[0, 1], [1, 0]]
    for representation in (frame.reindex(range(3)), pd.DataFrame({"a": list(values)})):
        np.testing.assert_array_equal(preparation.transform(representation)[:2], expected)


def test_dates_and_durations_in_object_array_are_numeric():
    days = np.arange(5).astype("timedelta64[D]")
    frame = pd.DataFrame(
        {"duration": days, "day": np.datetime64("2020-01-01") + days, "c": ["x"] * 5}
    )
    scalars = [[day, np.datetime64("2020-01-01") + day, "x"] for day in days]
    for representation in (frame.to_numpy(), scalars):
        np.testing.assert_array_equal(compute_features(representation), compute_features(frame))


@parametrize_frame_class
def test_numeric_strings_are_parsed(frame_class):
    numbers = insert_missing_values(np.random.default_rng(0).normal(size=ROW_COUNT), 90)
    text = ["?" if number is None else repr(number) for number in numbers]
    np.testing.assert_array_equal(
        compute_features(frame_class({"a": text}), ramps=4),
        compute_features(frame_class({"a": numbers}), ramps=4),
    )


def test_numeric_strings_count_toward_total_bin_limit():
    numbers = np.random.default_rng(0).normal(size=(ROW_COUNT, 100))
    np.testing.assert_array_equal(compute_features(numbers.astype(str)), compute_features(numbers))
