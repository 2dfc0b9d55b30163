"""Parses text cells as numbers, dates or missing values, and infers a text column's type."""

import datetime
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

type ColumnType = Literal["number", "date", "category", "missing"]

MAX_SMALL_CARDINALITY = 20  # a column with no more distinct values is safe to one-hot encode
_MIN_PARSED_FRACTION = 0.8  # from this fraction, unparsed cells are errors, not categories
_MAX_EXACT_DIGITS = 15  # float64 cannot represent every longer integer

_MISSING_PATTERN = re.compile(
    r"|\?+|n/a|n\.a\.?|nan|nat|null|<na>|\\n|#{3,}|err:\d{3}"
    r"|#(n/a|na|div/0|value|ref|name|num|null|spill|calc|error|field|busy|blocked|connect|unknown"
    r"|getting_data)[!?]?"
)
# In a categorical column these can be valid values, such as "NA" for North America.
_NUMERIC_MISSING_MARKERS = frozenset(
    {"na", "none", "nil", "missing", "-", "--", "---", "–", "—", "."}
)

_SYMBOL = r"[^\w\s.,()+-]"
_NUMBER_PATTERN = re.compile(
    rf"(?P<sign>[+-]?)(?P<prefix>[A-Z]{{1,2}}\$|{_SYMBOL})? ?(?P<inner_sign>[+-]?)"
    r"(?P<digits>[\d.,]*\d\.?|\d{1,3}(?:[ '’]\d{3})+(?:[.,]\d+)?)(?P<exponent>[eE][+-]?\d+)?"
    rf" ?(?P<suffix>{_SYMBOL})?"
)
_DECIMAL_PATTERN = re.compile(r"\d+\.?\d*|\.\d+")
_COMMA_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?")
_DECIMAL_COMMA_PATTERN = re.compile(r"(\d*|\d{1,3}(\.\d{3})+),\d+|\d{1,3}(\.\d{3}){2,}")
_POINT_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_CURRENCY_CATEGORY = "Sc"  # the Unicode general category of currency symbols
_DECIMAL_POINT_CURRENCIES = frozenset("$£¥₹")

_YEAR_FIRST_DATE_PATTERN = re.compile(
    r"(?P<year>\d{4})(-(?P<only_month>\d\d)|(?P<separator>[-/.])(?P<month>\d\d?)(?P=separator)"
    r"(?P<day>\d\d?)(?P<time>[T ].+)?)"
)
_OTHER_ISO_DATE_PATTERN = re.compile(r"\d{4}-W\d\d.*|\d{8}T\d.*")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_LOCALE_DATE_PATTERN = re.compile(
    r"(\d\d?[-/]\d\d?[-/]\d\d(\d\d)?|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}})(,? \d\d?:.+)?",
    re.IGNORECASE,
)

_CATEGORY_ADVICE = "If its values are categories, give the column a categorical dtype."
_AMBIGUITY_ADVICE = {
    "number": (
        "whose separator could mark decimals or thousands. Convert the column to numbers, for "
        'example with pd.read_csv(..., decimal=",") or pd.read_csv(..., thousands=",").'
    ),
    "date": (
        "which is not an ISO 8601 date (2021-04-03), so the order of its fields is unknown. "
        "Convert the column to dates, for example with pd.to_datetime(..., format=...)."
    ),
}


@dataclass(frozen=True)
class NumberFormat:
    """The format of a numeric column, as inferred from its cells so far."""

    type: ColumnType = "missing"  # "missing" until a cell has a value
    unit: str = ""  # a currency symbol or "%"
    has_decimal_point: bool = False  # if True, a comma separates thousands


class _ParsedCell(NamedTuple):
    type: ColumnType
    value: float = math.nan
    unit: str = ""
    is_ambiguous: bool = False
    is_identifier: bool = False  # digits that a float would not preserve, such as 007
    has_comma: bool = False
    has_decimal_point: bool = False


def is_missing_marker(text: str, *, is_categorical: bool = False) -> bool:
    """Return whether `text` is a missing-value marker or a spreadsheet error such as #N/A."""
    text = text.strip().lower()
    return bool(_MISSING_PATTERN.fullmatch(text)) or (
        not is_categorical and text in _NUMERIC_MISSING_MARKERS
    )


def infer_column_type(name: object, counts: Mapping[str, int]) -> ColumnType:
    """Return the type of a text column, from `counts`, the row count of each distinct string."""
    cells = _drop_missing_cells({text: _parse_cell(text) for text in counts})
    if not cells:
        return "missing"
    identifiers = [text for text, cell in cells.items() if cell.is_identifier]
    if identifiers:
        fractional_count = sum(cell.value % 1 > 0 for cell in cells.values())
        if fractional_count > MAX_SMALL_CARDINALITY:
            raise ValueError(
                f"Column {name!r} contains both decimal numbers and codes such as "
                f"{identifiers[0]!r}. "
                "If its values are numbers, convert the column to a numeric dtype. "
                + _CATEGORY_ADVICE
            )
        return "category"
    column_types: tuple[ColumnType, ...] = ("number", "date")
    for column_type in column_types:
        unparsed_texts = [text for text, cell in cells.items() if cell.type != column_type]
        if not unparsed_texts:
            return column_type
        unparsed_row_count = sum(counts[text] for text in unparsed_texts)
        row_count = sum(counts[text] for text in cells)
        unparsed_fraction = min(len(unparsed_texts) / len(cells), unparsed_row_count / row_count)
        parsed_count = len(cells) - len(unparsed_texts)
        if parsed_count > MAX_SMALL_CARDINALITY and 1 - unparsed_fraction >= _MIN_PARSED_FRACTION:
            raise ValueError(
                f"Column {name!r} contains mostly {column_type}s, but also "
                f"{unparsed_texts[0]!r}. Replace such cells with a {column_type} or a missing "
                f"value. {_CATEGORY_ADVICE}"
            )
    return "category"


