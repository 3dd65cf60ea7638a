"""The frames of a dataset, one by one: as they are stored, or as the configurations that a frozen model takes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import ConfigError, DataError
from stages.atoms.table import ATOM, NUMBER, PARAMETERS, PBC, SET, SYSTEM

INPUTS = ("coord", "type", "box", "periodic", PBC, *PARAMETERS)
"""The variables that configurations are made from."""

Geometry = tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None, Any]
"""One frame's positions, types, cell, and whether that repeats. It includes the padding."""


@dataclass(frozen=True)
class Configuration:
    """Some atoms. Positions are in Å."""

    coord: NDArray[Any]
    elements: Sequence[str]
    box: NDArray[Any] | None
    periodic: Any = True
    """One flag, or one for each of the box's vectors."""
    parameters: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """`fparam` and `aparam`."""


def type_map(data: xr.Dataset) -> list[str]:
    """The elements, in the order of their numbers. Data that does not describe atoms is refused."""
    if "coord" not in data or "type" not in data or "classes" not in data["type"].attrs or ATOM not in data.dims:
        raise ConfigError(
            "the data holds no atoms: that takes `coord`, and `type` with the elements in its attribute `classes`",
            hint="fetch it with `format: deepmd` or `format: extxyz`, and keep both among its `variables`",
            field="input",
        )
    # Where both were left out of `variables`, a crystal would pass for a molecule.
    if "box" not in data and (data["periodic"].values.any() if "periodic" in data else SET in data.coords):
        message = "the data has no `box`, and nothing says that its frames are not periodic"
        raise ConfigError(message, hint="keep `box` and `periodic` among the `variables`", field="input")
    return [str(name) for name in data["type"].attrs["classes"]]


def by_frame(data: xr.Dataset, axis: str, name: str) -> NDArray[Any]:
    """A variable's values for each frame. One that all frames share is repeated."""
    variable = data.variables[name]
    if axis not in variable.dims:
        variable = variable.set_dims({axis: data.sizes[axis], **variable.sizes})
    return variable.values


def geometries(data: xr.Dataset, axis: str) -> list[Geometry]:
    count = data.sizes[axis]
    boxes = by_frame(data, axis, "box") if "box" in data else [None] * count
    flag = PBC if PBC in data else "periodic"
    periodic = by_frame(data, axis, flag) if flag in data else [True] * count
    return list(zip(by_frame(data, axis, "coord"), by_frame(data, axis, "type"), boxes, periodic, strict=True))


def repeats(box: NDArray[Any] | None, periodic: Any) -> bool:
    """Whether a frame is periodic along any vector."""
    return box is not None and bool(np.any(periodic)) and not np.isnan(box).all()


def configurations(data: xr.Dataset, axis: str) -> Iterator[Configuration]:
    """Each frame without its padding. One that does not repeat has no box."""
    names = type_map(data)
    stored = {name: by_frame(data, axis, name) for name in PARAMETERS if name in data}
    for row, (coord, types, box, periodic) in enumerate(geometries(data, axis)):
        real = types >= 0
        elements = [names[kind] for kind in types[real]]
        parameters = {name: values[row][real] if name == "aparam" else values[row] for name, values in stored.items()}
        yield Configuration(coord[real], elements, box if repeats(box, periodic) else None, periodic, parameters)


@contextlib.contextmanager
def naming(data: xr.Dataset, row: int) -> Iterator[None]:
    """Put a frame's number and system before any complaint about it."""
    try:
        yield
    except DataError as error:
        if SYSTEM in data.coords and NUMBER in data.coords:
            error.message = f"in frame {data[NUMBER].values[row]} of {data[SYSTEM].values[row]}, {error.message}"
        raise
