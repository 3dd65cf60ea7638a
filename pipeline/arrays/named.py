"""`View`: a reader with named axes, which is what a stage rearranges in place of its input's values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays import views
from pipeline.arrays.boxes import BoxReader, Errand, Ints, whole_box
from pipeline.arrays.transfers import Transfer
from pipeline.conventions.packing import Packing


@dataclass(frozen=True)
class View:
    """Each method gives what its namesake would give of an array in memory, and reads nothing."""

    reader: BoxReader
    dims: Sequence[Hashable]

    @staticmethod
    def concat(parts: Sequence[View], lengths: Sequence[int], dim: str) -> View:
        """Views of one type and the same axes, which have these lengths along `dim`."""
        dims = parts[0].dims
        readers = [part.transposed(dims).reader for part in parts]
        return View(views.Joined(readers, lengths, list(dims).index(dim)), dims) if parts[1:] else parts[0]

    @staticmethod
    def read_together(wanted: Sequence[tuple[View, Sequence[int]]]) -> list[NDArray[Any]]:
        """All of some views, which have these shapes. What several of them take from one chunk is decoded once."""
        errand, arrays = Errand(), [np.empty(shape, view.reader.dtype) for view, shape in wanted]
        for (view, _), out in zip(wanted, arrays, strict=True):
            view.reader.ask(Transfer.of(whole_box(out.shape), out), errand)
        errand.run()
        return arrays

    def take(self, steps: Mapping[str, Ints]) -> View:
        """Some steps of the axes that it has, among those given."""
        chosen = [views.Steps(steps[str(dim)]) if dim in steps else None for dim in self.dims]
        chosen = [None if own and own.are_in_place else own for own in chosen]
        return View(views.Rearranged(self.reader, range(len(chosen)), chosen), self.dims) if any(chosen) else self

    def at(self, axis: int, step: int) -> View:
        """One step of an axis, which is dropped."""
        axes = [*range(axis), None, *range(axis, len(self.dims) - 1)]
        reader = views.Rearranged(self.reader, axes, [*[None] * axis, views.Steps([step])])
        return View(reader, [*self.dims[:axis], *self.dims[axis + 1 :]])

    def transposed(self, dims: Sequence[Hashable]) -> View:
        """It is repeated along any axis that it lacks."""
        if tuple(dims) == tuple(self.dims):
            return self
        return View(views.Rearranged(self.reader, [list(dims).index(dim) for dim in self.dims]), dims)

    def tiled(self, dim: str, size: int, into: tuple[str, str]) -> View:
        """With an axis cut into two: the tile, and the step within a tile of `size` steps."""
        axis = list(self.dims).index(dim)
        return View(views.Tiled(self.reader, axis, size), [*self.dims[:axis], *into, *self.dims[axis + 1 :]])

    def cut(self, dim: str, corners: Mapping[str, Ints], lengths: Mapping[str, Ints]) -> View:
        """Boxes of it along a new first axis, given where each starts and how long it is. Beyond that it is NaN."""
        starts, sizes = ({list(self.dims).index(d): own for d, own in by_dim.items()} for by_dim in (corners, lengths))
        return View(views.Cut(self.reader, starts, sizes), [dim, *self.dims])

    def astype(self, dtype: np.dtype[Any]) -> View:
        return View(views.cast(self.reader, dtype), self.dims)

    def map(self, function: Callable[[NDArray[Any]], NDArray[Any]], dtype: np.dtype[Any]) -> View:
        """A function of each value by itself, which gives this type."""
        return View(views.Mapped(self.reader, function, dtype), self.dims)

    def unpacked(self, packing: Packing) -> View:
        return View(views.unpacked(self.reader, packing), self.dims)

    def standardized(self, centre: NDArray[Any], spread: NDArray[Any], dtype: np.dtype[Any]) -> View:
        """`(values - centre) / spread`, where those two have as many axes, and broadcast against the values."""
        return View(views.standardized(self.reader, centre, spread, dtype), self.dims)
