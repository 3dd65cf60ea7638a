"""What a data stage yields, without its values.

The `Index` (how many rows, and their labels) is always known when a run is planned, because keys are
built on it. The *template* (variables, axes, static values) is a dataset with no rows; it may be
learnt later, from a stage's first rows.
"""

from __future__ import annotations

import hashlib
import math
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline.arrays import extents
from pipeline.arrays.boxes import BoxReader, Fetched, Ints
from pipeline.arrays.compact import Ranges, blocks, named_rows
from pipeline.arrays.groups import ArrayGroup, ArrayInfo
from pipeline.arrays.timeline import Timeline
from pipeline.conventions import axes, times
from pipeline.conventions.axes import SPLIT
from pipeline.errors import ConfigError, suggest

Rows = range | Sequence[range]
"""Some rows: a range, or several that are read one after another."""
Codec = Literal["lz4", "zstd", "none"]

PARTITION_BYTES = 1 << 26
"""The most that a partition holds, unless one row is larger. It bounds a worker's memory."""
_MOST_ROWS = 1 << 16


def as_ranges(rows: Rows) -> Sequence[range]:
    if isinstance(rows, Ranges):
        return rows
    return [part for part in ([rows] if isinstance(rows, range) else rows) if len(part)]


def row_numbers(rows: Rows) -> Ints:
    """The number of each of the rows, in their order."""
    parts = [np.arange(part.start, part.stop, part.step) for part in as_ranges(rows)]
    return np.concatenate(parts) if parts else np.zeros(0, np.int64)


def runs(mask: NDArray[np.bool_]) -> Ranges:
    """The stretches in which a mask is true."""
    return Ranges(np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2))


@dataclass(frozen=True, eq=False)
class Index:
    """The sample axis of a stage."""

    axis: str
    size: int
    coords: Mapping[str, xr.Variable] = field(default_factory=dict)
    """One label a row each: times, sample numbers, splits."""
    partition_rows: int | None = None
    """Overrides the rows of a partition, here and downstream."""
    codec: Codec = "lz4"

    @classmethod
    def of(cls, data: xr.Dataset, axis: str) -> Index:
        """That of a dataset in memory."""
        labels = {str(name): label for name, label in data.coords.variables.items() if label.dims == (axis,)}
        return cls(axis, data.sizes[axis], {name: xr.Variable(axis, v.values, v.attrs) for name, v in labels.items()})

    def with_coords(self, **coords: xr.Variable) -> Index:
        return replace(self, coords={**self.coords, **coords})

    def with_splits(self, names: Sequence[str], numbers: NDArray[Any]) -> Index:
        """With each row in the split of its number among `names`, or in none for -1."""
        return self.with_coords(**{SPLIT: named_rows(self.axis, [*names, ""], numbers)})

    def labels(self, rows: range | NDArray[np.int64]) -> dict[str, xr.Variable]:
        """The coordinates of some rows."""
        key = slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
        return {name: coord[key].load() for name, coord in self.coords.items()}

    @cached_property
    def splits(self) -> list[str]:
        """The names of the splits that have rows, in order of appearance."""
        if SPLIT not in self.coords:
            return []
        found: dict[Any, None] = {}
        for names in self._split_blocks():
            found |= dict.fromkeys(names[np.append(True, names[1:] != names[:-1])].tolist())
        return [str(name) for name in found if name]

    def in_split(self, split: str) -> NDArray[np.bool_]:
        """Whether each row is. The data must have splits."""
        return np.concatenate([names == split for names in self._split_blocks()])

    def _split_blocks(self) -> Iterator[NDArray[Any]]:
        return (self.coords[SPLIT][block].values for block in blocks(range(self.size)))

    @cached_property
    def seams(self) -> NDArray[np.int64]:
        """The rows that do not continue the one before: another split or trajectory starts, or time jumps."""
        return Timeline.of(Schema(self, xr.Dataset()).group(), self.axis, self.size).edges[1:-1]

    def rows_of(self, split: str | None, *, field: str = "split") -> list[range]:
        """The rows of a split; all of them for None. `field` is the stage's field to blame."""
        return list(self.compact_rows_of(split, field=field))

    def compact_rows_of(self, split: str | None, *, field: str = "split") -> Sequence[range]:
        """The same in less memory, which tells where millions of rows are shuffled."""
        if split is None:
            return [range(self.size)]
        if split not in self.splits:
            hint = suggest(split, self.splits, "splits") if self.splits else "put a `split` stage before this one"
            raise ConfigError(f"the data has no split '{split}'", hint=hint, field=field)
        return runs(self.in_split(split))

    def digest(self, rows: range) -> str:
        """Names the labels of some rows, whatever the other rows hold."""
        if rows not in self._digests:
            hasher = hashlib.sha256(f"{self.axis} {len(rows)}".encode())
            for name in sorted(self.coords):
                for part in self._hashable(name, rows):
                    hasher.update(part)
            self._digests[rows] = hasher.hexdigest()[:32]
        return self._digests[rows]

    @cached_property
    def _digests(self) -> dict[range, str]:
        return {}

    def _hashable(self, name: str, rows: range) -> Iterator[bytes]:
        label = self.coords[name]
        if name in self._object_ticks:
            ticks, calendar = self._object_ticks[name]
            yield f"\n{name} {calendar} ".encode() + ticks[rows.start : rows.stop : rows.step].tobytes()
            return
        kind = "standard" if label.dtype.kind == "M" else "text" if label.dtype.kind in "OTU" else label.dtype.str
        yield f"\n{name} {kind} ".encode()
        for number, block in enumerate(blocks(rows)):
            values = label[block].values
            if kind == "text":
                yield (b"\0" if number else b"") + "\0".join(values.tolist()).encode()
            else:
                yield (times.to_ticks(values)[0] if kind == "standard" else values).tobytes()

    @cached_property
    def _object_ticks(self) -> dict[str, tuple[NDArray[np.int64], str]]:
        """Of cftime's dates, which are slow to convert."""
        objects = {name: label.values for name, label in self.coords.items() if label.dtype == object}
        return {name: times.to_ticks(values) for name, values in objects.items() if times.is_time(values)}


