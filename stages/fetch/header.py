"""What one file holds, decoded by the CF conventions: its variables, its grid and its rows' labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import (
    ArrayInfo,
    ConfigError,
    DataError,
    axes,
    coordinate_names,
    packing,
    serial,
    suggest,
    times,
)
from stages.fetch.reader import Reader

_HELPER_ATTRS = ("bounds", "climatology", "grid_mapping")
_SPENT_ATTRS = {*packing.ATTRIBUTES, *_HELPER_ATTRS, "actual_range", "coordinates", "zero_fill", "dtype"}


@dataclass(frozen=True)
class Choices:
    """The fields of `fetch` that decide how a single file is read."""

    variables: Sequence[str] | None
    along: str | None
    fill_value: float | Literal["none"] | None


@dataclass(frozen=True)
class Header:
    format: str
    axis: str
    rows: int
    renames: Mapping[str, str]
    """New names of axes, by their names in the file."""
    template: str
    """The digest of the file's template, which thousands of files may share."""
    labels: Mapping[str, NDArray[Any]]
    """Coordinates along the sample axis; dates as ticks."""
    calendars: Mapping[str, str]
    attrs: Mapping[str, Any]


def read_header(reader: Reader, form: str, choices: Choices) -> tuple[Header, xr.Dataset]:
    """A file's header, and its template: the decoded dataset without its rows."""
    arrays = reader.arrays
    coords = coordinate_names(arrays, reader.attrs)
    names = _choose(arrays, coords, choices.variables)
    used = list(dict.fromkeys(dim for name in names for dim in arrays[name].dims))
    renames = _time_rename(arrays, used)
    along = renames.get(choices.along or "", choices.along)
    axis = axes.sample_axis(([renames.get(dim, dim) for dim in arrays[name].dims] for name in names), along)
    stored_axis = next(dim for dim in used if renames.get(dim, dim) == axis)
    variables, labels, calendars = {}, {}, {}
    for name in [
        *names,
        *sorted(name for name in coords - set(names) if set(arrays[name].dims) <= set(used)),
    ]:
        info, new_name = arrays[name], renames.get(name, name)
        if info.dtype.kind == "S" or (name == axes.TIME and axes.TIME in renames.values()):
            continue
        dims = tuple(renames.get(dim, dim) for dim in info.dims)
        attrs = {key: value for key, value in serial.plain_attrs(info.attrs).items() if key not in _SPENT_ATTRS}
        if name in coords and (axis not in dims or len(dims) == 1):
            values, calendar = _read_coordinate(reader, name)
            if calendar:
                attrs = {key: value for key, value in attrs.items() if key not in ("units", "calendar")}
            if axis in dims:
                labels[new_name] = values
                calendars.update({new_name: calendar} if calendar else {})
                values = np.empty(0)
            elif calendar:
                values = times.from_ticks(values, calendar)
        else:
            box = tuple(slice(0, 0 if dim == axis else size) for dim, size in zip(dims, info.shape, strict=True))
            values = read_values(reader, name, box, choices)
        variables[new_name] = xr.Variable(dims, values, attrs)
    data = {name: variables.pop(name) for name in names if name not in coords}
    template = xr.Dataset(data, variables).transpose(axis, ...)
    rows = {
        arrays[name].shape[arrays[name].dims.index(stored_axis)] for name in names if stored_axis in arrays[name].dims
    }
    if len(rows := rows | set(map(len, labels.values()))) > 1:
        raise DataError(
            f"its variables disagree on the length of '{stored_axis}': {sorted(rows)}",
            hint="it may be half written",
        )
    attrs = {key: value for key, value in serial.plain_attrs(reader.attrs).items() if key != "coordinates"}
    return Header(form, axis, rows.pop(), renames, serial.digest(template), labels, calendars, attrs), template


def read_values(reader: Reader, name: str, box: tuple[slice, ...], choices: Choices) -> NDArray[Any]:
    """Part of a variable in physical units, with NaN where it is missing."""
    info = reader.arrays[name]
    attrs = dict(info.attrs)
    if isinstance(choices.fill_value, int | float):
        attrs["missing_value"] = [*np.ravel(attrs.get("missing_value", [])), choices.fill_value]
    shape = [part.stop - part.start for part in box]
    raw = reader.read(name, box) if all(shape) else np.empty(shape, info.dtype)
    if "zero_fill" in attrs and choices.fill_value is None and not raw.all():
        raise DataError(
            f"'{name}' holds zeros, and this zarr 2 array has fill_value 0: they may be data or missing",
            hint="on fetch, add `fill_value: none` if zero is data, or `fill_value: 0` if it means missing",
        )
    if attrs.get("dtype") == "bool":  # how xarray writes flags to netCDF
        return raw.astype(bool)
    return packing.Packing.of(info.dtype, attrs).decode(raw)


def _choose(arrays: Mapping[str, ArrayInfo], coords: set[str], wanted: Sequence[str] | None) -> list[str]:
    helpers = {str(array.attrs[key]) for array in arrays.values() for key in _HELPER_ATTRS if key in array.attrs}
    data = [
        name
        for name, array in arrays.items()
        if name not in coords | helpers
        and array.dims
        and array.dtype.kind in "biufc"
        and not times.is_cf_time(array.attrs)
    ]
    for name in wanted or ():
        if name not in data:
            raise ConfigError(
                f"there is no data variable '{name}'",
                hint=suggest(name, data, "variables"),
                field="variables",
            )
    if not data:
        raise DataError("it holds no numeric variable with an axis")
    return list(dict.fromkeys(wanted or data))


def _time_rename(arrays: Mapping[str, ArrayInfo], dims: Sequence[str]) -> dict[str, str]:
    if axes.TIME in dims:
        return {}
    dated = [dim for dim in dims if dim in arrays and times.is_cf_time(arrays[dim].attrs)]
    standard = [dim for dim in dated if arrays[dim].attrs.get("standard_name") == "time"]
    return {(standard or dated)[0]: axes.TIME} if len(standard or dated) == 1 else {}


def _read_coordinate(reader: Reader, name: str) -> tuple[NDArray[Any], str | None]:
    """A coordinate's values, and their calendar if they are dates."""
    info = reader.arrays[name]
    raw = reader.read(name, info.whole) if all(info.shape) else np.empty(info.shape, info.dtype)
    if raw.dtype.kind in "OTU":
        return np.array(raw.tolist(), dtype=str), None
    if raw.dtype.kind == "M":
        return times.to_ticks(raw)
    # A range on a coordinate is documentation, and often contradicts it: -180..180 on 0..360.
    attrs = {key: value for key, value in info.attrs.items() if not key.startswith("valid_")}
    decoder = packing.Packing.of(info.dtype, attrs)
    values = decoder.decode(raw.copy())
    if (decoder.scale, decoder.offset) == (1, 0) and not np.isnan(values).any():
        values = raw.astype(decoder.stored)  # whole numbers stay so, though a fill value is declared
    if not times.is_cf_time(attrs):
        return values, None
    try:
        return times.cf_to_ticks(values, attrs)
    except DataError as error:
        raise DataError(f"'{name}': {error.message}") from error
