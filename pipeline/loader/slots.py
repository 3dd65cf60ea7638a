"""The pool's memory: equal slots that pieces are decoded into, and batches gathered from."""

from __future__ import annotations

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.mapped import MappedArray, MappedBox
from pipeline.arrays.sharded import Box
from pipeline.loader.blocks import Blocks
from pipeline.loader.samples import Samples
from pipeline.loader.schedule import Step
from pipeline.loader.shuffle import Ints
from pipeline.loader.source import Source, Variable
from pipeline.storage import urls

_SMALLEST_MAPPED_SAMPLE = 1 << 17  # smaller ones are quicker to gather all at once, from a copy
_NARROW_SHARE = 0.1  # of the pool, that narrow variables may add to it
_NARROW_READ_BYTES = 1 << 17
_MOST_MAPS = 256  # each holds a file descriptor


class Slots:
    def __init__(self, source: Source, blocks: Blocks, count: int) -> None:
        self.count, self._local = count, urls.is_local(source.url)
        self._columns: dict[str, _Column] = {}
        rows = blocks.samples.rows
        narrow = count * blocks.slot_bytes * _NARROW_SHARE / len(source.pooled)
        for variable in source.pooled:
            array = source.group.direct(variable.name)
            size = np.prod(blocks.samples.shape_of(variable)) * variable.dtype.itemsize
            mappable = not blocks.resident and self._local and count * len(source.pooled) <= _MOST_MAPS
            plain = (
                len(blocks.segments) == 1 and variable.packing is None and variable.stored_dims == tuple(variable.sizes)
            )
            simple = not variable.sizes.keys() & (
                {blocks.samples.window_axis, *(a.dim for a in blocks.samples.crop)} - {source.axis}
            )
            if simple and not blocks.resident and variable.bytes_of({source.axis: len(rows)}) <= narrow:
                self._columns[variable.name] = _Narrow(source, variable, blocks.samples)
            elif array and array.form.codec == "none" and mappable and plain and size >= _SMALLEST_MAPPED_SAMPLE:
                self._columns[variable.name] = _Mapped(MappedArray(array), variable, blocks.samples, count)
            else:
                self._columns[variable.name] = _Decoded(source, variable, blocks, count)

    def reads(self, slot: int, box: Mapping[str, slice]) -> list[Callable[[], None]]:
        """The tasks that make a slot hold a piece's box. They may run at the same time."""
        if self._local:
            return [partial(self._fill, slot, box)]
        # A request takes long whatever its size, so each gets a task.
        return [task for column in self._columns.values() for task in column.requests(slot, box)]

    def _fill(self, slot: int, box: Mapping[str, slice]) -> None:
        for column in self._columns.values():
            column.fill(slot, box)

    def gather(self, name: str, slots: Ints, step: Step, part: slice, out: NDArray[Any]) -> None:
        """Copy some of a batch's samples of one variable into their places in `out`."""
        self._columns[name].gather(slots, step, part, out)


class _Column(ABC):
    """One variable's part of every slot."""

    @abstractmethod
    def fill(self, slot: int, box: Mapping[str, slice]) -> None: ...

    @abstractmethod
    def gather(self, slots: Ints, step: Step, part: slice, out: NDArray[Any]) -> None: ...

    def requests(self, slot: int, box: Mapping[str, slice]) -> Iterator[Callable[[], None]]:
        """`fill`, as one task for each request that it would make."""
        yield partial(self.fill, slot, box)


class _Decoded(_Column):
    """One variable's slots, as one array."""

    def __init__(self, source: Source, variable: Variable, blocks: Blocks, count: int) -> None:
        self._source, self._variable, self._samples = source, variable, blocks.samples
        samples, extents = blocks.samples, blocks.extents
        self._array = np.empty((count, *(extents.get(dim, n) for dim, n in variable.sizes.items())), variable.dtype)
        self._windowed = samples.window is not None and samples.window_axis in variable.sizes
        self._leading = 3 if self._windowed and samples.inside else 2
        self._steps = self._array.reshape(-1, *self._array.shape[self._leading :])
        self._grid = list(variable.sizes)[self._leading - 1 :]
        self._crop = {axis.dim: axis.size for axis in samples.crop if axis.dim in variable.sizes}
        self._segments = blocks.segments if self._windowed and len(blocks.segments) > 1 else []
        # The runs of a window's frames, by where they lie in a slot.
        self._runs = samples.runs if self._windowed else [(0, 1, 0)]
        if self._segments:
            self._runs = [
                (at, count, place) for (*_, at), (_, count, place) in zip(self._segments, self._runs, strict=True)
            ]
        self._frames = np.concatenate([at + np.arange(count) for at, count, _ in self._runs])

    def fill(self, slot: int, box: Mapping[str, slice]) -> None:
        for stored, out in self._targets(slot, box):
            self._source.read_into(self._variable, stored, out)

    def _targets(self, slot: int, box: Mapping[str, slice]) -> Iterator[tuple[Box, NDArray[Any]]]:
        """Plain boxes of the variable that make up a piece, each with its memory."""
        parts, dim = [(box, self._array[slot])], self._samples.window_axis
        if self._segments:
            first, last = box[dim].start, box[dim].stop - self._samples.span
            parts = [
                (
                    {**box, dim: slice(first + distance, last + distance + count)},
                    self._array[slot, :, at:] if self._samples.inside else self._array[slot, at:],
                )
                for distance, count, at in self._segments
            ]
        for part, memory in parts:
            for stored, placed in _boxes(self._variable, part):
                yield stored, memory[placed]

    def requests(self, slot: int, box: Mapping[str, slice]) -> Iterator[Callable[[], None]]:
        variable = self._variable
        if len(variable.sizes) < 3 or not self._source.group.direct(variable.name):
            yield from super().requests(slot, box)
            return
        dim = variable.stored_dims[-2]  # a shard holds one band of it after another
        axis, band = list(variable.sizes).index(dim), variable.chunks[dim]
        for stored, memory in self._targets(slot, box):
            first, last = stored[axis].start, stored[axis].stop
            for start, stop in itertools.pairwise([first, *range(first - first % band + band, last, band), last]):
                part = (*stored[:axis], slice(start, stop), *stored[axis + 1 :])
                out = memory[(slice(None),) * axis + (slice(start - first, stop - first),)]
                yield partial(self._source.read_into, variable, part, out)

    def gather(self, slots: Ints, step: Step, part: slice, out: NDArray[Any]) -> None:
        samples = self._samples
        place = slots[part] * self._array.shape[1] + step.within[samples.axis][part]
        if self._leading == 3:
            place = place * self._array.shape[2] + step.within[samples.window_axis][part]
        if not self._crop:
            frames = place[:, None] + self._frames if self._windowed else place
            np.take(self._steps, frames, axis=0, out=out[part], mode="clip")  # the default mode would copy twice
            return
        starts = {dim: step.within[dim][part].tolist() for dim in self._crop}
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


