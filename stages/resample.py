"""`resample`: longer steps of time, such as daily means of hourly data."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import cftime
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import field_validator

from pipeline import ConfigError, Context, DataError, DataStage, Index, Role, Rows, Surveyor, axes, times
from stages.arguments.variables import check_variables
from stages.coordinates import matching
from stages.coordinates.indexes import with_known
from stages.coordinates.periods import SECONDS

How = Literal["mean", "sum", "min", "max", "first", "last"]
_EVERY = re.compile(r"(\d*) ?([a-z]+)")
_MONTHS = {"month": 1, "y": 12, "year": 12}


@dataclass(frozen=True)
class _Bins:
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    labels: NDArray[Any]


class Resample(DataStage):
    """Reduces each period to one step, labelled by the period's start. A missing value makes its period missing."""

    input: DataStage
    every: str
    """`6h`, `1 day`, `month`, `3 months`, `year`; or `4 steps`, which needs no dates."""
    how: How | dict[str, How] = "mean"
    """For all variables, or by variable, where the others get `mean`."""
    partial: Annotated[Literal["drop", "keep"], Role.PICKS_ROWS] = "drop"
    """Periods that the data covers only in part, whose sums and means would be biased."""

    @field_validator("every")
    @classmethod
    def _check(cls, text: str) -> str:
        count, unit = _parse(text)
        return f"{count} {unit}"

    def survey(self, surveyor: Surveyor) -> dict[str, _Bins]:
        return {}  # a place for the periods, which last as long as the plan

    def output_index(self, context: Context) -> Index:
        index = context.indexes["input"]
        if index.axis != axes.TIME:  # time lies inside each row
            return index
        bins, coords = self._rows(context), {}
        if axes.TIME in index.coords:
            coords[axes.TIME] = xr.Variable(axes.TIME, bins.labels, index.coords[axes.TIME].attrs)
        if axes.SPLIT in index.coords:  # a period that lies in two splits is in neither
            splits = index.coords[axes.SPLIT].values
            changes = np.concatenate([[0], np.cumsum(splits[1:] != splits[:-1])])
            whole = changes[bins.starts] == changes[bins.stops - 1]
            coords[axes.SPLIT] = xr.Variable(axes.TIME, np.where(whole, splits[bins.starts], ""))
        return with_known(replace(index, size=len(bins.starts), coords=coords), {})

    def output_template(self, context: Context) -> xr.Dataset:
        template = context.templates["input"]
        if axes.TIME not in template.dims:
            raise ConfigError("the data has no axis 'time'", hint="`rename` the axis that is time", field="input")
        check_variables(self.how if isinstance(self.how, dict) else (), template, "how")
        return self.compute(range(0), {"input": template}, context)

    def rows_needed(self, rows: range, context: Context) -> Mapping[str, Rows]:
        if context.indexes["input"].axis != axes.TIME:
            return {"input": rows}
        bins = self._rows(context)
        return {"input": range(int(bins.starts[rows.start]), int(bins.stops[rows.stop - 1]))}

    def identify_rows(self, rows: range, context: Context) -> Any:
        return None if context.indexes["input"].axis == axes.TIME else self.partial

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        data = inputs["input"]
        if context.indexes["input"].axis == axes.TIME:
            bins, own = self._rows(context), slice(rows.start, rows.stop)
            starts, stops, coords = (
                bins.starts[own] - bins.starts[rows.start],
                bins.stops[own] - bins.starts[rows.start],
                {},
            )
        else:
            bins = self._bins(data[axes.TIME].values, report=not rows)
            starts, stops = bins.starts, bins.stops
            coords = {axes.TIME: (axes.TIME, bins.labels, data[axes.TIME].attrs)} if axes.TIME in data.coords else {}
        reduced = {
            name: _reduce(
                array.variable,
                starts,
                stops,
                self.how.get(str(name), "mean") if isinstance(self.how, dict) else self.how,
            )
            for name, array in data.data_vars.items()
            if axes.TIME in array.dims
        }
        return data.drop_dims(axes.TIME).assign(reduced).assign_coords(coords)

    def _rows(self, context: Context) -> _Bins:
        found: dict[str, _Bins] = context.survey
        if not found:
            index = context.indexes["input"]
            labels = index.coords[axes.TIME].values if axes.TIME in index.coords else np.arange(index.size)
            found["bins"] = self._bins(labels, report=True)
        return found["bins"]

    def _bins(self, labels: NDArray[Any], report: bool) -> _Bins:
        (count, unit), (steps, calendar) = _parse(self.every), matching.comparable(labels)
        if (steps[1:] <= steps[:-1]).any():
            raise DataError("time does not rise from step to step", field="input")
        if unit == "step":
            starts = np.arange(0, len(steps), count)
            stops, names = np.minimum(starts + count, len(steps)), labels[starts]
            broken = np.concatenate([[0], np.cumsum(times.breaks(steps))])
            whole = (stops - starts == count) & (broken[starts] == broken[stops - 1])
        elif calendar is None:
            raise ConfigError(f"time has no dates, so it has no {unit}s", hint="write it like `4 steps`", field="every")
        else:
            begins, ends = _periods(labels, steps, calendar, count, unit)
            starts = np.flatnonzero(np.diff(begins, prepend=begins[0] - 1))
            stops, begins, ends = np.append(starts[1:], len(steps)), begins[starts], ends[starts]
            step, names = times.usual_step(steps), times.from_ticks(begins, calendar)
            if step > 1.2 * (ends - begins).max():
                raise ConfigError(
                    f"the data's step is longer than {self.every}", hint="resample only lengthens steps", field="every"
                )
            whole = stops - starts >= np.floor((ends - begins) / max(step, 1) + 1e-6)
            if step >= 28 * 86400e6 and unit in _MONTHS:  # months are of unequal length
                whole = stops - starts >= count * _MONTHS[unit] // round(step / (30.4 * 86400e6))
        if self.partial == "keep" or whole.all():
            return _Bins(starts, stops, names)
        first = matching.show(names[~whole][0])
        message = f"{np.count_nonzero(~whole)} periods of {self.every}, from {first}, are not complete"
        if not whole.any():
            raise DataError(message, hint="`partial: keep` accepts them", field="every")
        if report:
            warnings.warn(f"resample: {message}, and are left out; `partial: keep` accepts them", stacklevel=1)
        return _Bins(starts[whole], stops[whole], names[whole])


