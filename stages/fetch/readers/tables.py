"""Labels and other tables, from CSV and JSON. Each row is a sample; text becomes class numbers."""

from __future__ import annotations

import contextlib
import csv
import functools
import gzip
import io
import json
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from pipeline import DataError, Entry, Storage, suggest
from stages.sources.ranges import GZIP
from stages.sources.reader import SAMPLE, UNNAMED, Contents, Reader, Undeclared, damaged

_LABEL = "label"
_KEYS = {"id", "sample", "sample_id", "file", "filename", "file_name"}
_NAMING = re.compile(
    r"image(id)?|img|(image|img|file|sample)?[ _-]?(name|path|file|index|idx|key)|.*[ _-]id|(?-i:\w*[a-z]I[dD])", re.I
)
_OF_CLASSES = re.compile(r"class|label|categor|target", re.I)
_FILE = re.compile(r".+\.(np[yz]|png|jpe?g|tiff?|bmp|h5|hdf5|mat|nc|pt|fits|dcm|nii)(\.gz)?", re.I)
_BLANKS = {"", "na", "n/a", "nan", "null", "#n/a"}
_WHOLE = re.compile(r"[-+]?\d{1,18}", re.ASCII)
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)", re.ASCII | re.IGNORECASE)
_GROUPED = re.compile(r"[-+(\u2212]?[$\u20ac\u00a3]?\s?\d[\d.,'\s]*[%)\u20ac-]?")
_DELIMITERS = ",;\t|"

Row = tuple[int, list[str]]
"""A line's number and its cells."""


