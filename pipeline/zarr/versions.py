"""Noticing that another tool's array changes while it is read. Its chunks have no checksums that would tell."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import DataError
from pipeline.storage import urls

Marks = NDArray[np.uint32]
"""A number for each object of an array, shaped as their grid, which stands for its version."""
UNKNOWN, ABSENT = 0, 1


def mark(version: str | None) -> int:
    """`version` is None for an object that is not there."""
    return ABSENT if version is None else max(zlib.crc32(version.encode()), ABSENT + 1)


def place_of(key: str, axes: int) -> tuple[int, ...] | None:
    """The numbers of the object at `key` below an array; None if it is not a chunk or shard."""
    numbers = key.removeprefix("c").lstrip("./").replace(".", "/").split("/")
    return tuple(map(int, numbers)) if len(numbers) == axes and all(map(str.isdecimal, numbers)) else None


class Versions:
    """Holds each object of an array to the version that it had when it was first read, or when it was listed."""

    def __init__(self, url: str, counts: Sequence[int]) -> None:
        self._url, self._counts = url, counts
        self._seen = np.zeros(math.prod(counts), np.uint32).reshape(counts)  # it takes memory only where it is written
        self._listed: Marks | None = None
        self._list_again: Callable[[str], str | None] | None = None

    def expect(self, listed: Marks, list_again: Callable[[str], str | None]) -> None:
        """Hold the objects to an earlier listing. `list_again` gives the version that a listing has for a URL now."""
        self._listed, self._list_again = listed, list_again

    def check(self, url: str, version: str | None) -> None:
        place, found = place_of(url[len(self._url) + 1 :], len(self._counts)), mark(version)
        if place is None or (seen := self._seen[place]) == found:
            return
        if seen != UNKNOWN or self._differs_from_listing(url, place, found):
            raise DataError(
                f"{urls.redact(url)} {'was deleted' if version is None else 'has changed'} during the run",
                hint="run again once the source is complete; what depends on the changed rows is then computed anew",
            )
        self._seen[place] = found

    def _differs_from_listing(self, url: str, place: tuple[int, ...], found: int) -> bool:
        if self._listed is None or any(map(int.__ge__, place, self._listed.shape)):
            return False
        listed = self._listed[place]
        if listed == found or ABSENT in (listed, found):
            return bool(listed != found)
        if self._list_again is None:
            return False
        if mark(self._list_again(url)) != listed:
            return True
        self._list_again = None  # this server, or a proxy before it, words versions otherwise in its replies
        return False