def parse_numbers(
    name: object, texts: Iterable[str], known_format: NumberFormat
) -> tuple[dict[str, float], NumberFormat]:
    """Return the value of each of `texts`, and `known_format` updated with them.

    A date is in seconds since 1970, and a missing value is NaN.
    """
    cells = {text: _parse_cell(text) for text in texts}
    present_cells = _drop_missing_cells(cells)
    values = {text: cell.value for text, cell in cells.items()}
    if not present_cells:
        return values, known_format
    first_text, first_cell = next(iter(present_cells.items()))
    column_type = known_format.type
    if column_type == "missing":
        column_type = "date" if first_cell.type == "date" else "number"
    has_decimal_point = known_format.has_decimal_point or any(
        cell.has_decimal_point for cell in present_cells.values()
    )
    for text, cell in present_cells.items():
        if cell.type != column_type:
            raise ValueError(
                f"Column {name!r} must contain {column_type}s, as in training, but contains "
                f"{text!r}. Replace such cells with a {column_type} or a missing value."
            )
        if cell.is_ambiguous or (cell.has_comma and not has_decimal_point):
            advice = _AMBIGUITY_ADVICE[column_type]
            raise ValueError(f"Column {name!r} contains {text!r}, {advice} {_CATEGORY_ADVICE}")
        if cell.unit != first_cell.unit:
            raise ValueError(
                f"Column {name!r} contains {first_text!r} and {text!r}, whose units differ. "
                "Convert the column to numbers in one unit."
            )
    if first_cell.unit and known_format.unit and first_cell.unit != known_format.unit:
        raise ValueError(
            f"Column {name!r} contains {first_text!r}, but its unit was {known_format.unit!r} in "
            "training. Convert the column to that unit."
        )
    unit = known_format.unit or first_cell.unit
    return values, NumberFormat(column_type, unit, has_decimal_point)


def _drop_missing_cells(cells: dict[str, _ParsedCell]) -> dict[str, _ParsedCell]:
    return {text: cell for text, cell in cells.items() if cell.type != "missing"}


def _parse_cell(text: str) -> _ParsedCell:
    text = " ".join(text.split()).replace("−", "-")
    cell = _parse_number(text) or _parse_date(text)
    if cell is not None:
        return cell
    return _ParsedCell("missing" if is_missing_marker(text) else "category")


def _parse_number(text: str) -> _ParsedCell | None:
    if text.lower().lstrip("+-") in ("inf", "infinity"):
        return _ParsedCell("number", math.inf)
    if text.endswith(")") and text.count("(") == 1:  # accounting notation for a negative amount
        before_parenthesis, amount = text[:-1].split("(")
        if not any(character.isalnum() for character in before_parenthesis):
            text = f"-{before_parenthesis}{amount}"
    match = _NUMBER_PATTERN.fullmatch(text)
    if not match or (match["sign"] and match["inner_sign"]):
        return None
    prefix, suffix = match["prefix"] or "", match["suffix"] or ""
    unit = prefix or suffix
    is_supported_unit = unit in ("", "%") or unicodedata.category(unit[-1]) == _CURRENCY_CATEGORY
    if (prefix and suffix) or not is_supported_unit:
        return None
    digits = re.sub("[ '’]", "", match["digits"])
    if _DECIMAL_PATTERN.fullmatch(digits):
        has_decimal_point = "." in digits and not _POINT_THOUSANDS_PATTERN.fullmatch(digits)
    elif _COMMA_THOUSANDS_PATTERN.fullmatch(digits):
        has_decimal_point = (
            "." in digits or digits.count(",") > 1 or prefix in _DECIMAL_POINT_CURRENCIES
        )
    elif _DECIMAL_COMMA_PATTERN.fullmatch(digits):
        return _ParsedCell("number", is_ambiguous=True)
    else:
        return None
    sign, exponent = match["sign"] or match["inner_sign"], match["exponent"] or ""
    has_leading_zero = digits[0] == "0" and digits[1:2].isdigit()
    is_long_integer = digits.isdigit() and len(digits) > _MAX_EXACT_DIGITS
    return _ParsedCell(
        "number",
        float(sign + digits.replace(",", "") + exponent),
        unit,
        is_identifier=not (unit or sign) and (has_leading_zero or is_long_integer),
        has_comma="," in digits,
        has_decimal_point=has_decimal_point,
    )


def _parse_date(text: str) -> _ParsedCell | None:
    match = _YEAR_FIRST_DATE_PATTERN.fullmatch(text)
    if match:
        month, day = match["month"] or match["only_month"], match["day"] or "1"
        time = (match["time"] or "").replace(" UTC", "Z")
        text = f"{match['year']}-{month:0>2}-{day:0>2}{time}"
    elif not _OTHER_ISO_DATE_PATTERN.fullmatch(text):
        if _LOCALE_DATE_PATTERN.fullmatch(text):
            return _ParsedCell("date", is_ambiguous=True)
        return None
    with suppress(ValueError):
        date_time = datetime.datetime.fromisoformat(text)
        if date_time.tzinfo is None:
            date_time = date_time.replace(tzinfo=datetime.UTC)
        return _ParsedCell("date", date_time.timestamp())
    return None
