"""`Mesh`: where a model's points lie, and the cells that join them. It is saved in the spec."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline.arrays.schema import Schema
from pipeline.conventions import axes
from pipeline.errors import ConfigError, DataError
from pipeline.models.grid_task import Geometry
from pipeline.models.task import Spec

MESH = "mesh"
_CELL_ROLES = ("face_node_connectivity", "edge_node_connectivity", "volume_node_connectivity")  # UGRID's
_PLANAR_NAMES = ("projection_x_coordinate", "projection_y_coordinate")


@dataclass(frozen=True)
class Mesh:
    """The points are those of the task's grid, in the order in which it is flattened."""

    axes: dict[str, int]
    """The grid's axes, with their lengths. An unstructured one has a single axis."""
    periodic: list[str]
    """Those of them that wrap round."""
    names: list[str]
    """Of the coordinates."""
    coordinates: NDArray[np.float64]
    """`(point, coordinate)`, in the data's own units. On the sphere, latitude and longitude in degrees."""
    spherical: bool
    connectivity: NDArray[np.int64] | None
    """`(cell, corner)`: the nodes of each cell, counted from 0, with -1 after a cell's last. None without cells."""
    location: Literal["node", "cell"]
    """What the points are."""

    @classmethod
    def of(cls, spec: Spec) -> Mesh:
        return cls(**spec.extras[MESH])


def with_mesh(spec: Spec, schema: Schema) -> Spec:
    template = schema.template
    if Geometry.displacing(spec) == "crop":
        raise _refusal("crops lie elsewhere each time", "remove `crop`")
    others = {schema.axis, *axes.level_axes(template)}
    own_axes = spec.axes if set(spec.axes) <= set(template.dims) else template[spec.variables[0]].dims
    grid = [str(axis) for axis in spec.extras.get("grid", [axis for axis in own_axes if axis not in others])]
    grid = [axis for axis in grid if template.sizes[axis] > 1]
    if not grid:
        raise _refusal("the task names no axis of space", "list those axes in `spec.extras['grid']`")
    sizes = {axis: template.sizes[axis] for axis in grid}
    static = {str(name): own for name, own in template.variables.items() if schema.axis not in own.dims}
    if len(grid) > 1:  # an image's pixels need no coordinates to lie side by side
        static |= {axis: xr.Variable(axis, np.arange(size)) for axis, size in sizes.items() if axis not in static}
    cell_axis, cells = _cells(static)
    location: Literal["node", "cell"] = "cell" if grid == [cell_axis] else "node"
    names, spherical = _coordinate_names(static, grid)
    if not names and location == "cell" and cells is not None:
        names, spherical, points = _centres(static, cells, grid)
    elif names := names or [axis for axis in grid if _places_points(static.get(axis), len(grid))]:
        points = np.stack([static[name].to_base_variable().set_dims(sizes).values.ravel() for name in names], axis=1)
    if len(names) < len(grid):
        hint = "on fetch, keep its coordinates among the `variables`, and name them `lat` and `lon`, or `x` and `y`"
        raise _refusal(f"the points along {grid} have no coordinates", hint)
    for name in names:
        if "physical_units" in static[name].attrs:
            raise _refusal(f"'{name}' has been scaled", "list the `variables` of `normalize`, without it")
    if not np.isfinite(points).all():
        raise _refusal(f"some points have no {' or '.join(names)}", "`select` those that do, and leave `tokenize` out")
    if len(grid) > 1:
        cells = None
    if cells is not None and location == "node" and cells.max() >= len(points):
        message = f"the mesh's cells name the node {cells.max()}, and '{grid[0]}' has only {len(points)}"
        raise DataError(message, hint="select no part of the nodes; or give the table its `start_index` with `attrs`")
    periodic = [axis for axis in grid if schema.roles.get(axis) == "periodic"]
    mesh = Mesh(sizes, periodic, names, points.astype(np.float64), spherical, cells, location)
    return replace(spec, extras={**spec.extras, MESH: vars(mesh)})


