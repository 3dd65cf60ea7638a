"""`resample`: longer steps of time, such as daily means of hourly data."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import cftime
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import field_validator

from pipeline import (
    ConfigError,
    Context,
    DataError,
    DataStage,
    Index,
    Role,
    Rows,
    Surveyor,
    axes,
    limits,
    quantities,
    serial,
    times,
)
from stages.arguments.variables import check_variables
from stages.coordinates import matching
from stages.coordinates.indexes import PERIOD_LENGTH, find_time_axis, known_variables, rows_are_times, with_known
from stages.coordinates.periods import SECONDS, singular, without_stamp

How = Literal["mean", "sum", "min", "max", "first", "last", "mode"]
_EVERY = re.compile(r"(\d*) ?([a-z]+)")
_MONTHS = {"month": 1, "y": 12, "year": 12}
_DAY = SECONDS["day"] * 10**6  # in ticks


@dataclass(frozen=True)
class _Bins:
    """The steps in each period. A sum that is stamped at midnight lies in another day than an instant is."""

    starts: NDArray[np.int64]
    """`(2, period)`: for ordinary variables, and for those that are stamped at the ends of their periods."""
    stops: NDArray[np.int64]
    labels: NDArray[Any]

    def span(self, periods: range) -> range:
        return range(int(self.starts[:, periods.start].min()), int(self.stops[:, periods.stop - 1].max()))


class _Periods(NamedTuple):
    """One way to cut time. Each array has an entry for each period."""

    starts: NDArray[np.int64]
    """Its first step."""
    stops: NDArray[np.int64]
    labels: NDArray[Any]
    is_whole: NDArray[np.bool_]
    """Whether it has all its steps."""


class Resample(DataStage):
    """Reduces each period to one step, labelled by the period's start. A missing value makes its period missing.

    Weeks start on Monday, and quarters in January. Steps count equally, unless the source's bounds give them unequal
    lengths. A period that lies in two splits is in neither.
    """

    input: DataStage
    every: str
    """`6h`, `1 day`, `month`, `3 months`, `year`; or `4 steps`, which needs no dates."""
    how: How | dict[str, How] = "mean"
    """For all variables, or by variable, where the others get `mean`. Classes get `mode` for a mean or a sum."""
    partial: Annotated[Literal["drop", "keep"], Role.PICKS_ROWS] = "drop"
    """Periods that the data covers only in part, whose sums and means would be biased."""

    @field_validator("every")
    @classmethod
    def _check(cls, text: str) -> str:
        count, unit = _parse(text)
        return f"{count} {unit}"

    def input_labels(self, own: frozenset[Any]) -> list[Any]:
        return [(name, "averaged") for name, _ in own]

    def survey(self, surveyor: Surveyor) -> dict[str, _Bins]:
        return {}  # a place for the periods, which last as long as the plan

    def output_index(self, context: Context) -> Index:
        index = context.indexes["input"]
        if not rows_are_times(index):  # time lies inside each row
            return index
        bins, coords = self._rows(context), {}
        if index.axis in index.coords:
            coords[index.axis] = xr.Variable(index.axis, bins.labels, self._attrs(index.coords[index.axis]))
        if axes.SPLIT in index.coords:  # a period that lies in two splits is in neither
            splits = index.coords[axes.SPLIT].values
            changes = np.concatenate([[0], np.cumsum(splits[1:] != splits[:-1])])
            starts, stops = bins.starts.min(axis=0), bins.stops.max(axis=0)
            whole = changes[starts] == changes[stops - 1]
            coords[axes.SPLIT] = xr.Variable(index.axis, np.where(whole, splits[starts], ""))
        return with_known(replace(index, size=len(bins.labels), coords=coords), {})

    def output_template(self, context: Context) -> xr.Dataset:
        template = context.templates["input"]
        check_variables(self._by_variable, template, "how")
        for name, how in self._by_variable.items():
            if how in ("mean", "sum") and quantities.is_code(template[name].attrs):
                warnings.warn(
                    f"resample: '{name}' holds codes, and gets a {how} only because `how` names it", stacklevel=1
                )
        return self.compute(range(0), {"input": template}, context)

    def rows_needed(self, rows: range, context: Context) -> Mapping[str, Rows]:
        if not rows_are_times(context.indexes["input"]):
            return {"input": rows}
        return {"input": self._rows(context).span(rows)}

    def identify_rows(self, rows: range, context: Context) -> Any:
        if not rows_are_times(context.indexes["input"]):
            return self.partial
        lengths = self._lengths(rows, context)
        return None if lengths is None else serial.digest(lengths)

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        data, lengths, coords = inputs["input"], None, {}
        time = find_time_axis(context.indexes["input"], data, "input")
        if rows_are_times(context.indexes["input"]):
            bins, own = self._rows(context), slice(rows.start, rows.stop)
            first = bins.starts[:, rows.start].min()
            starts, stops = bins.starts[:, own] - first, bins.stops[:, own] - first
            lengths = self._lengths(rows, context)
        else:
            bins = self._bins(data[time].variable, report=not rows)
            starts, stops = bins.starts, bins.stops
            if time in data.coords:
                coords[time] = (time, bins.labels, self._attrs(data.variables[time]))
        reduced = {}
        for name, variable in data.data_vars.variables.items():
            if time in variable.dims:
                at_end = int(variable.attrs.get(times.STAMP) == "end")
                values = _reduce(variable, time, starts[at_end], stops[at_end], self._how(str(name), variable), lengths)
                reduced[name] = xr.Variable(variable.dims, values, without_stamp(variable.attrs))
        return data.drop_dims(time).assign(reduced).assign_coords(coords)

    @property
    def _by_variable(self) -> Mapping[str, How]:
        return self.how if isinstance(self.how, dict) else {}

    def _how(self, name: str, variable: xr.Variable) -> How:
        if name in self._by_variable:
            return self._by_variable[name]
        how: How = "mean" if isinstance(self.how, dict) else self.how
        kind = quantities.kind_of(variable.attrs)
        if how in ("mean", "sum") and kind != "measurement":
            return "mean" if kind == "direction" else "mode"
        return how

    def _keeps_stamp(self, time: xr.Variable) -> bool:
        """Periods of so many steps have no start to be labelled by, where each step is labelled by its end."""
        return _parse(self.every)[1] == "step" and time.attrs.get(times.STAMP) == "end"

    def _attrs(self, time: xr.Variable) -> dict[Any, Any]:
        return time.attrs if self._keeps_stamp(time) else without_stamp(time.attrs)

    def _lengths(self, rows: range, context: Context) -> NDArray[Any] | None:
        """How long each input step of these periods is, where a mean must weigh them: February counts less."""
        index = context.indexes["input"]
        lengths = known_variables(index).get(PERIOD_LENGTH)
        if lengths is None or not rows or not (isinstance(self.how, dict) or self.how == "mean"):
            return None
        span = self._rows(context).span(rows)
        return lengths[span.start : span.stop]

    def _rows(self, context: Context) -> _Bins:
        found: dict[str, _Bins] = context.survey
        if not found:
            index = context.indexes["input"]
            time = index.coords.get(index.axis, xr.Variable(index.axis, np.arange(index.size)))
            found["bins"] = self._bins(time, report=True)
        return found["bins"]

    def _bins(self, time: xr.Variable, report: bool) -> _Bins:
        steps, stamp = matching.comparable(time.values)[0], time.attrs.get(times.STAMP)
        if (steps[1:] <= steps[:-1]).any():
            raise DataError("time does not rise from step to step", field="input")
        if report and (short := times.short_steps(steps)).size:
            a, b = (matching.show(time.values[row]) for row in (short[0], short[0] + 1))
            warnings.warn(
                f"resample: the steps of time are uneven, first from {a} to {b}, and all count alike", stacklevel=1
            )
        plain = late = self._cut(times.within_periods(time.values, time.attrs))
        if stamp == "mixed" and _parse(self.every)[1] != "step":
            late = self._cut(times.within_periods(time.values, {times.STAMP: "end"}))
        begins = [matching.comparable(periods.labels)[0] for periods in (plain, late)]
        _, ours, theirs = np.intersect1d(begins[0], begins[1], return_indices=True)
        starts = np.stack([plain.starts[ours], late.starts[theirs]])
        stops = np.stack([plain.stops[ours], late.stops[theirs]])
        names = time.values[stops[0] - 1] if self._keeps_stamp(time) else plain.labels[ours]
        whole = plain.is_whole[ours] & late.is_whole[theirs]
        if self.partial == "keep" or (whole.size and whole.all()):
            return _Bins(starts, stops, names)
        first = matching.show(names[~whole][0] if whole.size else time.values[0])
        message = f"{np.count_nonzero(~whole) or 'the'} periods of {self.every}, from {first}, are not complete"
        if stamp == "mixed":
            message += " for the instants and the accumulated variables alike, whose bounds end at their times"
        if not whole.any():
            raise DataError(message, hint="`partial: keep` accepts them", field="every")
        if report:
            warnings.warn(f"resample: {message}, and are left out; `partial: keep` accepts them", stacklevel=1)
        return _Bins(starts[:, whole], stops[:, whole], names[whole])

    def _cut(self, labels: NDArray[Any]) -> _Periods:
        count, unit = _parse(self.every)
        steps, calendar = matching.comparable(labels)
        if unit == "step":
            starts = np.arange(0, len(steps), count)
            stops = np.minimum(starts + count, len(steps))
            broken = np.concatenate([[0], np.cumsum(times.breaks(steps))])
            whole = (stops - starts == count) & (broken[starts] == broken[stops - 1])
            return _Periods(starts, stops, labels[starts], whole)
        if calendar is None:
            raise ConfigError(f"time has no dates, so it has no {unit}s", hint="write it like `4 steps`", field="every")
        begins, ends = _ends_of_periods(labels, steps, calendar, count, unit)
        starts = np.flatnonzero(np.diff(begins, prepend=begins[0] - 1))
        stops, begins, ends = np.append(starts[1:], len(steps)), begins[starts], ends[starts]
        step = times.usual_step(steps)
        if step > 1.2 * (ends - begins).max():
            hint = "resample only lengthens steps"
            raise ConfigError(f"the data's step is longer than {self.every}", hint=hint, field="every")
        whole = stops - starts >= np.floor((ends - begins) / max(step, 1) + 1e-6)
        if step >= 28 * _DAY and unit in _MONTHS:  # months are of unequal length
            whole = stops - starts >= count * _MONTHS[unit] // round(step / (30.4 * _DAY))
        return _Periods(starts, stops, times.from_ticks(begins, calendar), whole)


def _parse(text: str) -> tuple[int, str]:
    match = _EVERY.fullmatch(text.strip().lower())
    unit = match and singular(match[2])
    if not match or unit not in (*SECONDS, *_MONTHS, "step") or int(match[1] or 1) < 1:
        raise ConfigError(
            f"'{text}' is not a period", hint="write it like 30min, 6h, 1 day, month, 3 months, year or 4 steps"
        )
    count = int(match[1] or 1)
    years = count * SECONDS[unit] // (366 * 86400) if unit in SECONDS else count * _MONTHS.get(unit, 0) // 12
    if years > limits.PERIOD_YEARS:
        raise ConfigError(f"'{text}' is too long a period: the limit is {limits.PERIOD_YEARS:,} years")
    return count, str(unit)


def _ends_of_periods(
    labels: NDArray[Any], ticks: NDArray[np.int64], calendar: str, count: int, unit: str
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The ticks at which each step's period begins and ends. They do not depend on where the data starts."""
    if unit in SECONDS:
        length = count * SECONDS[unit] * 10**6
        monday = 4 * _DAY if unit == "week" else 0  # ticks count from a Thursday
        begins = ticks - (ticks - monday) % length
        return begins, begins + length
    parts, length = xr.DataArray(labels).dt, count * _MONTHS[unit]
    months = parts.year.values.astype(np.int64) * 12 + parts.month.values - 1
    firsts, places = np.unique(months - months % length, return_inverse=True)

    def tick(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        dates = [cftime.datetime(month // 12, month % 12 + 1, 1, calendar=calendar) for month in numbers.tolist()]
        return times.to_ticks(np.array(dates, object))[0][places]

    return tick(firsts), tick(firsts + length)


def _reduce(
    variable: xr.Variable,
    time: str,
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    how: How,
    lengths: NDArray[Any] | None,
) -> NDArray[Any]:
    axis = variable.get_axis_num(time)
    values, summed = np.moveaxis(variable.values, axis, 0), how in ("mean", "sum")
    dtype = np.result_type(values.dtype, np.float32) if summed else values.dtype
    out = np.empty((len(starts), *values.shape[1:]), dtype)
    is_angle = how == "mean" and quantities.kind_of(variable.attrs) == "direction"
    weights = lengths if how == "mean" and quantities.time_method(variable.attrs) in ("", "mean") else None
    for row, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        part = quantities.to_vectors(values[start:stop], variable.attrs) if is_angle else values[start:stop]
        if how in ("first", "last"):
            result = part[0 if how == "first" else -1]
        elif how == "mode":
            result = _mode(part)
        elif weights is not None:
            result = np.tensordot(weights[start:stop] / weights[start:stop].sum(), part, 1)
        elif summed:
            result = getattr(part, how)(axis=0, dtype=np.result_type(part.dtype, np.float64))
        else:
            result = getattr(part, how)(axis=0)
        out[row] = quantities.from_vectors(result, variable.attrs) if is_angle else result
    return np.moveaxis(out, 0, axis)


def _mode(values: NDArray[Any]) -> NDArray[Any]:
    """The commonest value along the first axis; of equally common ones, the smallest."""
    ordered = np.sort(values, axis=0)
    places = np.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
    starts_a_run = np.concatenate([np.ones_like(ordered[:1], bool), ordered[1:] != ordered[:-1]])
    run_lengths = places - np.maximum.accumulate(np.where(starts_a_run, places, 0), axis=0)
    commonest = np.take_along_axis(ordered, run_lengths.argmax(axis=0, keepdims=True), axis=0)[0]
    return np.asarray(np.where(ordered[-1] != ordered[-1], ordered[-1], commonest))  # NaN sorts last
