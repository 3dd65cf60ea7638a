"""What an axis means. It is guessed from its name and its coordinate, unless that coordinate declares a role.

A declared role is an attribute of the coordinate, so it travels with the data through every stage and into its store.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from pipeline.conventions import times
from pipeline.errors import ConfigError, suggest

if TYPE_CHECKING:
    import xarray as xr

AxisRole = Literal["window", "level", "periodic", "spatial"]
"""Windows run along it; its steps are different quantities; it is space that wraps round; it is other space."""
Attrs = Mapping[Any, Any]

ROLE = "axis_role"
PERIOD = "axis_period"
"""The length of a periodic axis, in its labels. A part of the axis no longer spans it, and so no longer wraps."""
TIME = "time"
FORMER = "axis_in_file"
"""The name that `time` has in its source, where its dates were found beside the axis."""
TRAJECTORY = "trajectory"
SPLIT = "split"
"""The coordinate that holds each row's split; a row in no split has the empty string."""
FLOAT64 = "keep_float64"
"""The attribute that declares a variable float64, so that neither stages nor the loader narrow it."""

_LEVEL_NAMES = {
    "altitude",
    "band",
    "bands",
    "channel",
    "depth",
    "height",
    "isobaricinhpa",
    "lev",
    "level",
    "levels",
    "model_level",
    "plev",
    "pressure",
    "pressure_level",
}
_INDEPENDENT = {"case", "member", "number", "realization", "run", "sample", "simulation", TRAJECTORY}
_TIME_LIKE = {"frame", "frames", "lead", "lead_time", "step", "steps", "times", "timestep", "valid_time"}


def sample_axis(variable_dims: Iterable[Sequence[Hashable]], along: str | None = None) -> str:
    """`along`; else `sample` or `trajectory`; else `time`; else the first axis of the widest variable."""
    layouts = sorted(variable_dims, key=len, reverse=True)
    axes = [str(dim) for dims in layouts for dim in dims]
    if not axes:
        raise ConfigError("the data has no variable with an axis")
    if along is not None and along not in axes:
        raise ConfigError(f"there is no axis '{along}'", hint=suggest(along, set(axes), "axes"), field="along")
    return along or next((name for name in ("sample", TRAJECTORY, TIME) if name in axes), axes[0])


def roles(data: xr.Dataset, rows: str) -> dict[str, AxisRole]:
    """The role of each axis. The sample axis, `rows`, has one only if windows run along it."""
    described, levels = attrs_by_axis(data), level_axes(data)
    found: dict[str, AxisRole] = {}
    for dim in sorted(described.keys() - {rows}):
        wraps = dim in data.variables and is_periodic(dim, described[dim], data.variables[dim].values)
        found[dim] = "level" if dim in levels else "periodic" if wraps else "spatial"
    window = window_axis(described, rows)
    labels = {str(name): label.attrs for name, label in data.coords.variables.items() if label.dims == (rows,)}
    if window == rows and time_label(rows, labels) is None and has_independent_rows(rows, described):
        return found
    return {**found, window: "window"}


def declare(coordinate: xr.Variable, role: AxisRole) -> xr.Variable:
    """An axis's coordinate, with its role written on it."""
    declared = coordinate.copy()
    declared.attrs[ROLE] = role
    if role == "periodic":
        labels = coordinate.values
        steps = np.diff(labels.astype(np.float64)) if labels.dtype.kind in "iuf" else np.zeros(0)
        if not steps.size or not np.allclose(steps, steps[0], rtol=0.01):
            message = f"'{coordinate.dims[0]}' cannot be periodic, because its labels are not evenly spaced numbers"
            raise ConfigError(message, hint="make it `spatial`", field="roles")
        declared.attrs[PERIOD] = abs(float(steps.mean())) * len(labels)
    return declared


def window_axis(described: Mapping[str, Attrs], rows: str) -> str:
    """The axis that windows run along, given each one's attributes: the declared one, else `time`, `t` or `rows`."""
    declared = [dim for dim in sorted(described) if _declared(described[dim]) == "window"]
    guessed = [dim for dim in (TIME, "t") if dim in described and not _declared(described[dim])]
    return [*declared, *guessed, rows][0]


