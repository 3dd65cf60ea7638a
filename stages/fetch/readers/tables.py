"""Labels and other tables, from CSV and JSON. Each row is a sample; text becomes class numbers."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import operator
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from pipeline import ArrayInfo, DataError, Entry, Storage, suggest
from stages.fetch.readers import json_tables
from stages.fetch.readers.cells import (
    BLANKS,
    LABEL,
    NUMBER,
    WHOLE,
    Codes,
    are_dates,
    date_formats,
    dated,
    is_word,
    odd_date,
    typed,
)
from stages.fetch.readers.column import Column
from stages.fetch.readers.delimited import Delimited, find_table
from stages.sources.ranges import unpacked_text
from stages.sources.reader import SAMPLE, UNNAMED, Box, Contents, Reader, Undeclared
from stages.sources.text import decode

_KEYS = {"id", "sample", "sample_id", "file", "filename", "file_name"}
_NAMING = re.compile(
    r"image(id)?|img|(image|img|file|sample)?[ _-]?(name|path|file|index|idx|key)|.*[ _-]id|(?-i:\w*[a-z]I[dD])", re.I
)
_OF_CLASSES = re.compile(r"class|label|categor|target", re.I)
_FILE = re.compile(r".+\.(np[yz]|png|jpe?g|tiff?|bmp|h5|hdf5|mat|nc|pt|fits|dcm|nii)(\.gz)?", re.I)
_WHOLE_FLOAT = re.compile(r"(\d+)\.0+")
_TOTALS = ("total", "totals", "grand total", "sum")
Cells = Column | Sequence[Any]
DateFormat = Annotated[str, Field(pattern="%|^none$")]
NAMELESS = ""
"""A first column without a name, as pandas writes its index. It is no variable, but it may name the samples."""
TAKEN_AS_THEY_STAND = (
    "its first column has no name, and numbers the rows out of order; they are taken as they stand. "
    "Call it `id` to match rows by it, or add `format: {use: csv, key: none}` on fetch"
)


class _RivalKeys(DataError):
    """Two columns look like keys. Only the names of the other files can tell which is."""


class Table(Reader):
    """A text file that is parsed whole. A subclass defines `parse`."""

    samples_first = True

    key: str | None = None
    """The column that names each sample, to match rows with those of other files. By default the one that holds
    their names, or one called `id`, `sample`, `filename`, `image_id` or the like; `none` matches by position."""
    blanks: tuple[str, ...] | None = None
    """Text that stands for an empty cell, such as `NA` among names."""
    dates: DateFormat | dict[str, DateFormat] | None = None
    """How dates that are not ISO are written, as for `strptime`: `"%d/%m/%Y"`, or that by column. `none`: as text."""
    encoding: str = "utf-8"
    """Of a file without a byte-order mark."""

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        yield _parsed(self, storage, entry)

    def parse(self, text: str, doubts: list[str] | None = None) -> dict[str, NDArray[Any]]:
        """The columns. What is doubtful about them is added to `doubts`."""
        raise NotImplementedError

    def key_among(self, columns: Mapping[str, Cells]) -> str | None:
        """The column that names the samples, if one does.

        Overlooking it would pair labels with samples by position, which is wrong without a trace.
        """
        if self.key not in (None, "none", *columns):
            raise DataError(f"there is no column '{self.key}'", hint=suggest(str(self.key), columns, "columns"))
        if self.key is not None:
            return None if self.key == "none" else self.key
        filled = {name: cells for name, cells in columns.items() if any(cells)}
        files = [name for name, cells in filled.items() if all(_FILE.fullmatch(str(cell)) for cell in cells if cell)]
        usual = [name for name in columns if name.lower() in _KEYS]
        likely = [name for name in columns if _NAMING.fullmatch(name) and not _OF_CLASSES.search(name)]
        keys = list(dict.fromkeys([*usual, *(name for name in files if _tell_apart(columns[name]))]))
        if not keys and len(columns) > 1:
            keys = [name for name in likely if _tell_apart(columns[name])]
        for other in keys[1:]:
            if any(map(operator.ne, map(_stem, columns[other]), map(_stem, columns[keys[0]]))):
                raise _RivalKeys(
                    f"both '{keys[0]}' and '{other}' may name the samples",
                    hint=f"on fetch, choose one, as in {_option(self, f'key: {other}')}; "
                    "`key: none` matches rows by position",
                )
        return keys[0] if keys else None

    def emptied(self, cells: Sequence[Any]) -> Sequence[Any]:
        """The cells, with those that `blanks` lists made empty."""
        return ["" if cell in self.blanks else cell for cell in cells] if self.blanks else cells

    def column(
        self, name: str, cells: Column, lines: Iterable[int], doubts: list[str], decimal: str, codes: Codes
    ) -> NDArray[Any]:
        """What the cells mean. The order of day and month is never guessed."""
        cells = Column.of(map(self.emptied, cells.blocks())) if self.blanks else cells
        form = self.dates.get(name) if isinstance(self.dates, dict) else self.dates
        odd = None if codes == "never" else odd_date(cells)
        if form and (odd or isinstance(self.dates, dict)):
            return cells.texts(str) if form == "none" else dated(name, cells, lines, form)
        if odd is None:
            return typed(name, cells, lines, doubts, decimal, codes)
        try:
            values = typed(name, cells, lines, doubts, decimal, codes)
        except DataError as error:
            raise DataError(f"{error.message}, nor an ISO date", hint=self.date_remedy(cells, odd)) from None
        doubts.append(
            f"the column '{name}' is taken for classes, not dates, as '{odd}' is no ISO date; "
            + self.date_remedy(cells, odd)
        )
        return values

    def date_remedy(self, cells: Column, odd: str) -> str:
        first, *others = date_formats(cells, odd) or [""]
        option = _option(self, f"dates: '{first or '%d/%m/%y'}'")
        if not first:
            return f"write all its dates alike, and on fetch say how, as in {option}; `dates: none` keeps them as text"
        month_first = f", or '{others[0]}' if the month comes first" if others else ""
        return f"on fetch, add {option}{month_first}; `dates: none` keeps them as text"


class Csv(Table):
    """Delimited text, gzipped or not. Each column is a variable. Lines above the table are skipped.

    A column holds numbers, flags, ISO dates or text, which includes codes such as `001`. A mixture is refused, and so
    is a row that is cut short. Labels that differ only in their Unicode form are one class, with a warning. A column
    of ISO dates that runs on becomes the axis `time`; other dates label the rows. Dates that are not ISO need
    `dates`: without it they are classes, with a warning, or an error if they are written with dots.
    """

    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """By default whichever of comma, semicolon, tab and bar cuts the most lines alike."""
    decimal: Literal[".", ","] = "."
    header: bool | None = None
    """Whether the first row holds names. By default it does unless it holds a number."""
    skip: NonNegativeInt = 0
    """Lines to skip first, for a title that looks like a row."""
    columns: dict[str, int | tuple[int, int]] | None = None
    """Variables by column number, from 0, or by first and last column: `{image: [0, 783], label: 784}`."""
    shapes: dict[str, tuple[PositiveInt, ...]] = Field(default_factory=dict)
    """The shape of a row of a variable with many columns: `{image: [28, 28]}`."""

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        if name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
            return not head.lstrip().startswith(b"<")
        text = not re.search(rb"[\x00-\x08\x0e-\x1f]", head) and not head.lstrip().startswith(b"<")
        return text and (b"\n" in head.strip() or head.count(b",") > 50)

    def parse(self, text: str, doubts: list[str] | None = None) -> dict[str, NDArray[Any]]:
        doubts = [] if doubts is None else doubts
        table = find_table(text, self.delimiter, self.skip)
        has_header = self._has_header(table)
        first_row, lines = table.first, table.lines[1:] if has_header else table.lines
        columns = table.below if has_header else list(map(Column.after, table.below, first_row))
        if not len(lines):
            raise DataError("it has a header, but no rows")
        if len(columns) > 1 and columns[0].last.lower().rstrip(":") in _TOTALS:
            raise DataError(f"line {lines[-1]} is a total, not a sample", hint="remove it")
        if self.columns:
            if self.key not in (None, "none"):
                raise DataError("`key` cannot pick among numbered `columns`", hint=f"call that column `{SAMPLE}`")
            return {name: self._block(name, place, columns, lines, doubts) for name, place in self.columns.items()}

        names = first_row if has_header else _names_without_header(first_row)
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise DataError(f"line {table.lines[0]} names two columns '{repeated[0]}'", hint="rename one of them")
        key = self.key_among(dict(zip(names, columns, strict=True)))
        arrays = {}
        if not names[0]:
            if "date" not in names and self._holds_dates(columns[0], doubts):
                names = ["date", *names[1:]]
            elif self.key is None and _is_shuffled(columns[0]):
                arrays[NAMELESS] = np.fromiter(columns[0], np.int64)
                if key is None:
                    doubts.append(TAKEN_AS_THEY_STAND)
            elif self.key is None and any(map(is_word, columns[0])):
                arrays[NAMELESS] = columns[0].texts(str)
        for number, (name, column) in enumerate(zip(names, columns, strict=True)):
            if name == key:
                arrays[SAMPLE] = column.texts(_sample_name)
            elif name or (number and any(column)):  # a first column without a name is pandas' row number
                arrays[name or f"column_{number}"] = self.column(name, column, lines, doubts, self.decimal, "padded")
        return arrays

    def _holds_dates(self, nameless: Column, doubts: list[str]) -> bool:
        """Whether a first column without a name is to be read as dates."""
        odd = None if self.dates == "none" else odd_date(nameless)
        if odd and not self.dates:
            remedy = self.date_remedy(nameless, odd)
            doubts.append(f"its first column has no name, and is not read as dates: '{odd}' is no ISO date; {remedy}")
        return are_dates(nameless) or bool(odd and self.dates)

    def _has_header(self, table: Delimited) -> bool:
        """Whether the first row holds names. A row that could be either, or that comes again, is refused."""
        if self.header is False:
            return False
        first, below = table.first, table.below
        alike = _rows_with(below[0], first[0])  # the rows that start as the first does
        if len(set(first)) > 1 and not any(map(NUMBER.fullmatch, first)):
            copies = alike
            for column, cell in zip(below[1:], first[1:], strict=True):
                copies = np.intersect1d(copies, _rows_with(column, cell)) if copies.size else copies
            if copies.size:
                hint = "remove it, or keep each table in its own file"
                raise DataError(f"line {table.lines[copies[0] + 1]} repeats the header", hint=hint)
        if self.header:
            return True
        if not any(map(_is_value, first)):
            if alike.size:
                raise DataError(
                    f"line {table.lines[0]} may be a header or a row, as '{first[0]}' occurs again below it",
                    hint="on fetch, add `format: {use: csv, header: false}`, or `true`",
                )
            return True
        # pandas numbers the columns that have no name, as in `0,1,2,label`. There, every word is above a number.
        words = [column for column, cell in enumerate(first) if is_word(cell)]
        if self.columns or not words or not len(below[0]):
            return False
        return all(NUMBER.fullmatch(next(iter(below[column]))) for column in words)

    def _block(
        self,
        name: str,
        place: int | tuple[int, int],
        columns: Sequence[Column],
        lines: Iterable[int],
        doubts: list[str],
    ) -> NDArray[Any]:
        """The variable that `columns` on the format puts at one column, or at a range of them."""
        first, last = (place, place) if isinstance(place, int) else place
        if not 0 <= first <= last < len(columns):
            raise DataError(f"'{name}' is given columns {first} to {last}, but they run from 0 to {len(columns) - 1}")
        if isinstance(place, int) and name == SAMPLE:
            return columns[place].texts(_sample_name)
        codes: Codes = "padded" if isinstance(place, int) else "never"
        chosen = columns[first : last + 1]
        arrays = [self.column(name, cells, lines, doubts, self.decimal, codes) for cells in chosen]
        if isinstance(place, int):
            return arrays[0]
        shape = self.shapes.get(name, (len(arrays),))
        if any(array.dtype.kind in "UOM" for array in arrays) or np.prod(shape) != len(arrays):
            raise DataError(f"the {len(arrays)} columns of '{name}' are not numbers of the shape {shape}")
        return np.stack(arrays, axis=1).reshape(-1, *shape)


class Json(Table):
    """A list of labels or of records, a record a line, columns by name, or labels or records by sample.

    Values are read as the columns of `csv` are. Records must share most of their keys.
    """

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        named = name.lower().removesuffix(".gz").endswith((".json", ".jsonl"))
        return named or head.decode("utf-8-sig", "backslashreplace").lstrip(string.whitespace).startswith(("[", "{"))

    def parse(self, text: str, doubts: list[str] | None = None) -> dict[str, NDArray[Any]]:
        doubts = [] if doubts is None else doubts
        table = json_tables.find_table(text, by_sample=self.key == SAMPLE)
        columns, keys = table.columns, table.keys
        if table.is_indexed and self.key_among(columns):  # a column with a name says more than the rows' numbers
            keys = None
        if keys is None and (key := self.key_among(columns)):
            keys = list(map(_sample_name, columns.pop(key)))
        arrays = {name: _from_json(self, name, self.emptied(values), doubts) for name, values in columns.items()}
        if keys is None or self.key == "none":
            return arrays
        return {**arrays, SAMPLE: Column.of([keys]).texts(str)}


@functools.lru_cache(maxsize=4)
def _parsed(reader: Table, storage: Storage, entry: Entry) -> Contents:
    doubts: list[str] = []
    text, needs_key = _text(reader, storage.read(entry.url)), None
    try:
        arrays = reader.parse(text, doubts)
    except _RivalKeys as error:
        arrays, needs_key = reader.model_copy(update={"key": "none"}).parse(text, doubts), error
    keys = {name: cells for name, cells in arrays.items() if _may_name_files(name, cells)}
    if isinstance(reader, Csv):
        arrays.pop(NAMELESS, None)
    if reader.key is not None or not arrays.keys() - {SAMPLE, *list(keys)[:1]}:  # a table's only column is no key
        keys = {}
    if reader.blanks is None:
        doubts += _classes_like_blanks(reader, arrays)
    if "%" in str(reader.dates) and not any(array.dtype.kind == "M" for array in arrays.values()):
        by_column = _option(reader, "dates: {day: '%Y%m%d'}")
        doubts.append(f"`dates` applies to none of its columns; name one that it has, as in {by_column}")
    infos = {name: _describe(array) for name, array in arrays.items()}

    def read(name: str, box: Box) -> NDArray[Any]:
        return np.array(arrays[name][box], None if arrays[name].dtype == object else infos[name].dtype)

    return Contents(infos, read, doubts=doubts, keys=keys, needs_key=needs_key)


def _describe(array: NDArray[Any]) -> ArrayInfo:
    """The type of a column does not depend on how compactly it is held."""
    dtype = {"i": np.dtype(np.int64), "O": np.dtype("U1")}.get(array.dtype.kind, array.dtype)
    return ArrayInfo((SAMPLE, *[UNNAMED] * (array.ndim - 1)), array.shape, dtype, {})


def _may_name_files(name: str, cells: NDArray[Any]) -> bool:
    """A column of classes may hold the same small numbers as the files' names, and is no key for that."""
    kinds = "UOM" if _OF_CLASSES.search(name) else "iUOM"
    return name != SAMPLE and cells.ndim == 1 and cells.dtype.kind in kinds


