"""The inputs, targets and sample weights of one call to `fit` or `partial_fit`."""

import hashlib
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing, check_consistent_length
from sklearn.utils.validation import _check_sample_weight

from hadamard.program import Array
from hadamard.sklearn.tables import convert_to_host
from hadamard.training.split import split_rows


class Dataset(NamedTuple):
    """Arrays with the same row count. `x` is a raw table, or the feature matrix that encodes it."""

    x: Any
    y: Array
    sample_weight: Array | None

    @classmethod
    def from_arguments(cls, X: Any, y: Array, sample_weight: Any) -> Self:
        """Validate `X` and `sample_weight` against `y`, which must already be validated."""
        X = convert_to_host(X, "X")
        sample_weight = convert_to_host(sample_weight, "sample_weight")
        if hasattr(X, "__array__") and not hasattr(X, "shape"):
            X = np.asarray(X)
        if sparse.issparse(X):
            X = sparse.csr_array(X)  # the only format with fast row selection
        check_consistent_length(X, y)
        if sample_weight is not None:
            sample_weight = _check_sample_weight(
                sample_weight, y, dtype=np.float64, ensure_non_negative=True
            )
        return cls(X, y, sample_weight)

    @property
    def row_count(self) -> int:
        return len(self.y)

    def select_rows(self, row_indices: Array) -> Self:
        return self.select_targets(row_indices)._replace(x=_safe_indexing(self.x, row_indices))

    def select_targets(self, row_indices: Array) -> Self:
        """Return the targets and weights of some rows, without copying their inputs."""
        sample_weight = None if self.sample_weight is None else self.sample_weight[row_indices]
        return type(self)(None, self.y[row_indices], sample_weight)

    def compute_digest(self) -> bytes:
        """Return a hash of an encoded dataset."""
        x = self.x
        inputs = (x.data, x.indices, x.indptr) if sparse.issparse(x) else (x,)
        weights = () if self.sample_weight is None else (self.sample_weight,)
        return compute_digest(*inputs, self.y, *weights)

    def drop_zero_weight_rows(self) -> Self:
        if self.sample_weight is None or self.sample_weight.all():
            return self
        if not self.sample_weight.any():
            raise ValueError(
                "Every training row has a weight of zero. Check sample_weight and class_weight."
            )
        return self.select_rows(np.flatnonzero(self.sample_weight))

    def split_validation(
        self, fraction: float, strata: Array | None, seed: int
    ) -> tuple[Self, Self]:
        """Return a training set, and a validation set with `fraction` of the rows.

        `strata` has a class index for each row, or is None for an unstratified split.
        """
        training_indices, validation_indices, _ = split_rows(
            range(self.row_count), fraction, strata, seed
        )
        return self.select_rows(training_indices), self.select_rows(validation_indices)

    def create_folds(self, fold_size: int, strata: Array | None, seed: int) -> list[Array]:
        """Return disjoint arrays of about `fold_size` row indices, stratified by `strata`."""
        row_indices = np.random.default_rng(seed).permutation(self.row_count)
        if strata is not None:
            row_indices = row_indices[np.argsort(strata[row_indices], kind="stable")]
        fold_count = self.row_count // fold_size
        return [np.sort(row_indices[index::fold_count]) for index in range(fold_count)]


def compute_digest(*arrays: Array) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        if array.dtype.hasobject:
            digest.update(repr(array.tolist()).encode())
        else:
            digest.update(np.ascontiguousarray(array).view(np.uint8))
    return digest.digest()
