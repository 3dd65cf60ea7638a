"""Baselines that the user gives: a variable of the data, or another stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pipeline import ConfigError, JobContext, Labeller, Schema
from stages.arguments.variables import row_data
from stages.coordinates.matching import comparable
from stages.evaluate.pairing import as_it_is, durations, lead_axis, points_along, units_differ
from stages.evaluate.tally import SAMPLE, Arrays
from stages.trained.stores import FrameReader, Ints

PREFIX = "baselines."
"""How the names of a job's inputs begin where those are baselines."""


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

    def like(self, name: str, truth: Arrays, samples: Labeller, frame: int, initial: Ints, lead: Any) -> Arrays:
        """A baseline at a frame of some samples. `initial` has the rows that they are forecast from."""
        if name in self._stages:
            return self._stages[name].like(truth, *samples.places(frame), initial, lead)
        return _from_variable(name, self._reader, samples, frame, truth)


def _from_variable(name: str, reader: FrameReader, samples: Labeller, frame: int, truth: Arrays) -> Arrays:
    """The variable at the time that is predicted, for each target that has its units and its axes."""
    found = reader.labelled(samples, frame, [name])
    array = found[name] if name in found else next(iter(found.values()))  # a stage may have renamed it
    alike = {}
    for target, like in truth.items():
        values = None if units_differ(like.attrs, array.attrs) else _at_points_of(like, array.variable, array)
        if values is not None:
            alike[target] = values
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
        along = self._lead or self._schema.window_axis
        if self._lead:
            leads = durations(self._schema.template[self._lead]).tolist()
            microseconds = int(lead / np.timedelta64(1, "us")) if isinstance(lead, np.timedelta64) else None
            if microseconds in leads:
                rows, steps = initial, np.full(len(rows), leads.index(microseconds))
            else:
                rows, steps = np.full(len(rows), -1), np.full(len(rows), 0)
        stored_rows = np.where(rows >= 0, self._rows[rows], -1)
        stepped = [self._schema.axis] if steps is None else [self._schema.axis, along]
        found = {}
        for target, name in self._pairs(list(truth)).items():
            stored = self._schema.template[name]
            if units_differ(stored.attrs, truth[target].attrs):
                units = f"{stored.attrs['units']}, and the truth in {truth[target].attrs['units']}"
                raise self._refusal(f"is in {units}", "give a stage in physical units, before any `normalize`")
            values = self._reader.read(name, stored_rows.clip(min=0), steps, along).astype(np.float64)
            values[stored_rows < 0] = np.nan
            array = xr.Variable((SAMPLE, *(dim for dim in stored.dims if dim not in stepped)), values)
            if (aligned := _at_points_of(truth[target], array, stored)) is None:
                raise self._refusal(f"lacks points of '{target}'", "`regrid` it like the truth")
            found[target] = aligned
        return found

    def _pairs(self, targets: Sequence[str]) -> Mapping[str, str]:
        names = list(row_data(self._schema))
        if len(names) == len(targets) == 1:
            return {targets[0]: names[0]}
        if not (pairs := {name: name for name in targets if name in names}):
            raise self._refusal(f"has {', '.join(names)}, and not {', '.join(targets)}", "`rename` its variable")
        return pairs

    def _refusal(self, fault: str, hint: str) -> ConfigError:
        return ConfigError(f"the baseline '{self._name}' {fault}", hint=hint, field="baselines")


def _at_points_of(truth: xr.DataArray, values: xr.Variable, labelled: xr.DataArray) -> xr.DataArray | None:
    """Some samples' values, whose coordinates `labelled` has, laid out as the truth. None if they lack its points."""
    if set(values.dims) != set(truth.dims):
        return None
    points = {dim: points_along(dim, labelled, truth) for dim in truth.dims[1:]}
    if any(places is None for places in points.values()):
        return None
    return truth.copy(deep=False, data=values.isel(points).transpose(*truth.dims).values)


def _matching_rows(name: str, baseline: Schema, data: Schema) -> Ints:
    theirs, ours = (schema.index.coords.get(schema.axis) for schema in (baseline, data))
    if theirs is not None and ours is not None:
        their_labels, their_calendar = comparable(theirs.values)
        labels, calendar = comparable(ours.values)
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
