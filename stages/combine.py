"""`merge` puts the variables of several stages side by side; `concat` puts their rows one after another."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import Field

from pipeline import ConfigError, Context, DataError, DataStage, Index, Role, Rows, Surveyor, axes, times
from stages import matching, units
from stages.indexes import as_ranges, known_values, take_rows, with_known
from stages.matching import comparable, show


class Merge(DataStage):
    """The variables of all its stages, on the first one's grid. A stage with another sample axis is static."""

    cheap = True

    of: Annotated[tuple[DataStage, ...], Field(min_length=2)]
    join: Annotated[Literal["exact", "inner"], Role.PICKS_ROWS] = "exact"
    """`inner` keeps the rows that all have; `exact` refuses stages whose rows differ."""

    def survey(self, surveyor: Surveyor) -> dict[str, NDArray[np.int64]]:
        return {}  # a place for each input's rows, which last as long as the plan

    def output_index(self, context: Context) -> Index:
        taken = {name: take_rows(context.indexes[name], rows) for name, rows in self._rows(context).items()}
        first = taken["of.0"]
        splits = [(name, index.coords[axes.SPLIT].values) for name, index in taken.items() if index.splits]
        for name, own in splits:
            if (rows := np.flatnonzero(own != splits[0][1])).size:
                message = f"row {rows[0]} is in '{splits[0][1][rows[0]]}' in one stage, and '{own[rows[0]]}' in another"
                raise ConfigError(message, hint="put `split` after `merge`", field=name)
        coords = {name: label for index in reversed(taken.values()) for name, label in index.coords.items()}
        known = {name: values for index in taken.values() for name, values in index.known.items()}
        return with_known(replace(first, coords=coords), known)

    def output_template(self, context: Context) -> xr.Dataset | None:
        static = len(self._rows(context)) < len(self.of)  # then its values are part of the template
        return None if static else self._merged(context.templates, context)

    def rows_needed(self, rows: range, context: Context) -> Mapping[str, Rows]:
        chosen = self._rows(context)
        return {
            name: as_ranges(chosen[name][rows.start : rows.stop]) if name in chosen else range(index.size)
            for name, index in context.indexes.items()
        }

    def identify_rows(self, rows: range, context: Context) -> Any:
        return None

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        return self._merged(inputs, context)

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
        rowed, merged = self._rows(context), xr.Dataset()
        for name, index in context.indexes.items():
            data = inputs[name].drop_vars(list(index.coords) if name in rowed else [], errors="ignore")
            if name not in rowed and index.axis not in merged.dims:
                message = f"its rows lie along '{index.axis}', which the stages before it do not have"
                raise ConfigError(message, hint="`rename` the axis, or list static stages last", field=name)
            if repeated := sorted(map(str, set(data.data_vars) & set(merged.variables))):
                raise ConfigError(
                    f"two stages have '{repeated[0]}'", hint="`rename` or `select` one of them", field=name
                )
            data = _on_grid(merged, data, context.indexes["of.0"].axis, name)
            # A single number, such as a height of 2 m, describes only its own stage's variables.
            odd = [k for k in data.coords if k in merged.coords and not data[k].dims and not data[k].equals(merged[k])]
            coords = {**data.coords.variables, **merged.coords.variables}
            variables = {key: part.variables[key] for part in (merged, data) for key in part.data_vars}
            merged = xr.Dataset(variables, coords, {**data.attrs, **merged.attrs}).drop_vars(odd)
        return merged


