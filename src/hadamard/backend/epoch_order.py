"""A description of the row order of consecutive epochs, from which a device computes indices."""

from dataclasses import dataclass

import numpy as np

from hadamard.program import Array

# Up to this many rows are shuffled by sorting random keys, which is exactly uniform. More are
# shuffled by a Feistel network, which mixes a small domain poorly but needs no sort.
MAX_SORT_SHUFFLE_ROWS = 8192
FEISTEL_ROUNDS = 6


@dataclass(frozen=True, eq=False)
class EpochOrder:
    """A window into the concatenation of `rows` in the order of epoch 0, of epoch 1, and so on.

    Epoch `n` is shuffled with the child of `seed` whose spawn key ends in `n`, as defined by
    `hadamard.model.random_streams.shuffle_rows`. With `seed=None`, no epoch is shuffled, and a
    `window` that crosses an epoch boundary must start at an epoch boundary.
    """

    rows: range | Array  # a range must have step 1
    seed: np.random.SeedSequence | None
    window: range

    def __len__(self) -> int:
        return len(self.window)

    def __getitem__(self, indices: slice) -> "EpochOrder":
        return EpochOrder(self.rows, self.seed, self.window[indices])
