"""Between what a task passes and a network from `(batch, channel, *grid)` to the like. `ports.py` has the forms."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pipeline import ConfigError
from stages.tensors.channels import Layout, channels_of, fold, unfold


def tendencies(earlier: Tensor, last: Tensor, change: Tensor) -> Tensor:
    """The earlier steps of a history as differences to the last, in units of the usual `change`; and then the last.

    Successive steps are nearly equal, and their differences carry the signal.
    """
    return torch.cat([(earlier - last) / change, last], dim=1)


class Stepping(nn.Module):
    """For `forecast`: history and context become channels, and the network gives the change from the last step.

    Any further channels that it gives are diagnostic, and are taken as they are.
    """

    change: Tensor

    def __init__(self, network: nn.Module, change: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("change", torch.tensor(change))

    def forward(self, history: Tensor, context: Tensor | None = None) -> Tensor:
        change = self.change.view(-1, *[1] * (history.ndim - 3))
        step = self.step(history, change, context)
        stepped = history[:, -1] + step[:, : len(change)] * change
        return torch.cat([stepped, step[:, len(change) :]], dim=1) if step.shape[1] > len(change) else stepped

    def step(self, history: Tensor, change: Tensor, context: Tensor | None) -> Tensor:
        fields = history.flatten(1, 2)
        step: Tensor = self.network(fields if context is None else torch.cat([fields, context], dim=1))
        return step


class TendencyStepping(Stepping):
    """The network is shown the history's `tendencies`. Untrained, it is persistence.

    A weighted sum of those goes straight to the output, and need not squeeze through the network.
    """

    def __init__(self, network: nn.Module, change: Sequence[float], history: int) -> None:
        super().__init__(network, change)
        self.direct = nn.Parameter(torch.zeros(history, len(change)))
        last_layer = [layer for layer in network.modules() if list(layer.parameters(recurse=False))][-1]
        for parameter in last_layer.parameters():
            nn.init.zeros_(parameter)

    def step(self, history: Tensor, change: Tensor, context: Tensor | None) -> Tensor:
        last = history[:, -1:]
        features = tendencies(history[:, :-1], last, change)
        step = super().step(features, change, context)
        direct = (features * self.direct.view(-1, *change.shape)).sum(1)
        return torch.cat([step[:, : len(change)] + direct, step[:, len(change) :]], dim=1)


class Located(nn.Module):
    """Gives a network further channels, which are learnt for each point."""

    def __init__(self, network: nn.Module, channels: int, grid: Sequence[int]) -> None:
        super().__init__()
        self.position = nn.Parameter(0.1 * torch.randn(channels, *grid))
        self.network = network

    def forward(self, fields: Tensor) -> Tensor:
        located = torch.cat([fields, self.position.expand(fields.shape[0], *self.position.shape)], dim=1)
        if located.ndim == 4:  # convolutions are faster so
            located = located.contiguous(memory_format=torch.channels_last)
        found: Tensor = self.network(located)
        return found


class Folding(nn.Module):
    """The inputs become channels, repeated along axes that they lack, and channels become the outputs.

    The network gives either fields, which are averaged along the axes that an output lacks, or `(batch, channel)`.
    """

    def __init__(
        self, network: nn.Module, inputs: Sequence[Layout], outputs: Sequence[Layout], sides: Layout, as_tuple: bool
    ) -> None:
        super().__init__()
        self.network = network
        self.inputs, self.outputs = inputs, outputs
        self.sides, self.as_tuple = sides, as_tuple

    def forward(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        self._check(tensors)
        grid, sides, parts = list(self.sides), dict(self.sides), []
        for tensor, layout in zip(tensors, self.inputs, strict=True):
            sides |= zip(layout, tensor.shape[1:], strict=True)  # the inputs may have another resolution
            parts.append(fold(tensor.float(), layout, grid))
        output = self.network(torch.cat([part.expand(-1, -1, *(sides[dim] for dim in grid)) for part in parts], dim=1))
        found = []
        widths = [channels_of(layout, grid) for layout in self.outputs]
        for part, layout in zip(output.split(widths, 1), self.outputs, strict=True):
            lacking = [2 + i for i, dim in enumerate(grid) if dim not in layout and part.ndim > 2]
            averaged = part.mean(lacking) if lacking else part
            found.append(unfold(averaged, layout, [dim for dim in grid if dim in layout]))
        return tuple(found) if self.as_tuple else found[0]

    def _check(self, tensors: Sequence[Tensor]) -> None:
        def form(layout: Layout, shape: Sequence[int]) -> list[int | None]:
            return [None if dim in self.sides else size for dim, size in zip(layout, shape, strict=False)]

        fits = len(tensors) == len(self.inputs) and all(
            tensor.ndim == 1 + len(layout) and form(layout, tensor.shape[1:]) == form(layout, list(layout.values()))
            for tensor, layout in zip(tensors, self.inputs, strict=True)
        )
        if not fits:
            raise ConfigError(
                f"the network was built for samples of {', '.join(str(dict(own)) for own in self.inputs)}, "
                f"and the task gives it a batch of {', '.join(str(tuple(own.shape)) for own in tensors)}",
                hint="define `spec` on the task, with the axes of one sample as the model gets it",
                field="task",
            )
