"""Prepares networks for a loss with several terms, and divides the terms' rows into batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hadamard.inputs.arrays import copy_to_host
from hadamard.inputs.data import BatchFields
from hadamard.model.constraints import Constraint
from hadamard.model.random_streams import shuffle_rows
from hadamard.program import Array
from hadamard.runtime.engine import Engine, TrainState
from hadamard.runtime.loss_terms import LossTerms, Segment, add_scalars
from hadamard.training.centering import choose_centering_offsets
from hadamard.training.scaling import enable_scaling
from hadamard.training.table_cache import BatchLayout


class PreparedTerms(NamedTuple):
    train_states: list[TrainState]
    data: BatchFields  # without `x`, the constraints' points stand in for it
    terms: list[LossTerms | None]  # for each network


def prepare_terms(
    engines: Sequence[Engine],
    train_states: Sequence[TrainState],
    data: BatchFields,
    constraints: Sequence[Constraint],
    jacobian: Any,
) -> PreparedTerms:
    """Validate the terms, add their scalars, and decide from all points whether to standardize."""
    if not constraints and jacobian is None:
        no_terms: list[LossTerms | None] = [None] * len(engines)
        return PreparedTerms(enable_scaling(engines, train_states, data), data, no_terms)
    train_states = [
        add_scalars(engine, train_state, constraints)
        for engine, train_state in zip(engines, train_states, strict=True)
    ]
    terms = [
        LossTerms(engine, train_state.spec, data, constraints, jacobian)
        for engine, train_state in zip(engines, train_states, strict=True)
    ]
    inputs = [copy_to_host(data["x"], engines[0].backend)] if data else []
    points = {"x": np.concatenate([*inputs, *terms[0].load_points(train_states[0].epochs)])}
    train_states = enable_scaling(engines, train_states, data | points, bool(constraints))
    train_states = [
        choose_centering_offsets(engine, train_state, points)
        for engine, train_state in zip(engines, train_states, strict=True)
    ]
    return PreparedTerms(train_states, data or points, list(terms))


class TermBatches:
    """Each batch has rows of every segment of a `TermTable`.

    An epoch is one pass over the segments with the most batches, whose last batch may be short. The
    other segments wrap around, so their batches are always full.
    """

    def __init__(self, segments: Sequence[Segment], default_batch_size: int | None) -> None:
        self._segments = segments
        row_counts = np.array([len(segment.rows) for segment in segments])
        requested_sizes = [
            segment.batch_size or default_batch_size or len(segment.rows) for segment in segments
        ]
        self._sizes = np.minimum(requested_sizes, row_counts)
        batch_counts = -(-row_counts // self._sizes)
        batch_count = int(batch_counts.max())
        self._visit_counts = np.where(
            batch_counts == batch_count, row_counts, batch_count * self._sizes
        )
        last_sizes = self._visit_counts - (batch_count - 1) * self._sizes
        self.layout = BatchLayout(batch_count, int(self._sizes.sum()), int(last_sizes.sum()))
        self.row_count = int(self._visit_counts.sum())  # in an epoch

        # The table's weights suit a batch in which each segment has its share of the table.
        shares = row_counts / row_counts.sum()
        term_counts = [len(segment.terms) for segment in segments]
        factors = [shares * sizes.sum() / sizes for sizes in (self._sizes, last_sizes)]
        self._factors = np.repeat(factors, term_counts, axis=1)
        # From the sum of a term's weighted losses in an epoch to its mean.
        self.mean_factors = np.repeat(shares / self._visit_counts, term_counts)

    def compute_factors(self, batch_indices: range) -> Array:
        """Return each term's scalar `factor` for `batch_indices`, which may span several epochs."""
        batch_numbers = np.arange(batch_indices.start, batch_indices.stop) + 1
        is_last = batch_numbers % self.layout.batch_count == 0
        return self._factors[is_last.astype(np.intp)]

    def compute_row_order(self, epoch: int, *, shuffle: bool) -> Array:
        """Return the table's row indices for the batches of `epoch`, concatenated."""
        full_batch_count = self.layout.batch_count - 1
        full_batches, last_batches = [], []
        for segment, size, visit_count in zip(
            self._segments, self._sizes.tolist(), self._visit_counts.tolist(), strict=True
        ):
            rows = segment.rows
            if shuffle and size < len(rows):
                order = shuffle_rows(rows, segment.seed, epoch)
            else:
                order = np.arange(rows.start, rows.stop)
            if visit_count > len(rows):
                order = order[(epoch * visit_count + np.arange(visit_count)) % len(rows)]
            full_batches.append(order[: full_batch_count * size].reshape(-1, size))
            last_batches.append(order[full_batch_count * size :])
        return np.concatenate([np.concatenate(full_batches, axis=1).ravel(), *last_batches])
