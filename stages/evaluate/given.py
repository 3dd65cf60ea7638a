"""Baselines that the user gives: a variable of the data, or another stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pipeline import ConfigError, JobContext, Labeller, Schema, same_unit
from stages.arguments.variables import row_data
from stages.coordinates.matching import comparable, matching_points
from stages.evaluate.foreign import as_it_is, durations, lead_axis
from stages.evaluate.tally import SAMPLE, Arrays
from stages.trained.stores import FrameReader, Ints

PREFIX = "baselines."
"""Of the names of a job's inputs that are baselines."""


class Given:
    """All such baselines of one job. `reader` has its data."""

    def __init__(self, context: JobContext, reader: FrameReader) -> None:
        self._reader, self._stages = reader, {}
        for field, stored in context.data.items():
            if (name := field.removeprefix(PREFIX)) != field:
                own = FrameReader(as_it_is(stored), context.storage)
                self._stages[name] = StageBaseline(name, own, reader.stored.schema)

    def has(self, name: str) -> bool:
        return name in self._stages or name in self._reader.quantities

    def of_samples(self, name: str, truth: Arrays, samples: Labeller, frame: int, initial: Ints, lead: Any) -> Arrays:
        """At a frame of some samples. `initial` has the rows that they are forecast from."""
        if name in self._stages:
            return self._stages[name].like(truth, *samples.places(frame), initial, lead)
        return _from_variable(name, self._reader, samples, frame, truth)

    def of_rows(self, name: str, truth: Arrays, rows: Ints, initial: Ints, lead: Any) -> Arrays:
        stored = self._reader.stored
        return self.of_samples(name, truth, Labeller(stored.schema, stored.chain, rows), 0, initial, lead)


def _from_variable(name: str, reader: FrameReader, samples: Labeller, frame: int, truth: Arrays) -> Arrays:
    """The variable at the time that is predicted, for each target that has its units and its axes."""
    found = reader.labelled(samples, frame, [name])
    array = found[name] if name in found else next(iter(found.values()))  # a stage may have renamed it
    alike = {}
    for target, like in truth.items():
        if set(like.dims) == set(array.dims) and _same_units(like, array):
            # Stored forecasts may have only some of the truth's points.
            labelled = {
                dim: like[dim] for dim in like.dims[1:] if dim in like.indexes and not like[dim].equals(array[dim])
            }
            if (own := array.sel(labelled).transpose(*like.dims)).shape == like.shape:
                alike[target] = like.copy(deep=False, data=own.values)
    if not alike:
        hint = "`regrid` it like the target, and give it the target's units"
        raise ConfigError(f"the baseline '{name}' is unlike all that is predicted", hint=hint, field="baselines")
    return alike


class StageBaseline:
    """A stage's values as they are stored. Its rows are matched by label; a store of forecasts, by start and lead."""

    def __init__(self, name: str, reader: FrameReader, data: Schema) -> None:
        self._name, self._reader, self._schema = name, reader, reader.stored.schema
        self._lead = lead_axis(self._schema)
        self._rows = _matching_rows(name, self._schema, data)
        """Its row for each of the data's, or -1."""

    def like(self, truth: Arrays, rows: Ints, steps: Ints | None, initial: Ints, lead: Any) -> Arrays:
        """`rows` and `steps` are where the truth lies in the data, and `initial` where each forecast starts."""
        along = None
        if self._lead:
            leads = durations(self._schema.template[self._lead]).tolist()
            micros = int(lead / np.timedelta64(1, "us")) if isinstance(lead, np.timedelta64) else None
            place = leads.index(micros) if micros in leads else -1
            rows, steps, along = np.where(place >= 0, initial, -1), np.full(len(rows), max(place, 0)), self._lead
        own = np.where(rows >= 0, self._rows[rows], -1)
        found = {}
        for target, name in self._pairs(list(truth)).items():
            like = self._schema.template[name]
            values = self._reader.read(name, own.clip(min=0), steps, along).astype(np.float64)
            values[own < 0] = np.nan
            stepped = [self._schema.axis, *([] if steps is None else [along or self._schema.window_axis])]
            array = xr.Variable((SAMPLE, *(dim for dim in like.dims if dim not in stepped)), values)
            array = array.isel(self._points(like, array, truth[target])).transpose(*truth[target].dims)
            found[target] = truth[target].copy(deep=False, data=array.values)
        return found

    def _pairs(self, targets: Sequence[str]) -> Mapping[str, str]:
        names = list(row_data(self._schema))
        if len(names) == len(targets) == 1:
            return {targets[0]: names[0]}
        if not (pairs := {name: name for name in targets if name in names}):
            raise self._refusal(f"has {', '.join(names)}, and not {', '.join(targets)}", "`rename` its variable")
        return pairs

    def _points(self, like: xr.DataArray, array: xr.Variable, truth: xr.DataArray) -> dict[Any, Any]:
        if not _same_units(like, truth):
            units = f"{like.attrs['units']}, and the truth in {truth.attrs['units']}"
            raise self._refusal(f"is in {units}", "give a stage in physical units, before any `normalize`")
        points: dict[Any, Any] = {}
        for dim in truth.dims[1:] if set(array.dims) == set(truth.dims) else ():
            if dim in like.coords and dim in truth.coords:
                points[dim] = matching_points(like[dim], truth[dim].values)
            else:
                points[dim] = slice(None) if like.sizes[dim] == truth.sizes[dim] else None
        if set(array.dims) != set(truth.dims) or any(own is None for own in points.values()):
            raise self._refusal(f"lacks points of '{truth.name}'", "`regrid` it like the truth")
        return points

    def _refusal(self, fault: str, hint: str) -> ConfigError:
        return ConfigError(f"the baseline '{self._name}' {fault}", hint=hint, field="baselines")


def _matching_rows(name: str, baseline: Schema, data: Schema) -> Ints:
    theirs, ours = (schema.index.coords.get(schema.axis) for schema in (baseline, data))
    if theirs is not None and ours is not None:
        (their_labels, their_calendar), (labels, calendar) = comparable(theirs.values), comparable(ours.values)
        if not np.array_equal(labels, their_labels):
            places = {label: row for row, label in enumerate(their_labels.tolist())}
            rows = np.array([places.get(label, -1) for label in labels.tolist()])
            if calendar == their_calendar and len(places) == len(their_labels) and (rows >= 0).any():
                return rows
            message = f"the rows of the baseline '{name}' cannot be matched with the data's by '{data.axis}'"
            raise ConfigError(message, hint="give it the same labels, each once", field="baselines")
    if baseline.index.size != data.index.size:
        message = f"the baseline '{name}' has {baseline.index.size:,} rows, and the data {data.index.size:,}"
        raise ConfigError(message, hint="without labels, rows are matched by their place", field="baselines")
    return np.arange(data.index.size)


def _same_units(a: xr.DataArray, b: xr.DataArray) -> bool:
    ours, theirs = (str(array.attrs.get("units", "")) for array in (a, b))
    return not ours or not theirs or same_unit(ours, theirs)