def _places_points(labels: xr.Variable | None, rank: int) -> bool:
    """Along a single axis, whole numbers only number the points: those of stations, say, or of a mesh's nodes."""
    return labels is not None and labels.dtype.kind in ("iuf" if rank > 1 else "f")


def _cells(static: Mapping[str, xr.Variable]) -> tuple[str | None, NDArray[np.int64] | None]:
    """The axis along which the cells lie, and their nodes."""
    tables = [(n, own) for role in _CELL_ROLES for n, own in static.items() if own.attrs.get("cf_role") == role]
    if not tables:
        return None, None
    name, table = tables[0]
    key = f"{table.attrs['cf_role'].partition('_')[0]}_dimension"  # it is declared where the table is transposed
    declared = [own.attrs[key] for own in static.values() if own.attrs.get(key) in table.dims]
    axis = str([*declared, table.dims[0]][0])
    values = table.transpose(axis, ...).values.astype(np.float64)
    if "physical_units" in table.attrs or np.any(np.nan_to_num(values) % 1):
        raise _refusal(
            f"the nodes' numbers in '{name}' are not whole", "list the `variables` of `normalize`, without it"
        )
    start = int(table.attrs.get("start_index", 0))
    is_node = np.isfinite(values) & (values >= start) & (values != table.attrs.get("_FillValue", np.nan))
    return axis, np.where(is_node, values - start, -1).astype(np.int64)


def _coordinate_names(static: Mapping[str, xr.Variable], grid: Sequence[str]) -> tuple[list[str], bool]:
    """Of those that lie on the grid: latitude and longitude, or else x and y. Also whether they are the first."""
    on_grid = {
        n: own for n, own in static.items() if own.ndim and set(own.dims) <= set(grid) and own.dtype.kind in "iuf"
    }

    def first(fits: Callable[[str, Mapping[Any, Any]], bool]) -> list[str]:
        return [name for name, own in on_grid.items() if fits(name.removesuffix("s"), own.attrs)][:1]

    geographic = [*first(axes.is_latitude), *first(axes.is_longitude)]
    spanned = {axis for name in geographic for axis in on_grid[name].dims}
    if len(geographic) == 2 and spanned == set(grid):
        return geographic, True
    if len(geographic) == 2 and len(spanned) == 1:
        other = min(set(grid) - spanned)
        hint = f"if its steps are quantities, add `roles: {{{other}: level}}` on fetch"
        raise _refusal(f"the task's grid has the axis '{other}' beside its points", hint)
    if len(grid) > 1:
        return [], False
    planar = [name for kind in _PLANAR_NAMES for name, own in on_grid.items() if own.attrs.get("standard_name") == kind]
    listed = [name for own in static.values() for name in str(own.attrs.get("node_coordinates", "")).split()]
    for names in (planar, listed, ("x", "y", "z")):
        if found := [name for name in names if name in on_grid]:
            return found, False
    return [], False


def _centres(
    static: Mapping[str, xr.Variable], cells: NDArray[np.int64], grid: Sequence[str]
) -> tuple[list[str], bool, NDArray[np.float64]]:
    """The cells' coordinates, as the means of their nodes'."""
    node_axes = sorted({str(own.dims[0]) for own in static.values() if own.ndim == 1 and own.size > cells.max()})
    for axis in node_axes:
        names, spherical = _coordinate_names(static, [axis])
        if names and axis not in grid:
            corners = np.stack([static[name].values for name in names], axis=1).astype(np.float64)[cells]
            if spherical:  # a cell may lie across the meridian where longitudes start again
                corners[..., 1] = corners[:, :1, 1] + (corners[..., 1] - corners[:, :1, 1] + 180) % 360 - 180
            return names, spherical, corners.mean(axis=1, where=cells[..., None] >= 0)
    return [], False, np.zeros((0, 0))


def _refusal(reason: str, hint: str) -> ConfigError:
    return ConfigError(f"the model asks for the mesh, but {reason}", hint=hint, field="model")
