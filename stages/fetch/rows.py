"""Joining files along the sample axis: by coordinate where it orders rows, else one after another."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import DataError, axes, same_unit, times, urls
from stages.coordinates.matching import comparable, show
from stages.fetch.decoded import INDEPENDENT_AXES
from stages.fetch.file import File
from stages.fetch.grid import Positions, disagree
from stages.sources.files import SPLIT_ORDER, splits_by_name, stem
from stages.sources.reader import Undeclared

Overlap = Literal["refuse", "first", "last"]


def positions(count: int) -> Positions:
    """The numbers from 0, in half the memory where they fit."""
    return np.arange(count, dtype=np.int32 if count < 2**30 else np.int64)


@dataclass(frozen=True)
class FileSequence:
    """Files whose rows follow one another. A *place* counts through all their rows."""

    variable: str
    """One that they hold, for messages."""
    files: Sequence[File]
    starts: Positions
    places: Positions
    """Of each row of the dataset; -1 where the files do not have it."""
    repeats: Positions
    """Pairs of a row and another place, which must hold the same values."""

    @classmethod
    def of(cls, variable: str, files: Sequence[File]) -> FileSequence:
        starts = np.cumsum([0, *(file.header.rows for file in files)])
        return cls(variable, files, starts, positions(starts[-1]), np.empty((0, 2), np.int64))

    def locate(self, places: Positions) -> tuple[Positions, Positions]:
        """The number of the file at each place, and the row in it."""
        numbers = np.searchsorted(self.starts, places, side="right") - 1
        return numbers, places - self.starts[numbers]

    def stretch(self, rows: range) -> range | None:
        """The places of some rows, if they follow one another, as they mostly do."""
        places = self.places[rows.start : rows.stop]
        if not len(places) or places[0] < 0 or places[-1] - places[0] != len(places) - 1:
            return None
        return range(int(places[0]), int(places[-1]) + 1) if (places[1:] > places[:-1]).all() else None

    def files_at(self, places: range) -> Iterator[tuple[File, range]]:
        """The files that hold some places, each with its own numbers for those rows."""
        first, last = self.locate(np.array([places[0], places[-1]]))[0].tolist()
        for file, start in zip(self.files[first : last + 1], self.starts[first : last + 1].tolist(), strict=True):
            if own := range(max(places.start - start, 0), min(places.stop - start, file.header.rows)):
                yield file, own

    def used_files(self) -> list[File]:
        if places := self.stretch(range(len(self.places))):
            return [file for file, _ in self.files_at(places)]
        return [self.files[number] for number in np.unique(self.locate(self.places)[0])]

    def file_of(self, row: int) -> File:
        return self.files[int(self.locate(self.places[[row]])[0][0])]

    def take(self, rows: Positions) -> FileSequence:
        if not self.repeats.size:
            return replace(self, places=self.places[rows])
        moved = np.full(len(self.places), -1)
        moved[rows] = np.arange(len(rows))
        repeats = np.stack([moved[self.repeats[:, 0]], self.repeats[:, 1]], axis=1)
        return replace(self, places=self.places[rows], repeats=repeats[repeats[:, 0] >= 0])

    def column(self, parts: Sequence[NDArray[Any] | None]) -> NDArray[Any] | None:
        """A value for each row of the dataset, from each file's values; None unless all have them."""
        given = [part for part in parts if part is not None]
        if len(given) < len(parts) or (self.places < 0).any():
            return None
        if any(part.dtype.kind in "UO" for part in given):
            given = [part if part.dtype.kind in "UO" else part.astype(str) for part in given]
        whole = _joined(given)
        return whole if self.stretch(range(len(self.places))) == range(len(whole)) else whole[self.places]


@dataclass(frozen=True)
class JoinedRows:
    axis: str
    sequences: Sequence[FileSequence]
    labels: dict[str, xr.Variable]

    @property
    def size(self) -> int:
        return len(self.sequences[0].places)

    def take(self, rows: Positions) -> JoinedRows:
        labels = {name: label[rows] for name, label in self.labels.items()}
        return JoinedRows(self.axis, [sequence.take(rows) for sequence in self.sequences], labels)

    def file_of(self, row: int) -> File:
        """The first that holds any variable of a row."""
        return next(sequence for sequence in self.sequences if sequence.places[row] >= 0).file_of(row)

    def show(self, row: int) -> str:
        return show(self.labels[self.axis].values[row]) if self.axis in self.labels else f"row {row}"


