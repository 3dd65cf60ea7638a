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
class Track:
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
    def of(cls, variable: str, files: Sequence[File]) -> Track:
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

    def take(self, rows: Positions) -> Track:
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
    tracks: Sequence[Track]
    labels: dict[str, xr.Variable]

    @property
    def size(self) -> int:
        return len(self.tracks[0].places)

    def take(self, rows: Positions) -> JoinedRows:
        labels = {name: label[rows] for name, label in self.labels.items()}
        return JoinedRows(self.axis, [track.take(rows) for track in self.tracks], labels)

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


def join_rows(tracks: Sequence[Track], axis: str, overlap: Overlap, allow_gaps: bool) -> JoinedRows:
    first = tracks[0].files[0]
    numbered = axis in first.header.labels and first.header.labels[axis].dtype.kind in "iuf"
    labels = {}
    if numbered and axis not in INDEPENDENT_AXES and (axis == axes.TIME or any(t.files[1:] for t in tracks)):
        tracks, steps = _by_coordinate(tracks, axis, overlap, allow_gaps)
        labels[axis] = _label(first, axis, steps)
    else:
        tracks = _by_key(tracks, axis)
    for track in sorted(tracks, key=_widest_first):
        file = track.files[0]
        for name in [name for name in file.header.labels if name not in labels]:
            alike = all(other.header.calendars.get(name) == file.header.calendars.get(name) for other in track.files)
            if alike and (values := track.column([other.header.labels.get(name) for other in track.files])) is not None:
                labels[name] = _label(file, name, values)
    joined = JoinedRows(axis, tracks, labels)
    given = [(t, t.column([np.full(f.header.rows, f.split) if f.split else None for f in t.files])) for t in tracks]
    named = [(track, splits) for track, splits in given if splits is not None]
    for track, splits in named:
        if (rows := np.flatnonzero(splits != named[0][1])).size:
            a, b = named[0][0].file_of(rows[0]), track.file_of(rows[0])
            raise disagree(a, b, f"the split of {joined.show(rows[0])}", (a.split, b.split), "check their lengths")
        labels[axes.SPLIT] = xr.Variable(joined.axis, splits)
    return joined


