"""What one file's metadata says of its numbers, written into its template, where every later stage finds it.

A file that has none of these traits gets the template, and so the key, that it would have without this module.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from pipeline import axes, grids, quantities, times
from stages.coordinates import meshes
from stages.fetch.dates import Periods
from stages.fetch.decoded import DecodedFile

_ELEMENTS = ("node", "edge", "face", "volume")


def with_kinds(template: xr.Dataset, decoded: DecodedFile, declared: Mapping[str, quantities.Kind]) -> xr.Dataset:
    """Mark the variables that are no measurements, and the measurements that would look like codes once decoded."""
    placed = {str(dim) for dim in template.dims if _is_time_or_place(str(dim), decoded)}
    for name, variable in template.data_vars.variables.items():
        info = decoded.info(str(name))
        kind = (
            declared.get(str(name)) or info.attrs.get(quantities.KIND) or quantities.recognise(info.attrs, info.dtype)
        )
        is_averaged = bool(placed & set(variable.dims))  # by `resample` or `regrid`
        if variable.dtype == bool and is_averaged and name not in declared:
            kind = "class"
        is_never_scaled = variable.dtype == bool or (variable.dtype.kind in "iu" and variable.ndim == 1)
        if kind == "measurement":
            is_marked = quantities.kind_of(variable.attrs) != kind
        else:
            is_marked = is_averaged or not (is_never_scaled or quantities.CLASSES in variable.attrs)
        if is_marked:
            variable.attrs[quantities.KIND] = kind
    return template


def _is_time_or_place(dim: str, decoded: DecodedFile) -> bool:
    if dim not in decoded.coords:
        return False
    info = decoded.info(dim)
    is_geographic = axes.is_latitude(dim, info.attrs) or axes.is_longitude(dim, info.attrs)
    return is_geographic or info.dtype.kind == "M" or times.is_cf_time(info.attrs) or "units" in info.attrs


def periods_of(decoded: DecodedFile, ticks: Any) -> Periods | None:
    """What the bounds of `time` say, if it has any."""
    bounds = decoded.bounds_of(axes.TIME)
    if bounds is None or decoded.info(bounds).shape != (len(ticks), 2) or not len(ticks):
        return None
    own, parents = decoded.info(bounds).attrs, decoded.info(axes.TIME).attrs
    attrs = {**parents, **({"units": own["units"]} if times.is_cf_time(own) and not decoded.is_redated else {})}
    values = decoded.read_plain(bounds)
    return Periods.of(ticks, values, attrs) if values.dtype.kind == "M" or times.is_cf_time(attrs) else None


def covering(template: xr.Dataset) -> list[str]:
    """The variables that stand for whole periods, where time has bounds: all but those that are said to be instants."""
    timed = {str(name): own for name, own in template.data_vars.variables.items() if axes.TIME in own.dims}
    return [name for name, own in timed.items() if quantities.time_method(own.attrs) != "point"]


def with_mapping(template: xr.Dataset, decoded: DecodedFile) -> xr.Dataset:
    """With the map projection as a coordinate. One that nothing points at counts where the grid has an x and a y."""
    projections = {
        n for n in decoded.names if grids.is_projection(decoded.info(n).attrs) and n not in template.data_vars
    }
    if not projections:
        return template
    listed = {name for name, coord in template.coords.items() if not coord.ndim}  # as rioxarray writes it
    for name in map(str, template.data_vars):
        named = str(decoded.info(name).attrs.get("grid_mapping", "")).replace(":", " ").split()
        letters = {grids.plane_letter(str(dim), template[dim].attrs) for dim in template[name].dims}
        if not named and len(projections) == 1 and letters >= {"x", "y"}:
            named = list(projections)
        mapping = next((word for word in named if word in projections), None)
        if mapping and mapping not in listed:
            template = template.assign_coords({mapping: ((), np.int32(0), decoded.attrs(mapping))})
            template.variables[name].attrs["grid_mapping"] = mapping
    return template


def with_areas(template: xr.Dataset, decoded: DecodedFile, axis: str) -> xr.Dataset:
    """With the areas that its `cell_measures` or its bounds give."""
    named = {grids.measure_named(variable.attrs) or "" for variable in template.variables.values()}
    measures = {
        name: xr.Variable(decoded.info(name).dims, decoded.read_whole(name, Counter()))
        for name in named & set(decoded.names) - set(template.variables)
        if axis not in decoded.info(name).dims
    }
    template = grids.with_measures(template, axis, measures) if named & set(decoded.names) else template
    if grids.areas(template):
        return template
    bounds = {}
    for name, coord in template.coords.variables.items():
        tests = (axes.is_latitude, axes.is_longitude, grids.plane_letter)
        is_place = any(test(str(name), coord.attrs) for test in tests) and coord.dtype.kind in "iuf"
        own = decoded.bounds_of(str(name)) if is_place and name in decoded.names and axis not in coord.dims else None
        if own and coord.ndim and decoded.info(own).dims[:-1] == coord.dims:
            scale, offset = decoded.conversion(str(name))
            bounds[str(name)] = xr.Variable(decoded.info(own).dims, decoded.read_plain(own) * scale + offset)
    return grids.with_bounds(template, axis, bounds) if bounds else template


def with_mesh(template: xr.Dataset, decoded: DecodedFile, axis: str) -> xr.Dataset:
    """With the topology, the connectivity and the nodes' places of each UGRID mesh that its variables lie on."""
    roles = {name: str(decoded.info(name).attrs.get("cf_role", "")) for name in decoded.names}
    topologies = [name for name, role in roles.items() if role == "mesh_topology"]
    loose = {role: name for name, role in roles.items() if role.endswith("_connectivity")}
    for topology in topologies or ([""] if loose else []):
        described = decoded.attrs(topology) if topology else loose
        tables = {role: n for role, n in described.items() if role.endswith("_connectivity") and n in decoded.names}
        places = {e: [n for n in str(described.get(f"{e}_coordinates", "")).split() if n in roles] for e in _ELEMENTS}
        dims = _mesh_axes(described, tables, places, decoded)
        if axis in dims.values() or (topology and not set(dims.values()) & set(template.dims)):
            continue
        parts = {topology: xr.Variable((), np.int32(0), described)} if topology else {}
        for name in [name for names in places.values() for name in names if name not in template.variables]:
            parts[name] = xr.Variable(decoded.info(name).dims, decoded.read_coordinate(name)[0], decoded.attrs(name))
        for role, name in tables.items():
            element, counted = role.split("_")[:2]
            numbers, attrs = decoded.read_plain(name), decoded.attrs(name)
            numbers = np.where(numbers >= int(attrs.get("start_index", 0)), numbers, meshes.NONE).astype(np.int64)
            attrs |= {"cf_role": role, meshes.COUNTS: dims.get(counted, "")}
            table = xr.Variable(decoded.info(name).dims, numbers, attrs)
            parts[name] = table.transpose(dims.get(element, table.dims[0]), ..., missing_dims="ignore")
        template = template.drop_vars(list(parts), errors="ignore").assign_coords(parts)
    return template