def _text(reader: Table, data: bytes) -> str:
    try:
        return decode(unpacked_text(data), reader.encoding)
    except (UnicodeError, LookupError) as error:
        hint = f"save it as UTF-8, or on fetch add {_option(reader, 'encoding: cp1252')}"
        raise DataError(f"it is not {reader.encoding} text: {error}", hint=hint) from error


def _option(reader: Table, setting: str) -> str:
    """How a catalog gives the reader a setting."""
    return f"`format: {{use: {type(reader).__name__.lower()}, {setting}}}`"


def _classes_like_blanks(reader: Table, arrays: Mapping[str, NDArray[Any]]) -> Iterator[str]:
    """A warning for each label such as `NA`, which may be a name or may mean that there is none."""
    for name, array in arrays.items():
        if name == SAMPLE or array.dtype.kind not in "UO":
            continue
        for cell in sorted({str(cell) for cell in array.flat if cell and cell.lower() in BLANKS}):
            option = _option(reader, f"blanks: [{cell if cell.isalpha() else repr(cell)}]")
            yield f"'{cell}' in the column '{name}' is taken for a class; if it is none, add {option}"


def _names_without_header(first_row: Sequence[str]) -> list[str]:
    """One column holds labels, and so does the second of two if the first holds names. Others must be declared."""
    if len(first_row) == 1:
        return [LABEL]
    if len(first_row) == 2 and is_word(first_row[0]):
        return [SAMPLE, LABEL]
    last = len(first_row) - 1
    columns = {"features": [0, last - 1], LABEL: last}
    raise Undeclared(
        f"it has {len(first_row)} columns and no header",
        hint=f"on fetch, name them, as in `format: {{use: csv, columns: {json.dumps(columns)}}}`",
        fields={"format": {"use": "csv", "columns": columns}},
    )


