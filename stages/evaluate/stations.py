"""A grid's values at stations, which are points along one axis with a latitude and a longitude each."""

from __future__ import annotations

import warnings
from typing import Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import ConfigError, axes, grids
from stages.coordinates import globe

Interpolation = Literal["nearest", "bilinear"]
_HALF_AND_A_LITTLE = 0.525


class AtStations:
    """Each station is a weighted sum of some points of the grid. One that lies outside the grid has no value."""

    def __init__(self, grid: xr.DataArray, stations: xr.DataArray, method: Interpolation) -> None:
        (lat, lon), (their_lat, their_lon) = _position(grid), _position(stations)
        self.axis, self.dims = str(their_lat.dims[0]), list(dict.fromkeys([*lat.dims, *lon.dims]))
        places = their_lat.values.astype(np.float64), their_lon.values.astype(np.float64)
        if method == "nearest":
            sizes = {dim: grid.sizes[dim] for dim in self.dims}
            self._points, self._weights = _nearest(lat.set_dims(sizes), lon.set_dims(sizes), *places)
        elif lat.ndim == lon.ndim == 1 and lat.dims != lon.dims:
            self._points, self._weights = _bilinear(lat.values, lon.values, *places)
        else:
            message = "bilinear interpolation needs latitude and longitude as the grid's own axes"
            raise ConfigError(message, hint="take the `nearest` point", field="interpolation")
        outside = np.isnan(self._weights).any(axis=1)
        if outside.all():
            raise ConfigError("none of the stations lies on the forecasts' grid", hint="check both", field="data")
        if outside.any():
            warnings.warn(f"{outside.sum()} of {outside.size} stations lie outside the grid", stacklevel=1)

    @staticmethod
    def applies(grid: xr.DataArray, stations: xr.DataArray) -> bool:
        if not (_position(grid) and _position(stations)):
            return False
        (lat, lon), (their_lat, their_lon) = _position(grid), _position(stations)
        are_stations = their_lat.ndim == 1 and their_lat.dims == their_lon.dims
        return are_stations and bool(lat.dims) and their_lat.dims[0] not in (*lat.dims, *lon.dims)

    def __call__(self, array: xr.DataArray) -> xr.DataArray:
        values = array.transpose(..., *self.dims).values
        taken = values.reshape(*values.shape[: -len(self.dims)], -1)[..., self._points]
        total = (np.where(self._weights == 0, 0, taken) * self._weights).sum(axis=-1)
        return xr.DataArray(total, dims=(*(dim for dim in array.dims if dim not in self.dims), self.axis))


def _position(array: xr.DataArray) -> list[xr.Variable]:
    """Its latitude and its longitude; nothing unless it has both."""
    coords, tests = array.coords.variables, (axes.is_latitude, axes.is_longitude)
    found = [[coord for name, coord in coords.items() if is_it(str(name), coord.attrs)] for is_it in tests]
    return [max(own, key=lambda coord: coord.ndim) for own in found] if all(found) else []


def _nearest(
    lat: xr.Variable, lon: xr.Variable, their_lat: NDArray[Any], their_lon: NDArray[Any]
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """A station is outside where it lies further from its point than half a cell's diagonal."""
    grid = grids.on_sphere(lat.values, lon.values)
    flat, points, weights = np.nan_to_num(grid.reshape(-1, 3)), [], []
    for station in grids.on_sphere(their_lat, their_lon):
        point = int(np.argmax(flat @ np.nan_to_num(station)))
        points.append(point)
        if lat.ndim == 1:  # a list of cells has no neighbours but the nearest
            sides = [np.sqrt(2) * np.partition(np.linalg.norm(flat - flat[point], axis=1), 1)[1]] * 2
        else:
            at: tuple[Any, ...] = np.unravel_index(point, lat.shape)
            sides = [_side(grid[(*at[:i], slice(None), *at[i + 1 :])], int(at[i])) for i in range(lat.ndim)]
        is_inside = np.linalg.norm(station - flat[point]) <= _HALF_AND_A_LITTLE * np.linalg.norm(sides)
        weights.append(1.0 if is_inside else np.nan)
    return np.array(points)[:, None], np.array(weights)[:, None]


def _side(line: NDArray[Any], place: int) -> float:
    """The distance from a point on a line of the grid to a neighbour that does not lie across a hole."""
    beside = [line[other] for other in (place - 1, place + 1) if 0 <= other < len(line)]
    distances = [float(np.linalg.norm(other - line[place])) for other in beside] or [0.0]
    return distances[-1] if distances[0] > globe.HOLE * distances[-1] else distances[0]


def _bilinear(
    lat: NDArray[Any], lon: NDArray[Any], their_lat: NDArray[Any], their_lon: NDArray[Any]
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    rows, up = _between(lat.astype(np.float64), their_lat)
    columns, across = _around(lon, their_lon % 360)
    points = rows[:, :, None] * len(lon) + columns[:, None]
    return points.reshape(-1, 4), (up[:, :, None] * across[:, None]).reshape(-1, 4)


def _around(lon: NDArray[Any], wanted: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The two columns around each wanted longitude, and their weights. In a hole of the grid there are none."""
    columns, weights = np.zeros((len(wanted), 2), np.int64), np.full((len(wanted), 2), np.nan)
    stretches, is_global = globe.pieces(lon)
    for east, stored in stretches:
        if is_global:
            east, stored = np.append(east, east[0] + 360), np.append(stored, stored[0])
        steps, shares = _between(east, np.where(wanted < east[0], wanted + 360, wanted))
        inside = ~np.isnan(shares).any(axis=1)
        columns[inside], weights[inside] = stored[steps[inside]], shares[inside]
    return columns, weights


def _between(labels: NDArray[Any], wanted: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The two steps around each wanted label, and their weights."""
    order = np.argsort(labels)
    place = np.interp(wanted, labels[order], np.arange(len(labels)), np.nan, np.nan)
    low = np.nan_to_num(place).astype(np.int64).clip(max=len(labels) - 2)
    return order[np.stack([low, low + 1], axis=1)], np.stack([1 + low - place, place - low], axis=1)
