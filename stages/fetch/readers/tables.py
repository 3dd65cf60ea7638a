"""Labels and other tables, from CSV and JSON. Each row is a sample; text becomes class numbers."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from pipeline import DataError, Entry, Storage, suggest
from stages.fetch.readers.cells import BLANKS, NUMBER, WHOLE, Codes, are_dates, is_word, typed
from stages.fetch.readers.delimited import Delimited, find_table
from stages.sources.ranges import unpacked_text
from stages.sources.reader import SAMPLE, UNNAMED, Contents, Reader, Undeclared
from stages.sources.text import decode

_LABEL = "label"
_KEYS = {"id", "sample", "sample_id", "file", "filename", "file_name"}
_NAMING = re.compile(
    r"image(id)?|img|(image|img|file|sample)?[ _-]?(name|path|file|index|idx|key)|.*[ _-]id|(?-i:\w*[a-z]I[dD])", re.I
)
_OF_CLASSES = re.compile(r"class|label|categor|target", re.I)
_FILE = re.compile(r".+\.(np[yz]|png|jpe?g|tiff?|bmp|h5|hdf5|mat|nc|pt|fits|dcm|nii)(\.gz)?", re.I)
_WHOLE_FLOAT = re.compile(r"(\d+)\.0+")
_TOTALS = ("total", "totals", "grand total", "sum")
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
    encoding: str = "utf-8"
    """Of a file without a byte-order mark."""

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        yield _parsed(self, storage, entry)

    def parse(self, text: str, doubts: list[str] | None = None) -> dict[str, NDArray[Any]]:
        """The columns. What is doubtful about them is added to `doubts`."""
        raise NotImplementedError

    def key_among(self, columns: Mapping[str, Sequence[Any]]) -> str | None:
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
            if list(map(_stem, columns[other])) != list(map(_stem, columns[keys[0]])):
                raise _RivalKeys(
                    f"both '{keys[0]}' and '{other}' may name the samples",
                    hint=f"on fetch, choose one, as in {_option(self, f'key: {other}')}; "
                    "`key: none` matches rows by position",
                )
        return keys[0] if keys else None

    def emptied(self, cells: Sequence[Any]) -> Sequence[Any]:
        """The cells, with those that `blanks` lists made empty."""
        return ["" if cell in self.blanks else cell for cell in cells] if self.blanks else cells


class Csv(Table):
    """Delimited text, gzipped or not. Each column is a variable. Lines above the table are skipped."""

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
        body = slice(1 if has_header else 0, None)
        columns, lines = table.cells[body].T.tolist(), table.lines[body].tolist()
        if not lines:
            raise DataError("it has a header, but no rows")
        if len(columns) > 1 and columns[0][-1].lower().rstrip(":") in _TOTALS:
            raise DataError(f"line {lines[-1]} is a total, not a sample", hint="remove it")
        if self.columns:
            if self.key not in (None, "none"):
                raise DataError("`key` cannot pick among numbered `columns`", hint=f"call that column `{SAMPLE}`")
            return {name: self._block(name, place, columns, lines, doubts) for name, place in self.columns.items()}

        first_row = table.cells[0].tolist()
        names = first_row if has_header else _names_without_header(first_row)
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise DataError(f"line {table.lines[0]} names two columns '{repeated[0]}'", hint="rename one of them")
        key = self.key_among(dict(zip(names, columns, strict=True)))
        arrays = {}
        if not names[0] and "date" not in names and are_dates(columns[0]):
            names = ["date", *names[1:]]
        elif not names[0] and self.key is None and (_is_shuffled(columns[0]) or any(map(is_word, columns[0]))):
            arrays[NAMELESS] = np.array(columns[0], np.int64 if _is_shuffled(columns[0]) else str)
            doubts += [TAKEN_AS_THEY_STAND] if key is None and _is_shuffled(columns[0]) else []
        for number, (name, column) in enumerate(zip(names, columns, strict=True)):
            if name == key:
                arrays[SAMPLE] = np.array(list(map(_sample_name, column)))
            elif name or (number and any(column)):  # a first column without a name is pandas' row number
                arrays[name or f"column_{number}"] = typed(name, self.emptied(column), lines, doubts, self.decimal)
        return arrays

    def _has_header(self, table: Delimited) -> bool:
        """Whether the first row holds names. A row that could be either, or that comes again, is refused."""
        if self.header is False:
            return False
        first, below = table.cells[0], table.cells[1:]
        alike = np.flatnonzero(below[:, 0] == first[:1])  # the rows that start as the first does
        if len(set(first)) > 1 and not any(map(NUMBER.fullmatch, first)):
            copies = alike[(below[alike] == first).all(axis=1)]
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
        if self.columns or not words or not len(below):
            return False
        return all(map(NUMBER.fullmatch, below[0, words]))

    def _block(
        self,
        name: str,
        place: int | tuple[int, int],
        columns: Sequence[Sequence[str]],
        lines: Sequence[int],
        doubts: list[str],
    ) -> NDArray[Any]:
        """The variable that `columns` on the format puts at one column, or at a range of them."""
        first, last = (place, place) if isinstance(place, int) else place
        if not 0 <= first <= last < len(columns):
            raise DataError(f"'{name}' is given columns {first} to {last}, but they run from 0 to {len(columns) - 1}")
        if isinstance(place, int) and name == SAMPLE:
            return np.array(list(map(_sample_name, columns[place])))
        codes: Codes = "padded" if isinstance(place, int) else "never"
        chosen = columns[first : last + 1]
        arrays = [typed(name, self.emptied(cells), lines, doubts, self.decimal, codes) for cells in chosen]
        if isinstance(place, int):
            return arrays[0]
        block = np.stack(arrays, axis=1)
        shape = self.shapes.get(name, block.shape[1:])
        if block.dtype.kind in "UM" or np.prod(shape) != block.shape[1]:
            raise DataError(f"the {block.shape[1]} columns of '{name}' are not numbers of the shape {shape}")
        return block.reshape(-1, *shape)


class Json(Table):
    """A list of labels or of records, a record a line, columns by name, or labels or records by sample."""

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        named = name.lower().removesuffix(".gz").endswith((".json", ".jsonl"))
        return named or head.decode("utf-8-sig", "backslashreplace").lstrip(string.whitespace).startswith(("[", "{"))

    def parse(self, text: str, doubts: list[str] | None = None) -> dict[str, NDArray[Any]]:
        doubts = [] if doubts is None else doubts
        document = _load_json(text)
        while isinstance(document, dict) and len(document) == 1 and _holds_records(*document.values()):
            (document,) = document.values()  # a wrapper, such as {"labels": {...}}
        keys = None
        if isinstance(document, dict) and self.key != SAMPLE and _are_columns(document):
            columns = document
        elif isinstance(document, dict) and self.key != SAMPLE and _are_indexed_columns(document):
            columns = {name: list(cells.values()) for name, cells in document.items()}
            keys = None if self.key_among(columns) else list(next(iter(document.values())))
        else:
            if isinstance(document, dict):
                keys, document = list(document), list(document.values())
            if not isinstance(document, list) or not document:
                raise DataError("it holds no table", hint="write a list of labels, or a mapping from sample to label")
            records = [row if isinstance(row, dict) else {_LABEL: row} for row in document]
            names = dict.fromkeys(name for record in records for name in record)
            columns = {name: [record.get(name) for record in records] for name in names}
        if keys is None and (key := self.key_among(columns)):
            keys = list(map(_sample_name, columns.pop(key)))
        arrays = {name: _from_json(name, self.emptied(values), doubts) for name, values in columns.items()}
        if keys is None or self.key == "none":
            return arrays
        return {**arrays, SAMPLE: np.array(keys)}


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
    dims = {name: [SAMPLE, *[UNNAMED] * (array.ndim - 1)] for name, array in arrays.items()}
    return replace(Contents.of(arrays, dims), doubts=doubts, keys=keys, needs_key=needs_key)


def _may_name_files(name: str, cells: NDArray[Any]) -> bool:
    """A column of classes may hold the same small numbers as the files' names, and is no key for that."""
    kinds = "UM" if _OF_CLASSES.search(name) else "iUM"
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
        if name == SAMPLE or array.dtype.kind != "U":
            continue
        for cell in sorted(cell for cell in set(array.ravel().tolist()) if cell and cell.lower() in BLANKS):
            option = _option(reader, f"blanks: [{cell if cell.isalpha() else repr(cell)}]")
            yield f"'{cell}' in the column '{name}' is taken for a class; if it is none, add {option}"


