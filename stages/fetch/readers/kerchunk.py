"""kerchunk's references, which make the chunks in netCDF and HDF5 files look like one zarr group."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline import DataError, Entry, Reference, References, Storage, limits, urls
from stages.fetch.readers.zarr_group import referenced
from stages.sources.files import beside
from stages.sources.ranges import unpacked_text
from stages.sources.reader import Contents, Reader, damaged

_SIGNS = re.compile(
    rb'"version"\s*:\s*1\s*,\s*"(refs|templates|gen)"|[/"]\.z(group|attrs|array)"\s*:'
    rb'|"[^"]+/\d+(\.\d+)*"\s*:\s*\[\s*"[^"]+"\s*,\s*\d+\s*,\s*\d+\s*\]'
)
_COPYING_SECONDS = 600  # files that were copied together have times this far apart, in any order


class Kerchunk(Reader):
    """References to the chunks of other files: a JSON file, or a folder of Parquet files.

    Parquet needs `chunkline[parquet]`. A relative path starts in the folder of the references. A missing file is an
    error, and a changed one reruns its rows. Make the references again after rewriting a file, since they hold no
    checksums.
    """

    in_place = True

    group: str = ""
    """The path of the group to read."""

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and bool(_SIGNS.search(head))

    def pinned(self, storage: Storage, entry: Entry) -> Entry:
        # It stands for a group, whose chunks have versions of their own. Only JSON keeps a size.
        return replace(entry, size=0 if entry.is_folder else max(entry.size, 1), is_folder=True)

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        references = _Json(storage, entry.url) if entry.size else _Parquet(storage, entry.url)
        yield referenced(storage, references, self.group)


class _Kerchunk(References):
    def __init__(self, url: str, document: str) -> None:
        self.url, self._document = url, document
        self._targets: dict[str, str] = {}
        self._has_warned = False

    def check(self, target: Entry) -> None:
        """References hold no checksums, so only the times of two local files can show that they are out of date."""
        if self._has_warned or not (urls.is_local(self.url) and urls.is_local(target.url)):
            return
        if os.path.getmtime(target.url) > os.path.getmtime(self._document) + _COPYING_SECONDS:
            self._has_warned = True
            warnings.warn(
                f"{target.url} is newer than the references in {self.url}; if it was written anew, they point at "
                "the wrong bytes, and must be made again",
                stacklevel=1,
            )

    def _reference(self, path: str, offset: int = 0, size: int | None = None) -> Reference:
        if path not in self._targets:
            local = path.removeprefix("file://")
            is_relative = urls.is_local(local) and not os.path.isabs(local)
            self._targets[path] = beside(self.url, local) if is_relative else urls.absolute(local)
        return Reference(self._targets[path], int(offset), None if size is None else int(size))


class _Json(_Kerchunk):
    def __init__(self, storage: Storage, url: str) -> None:
        import fsspec

        super().__init__(url, url)
        text = unpacked_text(storage.read(url))
        self.metadata: dict[str, bytes] = {}
        self._chunks: dict[str, dict[str, Reference | bytes]] = {}
        try:
            document = json.loads(text)
            _check_generated(document.get("gen") or ())
            # It only expands templates here. With simple ones it would pass over `gen` in silence.
            options = {"fs": fsspec.filesystem("file"), "simple_templates": not document.get("gen")}
            entries = fsspec.filesystem("reference", fo=document, **options).references
            for key in filter(self.is_metadata, entries):
                self.metadata[key] = _content(storage, self._parse(entries[key]))
            for key, value in entries.items():
                if key not in self.metadata:
                    path, below = self.split(key)
                    self._chunks.setdefault(path, {})[below] = self._parse(value)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
            raise damaged(f"it is not a whole set of kerchunk references: {error}") from error

    def _parse(self, value: Any) -> Reference | bytes:
        return self._reference(*value) if isinstance(value, list) else _inline(value)

    def chunks(self, path: str) -> Mapping[str, Reference | bytes]:
        return self._chunks.get(path, {})


class _Parquet(_Kerchunk):
    """Each array has numbered tables, with a row for each of its chunks in C order.

    fsspec's reader does not serve: it takes a table that it cannot read for chunks that were never written.
    """

    def __init__(self, storage: Storage, url: str) -> None:
        super().__init__(url, urls.join(url, ".zmetadata"))
        self._storage = storage
        try:
            document = json.loads(storage.read(self._document))
            self._rows = int(document["record_size"])
            self.metadata = {key: _inline(value) for key, value in document["metadata"].items()}
        except (ValueError, TypeError, KeyError, AttributeError, FileNotFoundError) as error:
            raise damaged("its .zmetadata is not that of kerchunk references in Parquet") from error

    def chunks(self, path: str) -> Mapping[str, Reference | bytes]:
        array = json.loads(self.metadata[f"{path}/.zarray"])
        counts = [-(-size // step) for size, step in zip(array["shape"], array["chunks"], strict=True)] or [1]
        separator = array.get("dimension_separator") or "."
        found: dict[str, Reference | bytes] = {}
        for first in range(0, math.prod(counts), self._rows):
            numbers = np.arange(first, min(first + self._rows, math.prod(counts)))
            places = np.transpose(np.unravel_index(numbers, counts)).tolist()
            rows = self._table(urls.join(self.url, f"{path}/refs.{first // self._rows}.parq"))
            for place, (target, offset, size, raw) in zip(places, rows, strict=False):
                key = separator.join(map(str, place))
                if isinstance(raw, bytes):
                    found[key] = _inline(raw)
                elif isinstance(target, str):
                    found[key] = self._reference(target, *((offset, size) if offset or size else ()))
        return found

    def _table(self, url: str) -> list[list[Any]]:
        """A table that would have no reference is not written."""
        try:
            import fastparquet
        except ImportError as error:
            raise DataError("references in Parquet need an extra", hint="pip install 'chunkline[parquet]'") from error
        if (data := self._storage.read_if_present(url)) is None:
            return []
        try:
            table = fastparquet.ParquetFile(io.BytesIO(data)).to_pandas()
        except Exception as error:  # damage shows as errors of many kinds
            raise damaged(f"{urls.redact(url)} is not a whole Parquet table: {error}") from error
        rows: list[list[Any]] = table.reindex(columns=["path", "offset", "size", "raw"]).to_numpy(object).tolist()
        return rows


def _check_generated(rules: Sequence[Mapping[str, Any]]) -> None:
    """A rule in `gen` makes a reference for each combination of its dimensions, which are lists or ranges."""

    def length(steps: Any) -> int:
        return len(
            steps if isinstance(steps, list) else range(steps.get("start", 0), steps["stop"], steps.get("step", 1))
        )

    count = sum(math.prod(map(length, rule["dimensions"].values())) for rule in rules)
    if count > limits.GENERATED_REFERENCES:
        message = f"its `gen` makes {count:,} references, and the limit is {limits.GENERATED_REFERENCES:,}"
        raise DataError(message, hint="check its ranges, or write the references as Parquet")


def _content(storage: Storage, value: Reference | bytes) -> bytes:
    if isinstance(value, bytes):
        return value
    return storage.read(value.url, value.offset, None if value.size is None else value.offset + value.size)


def _inline(value: str | bytes | Mapping[str, Any]) -> bytes:
    text = value if isinstance(value, str | bytes) else json.dumps(value)
    data = text.encode() if isinstance(text, str) else text
    return base64.b64decode(data.removeprefix(b"base64:")) if data.startswith(b"base64:") else data
