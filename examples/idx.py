"""Reads Fashion-MNIST, or MNIST, from a directory of its four gzipped IDX files."""

import gzip
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

_UINT8_MAGIC = b"\x00\x00\x08"


class Dataset(NamedTuple):
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def read_idx(path: Path) -> np.ndarray:
    """Read a gzipped IDX file: a type code, the number of axes, their lengths, then the values."""
    content = gzip.decompress(path.read_bytes())
    if not content.startswith(_UINT8_MAGIC):
        raise ValueError(f"{path} is not an IDX file of unsigned bytes.")
    axis_count = content[3]
    shape = np.frombuffer(content, ">u4", count=axis_count, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * axis_count).reshape(shape)


def load_fashion_mnist(directory: str | os.PathLike[str]) -> Dataset:
    """Return the images and labels as uint8, with each image flattened to a row."""
    arrays = []
    for split in ("train", "t10k"):
        images = read_idx(Path(directory, f"{split}-images-idx3-ubyte.gz"))
        labels = read_idx(Path(directory, f"{split}-labels-idx1-ubyte.gz"))
        arrays += [images.reshape(len(images), -1), labels]
    return Dataset(*arrays)