class Table(Reader):
    """A text file that is parsed whole. A subclass defines `parse`."""

    samples_first = True

    key: str | None = None
    """The column that names each sample, to match rows with those of other files. By default one of file names,
    or one called `id`, `sample`, `filename`, `image_id` or the like; `none` matches by position."""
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
        """Overlooking a key would pair labels with samples by position, which is wrong without a trace."""
        if self.key not in (None, "none", *columns):
            raise DataError(f"there is no column '{self.key}'", hint=suggest(str(self.key), columns, "columns"))
        if self.key is not None:
            return None if self.key == "none" else self.key
        filled = {name: cells for name, cells in columns.items() if any(cells)}
        files = [name for name, cells in filled.items() if all(_FILE.fullmatch(str(cell)) for cell in cells if cell)]
        usual = [name for name in columns if name.lower() in _KEYS]
        likely = [name for name in columns if _NAMING.fullmatch(name) and not _OF_CLASSES.search(name)]
        found = list(dict.fromkeys([*usual, *(name for name in files if _tell_apart(columns[name]))]))
        found = found or [name for name in likely if len(columns) > 1 and _tell_apart(columns[name])]
        for other in found[1:]:
            if list(map(_bare, columns[other])) != list(map(_bare, columns[found[0]])):
                form = f"format: {{use: {type(self).__name__.lower()}, key: {other}}}"
                raise DataError(
                    f"both '{found[0]}' and '{other}' may name the samples",
                    hint=f"on fetch, choose one, as in `{form}`; `key: none` matches rows by position",
                )
        return found[0] if found else None

    def emptied(self, cells: Sequence[Any]) -> Sequence[Any]:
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
        rows = self._rows(text)
        first = rows[0][1]
        named = self.header if self.header is not None else not any(map(_is_value, first))
        if self.header is None and named and len(rows) > 1 and any(first[0] == cells[0] for _, cells in rows[1:]):
            raise DataError(
                f"line {rows[0][0]} may be a header or a row, as '{first[0]}' occurs again below it",
                hint="on fetch, add `format: {use: csv, header: false}`, or `true`",
            )
        if self.header is None and not named and not self.columns and any(map(_is_word, first)) and len(rows) > 1:
            words = [i for i, cell in enumerate(first) if _is_word(cell)]
            named = all(_NUMBER.fullmatch(rows[1][1][i]) for i in words)  # as pandas writes: 0,1,2,label
        body = rows[1:] if named else rows
        if not body:
            raise DataError("it has a header, but no rows")
        if len(first) > 1 and body[-1][1][0].lower().rstrip(":") in ("total", "totals", "grand total", "sum"):
            raise DataError(f"line {body[-1][0]} is a total, not a sample", hint="remove it")
        lines, cells = [line for line, _ in body], list(zip(*(row for _, row in body), strict=True))
        if self.columns:
            if self.key not in (None, "none"):
                raise DataError("`key` cannot pick among numbered `columns`", hint=f"call that column `{SAMPLE}`")
            return {name: self._block(name, place, cells, lines) for name, place in self.columns.items()}
        names = first if named else [_LABEL] if len(first) == 1 else [SAMPLE, _LABEL]
        if not named and len(first) > 1 and not (len(first) == 2 and _is_word(first[0])):
            last = len(first) - 1
            columns = {"features": [0, last - 1], _LABEL: last}
            raise Undeclared(
                f"it has {len(first)} columns and no header",
                hint=f"on fetch, name them, as in `format: {{use: csv, columns: {json.dumps(columns)}}}`",
                fields={"format": {"use": "csv", "columns": columns}},
            )
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise DataError(f"line {rows[0][0]} names two columns '{repeated[0]}'", hint="rename one of them")
        key, arrays = self.key_among(dict(zip(names, cells, strict=True))), {}
        if key is None and self.key is None and not names[0] and doubts is not None and _is_shuffled(cells[0]):
            doubts.append(
                "its first column has no name, and numbers the rows out of order; they are taken as they stand. "
                "Call it `id` to match rows by it, or add `format: {use: csv, key: none}` on fetch"
            )
        for number, (name, column) in enumerate(zip(names, cells, strict=True)):
            if name == key:
                arrays[SAMPLE] = np.array(list(map(_name, column)))
            elif name or (number and any(column)):  # a first column without a name is pandas' row number
                arrays[name or f"column_{number}"] = typed(name, self.emptied(column), lines, self.decimal)
        return arrays

    def _rows(self, text: str) -> list[Row]:
        lines = io.StringIO(text, newline="").readlines()
        skip, delimiter = self.skip, self.delimiter
        if lines and (stated := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel's hint
            skip, delimiter = max(skip, 1), delimiter or stated[1]
        lines[:skip] = ["\n"] * len(lines[:skip])

        def merit(candidate: str) -> tuple[float, bool]:
            try:
                widths = [len(cells) for _, cells in _split(lines[: skip + 200], candidate, strict=False)]
            except DataError:
                return 0, False
            width, count = (Counter(widths).most_common(1) or [(1, 0)])[0]
            # On a tie the commas are decimal commas.
            return count / len(widths) if width > 1 and 2 * count >= len(widths) else 0, candidate != ","

        best = max(_DELIMITERS, key=merit)
        rows = _split(lines, delimiter or (best if merit(best)[0] else ","))
        if not rows:
            raise DataError("it has no rows")
        counts = Counter(len(cells) for _, cells in rows)
        width = max(counts, key=lambda length: (counts[length], length))
        used = max(max(i for i, cell in enumerate(cells) if cell) for _, cells in rows) + 1

        def is_title(cells: list[str]) -> bool:
            alone = min(width, used) > 1 and not any(cells[1:]) and _is_word(cells[0])
            return alone or cells[0].startswith("# ")

        while len(rows) > 1 and is_title(rows[0][1]):
            rows.pop(0)
        width = len(rows[0][1])
        for line, cells in rows:
            if len(cells) < min(width, used) or any(cells[width:]):
                raise DataError(
                    f"line {line} has {len(cells)} cells, but line {rows[0][0]} has {width}",
                    hint="quote cells that hold the delimiter, and remove notes below the table; "
                    "for lines above it, add `format: {use: csv, skip: N}` on fetch",
                )
        table = [(line, cells[: min(width, used)]) for line, cells in rows]
        names = table[0][1]
        distinctive = len(set(names)) > 1 and self.header is not False and not any(map(_NUMBER.fullmatch, names))
        if distinctive and (again := next((line for line, cells in table[1:] if cells == names), 0)):
            raise DataError(f"line {again} repeats the header", hint="remove it, or keep each table in its own file")
        return table

    def _block(
        self, name: str, place: int | tuple[int, int], cells: Sequence[Sequence[str]], lines: Sequence[int]
    ) -> NDArray[Any]:
        first, last = (place, place) if isinstance(place, int) else place
        if not 0 <= first <= last < len(cells):
            raise DataError(f"'{name}' is given columns {first} to {last}, but they run from 0 to {len(cells) - 1}")
        if isinstance(place, int):
            if name == SAMPLE:
                return np.array(list(map(_name, cells[place])))
            return typed(name, self.emptied(cells[place]), lines, self.decimal)
        block = np.stack(
            [typed(name, self.emptied(column), lines, self.decimal) for column in cells[first : last + 1]], axis=1
        )
        shape = self.shapes.get(name, block.shape[1:])
        if block.dtype.kind == "U" or np.prod(shape) != block.shape[1]:
            raise DataError(f"the {block.shape[1]} columns of '{name}' are not numbers of the shape {shape}")
        return block.reshape(-1, *shape)


class Json(Table):
    """A list of labels or of records, a record a line, columns by name, or labels or records by sample."""

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        named = name.lower().removesuffix(".gz").endswith((".json", ".jsonl"))
        return named or head.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] in (b"[", b"{")

    def parse(self, text: str, doubts: list[str] | None = None) -> dict[str, NDArray[Any]]:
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
            keys = list(map(_name, columns.pop(key)))
        arrays = {name: _from_json(name, self.emptied(values)) for name, values in columns.items()}
        if keys is None or self.key == "none":
            return arrays
        return {**arrays, SAMPLE: np.array(keys)}