def _is_value(cell: str) -> bool:
    """Whether it cannot be a column's name."""
    return bool(NUMBER.fullmatch(cell) or _FILE.fullmatch(cell))


def _rows_with(column: Column, cell: str) -> NDArray[np.intp]:
    return np.flatnonzero(np.fromiter(map(cell.__eq__, column), bool, len(column)))


def _tell_apart(cells: Cells) -> bool:
    """Whether they are names or whole numbers, and mostly different. A repeat or a blank is for the join to refuse."""
    names = {_sample_name(cell) for cell in cells if isinstance(cell, str | int | float)}
    return 2 * len(names) > len(cells) and all(WHOLE.fullmatch(name) or not NUMBER.fullmatch(name) for name in names)


def _sample_name(cell: Any) -> str:
    """A cell as the name of a sample. Tables that have been through floats number their rows 0.0, 1.0, ..."""
    number = _WHOLE_FLOAT.fullmatch(str(cell))
    return number[1] if number else str(cell)


def _stem(cell: Any) -> str:
    """A sample's name without its folder, its ending and leading zeros: `scans/007.png` gives `7`."""
    return re.split(r"[/\\]", str(cell))[-1].partition(".")[0].lstrip("0")


def _is_shuffled(cells: Column) -> bool:
    return all(map(WHOLE.fullmatch, cells)) and any(a > b for a, b in itertools.pairwise(map(int, cells)))


def _from_json(reader: Table, name: str, values: Sequence[Any], doubts: list[str]) -> NDArray[Any]:
    if not any(isinstance(value, list | dict) for value in values):
        cells = ["" if value is None or value != value else str(value).strip() for value in values]
        try:
            quoted = all(isinstance(value, str) for value in values if value is not None)
            rows = range(1, len(cells) + 1)
            return reader.column(name, Column.of([cells]), rows, doubts, ".", "any" if quoted else "padded")
        except DataError as error:
            hint = "write a plain number, or null" if error.message.endswith("not a number") else error.hint
            raise DataError(error.message.replace("line", "row", 1), hint=hint) from None
    try:
        array = np.array(values)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        hint = "a label is a number, text, or a list of numbers as long as the others; if this is not a table of "
        raise DataError(f"'{name}' is not a column of labels", hint=hint + "labels, narrow `url` to leave it out")
    return array
