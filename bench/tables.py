"""Scores and times the default estimators against scikit-learn's MLP, on three public data sets.

    python bench/tables.py DATA_DIRECTORY [--seeds 3]

The directory contains california-housing.csv (ageron/data), and adult-train.csv, adult-test.csv and
wine-white.csv (jbrownlee/Datasets). Each fit runs in a new process, so hadamard's time includes
compilation. Times cover preprocessing the raw data frame, fitting, and predicting the test rows,
but not imports.
"""

import argparse
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.metrics import accuracy_score, root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from hadamard.sklearn import NetworkClassifier, NetworkRegressor


def load_california(data_directory):
    frame = pd.read_csv(data_directory / "california-housing.csv")
    target = frame.pop("median_house_value")
    return train_test_split(frame, target, test_size=0.2, random_state=0)


def load_adult(data_directory):
    train_frame, test_frame = (
        pd.read_csv(data_directory / f"adult-{split}.csv", header=None, skipinitialspace=True)
        for split in ("train", "test")
    )
    labels = train_frame.pop(14), test_frame.pop(14).str.removesuffix(".")
    return train_frame, test_frame, *labels


def load_wine(data_directory):
    frame = pd.read_csv(data_directory / "wine-white.csv", header=None)
    target = frame.pop(11)
    return train_test_split(frame, target, test_size=0.2, random_state=0)


DATASETS = {
    "California housing, RMSE": (load_california, root_mean_squared_error),
    "Adult, accuracy": (load_adult, accuracy_score),
    "white wine, RMSE": (load_wine, root_mean_squared_error),
}


def create_hadamard_estimator(frame, is_classification, seed):
    return (NetworkClassifier if is_classification else NetworkRegressor)(random_state=seed)


def create_mlp(frame, is_classification, seed):
    """Return the default MLP in a pipeline with imputation, scaling and one-hot encoding."""
    numeric_columns = frame.select_dtypes("number").columns
    preprocessor = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), numeric_columns),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    if is_classification:
        return make_pipeline(preprocessor, MLPClassifier(random_state=seed))
    regressor = TransformedTargetRegressor(
        MLPRegressor(random_state=seed), transformer=StandardScaler()
    )
    return make_pipeline(preprocessor, regressor)


def measure_estimator(create_estimator, name, data_directory, seed):
    load_dataset, metric = DATASETS[name]
    x_train, x_test, y_train, y_test = load_dataset(data_directory)
    warnings.simplefilter("ignore", ConvergenceWarning)
    start = time.perf_counter()
    model = create_estimator(x_train, metric is accuracy_score, seed)
    predictions = model.fit(x_train, y_train).predict(x_test)
    seconds = time.perf_counter() - start
    return metric(y_test, predictions), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument(
        "--seeds", type=int, default=1, help="report the median over this many seeds"
    )
    arguments = parser.parse_args()
    print("| data | MLP | seconds | hadamard | seconds | fraction of the MLP's time |")
    print("| --- | --- | --- | --- | --- | --- |")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        for name in DATASETS:
            cells, times = [name], []
            for create_estimator in (create_mlp, create_hadamard_estimator):
                runs = [
                    executor.submit(
                        measure_estimator, create_estimator, name, arguments.data_directory, seed
                    ).result()
                    for seed in range(arguments.seeds)
                ]
                score, seconds = map(statistics.median, zip(*runs, strict=True))
                cells += [f"{score:,.0f}" if score > 100 else f"{score:.4f}", f"{seconds:.2f}"]
                times.append(seconds)
            print(f"| {' | '.join(cells)} | {times[1] / times[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
