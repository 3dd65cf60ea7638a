"""Figures that `normalize` is given rather than fits: in the catalog, in files, or by the source."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import xarray as xr

from pipeline import ConfigError, Index, axes, same_unit
from stages.arguments.statistics import FILE, Given, Statistics, pick
from stages.coordinates.periods import Period
from stages.scaling.formula import Floats, Formula
from stages.sources import statistics as of_source

SOURCE = "source"


@dataclass(frozen=True)
class GivenFigures:
    inline: Mapping[str, Statistics]
    in_files: Mapping[str, Given]
    takes_the_sources: bool

    def origin(self, formula: Formula, data: xr.Dataset) -> str | None:
        """The field that gives a variable's figures, or `source`. None if they are to be fitted."""
        if formula.name in self.inline:
            return f"statistics.{formula.name}"
        if formula.name in self.in_files:
            return FILE
        if not self.takes_the_sources or formula.method not in ("zscore", "minmax"):
            return None
        return SOURCE if set(formula.keys) <= set(of_source.from_attrs(data[formula.name].attrs)) else None

    def figures(
        self, formula: Formula, data: xr.Dataset, per: Collection[str], separate: Collection[str]
    ) -> tuple[list[str], list[Floats]] | None:
        """Their axes and their values. `separate` has the axes along which a file may have separate ones."""
        if not (origin := self.origin(formula, data)):
            return None
        name, keys = formula.name, formula.keys
        if origin == SOURCE:
            first, second = (np.array(of_source.from_attrs(data[name].attrs)[key], float) for key in keys)
            return [], [first, second if formula.has_range or second > 0 else np.array(1.0)]
        given = self.inline.get(name) or self.in_files[name]
        if not isinstance(given, Statistics):
            return _from_arrays(formula, given, data[name], separate)
        given.check(name, formula.method, keys, origin)
        levels = [str(dim) for dim in data[name].dims if dim in {*axes.level_axes(data), *per}]
        figures = np.broadcast_arrays(*(np.array(getattr(given, key), float) for key in keys))
        if figures[0].ndim and [data.sizes[dim] for dim in levels] != [figures[0].size]:
            held = ", ".join(f"{data.sizes[dim]} of '{dim}'" for dim in levels) or "no levels"
            message = f"'{name}' is given {figures[0].size} figures, but has {held}"
            raise ConfigError(message, hint="give one number, or name its axis in `per`", field=origin)
        return levels if figures[0].ndim else [], list(figures)


def _from_arrays(
    formula: Formula, given: Mapping[str, xr.DataArray], variable: xr.DataArray, separate: Collection[str]
) -> tuple[list[str], list[Floats]]:
    name, pair = formula.name, []
    for key in formula.keys:
        if key not in given:
            hint = f"`{formula.method}` takes a file for each of {' and '.join(formula.keys)}"
            raise ConfigError(f"no file has the `{key}` of '{name}'", hint=hint, field=FILE)
        array, title = given[key], f"the `{key}` of '{name}'"
        if odd := [dim for dim in array.dims if dim not in separate or dim not in variable.dims]:
            hint = "name it in `per` if the data has it, and `rename` the data's axis if only the names differ"
            raise ConfigError(f"{title} has the axis '{odd[0]}'", hint=hint, field=FILE)
        theirs, ours = (str(own.attrs.get("units", "")) for own in (array, variable))
        if theirs and ours and not formula.is_warped and not same_unit(theirs, ours):
            hint = "convert the data, with `units` on fetch"
            raise ConfigError(f"{title} is in {theirs}, but the data is in {ours}", hint=hint, field=FILE)
        pair.append(pick(array, variable, title).variable)
    sizes = {str(dim): size for dim, size in variable.sizes.items() if any(dim in own.dims for own in pair)}
    first, second = (np.array(own.set_dims(sizes).values, float) for own in pair)
    if (second < (first if formula.has_range else 0)).any():
        hint = "`std` cannot be negative, nor `max` below `min`"
        raise ConfigError(f"the statistics of '{name}' cannot scale it", hint=hint, field=FILE)
    return list(sizes), [first, second if formula.has_range else np.where(second > 0, second, 1.0)]


def check_periods(variables: Collection[xr.DataArray], index: Index, split: str | None) -> None:
    """The source's figures must be of no rows that lie in another split than this one."""
    if split not in index.splits or len(index.splits) < 2:
        return
    accept = "`split: null` accepts that"
    noted = [of_source.from_attrs(variable.attrs) for variable in variables]
    for start, end in {(own.get("start"), own.get("end")) for own in noted}:
        if not (start and end and axes.TIME in index.coords):
            message = f"the source does not say which rows its statistics are of, so they may leak; {accept}"
            warnings.warn(f"normalize: {message}", stacklevel=1)
            continue
        inside = Period(start=start, end=end).holds(index.coords[axes.TIME].values)
        if others := sorted(set(index.coords[axes.SPLIT].values[inside].tolist()) - {split, ""}):
            raise ConfigError(
                f"the source's statistics are of {start} to {end}, which includes rows of '{others[0]}'",
                hint=f"start that split after {end}, or leave out `statistics` to fit them; {accept}",
                field="statistics",
            )
