"""`concat`: the rows of several stages, one after another."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence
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
    View,
    Views,
    axes,
    quantities,
    same_unit,
    times,
)
from stages.coordinates import matching
from stages.coordinates.indexes import classes_of, known_values, with_known
from stages.coordinates.matching import comparable, show


class Concat(DataStage):
    """The rows of each stage in turn. They must agree on variables, units and grid, and time must go on."""

    cheap = True
    applies_as_read = True

    of: Annotated[tuple[DataStage, ...], Field(min_length=2)] | Annotated[dict[str, DataStage], Field(min_length=2)]
    """Stages, or stages by the name of the split that each becomes: `{train: past, test: future}`."""
    gaps: Annotated[Literal["refuse", "allow"], Role.PICKS_ROWS] = "refuse"
    """Whether steps of time may be missing between one stage and the next."""

    def output_index(self, context: Context) -> Index:
        indexes = context.indexes
        first = next(iter(indexes.values()))
        for name, index in indexes.items():
            if index.axis != first.axis:
                message = f"its rows lie along '{index.axis}', and the first stage's along '{first.axis}'"
                raise ConfigError(message, hint="`rename` the axis", field=name)
        self._check_times(indexes)
        parts = [known_values(index) for index in indexes.values()]
        classes = _share_classes(parts, [classes_of(index) for index in indexes.values()])
        if isinstance(self.of, dict):
            for part, split, index in zip(parts, self.of, indexes.values(), strict=True):
                part[axes.SPLIT] = np.full(index.size, split)
        elif len({axes.SPLIT in part for part in parts}) > 1:
            raise ConfigError("only some of the stages are split", hint="put `split` after `concat`", field="of")
        known = {name: _joined([part[name] for part in parts]) for name in parts[0] if all(name in p for p in parts)}
        coords = {
            name: xr.Variable(first.axis, values, first.coords[name].attrs if name in first.coords else {})
            for name, values in known.items()
            if name == axes.SPLIT or all(name in index.coords for index in indexes.values())
        }
        return with_known(replace(first, size=sum(i.size for i in indexes.values()), coords=coords), known, classes)

    def output_template(self, context: Context) -> xr.Dataset:
        return self._stacked(context.templates, context)

    def rows_needed(self, rows: range, context: Context) -> Mapping[str, Rows]:
        # Every stage has a say in the layout and the types, so one row of each is in every key.
        return {name: own or range(1) for name, own in self._shares(rows, context).items()}

    def identify_rows(self, rows: range, context: Context) -> Any:
        return [len(own) for own in self._shares(rows, context).values()]

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        shares = self._shares(rows, context)
        return self._stacked({n: inputs[n] if own else context.templates[n] for n, own in shares.items()}, context)

    def view(self, name: str, inputs: Views, template: xr.Dataset, context: Context) -> View | None:
        axis, parts = next(iter(context.indexes.values())).axis, []
        for field, given in context.templates.items():
            steps = matching.steps_on_grid(template, given, axis, field)
            parts.append(inputs[field](name).take(steps).astype(template[name].dtype))
        return View.concat(parts, [index.size for index in context.indexes.values()], axis)

    def _shares(self, rows: range, context: Context) -> dict[str, range]:
        """The rows of each stage that lie among these."""
        shares, start = {}, 0
        for name, index in context.indexes.items():
            shares[name] = range(max(rows.start - start, 0), min(rows.stop - start, index.size))
            start += index.size
        return shares

    def _check_times(self, indexes: Mapping[str, Index]) -> None:
        if next(iter(indexes.values())).axis != axes.TIME or not any(axes.TIME in i.coords for i in indexes.values()):
            return
        for (_, before), (name, after) in itertools.pairwise(indexes.items()):
            if axes.TIME not in before.coords or axes.TIME not in after.coords:
                raise DataError("only some of the stages have times", field=name)
            a, b = before.coords[axes.TIME].values, after.coords[axes.TIME].values
            (early, calendar), (late, other) = comparable(a), comparable(b)
            if calendar != other:
                raise DataError(f"its calendar is {other}, and that of the stage before it {calendar}", field=name)
            if before.coords[axes.TIME].attrs.get(times.STAMP) != after.coords[axes.TIME].attrs.get(times.STAMP):
                message = "concat: only some of the stages have their times at the ends of their periods"
                warnings.warn(f"{message}; all are taken to be stamped as the first is", stacklevel=1)
            seam = f"it starts at {show(b[0])}, and the stage before it ends at {show(a[-1])}"
            if late[0] <= early[-1]:
                raise DataError(seam, hint="list the stages in order, and `select` the overlap out of one", field=name)
            if self.gaps == "allow":
                continue
            jump, steps = late[0] - early[-1], [times.usual_step(early), times.usual_step(late)]
            if 1.25 * jump < min(steps):
                warnings.warn(f"concat: the steps of time are uneven at '{name}': {seam}", stacklevel=1)
            if 0 < 1.5 * max(steps) <= jump and not isinstance(self.of, dict):  # splits may lie apart
                raise DataError(seam, hint="add `gaps: allow`; no window will span the gap", field=name)

    def _stacked(self, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        parts = {name: inputs[name].drop_vars(list(i.coords), errors="ignore") for name, i in context.indexes.items()}
        first, axis = next(iter(parts.values())), next(iter(context.indexes.values())).axis
        for name, part in parts.items():
            if odd := sorted(map(str, set(part.data_vars) ^ set(first.data_vars))):
                raise ConfigError(
                    f"only some of the stages have '{odd[0]}'", hint="`select` the variables that all have", field=name
                )
            parts[name] = part = matching.on_grid(first, part, axis, name)
            for key, ours in first.data_vars.items():
                _check_same(ours, part[key], axis, name)
        partial = [key for key in first.coords if any(key not in part.coords for part in parts.values())]
        shared, stacked = first.drop_vars(partial), {}
        for key, own in shared.variables.items():
            if axis in own.dims:
                pieces = [part.variables[key].transpose(*own.dims).values for part in parts.values()]
                stacked[key] = xr.Variable(own.dims, np.concatenate(pieces), own.attrs)
        rest = shared.drop_vars(list(stacked))
        return rest.assign(stacked).set_coords([key for key in stacked if key in shared.coords])


def _share_classes(
    parts: Sequence[dict[str, NDArray[Any]]], classes: Sequence[Mapping[str, Sequence[str]]]
) -> dict[str, list[str]]:
    """Renumber the text labels in `parts`, which each source has numbered for itself. Returns the texts of all.

    A label outlives its variable, so rows can be grouped by one that `select` has left out.
    """
    shared = {}
    for name in {name for own in classes for name in own}:
        if not all(name in own and name in part for own, part in zip(classes, parts, strict=True)):
            for part in parts:
                part.pop(name, None)
            continue
        shared[name] = list(dict.fromkeys(text for own in classes for text in own[name]))
        numbers = {text: number for number, text in enumerate(shared[name])}
        for own, part in zip(classes, parts, strict=True):
            renumbered = np.array([numbers[text] for text in own[name]])
            part[name] = np.where(part[name] < 0, part[name], renumbered[part[name].clip(min=0)])  # a blank stays
    return shared


def _joined(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    if not all(map(times.is_time, parts)):
        return np.concatenate(parts)
    ticks = [times.to_ticks(part) for part in parts]  # dates past 2262 have another type than those before
    return times.from_ticks(np.concatenate([own for own, _ in ticks]), ticks[0][1])


def _check_same(ours: xr.DataArray, theirs: xr.DataArray, axis: str, field: str) -> None:
    def disagreement(what: str, hint: str) -> DataError:
        return DataError(f"the stages disagree on the {what}", hint=hint, field=field)

    name = f"'{ours.name}'"
    a, b = (str(array.attrs.get("units", "")) for array in (ours, theirs))
    if not same_unit(a, b):
        raise disagreement(f"unit of {name}: '{a}' and '{b}'", "convert it with `units` on fetch")
    if set(ours.dims) != set(theirs.dims):
        raise disagreement(f"axes of {name}", "`rename` them")
    if ours.attrs.get(quantities.CLASSES) != theirs.attrs.get(quantities.CLASSES):
        raise disagreement(f"classes of {name}", "read all the files in one fetch")
    if quantities.flags_differ(ours.attrs, theirs.attrs):
        raise disagreement(f"flags of {name}", "give both the same codes with `derive`")
    if _scaling(ours) != _scaling(theirs):
        raise disagreement(f"scaling of {name}", "normalize after concat")
    if axis not in ours.dims and not matching.close(ours.values, theirs.transpose(*ours.dims).values):
        raise disagreement(f"static {name}", "`select` the other variables")


def _scaling(array: xr.DataArray) -> dict[str, Any]:
    """What `normalize` has noted of its method and its statistics."""
    return {key: value for key, value in array.attrs.items() if key.startswith("normalize_") or key == "physical_units"}
