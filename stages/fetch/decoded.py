"""One open file by the CF conventions: which arrays are data, what their axes are, and their physical values."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, DataError, Entry, Storage, axes, coordinate_names, packing, serial, times
from stages.coordinates import units
from stages.fetch.declare import Array, Choices, declare, flat
from stages.sources.files import naming
from stages.sources.reader import Box, Contents, Reader, Undeclared

INDEPENDENT_AXES = ("sample", "trajectory")
_EXPVER = "expver"
_HELPER_ATTRS = ("bounds", "climatology", "grid_mapping", "edges")
_TOPOLOGY = ("mesh_topology", "_connectivity")
_SPENT_ATTRS = {*packing.ATTRIBUTES, *_HELPER_ATTRS, "actual_range", "coordinates", "zero_fill", "dtype"}


@contextlib.contextmanager
def opened(reader: Reader, storage: Storage, entry: Entry, choices: Choices) -> Iterator[DecodedFile]:
    with naming(entry), reader.open(storage, entry) as contents:
        yield DecodedFile(contents, choices, declare(contents, choices, entry.url, reader.samples_first))


class DecodedFile:
    """An open file in physical units. Files that store one thing in two ways, as old and new ERA5 do, look alike."""

    def __init__(self, contents: Contents, choices: Choices, arrays: dict[str, Array]) -> None:
        self.contents = contents
        self._choices = choices
        self._arrays = arrays
        infos = {name: array.info for name, array in arrays.items()}
        self.coords = coordinate_names(infos, contents.attrs) | (set(arrays) & {axes.SPLIT})
        helpers = _helpers(infos)
        self.offered = [
            name
            for name, info in infos.items()
            if name not in self.coords | helpers
            and info.dims
            and (info.dtype.kind in "biufc" or (info.dtype.kind == "U" and len(info.dims) == 1))
            and not times.is_cf_time(info.attrs)
        ]
        wanted = [flat(name) for name in choices.variables or self.offered]
        self.variables = [name for name in dict.fromkeys(wanted) if name in self.offered]
        self._steps: dict[str, list[Array]] = {}
        self._find_time()
        self._fold_experiments()
        self._drop_time_of_static()

    @property
    def dims(self) -> list[str]:
        return list(dict.fromkeys(dim for name in self.variables for dim in self.info(name).dims))

    @property
    def unused_attrs(self) -> list[str]:
        """The names in `attrs` on fetch that none of its arrays has, in the file or here."""
        return sorted(self._choices.attrs.keys() - {*self._arrays, *map(flat, self.contents.arrays)})

    def info(self, name: str) -> ArrayInfo:
        return self._arrays[name].info

    def stored_axis(self, name: str, dim: str) -> tuple[str, int]:
        """An array's name in the file, and the position of one of its axes there; -1 if it is not there."""
        array = self._arrays[name]
        stored = self.contents.arrays[array.origin]
        if len(stored.dims) == len(array.info.dims):
            return array.origin, array.info.dims.index(dim)
        return array.origin, stored.dims.index(dim) if dim in stored.dims else -1

    def attrs(self, name: str) -> dict[str, Any]:
        attrs = {k: v for k, v in serial.plain_attrs(self.info(name).attrs).items() if k not in _SPENT_ATTRS}
        return {**attrs, "units": self._choices.units[name]} if name in self._choices.units else attrs

    def resolution(self, name: str) -> float:
        """How far apart two values may be that were equal before they were packed."""
        return self._packing(name).resolution * abs(self._conversion(name)[0])

    def read(self, name: str, box: Box, tally: Counter[str] | None = None) -> NDArray[Any]:
        """Part of a variable in physical units, with NaN where it is missing."""
        first, *others = self._steps.get(name, [self._arrays[name]])
        values = self._decode(name, first, box, tally)
        for other in others:
            if values.dtype.kind == "f" and (holes := np.isnan(values)).any():
                values = np.where(holes, self._decode(name, other, box, tally), values)
        scale, offset = self._conversion(name)
        if (scale, offset) == (1, 0):
            return values
        return np.asarray(values * np.float64(scale) + offset, np.result_type(values.dtype, np.float32))

    def read_whole(self, name: str, tally: Counter[str]) -> NDArray[Any]:
        """All the values of a variable that lacks the sample axis."""
        values = self.read(name, self.info(name).whole, tally)
        if ends := self._ends.get(name):
            first, last = (self._decode(name, end, end.info.whole, None) for end in ends)
            if not np.array_equal(first, last, equal_nan=True):
                raise DataError(f"'{name}' is declared static, but its first and last steps differ", field="static")
        return values

    def read_coordinate(self, name: str) -> tuple[NDArray[Any], str | None]:
        """A coordinate's values, and their calendar if they are dates, which come as ticks."""
        info = self.info(name)
        raw = self._arrays[name].read(info.whole) if all(info.shape) else np.empty(info.shape, info.dtype)
        if raw.dtype.kind in "OTUS":
            return _labels(name, raw), None
        if raw.dtype.kind == "M":
            return times.to_ticks(raw)
        # A range on a coordinate is documentation, and often contradicts it: -180..180 on 0..360.
        attrs = {key: value for key, value in info.attrs.items() if not key.startswith("valid_")}
        decoder = packing.Packing.of(info.dtype, attrs)
        values = decoder.decode(raw.copy())
        if (decoder.scale, decoder.offset) == (1, 0) and values.dtype.kind == "f" and not np.isnan(values).any():
            values = raw.astype(decoder.stored)  # whole numbers stay so, though a fill value is declared
        if not times.is_cf_time(attrs):
            scale, offset = self._conversion(name)
            return values if (scale, offset) == (1, 0) else values * scale + offset, None
        try:
            return times.cf_to_ticks(values, attrs)
        except DataError as error:
            key = self._arrays[name].origin
            hint = (
                f'on fetch, correct them with `attrs: {{{key}: {{units: "days since 2000-01-01", calendar: noleap}}}}`'
            )
            fields = {"attrs": {**self._choices.attrs, key: {"units": "1"}}}
            raise Undeclared(
                f"'{key}': {error.message}", hint=f"{hint}, or keep numbers with `units: '1'`", fields=fields
            ) from error

    def _decode(self, name: str, array: Array, box: Box, tally: Counter[str] | None) -> NDArray[Any]:
        shape = [part.stop - part.start for part in box]
        raw = array.read(box) if all(shape) else np.empty(shape, array.info.dtype)
        if "zero_fill" in array.info.attrs and self._choices.fill_value is None and not raw.all():
            raise Undeclared(
                f"'{name}' holds zeros, and this zarr 2 array has fill_value 0: they may be data or missing",
                hint="on fetch, add `fill_value: none` if zero is data, or `fill_value: 0` if it means missing",
                fields={"fill_value": "none"},
            )
        if array.info.attrs.get("dtype") == "bool":  # how xarray writes flags to netCDF
            return raw.astype(bool)
        return self._packing(name).decode(raw, tally)

    def _packing(self, name: str) -> packing.Packing:
        attrs, declared = dict(self.info(name).attrs), self._choices.fill_value
        if declared is not None and not isinstance(declared, str):
            attrs["missing_value"] = [*map(float, np.ravel(attrs.get("missing_value", []))), *np.ravel(declared)]
        return packing.Packing.of(self.info(name).dtype, attrs)

    def _conversion(self, name: str) -> tuple[float, float]:
        if name not in self._choices.units:
            return 1.0, 0.0
        return units.conversion(name, str(self.info(name).attrs.get("units", "")), self._choices.units[name])

    def _find_time(self) -> None:
        """Name the axis of dates `time`. Where a file has one date and no axis for it, make one."""
        dims = self.dims
        if axes.TIME in dims:
            return
        dated = [name for name in self.coords if _is_dated(self.info(name))]
        along = [name for name in dated if self.info(name).dims == (name,) and name in dims]
        alone = sorted((name for name in dated if not self.info(name).dims), key=lambda name: name != axes.TIME)
        standard = [name for name in along or alone if self.info(name).attrs.get("standard_name") == "time"]
        if along and len(standard or along) == 1:
            old = (standard or along)[0]
            arrays = {name: array for name, array in self._arrays.items() if name != axes.TIME}
            self._arrays = {
                axes.TIME if name == old else name: a.named([axes.TIME if d == old else d for d in a.info.dims])
                for name, a in arrays.items()
            }
        elif alone and not along and not set(dims) & {*INDEPENDENT_AXES, self._choices.along}:
            old = (standard or alone)[0]
            self._arrays |= {name: self._arrays[name].under(axes.TIME) for name in self.variables}
            self._arrays[axes.TIME] = self._arrays.pop(old).under(axes.TIME)
        else:
            return
        self.coords = self.coords - {old} | {axes.TIME}
        self._arrays[axes.TIME] = self._arrays[axes.TIME].with_attrs(self._choices.attrs.get(axes.TIME, {}))

    def _fold_experiments(self) -> None:
        """ERA5 keeps final (1) and preliminary (5) data side by side on an axis. Final data wins."""
        if _EXPVER not in self.dims or _EXPVER not in self.coords:
            return
        versions = [str(version).lstrip("0") for version in self.read_coordinate(_EXPVER)[0].tolist()]
        if not set(versions) <= {"1", "5", "1.0", "5.0"}:
            return
        for name in self.variables:
            if _EXPVER in (dims := self.info(name).dims):
                self._steps[name] = [self._arrays[name].at(dims.index(_EXPVER), int(i)) for i in np.argsort(versions)]
                self._arrays[name] = self._steps[name][0]

    def _drop_time_of_static(self) -> None:
        """Keep the first step of each variable that is declared static, and note both ends to compare them."""
        self._ends: dict[str, tuple[Array, Array]] = {}
        for name in set(self._choices.static) & set(self.variables):
            array = self._arrays[name]
            if axes.TIME in array.info.dims:
                axis = array.info.dims.index(axes.TIME)
                self._arrays[name] = array.at(axis)
                if name in self._steps:
                    self._steps[name] = [step.at(axis) for step in self._steps[name]]
                else:
                    self._ends[name] = array.at(axis), array.at(axis, array.info.shape[axis] - 1)


