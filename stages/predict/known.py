"""Variables that are known in advance, from a source that reaches further than the data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import BoxReader, ConfigError, Context, DataStage, Fetched, Rows, Schema, axes, suggest
from stages.coordinates.matching import comparable


class Completed(DataStage):
    """`input`, with blanks for the other variables of `like`, so that the same transforms take it."""

    applies_as_read = True
    cheap: ClassVar[bool] = True

    input: DataStage
    like: DataStage

    def output_template(self, context: Context) -> xr.Dataset:
        return self._completed(context.templates["input"], context)

    def rows_needed(self, rows: range, context: Context) -> Mapping[str, Rows]:
        return {"input": rows, "like": range(1)}  # that one row puts `like` in the key

    def identify_rows(self, rows: range, context: Context) -> Any:
        return None

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        return self._completed(inputs["input"], context)

    def _completed(self, data: xr.Dataset, context: Context) -> xr.Dataset:
        like, axis = context.templates["like"], context.indexes["like"].axis
        if not (shared := [name for name in like.data_vars if name in data.data_vars]) or axis not in data.dims:
            hint = suggest(str(next(iter(data.data_vars))), map(str, like.data_vars), "source's variables")
            raise ConfigError(f"`known` has none of the model's variables along '{axis}'", hint=hint, field="known")
        data = data[shared]
        for name in like.data_vars.keys() - set(shared):
            array = like[name].drop_vars([label for label in like[name].coords if axis in like[label].dims])
            if axis in array.dims:
                shape = (data.sizes[axis], *array.shape[1:])
                blank = np.full(shape, np.nan if array.dtype.kind == "f" else 0, array.dtype)
                array = xr.DataArray(blank, array.coords, array.dims, attrs=array.attrs)
            data = data.assign_coords({n: c.variable for n, c in array.coords.items() if n not in data.coords})
            data[name] = array.variable
        return data


def continued(schema: Schema, known: Schema) -> tuple[Schema, int]:
    """The data's schema with the times of `known` that lie after its end, and the first such row of `known`."""
    index, axis = schema.index, schema.axis
    if schema.window_axis != axis or axis not in index.coords or axis not in known.index.coords:
        raise ConfigError("`known` continues rows that are labelled times", hint="remove it", field="known")
    ours, theirs = (comparable(own.coords[axis].values) for own in (index, known.index))
    if ours[1] != theirs[1]:
        raise ConfigError(f"the data has the calendar '{ours[1]}', and `known` '{theirs[1]}'", field="known")
    first = int(np.searchsorted(theirs[0], ours[0][-1], "right"))
    rows = np.arange(index.size + known.index.size - first).clip(max=index.size - 1)
    coords = index.labels(rows)  # the last row's split and other labels go on
    for name in {axis, axes.TIME} & coords.keys() & known.index.coords.keys():
        labels = np.concatenate([index.coords[name].values, known.index.coords[name].values[first:]])
        coords[name] = xr.Variable(axis, labels, coords[name].attrs)
    return Schema(replace(index, size=len(rows), coords=coords), schema.template), first


def spliced(ours: BoxReader, size: int, theirs: BoxReader, first: int) -> BoxReader:
    """The `size` rows of one array, and then those of another from its row `first` on."""

    def fetch(box: tuple[slice, ...]) -> NDArray[Any]:
        start, stop, shift = box[0].start, box[0].stop, first - size
        parts = [ours.read((slice(start, min(stop, size)), *box[1:]))] if start < size else []
        if stop > size:
            later = theirs.read((slice(max(start, size) + shift, stop + shift), *box[1:]))
            parts.append((later if ours.dtype.kind == "f" else np.nan_to_num(later)).astype(ours.dtype))
        return np.concatenate(parts)

    return Fetched(fetch, ours.dtype)
