"""Preprocesses a raw table into a matrix of bounded numeric features."""

import copy
import math
from typing import Any, Self, TypeGuard

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, check_scalar
from sklearn.utils.validation import check_is_fitted

from hadamard.errors import warn_caller
from hadamard.program import Array
from hadamard.sklearn.categories import CategoryEncoder
from hadamard.sklearn.columns import Column, split_columns
from hadamard.sklearn.dataset import compute_digest
from hadamard.sklearn.extrapolation import Boundaries, find_boundaries
from hadamard.sklearn.migration import migrate_preparation_state
from hadamard.sklearn.piecewise_linear import PiecewiseLinearEncoder
from hadamard.sklearn.summaries import CategorySummary, NumericSummary, Summary, update_summary
from hadamard.sklearn.tables import validate_columns
from hadamard.utils.validation import validate_bool

type Encoder = PiecewiseLinearEncoder | CategoryEncoder

_MAX_TOTAL_BIN_COUNT = 512  # divided equally among the numeric columns
_MAX_EMBEDDED_CATEGORIES = 100_000
# A text column is an identifier if the fraction of distinct values exceeds the limit. The limit is
# higher for a stream, because its first rows rarely repeat.
_MAX_DISTINCT_FRACTION = 0.5
_MAX_STREAM_DISTINCT_FRACTION = 0.9
_MIN_STREAM_IDENTIFIER_ROWS = 100
_REFIT_GROWTH_FACTOR = 4  # numeric encoders are refitted when the row count grows by this factor


