"""The ways that one variable is kept in the pool's slots."""

from __future__ import annotations

import functools
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.boxes import Box, BoxReader, Ints, Wait, at_once
from pipeline.loader.order.blocks import Blocks
from pipeline.loader.order.samples import Samples
from pipeline.loader.order.schedule import Bundle
from pipeline.loader.variables import Variable
from pipeline.zarr.mapped import MappedArray, MappedBox
from pipeline.zarr.sharded import ShardedArray
from pipeline.zarr.tiles import stretches

_NARROW_READ_BYTES = 1 << 17
_REQUEST_BYTES = 1 << 24  # more is quicker over several connections
_Pairs = list[tuple[slice, slice]]
Read = Callable[[Wait], None]
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]


class Column(ABC):
    """One variable's part of every slot."""

    @abstractmethod
    def fill(self, slot: int, box: Mapping[str, slice]) -> None: ...

    @abstractmethod
    def gather(self, slots: Ints, bundle: Bundle, part: slice, out: NDArray[Any]) -> None: ...

    def requests(self, slot: int, box: Mapping[str, slice]) -> Iterator[Read]:
        """`fill`, as one `Read` for each request that it would make."""

        def read(wait: Wait) -> None:
            wait()
            self.fill(slot, box)

        yield read


class Decoded(Column):
    """One variable's slots, as one array."""

    def __init__(
        self, reader: BoxReader, variable: Variable, blocks: Blocks, count: int, allocate: Allocate = np.empty
    ) -> None:
        self._reader, self._variable, self._samples = reader, variable, blocks.samples
        samples, extents = blocks.samples, self._extents(blocks)
        self._array = allocate((count, *(extents.get(dim, n) for dim, n in variable.sizes.items())), variable.dtype)
        self._windowed = samples.is_windowed(variable)
        self._leading = 3 if self._windowed and samples.inside else 2
        self._steps = self._array.reshape(-1, *self._array.shape[self._leading :])
        self._grid = list(variable.sizes)[self._leading - 1 :]
        # A slot holds more than one crop where it keeps the whole grid, or a band whose columns overlap.
        cut_when_gathered = samples.crop if blocks.resident or blocks.staggered else ()
        self._crop = {axis.dim: axis.size for axis in cut_when_gathered if axis.dim in self._grid}
        self._segments = blocks.segments if self._windowed and len(blocks.segments) > 1 else []
        # The runs of a window's frames, by where they lie in a slot.
        self._runs = samples.runs if self._windowed else [(0, 1, 0)]
        if self._segments:
            self._runs = [
                (at, count, place) for (*_, at), (_, count, place) in zip(self._segments, self._runs, strict=True)
            ]
        self._frames = np.concatenate([at + np.arange(count) for at, count, _ in self._runs])
        band = variable.stored.dims[-2] if len(variable.sizes) > 2 else None
        self._band = None if band == samples.axis else band

    def _extents(self, blocks: Blocks) -> Mapping[str, int]:
        return blocks.extents

    def fill(self, slot: int, box: Mapping[str, slice]) -> None:
        for stored, out in self._targets(slot, box):
            self._reader.read_into(stored, out)

    def requests(self, slot: int, box: Mapping[str, slice]) -> Iterator[Read]:
        for stored, memory in self._targets(slot, box):
            for part, placed in self._ranges(stored):
                yield functools.partial(self._reader.read_into, part, memory[placed])

    def _targets(self, slot: int, box: Mapping[str, slice]) -> Iterator[tuple[Box, NDArray[Any]]]:
        """Plain boxes of the variable that make up a piece, each with its memory."""
        for part, within in self._stretches(box):
            for stored, placed in _boxes(self._variable, part):
                yield stored, self._array[slot][within][placed]

    def _stretches(self, box: Mapping[str, slice]) -> list[tuple[Mapping[str, slice], Box]]:
        """A piece's stretches of time, each with where it starts in a slot."""
        if not self._segments:
            return [(box, ())]
        dim, before = self._samples.window_axis, (slice(None),) * self._samples.inside
        first, last = box[dim].start, box[dim].stop - self._samples.span
        return [
            ({**box, dim: slice(first + distance, last + distance + count)}, (*before, slice(at, None)))
            for distance, count, at in self._segments
        ]

    def _ranges(self, stored: Box) -> Iterator[tuple[Box, Box]]:
        """The parts of a box that are one range of bytes each, with their places in the box."""
        variable, array = self._variable, self._reader
        if not isinstance(array, ShardedArray):
            yield stored, ()
            return
        # A shard holds one chunk of rows after another, and each of those one band after another.
        extents = {dim: part.stop - part.start for dim, part in zip(variable.sizes, stored, strict=True)}
        rows = array.form.chunk[0]
        size = variable.bytes_of({**extents, self._samples.axis: rows})
        whole = all(variable.sizes[dim] in (extents[dim], variable.chunks[dim]) for dim in list(extents)[1:])
        if whole:
            rows *= max(_REQUEST_BYTES // size, 1)
        for part, placed in _cut(stored[0], array.form.shard[0], rows):
            if self._band is None or size <= _REQUEST_BYTES:
                yield (part, *stored[1:]), (placed,)
                continue
            axis, step = list(variable.sizes).index(self._band), variable.chunks[self._band]
            step *= max(extents[self._band] * _REQUEST_BYTES // size // step, 1)
            for band, within in _cut(stored[axis], step):
                yield (part, *stored[1:axis], band, *stored[axis + 1 :]), (placed, *(slice(None),) * (axis - 1), within)

    def gather(self, slots: Ints, bundle: Bundle, part: slice, out: NDArray[Any]) -> None:
        samples = self._samples
        place = slots[part] * self._array.shape[1] + bundle.within[samples.axis][part]
        if self._leading == 3:
            place = place * self._array.shape[2] + bundle.within[samples.window_axis][part]
        if not self._crop:
            frames = place[:, None] + self._frames if self._windowed else place
            np.take(self._steps, frames, axis=0, out=out[part], mode="clip")  # the default mode would copy twice
            return
        starts = {dim: bundle.within[dim][part].tolist() for dim in self._crop}
        whole = [(slice(None), slice(None))]
        for i, (first, sample) in enumerate(zip(place.tolist(), out[part], strict=True)):
            target = sample if self._windowed else sample[None]
            parts = [
                _unwrapped(starts[dim][i], self._crop[dim], size) if dim in starts else whole
                for dim, size in zip(self._grid, self._steps.shape[1:], strict=True)
            ]
            for distance, count, position in self._runs:
                frames, into = (
                    self._steps[first + distance : first + distance + count],
                    target[position : position + count],
                )
                for pairs in itertools.product(whole, *parts):
                    stored, placed = zip(*pairs, strict=True)
                    into[placed] = frames[stored]


class Cropped(Decoded):
    """A band is cut into its crops as it is decoded, and each is kept in one stretch of memory.

    Copying short lines is five times faster from the processor's cache than it would be later, from the pool.
    """

    def __init__(self, reader: BoxReader, variable: Variable, blocks: Blocks, count: int) -> None:
        self._last = blocks.samples.crop[-1]
        self._columns = blocks.extents[self._last.dim] // self._last.size
        super().__init__(reader, variable, blocks, count * self._columns)
        self._axis = list(variable.sizes).index(self._last.dim)
        self._band = None if self._band == self._last.dim else self._band

    def _extents(self, blocks: Blocks) -> Mapping[str, int]:
        return {**blocks.extents, self._last.dim: self._last.size}

    def fill(self, slot: int, box: Mapping[str, slice]) -> None:
        for stored, memory, wanted in self._reads(slot, box):
            self._read(stored, memory, wanted)

    def requests(self, slot: int, box: Mapping[str, slice]) -> Iterator[Read]:
        for stored, memory, wanted in self._reads(slot, box):
            for band, placed in self._ranges(stored):
                yield functools.partial(self._read, band, memory[self._beside(placed)], wanted)

    def gather(self, slots: Ints, bundle: Bundle, part: slice, out: NDArray[Any]) -> None:
        super().gather(slots * self._columns + bundle.within[self._last.dim] // self._last.size, bundle, part, out)

    def _reads(self, slot: int, box: Mapping[str, slice]) -> Iterator[tuple[Box, NDArray[Any], _Pairs]]:
        """Plain boxes, each with its memory, in which the cropped axis is two: the crop, and the point within it."""
        dim, length = self._last.dim, self._last.length
        memory = np.moveaxis(self._array[slot * self._columns : (slot + 1) * self._columns], 0, self._axis)
        pairs = _unwrapped(box[dim].start, box[dim].stop - box[dim].start, length)
        reads = [(pair[0], [pair]) for pair in pairs]
        if pairs[1:] and pairs[0][0].start - pairs[1][0].stop < self._variable.chunks[dim]:
            reads = [(slice(0, length), pairs)]  # both ends may lie in one chunk, which is decoded once
        for read, wanted in reads:
            for stretch, within in self._stretches({**box, dim: read}):
                for stored, placed in _boxes(self._variable, stretch):
                    yield stored, memory[within][self._beside(placed)], wanted

    def _beside(self, placed: Box) -> Box:
        return (*placed[: self._axis], slice(None), slice(None), *placed[self._axis + 1 :])

    def _read(self, stored: Box, memory: NDArray[Any], wanted: _Pairs, wait: Wait = at_once) -> None:
        axis, before = self._axis, (slice(None),) * self._axis

        @functools.cache
        def copies(first: int, last: int) -> list[tuple[Box, Box]]:
            """For a part with these points of the cropped axis: what to take from it, and where that goes."""
            found = []
            for on_axis, in_band in wanted:
                start, stop, shift = max(on_axis.start, first), min(on_axis.stop, last), in_band.start - on_axis.start
                for crops, points, part in stretches(start + shift, stop + shift, self._last.size):
                    taken = slice(start - first + part.start, start - first + part.stop)
                    found.append(((*before, taken), (*before, crops, points)))
            return found

        def take(placed: Box, values: NDArray[Any]) -> None:
            wait()
            into, origin = memory[self._beside(placed)], stored[axis].start
            for taken, place in copies(origin + placed[axis].start, origin + placed[axis].stop):
                target = into[place]
                target[...] = values[taken].reshape(target.shape)

        self._reader.read_parts(stored, take)


class Narrow(Column):
    """A variable so small, as labels are, that all its rows are kept once read. That spares a request a piece."""

    def __init__(self, reader: BoxReader, variable: Variable, samples: Samples) -> None:
        self._reader, self._variable, self._rows, self._axis = reader, variable, samples.rows, samples.axis
        self._frames = samples.frames if samples.sampling.frames and not samples.inside else None
        self._array = np.empty((len(self._rows), *list(variable.sizes.values())[1:]), variable.dtype)
        chunk = variable.chunks[samples.axis]
        self._step = max(_NARROW_READ_BYTES // variable.bytes_of({samples.axis: chunk}), 1) * chunk
        self._read: set[int] = set()
        self._locks: dict[int, threading.Lock] = {}

    def fill(self, slot: int, box: Mapping[str, slice]) -> None:
        rows, wanted = self._rows, box[self._axis]
        for cell in range(wanted.start // self._step, -(-wanted.stop // self._step)):
            if cell in self._read:
                continue
            with self._locks.setdefault(cell, threading.Lock()):
                if cell not in self._read:
                    start, stop = max(cell * self._step, rows.start), min((cell + 1) * self._step, rows.stop)
                    ((stored, _),) = _boxes(self._variable, {self._axis: slice(start, stop)})
                    self._reader.read_into(stored, self._array[start - rows.start : stop - rows.start])
                    self._read.add(cell)

    def requests(self, slot: int, box: Mapping[str, slice]) -> Iterator[Read]:
        yield lambda _: self.fill(slot, box)  # its memory is in no slot

    def gather(self, slots: Ints, bundle: Bundle, part: slice, out: NDArray[Any]) -> None:
        rows = bundle.row[part] - self._rows.start
        out[part] = self._array[rows if self._frames is None else rows[:, None] + self._frames]


class Mapped(Column):
    """One uncompressed variable's slots, each a mapping of its shards."""

    def __init__(self, array: MappedArray, variable: Variable, samples: Samples, count: int) -> None:
        self._array, self._variable, self._samples = array, variable, samples
        self._slots: list[MappedBox | None] = [None] * count

    def fill(self, slot: int, box: Mapping[str, slice]) -> None:
        self._slots[slot] = None
        sizes = self._variable.sizes
        # A band that wraps round is mapped whole.
        parts = (box[dim] if dim in box and box[dim].stop <= size else slice(0, size) for dim, size in sizes.items())
        self._slots[slot] = self._array.map(tuple(parts))

    def gather(self, slots: Ints, bundle: Bundle, part: slice, out: NDArray[Any]) -> None:
        samples = self._samples
        windowed = samples.is_windowed(self._variable)
        for i in range(part.start, part.stop):
            mapped, row = self._slots[slots[i]], int(bundle.row[i])
            assert mapped is not None
            origin = zip(samples.crop, bundle.origin[i].tolist(), strict=True)
            box = {samples.axis: slice(row, row + 1), **{axis.dim: slice(at, at + axis.size) for axis, at in origin}}
            for distance, count, position in samples.runs if windowed else [(0, 1, 0)]:
                target = out[i, position : position + count] if windowed else out[i]
                if windowed:
                    first = (int(bundle.offset[i]) if samples.inside else row) + distance
                    box[samples.window_axis] = slice(first, first + count)
                for stored, placed in _boxes(self._variable, box):
                    mapped.read_into(stored, (target if windowed and not samples.inside else target[None])[placed])


def _boxes(variable: Variable, box: Mapping[str, slice]) -> Iterator[tuple[Box, Box]]:
    """A box that may wrap round, as plain ones: each in the array, and within the box."""
    parts = [
        _unwrapped(box[dim].start, box[dim].stop - box[dim].start, size) if dim in box else _unwrapped(0, size, size)
        for dim, size in variable.sizes.items()
    ]
    for pairs in itertools.product(*parts):
        stored, placed = zip(*pairs, strict=True)
        yield stored, placed


def _unwrapped(start: int, length: int, size: int) -> _Pairs:
    """A stretch that may run past the end of a circular axis, as pairs of (on the axis, within the stretch)."""
    head = size - start
    if length <= head:
        return [(slice(start, start + length), slice(0, length))]
    return [(slice(start, size), slice(0, head)), (slice(0, length - head), slice(head, length))]


def _cut(stretch: slice, step: int, longest: int | None = None) -> Iterator[tuple[slice, slice]]:
    """A stretch cut at every multiple of `step`, as pairs of (on the axis, within the stretch).

    Parts of more than `longest` are cut at its multiples too.
    """
    first, last = stretch.start, stretch.stop
    for start, stop in itertools.pairwise([first, *range(first - first % step + step, last, step), last]):
        parts = _cut(slice(start, stop), longest) if longest and stop - start > longest else [(slice(start, stop), 0)]
        for part, _ in parts:
            yield part, slice(part.start - first, part.stop - first)
