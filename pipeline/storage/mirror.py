"""A local copy of whatever has been read from remote objects, so that later epochs download nothing.

fsspec's caches do not serve: they fetch a whole shard for one chunk, or are unsafe across processes.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import zlib
from collections.abc import Callable, Generator

from pipeline.storage import local, urls
from pipeline.storage.access import Storage
from pipeline.storage.direct import HEADROOM, Bytes, Groups, RangeReader


class Mirror(RangeReader):
    """Any number of processes may share the folder, and it may be emptied at any time.

    An object is named by its URL, size and version, which each process asks for once.
    `is_whole` tells a chunk that passes its own checksum.
    """

    def __init__(self, storage: Storage, folder: str, is_whole: Callable[[Bytes], bool]) -> None:
        super().__init__(storage)
        self._folder, self._is_whole = folder, is_whole
        self._paths: dict[str, str | None] = {}

    def pieces(self, url: str, start: int, groups: Groups) -> Generator[Bytes, None, None]:
        """The copy is a sparse file with each chunk in its place. A hole fails the checksum, so no index is kept."""
        path, done = self._path(url), 0
        with contextlib.suppress(FileNotFoundError):
            for piece in self.from_file(path, start, groups):
                edges = list(itertools.accumulate(groups[done], initial=HEADROOM))
                if len(piece) < edges[-1] or not all(self._is_whole(piece[a:b]) for a, b in itertools.pairwise(edges)):
                    break
                yield piece
                start, done = start + sum(groups[done]), done + 1
        if done == len(groups):
            return
        self._files.pop(path, None)  # it may have been deleted since it was opened
        for piece in super().pieces(url, start, groups[done:]):
            with contextlib.suppress(OSError):  # a full disk only costs the download again
                os.makedirs(os.path.dirname(path), exist_ok=True)
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
                try:
                    os.pwrite(descriptor, piece[HEADROOM:].data, start)
                finally:
                    os.close(descriptor)
            yield piece
            start += len(piece) - HEADROOM

    def read(self, url: str, start: int | None = None, stop: int | None = None) -> bytes:
        """As `Storage.read`, for bytes without a checksum of their own: each range is a file, with one."""
        path = f"{self._path(url)}.{start}.{stop}"
        kept = self.storage.read_if_present(path)
        if kept and kept[-4:] == _seal(kept[:-4]):
            return kept[:-4]
        data = self.storage.read(url, start, stop)
        with contextlib.suppress(OSError):
            local.write(path, data + _seal(data), exclusive=False)
        return data

    def _path(self, url: str) -> str:
        if url not in self._paths:
            try:
                entry = self.storage.stat(url)
                name = hashlib.sha256(f"{urls.redact(url)} {entry.size} {entry.version}".encode()).hexdigest()
                self._paths[url] = os.path.join(self._folder, name[:2], name[2:32])
            except FileNotFoundError:
                self._paths[url] = None
        if (path := self._paths[url]) is None:
            raise FileNotFoundError(url)
        return path


def _seal(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
