"""Where a grid lies on the earth: its map projection, and the areas of its cells.

Both are kept as coordinates, so they are cut with the data, and reach losses and scores. A grid on which
cos(latitude) is the area, or which is plain latitude and longitude, needs neither and gets neither.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline.conventions.axes import Attrs, is_latitude, is_longitude
from pipeline.conventions.spellings import linear_conversion
from pipeline.errors import DataError

AREA = "area_weight"
"""The coordinate that says how much each point counts. A second grid's is `area_weight_1`."""
BELOW, ABOVE = "_cell_below", "_cell_above"
"""Endings for the distances from an axis's labels to its cells' edges, where those are not half way."""

_OWN = "given_by_user"
_IN_ONE_TEXT = ("proj4", "proj4_params", "proj4text", "proj4string", "epsg_code", "esri_pe_string")
_DEFINITIONS = ("grid_mapping_name", "crs_wkt", "spatial_ref", *_IN_ONE_TEXT)
_GEOGRAPHIC = re.compile(r"^GEOG|\+proj=(longlat|latlong)|^(\S*epsg:)?4[1-3]\d\d$", re.I)  # as WKT, PROJ or a code
_REMARKS = ("long_name", "standard_name", "comment", "description", "units", "GeoTransform")
_EQUAL_AREA = ("equal_area", "sinusoidal")
# The share of the weight that may lie on the wrong cells before cos(latitude) no longer serves.
_SLACK_ON_AXES, _SLACK_ON_MAPS = 0.01, 0.001
_FEWEST_RINGS = 3


def is_mapping(attrs: Attrs) -> bool:
    return any(key in attrs for key in _DEFINITIONS)


def is_projection(attrs: Attrs) -> bool:
    """Whether a grid mapping is anything but plain latitude and longitude."""
    if "grid_mapping_name" in attrs:
        return bool(attrs["grid_mapping_name"] != "latitude_longitude")
    texts = [str(attrs[key]) for key in _DEFINITIONS if key in attrs]
    return bool(texts) and not _GEOGRAPHIC.search(texts[0].strip())


def mappings(data: xr.Dataset | xr.DataArray) -> dict[str, xr.Variable]:
    return {str(name): own for name, own in data.coords.variables.items() if not own.ndim and is_mapping(own.attrs)}


def mapping_difference(ours: xr.Dataset | xr.DataArray, theirs: xr.Dataset | xr.DataArray) -> tuple[str, str] | None:
    """What sets two grids' mappings apart, as a phrase for each. None if they agree, or one has none."""
    own, other = ([mapping.attrs for mapping in mappings(data).values()] for data in (ours, theirs))
    if not own or not other or any(_same_mapping(a, b) for a in own for b in other):
        return None
    a, b = own[0], other[0]
    differing = sorted(_differing(a, b), key=lambda key: len(str(a[key])))
    keys = differing[:2] if differing else _DEFINITIONS
    first, second = (", ".join(f"{key} {str(one[key])[:60]}" for key in keys if key in one) for one in (a, b))
    return first, second


def _differing(a: Attrs, b: Attrs) -> list[str]:
    return [key for key in a if key in b and key not in _REMARKS and not np.array_equal(a[key], b[key])]


def _same_mapping(a: Attrs, b: Attrs) -> bool:
    """Two descriptions are of one mapping if they put points at the same places."""
    if not _differing(a, b) and a.keys() - set(_REMARKS) == b.keys() - set(_REMARKS):
        return True
    import pyproj

    ours, theirs = _crs(a), _crs(b)
    if ours is None or theirs is None:
        return not _differing(a, b)
    x, y, slack = ([1e5, 6e5], [2e5, -3e5], 0.5) if ours.is_projected else ([1.0, 20.0], [2.0, -30.0], 1e-4)
    moved = pyproj.Transformer.from_crs(ours, theirs, always_xy=True).transform(x, y)
    return bool(np.allclose(moved, [x, y], rtol=0, atol=slack))


def _crs(attrs: Attrs) -> Any:
    """None where the attributes do not define one."""
    import pyproj

    texts = [str(attrs[key]) for key in _IN_ONE_TEXT if key in attrs]
    follows_cf = "proj4" not in attrs and any(key in attrs for key in set(_DEFINITIONS) - set(_IN_ONE_TEXT))
    try:
        return pyproj.CRS.from_cf(dict(attrs)) if follows_cf else pyproj.CRS(texts[0])
    except (pyproj.exceptions.CRSError, KeyError, TypeError, ValueError):
        return None


