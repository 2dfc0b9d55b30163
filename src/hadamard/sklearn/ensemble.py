"""Trains the members of an ensemble, and weights them by their loss on held-out rows."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, count, cycle, islice
from typing import Any, NamedTuple, Self

import numpy as np

from hadamard.api import fit_many
from hadamard.equations.average_layer import WeightAverage
from hadamard.equations.losses import encode_one_hot, resolve_loss
from hadamard.equations.optimizer import Optimizer
from hadamard.network import Network
from hadamard.program import Array, Arrays
from hadamard.sklearn.architecture import Architecture
from hadamard.sklearn.dataset import Dataset

# A group stops after this many evaluations that lower its holdout loss by less than this fraction.
_PATIENCE = 3
_SMALL_HOLDOUT_ROWS, _SMALL_HOLDOUT_PATIENCE = 50, 8  # such a loss is noisy, and epochs are short
_MIN_RELATIVE_GAIN = 0.002
_SLOW_START_EPOCHS = 20  # before this epoch, any gain is enough
_MIXING_WEIGHTS = np.linspace(0, 1, 11)


class Mixture(NamedTuple):
    """The parameters of an ensemble's members, and their weights, which sum to 1."""

    members: list[Arrays]
    weights: Array


class Checkpoint(NamedTuple):
    members: list[Arrays]
    logits: Array  # of the held-out rows
    loss: float


@dataclass
class Group:
    """Networks that share an optimizer.

    Network `i` does not train on `folds[i]`. The last `member_count` networks are the members. Any
    other one only measures the holdout loss, on behalf of a member that trains on all rows.
    """

    networks: list[Network]
    member_count: int
    folds: list[Array] = field(default_factory=list)
    best: Checkpoint | None = None
    stall_count: int = 0

    @property
    def is_active(self) -> bool:
        is_small = sum(map(len, self.folds)) < _SMALL_HOLDOUT_ROWS
        return self.stall_count < (_SMALL_HOLDOUT_PATIENCE if is_small else _PATIENCE)

    def record_checkpoint(self, checkpoint: Checkpoint, epoch_count: int) -> None:
        """Keep `checkpoint` if it is the best so far, and count evaluations without a gain."""
        gain = math.inf if self.best is None else self.best.loss - checkpoint.loss
        min_relative_gain = _MIN_RELATIVE_GAIN if epoch_count >= _SLOW_START_EPOCHS else 0.0
        has_improved = gain > min_relative_gain * abs(checkpoint.loss)
        self.stall_count = 0 if has_improved else self.stall_count + 1
        if gain > 0:
            self.best = checkpoint


