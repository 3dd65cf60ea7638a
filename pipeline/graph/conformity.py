"""Whether other data is of the kind that a model was trained on: the same units, axes, grid and step of time."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from pipeline.arrays.named import View
from pipeline.arrays.schema import Rows, Schema
from pipeline.conventions import grids, times
from pipeline.conventions.axes import attrs_by_axis, is_level, rounding, time_axis
from pipeline.conventions.spellings import same_unit
from pipeline.errors import ConfigError
from pipeline.graph.data import Context, DataStage, Views

_MONTH_SLACK = 1.15  # months of 28 to 31 days are one step


class Conforming(DataStage):
    """`input`, with its variables in the order of `like`, once `source` is found to be like that."""

    applies_as_read = True
    cheap: ClassVar[bool] = True
    keeps_values: ClassVar[bool] = True
    _usual_name: ClassVar[str] = "data"

    input: DataStage
    source: DataStage
    like: DataStage
    any_resolution: bool = False
    free_axes: tuple[str, ...] = ()

    def output_template(self, context: Context) -> xr.Dataset:
        given, wanted = context.templates["source"], context.templates["like"]
        check_units(given, wanted)
        _check_order(given, wanted)
        check_grid(given, wanted, context.indexes["like"].axis, self.any_resolution, self.free_axes)
        check_step(step_of(Schema(context.indexes["source"], given)), step_of(Schema(context.indexes["like"], wanted)))
        return in_order_of(wanted, context.templates["input"])

    def rows_needed(self, rows: range, context: Context) -> Mapping[str, Rows]:
        # One row puts `like` in the key, or rows that were stored for one model would reach another unchecked.
        return {"input": rows, "like": range(1)}

    def identify_rows(self, rows: range, context: Context) -> Any:
        return None

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        return inputs["input"]

    def view(self, name: str, inputs: Views, template: xr.Dataset, context: Context) -> View | None:
        return inputs["input"](name)


def in_order_of(wanted: xr.Dataset, given: xr.Dataset) -> xr.Dataset:
    """The order of variables is that of a model's channels, and neither zarr nor most files keep it."""
    names = [name for name in {**wanted.data_vars, **given.data_vars} if name in given.data_vars]
    return given.drop_vars(names).assign({name: given.variables[name] for name in names})


def step_of(schema: Schema) -> float | None:
    """The usual step of time, in microseconds for dates and durations. None with fewer than two times."""
    labels = schema.labels_along(schema.time_axis).get(schema.time_axis)
    numbers = None if labels is None or labels.size < 2 else times.as_numbers(labels.values)
    return None if numbers is None else times.usual_step(numbers)


def check_units(given: xr.Dataset, wanted: xr.Dataset) -> None:
    for name in wanted.data_vars.keys() & given.data_vars.keys():
        theirs, ours = given[name].attrs.get("units"), wanted[name].attrs.get("units")
        if theirs and ours and not same_unit(str(theirs), str(ours)):
            hint = "convert it first; if they are two spellings of one unit, set its `units` attribute"
            raise _unlike(f"'{name}' is in {theirs}, but the model was trained on {ours}", hint)


def check_grid(
    given: xr.Dataset, wanted: xr.Dataset, axis: str, any_resolution: bool = False, free_axes: Collection[str] = ()
) -> None:
    """Along the `free_axes` of a model of crops, the data may lie anywhere, in steps of the same size."""
    if not free_axes and (difference := grids.mapping_difference(given, wanted)):
        message = f"the grid mapping has {difference[0]}, but the model was trained on {difference[1]}"
        raise _unlike(message, "reproject it first")
    for name in sorted(map(str, wanted.coords.keys() & given.coords.keys() - grids.areas(wanted).keys())):
        theirs, ours = given.variables[name], wanted.variables[name]
        if not ours.ndim or {axis, time_axis(attrs_by_axis(wanted))} & set(ours.dims):
            continue
        if set(ours.dims) & set(free_axes):
            _check_spacing(name, theirs, ours)
            continue
        resized = any_resolution and not free_axes and theirs.shape != ours.shape and not is_level(name, ours.attrs)
        is_axis = ours.dims == (name,)
        if not (_same_extent(theirs.values, ours.values) if resized else _close(theirs.values, ours.values, is_axis)):
            hint = f"select the same {'extent' if resized else 'points'}, in the same order"
            raise _unlike(
                f"'{name}' is {_span(theirs.values)}, but the model was trained on {_span(ours.values)}", hint
            )


def check_step(given: float | None, wanted: float | None) -> None:
    if given and wanted and not 1 / _MONTH_SLACK < given / wanted < _MONTH_SLACK:
        message = f"the step of time is {given / wanted:.3g} times the one that the model was trained on"
        raise _unlike(message, "resample it to that step")


def _check_order(given: xr.Dataset, wanted: xr.Dataset) -> None:
    """Batches have no names of axes, so on a square grid nothing else would notice."""
    for name in sorted(map(str, wanted.data_vars.keys() & given.data_vars.keys())):
        theirs, ours = (list(map(str, data[name].dims)) for data in (given, wanted))
        if theirs != ours and sorted(theirs) == sorted(ours):
            hint = "check `dims` on fetch; if it is stored so, `transpose` it in a transform of your own"
            raise _unlike(f"'{name}' has the axes {theirs}, but the model was trained on {ours}", hint)


def _check_spacing(name: str, given: xr.Variable, wanted: xr.Variable) -> None:
    if all(own.dims == (name,) and own.size > 1 and own.dtype.kind in "iuf" for own in (given, wanted)):
        theirs, ours = (float(np.median(np.diff(own.values.astype(np.float64)))) for own in (given, wanted))
        if not np.isclose(theirs, ours, rtol=0.05, atol=0):
            message = f"'{name}' runs in steps of {theirs:g}, but the model was trained on steps of {ours:g}"
            raise _unlike(message, "`regrid` it to those")


def _same_extent(a: Any, b: Any) -> bool:
    """Whether two grids start and end within the coarser one's cell of each other."""
    if a.ndim != b.ndim or a.dtype.kind not in "iuf" or b.dtype.kind not in "iuf":
        return False
    a, b = a.astype(np.float64), b.astype(np.float64)
    if a.ndim == 1 and all(np.array_equal(own, np.arange(len(own))) for own in (a, b)):
        return True  # they only number the points
    cell = max(np.nanmax(np.abs(np.diff(own, axis=i)), initial=0) for own in (a, b) for i in range(own.ndim))
    ends = [own[np.isfinite(own)][[0, -1]] for own in (a, b)]
    return bool(np.all(np.abs(ends[0] - ends[1]) <= 1.001 * cell))


def _close(a: Any, b: Any, is_axis: bool) -> bool:
    if a.shape != b.shape or a.dtype.kind not in "iuf" or b.dtype.kind not in "iuf":
        return bool(np.array_equal(a, b))
    # One source may have rounded its coordinates to float32.
    slack = rounding(b) if is_axis else 1e-5 * float(np.nanmax(np.abs(b), initial=0))
    return bool(np.allclose(a, b, rtol=0, atol=slack, equal_nan=True))


def _span(values: Any) -> str:
    known = values[np.isfinite(values)] if values.dtype.kind == "f" else values.ravel()
    return f"{known.size} points from {known[0]} to {known[-1]}" if known.size else "empty"


def _unlike(message: str, hint: str) -> ConfigError:
    return ConfigError(f"in the data given, {message}", hint=hint, field="data")
