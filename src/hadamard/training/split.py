"""The train/validation split. A row stays in its partition in later calls."""

import math
from typing import NamedTuple

import numpy as np

from hadamard.backend import RowIndices
from hadamard.inputs.loader import convert_to_index
from hadamard.inputs.row_history import RowHistory, count_occurrences
from hadamard.inputs.weights import count_class_rows
from hadamard.model.random_streams import StreamKind, create_generator, generate_permutation
from hadamard.program import Array
from hadamard.utils.indexing import iter_blocks


class RowSplit(NamedTuple):
    training_rows: Array
    validation_rows: Array
    history: RowHistory | None  # includes the rows that were split for the first time


def split_rows(
    row_indices: RowIndices,
    fraction: float,
    classes: Array | None,
    seed: int,
    history: RowHistory | None = None,
    hashes: Array | None = None,
) -> RowSplit:
    """Split `row_indices` into training rows and about `fraction` of them for validation.

    `classes` stratifies the split. It and `hashes`, which `history` requires, have an entry for
    each row of the data. All copies of an index in `row_indices` are in one partition.
    """
    distinct_rows = _drop_duplicates(row_indices)
    if len(distinct_rows) < 2:
        raise ValueError(
            f"validation={fraction} needs at least two rows to split, but there is "
            f"{len(distinct_rows)} distinct row. Pass validation=(x, y), or more rows."
        )
    is_validation = default_mask = _choose_validation_rows(distinct_rows, fraction, classes, seed)
    if history is not None:
        assert hashes is not None
        hashes = hashes[convert_to_index(distinct_rows)]
        is_validation, is_new = _apply_history(history, hashes, default_mask)
        if is_new.all():
            history = history.add_rows(hashes, is_validation)
        elif is_new.any():
            new_rows = _select_rows(distinct_rows, is_new)
            deficit = round(fraction * len(hashes)) - np.count_nonzero(is_validation & ~is_new)
            additional_count = min(int(deficit), math.ceil(fraction * len(new_rows)))
            history = history.add_rows(
                hashes[is_new], _choose_additional_rows(new_rows, additional_count, classes, seed)
            )
            # Among equal rows, this selects the same ones as the next call will.
            is_validation, _ = _apply_history(history, hashes, default_mask)
        if is_validation.all() or not is_validation.any():
            action = "validated" if is_validation.all() else "trained"
            raise ValueError(
                f"validation={fraction} cannot split these rows: earlier calls {action} on all of "
                "them, and a row stays in its partition. Pass validation=(x, y), or more rows."
            )
    if distinct_rows is not row_indices:
        is_validation = np.isin(row_indices, _select_rows(distinct_rows, is_validation))
    return RowSplit(
        _select_rows(row_indices, ~is_validation), _select_rows(row_indices, is_validation), history
    )


def _select_rows(row_indices: RowIndices, mask: Array) -> Array:
    if not isinstance(row_indices, range):
        return row_indices[mask]
    indices = np.flatnonzero(mask)
    indices += row_indices.start
    return indices


def _drop_duplicates(row_indices: RowIndices) -> RowIndices:
    """Keep the first occurrence of each index. Return `row_indices` itself if none repeats."""
    if type(row_indices) is range:
        return row_indices
    _, first_indices = np.unique(row_indices, return_index=True)
    if len(first_indices) == len(row_indices):
        return row_indices
    return row_indices[np.sort(first_indices)]


