"""A mergeable histogram of a numeric column, from which quantiles are estimated."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from hadamard.program import Array

_MAX_VALUE_COUNT = 1024  # a larger histogram is compressed to about half of this
TAIL_FRACTION = 0.05  # the fraction of the rows in each tail
# A gap between adjacent values separates outliers if it exceeds this multiple of the width of the
# range on its inner side.
_MAX_GAP_RATIO = 10.0
_ROUNDING_ERROR = 4 * np.finfo(np.float64).eps


def is_constant_range(minimum: Array, maximum: Array) -> Array:
    """Return whether `minimum` and `maximum` differ by at most float64 rounding error."""
    return maximum - minimum <= _ROUNDING_ERROR * np.abs(maximum)


@dataclass(frozen=True)
class Histogram:
    values: Array  # distinct and sorted
    counts: Array
    missing_count: int = 0
    is_exact: bool = True  # False after `compress` replaces `values` with bucket means

    @classmethod
    def from_numbers(cls, numbers: Array) -> Self:
        is_missing = np.isnan(numbers)
        values, counts = np.unique(numbers[~is_missing], return_counts=True)
        return cls(values, counts, int(is_missing.sum()))

    @cached_property
    def cumulative_counts(self) -> Array:
        return np.cumsum(self.counts)

    @property
    def present_count(self) -> int:
        """The number of rows whose value is not missing."""
        return int(self.cumulative_counts[-1]) if len(self.counts) else 0

    @property
    def is_constant(self) -> bool:
        """Whether there is at most one distinct value, excluding missing values."""
        return not len(self.values) or bool(is_constant_range(self.values[0], self.values[-1]))

    def select_ranks(self, ranks: Array) -> Array:
        """Return the values at the indices `ranks` of the sorted column."""
        return self.values[np.searchsorted(self.cumulative_counts, ranks, side="right")]

    def compute_quantiles(self, fractions: list[float]) -> Array:
        """Return the quantiles at `fractions`, interpolated linearly as in `np.quantile`."""
        ranks = np.multiply(fractions, self.present_count - 1)
        lower, upper = self.select_ranks(np.floor(ranks)), self.select_ranks(np.ceil(ranks))
        return lower + (upper - lower) * (ranks % 1)

    def find_inliers(self) -> slice:
        """Return the slice of `values` without outliers, such as a sentinel, beyond a wide gap."""
        tail_rank = np.ceil(TAIL_FRACTION * (self.present_count - 1))
        lower, upper = self.select_ranks(np.array([tail_rank, self.present_count - 1 - tail_rank]))
        if upper <= lower:
            return slice(None)
        left, right = self.values[:-1], self.values[1:]
        scaled_gaps = (right - left) / _MAX_GAP_RATIO
        starts = np.flatnonzero((right <= lower) & (scaled_gaps > upper - right)) + 1
        stops = np.flatnonzero((left >= upper) & (scaled_gaps > left - lower)) + 1
        return slice(starts.max(initial=0), stops.min(initial=len(self.values)))

    def merge(self, other: Self) -> Self:
        values, indices = np.unique(np.append(self.values, other.values), return_inverse=True)
        counts = np.bincount(indices, np.append(self.counts, other.counts)).astype(np.int64)
        missing_count = self.missing_count + other.missing_count
        return type(self)(values, counts, missing_count, self.is_exact and other.is_exact)

    def compress(self) -> Self:
        """Merge adjacent values into buckets of equal count, preserving the minimum and maximum."""
        if len(self.values) <= _MAX_VALUE_COUNT:
            return self
        midpoints = (self.cumulative_counts - self.counts / 2) / self.present_count
        buckets = (midpoints * (_MAX_VALUE_COUNT // 2)).astype(np.int64)
        buckets[0], buckets[-1] = -1, _MAX_VALUE_COUNT
        _, starts, indices = np.unique(buckets, return_index=True, return_inverse=True)
        counts, first_values = np.add.reduceat(self.counts, starts), self.values[starts]
        offset_sums = np.add.reduceat((self.values - first_values[indices]) * self.counts, starts)
        bucket_means = first_values + offset_sums / counts
        return type(self)(bucket_means, counts, self.missing_count, is_exact=False)
