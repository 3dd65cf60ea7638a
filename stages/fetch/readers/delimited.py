"""Finding the table in delimited text, as people and spreadsheets save it.

    sep=;                  Excel's note of the delimiter
    Survey of 2020;;       a title
    id;label;              the table's first row, with an empty column after it
    a;1;
    ;;                     an empty row
    b;0;

pandas parses the cells. It pads a row that was cut short, and does not say which line a row came from, so the
standard library's reader measures the rows first.
"""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TextIO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pipeline import DataError
from stages.fetch.readers.cells import is_word

_DELIMITERS = ",;\t|"
_SAMPLED_LINES = 200
_CELLS_AT_ONCE = 1 << 18
_LEAST_ROWS_AT_ONCE = 2000
_strip = np.frompyfunc(str.strip, 1, 1)


@dataclass(frozen=True)
class Delimited:
    """The rows of a table, its header among them if it has one."""

    cells: NDArray[np.object_]
    """`(row, column)`: text, without the spaces around it."""
    lines: NDArray[np.int64]
    """The line of the file that each row ends on, from 1."""


def find_table(text: str, delimiter: str | None, skip: int) -> Delimited:
    """The table below the first `skip` lines, without titles and empty rows. Rows of unequal length are refused."""
    data = text.encode()
    if stated := re.fullmatch(r'"?sep=(.)"?\s*', _opened(data).readline()):
        skip = max(skip, 1)
        delimiter = delimiter or stated[1]
    data = data[len("".join(itertools.islice(_opened(data), skip)).encode()) :]
    delimiter = delimiter or _likeliest_delimiter(list(itertools.islice(_opened(data), _SAMPLED_LINES)))

    lines, widths, filled = np.fromiter(_measure(_opened(data), delimiter, skip), np.dtype((np.int64, 3))).T
    if not filled.any():
        raise DataError("it has no rows")
    in_filled_row = np.repeat(filled, np.diff(lines, prepend=skip))  # for each line; a quoted cell may span several
    data = "".join(itertools.compress(_opened(data), in_filled_row)).encode()
    lines, widths = lines[filled > 0], widths[filled > 0]
    cells = _read(data, delimiter, widths)

    used = cells.shape[1]
    while not any(cells[:, used - 1]):  # a spreadsheet may write empty columns after the table
        used -= 1
    usual_width = max((count, width) for width, count in Counter(widths.tolist()).items())[1]
    top = 0
    while top < len(cells) - 1 and _is_title(cells[top], min(usual_width, used)):
        top += 1
    width = min(widths[top], used)
    uneven = (widths[top:] < width) | (cells[top:, width:] != "").any(axis=1)
    if uneven.any():
        row = top + uneven.argmax()
        raise DataError(
            f"line {lines[row]} has {widths[row]} cells, but line {lines[top]} has {widths[top]}",
            hint="quote cells that hold the delimiter, and remove notes below the table; "
            "for lines above it, add `format: {use: csv, skip: N}` on fetch",
        )
    return Delimited(cells[top:, :width], lines[top:])


def _opened(data: bytes) -> TextIO:
    """UTF-8 as a text file. `io.StringIO` would take four bytes a character."""
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _measure(lines: Iterable[str], delimiter: str, skip: int, strict: bool = True) -> Iterator[tuple[int, int, bool]]:
    """For each row: the number of its last line, how many cells it has, and whether any of them is filled."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            yield skip + reader.line_num, len(cells), any(map(str.strip, cells))
    except csv.Error as error:
        raise DataError(f"line {skip + reader.line_num} is not CSV: {error}", hint="check its quotes") from error


def _read(data: bytes, delimiter: str, widths: NDArray[np.int64]) -> NDArray[np.object_]:
    """The cells of rows that have these `widths`, each row padded to the widest with empty cells."""
    width = int(widths.max())
    # The C engine is the faster, but it cuts a cell at a NUL, and may overflow its buffer as it pads rows.
    plain = (widths == width).all() and delimiter in _DELIMITERS and b"\0" not in data
    empty_row = (delimiter * (width - 1) + "\n").encode()  # pandas may edit the first cell of a file
    cells = np.empty((1 + len(widths), width), object)
    with pd.read_csv(
        _opened(empty_row + data),
        sep=delimiter,
        names=range(width),
        dtype=object,  # pandas' own typing would drop the zeros of `007`, and take the label `None` for a blank
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
        engine="c" if plain else "python",
        chunksize=max(_CELLS_AT_ONCE // width, _LEAST_ROWS_AT_ONCE),
    ) as chunks:
        for chunk in chunks:
            cells[chunk.index] = _strip(chunk.to_numpy() if plain else chunk.to_numpy(na_value=""))
    return cells[1:]


def _likeliest_delimiter(lines: list[str]) -> str:
    """The one that cuts the most lines into equally many cells; a comma if none cuts half of them so."""

    def agreement(delimiter: str) -> float:
        try:
            widths = [width for _, width, filled in _measure(lines, delimiter, 0, strict=False) if filled]
        except DataError:
            return 0
        if not widths:
            return 0
        ((width, count),) = Counter(widths).most_common(1)
        return count / len(widths) if width > 1 and 2 * count >= len(widths) else 0

    # On a tie the commas are decimal commas.
    best = max(_DELIMITERS, key=lambda delimiter: (agreement(delimiter), delimiter != ","))
    return best if agreement(best) else ","


def _is_title(row: NDArray[np.object_], table_width: int) -> bool:
    """Whether it is a comment, or a word that stands alone above several columns."""
    return bool(row[0].startswith("# ") or (table_width > 1 and not any(row[1:]) and is_word(row[0])))
