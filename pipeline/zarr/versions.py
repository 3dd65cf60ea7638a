"""Noticing that another tool's array changes while it is read. Its chunks have no checksums that would tell."""

from __future__ import annotations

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


def box_of(place: Sequence[int], shape: Sequence[int]) -> tuple[range, ...]:
    """The steps of the cell with these numbers, in a grid of cells of one shape."""
    return tuple(range(number * step, (number + 1) * step) for number, step in zip(place, shape, strict=True))


class Versions:
    """Holds each object of an array to the version that it had when it was first read, or when it was listed."""

    def __init__(self, url: str, shape: Sequence[int], object_shape: Sequence[int]) -> None:
        self._url, self.object_shape = url, object_shape
        self.counts = [-(-size // step) for size, step in zip(shape, object_shape, strict=True)]
        self.on_absent: Callable[[Sequence[range]], None] | None = None
        """Is told the box of each chunk that is wanted and is not there."""
        self._seen = np.zeros(self.counts, np.uint32)  # it takes memory only where it is written
        self._listed: Marks | None = None
        self._list_again: Callable[[str], str | None] | None = None

    def expect(self, listed: Marks, list_again: Callable[[str], str | None]) -> None:
        """Hold the objects to an earlier listing. `list_again` gives the version that a listing has for a URL now."""
        self._listed, self._list_again = listed, list_again

    def check(self, url: str, version: str | None) -> None:
        place, found = place_of(url[len(self._url) + 1 :], len(self.counts)), mark(version)
        if place is None or (seen := self._seen[place]) == found:
            return
        if seen != UNKNOWN or self._differs_from_listing(url, place, found):
            raise DataError(
                f"{urls.redact(url)} {'was deleted' if version is None else 'has changed'} during the run",
                hint="run again once the source is complete; what depends on the changed rows is then computed anew",
            )
        self._seen[place] = found

    def found_absent(self, url: str) -> None:
        self.check(url, None)
        if self.on_absent and (place := place_of(url[len(self._url) + 1 :], len(self.counts))):
            self.on_absent(box_of(place, self.object_shape))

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