class Concat(DataStage):
    """The rows of each stage in turn. They must agree on variables, units and grid, and time must go on."""

    cheap = True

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
        return with_known(replace(first, size=sum(i.size for i in indexes.values()), coords=coords), known)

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

    def _shares(self, rows: range, context: Context) -> dict[str, range]:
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
            seam = f"it starts at {show(b[0])}, and the stage before it ends at {show(a[-1])}"
            if late[0] <= early[-1]:
                raise DataError(seam, hint="list the stages in order, and `select` the overlap out of one", field=name)
            step = max(times.usual_step(early), times.usual_step(late))
            if self.gaps == "refuse" and not isinstance(self.of, dict) and 0 < 1.5 * step <= late[0] - early[-1]:
                raise DataError(seam, hint="add `gaps: allow`; no window will span the gap", field=name)

    def _stacked(self, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        parts = {name: inputs[name].drop_vars(list(i.coords), errors="ignore") for name, i in context.indexes.items()}
        first, axis = next(iter(parts.values())), next(iter(context.indexes.values())).axis
        for name, part in parts.items():
            if odd := sorted(map(str, set(part.data_vars) ^ set(first.data_vars))):
                raise ConfigError(
                    f"only some of the stages have '{odd[0]}'", hint="`select` the variables that all have", field=name
                )
            parts[name] = part = _on_grid(first, part, axis, name)
            for key, ours in first.data_vars.items():
                _check_same(ours, part[key], axis, name)
        shared = first.drop_vars(
            [key for key in first.coords if any(key not in part.coords for part in parts.values())]
        )
        stacked = {
            key: (
                own.dims,
                np.concatenate([p.variables[key].transpose(*own.dims).values for p in parts.values()]),
                own.attrs,
            )
            for key, own in shared.variables.items()
            if axis in own.dims
        }
        rest = shared.drop_vars(list(stacked))
        return rest.assign(stacked).set_coords([key for key in stacked if key in shared.coords])


def _joined(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    if not all(map(times.is_time, parts)):
        return np.concatenate(parts)
    ticks = [times.to_ticks(part) for part in parts]  # dates past 2262 have another type than those before
    return times.from_ticks(np.concatenate([own for own, _ in ticks]), ticks[0][1])


def _check_same(ours: xr.DataArray, theirs: xr.DataArray, axis: str, field: str) -> None:
    a, b = (units.canonical(str(array.attrs.get("units", ""))) for array in (ours, theirs))
    found = [
        ("unit", a != b, "convert it with `units` on fetch"),
        ("axes", set(ours.dims) != set(theirs.dims), "`rename` them"),
        ("classes", ours.attrs.get("classes") != theirs.attrs.get("classes"), "read all the files in one fetch"),
        ("scaling", _scaling(ours) != _scaling(theirs), "normalize after concat"),
    ]
    for what, differs, hint in found:
        if differs:
            raise DataError(
                f"the stages disagree on the {what} of '{ours.name}'" + (f": '{a}' and '{b}'" if a != b else ""),
                hint=hint,
                field=field,
            )
    if axis not in ours.dims and not matching.close(ours.values, theirs.transpose(*ours.dims).values):
        raise DataError(
            f"the stages disagree on the static '{ours.name}'", hint="`select` the other variables", field=field
        )


def _scaling(array: xr.DataArray) -> dict[str, Any]:
    """What `normalize` has noted of its method and its statistics."""
    return {key: value for key, value in array.attrs.items() if key.startswith("normalize_") or key == "physical_units"}


def _on_grid(model: xr.Dataset, data: xr.Dataset, axis: str, field: str) -> xr.Dataset:
    """`data` in the order of `model`'s grid, which must be the same but for direction and rounding."""
    hint = "`regrid` or `select` one of them first, or `rename` an axis that is not meant to be shared"
    for dim in [dim for dim in data.dims if dim in model.dims and dim != axis]:
        labelled = dim in data.coords and dim in model.coords
        order = matching.order_like(model[dim].values, data[dim].values) if labelled else np.arange(data.sizes[dim])
        if order is None or len(order) != model.sizes[dim]:
            a, b = (
                f"{d.sizes[dim]} steps from {show(d[dim].values[0])} to {show(d[dim].values[-1])}"
                for d in (model, data)
            )
            raise DataError(f"'{dim}' has {a} in one stage, and {b} in another", hint=hint, field=field)
        if (np.diff(order) != 1).any():
            data = data.isel({dim: order})
    for name, coord in data.coords.items():
        other = model.coords.get(name)
        if other is None or not coord.dims or axis in coord.dims:
            continue
        if set(other.dims) != set(coord.dims) or not matching.close(other.values, coord.transpose(*other.dims).values):
            raise DataError(f"the stages disagree on the coordinate '{name}'", hint=hint, field=field)
    return data
