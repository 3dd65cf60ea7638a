"""Random changes to training images. A sample's draws depend on the seed, the epoch and its row alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat

from pipeline import ConfigError
from stages.arguments.options import Options, ShareBelowOne

if TYPE_CHECKING:
    from torch import Tensor

_DRAWS = ("horizontal", "vertical", "turns", "rotate", "zoom", "right", "down", "erase_x", "erase_y")


class Augment(Options):
    """All arrays of a sample are moved alike. They are applied in this order, after normalisation."""

    flip: Literal["horizontal", "vertical", "both"] | None = None
    """Mirror half of the samples; with `both`, each way independently."""
    quarter_turns: bool = False
    """Turn a square image by a multiple of 90 degrees."""
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    """By up to this many degrees either way."""
    zoom: ShareBelowOne = 0.0
    """Scale by a factor within this much of 1."""
    shift: ShareBelowOne = 0.0
    """By up to this share of each side. What comes into view repeats the edge."""
    noise: NonNegativeFloat = 0.0
    """The standard deviation of Gaussian noise on each value."""
    erase: ShareBelowOne = 0.0
    """Zero a rectangle whose sides are this share of the image's."""

    def check(self, height: int, width: int) -> None:
        if self.quarter_turns and height != width:
            message = f"a quarter turn would change the shape of an image of {height} x {width}"
            raise ConfigError(message, hint="use `flip: both`", field="task.augment.quarter_turns")

    def apply(self, inputs: Sequence[Tensor], generators: Sequence[np.random.Generator]) -> list[Tensor]:
        """Changed copies of the images `(batch, channel, height, width)`. Other inputs stay as they are."""
        # Every draw is always made, so that switching one change on leaves the others as they were.
        draws = dict(zip(_DRAWS, np.stack([own.random(len(_DRAWS)) for own in generators], axis=1), strict=True))
        return [self._change(part, draws, generators) if part.ndim == 4 else part for part in inputs]

    def _change(
        self, images: Tensor, draws: dict[str, NDArray[Any]], generators: Sequence[np.random.Generator]
    ) -> Tensor:
        import torch

        def each(values: NDArray[Any]) -> Tensor:
            return torch.as_tensor(values, device=images.device).view(-1, 1, 1, 1)

        for way, axis in (("horizontal", 3), ("vertical", 2)):
            if self.flip in (way, "both"):
                images = images.flip(axis).where(each(draws[way] < 0.5), images)
        for turns in (1, 2) if self.quarter_turns else ():
            images = images.rot90(turns, (2, 3)).where(each((4 * draws["turns"]).astype(int) & turns > 0), images)
        if self.rotate or self.zoom or self.shift:
            images = self._warp(images, {name: 2 * values - 1 for name, values in draws.items()})
        if self.noise:
            noise = np.stack([own.standard_normal(images.shape[1:], np.float32) for own in generators])
            images = images + self.noise * torch.from_numpy(noise).to(images.device)
        if self.erase:
            inside = []
            for name, side in zip(("erase_y", "erase_x"), images.shape[2:], strict=True):
                length = round(self.erase * side)
                start = each((draws[name] * (side - length + 1)).astype(int))
                places = torch.arange(side, device=images.device)
                inside.append((places >= start) & (places < start + length))
            images = images.masked_fill(inside[0].transpose(2, 3) & inside[1], 0)
        return images

    def _warp(self, images: Tensor, draws: dict[str, NDArray[Any]]) -> Tensor:
        import torch

        angle, scale = np.deg2rad(self.rotate) * draws["rotate"], 1 + self.zoom * draws["zoom"]
        cos, sin, aspect = np.cos(angle) / scale, np.sin(angle) / scale, images.shape[2] / images.shape[3]
        # From the output's places to the input's. Both sides run from -1 to 1, so a turn must allow for their ratio.
        linear = np.array([[cos, -sin * aspect], [sin / aspect, cos]]).transpose(2, 0, 1)
        moves = 2 * self.shift * np.stack([draws["right"], draws["down"]], axis=1)[:, :, None]
        theta = torch.as_tensor(np.concatenate([linear, -linear @ moves], axis=2)).to(images)
        with torch.autocast(images.device.type, enabled=False):  # half precision would misplace pixels
            grid = torch.nn.functional.affine_grid(theta, list(images.shape), align_corners=False)
            return torch.nn.functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