def areas(data: xr.Dataset | xr.DataArray) -> dict[str, xr.Variable]:
    return {str(name): data.coords[name].variable for name in data.coords if str(name).startswith(AREA)}


def with_own_weights(data: xr.Dataset, weights: xr.Variable, origin: str) -> xr.Dataset:
    """With weights that a user gives, in place of any areas."""
    given = _as_weights(weights, origin)
    given.attrs[_OWN] = 1
    return data.drop_vars(list(areas(data))).assign_coords({AREA: given})


def is_given(weights: xr.Variable) -> bool:
    """Whether weights are a user's own, and not the areas of cells."""
    return _OWN in weights.attrs


def _as_weights(variable: xr.Variable, origin: str) -> xr.Variable:
    """Areas or other weights, with the largest as 1 and the missing as 0. `origin` says where they come from."""
    values = np.nan_to_num(variable.values.astype(np.float64), nan=0, posinf=0)
    if (values < 0).any() or not values.any():
        raise DataError(f"the weights from {origin} are negative, or all zero", hint="give `weights` on fetch")
    return xr.Variable(variable.dims, (values / values.max()).astype(np.float32), {"long_name": f"from {origin}"})


def measure_named(attrs: Attrs) -> str | None:
    """The variable that holds the areas of a variable's cells, by its `cell_measures`."""
    words = str(attrs.get("cell_measures", "")).replace(":", ": ").split()
    return words[words.index("area:") + 1] if "area:" in words[:-1] else None


def with_measures(data: xr.Dataset, rows: str, others: Mapping[str, xr.Variable] | None = None) -> xr.Dataset:
    """With the areas that `cell_measures` point at, among its own static variables or `others`."""
    for name in dict.fromkeys(measure_named(array.attrs) for array in data.data_vars.values()):
        measure = data.variables.get(name, (others or {}).get(name or ""))
        if measure is not None and measure.ndim and set(measure.dims) <= set(data.dims) - {rows}:
            computed = [n for n, own in areas(data).items() if set(own.dims) <= set(measure.dims) and not is_given(own)]
            data = _with_weights(data.drop_vars(computed), _as_weights(measure, f"the cell measure '{name}'"))
    return data


def with_bounds(data: xr.Dataset, rows: str, bounds: Mapping[str, xr.Variable]) -> xr.Dataset:
    """With the areas that bounds give. `bounds` are by coordinate, in its unit, with the corners as their last axis."""
    for lat, lon in _places(data, rows):
        if lat in bounds and lon in bounds and bounds[lat].dims == bounds[lon].dims and bounds[lat].shape[-1] > 2:
            polygons = xr.Variable(bounds[lat].dims[:-1], _polygon_areas(bounds[lat].values, bounds[lon].values))
            data = _if_unusual(data, polygons, lat, "the corners of the cells", _SLACK_ON_MAPS)
    widths = xr.Variable((), 1.0)
    for dim, edges in bounds.items():
        label = data.variables[dim]
        if edges.dims[:-1] != (dim,) or edges.shape[-1] != 2 or dim == rows or not np.isfinite(edges.values).all():
            continue
        low, high = _edges(dim, label, edges.values)
        if _is_off_centre(label.values.astype(np.float64), low, high):
            data = data.assign_coords({dim + BELOW: (dim, label.values - low), dim + ABOVE: (dim, high - label.values)})
        if is_latitude(dim, label.attrs) or is_rotated(label):
            low, high = np.sin(np.radians(np.clip([low, high], -90, 90)))
        widths = widths * xr.Variable(dim, high - low)
    if not widths.ndim or not widths.values.all() or mappings(data).keys() - _geographic_mappings(data):
        return data
    for name, label in data.coords.variables.items():  # where only the longitude has bounds
        if label.dims == (name,) and name not in widths.dims and is_latitude(str(name), label.attrs):
            widths = widths * cosine(label)
    latitudes = [str(d) for d in widths.dims if is_latitude(str(d), data[d].attrs) or is_rotated(data.variables[d])]
    return _if_unusual(data, widths, next(iter(latitudes), None), "the bounds of the cells", _SLACK_ON_AXES)


