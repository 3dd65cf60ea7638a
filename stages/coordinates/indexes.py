"""Indexes that know their rows' class labels, for the stages that join, pick or deal out rows."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import ConfigError, Index, axes, suggest, times

PERIOD_LENGTH = "period_seconds"
"""The known value that says how long a period each row covers, where a source's bounds give unequal ones."""


@dataclass(frozen=True, eq=False)
class SourceIndex(Index):
    """An index that knows its source's class labels, so that rows can be picked by them while planning."""

    known: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    grid: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """The source's axes `latitude` and `longitude`, for a stage whose key depends on their shape."""
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each of `known` that was text in its source, the text that each number stands for."""


def known_values(index: Index, names: Collection[str] | None = None) -> dict[str, NDArray[Any]]:
    """Everything with one value a row that is known before any stage runs; or those of it that have these `names`."""
    wanted = known_names(index) if names is None else names
    variables = {name: _widened(values) for name, values in known_variables(index).items() if name in wanted}
    return {**variables, **{name: label.values for name, label in index.coords.items() if name in wanted}}


def known_variables(index: Index) -> Mapping[str, NDArray[Any]]:
    """Those that are no coordinates, as they are held."""
    return index.known if isinstance(index, SourceIndex) else {}


def known_names(index: Index) -> set[str]:
    """Those of `known_values`, which may be costly to spell out."""
    return {*index.coords, *known_variables(index)}


def narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """Whole numbers in the narrowest signed type that holds them, for those that are kept for every row."""
    if values.dtype.kind != "i" or not values.size:
        return values
    return values.astype(np.min_scalar_type(min(int(values.min()), -1 - int(values.max()))), copy=False)


def _widened(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(np.int64, copy=False) if values.dtype.kind == "i" else values


def classes_of(index: Index) -> Mapping[str, Sequence[str]]:
    return index.classes if isinstance(index, SourceIndex) else {}


def by_class(numbers: NDArray[Any], classes: Sequence[str] | None) -> NDArray[Any]:
    """The text that some class numbers stand for, if they do. A negative one is a blank."""
    if classes is None or numbers.dtype.kind not in "iu":
        return numbers
    return np.asarray(np.array([*classes, ""])[np.where(numbers < 0, -1, numbers)])


def part_of(labels: NDArray[Any], part: str, attrs: Mapping[Any, Any] | None = None) -> NDArray[Any] | None:
    """The `year`, `season` or other part of some dates; None if they are no dates, or have no such part.

    By their `attrs`, dates may be the ends of periods. Those have their period's month, and their own hour.
    """
    if part not in ("hour", "minute", "second"):
        labels = times.within_periods(labels, attrs or {})
    found = getattr(xr.DataArray(labels).dt, part, None) if times.is_time(labels) and part[:1].isalpha() else None
    return found.values if isinstance(found, xr.DataArray) else None


def row_labels(index: Index, name: str, field: str) -> NDArray[Any]:
    """A label of every row, as its source spells it: a coordinate, a table's column, or `time.year`."""
    whole, _, part = name.partition(".")
    known = known_values(index, {name, whole})
    if name in known:
        return by_class(known[name], classes_of(index).get(name))
    attrs = index.coords[whole].attrs if whole in index.coords else {}
    if whole in known and (found := part_of(known[whole], part, attrs)) is not None:
        return found
    known = known_values(index)
    dated = [f"{label}.year" for label, values in known.items() if times.is_time(values)]
    hint = suggest(name, [*known, *dated], "labels") + "; a label has one whole number or text a row, in the source"
    raise ConfigError(f"there is no label '{name}'", hint=hint, field=field)


def with_known(
    index: Index, known: Mapping[str, NDArray[Any]], classes: Mapping[str, Sequence[str]] | None = None
) -> SourceIndex:
    variables = {name: values for name, values in known.items() if name not in index.coords}
    grid, classes = source_grid(index), classes_of(index) if classes is None else classes
    return SourceIndex(
        index.axis, index.size, index.coords, index.partition_rows, index.codec, variables, grid, classes
    )


def source_grid(index: Index) -> Mapping[str, NDArray[Any]]:
    return index.grid if isinstance(index, SourceIndex) else {}


def take_rows(index: Index, rows: NDArray[np.int64]) -> SourceIndex:
    known = {name: values[rows] for name, values in known_variables(index).items()}
    return with_known(replace(index, size=len(rows), coords=index.labels(rows)), known)


def consecutive(rows: NDArray[np.int64]) -> list[range]:
    """Rows in their order, as runs of consecutive ones."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return [range(int(run[0]), int(run[-1]) + 1) for run in runs if run.size]


def rows_are_times(index: Index) -> bool:
    """Whether the sample axis is called `time`, or is declared the window axis."""
    labels = index.coords.get(index.axis)
    return index.axis == axes.TIME or (labels is not None and labels.attrs.get(axes.ROLE) == "window")


def time_axis(data: xr.Dataset, rows: str) -> str:
    """The axis that `fill` and `resample` go along. It is `time`, which the data may lack, or the declared window axis.

    Where there are both, `time` is taken unless the rows are the declared ones.
    """
    declared = [str(dim) for dim in data.dims if dim in data.variables and data[dim].attrs.get(axes.ROLE) == "window"]
    if rows in declared:
        return rows
    return declared[0] if declared and axes.TIME not in data.dims else axes.TIME


def find_time_axis(index: Index, template: xr.Dataset, field: str) -> str:
    """The same for a stage's input, which must have that axis."""
    time = index.axis if rows_are_times(index) else time_axis(template, index.axis)
    if time not in template.dims:
        hint = "`rename` the axis that is time, or declare it on fetch, as in `roles: {step: window}`"
        raise ConfigError("the data has no axis 'time'", hint=hint, field=field)
    return time
