"""Times as *ticks*: int64 microseconds since 1970-01-01 in their own calendar.

Ticks are exact, cheap to compare and hash, and the same for every CF calendar.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any

import cftime
import numpy as np
from numpy.typing import NDArray

from pipeline.errors import DataError

TICK_UNITS = "microseconds since 1970-01-01"
_ALIASES = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_ALIASES |= {"360": "360_day", "365": "noleap", "366": "all_leap", "no_leap": "noleap", "": "standard"}
_MONTHS = re.compile(r"(?:calendar[ _])?(mon(?:th)?|y(?:ea)?r)s? since (.*)", re.IGNORECASE)
_ABSOLUTE = "day as %Y%m%d.%f"  # CDO's
_DAY = 86400 * 10**6
_MONTH = 2.63e12  # microseconds
MISSING = np.iinfo(np.int64).min
"""The tick of a time that is not known."""
_NANOSECOND_RANGE = np.iinfo(np.int64).max // 1000
_GREGORIAN_START = -12219292800 * 10**6


def is_cf_time(attrs: Mapping[Any, Any]) -> bool:
    units = str(attrs.get("units", "")).strip()
    return " since " in units.lower() or units == _ABSOLUTE


def is_time(values: NDArray[Any]) -> bool:
    """Whether an array holds dates, as numpy's or as cftime's."""
    if values.dtype.kind == "M":
        return True
    return values.dtype == object and values.size > 0 and isinstance(values.flat[0], cftime.datetime)


def cf_to_ticks(values: NDArray[Any], attrs: Mapping[Any, Any]) -> tuple[NDArray[np.int64], str]:
    """Decode numbers in CF time units. Returns the ticks and their calendar."""
    units = " ".join(str(attrs["units"]).split())
    calendar = str(attrs.get("calendar", "standard")).strip().lower()
    calendar = _ALIASES.get(calendar, calendar)
    known = np.isfinite(values) if values.dtype.kind == "f" else values != MISSING
    ticks = np.full(values.shape, MISSING)
    decode = _from_absolute if units == _ABSOLUTE else _from_months if _MONTHS.fullmatch(units) else _from_steps
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cftime.CFWarning)
            ticks[known] = decode(values[known], units, calendar)
    except (ValueError, TypeError, OverflowError) as error:
        raise DataError(f"time units '{units}' in calendar '{calendar}' cannot be read: {error}") from error
    if calendar == "proleptic_gregorian" and (ticks[known] >= _GREGORIAN_START).all():
        calendar = "standard"  # the two agree since 1582
    return ticks, calendar


def _from_months(values: NDArray[Any], units: str, calendar: str) -> NDArray[np.int64]:
    """Months and years of the calendar, as those who write such units mean; a fraction is of that month."""
    unit, _, origin = units.lower().partition(" since ")
    origin += "-01" * max(2 - origin.split()[0].count("-"), 0)
    epoch = cftime.num2date(0, f"days since {origin.upper()}", calendar)
    months = np.round(values.astype(np.float64) * (1 if "mon" in unit else 12), 6)

    def tick(count: int) -> int:
        years, month = divmod(epoch.month - 1 + count, 12)
        first = epoch.replace(year=epoch.year + years, month=month + 1, day=1)
        return int(cftime.date2num(first, TICK_UNITS, calendar)) + (min(epoch.day, first.daysinmonth) - 1) * _DAY

    whole = np.floor(months).astype(np.int64)
    starts, ends = (np.array([tick(count + more) for count in whole.tolist()], np.int64) for more in (0, 1))
    return np.asarray(starts + np.rint((months - whole) * (ends - starts) / 1e6).astype(np.int64) * 10**6)


def _from_absolute(values: NDArray[Any], units: str, calendar: str) -> NDArray[np.int64]:
    days = values.astype(np.int64)
    dates = [cftime.datetime(day // 10000, day // 100 % 100, day % 100, calendar=calendar) for day in days.tolist()]
    midnights = np.array([cftime.date2num(date, TICK_UNITS, calendar) for date in dates], np.int64)
    return np.asarray(midnights + np.rint((values - days) * 86400).astype(np.int64) * 10**6)


def _from_steps(values: NDArray[Any], units: str, calendar: str) -> NDArray[np.int64]:
    # cftime has no nanoseconds, but the epoch is all that is needed from it then.
    nano = units.lower().startswith("nanosecond")
    dates = cftime.num2date([0, 1], "micro" + units[4:] if nano else units, calendar)
    epoch, following = (int(tick) for tick in cftime.date2num(dates, TICK_UNITS, calendar))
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
    return np.asarray(ticks, dtype=np.int64)


def to_ticks(dates: NDArray[Any]) -> tuple[NDArray[np.int64], str]:
    if dates.dtype.kind == "M":
        return dates.astype("datetime64[us]").astype(np.int64), "standard"
    calendar = dates.flat[0].calendar
    return np.asarray(cftime.date2num(dates, TICK_UNITS, calendar), dtype=np.int64), calendar


def from_ticks(ticks: NDArray[np.int64], calendar: str) -> NDArray[Any]:
    """Dates as xarray would decode them: datetime64 where that can hold them, else cftime objects."""
    if calendar == "standard" and (np.abs(ticks) < _NANOSECOND_RANGE).all():
        return ticks.astype("datetime64[us]").astype("datetime64[ns]")
    return cftime_from_ticks(ticks, calendar)


def cftime_from_ticks(ticks: NDArray[np.int64], calendar: str) -> NDArray[Any]:
    return np.asarray(cftime.num2date(ticks, TICK_UNITS, calendar), dtype=object).reshape(ticks.shape)


def format_tick(tick: int, calendar: str) -> str:
    return str(cftime.num2date(int(tick), TICK_UNITS, calendar).isoformat())


def as_numbers(labels: NDArray[Any]) -> NDArray[Any] | None:
    """Labels as numbers, in microseconds for dates and durations; None for text."""
    if is_time(labels):
        return to_ticks(labels)[0]
    if labels.dtype.kind == "m":
        return labels.astype("m8[us]").astype(np.int64)
    return labels if labels.dtype.kind in "iuf" else None


def continued(last: NDArray[Any], step: float, count: int) -> NDArray[Any]:
    """The `count` labels that follow the one in `last`. `step` is in the units of `as_numbers`."""
    counts = np.arange(1, count + 1)
    if last.dtype.kind == "m":
        return np.asarray(last + np.timedelta64(round(step), "us") * counts)
    if not is_time(last):
        return np.asarray(last + (step if last.dtype.kind == "f" else round(step)) * counts)
    ticks, calendar = to_ticks(last)
    months = step / _MONTH
    if months < 0.9 or abs(months / round(months) - 1) >= 0.1:
        ticks = ticks + round(step) * counts
    else:  # months and years differ in length, so they are counted on the calendar
        date = cftime_from_ticks(ticks, calendar)[0]
        ticks = to_ticks(np.array([_months_later(date, i * round(months)) for i in counts.tolist()]))[0]
    return ticks.astype("M8[us]") if last.dtype.kind == "M" else cftime_from_ticks(ticks, calendar)


def _months_later(date: Any, months: int) -> Any:
    years, month = divmod(date.month - 1 + months, 12)
    first = date.replace(year=date.year + years, month=month + 1, day=1)
    at_end = date.day == date.daysinmonth
    return first.replace(day=first.daysinmonth if at_end else min(date.day, first.daysinmonth))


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
