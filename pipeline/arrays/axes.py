"""The conventions by which axes are recognised."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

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
    found = set()
    for dim in map(str, data.dims):
        attrs = data.variables[dim].attrs if dim in data.variables else {}
        if dim.lower() in _LEVEL_NAMES or attrs.get("axis") == "Z" or "positive" in attrs:
            found.add(dim)
    return found
