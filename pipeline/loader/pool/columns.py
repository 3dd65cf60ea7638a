"""One variable's part of the pool: how a piece is laid into a slot, and how samples are gathered from there."""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.transfers import Transfer
from pipeline.core import tables
from pipeline.core.tables import Copy, Run
from pipeline.loader.order.blocks import Blocks
from pipeline.loader.order.samples import Samples
from pipeline.loader.order.schedule import Bundle
from pipeline.loader.variables import Variable

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]


def aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An empty array that starts at a page, so that the core writes whole lines of the processor's cache.

    It has large pages where Linux gives them, since a pool is written all over. numpy's would stop short at both ends.
    """
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(count * dtype.itemsize, 1), mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(shape)


class Column:
    """Its array has the axes (slot, crop, *the variable's).

    Where a band's crops lie side by side, each gets a stretch of memory of its own as it is decoded: short lines are
    five times faster to copy from the processor's cache than they would be later. Otherwise there is one such crop.
    """

    def __init__(self, variable: Variable, blocks: Blocks, count: int, allocate: Allocate = aligned) -> None:
        samples, extents = blocks.samples, blocks.extents
        self._variable, self._samples = variable, samples
        last = samples.crop[-1] if samples.crop else None
        self._apart = (
            last if last and last.dim in variable.sizes and not (blocks.resident or blocks.staggered) else None
        )
        crops = 1
        if self._apart:
            crops, extents[self._apart.dim] = extents[self._apart.dim] // self._apart.size, self._apart.size
        shape = [extents.get(dim, size) for dim, size in variable.sizes.items()]
        self._array = allocate((count, crops, *shape), variable.delivered)
        self._slot_stride, self._crop_stride, *strides = self._array.strides
        self._axes = list(zip(variable.sizes.items(), strides, strict=True))
        self._whole = [[Run(0, size, 1, 0, stride)] for (_, size), stride in self._axes]
        self._segments = blocks.segments if samples.is_windowed(variable) and len(blocks.segments) > 1 else []
        # A slot that is just as wide as a crop holds it from its start, so that the crop is one stretch of memory.
        whole = [axis.dim for axis in samples.crop if not blocks.resident and extents[axis.dim] == axis.size]
        runs = _sample_runs(samples, variable, whole)
        if self._segments:
            runs[samples.window_axis] = [(at, count) for _, count, at in self._segments]
        self._moving = ["" if dim in whole else dim for dim in runs]
        self._shape = _shape_table(self._array, [[(0, 1)], [(0, 1)], *runs.values()])

    def transfer(self, slot: int, box: Mapping[str, slice]) -> Transfer:
        """What makes a slot hold a piece's box."""
        axes, out = self._whole.copy(), slot * self._slot_stride
        for axis, ((dim, size), stride) in enumerate(self._axes):
            if dim in box:  # as the first always is
                axes[axis] = self._runs(dim, box[dim], size, stride, 0 if axis else out)
        return Transfer(axes, self._array)

    def copy(self, bundle: Bundle, out: NDArray[Any]) -> Copy:
        """What gathers a bundle's samples."""
        crop = bundle.within[self._apart.dim] // self._apart.size if self._apart else None
        return Copy(self._array, self._shape, [bundle.slots, crop, *map(bundle.within.get, self._moving)], out)

    def _runs(self, dim: str, wanted: slice, size: int, stride: int, base: int) -> list[Run]:
        first, last = wanted.start, wanted.stop
        if self._apart and dim == self._apart.dim:
            starts = range(first, last, self._apart.size)
            stretches = [(start, self._apart.size, base + i * self._crop_stride) for i, start in enumerate(starts)]
        elif self._segments and dim == self._samples.window_axis:
            more = last - first - self._samples.span
            stretches = [(first + away, count + more, base + at * stride) for away, count, at in self._segments]
        else:
            stretches = [(first, last - first, base)]
        return wrapped(stretches, size, stride)


def wrapped(stretches: Sequence[tuple[int, int, int]], length: int, stride: int) -> list[Run]:
    """The runs of stretches that may pass the end of a periodic axis. Each is a start, a count and a destination."""
    runs = []
    for start, count, out in stretches:
        start %= length
        if start + count <= length:
            runs.append(Run(start, count, 1, out, stride))
        else:
            head = length - start
            runs += Run(start, head, 1, out, stride), Run(0, count - head, 1, out + head * stride, stride)
    return runs


class Held:
    """A static variable or a coordinate, which is held whole, and windowed and cropped as the samples are."""

    def __init__(self, variable: Variable, samples: Samples, values: NDArray[Any]) -> None:
        runs = _sample_runs(samples, variable)
        self._samples, self._moving = samples, list(runs)
        self._array = values[None]
        self._shape = _shape_table(self._array, [[(0, 1)], *runs.values()])

    def copy(self, bundle: Bundle, out: NDArray[Any]) -> Copy:
        samples = self._samples
        places = {samples.window_axis: bundle.offset, samples.axis: bundle.row}
        places |= {axis.dim: np.ascontiguousarray(bundle.origin[:, i]) for i, axis in enumerate(samples.crop)}
        return Copy(self._array, self._shape, [None, *map(places.get, self._moving)], out)


def _shape_table(array: NDArray[Any], runs: Sequence[Sequence[tuple[int, int]]]) -> bytes:
    """`runs` has, for each of its leading axes, the stretches that a sample holds: their distances and lengths."""
    axes = zip(array.shape, map(len, runs), strict=False)
    return tables.table(itertools.chain(*axes, *itertools.chain(*runs)))


def _sample_runs(samples: Samples, variable: Variable, whole: Collection[str] = ()) -> dict[str, list[tuple[int, int]]]:
    """The stretches that a sample holds, along each axis up to the last of which it holds only a part."""
    cut = {samples.axis: [(0, 1)], **{axis.dim: [(0, axis.size)] for axis in samples.crop}}
    if samples.is_windowed(variable):
        cut[samples.window_axis] = [(distance, count) for distance, count, _ in samples.runs]
    dims = list(variable.sizes)
    while dims and (dims[-1] not in cut or dims[-1] in whole):
        dims.pop()
    return {dim: cut.get(dim, [(0, variable.sizes[dim])]) for dim in dims}
