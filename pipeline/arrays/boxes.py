"""The one way to read part of an array. Our shards, other tools' chunks, memory, and views of those all offer it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Box = tuple[slice, ...]
"""One slice an axis, each with its start and stop, and no step."""
Wait = Callable[[], object]
"""Returns once a read may write to its memory. The request is made before that, which hides its latency."""
Take = Callable[[Box, NDArray[Any]], None]
"""Is given part of a box: its place in the box, and its values, which do not outlast the call."""


def at_once() -> None:
    """The `Wait` for memory that is free already."""


def whole_box(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, length) for length in shape)


class BoxReader(ABC):
    """Reads boxes of one array, from any number of threads."""

    dtype: np.dtype[Any]

    @abstractmethod
    def read_into(self, box: Box, out: NDArray[Any], wait: Wait = at_once) -> None:
        """Fill `out`, which has the box's shape, converting to its type."""

    def read(self, box: Box) -> NDArray[Any]:
        out = np.empty([part.stop - part.start for part in box], self.dtype)
        self.read_into(box, out)
        return out

    def read_parts(self, box: Box, take: Take) -> None:
        """Hand a box over in whichever parts are quickest to read."""
        values = self.read(box)
        take(whole_box(values.shape), values)


class Fetched(BoxReader):
    """An array whose boxes come from a function, such as the indexing of an array in memory."""

    def __init__(self, fetch: Callable[[Box], Any], dtype: np.dtype[Any]) -> None:
        self._fetch = fetch
        self.dtype = dtype

    def read_into(self, box: Box, out: NDArray[Any], wait: Wait = at_once) -> None:
        values = self._fetch(box)
        wait()
        out[...] = values

    def read(self, box: Box) -> NDArray[Any]:
        return np.asarray(self._fetch(box))


class Transposed(BoxReader):
    """A view with its axes in another order. `order` has the view's axis for each axis of the array."""

    def __init__(self, array: BoxReader, order: list[int]) -> None:
        self._array = array
        self._order = order
        self.dtype = array.dtype

    def read_into(self, box: Box, out: NDArray[Any], wait: Wait = at_once) -> None:
        self._array.read_into(tuple(box[axis] for axis in self._order), out.transpose(self._order), wait)
