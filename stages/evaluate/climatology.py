"""`climatology`: the mean at each point, by calendar month and hour of day. It is kept as zarr, and read as needed."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import Field

from pipeline import (
    ConfigError,
    DataStage,
    GroupWriter,
    Index,
    Job,
    JobContext,
    Labeller,
    Outcome,
    Rows,
    Schema,
    ShardFormat,
    Storage,
    ZarrGroup,
    axes,
    events,
    launch,
    times,
)
from stages.arguments.variables import check_variables, row_data
from stages.coordinates.matching import matching_points
from stages.evaluate.pairing import units_differ
from stages.trained.stores import FrameReader, Ints

if TYPE_CHECKING:
    from pipeline import World

STORE, PERIOD = "climatology.zarr", "period"
_ALL = -1
"""The period of all times, and of a sample without a date."""
_SUMS_BYTES, _READ_BYTES, _KEPT_BYTES = 1 << 29, 1 << 26, 1 << 28


class Climatology(Job):
    """Writes `climatology.zarr`, in physical units, for any number of `evaluate` stages to share.

    Its axis `period` has the coordinates `month` and `hour`. The last period, with -1 for both, is all times.
    """

    reads_in_place = True

    input: DataStage
    split: str | None = "train"
    """The rows to average; null for all. Data that was never split is used whole."""
    variables: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """By default all."""

    def rows_used(self, indexes: Mapping[str, Index]) -> Mapping[str, Rows]:
        index = indexes["input"]
        return {"input": index.rows_of(None if self.split == "train" and not index.splits else self.split)}

    def check(self, schemas: Mapping[str, Schema]) -> None:
        check_variables(self.variables or (), row_data(schemas["input"]), kind="to average")

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        return launch(functools.partial(_run, self, context), self.resources, emit)


def _run(stage: Climatology, context: JobContext, world: World) -> Outcome:
    reader = FrameReader(context.data["input"], context.storage)
    rows = stage.rows_used({"input": reader.stored.schema.index})["input"]
    by_step = reader.stored.schema.time_axis in reader.stored.schema.template.dims
    periods = average(reader, rows, stage.variables or reader.quantities, by_step, context, world)
    return Outcome({"periods": periods}, {"store": STORE})


def average(
    reader: FrameReader, rows: Rows, names: Sequence[str], by_step: bool, context: JobContext, world: World
) -> int:
    """Write the climatology of some rows into a job's folder, on all ranks. Returns the number of periods.

    With `by_step`, a frame is one step where time lies inside rows. As many periods are summed at once as
    fit in a fixed memory, so the data is read once however large it is.
    """
    import torch

    frames = _frames(reader, rows, by_step)
    periods = _periods_of(frames.coords(0), len(frames.rows))
    labels = [*np.unique(periods[periods != _ALL]).tolist(), _ALL]

    def read(chosen: Ints) -> dict[str, xr.DataArray]:
        steps = None if frames.steps is None else frames.steps[chosen]
        return reader.labelled(Labeller(frames.schema, frames.chain, frames.rows[chosen], steps), 0, names)

    first = read(np.array([0]))
    like = {name: array[0].reset_coords(_along_samples(array), drop=True) for name, array in first.items()}
    frame_bytes = 8 * sum(array.size for array in like.values())
    writer = _writer(context, like, labels)
    overall = {name: np.zeros((2, *array.shape)) for name, array in like.items()}

    def write(period: int, sums: Mapping[str, NDArray[np.float64]]) -> None:
        if labels.index(period) % world.size != world.rank:
            return
        for name, (total, count) in sums.items():
            mean = np.where(count > 0, total / np.maximum(count, 1), np.nan)
            writer.write(name, [labels.index(period)], mean[None])

    done = 0
    for together in _pieces(np.unique(periods), _SUMS_BYTES // (2 * frame_bytes)):
        sums = {p: {name: np.zeros_like(own) for name, own in overall.items()} for p in together.tolist()}
        chosen = np.flatnonzero(np.isin(periods, together))
        for piece in _pieces(np.array_split(chosen, world.size)[world.rank], _READ_BYTES // frame_bytes):
            for name, array in read(piece).items():
                known = np.isfinite(array.values)
                values = np.where(known, array.values, 0)
                for period in np.unique(periods[piece]).tolist():
                    own = periods[piece] == period
                    sums[period][name] += values[own].sum(axis=0), known[own].sum(axis=0)
        for period, own_sums in sums.items():
            for name, own_sum in own_sums.items():
                own_sums[name] = world.sum(torch.from_numpy(own_sum)).numpy()
                overall[name] += own_sums[name]
            if period != _ALL:
                write(period, own_sums)
        done += len(chosen)
        world.emit(events.Progress(context.name, "steps of climatology", done, len(periods)))
    write(_ALL, overall)
    if world.rank == 0:
        writer.finish()
    world.gather(None)  # no rank reads it before all have written
    return len(labels) - 1


class Normals:
    """A stored climatology. Without dates, or for a month and hour that it lacks, it is the mean over all times."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self._group = ZarrGroup(storage, f"{folder}/{STORE}")
        month, hour = self._whole("month"), self._whole("hour")
        periods = np.where(month > 0, month * 24 + hour, _ALL)
        self._places = {period: place for place, period in enumerate(periods.tolist())}
        shapes = [
            info.shape[1:]
            for name, info in self._group.arrays.items()
            if info.dims[:1] == (PERIOD,) and name not in ("month", "hour")
        ]
        period_bytes = 8 * sum(map(math.prod, shapes))
        kept = max(_KEPT_BYTES // period_bytes, 1) * len(shapes)
        self._mean = functools.lru_cache(kept)(self._read)
        self._coord = functools.lru_cache(None)(self._whole)
        self._unseen: set[int] = set()

    def like(self, truth: Mapping[str, xr.DataArray]) -> dict[str, xr.DataArray]:
        """The climatology at the times and points of `truth`, for the variables that it has."""
        found = {}
        for name, array in truth.items():
            if name not in self._group.arrays:
                continue
            attrs = self._group.arrays[name].attrs
            if units_differ(attrs, array.attrs):
                message = f"the climatology of '{name}' is in {attrs['units']}, and the truth in {array.attrs['units']}"
                raise ConfigError(message, hint="give `climatology` a stage in those units", field="climatology")
            periods = _periods_of(array.coords.variables, len(array)).tolist()
            self._unseen |= set(periods) - self._places.keys()
            points = self._points(name, array)
            dims = self._group.arrays[name].dims[1:]
            places = [self._places.get(period, self._places[_ALL]) for period in periods]
            means = {place: xr.Variable(dims, self._mean(name, place)).isel(points).values for place in set(places)}
            stacked = xr.Variable((array.dims[0], *dims), np.stack([means[place] for place in places]))
            found[name] = array.copy(deep=False, data=stacked.set_dims(dict(array.sizes)).values)
        if not found:
            hint = "give `climatology` a stage that has it"
            raise ConfigError(f"there is no climatology of '{next(iter(truth))}'", hint=hint, field="climatology")
        return found

    def warn_of_unseen(self, world: World) -> None:
        """All ranks call it. The seasons and the daily cycle count as skill against a mean over all times."""
        unseen = sorted(set().union(*world.gather(self._unseen)))
        if unseen and world.rank == 0:
            month, hour = divmod(unseen[0], 24)
            more = f" and {len(unseen) - 1} more such" if unseen[1:] else ""
            warnings.warn(
                f"the climatology has no data for month {month} at hour {hour}{more}. Its mean over all times stands "
                "in there, which flatters the model and its `acc`; give `climatology` a stage that covers them",
                stacklevel=1,
            )

    def _points(self, name: str, array: xr.DataArray) -> dict[str, Ints]:
        """Where an array's points lie in the climatology, along the axes where they are not simply all."""
        info, found = self._group.arrays[name], {}
        for dim, size in zip(info.dims[1:], info.shape[1:], strict=True):
            # Dates and durations are stored as plain numbers, so those go by their place.
            if dim in array.coords and dim in self._group.arrays and not _holds_times(array[dim].values):
                if np.array_equal(self._coord(dim), array[dim].values):
                    continue
                labels = xr.DataArray(self._coord(dim), name=dim, attrs=self._group.arrays[dim].attrs)
                if (points := matching_points(labels, array[dim].values)) is not None:
                    found[dim] = points
                    continue
            elif array.sizes.get(dim) == size:
                continue
            hint = "give `climatology` a stage on the same grid; crops need coordinates"
            raise ConfigError(f"the climatology of '{name}' lacks points of '{dim}'", hint=hint, field="climatology")
        return found

    def _read(self, name: str, place: int) -> NDArray[np.float64]:
        mean = self._group.read(name, (slice(place, place + 1), *self._group.arrays[name].whole[1:]))[0]
        if place != self._places[_ALL] and np.isnan(mean).any():
            mean = np.where(np.isnan(mean), self._mean(name, self._places[_ALL]), mean)
        return np.asarray(mean)

    def _whole(self, name: str) -> NDArray[Any]:
        return self._group.read(name, self._group.arrays[name].whole)


def _periods_of(coords: Mapping[Any, xr.Variable], count: int) -> Ints:
    """24 times the month, plus the hour, of each sample."""
    time = coords.get(axes.TIME)
    if time is None or time.dims != ("sample",) or not times.is_time(time.values):
        return np.full(count, _ALL)
    months = xr.DataArray(times.within_periods(time.values, time.attrs)).dt.month.values
    return np.asarray(np.nan_to_num(months * 24 + xr.DataArray(time).dt.hour.values, nan=_ALL), np.int64)


def _holds_times(labels: NDArray[Any]) -> bool:
    return labels.dtype.kind == "m" or times.is_time(labels)


def _frames(reader: FrameReader, rows: Rows, by_step: bool) -> Labeller:
    schema, chain = reader.stored.schema, reader.stored.chain
    chosen = np.concatenate([np.arange(r.start, r.stop) for r in ([rows] if isinstance(rows, range) else rows)])
    if not by_step or schema.window_axis == schema.axis:
        return Labeller(schema, chain, chosen)
    length = schema.template.sizes[schema.window_axis]
    return Labeller(schema, chain, chosen.repeat(length), np.tile(np.arange(length), len(chosen)))


def _along_samples(array: xr.DataArray) -> list[Any]:
    return [name for name, coord in array.coords.items() if coord.dims == array.dims[:1]]


def _pieces(values: Ints, most: int) -> Iterator[Ints]:
    return (values[first : first + max(most, 1)] for first in range(0, len(values), max(most, 1)))


def _writer(context: JobContext, like: Mapping[str, xr.DataArray], labels: list[int]) -> GroupWriter:
    periods = np.array(labels)
    month, hour = (np.where(periods == _ALL, _ALL, part) for part in np.divmod(periods, 24))
    means = xr.Dataset(like).drop_vars(["month", "hour"], errors="ignore").drop_encoding()
    data = means.expand_dims({PERIOD: len(labels)}).assign_coords(month=(PERIOD, month), hour=(PERIOD, hour))
    formats = {name: ShardFormat(np.dtype(np.float64), (1, *a.shape), (1, *a.shape)) for name, a in like.items()}
    return GroupWriter(context.storage, f"{context.folder}/{STORE}", data, formats)
