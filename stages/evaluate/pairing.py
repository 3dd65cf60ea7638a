"""Pairing a store of forecasts or of a baseline with the truth: by their variables, units, leads and points."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from pipeline import ConfigError, Schema, StoredData, grids, same_unit, times
from stages.arguments.variables import check_variables, row_data
from stages.coordinates.matching import matching_points
from stages.coordinates.periods import SECONDS
from stages.evaluate.stations import AtStations, Interpolation
from stages.trained.stores import Ints

_LEAD_NAMES = ("lead", "lead_time", "leadtime", "step", "prediction_timedelta", "forecast_period")
_MEMBER_NAMES = ("member", "number", "realization", "ensemble", "ensemble_member")


class Pairing:
    """Which axes of a forecast store are which, and the variable of the truth that each of its own is scored on."""

    def __init__(
        self, forecasts: Schema, truth: Schema, variables: Mapping[str, str] | None, interpolation: Interpolation
    ) -> None:
        self.initial, calendar = _ticks(forecasts, "input", "initial times")
        self.times, truth_calendar = _ticks(truth, "data", "times")
        if calendar != truth_calendar:
            message = f"the forecasts have the calendar '{calendar}' and the truth '{truth_calendar}'"
            raise ConfigError(message, field="data")
        self.lead = lead_axis(forecasts)
        self.member = _axis(forecasts, "realization", _MEMBER_NAMES)
        self.leads = durations(forecasts.template[self.lead]) if self.lead else np.zeros(1, np.int64)
        self.variables = _paired_variables(list(row_data(forecasts)), list(row_data(truth)), variables)
        self.stations: dict[str, AtStations] = {}
        """For each forecast whose truth is at stations, what finds its values there."""
        self.points: dict[str, dict[str, Ints]] = {}
        """For each forecast, where its points lie in the truth, which may have more, in another order."""
        for name, true_name in self.variables.items():
            self._pair(forecasts.template[name], truth.template[true_name], interpolation)

    def _pair(self, forecast: xr.DataArray, truth: xr.DataArray, interpolation: Interpolation) -> None:
        name = str(forecast.name)
        if difference := grids.mapping_difference(forecast, truth):
            message = f"the grid mapping of '{name}' has {difference[0]}, and its truth's {difference[1]}"
            raise ConfigError(message, hint="reproject one of them first", field="data")
        if units_differ(forecast.attrs, truth.attrs):
            message = f"'{name}' is in {forecast.attrs['units']} and its truth in {truth.attrs['units']}"
            raise ConfigError(message, hint="convert one of them, with `units` on fetch", field="data")
        if self.lead and self.lead not in forecast.dims:
            raise ConfigError(f"'{name}' lacks the axis '{self.lead}'", hint="leave it out", field="variables")
        grid = [str(dim) for dim in forecast.dims[1:] if dim not in (self.lead, self.member)]
        scored_axes = set(grid)
        if scored_axes != set(truth.dims[1:]) and AtStations.applies(forecast, truth):
            stations = self.stations[name] = AtStations(forecast, truth, interpolation)
            grid = [dim for dim in grid if dim not in stations.dims]
            scored_axes = {*grid, stations.axis}
        if scored_axes != set(truth.dims[1:]):
            raise ConfigError(
                f"'{name}' lies on {grid}, and its truth on {list(truth.dims[1:])}",
                hint="`rename` the axes alike; name that of leads `lead`, and that of members `member`; "
                "stations need their latitude and longitude as coordinates",
                field="data",
            )
        self.points[name] = {}
        for dim in grid:
            if (points := points_along(dim, truth, forecast)) is None:
                message = f"the truth lacks some of the forecasts' points along '{dim}'"
                raise ConfigError(message, hint="bring them onto one grid with `select` or `regrid`", field="data")
            self.points[name][dim] = points


def as_it_is(stored: StoredData) -> StoredData:
    """The store without its transforms. Those were put there to make it like the other, and are not to be undone."""
    return replace(stored, chain=replace(stored.chain, steps=(), records=(), start=None))


def units_differ(a: Mapping[Any, Any], b: Mapping[Any, Any]) -> bool:
    """Whether the attributes of two arrays both name units, and not the same."""
    return bool(a.get("units") and b.get("units")) and not same_unit(str(a["units"]), str(b["units"]))


def points_along(dim: Any, stored: xr.DataArray, wanted: xr.DataArray) -> Ints | None:
    """Where the points of `wanted` lie in `stored`, or None if it lacks some. Without labels, they go by place."""
    # Equal labels go by place too, since one may occur twice, as an element's name does among atoms.
    if dim in stored.coords and dim in wanted.coords and not stored[dim].variable.equals(wanted[dim].variable):
        return matching_points(stored[dim], wanted[dim].values)
    return np.arange(stored.sizes[dim]) if stored.sizes[dim] == wanted.sizes[dim] else None


def lead_axis(schema: Schema) -> str | None:
    return _axis(schema, "forecast_period", _LEAD_NAMES)


def durations(leads: xr.DataArray) -> Ints:
    """The leads in microseconds."""
    values: Any = leads.values
    if values.dtype.kind == "m":
        return np.asarray(values.astype("m8[us]").astype(np.int64))
    unit = str(leads.attrs.get("units", "")).lower()
    factor = SECONDS.get(unit, SECONDS.get(unit.removesuffix("s")))
    if factor is None or values.dtype.kind not in "iuf":
        hint = "give it `units` of days, hours, minutes or seconds, with `attrs` on fetch"
        raise ConfigError(f"the leads along '{leads.name}' are no durations", hint=hint, field="input")
    return np.asarray(np.rint(values.astype(np.float64) * factor) * 1e6, np.int64)


def _paired_variables(forecasts: list[str], truths: list[str], given: Mapping[str, str] | None) -> dict[str, str]:
    # What `predict` writes has an ensemble's members beside their mean.
    alike = {
        f"{name}_members" if f"{name}_members" in forecasts else name: name for name in truths if name in forecasts
    }
    pairs = dict(given or alike)
    if not pairs:
        message = f"the forecasts have {', '.join(forecasts)}, and the truth {', '.join(truths)}"
        raise ConfigError(message, hint=f"pair them: `variables: {{{forecasts[0]}: {truths[0]}}}`", field="variables")
    if len(set(pairs.values())) < len(pairs):
        raise ConfigError("two forecasts are paired with one truth", hint="score each in a stage", field="variables")
    check_variables(pairs, forecasts, kind="among the forecasts")
    check_variables(pairs.values(), truths, kind="in the truth")
    return pairs


def _ticks(schema: Schema, field: str, what: str) -> tuple[Ints, str]:
    labels = schema.index.coords.get(schema.axis)
    if labels is None or not times.is_time(labels.values):
        message = f"the rows must be {what}, and those along '{schema.axis}' are no dates"
        raise ConfigError(message, hint="name that axis with `along` on fetch", field=field)
    return times.to_ticks(labels.values)


def _axis(schema: Schema, standard_name: str, names: tuple[str, ...]) -> str | None:
    template = schema.template
    dims = [str(dim) for dim in template.dims if dim != schema.axis]
    found = [dim for dim in dims if template[dim].attrs.get("standard_name") == standard_name or dim.lower() in names]
    return found[0] if found else None
