"""Batches for predicting from any stretch of data, with leads that may lie beyond its end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline.arrays.boxes import Ints
from pipeline.arrays.extents import Whole
from pipeline.arrays.groups import ArrayGroup
from pipeline.arrays.sampling import Sampling
from pipeline.arrays.schema import Rows, Schema, row_numbers
from pipeline.arrays.timeline import Timeline
from pipeline.conventions import times
from pipeline.conventions.axes import TIME
from pipeline.errors import ConfigError, DataError
from pipeline.loader.variables import Variable, Variables


class Windows:
    """Its variables, their types and the breaks in time are the loader's own.

    A *place* is a row; or a step within rows, where windows lie inside them.
    """

    def __init__(self, schema: Schema, sampling: Sampling, group: ArrayGroup, time_step: float | None) -> None:
        if sampling.crop:
            hint = "derive it from `GridTask` and give it a `crop`, which tiles the grid; or call the module yourself"
            raise ConfigError("the task predicts only crops", hint=hint)
        self.schema, self.sampling = schema, sampling
        self._variables = Variables(group, sampling)
        if self._variables.axis != schema.axis:
            message = f"the task samples along '{self._variables.axis}', and the rows lie along '{schema.axis}'"
            raise ConfigError(message, hint="give `along` on fetch instead")
        self.along, self.inside = self._variables.window_axis, self._variables.inside
        self.label = TIME if TIME in schema.index.coords and not self.inside else self.along
        """The name of the coordinate that labels places."""
        size, labels = self._variables.sizes[self.along], schema.labels_along(self.along).get(self.label)
        self.labels = xr.Variable(self.label, np.arange(size)) if labels is None else labels
        self._step = time_step if self.label == schema.time_axis else None
        self._timeline = Timeline.of(group, self.along, size, self._step)

    def starts(self, rows: Rows, complete: bool) -> tuple[Ints, Ints | None]:
        """The rows, and any steps within each, at which samples start. A `complete` one has data at its leads."""
        chosen = row_numbers(rows)
        span = self.sampling.span if complete else max(self.sampling.seen, default=0) + 1
        places = chosen
        if self.sampling.frames:
            places = self._variables.timeline(chosen, self._step).starts(span, self.sampling.stride)
            places = places if self.inside else places[np.isin(places, chosen)]
        if not len(places) or not len(chosen):
            message = f"the model needs {span} successive steps of '{self.along}', and the data has no such stretch"
            raise DataError(message)
        return (chosen, places) if self.inside else (places, None)

    def nearest(self, places: Ints, frame: int) -> Ints:
        """The places `frame` steps on, or the last of their stretch if it ends before."""
        return np.asarray(places + np.minimum(frame, self._timeline.remaining(places)))

    def labels_at(self, places: Ints, frame: int) -> NDArray[Any]:
        """The labels `frame` steps on, continued where the data ends or has a gap."""
        known, nearest = self.labels.values, self.nearest(places, frame)
        labels, beyond = known[nearest], places + frame - nearest
        for last in np.unique(nearest[beyond > 0]).tolist():
            continuing = (nearest == last) & (beyond > 0)
            following = times.continued(known, last, self._label_step, int(beyond[continuing].max()))
            labels[continuing] = following[beyond[continuing] - 1]
        return np.asarray(labels)

    def batch(self, rows: Ints, steps: Ints | None, shown: Sequence[str] | None) -> dict[str, NDArray[Any]]:
        """As the loader gives it. At the leads, only the variables `shown` have values; with None, all."""
        batch = {}
        for variable in (*self._variables.pooled, *self._variables.held):
            values = self._values(variable, rows, steps, shown is None or variable.name in shown)
            batch[variable.name] = np.ascontiguousarray(values, variable.dtype)
        return {**batch, "index": rows} if steps is None else {**batch, "index": rows, "offset": steps}

    def box(self, row: int, whole: Whole, box: Mapping[str, slice]) -> dict[str, NDArray[Any]]:
        """A batch of one row, with a box of the whole that it belongs to in place of its own values."""
        rows = np.array([row])
        batch = {"index": rows}
        for variable in (*self._variables.pooled, *self._variables.held):
            if self.schema.axis in variable.sizes and variable.sizes.keys() & box.keys():
                values = whole.read(self._variables.group, variable.name, box)[None]
            else:
                values = self._values(variable, rows, None, shown=True)
            has_gaps = variable.dtype.kind != "f" and np.isnan(values).any()  # where the whole lacks a piece
            batch[variable.name] = np.ascontiguousarray(values, np.float32 if has_gaps else variable.dtype)
        return batch

    def _values(self, variable: Variable, rows: Ints, steps: Ints | None, shown: bool) -> NDArray[Any]:
        group, sampling, axis = self._variables.group, self.sampling, self.schema.axis
        places = rows if steps is None else steps
        if not sampling.frames or self.along not in variable.sizes:
            return variable.decode(group.take(variable.name, {axis: rows}))
        if variable.name == self.label and len(variable.sizes) == 1:
            labels = np.stack([self.labels_at(places, frame) for frame in sampling.frames], axis=1)
            return times.to_ticks(labels)[0] // 10**6 if times.is_time(labels) else labels
        frames = np.array(sampling.frames if shown else sampling.seen)
        points = {axis: rows.repeat(len(frames)), self.along: (places[:, None] + frames).ravel()}
        values = variable.decode(group.take(variable.name, points))
        blank = np.nan if variable.dtype.kind == "f" else 0
        out = np.full((len(rows), len(sampling.frames), *values.shape[1:]), blank, variable.dtype)
        out[:, : len(frames)] = values.reshape(len(rows), len(frames), *values.shape[1:])
        return out

    @property
    def _label_step(self) -> float:
        if self.label == self._timeline.label:
            return self._timeline.step or 1.0
        numbers = times.as_numbers(self.labels.values)
        return 1.0 if numbers is None else times.usual_step(numbers) or 1.0
