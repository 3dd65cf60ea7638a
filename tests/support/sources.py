"""Small source files, written exactly as given: no library packs, masks or renames anything on the way."""

import netCDF4
import numpy as np

from pipeline import run
from stages import Fetch

NORTH, EAST = {"units": "degrees_north"}, {"units": "degrees_east"}


def put(group, name, dims, values, attrs=()):
    dims, values, attrs = dims.split(), np.asarray(values), dict(attrs)
    for dim, length in zip(dims, values.shape, strict=True):
        if dim not in group.dimensions and not (group.parent and dim in group.parent.dimensions):
            group.createDimension(dim, length)
    variable = group.createVariable(name, values.dtype, dims, fill_value=attrs.pop("_FillValue", None))
    variable.set_auto_maskandscale(False)
    variable[...] = values
    variable.setncatts(attrs)


def netcdf(path, form="NETCDF4", **variables):
    """Each variable is its axes, separated by spaces, its values and, optionally, its attributes."""
    with netCDF4.Dataset(path, "w", format=form) as file:
        for name, parts in variables.items():
            put(file, name, *parts)
    return str(path)


def hours(steps, **attrs):
    return "time", np.asarray(steps, "f8"), {"units": "hours since 2020-01-01", **attrs}


def characters(texts, width=None):
    width = width or max(map(len, texts))
    return np.array([text.ljust(width) for text in texts], f"S{width}").view("S1").reshape(len(texts), width)


def on_a_map(path, values, lat, lon, attrs=(), **others):
    grid = {"lat": ("lat", np.asarray(lat, "f8"), NORTH), "lon": ("lon", np.asarray(lon, "f8"), EAST)}
    field = "time lat lon", np.asarray(values)[None], attrs
    return Fetch(url=netcdf(path, **{"time": hours([0]), **grid, "v": field, **others}))


def opened(stage, cache):
    return run(stage, cache=cache).open().load()


def texts(dates):
    return np.datetime_as_string(np.asarray(dates), "s").tolist()