def time_axis(described: Mapping[str, Attrs]) -> str:
    """The axis that is no part of a model's grid: the declared window axis, else `time`. A mere `t` may well be."""
    return next((dim for dim, attrs in described.items() if _declared(attrs) == "window"), TIME)


def time_label(axis: str, along: Mapping[str, Attrs]) -> str | None:
    """Which of the coordinates along an axis holds its times, if any does."""
    dated = [name for name, attrs in along.items() if times.is_cf_time(attrs)]
    own = [axis] if axis in dated or _declared(along.get(axis, {})) == "window" else []
    return next((name for name in (TIME, *own, "valid_time", *dated, "t") if name in along), None)


def has_independent_rows(axis: str, others: Iterable[str]) -> bool:
    """Whether rows without times are runs or images, by their axis's name or because time lies elsewhere."""
    time_elsewhere = axis not in (TIME, "t") and any(dim.lower() in _TIME_LIKE for dim in others if dim != axis)
    return axis.lower() in _INDEPENDENT or time_elsewhere


def level_axes(data: xr.Dataset) -> set[str]:
    """Axes whose steps are different quantities (levels, channels), and so keep separate statistics."""
    described = attrs_by_axis(data)
    # Beside a width, and with nothing to describe them, these are the sides of an image or a volume.
    sides = {"height", "depth"} if any(dim.lower().startswith("width") for dim in described) else set()
    return {dim for dim, attrs in described.items() if is_level(dim, attrs) and (attrs or dim.lower() not in sides)}


def is_level(name: str, attrs: Attrs) -> bool:
    if role := _declared(attrs):
        return role == "level"
    return name.lower() in _LEVEL_NAMES or attrs.get("axis") == "Z" or "positive" in attrs


def is_periodic(name: str, attrs: Attrs, labels: NDArray[Any]) -> bool:
    """Whether an axis's first step follows its last, as on a longitude that runs round the globe."""
    role = _declared(attrs)
    if role == "periodic" and PERIOD not in attrs:
        return True
    may_wrap = role == "periodic" if role else is_longitude(name, attrs)
    return may_wrap and labels.size > 1 and labels.dtype.kind in "iuf" and closes_circle(labels, attrs.get(PERIOD, 360))


def is_latitude(name: str, attrs: Attrs) -> bool:
    return _is_geographic(name, attrs, "latitude", "north")


def is_longitude(name: str, attrs: Attrs) -> bool:
    return _is_geographic(name, attrs, "longitude", "east")


def closes_circle(longitudes: NDArray[Any], period: float = 360) -> bool:
    """Whether they run all the way round, in even steps."""
    steps = np.diff(longitudes.astype(np.float64), append=longitudes[0])
    shortest_way = np.abs((steps + period / 2) % period - period / 2)
    return bool(np.allclose(shortest_way, period / len(longitudes), rtol=0.01))


def rounding(labels: NDArray[Any]) -> float:
    """How far another source's labels may lie from an axis's, and still be the same but rounded.

    It is well within a step: the metres of a projection are large numbers, and lie close together.
    """
    distinct = np.unique(labels[np.isfinite(labels)].astype(np.float64))
    return float(min(1e-5 * np.abs(distinct).max(initial=0), np.diff(distinct).min(initial=np.inf) / 10))


def attrs_by_axis(data: xr.Dataset) -> dict[str, Attrs]:
    return {str(dim): data.variables[dim].attrs if dim in data.variables else {} for dim in data.dims}


def _declared(attrs: Attrs) -> str | None:
    role: str | None = attrs.get(ROLE)
    if role is not None and role not in get_args(AxisRole):
        raise ConfigError(f"an axis cannot have the `{ROLE}` '{role}'", hint=suggest(role, get_args(AxisRole), "roles"))
    return role


def _is_geographic(name: str, attrs: Attrs, word: str, direction: str) -> bool:
    unit = str(attrs.get("units", "")).lower().replace("_", "").replace("degrees", "degree")
    named = name.lower() in (word, word[:3]) or attrs.get("standard_name") == word
    return named or unit in (f"degree{direction}", f"degree{direction[0]}")
