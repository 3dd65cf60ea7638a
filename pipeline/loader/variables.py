"""A zarr group as the loader sees it: decoded variables, with the sample axis first."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.conventions import times
from pipeline.conventions.axes import FLOAT64, TIME, sample_axis
from pipeline.conventions.packing import Packing
from pipeline.errors import ConfigError, DataError, suggest
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.zarr.group import ZarrGroup, coordinate_names
from pipeline.zarr.sharded import Box, Wait, at_once

BATCH_KEYS = ("index", "offset", "origin")
GROUP = "group"
"""The entry that batches carry where a sampler draws from groups."""


@dataclass(frozen=True)
class Variable:
    """An array with its axes in the order of a batch: the sample axis, the window's axis, the rest."""

    name: str
    sizes: Mapping[str, int]
    dtype: np.dtype[Any]
    stored_dims: tuple[str, ...]
    chunks: Mapping[str, int]
    packing: Packing | None

    def bytes_of(self, extents: Mapping[str, int]) -> int:
        """The size of a box that is whole along the axes not given."""
        return math.prod(extents.get(dim, size) for dim, size in self.sizes.items()) * self.dtype.itemsize


class Source:
    """It pickles and forks as a URL: each process opens the group for itself."""

    def __init__(
        self,
        storage: Storage,
        url: str,
        names: Sequence[str] | None,
        along: str | None,
        windowed: bool,
        disk_cache: str | None,
    ) -> None:
        self.storage, self.url, self._disk_cache = storage, url, disk_cache
        self._groups: dict[int, ZarrGroup] = {}
        group = self.group
        self.arrays = dict(group.arrays)
        coords = coordinate_names(group.arrays, group.attrs)
        bounds = {array.attrs.get("bounds") for array in group.arrays.values()}
        data = {name: array for name, array in group.arrays.items() if name not in coords and name not in bounds}
        if not group.arrays:
            raise DataError(f"{urls.redact(url)} holds no arrays", hint="give the URL of the group that does")
        for name in names or ():
            if name not in group.arrays:
                hint = suggest(name, group.arrays, "variables")
                raise ConfigError(f"{urls.redact(url)} has no variable '{name}'", hint=hint, field="variables")
        chosen = [group.arrays[name] for name in names or () if name in data] or data.values()
        self.axis = sample_axis((array.dims for array in chosen), along or group.sample_axis)
        if names is None:
            names = [n for n, array in data.items() if self.axis in array.dims and array.dtype.kind in "biufc"]
        beside = {dim for name in names if self.axis in self.arrays[name].dims for dim in self.arrays[name].dims}
        self.window_axis = next((dim for dim in (TIME, "t") if windowed and dim in beside), self.axis)
        variables = [self._describe(name) for name in dict.fromkeys(names)]
        self.sizes = _agreed_sizes(variables)
        self.names = [variable.name for variable in variables]
        self.pooled = [v for v in variables if self.axis in v.sizes and not (v.name in coords and len(v.sizes) == 1)]
        """Variables that are read block by block."""
        self.held = [variable for variable in variables if variable not in self.pooled]
        """Static variables and coordinates, which are read whole."""
        if not self.pooled:
            raise ConfigError(f"none of the variables {self.names} holds data along '{self.axis}'", field="variables")

    @property
    def group(self) -> ZarrGroup:
        if os.getpid() not in self._groups:
            self._groups[os.getpid()] = ZarrGroup(self.storage, self.url, self._disk_cache)
        return self._groups[os.getpid()]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_groups": {}}

    def labels(self, name: str, dim: str) -> NDArray[Any] | None:
        """A coordinate along `dim`, if there is one. Dates come as microseconds."""
        info = self.arrays.get(name)
        if info is None or info.dims != (dim,):
            return None
        values = self.group.read(name, info.whole)
        if times.is_cf_time(info.attrs):
            return times.cf_to_ticks(values, info.attrs)[0]
        return times.to_ticks(values)[0] if times.is_time(values) else values

    def read_whole(self, variable: Variable) -> NDArray[Any]:
        out = np.empty(tuple(variable.sizes.values()), variable.dtype)
        self.read_into(variable, tuple(slice(0, size) for size in out.shape), out)
        return out

    def read_into(self, variable: Variable, box: Box, out: NDArray[Any], wait: Wait = at_once) -> None:
        """Decode a box into `out`. Both have their axes in the variable's order, not the stored one."""
        parts = box
        if variable.stored_dims != tuple(variable.sizes):
            order = [list(variable.sizes).index(dim) for dim in variable.stored_dims]
            parts, out = tuple(box[axis] for axis in order), out.transpose(order)
        group = self.group
        if variable.packing is None and (direct := group.direct(variable.name)):
            direct.read_into(parts, out, wait)
            return
        values, attrs = group.read(variable.name, parts), self.arrays[variable.name].attrs
        if times.is_cf_time(attrs):
            values = times.cf_to_ticks(values, attrs)[0] // 10**6
        elif variable.packing:
            values = variable.packing.decode(values)
        wait()
        out[...] = values

    def read_parts(self, variable: Variable, box: Box, take: Callable[[Box, NDArray[Any]], None]) -> None:
        """Hand a box over in parts: each one's place in the box, and its values, which do not outlast the call."""
        plain = variable.packing is None and variable.stored_dims == tuple(variable.sizes)
        if plain and (direct := self.group.direct(variable.name)):
            direct.read_parts(box, take)
            return
        values = np.empty([part.stop - part.start for part in box], variable.dtype)
        self.read_into(variable, box, values)
        take(tuple(slice(0, length) for length in values.shape), values)

    def _attrs(self, name: str) -> Mapping[str, Any]:
        """A zarr 2 fill of 0 is zarr's default, and so means nothing, unless CF packing shows it to be a marker."""
        attrs = self.arrays[name].attrs
        packed = "zero_fill" in attrs and attrs.keys() & {"scale_factor", "add_offset"}
        return {"_FillValue": 0, **attrs} if packed else attrs

    def _describe(self, name: str) -> Variable:
        info = self.arrays[name]
        if name in BATCH_KEYS:
            raise ConfigError(
                f"the variable '{name}' has the name of a batch's own entry",
                hint="rename it, or leave it out of `variables`",
            )
        if info.dtype.kind not in "biufc":
            raise ConfigError(f"'{name}' holds {info.dtype}, which no tensor can", hint="leave it out of `variables`")
        dates = times.is_cf_time(info.attrs)
        # In our own stores the values are physical already.
        packing = Packing.of(info.dtype, self._attrs(name)) if dates or not self.group.ours else None
        dtype = np.dtype(np.int64) if dates else packing.dtype if packing else info.dtype
        if dtype.kind == "f":
            counts = info.dtype.kind in "iu" and dtype.itemsize == 8 and packing and packing.scale == 1
            dtype = np.dtype(np.float64 if info.attrs.get(FLOAT64) or counts else np.float32)
        elif dtype.kind == "u" and dtype.itemsize in (2, 4):  # torch can hold these, but hardly compute with them
            dtype = np.dtype(np.int32 if dtype.itemsize == 2 else np.int64)
        first = [dim for dim in (self.axis, self.window_axis) if dim in info.dims]
        stored = dict(zip(info.dims, info.shape, strict=True))
        sizes = {dim: stored[dim] for dim in (*first, *info.dims)}
        chunks = dict(zip(info.dims, info.chunks or info.shape, strict=True))
        return Variable(name, sizes, dtype.newbyteorder("="), info.dims, chunks, packing)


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
