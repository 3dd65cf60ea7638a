"""Noticing that another tool's array changes while it is read. Its chunks have no checksums that would tell."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import DataError
from pipeline.storage import urls

_UNKNOWN, _ABSENT = 0, 1


def _mark(version: str | None) -> int:
    """A number that stands for a version, of which there may be millions. None is for an object that is not there."""
    return _ABSENT if version is None else max(zlib.crc32(version.encode()), _ABSENT + 1)


def place_of(key: str, axes: int) -> tuple[int, ...] | None:
    """The numbers of the object at `key` below an array; None if it is not a chunk or shard."""
    numbers = key.removeprefix("c").lstrip("./").replace(".", "/").split("/")
    return tuple(map(int, numbers)) if len(numbers) == axes and all(map(str.isdecimal, numbers)) else None


def box_of(place: Sequence[int], shape: Sequence[int]) -> tuple[range, ...]:
    """The steps of the cell with these numbers, in a grid of cells of one shape."""
    return tuple(range(number * step, (number + 1) * step) for number, step in zip(place, shape, strict=True))


class Listing:
    """The version of each object of an array, as it was listed."""

    def __init__(self, shape: Sequence[int], object_shape: Sequence[int]) -> None:
        self._object_shape = object_shape
        self.marks = np.full(_counts(shape, object_shape), _ABSENT, np.uint32)

    def add(self, key: str, version: str) -> tuple[range, ...] | None:
        """Note an object. Returns the box that it holds; None if it is not a chunk or shard."""
        if (place := place_of(key, self.marks.ndim)) is None:
            return None
        if _lies_in(place, self.marks):
            self.marks[place] = _mark(version)
        return box_of(place, self._object_shape)

    def has_any(self, axis: int) -> NDArray[np.bool_]:
        """For each step of an axis, whether any object holds part of it."""
        others = tuple(other for other in range(self.marks.ndim) if other != axis)
        return np.repeat((self.marks != _ABSENT).any(axis=others), self._object_shape[axis])


class Versions:
    """Holds each object of an array to the version that it had when it was first read, or when it was listed."""

    def __init__(self, url: str, shape: Sequence[int], object_shape: Sequence[int]) -> None:
        self._url, self.object_shape = url, object_shape
        self.counts = _counts(shape, object_shape)
        self.on_absent: Callable[[Sequence[range]], None] | None = None
        """Is told the box of each chunk that is wanted and is not there."""
        self._seen = np.zeros(self.counts, np.uint32)  # it takes memory only where it is written
        self._listing: Listing | None = None
        self._list_again: Callable[[str], str | None] | None = None

    def expect(self, listing: Listing, list_again: Callable[[str], str | None]) -> None:
        """Hold the objects to an earlier listing. `list_again` gives the version that a listing has for a URL now."""
        self._listing, self._list_again = listing, list_again

    def check(self, url: str, version: str | None) -> None:
        """`version` is None for an object that is not there."""
        place, found = self._place(url), _mark(version)
        if place is None or (seen := self._seen[place]) == found:
            return
        if seen != _UNKNOWN or self._differs_from_listing(url, place, found):
            raise DataError(
                f"{urls.redact(url)} {'was deleted' if version is None else 'has changed'} during the run",
                hint="run again once the source is complete; what depends on the changed rows is then computed anew",
            )
        self._seen[place] = found

    def found_absent(self, url: str) -> None:
        self.check(url, None)
        if self.on_absent and (place := self._place(url)):
            self.on_absent(box_of(place, self.object_shape))

    def _place(self, url: str) -> tuple[int, ...] | None:
        return place_of(urls.below(self._url, url), len(self.counts))

    def _differs_from_listing(self, url: str, place: tuple[int, ...], found: int) -> bool:
        if self._listing is None or not _lies_in(place, self._listing.marks):
            return False
        listed = self._listing.marks[place]
        if listed == found or _ABSENT in (listed, found):
            return bool(listed != found)
        if self._list_again is None:
            return False
        if _mark(self._list_again(url)) != listed:
            return True
        self._list_again = None  # this server, or a proxy before it, words versions otherwise in its replies
        return False


def _counts(shape: Sequence[int], object_shape: Sequence[int]) -> list[int]:
    return [-(-size // step) for size, step in zip(shape, object_shape, strict=True)]


def _lies_in(place: Sequence[int], grid: NDArray[np.uint32]) -> bool:
    return all(number < count for number, count in zip(place, grid.shape, strict=True))
