"""Stages that stand for what a model's folder remembers of its data, when the data itself is not at hand."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
import xarray as xr

from pipeline.arrays import serial
from pipeline.arrays.schema import Index, Schema
from pipeline.graph.component import Role
from pipeline.graph.data import Context, DataStage


class Placeholder(DataStage):
    """A few rows with the variables, the grid and the step of time of a model's source. Their values mean nothing."""

    applies_as_read = True
    cheap: ClassVar[bool] = True

    template: Annotated[xr.Dataset, Role.OPERATIONAL]
    """It has the rows' labels. It is kept out of the recipe, because `identify_rows` stands for it."""
    axis: str

    def output_index(self, context: Context) -> Index:
        return Index.of(self.template, self.axis)

    def output_template(self, context: Context) -> xr.Dataset:
        return Schema.like(self.template, self.output_index(context)).template

    def identify_rows(self, rows: range, context: Context) -> Any:
        return serial.digest(self.output_template(context))

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        return self.template.isel({self.axis: slice(rows.start, rows.stop)}).copy(deep=True)

    @classmethod
    def like(cls, template: xr.Dataset, axis: str, labels: Mapping[str, xr.Variable], **fields: Any) -> Placeholder:
        """A row for each of the labels. Measurements are 1, which has a logarithm, and whole numbers are 0."""
        template = template.drop_vars([name for name in template.coords if axis in template[name].dims])
        size = max((label.size for label in labels.values()), default=1)
        variables = {} if axis in template.dims else {"row": xr.Variable(axis, np.zeros(size))}
        for name, array in template.data_vars.items():
            values = array.values
            if axis in array.dims:
                shape = [size if dim == axis else length for dim, length in array.sizes.items()]
                values = np.broadcast_to(np.array(array.dtype.kind == "f").astype(array.dtype), shape)
            variables[str(name)] = xr.Variable(array.dims, values, array.attrs)
        coords: dict[Any, xr.Variable] = {**template.coords.variables, **labels}
        return cls(template=xr.Dataset(variables, coords, template.attrs), axis=axis, **fields)


class SavedFit(Placeholder):
    """As a transform's `fit_on`, it gives that transform the state that it was once fitted to."""

    state: Annotated[Any, Role.OPERATIONAL]

    def identify_rows(self, rows: range, context: Context) -> Any:
        return serial.digest(self.state)
