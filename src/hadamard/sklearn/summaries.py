"""Summary statistics of each column over all training rows. Encoders are fitted to them."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from hadamard.program import Array
from hadamard.sklearn.categories import count_categories, resolve_variants
from hadamard.sklearn.columns import MISSING_CATEGORY, Column
from hadamard.sklearn.cycles import SECONDS_PER_DAY, Cycle, choose_cycles
from hadamard.sklearn.histogram import Histogram
from hadamard.sklearn.parsing import MAX_SMALL_CARDINALITY, NumberFormat, infer_column_type

_IDENTIFIER_NAME_PATTERN = re.compile(r"(?i:(.*[\W_])?(id|uuid)|index|unnamed: \d+)|.*[a-z](Id|ID)")
_MIN_TREND_ROWS = 100
_MAX_STORED_STRINGS = 1000  # per column between batches, unless max_categories requires more


@dataclass(frozen=True)
class NumericSummary:
    """A column of numbers, dates or durations, or one with only missing values so far."""

    histogram: Histogram = field(default_factory=lambda: Histogram.from_numbers(np.empty(0)))
    format: NumberFormat = field(default_factory=NumberFormat)
    has_time_of_day: bool = False  # whether a date is not at midnight
    has_trend: bool = False  # whether the values of a batch rose or fell with the row index

    def create_sample(self, name: object) -> Column:
        """Return a column with one row for each distinct value in the summary."""
        missing_values = [np.nan] if self.histogram.missing_count else []
        return Column(name, np.append(self.histogram.values, missing_values))

    def choose_cycles(self) -> tuple[Cycle, ...]:
        """Return the calendar cycles of a date column, and none for any other."""
        if self.format.type != "date":
            return ()
        return choose_cycles(float(np.ptp(self.histogram.values)), self.has_time_of_day)

    def is_identifier(self, name: object) -> bool:
        # The values cannot distinguish a serial number from a day count, so `name` must match too.
        histogram = self.histogram
        return bool(
            _IDENTIFIER_NAME_PATTERN.fullmatch(str(name))
            and not histogram.missing_count
            and len(histogram.values) == histogram.present_count > MAX_SMALL_CARDINALITY
            and np.all(histogram.values % 1 == 0)
        )

    def compress(self) -> Self:
        return replace(self, histogram=self.histogram.compress())


@dataclass(frozen=True)
class CategorySummary:
    counts: Counter[str]  # the row count of each distinct string
    is_declared_categorical: bool  # the dtype is categorical, so cells are never parsed

    def create_sample(self, name: object) -> Column:
        """Return a column with one row for each distinct value in the summary."""
        return Column(name, np.array(list(self.counts), object), is_declared_categorical=True)

    def is_identifier(self, max_categories: int, max_distinct_fraction: float) -> bool:
        if len(self.counts) <= MAX_SMALL_CARDINALITY:
            return False
        totals = count_categories(self.counts, resolve_variants(self.counts))
        totals.pop(MISSING_CATEGORY, None)
        covered_count = sum(count for _, count in totals.most_common(max_categories))
        return len(totals) > MAX_SMALL_CARDINALITY and (
            len(totals) > max_distinct_fraction * totals.total()
            or covered_count < totals.total() / 10
        )

    def compress(self, max_categories: int) -> Self:
        max_size = max(_MAX_STORED_STRINGS, 2 * max_categories)
        if len(self.counts) <= max_size:
            return self
        return type(self)(
            Counter(dict(self.counts.most_common(max_size))), self.is_declared_categorical
        )


type Summary = NumericSummary | CategorySummary


def update_summary(summary: Summary, column: Column) -> Summary:
    """Return `summary` with the rows of `column` added, which can make it a `CategorySummary`."""
    if isinstance(summary, NumericSummary):
        if not _has_categories(summary, column):
            numbers, number_format = column.read_numbers(summary.format)
            histogram = summary.histogram.merge(Histogram.from_numbers(numbers))
            has_time_of_day = summary.has_time_of_day or (
                number_format.type == "date" and bool(np.any(numbers % SECONDS_PER_DAY > 0))
            )
            has_trend = summary.has_trend or _has_trend(numbers)
            return NumericSummary(histogram, number_format, has_time_of_day, has_trend)
        summary = _convert_to_categories(summary, column)
    counts = summary.counts + Counter(column.read_strings(summary.counts).tolist())
    is_declared_categorical = summary.is_declared_categorical or column.is_declared_categorical
    has_new_strings = 0 < len(summary.counts) < len(counts)
    if has_new_strings and not is_declared_categorical:
        infer_column_type(column.name, counts)  # raises if the combined batches are ambiguous
    return CategorySummary(counts, is_declared_categorical)


def _has_trend(numbers: Array) -> bool:
    """Return whether the first and the last fifth of the rows barely overlap in their values."""
    numbers = numbers[~np.isnan(numbers)]
    if len(numbers) < _MIN_TREND_ROWS:
        return False
    count = len(numbers) // 5
    first, last = (np.quantile(part, [0.25, 0.75]) for part in (numbers[:count], numbers[-count:]))
    return bool(first[1] < last[0] or last[1] < first[0])


def _has_categories(summary: NumericSummary, column: Column) -> bool:
    if not column.is_text or summary.format.type == "date" or not summary.histogram.is_exact:
        return False
    if column.is_declared_categorical:
        return not summary.histogram.present_count
    return infer_column_type(column.name, Counter(column.read_strings().tolist())) == "category"


def _convert_to_categories(summary: NumericSummary, column: Column) -> CategorySummary:
    histogram = summary.histogram
    texts = Column(column.name, histogram.values).read_strings().tolist()
    counts = Counter(dict(zip(texts, histogram.counts.tolist(), strict=True)))
    counts += Counter({MISSING_CATEGORY: histogram.missing_count})
    return CategorySummary(counts, column.is_declared_categorical)
