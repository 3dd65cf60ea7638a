"""Where a file keeps its dates, when that is not the coordinate of an axis; and the periods that its steps cover."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import cftime
import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, DataError, axes, times
from stages.fetch.declare import Array
from stages.fetch.labels import as_text

_RECORD_AXIS = re.compile(r"n?_?(\w+_)?(x?time|date)\w*|n?_?(t|rec|records?|steps?|days?|months?|years?|hours?)", re.I)
_NOT_TIME = re.compile(r"sample|traj|obs|profile|station|member|number|realization|ens|run|case|index|frame|row", re.I)
_TEXT_DATE = re.compile(r"(\d{4})-(\d\d)-(\d\d)(?:[T_ ](\d\d):(\d\d)(?::(\d\d))?Z?)?")
_BEST_NAMES = ("time", "time_centered", "time_instant", "times", "valid_time", "datetime", "xtime")
_MODEL_TIMES = ("time_centered", "time_instant")


def is_dated(info: ArrayInfo) -> bool:
    return times.is_cf_time(info.attrs) or info.dtype.kind == "M"


def beside_axis(
    arrays: Mapping[str, Array], variables: Sequence[str], dims: Collection[str], calendar: str
) -> tuple[str, Array] | None:
    """An axis that is time though its own coordinate does not say so, and its dates.

    WRF has `Times` and `XTIME` along `Time`, and NEMO `time_centered` along `time_counter`. The dates of
    observations, stations or samples are no such thing: they label rows, and may repeat.
    """
    layouts = [arrays[name].info.dims for name in variables]
    for dim in dict.fromkeys(dim for own in layouts for dim in own if dim in dims):
        leads_a_grid = any(len(own) > 2 and own[0] == dim for own in layouts) and not _NOT_TIME.search(dim)
        if not (_RECORD_AXIS.fullmatch(dim) or leads_a_grid):
            continue
        own = arrays.get(dim)
        if own and is_dated(own.info):
            better = next((arrays[n] for n in _MODEL_TIMES if n in arrays and arrays[n].info.dims == (dim,)), None)
            if better and is_dated(better.info) and not _same_numbers(own, better):
                return dim, better
        elif not own or (_RECORD_AXIS.fullmatch(dim) and own.info.attrs.get("units", "") in ("", "1")):
            beside = {name: array for name, array in arrays.items() if array.info.dims[:1] == (dim,) and name != dim}
            for name in sorted(beside, key=lambda name: _rank(name, beside[name].info)):
                if dates := _as_dates(name, beside[name], calendar):
                    return dim, dates
    return None


def _rank(name: str, info: ArrayInfo) -> tuple[bool, int]:
    known = _BEST_NAMES.index(name.lower()) if name.lower() in _BEST_NAMES else len(_BEST_NAMES)
    return info.attrs.get("standard_name") != "time" and name != "Times", known


def _same_numbers(a: Array, b: Array) -> bool:
    same_units = a.info.attrs.get("units") == b.info.attrs.get("units")
    return same_units and np.array_equal(a.read_all(), b.read_all())


def _as_dates(name: str, array: Array, calendar: str) -> Array | None:
    """An array as the dates of its axis; None if it holds anything else."""
    info = array.info
    if is_dated(info):
        is_valid_time = info.attrs.get("standard_name", "time") == "time" and not re.search("ref|base|init", name)
        return array if len(info.dims) == 1 and is_valid_time else None
    text = as_text(array) if name.lower() in (*_BEST_NAMES, "date", "dates") and all(info.shape) else None
    if text is None:
        return None
    cells = text.read_all().tolist()
    parts = [_TEXT_DATE.fullmatch(cell.decode("latin-1") if isinstance(cell, bytes) else cell) for cell in cells]
    if not all(parts):
        return None
    date_of: Any = functools.partial(cftime.datetime, calendar=cast("Any", calendar))
    try:
        numbers: list[Any] = [[int(number or 0) for number in part.groups()] for part in parts if part]
        dates = [date_of(*fields) for fields in numbers]
    except ValueError:  # a file of static fields is dated 0000-00-00
        return None
    ticks = times.to_ticks(np.array(dates, object))[0]
    attrs = {"units": times.TICK_UNITS, "calendar": calendar}
    return Array(ArrayInfo(text.info.dims, ticks.shape, ticks.dtype, attrs), lambda box: ticks[box], array.origin)


def column_of_times(arrays: Mapping[str, Array], axis: str | None) -> str | None:
    """The column of dates that makes a table a series: the one that `axis` names, or one in mostly even steps."""
    dated = [name for name, array in arrays.items() if array.info.dtype.kind == "M"]
    dated = [name for name in dated if name == axes.TIME or axes.TIME not in arrays]
    if axis in dated:
        return axis
    for name in dated:
        ticks = times.to_ticks(arrays[name].read_all())[0]
        rising = ticks if ticks[0] <= ticks[-1] else ticks[::-1]
        if rising[0] != times.MISSING and (np.diff(rising) > 0).all() and 2 * times.breaks(rising).sum() < len(rising):
            return name
    return dated[0] if dated and axis == axes.TIME else None


@dataclass(frozen=True)
class Periods:
    """What the bounds of time say of a file's steps."""

    seconds: NDArray[np.float64]
    """How long each is."""
    stamped_at_end: bool
    stray: int
    """How many times lie outside their own bounds."""

    @classmethod
    def of(cls, ticks: NDArray[np.int64], bounds: NDArray[Any], attrs: Mapping[str, Any]) -> Periods | None:
        """`attrs` have the unit of `bounds`. None for bounds that are missing, or are no dates."""
        try:
            edges = times.to_ticks(bounds)[0] if bounds.dtype.kind == "M" else times.cf_to_ticks(bounds, attrs)[0]
        except DataError:
            return None
        dated = ticks != times.MISSING
        if not dated.any() or (edges[dated] == times.MISSING).any():
            return None
        start, end = edges.min(axis=1), edges.max(axis=1)
        lengths = np.where(dated, end - start, 0)
        slack = lengths / 100 + 1e6
        at_end = lengths.any() and (np.abs(ticks - end) <= slack)[dated].all() and (ticks - start > lengths / 2).any()
        stray = dated & ((ticks < start - slack) | (ticks > end + slack))
        return cls(np.round(lengths / 1e6, 3), bool(at_end), int(stray.sum()))