def check_complete(joined: JoinedRows) -> None:
    """Every variable must have every row: an outer join would make up missing values."""
    for track in joined.tracks:
        if (absent := np.flatnonzero(track.places < 0)).size:
            row = int(absent[0])
            holder = next(other for other in joined.tracks if other.places[row] >= 0)
            hint = "add the missing files, list `variables` that every step has, or `select` the steps that all share"
            if track.starts[-1] == 1:
                hint = f"if it never changes, add `static: [{track.variable}]` on fetch"
            raise DataError(
                f"{track.variable} is present in {track.files[0].name}, but absent in {holder.file_of(row).name}, "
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
        before, after = (next(t for t in joined.tracks if t.places[r] >= 0).file_of(r).name for r in (row, row + 1))
        expected = times.format_tick(steps[row] + int(step), calendar) if calendar else steps[row] + step
        raise Undeclared(
            f"there is no step at {expected}: {joined.show(row)} in {before} is followed by "
            f"{joined.show(row + 1)} in {after}" + (f", and {len(gaps) - 1} more gaps" if gaps.size > 1 else ""),
            hint="add the missing data, or `gaps: allow` on fetch; no window will span a gap",
            fields={"gaps": "allow"},
        )
    if (short := times.short_steps(own)).size:
        row = rows[short[0]]
        name = next(track for track in joined.tracks if track.places[row + 1] >= 0).file_of(row + 1).name
        warnings.warn(
            f"{name}: the steps of time are uneven: {joined.show(row)} is followed too soon by {joined.show(row + 1)}"
            f" ({short.size} such steps); `select` around a repeated one, or accept them with `gaps: allow` on fetch",
            stacklevel=1,
        )


def _joined(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """In the machine's byte order. A single part is not copied for nothing."""
    return np.concatenate(parts) if parts[1:] or not parts[0].dtype.isnative else parts[0]


def _label(file: File, name: str, values: NDArray[Any]) -> xr.Variable:
    calendar = file.header.calendars.get(name)
    dates = times.from_ticks(values, calendar) if calendar else values
    return xr.Variable(file.header.axis, dates, file.template.variables[name].attrs)


def _widest_first(track: Track) -> int:
    return -max(array.ndim for array in track.files[0].template.data_vars.values())


def _by_coordinate(
    tracks: Sequence[Track], axis: str, overlap: Overlap, allow_gaps: bool
) -> tuple[list[Track], NDArray[Any]]:
    parts = [[file.header.labels[axis] for file in track.files] for track in tracks]
    # One time in float32 and in float64 is one step.
    narrow = any(part.dtype == np.float32 for own in parts for part in own)
    keys: list[NDArray[Any]] = [np.concatenate(own, dtype=np.float32) if narrow else _joined(own) for own in parts]
    if axis == axes.TIME and axis in tracks[0].files[0].header.calendars:  # a file of one step cannot tell alone
        keys = [times.tidied(key) for key in keys]
    known = [(key == key) & (key != times.MISSING) for key in keys]
    for track, mask in zip(tracks, known, strict=True):
        if (unknown := np.flatnonzero(~mask)).size:
            message = f"{unknown.size} steps have no '{axis}', first in {track.file_of(unknown[0]).name}"
            if not allow_gaps:
                raise Undeclared(message, hint="add `gaps: allow` on fetch to leave them out", fields={"gaps": "allow"})
            warnings.warn(f"{message}; they are left out", stacklevel=1)
    is_in_order = known[0].all() and (keys[0][1:] > keys[0][:-1]).all()
    if is_in_order and all(key.dtype == keys[0].dtype and np.array_equal(key, keys[0]) for key in keys[1:]):
        return list(tracks), keys[0]
    steps = np.unique(np.concatenate([key[mask] for key, mask in zip(keys, known, strict=True)]))
    joined = []
    for track, key, mask in zip(tracks, keys, known, strict=True):
        own = np.flatnonzero(mask)[:: -1 if overlap == "last" else 1]
        rows = np.searchsorted(steps, key[own])
        places = np.full(len(steps), -1)
        taken, winners = np.unique(rows, return_index=True)
        places[taken] = own[winners]
        again = (places[rows] != own) & (overlap == "refuse")
        joined.append(replace(track, places=places, repeats=np.stack([rows[again], own[again]], axis=1)))
    return joined, steps


def _by_key(tracks: Sequence[Track], axis: str) -> list[Track]:
    """Line up files of different variables: by the samples' names where both have them, else by position."""
    base = min(tracks, key=_widest_first)
    ours = _keys(base, axis) if tracks[1:] else None
    joined = []
    for track in tracks:
        theirs = ours if track is base else _keys(track, axis)
        if ours is not None and theirs is not None:
            joined.append(track if ours == theirs else _match(base, ours, track, theirs))
            continue
        pairs = zip(base.files, track.files, strict=True) if len(base.files) == len(track.files) else ()
        odd = next(((a, b, a.header.rows, b.header.rows) for a, b in pairs if a.header.rows != b.header.rows), None)
        if odd or base.starts[-1] != track.starts[-1]:
            a, b, m, n = odd or (base.files[-1], track.files[-1], base.starts[-1], track.starts[-1])
            raise DataError(
                f"{base.variable} has {m} rows up to {a.name}, but {track.variable} has {n} up to {b.name}",
                hint="add the missing files, or list `variables`; where each file is one sample, add `stack: true`",
                field="url",
            )
        named = base if ours else track
        keys = ours or theirs
        if (
            keys
            and named.files[0].header.labels[axis].dtype.kind in "UO"
            and keys != sorted(keys, key=urls.natural_key)
        ):
            numbers = [str(row) for row in range(len(keys))]
            if theirs is None or set(keys) != set(numbers):
                raise DataError(
                    f"{named.files[0].name} names its samples, in no order, and the other files do not",
                    hint="if their rows are in the same order, add `format: {use: csv, key: none}` (or json) on fetch",
                    field="url",
                )
            track = _match(base, numbers, track, keys)
        joined.append(track)
    return joined


def sample_key(label: Any) -> str:
    """`cat_7`, `cat_7.png` and `images/cat_7.npy` are one sample, as are `007` and `7`."""
    name = stem(str(label))
    return str(int(name)) if name.isdecimal() else name


def _keys(track: Track, axis: str) -> list[str] | None:
    labels = track.column([file.header.labels.get(axis) for file in track.files])
    return None if labels is None else list(map(sample_key, labels.tolist()))


def _match(base: Track, ours: Sequence[str], track: Track, theirs: Sequence[str]) -> Track:
    rows: Mapping[str, int] = {key: row for row, key in enumerate(theirs)}
    for owner, keys in ((base, ours), (track, theirs)):
        last = {key: row for row, key in enumerate(keys)}
        if (row := next((row for row, key in enumerate(keys) if last[key] != row), None)) is not None:
            where = " and ".join(dict.fromkeys(owner.file_of(own).name for own in (row, last[keys[row]])))
            raise DataError(f"the sample '{keys[row]}' occurs twice, in {where}", hint="rename one", field="url")
    if lacking := [row for row, key in enumerate(ours) if key not in rows]:
        raise DataError(
            f"{track.variable} in {track.files[0].name} lacks the sample '{ours[lacking[0]]}' of "
            f"{base.file_of(lacking[0]).name} ({len(lacking)} samples in all)",
            hint="add them, or narrow `url`",
            field="url",
        )
    if spare := sorted(set(theirs) - set(ours)):
        message = f"{len(spare)} samples of {track.variable}, such as '{spare[0]}', have no {base.variable}"
        if _widest_first(track) < -1:
            raise DataError(message, hint="add them, or narrow `url`", field="url")
        warnings.warn(f"{message}; they are left out", stacklevel=1)
    return track.take(np.array([rows[key] for key in ours]))
