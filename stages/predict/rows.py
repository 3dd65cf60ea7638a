"""Predictions as the input of another stage."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import (
    Context,
    DataStage,
    Index,
    Job,
    Schema,
    Storage,
    Surveyor,
    ZarrGroup,
    axes,
    forecasts,
    open_store,
    times,
)

DIGEST_BYTES = 16


def digests_url(folder: str, data: xr.Dataset) -> str:
    """Where a store of predictions keeps a digest of all that decides each row. zarr lists no array's own folder."""
    return f"{folder}/{min(map(str, data.data_vars))}/digests"


def read_digests(storage: Storage, url: str) -> NDArray[np.void] | None:
    stored = storage.read_if_present(url)
    return None if stored is None else np.frombuffer(stored, f"V{DIGEST_BYTES}")


def with_valid_time(data: xr.Dataset) -> xr.Dataset:
    """A stage's rows hold only numbers, so forecasts travel without their valid times."""
    is_forecast = {forecasts.INITIAL, forecasts.LEAD} <= set(data.coords)
    if not is_forecast or axes.TIME in data.variables or data[forecasts.LEAD].dtype.kind != "m":
        return data
    lead = data[forecasts.LEAD].variable
    if data[forecasts.INITIAL].dtype.kind == "O":  # another calendar's dates add only Python's durations
        lead = xr.Variable(lead.dims, lead.values.astype("m8[us]").astype(object))
    valid = data[forecasts.INITIAL].variable.to_base_variable() + lead.to_base_variable()
    valid.attrs = {"long_name": "valid time", "standard_name": "time"}
    return data.assign_coords({axes.TIME: valid})


@dataclass
class _Opened:
    schema: Schema
    digests: NDArray[np.void] | None


class Predictions(DataStage):
    """The rows of a `predict` stage's store: its initial times, or else its data's own rows."""

    cheap: ClassVar[bool] = True
    planned_after_jobs: ClassVar[bool] = True

    job: Job

    def survey(self, surveyor: Surveyor) -> dict[str, _Opened]:
        return {}  # a place for the store's description, which lasts as long as the plan

    def output_index(self, context: Context) -> Index:
        return self._opened(context).schema.index

    def output_template(self, context: Context) -> xr.Dataset:
        return self._opened(context).schema.template

    def identify_rows(self, rows: range, context: Context) -> Any:
        """So that the stages after it keep what they made of yesterday's rows."""
        digests = self._opened(context).digests
        if digests is None:
            return [context.folders["job"].split("/")[-2:], rows.start, rows.stop]
        return hashlib.sha256(digests[rows.start : rows.stop].tobytes()).hexdigest()

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        schema, group = self._opened(context).schema, ZarrGroup(context.storage, context.folders["job"])
        box = slice(rows.start, rows.stop)
        values = {name: group.read(name, (box, *group.arrays[name].whole[1:])) for name in schema.row_variables}
        return schema.assemble(rows, values)

    def _opened(self, context: Context) -> _Opened:
        if not context.survey:
            folder = context.folders["job"]
            data = open_store(context.storage, folder)
            axis = str(next(iter(data.data_vars.values())).dims[0])
            grids = {name: own for name, own in data.coords.items() if axis in own.dims and own.ndim > 1}
            data = data.drop_vars(
                [name for name, own in grids.items() if times.is_time(own.values) or name == axes.TIME]
            )
            digests = read_digests(context.storage, digests_url(folder, data))
            context.survey["opened"] = _Opened(Schema.like(data, Index.of(data, axis)), digests)
        opened: _Opened = context.survey["opened"]
        return opened
