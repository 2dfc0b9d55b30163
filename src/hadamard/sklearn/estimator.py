"""The base class of both estimators: `fit`, `partial_fit` and the fitted attributes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from hadamard.program import Array
from hadamard.sklearn.attributes import AttributeMixin
from hadamard.sklearn.dataset import Dataset
from hadamard.sklearn.migration import migrate_estimator_state
from hadamard.sklearn.networks import NetworkMixin
from hadamard.sklearn.tables import ColumnLabels, align_columns, get_frame_labels
from hadamard.sklearn.training import TrainingMixin, TrainingResult
from hadamard.utils.indexing import ceil_div

_WARM_UP_STEPS = 50
_MIN_VALIDATION_ROWS = 2  # R² is undefined for one row


def check_partial_fit_solver(estimator: "NetworkEstimator") -> bool:
    """The condition under which an estimator has the method `partial_fit`."""
    if estimator.solver == "lbfgs":
        raise AttributeError('partial_fit needs a mini-batch solver, but solver is "lbfgs".')
    return True


class NetworkEstimator(AttributeMixin, NetworkMixin, TrainingMixin, BaseEstimator):  # type: ignore[misc]
    """A subclass defines how its targets are validated and encoded, in the last methods below."""

    _target_column_labels: ColumnLabels

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train a new network, or with `warm_start=True` train the current one for more epochs.

        If the call raises an exception or is interrupted, the estimator is unchanged.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_features)
            The training inputs.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The class labels or regression targets.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights for the loss. Rows with a weight of zero are dropped.
        X_val, y_val : array-like, optional
            The validation set for early stopping. Without it, `early_stopping=True` holds out
            `validation_fraction` of `X`.
        sample_weight_val : array-like, optional
            Non-negative weights for the validation loss.

        Returns
        -------
        self
            The fitted estimator.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from hadamard.sklearn import NetworkClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> model = NetworkClassifier(random_state=0)
        >>> model.fit(X[::2], y[::2], X_val=X[1::2], y_val=y[1::2]).best_validation_score_ > 0.9
        True
        """
        self._validate_hyperparameters()
        if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
            raise ValueError("Validation data needs both X_val and y_val.")
        if X_val is not None and self.solver == "lbfgs":
            raise ValueError('solver="lbfgs" has no early stopping. Omit X_val and y_val.')
        is_resuming = self.warm_start and self.__sklearn_is_fitted__()
        use_early_stopping = bool(self.early_stopping) and self.solver != "lbfgs"
        if self.early_stopping == "auto":
            use_early_stopping = X_val is not None

        with self._rollback_on_error(is_resuming=is_resuming):
            training = self._create_dataset(X, y, sample_weight, reset=not is_resuming)
            validation = None
            if X_val is not None:
                validation = self._create_dataset(X_val, y_val, sample_weight_val)
            if not is_resuming:
                self._fit_classes(training.y, None)
            training, validation = self._apply_class_weight(training, validation)
            training = training.drop_zero_weight_rows()

            seed = self.network_.seed if is_resuming else self._draw_seed()
            if use_early_stopping and validation is None:
                training, validation = self._split_validation(training, seed)
            if is_resuming:
                self._resume_training(training)
            else:
                self._start_training(training, is_stream=False)

            strata = self._get_strata(training.y)
            training = self._encode_training_set(training)
            if validation is not None:
                validation = self._encode_validation_set(validation)
            if is_resuming:
                ensemble = self._resume_ensemble(training, validation)
            else:
                ensemble = self._create_ensemble(
                    training,
                    strata,
                    seed,
                    has_validation=validation is not None,
                    use_early_stopping=use_early_stopping,
                )
            result = self._train_ensemble(
                ensemble, training, validation, use_early_stopping=use_early_stopping
            )
            self._store_network(ensemble, result, training, validation, seed)
            self._fit_uncertainty(result)
        return self

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX model that computes the predictions from the raw columns.

        It needs the `onnx` extra. docs/onnx.md lists the model's inputs and outputs.

        Parameters
        ----------
        path : str or path-like
            The file to write. An existing file is replaced atomically, unless it is read-only.

        Examples
        --------
        >>> import onnx
        >>> import tempfile
        >>> from hadamard.sklearn import NetworkRegressor
        >>> model = NetworkRegressor().fit([[1.0, "red"], [2.0, "blue"]], [3.0, 5.0])
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     model.export_onnx(f"{directory}/model.onnx")
        ...     [value.name for value in onnx.load(f"{directory}/model.onnx").graph.input]
        ['x0', 'x1']
        """
        check_is_fitted(self)
        from hadamard.sklearn.onnx_export import export_estimator  # onnx is an extra

        export_estimator(self, path)

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any) -> Self:
        self._validate_hyperparameters()
        if self.early_stopping and self.early_stopping != "auto":
            raise ValueError(
                "partial_fit does not support early_stopping=True, because it trains one epoch."
            )
        is_resuming = self.__sklearn_is_fitted__()
        if not is_resuming and self.n_estimators not in ("auto", 1):
            raise ValueError(
                f"partial_fit trains one network, but n_estimators is {self.n_estimators}. "
                "Omit n_estimators, or call fit."
            )
        with self._rollback_on_error(is_resuming=is_resuming):
            training = self._create_dataset(X, y, sample_weight, reset=not is_resuming)
            if not is_resuming:
                self._fit_classes(training.y, classes)
            training, _ = self._apply_class_weight(training, None)
            training = training.drop_zero_weight_rows()
            if is_resuming:
                self._resume_training(training)
            else:
                self._start_training(training, is_stream=True)
                self._create_stream_network(training.row_count)
            self._train_stream_batch(self._encode_training_set(training))
            self._fit_uncertainty(None)
        return self

    def _train_stream_batch(self, batch: Dataset) -> None:
        lr = self._architecture.scale_learning_rate(self.learning_rate_init)
        if self._architecture.merged_count > 1:
            # Adam has no moments for this network yet, so its first steps would be too large.
            step_count = ceil_div(batch.row_count, self._get_batch_size(batch.row_count))
            lr *= min(1.0, (self.network_.steps + step_count) / _WARM_UP_STEPS)
        if self._get_schedule(can_average=False) == "invscaling":
            lr = self._apply_inverse_scaling(lr, self.t_)
        history = self.network_.fit(
            batch.x,
            batch.y,
            epochs=1,
            optimizer=self._create_stream_optimizer(batch.row_count, lr),
            sample_weight=batch.sample_weight,
            progress=False,
            **self._get_fit_options(batch.row_count),
        )
        self.n_iter_, self.best_iter_ = 0, None
        self._record_losses(history.loss, batch.row_count)

    def _split_validation(self, training: Dataset, seed: int) -> tuple[Dataset, Dataset]:
        row_count = training.row_count
        if row_count < 2 * _MIN_VALIDATION_ROWS:
            raise ValueError(
                f"The validation set is too small: early_stopping cannot split {row_count} "
                f"sample(s). Pass at least {2 * _MIN_VALIDATION_ROWS} rows."
            )
        fraction = max(self.validation_fraction, _MIN_VALIDATION_ROWS / row_count)
        return training.split_validation(fraction, self._get_strata(training.y), seed)

    def _create_dataset(
        self, X: Any, y: Any, sample_weight: Any, *, reset: bool = False
    ) -> Dataset:
        """Validate the arguments. If `reset`, record the column labels of `y`."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        if reset:
            labels = get_frame_labels(y)
            self._target_column_labels = labels if labels and len(labels) > 1 else None
        y = self._validate_targets(align_columns(y, self._target_column_labels, "y"))
        return Dataset.from_arguments(X, y, sample_weight)

    def _encode_training_set(self, training: Dataset) -> Dataset:
        # The weights of an input that is zero have zero gradient, so they stay at zero.
        features = self._zero_constant_inputs(self._compute_features(training.x))
        return training._replace(x=features, y=self._encode_training_targets(training.y))

    def _encode_validation_set(self, validation: Dataset) -> Dataset:
        features = self._compute_features(validation.x)
        return validation._replace(x=features, y=self._encode_targets(validation.y))

    def _start_training(self, training: Dataset, *, is_stream: bool) -> None:
        """Fit the preprocessing and the target scaling to `training`, and clear the curves."""
        self._fit_features(training.x, is_stream=is_stream)
        self._fit_target_scaling(training)
        self._network_arguments = self._get_network_arguments()
        self.loss_curve_, self.validation_loss_curve_ = [], []
        self.validation_scores_, self.t_ = None, 0

    def _resume_training(self, training: Dataset) -> None:
        """Adapt the preprocessing, the target scaling and the network to new training rows."""
        self._check_network_arguments()
        previous = self.preparation_
        self._update_features(training.x)
        self._adapt_input_layer(previous)
        self._update_target_scaling(training)

    def _predict_outputs(self, X: Any) -> Array:
        check_is_fitted(self)
        return self._run_network(self._compute_features(X))

    def _run_network(self, features: Array) -> Array:
        if self._network_arguments["residual"]:  # a skip connection bypasses the zero weights
            features = self._zero_constant_inputs(features)
        return self.network_.predict(features).astype(np.float64)

    @contextmanager
    def _rollback_on_error(self, *, is_resuming: bool) -> Iterator[None]:
        """Restore the estimator's state after any exception, including KeyboardInterrupt."""
        saved_state = dict(vars(self))
        curve_lengths = []
        if is_resuming:  # training then mutates the network and the loss curves
            saved_state["network_"] = self.network_.to(self.network_.backend)
            curves = (self.loss_curve_, self.validation_loss_curve_)
            curve_lengths = [(curve, len(curve)) for curve in curves]
        try:
            yield
        except BaseException:
            self.__dict__ = saved_state
            for curve, length in curve_lengths:
                del curve[length:]
            raise

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_estimator_state(state))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "network_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = bool(self.prepare)
        tags.input_tags.sparse = True
        tags.target_tags.multi_output = True
        return tags

    # Methods that the classifier and the regressor override.

    def _validate_targets(self, y: Any) -> Array:
        raise NotImplementedError

    def _encode_targets(self, y: Array) -> Array:
        raise NotImplementedError

    def _encode_training_targets(self, y: Array) -> Array:
        return self._encode_targets(y)

    def _fit_classes(self, y: Array, declared_classes: Any) -> None:
        """Record the classes. `y` has all rows, before any validation split."""

    def _apply_class_weight(
        self, training: Dataset, validation: Dataset | None
    ) -> tuple[Dataset, Dataset | None]:
        """Return the datasets with the class weights multiplied into their sample weights."""
        return training, validation

    def _get_strata(self, y: Array) -> Array | None:
        """Return the class index of each row for a stratified split, or None."""
        return None

    def _fit_target_scaling(self, training: Dataset) -> None:
        """Fit the target scaling to the first training set."""

    def _update_target_scaling(self, training: Dataset) -> None:
        """Update the target scaling with a later training set."""

    def _fit_uncertainty(self, result: TrainingResult | None) -> None:
        """Record what `predict` needs for `return_std`. `result` is None after `partial_fit`."""
