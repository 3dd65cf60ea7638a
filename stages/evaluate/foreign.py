"""Scoring forecasts that were made elsewhere against a store of what came true."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pipeline import ConfigError, DataError, JobContext, Labeller, Schema, StoredData, events, grids, same_unit, times
from stages.arguments.variables import check_variables, row_data
from stages.coordinates.matching import matching_points
from stages.coordinates.periods import SECONDS
from stages.evaluate.bootstrap import Confidence
from stages.evaluate.climatology import Normals
from stages.evaluate.labels import Grouping, Labelling
from stages.evaluate.stations import AtStations, Interpolation
from stages.evaluate.tally import MEMBER, MODEL, SAMPLE, Arrays, Frame, sample_ids
from stages.trained.stores import FrameReader, Ints

if TYPE_CHECKING:
    from pipeline import World

_LEAD_NAMES = ("lead", "lead_time", "leadtime", "step", "prediction_timedelta", "forecast_period")
_MEMBER_NAMES = ("member", "number", "realization", "ensemble", "ensemble_member")
_BATCH_BYTES = 1 << 26


class Pairing:
    """Which axes of a forecast store are which, and the variable of the truth that each of its own is scored on."""

    def __init__(
        self,
        forecasts: Schema,
        truth: Schema,
        variables: Mapping[str, str] | None,
        interpolation: Interpolation = "nearest",
    ) -> None:
        self.initial, calendar = _ticks(forecasts, "input", "initial times")
        self.times, truth_calendar = _ticks(truth, "data", "times")
        if calendar != truth_calendar:
            raise ConfigError(
                f"the forecasts have the calendar '{calendar}' and the truth '{truth_calendar}'", field="data"
            )
        self.lead = lead_axis(forecasts)
        self.member = _axis(forecasts, "realization", _MEMBER_NAMES)
        self.leads = durations(forecasts.template[self.lead]) if self.lead else np.zeros(1, np.int64)
        ours, theirs = list(row_data(forecasts)), list(row_data(truth))
        # What `predict` writes has an ensemble's members beside their mean.
        alike = {f"{name}_members" if f"{name}_members" in ours else name: name for name in theirs if name in ours}
        self.variables = dict(variables or alike)
        if not self.variables:
            message = f"the forecasts have {', '.join(ours)}, and the truth {', '.join(theirs)}"
            raise ConfigError(message, hint=f"pair them: `variables: {{{ours[0]}: {theirs[0]}}}`", field="variables")
        if len(set(self.variables.values())) < len(self.variables):
            raise ConfigError(
                "two forecasts are paired with one truth", hint="score each in a stage", field="variables"
            )
        self.points, self._interpolation = {}, interpolation
        self.stations: dict[str, AtStations] = {}
        for own, true in self.variables.items():
            check_variables([own], ours, kind="among the forecasts")
            check_variables([true], theirs, kind="in the truth")
            self.points[own] = self._points(forecasts.template[own], truth.template[true])

    def _points(self, forecast: xr.DataArray, truth: xr.DataArray) -> dict[str, Ints]:
        """Where the forecast's points lie in the truth, which may have more, in another order."""
        if difference := grids.mapping_difference(forecast, truth):
            message = f"the grid mapping of '{forecast.name}' has {difference[0]}, and its truth's {difference[1]}"
            raise ConfigError(message, hint="reproject one of them first", field="data")
        ours, theirs = (str(array.attrs.get("units", "")) for array in (forecast, truth))
        if ours and theirs and not same_unit(ours, theirs):
            message = f"'{forecast.name}' is in {ours} and its truth in {theirs}"
            raise ConfigError(message, hint="convert one of them, with `units` on fetch", field="data")
        if self.lead and self.lead not in forecast.dims:
            raise ConfigError(f"'{forecast.name}' lacks the axis '{self.lead}'", hint="leave it out", field="variables")
        grid = [str(dim) for dim in forecast.dims[1:] if dim not in (self.lead, self.member)]
        own_grid = set(grid)
        if own_grid != set(truth.dims[1:]) and AtStations.applies(forecast, truth):
            stations = self.stations[str(forecast.name)] = AtStations(forecast, truth, self._interpolation)
            grid = [dim for dim in grid if dim not in stations.dims]
            own_grid = {*grid, stations.axis}
        if own_grid != set(truth.dims[1:]):
            raise ConfigError(
                f"'{forecast.name}' lies on {grid}, and its truth on {list(truth.dims[1:])}",
                hint="`rename` the axes alike; name that of leads `lead`, and that of members `member`; "
                "stations need their latitude and longitude as coordinates",
                field="data",
            )
        found = {}
        for dim in grid:
            labelled = dim in forecast.coords and dim in truth.coords
            points = matching_points(truth[dim], forecast[dim].values) if labelled else np.arange(forecast.sizes[dim])
            if points is None or not (labelled or forecast.sizes[dim] == truth.sizes[dim]):
                hint = "bring them onto one grid with `select` or `regrid`"
                raise ConfigError(
                    f"the truth lacks some of the forecasts' points along '{dim}'", hint=hint, field="data"
                )
            found[dim] = points
        return found