def in_order(files: Sequence[File], axis: str) -> list[File]:
    """Files in the order of their rows, each with the split that `url` or its name gives it."""
    if not any(file.split for file in files):
        splits = splits_by_name([file.entry.url for file in files])
        files = [replace(file, split=split) for file, split in zip(files, splits, strict=True)] if splits[0] else files
        files = sorted(files, key=lambda file: SPLIT_ORDER.index(file.split or "train"))
    if axis in INDEPENDENT_AXES:
        return list(files)
    first = files[0]
    for file in files:
        a, b = first.header, file.header
        if (axis in a.labels) != (axis in b.labels) or a.calendars.get(axis) != b.calendars.get(axis):
            calendars = [h.calendars.get(axis, "undated" if axis in h.labels else "absent") for h in (a, b)]
            hint = f"fetch them in separate stages; if one is mislabelled, add `attrs: {{{axis}: {{calendar: ...}}}}`"
            raise disagree(first, file, f"the calendar of '{axis}'", calendars, hint)
    if axis not in first.header.labels:
        return list(files)
    for file in {file.header.template: file for file in files}.values():
        both = [str(one.template.variables[axis].attrs.get("units", "")) for one in (first, file)]
        if all(both) and not same_unit(*both):
            raise disagree(first, file, f"the unit of '{axis}'", both, "fetch them in separate stages")
    if first.header.labels[axis].dtype.kind not in "iuf":
        return list(files)
    return sorted(files, key=lambda file: file.header.labels[axis].max())


def join_rows(sequences: Sequence[FileSequence], axis: str, overlap: Overlap, allow_gaps: bool) -> JoinedRows:
    first = sequences[0].files[0]
    numbered = axis in first.header.labels and first.header.labels[axis].dtype.kind in "iuf"
    has_several_files = any(len(sequence.files) > 1 for sequence in sequences)
    labels = {}
    if numbered and axis not in INDEPENDENT_AXES and (axis == axes.TIME or has_several_files):
        sequences, steps = _by_coordinate(sequences, axis, overlap, allow_gaps)
        labels[axis] = _label(first, axis, steps)
    else:
        sequences = _by_key(sequences, axis)
    for sequence in sorted(sequences, key=_widest_first):
        file = sequence.files[0]
        for name in [name for name in file.header.labels if name not in labels]:
            alike = all(other.header.calendars.get(name) == file.header.calendars.get(name) for other in sequence.files)
            parts = [other.header.labels.get(name) for other in sequence.files]
            if alike and (values := sequence.column(parts)) is not None:
                labels[name] = _label(file, name, values)
    joined = JoinedRows(axis, sequences, labels)
    named = [(sequence, splits) for sequence in sequences if (splits := _splits(sequence)) is not None]
    for sequence, splits in named:
        if (rows := np.flatnonzero(splits != named[0][1])).size:
            a, b = named[0][0].file_of(rows[0]), sequence.file_of(rows[0])
            raise disagree(a, b, f"the split of {joined.show(rows[0])}", (a.split, b.split), "check their lengths")
        labels[axes.SPLIT] = xr.Variable(joined.axis, splits)
    return joined


def check_complete(joined: JoinedRows) -> None:
    """Every variable must have every row: an outer join would make up missing values."""
    for sequence in joined.sequences:
        if (absent := np.flatnonzero(sequence.places < 0)).size:
            row = int(absent[0])
            holder = joined.file_of(row)
            hint = "add the missing files, list `variables` that every step has, or `select` the steps that all share"
            if sequence.starts[-1] == 1:
                hint = f"if it never changes, add `static: [{sequence.variable}]` on fetch"
            raise DataError(
                f"{sequence.variable} is present in {sequence.files[0].name}, but absent in {holder.name}, "
                f"and no other file has it at {joined.show(row)} ({absent.size} steps in all)",
                hint=hint,
                field="url",
            )


