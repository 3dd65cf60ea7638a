"""The common optimizers and schedules, described without importing torch. Defaults are torch's."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from pipeline import Optimizer, Scheduler

if TYPE_CHECKING:
    import torch

Share = Annotated[float, Field(ge=0, lt=1)]


class Adam(Optimizer):
    """`torch.optim.Adam`."""

    lr: NonNegativeFloat = 1e-3
    betas: tuple[Share, Share] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    amsgrad: bool = False

    def build(self, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        import torch

        return torch.optim.Adam(parameters, **dict(self))


class AdamW(Adam):
    """`torch.optim.AdamW`."""

    weight_decay: NonNegativeFloat = 0.01

    def build(self, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        import torch

        return torch.optim.AdamW(parameters, **dict(self))


class SGD(Optimizer):
    """`torch.optim.SGD`."""

    lr: NonNegativeFloat = 1e-3
    momentum: NonNegativeFloat = 0.0
    weight_decay: NonNegativeFloat = 0.0
    nesterov: bool = False

    def build(self, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        import torch

        return torch.optim.SGD(parameters, **dict(self))


class Cosine(Scheduler):
    """A linear warm-up, then half a cosine down to `floor` times the rate at the end of the run."""

    warmup_steps: NonNegativeInt = 0
    floor: Share = 0.0

    def build(self, optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
        import torch

        def factor(step: int) -> float:
            if step < self.warmup_steps:
                return (step + 1) / (self.warmup_steps + 1)
            progress = (step - self.warmup_steps) / max(steps - self.warmup_steps, 1)
            return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2

        return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
