"""The scikit-learn classifier."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if

from hadamard.program import Array
from hadamard.sklearn.dataset import Dataset
from hadamard.sklearn.docstrings import insert_common_docs
from hadamard.sklearn.estimator import NetworkEstimator, check_partial_fit_solver
from hadamard.sklearn.labels import (
    MulticlassEncoder,
    MultioutputEncoder,
    create_label_encoder,
    validate_labels,
)
from hadamard.sklearn.tables import align_columns, convert_to_host


@insert_common_docs
@dataclass(eq=False, repr=False, kw_only=True)
class NetworkClassifier(ClassifierMixin, NetworkEstimator):  # type: ignore[misc]
    """A multilayer perceptron classifier for tabular data, which replaces `MLPClassifier`.

    Labels may have any type. A `y` with several columns is multilabel if it contains only 0 and 1,
    and multiclass-multioutput otherwise. Boolean arguments accept only `True` and `False`.

    Parameters
    ----------
    {common_parameters}
    class_weight : dict, "balanced" or None, default=None
        A weight for each label, which multiplies `sample_weight`. `"balanced"` gives every class
        the same total weight. It requires a `y` with one column.

    Attributes
    ----------
    classes_ : ndarray or list of ndarray
        The sorted class labels, with one array per column for a multiclass-multioutput `y`. Each
        class has one network output, so a binary classifier has two.
    {common_attributes}

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> NetworkClassifier(random_state=0).fit(X, y).predict(X[::50]).tolist()
    [0, 1, 2]
    """

    class_weight: Mapping[Any, float] | str | None = None

    @available_if(check_partial_fit_solver)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one epoch on a batch, at a constant learning rate.

        The preprocessing is updated with each batch. If the call raises an exception or is
        interrupted, the estimator is unchanged.

        Parameters
        ----------
        X : data frame or array-like of shape (n_samples, n_features)
            The inputs of the batch.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The class labels of the batch.
        classes : array-like, optional
            The class labels of all batches, with one array per column for a
            multiclass-multioutput `y`. Required in the first call.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights for the loss.

        Returns
        -------
        self
            The updated estimator.

        Examples
        --------
        >>> model = NetworkClassifier().partial_fit([[0.5]], ["no"], classes=["no", "yes"])
        >>> model.partial_fit([[2.0]], ["yes"]).t_
        2
        """
        if self.class_weight == "balanced":
            raise ValueError(
                'partial_fit does not support class_weight="balanced", which needs the class '
                "counts of all rows. Pass a dict of weights."
            )
        classes = convert_to_host(classes, "classes")
        if not self.__sklearn_is_fitted__():
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
        elif classes is not None and _flatten_classes(classes) != _flatten_classes(self.classes_):
            raise ValueError(f"classes is {classes}, but was {self.classes_} at the first call.")
        return self._partial_fit(X, y, sample_weight, classes)

    def predict(self, X: Any) -> Array:
        """Predict the most probable labels.

        Parameters
        ----------
        X : data frame or array-like of shape (n_samples, n_features)
            The inputs, with the same columns as in training.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The labels. A multilabel prediction is 1 where the probability exceeds 0.5.

        Examples
        --------
        >>> model = NetworkClassifier(random_state=0).fit([[0], [1]] * 20, ["no", "yes"] * 20)
        >>> model.predict([[1], [0]]).tolist()
        ['yes', 'no']
        """
        outputs = self._predict_outputs(X)
        return self._label_encoder.decode(outputs)

    def predict_proba(self, X: Any) -> Array:
        """Predict the class probabilities.

        Parameters
        ----------
        X : data frame or array-like of shape (n_samples, n_features)
            The inputs, with the same columns as in training.

        Returns
        -------
        ndarray of shape (n_samples, n_classes), or list of ndarray
            The probabilities, in the order of `classes_`. For a multiclass-multioutput `y`, a
            list with one array per column.

        Examples
        --------
        >>> model = NetworkClassifier(random_state=0).fit([[0], [1]] * 20, ["no", "yes"] * 20)
        >>> model.predict_proba([[1]]).round(1).tolist()
        [[0.0, 1.0]]
        """
        outputs = self._predict_outputs(X)
        return self._label_encoder.compute_probabilities(outputs)

    def predict_log_proba(self, X: Any) -> Array:
        """Predict the natural logarithm of the class probabilities.

        Parameters
        ----------
        X : data frame or array-like of shape (n_samples, n_features)
            The inputs, with the same columns as in training.

        Returns
        -------
        ndarray of shape (n_samples, n_classes), or list of ndarray
            The logarithm of `predict_proba(X)`.

        Examples
        --------
        >>> model = NetworkClassifier(random_state=0).fit([[0], [1]] * 20, ["no", "yes"] * 20)
        >>> model.predict_log_proba([[1]]).argmax(axis=1).tolist()
        [1]
        """
        probabilities = self.predict_proba(X)
        with np.errstate(divide="ignore"):
            if isinstance(probabilities, list):
                return [np.log(array) for array in probabilities]
            return np.log(probabilities)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy of `predict(X)`.

        Parameters
        ----------
        X : data frame or array-like of shape (n_samples, n_features)
            The inputs, with the same columns as in training.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The true labels.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row in the mean.

        Returns
        -------
        float
            The fraction of the rows in which every label is correct (subset accuracy).

        Examples
        --------
        >>> model = NetworkClassifier(random_state=0).fit([[0], [1]] * 20, ["no", "yes"] * 20)
        >>> model.score([[0], [1]], ["no", "no"])
        0.5
        """
        predictions = self.predict(X)
        y = validate_labels(align_columns(y, self._target_column_labels, "y"))
        sample_weight = convert_to_host(sample_weight, "sample_weight")
        if isinstance(self._label_encoder, MultioutputEncoder):  # accuracy_score rejects this y
            return float(np.average(np.all(predictions == y, axis=1), weights=sample_weight))
        return accuracy_score(y, predictions, sample_weight=sample_weight)

    def _score_outputs(self, outputs: Array, dataset: Dataset) -> float:
        predictions = self._encode_targets(self._label_encoder.decode(outputs))
        is_correct = (predictions == dataset.y).reshape(dataset.row_count, -1).all(axis=1)
        return float(np.average(is_correct, weights=dataset.sample_weight))

    def _validate_targets(self, y: Any) -> Array:
        return validate_labels(y)

    def _fit_classes(self, y: Array, declared_classes: Any) -> None:
        self._label_encoder = create_label_encoder(y, declared_classes)
        self.classes_ = self._label_encoder.classes

    def _apply_class_weight(
        self, training: Dataset, validation: Dataset | None
    ) -> tuple[Dataset, Dataset | None]:
        if self.class_weight is None:
            return training, validation
        class_weights = self._compute_class_weights(training)

        def apply_weights(dataset: Dataset) -> Dataset:
            sample_weight = 1.0 if dataset.sample_weight is None else dataset.sample_weight
            row_weights = class_weights[self._encode_targets(dataset.y)]
            return dataset._replace(sample_weight=sample_weight * row_weights)

        return apply_weights(training), None if validation is None else apply_weights(validation)

    def _compute_class_weights(self, training: Dataset) -> Array:
        if not isinstance(self._label_encoder, MulticlassEncoder):
            raise ValueError(
                f"class_weight requires a y with one column, but y has shape {training.y.shape}. "
                "Use sample_weight instead."
            )
        classes = self._label_encoder.classes
        if self.class_weight == "balanced":
            class_indices = self._encode_targets(training.y)
            totals = np.bincount(class_indices, training.sample_weight, len(classes))
            return totals.mean() / np.where(totals > 0, totals, np.inf)
        if not isinstance(self.class_weight, Mapping):
            raise ValueError(
                f'class_weight must be a dict or "balanced", not {self.class_weight!r}.'
            )
        weights = compute_class_weight(dict(self.class_weight), classes=classes, y=training.y)
        if not np.all((weights >= 0) & np.isfinite(weights)):
            raise ValueError(
                f"The values of class_weight must be finite and at least 0: {self.class_weight}."
            )
        return weights

    def _get_strata(self, y: Array) -> Array | None:
        return self._encode_targets(y) if y.ndim == 1 else None

    def _get_output_count_and_loss(self) -> tuple[int, str]:
        return self._label_encoder.output_count, self._label_encoder.loss

    def _encode_targets(self, y: Array) -> Array:
        return self._label_encoder.encode(y)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _flatten_classes(classes: Any) -> set[Any]:
    """Return the set of labels in `classes`, whose items are labels or arrays of labels."""
    labels = set()
    for item in classes:
        labels.update(np.ravel(item).tolist())
    return labels
