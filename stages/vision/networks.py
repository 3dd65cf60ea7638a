"""ShuffleNetV2 (Ma et al., 2018) and a small CNN. Both map `(batch, channel, height, width)` to logits."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

_LAST_SIDE = 4


def shuffle_channels(values: Tensor) -> Tensor:
    """Interleave the two halves of the channels."""
    return torch.unflatten(values, 1, (2, -1)).transpose(1, 2).flatten(1, 2)


def _convolution(before: int, after: int, kernel: int = 1, stride: int = 1, depthwise: bool = False) -> list[nn.Module]:
    layer = nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=before if depthwise else 1, bias=False)
    return [layer, nn.BatchNorm2d(after), *([] if depthwise else [nn.ReLU(inplace=True)])]


def _branch(before: int, after: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        *_convolution(before, after),
        *_convolution(after, after, 3, stride, depthwise=True),
        *_convolution(after, after),
    )


class SqueezeExcitation(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.squeeze, self.excite = nn.Linear(width, width // 2), nn.Linear(width // 2, width)

    def forward(self, values: Tensor) -> Tensor:
        gates: Tensor = self.excite(self.squeeze(values.mean((2, 3))).relu()).sigmoid()
        return values * gates[:, :, None, None]


class BasicUnit(nn.Module):
    """Half of the channels pass, and the others are convolved."""

    def __init__(self, width: int, se: bool, residual: bool) -> None:
        super().__init__()
        self.branch, self.residual = _branch(width // 2, width // 2, 1), residual
        self.se = SqueezeExcitation(width // 2) if se else nn.Identity()

    def forward(self, values: Tensor) -> Tensor:
        passed, taken = values.chunk(2, dim=1)
        changed = self.se(self.branch(taken))
        return shuffle_channels(torch.cat([passed, changed + taken if self.residual else changed], dim=1))


class DownsamplingUnit(nn.Module):
    """Two branches see all channels, and halve the sides."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.side = nn.Sequential(
            *_convolution(before, before, 3, 2, depthwise=True), *_convolution(before, after // 2)
        )
        self.branch = _branch(before, after // 2, 2)

    def forward(self, values: Tensor) -> Tensor:
        return shuffle_channels(torch.cat([self.side(values), self.branch(values)], dim=1))


class ShuffleNet(nn.Module):
    def __init__(
        self, channels: int, classes: int, widths: Sequence[int], units: Sequence[int], se: bool, residual: bool
    ) -> None:
        """`widths` are those of the stem, of each stage and of the head."""
        super().__init__()
        self.stem = nn.Sequential(*_convolution(channels, widths[0], 3, 2), nn.MaxPool2d(3, 2, 1))
        self.stages = nn.Sequential()
        for (before, after), count in zip(pairwise(widths[:-1]), units, strict=True):
            basic = (BasicUnit(after, se, residual) for _ in range(count))
            self.stages.append(nn.Sequential(DownsamplingUnit(before, after), *basic))
        self.widen = nn.Sequential(*_convolution(widths[-2], widths[-1]))
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.widen(self.stages(self.stem(images))).mean((2, 3)))
        return logits


class Pooling(nn.Module):
    """Adaptive average pooling as two matrices. torch's own has no deterministic gradient on a GPU."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.height, self.width = height, width

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = (torch.eye(side, device=images.device, dtype=images.dtype) for side in images.shape[2:])
        pool = nn.functional.adaptive_avg_pool1d
        return pool(rows, self.height).T @ images @ pool(columns, self.width)


class ConvNet(nn.Module):
    def __init__(self, shape: Sequence[int], classes: int, widths: Sequence[int], hidden: int, dropout: float) -> None:
        """`shape` is that of one image."""
        super().__init__()
        channels, *sides = shape
        self.blocks = nn.Sequential()
        for before, after in pairwise([channels, *widths]):
            # Pooling first leaves a quarter of the work to the layers after it.
            pool = nn.MaxPool2d(2, ceil_mode=True)
            convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
            self.blocks.append(nn.Sequential(convolution, pool, nn.BatchNorm2d(after), nn.ReLU(inplace=True)))
            sides = [-(-side // 2) for side in sides]
        height, width = (min(side, _LAST_SIDE) for side in sides)
        self.pool = nn.Identity() if [height, width] == sides else Pooling(height, width)
        self.hidden = nn.Linear(widths[-1] * height * width, hidden)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(hidden, classes)

    def forward(self, images: Tensor) -> Tensor:
        # Pooling is several times faster on a CPU with the channels last. One channel is laid out both ways at
        # once, and `contiguous` would leave it as it is.
        images = images.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)
        features = self.pool(self.blocks(images)).flatten(1)
        logits: Tensor = self.head(self.dropout(self.hidden(features).relu()))
        return logits
