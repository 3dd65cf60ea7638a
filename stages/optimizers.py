"""The common optimizers and schedules, described without importing torch. Defaults are torch's."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pydantic import NonNegativeFloat, PositiveFloat

from pipeline import Optimizer, Scheduler
from stages.arguments.options import ShareBelowOne

if TYPE_CHECKING:
    import torch


class Adam(Optimizer):
    """`torch.optim.Adam`."""

    lr: NonNegativeFloat = 1e-3
    betas: tuple[ShareBelowOne, ShareBelowOne] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    amsgrad: bool = False

    def build(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        import torch

        return _fused_in_float64(torch.optim.Adam(parameters, **dict(self)))


class AdamW(Adam):
    """`torch.optim.AdamW`."""

    weight_decay: NonNegativeFloat = 0.01

    def build(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        import torch

        return _fused_in_float64(torch.optim.AdamW(parameters, **dict(self)))


def _fused_in_float64(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """On a CPU, torch's fused update is several times as fast, which counts for a potential's batches of one frame.

    It rounds otherwise. In float32 that would show in the scores, so those models keep the plain update.
    """
    import torch

    for group in optimizer.param_groups:
        if all(own.dtype == torch.float64 and own.is_cpu and own.is_contiguous() for own in group["params"]):
            group["fused"] = True
    return optimizer


class SGD(Optimizer):
    """`torch.optim.SGD`."""

    lr: NonNegativeFloat = 1e-3
    momentum: NonNegativeFloat = 0.0
    weight_decay: NonNegativeFloat = 0.0
    nesterov: bool = False

    def build(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        import torch

        return torch.optim.SGD(parameters, **dict(self))


class Constant(Scheduler):
    """The configured rate, for a warm-up alone."""

    @property
    def spans_run(self) -> bool:
        return False

    def build(self, optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
        import torch

        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)


class Cosine(Scheduler):
    """Half a cosine, from the end of the warm-up down to `floor` times the rate at the end of the run."""

    floor: ShareBelowOne = 0.0

    def build(self, optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
        import torch

        start = self.warmup_steps // self.every if self.unit == "step" else 0

        def factor(step: int) -> float:
            progress = max(step - start, 0) / max(steps - start, 1)
            return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2

        return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
