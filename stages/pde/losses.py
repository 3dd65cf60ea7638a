"""Losses that look at a whole field: the pyramid loss and the relative L2 error."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from pipeline import ConfigError, Loss, Role, devices

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_Scale = Annotated[float, Field(gt=0, le=1)]


class Pyramid(Loss):
    """The mean over `scales` of the MSE between prediction and target, both blurred and thinned to that scale.

    Scale s is a Gaussian of deviation (1/s - 1) / 2, cut off at four deviations, at every (1/s)-th point.
    """

    scales: Annotated[tuple[_Scale, ...], Field(min_length=1), Role.UNORDERED] = (1.0, 0.5, 0.25, 0.125)
    padding: Literal["zeros", "periodic"] = "zeros"
    """What the blur finds beyond the edge. Zeros make errors near the edge count for less."""
    dimensions: PositiveInt = 2
    """How many of the last axes are space."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for scale, stride in zip(self.scales, self._strides, strict=True):
            if not math.isclose(scale * stride, 1, rel_tol=2e-3):
                hint = f"a level keeps every n-th point, so use 1/n, such as {1 / stride:.4g}"
                raise ConfigError(f"the scale {scale:g} is not one over a whole number", hint=hint, field="scales")
            if self._strides.count(stride) > 1:
                raise ConfigError(f"the scale {scale:g} is listed twice", hint="remove one", field="scales")
        return self

    @property
    def _strides(self) -> list[int]:
        return [round(1 / scale) for scale in self.scales]

    def total(self, predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor | float]:
        sides = target.shape[1:][-self.dimensions :]
        if len(sides) < self.dimensions or min(sides) < max(self._strides):
            raise ConfigError(
                f"the last {self.dimensions} axes of {tuple(target.shape)} are no grid for these scales",
                hint="set `dimensions` to the number of axes of space, or leave out the coarsest `scales`",
                field="task.loss",
            )
        # The filter is linear, so the difference of two filtered fields is the filtered difference.
        error, _, known = _masked(predicted, target)
        levels = [self.level(error, stride) for stride in sorted(self._strides)]
        # Each is weighted as if it had all the points, so that the sum over their count is the mean of the MSEs.
        sums = [level.square().sum() * (math.prod(sides) / math.prod(level.shape[-len(sides) :])) for level in levels]
        return sum(sums[1:], sums[0]) / len(sums), known.sum()

    def level(self, field: Tensor, stride: int) -> Tensor:
        """A field at the scale `1 / stride`."""
        import torch

        if stride == 1:
            return field
        with torch.autocast(field.device.type, enabled=False):
            for axis in range(-self.dimensions, 0):
                matrix = _blur(field.shape[axis], stride, self.padding == "periodic", field.device, field.dtype)
                field = (field.movedim(axis, -1) @ matrix).movedim(-1, axis)
        return field


class RelativeL2(Loss):
    """The norm of each sample's error over the norm of its target. The samples count equally."""

    def total(self, predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor | float]:
        error, target, _ = _masked(predicted, target)
        errors, norms = (part.unsqueeze(-1).flatten(1).norm(dim=1) for part in (error, target))
        defined = norms > 0  # a target that is all zero or all missing has no scale
        return (errors / norms.where(defined, 1)).where(defined, 0).sum(), defined.sum()


def _masked(predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The error and the target, both 0 where the target is missing, and where it is not."""
    known = target.isfinite()
    target = target.where(known, 0)
    return predicted.to(target.dtype).where(known, 0) - target, target, known


@functools.lru_cache(maxsize=32)
def _blur(length: int, stride: int, periodic: bool, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`(length, kept)`: the blur and the thinning along one axis. Unlike padding, it wraps any number of times."""
    deviation = (stride - 1) / 2
    offsets = np.arange(-round(4 * deviation), round(4 * deviation) + 1)
    kernel = np.exp(-0.5 * (offsets / deviation) ** 2)
    matrix = np.zeros((length, -(-length // stride)))
    for kept, centre in enumerate(range(0, length, stride)):
        places = centre + offsets
        inside = periodic | ((places >= 0) & (places < length))
        np.add.at(matrix[:, kept], places[inside] % length, kernel[inside] / kernel.sum())
    return devices.send(matrix, device, dtype)
