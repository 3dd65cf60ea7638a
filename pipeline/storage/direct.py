"""Ranges of objects, as the core wants them: a local file's descriptor, or a reply's bytes."""

from __future__ import annotations

import glob
import itertools
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.storage import descriptors, urls, web
from pipeline.storage.access import Storage
from pipeline.storage.descriptors import OpenFile
from pipeline.storage.entries import Entry
from pipeline.storage.failures import attempt
from pipeline.units import cores

Extents = NDArray[np.int64]
"""Rows that begin with an offset and a length, in ascending order."""


class Part(NamedTuple):
    """Bytes of an object, from its byte `start`. They come short where the object ends."""

    data: Any
    start: int
    size: int
    """Of the whole object."""
    version: str


class RangeReader:
    """For one process, and any number of its threads."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._client = web.Client(storage)
        self._files = descriptors.files_of(self)
        self.decoding = threading.Semaphore(cores())
        """Many threads wait for replies. Only one a core decodes at a time, since each takes megabytes for that."""

    def is_remote(self, url: str) -> bool:
        return not urls.is_local(url)

    def is_file(self, url: str) -> bool:
        """Whether the core may open the objects below a URL by itself."""
        return urls.is_local(url)

    def read(self, url: str, start: int | None = None, stop: int | None = None) -> bytes:
        """As `Storage.read`: for metadata, and whatever else is not read often."""
        return self.storage.read(url, start, stop)

    def can_list(self, url: str) -> bool:
        return urls.can_be_listed(url)

    def scan(self, folder: str) -> Iterator[Entry]:
        """As `Storage.scan`. A subclass whose objects are not where their URLs say overrides this and `names`."""
        return self.storage.scan(folder)

    def scan_for_keys(self, folder: str) -> Iterator[tuple[Entry, str]]:
        """As `scan`, each with the version that stands for it in keys."""
        if not urls.is_local(folder):
            return ((entry, entry.version) for entry in self.scan(folder))
        listed, again = itertools.tee(self.scan(folder))
        return zip(listed, (entry.version for entry in self.storage.in_keys(again, folder)), strict=True)

    def names(self, folder: str) -> list[str]:
        """Those of the objects and folders directly in a folder."""
        caches, path, archive = urls.split_chain(folder)
        found = self.storage.glob(urls.join(caches + glob.escape(path) + archive, "*"))
        return [urls.split_chain(entry.url)[1].rpartition("/")[2] for entry in found]

    def listed_version(self, url: str) -> str | None:
        """The version that a listing gives an object now; None if it is gone."""
        return self.storage.listed_version(url)

    def part(self, url: str, start: int, stop: int | None) -> Part:
        """Bytes `start:stop`, or with a negative `start` the object's last."""
        if urls.is_local(url):
            file = self.open(url)
            first, last, _ = slice(start, stop).indices(size := os.fstat(file.data).st_size)
            return Part(os.pread(file.data, max(last - first, 0), first), first, size, file.version)
        if reply := self._client.get(url, start, stop):
            return Part(reply.body, reply.start, reply.size, web.version_of(reply))
        entry = self.storage.stat(url)
        if not entry.size:  # a web server need not tell it
            whole = self.storage.read(url)
            return Part(whole[start:stop], start % max(len(whole), 1), len(whole), entry.version)
        first, last, _ = slice(start, stop).indices(entry.size)
        return Part(self.storage.read(url, first, last) if first < last else b"", first, entry.size, entry.version)

    def part_holding(self, url: str, extents: Extents, have_checksums: bool) -> Part | OpenFile:
        """What holds some extents. One request brings them all, and any gaps between them."""
        if urls.is_local(url):
            return self.open(url)
        return self._download(url, int(extents[0, 0]), int(extents[-1, 0] + extents[-1, 1]))

    def _download(self, url: str, start: int, stop: int) -> Part:
        if reply := self._client.get(url, start, stop):
            return Part(reply.body, reply.start, reply.size, web.version_of(reply))
        data = self.storage.read(url, start, stop)
        entry = self.storage.stat(url)  # afterwards, to see a change meanwhile
        return Part(data, start, entry.size, entry.version)

    def client_for(self, url: str) -> web.Client | None:
        """The client through which the core may request the objects below a URL by itself, if it may."""
        return self._client if self._client.serves(url) else None

    def open(self, path: str) -> OpenFile:
        if (file := self._files.get(path)) is None:
            file = attempt("read", path, lambda: descriptors.keep_open(self, path))
        return file
