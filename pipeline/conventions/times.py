"""Times as *ticks*: int64 microseconds since 1970-01-01 in their own calendar.

Ticks are exact, cheap to compare and hash, and the same for every CF calendar.
"""

from __future__ import annotations

import datetime
import re
import warnings
from collections.abc import Mapping
from typing import Any, Literal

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
STAMP = "period_stamp"
"""`end` on a variable whose times are the ends of the periods that it covers, as with sums of rain.

The time coordinate has `end` too if that holds for all variables, and `mixed` if it holds for some.
"""
_ORIGIN = re.compile(
    r"(?:(?P<year>[-+]?\d{1,7}?)(?:[-/.](?P<month>\d\d?)(?:[-/.](?P<day>\d\d?))?)?|(?P<packed>\d{8}))"
    r"(?:[T_ ]+(?P<hour>\d\d?)(?::?(?P<minute>\d\d?)(?::?(?P<second>\d\d?(?:\.\d*)?))?)?(?: ?(?P<half>[AP]M))?)?"
    r" ?\(?(?:Z|UTC?|GMT)?(?: ?(?P<sign>[-+ ])(?P<zone_hours>\d\d?)(?::?(?P<zone_minutes>\d\d))?)?\)?(?: ?UTC)?",
    re.IGNORECASE,
)
_ROUND_STEPS = [seconds * 10**6 for seconds in (86400, 3600, 1800, 900, 600, 300, 60, 1)]
_AT_ONCE = 1 << 18  # decoding takes several times the memory of its result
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
            flat_values, flat_known, flat_ticks = values.reshape(-1), np.reshape(known, -1), ticks.reshape(-1)
            for start in range(0, max(values.size, 1), _AT_ONCE):
                block = slice(start, start + _AT_ONCE)
                flat_ticks[block][flat_known[block]] = decode(flat_values[block][flat_known[block]], units, calendar)
    except (ValueError, TypeError, OverflowError) as error:
        raise DataError(f"time units '{units}' in calendar '{calendar}' cannot be read: {error}") from error
    if calendar == "proleptic_gregorian" and np.all(ticks >= _GREGORIAN_START, where=known):
        calendar = "standard"  # the two agree since 1582
    return ticks, calendar


def _from_months(values: NDArray[Any], units: str, calendar: str) -> NDArray[np.int64]:
    """Months and years of the calendar, as those who write such units mean; a fraction is of that month."""
    unit, _, origin = units.lower().partition(" since ")
    local, ahead = _origin(origin)
    epoch = cftime.num2date(0, f"days since {local}", calendar)
    months = np.round(values.astype(np.float64) * (1 if "mon" in unit else 12), 6)

    def tick(count: int) -> int:
        years, month = divmod(epoch.month - 1 + count, 12)
        first = epoch.replace(year=epoch.year + years, month=month + 1, day=1)
        return int(cftime.date2num(first, TICK_UNITS, calendar)) + (min(epoch.day, first.daysinmonth) - 1) * _DAY

    whole = np.floor(months).astype(np.int64)
    starts, ends = (np.array([tick(count + more) for count in whole.tolist()], np.int64) for more in (0, 1))
    return np.asarray(starts + np.rint((months - whole) * (ends - starts) / 1e6).astype(np.int64) * 10**6 - ahead)


def _origin(text: str) -> tuple[str, int]:
    """An origin in the one form that cftime reads whole, and the microseconds by which its zone is ahead of UTC.

    cftime passes over whatever it does not expect, such as an hour without minutes, or `UTC+8`.
    """
    if not (match := _ORIGIN.fullmatch(text.strip())):
        raise ValueError(f"'{text}' is not a date with an optional time and an offset from UTC, such as +08:00")
    part = {name: found or "" for name, found in match.groupdict().items()}
    date = [part["year"], part["month"] or "1", part["day"] or "1"]
    if packed := part["packed"]:
        date = [packed[:4], packed[4:6], packed[6:]]
    hour = int(part["hour"] or 0)
    if part["half"]:
        hour = hour % 12 + (12 if part["half"].upper() == "PM" else 0)
    minutes_ahead = int(part["zone_hours"] or 0) * 60 + int(part["zone_minutes"] or 0)
    ahead = minutes_ahead * (-60 if part["sign"] == "-" else 60) * 10**6
    if hour == 24:
        hour, ahead = 0, ahead - _DAY
    return f"{'-'.join(date)} {hour}:{part['minute'] or 0}:{part['second'].rstrip('.') or 0}", ahead


