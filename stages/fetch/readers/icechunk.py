"""Icechunk repositories: a snapshot describes the arrays, and its manifests say where each chunk lies.

The `icechunk` package does not serve. It does not tell where a chunk lies, which is what names unchanged rows across
commits and lets a part of a chunk be fetched; and its version 2 needs Python 3.12.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self
from urllib.parse import unquote

from pydantic import Field, model_validator

from pipeline import ConfigError, DataError, Entry, Reference, References, Storage, suggest, urls
from stages.fetch.readers.icechunk_files import Table, decompressor, root_of
from stages.fetch.readers.zarr_group import referenced
from stages.sources.reader import Contents, Reader, damaged

# The positions of fields in the format's tables.
_TAGS, _BRANCHES, _SNAPSHOTS = 1, 2, 4  # of the file `repo`
_NAME, _SNAPSHOT_NUMBER = 0, 1  # of a branch or tag
_NODES = 2  # of a snapshot
_ID, _PATH, _DOCUMENT, _KIND, _DETAILS = range(5)  # of a node; manifests and snapshots begin with an id too
_ARRAY_KIND, _MANIFESTS, _EXTENTS = 1, 2, 1  # of an array's details, and of its pointer to a manifest
_ARRAYS, _DICTIONARY, _CHUNKS = 1, 2, 1  # of a manifest, and of an array in it
_INDEX, _INLINE, _OFFSET, _LENGTH, _CHUNK_ID, _LOCATION, _ETAG, _MODIFIED, _PACKED_LOCATION = range(9)  # of a chunk
_NODE_ID_BYTES = 8


class Icechunk(Reader):
    """An Icechunk repository. A run reads the one snapshot that it found when it was planned.

    It reads formats 1 and 2, and needs `chunkline[icechunk]`. After an append, only the new rows are computed.
    Virtual chunks are read if their URLs are written in full.
    """

    in_place = True

    branch: str | None = None
    """By default `main`."""
    tag: str | None = None
    snapshot: Annotated[str, Field(pattern=r"^[0-9A-Za-z]{20}$")] | None = None
    group: str = ""
    """The path of the group to read."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(own is not None for own in (self.branch, self.tag, self.snapshot)) > 1:
            raise ConfigError("`branch`, `tag` and `snapshot` each name a version", hint="keep one of them")
        return self

    def pinned(self, storage: Storage, entry: Entry) -> Entry:
        return Entry(entry.url, 0, (self.snapshot or self._resolve(storage, entry.url)).upper(), is_folder=True)

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        yield referenced(storage, _Snapshot(storage, entry.url, entry.version), self.group)

    def _resolve(self, storage: Storage, url: str) -> str:
        kind, name = ("branch", self.branch or "main") if self.tag is None else ("tag", self.tag)
        if storage.exists(urls.join(url, "repo")):  # version 2
            with root_of(storage, urls.join(url, "repo")) as root:
                refs = root.tables(_BRANCHES if kind == "branch" else _TAGS)
                numbers = {ref.text(_NAME): ref.number(_SNAPSHOT_NUMBER, "I") for ref in refs}
                if name in numbers:
                    return list(root.tables(_SNAPSHOTS))[numbers[name]].identifier(_ID)
            known = list(numbers)
        else:
            ref = urls.join(url, f"refs/{kind}.{name}/ref.json")
            if (text := storage.read_if_present(ref)) is not None and not storage.exists(f"{ref}.deleted"):
                if not (found := re.search(rb'"snapshot"\s*:\s*"(\w{20})"', text)):
                    raise damaged(f"{urls.redact(ref)} names no snapshot")
                return found[1].decode()
            folders = storage.folders(urls.join(url, "refs"))
            known = [own.partition(".")[2] for own in folders if own.startswith(kind) and own != f"{kind}.{name}"]
        raise ConfigError(f"it has no {kind} '{name}'", hint=suggest(name, known), field="format")


