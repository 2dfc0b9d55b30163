"""The problems: a network, its training data and its test data."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.accuracy.functions import FUNCTIONS
from bench.workloads import Workload
from examples.idx import load_fashion_mnist

_TEST_ROW_COUNT = 10_000


class Problem(NamedTuple):
    name: str
    workload: Workload  # its `optimizer` is unused
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray

    def shrink(self) -> "Problem":
        """Return two batches of at most 8 inputs, and hidden widths of 4, for a smoke test."""
        row_count = 2 * self.workload.batch_size
        x, y, x_test, y_test = (array[:row_count] for array in self[2:])
        x, x_test = x[:, :8].copy(), x_test[:, :8].copy()
        _, *hidden_widths, output_width = self.workload.widths
        workload = self.workload._replace(
            widths=(x.shape[1], *[4] * len(hidden_widths), output_width), row_count=row_count
        )
        return Problem(self.name, workload, x, y, x_test, y_test)


def create_smooth_problem(name: str, width: int = 64, dtype: str = "float32") -> Problem:
    """Sample `FUNCTIONS[name]` uniformly. Inputs are scaled to [-1, 1], targets standardized."""
    function = FUNCTIONS[name]
    lower, upper = np.array(function.lower_bounds), np.array(function.upper_bounds)
    workload = Workload(
        (len(lower), width, width, 1), "tanh", "quadratic", "adam", 128, 4096, dtype
    )
    unit, unit_test = (
        np.random.default_rng(seed).uniform(size=(row_count, len(lower)))
        for seed, row_count in enumerate((workload.row_count, _TEST_ROW_COUNT))
    )
    y, y_test = _standardize(
        *(function.evaluate((lower + u * (upper - lower)).T)[:, None] for u in (unit, unit_test))
    )
    return _create_problem(name, workload, 2 * unit - 1, y, 2 * unit_test - 1, y_test)


def load_fashion_problem(data_directory: Path) -> Problem:
    x, y, x_test, y_test = load_fashion_mnist(data_directory)
    workload = Workload((x.shape[1], 100, 10), "relu", "cross_entropy", "adam", 200, len(x))
    scale = np.float32(255)
    return _create_problem("Fashion-MNIST", workload, x / scale, y, x_test / scale, y_test)


def load_california_problem(data_directory: Path) -> Problem:
    """Load the numeric columns of California housing, with median imputation."""
    from bench.tables import load_california  # imports hadamard, which a baseline must not

    frame, test_frame, target, test_target = load_california(data_directory)
    medians = frame.median(numeric_only=True)
    x, x_test = _standardize(
        *(split[medians.index].fillna(medians).to_numpy() for split in (frame, test_frame))
    )
    y, y_test = _standardize(target.to_numpy()[:, None], test_target.to_numpy()[:, None])
    workload = Workload((x.shape[1], 64, 64, 1), "relu", "quadratic", "adam", 128, len(x))
    return _create_problem("California housing", workload, x, y, x_test, y_test)


def _standardize(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, deviation = train.mean(axis=0), train.std(axis=0)
    return (train - mean) / deviation, (test - mean) / deviation


def _create_problem(name: str, workload: Workload, *arrays: np.ndarray) -> Problem:
    """Convert x, y, x_test and y_test to their dtypes, and drop an incomplete last batch."""
    x, y, x_test, y_test = (
        np.ascontiguousarray(array, np.int32 if array.ndim == 1 else workload.dtype)
        for array in arrays
    )
    row_count = workload.steps_per_epoch * workload.batch_size
    workload = workload._replace(row_count=row_count)
    return Problem(name, workload, x[:row_count], y[:row_count], x_test, y_test)
