"""Compares the default estimators with scikit-learn's default `HistGradientBoosting`.

    python -m bench.boosting development [--splits 3] [--tables ISLR/College ...]
    python -m bench.boosting test

The error is the RMSE or the log loss on a quarter of the rows, averaged over random splits. The
time is the CPU time to fit and predict on one thread. Each fit runs in a new process, so hadamard's
time includes compilation. It does not include imports.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean, geometric_mean

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from threadpoolctl import threadpool_limits

from bench.public_tables import DEVELOPMENT_TABLES, TEST_TABLES, load_table
from hadamard.sklearn import NetworkClassifier, NetworkRegressor

TABLE_SETS = {"development": DEVELOPMENT_TABLES, "test": TEST_TABLES}
MAX_BOOSTING_CATEGORIES = 255


def convert_for_boosting(frame, category_dtypes):
    """Give text columns their categorical dtypes, and convert dates to numbers."""
    frame = frame.copy()
    for name, dtype in category_dtypes.items():
        frame[name] = frame[name].where(frame[name].isin(dtype.categories)).astype(dtype)
    for name in frame.select_dtypes("datetimetz"):
        frame[name] = frame[name].astype("int64")
    return frame


def create_boosting(frame, is_classification, seed):
    """Return boosting with native categories. Those beyond its limit become missing values."""
    category_dtypes = {
        name: pd.CategoricalDtype(column.value_counts().index[:MAX_BOOSTING_CATEGORIES])
        for name, column in frame.select_dtypes(["object", "str"]).items()
    }
    converter = FunctionTransformer(partial(convert_for_boosting, category_dtypes=category_dtypes))
    estimator_class = (
        HistGradientBoostingClassifier if is_classification else HistGradientBoostingRegressor
    )
    return make_pipeline(converter, estimator_class(random_state=seed))


def create_hadamard_estimator(frame, is_classification, seed):
    estimator_class = NetworkClassifier if is_classification else NetworkRegressor
    return estimator_class(random_state=seed, threads=1)


def measure_estimator(create_estimator, table, seed):
    """Return the test error and the CPU seconds of one fit."""
    x_train, x_test, y_train, y_test = load_table(table, seed)
    with threadpool_limits(1):
        start = time.process_time()
        model = create_estimator(x_train, table.is_classification, seed).fit(x_train, y_train)
        predict = model.predict_proba if table.is_classification else model.predict
        predictions = predict(x_test)
        seconds = time.process_time() - start
    metric = log_loss if table.is_classification else root_mean_squared_error
    return metric(y_test, predictions), seconds


def measure_splits(executor, create_estimator, table, split_count):
    """Return the mean error and the mean time over the splits."""
    runs = [
        executor.submit(measure_estimator, create_estimator, table, seed).result()
        for seed in range(split_count)
    ]
    errors, times = zip(*runs, strict=True)
    return fmean(errors), fmean(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table_set", choices=TABLE_SETS)
    parser.add_argument("--splits", type=int, default=3, help="the number of random splits")
    parser.add_argument("--tables", nargs="+", help="only the tables with these names")
    arguments = parser.parse_args()
    tables = TABLE_SETS[arguments.table_set]
    if arguments.tables:
        tables = [table for table in tables if table.name in arguments.tables]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.public_tables", "hadamard.sklearn", "sklearn.ensemble"])
    print("| table | rows | metric | boosting | hadamard | error ratio | time ratio |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    error_ratios, time_ratios = [], []
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as executor:
        for table in tables:
            (baseline_error, baseline_seconds), (error, seconds) = (
                measure_splits(executor, create_estimator, table, arguments.splits)
                for create_estimator in (create_boosting, create_hadamard_estimator)
            )
            error_ratios.append(error / baseline_error)
            time_ratios.append(seconds / baseline_seconds)
            row_count = sum(map(len, load_table(table, 0)[:2]))
            metric_name = "log loss" if table.is_classification else "RMSE"
            print(
                f"| {table.name} | {row_count:,} | {metric_name} | {baseline_error:.5g} | "
                f"{error:.5g} | {error_ratios[-1]:.3f} | {time_ratios[-1]:.1f} |",
                flush=True,
            )
    mean_error_ratio, mean_time_ratio = map(geometric_mean, (error_ratios, time_ratios))
    print(f"| geometric mean | | | | | {mean_error_ratio:.3f} | {mean_time_ratio:.1f} |")


if __name__ == "__main__":
    main()
