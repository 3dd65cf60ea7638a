"""Text files that may be too large to hold."""

from __future__ import annotations

from collections.abc import Iterator

from stages.sources.ranges import Bytes

_BLOCK = 1 << 23
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def lines(source: Bytes) -> Iterator[tuple[int, bytes]]:
    """Each line with its ending, after the offset that it starts at."""
    offset = read = len(_BYTE_ORDER_MARK) if source(0, 3) == _BYTE_ORDER_MARK else 0
    rest, ended = b"", False
    while not ended:
        block = source(read, read + _BLOCK)
        read, ended = read + len(block), len(block) < _BLOCK
        whole = (rest + block).splitlines(keepends=True)
        rest = b"" if ended else whole.pop()
        for line in whole:
            yield offset, line
            offset += len(line)
