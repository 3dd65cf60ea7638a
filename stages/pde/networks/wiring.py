"""Between what a task passes and a network from `(batch, channel, *grid)` to the like."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stages.tensors.channels import Layout, channels_of, fold, unfold


class Stepping(nn.Module):
    """For `forecast`: history and context become channels, and the network gives the change from the last step."""

    change: Tensor

    def __init__(self, network: nn.Module, change: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("change", torch.tensor(change))

    def forward(self, history: Tensor, context: Tensor | None = None) -> Tensor:
        fields = history.flatten(1, 2)
        step: Tensor = self.network(fields if context is None else torch.cat([fields, context], dim=1))
        return history[:, -1] + step * self.change.view(-1, *[1] * (step.ndim - 2))


class Mapping(nn.Module):
    """For `supervised`: the inputs become channels, repeated along axes that they lack, and channels the targets."""

    def __init__(self, network: nn.Module, inputs: Sequence[Layout], targets: Sequence[Layout], sides: Layout) -> None:
        super().__init__()
        self.network, self.inputs, self.targets, self.sides = network, inputs, targets, sides

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        grid, sides, parts = list(self.sides), dict(self.sides), []
        for tensor, layout in zip(tensors, self.inputs, strict=True):
            sides |= zip(layout, tensor.shape[1:], strict=True)  # the inputs may have another resolution
            parts.append(fold(tensor.float(), layout, grid))
        output = self.network(torch.cat([part.expand(-1, -1, *(sides[dim] for dim in grid)) for part in parts], dim=1))
        found = output.split([channels_of(layout, grid) for layout in self.targets], 1)
        return tuple(unfold(part, layout, grid) for part, layout in zip(found, self.targets, strict=True))