def _labels(name: str, raw: NDArray[Any]) -> NDArray[np.str_]:
    r"""Stored text as labels. A byte that is not UTF-8 is spelt out, as in `Z\xfcrich`, so that labels stay apart."""
    stored = raw.ravel().tolist()
    labels = [item.decode(errors="backslashreplace") if isinstance(item, bytes) else item for item in stored]
    if raw.dtype.kind in "OS" and len(set(map(str, labels))) < len(set(map(str, stored))):
        raise DataError(f"two labels of '{name}' would read alike, as one is not UTF-8", hint="write them as UTF-8")
    return np.array(labels, dtype=str).reshape(raw.shape)


def _is_dated(info: ArrayInfo) -> bool:
    return times.is_cf_time(info.attrs) or info.dtype.kind == "M"


def _helpers(infos: Mapping[str, ArrayInfo]) -> set[str]:
    """Arrays that describe the grid: bounds, whether or not a coordinate points at them, and meshes."""
    named = {
        str(info.attrs[key]).partition(":")[0] for info in infos.values() for key in _HELPER_ATTRS if key in info.attrs
    }
    for name, info in infos.items():
        bounds = name.endswith(("_bnds", "_bounds", "_vertices")) and len(info.dims) > 1
        if bounds or str(info.attrs.get("cf_role", "")).endswith(_TOPOLOGY):
            named.add(name)
    return named
