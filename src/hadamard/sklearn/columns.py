"""Splits a table into columns, and reads each column as numbers or as strings."""

import datetime
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Number, Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from hadamard.program import Array
from hadamard.sklearn.parsing import ColumnType, NumberFormat, is_missing_marker, parse_numbers
from hadamard.sklearn.tables import get_frame_labels

MISSING_CATEGORY = ""
_DATE_TYPES = (datetime.date, np.datetime64)
_DURATION_TYPES = (datetime.timedelta, np.timedelta64)
_TEMPORAL_TYPES_BY_DTYPE = {"datetime64[us]": _DATE_TYPES, "timedelta64[us]": _DURATION_TYPES}
_TEMPORAL_DTYPES_BY_KIND = {"M": "datetime64[us]", "m": "timedelta64[us]"}
_SUPPORTED_TYPES = (str, bytes, Number, np.bool, *_DATE_TYPES, *_DURATION_TYPES)


@dataclass(frozen=True)
class Column:
    name: object
    values: Array  # in an object array, a missing value is None or NaN
    is_declared_categorical: bool = False

    @cached_property
    def is_text(self) -> bool:
        if self.is_declared_categorical or self.values.dtype.kind in "SUT":
            return True
        return any(issubclass(cell_type, str | bytes) for cell_type in self._cell_types)

    def read_numbers(self, known_format: NumberFormat) -> tuple[Array, NumberFormat]:
        """Return the values as float64, and `known_format` updated with this column's cells.

        A missing value is NaN. Dates and durations are in seconds.
        """
        if self.is_text:
            numbers, number_format = self._parse_text(known_format)
        else:
            numbers, number_format = self._convert_values(known_format)
        if np.isinf(numbers).any():
            raise ValueError(
                f"Column {self.name!r} contains infinity at row {np.isinf(numbers).argmax()}. "
                "Replace it with a finite number, or with NaN for a missing value."
            )
        return numbers, number_format

    def read_strings(self, known_categories: Iterable[str] = ()) -> Array:
        """Return the values as an object array of `str`.

        A number is formatted as the item of `known_categories` that parses to the same value.
        """
        values = self.values
        if values.dtype.kind in _TEMPORAL_DTYPES_BY_KIND:
            values = values.astype(_TEMPORAL_DTYPES_BY_KIND[values.dtype.kind])
        cells = values.tolist()
        if set(map(type, cells)) <= {str, type(None)}:
            return np.array([cell or MISSING_CATEGORY for cell in cells], object)
        # A CSV reader converts codes such as "01" to numbers if the column has no other text.
        categories_by_value = defaultdict(list)
        for category in sorted(known_categories):
            categories_by_value[_format_cell(_parse_csv_cell(category))].append(category)

        def format_category(cell: object) -> str:
            text = _format_cell(cell)
            if not isinstance(cell, Real) or text not in categories_by_value:
                return text
            matches = categories_by_value[text]
            if len(matches) > 1:
                raise ValueError(
                    f"Column {self.name!r} contains the number {text}, which could be the "
                    f"category {matches[0]!r} or {matches[1]!r}. Read the column as strings."
                )
            return matches[0]

        return np.array(list(map(format_category, cells)), object)

    def compute_missing_mask(self) -> Array:
        return np.array([is_missing_marker(text) for text in self.read_strings()], bool)

    def _parse_text(self, known_format: NumberFormat) -> tuple[Array, NumberFormat]:
        cells = [
            cell.decode() if isinstance(cell, bytes) else cell for cell in self.values.tolist()
        ]
        unique_texts = dict.fromkeys(cell for cell in cells if isinstance(cell, str))
        numbers_by_text, number_format = parse_numbers(self.name, unique_texts, known_format)
        parsed_numbers = np.array([numbers_by_text.get(cell, np.nan) for cell in cells], np.float64)
        # A column from a spreadsheet can mix strings with typed numbers or dates.
        typed_cells = (None if cell in numbers_by_text else cell for cell in cells)
        typed_column = Column(self.name, np.fromiter(typed_cells, object))
        typed_numbers, number_format = typed_column._convert_values(number_format)
        return np.where(np.isnan(typed_numbers), parsed_numbers, typed_numbers), number_format

    def _convert_values(self, known_format: NumberFormat) -> tuple[Array, NumberFormat]:
        values = self.values
        temporal_types = _DATE_TYPES + _DURATION_TYPES
        if any(issubclass(cell_type, temporal_types) for cell_type in self._cell_types):
            values = self._convert_temporal_objects()
        column_type: ColumnType = "date" if values.dtype.kind == "M" else "number"
        if values.dtype.kind == "M":
            values = values - np.datetime64(0, "D")
        if values.dtype.kind == "m":
            values = values / np.timedelta64(1, "s")
        try:
            numbers = np.asarray(values, np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Column {self.name!r} must contain real numbers: {error}.") from None
        if column_type == known_format.type or np.isnan(numbers).all():
            return numbers, known_format
        if known_format.type != "missing":
            first_value = self.values[np.isnan(numbers).argmin()]
            raise ValueError(
                f"Column {self.name!r} must contain {known_format.type}s, as in training, but "
                f"contains the {column_type} {first_value}. Convert the column."
            )
        return numbers, replace(known_format, type=column_type)

    def _convert_temporal_objects(self) -> Array:
        """Convert an object array to datetime64 in UTC, or to timedelta64."""
        # Only NaN and NaT differ from themselves.
        cells = [None if cell != cell else _convert_to_utc(cell) for cell in self.values]
        for dtype, cell_types in _TEMPORAL_TYPES_BY_DTYPE.items():
            if all(cell is None or isinstance(cell, cell_types) for cell in cells):
                return np.array(cells, dtype)
        type_names = sorted(cell_type.__name__ for cell_type in self._cell_types)
        raise ValueError(
            f"Column {self.name!r} mixes dates or durations with other types: {type_names}. "
            "Convert it to one type."
        )

    @cached_property
    def _cell_types(self) -> set[type]:
        """The element types of an object array, excluding NoneType. Empty for other dtypes."""
        if self.values.dtype != object:
            return set()
        cell_types = set(map(type, self.values)) - {type(None)}
        for cell_type in cell_types:
            if not issubclass(cell_type, _SUPPORTED_TYPES):
                raise _create_type_error(self.name, cell_type.__name__)
        return cell_types


def split_columns(table: Any) -> list[Column]:
    """Return the columns of `table`, a result of `validate_columns`."""
    labels = get_frame_labels(table)
    if labels is None:
        return [Column(index, _replace_pandas_na(values)) for index, values in enumerate(table.T)]
    if nw.dependencies.is_pandas_like_dataframe(table) and table.columns.nlevels > 1:
        table = table.set_axis(list(map(repr, labels)), axis=1)
    frame = nw.from_native(table, eager_only=True)
    if 0 in frame.shape:
        raise ValueError(f"X is empty: its shape is {frame.shape}.")
    return list(map(_convert_series, labels, frame.iter_columns()))


def _convert_series(label: object, series: nw.Series[Any]) -> Column:
    is_categorical = isinstance(series.dtype, nw.Categorical | nw.Enum)
    # `to_numpy` would round integer categories to floats if a value were missing.
    values = np.fromiter(series.to_list(), object) if is_categorical else series.to_numpy()
    if values.ndim > 1:
        raise _create_type_error(label, "nested")
    if values.dtype.kind == "c":
        raise _create_type_error(label, "complex")
    if values.dtype == object:
        values = np.where(series.is_null().to_numpy(), np.array(None), values)
    return Column(label, values, is_categorical)


def _replace_pandas_na(values: Array) -> Array:
    """Replace `pd.NA` and `pd.NaT` with None."""
    if values.dtype != object:
        return values
    # The types are matched by name, because pandas may not be installed.
    is_missing = [type(value).__name__ in ("NAType", "NaTType") for value in values]
    return np.where(is_missing, np.array(None), values)


def _convert_to_utc(cell: object) -> object:
    if isinstance(cell, datetime.datetime) and cell.tzinfo:
        return cell.astimezone(datetime.UTC).replace(tzinfo=None)
    return cell


def _format_cell(cell: object) -> str:
    """Return the category string for `cell`, independent of the dtype of its column."""
    if isinstance(cell, float | np.floating):
        # A missing value converts an integer column to floats, so 3.0 is the category "3".
        return MISSING_CATEGORY if np.isnan(cell) else str(cell).removesuffix(".0")
    if isinstance(cell, datetime.timedelta):
        return f"{cell.total_seconds()} s"
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return MISSING_CATEGORY if cell is None else str(cell)


def _parse_csv_cell(text: str) -> object:
    """Return the int, float, bool or str that a CSV reader would infer from `text` alone."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _create_type_error(column_name: object, type_name: str) -> TypeError:
    return TypeError(
        f"Column {column_name!r} contains {type_name} values, but each cell of the argument must "
        "be a string, a real number, a date or a missing value. Convert the column, or drop it."
    )
