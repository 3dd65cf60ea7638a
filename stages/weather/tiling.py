"""Covering a whole grid with crops, so that each point is predicted by exactly one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Stretch:
    """A tile along one axis."""

    points: NDArray[np.int64]
    """Its places on the axis."""
    kept: NDArray[np.int64]
    """Those of its own places that it answers for: the ones nearer to its middle than to any other tile's."""


def stretches(length: int, size: int, overlap: int, wraps: bool) -> list[Stretch]:
    """The last one runs on round the circle, or else is moved back to end with the axis."""
    if size >= length:
        return [Stretch(np.arange(length), np.arange(length))]
    stride = size - overlap
    starts = np.arange(0, length, stride) if wraps else np.append(np.arange(0, length - size, stride), length - size)
    away = np.abs(np.arange(length) - (starts[:, None] + (size - 1) / 2))
    owners = (np.minimum(away, np.abs(length - away)) if wraps else away).argmin(0)
    every = (starts[:, None] + np.arange(size)) % length
    return [Stretch(every[i], np.flatnonzero(owners[every[i]] == i)) for i in np.unique(owners)]


def tiles(
    shape: Sequence[int], size: Sequence[int], overlap: Sequence[int], wraps: bool
) -> Iterator[tuple[Stretch, Stretch]]:
    """Each tile's latitudes and longitudes. Only longitude may wrap."""
    rows, columns = map(stretches, shape, size, overlap, (False, wraps))
    return itertools.product(rows, columns)
