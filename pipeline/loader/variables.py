"""A group's arrays as batches hold them: decoded, in a type that torch computes with, the sample axis first."""

from __future__ import annotations

import copy
import functools
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays import views
from pipeline.arrays.boxes import BoxReader, Errand, Fetched, Ints, Provider, whole_box
from pipeline.arrays.groups import ArrayGroup, ArrayInfo, coordinate_names
from pipeline.arrays.sampling import Sampling
from pipeline.arrays.timeline import Timeline
from pipeline.arrays.transfers import Transfer
from pipeline.conventions import axes, times
from pipeline.conventions.packing import Packing
from pipeline.errors import ConfigError, DataError, suggest
from pipeline.storage import urls
from pipeline.zarr.group import ZarrGroup
from pipeline.zarr.unwritten import UnwrittenRows

BATCH_KEYS = ("index", "offset", "origin")
GROUP = "group"
"""The entry that batches carry where a sampler draws from groups."""


@dataclass(frozen=True)
class Variable:
    """An array with its axes in the order of a batch: the sample axis, the window's axis, the rest."""

    name: str
    sizes: Mapping[str, int]
    dtype: np.dtype[Any]
    stored: ArrayInfo
    chunks: Mapping[str, int]
    packing: Packing | None
    """None where the stored numbers are the values."""
    delivered: np.dtype[Any]
    """`dtype`, unless 16 bits are asked for. Blocks are sized by `dtype`, so that this changes no order."""

    def bytes_of(self, extents: Mapping[str, int]) -> int:
        """The size of a box that is whole along the axes not given."""
        return math.prod(extents.get(dim, size) for dim, size in self.sizes.items()) * self.dtype.itemsize

    def decoded(self, stored: BoxReader) -> BoxReader:
        """Physical values. Dates become seconds since 1970."""
        if times.is_cf_time(self.stored.attrs):
            return views.Mapped(stored, functools.partial(_seconds, self.stored.attrs), self.dtype)
        return views.unpacked(stored, self.packing) if self.packing else stored

    def decode(self, stored: NDArray[Any]) -> NDArray[Any]:
        """The same of stored numbers that are in memory, in the type of a batch."""
        if not self.packing and stored.dtype == self.delivered:
            return stored
        numbers = Fetched(stored.reshape(-1).__getitem__, stored.dtype.newbyteorder("="))
        values = np.empty(stored.size, self.delivered)
        self.decoded(numbers).read_into(whole_box(values.shape), values)
        return values.reshape(stored.shape)


