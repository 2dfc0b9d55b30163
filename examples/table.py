"""Predicts one column of a CSV file from the others, including text and missing values.

    python examples/table.py                              # a synthetic table of rents
    python examples/table.py houses.csv median_house_value

It needs scikit-learn and pandas.
"""

import argparse

import numpy as np
import pandas as pd
from sklearn.inspection import permutation_importance
from sklearn.model_selection import train_test_split

from hadamard.sklearn import NetworkClassifier, NetworkRegressor


def generate_rent_table(row_count=3000):
    rng = np.random.default_rng(0)
    district_prices = {"harbor": 22, "old town": 18, "university": 14, "outskirts": 9}
    table = pd.DataFrame(
        {
            "area": rng.lognormal(4, 0.4, row_count),
            "district": rng.choice(list(district_prices), row_count),
            "built": rng.integers(1880, 2025, row_count),
            "door number": rng.integers(1, 200, row_count),
        }
    )
    age_factor = np.where(table["built"].between(1945, 1985), 0.8, 1.0)
    table["rent"] = table["area"] * table["district"].map(district_prices) * age_factor
    table["rent"] *= rng.lognormal(0, 0.05, row_count)
    table["built"] = table["built"].mask(rng.random(row_count) < 0.1)
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", help="a file with a header row")
    parser.add_argument("target", nargs="?", help="the column to predict; by default the last")
    arguments = parser.parse_args()
    table = pd.read_csv(arguments.csv) if arguments.csv else generate_rent_table()
    target_name = arguments.target or table.columns[-1]
    if target_name not in table:
        parser.error(
            f"target {target_name!r} is not a column. Choose one of {list(table.columns)}."
        )
    table = table.dropna(subset=target_name)
    target = table.pop(target_name)
    x, x_test, y, y_test = train_test_split(table, target, test_size=0.2, random_state=0)

    is_regression = target.dtype.kind in "iuf" and target.nunique() > 2
    if is_regression:
        model, metric_name = NetworkRegressor(random_state=0), "R²"
    else:
        model, metric_name = NetworkClassifier(random_state=0), "Accuracy"
    model.fit(x, y)
    print(f"{metric_name} on the test set: {model.score(x_test, y_test):.3f}")

    importances = permutation_importance(model, x_test, y_test, random_state=0).importances_mean
    print("Permutation importance (decrease in that score when a column is shuffled):")
    print(pd.Series(importances, table.columns).sort_values(ascending=False).round(3).to_string())


if __name__ == "__main__":
    main()
