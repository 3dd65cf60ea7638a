"""Joining files along the sample axis. Whatever they disagree on is an error, never a guess."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import DataError, axes, times
from stages.fetch.scan import File

_INDEPENDENT_AXES = ("sample", "trajectory")


@dataclass(frozen=True)
class Joined:
    files: Sequence[File]
    """In the order of their rows."""
    starts: NDArray[np.int64]
    """The first row of each file, and then the number of rows."""
    flips: dict[str, tuple[str, ...]]
    """By template, the axes that run against the first file's."""
    labels: dict[str, xr.Variable]
    template: xr.Dataset


def join(files: Sequence[File], allow_gaps: bool) -> Joined:
    filled = [file for file in files if file.header.rows]
    if not filled:
        raise DataError(f"{files[0].name} has no steps along '{files[0].header.axis}'", field="url")
    files, axis = filled, filled[0].header.axis
    for file in files:
        _check_rows_alike(files[0], file)
    ordered = axis in files[0].header.labels and axis not in _INDEPENDENT_AXES
    if ordered:
        files = sorted(files, key=lambda file: file.header.labels[axis][0])
    first, starts = files[0], np.cumsum([0, *(file.header.rows for file in files)])
    template, flips = first.template, {}
    for digest, file in {file.header.template: file for file in reversed(files)}.items():
        flips[digest] = _flipped_axes(first, file)
        template = _reconcile(
            template, first, file, file.template.isel(dict.fromkeys(flips[digest], slice(None, None, -1)))
        )
    labels = {}
    for name in first.header.labels:
        calendar = first.header.calendars.get(name)
        if all(name in file.header.labels and file.header.calendars.get(name) == calendar for file in files):
            values = np.concatenate([file.header.labels[name] for file in files])
            if name == axis and ordered and (axis == axes.TIME or len(files) > 1):
                _check_steps(values, calendar, files, starts, allow_gaps or axis != axes.TIME)
            attrs = first.template.variables[name].attrs
            labels[name] = xr.Variable(axis, times.from_ticks(values, calendar) if calendar else values, attrs)
    template = template.drop_vars(list(first.header.labels), errors="ignore")
    return Joined(files, starts, flips, labels, template)


def _disagree(first: File, other: File, what: str, found: Sequence[Any], hint: str) -> DataError:
    return DataError(f"{what} is {found[0]} in {first.name}, but {found[1]} in {other.name}", hint=hint, field="url")


def _check_rows_alike(first: File, other: File) -> None:
    a, b, axis = first.header, other.header, first.header.axis
    if b.axis != axis:
        raise _disagree(first, other, "the sample axis", (axis, b.axis), "name it with `along`")
    if (axis in a.labels) != (axis in b.labels) or a.calendars.get(axis) != b.calendars.get(axis):
        found = [h.calendars.get(axis, "undated" if axis in h.labels else "absent") for h in (a, b)]
        raise _disagree(first, other, f"the calendar of '{axis}'", found, hint="fetch them in separate stages")


def _flipped_axes(first: File, other: File) -> tuple[str, ...]:
    """Check that two files share a grid, within the rounding of float32, in either direction."""
    flipped = []
    for dim in map(str, first.template.dims):
        if dim == first.header.axis or dim not in other.template.dims:
            continue
        sizes = first.template.sizes[dim], other.template.sizes[dim]
        if sizes[0] != sizes[1]:
            raise _disagree(first, other, f"the length of '{dim}'", sizes, hint="files must share one grid")
        a, b = first.template[dim].values, other.template[dim].values
        if not _close(a, b):
            if not _close(a, b[::-1]):
                place = next(i for i in range(len(a)) if not _close(a[i : i + 1], b[i : i + 1]))
                raise _disagree(
                    first, other, f"step {place} of '{dim}'", (a[place], b[place]), "files must share one grid"
                )
            flipped.append(dim)
    return tuple(flipped)


def _close(a: NDArray[Any], b: NDArray[Any]) -> bool:
    if a.shape != b.shape:
        return False
    if a.dtype.kind not in "fiu" or b.dtype.kind not in "fiu" or "f" not in a.dtype.kind + b.dtype.kind:
        return bool(a.tolist() == b.tolist())
    return bool(np.allclose(a, b, rtol=1e-6, atol=1e-9, equal_nan=True))


def _reconcile(template: xr.Dataset, first: File, other: File, theirs: xr.Dataset) -> xr.Dataset:
    """The template that holds both files: types wide enough, and only the coordinates that both have."""
    axis = first.header.axis
    for name in sorted(set(map(str, template.data_vars)) ^ set(map(str, theirs.data_vars))):
        found = ["present" if name in data else "absent" for data in (template, theirs)]
        raise _disagree(first, other, f"'{name}'", found, hint="list `variables` that every file has")
    for key, ours in list(template.variables.items()):
        name, found_variable = str(key), theirs.variables.get(key)
        if found_variable is None or (not ours.dims and times.is_time(ours.values) and not ours.equals(found_variable)):
            template = template.drop_vars(name)
            continue
        if set(ours.dims) != set(found_variable.dims):
            raise _disagree(
                first,
                other,
                f"the layout of '{name}'",
                (ours.dims, found_variable.dims),
                "files must share their axes",
            )
        units = [str(variable.attrs.get("units", "")).strip() for variable in (ours, found_variable)]
        if units[0] != units[1] and (name in template.data_vars or (name == axis and all(units))):
            shown = [f"'{unit}'" if unit else "not given" for unit in units]
            raise _disagree(first, other, f"the unit of '{name}'", shown, hint="convert the files to one unit")
        if axis not in ours.dims and not _close(ours.values, found_variable.transpose(*ours.dims).values):
            hint = "leave it out of `variables`" if name in template.data_vars else "files must share one grid"
            raise DataError(
                f"the static '{name}' differs between {first.name} and {other.name}", hint=hint, field="url"
            )
        if axis in ours.dims and ours.dtype != found_variable.dtype:
            template = template.assign({name: ours.astype(np.result_type(ours.dtype, found_variable.dtype))})
    return template


def _check_steps(
    values: NDArray[Any],
    calendar: str | None,
    files: Sequence[File],
    starts: NDArray[np.int64],
    allow_gaps: bool,
) -> None:
    def show(value: Any) -> str:
        return times.format_tick(value, calendar) if calendar else str(value)

    def file_of(row: int) -> str:
        return files[int(np.searchsorted(starts, row, side="right")) - 1].name

    if backwards := np.flatnonzero(~(values[1:] > values[:-1]))[:1].tolist():
        row = backwards[0]
        if file_of(row) != file_of(row + 1):
            message = f"{file_of(row)} and {file_of(row + 1)} overlap from {show(values[row + 1])}"
            raise DataError(message, hint="narrow the pattern, so that each step is in one file", field="url")
        message = f"in {file_of(row)}, {show(values[row + 1])} follows {show(values[row])}"
        raise DataError(message, hint="sort the file by time, and remove repeated steps", field="url")
    if allow_gaps or values.dtype.kind not in "iuf":
        return
    step = times.usual_step(values)
    if gaps := np.flatnonzero(np.diff(values) >= 1.5 * step).tolist():
        row = gaps[0]
        raise DataError(
            f"there is no step at {show(values[row] + step)}: {show(values[row])} in {file_of(row)} is followed by "
            f"{show(values[row + 1])} in {file_of(row + 1)}" + (f", and {len(gaps) - 1} more gaps" if gaps[1:] else ""),
            hint="add the missing data, or `gaps: allow` on fetch; no window will span a gap",
            field="url",
        )
