"""Reading some rows of joined files, and no more of each file than they need."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, DataError, Fetched, Storage, UnwrittenRows, View, axes
from stages.fetch import unwritten
from stages.fetch.declare import Choices
from stages.fetch.decoded import DecodedFile, opened
from stages.fetch.file import File
from stages.fetch.formats import reader_of
from stages.fetch.grid import Lane, Positions
from stages.fetch.join import Joined
from stages.fetch.rows import Track
from stages.sources.chunked import ChunkedStore
from stages.sources.files import naming
from stages.sources.ranges import CHEAP_GAP
from stages.sources.reader import Reader, Undeclared

_LARGEST_BOX = 1 << 26
_MOST_WARNINGS = 3
_MOST_OPEN = 256


@dataclass(frozen=True)
class Reading:
    joined: Joined
    choices: Choices
    reader: Reader | None
    in_place: bool = False
    warned: Counter[tuple[str, str]] = field(default_factory=Counter)
    _groups: dict[tuple[Any, ...], DecodedFile] = field(default_factory=dict)

    def parts(self, rows: range) -> Iterator[tuple[File, Positions, Positions]]:
        """Every file that these rows depend on, with their places among `rows` and their numbers in the file."""
        for track in self.joined.rows.tracks:
            yield from _held(track, rows)
            yield from _repeated(track, rows)

    def compact_parts(self, rows: range) -> Iterator[tuple[File, Positions | None, Positions | range]]:
        """As `parts`. Where rows follow one another both there and in the file, a range stands for both arrays."""
        for track in self.joined.rows.tracks:
            places = track.stretch(rows)
            yield from ((file, None, own) for file, own in track.files_at(places)) if places else _held(track, rows)
            yield from _repeated(track, rows)

    def read(self, storage: Storage, rows: range) -> dict[str, NDArray[Any]]:
        values = {name: column[rows.start : rows.stop].copy() for name, column in self.joined.known.items()}
        for track, lanes in zip(self.joined.rows.tracks, self.joined.lanes, strict=True):
            if not lanes:
                continue
            slack: dict[str, float] = {}
            for file, places, file_rows in _held(track, rows):
                for lane, block, resolution in self._blocks(storage, file, lanes, file_rows):
                    slack[lane.name] = max(slack.get(lane.name, 0), resolution)
                    model = self.joined.template.variables[lane.name]
                    if len(places) == len(rows) and block.shape[1:] == model.shape[1:] and not lane.part:
                        values[lane.name] = np.require(block, model.dtype, ["C", "W"])
                        continue
                    if lane.name not in values:
                        values[lane.name] = np.empty((len(rows), *model.shape[1:]), model.dtype)
                    values[lane.name][self._target(lane, places)] = block
            for file, places, file_rows in _repeated(track, rows):
                for lane, block, resolution in self._blocks(storage, file, lanes, file_rows):
                    kept = values[lane.name][self._target(lane, places)]
                    same = np.isclose(
                        kept, block, rtol=2.0**-22, atol=(slack[lane.name] + resolution) / 2, equal_nan=True
                    )
                    same = same if block.dtype.kind in "fc" else kept == block
                    if (differing := places[~same.reshape(len(places), -1).all(axis=1)]).size:
                        raise self._conflict(track, file, lane, rows[differing[0]])
        return values

    def view(self, storage: Storage, name: str) -> View | None:
        """What `read` gives of a variable. None where that takes more than picking values and unpacking them."""
        model = self.joined.template.variables[name]
        if (column := self.joined.known.get(name)) is not None:
            return View(Fetched(lambda box: column[box].astype(model.dtype), model.dtype), model.dims)
        pairs = zip(self.joined.rows.tracks, self.joined.lanes, strict=True)
        (track, lane), *others = [(track, lane) for track, lanes in pairs for lane in lanes if lane.name == name]
        if others or lane.part or track.repeats.size:
            return None
        numbers, file_rows = track.locate(track.places)
        edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
        parts = []
        for start, stop in itertools.pairwise(edges):
            file = track.files[numbers[start]]
            if not reader_of(file.header.format, self.reader).in_place:
                return None
            with self._open(storage, file) as decoded:
                if (whole := decoded.view(name)) is None:
                    return None
            part = whole.take(self._steps(file, lane, file_rows[start:stop]))
            parts.append(part.transposed(model.dims).astype(model.dtype))
        return View.concat(parts, np.diff(edges).tolist(), self.joined.rows.axis)

    def _steps(self, file: File, lane: Lane, rows: Positions) -> dict[str, Positions]:
        """By axis, the file's own steps of a lane."""
        places = self.joined.places[file.header.template]
        steps = {dim: at[lane.part[dim]] if dim in lane.part else at for dim, at in places.items()}
        return {**steps, self.joined.rows.axis: rows}

    def _blocks(
        self, storage: Storage, file: File, lanes: Sequence[Lane], rows: Positions
    ) -> list[tuple[Lane, NDArray[Any], float]]:
        """Each lane's values in a file's rows, in the dataset's layout, with the step of their packing."""
        blocks = []
        try:
            with self._open(storage, file) as decoded:
                wanted = [self._steps(file, lane, rows) for lane in lanes]
                together = _read_together(decoded, [lane.name for lane in lanes], wanted)
                for number, (lane, steps) in enumerate(zip(lanes, wanted, strict=True)):
                    tally: Counter[str] = Counter()
                    if number in together:
                        block = decoded.physical(lane.name, together.pop(number), tally)
                    else:
                        block = _gather(decoded, lane.name, steps, tally)
                    stored, dims = decoded.info(lane.name).dims, self.joined.template[lane.name].dims
                    block = block.transpose([stored.index(str(dim)) for dim in dims if dim in stored])
                    block = np.expand_dims(block, tuple(i for i, dim in enumerate(dims) if dim not in stored))
                    blocks.append((lane, block, decoded.resolution(lane.name)))
                    self._warn(file, lane.name, +tally, block.size)
        finally:
            # Otherwise the new values would be cached under the old file's fingerprint.
            if not file.is_unchanged(storage):
                hint = "run again once it is complete; with `immutable: true`, add --force for this stage"
                raise DataError(f"{file.name} has gone or changed since the run was planned", hint=hint, field="url")
        return blocks

    @contextlib.contextmanager
    def _open(self, storage: Storage, file: File) -> Iterator[DecodedFile]:
        """A chunked store stays open for the run: it holds no handle, and its metadata may take many requests."""
        key = file.entry, os.getpid(), storage.disk_cache
        if kept := self._groups.get(key):
            with naming(file.entry):
                yield kept
            return
        reader = reader_of(file.header.format, self.reader)
        with opened(reader, storage, file.entry, self.choices, file.header.axis) as decoded:
            if decoded.contents.store:
                self._watch(file, decoded, decoded.contents.store)
                if self.in_place or len(self._groups) < _MOST_OPEN:
                    self._groups[key] = decoded
            yield decoded

    def _watch(self, file: File, decoded: DecodedFile, store: ChunkedStore) -> None:
        """Make it an error to read a chunk that is not the one that was planned with, or a row that has no chunk."""
        for name, listing in file.listings.items():
            store.group.expect(name, listing)
        if self.in_place:
            everything = range(self.joined.rows.size)
            rows = np.unique(
                np.concatenate([own for other, _, own in self.parts(everything) if other.entry == file.entry])
            )
            arrays = store.with_values(decoded.row_axes(file.header.axis, file.template, file.header.labels))
            UnwrittenRows(store.group, arrays, rows, functools.partial(unwritten.refuse, file))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_groups": {}}

    def _target(self, lane: Lane, rows: Positions) -> tuple[Any, ...]:
        model = self.joined.template.variables[lane.name]
        steps = [lane.part.get(str(dim), np.arange(size)) for dim, size in list(model.sizes.items())[1:]]
        return _index([rows, *steps])

    def _warn(self, file: File, name: str, tally: Counter[str], size: int) -> None:
        for phrase, count in tally.items():
            self.warned[name, phrase] += 1
            if (times := self.warned[name, phrase]) <= _MOST_WARNINGS:
                more = " (further such parts are not reported)" if times == _MOST_WARNINGS else ""
                warnings.warn(f"{file.name}: {count:,} of {size:,} values of '{name}' {phrase}{more}", stacklevel=1)

    def _conflict(self, track: Track, file: File, lane: Lane, row: int) -> Undeclared:
        other, at = track.file_of(row), self.joined.rows.show(row)
        where = f"{file.name} repeats {at}" if other is file else f"{other.name} and {file.name} overlap at {at}"
        axis = file.template[self.joined.rows.axis].attrs.get(axes.FORMER, self.joined.rows.axis)
        dated = [
            name for name in file.header.calendars if name != self.joined.rows.axis and name in other.header.labels
        ]
        for name in dated if other is not file else ():
            if not np.isin(file.header.labels[name], other.header.labels[name]).any() and "ref" not in name:
                hint = f"if '{name}' holds the true dates, add `coords: {{{axis}: {name}}}` on fetch"
                return Undeclared(f"{where}, but their '{name}' differs", hint=f"{hint}; `overlap` would drop a step")
        return Undeclared(
            f"{where}, with different values of {lane.title}",
            hint="on fetch, say which wins with `overlap: last` or `first`; if each file is a run, add `stack: true`",
            fields={"overlap": "last"},
        )


