"""Times as *ticks*: int64 microseconds since 1970-01-01 in their own calendar.

Ticks are exact, cheap to compare and hash, and the same for every CF calendar.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import cftime
import numpy as np
from numpy.typing import NDArray

from pipeline.errors import DataError

_UNITS = "microseconds since 1970-01-01"
_ALIASES = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_NANOSECOND_RANGE = np.iinfo(np.int64).max // 1000
_GREGORIAN_START = -12219292800 * 10**6


def is_cf_time(attrs: Mapping[Any, Any]) -> bool:
    return " since " in str(attrs.get("units", "")).lower()


def is_time(values: NDArray[Any]) -> bool:
    """Whether an array holds dates, as numpy's or as cftime's."""
    if values.dtype.kind == "M":
        return True
    return values.dtype == object and values.size > 0 and isinstance(values.flat[0], cftime.datetime)


def cf_to_ticks(values: NDArray[Any], attrs: Mapping[Any, Any]) -> tuple[NDArray[np.int64], str]:
    """Decode numbers in CF time units. Returns the ticks and their calendar."""
    units = str(attrs["units"])
    calendar = str(attrs.get("calendar", "standard")).lower()
    calendar = _ALIASES.get(calendar, calendar)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cftime.CFWarning)
            # cftime has no nanoseconds, but the epoch is all that is needed from it then.
            nano = units.lower().startswith("nanosecond")
            dates = cftime.num2date([0, 1], "micro" + units[4:] if nano else units, calendar)
            epoch, following = (int(tick) for tick in cftime.date2num(dates, _UNITS, calendar))
    except (ValueError, TypeError) as error:
        raise DataError(f"time units '{units}' in calendar '{calendar}' cannot be read: {error}") from error
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise DataError(f"{np.count_nonzero(~np.isfinite(values))} of the times are missing")
    if nano:
        values = values // 1000
    step = following - epoch
    if values.size and max(abs(float(values.min())), abs(float(values.max()))) * step > 2**62:
        raise DataError(f"the times reach {values.min()} to {values.max()} {units}, which are not dates")
    whole = values.astype(np.int64)
    ticks = epoch + whole * step
    if values.dtype.kind == "f":
        # A third of a day is not a binary fraction: snap to the second where the float cannot tell.
        exact = (values.astype(np.float64) - whole) * step
        seconds = np.rint(exact / 1e6) * 1e6
        blurred = np.abs(exact - seconds) <= np.spacing(np.abs(values)).astype(np.float64) * step
        ticks = ticks + np.rint(np.where(blurred, seconds, exact)).astype(np.int64)
    if calendar == "proleptic_gregorian" and (ticks >= _GREGORIAN_START).all():
        calendar = "standard"  # the two agree since 1582
    return np.asarray(ticks, dtype=np.int64), calendar


def to_ticks(dates: NDArray[Any]) -> tuple[NDArray[np.int64], str]:
    if dates.dtype.kind == "M":
        return dates.astype("datetime64[us]").astype(np.int64), "standard"
    calendar = dates.flat[0].calendar
    return np.asarray(cftime.date2num(dates, _UNITS, calendar), dtype=np.int64), calendar


def from_ticks(ticks: NDArray[np.int64], calendar: str) -> NDArray[Any]:
    """Dates as xarray would decode them: datetime64 where that can hold them, else cftime objects."""
    if calendar == "standard" and (np.abs(ticks) < _NANOSECOND_RANGE).all():
        return ticks.astype("datetime64[us]").astype("datetime64[ns]")
    return cftime_from_ticks(ticks, calendar)


def cftime_from_ticks(ticks: NDArray[np.int64], calendar: str) -> NDArray[Any]:
    return np.asarray(cftime.num2date(ticks, _UNITS, calendar), dtype=object).reshape(ticks.shape)


def format_tick(tick: int, calendar: str) -> str:
    return str(cftime.num2date(int(tick), _UNITS, calendar).isoformat())


def usual_step(times: NDArray[Any]) -> float:
    """The step of a time axis. The lower quartile, so that neither gaps nor a stray short step set it."""
    steps = np.diff(times)
    steps = steps[steps > 0]
    return float(np.quantile(steps, 0.25, method="lower")) if steps.size else 0.0


def breaks(times: NDArray[Any], step: float | None = None) -> NDArray[np.bool_]:
    """For each pair of neighbours, whether they are not one step apart. Months count as equal steps."""
    if is_time(times):
        times = to_ticks(times)[0]
    elif times.dtype.kind in "mu":
        times = times.astype(np.int64)
    step = usual_step(times) if step is None else step
    steps = np.diff(times)
    return np.asarray(~((steps < 1.5 * step) & (steps * 1.5 > step)))
