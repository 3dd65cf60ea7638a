"""A zarr group whose chunks are ranges of other objects, as in kerchunk's references and Icechunk's manifests."""

from __future__ import annotations

import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

from pipeline.errors import DataError
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.storage.descriptors import OpenFile
from pipeline.storage.direct import Extents, Part, RangeReader
from pipeline.storage.entries import Entry
from pipeline.storage.mirror import range_reader
from pipeline.zarr.group import ZarrGroup

_REQUESTS = 16
_METADATA = ("zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata")


class Reference(NamedTuple):
    """The place of a chunk: some bytes of another object, its target."""

    url: str
    offset: int = 0
    size: int | None = None
    """None for all of the target."""
    is_immutable: bool = False
    """Whether the target is never rewritten, so that its name stands for its version."""


class References(ABC):
    """Where the objects of a zarr store are. Keys and paths start at the store's root."""

    url: str
    metadata: Mapping[str, bytes]
    """The documents that describe its groups and arrays, by key."""

    @abstractmethod
    def chunks(self, path: str) -> Mapping[str, Reference | bytes]:
        """Those of the array at a path, by their keys below it. Small ones may be given as their bytes."""

    def check(self, target: Entry) -> None:
        """Raise or warn if a target is not as it was when the references were made."""
        return

    @staticmethod
    def is_metadata(key: str) -> bool:
        return key.rpartition("/")[2] in _METADATA

    def split(self, key: str) -> tuple[str, str]:
        """A chunk's key as the path of its array and the key below that. The path is empty if there is no array."""
        path = key
        while path and path not in self._nodes:
            path = path.rpartition("/")[0]
        return path, key[len(path) + 1 :]

    @cached_property
    def _nodes(self) -> set[str]:
        return {key.rpartition("/")[0] for key in self.metadata if key.endswith(("zarr.json", ".zarray"))}