class Variables:
    """Those that a sampling asks of a group."""

    def __init__(self, group: ArrayGroup, sampling: Sampling, floats: np.dtype[Any] | None = None) -> None:
        """`floats` is the type to deliver float32 data in. Coordinates keep their own."""
        self._groups, self._watched = {os.getpid(): group}, range(0)
        arrays, names, url = dict(group.arrays), sampling.variables, urls.redact(group.url)
        if not arrays:
            raise DataError(f"{url} holds no arrays", hint="give the URL of the group that does")
        for name in names or ():
            if name not in arrays:
                hint = suggest(name, arrays, "variables")
                raise ConfigError(f"{url} has no variable '{name}'", hint=hint, field="variables")
        coords = coordinate_names(arrays, group.attrs)
        bounds = {array.attrs.get("bounds") for array in arrays.values()}
        data = {name: array for name, array in arrays.items() if name not in coords and name not in bounds}
        chosen = [data[name] for name in names or () if name in data] or data.values()
        self.axis = axes.sample_axis((array.dims for array in chosen), sampling.along or group.sample_axis)
        if names is None:
            names = tuple(n for n, array in data.items() if self.axis in array.dims and array.dtype.kind in "biufc")
        beside = {dim for name in names if self.axis in arrays[name].dims for dim in arrays[name].dims}
        described = {dim: group.axis_attrs(dim) for dim in beside}
        self.window_axis = axes.window_axis(described, self.axis) if sampling.frames else self.axis
        variables = [
            self._describe(name, arrays[name], floats if name in data else None) for name in dict.fromkeys(names)
        ]
        self.sizes = _agreed_sizes(variables)
        self.names = [variable.name for variable in variables]
        self.pooled = [v for v in variables if self.axis in v.sizes and not (v.name in coords and len(v.sizes) == 1)]
        """Variables that are read block by block."""
        self.held = [variable for variable in variables if variable not in self.pooled]
        """Static variables and coordinates, which are read whole."""
        if not self.pooled:
            raise ConfigError(f"none of the variables {self.names} holds data along '{self.axis}'", field="variables")

    @property
    def group(self) -> ArrayGroup:
        """A forked process gets a copy, which opens connections of its own."""
        if os.getpid() not in self._groups:
            self._groups[os.getpid()] = copy.copy(next(iter(self._groups.values())))
            self.watch_rows(self._watched)
        return self._groups[os.getpid()]

    def watch_rows(self, rows: range) -> None:
        """Warn if one of these rows of another tool's store turns out never to have been written."""
        self._watched = rows
        if isinstance(group := self.group, ZarrGroup) and not group.ours:
            fields = [variable for variable in self.pooled if len(variable.sizes) > 1] or self.pooled
            along = {variable.name: variable.stored.dims.index(self.axis) for variable in fields}
            UnwrittenRows(group, along, np.arange(rows.start, rows.stop), functools.partial(_warn_of_fill, group.url))

    @property
    def inside(self) -> bool:
        """Whether windows lie inside rows."""
        return self.window_axis != self.axis

    def reader(self, variable: Variable) -> BoxReader:
        """Its decoded values, with the axes in its own order rather than the stored one."""
        reader, dims = variable.decoded(self.group.reader(variable.name)), variable.stored.dims
        if dims == tuple(variable.sizes):
            return reader
        return views.Rearranged(reader, [list(variable.sizes).index(dim) for dim in dims])

    def read_whole(self, variable: Variable) -> NDArray[Any]:
        dims = variable.stored.dims
        values = variable.decode(self.group.read(variable.name, variable.stored.whole))
        return np.require(values.transpose([dims.index(dim) for dim in variable.sizes]), requirements="C")

    def caveats(self) -> list[str]:
        """Why any of them are slow to read."""
        return list(dict.fromkeys(provider.caveat for provider in self._providers() if provider.caveat))

    def _providers(self) -> list[Provider]:
        """Where the values of the pooled variables come from."""
        errand = Errand()
        for variable in self.pooled:
            corner = np.empty([1] * len(variable.sizes), variable.delivered)
            self.reader(variable).ask(Transfer.of(whole_box(corner.shape), corner), errand)
        return list(errand.transfers)

    @functools.cached_property
    def is_remote(self) -> bool:
        return any(provider.is_remote for provider in self._providers())

    @functools.cached_property
    def reply_bytes(self) -> int:
        """The most that a thread holds while it waits for a remote store."""
        return max(provider.reply_bytes for provider in self._providers())

    def timeline(self, rows: Ints, step: float | None = None) -> Timeline:
        """That of the windows of some rows. Its step is theirs, so that rows of other splits change nothing here."""
        size = self.sizes[self.window_axis]
        if not self.inside:
            return Timeline.of(self.group, self.axis, size, step, judged_by=rows)
        timeline = Timeline.of(self.group, self.window_axis, size, step)
        own_times = self.group.labels(axes.TIME, self.axis, self.window_axis)
        return timeline if own_times is None or not len(rows) else timeline.cut(_shared_gaps(own_times, rows))

    def _describe(self, name: str, info: ArrayInfo, floats: np.dtype[Any] | None) -> Variable:
        if name in BATCH_KEYS:
            raise ConfigError(
                f"the variable '{name}' has the name of a batch's own entry",
                hint="rename it, or leave it out of `variables`",
            )
        if info.dtype.kind not in "biufc":
            raise ConfigError(f"'{name}' holds {info.dtype}, which no tensor can", hint="leave it out of `variables`")
        attrs = info.attrs
        # A zarr 2 fill of 0 is zarr's default, and so means nothing, unless CF packing shows it to be a marker.
        if "zero_fill" in attrs and attrs.keys() & {"scale_factor", "add_offset"}:
            attrs = {"_FillValue": 0, **attrs}
        packing = Packing.of(info.dtype, attrs) if times.is_cf_time(attrs) or not self.group.ours else None
        first = [dim for dim in (self.axis, self.window_axis) if dim in info.dims]
        sizes = {dim: info.shape[info.dims.index(dim)] for dim in (*first, *info.dims)}
        chunks = dict(zip(info.dims, info.chunks or info.shape, strict=True))
        dtype = _batch_type(info, packing).newbyteorder("=")
        delivered = floats if floats is not None and dtype == np.float32 else dtype
        return Variable(name, sizes, dtype, info, chunks, packing, delivered)


def _warn_of_fill(url: str, row: int) -> None:
    warnings.warn(
        f"{urls.redact(url)} has rows of which no chunk was written, and they are read as its fill value; "
        "to leave them out, give ShardedDataset the stage Fetch(url=..., in_place=True, gaps='allow')",
        stacklevel=1,
    )


def _seconds(attrs: Mapping[str, Any], stored: NDArray[Any]) -> NDArray[Any]:
    """Dates, as seconds since 1970."""
    return times.cf_to_ticks(stored, attrs)[0] // 10**6


def _batch_type(info: ArrayInfo, packing: Packing | None) -> np.dtype[Any]:
    if times.is_cf_time(info.attrs):
        return np.dtype(np.int64)
    dtype = packing.dtype if packing else info.dtype
    if dtype.kind == "f":
        large_counts = info.dtype.kind in "iu" and dtype.itemsize == 8 and packing and packing.scale == 1
        return np.dtype(np.float64 if info.attrs.get(axes.FLOAT64) or large_counts else np.float32)
    if dtype.kind == "u" and dtype.itemsize in (2, 4):  # torch can hold these, but hardly compute with them
        return np.dtype(np.int32 if dtype.itemsize == 2 else np.int64)
    return dtype


def _shared_gaps(own_times: NDArray[Any], rows: Ints) -> NDArray[np.bool_]:
    """Where each trajectory has times of its own, the gaps that they all have."""
    gaps = times.breaks(own_times[rows[0]].astype(np.float64))
    for row in rows:
        if not np.array_equal(times.breaks(own_times[row].astype(np.float64)), gaps):
            raise ConfigError(
                f"the times of rows {rows[0]} and {row} have their gaps in different places",
                hint="resample the trajectories to even steps, or read each group of them as a dataset of its own",
            )
    return gaps


def _agreed_sizes(variables: Sequence[Variable]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for variable in sorted(variables, key=lambda variable: -len(variable.sizes)):
        for dim, size in variable.sizes.items():
            if sizes.setdefault(dim, size) != size:
                raise DataError(
                    f"'{variable.name}' has {size} steps along '{dim}', but other variables have {sizes[dim]}",
                    hint="choose `variables` that belong together",
                )
    return sizes