class TablePreparation(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A transformer that encodes a raw table as bounded numeric features without missing values.

    It accepts pandas, Polars and pyarrow tables, arrays and lists of rows. A numeric column becomes
    its scaled value, a piecewise-linear encoding, and a missing-value indicator if it had missing
    values in training. A date also gives its day of week, day of year and time of day. A text or
    categorical column is one-hot encoded. Identifier and free-text columns are dropped with a
    warning.

    Parameters
    ----------
    ramps : int, default=32
        The maximum number of piecewise-linear features per numeric column. Each increases linearly
        across one quantile bin. Tables with few rows or many columns get fewer. 0 disables them.
    max_categories : int, default=100
        The maximum number of one-hot features per categorical column. Infrequent categories share
        the last feature.
    linear_tails : bool, default=False
        Whether a numeric column with a long tail also gets its standardized value, without soft
        clipping. That feature can exceed ±3.
    embed : bool, default=False
        Whether a column with too many categories for `max_categories` becomes one feature, the
        index of its category, for an `hd.Embedding`. Such features precede all others.
    dtype : str or dtype, default="float32"
        The floating-point type of the features.

    Attributes
    ----------
    ignored_columns_ : list
        The labels of the columns that were dropped as identifiers or free text.
    encoders_ : dict
        The encoder of each remaining column, by column index.
    n_features_in_ : int
        The number of columns of `X` in training.
    feature_names_in_ : ndarray of str
        The column names of `X` in training. Defined only if they are all strings.

    Examples
    --------
    >>> TablePreparation().fit_transform([[1.5, "red"], [None, "blue"], [4.0, "red"]]).shape
    (3, 4)
    """

    encoders_: dict[int, Encoder]  # every dict here is keyed by column index
    ignored_columns_: list[object]
    _summaries: dict[int, Summary]
    _boundaries: dict[int, Boundaries]
    _row_count: int
    _row_count_at_refit: int  # `_row_count` when the numeric encoders were last fitted
    _batch_digest: bytes  # the hash of the last batch

    def __init__(
        self,
        *,
        ramps: int = 32,
        max_categories: int = 100,
        linear_tails: bool = False,
        embed: bool = False,
        dtype: Any = "float32",
    ):
        self.ramps = ramps
        self.max_categories = max_categories
        self.linear_tails = linear_tails
        self.embed = embed
        self.dtype = dtype

    def fit(self, X: Any, y: Any = None) -> Self:
        """Infer the type of each column, and fit its encoder.

        Parameters
        ----------
        X : data frame or array-like of shape (n_samples, n_features)
            The training table.
        y : None
            Ignored. It is accepted for compatibility with `Pipeline`.

        Returns
        -------
        self
            The fitted transformer.

        Examples
        --------
        >>> TablePreparation().fit([[1.5, "red"], [4.0, "blue"]]).n_features_in_
        2
        """
        self.__dict__.update(vars(self._fit_copy(X, is_stream=False)))
        validate_columns(self, X, reset=True)  # removes the feature names of an earlier fit
        return self

    def transform(self, X: Any) -> Array:
        """Encode a table.

        Parameters
        ----------
        X : data frame or array-like of shape (n_samples, n_features)
            A table with the same columns as in training.

        Returns
        -------
        ndarray of shape (n_samples, n_features_out)
            The features, in `dtype`.

        Examples
        --------
        >>> preparation = TablePreparation().fit([["blue"], ["red"]])
        >>> preparation.transform([["RED"], ["green"]]).tolist()
        [[0.0, 1.0], [0.0, 0.0]]
        """
        check_is_fitted(self)
        return self._encode(validate_columns(self, X, reset=False))

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the output features.

        Parameters
        ----------
        input_features : array-like of str, optional
            The column names. The default is `feature_names_in_`, or else `x0`, `x1` and so on.

        Returns
        -------
        ndarray of str
            The column name of each feature, with a suffix: none for the scaled value, `_ramp{i}`
            for a piecewise-linear feature, `_blank` for the missing-value indicator,
            `_linear` for the unclipped value, a name such as `_day_of_week_sin1` for a date's
            cycle, `_{category}` for a one-hot feature, and `_index` for an embedded category.

        Examples
        --------
        >>> preparation = TablePreparation().fit([[1.5, "red"], [None, "blue"]])
        >>> preparation.get_feature_names_out(["size", "color"]).tolist()
        ['size', 'size_blank', 'color_blue', 'color_red']
        """
        check_is_fitted(self)
        if input_features is None:
            default_names = [f"x{index}" for index in range(self.n_features_in_)]
            input_features = getattr(self, "feature_names_in_", default_names)
        names = []
        for index in self._get_feature_slices():
            suffixes = self.encoders_[index].feature_suffixes
            names += [f"{input_features[index]}{suffix}" for suffix in suffixes]
        return np.array(names, object)

    # The estimators also call the methods below, with tables that they have validated.

    def _fit_copy(self, X: Any, *, is_stream: bool) -> Self:
        """Return a copy fitted to `X`, which is the first of many batches if `is_stream`."""
        check_scalar(self.ramps, "ramps", (int, np.integer), min_val=0)
        check_scalar(self.max_categories, "max_categories", (int, np.integer), min_val=2)
        for name in ("linear_tails", "embed"):
            validate_bool(name, getattr(self, name))
        unfitted = copy.copy(self)
        table = validate_columns(unfitted, X, reset=True)
        unfitted.encoders_, unfitted.ignored_columns_ = {}, []
        unfitted._summaries = dict.fromkeys(range(unfitted.n_features_in_), NumericSummary())
        unfitted._row_count = unfitted._row_count_at_refit = 0
        unfitted._batch_digest = b""
        return unfitted._add_batch(table, is_stream=is_stream)

    def _add_batch(self, table: Any, *, is_stream: bool = True) -> Self:
        """Return a copy updated with `table`. It shares the encoders that need no refit."""
        columns = split_columns(table)
        digest = compute_digest(*(column.values for column in columns))
        if digest == self._batch_digest:  # another epoch on the same rows
            return self
        updated = copy.copy(self)
        updated._batch_digest = digest
        updated._row_count = self._row_count + len(columns[0].values)
        summaries, identifier_names = {}, []
        for index, previous_summary in self._summaries.items():
            column = columns[index]
            if is_embedded(self.encoders_.get(index)):  # its table has a fixed size
                summaries[index] = previous_summary
                continue
            summary = update_summary(previous_summary, column)
            if updated._is_identifier(column.name, summary, is_stream=is_stream):
                identifier_names.append(column.name)
            else:
                summaries[index] = summary
        if identifier_names:
            _report_identifiers(identifier_names, has_other_columns=bool(summaries))
            updated.ignored_columns_ = self.ignored_columns_ + identifier_names
        updated._update_encoders(summaries)
        return updated

    def _shares_encoders(self, other: Self) -> bool:
        """Return whether `other` encodes the same columns with the same encoder objects."""
        return self.encoders_.keys() == other.encoders_.keys() and all(
            encoder is other.encoders_[index] for index, encoder in self.encoders_.items()
        )

    def _is_identifier(self, name: object, summary: Summary, *, is_stream: bool) -> bool:
        if is_stream and self._row_count < _MIN_STREAM_IDENTIFIER_ROWS:
            return False
        if isinstance(summary, NumericSummary):
            return summary.is_identifier(name)
        max_fraction = _MAX_STREAM_DISTINCT_FRACTION if is_stream else _MAX_DISTINCT_FRACTION
        max_categories = _MAX_EMBEDDED_CATEGORIES if self._can_embed() else self.max_categories
        return summary.is_identifier(max_categories, max_fraction)

    def _can_embed(self) -> bool:
        """Only the first batch can add an embedding, because a network cannot gain one."""
        return self.embed and not self.encoders_

    def _update_encoders(self, summaries: dict[int, Summary]) -> None:
        numeric_encoders = self._refit_numeric_encoders(
            {index: each for index, each in summaries.items() if isinstance(each, NumericSummary)}
        )
        encoders: dict[int, Encoder] = {}
        self._summaries, self._boundaries = {}, {}
        for index, summary in summaries.items():
            if isinstance(summary, NumericSummary):
                encoders[index] = numeric_encoders[index]
                self._summaries[index] = summary.compress()
                if boundaries := find_boundaries(summary.histogram, has_trend=summary.has_trend):
                    self._boundaries[index] = boundaries
            else:
                encoders[index] = self._refit_category_encoder(self.encoders_.get(index), summary)
                self._summaries[index] = summary.compress(self.max_categories)
        self.encoders_ = encoders

    def _refit_category_encoder(
        self, previous: Encoder | None, summary: CategorySummary
    ) -> Encoder:
        """Return a new encoder for `summary`, or `previous` if it needs no change."""
        if previous is not None and is_embedded(previous):
            return previous
        max_embedded = _MAX_EMBEDDED_CATEGORIES if self._can_embed() else 0
        encoder = CategoryEncoder.from_counts(summary.counts, self.max_categories, max_embedded)
        return previous if previous is not None and encoder == previous else encoder

    def _refit_numeric_encoders(
        self, summaries: dict[int, NumericSummary]
    ) -> dict[int, PiecewiseLinearEncoder]:
        """Return new encoders for `summaries`, or the current ones if none is outdated.

        All are refitted together, because each change in the feature count needs a new network.
        """
        encoders = {
            index: encoder
            for index, encoder in self.encoders_.items()
            if isinstance(encoder, PiecewiseLinearEncoder)
        }
        needs_refit = self._row_count >= _REFIT_GROWTH_FACTOR * self._row_count_at_refit or any(
            encoders[index].is_outdated(summary) for index, summary in summaries.items()
        )
        if not needs_refit:
            return encoders
        self._row_count_at_refit = self._row_count
        bins_per_column = _MAX_TOTAL_BIN_COUNT // max(len(summaries), 1)
        bin_count = min(
            self.ramps,
            math.isqrt(self._row_count) // 3,  # few rows cannot estimate many quantiles
            bins_per_column,
        )
        linear_tails = self.linear_tails and bins_per_column > 1
        return {
            index: PiecewiseLinearEncoder.from_summary(
                summary, bin_count, linear_tails=linear_tails
            )
            for index, summary in summaries.items()
        }

    def _read_table(self, table: Any) -> dict[int, Array]:
        """Return the input of each encoder: numbers, or the feature indices of categories."""
        if sparse.issparse(table):  # its features take more memory than its dense form
            table = table.toarray()
        columns = split_columns(table)
        return {index: self._read_column(index, columns[index]) for index in self.encoders_}

    def _read_column(self, index: int, column: Column) -> Array:
        encoder, summary = self.encoders_[index], self._summaries[index]
        if isinstance(encoder, CategoryEncoder):
            return encoder.find_feature_indices(column)
        assert isinstance(summary, NumericSummary)
        if not summary.histogram.present_count:  # the type is unknown, so any value is accepted
            return np.where(column.compute_missing_mask(), np.nan, 0.0)
        numbers, _ = column.read_numbers(summary.format)
        return numbers

    def _encode(self, table: Any) -> Array:
        """Return the feature matrix of `table`, a result of `validate_columns`."""
        columns = self._read_table(table)
        return self._encode_columns(columns, columns)

    def _encode_columns(
        self, columns: dict[int, Array], original_columns: dict[int, Array]
    ) -> Array:
        """Return the feature matrix for `columns`, which extrapolation may have shifted.

        `original_columns` is the result of `_read_table`. Dates keep its day and time of day.
        """
        row_count = len(next(iter(columns.values())))
        features = np.zeros((row_count, self._count_features()), self.dtype)
        for index, feature_slice in self._get_feature_slices().items():
            encoder, block = self.encoders_[index], features[:, feature_slice]
            if isinstance(encoder, CategoryEncoder):
                encoder.encode(columns[index], block)
            else:
                encoder.encode(columns[index], block, original_columns[index])
        return features

    def _count_features(self) -> int:
        return sum(encoder.feature_count for encoder in self.encoders_.values())

    def _get_table_sizes(self) -> tuple[int, ...]:
        """Return the number of distinct indices of each embedded column."""
        encoders = self.encoders_.values()
        return tuple(encoder.table_size for encoder in encoders if is_embedded(encoder))

    def _get_feature_slices(self) -> dict[int, slice]:
        """Return the slice of the feature matrix that encodes each column, from left to right."""
        slices, start = {}, 0
        for index in sorted(
            self.encoders_, key=lambda index: not is_embedded(self.encoders_[index])
        ):
            stop = start + self.encoders_[index].feature_count
            slices[index] = slice(start, stop)
            start = stop
        return slices

    def _encode_sample(self, index: int, summary: Summary) -> Array:
        """Return the float64 features of column `index` for the values in `summary`."""
        encoder, sample = self.encoders_[index], summary.create_sample(index)
        if isinstance(encoder, CategoryEncoder):
            values = encoder.find_feature_indices(sample, strict=False)
        else:
            values = sample.values
        features = np.zeros((len(values), encoder.feature_count))
        encoder.encode(values, features)
        return features

    def _find_constant_features(self) -> Array:
        """Return a mask of the features that are constant over all training rows."""
        masks = []
        for index in self._get_feature_slices():
            encoder, summary = self.encoders_[index], self._summaries[index]
            if isinstance(summary, CategorySummary):
                is_constant = encoder.feature_count == 1 and not is_embedded(encoder)
                masks.append(np.full(encoder.feature_count, is_constant))
            else:
                mask = np.full(encoder.feature_count, not summary.histogram.present_count)
                mask[0] = summary.histogram.is_constant
                masks.append(mask)
        return np.concatenate(masks)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_preparation_state(state))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = [np.dtype(self.dtype).name]
        return tags


def is_embedded(encoder: Encoder | None) -> TypeGuard[CategoryEncoder]:
    return isinstance(encoder, CategoryEncoder) and encoder.table_size > 0


def _report_identifiers(column_names: list[object], *, has_other_columns: bool) -> None:
    """Warn that the columns are dropped, or raise ValueError if no other column remains."""
    cause = (
        "These columns appear to be identifiers or free text, because their values rarely repeat: "
        f"{', '.join(map(repr, column_names))}."
    )
    advice = "Remove them from X, or convert them to numbers, dates or fewer categories."
    if not has_other_columns:
        raise ValueError(f"{cause} No other column remains to train on. {advice}")
    warn_caller(f"{cause} They are ignored. {advice}")