class ReferencedGroup(ZarrGroup):
    """The group at a path within some references."""

    def __init__(self, storage: Storage, references: References, path: str = "") -> None:
        self._references, self._path = references, path.strip("/")
        url = urls.join(references.url, self._path)
        folders = [key.rpartition("/")[0] for key in references.metadata if key.endswith(("zarr.json", ".zgroup"))]
        if self._path not in folders:
            hint = "correct `group` in `format` on fetch" if self._path else None
            raise DataError(f"there is no zarr group at {urls.redact(url)}", hint=hint)
        super().__init__(storage, url)
        prefix = f"{self._path}/".lstrip("/")
        below = {folder.removeprefix(prefix).partition("/")[0] for folder in folders if folder.startswith(prefix)}
        self.groups = sorted(prefix + name for name in below - {"", *self.arrays})
        """The paths of the groups directly in it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._arguments[0], self._references, self._path)

    def objects(self, storage: Storage) -> RangeReader:
        return _Redirected(storage, self._references)


class _Redirected(RangeReader):
    """Serves the URLs below that of the references. A chunk's version names its place and its target's version.

    A chunk without a reference is absent, and reads as fill. One whose target is missing is an error.
    """

    def __init__(self, storage: Storage, references: References) -> None:
        super().__init__(storage)
        self._references, self._targets = references, range_reader(storage)
        self._chunks: dict[str, Mapping[str, Reference | bytes]] = {}
        self._entries: dict[str, Entry] = {}

    def is_remote(self, url: str) -> bool:
        targets = (chunk.url for chunk in self._chunks_of(self._key(url)).values() if isinstance(chunk, Reference))
        return not all(map(urls.is_local, targets))

    def can_list(self, url: str) -> bool:
        return True

    def names(self, folder: str) -> list[str]:
        prefix = f"{self._key(folder)}/".lstrip("/")
        below = [key.removeprefix(prefix) for key in self._references.metadata if key.startswith(prefix)]
        return sorted({key.partition("/")[0] for key in below})

    def scan(self, folder: str) -> Iterator[Entry]:
        chunks = self._chunks_of(self._key(folder))
        with ThreadPoolExecutor(_REQUESTS) as pool:
            list(pool.map(self._entry, sorted(_mutable_targets(chunks) - self._entries.keys())))
        for key, chunk in chunks.items():
            if isinstance(chunk, bytes):
                yield Entry(urls.join(folder, key), len(chunk), _digest(chunk))
            else:
                version = "" if chunk.is_immutable else self._entry(chunk.url).version
                yield Entry(urls.join(folder, key), self._size(chunk), _version(chunk, version))

    def scan_for_keys(self, folder: str) -> Iterator[tuple[Entry, str]]:
        chunks = self._chunks_of(self._key(folder))
        local = sorted(filter(urls.is_local, _mutable_targets(chunks)))
        targets = dict(zip(local, self.storage.in_keys(map(self._entry, local)), strict=True))
        for entry, chunk in zip(self.scan(folder), chunks.values(), strict=True):
            if isinstance(chunk, bytes) or not urls.is_local(chunk.url):
                yield entry, entry.version
            elif chunk.is_immutable:
                yield entry, _version(chunk._replace(url=self.storage.name_in_keys(chunk.url)), "")
            else:
                yield entry, _version(chunk._replace(url=targets[chunk.url].url), targets[chunk.url].version)

    def listed_version(self, url: str) -> str | None:
        try:
            chunk = self._find(url)
        except FileNotFoundError:
            return None
        if isinstance(chunk, bytes):
            return _digest(chunk)
        return _version(chunk, "" if chunk.is_immutable else self._targets.listed_version(chunk.url) or "gone")

    def read(self, url: str, start: int | None = None, stop: int | None = None) -> bytes:
        return bytes(self.part(url, start or 0, stop).data)

    def part(self, url: str, start: int, stop: int | None) -> Part:
        chunk = self._find(url)
        if isinstance(chunk, bytes):
            return Part(chunk[start:stop], slice(start, stop).indices(len(chunk))[0], len(chunk), _digest(chunk))
        size = self._size(chunk)
        first, last, _ = slice(start, stop).indices(size)
        with _needing(chunk.url):
            part = self._targets.part(chunk.url, chunk.offset + first, chunk.offset + last)
        if len(part.data) < last - first:
            raise _too_short(chunk)
        return Part(part.data, first, size, _version(chunk, part.version))

    def part_holding(self, url: str, extents: Extents, have_checksums: bool) -> Part | OpenFile:
        chunk = self._find(url)
        if isinstance(chunk, bytes):
            return self.part(url, 0, None)
        size, shifted = self._size(chunk), extents[:, :2] + (chunk.offset, 0)
        if shifted[-1].sum() > chunk.offset + size:
            raise ValueError("a chunk is cut short")
        with _needing(chunk.url):
            part = self._targets.part_holding(chunk.url, shifted, have_checksums)
        return Part(part.data, part.start - chunk.offset, size, _version(chunk, part.version))

    def client_for(self, url: str) -> None:
        """The objects are not where their URLs say."""

    def is_file(self, url: str) -> bool:
        return False

    def _key(self, url: str) -> str:
        return urls.below(self._references.url, url).strip("/")

    def _chunks_of(self, path: str) -> Mapping[str, Reference | bytes]:
        if path not in self._chunks:
            self._chunks[path] = self._references.chunks(path)
        return self._chunks[path]

    def _find(self, url: str) -> Reference | bytes:
        key = self._key(url)
        if References.is_metadata(key):
            found: Reference | bytes | None = self._references.metadata.get(key)
        else:
            path, below = self._references.split(key)
            found = self._chunks_of(path).get(below) if path else None
        if found is None:
            raise FileNotFoundError(url)
        if isinstance(found, Reference) and not found.is_immutable:
            self._entry(found.url)
        return found

    def _entry(self, target: str) -> Entry:
        """A target as it was when it was first needed."""
        if target not in self._entries:
            if urls.is_local(target) and not urls.is_local(self._references.url):
                message = f"it lies on a server, but refers to the local file {target}"
                raise DataError(message, hint="if that is meant, fetch a local copy of the references")
            with _needing(target):
                entry = self.storage.stat(target)
            self._references.check(entry)
            self._entries[target] = entry
        return self._entries[target]

    def _size(self, reference: Reference) -> int:
        if reference.size is None:
            return self._entry(reference.url).size
        if not reference.is_immutable and 0 < self._entry(reference.url).size < reference.offset + reference.size:
            raise _too_short(reference)
        return reference.size


def _mutable_targets(chunks: Mapping[str, Reference | bytes]) -> set[str]:
    return {chunk.url for chunk in chunks.values() if isinstance(chunk, Reference) and not chunk.is_immutable}


def _version(reference: Reference, of_target: str) -> str:
    place = f"{urls.identity(reference.url)} {reference.offset} {reference.size}"
    return place if reference.is_immutable else f"{place} {of_target}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _too_short(reference: Reference) -> DataError:
    return DataError(
        f"{urls.redact(reference.url)} ends before the chunk that is said to lie at its byte {reference.offset:,}",
        hint="restore that file; if it was written anew, make the references again",
    )


@contextlib.contextmanager
def _needing(target: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise DataError(
            f"{urls.redact(target)} is missing, though references point at it",
            hint="restore it; a relative path starts in the folder that holds the references",
        ) from error
