"""Byte ranges of a gzip stream. Each reader goes on from where others have been, so a file is unpacked about once."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from stages.sources.sizes import check_text

_INPUT, _PIECE = 1 << 16, 1 << 20
_MARK_EVERY = 1 << 23


class _Mark(NamedTuple):
    """A decoder's state, of about 100 kB."""

    stream: Hashable
    unpacked: int
    packed: int
    decoder: Any


_marks: deque[_Mark] = deque(maxlen=256)


class Inflating:
    """Raises `zlib.error` or `EOFError` for damage; the checksum is tested by the read that reaches the end."""

    def __init__(self, stream: Hashable, packed: Callable[[int, int], bytes], is_text: bool = False) -> None:
        """`stream` names the content, and must change with it. Text is refused once it has grown beyond the limit."""
        self._stream, self._packed, self._is_text = stream, packed, is_text
        self._start, self._piece = 0, b""
        self._pieces = self._unpack(None)

    def __call__(self, start: int, stop: int) -> bytes:
        earlier = [mark for mark in _marks.copy() if mark.stream == self._stream and mark.unpacked <= start]
        mark = max(earlier, key=lambda mark: mark.unpacked, default=None)
        if start < self._start or (mark and mark.unpacked > self._start + len(self._piece)):
            self._start, self._piece, self._pieces = mark.unpacked if mark else 0, b"", self._unpack(mark)
        parts = []
        while True:
            parts.append(self._piece[max(start - self._start, 0) : max(stop - self._start, 0)])
            if self._start + len(self._piece) > stop or (piece := next(self._pieces, None)) is None:
                return b"".join(parts)
            self._start, self._piece = self._start + len(self._piece), piece

    def _unpack(self, mark: _Mark | None) -> Iterator[bytes]:
        unpacked, packed = (mark.unpacked, mark.packed) if mark else (0, 0)
        decoder = mark.decoder.copy() if mark else zlib.decompressobj(wbits=31)
        while True:
            if decoder.eof:  # another member may follow, or padding
                data = decoder.unused_data.lstrip(b"\0")
                while not data:
                    if not (more := self._packed(packed, packed + _INPUT)):
                        return
                    data, packed = more.lstrip(b"\0"), packed + len(more)
                decoder = zlib.decompressobj(wbits=31)
            elif not (data := decoder.unconsumed_tail):
                data = self._packed(packed, packed + _INPUT)
                packed += len(data)
            piece = decoder.decompress(data, _PIECE)
            if not (data or piece or decoder.eof):
                raise EOFError("its compressed data ends early")
            before, unpacked = unpacked, unpacked + len(piece)
            if self._is_text:
                waiting = decoder.unused_data if decoder.eof else decoder.unconsumed_tail
                check_text(packed - len(waiting), unpacked)
            if before // _MARK_EVERY < unpacked // _MARK_EVERY and not decoder.eof:
                _marks.append(_Mark(self._stream, unpacked, packed, decoder.copy()))
            yield piece
