"""An `xarray.Dataset` as the start of a graph."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import xarray as xr

from pipeline.arrays import serial
from pipeline.arrays.axes import sample_axis
from pipeline.arrays.schema import Index, Schema
from pipeline.graph.component import Role
from pipeline.graph.data import Context, DataStage, Surveyor

_BLOCK_BYTES = 1 << 22


@dataclass
class _Survey:
    data: xr.Dataset
    schema: Schema
    template_digest: str
    digests: dict[tuple[int, int], str] = field(default_factory=dict)


class InMemory(DataStage):
    """Rows of a dataset that the caller holds. They are identified by their values, so planning reads them."""

    cheap = True

    data: Annotated[xr.Dataset, Role.OPERATIONAL]
    """Kept out of the recipe, because `identify_rows` stands for it."""
    along: str | None = None
    """The sample axis, where the usual rule would pick another."""

    def survey(self, surveyor: Surveyor) -> _Survey:
        stacked = [dim for dim in self.data.dims if dim in self.data.indexes and self.data.indexes[dim].nlevels > 1]
        data = xr.decode_cf(self.data.reset_index(stacked), decode_timedelta=False).drop_encoding()
        axis = sample_axis((array.dims for array in data.data_vars.values()), self.along)
        labels = {str(name): coord.variable for name, coord in data.coords.items() if coord.dims == (axis,)}
        coords = {name: xr.Variable(axis, label.values, label.attrs) for name, label in labels.items()}
        schema = Schema.like(data, Index(axis, data.sizes[axis], coords))
        return _Survey(data.transpose(axis, ...), schema, serial.digest(schema.empty()))

    def output_index(self, context: Context) -> Index:
        found: _Survey = context.survey
        return found.schema.index

    def output_template(self, context: Context) -> xr.Dataset:
        found: _Survey = context.survey
        return found.schema.template

    def identify_rows(self, rows: range, context: Context) -> Any:
        found: _Survey = context.survey
        step = max(_BLOCK_BYTES // max(found.schema.row_bytes, 1), 1)
        starts = range(rows.start - rows.start % step, rows.stop, step)
        blocks = [(max(start, rows.start), min(start + step, rows.stop)) for start in starts]
        for start, stop in blocks:
            if (start, stop) not in found.digests:
                hasher = hashlib.sha256()
                for name in found.schema.row_variables:
                    hasher.update(np.asarray(found.data.variables[name][start:stop].values).tobytes())
                found.digests[start, stop] = hasher.hexdigest()[:32]
        return [found.template_digest, [found.digests[block] for block in blocks]]

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        found: _Survey = context.survey
        part = found.data.isel({found.schema.axis: slice(rows.start, rows.stop)})
        return part.compute(scheduler="synchronous").copy(deep=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InMemory) and self.data is other.data and self.along == other.along

    __hash__ = DataStage.__hash__
