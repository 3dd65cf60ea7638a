"""Finding the table in delimited text, as people and spreadsheets save it.

    sep=;                  Excel's note of the delimiter
    Survey of 2020;;       a title
    id;label;              the table's first row, with an empty column after it
    a;1;
    ;;                     an empty row
    b;0;

The text is read twice: once to measure its rows, which tells where the table lies, and once to gather the columns.
pandas would pad a row that was cut short, and does not say which line a row came from.
"""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline import DataError
from stages.fetch.readers.cells import is_word
from stages.fetch.readers.column import Column

_DELIMITERS = ",;\t|"
_SAMPLED_LINES = 200
_CHARACTERS_AT_ONCE = 1 << 18
_CELLS_AT_ONCE, _MOST_CELLS_AT_ONCE = 1 << 16, 1 << 20
_ROWS_AT_ONCE = 512
_LINE_END = re.compile(r"\r\n|\r|\n|\Z")


@dataclass(frozen=True)
class Delimited:
    """The cells of a table, without the spaces around them."""

    first: list[str]
    """The first row, which may be a header."""
    below: list[Column]
    lines: NDArray[np.int32]
    """The line of the file that each row ends on, from 1."""


def find_table(text: str, delimiter: str | None, skip: int) -> Delimited:
    """The table below the first `skip` lines, without titles and empty rows. Rows of unequal length are refused."""
    if stated := re.fullmatch(r'"?sep=(.)"?\s*', next(_lines(text, 0), "")):
        skip = max(skip, 1)
        delimiter = delimiter or stated[1]
    delimiter = delimiter or _likeliest_delimiter(list(itertools.islice(_lines(text, skip), _SAMPLED_LINES)))

    measures = ((line, len(cells), reach) for line, cells, reach in _rows(_lines(text, skip), delimiter, skip))
    lines, widths, reaches = np.fromiter(measures, np.dtype((np.int32, 3))).T
    if not len(lines):
        raise DataError("it has no rows")
    used = int(reaches.max())  # a spreadsheet may write empty columns after the table
    counts = np.bincount(widths)
    usual_width = int(np.flatnonzero(counts == counts.max())[-1])

    rows = (cells for _, cells, _ in _rows(_lines(text, skip), delimiter, skip))
    top, first = 0, next(rows)
    while top < len(lines) - 1 and _is_title(first[0].strip(), reaches[top], min(usual_width, used)):
        top, first = top + 1, next(rows)
    width = min(len(first), used)
    uneven = (widths[top:] < width) | (reaches[top:] > width)
    if uneven.any():
        row = top + uneven.argmax()
        raise DataError(
            f"line {lines[row]} has {widths[row]} cells, but line {lines[top]} has {widths[top]}",
            hint="quote cells that hold the delimiter, and remove notes below the table; "
            "for lines above it, add `format: {use: csv, skip: N}` on fetch",
        )
    return Delimited(list(map(str.strip, first[:width])), _columns(rows, width), lines[top:].copy())


def _lines(text: str, skip: int) -> Iterator[str]:
    """With their endings. It goes piece by piece, as `io.StringIO` takes four bytes a character."""

    def pieces() -> Iterator[io.StringIO]:
        start = 0
        while start < len(text):
            stop = next(_LINE_END.finditer(text, start + _CHARACTERS_AT_ONCE)).end()
            yield io.StringIO(text[start:stop], newline="")
            start = stop

    return itertools.islice(itertools.chain.from_iterable(pieces()), skip, None)


def _rows(lines: Iterable[str], delimiter: str, skip: int, strict: bool = True) -> Iterator[tuple[int, list[str], int]]:
    """For each row that is not empty: the number of its last line, its cells, and how far the filled ones reach."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            reach = len(cells)
            while reach and not cells[reach - 1].strip():
                reach -= 1
            if reach:
                yield skip + reader.line_num, cells, reach
    except csv.Error as error:
        raise DataError(f"line {skip + reader.line_num} is not CSV: {error}", hint="check its quotes") from error


def _columns(rows: Iterator[Sequence[str]], width: int) -> list[Column]:
    columns = [Column() for _ in range(width)]
    # Short blocks would be slow, and long ones of a very wide table would hold all of it as strings.
    count = max(_CELLS_AT_ONCE // width, min(_ROWS_AT_ONCE, _MOST_CELLS_AT_ONCE // width), 1)
    while block := list(itertools.islice(rows, count)):
        for column, cells in zip(columns, zip(*block, strict=False), strict=False):
            column.extend(list(map(str.strip, cells)))
    return columns


def _likeliest_delimiter(lines: list[str]) -> str:
    """The one that cuts the most lines into equally many cells; a comma if none cuts half of them so."""

    def agreement(delimiter: str) -> float:
        try:
            widths = [len(cells) for _, cells, _ in _rows(lines, delimiter, 0, strict=False)]
        except DataError:
            return 0
        if not widths:
            return 0
        ((width, count),) = Counter(widths).most_common(1)
        return count / len(widths) if width > 1 and 2 * count >= len(widths) else 0

    # On a tie the commas are decimal commas.
    best = max(_DELIMITERS, key=lambda delimiter: (agreement(delimiter), delimiter != ","))
    return best if agreement(best) else ","


def _is_title(first_cell: str, reach: int, table_width: int) -> bool:
    """Whether it is a comment, or a word that stands alone above several columns."""
    return bool(first_cell.startswith("# ") or (table_width > 1 and reach == 1 and is_word(first_cell)))