def _apply_history(history: RowHistory, hashes: Array, default_mask: Array) -> tuple[Array, Array]:
    """Return masks of the validation rows, and of the rows that `history` does not assign.

    Further copies of a validation row are new rows, or discrete data would lose an entire input
    pattern from training. Further copies of a row that was only trained on stay in training.
    """
    is_validation, is_new = default_mask.copy(), np.ones(len(hashes), bool)
    if not len(history.training):
        return is_validation, is_new
    is_divided, sorted_hashes = np.zeros(len(hashes), bool), np.sort(hashes)
    for block in iter_blocks(len(hashes)):
        indices = block.start + np.argsort(hashes[block])  # sorted keys are far faster to search
        training_counts, validation_counts = history.count_rows(hashes[indices])
        has_surplus = count_occurrences(sorted_hashes, hashes[indices]) > validation_counts
        is_new[indices] = training_counts + validation_counts == 0
        is_divided[indices] = (validation_counts > 0) & ((training_counts > 0) | has_surplus)
        is_assigned = ~is_new[indices]
        is_validation[indices[is_assigned]] = validation_counts[is_assigned] > 0

    # Equal rows are divided in the same proportion as before. Those in `default_mask` are validated
    # first, so the same data in the same order gets the same split.
    indices = np.flatnonzero(is_divided)
    indices = indices[np.lexsort((~default_mask[indices], hashes[indices]))]
    distinct_hashes, starts, counts = np.unique(
        hashes[indices], return_index=True, return_counts=True
    )
    training_counts, validation_counts = history.count_rows(distinct_hashes)
    known_counts = training_counts + validation_counts
    validation_counts = np.round(np.minimum(counts / known_counts, 1) * validation_counts)
    ranks = np.arange(len(indices))
    is_validation[indices] = ranks < np.repeat(starts + validation_counts, counts)
    is_new[indices] = ranks >= np.repeat(starts + known_counts, counts)
    return is_validation, is_new


def _choose_additional_rows(
    row_indices: Array, requested_count: int, classes: Array | None, seed: int
) -> Array:
    """Return a mask that adds about `requested_count` of `row_indices` to the validation set."""
    if requested_count > 0 and len(row_indices) > 1:
        return _choose_validation_rows(
            row_indices, requested_count / len(row_indices), classes, seed
        )
    is_singleton = classes is not None and np.count_nonzero(classes == classes[row_indices[0]]) == 1
    return np.full(len(row_indices), requested_count > 0 and not is_singleton)


def _choose_validation_rows(
    row_indices: RowIndices, fraction: float, classes: Array | None, seed: int
) -> Array:
    """Return a validation mask that depends on the row count and classes, but not on the data."""
    row_count = len(row_indices)
    validation_count = min(max(1, round(row_count * fraction)), row_count - 1)
    permutation = generate_permutation(create_generator(seed, StreamKind.SPLIT), row_count)
    if classes is not None:
        permutation = _sort_by_class(permutation, classes[convert_to_index(row_indices)])
        if len(permutation) < row_count:
            max_count = len(permutation) // 2 if fraction <= 0.5 else len(permutation) - 1
            validation_count = min(validation_count, max_count)
    # Sampling at equal intervals from rows that are sorted by class preserves the class ratios.
    is_validation = np.zeros(row_count, bool)
    for block in iter_blocks(validation_count):
        stride = len(permutation) / validation_count
        sample_indices = (np.arange(block.start, block.stop) + 0.5) * stride
        is_validation[permutation[sample_indices.astype(np.int64)]] = True
    return is_validation


def _sort_by_class(permutation: Array, classes: Array) -> Array:
    """Return `permutation` sorted by class. Singleton classes are omitted, to stay in training."""
    row_count, class_sizes = len(permutation), count_class_rows(classes, int(classes.max()) + 1)
    is_singleton = (class_sizes == 1) & (class_sizes.max() > 1)
    # Sorting the keys (class, index in `permutation`) needs half the memory of an argsort.
    ranks = np.where(is_singleton, len(class_sizes), np.arange(len(class_sizes))) * row_count
    keys = np.arange(row_count)
    for block in iter_blocks(row_count):
        keys[block] += ranks[classes[permutation[block]]]
    keys.sort()
    for block in iter_blocks(row_count):
        keys[block] = permutation[keys[block] % row_count]
    return keys[: row_count - np.count_nonzero(is_singleton)]
