"""Covering a grid with tiles, and putting together what is made of each. Importing it does not import torch.

Along one axis, tiles of 10 with a margin of 2 and a blend of 2 have these weights, in thirds:

point    0 1 2 3 4 5 6 7 8 9 . . . .
first    3 3 3 3 3 3 2 1 0 0
second           0 0 1 2 3 3 3 3 3 3

A margin only gives its tile context. So a model that looks no further than the margin gives the same as on the whole
grid, and for any other the blend hides the seams.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.boxes import Ints

if TYPE_CHECKING:
    from torch import Tensor

_POINTS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Stretch:
    """A tile along one axis."""

    points: Ints
    """Its places on the axis."""
    weights: NDArray[np.float64]
    """Its share in the result at each. At any place, those of all tiles add up to 1."""

    @property
    def kept(self) -> Ints:
        """Those of its own points that it has a share in."""
        return np.flatnonzero(self.weights)


Tile = Mapping[str, Stretch]


@dataclass(frozen=True)
class Tiling:
    """How one axis is tiled."""

    size: int
    shared: int = 0
    """Points that a tile has in common with the next: both margins and the blend."""
    blend: int = 0
    """With none, each point belongs to the tile whose middle is nearest."""
    wraps: bool = False

    def stretches(self, length: int) -> list[Stretch]:
        """The last one runs on round the circle, or else is moved back to end with the axis."""
        size, stride = self.size, self.size - self.shared
        if size >= length:
            return [Stretch(np.arange(length), np.ones(length))]
        last = length - size
        starts = np.arange(0, length, stride) if self.wraps else np.append(np.arange(0, last, stride), last)
        points = (starts[:, None] + np.arange(size)) % length
        weights = self._faded(len(starts)) if self.blend else self._nearest(points, length)
        weights /= np.bincount(points.ravel(), weights.ravel(), length)[points]
        return [Stretch(*own) for own in zip(points, weights, strict=True) if own[1].any()]

    def _faded(self, count: int) -> NDArray[np.float64]:
        margin = (self.shared - self.blend) // 2
        ramp = np.clip((np.arange(self.size) - margin + 1) / (self.blend + 1), 0, 1)
        rising, falling = np.tile(ramp, (count, 1)), np.tile(ramp[::-1], (count, 1))
        if not self.wraps:  # the grid's own edges have no neighbour to give way to
            rising[0], falling[-1] = 1, 1
        return np.asarray(np.minimum(rising, falling))

    def _nearest(self, points: Ints, length: int) -> NDArray[np.float64]:
        count = len(points)
        twice_distance = np.abs(2 * np.arange(self.size) - (self.size - 1))
        rank = twice_distance * count + np.arange(count)[:, None]  # of two that are equally near, the first wins
        best = np.full(length, rank.max())
        np.minimum.at(best, points, rank)
        return np.asarray(rank == best[points], np.float64)


def tile_groups(tilings: Mapping[str, Tiling], lengths: Mapping[str, int], samples: int) -> Iterator[Sequence[Tile]]:
    """All tiles, as many at a time as are worth running as one batch."""
    along = [tiling.stretches(lengths[axis]) for axis, tiling in tilings.items()]
    tiles = (dict(zip(tilings, stretches, strict=True)) for stretches in itertools.product(*along))
    points = samples * math.prod(tilings[axis].size if axis in tilings else n for axis, n in lengths.items())
    # While a program is traced, the count of samples is a symbol, on which nothing may depend.
    at_once = max(_POINTS_AT_ONCE // points, 1) if type(samples) is int else 1
    while group := list(itertools.islice(tiles, at_once)):
        yield group


def cut(tensor: Tensor, axes: Sequence[str], tiles: Sequence[Tile], tilings: Mapping[str, Tiling]) -> Tensor:
    """The tiles of a tensor whose last axes are `axes`, one after another along its first.

    Where the grid is smaller than a tile, the rest is NaN; in whole numbers it is 0.
    """
    import torch

    parts = []
    for tile in tiles:
        part = tensor
        for dim, axis in enumerate(axes, start=-len(axes)):
            if axis in tile:
                part = _take(part, dim, tile[axis].points)
                if lacking := tilings[axis].size - part.shape[dim]:
                    shape = list(part.shape)
                    shape[dim] = lacking
                    part = torch.cat([part, part.new_full(shape, math.nan if part.is_floating_point() else 0)], dim)
        parts.append(part)
    return torch.cat(parts)


class Mosaic:
    """Whole tensors by name, as their tiles are added."""

    def __init__(self, lengths: Mapping[str, int]) -> None:
        self._lengths = lengths
        self.wholes: dict[Hashable, Tensor] = {}

    def add(self, name: Hashable, tensor: Tensor, axes: Sequence[str], tile: Tile, blended: bool = True) -> None:
        """Unless they are `blended`, later tiles replace earlier ones. Along an axis that it lacks, it is averaged."""
        blended = blended and tensor.is_floating_point()
        shape = list(tensor.shape)
        runs = [[(slice(None), slice(None))] for _ in shape]
        for axis, stretch in tile.items():
            if axis not in axes:
                tensor = tensor * float(stretch.weights.sum() / self._lengths[axis]) if blended else tensor
                continue
            dim = list(axes).index(axis) - len(axes)
            shape[dim], runs[dim] = self._lengths[axis], _runs(stretch)
            if blended:
                weights = tensor.new_tensor(stretch.weights).view(-1, *[1] * (-1 - dim))
                tensor = tensor.narrow(dim, 0, len(weights)) * weights
        if name not in self.wholes:
            self.wholes[name] = tensor.new_zeros(shape)
        for box in itertools.product(*runs):
            in_tile, in_whole = zip(*box, strict=True)
            if blended:
                self.wholes[name][in_whole] += tensor[in_tile]
            else:
                self.wholes[name][in_whole] = tensor[in_tile]


def _runs(stretch: Stretch) -> list[tuple[slice, slice]]:
    """The points that it has a share in, as unbroken runs: where each lies in the tile, and where on the axis."""
    kept, points = stretch.kept, stretch.points[stretch.kept]
    edges = [0, *(np.flatnonzero((np.diff(kept) != 1) | (np.diff(points) != 1)) + 1).tolist(), len(kept)]
    return [
        (slice(int(kept[first]), int(kept[stop - 1]) + 1), slice(int(points[first]), int(points[stop - 1]) + 1))
        for first, stop in itertools.pairwise(edges)
    ]


def _take(tensor: Tensor, dim: int, places: Ints) -> Tensor:
    import torch

    if (np.diff(places) == 1).all():
        return tensor.narrow(dim, int(places[0]), len(places))
    return tensor.index_select(dim, torch.as_tensor(places, device=tensor.device))
