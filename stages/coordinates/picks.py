"""Selections as people write them: ranges in either order, boxes across Greenwich, lists, every n-th step."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import PositiveInt

from pipeline import ConfigError, axes, blaming, suggest, times
from stages.coordinates import meshes
from stages.coordinates.matching import comparable, show
from stages.coordinates.periods import Bound, Period, as_label

Steps = NDArray[np.int64]


class Span(Period):
    """A range of labels, or of step numbers on an axis without labels."""

    every: PositiveInt = 1
    """Keep every n-th step of the range, from its first."""
    last: PositiveInt | None = None
    """Of those, keep only so many at the end: on a time axis, the latest."""


Pick = Span | tuple[Bound, ...] | Bound
"""A range, a list of labels, or one. On time, latitude and longitude, a list of two is a range."""


def is_list(pick: Pick | None) -> bool:
    return isinstance(pick, tuple) and len(pick) > 2


def rows(axis: str, size: int, labels: Mapping[str, xr.Variable], where: Mapping[str, Pick], field: str) -> Steps:
    """The rows that meet every pick, in their order."""
    chosen = np.arange(size)
    for name in sorted(where, key=lambda name: name == axis):  # every n-th of those that the others leave
        if name != axis and name not in labels:
            hint = suggest(name, {axis, *labels}, "labels of rows")
            raise ConfigError(f"the rows have no '{name}'", hint=hint, field=f"{field}.{name}")
        label = labels.get(name, xr.Variable(axis, np.arange(size)))
        chosen = chosen[np.sort(_steps(name, label[chosen], where[name], field)[0])]
    return chosen


def cut(
    data: xr.Dataset, where: Mapping[str, Pick], field: str, also: Collection[str] = ()
) -> tuple[xr.Dataset, dict[str, Steps]]:
    """The selected part of a dataset, and the steps taken from each axis. `also` are names for a hint."""
    steps: dict[str, Steps] = {}
    inside, relabelled = xr.Variable((), True), {}
    for name, pick in where.items():
        if name not in data.coords and name not in data.dims:
            hint = suggest(name, {*map(str, data.dims), *map(str, data.coords), *also}, "axes and coordinates")
            raise ConfigError(f"there is no axis '{name}'", hint=hint, field=f"{field}.{name}")
        label = data[name].variable
        if label.dims == (name,):
            steps[name], labels = _steps(name, label, pick, field)
            if name in data.coords:
                relabelled[name] = xr.Variable(name, labels, label.attrs)
        elif set(label.dims) & set(also):
            raise ConfigError(f"'{name}' varies from row to row, so it cannot select", field=f"{field}.{name}")
        else:  # the coordinates of a curvilinear or unstructured grid
            mask = np.zeros(label.size, bool)
            mask[_steps(name, xr.Variable("point", label.values.ravel(), label.attrs), pick, field)[0]] = True
            inside = inside & xr.Variable(label.dims, mask.reshape(label.shape))
    if not inside.any():
        raise ConfigError(f"no point of the grid lies in all of {', '.join(where)}", field=field)
    for dim in map(str, inside.dims):
        own = np.flatnonzero(inside.any([other for other in inside.dims if other != dim]).values)
        own = own if inside.ndim == 1 else np.arange(own[0], own[-1] + 1)  # the smallest block around the box
        steps[dim] = steps[dim][np.isin(steps[dim], own)] if dim in steps else own
        relabelled.pop(dim, None)
    data, steps = meshes.renumbered(data, steps)
    return data.isel(steps).assign_coords(relabelled), steps


def _steps(name: str, label: xr.Variable, pick: Pick, field: str) -> tuple[Steps, NDArray[Any]]:
    """The steps that a pick takes, and their labels, which for longitudes are those of the box."""
    values, longitude = label.values, axes.is_longitude(name, label.attrs)
    continuous = longitude or name == axes.TIME or times.is_time(values) or axes.is_latitude(name, label.attrs)
    if isinstance(pick, tuple) and len(pick) == 2 and continuous:
        pick = Span(start=pick[0], end=pick[1])
    if label.attrs.get(times.STAMP) == "mixed" and times.usual_step(comparable(values)[0]) >= 86400e6:
        message = f"'{name}' is selected by its stamps, but by their bounds some variables cover the period before each"
        warnings.warn(f"{message}; fetch those in a stage of their own to select them by period", stacklevel=1)
    with blaming(f"{field}.{name}"):
        if isinstance(pick, Span):
            return _of_span(name, label, pick, longitude)
        return _of_list(name, label, pick, longitude)


def _of_list(name: str, label: xr.Variable, pick: str | Sequence[str], longitude: bool) -> tuple[Steps, NDArray[Any]]:
    """In the order of the list, and each step once."""
    listed = [pick] if isinstance(pick, str) else pick
    if not listed:
        raise ConfigError(f"the list for '{name}' is empty")
    found = [_inside(name, _dates_for(one, label), Span(start=one, end=one), longitude)[0] for one in listed]
    steps = np.array(list(dict.fromkeys(np.concatenate(found).tolist())), np.int64)
    if longitude and _is_numeric_axis(name, label):  # a grid may have both 0 and 360
        _, firsts = np.unique(np.round(label.values[steps] % 360, 4), return_index=True)
        steps = steps[np.sort(firsts)]
    return steps, label.values[steps]


def _of_span(name: str, label: xr.Variable, span: Span, longitude: bool) -> tuple[Steps, NDArray[Any]]:
    steps, labels = _inside(name, times.within_periods(label.values, label.attrs), span, longitude)
    if longitude and _is_numeric_axis(name, label):  # a grid may have both 0 and 360
        again = np.flatnonzero(np.abs(np.diff(labels)) < 1e-4) + 1
        steps, labels = np.delete(steps, again), np.delete(labels, again)
    kept = np.arange(len(steps))[:: span.every]
    if span.last:
        if span.last > len(kept):
            message = f"'{name}' has only {len(kept):,} steps there, and not {span.last:,}"
            raise ConfigError(message, hint="lower `last`")
        kept = kept[-span.last :]
    return steps[kept], labels[kept] if longitude else label.values[steps[kept]]


def _is_numeric_axis(name: str, label: xr.Variable) -> bool:
    return label.dims == (name,) and label.dtype.kind in "iuf"


def _dates_for(text: str, label: xr.Variable) -> NDArray[Any]:
    """A date names the steps whose periods lie in it. A time of day, or a date that holds none, names a stamp."""
    within = times.within_periods(label.values, label.attrs)
    if times.STAMP not in label.attrs or re.search("[T ]", text.strip()):
        return label.values
    return within if Period(start=text, end=text).holds(within).any() else label.values


def _inside(name: str, values: NDArray[Any], span: Span, longitude: bool) -> tuple[Steps, NDArray[Any]]:
    if longitude and span.start is not None and span.end is not None and values.dtype.kind in "iuf":
        steps, labels = _eastwards(values, as_label(span.start, values), as_label(span.end, values))
    else:
        mask = span.holds(values)
        if not mask.any() and span.start is not None and span.end is not None:
            mask = Period(start=span.end, end=span.start).holds(values)
        steps = np.flatnonzero(mask)
        labels = values[steps]
    if not steps.size:
        distinct = np.unique(values)
        held = ", ".join(map(show, distinct)) if len(distinct) <= 40 else f"{show(distinct[0])} to {show(distinct[-1])}"
        asked = f"from {span.start or 'its start'} to {span.end or 'its end'}"
        if span.start == span.end:
            asked = f"at {span.start}"
        raise ConfigError(f"'{name}' has no step {asked}", hint=f"it has {held}; a range is {{start: ..., end: ...}}")
    return steps, labels


def longitude_box(first: float, second: float) -> tuple[float, float]:
    """Its western and its eastern end, in rising numbers, across Greenwich or the date line.

    `[350, 10]` and `[170, -170]` are 20 degrees wide. `[70, -70]` would go over half way round, so it
    is taken for `[-70, 70]` written backwards.
    """
    if first <= second:
        return first, second
    if not 0 < (second - first) % 360 <= 180:
        return second, first
    return (first - 360, second) if first > 180 else (first, second + 360)


def _eastwards(values: NDArray[Any], first: float, second: float) -> tuple[Steps, NDArray[Any]]:
    """The steps in a box of longitudes, and their labels in its numbering."""
    west, east = longitude_box(first, second)
    slack = 1e-4
    turns = np.ceil((west - slack - values.astype(np.float64)) / 360)
    labels = (values + 360 * turns).astype(values.dtype if values.dtype.kind == "f" else np.int64)
    steps = np.flatnonzero(labels <= east + slack)
    steps = steps[np.argsort(labels[steps], kind="stable")]
    return steps, labels[steps]
