"""The constructor arguments of both estimators, and the network and optimizer they define."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_random_state, check_scalar

from hadamard.equations.optimizer import Optimizer, Rate
from hadamard.equations.optimizers import SGD, AdamW, RMSProp
from hadamard.equations.proximal import ProximalAdamW
from hadamard.program import Array, Shape
from hadamard.sklearn import defaults
from hadamard.sklearn.architecture import Architecture
from hadamard.sklearn.dataset import Dataset
from hadamard.utils.validation import validate_bool

NETWORK_LOSS_NAMES = {
    "squared_error": "quadratic",
    "absolute_error": "absolute",
    "huber": "huber",
    "poisson": "poisson",
}
_CHOICES = {
    "solver": ("adam", "sgd", "rmsprop", "lbfgs"),
    "learning_rate": ("auto", "cosine", "constant", "invscaling", "adaptive"),
}
_FLAGS = ("shuffle", "warm_start", "nesterovs_momentum", "prepare", "batch_norm", "residual", "jit")
# Arguments that define the network, and so cannot change when training resumes.
_NETWORK_ARGUMENTS = (
    "activation", "alpha", "backend", "batch_norm", "dropout", "dtype", "jit", "l1", "l2", "loss",
    "n_estimators", "precision", "prepare", "residual", "threads",
)  # fmt: skip


@dataclass(eq=False, repr=False)
class Hyperparameters:
    """The fields are documented in docstrings.py. As in scikit-learn, `fit` validates them."""

    hidden_layer_sizes: Any = "auto"
    activation: Any = "relu"
    _: KW_ONLY
    solver: str = "adam"
    alpha: float = 0.0
    batch_size: int | str = "auto"
    learning_rate: str = "auto"
    learning_rate_init: float = 0.006
    power_t: float = 0.5
    max_iter: int | str = "auto"
    shuffle: bool = True
    random_state: Any = None
    tol: float | None = None
    verbose: bool = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool | str = "auto"
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    n_estimators: int | str = "auto"
    prepare: bool = True
    dropout: float | str = "auto"
    weight_decay: float | str = "auto"
    l1: float = 0.0
    l2: float = 0.0
    batch_norm: bool = False
    residual: bool = False
    clip_norm: float | None = None
    backend: str = "numpy"
    dtype: Any = "float32"
    precision: str = "full"
    threads: int | None = None
    jit: bool = True

    def _validate_hyperparameters(self) -> None:
        """Validate the arguments that `Network` does not validate under the same name."""
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        for name in _FLAGS:
            validate_bool(name, getattr(self, name))
        if self.early_stopping != "auto":
            validate_bool('early_stopping, if not "auto",', self.early_stopping)
        if not isinstance(self.verbose, Integral):  # scikit-learn accepts a verbosity level
            validate_bool("verbose, if not an integer,", self.verbose)
        for name in ("batch_size", "max_iter", "n_estimators"):
            if getattr(self, name) != "auto":
                check_scalar(getattr(self, name), name, Integral, min_val=1)
        for width in self._get_hidden_widths() or ():
            check_scalar(width, "each of hidden_layer_sizes", Integral, min_val=1)
        if self.n_iter_no_change != math.inf:
            check_scalar(self.n_iter_no_change, "n_iter_no_change", Integral, min_val=1)
        check_scalar(self.max_fun, "max_fun", Integral, min_val=1)
        check_scalar(self.power_t, "power_t", Real, min_val=0)
        check_scalar(self.alpha, "alpha", Real, min_val=0)
        check_scalar(self.tol or 0, "tol", Real, min_val=0)
        for name, limit in (("learning_rate_init", math.inf), ("validation_fraction", 1)):
            value = check_scalar(getattr(self, name), name, Real)
            if not 0 < value < limit:  # unlike the bounds of check_scalar, this rejects NaN
                raise ValueError(f"{name} must be above 0 and below {limit}, not {value}.")
        self._validate_combinations()

    def _validate_combinations(self) -> None:
        if self.solver == "lbfgs" and (self.dropout not in ("auto", 0) or self.batch_norm):
            raise ValueError(
                'solver="lbfgs" needs a deterministic loss, but dropout is '
                f"{self.dropout!r} and batch_norm is {self.batch_norm}. Omit both."
            )
        if self._has_softmax_layers() and self.n_estimators not in ("auto", 1):
            raise ValueError(
                f'n_estimators is {self.n_estimators}, but members with activation="softmax" '
                "cannot be merged into one network. Pass n_estimators=1."
            )

    def _has_softmax_layers(self) -> bool:
        return getattr(self.activation, "name", self.activation) == "softmax"

    def _get_hidden_widths(self) -> list[int] | None:
        """Return `hidden_layer_sizes` as a list, or None if it is "auto"."""
        sizes = self.hidden_layer_sizes
        if isinstance(sizes, str) and sizes == "auto":
            return None
        return list(sizes) if np.iterable(sizes) else [sizes]

    def _get_network_arguments(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self).items() if name in _NETWORK_ARGUMENTS}
        return {"hidden_layer_sizes": self._get_hidden_widths(), **values}

    def _get_schedule(self, *, can_average: bool) -> str:
        """Return a value of `learning_rate` other than "auto", or else "averaged"."""
        # As in scikit-learn's MLP, Adam ignores "invscaling" and "adaptive".
        if self.solver == "adam" and self.learning_rate not in ("cosine", "constant"):
            return "averaged" if can_average else "cosine"
        if self.learning_rate == "auto":
            return "cosine" if self.solver == "rmsprop" else "constant"
        return self.learning_rate

    def _get_member_count(self, *, is_averaged: bool) -> int:
        if self.n_estimators != "auto":
            return int(self.n_estimators)
        is_default = self._get_hidden_widths() is None and not self._has_softmax_layers()
        return defaults.MEMBER_COUNT if is_averaged and is_default else 1

    def _get_dropout(self, *, is_averaged: bool) -> Any:
        if self.dropout != "auto":
            return self.dropout
        return 0.0 if is_averaged or self.solver in ("sgd", "lbfgs") else defaults.DROPOUT

    def _get_batch_size(self, row_count: int) -> int:
        if self.solver == "lbfgs":
            return row_count
        if self.batch_size == "auto":
            return defaults.choose_batch_size(row_count)
        return int(self.batch_size)

    def _get_epoch_limit(self, schedule: str, training: Dataset) -> int:
        """Return the most epochs of one `fit`. A stopping criterion may end it earlier."""
        if schedule == "averaged":
            auto_limit = defaults.choose_epoch_limit(training.row_count)
        else:
            is_sparse = sparse.issparse(training.x)
            auto_limit = defaults.choose_epoch_count(training.row_count, is_sparse=is_sparse)
        if self.max_iter == "auto":
            return auto_limit
        max_iter = int(self.max_iter)
        is_requested = schedule == self.learning_rate or schedule == "constant"
        if is_requested or self.n_iter_no_change == math.inf:
            return max_iter
        # Only the averaged schedule stops when it overfits, so only it may run longer.
        return min(max_iter, 2 * auto_limit if schedule == "averaged" else auto_limit)

    def _apply_inverse_scaling(self, lr: float, seen_row_count: int) -> float:
        return lr / (seen_row_count + 1) ** self.power_t

    def _get_fit_options(self, row_count: int) -> dict[str, Any]:
        batch_size = self._get_batch_size(row_count)
        return {"batch_size": batch_size, "shuffle": self.shuffle, "clip_norm": self.clip_norm}

    def _create_architecture(
        self,
        is_constant_input: Array,
        table_sizes: tuple[int, ...],
        output_count: int,
        loss: str,
        batch_size: int,
        *,
        is_averaged: bool,
    ) -> Architecture:
        """Return the architecture of one member."""
        is_ensemble = self._get_member_count(is_averaged=is_averaged) > 1
        widths = self._get_hidden_widths()
        is_narrow = is_ensemble or len(is_constant_input) > defaults.MAX_WIDE_NETWORK_INPUTS
        auto_widths = defaults.NARROW_HIDDEN_WIDTHS if is_narrow else defaults.HIDDEN_WIDTHS
        return Architecture(
            is_constant_input,
            table_sizes,
            auto_widths if widths is None else tuple(widths),
            output_count,
            activation="sigmoid" if self.activation == "logistic" else self.activation,
            batch_norm=self.batch_norm,
            residual=self.residual,
            dropout=self._get_dropout(is_averaged=is_averaged),
            network_options={
                "loss": loss,
                "l1": self.l1,
                "l2": self.l2 + self.alpha / batch_size,  # as in scikit-learn's MLP
                "backend": self.backend,
                "dtype": self.dtype,
                "precision": self.precision,
                "threads": self.threads,
                "jit": self.jit,
            },
            is_ensemble=is_ensemble,
        )

    def _draw_seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _create_optimizer(self, row_count: int, lr: Rate, architecture: Architecture) -> Optimizer:
        """Return the optimizer for a `fit` on `row_count` rows, without weight averaging."""
        auto_weight_decay = defaults.FALLBACK_WEIGHT_DECAY
        if self.prepare:
            unit_count = sum(architecture.hidden_widths)
            auto_weight_decay = defaults.choose_weight_decay(row_count, unit_count)
        return self._build_solver(lr, auto_weight_decay)

    def _create_proximal_optimizer(
        self, row_count: int, level: defaults.Regularization, shapes: tuple[Shape, ...]
    ) -> Optimizer:
        """Return the optimizer of one group in the averaged schedule."""
        return ProximalAdamW(
            self.learning_rate_init,
            betas=(self.beta_1, self.beta_2),
            eps=self.epsilon,
            weight_decay=self._get_weight_decay(level.compute_weight_decay(row_count)),
            threshold=level.compute_threshold(self._get_batch_size(row_count), row_count),
            shapes=shapes,
        )

    def _create_stream_optimizer(self, row_count: int, lr: float) -> Optimizer:
        """Return the optimizer for one `partial_fit` call on `row_count` rows."""
        batch_size = self._get_batch_size(row_count)
        if self.batch_size == "auto" and row_count < batch_size:
            lr = lr * math.sqrt(row_count / batch_size)  # a smaller batch has a noisier gradient
        return self._build_solver(lr, defaults.FALLBACK_WEIGHT_DECAY)

    def _get_weight_decay(self, auto_weight_decay: float) -> Any:
        return auto_weight_decay if self.weight_decay == "auto" else self.weight_decay

    def _build_solver(self, lr: Rate, auto_weight_decay: float) -> Optimizer:
        """Return the optimizer that `solver` names."""
        if self.solver == "sgd":
            return SGD(lr, self.momentum, bool(self.nesterovs_momentum and self.momentum))
        if self.solver == "rmsprop":
            return RMSProp(lr, eps=self.epsilon)
        weight_decay = self._get_weight_decay(auto_weight_decay)
        return AdamW(lr, weight_decay, betas=(self.beta_1, self.beta_2), eps=self.epsilon)