def with_geometry(data: xr.Dataset, rows: str) -> xr.Dataset:
    """With the areas that follow from a projection, or from the places of the points."""
    if any(is_rotated(coord) for coord in data.coords.variables.values()):
        return data
    projections = [own.attrs for own in mappings(data).values() if is_projection(own.attrs)]
    plane = _plane(data, rows)
    surfaces = []
    for lat, lon in _places(data, rows):
        axis_count = len({*data[lat].dims, *data[lon].dims})
        if axis_count == 2:
            surfaces.append((lat, lon))
        elif axis_count == 1 and (found := _ring_areas(data[lat].values, data[lon].values)) is not None:
            data = _if_unusual(data, xr.Variable(data[lat].dims, found), lat, "the rings of latitude", _SLACK_ON_MAPS)
    if projections and plane and str(projections[0].get("grid_mapping_name")).endswith(_EQUAL_AREA):
        x, y = (xr.Variable(own.dims, np.abs(np.gradient(own.values.astype(np.float64)))) for own in plane)
        return _if_unusual(data, y * x, surfaces[0][0] if surfaces else None, "the projection", _SLACK_ON_MAPS)
    for lat, lon in surfaces:
        north, east = xr.broadcast(*(xr.DataArray(data.variables[name].to_base_variable()) for name in (lat, lon)))
        is_curvilinear = data[lat].ndim == 2 and not _is_regular(north.values, east.values)
        if min(north.shape) > 1 and (projections or is_curvilinear):
            spanned = xr.Variable(north.dims, _spanned_areas(north.values, east.values))
            data = _if_unusual(data, spanned, lat, "the places of the points", _SLACK_ON_MAPS)
    if projections and plane and not surfaces and (places := _unprojected(projections[0], *plane)):
        spanned = xr.Variable((*plane[1].dims, *plane[0].dims), _spanned_areas(*places))
        data = _if_unusual(data, spanned, None, "the projection", _SLACK_ON_MAPS)
    return _without_repeated_meridian(data)


def _without_repeated_meridian(data: xr.Dataset) -> xr.Dataset:
    """A grid that has both 0 and 360 counts that meridian once."""
    for dim in [str(dim) for dim in data.dims if dim in data.coords and is_longitude(str(dim), data[dim].attrs)]:
        degrees = data[dim].values
        if degrees.dtype.kind not in "iuf" or degrees.size < 3:
            continue
        once = xr.Variable(dim, np.abs(degrees - float(degrees[0])) < 360 - 1e-4)
        if once.values.all() or any(map(is_given, areas(data).values())):
            continue
        name, weights = next(((n, own) for n, own in areas(data).items() if dim in own.dims), (AREA, None))
        if weights is None:
            cosines = [cosine(own) for n, own in data.coords.variables.items() if is_latitude(str(n), own.attrs)]
            weights = cosines[0] if cosines else xr.Variable((), 1.0)
        data = data.assign_coords({name: _as_weights(weights * once, "a grid whose repeated meridian counts once")})
    return data


def _with_weights(data: xr.Dataset, weights: xr.Variable) -> xr.Dataset:
    """The first weights that a grid is given stand."""
    present = areas(data)
    if any(set(own.dims) <= set(weights.dims) for own in present.values()):
        return data
    names = [AREA, *(f"{AREA}_{number + 1}" for number in range(len(present)))]
    return data.assign_coords({next(name for name in names if name not in present): weights})


def _if_unusual(data: xr.Dataset, found: xr.Variable, lat: str | None, origin: str, slack: float) -> xr.Dataset:
    """With these areas, unless they are what a grid gets without any: cos(latitude), or 1 for a list of points."""
    if not np.nansum(found.values) > 0:
        return data
    weights = _as_weights(found, origin)
    is_list = lat is None or (data.variables[lat].ndim == 1 and data.variables[lat].dims != (lat,))
    usual = xr.Variable((), 1.0) if is_list else cosine(data.variables[lat])
    ours, theirs = weights.values, usual.set_dims(dict(weights.sizes)).values
    misplaced = np.abs(ours / ours.sum(dtype=np.float64) - theirs / theirs.sum()).sum() / 2
    return _with_weights(data, weights) if misplaced > slack else data


