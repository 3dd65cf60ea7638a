"""Several variables on one grid as the channels of one tensor, and back."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pipeline import ConfigError, Spec, axes
from stages.tokenize import PATCH, TOKEN, VALID

if TYPE_CHECKING:
    from torch import Tensor

CHANNEL = "channel"


def describe(frames: xr.Dataset, names: Sequence[str], leading: Mapping[str, int]) -> Spec:
    """The spec of a tensor `(*leading, channel, *grid)`, given the variables without their sample and time axes.

    The grid is the tokens' axes, or without tokens all axes but levels. The others are folded into
    channels, variable after variable.
    """
    levels = axes.level_axes(frames)
    grids = {}
    for name in names:
        dims = list(map(str, frames[name].dims))
        grids[name] = [dim for dim in dims if dim.endswith((TOKEN, PATCH))] or [
            dim for dim in dims if dim not in levels
        ]
    grid = grids[names[0]]
    for name in names:
        if set(grids[name]) != set(grid):
            raise ConfigError(
                f"'{names[0]}' lies on {grid or 'no grid'} and '{name}' on {grids[name] or 'no grid'}",
                hint="list `variables` that share a grid",
                field="task",
            )
    points = math.prod(frames.sizes[dim] for dim in grid)
    sizes = {
        **leading,
        CHANNEL: sum(frames[name].size // points for name in names),
        **{dim: frames.sizes[dim] for dim in grid},
    }
    extras: dict[str, Any] = {"grid": grid, "layouts": {name: dict(frames[name].sizes) for name in names}}
    inside = xr.Variable(grid, np.ones([frames.sizes[dim] for dim in grid], bool))
    for flag in [dim.removesuffix(TOKEN) + VALID for dim in grid if dim.endswith(TOKEN)]:
        inside = inside & frames.variables.get(flag, True)
    extras["valid"] = None if inside.values.all() else inside.transpose(*grid).values
    return Spec(list(names), list(sizes), sizes, extras)


def stack(batch: Mapping[str, Tensor], spec: Spec) -> Tensor:
    """`(batch, frames, channel, *grid)` in float32, with NaN in the padding."""
    import torch

    parts = []
    for name in spec.extras["layouts"]:
        order = _order(name, spec)
        moved = batch[name].float().permute(0, 1, *(2 + i for i in order))
        parts.append(moved.reshape(*moved.shape[:2], -1, *(spec.sizes[dim] for dim in spec.extras["grid"])))
    stacked = torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]
    if spec.extras["valid"] is None:
        return stacked
    # Whatever a later stage has put there, padding is not data.
    return stacked.where(torch.as_tensor(spec.extras["valid"], device=stacked.device), torch.nan)


def unstack(frame: Tensor, spec: Spec) -> dict[str, Tensor]:
    """From `(batch, channel, *grid)` to each variable in its own shape."""
    found, first = {}, 0
    for name in spec.extras["layouts"]:
        order, shape = _order(name, spec), list(spec.extras["layouts"][name].values())
        count = math.prod(shape) // math.prod(frame.shape[2:])
        moved = frame[:, first : first + count].reshape(frame.shape[0], *(shape[i] for i in order))
        found[name] = moved.permute(0, *(1 + order.index(i) for i in range(len(order))))
        first += count
    return found


def _order(name: str, spec: Spec) -> list[int]:
    dims, grid = list(spec.extras["layouts"][name]), spec.extras["grid"]
    return [*(i for i, dim in enumerate(dims) if dim not in grid), *map(dims.index, grid)]
