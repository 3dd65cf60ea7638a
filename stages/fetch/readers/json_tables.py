"""Finding the table in JSON, which has no one way to write a table.

["cat", "dog"]                           labels
[{"id": "a", "label": "cat"}, ...]       records, in a list or one a line
{"a": "cat", "b": "dog"}                 labels or records by sample
{"label": ["cat", "dog"]}                columns
{"label": {"0": "cat", "1": "dog"}}      columns with numbered rows, as pandas writes them
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline import DataError
from stages.fetch.readers.cells import LABEL

_MOST_ABSENT = 2_000_000


@dataclass(frozen=True)
class JsonTable:
    columns: dict[str, list[Any]]
    keys: list[str] | None = None
    """The names that its rows stand under."""
    is_indexed: bool = False
    """Whether those are only the rows' numbers."""


def find_table(text: str, by_sample: bool) -> JsonTable:
    """With `by_sample`, a mapping is never taken for one of columns."""
    document = _load_json(text)
    while isinstance(document, dict) and len(document) == 1 and _holds_records(*document.values()):
        (document,) = document.values()  # a wrapper, such as {"labels": {...}}
    if not isinstance(document, dict):
        return JsonTable(_columns_of(document))
    if not by_sample and _are_columns(document):
        return JsonTable(document)
    if not by_sample and _are_indexed_columns(document):
        columns = {name: list(cells.values()) for name, cells in document.items()}
        return JsonTable(columns, list(next(iter(document.values()))), is_indexed=True)
    return JsonTable(_columns_of(list(document.values())), list(document))


def _columns_of(rows: Any) -> dict[str, list[Any]]:
    if not isinstance(rows, list) or not rows:
        raise DataError("it holds no table", hint="write a list of labels, or a mapping from sample to label")
    records = [row if isinstance(row, dict) else {LABEL: row} for row in rows]
    names = dict.fromkeys(name for record in records for name in record)
    _check_shared_keys(len(records), len(names), sum(map(len, records)))
    return {name: [record.get(name) for record in records] for name in names}


def _check_shared_keys(records: int, keys: int, given: int) -> None:
    """Each key becomes a column with a cell for every record, so keys of their own would grow as the square."""
    if records * keys - given > max(_MOST_ABSENT, 20 * given):
        raise DataError(
            f"its records do not share their keys: {records:,} of them have {keys:,} different ones, "
            f"and a table that is over 95% blank may lack at most {_MOST_ABSENT:,} cells",
            hint='give them the same keys, as in {"id": "a", "label": 1}; or write one mapping from sample to label',
        )


def _load_json(text: str) -> Any:
    """The file's one document, or a list of them where several follow each other."""
    keys: set[str] = set()
    objects = records = given = 0

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal objects, records, given
        entries = dict(pairs)
        objects += 1
        if len(entries) ** 2 < objects:  # a larger one may be no record, but a mapping that holds them
            keys.update(entries)
            records, given = records + 1, given + len(entries)
            _check_shared_keys(records, len(keys), given)  # as it goes, so that a huge file is not loaded first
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
