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
from stages.fetch.grid import Positions, Slab
from stages.fetch.join import Joined
from stages.fetch.rows import FileSequence
from stages.sources.chunked import ChunkedStore
from stages.sources.files import naming
from stages.sources.ranges import CHEAP_GAP, outer_index
from stages.sources.reader import Reader, Undeclared

_LARGEST_BOX = 1 << 26
_MOST_WARNINGS = 3
_MOST_OPEN = 256


@dataclass(frozen=True)
class Reading:
    joined: Joined
    choices: Choices
    reader: Reader | None
    warned: Counter[tuple[str, str]] = field(default_factory=Counter)
    _groups: dict[tuple[Any, ...], DecodedFile] = field(default_factory=dict)

    def parts(self, rows: range) -> Iterator[tuple[File, Positions, Positions]]:
        """Every file that these rows depend on, with their places among `rows` and their numbers in the file."""
        for sequence in self.joined.rows.sequences:
            yield from _held(sequence, rows)
            yield from _repeated(sequence, rows)

    def compact_parts(self, rows: range) -> Iterator[tuple[File, Positions | None, Positions | range]]:
        """As `parts`. Where rows follow one another both there and in the file, a range stands for both arrays."""
        for sequence in self.joined.rows.sequences:
            places = sequence.stretch(rows)
            if places:
                yield from ((file, None, file_rows) for file, file_rows in sequence.files_at(places))
            else:
                yield from _held(sequence, rows)
            yield from _repeated(sequence, rows)

    def read(self, storage: Storage, rows: range) -> dict[str, NDArray[Any]]:
        values = {name: column[rows.start : rows.stop].copy() for name, column in self.joined.known.items()}
        for sequence, slabs in zip(self.joined.rows.sequences, self.joined.slabs, strict=True):
            if not slabs:
                continue
            slack: dict[str, float] = {}
            for file, places, file_rows in _held(sequence, rows):
                for slab, block, resolution in self._blocks(storage, file, slabs, file_rows):
                    slack[slab.name] = max(slack.get(slab.name, 0), resolution)
                    model = self.joined.template.variables[slab.name]
                    if len(places) == len(rows) and block.shape[1:] == model.shape[1:] and not slab.part:
                        values[slab.name] = np.require(block, model.dtype, ["C", "W"])
                        continue
                    if slab.name not in values:
                        values[slab.name] = np.empty((len(rows), *model.shape[1:]), model.dtype)
                    values[slab.name][self._target(slab, places)] = block
            for file, places, file_rows in _repeated(sequence, rows):
                for slab, block, resolution in self._blocks(storage, file, slabs, file_rows):
                    kept = values[slab.name][self._target(slab, places)]
                    same = _agree(kept, block, (slack[slab.name] + resolution) / 2)
                    if (differing := places[~same.reshape(len(places), -1).all(axis=1)]).size:
                        raise self._conflict(sequence, file, slab, rows[differing[0]])
        return values

    def view(self, storage: Storage, name: str) -> View | None:
        """What `read` gives of a variable. None where that takes more than picking values and unpacking them."""
        model = self.joined.template.variables[name]
        if (column := self.joined.known.get(name)) is not None:
            return View(Fetched(lambda box: column[box].astype(model.dtype), model.dtype), model.dims)
        pairs = zip(self.joined.rows.sequences, self.joined.slabs, strict=True)
        found = [(sequence, slab) for sequence, slabs in pairs for slab in slabs if slab.name == name]
        sequence, slab = found[0]
        if len(found) > 1 or slab.part or sequence.repeats.size:
            return None
        numbers, file_rows = sequence.locate(sequence.places)
        edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
        parts = []
        for start, stop in itertools.pairwise(edges):
            file = sequence.files[numbers[start]]
            if not reader_of(file.header.format, self.reader).in_place:
                return None
            with self._open(storage, file) as decoded:
                if (whole := decoded.view(name)) is None:
                    return None
            part = whole.take(self._steps(file, slab, file_rows[start:stop]))
            parts.append(part.transposed(model.dims).astype(model.dtype))
        return View.concat(parts, np.diff(edges).tolist(), self.joined.rows.axis)

    def _steps(self, file: File, slab: Slab, rows: Positions) -> dict[str, Positions]:
        """By axis, the file's own steps of a slab."""
        places = self.joined.places[file.header.template]
        steps = {dim: at[slab.part[dim]] if dim in slab.part else at for dim, at in places.items()}
        return {**steps, self.joined.rows.axis: rows}

    def _blocks(
        self, storage: Storage, file: File, slabs: Sequence[Slab], rows: Positions
    ) -> list[tuple[Slab, NDArray[Any], float]]:
        """Each slab's values in a file's rows, in the dataset's layout, with the step of their packing."""
        blocks = []
        try:
            with self._open(storage, file) as decoded:
                wanted = [self._steps(file, slab, rows) for slab in slabs]
                together = _read_together(decoded, [slab.name for slab in slabs], wanted)
                for number, (slab, steps) in enumerate(zip(slabs, wanted, strict=True)):
                    tally: Counter[str] = Counter()
                    if number in together:
                        block = decoded.physical(slab.name, together.pop(number), tally)
                    else:
                        block = _gather(decoded, slab.name, steps, tally)
                    stored, dims = decoded.info(slab.name).dims, self.joined.template[slab.name].dims
                    block = block.transpose([stored.index(str(dim)) for dim in dims if dim in stored])
                    block = np.expand_dims(block, tuple(i for i, dim in enumerate(dims) if dim not in stored))
                    blocks.append((slab, block, decoded.resolution(slab.name)))
                    self._warn(file, slab.name, +tally, block.size)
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
                if self.choices.in_place or len(self._groups) < _MOST_OPEN:
                    self._groups[key] = decoded
            yield decoded

    def _watch(self, file: File, decoded: DecodedFile, store: ChunkedStore) -> None:
        """Make it an error to read a chunk that is not the one that was planned with, or a row that has no chunk."""
        for name, listing in file.listings.items():
            store.group.expect(name, listing)
        if self.choices.in_place:
            parts = self.parts(range(self.joined.rows.size))
            rows = np.unique(np.concatenate([file_rows for other, _, file_rows in parts if other.entry == file.entry]))
            arrays = store.with_values(decoded.row_axes(file.header.axis, file.template, file.header.labels))
            UnwrittenRows(store.group, arrays, rows, functools.partial(unwritten.refuse, file))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_groups": {}}

    def _target(self, slab: Slab, rows: Positions) -> tuple[Any, ...]:
        model = self.joined.template.variables[slab.name]
        steps = [slab.part.get(str(dim), np.arange(size)) for dim, size in list(model.sizes.items())[1:]]
        return outer_index([rows, *steps])

    def _warn(self, file: File, name: str, tally: Counter[str], size: int) -> None:
        for phrase, count in tally.items():
            self.warned[name, phrase] += 1
            if (times := self.warned[name, phrase]) <= _MOST_WARNINGS:
                more = " (further such parts are not reported)" if times == _MOST_WARNINGS else ""
                warnings.warn(f"{file.name}: {count:,} of {size:,} values of '{name}' {phrase}{more}", stacklevel=1)

    def _conflict(self, sequence: FileSequence, file: File, slab: Slab, row: int) -> Undeclared:
        other, at = sequence.file_of(row), self.joined.rows.show(row)
        where = f"{file.name} repeats {at}" if other is file else f"{other.name} and {file.name} overlap at {at}"
        axis = file.template[self.joined.rows.axis].attrs.get(axes.FORMER, self.joined.rows.axis)
        dated = [
            name for name in file.header.calendars if name != self.joined.rows.axis and name in other.header.labels
        ]
        for name in dated:
            shares_dates = other is file or np.isin(file.header.labels[name], other.header.labels[name]).any()
            if not shares_dates and "ref" not in name:
                hint = f"if '{name}' holds the true dates, add `coords: {{{axis}: {name}}}` on fetch"
                return Undeclared(f"{where}, but their '{name}' differs", hint=f"{hint}; `overlap` would drop a step")
        return Undeclared(
            f"{where}, with different values of {slab.title}",
            hint="on fetch, say which wins with `overlap: last` or `first`; if each file is a run, add `stack: true`",
            fields={"overlap": "last"},
        )


