"""The epoch loop of `fit`: its learning rate, its stopping criteria and its loss curves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sklearn.exceptions import ConvergenceWarning

from hadamard.equations.schedules import Cosine
from hadamard.errors import warn_caller
from hadamard.program import Array
from hadamard.sklearn import defaults
from hadamard.sklearn.dataset import Dataset
from hadamard.sklearn.ensemble import Ensemble, Mixture
from hadamard.sklearn.lbfgs import run_lbfgs
from hadamard.sklearn.parameters import Hyperparameters
from hadamard.sklearn.stopping import Plateau
from hadamard.utils.indexing import ceil_div

# learning_rate="adaptive" divides the rate by this at each plateau, until it reaches the minimum.
_ADAPTIVE_DIVISOR, _MIN_ADAPTIVE_LR = 5, 1e-6
_EVALUATION_GROWTH = 1.2  # the ratio of the epoch counts at consecutive evaluations of the folds


class TrainingResult(NamedTuple):
    mixture: Mixture
    holdout_logits: Array | None = None
    holdout: Dataset | None = None  # rows that the members did not train on


class TrainingMixin(Hyperparameters):
    """Trains an `Ensemble` on datasets that are already encoded."""

    loss_curve_: list[float]
    validation_loss_curve_: list[float]
    validation_scores_: list[float] | None
    best_iter_: int | None
    n_iter_: int
    t_: int

    def _score_outputs(self, outputs: Array, dataset: Dataset) -> float:
        """Return the value of `score` for a network's `outputs` and the encoded targets."""
        raise NotImplementedError

    def _train_ensemble(
        self,
        ensemble: Ensemble,
        training: Dataset,
        validation: Dataset | None,
        *,
        use_early_stopping: bool,
    ) -> TrainingResult:
        self.n_iter_, self.best_iter_ = 0, None
        if self.solver == "lbfgs":
            return self._train_with_lbfgs(ensemble, training)
        schedule = self._get_schedule(can_average=ensemble.average is not None)
        epoch_limit = self._get_epoch_limit(schedule, training)
        plateau = self._create_plateau(schedule, use_early_stopping=use_early_stopping)
        batch_size = self._get_batch_size(training.row_count)
        step_count = epoch_limit * ceil_div(training.row_count, batch_size)
        if schedule == "cosine" and ensemble.groups[0].networks[0].steps:
            # An equal schedule would resume from its end, where the learning rate is zero.
            # Zero epochs at a constant rate make the next schedule start from its first step.
            self._train_epochs(ensemble, training, 0, self.learning_rate_init)

        initial_lr = ensemble.architecture.scale_learning_rate(self.learning_rate_init)
        lr, result, has_converged = initial_lr, None, False
        checks_each_epoch = bool(plateau or validation or self.verbose)
        next_evaluation = 0
        while self.n_iter_ < epoch_limit and not has_converged:
            epochs = epoch_limit - self.n_iter_
            if checks_each_epoch:
                epochs = 1
            elif ensemble.has_folds:
                epochs = min(epochs, max(1, next_evaluation - ensemble.epoch_count))
            if schedule == "invscaling":
                lr = self._apply_inverse_scaling(initial_lr, self.t_)
            rate = Cosine(lr, step_count) if schedule == "cosine" else lr
            self._train_epochs(ensemble, training, epochs, rate)

            is_due = ensemble.epoch_count >= next_evaluation or self.n_iter_ == epoch_limit
            if ensemble.has_folds and is_due:
                ensemble.evaluate_folds(training, can_stop=self.n_iter_no_change < math.inf)
                next_evaluation = int(ensemble.epoch_count * _EVALUATION_GROWTH)
                has_converged = not any(group.is_active for group in ensemble.groups)
            if validation:
                epoch_result = self._validate_epoch(ensemble, validation)
                is_best = plateau and plateau.record_loss(self.validation_loss_curve_[-1])
                if use_early_stopping and is_best:
                    self.best_iter_ = len(self.loss_curve_) - 1
                if is_best or not use_early_stopping or result is None:
                    result = epoch_result
            elif plateau:
                plateau.record_loss(self.loss_curve_[-1])
            if plateau and plateau.is_reached:
                if schedule == "adaptive" and lr > _MIN_ADAPTIVE_LR:
                    lr, plateau.stall_count = lr / _ADAPTIVE_DIVISOR, 0
                else:
                    has_converged = True

        can_converge = plateau is not None or ensemble.has_folds
        if can_converge and not has_converged and self.n_iter_ == self.max_iter:
            _warn_unconverged(f"max_iter={self.max_iter}")
        if ensemble.has_folds:
            return TrainingResult(*ensemble.mix_best_checkpoints(training))
        return result or TrainingResult(ensemble.mix_equally())

    def _create_plateau(self, schedule: str, *, use_early_stopping: bool) -> Plateau | None:
        """Return the criterion that `tol` and `n_iter_no_change` define, if it applies."""
        tolerance = self.tol
        if tolerance is None and use_early_stopping:
            tolerance = 0.0
        if tolerance is None and schedule not in ("averaged", "cosine"):
            tolerance = defaults.TOLERANCE
        return None if tolerance is None else Plateau(tolerance, self.n_iter_no_change)

    def _train_epochs(
        self, ensemble: Ensemble, training: Dataset, epochs: int, lr: float | Cosine
    ) -> None:
        row_count = training.row_count
        if ensemble.average:
            shapes = ensemble.architecture.get_input_shapes()
            levels = defaults.REGULARIZATION_LEVELS[: len(ensemble.groups)]
            optimizers = [
                self._create_proximal_optimizer(row_count, level, shapes) for level in levels
            ]
        else:
            optimizers = [self._create_optimizer(row_count, lr, ensemble.architecture)]
        options = self._get_fit_options(row_count)
        self._record_losses(ensemble.train(training, epochs, optimizers, **options), row_count)

    def _validate_epoch(self, ensemble: Ensemble, validation: Dataset) -> TrainingResult:
        mixture, logits = ensemble.mix_on_validation_set(validation)
        score = self._score_outputs(ensemble.architecture.compute_outputs(logits), validation)
        self.validation_loss_curve_.append(ensemble.compute_loss(logits, validation))
        self.validation_scores_ = [*(self.validation_scores_ or ()), score]
        if self.verbose:
            print(f"  validation loss {self.validation_loss_curve_[-1]:.6g}, score {score:.6g}")
        return TrainingResult(mixture, logits, validation)

    def _train_with_lbfgs(self, ensemble: Ensemble, training: Dataset) -> TrainingResult:
        max_iter = defaults.MLP_MAX_ITER if self.max_iter == "auto" else int(self.max_iter)
        tolerance = defaults.TOLERANCE if self.tol is None else self.tol
        [group] = ensemble.groups
        runs = [
            run_lbfgs(net, training, max_iter, self.max_fun, tolerance) for net in group.networks
        ]
        self._record_losses(max((losses for losses, _ in runs), key=len), training.row_count)
        if not all(has_converged for _, has_converged in runs):
            if self.n_iter_ < max_iter:
                _warn_unconverged(f"max_fun={self.max_fun}")
            elif self.max_iter != "auto":
                _warn_unconverged(f"max_iter={self.max_iter}")
        return TrainingResult(ensemble.mix_equally())

    def _record_losses(self, losses: Sequence[float], row_count: int) -> None:
        for loss in losses:
            self.loss_curve_.append(loss)
            self.n_iter_ += 1
            self.t_ += row_count
            if self.verbose:
                print(f"Iteration {len(self.loss_curve_)}: loss {loss:.6g}")


def _warn_unconverged(limit: str) -> None:
    warn_caller(
        f"Training reached {limit} before it converged. Raise that limit for a lower loss.",
        ConvergenceWarning,
    )