def cosine(latitude: xr.Variable) -> xr.Variable:
    """What a point of a plain grid of latitude and longitude counts. It is 0 where the latitude is missing."""
    return xr.Variable(latitude.dims, np.nan_to_num(np.cos(np.radians(latitude.values, dtype=np.float64))).clip(min=0))


def is_rotated(coord: xr.Variable) -> bool:
    """Whether a coordinate is a rotated grid's own latitude, which its cells' areas follow."""
    return bool(coord.attrs.get("standard_name") == "grid_latitude")


def _geographic_mappings(data: xr.Dataset) -> set[str]:
    """Those on which the widths of cells along the axes give their areas."""
    names = ("latitude_longitude", *_EQUAL_AREA)
    return {
        name
        for name, own in mappings(data).items()
        if not is_projection(own.attrs) or str(own.attrs.get("grid_mapping_name")).endswith(names)
    }


def _places(data: xr.Dataset, rows: str) -> Iterator[tuple[str, str]]:
    """Each latitude with its longitude. A staggered grid has several pairs."""
    coords = data.coords.variables
    static = {str(n): own for n, own in coords.items() if own.ndim and rows not in own.dims and own.dtype.kind in "iuf"}
    for lat in [name for name, own in static.items() if is_latitude(name, own.attrs)]:
        longitudes = [name for name, own in static.items() if is_longitude(name, own.attrs)]
        alike = [name for name in longitudes if set(static[name].dims) == set(static[lat].dims)]
        crossing = [name for name in longitudes if static[name].ndim == static[lat].ndim == 1]
        if alike or crossing:
            yield lat, (alike or crossing)[0]


def _plane(data: xr.Dataset, rows: str) -> tuple[xr.Variable, xr.Variable] | None:
    """The axes x and y of a projection."""
    found = {}
    for dim in [dim for dim in data.dims if dim in data.coords and dim != rows and data.sizes[dim] > 1]:
        if letter := plane_letter(str(dim), data[dim].attrs):
            found[letter] = data.variables[dim]
    return (found["x"], found["y"]) if len(found) == 2 else None


def plane_letter(name: str, attrs: Attrs) -> str | None:
    """`x` or `y` for the axis of a map or a rotated grid."""
    known = {
        "projection_x_coordinate": "x",
        "projection_y_coordinate": "y",
        "grid_longitude": "x",
        "grid_latitude": "y",
    }
    letter = known.get(str(attrs.get("standard_name")), str(attrs.get("axis", name)).lower())
    return letter if letter in ("x", "y") else None


