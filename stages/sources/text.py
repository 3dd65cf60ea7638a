"""Text files: their characters, and their lines where a file may be too large to hold."""

from __future__ import annotations

import json
from collections.abc import Iterator

from stages.sources.ranges import Bytes

_BLOCK = 1 << 23


def decode(data: bytes, encoding: str = "utf-8", errors: str = "strict") -> str:
    """Bytes as text. `encoding` is for those that do not show their own, as a byte-order mark does."""
    shown = json.detect_encoding(data)  # "utf-8" where nothing shows
    return data.decode(encoding if shown == "utf-8" else shown, errors)


def lines(source: Bytes) -> Iterator[tuple[int, bytes]]:
    """Each line with its ending, after the offset that it starts at."""
    offset = 0
    rest = b""  # the last line of a block, which the next block may continue
    ended = False
    while not ended:
        start = offset + len(rest)
        block = source(start, start + _BLOCK)
        ended = len(block) < _BLOCK
        whole = (rest + block).splitlines(keepends=True)
        rest = b"" if ended else whole.pop()
        for line in whole:
            yield offset, line
            offset += len(line)