class _Snapshot(References):
    def __init__(self, storage: Storage, url: str, snapshot: str) -> None:
        self.url, self._storage = url, storage
        self.metadata: dict[str, bytes] = {}
        self._arrays: dict[str, tuple[str, list[tuple[str, tuple[int, ...]]]]] = {}
        """By path, an array's id, and each of its manifests with the ranges of chunks that it answers for."""
        self._stamps: dict[str, set[tuple[str, int]]] = {}
        """For a file outside the repository, the ETag or the time that was recorded for it."""
        with root_of(storage, urls.join(url, f"snapshots/{snapshot}")) as root:
            for node in root.tables(_NODES):
                path = node.text(_PATH).strip("/")
                self.metadata[f"{path}/zarr.json".lstrip("/")] = node.raw(_DOCUMENT) or b""
                if node.number(_KIND, "B") == _ARRAY_KIND:
                    pointers = node.table(_DETAILS).tables(_MANIFESTS)
                    manifests = [(own.identifier(_ID), own.integers(_EXTENTS, 2)) for own in pointers]
                    self._arrays[path] = node.identifier(_ID, _NODE_ID_BYTES), manifests

    def chunks(self, path: str) -> Mapping[str, Reference | bytes]:
        node, manifests = self._arrays.get(path, ("", []))
        found = {}
        for manifest, edges in manifests:
            spelling = json.loads(self.metadata[f"{path}/zarr.json"])["chunk_key_encoding"]
            extents = list(map(range, edges[::2], edges[1::2]))
            with root_of(self._storage, urls.join(self.url, f"manifests/{manifest}")) as root:
                locations = decompressor(root.raw(_DICTIONARY))
                arrays = [own for own in root.tables(_ARRAYS) if own.identifier(_ID, _NODE_ID_BYTES) == node]
                for chunk in (chunk for array in arrays for chunk in array.tables(_CHUNKS)):
                    index = chunk.integers(_INDEX)
                    if all(map(range.__contains__, extents, index)):
                        found[_key(index, spelling)] = self._reference(chunk, locations)
        return found

    def _reference(self, chunk: Table, locations: Any) -> Reference | bytes:
        if (inline := chunk.raw(_INLINE)) is not None:
            return inline
        place = chunk.number(_OFFSET, "Q"), chunk.number(_LENGTH, "Q")
        if name := chunk.identifier(_CHUNK_ID):
            return Reference(urls.join(self.url, f"chunks/{name}"), *place, is_immutable=True)
        packed = chunk.raw(_PACKED_LOCATION)
        location = locations.decompressobj().decompress(packed).decode() if packed else chunk.text(_LOCATION)
        if location.startswith("vcc://"):
            hint = "copy the data to plain zarr, or write the references with whole URLs"
            raise DataError(f"it refers to {location} by the name of a container, which is not resolved", hint=hint)
        target = location if location.startswith("http") else urls.absolute(unquote(location))
        self._stamps.setdefault(target, set()).add((chunk.text(_ETAG).strip('"'), chunk.number(_MODIFIED, "I")))
        return Reference(target, *place)

    def check(self, target: Entry) -> None:
        for etag, modified in self._stamps.get(target.url, ()):
            if urls.is_local(target.url):
                has_changed = 0 < modified < int(os.path.getmtime(target.url))
            elif modified:
                has_changed = urls.scheme(target.url) in ("s3", "gs") and modified < self._modified_at(target.url)
            else:
                has_changed = bool(etag) and etag != target.version
            if has_changed:
                message = f"{urls.redact(target.url)} has changed since the repository's references to it were made"
                raise DataError(message, hint="restore it, or make the references again")

    def _modified_at(self, url: str) -> int:
        system, path = self._storage.filesystem(url)
        return int(self._storage.attempt("read", url, lambda: system.modified(path)).timestamp())


def _key(index: tuple[int, ...], spelling: Mapping[str, Any]) -> str:
    """That of a chunk below its array, by zarr's `chunk_key_encoding`."""
    is_old = spelling["name"] == "v2"
    separator: str = (spelling.get("configuration") or {}).get("separator", "." if is_old else "/")
    return separator.join(map(str, (index or (0,)) if is_old else ("c", *index)))