def _agree(kept: NDArray[Any], again: NDArray[Any], slack: float) -> NDArray[np.bool_]:
    """Floats may differ by `slack`, as each file packs them by a scale of its own."""
    if again.dtype.kind in "fc":
        return np.asarray(np.isclose(kept, again, rtol=2.0**-22, atol=slack, equal_nan=True))
    return np.asarray(kept == again)


def _held(sequence: FileSequence, rows: range) -> Iterator[tuple[File, Positions, Positions]]:
    """The files that these rows are taken from."""
    return _by_file(sequence, np.arange(len(rows)), sequence.places[rows.start : rows.stop])


def _repeated(sequence: FileSequence, rows: range) -> Iterator[tuple[File, Positions, Positions]]:
    """The files that hold these rows a second time, and must agree with the first."""
    pairs = sequence.repeats[(sequence.repeats[:, 0] >= rows.start) & (sequence.repeats[:, 0] < rows.stop)]
    return _by_file(sequence, pairs[:, 0] - rows.start, pairs[:, 1])


def _by_file(sequence: FileSequence, rows: Positions, places: Positions) -> Iterator[tuple[File, Positions, Positions]]:
    numbers, file_rows = sequence.locate(places)
    if not len(numbers):
        return
    order = np.argsort(numbers, kind="stable")
    edges = [0, *(np.flatnonzero(np.diff(numbers[order])) + 1).tolist(), len(order)]
    for start, stop in itertools.pairwise(edges):
        yield sequence.files[numbers[order[start]]], rows[order[start:stop]], file_rows[order[start:stop]]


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
        block = block[outer_index([along - part.start for along, part in zip(chosen, box, strict=True)])]
        if all(len(group) == 1 for group in groups):
            return np.asarray(block)
        out = np.empty([len(along) for along in steps], block.dtype) if out is None else out
        out[outer_index(places)] = block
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
