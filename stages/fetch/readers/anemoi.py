"""Datasets of ECMWF's Anemoi: a zarr group whose one array, `data`, has the axes time, variable, ensemble and cell."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, BoxReader, DataError, Entry, Storage, View, ZarrGroup, axes, serial
from stages.sources import sizes, statistics
from stages.sources.chunked import ALL_ROWS, ChunkedStore
from stages.sources.reader import Box, Contents, Reader, Version, damaged

DATA = "data"
_DIMS = (axes.TIME, "variable", "ensemble", "cell")
_COORDINATES = {axes.TIME: "dates", "latitude": "latitudes", "longitude": "longitudes"}
_STATISTICS = {"mean": "mean", "std": "stdev", "min": "minimum", "max": "maximum"}
STORED_NAMES = frozenset({DATA, "variable", *_COORDINATES.values(), *_STATISTICS.values()})
"""The arrays and the axis that a dataset has only when it is read as plain zarr."""
SHARED_AXES = frozenset(_DIMS) - STORED_NAMES
_KEPT_ATTRS = ("description", "attribution", "licence", "resolution")  # the others record how the store was built


class Anemoi(Reader):
    """A dataset of Anemoi. Each name in its attribute `variables` becomes a variable.

    Its axes are `(time, [ensemble], cell)`, with latitude and longitude on the cells. The `missing_dates` are left
    out, and no window crosses them.
    """

    in_place = True

    constant_fields: bool = True
    """Whether the variables that the store calls constant in time are static."""

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        group = ZarrGroup(storage, entry.url)
        dataset = _Dataset(group, self.constant_fields)
        store = ChunkedStore(group, dataset.reader, {**dict.fromkeys(dataset.names, DATA), **_COORDINATES})

        def versions(row_axes: Mapping[str, int]) -> list[Version]:
            return [*store.versions(row_axes), (*ALL_ROWS, serial.digest(dataset.names))]

        attrs = {key: group.attrs[key] for key in _KEPT_ATTRS if key in group.attrs}
        missing = np.flatnonzero(dataset.is_missing).tolist()
        yield Contents(dataset.arrays, dataset.read, attrs, versions, store=store, missing_rows=missing)


def variable_names(attrs: Mapping[str, Any]) -> list[str]:
    """Those in the attributes of an Anemoi dataset, in the order of `data`. Any other group has none."""
    if "frequency" not in attrs or not {"ensemble_dimension", "flatten_grid", "field_shape", "start_date"} & set(attrs):
        return []
    positions = attrs.get("name_to_index")  # in the earliest datasets
    names = sorted(positions, key=positions.__getitem__) if isinstance(positions, dict) else attrs.get("variables")
    return list(map(str, names)) if isinstance(names, list) else []


class _Dataset:
    def __init__(self, group: ZarrGroup, has_static: bool) -> None:
        self._group = group
        self.names = variable_names(group.attrs) or list(map(str, group.attrs.get("variables") or ()))
        self._check()
        self._data = group.arrays[DATA]
        sizes.check_array(DATA, self._data)
        self._dates = self._whole("dates").astype("datetime64[s]")
        missing = np.array(group.attrs.get("missing_dates") or [], "datetime64[s]")
        self.is_missing = np.isin(self._dates, missing)
        self._metadata = group.attrs.get("variables_metadata") or {}
        constant = {name for name, own in self._metadata.items() if own.get("constant_in_time")}
        constant |= set(group.attrs.get("constant_fields") or ())
        self._static = constant if has_static and not self.is_missing.all() else set()
        self._readers: dict[str, BoxReader] = {}

    def _check(self) -> None:
        group = self._group
        if absent := [name for name in (DATA, *_COORDINATES.values()) if name not in group.arrays]:
            hint = "if it is a plain zarr group, add `format: zarr` on fetch"
            raise DataError(f"it lacks the array '{absent[0]}' of an Anemoi dataset", hint=hint)
        shape = group.arrays[DATA].shape
        dates, latitudes, longitudes = (group.arrays[name].shape for name in _COORDINATES.values())
        is_sound = len(shape) == 4 and shape[1] == len(self.names)
        if not (is_sound and shape[:1] == dates and shape[3:] == latitudes == longitudes):
            raise damaged(
                f"'data' has the shape {shape}, which does not fit its {np.prod(dates)} dates, "
                f"{len(self.names)} names of variables and {np.prod(latitudes)} cells"
            )
        names = [*self.names, *_COORDINATES]
        if repeated := [name for name in self.names if names.count(name) > 1]:
            hint = "read it as one array, with `format: zarr` on fetch"
            raise DataError(f"two of its variables or coordinates are named '{repeated[0]}'", hint=hint)

    @functools.cached_property
    def arrays(self) -> dict[str, ArrayInfo]:
        data, group = self._data, self._group
        found = {axes.TIME: ArrayInfo((axes.TIME,), self._dates.shape, self._dates.dtype, {})}
        for name, units in (("latitude", "degrees_north"), ("longitude", "degrees_east")):
            stored = group.arrays[_COORDINATES[name]]
            found[name] = ArrayInfo(("cell",), stored.shape, stored.dtype, {"standard_name": name, "units": units})
        figures = {key: self._whole(own) for key, own in _STATISTICS.items() if own in group.arrays}
        figures = {key: own for key, own in figures.items() if own.shape == (len(self.names),)}
        period = [group.attrs.get(f"statistics_{edge}_date") for edge in ("start", "end")]
        for position, name in enumerate(self.names):
            attrs = {**data.attrs, "coordinates": "latitude longitude"}
            attrs |= statistics.as_attrs({key: own[position] for key, own in figures.items()}, *period)
            if units := self._metadata.get(name, {}).get("units"):
                attrs["units"] = units
            kept = [axis for axis in range(len(_DIMS)) if axis not in self._fixed_steps(name)]
            dims, shape, chunks = (tuple(own[axis] for axis in kept) for own in (_DIMS, data.shape, data.chunks or ()))
            found[name] = ArrayInfo(dims, shape, data.dtype, attrs, chunks)  # type: ignore[arg-type]
        return found

    def reader(self, name: str) -> BoxReader:
        if name in _COORDINATES:
            return self._group.reader(_COORDINATES[name])
        if name not in self._readers:
            self._readers[name] = self._at(self._fixed_steps(name))
        return self._readers[name]

    def read(self, name: str, box: Box) -> NDArray[Any]:
        if name == axes.TIME:
            return self._dates[box].copy()
        values = self.reader(name).read(box)
        if name in self._static:
            for row in self._rows_to_compare()[1:]:
                if not np.array_equal(values, self._at({**self._fixed_steps(name), 0: row}).read(box), equal_nan=True):
                    raise DataError(
                        f"it calls '{name}' constant in time, but its values at {self._dates[row]} are not its first",
                        hint="on fetch, add `format: {use: anemoi, constant_fields: false}`",
                    )
        return values

    def _fixed_steps(self, name: str) -> dict[int, int]:
        """The axes of `data` that a variable lacks, each with the step at which it lies."""
        steps = {1: self.names.index(name)}
        if self._data.shape[2] == 1:
            steps[2] = 0
        if name in self._static:
            steps[0] = self._rows_to_compare()[0]
        return steps

    def _at(self, steps: Mapping[int, int]) -> BoxReader:
        view = View(self._group.reader(DATA), _DIMS)
        for axis in sorted(steps, reverse=True):
            view = view.at(axis, steps[axis])
        return view.reader

    def _rows_to_compare(self) -> Sequence[int]:
        """The first two rows that have values, and the last."""
        rows = np.flatnonzero(~self.is_missing)
        return sorted({*rows[:2].tolist(), int(rows[-1])})

    def _whole(self, name: str) -> NDArray[Any]:
        return self._group.read(name, self._group.arrays[name].whole)