def _names_without_header(first_row: Sequence[str]) -> list[str]:
    """One column holds labels, and so does the second of two if the first holds names. Others must be declared."""
    if len(first_row) == 1:
        return [_LABEL]
    if len(first_row) == 2 and is_word(first_row[0]):
        return [SAMPLE, _LABEL]
    last = len(first_row) - 1
    columns = {"features": [0, last - 1], _LABEL: last}
    raise Undeclared(
        f"it has {len(first_row)} columns and no header",
        hint=f"on fetch, name them, as in `format: {{use: csv, columns: {json.dumps(columns)}}}`",
        fields={"format": {"use": "csv", "columns": columns}},
    )


def _is_value(cell: str) -> bool:
    """Whether it cannot be a column's name."""
    return bool(NUMBER.fullmatch(cell) or _FILE.fullmatch(cell))


def _tell_apart(cells: Sequence[Any]) -> bool:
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


def _is_shuffled(cells: Sequence[str]) -> bool:
    return all(map(WHOLE.fullmatch, cells)) and (numbers := list(map(int, cells))) != sorted(numbers)


def _load_json(text: str) -> Any:
    """The file's one document, or a list of them where several follow each other."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries = dict(pairs)
        if len(entries) < len(pairs):
            ((repeated, _),) = Counter(name for name, _ in pairs).most_common(1)
            raise DataError(f"'{repeated}' is given twice", hint="remove one")
        return entries

    decoder = json.JSONDecoder(object_pairs_hook=unique)
    documents = []
    position = 0
    try:
        while start := re.compile(r"\S").search(text, position):
            document, position = decoder.raw_decode(text, start.start())
            documents.append(document)
    except json.JSONDecodeError as error:
        hint = "JSON has double quotes, and neither comments nor a comma before a closing bracket"
        raise DataError(f"line {error.lineno} is not JSON: {error.msg}", hint=hint) from error
    except RecursionError:
        raise DataError("it nests too deeply to be a table") from None
    return documents[0] if len(documents) == 1 else documents


def _holds_records(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and all(isinstance(row, dict) for row in value))


def _are_columns(document: Mapping[str, Any]) -> bool:
    """Lists of one length, under names that are not numbered as samples are."""
    if not all(isinstance(value, list) for value in document.values()):
        return False
    return len(set(map(len, document.values()))) == 1 and not all(re.search(r"\d", name) for name in document)


def _are_indexed_columns(document: Mapping[str, Any]) -> bool:
    """As pandas writes a table: under each column's name, the cells by row number."""
    rows = [list(cells) if isinstance(cells, dict) else [] for cells in document.values()]
    numbered = bool(rows and rows[0]) and all(map(str.isdecimal, rows[0]))
    return numbered and all(row == rows[0] for row in rows) and not all(re.search(r"\d", name) for name in document)


def _from_json(name: str, values: Sequence[Any], doubts: list[str]) -> NDArray[Any]:
    if not any(isinstance(value, list | dict) for value in values):
        cells = ["" if value is None or value != value else str(value).strip() for value in values]
        try:
            quoted = all(isinstance(value, str) for value in values if value is not None)
            return typed(name, cells, range(1, len(cells) + 1), doubts, codes="any" if quoted else "padded")
        except DataError as error:
            raise DataError(error.message.replace("line", "row", 1), hint="write a plain number, or null") from None
    try:
        array = np.array(values)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        hint = "a label is a number, text, or a list of numbers as long as the others; if this is not a table of "
        raise DataError(f"'{name}' is not a column of labels", hint=hint + "labels, narrow `url` to leave it out")
    return array
