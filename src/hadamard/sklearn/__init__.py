"""scikit-learn estimators that preprocess raw tabular data and train a `Network` on it."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ImportError(
        'hadamard.sklearn needs scikit-learn. In a clone of hadamard, run: pip install ".[sklearn]"'
    )

from hadamard.sklearn.classifier import NetworkClassifier
from hadamard.sklearn.migration import register_legacy_classes
from hadamard.sklearn.preparation import TablePreparation
from hadamard.sklearn.regressor import NetworkRegressor

__all__ = ["NetworkClassifier", "NetworkRegressor", "TablePreparation"]

register_legacy_classes()
