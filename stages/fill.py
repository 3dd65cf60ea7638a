"""`fill`: numbers in place of missing values."""

from __future__ import annotations

import functools
import warnings
from typing import Any, Literal, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import PositiveInt, model_validator

from pipeline import ConfigError, Context, DataError, Index, Transform, axes, moments, quantities, times
from stages.arguments.variables import check_variables
from stages.coordinates.indexes import find_time_axis, rows_are_times, time_axis
from stages.coordinates.matching import comparable

Summary = dict[str, NDArray[np.float64]]


class Fill(Transform):
    """First from neighbouring times, if `method` is given; then with `value`, if that is."""

    cheap = True
    keeps_units = True

    value: float | Literal["mean"] | None = None
    """A number, or the mean of the training split for each variable and level."""
    method: Literal["previous", "linear"] | None = None
    """Carry the last value forward, or interpolate. Neither crosses a split, a trajectory or a gap."""
    halo: PositiveInt = 1  # type: ignore[misc]
    """How many steps away a neighbour may be."""
    variables: tuple[str, ...] | None = None
    """By default all that can be missing."""
    mask: bool = False
    """Add a flag `<variable>_missing` that says where values were missing."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.value is None and self.method is None:
            raise ConfigError("fill needs `value` or `method`", hint="e.g. value: 0, value: mean or method: linear")
        if self.method is None and self.halo > 1:
            raise ConfigError("`halo` does nothing without `method`", hint="add method: linear", field="halo")
        return self

    @property
    def has_fit(self) -> bool:
        return self.value == "mean"

    def fit(self, data: xr.Dataset) -> Summary:
        return moments.summarize_rows(data[self._chosen(data)], self.sample_axis)

    def merge_fits(self, a: Summary, b: Summary) -> Summary:
        return {name: moments.merge(a[name], b[name]) for name in a}

    def finish_fit(self, summary: Summary, template: xr.Dataset) -> dict[str, xr.Variable]:
        levels, state = axes.level_axes(template) - {self.sample_axis}, {}
        for name in self._chosen(template):
            found = summary[name] if name in summary else moments.summarize(template.variables[name], levels)
            if not found[0].all():
                raise DataError(
                    f"'{name}' has a level without any value to take a mean of", hint="give a number as `value`"
                )
            state[name] = xr.Variable([dim for dim in template[name].dims if dim in levels], found[1])
        return state

    def output_template(self, context: Context) -> xr.Dataset:
        template = context.templates["input"]
        if self.method:
            find_time_axis(context.indexes["input"], template, "method")
        for name in self._chosen(template):
            if self.value == "mean" and (kind := quantities.kind_of(template[name].attrs)) != "measurement":
                message = f"fill: '{name}' is a {kind}, which has no plain mean, so it stays missing"
                warnings.warn(f"{message}; give it a number in a `fill` of its own", stacklevel=1)
        return self.bound(context).apply(template)

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        changed, time = {}, time_axis(data, self.sample_axis)
        for name in self._chosen(data):
            variable = data.variables[name]
            values, holes = variable.values, np.isnan(variable.values)
            if holes.any() and self.method and time in variable.dims:
                values = self._from_neighbours(variable, data, time)
            if holes.any() and (filler := self._filler(name, variable)) is not None:
                values = np.where(np.isnan(values), filler, values).astype(variable.dtype)
            changed[name] = variable.copy(data=values)
            if self.mask:
                changed[f"{name}_missing"] = xr.Variable(variable.dims, holes)
        return data.assign(changed)

    def _filler(self, name: str, variable: xr.Variable) -> Any:
        """What stands in for a value that no neighbour gives; None if it stays missing."""
        if not self.has_fit:
            return self.value
        has_mean = self.state and quantities.kind_of(variable.attrs) == "measurement"
        return self.state[name].set_dims(variable.dims).values if has_mean else None

    def _chosen(self, data: xr.Dataset) -> list[str]:
        check_variables(self.variables or (), data)
        return [str(name) for name in self.variables or data.data_vars if data[name].dtype.kind == "f"]

    def halo_stops(self, index: Index) -> NDArray[np.int64]:
        if self.method and rows_are_times(index):
            return index.seams
        # No value comes from another row, so only those seams count that released keys were made with.
        kept = {axes.SPLIT, axes.TIME} if index.axis == axes.TIME else {axes.SPLIT}
        return _only(index, frozenset(kept)).seams

    def identify_rows(self, rows: range, context: Context) -> Any:
        index = context.indexes["input"]
        along_rows = self.method and rows_are_times(index) and index.axis in index.coords
        return [super().identify_rows(rows, context), _step(index) if along_rows else None]

    def _from_neighbours(self, variable: xr.Variable, data: xr.Dataset, time: str) -> NDArray[Any]:
        values, axis, kind = variable.values, variable.get_axis_num(time), quantities.kind_of(variable.attrs)
        when = comparable(data[time].values)[0]
        along_rows = self.sample_axis == time  # then the halo has stopped at every seam already
        seams = np.zeros(0) if along_rows else Index.of(data, time).seams
        stretch = np.searchsorted(seams, np.arange(len(when)), "right")
        series = np.moveaxis(values, axis, 0)
        rows, *rest = np.nonzero(np.isnan(series))

        def nearest(direction: int) -> tuple[NDArray[Any], NDArray[Any]]:
            """For each hole, the nearest value within the halo on one side, and the step that has it."""
            found, at = np.full(len(rows), np.nan), rows.copy()
            for distance in range(1, min(self.halo, len(series)) + 1):
                there = np.clip(rows + direction * distance, 0, len(series) - 1)
                is_wanted = np.isnan(found) & (stretch[there] == stretch[rows])
                found[is_wanted], at[is_wanted] = series[(there, *rest)][is_wanted], there[is_wanted]
            return found, at

        filled, first = nearest(-1)
        if self.method == "linear":
            after, last = nearest(1)
            with np.errstate(invalid="ignore", divide="ignore"):
                share = (when[rows] - when[first]) / (when[last] - when[first])
            if kind == "direction":
                after = quantities.nearest_turn(after, filled, variable.attrs)
                filled = (filled + (after - filled) * share) % quantities.turn(variable.attrs)
            elif kind == "measurement":
                filled += (after - filled) * share
            else:  # no code lies between two others, so the nearer one stands
                filled = np.where(np.isnan(filled + after), np.nan, np.where(share > 0.5, after, filled))
        out = series.copy()
        out[(rows, *rest)] = filled
        return np.moveaxis(out, 0, axis)


@functools.lru_cache(maxsize=8)
def _only(index: Index, names: frozenset[str]) -> Index:
    return Index(index.axis, index.size, {name: label for name, label in index.coords.items() if name in names})


@functools.lru_cache(maxsize=8)
def _step(index: Index) -> float:
    return times.usual_step(comparable(index.coords[index.axis].values)[0])
