"""Reads a fitted `MLPClassifier` or `MLPRegressor`."""

from typing import Any

from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.utils.validation import check_is_fitted

from hadamard.conversion.description import LayerState, NetworkDescription

_LOSS_BY_OUTPUT = {
    "identity": "quadratic",
    "exp": "poisson",
    "logistic": "binary_cross_entropy",
    "softmax": "cross_entropy",
}


def describe_mlp(mlp: Any) -> NetworkDescription:
    if not isinstance(mlp, MLPClassifier | MLPRegressor):
        raise TypeError(
            "mlp must be an MLPClassifier or MLPRegressor from sklearn.neural_network, not a "
            f"{type(mlp).__module__}.{type(mlp).__name__}. For a Pipeline, pass its last step."
        )
    check_is_fitted(mlp)
    arguments = {
        "layers": [len(mlp.coefs_[0]), *map(len, mlp.intercepts_)],
        "activation": "sigmoid" if mlp.activation == "logistic" else mlp.activation,
        "loss": _LOSS_BY_OUTPUT[mlp.out_activation_],
        "dtype": mlp.coefs_[0].dtype,
    }
    layer_states = [
        LayerState({"weight": weight.T, "bias": bias})
        for weight, bias in zip(mlp.coefs_, mlp.intercepts_, strict=True)
    ]
    columns = tuple(getattr(mlp, "feature_names_in_", ())) or None
    return NetworkDescription(
        arguments, layer_states, columns=columns, has_class_targets=isinstance(mlp, MLPClassifier)
    )
