"""What can be told of files only beside each other: a grid that moves, a table's key, a value that each has once."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import DataError, axes, quantities, serial, times
from stages.coordinates.matching import close
from stages.fetch.declare import flat
from stages.fetch.file import File
from stages.fetch.header import template_digest
from stages.fetch.readers.tables import NAMELESS, TAKEN_AS_THEY_STAND
from stages.fetch.rows import FileSequence, JoinedRows, sample_key
from stages.sources.reader import Undeclared

VOLATILE = re.compile(
    r"history|(^|_)date|creat|updat|modif|time_coverage|valid_time|timestamp|tracking|uuid|^id$|checksum|file_?name",
    re.IGNORECASE,
)
"""Attributes that tell of a file rather than of its data."""
_LIKE_MONTHS = 1.15


def with_moving_grids(files: Sequence[File]) -> list[File]:
    """A latitude that stays within each file, but not from one to the next, runs along the rows after all."""
    templates = {file.header.template: file for file in files}
    moving = set()
    for name in {name for file in templates.values() for name in file.header.fixed}:
        first, *others = (file.template.variables[name] for file in templates.values() if name in file.template.coords)
        if any(other.dims != first.dims or not close(other.values, first.values) for other in others):
            moving.add(name)
    if not moving:
        return list(files)
    changed = {}
    for key, file in templates.items():
        rowed = {}
        for name in moving.intersection(file.header.fixed):
            own = file.template.variables[name]
            rowed[name] = xr.Variable((file.header.axis, *own.dims), np.empty((0, *own.shape), own.dtype), own.attrs)
        template = file.template.assign_coords(rowed)
        changed[key] = template, template_digest(template, file.header.corrections)
    return [_with_template(file, *changed[file.header.template]) for file in files]


def with_keys(files: Sequence[File], axis: str) -> list[File]:
    """Where each file is a sample, a table's column that holds their names is its key, whatever it is called."""
    stacked = [file for file in files if file.header.rows == 1 and axis in file.header.labels and not file.header.keys]
    names = list(dict.fromkeys(sample_key(file.header.labels[axis][0]) for file in stacked))
    keyed = [_keyed(file, axis, names) if file.header.keys and names else file for file in files]
    if file := next((file for file in keyed if file.header.needs_key), None):
        message, hint = file.header.needs_key
        raise DataError(f"{file.name}: {message}", hint=hint, field="url")
    return keyed


def _keyed(file: File, axis: str, names: Sequence[str]) -> File:
    header, wanted = file.header, set(names)

    def names_samples(cells: NDArray[Any]) -> bool:
        """Numbers must be just the names, as any column may hold a few of them. Of words, most will do."""
        keys = set(map(sample_key, cells.tolist()))
        if cells.dtype.kind not in "UO":
            return len(keys) == len(cells) and (keys <= wanted or wanted <= keys)
        return 2 * len(keys & wanted) > min(len(keys), len(wanted)) and 2 * len(keys) > len(cells)

    if axis in header.labels and wanted <= set(map(sample_key, header.labels[axis].tolist())):
        return file
    found = {name: list(map(sample_key, cells.tolist())) for name, cells in header.keys.items() if names_samples(cells)}
    if not found:
        return file
    if len(found) > 1:  # a column with a name says more than an index
        found.pop(NAMELESS, None)
    (name, keys), *others = found.items()
    if other := next((other for other, theirs in others if theirs != keys), None):
        if header.needs_key:
            return file
        raise DataError(
            f"{file.name}: both '{name}' and '{other}' hold the names of the samples' files",
            hint=f"on fetch, choose one, as in `format: {{use: {header.format or 'csv'}, key: {other}}}`",
            field="url",
        )
    is_in_order = keys == list(names) and axis not in header.labels  # the rows are matched by position already
    if is_in_order and not header.needs_key:
        return file
    labels = {**{n: own for n, own in header.labels.items() if n != name}, axis: header.keys[name].astype(str)}
    known = {n: own for n, own in header.known.items() if n != name}
    doubts = [doubt for doubt in header.doubts if doubt != TAKEN_AS_THEY_STAND]
    header = replace(header, labels=labels, known=known, doubts=doubts, needs_key=())
    template = file.template.drop_vars(name, errors="ignore").assign_coords({axis: np.empty(0)})
    return _with_template(replace(file, header=header), template, serial.digest([header.template, "key", name]))


def _with_template(file: File, template: xr.Dataset, digest: str) -> File:
    return replace(file, template=template, header=replace(file.header, template=digest))


def check_identities(files: Sequence[File]) -> None:
    """Steps without labels are joined by position, which is wrong where the files number them differently."""
    first: dict[tuple[str, str], File] = {}
    for file in files:
        for dim, (name, digest) in file.header.identities.items():
            other = first.setdefault((dim, name), file)
            if other.header.identities[dim][1] != digest:
                raise Undeclared(
                    f"'{name}' differs between {other.name} and {file.name}, so the steps of '{dim}' are not the same",
                    hint=f"to match them by it, add `coords: {{{dim}: {name}}}` on fetch",
                    fields={"coords": {dim: name}},
                )


