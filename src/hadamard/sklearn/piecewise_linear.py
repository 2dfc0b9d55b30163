"""Piecewise-linear encoding of one numeric column (Gorishniy, Rubachev and Babenko, 2022)."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from hadamard.program import Array
from hadamard.sklearn.cycles import Cycle
from hadamard.sklearn.histogram import Histogram
from hadamard.sklearn.summaries import NumericSummary
from hadamard.utils.indexing import ceil_div

SOFT_CLIP_LIMIT = 3.0  # the asymptote of the scaled value, in standard deviations
MAX_SCALED_VALUE = 1e6  # before soft clipping, whose square must not overflow
_BIN_GAIN = 2.0  # bin features are multiplied by _BIN_GAIN / sqrt(bin_count)
_BLOCK_ROWS = 4096  # rows per block, so that temporary arrays fit in cache
# An encoder is outdated when the column's distribution exceeds one of these limits.
_MAX_CENTER_SHIFT = 0.5  # in units of the scale
_MAX_SCALE_RATIO = 1.5
_MAX_OUT_OF_RANGE_FRACTION = 0.05  # the fraction of the rows outside the knots


class LinearFeature(NamedTuple):
    """The standardized value of a column, clipped to the range of its inliers."""

    minimum: float
    maximum: float
    mean: float
    std: float


@dataclass(frozen=True)
class PiecewiseLinearEncoder:
    """Encodes a column as its scaled value, one feature per bin, and a missing-value indicator.

    A bin is the interval between two adjacent knots. Its feature increases linearly across the bin
    and is constant outside it, so the first layer can represent any piecewise-linear function with
    those knots. Every feature is bounded, so outliers cannot destabilize training.
    """

    center: float  # the median
    scale: float  # a robust estimate of the standard deviation
    knots: Array  # the bin edges, which are quantiles
    bin_means: Array  # the mean of each bin feature in training, which `encode` subtracts
    has_missing_indicator: bool
    linear: LinearFeature | None = None
    cycles: tuple[Cycle, ...] = ()

    @classmethod
    def from_summary(cls, summary: NumericSummary, bin_count: int, *, linear_tails: bool) -> Self:
        """Fit an encoder with at most `bin_count` bins."""
        histogram = summary.histogram
        has_missing_values, row_count = histogram.missing_count > 0, histogram.present_count
        if not row_count:
            return cls(0.0, np.inf, np.empty(0), np.empty(0), has_missing_values)
        center, scale = _compute_center_and_scale(histogram)
        knots = _compute_knots(histogram, bin_count)
        sample = histogram.select_ranks(np.arange(0, row_count, max(1, row_count // 1024)))
        return cls(
            center,
            scale,
            knots,
            _compute_bin_features(sample, knots).mean(axis=1),
            has_missing_values,
            _fit_linear_feature(histogram, center, scale) if linear_tails else None,
            summary.choose_cycles(),
        )

    def is_outdated(self, summary: NumericSummary) -> bool:
        """Return whether `summary` has drifted too far from the fitted distribution."""
        histogram = summary.histogram
        if summary.choose_cycles() != self.cycles:
            return True
        if histogram.missing_count and not self.has_missing_indicator:
            return True
        if not histogram.present_count:
            return False
        if len(self.knots):
            inliers = histogram.find_inliers()
            values, counts = histogram.values[inliers], histogram.counts[inliers]
            is_out_of_range = (values < self.knots[0]) | (values > self.knots[-1])
            if counts[is_out_of_range].sum() > _MAX_OUT_OF_RANGE_FRACTION * histogram.present_count:
                return True
        center, scale = _compute_center_and_scale(histogram)
        return not (
            abs(center - self.center) <= _MAX_CENTER_SHIFT * scale
            and scale / _MAX_SCALE_RATIO <= self.scale <= scale * _MAX_SCALE_RATIO
        )

    @cached_property
    def feature_count(self) -> int:
        return len(self.feature_suffixes)

    @property
    def feature_suffixes(self) -> list[str]:
        """The strings appended to the column name to form the feature names."""
        suffixes = ["", *(f"_ramp{index}" for index in range(len(self.bin_means)))]
        if self.linear:
            suffixes.append("_linear")
        for cycle in self.cycles:
            suffixes += cycle.feature_suffixes
        if self.has_missing_indicator:
            suffixes.append("_blank")
        return suffixes

    @property
    def bin_gain(self) -> float:
        return _BIN_GAIN / max(1, len(self.bin_means)) ** 0.5

    def encode(self, numbers: Array, features: Array, dates: Array | None = None) -> None:
        """Write the encoding of `numbers` to `features`, a `(rows, feature_count)` array.

        The cycles are computed from `dates`, which are by default `numbers`.
        """
        dates = numbers if dates is None else dates
        for start in range(0, len(numbers), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            self._encode_block(numbers[block], dates[block], features[block].T)

    def _encode_block(self, numbers: Array, dates: Array, features: Array) -> None:
        """Write to `features`, of shape `(feature_count, rows)`. NaN is imputed by the median."""
        is_missing = np.isnan(numbers)
        blocks = [self._compute_monotonic_features(np.where(is_missing, self.center, numbers))]
        blocks += [cycle.compute_features(dates) for cycle in self.cycles]
        if self.has_missing_indicator:
            blocks.append(is_missing[None])
        np.concatenate(blocks, out=features)

    def _compute_monotonic_features(self, numbers: Array) -> Array:
        """Return the scaled value, the bin features and the linear feature, one per row."""
        bin_count = len(self.bin_means)
        features = np.empty((1 + bin_count + bool(self.linear), len(numbers)))
        with np.errstate(over="ignore"):
            scaled_values = np.clip(
                (numbers - self.center) / self.scale, -MAX_SCALED_VALUE, MAX_SCALED_VALUE
            )
            bin_features = _compute_bin_features(numbers, self.knots)
        features[0] = scaled_values / np.sqrt(1 + np.square(scaled_values / SOFT_CLIP_LIMIT))
        bin_features -= self.bin_means[:, None]
        np.multiply(bin_features, self.bin_gain, out=features[1 : 1 + bin_count])
        if self.linear:
            minimum, maximum, mean, std = self.linear
            features[-1] = (np.clip(numbers, minimum, maximum) - mean) / std
        return features


def _fit_linear_feature(histogram: Histogram, center: float, scale: float) -> LinearFeature | None:
    """Return None unless soft clipping distorts a tail of the column."""
    inliers = histogram.find_inliers()
    values, counts = histogram.values[inliers], histogram.counts[inliers]
    scaled_values = (values - center) / scale
    if len(values) < 3 or np.abs(scaled_values).max() <= SOFT_CLIP_LIMIT:
        return None
    scaled_mean = np.average(scaled_values, weights=counts)
    scaled_std = np.sqrt(np.average(np.square(scaled_values - scaled_mean), weights=counts))
    return LinearFeature(values[0], values[-1], center + scale * scaled_mean, scale * scaled_std)


def _compute_center_and_scale(histogram: Histogram) -> tuple[float, float]:
    lower_decile, median, upper_decile = histogram.compute_quantiles([0.1, 0.5, 0.9])
    if histogram.is_constant:
        return median, max(abs(median), 1.0)
    # The central 80% of a normal distribution spans 2.56 standard deviations.
    scale = (upper_decile - lower_decile) / 2.56
    if scale == 0:
        scale = (histogram.values[-1] - histogram.values[0]) / 2
    return median, scale


def _compute_knots(histogram: Histogram, bin_count: int) -> Array:
    """Return quantiles, with the count of each value capped at the row count of one bin.

    Without the cap, all quantiles of a column that is mostly zero would be zero.
    """
    # A bin that extended to a sentinel value would be nearly constant over the other values.
    inliers = histogram.find_inliers()
    values, counts = histogram.values[inliers], histogram.counts[inliers]
    # A single bin would duplicate the scaled value.
    if bin_count < 2 or len(values) < 3 or histogram.is_constant:
        return np.empty(0)
    if len(values) <= bin_count + 1:
        return values
    rows_per_bin = ceil_div(counts.sum(), bin_count)
    while counts.max() > rows_per_bin:
        counts = np.minimum(counts, rows_per_bin)
        rows_per_bin = ceil_div(counts.sum(), bin_count)
    cumulative_counts = np.cumsum(counts)
    ranks = np.linspace(0, cumulative_counts[-1], bin_count + 1)
    return np.unique(values[np.searchsorted(cumulative_counts, ranks)])


def _compute_bin_features(numbers: Array, knots: Array) -> Array:
    """Return each number's relative position in each bin, clipped to [0, 1], as `(bins, rows)`."""
    positions = numbers - knots[:-1, None]
    positions /= np.diff(knots)[:, None]
    return np.clip(positions, 0, 1, out=positions)