def _from_absolute(values: NDArray[Any], units: str, calendar: str) -> NDArray[np.int64]:
    days = values.astype(np.int64)
    dates = [cftime.datetime(day // 10000, day // 100 % 100, day % 100, calendar=calendar) for day in days.tolist()]
    midnights = np.array([cftime.date2num(date, TICK_UNITS, calendar) for date in dates], np.int64)
    return np.asarray(midnights + np.rint((values - days) * 86400).astype(np.int64) * 10**6)


def _from_steps(values: NDArray[Any], units: str, calendar: str) -> NDArray[np.int64]:
    # cftime has no nanoseconds, but the epoch is all that is needed from it then.
    nano = units.lower().startswith("nanosecond")
    unit, origin = re.split(" since ", units, maxsplit=1, flags=re.IGNORECASE)
    local, ahead = _origin(origin)
    dates = cftime.num2date([0, 1], f"{'microseconds' if nano else unit} since {local}", calendar)
    epoch, following = (int(tick) - ahead for tick in cftime.date2num(dates, TICK_UNITS, calendar))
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


def tidied(ticks: NDArray[np.int64], blur: float = 0) -> NDArray[np.int64]:
    """Ticks on the round times that all of them just miss, as when a model has summed 1/24 of a day at each step.

    `blur` is how far apart the times lie that their stored type can tell, in microseconds. Times that all miss by
    the same round amount, as 23:59:59 does, are meant so.
    """
    known = ticks[ticks != MISSING] if (ticks == MISSING).any() else ticks.reshape(-1)
    if not (known % (60 * 10**6)).any():
        return ticks
    step = _rising_step(known if (known[1:] > known[:-1]).all() else np.unique(known), 0.5, "higher") or np.inf
    # Steps of a minute or more may miss by a two-hundredth, up to 30 s. Shorter ones may miss by 100 microseconds.
    slack = min(step / 200, 30e6) if 59e6 < step < np.inf else 100
    if blur > 1e6:
        slack += blur / 2 + 1e6
    for unit in [unit for unit in _ROUND_STEPS if 2.5 * slack < unit <= 1.01 * step + 2 * slack]:
        if not (known % unit).any():
            return ticks
        misses = (known + unit // 2) % unit - unit // 2
        first = int(misses[0])
        by_milliseconds = abs(first) > 2 and abs((first + 2) % 1000 - 2) <= 2  # to within two microseconds
        is_round = (misses == -1).all() or (misses.all() and by_milliseconds)
        is_shift = blur <= 1e6 and np.ptp(misses) <= 2 and is_round
        if np.abs(misses).max() <= slack and not is_shift:
            return np.where(ticks == MISSING, MISSING, (ticks + unit // 2) // unit * unit)
    return ticks


def within_periods(labels: NDArray[Any], attrs: Mapping[Any, Any]) -> NDArray[Any]:
    """For each step, a date within the period that it stands for. A mean of July may well be stamped 1 August."""
    if attrs.get(STAMP) != "end" or not labels.size or not is_time(labels):
        return labels
    return np.asarray(labels - (np.timedelta64(1, "s") if labels.dtype.kind == "M" else datetime.timedelta(seconds=1)))


def to_ticks(dates: NDArray[Any]) -> tuple[NDArray[np.int64], str]:
    if dates.dtype.kind == "M":
        return dates.astype("datetime64[us]").view(np.int64), "standard"
    calendar = dates.flat[0].calendar
    return np.asarray(cftime.date2num(dates, TICK_UNITS, calendar), dtype=np.int64), calendar


def from_ticks(ticks: NDArray[np.int64], calendar: str) -> NDArray[Any]:
    """Dates as xarray would decode them: datetime64 where that can hold them, else cftime objects."""
    if calendar == "standard" and (np.abs(ticks) < _NANOSECOND_RANGE).all():
        return ticks.astype(np.int64, copy=False).view("datetime64[us]").astype("datetime64[ns]")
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


def continued(labels: NDArray[Any], place: int, step: float, count: int) -> NDArray[Any]:
    """The `count` labels that would follow the one at `place`. `step` is in the units of `as_numbers`."""
    last, counts = labels[place : place + 1], np.arange(1, count + 1)
    if last.dtype.kind == "m":
        return np.asarray(last + np.timedelta64(round(step), "us") * counts)
    if not is_time(last):
        return np.asarray(last + (step if last.dtype.kind == "f" else round(step)) * counts)
    ticks, calendar = to_ticks(last)
    months = step / _MONTH
    if months < 0.9 or abs(months / round(months) - 1) >= 0.1 or _ignore_the_calendar(labels, step):
        ticks = ticks + round(step) * counts
    else:  # months and years differ in length, so they are counted on the calendar
        date = cftime_from_ticks(ticks, calendar)[0]
        ticks = to_ticks(np.array([_months_later(date, i * round(months)) for i in counts.tolist()]))[0]
    return ticks.astype("M8[us]") if last.dtype.kind == "M" else cftime_from_ticks(ticks, calendar)


def _ignore_the_calendar(dates: NDArray[Any], step: float) -> bool:
    """Whether dates are always exactly `step` apart, and so drift through the months, as every 30th day does."""
    ticks, calendar = to_ticks(dates)
    steps = np.diff(ticks)[~breaks(ticks, step)]
    if not steps.size or (steps != round(step)).any():
        return False
    days = cftime_from_ticks(ticks, calendar)
    return len({date.day for date in days}) > 1 and any(date.day != date.daysinmonth for date in days)


def _months_later(date: Any, months: int) -> Any:
    years, month = divmod(date.month - 1 + months, 12)
    first = date.replace(year=date.year + years, month=month + 1, day=1)
    at_end = date.day == date.daysinmonth
    return first.replace(day=first.daysinmonth if at_end else min(date.day, first.daysinmonth))


def usual_step(times: NDArray[Any]) -> float:
    """The step of a time axis. The lower quartile, so that neither gaps nor a stray short step set it."""
    return _rising_step(times, 0.25, "lower")


def _rising_step(times: NDArray[Any], quantile: float, method: Literal["lower", "higher"]) -> float:
    """A quantile of the steps that go forward; 0 if none does."""
    steps = np.diff(times)
    steps = steps if (steps > 0).all() else steps[steps > 0]
    return float(np.quantile(steps, quantile, method=method, overwrite_input=True)) if steps.size else 0.0


def short_steps(times: NDArray[Any]) -> NDArray[np.intp]:
    """The steps that their successor follows too soon, as where a restart has written one a second time."""
    step = _rising_step(times, 0.5, "higher")
    return np.flatnonzero(np.diff(times) < step / 1.25) if step else np.empty(0, np.intp)


def breaks(times: NDArray[Any], step: float | None = None) -> NDArray[np.bool_]:
    """For each pair of neighbours, whether they are not one step apart. Months count as equal steps."""
    if is_time(times):
        times = to_ticks(times)[0]
    elif times.dtype.kind in "mu":
        times = times.astype(np.int64)
    step = usual_step(times) if step is None else step
    steps = np.diff(times)
    return np.asarray(~((steps < 1.5 * step) & (steps * 1.5 > step)))
