"""One-hot or index encoding of one categorical column, insensitive to case and whitespace.

Strings that are equal after `_normalize_text` are called variants of each other.
"""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from hadamard.program import Array
from hadamard.sklearn.columns import MISSING_CATEGORY, Column
from hadamard.sklearn.parsing import is_missing_marker

NO_FEATURE = -1  # the feature index of a row that is encoded as all zeros
_INFREQUENT_SUFFIX = "_infrequent_sklearn"  # as in scikit-learn's OneHotEncoder
_MAX_MERGED_FRACTION = 0.05  # below this, an embedding is not worth its slower training step
# A variant is frequent if it has this row count, and this fraction of the rows of all variants.
_MIN_FREQUENT_COUNT = 5
_MIN_FREQUENT_FRACTION = 0.05


@dataclass(frozen=True)
class CategoryEncoder:
    """One feature per frequent category, and one shared by the infrequent categories, if any.

    With a `table_size`, the only feature is instead the category's row in an embedding table.
    """

    feature_indices: dict[str, int]  # for each string seen in training
    feature_suffixes: list[str]  # appended to the column name to form the feature names
    unseen_index: int = NO_FEATURE
    matches_variants: bool = True  # False in a migrated pickle, whose predictions must not change
    table_size: int = 0

    @classmethod
    def from_counts(
        cls, counts: Mapping[str, int], max_categories: int, max_embedded: int = 0
    ) -> Self:
        """Fit an encoder to `counts`, the row count of each distinct string.

        If `max_categories` would merge too many rows, up to `max_embedded` categories are embedded.
        """
        category_by_text = resolve_variants(counts)
        totals = count_categories(counts, category_by_text)
        by_frequency = sorted(totals, key=lambda name: (totals[name], name), reverse=True)
        repeated_categories = [name for name in by_frequency[:max_embedded] if totals[name] > 1]
        merged_row_count = sum(totals[name] for name in repeated_categories[max_categories - 1 :])
        if merged_row_count > _MAX_MERGED_FRACTION * totals.total():
            rows = {name: row for row, name in enumerate(sorted(repeated_categories), start=1)}
            table_rows = {text: rows.get(category_by_text[text], 0) for text in counts}
            return cls(table_rows, ["_index"], unseen_index=0, table_size=len(rows) + 1)
        frequent_categories = sorted(by_frequency[: max_categories - 1])
        suffixes = [f"_{category}" for category in frequent_categories]
        unseen_index = NO_FEATURE
        if len(frequent_categories) < len(totals):
            unseen_index = len(frequent_categories)
            suffixes.append(_INFREQUENT_SUFFIX)
        index_by_category = {category: index for index, category in enumerate(frequent_categories)}
        feature_indices = {
            text: index_by_category.get(category_by_text[text], unseen_index) for text in counts
        }
        return cls(feature_indices, suffixes, unseen_index)

    @property
    def feature_count(self) -> int:
        return len(self.feature_suffixes)

    def find_feature_indices(self, column: Column, *, strict: bool = True) -> Array:
        """Return the index of each row's one-hot feature.

        A string that matches two categories raises ValueError if `strict`, and is otherwise
        treated as unseen.
        """
        texts = column.read_strings(self.feature_indices).tolist()
        index_by_text = {}
        for text in dict.fromkeys(texts):
            matches = self._find_matches(text)
            if strict and len(matches) > 1:
                first, second, *_ = matches.values()
                raise ValueError(
                    f"Column {column.name!r} contains {text!r}, which could be the category "
                    f"{first!r} or {second!r}. Replace it with one of those strings."
                )
            index_by_text[text] = next(iter(matches)) if len(matches) == 1 else self.unseen_index
        return np.fromiter(map(index_by_text.__getitem__, texts), np.intp, len(texts))

    def encode(self, feature_indices: Array, features: Array) -> None:
        """Write the encoding to `features`, a zeroed `(rows, feature_count)` array."""
        if self.table_size:
            features[:, 0] = feature_indices
            return
        row_indices = np.flatnonzero(feature_indices != NO_FEATURE)
        features[row_indices, feature_indices[row_indices]] = 1

    def _find_matches(self, text: str) -> dict[int, str]:
        """Return the training strings that match `text`, keyed by feature index."""
        if text in self.feature_indices:
            return {self.feature_indices[text]: text}
        if not self.matches_variants:
            return {}
        key = _normalize_text(text)
        if key not in self._variant_groups and is_missing_marker(text):
            key = MISSING_CATEGORY
        variants = self._variant_groups.get(key, [])
        if key == MISSING_CATEGORY:
            variants = variants[:1]
        same_case_variants = [variant for variant in variants if variant.strip() == text.strip()]
        matches = same_case_variants or variants
        return {self.feature_indices[variant]: variant for variant in matches}

    @cached_property
    def _variant_groups(self) -> dict[str, list[str]]:
        return _group_variants(self.feature_indices)


def resolve_variants(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each string in `counts` to its category.

    The category is the most frequent variant. If several variants are frequent, each variant is a
    separate category.
    """
    category_by_text: dict[str, str] = {}
    for key, variants in _group_variants(counts).items():
        total_count = sum(counts[text] for text in variants)
        min_count = max(_MIN_FREQUENT_COUNT, _MIN_FREQUENT_FRACTION * total_count)
        if key == MISSING_CATEGORY:
            category_by_text |= dict.fromkeys(variants, MISSING_CATEGORY)
        elif sum(counts[text] >= min_count for text in variants) > 1:
            category_by_text |= {text: text for text in variants}
        else:
            most_frequent = max(sorted(variants), key=counts.__getitem__)
            category_by_text |= dict.fromkeys(variants, most_frequent)
    return category_by_text


def count_categories(
    counts: Mapping[str, int], category_by_text: Mapping[str, str]
) -> Counter[str]:
    """Return the row count of each category, from the row `counts` of its strings."""
    totals = Counter[str]()
    for text, count in counts.items():
        totals[category_by_text[text]] += count
    return totals


def _group_variants(texts: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for text in texts:
        groups[_normalize_text(text)].append(text)
    return dict(groups)


def _normalize_text(text: str) -> str:
    if is_missing_marker(text, is_categorical=True):
        return MISSING_CATEGORY
    return unicodedata.normalize("NFC", " ".join(text.split()).casefold())
