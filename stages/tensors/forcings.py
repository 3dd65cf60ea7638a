"""What drives the weather and is known for any time: the time of day, the season and the sun.

They are computed for each batch, so nothing is stored, and they reach beyond the data's end.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from pipeline import ConfigError, Schema, axes, devices, times

if TYPE_CHECKING:
    from torch import Tensor

Forcing = Literal["time_of_day", "season", "sun"]
"""The sine and cosine of local mean solar time; those of the year's progress; the sun's height, 0 at night."""

_DAY = 86400
# The mean year keeps to the sun, where the day of the year slips by up to a day between leap years.
_YEAR_DAYS = {"noleap": 365.0, "all_leap": 366.0, "360_day": 360.0, "julian": 365.25}
_GREGORIAN_DAYS = 365.2425
# Spencer's Fourier series, in radians: a constant, then the cosine and the sine of each harmonic of the year.
_DECLINATION = (0.006918, -0.399912, 0.070257, -0.006758, 0.000907, -0.002697, 0.00148)
_EQUATION_OF_TIME = (0.0000075, 0.001868, -0.032077, -0.014615, -0.040849)


def count(names: Sequence[Forcing]) -> int:
    """The channels that some forcings make."""
    return sum(1 if name == "sun" else 2 for name in names)


def has_dates(schema: Schema) -> bool:
    labels = _times(schema)
    return labels is not None and labels.ndim == 1 and times.is_time(labels.values)


def calendar_of(schema: Schema, field: str) -> str:
    """The calendar of the data's dates. `field` is what needs them."""
    if not has_dates(schema):
        hint = "give `time` units such as 'hours since 2000-01-01', with `attrs` on fetch"
        raise ConfigError("the data has no axis `time` of dates", hint=hint, field=field)
    return times.to_ticks(_times(schema).values[:1])[1]


def _times(schema: Schema) -> Any:
    return schema.index.coords.get(axes.TIME, schema.template.variables.get(axes.TIME))


def describe(names: Sequence[Forcing], schema: Schema, grid: Sequence[str]) -> dict[str, Any]:
    """What `on_grid` needs to know of a whole grid, which may be tokenized, as plain data for a spec."""
    template = schema.template

    def degrees(word: str, fits: Callable[[str, Mapping[Any, Any]], bool], needed: bool) -> NDArray[np.float32]:
        for name, coord in template.coords.items():
            if fits(str(name), coord.attrs) and set(coord.dims) <= set(grid):
                return np.asarray(np.nan_to_num(coord.variable.to_base_variable().set_dims(grid).values), np.float32)
        if needed:
            hint = f"name that coordinate `{word[:3]}`, or keep only `season`"
            raise ConfigError(f"the forcings need a {word}, and the grid has none", hint=hint, field="task.forcings")
        return np.zeros([1] * len(grid), np.float32)

    return {
        "names": list(names),
        "calendar": calendar_of(schema, "task.forcings"),
        "shape": [template.sizes[dim] for dim in grid],
        "lat": degrees("latitude", axes.is_latitude, "sun" in names),
        "lon": degrees("longitude", axes.is_longitude, bool({"sun", "time_of_day"} & set(names))),
    }


def on_grid(described: Mapping[str, Any], seconds: Tensor) -> Tensor:
    """From times `(batch, frames)`, as the loader gives them, to `(batch, frames, channel, *grid)`."""
    lat, lon = (devices.send(described[name], seconds.device) for name in ("lat", "lon"))
    when = seconds.reshape(*seconds.shape, *[1] * lat.ndim)
    found = compute(described["names"], described["calendar"], when, lat, lon)
    return found.movedim(0, seconds.ndim).expand(*seconds.shape, -1, *described["shape"])


def compute(names: Sequence[Forcing], calendar: str, seconds: Tensor, lat: Tensor, lon: Tensor) -> Tensor:
    """`(channel, ...)` in float32, from seconds since 1970 in UTC and degrees, which broadcast against each other."""
    import torch

    year = round(_YEAR_DAYS.get(calendar, _GREGORIAN_DAYS) * _DAY)
    # The remainders are taken in whole numbers: float32 cannot tell minutes apart in seconds since 1970.
    season, clock = ((seconds % period).float() * (2 * math.pi / period) for period in (year, _DAY))
    local, channels = clock + lon.float().deg2rad(), []
    for name in names:
        if name == "sun":
            declination, north = _series(_DECLINATION, season), lat.float().deg2rad()
            noon = -(local + _series(_EQUATION_OF_TIME, season)).cos()
            channels.append((north.sin() * declination.sin() + north.cos() * declination.cos() * noon).clamp(min=0))
        else:
            angle = season if name == "season" else local
            channels += [angle.sin(), angle.cos()]
    shape = torch.broadcast_shapes(seconds.shape, lat.shape, lon.shape)
    return torch.stack([channel.expand(shape) for channel in channels]) if channels else local.new_zeros(0, *shape)


def _series(coefficients: Sequence[float], angle: Tensor) -> Tensor:
    found = angle * 0 + coefficients[0]
    for harmonic, (even, odd) in enumerate(zip(coefficients[1::2], coefficients[2::2], strict=True), start=1):
        found = found + even * (harmonic * angle).cos() + odd * (harmonic * angle).sin()
    return found
