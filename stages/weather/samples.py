"""From a batch to each field's masked tokens, and from predicted tokens back to the data's own axes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pipeline import Spec, axes, devices, times
from stages.tensors import channels, forcings
from stages.tensors.tokens import to_tokens
from stages.weather.fields import FieldLayout, Grid, layouts
from stages.weather.masks import Draw

_NOISE = 0.1


class Tokens(NamedTuple):
    """One field as a model gets it. `tokens` and `size` are `(time, lat, lon)`, in tokens and within one."""

    values: Tensor
    """`(batch, level, *tokens, *size)`, masked. Missing values and padding are 0."""
    known: Tensor
    """Shaped as `values`; false where those were zeroed, missing or padded."""
    wanted: Tensor
    """`(batch, level, *tokens)`: the tokens to predict."""
    info: Tensor
    """`(batch, level, *tokens, 8)`: year, day of the year from 0, hour, level, latitude, longitude, level again, and
    the grid's resolution. The time is the token's last step, and the place its point at `size // 2`."""
    forcings: Tensor
    """`(batch, *tokens, channel, *size)`."""


@dataclass(frozen=True)
class Samples:
    """A batch with its axes in one order, and NaN for what is missing."""

    fields: Mapping[str, Tensor]
    """`(batch, level, time, lat, lon)`; a static field has one step."""
    seconds: Tensor
    lat: Tensor
    lon: Tensor

    @classmethod
    def of(cls, batch: Mapping[str, Tensor], spec: Spec) -> Samples:
        grid = Grid(**spec.extras["grid"])
        fields = {name: _ordered(batch[name], layout, grid) for name, layout in layouts(spec).items()}
        return cls(fields, batch[axes.TIME], batch[grid.lat].float(), batch[grid.lon].float())

    def cut(self, rows: NDArray[np.int64], columns: NDArray[np.int64]) -> Samples:
        north, east = (devices.send(places, self.lat.device) for places in (rows, columns))
        fields = {name: values[..., north[:, None], east] for name, values in self.fields.items()}
        return replace(self, fields=fields, lat=self.lat[:, north], lon=self.lon[:, east])

    def padded(self, height: int, width: int) -> Samples:
        below, right = height - self.lat.shape[1], width - self.lon.shape[1]
        if not (below or right):
            return self
        fields = {name: functional.pad(x, (0, right, 0, below), value=math.nan) for name, x in self.fields.items()}
        lat, lon = (functional.pad(x, (0, more), "replicate") for x, more in ((self.lat, below), (self.lon, right)))
        return replace(self, fields=fields, lat=lat, lon=lon)

    def area(self, layout: FieldLayout) -> Tensor:
        """The cosine of latitude, `(batch, level, *tokens, 1, lat, 1)`."""
        cosine = self.lat.deg2rad().cos().clamp(min=0).view(-1, 1, 1, layout.counts[1], 1, 1, layout.token[1], 1)
        return cosine.expand(-1, len(layout.levels), *layout.counts, -1, -1, -1)

    def tokens(self, spec: Spec, draws: Mapping[str, Sequence[Draw]]) -> dict[str, Tokens]:
        """`draws` has one for each sample, for the fields that are masked."""
        calendar, found = spec.extras["calendar"], {}
        dates = _dates(self.seconds, calendar)
        place = self.seconds[:, :, None, None], self.lat[:, None, :, None], self.lon[:, None, None, :]
        driving = forcings.compute(spec.extras["forcings"], calendar, *place)
        for name, layout in layouts(spec).items():
            values = to_tokens(self.fields[name], layout.token)
            known = values.isfinite()
            values, wanted = values.where(known, 0), known.new_zeros(values.shape[:5])
            if name in draws:
                values, known, wanted = _masked(values, known, draws[name])
            wanted = wanted if layout.role == "target" else torch.zeros_like(wanted)
            steps = slice(-1, None) if layout.static else slice(None)
            info = self._info(dates[:, steps], layout, spec.extras["grid"]["resolution"])
            forced = to_tokens(driving[:, :, steps], layout.token).movedim(0, 4)
            found[name] = Tokens(values, known, wanted, info, forced)
        return found

    def _info(self, dates: Tensor, layout: FieldLayout, resolution: float) -> Tensor:
        steps, height, width = layout.token
        when = dates[:, None, steps - 1 :: steps, None, None].unbind(-1)
        level = devices.send(layout.levels, dates.device, dates.dtype)[:, None, None, None]
        lat = self.lat[:, None, None, height // 2 :: height, None]
        lon = self.lon[:, None, None, None, width // 2 :: width]
        return torch.stack(torch.broadcast_tensors(*when, level, lat, lon, level, dates.new_full((), resolution)), -1)


def restored(values: Tensor, layout: FieldLayout, grid: Grid) -> Tensor:
    """From `(..., level, lat, lon)` to the axes of one step of the data. Levels that were left out are NaN."""
    levels = channels.channels_of(layout.sizes, (grid.lat, grid.lon))
    if layout.places != list(range(levels)):
        whole = values.new_full((*values.shape[:-3], levels, *values.shape[-2:]), math.nan)
        whole[..., layout.places, :, :] = values
        values = whole
    return channels.unfold(values, layout.sizes, (grid.lat, grid.lon))


def _ordered(values: Tensor, layout: FieldLayout, grid: Grid) -> Tensor:
    values = values[:, None] if layout.static else values
    values = channels.fold(values.float(), layout.sizes, (grid.lat, grid.lon)).transpose(1, 2)
    if layout.places == list(range(values.shape[1])):
        return values
    return values[:, devices.send(layout.places, values.device)]


def _dates(seconds: Tensor, calendar: str) -> Tensor:
    """Adds an axis of the year, the day of the year from 0, and the hour."""
    distinct, places = np.unique(devices.on_host(seconds).numpy().ravel(), return_inverse=True)
    dates = times.cftime_from_ticks(distinct * 10**6, calendar)
    parts = np.array([(date.year, date.dayofyr - 1, date.hour + date.minute / 60) for date in dates], np.float32)
    return devices.send(parts[places], seconds.device).view(*seconds.shape, 3)


def _masked(clean: Tensor, known: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, Tensor, Tensor]:
    """The values as the model is shown them, where they are known, and the selected tokens."""

    def tensor(values: NDArray[Any]) -> Tensor:
        return devices.send(values, clean.device)

    def places(mask: NDArray[np.bool_]) -> tuple[Tensor, ...]:
        return tensor(np.stack(mask.nonzero())).unbind()

    shown = known & ~tensor(np.stack([draw.zeroed for draw in draws]))[..., None, None, None]
    values = clean.where(shown, 0)
    if (noised := np.stack([draw.noised for draw in draws])).any():
        fade = tensor(np.concatenate([draw.fade for draw in draws])).float()[:, None, None, None]
        noise, chosen = tensor(np.concatenate([draw.noise for draw in draws])), places(noised)
        # Over the sample's own tokens: the batch's spread would depend on how the ranks share it.
        spread = clean.std((2, 3, 4), correction=0, keepdim=True).expand_as(clean)[chosen]
        values[chosen] = (1 - fade) * values[chosen] + _NOISE * spread * noise
    factors, size = np.stack([draw.coarsening for draw in draws]), np.array(clean.shape[-2:])
    if (coarsened := factors > 1).any():
        smaller = np.maximum(np.floor(size / factors[..., None]), np.ceil(size / 2)).astype(int)
        for coarse in np.unique(smaller[coarsened], axis=0):
            chosen = places(coarsened & (smaller == coarse).all(-1))
            blurred = functional.interpolate(values[chosen], coarse.tolist(), mode="area")
            values[chosen] = functional.interpolate(blurred, size.tolist(), mode="bilinear")
    return values.where(known, 0), shown, tensor(np.stack([draw.selected for draw in draws]))
