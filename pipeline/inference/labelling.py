"""From a batch in the model's space back to labelled arrays in physical units."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline.arrays.boxes import Ints
from pipeline.arrays.schema import Schema
from pipeline.conventions import quantities, times
from pipeline.conventions.axes import TIME
from pipeline.errors import ConfigError
from pipeline.graph.chain import Chain
from pipeline.models.task import Prediction

if TYPE_CHECKING:
    from torch import Tensor

SAMPLE, MEMBER, CLASS = "sample", "member", "class"
_COPY = "__copy__"


@dataclass(frozen=True, eq=False)
class Labeller:
    """Labels one frame of some samples, and undoes every invertible stage.

    Whatever the data's own sample axis is called, the arrays that it gives run along `sample`, and have
    each sample's time and other labels as coordinates along it.
    """

    schema: Schema
    chain: Chain
    rows: Ints
    """Each sample's first row."""
    steps: Ints | None = None
    """Each sample's first step, where windows lie inside rows."""
    box: Mapping[str, Ints] | None = None
    """The points along each cropped axis, which all the samples share."""

    @staticmethod
    def lead_unit(schema: Schema, time_step: float | None = None) -> np.timedelta64 | int:
        """The duration of a step; 1 where steps have none, as months and plain numbers do not."""
        along = schema.labels_along(schema.window_axis)
        labels = along.get(TIME, along.get(schema.window_axis))
        if labels is None or labels.dtype.kind in "iuf" or (ticks := times.as_numbers(labels.values)) is None:
            return 1
        step = np.timedelta64(round(time_step or times.usual_step(ticks)), "us").astype("m8[ns]")
        return step if np.timedelta64(0, "D") < step < np.timedelta64(28, "D") else 1

    @property
    def _inner(self) -> str:
        """The axis that `steps` count along."""
        return self.schema.window_axis

    def places(self, frame: int) -> tuple[Ints, Ints | None]:
        """The rows, and the steps within them, that lie `frame` steps after each sample's first."""
        return (self.rows + frame, None) if self.steps is None else (self.rows, self.steps + frame)

    def predicted(self, prediction: Prediction, probabilities: bool = True) -> dict[str, xr.DataArray]:
        """With the axis `member` or `class` second, where there is one.

        Without `probabilities`, those stay on their device, and give way to the likeliest class, counted from 0.
        """
        found: dict[str, xr.DataArray] = {}
        for name in [name for name in prediction.predicted if name in prediction.classes]:
            classes = prediction.classes[name]
            if not probabilities:
                greatest, place = prediction.predicted[name].max(dim=1)
                found |= self.tensors(prediction, {name: place.float().masked_fill(greatest.isnan(), np.nan)})
                continue
            scores = self.tensors(prediction, {name: prediction.predicted[name]}, CLASS)[name]
            if scores.sizes[CLASS] != len(classes):
                raise ConfigError(f"'{name}' has {len(classes)} classes and {scores.sizes[CLASS]} probabilities")
            found[name] = scores.assign_coords({CLASS: list(classes)})
        rest = {name: tensor for name, tensor in prediction.predicted.items() if name not in found}
        found |= self.tensors(prediction, rest, MEMBER if prediction.members else None)
        for name in prediction.bounds.keys() & found.keys():
            found[name] = found[name].copy(data=found[name].values.clip(*prediction.bounds[name]))
        return found

    def tensors(
        self, prediction: Prediction, tensors: Mapping[str, Tensor], second: str | None = None
    ) -> dict[str, xr.DataArray]:
        """Tensors that lie at the prediction's frame. `second` names a further axis after the batch's."""
        arrays = {name: tensor.detach().cpu().double().numpy() for name, tensor in tensors.items()}
        # One label a sample is neither scaled nor cut up, and may come with thousands of classes.
        labels = {
            name for name, values in arrays.items() if name in prediction.classes and values.ndim == 1 + bool(second)
        }
        own = {name: arrays.pop(name) for name in list(arrays) if name in prediction.units or name in labels}
        found, coords = self.arrays(prediction.frame, arrays, second), self.coords(prediction.frame)
        for name, values in own.items():
            dims = [SAMPLE, *([second] if second else [])]
            dims += [f"{name}_dim_{i}" for i in range(values.ndim - len(dims))]
            attrs = self.schema.template[name].attrs if name in labels and name in self.schema.template else {}
            units = {"units": prediction.units[name]} if prediction.units.get(name) else {}
            found[name] = xr.DataArray(values, coords, dims, name, {**attrs, **units})
        if prediction.background is not None:
            for name in found.keys() & prediction.classes.keys():
                found[name].attrs[quantities.CLASS_VALUES] = list(prediction.classes[name])
                found[name].attrs[quantities.BACKGROUND] = list(prediction.background)
        return found

    def arrays(
        self, frame: int, arrays: Mapping[str, NDArray[Any]], second: str | None = None
    ) -> dict[str, xr.DataArray]:
        """Values of the store's variables, which lie `frame` steps after each sample's first."""
        if not arrays:
            return {}
        template = self.schema.template.isel(self.box) if self.box else self.schema.template
        stacked = {name: values if second else values[:, None] for name, values in arrays.items()}
        self._check(template, stacked, second)
        rows, steps = self.places(frame)
        variables: dict[str, xr.Variable] = {}
        for chosen, some_rows, some_steps in self._blocks(rows, steps, [template[name] for name in stacked]):
            parts = {name: values[chosen] for name, values in stacked.items()}
            inverted = self._inverted(template, some_rows, some_steps, parts)
            for name, part in self._by_sample(inverted, len(some_rows), some_steps is not None):
                if isinstance(chosen, slice):
                    variables[name] = part
                    continue
                if name not in variables:
                    variables[name] = xr.Variable(part.dims, np.empty((len(rows), *part.shape[1:])), part.attrs)
                variables[name].values[chosen] = part.values
        stepped = {self.schema.axis, *([] if steps is None else [self._inner])}
        fixed = inverted.drop_vars([n for n, v in inverted.variables.items() if stepped & set(v.dims)]).coords
        data = xr.Dataset(variables, fixed).assign_coords(self.coords(frame))
        data = data.rename_dims({_COPY: second}) if second else data.isel({_COPY: 0})
        return {name: data[name] for name in variables}

    def coords(self, frame: int) -> dict[str, xr.Variable]:
        """The labels of each sample at a frame. Those of an axis that is called `sample` are named `row`."""
        rows, steps = self.places(frame)
        labels = self.schema.index.labels(rows)
        if steps is not None and self._inner in self.schema.template.coords:
            labels[self._inner] = self.schema.template.variables[self._inner][steps]
        return {"row" if n == SAMPLE else n: xr.Variable(SAMPLE, v.values, v.attrs) for n, v in labels.items()}

    def on(self, schema: Schema, chain: Chain) -> Labeller:
        """The same samples in another store that has the same rows."""
        return replace(self, schema=schema, chain=chain)

    def _check(self, template: xr.Dataset, stacked: Mapping[str, NDArray[Any]], second: str | None) -> None:
        stepped = {self.schema.axis, *([] if self.steps is None else [self._inner])}
        for name, values in stacked.items():
            if name not in self.schema.row_variables:
                hint = "give its units in the Prediction's `units`, if it is the task's own"
                raise ConfigError(f"the task predicts '{name}', which the data does not have", hint=hint, field="task")
            wanted = (len(self.rows), *(n for dim, n in template[name].sizes.items() if dim not in stepped))
            if (found := (len(values), *values.shape[2:])) != wanted:
                message = f"the task gives '{name}' the shape {found}{f' for each {second}' if second else ''}"
                raise ConfigError(message, hint=f"one frame of the batch has {wanted}", field="task")

    def _blocks(
        self, rows: Ints, steps: Ints | None, arrays: list[xr.DataArray]
    ) -> Iterator[tuple[slice | NDArray[np.bool_], Ints, Ints | None]]:
        """Samples that are all the steps of all the rows, so that a stage's inverse sees their true times."""
        if steps is None:
            yield slice(None), rows, None
        elif len(set(rows)) < len(set(steps)) and all(self._inner in array.dims for array in arrays):
            yield from ((rows == row, row[None], steps[rows == row]) for row in np.unique(rows))
        else:
            yield from ((steps == step, rows[steps == step], step[None]) for step in np.unique(steps))

    def _inverted(
        self, template: xr.Dataset, rows: Ints, steps: Ints | None, parts: Mapping[str, NDArray[Any]]
    ) -> xr.Dataset:
        """Members pass through the stages as further rows, so that no stage need know of them."""
        template, values = template if steps is None else template.isel({self._inner: steps}), {}
        for name, part in parts.items():
            copies, rest = part.shape[1], part.shape[2:]
            if steps is not None and self._inner in template[name].dims:
                part = part.reshape(len(rows), len(steps), copies, *rest).swapaxes(1, 2)
                part = part.reshape(len(rows) * copies, len(steps), *rest)
                values[name] = np.moveaxis(part, 1, template[name].get_axis_num(self._inner))
            else:
                values[name] = part.reshape(len(rows) * copies, *rest)
        return self.chain.invert(Schema(self.schema.index, template).assemble(rows.repeat(copies), values))

    def _by_sample(self, data: xr.Dataset, rows: int, inside: bool) -> Iterator[tuple[str, xr.Variable]]:
        axis = self.schema.axis
        for name in [str(name) for name in data.data_vars if axis in data.variables[name].dims]:
            timed = inside and self._inner in data.variables[name].dims
            variable = data.variables[name].transpose(axis, *([self._inner] if timed else []), ...)
            rest = variable.shape[1 + timed :]
            copies, steps = variable.shape[0] // rows, variable.shape[1] if timed else 1
            values = variable.values.reshape(rows, copies, steps, *rest).swapaxes(1, 2)
            dims = (SAMPLE, _COPY, *variable.dims[1 + timed :])
            yield name, xr.Variable(dims, values.reshape(rows * steps, copies, *rest), variable.attrs)
