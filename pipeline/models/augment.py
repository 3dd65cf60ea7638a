"""Random changes to training samples on a grid. A sample's draws depend on the seed, the epoch and its place alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat

from pipeline import devices
from pipeline.errors import ConfigError, suggest

if TYPE_CHECKING:
    from torch import Tensor

_Share = Annotated[float, Field(ge=0, lt=1)]
_FIELD = "task.augment"
_IMAGE = ("height", "width")
_PLANE_DRAWS = ("flip -1", "flip -2", "turns", "rotate", "zoom", "shift -1", "shift -2", "erase -1", "erase -2")
_DEPTH_DRAWS = ("flip -3", "shift -3", "erase -3")


class Draws:
    """A batch's random numbers, from 0 to 1, for a grid of these axes. `shift -1` is that along the last axis.

    Every draw is always made, so that switching one change on leaves the others as they were.
    """

    def __init__(self, generators: Sequence[np.random.Generator], axes: Sequence[str]) -> None:
        self.generators, self.axes = generators, axes
        names = (*_PLANE_DRAWS, *_DEPTH_DRAWS) if len(axes) == 3 else _PLANE_DRAWS
        self._values = dict(zip(names, np.stack([own.random(len(names)) for own in generators], axis=1), strict=True))

    def __getitem__(self, name: str) -> NDArray[np.float64]:
        return np.asarray(self._values[name])


class Augment(BaseModel):
    """All arrays of a sample are moved alike, targets too; noise and erasing touch only what the model sees.

    They are applied in this order, after normalisation. Values are moved and never changed, so flips and turns do not
    suit the components of a vector.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    flip: Literal["horizontal", "vertical", "both", "all"] | tuple[str, ...] | None = None
    """Mirror half of the samples, by each axis anew: the last, the one before, both, all, or those named."""
    quarter_turns: bool = False
    """Turn the last two axes, which must be equally long, by a multiple of 90 degrees."""
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    """By up to this many degrees either way, in the last two axes."""
    zoom: _Share = 0.0
    """Scale by a factor within this much of 1."""
    shift: _Share = 0.0
    """By up to this share of each side. What comes into view repeats the edge."""
    noise: NonNegativeFloat = 0.0
    """The standard deviation of Gaussian noise on each value."""
    erase: _Share = 0.0
    """Zero a box whose sides are this share of the sample's."""

    def check(self, height: int, width: int) -> None:
        if self.quarter_turns and height != width:
            message = f"a quarter turn would change the shape of an image of {height} x {width}"
            raise ConfigError(message, hint="use `flip: both`, or a square `crop`", field=f"{_FIELD}.quarter_turns")

    def check_grid(self, sides: dict[str, int]) -> None:
        is_plain = len(sides) <= 3 and not any(axis.endswith("_patch") for axis in sides)
        if not sides or (not is_plain and (self.moves or self.erase)):
            message = f"only a plain grid of 1 to 3 axes can be augmented so, and this one has {list(sides)}"
            hint = "keep only `noise`, or remove a `tokenize` before it" if sides else "remove `augment`"
            raise ConfigError(message, hint=hint, field=_FIELD)
        if len(sides) > 1:
            self.check(*list(sides.values())[-2:])
        elif self.turns or self.flip in ("vertical", "both"):
            hint = "use `flip: all`, `zoom`, `shift`, `noise` or `erase`"
            raise ConfigError(f"the grid has only the axis {list(sides)}, so it cannot turn", hint=hint, field=_FIELD)
        if isinstance(self.flip, tuple) and (unknown := [axis for axis in self.flip if axis not in sides]):
            hint = suggest(unknown[0], sides, "grid's axes")
            raise ConfigError(f"there is no axis '{unknown[0]}' to flip", hint=hint, field=f"{_FIELD}.flip")

    @property
    def turns(self) -> bool:
        """Whether it mixes the last two axes."""
        return self.quarter_turns or bool(self.rotate)

    @property
    def moves(self) -> bool:
        """Whether it takes values to other points."""
        return bool(self.flip or self.turns or self.zoom or self.shift)

    def apply(
        self, inputs: Sequence[Tensor], generators: Sequence[np.random.Generator], axes: Sequence[str] = _IMAGE
    ) -> list[Tensor]:
        """Changed copies of the images `(batch, channel, height, width)`. Other inputs stay as they are."""
        draws = Draws(generators, axes)
        return [self.spoil(self.move(part, draws), draws) if part.ndim == 4 else part for part in inputs]

    def move(self, fields: Tensor, draws: Draws, labels: bool = False) -> Tensor:
        """Flip, turn and warp `(batch, channel, *grid)`. `labels` and whole numbers are never interpolated."""
        last_axes = {"horizontal": draws.axes[-1:], "vertical": draws.axes[-2:-1], "both": draws.axes[-2:]}
        flipped = last_axes.get(self.flip, draws.axes) if isinstance(self.flip, str) else self.flip or ()
        for dim, axis in enumerate(draws.axes, start=-len(draws.axes)):
            if axis in flipped:
                fields = fields.flip(dim).where(_each(draws[f"flip {dim}"] < 0.5, fields), fields)
        if self.quarter_turns:
            quarters = (4 * draws["turns"]).astype(int)
            for turns in (1, 2):
                fields = fields.rot90(turns, (-2, -1)).where(_each(quarters & turns > 0, fields), fields)
        if not (self.rotate or self.zoom or self.shift):
            return fields
        if labels or not fields.is_floating_point():
            return self._warp(fields.double(), draws, "nearest").to(fields.dtype)
        return self._warp(fields, draws, "bilinear")

    def spoil(self, fields: Tensor, draws: Draws) -> Tensor:
        """Add noise to `(batch, channel, *grid)`, and erase a box."""
        import torch

        if self.noise:
            noise = np.stack([own.standard_normal(fields.shape[1:], np.float32) for own in draws.generators])
            fields = fields + self.noise * devices.send(noise, fields.device)
        if self.erase:
            inside = torch.ones((), dtype=torch.bool, device=fields.device)
            for dim in range(2 - fields.ndim, 0):
                side = fields.shape[dim]
                length = round(self.erase * side)
                start = _each((draws[f"erase {dim}"] * (side - length + 1)).astype(int), fields)
                places = torch.arange(side, device=fields.device).view(-1, *[1] * (-1 - dim))
                inside = inside & (places >= start) & (places < start + length)
            fields = fields.masked_fill(inside, 0)
        return fields

    def _warp(self, fields: Tensor, draws: Draws, mode: str) -> Tensor:
        import torch

        if fields.ndim == 3:  # torch warps only images and volumes
            return self._warp(fields[:, :, None], draws, mode)[:, :, 0]
        count = fields.ndim - 2
        angle, scale = np.deg2rad(self.rotate) * (2 * draws["rotate"] - 1), 1 + self.zoom * (2 * draws["zoom"] - 1)
        cos, sin, aspect = np.cos(angle) / scale, np.sin(angle) / scale, fields.shape[-2] / fields.shape[-1]
        # From the output's places to the input's, with the last axis first. All sides run from -1 to 1, so a turn
        # must allow for their ratio.
        linear = np.eye(count) / scale[:, None, None]
        linear[:, :2, :2] = np.array([[cos, -sin * aspect], [sin / aspect, cos]]).transpose(2, 0, 1)
        shifts = np.stack([2 * draws[f"shift {-1 - i}"] - 1 for i in range(count)], axis=1)
        moves = 2 * self.shift * shifts[:, :, None]
        theta = devices.send(np.concatenate([linear, -linear @ moves], axis=2), fields.device, fields.dtype)
        with torch.autocast(fields.device.type, enabled=False):  # half precision would misplace pixels
            grid = torch.nn.functional.affine_grid(theta, list(fields.shape), align_corners=False)
            return torch.nn.functional.grid_sample(fields, grid, mode, padding_mode="border", align_corners=False)


def _each(values: NDArray[Any], like: Tensor) -> Tensor:
    """One value for each sample, to be broadcast against a batch."""
    return devices.send(values, like.device).view(-1, *[1] * (like.ndim - 1))
