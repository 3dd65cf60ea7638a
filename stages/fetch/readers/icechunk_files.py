"""The files of an Icechunk repository, in versions 1 and 2 of its format.

Each is a header of 39 bytes and a FlatBuffers table, compressed with zstd. Only the fields that locate chunks are read.
"""

from __future__ import annotations

import base64
import contextlib
import struct
from collections.abc import Iterator
from typing import Any

from pipeline import DataError, Storage, urls
from stages.sources.files import ICECHUNK
from stages.sources.reader import damaged

_VERSION, _COMPRESSION, _BODY = 36, 38, 39
_NEWEST = 2
_CROCKFORD = bytes.maketrans(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567", b"0123456789ABCDEFGHJKMNPQRSTVWXYZ")
_OFFSET, _SIGNED, _SHORT = (struct.Struct(code).unpack_from for code in ("<I", "<i", "<H"))


class Table:
    """A FlatBuffers table. A field goes by its position in the schema, and may be absent."""

    def __init__(self, data: bytes, start: int) -> None:
        self._data, self._start = data, start
        self._slots = start - _SIGNED(data, start)[0]
        self._count = _SHORT(data, self._slots)[0] // 2 - 2

    def number(self, field: int, code: str) -> int:
        at = self._place(field)
        return struct.unpack_from(f"<{code}", self._data, at)[0] if at else 0

    def identifier(self, field: int, length: int = 12) -> str:
        """As the repository spells it in the names of files."""
        at = self._place(field)
        return base64.b32encode(self._data[at : at + length]).translate(_CROCKFORD, b"=").decode() if at else ""

    def raw(self, field: int) -> bytes | None:
        start, length = self._vector(field)
        return self._data[start : start + length] if start else None

    def text(self, field: int) -> str:
        return (self.raw(field) or b"").decode()

    def integers(self, field: int, in_each_item: int = 1) -> tuple[int, ...]:
        start, length = self._vector(field)
        return struct.unpack_from(f"<{length * in_each_item}I", self._data, start)

    def table(self, field: int) -> Table:
        return Table(self._data, self._follow(self._place(field)))

    def tables(self, field: int) -> Iterator[Table]:
        start, length = self._vector(field)
        return (Table(self._data, self._follow(start + 4 * number)) for number in range(length))

    def _place(self, field: int) -> int:
        offset = _SHORT(self._data, self._slots + 4 + 2 * field)[0] if field < self._count else 0
        return self._start + offset if offset else 0

    def _follow(self, at: int) -> int:
        return at + int(_OFFSET(self._data, at)[0])

    def _vector(self, field: int) -> tuple[int, int]:
        if not (at := self._place(field)):
            return 0, 0
        start = self._follow(at)
        return start + 4, _OFFSET(self._data, start)[0]


@contextlib.contextmanager
def root_of(storage: Storage, url: str) -> Iterator[Table]:
    """The table in a file. Whatever shows within the block that the file is damaged becomes an error that names it."""
    name, zstandard = urls.redact(url), _zstandard()
    if (data := storage.read_if_present(url)) is None:
        raise DataError(f"{name} is missing", hint="it may have expired, or the copy of the repository is incomplete")
    if not data.startswith(ICECHUNK) or len(data) < _BODY:
        raise damaged(f"{name} is not a file of Icechunk 1 or 2")
    if data[_VERSION] > _NEWEST:
        message = f"{name} has version {data[_VERSION]} of Icechunk's format; this release reads up to {_NEWEST}"
        raise DataError(message, hint="upgrade chunkline, or copy the data to plain zarr")
    try:
        body = data[_BODY:]
        if data[_COMPRESSION]:
            stream = zstandard.ZstdDecompressor().decompressobj()
            body = stream.decompress(body)
            if not stream.eof:
                raise ValueError("it is cut short")
        yield Table(body, _OFFSET(body, 0)[0])
    except (zstandard.ZstdError, struct.error, ValueError, IndexError) as error:
        raise damaged(f"{name} is damaged: {error}") from error


def decompressor(dictionary: bytes | None) -> Any:
    zstandard = _zstandard()
    return zstandard.ZstdDecompressor(zstandard.ZstdCompressionDict(dictionary) if dictionary else None)


def _zstandard() -> Any:
    try:
        import zstandard
    except ImportError as error:
        raise DataError("reading Icechunk needs an extra", hint="pip install 'chunkline[icechunk]'") from error
    return zstandard
