"""Several variables on one grid as the channels of one tensor, and back."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pipeline import ConfigError, Schema, Spec, axes, devices, extents
from stages.arguments.variables import stepped_axes
from stages.tokenize import PATCH, TOKEN, VALID

if TYPE_CHECKING:
    from torch import Tensor

CHANNEL = "channel"
Layout = Mapping[str, int]
"""The axes of one frame of a variable, in its own order, with their lengths."""
_MEASURED_BATCHES = 4


def layout_of(array: xr.DataArray | xr.Variable, without: Container[str]) -> dict[str, int]:
    return {str(dim): size for dim, size in array.sizes.items() if str(dim) not in without}


def describe(schema: Schema, names: Sequence[str], leading: Mapping[str, int], time: str) -> Spec:
    """The spec of a tensor `(*leading, channel, *grid)` that holds frames of some variables, one step of `time` each.

    The grid is the tokens' axes, or without tokens all axes but levels. The others are folded into
    channels, variable after variable.
    """
    frames, stepped = schema.template[list(names)], stepped_axes(schema, time)
    layouts = {name: layout_of(frames[name], stepped) for name in names}
    levels, grids = axes.level_axes(frames), {}
    for name, dims in layouts.items():
        of_tokens = [dim for dim in dims if dim.endswith((TOKEN, PATCH))]
        grids[name] = of_tokens or [dim for dim in dims if dim not in levels]
    grid = grids[names[0]]
    for name in names:
        if set(grids[name]) != set(grid):
            raise ConfigError(
                f"'{names[0]}' lies on {grid or 'no grid'} and '{name}' on {grids[name] or 'no grid'}",
                hint="list `variables` that share a grid",
                field="task",
            )
    count = sum(channels_of(layout, grid) for layout in layouts.values())
    sizes = {**leading, CHANNEL: count, **{dim: frames.sizes[dim] for dim in grid}}
    extras: dict[str, Any] = {"grid": grid, "layouts": layouts}
    inside = xr.Variable(grid, np.ones([frames.sizes[dim] for dim in grid], bool))
    for flag in [dim.removesuffix(TOKEN) + VALID for dim in grid if dim.endswith(TOKEN)]:
        inside = inside & frames.variables.get(flag, True)
    extras["valid"] = None if inside.values.all() else inside.transpose(*grid).values
    return Spec(list(names), list(sizes), sizes, extras)


def stack(batch: Mapping[str, Tensor], spec: Spec, valid: Tensor | None = None) -> Tensor:
    """`(batch, frames, channel, *grid)` in float32, with NaN in the padding. Crops have their own `valid` points."""
    import torch

    parts = [fold(batch[name].float(), layout, spec.extras["grid"]) for name, layout in spec.extras["layouts"].items()]
    stacked = torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]
    if spec.extras["valid"] is None:
        return stacked
    # Whatever a later stage has put there, padding is not data.
    valid = devices.send(spec.extras["valid"], stacked.device) if valid is None else valid
    return stacked.where(valid, torch.nan)


def unstack(frame: Tensor, spec: Spec) -> dict[str, Tensor]:
    """From `(batch, channel, *grid)` to each variable in its own shape."""
    layouts, grid = spec.extras["layouts"], spec.extras["grid"]
    parts = frame.split([channels_of(layout, grid) for layout in layouts.values()], dim=1)
    return {name: unfold(part, layout, grid) for part, (name, layout) in zip(parts, layouts.items(), strict=True)}


def channels_of(layout: Layout, grid: Sequence[str]) -> int:
    return math.prod(size for dim, size in layout.items() if dim not in grid)


def fold(values: Tensor, layout: Layout, grid: Sequence[str]) -> Tensor:
    """From `(..., *layout)` to `(..., channel, *grid)`, at any resolution. An axis that it lacks has the length 1."""
    lead = values.ndim - len(layout)
    places = {dim: lead + i for i, dim in enumerate(layout)}
    order = [*(at for dim, at in places.items() if dim not in grid), *(places[dim] for dim in grid if dim in places)]
    sides = [values.shape[places[dim]] if dim in places else 1 for dim in grid]
    return values.permute(*range(lead), *order).reshape(*values.shape[:lead], channels_of(layout, grid), *sides)


def unfold(values: Tensor, layout: Layout, grid: Sequence[str]) -> Tensor:
    """The inverse of `fold`, for a variable that has all of the grid's axes."""
    lead, folded = values.ndim - len(grid) - 1, [dim for dim in layout if dim not in grid]
    apart = values.reshape(*values.shape[:lead], *(layout[dim] for dim in folded), *values.shape[lead + 1 :])
    return apart.permute(*range(lead), *(lead + [*folded, *grid].index(dim) for dim in layout))


def check_unpadded(schema: Schema, dims: Iterable[Hashable], crop: Mapping[str, int] | None) -> None:
    """Refuse padding along axes that a model sums up, as a classifier does a picture's, unless crops avoid it.

    No loss could leave that padding out, and the model could learn the answer from the pictures' sizes.
    """
    sizes = {dim: schema.template.sizes[dim] for dim in dims}
    for axis, lengths in extents.of(schema.index.coords, sizes).items():
        if (least := int(lengths.min())) < (crop or {}).get(axis, math.inf):
            raise ConfigError(
                f"the samples are from {least} to {lengths.max()} long in '{axis}', "
                "so the model would see the padding of the shorter ones",
                hint="resize PNG and JPEG files on fetch, as with `format: {use: picture, size: [224, 224]}`; "
                f"or give the task a `crop` that fits them all, of at most {least} in '{axis}'",
                field="task",
            )


def usual_changes(batches: Iterable[Mapping[str, Tensor]]) -> dict[str, list[float]]:
    """Each channel's root mean square in the first few batches of changes `(batch, channel, ...)`.

    Models divide by it. So it is 1 for a channel that stands still in these, since it may move in others.
    """
    import torch

    sums: dict[str, Any] = {}
    for batch in itertools.islice(batches, _MEASURED_BATCHES):
        for name, change in batch.items():
            values = change.transpose(0, 1).flatten(1).double()
            known = values.isfinite()
            sums[name] = sums.get(name, 0) + torch.stack([values.where(known, 0).square().sum(1), known.sum(1)])
    return {name: (total / count).sqrt().where(total > 0, 1.0).tolist() for name, (total, count) in sums.items()}
