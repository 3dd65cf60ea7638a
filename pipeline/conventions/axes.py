"""The conventions by which axes are recognised."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import ConfigError, suggest

if TYPE_CHECKING:
    import xarray as xr

TIME = "time"
SPLIT = "split"
"""The coordinate that holds each row's split; a row in no split has the empty string."""
FLOAT64 = "keep_float64"
"""The attribute that declares a variable float64, so that neither stages nor the loader narrow it."""

_LEVEL_NAMES = {
    "altitude",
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


def sample_axis(variable_dims: Iterable[Sequence[Hashable]], along: str | None = None) -> str:
    """`along`; else `sample` or `trajectory`; else `time`; else the first axis of the widest variable."""
    layouts = sorted(variable_dims, key=len, reverse=True)
    axes = [str(dim) for dims in layouts for dim in dims]
    if not axes:
        raise ConfigError("the data has no variable with an axis")
    if along is not None and along not in axes:
        raise ConfigError(f"there is no axis '{along}'", hint=suggest(along, set(axes), "axes"), field="along")
    return along or next((name for name in ("sample", "trajectory", TIME) if name in axes), axes[0])


def level_axes(data: xr.Dataset) -> set[str]:
    """Axes whose steps are different quantities (levels, channels), and so keep separate statistics."""
    attrs = {str(dim): data.variables[dim].attrs if dim in data.variables else {} for dim in data.dims}
    # Beside a width, and with nothing to describe them, these are the sides of an image or a volume.
    sides = {"height", "depth"} if any(dim.lower().startswith("width") for dim in attrs) else set()
    return {dim for dim, own in attrs.items() if is_level(dim, own) and (own or dim.lower() not in sides)}


def is_level(name: str, attrs: Mapping[Any, Any]) -> bool:
    return name.lower() in _LEVEL_NAMES or attrs.get("axis") == "Z" or "positive" in attrs


def is_latitude(name: str, attrs: Mapping[Any, Any]) -> bool:
    return _is_geographic(name, attrs, "latitude", "north")


def is_longitude(name: str, attrs: Mapping[Any, Any]) -> bool:
    return _is_geographic(name, attrs, "longitude", "east")


def closes_circle(longitudes: NDArray[Any]) -> bool:
    """Whether they run round the globe in even steps."""
    steps = np.abs((np.diff(longitudes.astype(np.float64), append=longitudes[0]) + 180) % 360 - 180)
    return bool(np.allclose(steps, 360 / len(longitudes), rtol=0.01))


def _is_geographic(name: str, attrs: Mapping[Any, Any], word: str, direction: str) -> bool:
    unit = str(attrs.get("units", "")).lower().replace("_", "").replace("degrees", "degree")
    named = name.lower() in (word, word[:3]) or attrs.get("standard_name") == word
    return named or unit in (f"degree{direction}", f"degree{direction[0]}")
