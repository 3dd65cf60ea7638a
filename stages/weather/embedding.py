"""One field's masked tokens as vectors, beside a first guess of what is hidden."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.tensors.tokens import from_tokens, to_tokens
from stages.weather.fields import INFO_WIDTH, FieldLayout
from stages.weather.samples import Tokens


class Embedded(NamedTuple):
    """All are `(batch, token, ...)`, with tokens in flat order: level, time, latitude, longitude."""

    vectors: Tensor
    guess: Tensor
    """`(..., point)`."""
    scale: Tensor
    """`(..., point)`: how far the truth usually lies from the guess."""
    differences: Tensor
    """`(..., step, point)`: from the guess to the steps around it, in units of the usual change."""


class Embedding(nn.Module):
    """Successive steps are nearly equal and their differences carry the signal, so those are embedded too."""

    change: Tensor
    position: Tensor

    def __init__(self, layout: FieldLayout, change: Sequence[float], width: int, reach: int, forcings: int) -> None:
        super().__init__()
        reach, points = min(reach, layout.counts[0] * layout.token[0] - 1), math.prod(layout.token)
        self.size, self.offsets = layout.token, [offset for offset in range(-reach, reach + 1) if offset]
        self.register_buffer("change", torch.tensor(change).view(-1, 1, 1, 1))
        self.register_buffer("position", harmonics([len(layout.levels), *layout.counts], width), persistent=False)
        self.values = nn.Linear((2 + len(self.offsets)) * points, width - INFO_WIDTH)
        self.forcings = nn.Linear(forcings * points, width - INFO_WIDTH, bias=False) if forcings else None
        self.info = nn.Linear(_info_features(torch.zeros(8)).numel(), INFO_WIDTH)

    def forward(self, tokens: Tokens) -> Embedded:
        known = from_tokens(tokens.known, 3)
        guess, last = first_guess(from_tokens(tokens.values, 3), known), known.shape[2] - 1
        steps = torch.arange(last + 1, device=guess.device)
        around = [(guess[:, :, (steps + offset).clamp(0, last)] - guess) / self.change for offset in self.offsets]
        features = to_tokens(torch.stack([guess, (~known).to(guess.dtype), *around]), self.size).movedim(0, 5)
        features = features.flatten(6).contiguous()
        vectors = self.values(features.flatten(5))
        if self.forcings is not None:
            vectors = vectors + self.forcings(tokens.forcings.flatten(4))[:, None]
        vectors = torch.cat([vectors, self.info(_info_features(tokens.info))], -1).flatten(1, 4) + self.position
        scale = torch.where(known.any(2, keepdim=True), self.change, 1.0).expand_as(guess)
        features = features.flatten(1, 4)
        scale = to_tokens(scale, self.size).flatten(5).flatten(1, 4)
        return Embedded(vectors, guess=features[:, :, 0], scale=scale, differences=features[:, :, 2:])


def first_guess(values: Tensor, known: Tensor) -> Tensor:
    """`(batch, level, time, lat, lon)`, with a straight line in time between the nearest known steps.

    Beyond the first and the last of those it stays at their value, and without any it is 0.
    """

    def nearest(order: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
        """For each step, the last known value so far in this order, and 1 over its distance, which is 0 for none."""
        value = torch.zeros_like(values[:, :, 0])
        away, found = torch.full_like(value, math.inf), []
        for step in order:
            value = values[:, :, step].where(known[:, :, step], value)
            away = (away + 1).masked_fill(known[:, :, step], 0)
            found.append((value, 1 / away.clamp(min=1)))
        return found

    steps = range(values.shape[2])
    pairs = zip(nearest(steps), reversed(nearest(steps[::-1])), strict=True)
    return torch.stack([a.lerp(b, (far / (near + far)).nan_to_num(0.0)) for (a, near), (b, far) in pairs], 2)


def harmonics(counts: Sequence[int], width: int) -> Tensor:
    """`(token, width)`: waves along each axis, at each token's middle. They are from four axes to two tokens long."""
    each, waves = width // (2 * len(counts)), []
    middles = torch.meshgrid(*((torch.arange(count) + 0.5) / count for count in counts), indexing="ij")
    for middle, count in zip(middles, counts, strict=True):
        angles = math.pi * middle.reshape(-1, 1) * torch.logspace(-1, math.log2(count), each, base=2)
        waves += [angles.sin(), angles.cos()] if count > 1 else [0 * angles] * 2
    return functional.pad(torch.cat(waves, 1), (0, width - 2 * each * len(counts)))


def _info_features(info: Tensor) -> Tensor:
    """Token info on a scale of about 1, and without a jump at midnight, the year's end or the date line."""
    year, day, hour, level, lat, lon, _, resolution = info.unbind(-1)
    angles = 2 * math.pi * torch.stack([day / 366, hour / 24, lat / 180, lon / 360], -1)
    plain = torch.stack([(year - 2000) / 1000, level.asinh() / 8, resolution.log1p()], -1)
    return torch.cat([plain, angles.sin(), angles.cos()], -1)