def parameters(rows: JoinedRows, wanted: Sequence[str] | None, taken: set[str]) -> dict[str, xr.Variable]:
    """The numbers that each file has once, as a value for each of its rows.

    Unless `variables` are listed, those count that differ between files, and those of The Well's group `scalars`.
    """
    found = {}
    for sequence in rows.sequences:
        for name in dict.fromkeys(name for file in sequence.files for name in file.header.scalars):
            if name in taken or name in found or (wanted and name not in map(flat, wanted)):
                continue
            values = [
                file.header.scalars[name][0] if name in file.header.scalars else np.nan for file in sequence.files
            ]
            if wanted or name.startswith("scalars_") or _differ(values):
                attrs = next(file.header.scalars[name][1] for file in sequence.files if name in file.header.scalars)
                found[name] = xr.Variable(rows.axis, _by_row(sequence, values), attrs)
    return found


def varying_attrs(rows: JoinedRows) -> tuple[set[str], dict[str, xr.Variable]]:
    """The attributes on which the files of different samples disagree, and those that are numbers as labels of rows."""
    sequence = rows.sequences[0]
    if rows.axis == axes.TIME or len(sequence.files) < 2:
        return set(), {}
    names, labels = set(), {}
    for name in [name for name in sequence.files[0].header.attrs if not VOLATILE.search(name)]:
        values = [file.header.attrs.get(name, np.nan) for file in sequence.files]
        values = [value[0] if isinstance(value, list) and len(value) == 1 else value for value in values]
        if _differ(values):
            names.add(name)
            if all(isinstance(value, int | float) for value in values):
                labels[flat(name)] = xr.Variable(rows.axis, _by_row(sequence, values))
    return names, labels


def _differ(values: Sequence[Any]) -> bool:
    return len(set(map(repr, values))) > 1


def _by_row(sequence: FileSequence, values: Sequence[Any]) -> NDArray[Any]:
    return np.asarray(values)[sequence.locate(sequence.places)[0]]


def check_periods(files: Sequence[File], rows: JoinedRows) -> None:
    """Warn of sums and means whose steps are not alike."""
    if not any(file.header.periods for file in files):
        return
    ticks = times.as_numbers(rows.labels[axes.TIME].values) if axes.TIME in rows.labels else None
    step = 0.0 if ticks is None else times.usual_step(ticks) / 1e6
    told: set[Any] = set()
    for name in dict.fromkeys(name for file in files for name in file.header.periods):
        own = [file for file in files if name in file.header.periods]
        shortest = min(own, key=lambda file: file.header.periods[name][0])
        longest = max(own, key=lambda file: file.header.periods[name][1])
        least, most = shortest.header.periods[name][0], longest.header.periods[name][1]
        attrs = own[0].template[name].attrs
        is_sum = quantities.time_method(attrs) == "sum" or attrs.get("GRIB_stepType") == "accum"
        stamps = {file.template[name].attrs.get(times.STAMP) for file in own if file.header.periods[name][1]}
        where = shortest.name if shortest is longest else f"{shortest.name} and {longest.name}"
        what = f"{where}: '{name}' is {'accumulated' if is_sum else 'taken'} over"
        if most > _LIKE_MONTHS * least and (is_sum or (least, most) not in told):
            told.add((least, most))
            remedy = "keep one length with `where`, or add the axis `step` with `format: {use: grib, time: reference}`"
            remedy = remedy if "GRIB_stepType" in attrs else "its time bounds say so; `select` steps of one length"
            message = f"{what} {least / 3600:g} to {most / 3600:g} hours, so its steps of time are not alike; {remedy}"
            warnings.warn(message, stacklevel=1)
        elif is_sum and step and most and not step / 1.5 < most < step * 1.5:
            message = f"{what} {most / 3600:g} hours, but its steps are {step / 3600:g} hours apart"
            warnings.warn(f"{message}, so their sum is not the total", stacklevel=1)
        elif len(stamps) > 1 and "stamps" not in told:
            told.add("stamps")
            message = f"by its time bounds, '{name}' is stamped at the ends of its periods in some files only"
            warnings.warn(f"{message}; it is taken to be so in all", stacklevel=1)


def period_lengths(rows: JoinedRows) -> NDArray[np.float64] | None:
    """The seconds that each row covers, where they are so unequal that a mean must weigh them."""
    lengths = rows.sequences[0].column([file.header.lengths for file in rows.sequences[0].files])
    is_uneven = lengths is not None and lengths.min() > 0 and lengths.max() > 1.01 * lengths.min()
    return lengths if is_uneven else None


def check_dated_rows(rows: JoinedRows) -> None:
    """Warn where files follow each other by name, along an axis that is not time, while their dates go back."""
    dates, sequence = rows.labels.get(axes.TIME), rows.sequences[0]
    if rows.axis == axes.TIME or dates is None or not times.is_time(dates.values) or len(sequence.files) < 2:
        return
    rising = np.diff(times.to_ticks(dates.values)[0]) > 0
    within_a_file = np.diff(sequence.locate(sequence.places)[0]) == 0
    if within_a_file.any() and rising[within_a_file].all() and not rising.all():
        row = int(rising.argmin())
        warnings.warn(
            f"the rows along '{rows.axis}' follow the files' names, but `time` goes back from "
            f"{sequence.file_of(row).name} to {sequence.file_of(row + 1).name}; "
            f"to order them by it, add `coords: {{{rows.axis}: time}}` on fetch",
            stacklevel=1,
        )
