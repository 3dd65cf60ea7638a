"""`normalize`: scaling by the statistics of the training split, or by given ones."""

from __future__ import annotations

import functools
import itertools
import random
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, PrivateAttr, model_validator

from pipeline import (
    ConfigError,
    Context,
    DataError,
    Index,
    Role,
    Rows,
    Surveyor,
    Transform,
    Url,
    View,
    Views,
    axes,
    moments,
    quantities,
    same_unit,
    suggest,
    times,
)
from stages.arguments.statistics import FILE, FigureName, Given, pick, read_text
from stages.arguments.statistics import Statistics as Statistics
from stages.arguments.variables import check_variables
from stages.coordinates.periods import Period
from stages.fetch.whole import read_whole
from stages.resample import Resample
from stages.sources import statistics as of_source

Summary = dict[str, NDArray[np.float64]]
Method = Literal["zscore", "minmax", "log", "signed_log"]

MONTH, POINT, SOURCE = "month", "point", "source"
_MOST_REPORTED = 64
_ADDED_ATTRS = (
    "units",
    "physical_units",
    "normalize_method",
    *(f"normalize_{k}" for k in ("mean", "std", "min", "max")),
)


class Normalize(Transform):
    """By default `(x - mean) / std` for each variable and level, with the population standard deviation.

    NaN is skipped and stays NaN; a constant field becomes 0. The state maps each variable to its `mean`
    and `std` (or `min` and `max`), which the stored variable also carries in its attributes if they are few.
    """

    cheap = True
    cheaper_fit = "`sample: 200` fits on only 200 rows, and given `statistics` need none"

    variables: tuple[str, ...] | None = None
    """By default all but classes, masks and indices, and whole numbers with one value a row, which are labels."""
    split: str | None = "train"
    """The rows to take statistics from; null for all. Data that was never split is used whole."""
    method: Method | dict[str, Method] = "zscore"
    """For all variables, or by variable. `minmax` maps to 0..1; `log` is the z-score of `log(x + epsilon)`,
    and `signed_log` that of `sign(x) * log(1 + |x| / epsilon)`."""
    epsilon: PositiveFloat | dict[str, PositiveFloat] | None = None
    """In the variable's units. By default 0 for `log` and 1 for `signed_log`."""
    per: Annotated[tuple[str, ...] | None, Role.UNORDERED] = None
    """What keeps separate statistics: axes, `point` (every axis but time and the sample axis) and `month`.
    By default the level axes, which `month` keeps too."""
    sample: PositiveInt | None = None
    """Fit on only this many rows of the split: one at random from each of as many equal stretches."""
    seed: NonNegativeInt | None = None
    """It picks the rows of `sample`. By default 0."""
    statistics: Annotated[dict[str, Statistics] | Literal["source"], Role.UNORDERED] = Field(default_factory=dict)
    """Figures to use instead of fitted ones: `{air: {mean: 281, std: 16}}`. `source` takes those in the store."""
    statistics_file: Url | dict[FigureName, Url] | None = None
    """Such figures in a JSON or YAML file. Or a netCDF or zarr file for each figure: `{mean: a.nc, std: b.nc}`."""

    _in_files: Mapping[str, Given] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, given in self._inline.items():
            keys, method = self._keys(name), self._method(name)
            if set(given.model_dump(exclude_none=True)) != set(keys):
                message = f"`{method}` takes `{keys[0]}` and `{keys[1]}`"
                raise ConfigError(message, hint="give those two", field=f"statistics.{name}")
            given.check(name, method, keys, f"statistics.{name}")
        if self.statistics == SOURCE and self.per:
            message = "a source's statistics are one figure for each variable"
            raise ConfigError(message, hint="leave out `per`, or else `statistics`", field="per")
        return self

    @property
    def has_fit(self) -> bool:
        """Whether any statistics may come from the data."""
        return self.variables is None or not set(self.variables) <= set(self._inline)

    def survey(self, surveyor: Surveyor) -> Mapping[str, Given] | None:
        if not isinstance(self.statistics_file, dict):
            return read_text(surveyor.storage, self.statistics_file) if self.statistics_file else None
        found: dict[str, dict[str, xr.DataArray]] = {}
        for key, url in self.statistics_file.items():
            for name, array in read_whole(surveyor.storage, url).data_vars.items():
                found.setdefault(str(name), {})[key] = array
        return found

    def bound(self, context: Context) -> Self:
        bound = super().bound(context)
        bound._in_files = context.survey if self.statistics_file and context.survey else {}
        return bound

    def input_labels(self, own: frozenset[Any]) -> list[Any]:
        return [*own, *((name, "scaled") for name, _ in own if self.variables is None)]

    def fit_rows(self, context: Context) -> tuple[str, Rows]:
        # Given statistics need only the units and the levels, which one row shows.
        source, rows = super().fit_rows(context) or (self._fitted_input, range(1))
        return source, _sampled(rows, self.sample, self.seed or 0) if self.sample else rows

    def fit_reads_rows(self, template: xr.Dataset) -> bool:
        return type(self).fit is not Normalize.fit or bool(self._fitted(template))

    def fit(self, data: xr.Dataset) -> Summary:
        return {name: self._summarize(data, name) for name in self._fitted(data)}

    def fit_from_moments(self, moments: Mapping[str, NDArray[np.float64]], template: xr.Dataset) -> Summary | None:
        names = self._chosen(template)
        if self.per is not None or type(self).fit is not Normalize.fit or any("log" in self._method(n) for n in names):
            return None  # the stored moments are of the plain values, by level
        return {name: moments[name] for name in self._fitted(template) if name in moments}

    def merge_fits(self, a: Summary, b: Summary) -> Summary:
        return {name: moments.merge(a[name], b[name]) for name in a}

    def finish_fit(self, summary: Summary, template: xr.Dataset) -> dict[str, xr.Dataset]:
        state = {}
        for name in self._chosen(template):
            if given := self._given(template, name):
                dims, figures = given
            else:
                found = summary[name] if name in summary else self._summarize(template, name)
                dims, figures = self._kept(template, name), _figures(name, found, self._keys(name))
                if MONTH in dims and self._is_monthly(template, name):
                    seen = found[0].reshape(12, -1).any(axis=1).reshape(12, *[1] * (len(dims) - 1))
                    figures = [np.where(seen, own, np.nan) for own in figures]
            coords = {dim: template[dim].values for dim in dims if dim in template.coords}
            coords.update({MONTH: np.arange(1, 13)} if MONTH in dims and MONTH not in template.dims else {})
            statistics = {key: (dims, own) for key, own in zip(self._keys(name), figures, strict=True)}
            state[name] = xr.Dataset(statistics, coords, {"units": template[name].attrs.get("units", "")})
        return state

    def fit_metrics(self, state: Mapping[str, xr.Dataset]) -> dict[str, float]:
        figures: dict[str, float] = {}
        for name, fitted in state.items():
            first = fitted[self._keys(name)[0]]
            for place in np.ndindex(first.shape) if first.size <= _MOST_REPORTED else ():
                levels = [f"{dim}={fitted[dim].values[i]}" for dim, i in zip(first.dims, place, strict=True)]
                for key in self._keys(name) if np.isfinite(first.values[place]) else ():
                    figures["/".join([name, *levels, key])] = float(fitted[key].values[place])
        return figures

    def output_template(self, context: Context) -> xr.Dataset:
        template, bound = context.templates["input"], self.bound(context)
        if context.state is not None:
            return bound.apply(template)
        names = self._chosen(template)
        for name in [name for name in names if quantities.is_code(template[name].attrs)]:
            warnings.warn(
                f"normalize: '{name}' holds codes, and is scaled only because `variables` lists it", stacklevel=1
            )
        for field in ("method", "epsilon", "statistics"):
            for name in getattr(self, field) if isinstance(getattr(self, field), dict) else ():
                if name not in names:
                    raise ConfigError(
                        f"'{name}' is not scaled here", hint=suggest(name, names, "variables"), field=field
                    )
        known = {*map(str, template.dims), MONTH, POINT} - {bound.sample_axis}
        for dim in set(self.per or ()) - known:
            raise ConfigError(f"there are no statistics per '{dim}'", hint=suggest(dim, known), field="per")
        dated = axes.TIME in template.coords and template[axes.TIME].dtype.kind in "MO"
        if MONTH in (self.per or ()) and MONTH not in template.dims and not dated:
            raise ConfigError("the data has no dates, and so no months", field="per")
        bound._check_given(context)
        return template.assign({name: template[name].astype(_dtype(template[name])) for name in names})

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        changed = {}
        for name in self._chosen(data):
            if name not in self.state and data[name].isnull().all():
                continue  # it stands in for a label that new data lacks
            array, (centre, scale), fitted = data[name], self._statistics(data, name), self.state[name]
            own, theirs = (str(part.attrs.get("units", "")) for part in (array, fitted))
            if own and theirs and not same_unit(own, theirs):
                hint = "convert one of them, with `units` on fetch"
                raise DataError(f"'{name}' is in {own}, but its statistics are in {theirs}", hint=hint)
            attrs = {**array.attrs, "units": "1", "physical_units": fitted.attrs["units"]}
            attrs |= {"normalize_method": method} if (method := self._method(name)) != "zscore" else {}
            few = [key for key in self._keys(name) if self.per is None or fitted[key].size <= _MOST_REPORTED]
            attrs |= {f"normalize_{key}": fitted[key].values.tolist() for key in few if fitted[key].notnull().all()}
            values = _standardize(self._warp(name, array.values), centre, scale, _dtype(array))
            changed[name] = xr.Variable(array.dims, values, attrs)
        return data.assign(changed)

    def view(self, name: str, inputs: Views, template: xr.Dataset, context: Context) -> View | None:
        given, view = context.templates["input"], inputs["input"](name)
        if name not in self._chosen(given) or context.state is None:  # before the fit, only its cost is asked for
            return view
        if self._is_monthly(given, name) or name not in context.state:
            return None
        if "log" in self._method(name):
            view = view.map(functools.partial(self._warp, name), np.dtype(np.float64))
        return view.standardized(*self.bound(context)._statistics(given, name), _dtype(given[name]))

    def invert(self, data: xr.Dataset) -> xr.Dataset:
        changed = {}
        for name in [name for name in self.state if name in data.data_vars]:
            array, (centre, scale) = data[name], self._statistics(data, name)
            attrs = {key: value for key, value in array.attrs.items() if key not in _ADDED_ATTRS}
            attrs |= {"units": units} if (units := self.state[name].attrs["units"]) else {}
            values = array.data * scale + centre
            if self._method(name) == "log":
                values = np.exp(values) - self._epsilon(name)
            elif self._method(name) == "signed_log":
                values = np.sign(values) * np.expm1(np.abs(values)) * self._epsilon(name)
            changed[name] = xr.Variable(array.dims, values.astype(array.dtype), attrs)
        return data.assign(changed)

    def _method(self, name: str) -> Method:
        return self.method.get(name, "zscore") if isinstance(self.method, dict) else self.method

    def _keys(self, name: str) -> tuple[str, str]:
        return ("min", "max") if self._method(name) == "minmax" else ("mean", "std")

    def _epsilon(self, name: str) -> float:
        given = self.epsilon.get(name) if isinstance(self.epsilon, dict) else self.epsilon
        return given or float(self._method(name) == "signed_log")

    def _warp(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        if "log" not in self._method(name):
            return values
        values, epsilon = values.astype(np.float64), self._epsilon(name)
        if self._method(name) == "signed_log":
            return np.asarray(np.sign(values) * np.log1p(np.abs(values) / epsilon))
        if (values <= -epsilon).any():
            hint = "set `epsilon` to a small amount in its units, or use `signed_log`"
            raise DataError(
                f"'{name}' falls to {np.nanmin(values):g}, so it has no logarithm", hint=hint, field="method"
            )
        return np.asarray(np.log(values + epsilon))

    def _chosen(self, data: xr.Dataset) -> list[str]:
        numeric = {str(name): array for name, array in data.data_vars.items() if array.dtype.kind in "biuf"}
        check_variables(self.variables or (), numeric)
        usual = [
            n for n, array in numeric.items() if array.dtype.kind == "f" or (array.dtype.kind != "b" and array.ndim > 1)
        ]
        usual = [name for name in usual if not quantities.is_code(numeric[name].attrs)]
        return list(usual if self.variables is None else self.variables)

    def _is_monthly(self, data: xr.Dataset, name: str) -> bool:
        return MONTH in (self.per or ()) and MONTH not in data.dims and axes.TIME in data[name].dims

    def _kept(self, data: xr.Dataset, name: str) -> list[str]:
        """The axes of a variable's statistics."""
        dims, per = [str(dim) for dim in data[name].dims], set(self.per or ())
        kept = per | (axes.level_axes(data) if self.per is None or MONTH in per else set())
        if POINT in per and POINT not in data.dims:
            kept |= set(dims) - {axes.TIME}
        if self.sample_axis not in dims:  # a static field would be all zeros, point by point
            kept = axes.level_axes(data)
        own = [dim for dim in dims if dim in kept and dim != self.sample_axis]
        return [MONTH, *(dim for dim in own if dim != axes.TIME)] if self._is_monthly(data, name) else own

    def _summarize(self, data: xr.Dataset, name: str) -> NDArray[np.float64]:
        variable = xr.Variable(data[name].dims, self._warp(name, data[name].values))
        if not self._is_monthly(data, name):
            return moments.summarize(variable, self._kept(data, name))
        months, kept = _months(data).values, self._kept(data, name)
        parts = [moments.summarize(variable.isel({axes.TIME: months == month}), kept) for month in range(12)]
        return np.stack(parts, axis=1)

    @property
    def _inline(self) -> Mapping[str, Statistics]:
        return self.statistics if isinstance(self.statistics, dict) else {}

    @property
    def _fitted_input(self) -> str:
        return "input" if self.fit_on is None else "fit_on"

    def _fitted(self, data: xr.Dataset) -> list[str]:
        """The variables whose statistics have to be found from the rows."""
        along_rows = [name for name in self._chosen(data) if self.sample_axis in data[name].dims]
        return [name for name in along_rows if not self._origin_of(data, name)]

    def _origin_of(self, data: xr.Dataset, name: str) -> str | None:
        """The field that gives a variable's statistics, or `source`."""
        if name in self._inline:
            return f"statistics.{name}"
        if name in self._in_files:
            return FILE
        if self.statistics != SOURCE or "log" in self._method(name):
            return None
        return SOURCE if set(self._keys(name)) <= set(of_source.from_attrs(data[name].attrs)) else None

    def _given(self, data: xr.Dataset, name: str) -> tuple[list[str], list[NDArray[np.float64]]] | None:
        """The axes and the two figures of a variable whose statistics are not fitted."""
        if not (origin := self._origin_of(data, name)):
            return None
        keys = self._keys(name)
        if origin == SOURCE:
            first, second = (np.array(of_source.from_attrs(data[name].attrs)[key], float) for key in keys)
            return [], [first, second if "min" in keys or second > 0 else np.array(1.0)]
        given = self._inline.get(name) or self._in_files[name]
        levels = [str(dim) for dim in data[name].dims if dim in {*axes.level_axes(data), *(self.per or ())}]
        if not isinstance(given, Statistics):
            return self._from_arrays(given, data[name], {*levels, *self._kept(data, name)})
        given.check(name, self._method(name), keys, origin)
        figures = np.broadcast_arrays(*(np.array(getattr(given, key), float) for key in keys))
        if figures[0].ndim and [data.sizes[dim] for dim in levels] != [figures[0].size]:
            held = ", ".join(f"{data.sizes[dim]} of '{dim}'" for dim in levels) or "no levels"
            message = f"'{name}' is given {figures[0].size} figures, but has {held}"
            raise ConfigError(message, hint="give one number, or name its axis in `per`", field=origin)
        return levels if figures[0].ndim else [], list(figures)

    def _from_arrays(
        self, given: Mapping[str, xr.DataArray], variable: xr.DataArray, separate: set[str]
    ) -> tuple[list[str], list[NDArray[np.float64]]]:
        """`separate` has the axes along which the variable may have separate statistics."""
        name, pair = str(variable.name), []
        for key in self._keys(name):
            if key not in given:
                hint = f"`{self._method(name)}` takes a file for each of {' and '.join(self._keys(name))}"
                raise ConfigError(f"no file has the `{key}` of '{name}'", hint=hint, field=FILE)
            array, title = given[key], f"the `{key}` of '{name}'"
            allowed = separate & set(variable.dims) - {self.sample_axis}
            if odd := [dim for dim in array.dims if dim not in allowed]:
                hint = "name it in `per` if the data has it, and `rename` the data's axis if only the names differ"
                raise ConfigError(f"{title} has the axis '{odd[0]}'", hint=hint, field=FILE)
            theirs, ours = (str(own.attrs.get("units", "")) for own in (array, variable))
            if theirs and ours and "log" not in self._method(name) and not same_unit(theirs, ours):
                hint = "convert the data, with `units` on fetch"
                raise ConfigError(f"{title} is in {theirs}, but the data is in {ours}", hint=hint, field=FILE)
            pair.append(pick(array, variable, title).variable)
        sizes = {str(dim): size for dim, size in variable.sizes.items() if any(dim in own.dims for own in pair)}
        first, second = (np.array(own.set_dims(sizes).values, float) for own in pair)
        if (second < (first if "min" in self._keys(name) else 0)).any():
            hint = "`std` cannot be negative, nor `max` below `min`"
            raise ConfigError(f"the statistics of '{name}' cannot scale it", hint=hint, field=FILE)
        return list(sizes), [first, second if "min" in self._keys(name) else np.where(second > 0, second, 1.0)]

    def _check_given(self, context: Context) -> None:
        for name in self._inline:
            self._given(context.templates["input"], name)
        template = context.templates[self._fitted_input]
        # What a saved model is fitted on has its state, and none of the variables.
        is_saved = template.data_vars.keys().isdisjoint(context.templates["input"].data_vars)
        if is_saved or not (self.statistics == SOURCE or self.statistics_file):
            return
        field = FILE if self.statistics_file else "statistics"
        where = "the file" if self.statistics_file else "the source"
        names = [name for name in self._chosen(template) if self._given(template, name)]
        if not set(names) - set(self._inline):
            hint = (
                suggest("", self._in_files, "variables in the file") if self._in_files else "leave it out to fit them"
            )
            raise ConfigError(f"{where} has statistics for none of the variables to scale", hint=hint, field=field)
        if fitted := self._fitted(template):
            warnings.warn(
                f"normalize: {where} has no statistics for {', '.join(fitted)}, so they are fitted", stacklevel=1
            )
        if from_source := [template[name] for name in names if self._origin_of(template, name) == SOURCE]:
            self._check_values_are_the_sources()
            for start, end in {_period(variable) for variable in from_source}:
                self._check_period(start, end, context.indexes[self._fitted_input])

    def _check_values_are_the_sources(self) -> None:
        """The figures are attributes, and most arithmetic leaves those as they were."""
        fitted = self.fit_on or self.input
        for stage in (fitted, *fitted.upstream()):
            is_built_in = stage.definition()[0].__module__.partition(".")[0] in ("stages", "pipeline")
            if isinstance(stage, Normalize | Resample) or not is_built_in:
                raise ConfigError(
                    f"{stage.definition()[0].__name__} may have changed the values that the source's statistics are of",
                    hint="leave out `statistics` to fit them, or put that stage after this one",
                    field="statistics",
                )

    def _check_period(self, start: str | None, end: str | None, index: Index) -> None:
        if self.split not in index.splits or len(index.splits) < 2:
            return
        accept = "`split: null` accepts that"
        if not (start and end and axes.TIME in index.coords):
            message = f"the source does not say which rows its statistics are of, so they may leak; {accept}"
            warnings.warn(f"normalize: {message}", stacklevel=1)
            return
        inside = Period(start=start, end=end).holds(index.coords[axes.TIME].values)
        if others := sorted(set(index.coords[axes.SPLIT].values[inside].tolist()) - {self.split, ""}):
            raise ConfigError(
                f"the source's statistics are of {start} to {end}, which includes rows of '{others[0]}'",
                hint=f"start that split after {end}, or leave out `statistics` to fit them; {accept}",
                field="statistics",
            )

    def _statistics(self, data: xr.Dataset, name: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """What to take off a variable and what to divide it by, shaped to broadcast against it."""
        if name not in self.state:
            hint = "list the `variables` to scale"
            raise DataError(f"'{name}' is not in the data that the statistics were fitted on", hint=hint)
        fitted, array = self.state[name], data[name]
        monthly = MONTH in fitted.dims and MONTH not in array.dims
        for dim in [dim for dim in fitted.dims if not (monthly and dim == MONTH)]:
            if dim in fitted.coords and dim in array.coords and not np.array_equal(fitted[dim], array[dim]):
                if not np.isin(array[dim], fitted[dim]).all():
                    raise DataError(f"'{name}' has {dim} {array[dim].values}, but was fitted on {fitted[dim].values}")
                fitted = fitted.sel({dim: array[dim].values})
            if fitted.sizes[dim] != array.sizes.get(dim):
                found = array.sizes.get(dim, 0)
                raise DataError(f"'{name}' was fitted on {fitted.sizes[dim]} steps of '{dim}', but has {found}")
        pair = [fitted.variables[key] for key in self._keys(name)]
        if monthly:
            months = _months(data)
            if unseen := set(months.values.ravel()) & set(
                np.flatnonzero(np.isnan(pair[0].values.reshape(12, -1)[:, 0]))
            ):
                hint = "fit on at least a year, or drop `month` from `per`"
                raise DataError(f"'{name}' was fitted on no step of month {min(unseen) + 1}", hint=hint, field="per")
            pair = [own.isel({MONTH: months}) for own in pair]
        first, second = (own.set_dims(array.dims).values for own in pair)
        return (first, np.where(second > first, second - first, 1.0)) if "min" in fitted else (first, second)


def _sampled(rows: Rows, count: int, seed: int) -> Rows:
    """Spread evenly, the rows cover the seasons; drawn at random, they do not all fall on one hour of the day."""
    parts = [rows] if isinstance(rows, range) else rows
    every = np.concatenate([np.arange(part.start, part.stop, part.step) for part in parts])
    if count >= len(every):
        return rows
    draw = random.Random(seed).random  # Python promises the same numbers in every version, and numpy does not
    edges = [number * len(every) // count for number in range(count + 1)]
    places = [start + int(draw() * (stop - start)) for start, stop in itertools.pairwise(edges)]
    return [range(row, row + 1) for row in every[places].tolist()]


def _period(variable: xr.DataArray) -> tuple[str | None, str | None]:
    given = of_source.from_attrs(variable.attrs)
    return given.get("start"), given.get("end")


def _months(data: xr.Dataset) -> xr.Variable:
    """From 0."""
    time = data[axes.TIME]
    if not times.is_time(time.values):
        return xr.Variable(time.dims, np.zeros(0, int))
    return xr.DataArray(times.within_periods(time.values, time.attrs), dims=time.dims).dt.month.variable - 1


def _figures(name: str, found: NDArray[np.float64], keys: tuple[str, str]) -> list[NDArray[np.float64]]:
    """Where there was no value, as over land, the figures leave the data as it is."""
    if not found[0].any():
        hint = "leave it out of `variables`, here or on fetch"
        raise DataError(f"'{name}' has no finite value in the rows that it is fitted on", hint=hint)
    if keys == ("min", "max"):
        return [np.where(found[0] > 0, found[3], 0.0), np.where(found[0] > 0, found[4], 1.0)]
    spread = moments.deviation(found)
    return [np.where(found[3] == found[4], found[3], found[1]), np.where(spread > 0, spread, 1.0)]


def _dtype(array: xr.DataArray) -> np.dtype[Any]:
    return np.dtype(np.float64 if array.attrs.get(axes.FLOAT64) else np.float32)


def _standardize(
    values: NDArray[Any], mean: NDArray[np.float64], std: NDArray[np.float64], dtype: np.dtype[Any]
) -> NDArray[Any]:
    # float32 input stays float32, for speed. The mean is taken off in two parts, so that its rounding is not lost.
    work = np.result_type(values.dtype, dtype)
    coarse = mean.astype(work)
    out = np.asarray(np.subtract(values, coarse, dtype=work))
    out -= (mean - coarse).astype(work)
    out /= std.astype(work)
    return out.astype(dtype, copy=False)
