"""Encodes class labels as network targets, and decodes network outputs as labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets, type_of_target

from hadamard.program import Array
from hadamard.sklearn.tables import convert_to_host


@dataclass(frozen=True)
class MulticlassEncoder:
    """For one class per row. The network outputs a softmax over `classes`."""

    classes: Array
    loss = "cross_entropy"

    @property
    def output_count(self) -> int:
        return len(self.classes)

    def encode(self, y: Array) -> Array:
        """Return the index in `classes` of each label."""
        if y.ndim != 1:
            raise ValueError(f"y must have one column, as in training, but has shape {y.shape}.")
        unique_labels, inverse_indices = np.unique(y, return_inverse=True)
        class_indices = {label: index for index, label in enumerate(self.classes.tolist())}
        unknown_labels = [label for label in unique_labels.tolist() if label not in class_indices]
        if unknown_labels:
            raise ValueError(
                f"y contains the labels {unknown_labels[:10]}, which are not among the classes "
                f"{self.classes.tolist()[:20]}."
            )
        return np.array([class_indices[label] for label in unique_labels.tolist()])[inverse_indices]

    def compute_probabilities(self, outputs: Array) -> Array:
        return outputs / outputs.sum(axis=1, keepdims=True)

    def decode(self, outputs: Array) -> Array:
        return self.classes[outputs.argmax(axis=1)]


@dataclass(frozen=True)
class MultilabelEncoder:
    """For a binary indicator matrix. The network outputs one sigmoid per column."""

    output_count: int
    dtype: np.dtype[Any]
    loss = "binary_cross_entropy"

    @property
    def classes(self) -> Array:
        return np.arange(self.output_count)

    def encode(self, y: Array) -> Array:
        if y.shape[1:] != (self.output_count,) or not _is_indicator_matrix(y):
            raise ValueError(f"y must have {self.output_count} columns of 0 and 1, as in training.")
        return y.astype(bool)

    def compute_probabilities(self, outputs: Array) -> Array:
        return outputs

    def decode(self, outputs: Array) -> Array:
        return (outputs > 0.5).astype(self.dtype)


@dataclass(frozen=True)
class MultioutputEncoder:
    """For one class per row and column. The network outputs one sigmoid per column and class."""

    column_encoders: tuple[MulticlassEncoder, ...]
    loss = "binary_cross_entropy"

    @property
    def classes(self) -> list[Array]:
        return [encoder.classes for encoder in self.column_encoders]

    @property
    def output_count(self) -> int:
        return sum(encoder.output_count for encoder in self.column_encoders)

    def encode(self, y: Array) -> Array:
        """Return the concatenated one-hot encodings of the columns of `y`."""
        if y.shape[1:] != (len(self.column_encoders),):
            raise ValueError(
                f"y must have {len(self.column_encoders)} columns, as in training, but has shape "
                f"{y.shape}."
            )
        one_hot_blocks = [
            encoder.encode(labels)[:, None] == np.arange(encoder.output_count)
            for encoder, labels in zip(self.column_encoders, y.T, strict=True)
        ]
        return np.hstack(one_hot_blocks)

    def compute_probabilities(self, outputs: Array) -> list[Array]:
        # All sigmoids of a column can underflow to zero, which would make their sum zero.
        blocks = self._split_outputs(np.maximum(outputs, np.finfo(np.float32).tiny))
        return [encoder.compute_probabilities(block) for encoder, block in blocks]

    def decode(self, outputs: Array) -> Array:
        blocks = self._split_outputs(outputs)
        return np.column_stack([encoder.decode(block) for encoder, block in blocks])

    def _split_outputs(self, outputs: Array) -> list[tuple[MulticlassEncoder, Array]]:
        """Pair each column's encoder with its block of `outputs`."""
        end_indices = np.cumsum([encoder.output_count for encoder in self.column_encoders])
        blocks = np.split(outputs, end_indices[:-1], axis=1)
        return list(zip(self.column_encoders, blocks, strict=True))


type LabelEncoder = MulticlassEncoder | MultilabelEncoder | MultioutputEncoder


def validate_labels(y: Any) -> Array:
    """Return `y` as a dense array, which is one-dimensional if `y` has one column."""
    y = convert_to_host(y, "y")
    y = check_array(y, accept_sparse=True, ensure_2d=False, dtype=None, input_name="y")
    if hasattr(y, "toarray"):
        y = y.toarray()
    if y.dtype == object and not all(isinstance(label, str) for label in y.flat):
        if any(label is None or isinstance(label, str) for label in y.flat):
            raise ValueError(
                "y has missing values, or mixes strings with numbers. Give every row a label of "
                "the same type."
            )
        y = np.array(y.tolist())
    if y.shape[1:] == (1,):
        y = y[:, 0]
    if "continuous" in type_of_target(y, input_name="y", raise_unknown=True):
        check_classification_targets(y)  # raises scikit-learn's standard error
    return y


def create_label_encoder(y: Array, declared_classes: Any = None) -> LabelEncoder:
    """Return the encoder for `declared_classes`, or for the classes in `y` if that is None."""
    if y.ndim == 1:
        classes = np.unique(y if declared_classes is None else validate_labels(declared_classes))
        if len(classes) < 2:
            raise ValueError(f"A classifier needs two classes, but there is one class: {classes}.")
        return MulticlassEncoder(classes)
    if _is_indicator_matrix(y) and (declared_classes is None or np.ndim(declared_classes[0]) == 0):
        return MultilabelEncoder(y.shape[1], y.dtype)
    columns = y.T if declared_classes is None else declared_classes
    return MultioutputEncoder(tuple(MulticlassEncoder(np.unique(column)) for column in columns))


def _is_indicator_matrix(y: Array) -> bool:
    return y.dtype.kind in "biuf" and bool(np.all((y == 0) | (y == 1)))
