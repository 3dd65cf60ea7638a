"""A group of named arrays, wherever their values lie. It is what the loader and every job read from."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.boxes import Box, BoxReader, Ints, whole_box
from pipeline.conventions import times

_REQUESTS = 16
_GAP_BYTES, _RUN_BYTES = 1 << 17, 1 << 24


@dataclass(frozen=True)
class ArrayInfo:
    """A variable as a file holds it, before any decoding."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attrs: Mapping[str, Any]
    chunks: tuple[int, ...] | None = None
    """The smallest box that can be decoded alone."""

    @property
    def whole(self) -> Box:
        return whole_box(self.shape)


def coordinate_names(arrays: Mapping[str, ArrayInfo], attrs: Mapping[str, Any]) -> set[str]:
    """The arrays that label others, by the CF conventions."""
    listed = [attrs, *(array.attrs for array in arrays.values())]
    names = {name for holder in listed for name in str(holder.get("coordinates", "")).split()}
    return {name for name, array in arrays.items() if name in names or array.dims == (name,)}


class ArrayGroup(ABC):
    """Arrays of stored numbers. Dates are numbers too, with CF's `units`."""

    url: str
    arrays: Mapping[str, ArrayInfo]
    attrs: Mapping[str, Any]
    sample_axis: str | None
    """That of the stage which wrote it, or wrote what it is a copy of."""
    ours: bool
    """Whether a stage made it. Then its values are physical, and every one of them was written."""

    @abstractmethod
    def reader(self, name: str) -> BoxReader: ...

    def read(self, name: str, box: Box) -> NDArray[Any]:
        return self.reader(name).read(box)

    def axis_attrs(self, dim: str) -> Mapping[str, Any]:
        """The attributes of an axis's own coordinate; none if it has no such coordinate."""
        return self.arrays[dim].attrs if dim in self.arrays else {}

    def labels(self, name: str, *dims: str) -> NDArray[Any] | None:
        """All of an array, if there is one with just these axes. Dates and durations come as microseconds."""
        info = self.arrays.get(name)
        if info is None or info.dims != dims:
            return None
        values = self.read(name, info.whole)
        if times.is_cf_time(info.attrs):
            return times.cf_to_ticks(values, info.attrs)[0]
        numbers = times.as_numbers(values)
        return values if numbers is None else numbers

    def take(self, name: str, points: Mapping[str, Ints]) -> NDArray[Any]:
        """An array at some points, each of which has a place along every axis of `points`: `(point, *other axes)`.

        An axis that the array lacks is passed over, so a static array is repeated.
        """
        info, reader = self.arrays[name], self.reader(name)
        places = {info.dims.index(dim): along for dim, along in points.items() if dim in info.dims}
        others = [length for axis, length in enumerate(info.shape) if axis not in places]
        out = np.empty((len(next(iter(points.values()))), *others), info.dtype)
        if not places:
            out[...] = reader.read(info.whole)
            return out
        first_axis, rows = next(iter(places.items()))

        def fill(run: Ints) -> None:
            chosen = (rows >= run[0]) & (rows <= run[-1])
            box = list(info.whole)
            for axis, along in places.items():
                box[axis] = slice(int(along[chosen].min()), int(along[chosen].max()) + 1)
            block = np.moveaxis(reader.read(tuple(box)), list(places), range(len(places)))
            out[chosen] = block[tuple(along[chosen] - box[axis].start for axis, along in places.items())]

        row_bytes = math.prod(info.shape) // info.shape[first_axis] * info.dtype.itemsize
        runs = _runs(np.unique(rows), max(row_bytes, 1))
        with ThreadPoolExecutor(_REQUESTS) as pool:
            list(pool.map(fill, runs) if len(runs) > 1 else map(fill, runs))
        return out


def _runs(rows: Ints, row_bytes: int) -> list[Ints]:
    """Reading through a short gap costs less than another request, but no run may grow without bound."""
    far_apart = np.diff(rows) > 1 + _GAP_BYTES // row_bytes
    too_long = np.diff(rows * row_bytes // _RUN_BYTES) > 0
    return np.split(rows, np.flatnonzero(far_apart | too_long) + 1)