def _held(track: Track, rows: range) -> Iterator[tuple[File, Positions, Positions]]:
    """The files that these rows are taken from."""
    return _by_file(track, np.arange(len(rows)), track.places[rows.start : rows.stop])


def _repeated(track: Track, rows: range) -> Iterator[tuple[File, Positions, Positions]]:
    """The files that hold these rows a second time, and must agree with the first."""
    pairs = track.repeats[(track.repeats[:, 0] >= rows.start) & (track.repeats[:, 0] < rows.stop)]
    return _by_file(track, pairs[:, 0] - rows.start, pairs[:, 1])


def _by_file(track: Track, rows: Positions, places: Positions) -> Iterator[tuple[File, Positions, Positions]]:
    numbers, file_rows = track.locate(places)
    if not len(numbers):
        return
    order = np.argsort(numbers, kind="stable")
    edges = [0, *(np.flatnonzero(np.diff(numbers[order])) + 1).tolist(), len(order)]
    for start, stop in itertools.pairwise(edges):
        yield track.files[numbers[order[start]]], rows[order[start:stop]], file_rows[order[start:stop]]


def _read_together(
    decoded: DecodedFile, names: Sequence[str], wanted: Sequence[Mapping[str, Positions]]
) -> dict[int, NDArray[Any]]:
    """By their place in `names`, the stored numbers of the variables that have views. Of those no more is fetched."""
    views = {
        number: (view.take(steps), [len(steps[str(dim)]) for dim in view.dims])
        for number, (name, steps) in enumerate(zip(names, wanted, strict=True))
        if (view := decoded.stored_view(name))
    }
    return dict(zip(views, View.read_together(list(views.values())), strict=True))