class _Narrow(_Column):
    """A variable so small, as labels are, that all its rows are kept once read. That spares a request a piece."""

    def __init__(self, source: Source, variable: Variable, samples: Samples) -> None:
        self._source, self._variable, self._rows = source, variable, samples.rows
        self._frames = samples.frames if samples.window and not samples.inside else None
        self._array = np.empty((len(self._rows), *list(variable.sizes.values())[1:]), variable.dtype)
        chunk = variable.chunks[source.axis]
        self._step = max(_NARROW_READ_BYTES // variable.bytes_of({source.axis: chunk}), 1) * chunk
        self._read: set[int] = set()
        self._locks: dict[int, threading.Lock] = {}

    def fill(self, slot: int, box: Mapping[str, slice]) -> None:
        rows, wanted = self._rows, box[self._source.axis]
        for cell in range(wanted.start // self._step, -(-wanted.stop // self._step)):
            if cell in self._read:
                continue
            with self._locks.setdefault(cell, threading.Lock()):
                if cell not in self._read:
                    start, stop = max(cell * self._step, rows.start), min((cell + 1) * self._step, rows.stop)
                    ((stored, _),) = _boxes(self._variable, {self._source.axis: slice(start, stop)})
                    self._source.read_into(self._variable, stored, self._array[start - rows.start : stop - rows.start])
                    self._read.add(cell)

    def gather(self, slots: Ints, step: Step, part: slice, out: NDArray[Any]) -> None:
        rows = step.row[part] - self._rows.start
        out[part] = self._array[rows if self._frames is None else rows[:, None] + self._frames]


class _Mapped(_Column):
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

    def gather(self, slots: Ints, step: Step, part: slice, out: NDArray[Any]) -> None:
        samples = self._samples
        windowed = samples.window is not None and samples.window_axis in self._variable.sizes
        for i in range(part.start, part.stop):
            mapped, row = self._slots[slots[i]], int(step.row[i])
            assert mapped is not None
            origin = zip(samples.crop, step.origin[i].tolist(), strict=True)
            box = {samples.axis: slice(row, row + 1), **{axis.dim: slice(at, at + axis.size) for axis, at in origin}}
            for distance, count, position in samples.runs if windowed else [(0, 1, 0)]:
                target = out[i, position : position + count] if windowed else out[i]
                if windowed:
                    first = (int(step.offset[i]) if samples.inside else row) + distance
                    box[samples.window_axis] = slice(first, first + count)
                for stored, placed in _boxes(self._variable, box):
                    mapped.read_into(stored, (target if windowed and not samples.inside else target[None])[placed])


def pick(samples: Samples, variable: Variable, values: NDArray[Any], step: Step) -> NDArray[Any]:
    """A batch of a static variable or coordinate, windowed and cropped as the samples are."""
    places = {samples.window_axis: step.offset, samples.axis: step.row}
    origins = {axis.dim: (origin, axis.size) for axis, origin in zip(samples.crop, step.origin.T, strict=True)}
    if not variable.sizes.keys() & {*places, *origins}:
        return np.broadcast_to(values, (len(step.row), *values.shape)).copy()
    keys = []
    for position, (dim, size) in enumerate(variable.sizes.items()):
        if dim in places:
            key = places[dim][:, None] + (samples.frames if dim == samples.window_axis else 0)
        elif dim in origins:
            key = (origins[dim][0][:, None] + np.arange(origins[dim][1])) % size
        else:
            key = np.arange(size)[None]
        keys.append(np.expand_dims(key, [i + 1 for i in range(values.ndim) if i != position]))
    picked: NDArray[Any] = values[tuple(keys)].reshape(len(step.row), *samples.shape_of(variable))
    return picked


def _boxes(variable: Variable, box: Mapping[str, slice]) -> Iterator[tuple[Box, Box]]:
    """A box that may wrap round, as plain ones: each in the array, and within the box."""
    parts = [
        _unwrapped(box[dim].start, box[dim].stop - box[dim].start, size) if dim in box else _unwrapped(0, size, size)
        for dim, size in variable.sizes.items()
    ]
    for pairs in itertools.product(*parts):
        stored, placed = zip(*pairs, strict=True)
        yield stored, placed


def _unwrapped(start: int, length: int, size: int) -> list[tuple[slice, slice]]:
    """A stretch that may run past the end of a circular axis, as pairs of (on the axis, within the stretch)."""
    head = size - start
    if length <= head:
        return [(slice(start, start + length), slice(0, length))]
    return [(slice(start, size), slice(0, head)), (slice(0, length - head), slice(head, length))]