def _unprojected(mapping: Attrs, x: xr.Variable, y: xr.Variable) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The latitude and longitude of each point of a map."""
    import pyproj

    crs = _crs(mapping)
    metres = linear_conversion(str(x.attrs.get("units", "m")), "m")
    if mapping.get("grid_mapping_name") == "geostationary" and metres is None:  # its axes are angles of view
        metres = float(mapping.get("perspective_point_height", np.nan)), 0.0
    if crs is None or not crs.is_projected or metres is None:
        warnings.warn("the grid's projection is not fully described, so all its cells count alike", stacklevel=1)
        return None
    scale = metres[0] / crs.axis_info[0].unit_conversion_factor if "units" in x.attrs else 1
    transformer = pyproj.Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)
    lon, lat = transformer.transform(*np.meshgrid(scale * x.values.astype(float), scale * y.values.astype(float)))
    return np.where(np.isfinite(lat), lat, np.nan), np.where(np.isfinite(lon), lon, np.nan)


def _is_regular(lat: NDArray[Any], lon: NDArray[Any]) -> bool:
    """Whether two planes of coordinates only repeat evenly spaced axes."""
    for north, east in ((lat, lon), (lat.T, lon.T)):
        if (north == north[:, :1]).all() and (east == east[:1]).all():
            steps = np.diff(north[:, 0]), np.diff(east[0]) % 360
            return all(np.allclose(own, own[:1], rtol=0.05) for own in steps)
    return False


def on_sphere(lat: NDArray[Any], lon: NDArray[Any]) -> NDArray[np.float64]:
    """Unit vectors, along a new last axis. Unlike degrees, they have no trouble at the poles or the date line."""
    north, east = np.radians(lat, dtype=np.float64), np.radians(lon, dtype=np.float64)
    return np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], axis=-1)


def _spanned_areas(lat: NDArray[Any], lon: NDArray[Any]) -> NDArray[np.float64]:
    """The parallelogram that one step along each axis spans at each point."""
    points = on_sphere(lat, lon)
    steps = [np.gradient(points, axis=axis, edge_order=2 if lat.shape[axis] > 2 else 1) for axis in (0, 1)]
    spanned = np.linalg.norm(np.cross(steps[0], steps[1]), axis=-1)
    if np.isnan(spanned).any() and not np.isnan(spanned).all():  # a point beside one that has no place
        spanned = np.where(np.isnan(spanned) & np.isfinite(lat), np.nanmedian(spanned), spanned)
    return np.asarray(spanned)


def _ring_areas(lat: NDArray[Any], lon: NDArray[Any]) -> NDArray[np.float64] | None:
    """The areas of a list of points that runs through a grid, one ring of latitude after another. None for any other.

    That is how GRIB and Anemoi hold a reduced Gaussian grid such as O96, and Anemoi a regular one too. A cell reaches
    half way to the next point of its ring, and half way to the next ring.
    """
    starts = np.flatnonzero(np.diff(lat, prepend=np.nan) != 0)
    if not _FEWEST_RINGS <= len(starts) <= len(lat) / 3:
        return None
    rings = lat[starts].astype(np.float64)
    steps = np.diff(rings)
    growth = steps[1:] / steps[:-1]
    if not ((growth > 1 / 1.6) & (growth < 1.6)).all():  # they turn back, or one is missing
        return None
    edges = np.concatenate([[rings[0] - steps[0] / 2], rings[:-1] + steps / 2, [rings[-1] + steps[-1] / 2]])
    for end in (0, -1):
        outwards = edges[end] - rings[end]
        if abs(rings[end] + 1.8 * outwards) >= 90:  # a Gaussian grid stops less than a step short of the pole
            edges[end] = np.copysign(90, outwards)
    heights = np.abs(np.diff(np.sin(np.radians(edges))))
    widths = np.array([_step_in_ring(ring) for ring in np.split(lon.astype(np.float64), starts[1:])])
    return np.repeat(heights * widths, np.diff(starts, append=len(lat))) if (widths > 0).all() else None


def _step_in_ring(longitudes: NDArray[np.float64]) -> float:
    """The degrees from one point to the next; 0 unless they are evenly spaced. A box across Greenwich has one jump."""
    steps = np.abs((np.diff(longitudes) + 180) % 360 - 180)
    if not steps.size:
        return 0.0
    is_usual = np.isclose(steps, np.quantile(steps, 0.5, method="lower"), rtol=0.05, atol=0)
    return float(steps[is_usual].mean()) if is_usual.any() and np.count_nonzero(~is_usual) <= 1 else 0.0


def _polygon_areas(lat: NDArray[Any], lon: NDArray[Any]) -> NDArray[np.float64]:
    """Of cells whose corners lie along the last axis, as a fan of spherical triangles. Spare corners may be missing."""
    corners = on_sphere(lat, lon)
    a, b, c = corners[..., :1, :], corners[..., 1:-1, :], corners[..., 2:, :]
    volume = (a * np.cross(b, c)).sum(axis=-1)
    angles = 2 * np.arctan2(volume, 1 + (a * b + b * c + c * a).sum(axis=-1))
    return np.asarray(np.abs(np.nansum(angles, axis=-1)))


def _edges(dim: str, label: xr.Variable, bounds: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    edges = bounds.astype(np.float64)
    if is_longitude(dim, label.attrs) and label.size > 1:  # a cell may run from 359 to 1
        edges -= 360 * np.round((edges - label.values[:, None]) / 360)
    return edges.min(axis=1), edges.max(axis=1)


def _is_off_centre(labels: NDArray[np.float64], low: NDArray[np.float64], high: NDArray[np.float64]) -> bool:
    """Whether the edges between cells lie well away from half way between their labels."""
    steps = np.diff(labels)
    between = np.where(steps > 0, high[:-1], low[:-1])
    return bool((np.abs(between - labels[:-1] - steps / 2) > 0.1 * np.abs(steps)).any())