def _gather(decoded: DecodedFile, name: str, wanted: Mapping[str, Positions], tally: Counter[str]) -> NDArray[Any]:
    """Any steps of each axis, read as a few boxes."""
    info = decoded.info(name)
    steps = [wanted[dim] for dim in info.dims]
    groups = [_near(along, axis, info, steps) for axis, along in enumerate(steps)]
    out: NDArray[Any] | None = None
    for places in itertools.product(*groups):
        chosen = [along[place] for along, place in zip(steps, places, strict=True)]
        box = tuple(slice(int(along.min()), int(along.max()) + 1) for along in chosen)
        block = decoded.read(name, box, tally)
        block = block[_index([along - part.start for along, part in zip(chosen, box, strict=True)])]
        if all(len(group) == 1 for group in groups):
            return np.asarray(block)
        out = np.empty([len(along) for along in steps], block.dtype) if out is None else out
        out[_index(places)] = block
    assert out is not None
    return out


def _near(along: Positions, axis: int, info: ArrayInfo, steps: Sequence[Positions]) -> list[Positions]:
    """The places in `along` that are read together, because skipping what lies between them would save little."""
    order = np.argsort(along, kind="stable")
    ascending = along[order]
    if ascending[-1] - ascending[0] < len(along):
        return [np.arange(len(along))]
    if info.chunks:
        apart = np.diff(ascending // info.chunks[axis]) > 1
    else:
        apart = (np.diff(ascending) - 1) * math.prod(info.shape[axis + 1 :]) * info.dtype.itemsize > CHEAP_GAP
    across = math.prod(int(np.ptp(other)) + 1 for other in steps) // (int(np.ptp(along)) + 1) * info.dtype.itemsize
    apart |= np.diff((ascending - ascending[0]) // max(_LARGEST_BOX // across, 1)) > 0
    return [np.sort(group) for group in np.split(order, np.flatnonzero(apart) + 1)]


def _index(steps: Sequence[Positions]) -> tuple[Any, ...]:
    """An index for the product of some steps of each axis; of slices where it can be, which copy nothing."""
    slices = []
    for along in steps:
        stride = int(along[1] - along[0]) if len(along) > 1 else 1
        stop = int(along[-1]) + stride
        even = stride and (np.diff(along) == stride).all()
        slices.append(slice(int(along[0]), stop if stop >= 0 else None, stride) if even else None)
    if slices.count(None) > 1:
        return np.ix_(*steps)
    return tuple(along if part is None else part for along, part in zip(steps, slices, strict=True))
