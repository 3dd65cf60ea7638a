"""How much each point counts: by its area, and by whether it lies in a region."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import axes, grids
from stages.coordinates.picks import longitude_box
from stages.tokenize import PATCH, VALID

Region = Mapping[str, tuple[float, float]]
"""The least and the greatest value of some coordinates."""
_CELL = "cell"


def area_weights(array: xr.DataArray) -> NDArray[Any]:
    """The weight of each of an array's points; 1 where nothing tells their areas; 0 in the padding of tokens."""
    weights = xr.Variable((), 1.0)
    for name, coord in array.coords.variables.items():
        if str(name).endswith(VALID) and coord.dtype == bool:
            weights = weights * coord
    if (areas := cell_areas(array)) is not None:
        weights = weights * areas
    elif (measure := grids.measure_named(array.attrs)) and array.ndim > 1:
        message = f"all cells of '{array.name}' count alike, because their areas, '{measure}', are not in its source"
        warnings.warn(f"{message}; add the file that has them to `url` on fetch", stacklevel=1)
    elif _has_placed_cells(array):
        message = f"all points along '{_CELL}' count alike in the scores, because nothing tells their areas"
        warnings.warn(f"{message}; to weigh them, name a variable of areas as `weights` on fetch", stacklevel=1)
    return np.asarray(weights.set_dims(dict(array.sizes)).values)


def cell_areas(data: xr.DataArray | xr.Dataset, dims: Sequence[Hashable] | None = None) -> xr.Variable | None:
    """The areas that the source has given to the grid along `dims`, else cos(latitude); None if it has neither.

    The latitude of a sample, a station or an unstructured cell says nothing of its area.
    """
    along = set(data.dims if dims is None else dims)
    for given in grids.areas(data).values():
        if set(given.dims) <= along:
            return xr.Variable(given.dims, np.nan_to_num(given.values.astype(np.float64)))
    coords = {name: coord for name, coord in _numeric(data).items() if set(coord.dims) <= along}
    rotated = [coord for coord in coords.values() if grids.is_rotated(coord)]
    true = [coord for name, coord in coords.items() if axes.is_latitude(name, coord.attrs)]
    latitude = next(iter(rotated + true), None)
    if latitude is None:
        return None
    lists = {("sample",), *(coord.dims for name, coord in coords.items() if axes.is_longitude(name, coord.attrs))}
    return None if latitude.dims in lists and _is_one_axis(latitude) else grids.cosine(latitude)


def cosine_on(template: xr.Dataset, dims: Sequence[str]) -> NDArray[np.float32] | None:
    """The cells' areas for a loss, to be broadcast against these axes; None if nothing along them tells any."""
    areas = cell_areas(template, dims)
    return None if areas is None else np.asarray(areas.set_dims(dims).values, np.float32)


def _has_placed_cells(array: xr.DataArray) -> bool:
    """Whether its points are a list of cells of the globe, as Anemoi's are. Nobody expects stations to have areas."""
    return any(own.dims == (_CELL,) and axes.is_latitude(name, own.attrs) for name, own in _numeric(array).items())


def _is_one_axis(coord: xr.Variable) -> bool:
    return sum(not str(dim).endswith(PATCH) for dim in coord.dims) == 1


def inside(array: xr.DataArray, region: Region) -> NDArray[np.bool_] | None:
    """Which points lie in a region, ends included; None if the array lacks one of its coordinates.

    `lat` and `lon` find those coordinates by any name. Longitudes make a box as they do for `select`.
    """
    found, coords = xr.Variable((), True), _numeric(array, scalars=True)  # one level is scored at a time
    for key, (first, last) in region.items():
        kinds = [kind for kind in (axes.is_latitude, axes.is_longitude) if kind(key, {})]
        names = [key] if key in coords else [n for n, c in coords.items() if any(kind(n, c.attrs) for kind in kinds)]
        if not names:
            return None
        coord = coords[names[0]]
        values = coord.values.astype(np.float64)
        slack = 1e-6 * float(np.nanmax(np.abs(values)))  # coordinates are often rounded to float32
        if axes.is_longitude(names[0], coord.attrs):
            west, east = longitude_box(first, last)
            within = (values - west + slack) % 360 <= east - west + 2 * slack
        else:
            within = (values >= min(first, last) - slack) & (values <= max(first, last) + slack)
        found = found & xr.Variable(coord.dims, within)
    return np.asarray(found.set_dims(dict(array.sizes)).values)


def _numeric(array: xr.DataArray | xr.Dataset, scalars: bool = False) -> dict[str, xr.Variable]:
    coords = array.coords.variables
    return {str(n): coord for n, coord in coords.items() if (coord.ndim or scalars) and coord.dtype.kind in "iuf"}
