"""The U-Net."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from stages.pde.networks.layers import Layers, resize


class UNetwork(nn.Module):
    """Halves the grid `depth` times and doubles it back, joining each level's features on the way up.

    A stencil means something else on cells of another size, so other grids are resampled to `grid` and back.
    Without a `grid`, they are taken for larger or smaller pieces of the same.
    """

    def __init__(
        self,
        given: int,
        wanted: int,
        grid: Sequence[int] | None,
        width: int,
        depth: int,
        layers: Layers,
        normalized: bool,
    ) -> None:
        super().__init__()
        widths, block = [width * 2**level for level in range(depth + 1)], partial(_block, layers, normalized)
        self.grid, self.halve = grid, layers.halve()
        self.down = nn.ModuleList(block(a, b) for a, b in itertools.pairwise([given, *widths]))
        self.up = nn.ModuleList(block(a + b, b) for a, b in itertools.pairwise(reversed(widths)))
        self.project = layers.conv(width, wanted, 1)

    def forward(self, fields: Tensor) -> Tensor:
        state, skipped = resize(fields, self.grid or ()), []
        for level, block in enumerate(self.down):
            state = block(self.halve(state) if level else state)
            skipped.append(state)
        for block, skip in zip(self.up, skipped[-2::-1], strict=True):
            state = block(torch.cat([interpolate(state, skip.shape[2:]), skip], dim=1))
        return resize(self.project(state), tuple(fields.shape[2:]))


def _block(layers: Layers, normalized: bool, given: int, wanted: int) -> nn.Module:
    """With group norm, unlike batch norm, a sample's result depends on neither its batch nor the ranks."""
    groups, block = math.gcd(wanted, max(wanted // 8, 1)), nn.Sequential()
    for channels in (given, wanted):
        block.append(layers.conv(channels, wanted, 3))
        block.append(nn.GroupNorm(groups, wanted) if normalized else nn.Identity())
        block.append(nn.GELU())
    return block