def check_gaps(joined: JoinedRows, rows: range) -> None:
    """Refuse a missing step of time among some consecutive rows."""
    if joined.axis != axes.TIME or axes.TIME not in joined.labels:
        return
    labels = joined.labels[axes.TIME].values
    if labels.dtype.kind == "M" and (len(rows) < 2 or not np.ptp(np.diff(labels[rows.start : rows.stop]))):
        return  # the usual case, which is told with less memory
    steps, calendar = comparable(labels)
    if steps.dtype.kind not in "iuf":
        return
    own = steps[rows.start : rows.stop]
    step = times.usual_step(own)
    if (gaps := np.flatnonzero(np.diff(own) >= 1.5 * step)).size:
        row = rows[gaps[0]]
        before, after = joined.file_of(row).name, joined.file_of(row + 1).name
        expected = times.format_tick(steps[row] + int(step), calendar) if calendar else steps[row] + step
        raise Undeclared(
            f"there is no step at {expected}: {joined.show(row)} in {before} is followed by "
            f"{joined.show(row + 1)} in {after}" + (f", and {len(gaps) - 1} more gaps" if gaps.size > 1 else ""),
            hint="add the missing data, or `gaps: allow` on fetch; no window will span a gap",
            fields={"gaps": "allow"},
        )
    if (short := times.short_steps(own)).size:
        row = rows[short[0]]
        name = joined.file_of(row + 1).name
        warnings.warn(
            f"{name}: the steps of time are uneven: {joined.show(row)} is followed too soon by {joined.show(row + 1)}"
            f" ({short.size} such steps); `select` around a repeated one, or accept them with `gaps: allow` on fetch",
            stacklevel=1,
        )


