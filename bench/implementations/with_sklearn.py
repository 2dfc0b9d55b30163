"""scikit-learn's MLP, with L2 penalty, momentum and early stopping disabled to match hadamard."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor

from bench.timing import Call
from bench.workloads import LEARNING_RATE, Workload, generate_data, generate_parameters

_ESTIMATORS = {"quadratic": MLPRegressor, "cross_entropy": MLPClassifier}
_WARMUP_ROW_COUNT = 2_000  # enough to contain every class


class Trainer:
    def __init__(self, workload: Workload) -> None:
        self.estimator = _ESTIMATORS[workload.loss](
            hidden_layer_sizes=workload.widths[1:-1],
            activation="logistic" if workload.activation == "sigmoid" else workload.activation,
            solver=workload.optimizer,
            batch_size=workload.batch_size,
            learning_rate_init=LEARNING_RATE,
            alpha=0,
            momentum=0,
            nesterovs_momentum=False,
            n_iter_no_change=np.inf,
            warm_start=True,
            random_state=0,
        )
        # The estimator allocates its weights only in the first `fit`.
        x, y = generate_data(workload)
        row_count = max(workload.batch_size, _WARMUP_ROW_COUNT)
        self.fit(x[:row_count], y[:row_count], epochs=1)
        values = list(generate_parameters(workload).values())
        self.estimator.coefs_ = [weight.T.copy() for weight in values[::2]]
        self.estimator.intercepts_ = values[1::2]
        self.parameter_names = list(generate_parameters(workload))

    def fit(self, x: np.ndarray, y: np.ndarray, epochs: int, *, shuffle: bool = True) -> None:
        self.estimator.set_params(max_iter=epochs, shuffle=shuffle)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            self.estimator.fit(x, y.squeeze())

    def get_parameters(self) -> dict[str, np.ndarray]:
        arrays = []
        for weight, bias in zip(self.estimator.coefs_, self.estimator.intercepts_, strict=True):
            arrays += [weight.T, bias]
        return dict(zip(self.parameter_names, arrays, strict=True))


def prepare_fit(workload: Workload, device: str, epochs: int, search_mode: str) -> Call:
    """`device` and `search_mode` are unused: scikit-learn has one device and one variant."""
    trainer, (x, y) = Trainer(workload), generate_data(workload)
    return lambda: trainer.fit(x, y, epochs)
