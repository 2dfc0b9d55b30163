"""The scikit-learn regressor."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_array
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from hadamard.network import Network
from hadamard.program import Array
from hadamard.sklearn.dataset import Dataset
from hadamard.sklearn.defaults import MIN_HOLDOUT_DATASET_ROWS
from hadamard.sklearn.docstrings import insert_common_docs
from hadamard.sklearn.estimator import NetworkEstimator, check_partial_fit_solver
from hadamard.sklearn.extrapolation import extrapolate_outputs
from hadamard.sklearn.parameters import NETWORK_LOSS_NAMES
from hadamard.sklearn.tables import align_columns, convert_to_host, validate_columns
from hadamard.sklearn.target_scaling import TargetStatistics
from hadamard.sklearn.training import TrainingResult
from hadamard.sklearn.uncertainty import Uncertainty
from hadamard.sklearn.weights import rescale_outputs
from hadamard.utils.validation import validate_bool

# When training resumes, a target is rescaled if its statistics exceed one of these limits.
_MAX_OFFSET_SHIFT = 0.25  # in units of the scale
_MAX_SCALE_RATIO = 1.25


@insert_common_docs
@dataclass(eq=False, repr=False, kw_only=True)
class NetworkRegressor(RegressorMixin, NetworkEstimator):  # type: ignore[misc]
    """A multilayer perceptron regressor for tabular data, which replaces `MLPRegressor`.

    `y` may have several columns, each in its own units. Boolean arguments accept only `True` and
    `False`.

    Parameters
    ----------
    {common_parameters}
    loss : {"squared_error", "absolute_error", "huber", "poisson"}, default="squared_error"
        The loss on the scaled targets. `"poisson"` requires non-negative targets.

    Attributes
    ----------
    {common_attributes}
    target_offset_, target_scale_ : ndarray of shape (n_outputs,)
        The target scaling. The network is trained on `(y - target_offset_) / target_scale_`.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> X, y = make_friedman1(400, random_state=0)
    >>> NetworkRegressor(random_state=0).fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.9
    True
    """

    loss: str = "squared_error"

    @available_if(check_partial_fit_solver)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch on a batch, at a constant learning rate.

        The preprocessing and the target scaling are updated with each batch. If the call raises
        an exception or is interrupted, the estimator is unchanged.

        Parameters
        ----------
        X : data frame or array-like of shape (n_samples, n_features)
            The inputs of the batch.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The targets of the batch.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights for the loss.

        Returns
        -------
        self
            The updated estimator.

        Examples
        --------
        >>> model = NetworkRegressor().partial_fit([[0.5], [1.0]], [10.0, 20.0])
        >>> model.partial_fit([[2.0]], [40.0]).t_
        3
        """
        return self._partial_fit(X, y, sample_weight, None)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the targets, in the units of `y`.

        With `prepare=True`, predictions outside the training range of a numeric column are
        extrapolated linearly, over a limited distance.

        Parameters
        ----------
        X : data frame or array-like of shape (n_samples, n_features)
            The inputs, with the same columns as in training.
        return_std : bool, default=False
            Whether to also return the standard deviation of each prediction's error. It combines
            the spread of the ensemble's members with the residual variance on held-out rows.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs), or a pair of them
            The predictions, in float64, and with `return_std` their standard deviations. An array
            is one-dimensional for a single target.

        Examples
        --------
        >>> model = NetworkRegressor(random_state=0).fit([[0], [1]] * 20, [3.0, 5.0] * 20)
        >>> model.predict([[1], [0]]).round().tolist()
        [5.0, 3.0]
        """
        y = _drop_single_column(
            self._predict_scaled_targets(X) * self.target_scale_ + self.target_offset_
        )
        if not validate_bool("return_std", return_std):
            return y
        if self._uncertainty is None:
            raise ValueError(
                "return_std=True needs the residuals of held-out rows, but the last training call "
                f"held out none. Call fit on at least {MIN_HOLDOUT_DATASET_ROWS} dense rows with "
                "the default solver and learning_rate, or use early_stopping=True or X_val."
            )
        features = self._zero_constant_inputs(self._compute_features(X))
        std = self._uncertainty.compute_std(features, self._run_network(features))
        return y, _drop_single_column(std * self.target_scale_)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the coefficient of determination R² of `predict(X)`.

        Parameters
        ----------
        X : data frame or array-like of shape (n_samples, n_features)
            The inputs, with the same columns as in training.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The true targets.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row.

        Returns
        -------
        float
            R², averaged over the columns of `y`.

        Examples
        --------
        >>> model = NetworkRegressor(random_state=0).fit([[0], [1]] * 20, [3.0, 5.0] * 20)
        >>> model.score([[0], [1]], [3.0, 5.0]) > 0.9
        True
        """
        predictions = self.predict(X)
        y = convert_to_host(align_columns(y, self._target_column_labels, "y"), "y")
        sample_weight = convert_to_host(sample_weight, "sample_weight")
        return r2_score(y, predictions, sample_weight=sample_weight)

    def _predict_scaled_targets(self, X: Any) -> Array:
        check_is_fitted(self)
        preparation = self.preparation_
        if preparation is None:
            return self._predict_outputs(X)
        outputs, trend = extrapolate_outputs(
            lambda *columns: self._run_network(preparation._encode_columns(*columns)),
            preparation._read_table(validate_columns(self, X, reset=False)),
            preparation._boundaries,
        )
        if trend is None:
            return outputs
        if self._network_arguments["loss"] == "poisson":
            # A negative trend becomes an exponential decay, so that the prediction stays positive.
            exponent = np.minimum(trend, 0) / np.maximum(outputs, np.finfo(np.float32).tiny)
            return outputs * np.exp(exponent) + np.maximum(trend, 0)
        return outputs + trend

    def _score_outputs(self, outputs: Array, dataset: Dataset) -> float:
        if dataset.row_count < 2:
            return np.nan
        return r2_score(dataset.y, outputs, sample_weight=dataset.sample_weight)

    def _fit_uncertainty(self, result: TrainingResult | None) -> None:
        self._uncertainty: Uncertainty | None = None
        if result is not None and result.holdout is not None:
            self._uncertainty = Uncertainty.from_holdout(
                self._architecture, result.mixture, result.holdout_logits, result.holdout
            )

    def _validate_targets(self, y: Any) -> Array:
        if self.loss not in NETWORK_LOSS_NAMES:
            raise ValueError(f"loss must be one of {tuple(NETWORK_LOSS_NAMES)}, not {self.loss!r}.")
        y = check_array(
            convert_to_host(y, "y"),
            ensure_2d=False,
            dtype=np.float64,
            ensure_non_negative=self.loss == "poisson",
            input_name="y",
        )
        return y.reshape(len(y), -1)

    def _fit_target_scaling(self, training: Dataset) -> None:
        self._target_statistics = TargetStatistics.from_targets(training.y, training.sample_weight)
        self.target_offset_, self.target_scale_ = self._compute_scaling()

    def _compute_scaling(self) -> tuple[Array, Array]:
        return self._target_statistics.compute_scaling(
            is_poisson=self.loss == "poisson", standardize=self.prepare
        )

    def _initialize_output_layer(self, network: Network) -> None:
        """Set the weights and the bias of each constant target's output to zero."""
        is_constant = self._target_statistics.is_constant
        if is_constant.any():
            rescale_outputs(network, 1.0 - is_constant, np.zeros(len(is_constant)))

    def _update_target_scaling(self, training: Dataset) -> None:
        self._check_target_count(training.y)
        was_constant = self._target_statistics.is_constant
        batch_statistics = TargetStatistics.from_targets(training.y, training.sample_weight)
        self._target_statistics = self._target_statistics.merge(batch_statistics)
        offset, scale = self._compute_scaling()
        is_outdated = (
            (was_constant != self._target_statistics.is_constant)
            | (np.abs(offset - self.target_offset_) > _MAX_OFFSET_SHIFT * scale)
            | (scale > _MAX_SCALE_RATIO * self.target_scale_)
            | (self.target_scale_ > _MAX_SCALE_RATIO * scale)
        )
        if not is_outdated.any():
            return
        # The output layer is rescaled so that predictions do not change (van Hasselt et al., 2016).
        # A target that was constant has zero weights, so it now predicts the new offset.
        is_preserved = is_outdated & ~was_constant
        ratio = np.divide(self.target_scale_, scale, np.ones(len(scale)), where=is_preserved)
        if self.loss == "poisson":
            rescale_outputs(self.network_, np.ones(len(scale)), np.log(ratio))
        else:
            shift = np.where(is_preserved, (self.target_offset_ - offset) / scale, 0)
            rescale_outputs(self.network_, ratio, shift)
        self.target_offset_ = np.where(is_outdated, offset, self.target_offset_)
        self.target_scale_ = np.where(is_outdated, scale, self.target_scale_)

    def _get_output_count_and_loss(self) -> tuple[int, str]:
        return len(self.target_scale_), NETWORK_LOSS_NAMES[self.loss]

    def _encode_targets(self, y: Array) -> Array:
        self._check_target_count(y)
        offset, scale = self.target_offset_, self.target_scale_
        # Only an all-zero Poisson target has a scale of 0. Its network output stays at 1.
        return np.divide(y - offset, scale, np.ones_like(y), where=scale > 0)

    def _encode_training_targets(self, y: Array) -> Array:
        # Adam normalizes gradients, so rounding noise in a constant target would change weights.
        statistics = self._target_statistics
        return self._encode_targets(np.where(statistics.is_constant, statistics.minimum, y))

    def _check_target_count(self, y: Array) -> None:
        if y.shape[1] != len(self.target_scale_):
            raise ValueError(
                f"y has {y.shape[1]} columns, but had {len(self.target_scale_)} in training."
            )


def _drop_single_column(y: Array) -> Array:
    return y[:, 0] if y.shape[1] == 1 else y