def _joined(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """In the machine's byte order. A single part is not copied for nothing."""
    return np.concatenate(parts) if parts[1:] or not parts[0].dtype.isnative else parts[0]


def _splits(sequence: FileSequence) -> NDArray[Any] | None:
    """That of each row; None unless all the files are in one."""
    return sequence.column([np.full(file.header.rows, file.split) if file.split else None for file in sequence.files])


def _label(file: File, name: str, values: NDArray[Any]) -> xr.Variable:
    calendar = file.header.calendars.get(name)
    dates = times.from_ticks(values, calendar) if calendar else values
    return xr.Variable(file.header.axis, dates, file.template.variables[name].attrs)


def _widest_first(sequence: FileSequence) -> int:
    return -max(array.ndim for array in sequence.files[0].template.data_vars.values())


def _by_coordinate(
    sequences: Sequence[FileSequence], axis: str, overlap: Overlap, allow_gaps: bool
) -> tuple[list[FileSequence], NDArray[Any]]:
    parts = [[file.header.labels[axis] for file in sequence.files] for sequence in sequences]
    # One time in float32 and in float64 is one step.
    narrow = any(part.dtype == np.float32 for own in parts for part in own)
    keys: list[NDArray[Any]] = [np.concatenate(own, dtype=np.float32) if narrow else _joined(own) for own in parts]
    if axis == axes.TIME and axis in sequences[0].files[0].header.calendars:  # a file of one step cannot tell alone
        keys = [times.tidied(key) for key in keys]
    known = [(key == key) & (key != times.MISSING) for key in keys]
    for sequence, mask in zip(sequences, known, strict=True):
        if (unknown := np.flatnonzero(~mask)).size:
            message = f"{unknown.size} steps have no '{axis}', first in {sequence.file_of(unknown[0]).name}"
            if not allow_gaps:
                raise Undeclared(message, hint="add `gaps: allow` on fetch to leave them out", fields={"gaps": "allow"})
            warnings.warn(f"{message}; they are left out", stacklevel=1)
    is_in_order = known[0].all() and (keys[0][1:] > keys[0][:-1]).all()
    if is_in_order and all(key.dtype == keys[0].dtype and np.array_equal(key, keys[0]) for key in keys[1:]):
        return list(sequences), keys[0]
    steps = np.unique(np.concatenate([key[mask] for key, mask in zip(keys, known, strict=True)]))
    joined = []
    for sequence, key, mask in zip(sequences, keys, known, strict=True):
        own = np.flatnonzero(mask)[:: -1 if overlap == "last" else 1]
        rows = np.searchsorted(steps, key[own])
        places = np.full(len(steps), -1)
        taken, winners = np.unique(rows, return_index=True)
        places[taken] = own[winners]
        again = (places[rows] != own) & (overlap == "refuse")
        joined.append(replace(sequence, places=places, repeats=np.stack([rows[again], own[again]], axis=1)))
    return joined, steps


def _by_key(sequences: Sequence[FileSequence], axis: str) -> list[FileSequence]:
    """Line up files of different variables: by the samples' names where both have them, else by position."""
    base = min(sequences, key=_widest_first)
    ours = _keys(base, axis) if sequences[1:] else None
    joined = []
    for sequence in sequences:
        theirs = ours if sequence is base else _keys(sequence, axis)
        if ours is not None and theirs is not None:
            joined.append(sequence if ours == theirs else _match(base, ours, sequence, theirs))
            continue
        _check_lengths(base, sequence)
        named = base if ours else sequence
        keys = ours or theirs
        are_words = keys and named.files[0].header.labels[axis].dtype.kind in "UO"
        if keys and are_words and keys != sorted(keys, key=urls.natural_key):
            numbers = [str(row) for row in range(len(keys))]
            if theirs is None or set(keys) != set(numbers):
                raise DataError(
                    f"{named.files[0].name} names its samples, in no order, and the other files do not",
                    hint="if their rows are in the same order, add `format: {use: csv, key: none}` (or json) on fetch",
                    field="url",
                )
            sequence = _match(base, numbers, sequence, keys)
        joined.append(sequence)
    return joined


def _check_lengths(base: FileSequence, sequence: FileSequence) -> None:
    """Rows that are matched by position must be equally many, and so file by file where the files pair up."""
    counts = [(base.files[-1], base.starts[-1], sequence.files[-1], sequence.starts[-1])]
    if len(base.files) == len(sequence.files):
        counts = [(a, a.header.rows, b, b.header.rows) for a, b in zip(base.files, sequence.files, strict=True)]
    for a, ours, b, theirs in counts:
        if ours != theirs:
            raise DataError(
                f"{base.variable} has {ours} rows up to {a.name}, but {sequence.variable} has {theirs} up to {b.name}",
                hint="add the missing files, or list `variables`; where each file is one sample, add `stack: true`",
                field="url",
            )


def sample_key(label: Any) -> str:
    """`cat_7`, `cat_7.png` and `images/cat_7.npy` are one sample, as are `007` and `7`."""
    name = stem(str(label))
    return str(int(name)) if name.isdecimal() else name


def _keys(sequence: FileSequence, axis: str) -> list[str] | None:
    labels = sequence.column([file.header.labels.get(axis) for file in sequence.files])
    return None if labels is None else list(map(sample_key, labels.tolist()))


def _match(base: FileSequence, ours: Sequence[str], sequence: FileSequence, theirs: Sequence[str]) -> FileSequence:
    rows: Mapping[str, int] = {key: row for row, key in enumerate(theirs)}
    for owner, keys in ((base, ours), (sequence, theirs)):
        last = {key: row for row, key in enumerate(keys)}
        if (row := next((row for row, key in enumerate(keys) if last[key] != row), None)) is not None:
            where = " and ".join(dict.fromkeys(owner.file_of(own).name for own in (row, last[keys[row]])))
            raise DataError(f"the sample '{keys[row]}' occurs twice, in {where}", hint="rename one", field="url")
    if lacking := [row for row, key in enumerate(ours) if key not in rows]:
        raise DataError(
            f"{sequence.variable} in {sequence.files[0].name} lacks the sample '{ours[lacking[0]]}' of "
            f"{base.file_of(lacking[0]).name} ({len(lacking)} samples in all)",
            hint="add them, or narrow `url`",
            field="url",
        )
    if spare := sorted(set(theirs) - set(ours)):
        message = f"{len(spare)} samples of {sequence.variable}, such as '{spare[0]}', have no {base.variable}"
        if _widest_first(sequence) < -1:
            raise DataError(message, hint="add them, or narrow `url`", field="url")
        warnings.warn(f"{message}; they are left out", stacklevel=1)
    return sequence.take(np.array([rows[key] for key in ours]))
