"""`rename`: new names for variables, coordinates and axes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import xarray as xr
from pydantic import Field

from pipeline import ConfigError, Context, Index, Role, Transform, View, Views, axes, extents, grids, suggest
from stages.coordinates import meshes
from stages.coordinates.indexes import classes_of, known_variables, with_known


class Rename(Transform):
    """Changes names and no values. Two names may be swapped."""

    cheap = True
    keeps_units = True

    names: Annotated[dict[str, str], Field(min_length=1), Role.UNORDERED]
    """New names by old: `{t2m: air, latitude: lat}`."""

    def input_labels(self, own: frozenset[Any]) -> list[Any]:
        before = {new: old for old, new in self.names.items()}
        return [(before.get(name, name), harm) for name, harm in own]

    def output_index(self, context: Context) -> Index:
        index = context.indexes["input"]
        axis = self.names.get(index.axis, index.axis)
        coords = {self.names.get(name, name): label.to_base_variable() for name, label in index.coords.items()}
        for label in coords.values():
            label.dims, label.attrs = (axis,), _attrs(label, self.names)
        known = {self.names.get(name, name): values for name, values in known_variables(index).items()}
        classes = {self.names.get(name, name): own for name, own in classes_of(index).items()}
        return with_known(replace(index, axis=axis, coords=coords), known, classes)

    def output_template(self, context: Context) -> xr.Dataset:
        template = context.templates["input"]
        present = {*map(str, template.variables), *map(str, template.dims)}
        for old, new in self.names.items():
            if old not in present and not (new in template.coords and template[new].attrs.get(axes.FORMER) == old):
                raise ConfigError(f"there is no '{old}'", hint=suggest(old, present, "names"), field=f"names.{old}")
            if sum(self.names.get(name, name) == new for name in present) > 1:
                raise ConfigError(
                    f"two things would be named '{new}'", hint="rename the other too", field=f"names.{old}"
                )
        return self.apply(template)

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        return self.apply(inputs["input"])  # Transform would look for the sample axis by its old name

    def view(self, name: str, inputs: Views, template: xr.Dataset, context: Context) -> View | None:
        given = context.templates["input"].variables
        view = inputs["input"](next(old for old in map(str, given) if self.names.get(old, old) == name))
        return View(view.reader, [self.names.get(str(dim), dim) for dim in view.dims])

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        return _renamed(data, self.names)

    def invert(self, data: xr.Dataset) -> xr.Dataset:
        unchanged = {
            new for old, new in self.names.items() if new in data.coords and data[new].attrs.get(axes.FORMER) == old
        }
        return _renamed(data, {new: old for old, new in self.names.items() if new not in unchanged})


def _attrs(own: xr.Variable, names: Mapping[str, str]) -> dict[str, Any]:
    """Some attributes name another variable, or an axis."""
    keys = ("grid_mapping", meshes.COUNTS, extents.EXTENT_OF, extents.CORNER_OF)
    pointers = [key for key in keys if isinstance(own.attrs.get(key), str)]
    return own.attrs | {key: names.get(own.attrs[key], own.attrs[key]) for key in pointers}


def _renamed(data: xr.Dataset, names: Mapping[str, str]) -> xr.Dataset:
    # The edges of an axis's cells are known by that axis's name.
    edges = {old + ending: new + ending for old, new in names.items() for ending in (grids.BELOW, grids.ABOVE)}
    names = {**edges, **names}

    def renamed(variables: Mapping[Any, xr.Variable]) -> dict[str, xr.Variable]:
        found = {}
        for name, variable in variables.items():
            dims = [names.get(dim, dim) for dim in map(str, variable.dims)]
            found[names.get(name, name)] = xr.Variable(dims, variable.data, _attrs(variable, names))
        return found

    coords = {name: variable for name, variable in data.variables.items() if name in data.coords}
    return xr.Dataset(renamed(data.data_vars.variables), renamed(coords), data.attrs)
