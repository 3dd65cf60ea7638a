"""Ranges of labels as people write them, where an end includes the whole period that it names."""

from __future__ import annotations

import datetime
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import BeforeValidator, model_validator

from pipeline import ConfigError, axes, times, urls
from stages.arguments.options import Options

SECONDS = {"s": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600, "d": 86400, "day": 86400}
SECONDS |= {"week": 7 * 86400}
_DATE = re.compile(r"(\d{1,4})(?:-(\d\d?)(?:-(\d\d?)(?:[T ](\d\d?)(?::(\d\d)(?::(\d\d)(?:\.0*)?)?)?Z?)?)?)?")
_DURATION = re.compile(r"(-?\d+\.?\d*) ?([a-z]+)")
_FLAGS = {"true": True, "false": False, "1": True, "0": False}
_LIMITS = ((0, 9999), (1, 12), (1, 31), (0, 23), (0, 59), (0, 59))


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float | datetime.date | np.generic) else value


Bound = Annotated[str, BeforeValidator(_text)]


class Period(Options):
    """Dates (`2017`, `2017-06`, `2017-06-30T18`) on a time axis, `12h` on leads, else numbers. Both ends count."""

    start: Bound | None = None
    end: Bound | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_bare(cls, value: Any) -> Any:
        if cls is Period and isinstance(value, str | int | float):
            raise ConfigError(f"'{value}' is not a range", hint=f"write {{start: {value}, end: {value}}}")
        return value

    def holds(self, labels: NDArray[Any]) -> NDArray[np.bool_]:
        """Which of the labels lie in the period."""
        dated = times.is_time(labels)
        values = _date_numbers(labels) if dated else labels
        inside = np.ones(len(labels), bool)
        # The parts that a date leaves out are as low as can be in a start, and as high in an end.
        for text, filler, compare in ((self.start, 0, operator.ge), (self.end, 99, operator.le)):
            if text is None:
                continue
            if dated:
                inside &= compare(values, _date_number(text, filler))
            elif labels.dtype.kind in "OTU":  # as files are ordered: 9 before 10
                limit = urls.natural_key(text)
                inside &= np.array([compare(urls.natural_key(str(label)), limit) for label in labels.tolist()], bool)
            else:
                bound = as_label(text, labels)
                inside &= compare(values, bound) | _is_rounded(values, bound)
        return inside


def stamp_of(variables: Iterable[xr.Variable]) -> dict[str, str]:
    """The attribute that tells the time coordinate whether these variables are stamped at their periods' ends."""
    at_end = {variable.attrs.get(times.STAMP) == "end" for variable in variables if axes.TIME in variable.dims}
    return {times.STAMP: "mixed" if False in at_end else "end"} if True in at_end else {}


def without_stamp(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in attrs.items() if key != times.STAMP}


def _is_rounded(values: NDArray[Any], bound: Any) -> NDArray[np.bool_] | bool:
    """Whether labels are the bound but for rounding, as 0.1 + 0.2 is 0.3."""
    if values.dtype.kind != "f" or values.size < 2:
        return False
    step = np.diff(np.unique(values)).min(initial=abs(bound) or 1)
    return np.asarray(np.abs(values - np.float64(bound)) <= min(1e-6 * max(abs(bound), step), 1e-2 * step))


def _date_numbers(dates: NDArray[Any]) -> NDArray[np.int64]:
    """Dates as YYYYMMDDhhmmss, which orders them in any calendar."""
    parts = xr.DataArray(dates).dt
    total = np.zeros(len(dates), np.int64)
    for part in (parts.year, parts.month, parts.day, parts.hour, parts.minute, parts.second):
        total = total * 100 + part.values
    return total


def _date_number(text: str, filler: int) -> int:
    match = _DATE.fullmatch(text.strip())
    parts = [None if part is None else int(part) for part in match.groups()] if match else []
    if not parts or any(
        part is not None and not low <= part <= high for part, (low, high) in zip(parts, _LIMITS, strict=True)
    ):
        raise ConfigError(f"'{text}' is not a date", hint="write it like 2017, 2017-06, 2017-06-30 or 2017-06-30T18:00")
    total = 0
    for part in parts:
        total = total * 100 + (filler if part is None else part)
    return total


def _duration(text: str) -> np.timedelta64:
    match = _DURATION.fullmatch(text.strip().lower())
    seconds = SECONDS.get(singular(match[2])) if match else None
    if match is None or seconds is None:
        raise ConfigError(f"'{text}' is not a duration", hint="write it like 30min, 6h or 2 days")
    return np.timedelta64(round(float(match[1]) * seconds * 10**6), "us")


def singular(unit: str) -> str:
    """`days` is `day`, but neither `s` nor `ms` is a plural."""
    return unit.removesuffix("s") if len(unit) > 2 else unit


def as_label(text: str, labels: NDArray[Any]) -> Any:
    """What some text means among labels that are no dates."""
    if labels.dtype.kind == "m":
        return _duration(text)
    if labels.dtype.kind == "b":
        if text.lower() not in _FLAGS:
            raise ConfigError(f"'{text}' is neither true nor false")
        return _FLAGS[text.lower()]
    if labels.dtype.kind not in "iuf":
        return text
    try:
        return float(text)  # a Python float is compared in the labels' own precision
    except ValueError:
        hint = f"its labels are numbers from {labels.min()} to {labels.max()}"
        raise ConfigError(f"'{text}' is not a number, and the axis has no dates", hint=hint) from None