@dataclass
class Ensemble:
    """One or two groups of networks. With two, their holdout loss decides how they are mixed."""

    architecture: Architecture  # of one member
    groups: list[Group]
    member_count: int  # 1 with two groups selects the better group
    average: WeightAverage | None = None  # the last layer of each network, if weights are averaged
    epoch_count: int = 0

    def copy(self) -> Self:
        """Return a copy that can be trained without changing this ensemble."""
        duplicate = copy.copy(self)
        duplicate.groups = [
            replace(group, networks=[net.to(net.backend) for net in group.networks], stall_count=0)
            for group in self.groups
        ]
        return duplicate

    @property
    def has_folds(self) -> bool:
        return bool(self.groups[0].folds)

    def train(
        self, training: Dataset, epochs: int, optimizers: Sequence[Optimizer], **options: Any
    ) -> list[float]:
        """Train each active group with its optimizer. Return the mean loss of each epoch."""
        networks, network_optimizers = [], []
        row_masks: list[Array | None] = []
        is_member: list[bool] = []
        for group, optimizer in zip(self.groups, optimizers, strict=True):
            if group.is_active:
                networks += group.networks
                network_optimizers += [optimizer] * len(group.networks)
                row_masks += [_exclude_rows(training.row_count, fold) for fold in group.folds]
                row_masks += [None] * (len(group.networks) - len(group.folds))
                is_member += [False] * (len(group.networks) - group.member_count)
                is_member += [True] * group.member_count
        histories = fit_many(
            networks,
            training.x,
            training.y,
            optimizers=network_optimizers,
            rows=row_masks,
            epochs=epochs,
            sample_weight=training.sample_weight,
            progress=False,
            **options,
        )
        for history in histories:
            if history.error:
                raise history.error
        self.epoch_count += epochs
        losses = [history.loss for history in histories]
        member_losses = list(compress(losses, is_member))
        return np.mean(member_losses, axis=0).tolist()

    def evaluate_folds(self, training: Dataset, *, can_stop: bool) -> None:
        """Record a checkpoint of each active group, with its out-of-fold loss."""
        for group in self.groups:
            if not group.is_active:
                continue
            parameters = list(map(self._read_parameters, group.networks))
            fold_logits = [
                self.compute_logits(parameters[index], training.x[fold])
                for index, fold in enumerate(group.folds)
            ]
            logits = np.concatenate(fold_logits)
            loss = self.compute_loss(logits, training.select_targets(np.concatenate(group.folds)))
            checkpoint = Checkpoint(parameters[-group.member_count :], logits, loss)
            group.record_checkpoint(checkpoint, self.epoch_count)
            if not can_stop:
                group.stall_count = 0

    def mix_best_checkpoints(self, training: Dataset) -> tuple[Mixture, Array, Dataset]:
        """Return the best mixture, and its logits and the targets on the groups' common folds."""
        folds = min((group.folds for group in self.groups), key=len)
        holdout = training.select_targets(np.concatenate(folds))
        checkpoints = [
            group.best._replace(logits=group.best.logits[: holdout.row_count])
            for group in self.groups
            if group.best
        ]
        return *self._mix_checkpoints(checkpoints, holdout), holdout

    def mix_on_validation_set(self, validation: Dataset) -> tuple[Mixture, Array]:
        """Return the best mixture of the current parameters, and its logits on `validation`."""
        checkpoints = []
        for group in self.groups:
            members = list(map(self._read_parameters, group.networks))
            logits = np.mean([self.compute_logits(each, validation.x) for each in members], axis=0)
            checkpoints.append(Checkpoint(members, logits, self.compute_loss(logits, validation)))
        return self._mix_checkpoints(checkpoints, validation)

    def mix_equally(self) -> Mixture:
        """Return the current parameters of an ensemble with one group and no folds."""
        [group] = self.groups
        members = list(map(self._read_parameters, group.networks))
        return Mixture(members, np.full(len(members), 1 / len(members)))

    def compute_logits(self, parameters: Arrays, x: Array) -> Array:
        self._evaluator.set_parameters(parameters)
        return self._evaluator.predict(x).astype(np.float64)

    def compute_loss(self, logits: Array, dataset: Dataset) -> float:
        """Return the weighted mean loss of `logits` on the targets of `dataset`."""
        loss = resolve_loss(self.architecture.network_options["loss"])
        y = encode_one_hot(np, dataset.y, logits) if dataset.y.ndim == 1 else dataset.y
        with np.errstate(over="ignore"):
            outputs = self.architecture.compute_outputs(logits)
            row_losses = loss.compute_row_losses(np, logits, outputs, y.astype(np.float64))
        return float(np.average(row_losses, weights=dataset.sample_weight))

    @cached_property
    def _evaluator(self) -> Network:
        return self.architecture.remove_output_activation().create_network(0)

    def _mix_checkpoints(
        self, checkpoints: list[Checkpoint], holdout: Dataset
    ) -> tuple[Mixture, Array]:
        first, last = checkpoints[0], checkpoints[-1]
        if first is last or self.member_count == 1:
            best = min(checkpoints, key=lambda checkpoint: checkpoint.loss)
            weights = np.full(len(best.members), 1 / len(best.members))
            return Mixture(best.members, weights), best.logits

        def mix_logits(weight: float) -> Array:
            return weight * first.logits + (1 - weight) * last.logits

        weight = min(_MIXING_WEIGHTS, key=lambda each: self.compute_loss(mix_logits(each), holdout))
        member_counts = np.array([len(first.members), len(last.members)])
        weights = np.repeat([weight, 1 - weight] / member_counts, member_counts)
        return Mixture(first.members + last.members, weights), mix_logits(weight)

    def _read_parameters(self, network: Network) -> Arrays:
        parameters = network.parameters
        if self.average is None:
            return parameters
        return {
            key: parameters[self.average.get_average_key(key)] for key, _ in self.average.shapes
        }


def create_ensemble(
    architecture: Architecture,
    member_count: int,
    seed: int,
    folds: list[Array],
    *,
    group_count: int,
    is_averaged: bool,
) -> Ensemble:
    """Return an untrained ensemble. Each group uses as many of `folds` as it has members."""
    average = None
    if is_averaged:
        parameters = architecture.create_network(seed).parameters
        shapes = tuple((key, array.shape) for key, array in parameters.items())
        average = WeightAverage(shapes)
    trailing_layers = [average] if average else []
    seeds = count(seed)
    groups = []
    for index in range(group_count):
        group_size = max(1, (member_count + index) // group_count)
        group_folds = list(islice(cycle(folds), group_size))
        # A lone member trains on all rows, and another network measures its holdout loss.
        network_count = 2 if group_folds and group_size == 1 else group_size
        networks = [
            architecture.create_network(next(seeds), *trailing_layers) for _ in range(network_count)
        ]
        groups.append(Group(networks, group_size, group_folds))
    named_average = replace(average, name="weight_average1") if average else None
    return Ensemble(architecture, groups, member_count, named_average)


def _exclude_rows(row_count: int, row_indices: Array) -> Array:
    mask = np.ones(row_count, bool)
    mask[row_indices] = False
    return mask
