"""What the cells of a table mean: numbers, flags, text or blanks. CSV and JSON follow the same rules."""

from __future__ import annotations

import itertools
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from pipeline import DataError
from stages.coordinates.indexes import narrowed
from stages.fetch.readers.column import Column

LABEL = "label"
"""The name of a table's only column, where the file gives it none."""
BLANKS = {"", "na", "n/a", "nan", "null", "#n/a"}
WHOLE = re.compile(r"[-+]?\d{1,18}", re.ASCII)
NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)", re.ASCII | re.IGNORECASE)
_FORMATTED_NUMBER = re.compile(r"[-+(\u2212]?[$\u20ac\u00a3]?\s?\d[\d.,'\s]*[%)\u20ac-]?")
_PADDED = re.compile(r"0\d+", re.ASCII)
_OF_CODES = re.compile(r"class|label|categor|code|version", re.I)
_DATE = re.compile(
    r"\d{4}-(0[1-9]|1[0-2])(-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d+)?)?)? ?(Z|[-+]\d\d(:?\d\d)?)?)?)?", re.ASCII
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_OTHER_DATE = re.compile(
    r"([a-z]{3,9},? )?("  # after a weekday
    r"\d\d?[-/]\d\d?[-/](\d\d){1,2}|\d\d?\. ?\d\d?\. ?\d{4}|\d\d\.\d\d\.\d\d|\d{4}[-/.]\d\d?[-/.]\d\d?"
    r"|\d\d?/(19|20)\d\d|(19|20)\d\d/\d\d?"
    rf"|((\d\d?(st|nd|rd|th|\.)?|\d{{4}})[-/ ]?)?{_MONTH}([-/ ]?\d\d?(st|nd|rd|th)?,? |[-/ ,]*)(\d\d){{1,2}}"
    r")(,?[T_ ]+\d\d?[:.]\d\d.{0,20})?",
    re.ASCII | re.IGNORECASE,
)
ISO = "ISO8601"
Codes = Literal["never", "padded", "any"]
"""Which numbers may be codes: none; those with leading zeros, or under a name such as `label`; any, as in quotes."""
_SWAP_MARKS = str.maketrans(",.", ".,")


def is_word(cell: str) -> bool:
    return cell.lower() not in BLANKS and not NUMBER.fullmatch(cell)


def are_dates(cells: Iterable[str]) -> bool:
    """Whether there are some, and all are ISO dates."""
    matches = map(_DATE.fullmatch, cells)
    return bool(next(matches, None)) and all(matches)


def odd_date(cells: Column) -> str | None:
    """If most of a column looks like dates, its first cell that is no ISO date."""
    if NUMBER.fullmatch(next((cell for cell in cells if cell.lower() not in BLANKS), "")):
        return None
    votes = (1 if _OTHER_DATE.fullmatch(cell) or _DATE.fullmatch(cell) else -1 for cell in _filled(cells))
    odd = (cell for cell in cells if cell.lower() not in BLANKS and not _DATE.fullmatch(cell))
    return next(odd, None) if sum(votes) > 0 else None


def date_formats(cells: Column, example: str) -> list[str]:
    """The formats like that of `example` which fit the column's first cells. There are two for 03/04/2020."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        guesses = [guess_datetime_format(example, dayfirst=is_first) for is_first in (True, False)]
    some = list(itertools.islice(_filled(cells), 10_000))
    usual = [form for form in dict.fromkeys(guesses) if form and not re.match("%Y.%d", form)]
    return [form for form in usual if not pd.to_datetime(some, format=form, utc=True, errors="coerce").hasnans]


def typed(
    name: str, cells: Column, lines: Iterable[int], doubts: list[str], decimal: str = ".", codes: Codes = "padded"
) -> NDArray[Any]:
    """A column as whole numbers, numbers with NaN for blanks, flags, ISO dates or text. A mixture is refused.

    Whole numbers come in the narrowest type that holds them, and text may come as objects.
    """
    if all(cell.lower() in ("true", "false") for cell in cells.distinct()):
        return cells.converted(lambda some: {cell: cell.lower() == "true" for cell in some}, bool)
    if are_dates(_filled(cells)):
        return dated(name, cells, lines, ISO)
    if codes != "never" and _are_codes(cells, codes == "any", bool(_OF_CODES.search(name))):
        return cells.texts(lambda cell: "" if cell.lower() in BLANKS else cell)
    if all(map(WHOLE.fullmatch, cells.distinct())):
        return narrowed(cells.converted(lambda some: dict(zip(some, map(int, some), strict=True)), np.int64))

    def with_points(some: Iterable[str]) -> Iterable[str]:
        return (cell.translate(_SWAP_MARKS) for cell in some) if decimal == "," else some

    rounded: list[str] = []

    def numbers(some: set[str]) -> dict[str, float]:
        filled = [cell for cell in some if cell.lower() not in BLANKS]
        found = dict(zip(filled, map(float, with_points(filled)), strict=True))
        rounded.extend(_rounded(name, found))
        return dict.fromkeys(some.difference(found), np.nan) | found

    if all(map(NUMBER.fullmatch, with_points(_filled(cells)))):
        values = cells.converted(numbers, np.float64)
        doubts += sorted(rounded)[:1]
        return values
    has_numbers = any(map(NUMBER.fullmatch, with_points(_filled(cells))))
    if not has_numbers and not all(map(_FORMATTED_NUMBER.fullmatch, _filled(cells))):
        doubts += _merged(name, cells)
        return cells.texts(lambda cell: unicodedata.normalize("NFKC", cell))
    placed = zip(lines, cells, with_points(cells), strict=True)
    line, cell = next((n, cell) for n, cell, own in placed if cell.lower() not in BLANKS and not NUMBER.fullmatch(own))
    hint = "write a plain number, or leave the cell empty"
    if "," in cell and decimal == ".":
        hint += "; if the comma is the decimal mark, add `format: {use: csv, decimal: ','}` on fetch"
    raise DataError(f"line {line}: '{cell}' in the column '{name}' is not a number", hint=hint)


def dated(name: str, cells: Column, lines: Iterable[int], form: str) -> NDArray[Any]:
    """Dates of one format, in UTC where they name a zone. A blank is NaT."""

    def dates(some: set[str]) -> dict[str, Any]:
        distinct = list(some)
        with_digits = [cell if re.search(r"\d", cell) else "" for cell in distinct]  # pandas would take `today`
        parsed = pd.to_datetime(with_digits, format=form, utc=True, errors="coerce").tz_localize(None)
        return dict(zip(distinct, parsed.to_numpy().astype("M8[us]"), strict=True))

    try:
        values = cells.converted(dates, "M8[us]")
    except (ValueError, re.error) as error:
        raise DataError(f"'{form}' is no format of dates: {error}", hint="write it like '%d/%m/%Y %H:%M'") from error
    for line, cell in itertools.compress(zip(lines, cells, strict=True), np.isnat(values)):
        if cell.lower() not in BLANKS:
            what = "a date of the calendar" if form == ISO else f"a date of the format '{form}'"
            hint = "correct it" if form == ISO else "correct it or `dates`, which may give each column its own format"
            raise DataError(f"line {line}: '{cell}' in the column '{name}' is not {what}", hint=hint)
    return values


def _filled(cells: Column) -> Iterator[str]:
    return (cell for cell in cells.distinct() if cell.lower() not in BLANKS)


def _are_codes(cells: Column, quoted: bool, named_so: bool) -> bool:
    """Whether reading cells as numbers would lose something: the zeros of `001`, or what tells `1.1` from `1.10`."""
    if any(map(_PADDED.fullmatch, cells.distinct())):
        numeric = (cell for cell in cells.distinct() if NUMBER.fullmatch(cell) or _FORMATTED_NUMBER.fullmatch(cell))
        return quoted or named_so or all(map(str.isdecimal, numeric))
    if not (quoted or named_so):
        return False
    pairs = ((float(cell), hash(cell)) for cell in cells.distinct() if NUMBER.fullmatch(cell))
    kept = (pair for pair in pairs if quoted or pair[0] % 1 > 0)  # a table may write one class 1 and 1.0
    found = np.fromiter(kept, [("number", np.float64), ("spelling", np.int64)])
    found = found[np.argsort(found["number"])]
    return bool(((found["number"][1:] == found["number"][:-1]) & np.diff(found["spelling"]).astype(bool)).any())


def _rounded(name: str, numbers: dict[str, float]) -> list[str]:
    """A warning if a whole number has more digits than its float keeps, as a long serial number may."""
    large = (cell for cell, number in numbers.items() if abs(number) >= 2**53 and cell.lstrip("+-").isdigit())
    rounded = min((cell for cell in large if f"{abs(numbers[cell]):.0f}" != cell.lstrip("+-0")), default=None)
    if rounded is None:
        return []
    return [
        f"{rounded} in the column '{name}' is rounded to a float, so it may equal its neighbours; "
        "if these are names or classes, put a letter before each"
    ]


def _merged(name: str, cells: Column) -> list[str]:
    """A warning if two cells become one label, unless they differ only in how an accent is encoded."""
    if all(unicodedata.is_normalized("NFKC", cell) for cell in cells.distinct()):
        return []
    labels = {cell: unicodedata.normalize("NFKC", cell) for cell in cells.distinct()}
    first_spellings: dict[str, str] = {}
    for cell in sorted(labels):
        spelling = unicodedata.normalize("NFC", cell)
        first = first_spellings.setdefault(labels[cell], spelling)
        if first != spelling:
            return [f"{first!r} and {cell!r} in the column '{name}' count as one class; if they are two, rename one"]
    return []
