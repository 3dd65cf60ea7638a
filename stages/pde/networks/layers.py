"""Layers for grids of one, two or three axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

Padding = Literal["zeros", "replicate", "circular"]


@dataclass(frozen=True)
class Layers:
    dimensions: int
    periodic: tuple[bool, ...]
    """For each axis, whether it wraps round."""

    def conv(self, given: int, wanted: int, size: int, beyond: Padding = "zeros") -> nn.Module:
        """It keeps the grid. `beyond` is what it finds past the walls, if there are any."""
        kind = (nn.Conv1d, nn.Conv2d, _Conv3d)[self.dimensions - 1]
        if size == 1 or len(set(self.periodic)) == 1:
            mode: Padding = "circular" if all(self.periodic) and size > 1 else beyond
            return kind(given, wanted, size, padding=size // 2, padding_mode=mode)
        # torch pads all axes alike. So those that wrap are padded beforehand, which leaves the weights their names.
        padding: Any = tuple(0 if wraps else size // 2 for wraps in self.periodic)
        layer = kind(given, wanted, size, padding=padding, padding_mode=beyond)
        layer.register_forward_pre_hook(partial(_wrap, [size // 2 * wraps for wraps in self.periodic]))
        return layer

    def batch_norm(self, channels: int) -> nn.Module:
        return (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[self.dimensions - 1](channels)

    def halve(self) -> nn.Module:
        if self.dimensions == 3:
            return _HalvedVolume()
        return (nn.AvgPool1d, nn.AvgPool2d)[self.dimensions - 1](2, ceil_mode=True)


class _Conv3d(nn.Conv3d):
    """A CPU convolves volumes faster with their channels last.

    The output is laid out as usual again, since in that layout a CPU's group norm loses several digits.
    """

    def forward(self, volumes: Tensor) -> Tensor:
        if not volumes.is_cpu:
            return super().forward(volumes)
        return super().forward(volumes.to(memory_format=torch.channels_last_3d)).contiguous()


class _HalvedVolume(nn.Module):
    """Averages each plane and then the depth. torch's `AvgPool3d` has no deterministic gradient on a GPU."""

    def forward(self, volumes: Tensor) -> Tensor:
        planes = functional.avg_pool2d(volumes.flatten(1, 2), 2, ceil_mode=True)
        stacked = planes.reshape(*volumes.shape[:3], -1)
        return torch.unflatten(functional.avg_pool2d(stacked, (2, 1), ceil_mode=True), 3, planes.shape[2:])


def _wrap(margins: Sequence[int], layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return functional.pad(inputs[0], [margin for margin in reversed(margins) for _ in range(2)], mode="circular")


def resize(fields: Tensor, grid: Sequence[int]) -> Tensor:
    """`(batch, channel, *grid)` on other cells of the same domain, by cubic interpolation with anti-aliasing."""
    for axis, length in enumerate(grid, start=2):
        if fields.shape[axis] != length:
            # torch has this filter for images alone; what it makes of the identity serves along any axis.
            identity = torch.eye(fields.shape[axis], device=fields.device)[None, None]
            matrix = functional.interpolate(identity, (fields.shape[axis], length), mode="bicubic", antialias=True)
            fields = (fields.movedim(axis, -1) @ matrix[0, 0].to(fields)).movedim(-1, axis)
    return fields


def cosines(length: int) -> Tensor:
    """The orthonormal cosine basis on `length` cells, a wave in each column, from the longest."""
    cells = torch.arange(length, dtype=torch.float64)
    waves = torch.cos(torch.outer(cells + 0.5, cells) * (math.pi / length))
    return (waves / waves.square().sum(dim=0).sqrt()).float()


def long_waves(fields: Tensor, kept: Sequence[int]) -> Tensor:
    """The projection on the first `kept` cosines of each axis: down- and up-sampling with an ideal filter."""
    for axis, count in enumerate(kept, start=2):
        basis = cosines(fields.shape[axis])[:, :count].to(fields)
        fields = (fields.movedim(axis, -1) @ basis @ basis.T).movedim(-1, axis)
    return fields