def _parse(text: str) -> tuple[int, str]:
    match = _EVERY.fullmatch(text.strip().lower())
    unit = match and (match[2].removesuffix("s") if len(match[2]) > 2 else match[2])
    if not match or unit not in (*SECONDS, *_MONTHS, "step") or int(match[1] or 1) < 1:
        raise ConfigError(
            f"'{text}' is not a period", hint="write it like 30min, 6h, 1 day, month, 3 months, year or 4 steps"
        )
    return int(match[1] or 1), str(unit)


def _periods(
    labels: NDArray[Any], ticks: NDArray[np.int64], calendar: str, count: int, unit: str
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The ticks at which each step's period begins and ends. They do not depend on where the data starts."""
    if unit in SECONDS:
        length = count * SECONDS[unit] * 10**6
        monday = 4 * 86400 * 10**6 if unit == "week" else 0
        begins = ticks - (ticks - monday) % length
        return begins, begins + length
    parts, length = xr.DataArray(labels).dt, count * _MONTHS[unit]
    months = parts.year.values.astype(np.int64) * 12 + parts.month.values - 1
    firsts, places = np.unique(months - months % length, return_inverse=True)

    def tick(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        dates = [cftime.datetime(month // 12, month % 12 + 1, 1, calendar=calendar) for month in numbers.tolist()]
        return times.to_ticks(np.array(dates, object))[0][places]

    return tick(firsts), tick(firsts + length)


def _reduce(variable: xr.Variable, starts: NDArray[np.int64], stops: NDArray[np.int64], how: How) -> xr.Variable:
    axis = variable.get_axis_num(axes.TIME)
    values, summed = np.moveaxis(variable.values, axis, 0), how in ("mean", "sum")
    out = np.empty(
        (len(starts), *values.shape[1:]), np.result_type(values.dtype, np.float32) if summed else values.dtype
    )
    for row, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        if how in ("first", "last"):
            out[row] = values[start if how == "first" else stop - 1]
        else:
            wide = {"dtype": np.result_type(values.dtype, np.float64)} if summed else {}
            out[row] = getattr(values[start:stop], how)(axis=0, **wide)
    return xr.Variable(variable.dims, np.moveaxis(out, 0, axis), variable.attrs)
