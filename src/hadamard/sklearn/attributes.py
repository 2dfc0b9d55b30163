"""The fitted attributes that are derived from an estimator's network and loss curves."""

from hadamard.program import Array
from hadamard.sklearn.architecture import Architecture
from hadamard.sklearn.weights import ParameterList


class AttributeMixin:
    loss_curve_: list[float]
    validation_scores_: list[float] | None
    best_iter_: int | None
    _architecture: Architecture

    @property
    def loss_(self) -> float:
        """The training loss of the last epoch."""
        return self.loss_curve_[-1]

    @property
    def best_loss_(self) -> float | None:
        """The lowest training loss, or None after early stopping."""
        return min(self.loss_curve_) if self.best_iter_ is None else None

    @property
    def best_validation_score_(self) -> float | None:
        """The highest of `validation_scores_`, or None without a validation set."""
        return max(self.validation_scores_) if self.validation_scores_ else None

    @property
    def n_layers_(self) -> int:
        """The number of layers, including the input and the output."""
        return len(self._architecture.hidden_widths) + 2

    @property
    def n_outputs_(self) -> int:
        """The number of outputs of `network_`."""
        return self._architecture.output_count

    @property
    def out_activation_(self) -> str:
        """The name of the output activation, as in scikit-learn's MLP."""
        name = self._architecture.output_activation
        return "logistic" if name == "sigmoid" else name

    @property
    def coefs_(self) -> list[Array]:
        """The weights, each of shape `(inputs, outputs)`. Assigning an element sets that layer."""
        return ParameterList(self, ".weight")

    @coefs_.setter
    def coefs_(self, arrays: list[Array]) -> None:
        self.coefs_[:] = arrays

    @property
    def intercepts_(self) -> list[Array]:
        """The biases, assignable like `coefs_`. A layer before batch normalization has none."""
        return ParameterList(self, ".bias")

    @intercepts_.setter
    def intercepts_(self, arrays: list[Array]) -> None:
        self.intercepts_[:] = arrays