@functools.lru_cache(maxsize=4)
def _parsed(reader: Table, storage: Storage, entry: Entry) -> Contents:
    data = storage.read(entry.url)
    try:
        data = gzip.decompress(data) if data.startswith(GZIP) else data
        marked = json.detect_encoding(data)  # the standard library's reading of byte-order marks
        text = data.decode(reader.encoding if marked == "utf-8" else marked)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged(f"it is truncated or damaged: {error}") from error
    except (UnicodeError, LookupError) as error:
        hint = f"save it as UTF-8, or on fetch add `format: {{use: {type(reader).__name__.lower()}, encoding: cp1252}}`"
        raise DataError(f"it is not {reader.encoding} text: {error}", hint=hint) from error
    arrays = reader.parse(text, doubts := list[str]())
    for name, array in arrays.items() if reader.blanks is None else ():
        if name != SAMPLE and array.dtype.kind == "U":
            for cell in sorted(cell for cell in set(array.ravel().tolist()) if cell and cell.lower() in _BLANKS):
                quoted = cell if cell.isalpha() else repr(cell)
                form = f"format: {{use: {type(reader).__name__.lower()}, blanks: [{quoted}]}}"
                doubts.append(f"'{cell}' in the column '{name}' is taken for a class; if it is none, add `{form}`")
    dims = {name: [SAMPLE, *[UNNAMED] * (array.ndim - 1)] for name, array in arrays.items()}
    return replace(Contents.of(arrays, dims), doubts=doubts)


def typed(name: str, cells: Sequence[str], lines: Sequence[int], decimal: str = ".") -> NDArray[Any]:
    """A column as whole numbers, numbers with NaN for blanks, flags or text. A mixture is refused."""
    distinct = set(cells)
    filled = {cell for cell in distinct if cell.lower() not in _BLANKS}
    if filled == distinct and {cell.lower() for cell in filled} <= {"true", "false"}:
        return np.array([cell.lower() == "true" for cell in cells])
    spelt = {cell: cell.translate({44: ".", 46: ","}) if decimal == "," else cell for cell in filled}
    odd = {cell for cell in filled if not _NUMBER.fullmatch(spelt[cell])}
    if not odd:
        whole = filled == distinct and all(map(_WHOLE.fullmatch, filled))
        values = {cell: int(cell) if whole else float(spelt.get(cell, "nan")) for cell in distinct}
        return np.array([values[cell] for cell in cells], np.int64 if whole else np.float64)
    if odd == filled and not all(map(_GROUPED.fullmatch, odd)):
        return np.array([unicodedata.normalize("NFKC", cell) for cell in cells])
    line, cell = next((line, cell) for line, cell in zip(lines, cells, strict=True) if cell in odd)
    hint = "write a plain number, or leave the cell empty"
    if "," in cell and decimal == ".":
        hint += "; if the comma is the decimal mark, add `format: {use: csv, decimal: ','}` on fetch"
    raise DataError(f"line {line}: '{cell}' in the column '{name}' is not a number", hint=hint)


def _is_word(cell: str) -> bool:
    return cell.lower() not in _BLANKS and not _NUMBER.fullmatch(cell)


def _is_value(cell: str) -> bool:
    """Whether it cannot be a column's name."""
    return bool(_NUMBER.fullmatch(cell) or _FILE.fullmatch(cell))


def _tell_apart(cells: Sequence[Any]) -> bool:
    """Whether they are names or whole numbers, and mostly different. A repeat or a blank is for the join to refuse."""
    names = {_name(cell) for cell in cells if isinstance(cell, str | int | float)}
    return 2 * len(names) > len(cells) and all(_WHOLE.fullmatch(n) or not _NUMBER.fullmatch(n) for n in names)


def _name(cell: Any) -> str:
    """A sample's. Tables that have been through floats number their rows 0.0, 1.0, ..."""
    return re.sub(r"^(\d+)\.0+$", r"\1", str(cell))


def _bare(cell: Any) -> str:
    return re.split(r"[/\\]", str(cell))[-1].partition(".")[0].lstrip("0")


def _is_shuffled(cells: Sequence[str]) -> bool:
    return all(map(_WHOLE.fullmatch, cells)) and (numbers := list(map(int, cells))) != sorted(numbers)


def _split(lines: Sequence[str], delimiter: str, strict: bool = True) -> list[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise DataError(f"line {reader.line_num} is not CSV: {error}", hint="check its quotes") from error
    return [row for row in rows if any(row[1])]


def _load_json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise DataError(f"'{Counter(k for k, _ in pairs).most_common(1)[0][0]}' is given twice", hint="remove one")
        return found

    decoder, documents, position = json.JSONDecoder(object_pairs_hook=unique), [], 0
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
    return numbered and all(own == rows[0] for own in rows) and not all(re.search(r"\d", name) for name in document)


def _from_json(name: str, values: Sequence[Any]) -> NDArray[Any]:
    if not any(isinstance(value, list | dict) for value in values):
        cells = ["" if value is None or value != value else str(value).strip() for value in values]
        try:
            return typed(name, cells, range(1, len(cells) + 1))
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