def as_it_is(stored: StoredData) -> StoredData:
    """Stages before either store were put there to make the two alike, and are not to be undone."""
    return replace(stored, chain=replace(stored.chain, steps=(), records=(), start=None))


class ForeignFrames:
    """Forecasts beside their truth. Iterating gives this rank's share, lead by lead."""

    def __init__(
        self,
        context: JobContext,
        world: World,
        pairing: Pairing,
        split: str | None,
        averaged: bool,
        baselines: Sequence[str],
        normals: Normals | None,
        by: Sequence[Grouping],
        confidence: Confidence | None,
        given: Callable[[str, Arrays, Ints, Ints, Any], Arrays],
    ) -> None:
        """`given` has a user's baseline, from the truth, its rows, those at the initial times, and the lead."""
        self._forecasts, self._truth = (
            FrameReader(as_it_is(context.data[n]), context.storage) for n in ("input", "data")
        )
        self._name, self._world, self._pairing = context.name, world, pairing
        self._baselines, self._normals, self._averaged = baselines, normals, averaged
        index = self._truth.stored.schema.index
        self._scored = np.zeros(index.size, bool)
        for part in index.rows_of(split):
            self._scored[part.start : part.stop] = True
        known = np.flatnonzero(pairing.times != times.MISSING)
        self._order = known[np.argsort(pairing.times[known], kind="stable")]
        self._sorted = pairing.times[self._order]
        self._step, self._unforecast = times.usual_step(self._sorted), 0
        verified = [
            (rows >= 0) & self._scored[rows] for rows in map(self._rows, pairing.initial + pairing.leads[:, None])
        ]
        self._verified = np.array(verified) & (pairing.initial != times.MISSING)
        self.rows = np.flatnonzero(self._verified.any(axis=0))
        """The forecasts that have a truth at some lead."""
        self._given, self._by_group = given, bool(confidence and confidence.group)
        self._labels = Labelling(self._truth, by, confidence, len(self.rows), inside=False)
        self._starts = Labelling(self._forecasts, (), confidence, len(self.rows), inside=False)
        self.in_sequence = self._labels.in_sequence
        if not len(self.rows):
            hint = "check the periods and `split`; if the truth holds means labelled by their start, set `align: start`"
            raise DataError("no forecast is valid at a time that the truth has", hint=hint, field="data")

    def __iter__(self) -> Iterator[tuple[Frame, bool]]:
        """Each frame, and whether it starts with the first forecast of all."""
        world, schema = self._world, self._forecasts.stored.schema
        size = max(_BATCH_BYTES * len(self._pairing.leads) // (2 * schema.row_bytes), 1)
        share = np.array_split(self.rows, world.size)[world.rank]
        for first in range(0, len(share), size):
            for number, verified in enumerate(self._verified[:, share[first : first + size]]):
                if len(rows := share[first : first + size][verified]):
                    yield self._frame(rows, number), rows[0] == self.rows[0]
            world.emit(events.Progress(self._name, "forecasts", min(first + size, len(share)), len(share)))
        if (missing := sum(world.gather(self._unforecast))) and world.rank == 0:
            warnings.warn(f"{missing:,} points have a truth but no forecast, and are not scored", stacklevel=1)

    def _rows(self, ticks: Ints) -> Ints:
        """The truth's row for each time, or -1."""
        before = np.searchsorted(self._sorted, ticks, "right") - 1
        late = ticks - self._sorted[before]
        # A month may be longer than the usual step; the next label then ends it.
        following = np.append(np.diff(self._sorted), self._step)[before]
        found = late < np.where(following < 1.5 * self._step, following, self._step) if self._averaged else late == 0
        return np.asarray(np.where((before >= 0) & found, self._order[before], -1))

    def _true(self, rows: Ints) -> dict[str, xr.DataArray]:
        stored, pairing = self._truth.stored, self._pairing
        found = self._truth.labelled(Labeller(stored.schema, stored.chain, rows), 0, pairing.variables.values())
        return {true: found[true].isel(pairing.points[own]) for own, true in pairing.variables.items()}

    def _frame(self, rows: Ints, number: int) -> Frame:
        pairing, template = self._pairing, self._forecasts.stored.schema.template
        valid = self._rows(pairing.initial[rows] + pairing.leads[number])
        truth, predicted = self._true(valid), {}
        for own, true in pairing.variables.items():
            leads = np.full(len(rows), number) if pairing.lead else None
            values = self._forecasts.read(own, rows, leads, pairing.lead).astype(np.float64)
            dims = [MEMBER if d == pairing.member else d for d in template[own].dims[1:] if d != pairing.lead]
            array = xr.DataArray(values, dims=(SAMPLE, *dims))
            array = pairing.stations[own](array) if own in pairing.stations else array
            predicted[true] = array = array.transpose(
                SAMPLE, *([MEMBER] if MEMBER in dims else []), *truth[true].dims[1:]
            )
            whole = np.isfinite(array.values).all(axis=1) if MEMBER in dims else np.isfinite(array.values)
            self._unforecast += int(np.count_nonzero(~whole & np.isfinite(truth[true].values)))
            truth[true] = truth[true].copy(deep=False, data=np.where(whole, truth[true].values, np.nan))
        normal = self._normals.like(truth) if self._normals else {}
        forecasts: dict[str, Arrays] = {MODEL: predicted}
        lead = np.timedelta64(int(pairing.leads[number]), "us").astype("m8[ns]") if pairing.lead else None
        for who in self._baselines:
            if who in ("climatology", "persistence"):
                forecasts[who] = normal if who == "climatology" else self._persisted(rows)
            else:
                forecasts[who] = self._given(who, truth, valid, self._rows(pairing.initial[rows]), lead)
        units = self._labels.units(valid) if self._by_group else self._starts.units(rows)
        return Frame(truth, forecasts, sample_ids(rows, number), lead, normal, {}, self._labels.columns(valid), units)

    def _persisted(self, rows: Ints) -> Arrays:
        """The truth at the initial time; of means, the last that was complete by then."""
        initial = self._pairing.initial[rows]
        if self._averaged:
            current = self._rows(initial)
            initial = np.where(current >= 0, self._pairing.times[current], initial) - 1
        last = self._rows(initial)
        known = xr.Variable(SAMPLE, last >= 0)
        return {name: array.where(known) for name, array in self._true(last.clip(min=0)).items()}


def _ticks(schema: Schema, field: str, what: str) -> tuple[Ints, str]:
    labels = schema.index.coords.get(schema.axis)
    if labels is None or not times.is_time(labels.values):
        hint = "name that axis with `along` on fetch"
        raise ConfigError(
            f"the rows must be {what}, and those along '{schema.axis}' are no dates", hint=hint, field=field
        )
    return times.to_ticks(labels.values)


def lead_axis(schema: Schema) -> str | None:
    return _axis(schema, "forecast_period", _LEAD_NAMES)


def _axis(schema: Schema, standard_name: str, names: tuple[str, ...]) -> str | None:
    template = schema.template
    dims = [str(dim) for dim in template.dims if dim != schema.axis]
    found = [dim for dim in dims if template[dim].attrs.get("standard_name") == standard_name or dim.lower() in names]
    return found[0] if found else None


def durations(leads: xr.DataArray) -> Ints:
    """In microseconds."""
    values: Any = leads.values
    if values.dtype.kind == "m":
        return np.asarray(values.astype("m8[us]").astype(np.int64))
    unit = str(leads.attrs.get("units", "")).lower()
    factor = SECONDS.get(unit, SECONDS.get(unit.removesuffix("s")))
    if factor is None or values.dtype.kind not in "iuf":
        hint = "give it `units` of days, hours, minutes or seconds, with `attrs` on fetch"
        raise ConfigError(f"the leads along '{leads.name}' are no durations", hint=hint, field="input")
    return np.asarray(np.rint(values.astype(np.float64) * factor) * 1e6, np.int64)
