"""The values of the "auto" arguments. They were tuned on the development tables of `bench`."""

import math
from typing import NamedTuple

HIDDEN_WIDTHS = (128, 64)
NARROW_HIDDEN_WIDTHS = (64, 64)  # for a member of an ensemble, and for very many inputs
MAX_WIDE_NETWORK_INPUTS = 10_000
MEMBER_COUNT = 8
EMBEDDING_WIDTH = 8
BIN_COUNT = 16
DROPOUT = 0.1  # under a learning rate schedule
TOLERANCE = 1e-4
MLP_MAX_ITER = 200  # the default of scikit-learn's MLP
FALLBACK_WEIGHT_DECAY = 0.01  # used if the total row count or the scale of the data is unknown
MIN_HOLDOUT_DATASET_ROWS = 40  # with fewer rows, a holdout loss is too noisy
_SPARSE_STEP_COUNT = 300
_MAX_FOLD_ROWS = 10_000
_MAX_THRESHOLD = 0.4  # Adam's normalized gradient is about 1 at most


class Regularization(NamedTuple):
    z_score: float  # an input weight stays at zero unless its gradient is this significant
    decay_scale: float  # the weight decay, times the square root of the row count

    def compute_weight_decay(self, row_count: int) -> float:
        return self.decay_scale / math.sqrt(max(row_count, 400))

    def compute_threshold(self, batch_size: int, row_count: int) -> float:
        """Convert `z_score` from standard errors of the full gradient to those of a batch's."""
        return min(self.z_score * math.sqrt(batch_size / row_count), _MAX_THRESHOLD)


# The first level suits nearly noise-free targets, and the second suits irrelevant columns.
REGULARIZATION_LEVELS = (Regularization(0.1, 6.0), Regularization(1.2, 0.0))


def choose_batch_size(row_count: int) -> int:
    """Return the power of two that gives about 24 steps per epoch, within limits."""
    if row_count >= 100_000:
        return 512
    return min(max(32, 2 ** round(math.log2(row_count / 24))), 256)


def choose_epoch_count(row_count: int, *, is_sparse: bool) -> int:
    """Return the length of a learning rate schedule."""
    if is_sparse:  # so many weights soon memorize the rows
        return min(60, math.ceil(_SPARSE_STEP_COUNT * choose_batch_size(row_count) / row_count) + 1)
    if row_count < 200:
        return 60  # an epoch has very few steps
    return max(10, min(40, 4_000_000 // row_count))


def choose_epoch_limit(row_count: int) -> int:
    """Return the most epochs for an ensemble whose holdout loss keeps decreasing."""
    return max(5, min(150, round(4500 / math.sqrt(row_count))))


def choose_fold_size(row_count: int) -> int:
    return min(row_count // 8, _MAX_FOLD_ROWS)


def choose_weight_decay(row_count: int, hidden_unit_count: int) -> float:
    """Return a decay that is larger for fewer rows, and smaller for a low-capacity network."""
    return min(1.5, 30 / math.sqrt(row_count)) * min(1.0, hidden_unit_count / 192)
