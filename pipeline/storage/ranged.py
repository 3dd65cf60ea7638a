"""A read-only file over range requests, for libraries that seek around in a remote object."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable

from fsspec.spec import AbstractBufferedFile

_BLOCK = 256 * 1024
_KEPT_BLOCKS = 64


class RemoteFile(AbstractBufferedFile):  # type: ignore[misc]
    """fsspec's file over `read(start, stop)`, so that its requests have the retries and messages of `Storage`."""

    def __init__(self, read: Callable[[int, int], bytes], name: str, size: int) -> None:
        self._read = read
        self._read_block = functools.lru_cache(_KEPT_BLOCKS)(read)
        self.details = {"name": name, "size": size}
        super().__init__(None, name, block_size=io.DEFAULT_BUFFER_SIZE, cache_type="none")

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return int(super().seek(offset, whence))
        except ValueError as error:  # zipfile tells that a file is too short by the OSError that a local one raises
            raise OSError(str(error)) from error

    def _fetch_range(self, start: int, stop: int) -> bytes:
        """Small reads (metadata) share blocks. A large one (data) is one request; fsspec's cache would split it."""
        stop = min(stop, self.size)
        if stop - start >= _BLOCK:
            return self._read(start, stop)
        first = start - start % _BLOCK
        blocks = [self._read_block(edge, min(edge + _BLOCK, self.size)) for edge in range(first, stop, _BLOCK)]
        return b"".join(blocks)[start - first : stop - first]
