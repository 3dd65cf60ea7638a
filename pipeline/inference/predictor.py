"""`Predictor`: a trained model run over prepared data, giving labelled arrays in physical units."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline.arrays import extents
from pipeline.arrays.boxes import Box, BoxReader, Fetched, Ints
from pipeline.arrays.groups import ArrayGroup
from pipeline.arrays.sampling import Sampling
from pipeline.arrays.schema import Index, Rows, Schema, row_numbers
from pipeline.conventions import forecasts, times
from pipeline.conventions.forecasts import INITIAL, LEAD
from pipeline.graph.chain import Chain
from pipeline.inference.bands import Bands
from pipeline.inference.labelling import CLASS, MEMBER, SAMPLE, Labeller
from pipeline.inference.surroundings import Surroundings
from pipeline.inference.windows import Windows
from pipeline.models.grid_task import Geometry, GridTask
from pipeline.models.task import Prediction, Step, Task

if TYPE_CHECKING:
    import torch

Read = Callable[[str, Ints, Ints | None], NDArray[Any]]
"""Gives a variable at some rows, or at pairs of a row and a step within it."""
Truth = Callable[[Labeller, Prediction, Sequence[str]], Mapping[str, xr.DataArray]]
_Axes = tuple[list[str], dict[str, xr.Variable]]
"""The axes along which the samples lie in an output, and their labels."""


@dataclass(frozen=True)
class Predicted:
    """One frame of some samples. `air` is an ensemble's mean beside `air_members`, and `label` a classifier's
    choice beside `label_probability`."""

    arrays: Mapping[str, xr.DataArray]
    frame: int
    initial: int | None


class Predictor:
    """Samples lie on a grid of rows and, where windows lie inside rows, of first steps."""

    def __init__(
        self,
        module: torch.nn.Module,
        task: Task,
        step: Step,
        schema: Schema,
        chain: Chain,
        read: ArrayGroup | Read,
        time_step: float | None,
        device: str | torch.device,
        truth: Truth | None = None,
        never_known: Mapping[str, xr.Variable] | None = None,
        among: Rows | None = None,
        probabilities: bool = True,
    ) -> None:
        """`read` has the schema's values: `schema.group(...)`, or a function that gives them.

        With `truth`, only samples that have one are predicted, and it is given beside them as `air_truth`.
        The points that were `never_known` in training are missing. Where rows are pieces of a whole, the model sees
        those around a row too, if they are `among` those to be predicted; by default all are. Without `probabilities`,
        only the likeliest class is given.
        """
        self._never_known, self._probabilities = never_known or {}, probabilities
        self._module, self._task, self._step, self._chain, self._device = module, task, step, chain, device
        group = read if isinstance(read, ArrayGroup) else schema.group(partial(_reader_of, read, schema))
        self._windows = Windows(schema, Sampling.of(task.inference_sampling(schema)), group, time_step)
        self._unit, self._truth = Labeller.lead_unit(schema, time_step), truth
        self._beyond: Bands | Surroundings | None = None
        if isinstance(task, GridTask) and self.looks_beyond_rows(task, step, schema):
            if (geometry := Geometry.of(step.spec)) and geometry.along:
                self._beyond = Bands(module, task, step, schema.index, partial(self._batch, steps=None))
            else:
                rows = None if among is None else row_numbers(among)
                wholes = extents.wholes_of(extents.still_true(schema.index.coords, schema.template.sizes), rows)
                self._beyond = Surroundings(module, task, step, wholes, self._box)

    @staticmethod
    def looks_beyond_rows(task: Task, step: Step, schema: Schema) -> bool:
        """Whether a batch of rows is not enough to predict from, since tiles cross rows or must end before padding."""
        geometry = Geometry.of(step.spec)
        if geometry is None or not geometry.crop or Sampling.of(task.inference_sampling(schema)).frames:
            return False
        labels = extents.still_true(schema.index.coords, schema.template.sizes)
        return bool(geometry.along or schema.extents or extents.are_tiles(labels))

    def starts(self, rows: Rows, complete: bool = True) -> tuple[Ints, Ints | None]:
        """The grid of all samples within some rows. Unless `complete`, they may lack what is needed at their leads."""
        along, variables = self._windows.along, self._windows.schema.template.variables
        # What never changes is known beyond the data's end too.
        changing = [name for name in self._task.known_ahead() if name not in variables or along in variables[name].dims]
        return self._windows.starts(rows, complete=complete and bool(self._truth or changing))

    def predictions(self, rows: Ints, steps: Ints | None) -> Iterator[Prediction]:
        """One batch, in the model's space."""
        if self._beyond:
            yield from self._beyond.predictions(rows)
        else:
            yield from self._task.predictions(self._module, self._batch(rows, steps), self._step)

    def _batch(self, rows: Ints, steps: Ints | None) -> dict[str, torch.Tensor]:
        return self._placed(self._windows.batch(rows, steps, None if self._truth else self._task.known_ahead()))

    def _box(self, row: int, whole: extents.Whole, box: Mapping[str, slice]) -> dict[str, torch.Tensor]:
        return self._placed(self._windows.box(row, whole, box))

    def _placed(self, arrays: Mapping[str, NDArray[Any]]) -> dict[str, torch.Tensor]:
        import torch

        return {name: torch.from_numpy(values).to(self._device) for name, values in arrays.items()}

    def run(self, rows: Ints, steps: Ints | None) -> Iterator[Predicted]:
        """One batch: these rows, or these pairs of a row and a step."""
        import torch

        predictions = self.predictions(rows, steps)
        while True:
            with torch.set_grad_enabled(self._task.needs_gradients):  # not across a yield, into the caller's code
                prediction = next(predictions, None)
            if prediction is None:
                return
            prediction = self._masked(prediction)
            found = self._labeller(rows, steps, prediction.frame).predicted(prediction, self._probabilities)
            samples = Labeller(self._windows.schema, self._chain, rows, steps)
            truth = self._truth(samples, prediction, list(found)) if self._truth else {}
            outputs: dict[str, xr.DataArray] = {}
            for name, array in found.items():
                outputs |= _outputs(name, array, truth.get(name), prediction)
            yield Predicted(outputs, prediction.frame, prediction.initial)

    def blank(self, rows: Ints, steps: Ints | None, by_lead: bool) -> xr.Dataset:
        """The whole output, labelled, with values that take no memory. The last row is run to learn its form.

        Its axes are the rows (if they are not steps of time), `init_time`, `lead`, and each variable's own.
        Without `by_lead`, or leads, a single frame lies along the time that it is for instead.
        """
        frames = []
        for last in self.run(rows[-1:], None if steps is None else steps[:1]):
            frames.append(last.frame)
        shape = [len(rows)] if steps is None else [len(rows), len(steps)]
        if len(frames) > 1 or (by_lead and last.initial is not None):
            dims, labels = self._axes_by_lead(rows, steps, frames, last.initial or 0)
            shape.append(len(frames))
        else:
            dims, labels = self._axes_of_frame(rows, steps, frames[0])
        data = xr.Dataset(coords=labels)
        for name, array in last.arrays.items():
            values = np.broadcast_to(np.zeros((), array.dtype), (*shape, *array.shape[1:]))
            data = data.assign_coords({n: c for n, c in array.coords.variables.items() if SAMPLE not in c.dims})
            data[name] = xr.Variable((*dims, *array.dims[1:]), values, array.attrs)
        # A source may say of which forecast or member it was taken. That would contradict these axes.
        ours = set(data.dims)
        meanings: set[str] = set()
        if LEAD in dims:
            ours.add(self._windows.label)
            meanings.update(forecasts.TIME_NAMES)
        if MEMBER in data.dims:
            meanings.add(forecasts.MEMBER_NAME)
        stale = [name for name, coord in data.coords.items() if coord.attrs.get("standard_name") in meanings]
        return data.drop_vars([name for name in stale if name not in ours]).drop_encoding()

    def _axes_by_lead(self, rows: Ints, steps: Ints | None, frames: Sequence[int], initial: int) -> _Axes:
        windows = self._windows
        dims = [windows.schema.axis, INITIAL, LEAD] if windows.inside else [INITIAL, LEAD]
        places, attrs = rows if steps is None else steps, windows.labels.attrs
        valid = np.stack([windows.labels_at(places, frame) for frame in frames], axis=1)
        dated, timed = times.is_time(valid), not isinstance(self._unit, int)
        labels = self._labels_of_rows(rows, dims[0])
        labels[INITIAL] = xr.Variable(INITIAL, windows.labels_at(places, initial), forecasts.initial_time(dated, attrs))
        labels[LEAD] = xr.Variable(LEAD, (np.array(frames) - initial) * self._unit, forecasts.lead(timed))
        labels[windows.label] = xr.Variable((INITIAL, LEAD), valid, forecasts.valid_time(dated, attrs))
        return dims, labels

    def _axes_of_frame(self, rows: Ints, steps: Ints | None, frame: int) -> _Axes:
        windows, axis = self._windows, self._windows.schema.axis
        labels = self._labels_of_rows(rows, axis)
        if not windows.sampling.frames:
            return [axis], labels
        if frame and not windows.inside:  # the frame lies in a later row, which those labels do not describe
            labels = {}
        dims = [axis, windows.along] if windows.inside else [axis]
        valid = windows.labels_at(rows if steps is None else steps, frame)
        return dims, {**labels, windows.label: xr.Variable(dims[-1], valid, windows.labels.attrs)}

    def _labels_of_rows(self, rows: Ints, dim: str) -> dict[str, xr.Variable]:
        labels = self._windows.schema.index.labels(rows)
        return {name: xr.Variable(dim, label.values, label.attrs) for name, label in labels.items()}

    def _masked(self, prediction: Prediction) -> Prediction:
        import torch

        predicted = dict(prediction.predicted)
        for name in predicted.keys() & self._never_known.keys():
            mask, values = torch.tensor(self._never_known[name].values), predicted[name]
            is_label, like = name in prediction.classes, self._windows.schema.row_variables.get(name)
            if not is_label and like is not None and like.dtype.kind == "i":
                continue  # a negative number is a value like any other
            if values.shape[1 + (is_label or prediction.members) :] == mask.shape:
                predicted[name] = values.masked_fill(mask.to(values.device), torch.nan)
        return replace(prediction, predicted=predicted)

    def _labeller(self, rows: Ints, steps: Ints | None, frame: int) -> Labeller:
        """For one frame, over a schema of just its places, since those beyond the data's end have none in it."""
        windows, schema = self._windows, self._windows.schema
        places, order = np.unique(rows if steps is None else steps, return_inverse=True)
        nearest, label = windows.nearest(places, frame), windows.label
        labels = windows.labels_at(places, frame), windows.labels.attrs
        if steps is None:
            coords = schema.index.labels(nearest)
            coords |= {label: xr.Variable(schema.axis, *labels)} if label in coords else {}
            return Labeller(
                Schema(Index(schema.axis, len(places), coords), schema.template), self._chain, order - frame
            )
        template = schema.template.isel({label: nearest})
        template = template.assign_coords({label: (label, *labels)}) if label in template.indexes else template
        return Labeller(replace(schema, template=template), self._chain, rows, order - frame)


