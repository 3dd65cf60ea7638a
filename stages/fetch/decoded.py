"""One open file by the CF conventions: which arrays are data, what their axes are, and their physical values."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import (
    ArrayInfo,
    DataError,
    Entry,
    Storage,
    View,
    axes,
    coordinate_names,
    linear_conversion,
    packing,
    quantities,
    serial,
    times,
)
from stages.fetch import dates, labels
from stages.fetch.declare import Array, Choices, declare, flat
from stages.fetch.images import patterns
from stages.fetch.images.canvas import as_rows
from stages.sources import statistics
from stages.sources.files import naming
from stages.sources.reader import SAMPLE, Box, Contents, ImageReader, Reader, Undeclared

INDEPENDENT_AXES = ("sample", "trajectory")
Packing = packing.Packing
_EXPVER = "expver"
_HELPER_ATTRS = ("bounds", "climatology", "grid_mapping", "edges")
_TOPOLOGY = ("mesh_topology", "_connectivity")
_SPENT_ATTRS = {*packing.ATTRIBUTES, *_HELPER_ATTRS, "actual_range", "coordinates", "zero_fill", "dtype"}


@contextlib.contextmanager
def opened(reader: Reader, storage: Storage, entry: Entry, choices: Choices, axis: str | None) -> Iterator[DecodedFile]:
    """`axis` is the sample axis, if that is known yet."""
    if isinstance(reader, ImageReader) and _is_mask(entry, choices):
        reader = reader.for_masks()
    with naming(entry), reader.open(storage, entry) as contents:
        if contents.placement:
            contents = as_rows(contents, entry.url, choices.patterns, choices.canvas)
        yield DecodedFile(contents, choices, declare(contents, choices, entry.url, reader.samples_first), axis)


def _is_mask(entry: Entry, choices: Choices) -> bool:
    named = patterns.naming(entry.url, choices.patterns)
    return named is not None and choices.kinds.get(named.variable) == "class"


class DecodedFile:
    """An open file in physical units. Files that store one thing in two ways, as old and new ERA5 do, look alike."""

    def __init__(self, contents: Contents, choices: Choices, arrays: dict[str, Array], axis: str | None) -> None:
        self.contents = contents
        self.choices = choices
        self.remarks = list(contents.remarks)
        """What has been made of it, for `inspect`."""
        infos = {name: array.info for name, array in arrays.items()}
        self.coords = coordinate_names(infos, contents.attrs) | (set(arrays) & {axes.SPLIT})
        texts = labels.from_characters(arrays)
        self._arrays = arrays | texts
        self.coords |= set(texts)
        self.remarks += [f"'{name}' is text that is stored as characters" for name in texts]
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
        if choices.variables:  # weights are read though they are not listed, and so is a file of nothing but areas
            areas = [name for name in self.offered if infos[name].attrs.get("standard_name") == "cell_area"]
            besides = {choices.weights} if self.variables else {choices.weights, *areas}
            self.variables += [name for name in self.offered if name in besides and name not in self.variables]
        self._packings: dict[str, Packing] = {}
        self._steps: dict[str, list[Array]] = {}
        self._find_time(axis)
        self._name_steps(axis)
        self._units = {**self._degrees(), **choices.units}
        self._fold_experiments()
        self._drop_time_of_static()

    @property
    def dims(self) -> list[str]:
        return list(dict.fromkeys(dim for name in self.variables for dim in self.info(name).dims))

    @property
    def names(self) -> Collection[str]:
        """Of all its arrays."""
        return self._arrays.keys()

    @property
    def is_redated(self) -> bool:
        """Whether `attrs` on fetch correct the unit of time, and so that of its bounds."""
        return any("units" in self.choices.attrs.get(name, {}) for name in (axes.TIME, self._arrays[axes.TIME].origin))

    @property
    def unused_attrs(self) -> list[str]:
        """The names in `attrs` on fetch that none of its arrays has, in the file or here."""
        return sorted(self.choices.attrs.keys() - {*self._arrays, *map(flat, self.contents.arrays)})

    def info(self, name: str) -> ArrayInfo:
        return self._arrays[name].info

    def origin(self, name: str) -> str:
        """An array's name in the file."""
        return self._arrays[name].origin

    def bounds_of(self, name: str) -> str | None:
        """The array that holds the edges of a coordinate's cells."""
        own = flat(self.origin(name))
        named = (str(self.info(name).attrs.get("bounds", "")), f"{own}_bnds", f"{own}_bounds")
        return next((n for n in named if n in self._arrays and self.info(n).dtype.kind in "iufM"), None)

    def stored_axis(self, name: str, dim: str) -> tuple[str, int]:
        """An array's name in the file, and the position of one of its axes there; -1 if it is not there."""
        array = self._arrays[name]
        stored = self.contents.arrays[array.origin]
        if len(stored.dims) == len(array.info.dims):
            return array.origin, array.info.dims.index(dim)
        return array.origin, stored.dims.index(dim) if dim in stored.dims else -1

    def row_axes(self, axis: str, template: xr.Dataset, labels: Collection[str]) -> dict[str, int]:
        """`stored_axis` of every variable in its template that has values along `axis`."""
        names = [str(name) for name, own in template.variables.items() if axis in own.dims and name not in labels]
        return dict(self.stored_axis(name, axis) for name in names)

    def attrs(self, name: str) -> dict[str, Any]:
        attrs = {k: v for k, v in serial.plain_attrs(self.info(name).attrs).items() if k not in _SPENT_ATTRS}
        if statistics.from_attrs(attrs):
            is_rescaled = {"scale_factor", "add_offset"} & set(self.choices.attrs.get(name, {}))
            attrs = statistics.without(attrs) if is_rescaled else statistics.converted(attrs, *self.conversion(name))
        return {**attrs, "units": self._units[name]} if name in self._units else attrs

    def resolution(self, name: str) -> float:
        """How far apart two values may be that were equal before they were packed."""
        return self.packing(name).resolution * abs(self.conversion(name)[0])

    def read(self, name: str, box: Box, tally: Counter[str] | None = None) -> NDArray[Any]:
        """Part of a variable in physical units, with NaN where it is missing."""
        first, *others = self._steps.get(name, [self._arrays[name]])
        values = self._decode(name, first, box, tally)
        for other in others:
            if values.dtype.kind == "f" and (holes := np.isnan(values)).any():
                values = np.where(holes, self._decode(name, other, box, tally), values)
        return self._converted(name, values)

    def stored_view(self, name: str) -> View | None:
        """A variable's stored numbers, where the file is a chunked store and they lie in one array."""
        array = self._arrays[name]
        return View(array.view().reader, array.info.dims) if array.view and name not in self._steps else None

    def physical(self, name: str, raw: NDArray[Any], tally: Counter[str] | None = None) -> NDArray[Any]:
        """What `read` gives for some of those numbers."""
        return self._converted(name, self._unpacked(name, raw, tally))

    def view(self, name: str) -> View | None:
        """What `read` gives, as a view."""
        if (stored := self.stored_view(name)) is None:
            return None
        if self._zeros_are_doubtful(name) or "dtype" in self.info(name).attrs or self.conversion(name) != (1, 0):
            physical = functools.partial(self.physical, name)
            return stored.map(physical, physical(np.empty(0, stored.reader.dtype)).dtype)
        return stored.unpacked(self.packing(name))

    def read_whole(self, name: str, tally: Counter[str]) -> NDArray[Any]:
        """All the values of a variable that lacks the sample axis."""
        values = self.read(name, self.info(name).whole, tally)
        if ends := self._ends.get(name):
            first, last = (self._decode(name, end, end.info.whole, None) for end in ends)
            if not np.array_equal(first, last, equal_nan=True):
                raise DataError(f"'{name}' is declared static, but its first and last steps differ", field="static")
        return values

    def read_plain(self, name: str) -> NDArray[Any]:
        """All of a helper, such as bounds, in its own unit."""
        array = self._arrays[name]
        return Packing.of(array.info.dtype, without_range(array.info.attrs)).decode(array.read_all().copy())

    def read_coordinate(self, name: str) -> tuple[NDArray[Any], str | None]:
        """A coordinate's values, and their calendar if they are dates, which come as ticks."""
        info = self.info(name)
        raw = self._arrays[name].read_all()
        if info.dtype.kind == "U" and raw.dtype.kind in "OU":  # a table gives objects where padding would be costly
            return raw, None
        if raw.dtype.kind in "OTUS":
            return _labels(name, raw), None
        if raw.dtype.kind == "M":
            return times.to_ticks(raw)
        attrs = without_range(info.attrs)
        decoder = Packing.of(info.dtype, attrs)
        values = decoder.decode(raw.copy())
        if (decoder.scale, decoder.offset) == (1, 0) and values.dtype.kind == "f" and not np.isnan(values).any():
            values = raw.astype(decoder.stored)  # whole numbers stay so, though a fill value is declared
        del raw  # an axis may have millions of steps
        if not times.is_cf_time(attrs):
            scale, offset = self.conversion(name)
            return values if (scale, offset) == (1, 0) else values * scale + offset, None
        try:
            ticks, calendar = times.cf_to_ticks(values, attrs)
        except DataError as error:
            key = self._arrays[name].origin
            hint = (
                f'on fetch, correct them with `attrs: {{{key}: {{units: "days since 2000-01-01", calendar: noleap}}}}`'
            )
            fields = {"attrs": {**self.choices.attrs, key: {"units": "1"}}}
            raise Undeclared(
                f"'{key}': {error.message}", hint=f"{hint}, or keep numbers with `units: '1'`", fields=fields
            ) from error
        if name != axes.TIME or ticks.ndim != 1:
            return ticks, calendar
        if zone := re.search(r"(?:UTC|GMT|:\d\d(?:\.\d*)?| ) ?([-+][\d:]*[1-9][\d:]*)$", str(attrs["units"])):
            self.remarks.append(f"the origin of time is in the zone {zone[1]}, and the times come out in UTC")
        if hour := re.search(r"-\d\d?[T_ ]+(0?[1-9]|[12]\d) ?(?:Z|UTC)?$", str(attrs["units"]).strip()):
            self.remarks.append(f"the origin of time has an hour without minutes, which is read as {hour[1]}:00")
        blur = _blur(values, attrs)
        del values
        tidy = times.tidied(ticks, blur)
        if (tidy != ticks).any():
            self.remarks.append("times that are slightly off are put on the round times that they miss")
        return tidy, calendar

    def _decode(self, name: str, array: Array, box: Box, tally: Counter[str] | None) -> NDArray[Any]:
        shape = [part.stop - part.start for part in box]
        return self._unpacked(name, array.read(box) if all(shape) else np.empty(shape, array.info.dtype), tally)

    def _converted(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        scale, offset = self.conversion(name)
        if (scale, offset) == (1, 0):
            return values
        return np.asarray(values * np.float64(scale) + offset, np.result_type(values.dtype, np.float32))

    def _zeros_are_doubtful(self, name: str) -> bool:
        return "zero_fill" in self.info(name).attrs and self.choices.fill_value is None

    def _unpacked(self, name: str, raw: NDArray[Any], tally: Counter[str] | None) -> NDArray[Any]:
        if self._zeros_are_doubtful(name) and not raw.all():
            raise Undeclared(
                f"'{name}' holds zeros, and this zarr 2 array has fill_value 0: they may be data or missing",
                hint="on fetch, add `fill_value: none` if zero is data, or `fill_value: 0` if it means missing",
                fields={"fill_value": "none"},
            )
        if self.info(name).attrs.get("dtype") == "bool":  # how xarray writes flags to netCDF
            return raw.astype(bool)
        return self.packing(name).decode(raw, tally)

    def packing(self, name: str) -> Packing:
        if name not in self._packings:
            self._packings[name] = self._find_packing(name)
        return self._packings[name]

    def _find_packing(self, name: str) -> Packing:
        attrs, declared = dict(self.info(name).attrs), self.choices.fill_value
        if name in self.coords and name not in self.variables:
            attrs = without_range(attrs)
        if declared is not None and not isinstance(declared, str):
            attrs["missing_value"] = [*np.ravel(attrs.get("missing_value", [])).tolist(), *np.ravel(declared)]
        try:
            return Packing.of(self.info(name).dtype, attrs)
        except DataError as error:
            raise DataError(f"'{name}': {error.message}", hint=str(error.hint).replace("VARIABLE", name)) from error

    def conversion(self, name: str) -> tuple[float, float]:
        """The scale and the offset that lead to the unit in which a variable comes out."""
        scale, offset = self._conversion_on_scale(name)
        return scale, 0.0 if self.is_shift_spared(name) else offset

    def is_shift_spared(self, name: str) -> bool:
        return bool(self._conversion_on_scale(name)[1]) and quantities.is_difference(self.info(name).attrs)

    def _conversion_on_scale(self, name: str) -> tuple[float, float]:
        if name not in self._units:
            return 1.0, 0.0
        source, target = str(self.info(name).attrs.get("units", "")), self._units[name]
        if found := linear_conversion(source, target):
            return found
        raise DataError(
            f"'{name}' cannot be converted from {f'{source!r}' if source else 'no unit'} to '{target}'",
            hint=f"correct its unit with `attrs: {{{name}: {{units: ...}}}}` on fetch, "
            "or convert it with a `derive` stage",
            field="units",
        )

    def _degrees(self) -> dict[str, str]:
        """The units for latitudes and longitudes that are stored in radians."""
        found = {}
        for name, array in self._arrays.items():
            attrs = array.info.attrs
            if str(attrs.get("units", "")).lower() not in ("rad", "radian", "radians") or name in self.choices.units:
                continue
            last_word = str(attrs.get("long_name", "")).lower().rpartition(" ")[2]
            words = {"standard_name": attrs.get("standard_name") or last_word}
            for test, unit in ((axes.is_latitude, "degrees_north"), (axes.is_longitude, "degrees_east")):
                if test(name, words) and (name in self.coords or name not in self.offered):
                    found[name] = unit
                    self.remarks.append(f"'{name}' is stored in radians, and comes out in degrees")
        return found

    def _name_steps(self, axis: str | None) -> None:
        """Make the names of stations the coordinate of their axis, by which files and stages are then matched."""
        if not self.variables:
            return
        rows = axis or axes.sample_axis(self.info(name).dims for name in self.variables)
        others = set(self.dims) - {rows, axes.TIME, *INDEPENDENT_AXES}
        for dim, name in labels.identifiers(self._arrays, others).items():
            self._arrays[dim] = self._arrays[name]
            self.coords |= {dim} | ({name} - set(self.variables))
            self.remarks.append(f"the steps of '{dim}' are matched by their names, '{name}'")

    def _find_time(self, axis: str | None) -> None:
        """Name the axis of dates `time`. Where a file has one date and no axis for it, make one."""
        if self.contents.keys is not None:
            self._find_time_in_table(axis)
            return
        dims = self.dims
        dated = [name for name in self.coords if dates.is_dated(self.info(name))]
        along = [name for name in dated if self.info(name).dims == (name,) and name in dims]
        alone = sorted((name for name in dated if not self.info(name).dims), key=lambda name: name != axes.TIME)
        standard = [name for name in along or alone if self.info(name).attrs.get("standard_name") == "time"]
        if axes.TIME in dims:
            self._find_time_beside({axes.TIME})
            return
        if along and len(standard or along) == 1:
            old = (standard or along)[0]
            if not self._find_time_beside({old}):
                self._make_time(old, self._arrays[old])
        elif alone and not along and not set(dims) & {*INDEPENDENT_AXES, self.choices.along}:
            old = (standard or alone)[0]
            bounds = self.bounds_of(old)
            self._arrays |= {
                name: self._arrays[name].under(axes.TIME) for name in filter(None, [*self.variables, bounds])
            }
            self._arrays[axes.TIME] = self._arrays.pop(old).under(axes.TIME).with_attrs(self._time_attrs)
            self.coords = self.coords - {old} | {axes.TIME}
        elif not along:
            self._find_time_beside(set(dims) - {*INDEPENDENT_AXES})

    def _find_time_beside(self, dims: Collection[str]) -> bool:
        if "units" in self._time_attrs and not times.is_cf_time(self._time_attrs):  # numbers are asked for
            return False
        calendar = str(self._time_attrs.get("calendar", "proleptic_gregorian"))
        if found := dates.beside_axis(self._arrays, self.variables, dims, calendar):
            dim, array = found
            self._make_time(dim, array.with_attrs({axes.FORMER: dim}))
            self.remarks.append(f"the dates of '{dim}' are those of '{array.origin}', and the axis is named `time`")
        return found is not None

    def _find_time_in_table(self, axis: str | None) -> None:
        """Columns of dates label the rows. One that runs on, row after row, makes the table a series."""
        columns = {name for name, array in self._arrays.items() if array.info.dtype.kind == "M"}
        self.coords |= columns
        self.remarks += [f"the column '{name}' holds dates" for name in sorted(columns)]
        is_free = SAMPLE not in self._arrays and not self.choices.stack and axis != SAMPLE
        if is_free and (name := dates.column_of_times(self._arrays, self.choices.along or axis)):
            self._make_time(SAMPLE, self._arrays[name])

    def _make_time(self, dim: str, labels: Array) -> None:
        arrays = {name: array for name, array in self._arrays.items() if name != dim} | {axes.TIME: labels}
        self._arrays = {n: a.named([axes.TIME if d == dim else d for d in a.info.dims]) for n, a in arrays.items()}
        self._arrays[axes.TIME] = self._arrays[axes.TIME].with_attrs(self._time_attrs)
        self.coords = self.coords - {dim} | {axes.TIME}
        self.variables = [name for name in self.variables if name != axes.TIME]

    @property
    def _time_attrs(self) -> Mapping[str, Any]:
        return self.choices.attrs.get(axes.TIME, {})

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
        for name in set(self.choices.static) & set(self.variables):
            array = self._arrays[name]
            if axes.TIME in array.info.dims:
                axis = array.info.dims.index(axes.TIME)
                self._arrays[name] = array.at(axis)
                if name in self._steps:
                    self._steps[name] = [step.at(axis) for step in self._steps[name]]
                else:
                    self._ends[name] = array.at(axis), array.at(axis, array.info.shape[axis] - 1)


def without_range(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """A valid range on a coordinate is documentation, and often contradicts it: -180..180 on 0..360."""
    return {key: value for key, value in attrs.items() if not key.startswith("valid_")}


def _labels(name: str, raw: NDArray[Any]) -> NDArray[np.str_]:
    r"""Stored text as labels. A byte that is not UTF-8 is spelt out, as in `Z\xfcrich`, so that labels stay apart."""
    stored = raw.ravel().tolist()
    labels = [item.decode(errors="backslashreplace") if isinstance(item, bytes) else item for item in stored]
    if raw.dtype.kind in "OS" and len(set(map(str, labels))) < len(set(map(str, stored))):
        raise DataError(f"two labels of '{name}' would read alike, as one is not UTF-8", hint="write them as UTF-8")
    return np.array(labels, dtype=str).reshape(raw.shape)


def _blur(values: NDArray[Any], attrs: Mapping[str, Any]) -> float:
    """The microseconds from one float32 to the next among some times. Wider types are sharp enough."""
    if values.dtype != np.float32 or not np.isfinite(values).any():
        return 0
    largest = np.nanmax(np.abs(values))
    pair = times.cf_to_ticks(np.array([largest, np.nextafter(largest, np.float32(np.inf))], np.float64), attrs)[0]
    return float(min(pair[1] - pair[0], 3600e6))


def _helpers(infos: Mapping[str, ArrayInfo]) -> set[str]:
    """Arrays that describe the grid: bounds, whether or not a coordinate points at them, and meshes."""
    named = {
        str(info.attrs[key]).partition(":")[0] for info in infos.values() for key in _HELPER_ATTRS if key in info.attrs
    }
    for name, info in infos.items():
        if info.attrs.get("cf_role") == "mesh_topology":
            named |= {str(value) for key, value in info.attrs.items() if key.endswith("_connectivity")}
        bounds = name.endswith(("_bnds", "_bounds", "_vertices")) and len(info.dims) > 1
        if bounds or str(info.attrs.get("cf_role", "")).endswith(_TOPOLOGY):
            named.add(name)
    return named
