"""A local copy of whatever has been read from remote objects, so that later epochs download nothing.

fsspec's caches do not serve: they fetch a whole shard for one chunk, or are unsafe across processes.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Sequence

from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.storage.checksums import is_sealed, seal_of
from pipeline.storage.descriptors import OpenFile
from pipeline.storage.direct import Extents, Part, RangeReader
from pipeline.storage.entries import Entry
from pipeline.storage.quota import DiskCache, Quota


class Mirror(RangeReader):
    """Any number of processes may share the folder, and it may be emptied at any time.

    An object is named by its URL, size and version, which each process asks for once. Its copy is a sparse file in
    which each extent is followed by its checksum. A hole fails that, so no index is kept. Extents that have no
    checksum of their own lie at twice their offset, which leaves room for one.
    """

    def __init__(self, storage: Storage, cache: DiskCache) -> None:
        super().__init__(storage)
        self._folder, self._quota = cache.folder, Quota(cache)
        self._known: dict[str, tuple[str, Entry] | None] = {}

    def read(self, url: str, start: int | None = None, stop: int | None = None) -> bytes:
        if urls.is_local(url):
            return super().read(url, start, stop)
        if start is not None:
            return bytes(self.part(url, start, stop).data)
        if (data := self._recall_range(url, start, stop)) is None:
            data = self.storage.read(url, start, stop)
            self._keep_range(url, start, stop, data)
        return data

    def part(self, url: str, start: int, stop: int | None) -> Part:
        if urls.is_local(url):
            return super().part(url, start, stop)
        entry = self._place(url)[1]
        if (data := self._recall_range(url, start, stop)) is not None:
            return Part(data, start % max(entry.size, 1), entry.size, entry.version)
        part = super().part(url, start, stop)
        if part.version == entry.version:
            self._keep_range(url, start, stop, bytes(part.data))
        return part

    def _recall_range(self, url: str, start: int | None, stop: int | None) -> bytes | None:
        """Each range is a file of its own."""
        path = f"{self._place(url)[0]}.{start}.{stop}"
        if not (kept := self.storage.read_if_present(path)) or not is_sealed(kept):
            return None
        self._quota.touch(path)
        return kept[:-4]

    def _keep_range(self, url: str, start: int | None, stop: int | None, data: bytes) -> None:
        with contextlib.suppress(OSError):  # a full disk only costs the download again
            if self._quota.take(len(data)):
                _write(f"{self._place(url)[0]}.{start}.{stop}", [(data + seal_of(data), 0)])

    def part_holding(self, url: str, extents: Extents, have_checksums: bool) -> Part | OpenFile:
        if urls.is_local(url):
            return self.open(url)
        path, entry = self._place(url)
        start, stop = int(extents[0, 0]), int(extents[-1, 0] + extents[-1, 1])
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            self._quota.touch(path)
            if (data := _recall(file.fileno(), extents, have_checksums)) is not None:
                return Part(data, start, entry.size, entry.version)
        part = self._download(url, start, stop)
        with contextlib.suppress(OSError):
            if part.version == entry.version and self._quota.take(len(part.data) + 4 * len(extents), len(extents)):
                _keep(path, part, extents, have_checksums)
        return part

    def client_for(self, url: str) -> None:
        """Every reply must pass through here, to be kept."""

    def _place(self, url: str) -> tuple[str, Entry]:
        if url not in self._known:
            try:
                entry = self.storage.stat(url)
                name = hashlib.sha256(f"{urls.redact(url)} {entry.size} {entry.version}".encode()).hexdigest()
                self._known[url] = os.path.join(self._folder, name[:2], name[2:32]), entry
            except FileNotFoundError:
                self._known[url] = None
        if (known := self._known[url]) is None:
            raise FileNotFoundError(url)
        return known


def range_reader(storage: Storage) -> RangeReader:
    return Mirror(storage, storage.disk_cache) if storage.disk_cache else RangeReader(storage)


def _recall(descriptor: int, extents: Extents, have_checksums: bool) -> bytearray | None:
    """The object's bytes from the first extent to the last; None unless every extent is there."""
    first, data = int(extents[0, 0]), bytearray()
    for offset, length in extents[:, :2].tolist():
        kept = os.pread(descriptor, length, offset) if have_checksums else os.pread(descriptor, length + 4, 2 * offset)
        if len(kept) < length or not is_sealed(kept):
            return None
        data += bytes(offset - first - len(data))
        data += memoryview(kept)[:length]
    return data


def _keep(path: str, part: Part, extents: Extents, have_checksums: bool) -> None:
    pieces = []
    for offset, length in extents[:, :2].tolist():
        data = bytes(part.data[offset - part.start : offset - part.start + length])
        if len(data) == length:
            pieces.append((data, offset) if have_checksums else (data + seal_of(data), 2 * offset))
    _write(path, pieces)


def _write(path: str, pieces: Sequence[tuple[bytes, int]]) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        for data, offset in pieces:
            os.pwrite(descriptor, data, offset)
    finally:
        os.close(descriptor)