def _outputs(
    name: str, array: xr.DataArray, truth: xr.DataArray | None, prediction: Prediction
) -> dict[str, xr.DataArray]:
    """The arrays of `Predicted` that stand for one variable."""
    import torch

    is_precise = name in prediction.predicted and prediction.predicted[name].dtype == torch.float64
    dtype = np.float64 if is_precise else np.float32
    attrs = {key: value for key, value in array.attrs.items() if key not in forecasts.UNTRUE}
    values = array.astype(dtype).drop_attrs(deep=False)
    if name in prediction.classes:
        numbered = partial(_class_numbers, prediction.classes[name], prediction.background is not None, attrs)
        outputs = {name: numbered(array)}
        if CLASS in array.dims:
            outputs[name + forecasts.PROBABILITY_SUFFIX] = values.assign_attrs(
                long_name=f"probability of {name}", units="1"
            )
        return outputs if truth is None else {**outputs, f"{name}_truth": numbered(truth)}
    outputs = {name: values.assign_attrs(attrs)}
    if prediction.members:
        members = xr.Variable(MEMBER, np.arange(array.sizes[MEMBER]), forecasts.member())
        outputs[name + forecasts.MEMBERS_SUFFIX] = outputs[name].assign_coords({MEMBER: members})
        mean = array.mean(MEMBER, skipna=False, keep_attrs=False).astype(dtype)
        methods = f"{attrs.get('cell_methods', '')} realization: mean".strip()
        outputs[name] = mean.assign_coords(array.isel({MEMBER: 0}).coords).assign_attrs(attrs, cell_methods=methods)
    return outputs if truth is None else {**outputs, f"{name}_truth": truth.astype(dtype)}


