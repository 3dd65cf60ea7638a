"""The U-Net."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from stages.pde.networks.layers import Layers, resize


class UNetwork(nn.Module):
    """Halves the grid `depth` times and doubles it back, joining each level's features on the way up.

    A stencil means something else on cells of another size, so other grids are resampled to `grid` and back.
    """

    def __init__(self, given: int, wanted: int, grid: Sequence[int], width: int, depth: int, periodic: bool) -> None:
        super().__init__()
        layers, widths = Layers(len(grid), periodic), [width * 2**level for level in range(depth + 1)]
        self.grid, self.halve = tuple(grid), layers.halve()
        self.down = nn.ModuleList(_block(layers, a, b) for a, b in itertools.pairwise([given, *widths]))
        self.up = nn.ModuleList(_block(layers, a + b, b) for a, b in itertools.pairwise(reversed(widths)))
        self.project = layers.conv(width, wanted, 1)

    def forward(self, fields: Tensor) -> Tensor:
        state, skipped = resize(fields, self.grid), []
        for level, block in enumerate(self.down):
            skipped.append(state := block(self.halve(state) if level else state))
        for block, skip in zip(self.up, skipped[-2::-1], strict=True):
            state = block(torch.cat([interpolate(state, skip.shape[2:]), skip], dim=1))
        return resize(self.project(state), tuple(fields.shape[2:]))


def _block(layers: Layers, given: int, wanted: int) -> nn.Module:
    """With group norm, unlike batch norm, a sample's result depends on neither its batch nor the ranks."""
    groups = math.gcd(wanted, max(wanted // 8, 1))
    return nn.Sequential(
        *(
            layer
            for channels in (given, wanted)
            for layer in (layers.conv(channels, wanted, 3), nn.GroupNorm(groups, wanted), nn.GELU())
        )
    )
