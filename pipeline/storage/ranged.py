"""A read-only file over range requests, for libraries that seek around in a remote object."""

from __future__ import annotations

import io
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.storage.access import Storage

_BLOCK = 256 * 1024
_KEPT_BLOCKS = 64


class RangedFile(io.RawIOBase):
    """Small reads (metadata) come from cached blocks; large ones (data) are one request each.

    fsspec's own files would do, but their requests would bypass the retry budget and its messages.
    """

    def __init__(self, storage: Storage, url: str, size: int) -> None:
        self._storage, self._url, self._size = storage, url, size
        self._position = 0
        self._blocks: OrderedDict[int, bytes] = OrderedDict()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start, stop = self._position, min(self._position + len(target), self._size)
        if stop <= start:
            return 0
        if stop - start >= _BLOCK:
            data = self._storage.read(self._url, start, stop)
        else:
            numbers = range(start // _BLOCK, (stop - 1) // _BLOCK + 1)
            data = b"".join(
                self._block(number)[max(start - number * _BLOCK, 0) : stop - number * _BLOCK] for number in numbers
            )
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _block(self, number: int) -> bytes:
        if number not in self._blocks:
            stop = min((number + 1) * _BLOCK, self._size)
            self._blocks[number] = self._storage.read(self._url, number * _BLOCK, stop)
            if len(self._blocks) > _KEPT_BLOCKS:
                self._blocks.popitem(last=False)
        self._blocks.move_to_end(number)
        return self._blocks[number]
