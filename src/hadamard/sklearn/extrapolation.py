"""Extrapolates a regressor linearly outside the training range, where its features saturate."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hadamard.program import Array
from hadamard.sklearn.histogram import TAIL_FRACTION, Histogram

type Predictor = Callable[[dict[int, Array], dict[int, Array]], Array]
type Boundaries = tuple[ExtrapolationBound, ExtrapolationBound]

# A tail, the outermost TAIL_FRACTION of the rows, is dense if it spans at most this fraction of the
# training range. Otherwise it is sparse.
_MAX_DENSE_TAIL_WIDTH = 0.125
# The fraction of the rows, nearest to the boundary, over which the slope is measured. The network's
# slope decreases near a dense boundary, and a longer secant compensates for that.
_DENSE_SECANT_FRACTION = 0.4
_SPARSE_SECANT_FRACTION = 0.25
# The extrapolation distance, in widths of the training range. A column with a dense tail, such as
# time, is expected to exceed its boundary. Beyond a sparse tail, a distant value is an outlier.
_DENSE_MAX_DISTANCE = 5.0
_SPARSE_MAX_DISTANCE = 0.5
MAX_EXTRA_SHIFT = 0.5  # how far inside its boundary a value may be moved, in secant lengths


@dataclass(frozen=True)
class ExtrapolationBound:
    """One end of a numeric column's training range."""

    value: float
    inner_value: float  # the slope is that of the secant from here to `value`
    max_distance: float  # the trend is linear up to this distance, and returns to 0 at twice it

    @property
    def secant(self) -> float:
        """Positive for an upper boundary, and negative for a lower one."""
        return self.value - self.inner_value

    @property
    def max_excess(self) -> float:
        return self.max_distance / abs(self.secant)

    def compute_excess(self, numbers: Array) -> Array:
        """Return how many secant lengths to extrapolate each of `numbers`. It is 0 for NaN."""
        with np.errstate(over="ignore"):
            excess = (numbers - self.value) / self.secant
            return np.fmax(np.minimum(excess, 2 * self.max_excess - excess), 0)


def find_boundaries(histogram: Histogram, *, has_trend: bool) -> Boundaries | None:
    """Return the lower and upper boundary of the inliers, or None for a constant column."""
    if histogram.is_constant:
        return None
    values = histogram.values[histogram.find_inliers()]
    last_rank = histogram.present_count - 1
    fractions = np.array([TAIL_FRACTION, _DENSE_SECANT_FRACTION, _SPARSE_SECANT_FRACTION])
    ranks = np.ceil(last_rank * fractions)
    # A secant ends at least one distinct value away from the boundary, so its length is not zero.
    lower_quantiles = np.maximum(histogram.select_ranks(ranks), values[[0, 1, 1]])
    upper_quantiles = np.minimum(histogram.select_ranks(last_rank - ranks), values[[-1, -2, -2]])
    range_width = values[-1] - values[0]

    def create_boundary(value: float, quantiles: Array) -> ExtrapolationBound:
        tail_start, dense_inner_value, sparse_inner_value = quantiles
        if has_trend or abs(value - tail_start) <= _MAX_DENSE_TAIL_WIDTH * range_width:
            return ExtrapolationBound(value, dense_inner_value, range_width * _DENSE_MAX_DISTANCE)
        return ExtrapolationBound(value, sparse_inner_value, range_width * _SPARSE_MAX_DISTANCE)

    return create_boundary(values[0], lower_quantiles), create_boundary(values[-1], upper_quantiles)


def extrapolate_outputs(
    predict: Predictor, columns: dict[int, Array], boundaries: dict[int, Boundaries]
) -> tuple[Array, Array | None]:
    """Return the outputs for inputs shifted into `boundaries`, and the trend to add, if any.

    `columns` has the values of every encoded column, by index. `predict` maps the shifted and the
    original columns to the network's outputs. Each row has its own secant, so interactions are
    extrapolated too. A secant moves all of the row's out-of-range columns together, because the
    slope along just one of several correlated columns, such as the lags of a series, is arbitrary.
    """
    excesses = []
    secant_counts = np.zeros(len(next(iter(columns.values()))))  # the distance in secant lengths
    for index, (lower, upper) in boundaries.items():
        numbers = columns[index]
        if not ((numbers < lower.value) | (numbers > upper.value)).any():
            continue
        for boundary in (lower, upper):
            excess = boundary.compute_excess(numbers)
            excesses.append((index, boundary, excess))
            secant_counts = np.maximum(secant_counts, excess)
    distances: dict[int, Array] = {}
    for index, boundary, excess in excesses:
        # An equal shift of all such columns preserves the differences between them.
        shift = np.minimum(secant_counts, excess + MAX_EXTRA_SHIFT) * (excess > 0)
        distances[index] = distances.get(index, 0) + shift * boundary.secant
    clipped_columns = columns | {index: columns[index] - distances[index] for index in distances}
    outputs = predict(clipped_columns, columns)
    row_indices = np.flatnonzero(secant_counts)
    if not len(row_indices):
        return outputs, None
    secant_counts = secant_counts[row_indices]
    inner_columns = {index: values[row_indices] for index, values in clipped_columns.items()}
    for index, distance in distances.items():
        inner_columns[index] -= distance[row_indices] / secant_counts
    original_columns = {index: values[row_indices] for index, values in columns.items()}
    inner_outputs = predict(inner_columns, original_columns)
    trend = np.zeros_like(outputs)
    trend[row_indices] = (outputs[row_indices] - inner_outputs) * secant_counts[:, None]
    return outputs, trend
