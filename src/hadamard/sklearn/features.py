"""Converts an estimator's `X` to network inputs, and tracks which inputs are constant."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_array

from hadamard.program import Array
from hadamard.sklearn import defaults
from hadamard.sklearn.parameters import Hyperparameters
from hadamard.sklearn.preparation import TablePreparation
from hadamard.sklearn.tables import validate_columns


class FeatureMixin(Hyperparameters):
    """Owns `preparation_` and the mask of constant inputs."""

    preparation_: TablePreparation | None
    _is_constant_input: Array  # one element per network input, over all training rows so far
    _first_row: Array  # without `preparation_`, the reference for `_is_constant_input`

    def _fit_features(self, X: Any, *, is_stream: bool) -> None:
        """Fit the preprocessing to `X`, which is the first of many batches if `is_stream`."""
        table = validate_columns(self, X, reset=True)
        if self.prepare and not sparse.issparse(table):
            # Without averaging, rare large features would make the last steps too noisy.
            is_averaged = self._get_schedule(can_average=True) == "averaged"
            preparation = TablePreparation(
                # Only weight decay or early stopping would keep so many features from overfitting.
                ramps=0 if self.solver in ("sgd", "lbfgs") else defaults.BIN_COUNT,
                linear_tails=self.solver == "lbfgs" or (is_averaged and not is_stream),
                embed=not is_stream,
                dtype=self.dtype,
            )
            self._set_preparation(preparation._fit_copy(table, is_stream=is_stream))
        else:
            features = self._validate_features(table)
            is_sparse = sparse.issparse(features)
            self.preparation_ = None
            self._first_row = np.zeros(features.shape[1]) if is_sparse else features[0].copy()
            self._is_constant_input = self._find_unchanged_inputs(features)

    def _update_features(self, X: Any) -> None:
        """Update the preprocessing with `X`. Attributes are replaced, never mutated."""
        table = validate_columns(self, X, reset=False)
        if self.preparation_ is None:
            is_unchanged = self._find_unchanged_inputs(self._validate_features(table))
            self._is_constant_input = self._is_constant_input & is_unchanged
            return
        if sparse.issparse(table):
            raise TypeError(
                "X is sparse, but the preprocessing was fitted to a dense table. To resume "
                "training, pass X.toarray()."
            )
        preparation = self.preparation_._add_batch(table)
        if preparation is not self.preparation_:
            self._set_preparation(preparation)

    def _find_unchanged_inputs(self, features: Array) -> Array:
        """Return a mask of the columns that equal `_first_row`. Sparse ones must be all zero."""
        if not sparse.issparse(features):
            return np.all(features == self._first_row, axis=0)
        is_unchanged = self._first_row == 0
        is_unchanged[features.indices[features.data != 0]] = False
        return is_unchanged

    def _set_preparation(self, preparation: TablePreparation) -> None:
        self.preparation_ = preparation
        self._is_constant_input = preparation._find_constant_features()

    def _compute_features(self, X: Any) -> Array:
        table = validate_columns(self, X, reset=False)
        if self.preparation_ is None:
            return self._validate_features(table)
        return self.preparation_._encode(table)

    def _validate_features(self, table: Any) -> Array:
        return check_array(table, accept_sparse="csr", order="C", estimator=self, input_name="X")

    def _zero_constant_inputs(self, features: Array) -> Array:
        if not self._is_constant_input.any():
            return features
        if sparse.issparse(features):
            data = np.where(self._is_constant_input[features.indices], 0, features.data)
            return sparse.csr_array((data, features.indices, features.indptr), features.shape)
        return np.where(self._is_constant_input, 0, features)
