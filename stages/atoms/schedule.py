"""DeePMD's schedule for the learning rate."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field, PositiveInt

from pipeline import Scheduler

if TYPE_CHECKING:
    import torch


class ExponentialDecay(Scheduler):
    """Stairs that fall by one factor each, and would reach `floor` times the rate at the end of the run."""

    floor: Annotated[float, Field(gt=0, le=1)] = 1e-5
    """DeePMD's `stop_lr` over its `start_lr`."""
    decay_steps: PositiveInt = 5000
    """The length of a stair. A run that is no longer than one gets stairs of 100 steps, or a hundred stairs."""

    def build(self, optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
        import torch

        if self.decay_steps < steps:
            stair = self.decay_steps
        elif steps // 10 > 100:
            stair = 100
        else:
            stair = steps // 100 + 1
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.floor ** (step // stair * stair / steps))
