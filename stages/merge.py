"""`merge`: the variables of several stages, side by side."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import Field

from pipeline import (
    ConfigError,
    Context,
    DataError,
    DataStage,
    Index,
    Role,
    Rows,
    Surveyor,
    View,
    Views,
    axes,
    grids,
    times,
)
from stages.coordinates import images, matching
from stages.coordinates.indexes import consecutive, take_rows, with_known
from stages.coordinates.matching import comparable, show
from stages.coordinates.periods import stamp_of


class Merge(DataStage):
    """The variables of all its stages, on the first one's grid. A stage with another sample axis is static."""

    cheap = True
    applies_as_read = True

    of: Annotated[tuple[DataStage, ...], Field(min_length=2)]
    join: Annotated[Literal["exact", "inner"], Role.PICKS_ROWS] = "exact"
    """`inner` keeps the rows that all have; `exact` refuses stages whose rows differ."""

    def survey(self, surveyor: Surveyor) -> dict[str, NDArray[np.int64]]:
        return {}  # a place for each input's rows, which last as long as the plan

    def output_index(self, context: Context) -> Index:
        taken = {name: take_rows(context.indexes[name], rows) for name, rows in self._rows(context).items()}
        first = taken["of.0"]
        images.check_on_top(taken)
        _check_splits(taken)
        coords = {name: label for index in reversed(taken.values()) for name, label in index.coords.items()}
        all_times = [index.coords[axes.TIME] for index in taken.values() if axes.TIME in index.coords]
        if len({time.attrs.get(times.STAMP) for time in all_times}) > 1:
            coords[axes.TIME] = _stamped(coords[axes.TIME], "mixed")
        known = {name: values for index in taken.values() for name, values in index.known.items()}
        classes = {name: own for index in taken.values() for name, own in index.classes.items()}
        return with_known(replace(first, coords=coords), known, classes)

    def output_template(self, context: Context) -> xr.Dataset | None:
        static = len(self._rows(context)) < len(self.of)  # then its values are part of the template
        return None if static else self._merged(context.templates, context)

    def rows_needed(self, rows: range, context: Context) -> Mapping[str, Rows]:
        chosen = self._rows(context)
        return {
            name: consecutive(chosen[name][rows.start : rows.stop]) if name in chosen else range(index.size)
            for name, index in context.indexes.items()
        }

    def identify_rows(self, rows: range, context: Context) -> Any:
        return None

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        return self._merged(inputs, context)

    def view(self, name: str, inputs: Views, template: xr.Dataset, context: Context) -> View | None:
        rows, axis = self._rows(context), context.indexes["of.0"].axis
        field = next(field for field in rows if name in context.templates[field].variables)
        steps = matching.steps_on_grid(template, context.templates[field], axis, field)
        return inputs[field](name).take({**steps, axis: rows[field]})

    def _rows(self, context: Context) -> dict[str, NDArray[np.int64]]:
        """For each input that shares the sample axis, its row behind each row of the output."""
        found: dict[str, NDArray[np.int64]] = context.survey
        if not found:
            first = context.indexes["of.0"]
            own = {name: self._match(name, first, i) for name, i in context.indexes.items() if i.axis == first.axis}
            shared = np.logical_and.reduce([rows >= 0 for rows in own.values()])
            if not shared.any():
                raise DataError(f"the stages have no step of '{first.axis}' in common", field="of")
            found.update({name: rows[shared] for name, rows in own.items()})
        return found

    def _match(self, name: str, first: Index, other: Index) -> NDArray[np.int64]:
        """For each row of `first`, the row of `other` that has its label, or -1."""
        axis = first.axis
        if axis not in first.coords or axis not in other.coords:
            if first.size != other.size:
                raise DataError(f"one stage has {first.size} rows of '{axis}', and another {other.size}", field=name)
            return np.arange(first.size)
        labels = first.coords[axis].values, other.coords[axis].values
        (ours, calendar), (theirs, their_calendar) = map(comparable, labels)
        if calendar != their_calendar:
            raise DataError(
                f"the calendar of '{axis}' is {calendar} in one stage, and {their_calendar} in another", field=name
            )
        if matching.same_axis(ours, theirs):
            return np.arange(first.size)
        if {ours.dtype.name, theirs.dtype.name} == {"float32", "float64"}:  # one time in both types is one step
            ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
        places = {label: row for row, label in enumerate(theirs.tolist())}
        if len(places) < other.size or (ours.dtype == np.float32 and len(np.unique(ours)) < first.size):
            raise DataError(f"the labels of '{axis}' differ and repeat, so rows cannot be matched", field=name)
        rows = np.array([places.get(label, -1) for label in ours.tolist()])
        if self.join == "exact" and (first.size != other.size or (rows < 0).any()):
            odd = labels[0][rows < 0] if (rows < 0).any() else np.delete(labels[1], rows)
            hint = "`join: inner` keeps the rows that all have; `resample` brings stages to one step"
            raise DataError(f"only some of the stages have {axis} {show(odd[0])}", hint=hint, field=name)
        return rows

    def _merged(self, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        merged = xr.Dataset()
        for name, index in context.indexes.items():
            data = _stamped_by_variable(inputs[name])
            if name in self._rows(context):
                data = data.drop_vars(list(index.coords), errors="ignore")
            elif index.axis not in merged.dims:
                message = f"its rows lie along '{index.axis}', which the stages before it do not have"
                raise ConfigError(message, hint="`rename` the axis, or list static stages last", field=name)
            if repeated := sorted(map(str, set(data.data_vars) & set(merged.variables))):
                raise ConfigError(
                    f"two stages have '{repeated[0]}'", hint="`rename` or `select` one of them", field=name
                )
            data = matching.on_grid(merged, data, context.indexes["of.0"].axis, name)
            # A single number, such as a height of 2 m, describes only its own stage's variables.
            single = [key for key in data.coords if key in merged.coords and not data[key].dims]
            odd = [key for key in single if key not in grids.mappings(data) and not data[key].equals(merged[key])]
            coords = {**data.coords.variables, **merged.coords.variables}
            variables = {key: part.variables[key] for part in (merged, data) for key in part.data_vars}
            merged = xr.Dataset(variables, coords, {**data.attrs, **merged.attrs}).drop_vars(odd)
        if axes.TIME in merged.coords and (stamp := stamp_of(merged.data_vars.variables.values())):
            merged = merged.assign_coords({axes.TIME: _stamped(merged.variables[axes.TIME], stamp[times.STAMP])})
        return grids.with_measures(merged, context.indexes["of.0"].axis)


def _check_splits(indexes: Mapping[str, Index]) -> None:
    """Stages that are split must agree on the split of every row."""
    splits = [(field, index.coords[axes.SPLIT].values) for field, index in indexes.items() if index.splits]
    for (_, ours), (field, theirs) in itertools.pairwise(splits):
        if (differing := np.flatnonzero(ours != theirs)).size:
            row = differing[0]
            message = f"row {row} is in '{ours[row]}' in one stage, and '{theirs[row]}' in another"
            raise ConfigError(message, hint="put `split` after `merge`", field=field)


def _stamped(variable: xr.Variable, stamp: str) -> xr.Variable:
    return xr.Variable(variable.dims, variable.data, {**variable.attrs, times.STAMP: stamp})


def _stamped_by_variable(data: xr.Dataset) -> xr.Dataset:
    """What a stage's time says of all its variables, each must say for itself among those of other stages."""
    if axes.TIME not in data.coords or data[axes.TIME].attrs.get(times.STAMP) != "end":
        return data
    return data.assign(
        {n: _stamped(own, "end") for n, own in data.data_vars.variables.items() if axes.TIME in own.dims}
    )
