"""Parsing of text cells, and matching of categories and columns."""

import datetime
import re

import numpy as np
import pytest

from hadamard.sklearn import NetworkRegressor, TablePreparation

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")

AMOUNTS = np.random.default_rng(1).integers(-40, 40, 300) * 62.25
DATES = pd.Timestamp("2019-06-01") + pd.to_timedelta(np.arange(300) % 90, "D")


def fit_column(cells):
    return TablePreparation().fit(pd.DataFrame({"value": cells}))


def transform_column(preparation, cells):
    return preparation.transform(pd.DataFrame({"value": cells}))


def assert_same_features(cells, expected_cells):
    preparation, reference = fit_column(cells), fit_column(expected_cells)
    expected = transform_column(reference, expected_cells)
    np.testing.assert_array_equal(transform_column(preparation, cells), expected)
    np.testing.assert_array_equal(transform_column(preparation, expected_cells), expected)
    np.testing.assert_array_equal(transform_column(reference, cells), expected)


@pytest.mark.parametrize("marker", [" ? ", "#N/A", "#VALUE!", "#REF!", "NULL", "None", "--", "NaN"])
def test_marker_among_numbers_is_missing(marker):
    expected = [np.nan, *AMOUNTS[1:]]
    assert_same_features([marker, *map(str, AMOUNTS[1:])], expected)
    assert_same_features([marker, *AMOUNTS[1:]], expected)


@pytest.mark.parametrize("template", ["€{}", "{} €", "£{:,.2f}", "{} %", " {:e} ", "{:,.2f}"])
def test_formatted_numbers_are_parsed(template):
    assert_same_features([template.format(amount) for amount in AMOUNTS], AMOUNTS)


def test_negative_amounts_are_parsed_in_low_cardinality_column():
    assert_same_features(["-$5", "($1,200)", "$3", "$3"], [-5, -1200, 3, 3])


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%Y/%m/%d", "%Y-%m-%dT02:00:00+02:00"])
def test_iso_dates_are_parsed(date_format):
    assert_same_features(["#N/A", *DATES.strftime(date_format)[1:]], [pd.NaT, *DATES[1:]])


def test_marker_among_typed_dates_is_missing():
    dates = [datetime.date(2020, 1, day) for day in range(1, 9)]
    assert_same_features(["?", *dates], [None, *dates])


@pytest.mark.parametrize(
    ("cells", "cell", "advice"),
    [
        (["7", "2,25"], "2,25", "decimal="),
        (["1,234", "980"], "1,234", "thousands="),
        (["1.234,5", "8"], "1.234,5", "decimal="),
        (["05/06/2021", "07/08/2021"], "05/06/2021", "to_datetime"),
        (["2021-01-02", "1.2.2021"], "1.2.2021", "to_datetime"),
        (["$5", "€6"], "€6", "one unit"),
        (["5%", "0.06"], "0.06", "one unit"),
        ([*map(str, range(50)), "ask Bob"], "ask Bob", "categorical dtype"),
        ([*DATES.strftime("%Y-%m-%d"), "2021-02-30"], "2021-02-30", "missing value"),
    ],
)
def test_ambiguous_cell_error_names_column_cell_and_conversion(cells, cell, advice):
    with pytest.raises(ValueError, match=f"'value'.*{re.escape(cell)}.*{advice}"):
        fit_column(cells)


@pytest.mark.parametrize(
    ("training_cells", "cells", "message"),
    [
        (["$1", "$2"], ["€1"], r"unit was '\$'"),
        ([1, 2], ["2020-01-01"], "must contain numbers"),
        (["2020-01-01", "2020-01-02"], [20200101], "must contain dates"),
        (["mW", "MW"] * 10, ["mw"], "could be the category"),
    ],
)
def test_ambiguous_cell_at_prediction_is_an_error(training_cells, cells, message):
    with pytest.raises(ValueError, match=message):
        transform_column(fit_column(training_cells), cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "12", "300"],
        pd.Categorical(["1", "2", "3"]),
        pd.Categorical(["1,5", "2,5", "3,5"]),
        ["2", "4", "5+"],
        ["NA", "EU", None],
        ["12345678901234567891", "12345678901234567892", "12345678901234567893"],
    ],
)
def test_codes_are_encoded_as_categories(cells):
    features = transform_column(fit_column(cells), cells)
    assert sorted(features.tolist()) == [[0, 0, 1], [0, 1, 0], [1, 0, 0]]


def test_category_matching_ignores_whitespace_and_case():
    preparation = fit_column(["New York"] * 200 + ["new york "] * 2 + ["Köln"] * 50 + [None])
    assert len(preparation.get_feature_names_out()) == 3
    np.testing.assert_array_equal(
        transform_column(preparation, ["NEW\xa0YORK", "\tKÖLN ", "#N/A", "-"]),
        transform_column(preparation, ["New York", "Köln", None, None]),
    )


def test_two_frequent_variants_are_separate_categories():
    features = transform_column(fit_column(["mW", "MW"] * 10), ["MW ", " mW"])
    np.testing.assert_array_equal(features, np.eye(2))


@pytest.mark.parametrize("prepare", [True, False])
@pytest.mark.parametrize(
    "labels",
    [[0, 1, 2], [30, 10, 20], ["a", 1, 2.5], pd.MultiIndex.from_arrays([list("aab"), list("xyx")])],
    ids=["numbered", "integers", "mixed", "multi_index"],
)
def test_columns_match_by_label(labels, prepare):
    x = np.random.default_rng(2).normal(size=(60, 3))
    frame = pd.DataFrame(x, columns=labels)
    model = NetworkRegressor(max_iter=2, jit=False, prepare=prepare).fit(frame, x[:, 0])
    np.testing.assert_array_equal(model.predict(frame.iloc[:, [2, 0, 1]]), model.predict(x))
    with pytest.raises(ValueError, match=r"labels of X.*Missing"):
        model.predict(frame.iloc[:, :2])


@pytest.mark.parametrize("prepare", [True, False])
def test_pyarrow_columns_match_by_label(prepare):
    pa = pytest.importorskip("pyarrow")
    table = pa.table({"a": AMOUNTS / 1000, "b": np.arange(300.0) / 300})
    model = NetworkRegressor(max_iter=2, jit=False, prepare=prepare, early_stopping=True)
    expected = model.fit(table, table["a"]).predict(table)
    np.testing.assert_array_equal(model.predict(table.select(["b", "a"])), expected)


def test_target_columns_match_by_label():
    x = AMOUNTS[:, None]
    y = pd.DataFrame({"a": AMOUNTS, "b": -AMOUNTS})
    model = NetworkRegressor((32,), max_iter=30, jit=False, random_state=0).fit(x, y)
    assert model.partial_fit(x, y[["b", "a"]]).score(x, y[["b", "a"]]) == model.score(x, y) > 0.9


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
def test_large_offset_preserves_precision(frame_class):
    milliseconds = np.arange(500)
    x, y = frame_class({"time": 1_700_000_000_000 + milliseconds}), np.cos(milliseconds / 80)
    assert NetworkRegressor(random_state=0).fit(x, y + 1e12).score(x, y + 1e12) > 0.95
