"""`normalize`: scaling by the statistics of the training split, by given ones, or by each sample's own."""

from __future__ import annotations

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
    Role,
    Rows,
    Surveyor,
    Transform,
    Url,
    View,
    Views,
    axes,
    extents,
    quantities,
    same_unit,
    suggest,
    times,
)
from stages.arguments.statistics import FILE, FigureName, Given, read_text
from stages.arguments.statistics import Statistics as Statistics
from stages.arguments.variables import check_variables
from stages.fetch.whole import read_whole
from stages.resample import Resample
from stages.scaling.by_sample import BySample, is_tiled
from stages.scaling.formula import Floats, Formula, Method, scaled_type
from stages.scaling.given import SOURCE, GivenFigures, check_periods

Summary = dict[str, Any]
Percent = Annotated[float, Field(ge=0, le=100)]

MONTH, POINT = "month", "point"
_USUAL_PERCENTILES = (1.0, 99.0)
_MOST_REPORTED = 64
_BY_SAMPLE = "normalize_by_sample"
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

    A level axis has the role `level`, the attribute `axis: Z` or `positive`, or a name such as `level`, `plev`,
    `depth`, `band` or `channel`. In a netCDF or zarr file of statistics, levels are matched by their labels and units
    are compared. `statistics: source` is refused after `resample` or a stage of your own, which may have changed the
    values.
    """

    cheap = True
    cheaper_fit = "`sample: 200` fits on only 200 rows, and given `statistics` need none"

    variables: tuple[str, ...] | None = None
    """By default all but classes, masks and indices, and whole numbers with one value a row, which are labels."""
    split: str | None = "train"
    """The rows to take statistics from; null for all. Data that was never split is used whole."""
    method: Method | dict[str, Method] = "zscore"
    """For all variables, or by variable. `minmax` maps to 0..1; `log` is the z-score of `log(x + epsilon)`,
    and `signed_log` that of `sign(x) * log(1 + |x| / epsilon)`. `percentile` maps two percentiles to 0 and 1."""
    percentiles: tuple[Percent, Percent] | None = None
    """By default 1 and 99. They are found to four digits, and exactly for whole numbers of up to 16 bits."""
    clip: bool = False
    """For `minmax` and `percentile`: keep the values within 0..1."""
    by_sample: bool = False
    """Scale each row, or each image over all its tiles, by its own statistics. That cannot be inverted."""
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
            keys, method = self._formula(name).keys, self._formula(name).method
            if set(given.model_dump(exclude_none=True)) != set(keys):
                message = f"`{method}` takes `{keys[0]}` and `{keys[1]}`"
                raise ConfigError(message, hint="give those two", field=f"statistics.{name}")
            given.check(name, method, keys, f"statistics.{name}")
        if self.statistics == SOURCE and self.per:
            message = "a source's statistics are one figure for each variable"
            raise ConfigError(message, hint="leave out `per`, or else `statistics`", field="per")
        methods = set(self.method.values()) if isinstance(self.method, dict) else {self.method}
        if self.percentiles and ("percentile" not in methods or self.percentiles[0] >= self.percentiles[1]):
            hint = "e.g. method: percentile, percentiles: [0.5, 99.5]"
            raise ConfigError("`percentiles` are a low and a high one, for that method", hint=hint, field="percentiles")
        if self.clip and not methods & {"minmax", "percentile"}:
            raise ConfigError("`clip` needs a range", hint="add `method: percentile` or `minmax`", field="clip")
        if "percentile" in methods and (fine := {MONTH, POINT}.intersection(self.per or ())):
            raise ConfigError(f"there are no percentiles per {min(fine)}", hint="use another `method`", field="per")
        unused = [name for name in ("statistics", "statistics_file", "sample", "fit_on") if getattr(self, name)]
        if self.by_sample and (unused or MONTH in (self.per or ())):
            field = unused[0] if unused else "per"
            raise ConfigError(f"`{field}` cannot apply `by_sample`", hint="leave one of them out", field=field)
        return self

    @property
    def has_fit(self) -> bool:
        """Whether any statistics may come from the training data."""
        return not self.by_sample and (self.variables is None or not set(self.variables) <= set(self._inline))

    def survey(self, surveyor: Surveyor) -> Mapping[str, Given] | None:
        if not isinstance(self.statistics_file, dict):
            return read_text(surveyor.storage, self.statistics_file) if self.statistics_file else None
        found: dict[str, dict[str, xr.DataArray]] = {}
        for key, url in self.statistics_file.items():
            # A file often inherits the valid range of the data, and a spread need not lie within that.
            for name, array in read_whole(surveyor.storage, url, with_ranges=key != "std").data_vars.items():
                found.setdefault(str(name), {})[key] = array
        return found

    def bound(self, context: Context) -> Self:
        bound = super().bound(context)
        bound._in_files = context.survey if self.statistics_file and context.survey else {}
        return bound

    def input_labels(self, own: frozenset[Any]) -> list[Any]:
        return [*own, *((name, "scaled") for name, _ in own if self.variables is None)]

    def fit_rows(self, context: Context) -> tuple[str, Rows] | None:
        if self.by_sample:
            index = context.indexes["input"]
            return ("input", range(index.size)) if is_tiled(index) else None
        # Given statistics need only the units and the levels, which one row shows.
        source, rows = super().fit_rows(context) or (self._fitted_input, range(1))
        return source, _sampled(rows, self.sample, self.seed or 0) if self.sample else rows

    def fit_reads_rows(self, template: xr.Dataset) -> bool:
        return type(self).fit is not Normalize.fit or bool(self._fitted(template))

    def fit(self, data: xr.Dataset) -> Summary:
        if self.by_sample:
            return {name: self._by_sample(data, name).summarize(data) for name in self._fitted(data)}
        return {name: self._summarize(data, name) for name in self._fitted(data)}

    def fit_from_moments(self, moments: Mapping[str, NDArray[np.float64]], template: xr.Dataset) -> Summary | None:
        """The stored moments are of the plain values, by level, and count any padding that is not NaN."""
        names = self._chosen(template)
        if self.per is not None or self.by_sample or type(self).fit is not Normalize.fit:
            return None
        if any(self._formula(name).method not in ("zscore", "minmax") for name in names):
            return None
        may_be_padded = any(extents.EXTENT_OF in label.attrs for label in template.coords.values())
        if may_be_padded and any(template[name].dtype.kind != "f" for name in names):
            return None
        return {name: moments[name] for name in self._fitted(template) if name in moments}

    def merge_fits(self, a: Summary, b: Summary) -> Summary:
        if self.by_sample:
            return {name: BySample(self._formula(name), self.sample_axis, ()).merge(a[name], b[name]) for name in a}
        return {name: self._formula(name).merge(a[name], b[name]) for name in a}

    def finish_fit(self, summary: Summary, template: xr.Dataset) -> dict[str, Any]:
        if self.by_sample:
            return {name: self._by_sample(template, name).finish(own, template) for name, own in summary.items()}
        state = {}
        for name in self._chosen(template):
            dims, figures = self._given(template, name) or self._figures(template, name, summary.get(name))
            coords = {dim: template[dim].values for dim in dims if dim in template.coords}
            if MONTH in dims and MONTH not in template.dims:
                coords[MONTH] = np.arange(1, 13)
            statistics = {key: (dims, own) for key, own in zip(self._formula(name).keys, figures, strict=True)}
            state[name] = xr.Dataset(statistics, coords, {"units": template[name].attrs.get("units", "")})
        return state

    def fit_metrics(self, state: Mapping[str, xr.Dataset]) -> dict[str, float]:
        if self.by_sample:
            return {}
        figures: dict[str, float] = {}
        for name, fitted in state.items():
            keys = self._formula(name).keys
            first = fitted[keys[0]]
            if first.size > _MOST_REPORTED:
                continue
            for place in np.ndindex(first.shape):
                if np.isfinite(first.values[place]):  # a month that was never seen has none
                    levels = [f"{dim}={fitted[dim].values[i]}" for dim, i in zip(first.dims, place, strict=True)]
                    figures |= {"/".join([name, *levels, key]): float(fitted[key].values[place]) for key in keys}
        return figures

    def output_template(self, context: Context) -> xr.Dataset:
        template, bound = context.templates["input"], self.bound(context)
        if context.state is not None:
            return bound.apply(template)
        bound._check_names(template)
        bound._check_per(template)
        bound._check_given(context)
        if self.by_sample:
            return bound.apply(template)
        scaled = [template[name] for name in self._chosen(template)]
        return template.assign({array.name: array.astype(scaled_type(array)) for array in scaled})

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        if self.by_sample and context.state is not None:
            return self.bound(context)._apply_by_sample(inputs["input"], context.state)
        return super().compute(rows, inputs, context)

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        if self.by_sample:  # any state is of the images in a run, and these may be others
            return self._apply_by_sample(data, None)
        changed = {}
        for name in self._chosen(data):
            if name not in self.state and data[name].isnull().all():
                continue  # it stands in for a label that new data lacks
            figures, fitted, keys = self._statistics(data, name), self.state[name], self._formula(name).keys
            own, theirs = (str(part.attrs.get("units", "")) for part in (data[name], fitted))
            if own and theirs and not same_unit(own, theirs):
                hint = "convert one of them, with `units` on fetch"
                raise DataError(f"'{name}' is in {own}, but its statistics are in {theirs}", hint=hint)
            changed[name] = self._scaled(data[name], figures, fitted.attrs["units"])
            few = [key for key in keys if self.per is None or fitted[key].size <= _MOST_REPORTED]
            noted = {f"normalize_{key}": fitted[key].values.tolist() for key in few if fitted[key].notnull().all()}
            changed[name].attrs |= noted
        return data.assign(changed)

    def view(self, name: str, inputs: Views, template: xr.Dataset, context: Context) -> View | None:
        given, view, bound = context.templates["input"], inputs["input"](name), self.bound(context)
        if name not in self._chosen(given):
            return view
        if context.state is None:  # before a fit, only its cost is asked for
            return view if self.fit_rows(context) else None
        if self._is_monthly(given, name) or name not in context.state:
            return None
        if self.by_sample:
            labels = context.indexes["input"].coords
            figures = bound._by_sample(given, name).noted_figures(context.state[name], labels, given)
        else:
            figures = bound._statistics(given, name)
        return self._formula(name).view(view, figures, scaled_type(given[name]))

    def invert(self, data: xr.Dataset) -> xr.Dataset:
        if self.by_sample:
            if scaled := [str(name) for name, array in data.data_vars.items() if _BY_SAMPLE in array.attrs]:
                warnings.warn(f"normalize: '{scaled[0]}' was scaled sample by sample, and stays so", stacklevel=1)
            return data
        changed = {}
        for name in [name for name in self.state if name in data.data_vars]:
            array = data[name]
            attrs = {key: value for key, value in array.attrs.items() if key not in _ADDED_ATTRS}
            if units := self.state[name].attrs["units"]:
                attrs["units"] = units
            values = self._formula(name).invert(array.data, self._statistics(data, name))
            changed[name] = xr.Variable(array.dims, values.astype(array.dtype), attrs)
        return data.assign(changed)

    def _apply_by_sample(self, data: xr.Dataset, noted: Mapping[str, Any] | None) -> xr.Dataset:
        """Static variables are of no sample, and stay as they are."""
        changed = {}
        for name in self._fitted(data):
            each = self._by_sample(data, name)
            figures = each.noted_figures(noted[name], data.coords.variables, data) if noted else each.figures(data)
            changed[name] = self._scaled(data[name], figures, data[name].attrs.get("units", ""))
            changed[name].attrs[_BY_SAMPLE] = 1
        return data.assign(changed)

    def _scaled(self, array: xr.DataArray, figures: list[Floats], units: str) -> xr.Variable:
        formula = self._formula(str(array.name))
        attrs = {**array.attrs, "units": "1", "physical_units": units}
        if formula.method != "zscore":
            attrs["normalize_method"] = formula.method
        return xr.Variable(array.dims, formula.apply(array.values, figures, scaled_type(array)), attrs)

    def _formula(self, name: str) -> Formula:
        method = self.method.get(name, "zscore") if isinstance(self.method, dict) else self.method
        epsilon = self.epsilon.get(name) if isinstance(self.epsilon, dict) else self.epsilon
        clip = self.clip and method in ("minmax", "percentile")
        percentiles = self.percentiles or _USUAL_PERCENTILES
        usual_epsilon = 1.0 if method == "signed_log" else 0.0
        return Formula(name, method, epsilon or usual_epsilon, percentiles, clip)

    def _by_sample(self, data: xr.Dataset, name: str) -> BySample:
        return BySample(self._formula(name), self.sample_axis, self._kept(data, name))

    def _chosen(self, data: xr.Dataset) -> list[str]:
        """The variables to scale."""
        numeric = {str(name): array for name, array in data.data_vars.items() if array.dtype.kind in "biuf"}
        check_variables(self.variables or (), numeric)
        usual = [name for name, array in numeric.items() if self._is_scaled_by_default(array)]
        return list(usual if self.variables is None else self.variables)

    def _is_scaled_by_default(self, array: xr.DataArray) -> bool:
        if array.dtype.kind == "b" or quantities.is_code(array.attrs):
            return False
        # With one value a row, a whole number is a label, and scaling by sample would give 0.
        return array.ndim > 1 or (array.dtype.kind == "f" and not self.by_sample)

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

    def _summarize(self, data: xr.Dataset, name: str) -> Floats:
        formula, kept = self._formula(name), self._kept(data, name)
        if not self._is_monthly(data, name):
            return formula.summarize(data, kept)
        months, own = _months(data).values, data[[name]]
        return np.stack([formula.summarize(own.isel({axes.TIME: months == m}), kept) for m in range(12)], axis=1)

    def _figures(self, template: xr.Dataset, name: str, summary: Floats | None) -> tuple[list[str], list[Floats]]:
        """The axes and the two figures of a fitted variable. A static one has no summary of rows."""
        formula, dims = self._formula(name), self._kept(template, name)
        summary = self._summarize(template, name) if summary is None else summary
        if formula.is_empty(summary):
            hint = "leave it out of `variables`, here or on fetch"
            raise DataError(f"'{name}' has no finite value in the rows that it is fitted on", hint=hint)
        figures = formula.figures(summary, [template.sizes.get(dim, 12) for dim in dims])
        if self._is_monthly(template, name):
            seen = summary[0].reshape(12, -1).any(axis=1).reshape(12, *[1] * (len(dims) - 1))
            figures = [np.where(seen, own, np.nan) for own in figures]
        return dims, figures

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

    @property
    def _offered(self) -> GivenFigures:
        return GivenFigures(self._inline, self._in_files, self.statistics == SOURCE)

    def _origin_of(self, data: xr.Dataset, name: str) -> str | None:
        return self._offered.origin(self._formula(name), data)

    def _given(self, data: xr.Dataset, name: str) -> tuple[list[str], list[Floats]] | None:
        """The axes and the two figures of a variable whose statistics are not fitted."""
        per = self.per or ()
        separate = {*axes.level_axes(data), *per, *self._kept(data, name)} - {self.sample_axis}
        return self._offered.figures(self._formula(name), data, per, separate)

    def _check_names(self, template: xr.Dataset) -> None:
        names = self._chosen(template)
        for name in names:
            if quantities.is_code(template[name].attrs):
                message = f"normalize: '{name}' holds codes, and is scaled only because `variables` lists it"
                warnings.warn(message, stacklevel=1)
        for field in ("method", "epsilon", "statistics"):
            given = getattr(self, field)
            if isinstance(given, dict) and (unknown := [name for name in given if name not in names]):
                hint = suggest(unknown[0], names, "variables")
                raise ConfigError(f"'{unknown[0]}' is not scaled here", hint=hint, field=field)

    def _check_per(self, template: xr.Dataset) -> None:
        per = set(self.per or ())
        known = {*map(str, template.dims), MONTH, POINT} - {self.sample_axis}
        if unknown := per - known:
            dim = min(unknown)
            hint = "for each sample's own, write `by_sample: true`" if dim == self.sample_axis else suggest(dim, known)
            raise ConfigError(f"there are no statistics per '{dim}'", hint=hint, field="per")
        is_dated = axes.TIME in template.coords and template[axes.TIME].dtype.kind in "MO"
        if MONTH in per and MONTH not in template.dims and not is_dated:
            raise ConfigError("the data has no dates, and so no months", field="per")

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
            check_periods(from_source, context.indexes[self._fitted_input], self.split)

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

    def _statistics(self, data: xr.Dataset, name: str) -> list[Floats]:
        """A variable's two figures, shaped to broadcast against it."""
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
        pair = [fitted.variables[key] for key in self._formula(name).keys]
        if monthly:
            months = _months(data)
            is_unseen = np.isnan(pair[0].values.reshape(12, -1)[:, 0])
            if unseen := set(months.values.ravel()) & set(np.flatnonzero(is_unseen)):
                hint = "fit on at least a year, or drop `month` from `per`"
                raise DataError(f"'{name}' was fitted on no step of month {min(unseen) + 1}", hint=hint, field="per")
            pair = [own.isel({MONTH: months}) for own in pair]
        return [own.set_dims(array.dims).values for own in pair]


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


def _months(data: xr.Dataset) -> xr.Variable:
    """The month of each step, from 0 for January."""
    time = data[axes.TIME]
    if not times.is_time(time.values):
        return xr.Variable(time.dims, np.zeros(0, int))
    return xr.DataArray(times.within_periods(time.values, time.attrs), dims=time.dims).dt.month.variable - 1
