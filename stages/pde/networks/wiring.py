"""Between what a task passes and a network from `(batch, channel, *grid)` to the like."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stages.pde.fields import Placed


class Stepping(nn.Module):
    """For `forecast`: history and context become channels, and the network gives the change from the last step."""

    change: Tensor

    def __init__(self, network: nn.Module, change: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        # A channel that stood still in the batches that were measured must still be able to move.
        self.register_buffer("change", torch.tensor([size or 1.0 for size in change]))

    def forward(self, history: Tensor, context: Tensor | None = None) -> Tensor:
        fields = history.flatten(1, 2)
        step: Tensor = self.network(fields if context is None else torch.cat([fields, context], dim=1))
        return history[:, -1] + step * self.change.view(-1, *[1] * (step.ndim - 2))


class Mapping(nn.Module):
    """For `supervised`: the inputs become channels, repeated along axes that they lack, and channels the targets."""

    def __init__(
        self, network: nn.Module, inputs: Sequence[Placed], targets: Sequence[Placed], grid: Sequence[int]
    ) -> None:
        super().__init__()
        self.network, self.inputs, self.targets, self.grid = network, inputs, targets, grid

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        parts, grid = [], list(self.grid)
        for tensor, placed in zip(tensors, self.inputs, strict=True):
            sides = [1 if axis is None else tensor.shape[1 + axis] for axis in placed.grid]
            grid = [old if axis is None else new for old, new, axis in zip(grid, sides, placed.grid, strict=True)]
            moved = tensor.float().permute(0, *(1 + axis for axis in placed.order))
            parts.append(moved.reshape(tensor.shape[0], placed.channels, *sides))
        output = self.network(torch.cat([part.expand(-1, -1, *grid) for part in parts], dim=1))
        return tuple(
            part.reshape(part.shape[0], *placed.folded.values(), *grid).permute(
                0, *(1 + placed.order.index(axis) for axis in range(len(placed.order)))
            )
            for part, placed in zip(output.split([own.channels for own in self.targets], 1), self.targets, strict=True)
        )
