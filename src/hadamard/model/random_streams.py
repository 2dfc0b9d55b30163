"""Random streams, each keyed by the network's seed, a purpose and a counter.

The random state of a run therefore consists of its seed, its epoch count and its step count.
"""

from enum import IntEnum
from functools import lru_cache

import numpy as np

from hadamard.backend import FEISTEL_ROUNDS, MAX_SORT_SHUFFLE_ROWS
from hadamard.equations.hashing import mix_bits
from hadamard.program import Array
from hadamard.utils.indexing import iter_blocks

_FEISTEL_BLOCK_SIZE = 1 << 13  # small enough for the temporary arrays to stay in cache


class StreamKind(IntEnum):
    WEIGHTS = 0
    SHUFFLE = 1
    DROPOUT = 2
    SPLIT = 3
    PRETRAINING = 4
    CONSTRAINT = 5
    POINTS = 6


def create_generator(seed: int, stream_kind: StreamKind, counter: int = 0) -> np.random.Generator:
    # Resuming a saved run depends on these bits. NumPy guarantees that PCG64's stream is stable.
    bit_generator = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(stream_kind, counter)))
    return np.random.Generator(bit_generator)


@lru_cache(maxsize=1024)
def get_constraint_seed(seed: int, constraint_index: int) -> int:
    """Return the seed of a constraint's own points and shuffles."""
    return int(create_generator(seed, StreamKind.CONSTRAINT, constraint_index).integers(2**63))


def generate_permutation(rng: np.random.Generator, length: int) -> Array:
    """Return a random permutation of `range(length)`."""
    return _sort_indices_by_key(rng.bit_generator.random_raw(length))


def _sort_indices_by_key(keys: Array) -> Array:
    """Return a permutation for each vector along the last axis of `keys`, which is overwritten.

    Each index is stored in the low bits of its random key, and the keys are sorted. The sort is
    vectorized, so it is several times faster than a Fisher-Yates shuffle.
    """
    length = keys.shape[-1]
    index_mask = np.uint64((1 << length.bit_length()) - 1)
    keys &= ~index_mask
    for block in iter_blocks(length):
        keys[..., block] |= np.arange(block.start, block.stop, dtype=np.uint64)
    keys.sort()
    keys &= index_mask
    return keys.view(np.int64)


@lru_cache(maxsize=4096)
def get_shuffle_seed(seed: int) -> np.random.SeedSequence:
    """Return the parent of the per-epoch seed sequences that `shuffle_rows` uses."""
    return np.random.SeedSequence(seed, spawn_key=(StreamKind.SHUFFLE,))


def shuffle_rows(row_indices: range | Array, seed: int, epoch: int, epoch_count: int = 1) -> Array:
    """Return `row_indices` shuffled for each of `epoch_count` epochs from `epoch`, concatenated.

    For one epoch, there is no other full-size allocation.
    """
    row_count, epochs = len(row_indices), range(epoch, epoch + epoch_count)
    if row_count <= MAX_SORT_SHUFFLE_ROWS:
        # One sort for all epochs, because each NumPy call may pass the GIL to another thread.
        generators = (create_generator(seed, StreamKind.SHUFFLE, index) for index in epochs)
        keys = np.array([generator.bit_generator.random_raw(row_count) for generator in generators])
        shuffled = _sort_indices_by_key(keys).ravel()
    else:
        shuffled = np.empty(epoch_count * row_count, np.int64)
        for index, permutation in zip(epochs, shuffled.reshape(epoch_count, -1), strict=True):
            sequence = np.random.SeedSequence(seed, spawn_key=(StreamKind.SHUFFLE, index))
            _fill_feistel_permutation(permutation, sequence.generate_state(FEISTEL_ROUNDS))
    if type(row_indices) is not range:
        for block in iter_blocks(len(shuffled)):
            shuffled[block] = row_indices[shuffled[block]]
    elif row_indices.start:
        shuffled += row_indices.start
    return shuffled


def _fill_feistel_permutation(permutation: Array, keys: Array) -> None:
    """Write a permutation of `range(length)` whose elements a device can compute independently.

    An index is split into its low bits and a high part below `high_count`. Each pair (a, b) of
    `keys` applies two rounds, and all rounds are repeated while the index is not below `length`:

        high = (high + (mix_bits(low ^ a) * high_count >> 32)) % high_count
        low ^= mix_bits(high ^ b) & low_mask
    """
    length = len(permutation)
    low_bits = length.bit_length() // 2
    low_mask, high_count = (1 << low_bits) - 1, ((length - 1) >> low_bits) + 1
    # Both parts are about the square root of `length`, so their hashes are tabulated. The tables
    # that `high` indexes are periodic, which postpones its modulo to the end.
    parts = np.arange(max(low_mask + 1, high_count), dtype=np.uint32)
    hashes = mix_bits(np, parts ^ keys[:, None]).astype(np.int64)
    high_offsets = hashes[::2] * high_count >> 32
    wrapped_highs = np.arange((len(keys) // 2 + 1) * high_count) % high_count
    low_xor_values = hashes[1::2, wrapped_highs] & low_mask
    shifted_highs = wrapped_highs << low_bits

    def apply_rounds(indices: Array) -> Array:
        low, high = indices & low_mask, indices >> low_bits
        for offsets, masks in zip(high_offsets, low_xor_values, strict=True):
            high += offsets.take(low, mode="wrap")
            low ^= masks.take(high, mode="wrap")
        return shifted_highs.take(high, mode="wrap") | low

    for start in range(0, length, _FEISTEL_BLOCK_SIZE):
        stop = min(start + _FEISTEL_BLOCK_SIZE, length)
        permutation[start:stop] = apply_rounds(np.arange(start, stop))
    (out_of_range,) = np.nonzero(permutation >= length)
    while len(out_of_range):
        permutation[out_of_range] = apply_rounds(permutation[out_of_range])
        out_of_range = out_of_range[permutation[out_of_range] >= length]


def compute_random_keys(seed: int, layer_index: int, steps: Array) -> Array:
    """Return the random key of `model.random_layers[layer_index]` for each of `steps`."""
    return mix_bits(np, steps.astype(np.uint32)) ^ _get_dropout_salt(seed, layer_index)


@lru_cache(maxsize=1024)
def _get_dropout_salt(seed: int, layer_index: int) -> Array:
    rng = create_generator(seed, StreamKind.DROPOUT, layer_index)
    return np.uint32(rng.bit_generator.random_raw() % 2**32)
