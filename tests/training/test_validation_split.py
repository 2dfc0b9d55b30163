"""A training row never becomes a validation row, whatever its index in a later call."""

from typing import NamedTuple

import numpy as np
import pytest

import hadamard as hd
from hadamard.inputs.row_history import hash_rows
from hadamard.training.trainer import Trainer

X = np.random.default_rng(0).normal(size=(200, 3))
LABELS = (X[:, 0] > 0.7).astype(int)


class RecordedSplit(NamedTuple):
    """The first column of the training rows and of the validation rows."""

    training: list[float]
    validation: list[float]


@pytest.fixture
def splits(monkeypatch):
    """A list that receives a `RecordedSplit` for each trainer that is created."""
    recorded, initialize = [], Trainer.__init__

    def initialize_and_record(trainer, engine, plan, *arguments):
        initialize(trainer, engine, plan, *arguments)
        column = plan.loader.data["x"][:, 0].astype(np.float32)
        training, validation = column[plan.row_indices], column[plan.validation.row_indices]
        recorded.append(RecordedSplit(training.tolist(), validation.tolist()))

    monkeypatch.setattr(Trainer, "__init__", initialize_and_record)
    return recorded


def create_network(seed=0):
    return hd.Network([3, 2], loss="cross_entropy", jit=False, seed=seed)


def fit_rows(net, rows, validation=0.2, x=X):
    return net.fit(x[rows], LABELS[rows], validation=validation, epochs=1)


def test_partition_is_stable_after_reordering_new_rows_and_loading(splits, tmp_path):
    net, rng = create_network(), np.random.default_rng(1)
    fit_rows(net, np.arange(100))
    fit_rows(net, rng.permutation(100), x=X.astype(np.float32))
    net.save(tmp_path / "net")
    net = hd.load(tmp_path / "net")
    fit_rows(net, rng.permutation(200))
    fit_rows(net, rng.permutation(200)[:90], validation=0.5)
    training, validation = set(), set()
    for split in splits:
        training.update(split.training)
        validation.update(split.validation)
    assert training.isdisjoint(validation)
    assert [len(split.validation) for split in splits[:3]] == [20, 20, 40]
    assert np.mean(np.array(splits[2].validation) > 0.7) == pytest.approx(LABELS.mean(), abs=0.03)


def test_copies_of_an_index_are_in_one_partition(splits):
    rows = np.random.default_rng(1).integers(200, size=(3, 200))
    hd.fit_many(map(create_network, range(3)), X, LABELS, rows=rows, validation=0.3, epochs=1)
    for training, validation in splits:
        assert set(training).isdisjoint(validation)
        assert len(training) + len(validation) == 200
        assert len(set(validation)) == round(0.3 * len({*training, *validation}))


def test_duplicate_rows_split_reproducibly_and_all_patterns_are_trained(splits):
    net, rows = create_network(), np.arange(400) % 4
    for row_indices in (rows, rows, rows[:200]):
        fit_rows(net, row_indices)
    assert splits[0] == splits[1]
    assert len(set(splits[2].training)) == 4
    assert len(splits[2].validation) == pytest.approx(40, abs=2)


def test_rows_that_were_all_trained_on_cannot_validate(splits):
    net = create_network()
    fit_rows(net, np.arange(100))
    trained_rows = np.flatnonzero(np.isin(X[:, 0].astype(np.float32), splits[0].training))
    with pytest.raises(ValueError, match="earlier calls trained on all of them"):
        fit_rows(net, trained_rows)


def test_the_hash_of_a_row_never_changes():
    backend = create_network()._engine.backend
    data = {"x": np.array([[1.5, 0.0], [1.5, -0.0]]), "labels": np.array([3, 3])}
    multipliers = (np.random.PCG64(0).random_raw(6) | 1).tolist()
    total = 0x3FC00000 * multipliers[0] + 0x3F800000 * multipliers[5]  # the bits of 1.5 and 1.0
    assert hash_rows(data, {}, 4, "float32", backend).tolist() == [total % 2**64 >> 32] * 2


def test_growing_data_keeps_the_validation_fraction(splits):
    for increment in (1, 2, 7):
        net = create_network()
        for row_count in range(11, 201, increment):
            fit_rows(net, np.arange(row_count), validation=0.1)
        assert abs(len(splits[-1].validation) - row_count / 10) <= 2


@pytest.mark.parametrize("seed", range(5))
def test_a_validated_pattern_of_discrete_data_is_trained_on_later(splits, seed):
    x = np.zeros((800, 3))
    x[:, 0] = np.arange(800) % 8
    labels, net = np.arange(800) % 2, create_network(seed)
    for row_count in (12, 800):
        net.fit(x[:row_count], labels[:row_count], validation=0.25, epochs=1)
    assert np.bincount(np.array(splits[1].training, int), minlength=8).min() >= 50


def test_resuming_is_exact_after_duplicates_join_a_split():
    x = np.round(X)
    nets = [create_network() for _ in range(2)]
    for net, epoch_counts in zip(nets, ([4], [2, 2]), strict=True):
        fit_rows(net, np.arange(120), x=x)
        for epochs in epoch_counts:
            net.fit(x, LABELS, validation=0.2, epochs=epochs)
    np.testing.assert_array_equal(*(net.predict(X) for net in nets))


def test_a_row_keeps_its_hash_when_its_offset_or_its_target_encoding_changes():
    x, order = X + np.array([1.7e9, 0, 0]), np.random.default_rng(3).permutation(200)
    x[:, 1:] = 0  # the rows differ only below the resolution of float32
    net = create_network()
    net.fit(x, LABELS, validation=0.2, epochs=1)
    expected = net._engine.train_state.spec.row_history
    assert len(np.unique(expected.training)) == 160
    net.set_parameters({"input_scaling.mean": [1.7e9 + 0.25, 0, 0]})
    net.fit(x[order], np.eye(2)[LABELS[order]], validation=0.2, epochs=1)
    assert net._engine.train_state.spec.row_history is expected