@dataclass(frozen=True, eq=False)
class Schema:
    """An index and a template: everything about a dataset but the values in its rows."""

    index: Index
    template: xr.Dataset

    @classmethod
    def like(cls, data: xr.Dataset, index: Index) -> Schema:
        """The schema of a dataset that has `index`, given any of its rows."""
        empty = data.drop_vars(list(index.coords), errors="ignore").isel({index.axis: slice(0, 0)})
        template = empty.transpose(index.axis, ...).drop_encoding().compute().copy(deep=True)
        return cls(index, template)

    @property
    def axis(self) -> str:
        return self.index.axis

    @cached_property
    def row_variables(self) -> dict[str, xr.Variable]:
        """The variables that run along the sample axis, which is their first."""
        return {str(name): var for name, var in self.template.variables.items() if self.axis in var.dims}

    @cached_property
    def extents(self) -> dict[str, Ints]:
        """Each row's real length, for the axes along which some row is padded."""
        return extents.of(self.index.coords, self.template.sizes)

    @cached_property
    def roles(self) -> dict[str, axes.AxisRole]:
        """What each axis means: as the source declared it, or else as its name and coordinate suggest."""
        return axes.roles(self.empty(), self.axis)

    @cached_property
    def window_axis(self) -> str:
        """The axis that windows of time run along: the sample axis, or one inside the rows."""
        return axes.window_axis(self._axis_attrs, self.axis)

    @property
    def declared_roles(self) -> dict[str, axes.AxisRole]:
        """Those of `roles` that are no guess."""
        return {
            dim: self.roles[dim] for dim, attrs in self._axis_attrs.items() if axes.ROLE in attrs and dim in self.roles
        }

    @property
    def _axis_attrs(self) -> dict[str, axes.Attrs]:
        labels = self._variables
        return {dim: labels[dim].attrs if dim in labels else {} for dim in map(str, self.template.dims)}

    @property
    def _variables(self) -> dict[str, xr.Variable]:
        return {**{str(name): variable for name, variable in self.template.variables.items()}, **self.index.coords}

    @property
    def time_axis(self) -> str:
        """The declared window axis, else `time`, which the data may lack. It is never part of a model's grid."""
        return axes.time_axis(self._axis_attrs)

    def labels_along(self, dim: str) -> Mapping[str, xr.Variable]:
        """The coordinates that have one label for each step of an axis."""
        if dim == self.axis:
            return self.index.coords
        return {str(name): label for name, label in self.template.coords.variables.items() if label.dims == (dim,)}

    def with_roles(self, declared: Mapping[str, axes.AxisRole]) -> Schema:
        """The schema in which some axes have these roles. One that has its role already is left as it is.

        A window axis that is not called `time` is always marked, since only then does it count as time.
        """
        index, template = self.index, self.template
        for dim, role in declared.items():
            if dim not in template.dims:
                hint = suggest(dim, list(map(str, template.dims)), "axes")
                raise ConfigError(f"there is no axis '{dim}'", hint=hint, field=f"roles.{dim}")
            if self.roles.get(dim) == role and (role != "window" or dim == axes.TIME):
                continue
            if dim != self.axis:
                template = template.assign_coords({dim: axes.declare(template[dim].variable, role)})
            elif role == "window":
                labels = index.coords.get(dim, xr.Variable(dim, np.arange(index.size)))
                index = index.with_coords(**{dim: axes.declare(labels, role)})
            else:
                hint = "name another sample axis with `along`"
                raise ConfigError(f"rows lie along '{dim}', so it cannot be {role}", hint=hint, field=f"roles.{dim}")
        if list(declared.values()).count("window") > 1:
            raise ConfigError("windows can run along only one axis", hint="give `window` once", field="roles")
        return Schema(index, template)

    def group(self, rows: Callable[[str], BoxReader] | None = None) -> ArrayGroup:
        """The dataset as arrays. `rows` reads each of the `row_variables`; without it only the others can be read."""
        return _SchemaGroup(self, rows)

    def lazy(self, group: ArrayGroup) -> xr.Dataset:
        """The whole dataset, whose values Dask reads from a group of this schema, a partition at a time."""
        import dask.array

        values = {}
        for name, like in self.row_variables.items():
            shape = (self.index.size, *like.shape[1:])
            chunks = dask.array.core.normalize_chunks((self.partition_rows, *shape[1:]), shape)
            read, meta = partial(_read_block, group, name), np.empty([0] * len(shape), like.dtype)
            values[name] = dask.array.map_blocks(read, chunks=chunks, meta=meta, name=f"{name}-{uuid.uuid4().hex}")
        return self.assemble(range(self.index.size), values)

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(var.shape[1:]) * var.dtype.itemsize for var in self.row_variables.values())

    @property
    def partition_rows(self) -> int:
        """A power of two unless the index says otherwise, so that the partitions of successive stages nest."""
        fitting = min(max(PARTITION_BYTES // max(self.row_bytes, 1), 1), _MOST_ROWS)
        return self.index.partition_rows or 1 << (fitting.bit_length() - 1)

    def empty(self) -> xr.Dataset:
        """The dataset with all its coordinates and no rows."""
        return self._empty.copy()

    @cached_property
    def _empty(self) -> xr.Dataset:
        return self.template.assign_coords(self.index.labels(range(0)))

    def assemble(self, rows: range | NDArray[np.int64], values: Mapping[str, NDArray[Any]]) -> xr.Dataset:
        """A dataset of some rows, from their values. Row variables that are not given are left out."""
        data_vars: dict[str, xr.Variable] = {}
        coords = {name: label.copy() for name, label in self.index.labels(rows).items()}
        for key, variable in self.template.variables.items():
            name = str(key)
            target = coords if name in self.template.coords else data_vars
            if name in values:
                target[name] = xr.Variable(variable.dims, values[name], dict(variable.attrs))
            elif self.axis not in variable.dims:
                target[name] = variable.copy()  # a stage may change what it is given
        return xr.Dataset(data_vars, coords, dict(self.template.attrs))


def _read_block(group: ArrayGroup, name: str, block_info: Any) -> NDArray[Any]:
    return group.read(name, tuple(slice(*limits) for limits in block_info[None]["array-location"]))


class _SchemaGroup(ArrayGroup):
    """It shows just what a store of the schema would, but has the labels and static values from memory."""

    url, ours = "the data", True

    def __init__(self, schema: Schema, rows: Callable[[str], BoxReader] | None) -> None:
        self._schema, self._rows = schema, rows
        self._variables = schema._variables
        self.sample_axis = schema.axis
        self.attrs = {"coordinates": " ".join(map(str, [*schema.template.coords, *schema.index.coords]))}
        self.arrays = {name: self._describe(self._variables[name]) for name in sorted(self._variables)}

    def reader(self, name: str) -> BoxReader:
        if name in self._schema.row_variables:
            assert self._rows is not None
            return self._rows(name)
        values = self._variables[name].values
        if times.is_time(values):
            return Fetched(lambda box: times.to_ticks(np.asarray(values[box]))[0], np.dtype(np.int64))
        return Fetched(values.__getitem__, values.dtype)

    def labels(self, name: str, *dims: str) -> NDArray[Any] | None:
        readable = self._rows or name not in self._schema.row_variables
        return super().labels(name, *dims) if readable else None

    def _describe(self, variable: xr.Variable) -> ArrayInfo:
        dims = tuple(map(str, variable.dims))
        shape = tuple(self._schema.index.size if dim == self.sample_axis else variable.sizes[dim] for dim in dims)
        if not (variable.size and variable.dtype.kind in "MO" and times.is_time(variable.values)):
            return ArrayInfo(dims, shape, variable.dtype, variable.attrs)
        calendar = times.to_ticks(variable.values.ravel()[:1])[1]
        attrs = {**variable.attrs, "units": times.TICK_UNITS, "calendar": calendar}
        return ArrayInfo(dims, shape, np.dtype(np.int64), attrs)
