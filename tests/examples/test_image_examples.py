"""Runs the digits and Fashion-MNIST examples as subprocesses, and tests the IDX reader."""

import gzip
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from examples.idx import load_fashion_mnist, read_idx

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def run_example(name, *arguments):
    command = [sys.executable, EXAMPLES_DIRECTORY / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


@pytest.fixture
def data_directory(tmp_path):
    """A directory of IDX files in which an image's class is the index of its only nonzero row."""
    for split, row_count in {"train": 500, "t10k": 30}.items():
        labels = np.arange(row_count) % 10
        images = np.zeros((row_count, 28, 28))
        images[np.arange(row_count), labels] = 255
        write_idx(tmp_path / f"{split}-images-idx3-ubyte.gz", images)
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte.gz", labels)
    return tmp_path


def test_digits_example_reaches_high_accuracy():
    pytest.importorskip("sklearn")
    process = run_example("digits.py")
    assert process.returncode == 0, process.stderr
    correct_count, total_count = map(
        int, re.search(r"classifies (\d+) of (\d+)", process.stdout).groups()
    )
    assert correct_count / total_count > 0.96


def test_images_are_flattened_to_rows(data_directory):
    x, y, x_test, y_test = load_fashion_mnist(data_directory)
    assert (x.shape, y.shape) == ((500, 784), (500,))
    assert (x_test.shape, y_test.shape) == ((30, 784), (30,))
    np.testing.assert_array_equal(x.argmax(axis=1), 28 * y)


def test_read_idx_rejects_other_formats(tmp_path):
    (tmp_path / "text.gz").write_bytes(gzip.compress(b"label,pixel"))
    with pytest.raises(ValueError, match="not an IDX file"):
        read_idx(tmp_path / "text.gz")


def test_fashion_example_trains_on_data_directory(data_directory):
    process = run_example("fashion_mnist.py", data_directory, "--epochs=5")
    assert process.stdout.endswith("test 100.00%\n"), process.stdout + process.stderr


def test_fashion_example_reports_missing_file(tmp_path):
    process = run_example("fashion_mnist.py", tmp_path)
    assert process.returncode == 2 and "train-images-idx3-ubyte.gz is missing" in process.stderr
