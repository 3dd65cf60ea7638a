"""Batches for predicting from any stretch of data, with leads that may lie beyond its end."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline.arrays.schema import Rows, Schema, as_ranges
from pipeline.conventions import times
from pipeline.conventions.axes import FLOAT64, TIME
from pipeline.errors import ConfigError, DataError
from pipeline.graph.conformity import as_numbers
from pipeline.models.task import frames

Ints = NDArray[np.int64]
Read = Callable[[str, Ints, Ints | None], NDArray[Any]]
"""Gives a variable at some rows, or at pairs of a row and a step within it."""
_MONTH = 2.63e12  # microseconds


class Windows:
    """A *place* is a row; or a step within rows, where windows lie inside them."""

    def __init__(self, schema: Schema, sampling: Mapping[str, Any], read: Read, time_step: float | None) -> None:
        if sampling.get("crop"):
            hint = "define `inference_sampling` on the task and tile the grid in `predict`, or call the module yourself"
            raise ConfigError("the task predicts only crops", hint=hint)
        template, index = schema.template, schema.index
        self.schema, self._read = schema, read
        self.seen, self.ahead = frames(sampling)
        self._stride = sampling.get("stride", 1)
        self._names = sampling.get("variables") or [n for n in schema.row_variables if n in template.data_vars]
        self.inside = bool(self.seen) and schema.axis != TIME and TIME in template.dims
        self.label = TIME if self.inside or TIME in index.coords else schema.axis
        """The name of the coordinate that labels places."""
        size = template.sizes[TIME] if self.inside else index.size
        labels = template.variables.get(TIME) if self.inside else index.coords.get(self.label)
        self.labels = labels if labels is not None and labels.ndim == 1 else xr.Variable(self.label, np.arange(size))
        broken = np.zeros(max(size - 1, 0), bool)
        self._step = time_step if self.label == TIME else None
        if self.seen and (ticks := as_numbers(self.labels.values)) is not None:
            self._step = self._step or times.usual_step(ticks)
            broken |= times.breaks(ticks, self._step)
        if self.seen and not self.inside:
            broken[index.seams - 1] = True
            if (runs := index.coords.get("trajectory")) is not None:
                broken |= runs.values[1:] != runs.values[:-1]
        self._edges = np.concatenate([[0], np.flatnonzero(broken) + 1, [size]])

    def starts(self, rows: Rows, complete: bool) -> tuple[Ints, Ints | None]:
        """The rows, and any steps within each, at which samples start. A `complete` one has data at its leads."""
        chosen = np.concatenate([np.arange(part.start, part.stop) for part in as_ranges(rows)] or [np.zeros(0, int)])
        places = np.arange(self._edges[-1]) if self.inside else chosen
        span, stretch = max([0, *self.seen, *(self.ahead if complete else ())]), self._stretch(places)
        fits = (places + span < self._edges[stretch + 1]) & ((places - self._edges[stretch]) % self._stride == 0)
        if not fits.any() or not len(chosen):
            along = TIME if self.inside else self.schema.axis
            raise DataError(
                f"the model needs {span + 1} successive steps of '{along}', and the data has no such stretch"
            )
        return (chosen, places[fits]) if self.inside else (places[fits], None)

    def nearest(self, places: Ints, frame: int) -> Ints:
        """The places `frame` steps on, or the last of their stretch if it ends before."""
        return np.asarray(np.minimum(places + frame, self._edges[self._stretch(places) + 1] - 1))

    def labels_at(self, places: Ints, frame: int) -> NDArray[Any]:
        """The labels `frame` steps on, continued where the data ends or has a gap."""
        nearest = self.nearest(places, frame)
        found, beyond = self.labels.values[nearest], places + frame - nearest
        for last in np.unique(nearest[beyond > 0]).tolist():
            own = (nearest == last) & (beyond > 0)
            found[own] = self._continued(self.labels.values[last : last + 1], int(beyond[own].max()))[beyond[own] - 1]
        return np.asarray(found)

    def batch(self, rows: Ints, steps: Ints | None, shown: Sequence[str] | None) -> dict[str, NDArray[Any]]:
        """As the loader would give it. At the leads, only the variables `shown` have values; with None, all."""
        found = {"index": rows} if steps is None else {"index": rows, "offset": steps}
        for name in self._names:
            like = self.schema.index.coords.get(name, self.schema.template.variables.get(name))
            if like is None:
                raise ConfigError(f"the data has no variable '{name}'")
            values = self._variable(name, like, rows, steps, shown is None or name in shown)
            if times.is_time(values):
                values = times.to_ticks(values)[0] // 10**6
            elif values.dtype.kind == "f":
                values = values.astype(np.float64 if like.attrs.get(FLOAT64) else np.float32, copy=False)
            found[name] = np.ascontiguousarray(values)
        return found

    def _variable(self, name: str, like: xr.Variable, rows: Ints, steps: Ints | None, shown: bool) -> NDArray[Any]:
        along, places = (self.schema.axis, rows) if steps is None else (TIME, steps)

        def at(some_rows: Ints, some_steps: Ints | None) -> NDArray[Any]:
            if name in self.schema.row_variables:
                return self._read(name, some_rows, some_steps)
            if some_steps is not None and TIME in like.dims:
                return np.asarray(like.transpose(TIME, ...).values[some_steps])
            return np.asarray(like.values[some_rows] if self.schema.axis in like.dims else [like.values] * len(rows))

        if not self.seen or along not in like.dims:
            return at(rows, None)
        if name == self.label and like.ndim == 1:
            return np.stack([self.labels_at(places, frame) for frame in (*self.seen, *self.ahead)], axis=1)
        wanted = [*self.seen, *(self.ahead if shown else ())]
        where = (places[:, None] + np.array(wanted)).ravel()
        values = at(where, None) if steps is None else at(rows.repeat(len(wanted)), where)
        values = values.reshape(len(rows), len(wanted), *values.shape[1:])
        shape = (len(rows), 0 if shown else len(self.ahead), *values.shape[2:])
        return np.concatenate([values, np.full(shape, np.nan if values.dtype.kind == "f" else 0, values.dtype)], axis=1)

    def _stretch(self, places: Ints) -> Ints:
        return np.asarray(np.searchsorted(self._edges, places, "right") - 1)

    def _continued(self, last: NDArray[Any], count: int) -> NDArray[Any]:
        step, counts = self._step or 1.0, np.arange(1, count + 1)
        if not times.is_time(last):
            steps: Mapping[str, Any] = {"m": np.timedelta64(round(step), "us"), "f": step}
            return np.asarray(last + steps.get(last.dtype.kind, round(step)) * counts)
        ticks, calendar = times.to_ticks(last)
        if (months := step / _MONTH) < 0.9 or abs(months / round(months) - 1) >= 0.1:
            return _as(last, ticks + round(step) * counts, calendar)
        # Months and years differ in length, so they are counted on the calendar.
        date, found = times.cftime_from_ticks(ticks, calendar)[0], []
        for i in counts.tolist():
            years, month = divmod(date.month - 1 + i * round(months), 12)
            first = date.replace(year=date.year + years, month=month + 1, day=1)
            at_end = date.day == date.daysinmonth
            found.append(first.replace(day=first.daysinmonth if at_end else min(date.day, first.daysinmonth)))
        return _as(last, times.to_ticks(np.array(found))[0], calendar)


def _as(like: NDArray[Any], ticks: Ints, calendar: str) -> NDArray[Any]:
    return ticks.astype("M8[us]") if like.dtype.kind == "M" else times.cftime_from_ticks(ticks, calendar)
