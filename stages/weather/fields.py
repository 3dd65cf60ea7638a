"""The fields of a masked-token sample: what a catalog says of each, and how each lies in the data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import xarray as xr
from pydantic import Field, FiniteFloat, PositiveFloat, PositiveInt

from pipeline import ConfigError, Schema, Spec, axes, suggest
from stages.arguments.options import Options
from stages.tensors.channels import layout_of
from stages.tokenize import TOKEN

INFO_WIDTH = 16
"""How much of a token's embedding is for its info: its date, level and place."""


class Crop(Options):
    """Grid points. An axis that is left out is whole."""

    lat: PositiveInt | None = None
    lon: PositiveInt | None = None


class Size(Crop):
    """Steps and grid points in a token."""

    time: PositiveInt | None = None


class FieldOptions(Options):
    role: Literal["target", "input", "prescribed"] | None = None
    """A `target` is masked and predicted, an `input` only masked, and a `prescribed` field always shown.
    By default a field is a target, or prescribed if it is static."""
    token: Size = Size()
    """What differs from the task's token size."""
    levels: Annotated[tuple[FiniteFloat, ...], Field(min_length=1)] | None = None
    """By default all."""
    weight: PositiveFloat = 1.0
    """Its share in the loss."""


@dataclass(frozen=True)
class Grid:
    lat: str
    lon: str
    shape: list[int]
    wraps: bool
    """Whether longitude closes the circle."""
    resolution: float
    """In degrees."""


@dataclass(frozen=True)
class FieldLayout:
    """How one field lies in the data. `spec.extras["fields"]` has these as dicts."""

    sizes: dict[str, int]
    """The axes of one step of time, in the data's order."""
    places: list[int]
    """Where the chosen levels lie among all."""
    levels: list[float]
    """Their labels; 0 is the surface."""
    token: list[int]
    """Steps, latitudes and longitudes in a token."""
    counts: list[int]
    """Tokens in a sample, likewise, on each level."""
    static: bool
    role: str


def layouts(spec: Spec) -> dict[str, FieldLayout]:
    return {name: FieldLayout(**spec.extras["fields"][name]) for name in spec.variables}


def grid_axes(template: xr.Dataset) -> tuple[str, str]:
    """The names of latitude and longitude."""

    def find(word: str, fits: Callable[[str, Mapping[Any, Any]], bool]) -> str:
        for dim in map(str, template.dims):
            if dim in template.coords and fits(dim, template[dim].attrs):
                return dim
        if any(str(dim).endswith(TOKEN) for dim in template.dims):
            hint = "take the input from before `tokenize`, and give the task a `token` size"
            raise ConfigError("masked_tokens cuts its own tokens", hint=hint, field="input")
        hint = f"it needs a regular grid with the coordinates `lat` and `lon`; the axes are {list(template.dims)}"
        raise ConfigError(f"masked_tokens finds no axis of {word}", hint=hint, field="input")

    return find("latitude", axes.is_latitude), find("longitude", axes.is_longitude)


def find_grid(template: xr.Dataset) -> Grid:
    lat, lon = grid_axes(template)
    north, east = (template[dim].values.astype(np.float64) for dim in (lat, lon))
    steps = np.abs(np.diff(north if len(north) > 1 else np.unwrap(east, period=360)))
    resolution = round(float(np.median(steps)), 4) if steps.size else 0.0
    return Grid(lat, lon, [len(north), len(east)], axes.closes_circle(east), resolution)


def find_layout(schema: Schema, name: str, options: FieldOptions, token: list[int], extent: list[int]) -> FieldLayout:
    """`extent` is a sample's steps, latitudes and longitudes."""
    template, field = schema.template, f"task.fields.{name}"
    array, grid = template[name], grid_axes(template)
    sizes = layout_of(array, {schema.axis, axes.TIME})
    if not set(grid) <= set(sizes):
        raise ConfigError(f"'{name}' does not lie on {grid[0]} and {grid[1]}", hint="leave it out", field=field)
    vertical = [dim for dim in sizes if dim in axes.level_axes(template) and dim not in grid]
    vertical = sorted(vertical, key=sizes.__getitem__)[-1:]
    if strays := [dim for dim, size in sizes.items() if size > 1 and dim not in (*grid, *vertical)]:
        raise ConfigError(
            f"'{name}' has the axis '{strays[0]}' besides time, one axis of levels, latitude and longitude",
            hint=f"select one step of it, or make each a row with `along: {strays[0]}` on fetch",
            field=field,
        )
    found = array[vertical[0]].values if vertical else np.zeros(1)
    labels = list(map(float, found if found.dtype.kind in "iuf" else range(len(found))))
    places = list(range(len(labels)))
    if options.levels:
        places = [_place(name, level, labels, f"{field}.levels") for level in dict.fromkeys(options.levels)]
    static, moves = axes.TIME not in array.dims, {schema.axis, axes.TIME} <= set(array.dims)
    usual_role = "target" if moves else "input"
    role = options.role or ("prescribed" if static else usual_role)
    if (static and role != "prescribed") or (role == "target" and not moves):
        message = f"'{name}' does not vary along {axes.TIME if static else schema.axis}, so it cannot be the {role}"
        raise ConfigError(message, hint="remove `role`", field=f"{field}.role")
    token = [1, *token[1:]] if static else token
    counts = [1 if static else extent[0] // token[0], extent[1] // token[1], extent[2] // token[2]]
    return FieldLayout(sizes, places, [labels[i] for i in places], token, counts, static, role)


def _place(name: str, level: float, labels: list[float], field: str) -> int:
    found = np.flatnonzero(np.isclose(labels, level, rtol=1e-6, atol=0))
    if not found.size:
        hint = suggest(f"{level:g}", [f"{label:g}" for label in labels], "levels")
        raise ConfigError(f"'{name}' has no level {level:g}", hint=hint, field=field)
    return int(found[0])
