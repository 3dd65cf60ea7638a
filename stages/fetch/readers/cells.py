"""What the cells of a table mean: numbers, flags, text or blanks. CSV and JSON follow the same rules."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pipeline import DataError

BLANKS = {"", "na", "n/a", "nan", "null", "#n/a"}
WHOLE = re.compile(r"[-+]?\d{1,18}", re.ASCII)
NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)", re.ASCII | re.IGNORECASE)
_FORMATTED_NUMBER = re.compile(r"[-+(\u2212]?[$\u20ac\u00a3]?\s?\d[\d.,'\s]*[%)\u20ac-]?")
_PADDED = re.compile(r"0\d+", re.ASCII)
_OF_CODES = re.compile(r"class|label|categor|code|version", re.I)
_DATE = re.compile(
    r"\d{4}-(0[1-9]|1[0-2])(-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d+)?)?)? ?(Z|[-+]\d\d(:?\d\d)?)?)?)?", re.ASCII
)
Codes = Literal["never", "padded", "any"]
"""Which numbers may be codes: none; those with leading zeros, or under a name such as `label`; any, as in quotes."""
_SWAP_MARKS = str.maketrans(",.", ".,")


def is_word(cell: str) -> bool:
    return cell.lower() not in BLANKS and not NUMBER.fullmatch(cell)


def are_dates(cells: Sequence[str]) -> bool:
    return bool(cells) and all(map(_DATE.fullmatch, cells))


def typed(
    name: str,
    cells: Sequence[str],
    lines: Sequence[int],
    doubts: list[str],
    decimal: str = ".",
    codes: Codes = "padded",
) -> NDArray[Any]:
    """A column as whole numbers, numbers with NaN for blanks, flags, dates or text. A mixture is refused."""
    distinct = set(cells)
    filled = [cell for cell in distinct if cell.lower() not in BLANKS]
    complete = len(filled) == len(distinct)
    if complete and all(cell.lower() in ("true", "false") for cell in filled):
        return np.array([cell.lower() == "true" for cell in cells])
    if are_dates(filled):
        return _dates(name, cells, lines, filled)
    if codes != "never" and _are_codes(filled, codes == "any", bool(_OF_CODES.search(name))):
        return np.array(["" if cell.lower() in BLANKS else cell for cell in cells])
    if complete and all(map(WHOLE.fullmatch, filled)):
        whole_numbers = {cell: int(cell) for cell in distinct}
        return np.fromiter(map(whole_numbers.__getitem__, cells), np.int64, len(cells))
    with_points = [cell.translate(_SWAP_MARKS) for cell in filled] if decimal == "," else filled
    words = {cell for cell, spelling in zip(filled, with_points, strict=True) if not NUMBER.fullmatch(spelling)}
    if not words:
        numbers = dict(zip(filled, map(float, with_points), strict=True))
        doubts += _rounded(name, numbers)
        return np.array([numbers.get(cell, np.nan) for cell in cells], np.float64)
    if len(words) == len(filled) and not all(map(_FORMATTED_NUMBER.fullmatch, words)):
        labels = {cell: unicodedata.normalize("NFKC", cell) for cell in distinct}
        doubts += _merged(name, labels)
        return np.array([labels[cell] for cell in cells])
    line, cell = next((line, cell) for line, cell in zip(lines, cells, strict=True) if cell in words)
    hint = "write a plain number, or leave the cell empty"
    if "," in cell and decimal == ".":
        hint += "; if the comma is the decimal mark, add `format: {use: csv, decimal: ','}` on fetch"
    raise DataError(f"line {line}: '{cell}' in the column '{name}' is not a number", hint=hint)


def _are_codes(cells: Sequence[str], quoted: bool, named_so: bool) -> bool:
    """Whether reading cells as numbers would lose something: the zeros of `001`, or what tells `1.1` from `1.10`."""
    if any(map(_PADDED.fullmatch, cells)):
        numeric = [cell for cell in cells if NUMBER.fullmatch(cell) or _FORMATTED_NUMBER.fullmatch(cell)]
        return quoted or named_so or all(map(str.isdecimal, numeric))
    numbers = [float(cell) for cell in cells if NUMBER.fullmatch(cell)] if quoted or named_so else []
    numbers = [number for number in numbers if quoted or number % 1 > 0]  # a table may write one class 1 and 1.0
    return len(set(numbers)) < len(numbers)


def _dates(name: str, cells: Sequence[str], lines: Sequence[int], distinct: Sequence[str]) -> NDArray[Any]:
    """ISO dates, in UTC where they name a zone. A blank is NaT."""
    parsed = pd.to_datetime(list(distinct), format="ISO8601", utc=True, errors="coerce").tz_localize(None)
    dates = dict(zip(distinct, parsed.to_numpy().astype("M8[us]"), strict=True))
    if parsed.hasnans:
        line, cell = next((line, c) for line, c in zip(lines, cells, strict=True) if c in dates and np.isnat(dates[c]))
        raise DataError(
            f"line {line}: '{cell}' in the column '{name}' is not a date of the calendar", hint="correct it"
        )
    return np.array([dates.get(cell, "NaT") for cell in cells], "M8[us]")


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


def _merged(name: str, labels: dict[str, str]) -> list[str]:
    """A warning if two cells become one label, unless they differ only in how an accent is encoded."""
    if all(cell == label for cell, label in labels.items()):
        return []
    first_spellings: dict[str, str] = {}
    for cell in sorted(labels):
        spelling = unicodedata.normalize("NFC", cell)
        first = first_spellings.setdefault(labels[cell], spelling)
        if first != spelling:
            return [f"{first!r} and {cell!r} in the column '{name}' count as one class; if they are two, rename one"]
    return []
