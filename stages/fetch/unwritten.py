"""Rows that a source has a place for, and no values. They must never pass for data in silence.

A row is *declared* missing by its file, as with Anemoi's `missing_dates`, and is then always left out. It is
*unwritten* if none of its chunks is there. Such rows are copied with a warning, and in place they are refused or left
out. The listing mostly shows them while the run is planned; `UnwrittenRows` finds the others as they are read.
"""

from __future__ import annotations

import contextlib
import functools
import warnings

import numpy as np
from numpy.typing import NDArray

from pipeline import ConfigError, DataError, axes, times
from stages.coordinates.periods import Period
from stages.fetch.file import File
from stages.fetch.grid import Positions
from stages.fetch.rows import JoinedRows
from stages.sources.reader import Undeclared


def with_values(rows: JoinedRows, chosen: Positions, in_place: bool, allow_gaps: bool) -> Positions:
    """Those of the chosen rows that are to be used."""
    declared, unwritten = np.zeros(len(chosen), bool), np.zeros(len(chosen), bool)
    name = ""
    for sequence in rows.sequences:
        places = functools.cache(functools.partial(sequence.places.take, chosen))
        for file, start in zip(sequence.files, sequence.starts.tolist(), strict=False):
            if len(file.header.missing_rows):
                declared |= np.isin(places(), np.add(file.header.missing_rows, start))
            if (written := _written(file)) is not None and not written.all():
                absent = np.isin(places(), np.flatnonzero(~written) + start)
                unwritten |= absent
                name = file.name if absent.any() else name
    unwritten &= ~declared
    if (declared | unwritten).all() and (in_place or declared.all()):
        hint = "`select` rows that have been written"
        raise DataError(
            f"none of the {len(chosen):,} selected rows has any values in the source", hint=hint, field="url"
        )
    if unwritten.any():
        first, last = (rows.show(row) for row in chosen[unwritten][[0, -1]])
        found = f"{name} has no chunk of {int(unwritten.sum()):,} rows, the first {first} and the last {last}"
        if not in_place:
            warnings.warn(f"{found}; they are copied as the fill value, unless `select` leaves them out", stacklevel=1)
            return chosen[~declared]
        if not allow_gaps:
            start, end = (rows.show(row) for row in chosen[~unwritten][[0, -1]])
            hint = f"on fetch, `select` the others, from {start} to {end}, or add `gaps: allow` to leave them out"
            raise Undeclared(found, hint=hint, fields={"gaps": "allow"})
        warnings.warn(f"{found}; they are left out", stacklevel=1)
    return chosen[~declared & ~unwritten]


def refuse(file: File, row: int) -> None:
    """For a row that turns out to be unwritten only when it is read."""
    labels, calendar = file.header.labels.get(file.header.axis), file.header.calendars.get(file.header.axis)
    which = times.format_tick(labels[row], calendar) if labels is not None and calendar else f"its row {row}"
    hint = "on fetch, `select` rows that have been written"
    raise DataError(f"{file.name} has no chunk of {which}, so that row has no values", hint=hint, field="url")


def _written(file: File) -> NDArray[np.bool_] | None:
    """By the listing. Without one, by the attributes with which ARCO-ERA5 marks the part of it that is filled."""
    header = file.header
    if file.written is not None or "valid_time_start" not in header.attrs or axes.TIME not in header.calendars:
        return file.written
    stops = [str(value) for key, value in header.attrs.items() if key.startswith("valid_time_stop")]
    with contextlib.suppress(ConfigError, ValueError):  # they mean something else here
        period = Period(start=str(header.attrs["valid_time_start"]), end=max(stops, default=None))
        return period.holds(times.from_ticks(header.labels[axes.TIME], header.calendars[axes.TIME]))
    return None