def _class_numbers(
    classes: Sequence[str] | Sequence[int], is_mask: bool, attrs: Mapping[str, Any], array: xr.DataArray
) -> xr.DataArray:
    """The classes' own numbers, given probabilities or places among `classes`. A number below them all means none."""
    numbers = np.asarray(classes)
    if numbers.dtype.kind not in "iu":  # names are numbered from 0
        attrs = {**attrs, "classes": numbers.tolist()}
        numbers = np.arange(len(classes))
    table = np.append(numbers, min(numbers.min(), 0) - 1)
    if is_mask:  # it is large, so it gets the narrowest type
        table = table.astype(np.min_scalar_type(-1 - np.abs(table).max()))
    places = array.values
    if CLASS in array.dims:
        places = np.where(np.isnan(places).any(axis=1), -1, places.argmax(axis=1))
        array = array.isel({CLASS: 0}, drop=True)
    return xr.DataArray(table[np.where(places >= 0, places, -1).astype(int)], array.coords, array.dims, attrs=attrs)


def _reader_of(read: Read, schema: Schema, name: str) -> BoxReader:
    def fetch(box: Box) -> NDArray[Any]:
        return read(name, np.arange(box[0].start, box[0].stop), None)[:, *box[1:]]

    return Fetched(fetch, schema.row_variables[name].dtype)
