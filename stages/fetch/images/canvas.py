"""One open image as rows: cut into tiles where it is large, and padded to the shape that all rows share."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, BoxReader, DataError, Fetched, View, axes
from stages.fetch.images.patterns import IMAGE, naming
from stages.sources.chunked import ChunkedStore
from stages.sources.placement import CHANNEL, SIDES
from stages.sources.reader import SAMPLE, UNNAMED, Box, Contents

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Canvas:
    """What all the images of a source decide together."""

    tile: Mapping[str, int]
    """The most that a row holds, along the axes on which images are cut."""
    shape: Mapping[str, int]
    """That of a row."""
    is_padded: bool = False
    in_colour: Collection[str] = ()
    """The variables whose grey and paletted files are read as RGB."""
    float64: Collection[str] = ()


class _StoreOfImage(ChunkedStore):
    def in_group(self, axes: Mapping[str, int]) -> dict[str, int]:
        """Rows lie along no axis of the group's arrays."""
        return dict.fromkeys(super().in_group(axes), -1)


def tiles_of(shape: Mapping[str, int], tile: Mapping[str, int]) -> tuple[dict[str, Ints], dict[str, Ints]]:
    """By axis, the corner and the extent of each tile of an image."""
    along = [itertools.pairwise(_edges(length, tile.get(dim, length))) for dim, length in shape.items()]
    starts, stops = np.array(list(itertools.product(*along)), np.int64).T
    return dict(zip(shape, starts, strict=True)), dict(zip(shape, stops - starts, strict=True))


def _edges(length: int, most: int) -> list[int]:
    """A sliver at the end would be too thin for a crop, so it and the tile before it share their length."""
    edges = [*range(0, length, most), length]
    if len(edges) > 2 and 2 * (length - edges[-2]) < most:
        edges[-2] = (edges[-3] + length + 1) // 2
    return edges


def as_rows(image: Contents, url: str, patterns: Mapping[str, str], canvas: Canvas | None) -> Contents:
    """Before there is a canvas, an image is one row of one cell, so that files of any shape share a template."""
    assert image.placement is not None
    named, sides = naming(url, patterns), image.placement.shape
    if named is None:
        raise DataError("it is an image that no pattern matches", hint="narrow `url`", field="patterns")
    variable = IMAGE if image.store and not patterns else named.variable
    canvas = canvas or Canvas({}, dict.fromkeys(sides, 1))
    if variable in canvas.in_colour and image.in_colour:
        image = image.in_colour()
    corners, lengths = tiles_of(sides, canvas.tile)
    count = len(corners["x"])
    labels = {name: np.full(count, text) for name, text in {SAMPLE: named.sample, **named.labels}.items()}
    arrays = {name: ArrayInfo((SAMPLE,), (count,), values.dtype, {}) for name, values in labels.items()}
    readers: dict[str, BoxReader] = {}
    for origin, info in image.arrays.items():
        if origin == CHANNEL:
            continue
        name = origin or variable
        if name in arrays:
            raise DataError(f"'{name}' would name two things", hint="name the image otherwise", field="patterns")
        sizes = dict(zip(info.dims, info.shape, strict=True))
        view = _view(image, origin, [*sides, CHANNEL] if sizes.get(CHANNEL, 1) > 1 else sides)
        dims = [dim for dim in (axes.TIME, CHANNEL, *SIDES[1:]) if dim in view.dims]
        view = _as_floats(view, name, canvas) if canvas.is_padded else view
        readers[name] = view.transposed(dims).cut(SAMPLE, corners, lengths).reader
        shape = (count, *(canvas.shape.get(dim, sizes[dim]) for dim in dims))
        own = f"{name}_{CHANNEL}"
        names = (SAMPLE, *(own if dim == CHANNEL else dim for dim in dims))
        chunks = info.chunks and (1, *(info.chunks[info.dims.index(dim)] for dim in dims))
        arrays[name] = ArrayInfo(names, shape, view.reader.dtype, info.attrs, chunks)
        if CHANNEL in dims:
            is_named = origin == UNNAMED and CHANNEL in image.arrays
            labels[own] = image.read(CHANNEL, image.arrays[CHANNEL].whole) if is_named else np.arange(sizes[CHANNEL])
            arrays[own] = ArrayInfo((own,), labels[own].shape, labels[own].dtype, {axes.ROLE: "level"})

    def read(name: str, box: Box) -> NDArray[Any]:
        return labels[name][box].copy() if name in labels else readers[name].read(box)

    rows = replace(image, arrays=arrays, read=read)
    if image.store is None:
        return rows
    readers |= {name: Fetched(values.__getitem__, values.dtype) for name, values in labels.items()}
    origins = {origin or variable: path for origin, path in image.store.origins.items()}
    store = _StoreOfImage(image.store.group, readers.__getitem__, origins)
    return replace(rows, store=store, versions=store.versions)


def _view(image: Contents, name: str, kept: Collection[str]) -> View:
    """An array without its other axes, which have one step."""
    info = image.arrays[name]
    if image.store:
        view = View(image.store.reader(name), info.dims)
    else:  # with chunks of one cell, only tiles that touch are read as one box
        read = functools.partial(image.read, name)
        view = View(Fetched(read, info.dtype.newbyteorder("="), [1] * len(info.dims)), info.dims)
    for axis in reversed(range(len(info.dims))):
        view = view if info.dims[axis] in kept else view.at(axis, 0)
    return view


def _as_floats(view: View, name: str, canvas: Canvas) -> View:
    """Padding is NaN, which whole numbers cannot be."""
    stored = view.reader.dtype
    if name in canvas.float64:
        return view.astype(np.dtype(np.float64))
    if stored.kind in "iu" and stored.itemsize > 2:
        return view.map(functools.partial(_exactly, name), np.dtype(np.float32))
    return view.astype(np.result_type(stored, np.float32))


def _exactly(name: str, values: NDArray[Any]) -> NDArray[np.float32]:
    floats = values.astype(np.float32)
    if (inexact := values[floats != values]).size:
        raise DataError(
            f"'{name}' holds {inexact[0]}, which float32 cannot, and images of unequal shape are kept as floats",
            hint=f"add `float64: [{name}]` on fetch",
        )
    return floats