def _mesh_axes(
    described: Mapping[str, Any], tables: Mapping[str, str], places: Mapping[str, list[str]], decoded: DecodedFile
) -> dict[str, str]:
    """The axis that counts each kind of element."""
    found = {}
    for element in _ELEMENTS:
        arrays = [*places[element], *(name for role, name in tables.items() if role.startswith(element))]
        candidates = [described.get(f"{element}_dimension"), *(dim for n in arrays for dim in decoded.info(n).dims[:1])]
        candidates += [dim for dim in decoded.dims if element in dim.lower()]
        if dim := next(filter(None, candidates), None):
            found[element] = str(dim)
    return found


def fixed_grid(decoded: DecodedFile, name: str, axis: str) -> xr.Variable | None:
    """A latitude or longitude that the file repeats at every time, as WRF does, without that axis."""
    info, attrs = decoded.info(name), decoded.attrs(name)
    if axis != axes.TIME or info.dims[:1] != (axis,) or len(info.dims) < 2 or not all(info.shape):
        return None
    # One step says nothing of a satellite's swath, but a model's grid is taken to stay until another file differs.
    is_told = info.shape[0] > 1 or (axis in decoded.names and axes.FORMER in decoded.info(axis).attrs)
    if not is_told or not (axes.is_latitude(name, attrs) or axes.is_longitude(name, attrs)):
        return None
    steps = sorted({0, info.shape[0] // 2, info.shape[0] - 1})
    first, *others = (decoded.read(name, (slice(step, step + 1), *info.whole[1:]))[0] for step in steps)
    is_fixed = all(np.array_equal(first, other, equal_nan=True) for other in others)
    return xr.Variable(info.dims[1:], first, attrs) if is_fixed else None


def corrections(template: xr.Dataset, decoded: DecodedFile) -> list[str]:
    """Traits that change values but leave no mark on the template. They enter the key, so their words are fixed."""
    found = list(decoded.contents.corrections)
    for name in [str(name) for name in template.data_vars if name in decoded.names]:
        info, packing = decoded.info(name), decoded.packing(name)
        if info.dtype.kind == "u" and packing.stored.kind == "i":
            found.append(f"'{name}' holds signed numbers in an unsigned type")
        limits = [np.asarray(info.attrs[key]) for key in ("valid_range", "valid_min", "valid_max") if key in info.attrs]
        is_in_floats = info.dtype.kind in "iu" and any(limit.dtype.kind in "fUS" for limit in limits)
        if is_in_floats and packing.valid and not packing.valid_is_physical:
            found.append(f"the valid range of '{name}' counts stored numbers, though it is written in floats")
        if decoded.is_shift_spared(name):
            found.append(f"'{name}' is a difference, so its unit changes without an offset")
    bands = [dim for dim in map(str, template.dims) if dim.lower() in ("band", "bands")]
    return found + [f"'{dim}' is an axis of levels" for dim in bands if "axis" not in template[dim].attrs]
