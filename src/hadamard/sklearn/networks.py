"""Creates the networks that an estimator trains, and adapts `network_` to new features."""

from dataclasses import replace
from typing import Any, NamedTuple

from scipy import sparse

from hadamard.network import Network
from hadamard.program import Array
from hadamard.sklearn import defaults
from hadamard.sklearn.architecture import INPUT_WEIGHT, Architecture
from hadamard.sklearn.dataset import Dataset, compute_digest
from hadamard.sklearn.ensemble import Ensemble, Group, create_ensemble
from hadamard.sklearn.features import FeatureMixin
from hadamard.sklearn.preparation import TablePreparation
from hadamard.sklearn.training import TrainingResult
from hadamard.sklearn.weights import transfer_input_layer


class _SavedRun(NamedTuple):
    """The members behind `network_`, which `warm_start` can train further on the same rows."""

    ensemble: Ensemble
    key: tuple[object, ...]  # from `_compute_run_key`


class NetworkMixin(FeatureMixin):
    """Owns `network_`."""

    network_: Network
    _architecture: Architecture  # of `network_`
    _network_arguments: dict[str, Any]  # the immutable arguments that `network_` was built with
    _saved_run: _SavedRun | None

    def _get_output_count_and_loss(self) -> tuple[int, str]:
        raise NotImplementedError

    def _initialize_output_layer(self, network: Network) -> None:
        """Adjust the output layer of an untrained network."""

    def _create_member_architecture(self, batch_size: int, *, is_averaged: bool) -> Architecture:
        table_sizes = self.preparation_._get_table_sizes() if self.preparation_ else ()
        output_count, loss = self._get_output_count_and_loss()
        return self._create_architecture(
            self._is_constant_input,
            table_sizes,
            output_count,
            loss,
            batch_size,
            is_averaged=is_averaged,
        )

    def _create_stream_network(self, row_count: int) -> None:
        batch_size = self._get_batch_size(row_count)
        self._architecture = self._create_member_architecture(batch_size, is_averaged=False)
        self.network_ = self._architecture.create_network(self._draw_seed())
        self._initialize_output_layer(self.network_)
        self._saved_run = None

    def _create_ensemble(
        self,
        training: Dataset,
        strata: Array | None,
        seed: int,
        *,
        has_validation: bool,
        use_early_stopping: bool,
    ) -> Ensemble:
        row_count = training.row_count
        # Averaging keeps several copies of the weights, which sparse inputs make too large.
        can_average = not sparse.issparse(training.x) and has_validation == use_early_stopping
        schedule = self._get_schedule(can_average=can_average)
        is_averaged = schedule == "averaged"
        folds = []
        if not has_validation and self._needs_folds(schedule, training):
            folds = training.create_folds(defaults.choose_fold_size(row_count), strata, seed)
        can_compare_groups = is_averaged and (has_validation or bool(folds))
        batch_size = min(self._get_batch_size(row_count), row_count)
        ensemble = create_ensemble(
            self._create_member_architecture(batch_size, is_averaged=is_averaged),
            self._get_member_count(is_averaged=is_averaged),
            seed,
            folds,
            group_count=len(defaults.REGULARIZATION_LEVELS) if can_compare_groups else 1,
            is_averaged=is_averaged,
        )
        for group in ensemble.groups:
            for network in group.networks:
                self._initialize_output_layer(network)
        return ensemble

    def _needs_folds(self, schedule: str, training: Dataset) -> bool:
        """Return whether held-out folds should end the training before it overfits."""
        if training.row_count < defaults.MIN_HOLDOUT_DATASET_ROWS:
            return False
        if schedule == "averaged":
            return True
        if schedule == "cosine" or self.solver == "lbfgs" or sparse.issparse(training.x):
            return False
        safe_epoch_count = defaults.choose_epoch_count(training.row_count, is_sparse=False)
        if self.solver == "sgd":
            safe_epoch_count = defaults.MLP_MAX_ITER
        return self._get_epoch_limit(schedule, training) > safe_epoch_count

    def _resume_ensemble(self, training: Dataset, validation: Dataset | None) -> Ensemble:
        """Return the saved members if they are still valid, and otherwise `network_` itself."""
        if self._saved_run and self._saved_run.key == self._compute_run_key(training, validation):
            return self._saved_run.ensemble.copy()
        return Ensemble(self._architecture, [Group([self.network_], 1)], 1)

    def _store_network(
        self,
        ensemble: Ensemble,
        result: TrainingResult,
        training: Dataset,
        validation: Dataset | None,
        seed: int,
    ) -> None:
        """Set `network_` to one network that computes the mixture of `result`."""
        architecture, members = ensemble.architecture, result.mixture.members
        self._saved_run = None
        if len(members) == 1 and ensemble.average is None:  # its optimizer state is kept
            self._architecture, self.network_ = architecture, ensemble.groups[0].networks[-1]
            if result.holdout is not None:  # the best epoch may be an earlier one
                self.network_.set_parameters(members[0])
            return
        self._architecture = replace(architecture, merged_count=len(members))
        self.network_ = self._architecture.create_network(seed)
        self.network_.set_parameters(architecture.merge_parameters(*result.mixture))
        if self.warm_start:
            self._saved_run = _SavedRun(ensemble, self._compute_run_key(training, validation))

    def _compute_run_key(self, training: Dataset, validation: Dataset | None) -> tuple[object, ...]:
        """Return a value that changes with the rows, the training method or `network_`."""
        network_digest = compute_digest(*self.network_.parameters.values())
        has_validation = validation is not None
        method = self.solver, self.learning_rate, self.early_stopping, has_validation
        # The repr lists the frozen layers.
        return training.compute_digest(), network_digest, repr(self.network_), method

    def _adapt_input_layer(self, previous: TablePreparation | None) -> None:
        """Adapt `network_` to the current features, after an update of `previous`."""
        was_constant, is_constant = self._architecture.is_constant_input, self._is_constant_input
        self._architecture = replace(self._architecture, is_constant_input=is_constant)
        current, seed = self.preparation_, self.network_.seed
        parameters = None
        if previous is not None and current is not None and not current._shares_encoders(previous):
            parameters = transfer_input_layer(self.network_.parameters, previous, current)
        if was_constant.all() and not is_constant.all():
            # No gradient passes through a first layer of zeros, so it is initialized now.
            initial_weight = self._architecture.create_network(seed).parameters[INPUT_WEIGHT]
            parameters = (parameters or self.network_.parameters) | {INPUT_WEIGHT: initial_weight}
        if parameters is not None:
            if len(is_constant) != len(was_constant):
                self.network_ = self._architecture.create_network(seed)
            self.network_.set_parameters(parameters)

    def _check_network_arguments(self) -> None:
        arguments = self._get_network_arguments()
        for name, fitted_value in self._network_arguments.items():
            if arguments[name] != fitted_value:
                raise ValueError(
                    f"{name} is {arguments[name]!r}, but the network was built with "
                    f"{fitted_value!r}. Restore that value to resume training, or call fit with "
                    "warm_start=False."
                )
