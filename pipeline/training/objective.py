"""What a step differentiates."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.errors import ConfigError
from pipeline.loader.dataset import Batch
from pipeline.models.task import Step, Task

Scalar = Any
"""A float; or a tensor of one number on a GPU, where reading it would wait for the device."""


class Objective(torch.nn.Module):
    """A task's whole step as one forward pass, so that under DDP it may call the model and its parts as it likes."""

    def __init__(self, model: torch.nn.Module, task: Task, patch: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self.model, self._task, self._patch = model, task, patch
        # Gives a constant loss a backward pass. Being otherwise unused, it also keeps DDP from advising
        # against the search for unused parameters.
        self.anchor = torch.nn.Parameter(torch.zeros(()))
        is_double = any(parameter.dtype == torch.float64 for parameter in model.parameters())
        self.float_type = torch.float64 if is_double else torch.float32

    def forward(self, batch: Batch | None, step: Step) -> tuple[Tensor, Any, Mapping[str, Any]]:
        """The loss's sum, its count and the task's figures. Without a batch, the model is not run."""
        if batch is None:
            return 0 * self.anchor, 0, {}
        returned: Any = self._task.training_step(self.model, self._task.training_batch(batch, step), step)
        if not (isinstance(returned, tuple) and len(returned) in (2, 3) and getattr(returned[0], "ndim", None) == 0):
            raise ConfigError(
                f"{type(self._task).__name__}.training_step must return the loss's sum and its count",
                hint="return losses.sum(), losses.numel()",
                field="task",
            )
        loss, count = returned[:2]
        figures = returned[2] if len(returned) == 3 else {}
        if isinstance(count, Tensor):
            count = count.detach()
        if self._patch and count:
            loss = self._patch(loss / count) * count
        if not loss.requires_grad:
            if count and torch.is_grad_enabled():
                hint = "compute it from the model's output, without detach() or item()"
                raise ConfigError(f"the loss does not depend on the parameters of '{step.optimizer}'", hint=hint)
            loss = loss + 0 * self.anchor
        return loss.to(torch.promote_types(loss.dtype, torch.float32)), count, figures


def scalar(value: Any) -> Scalar:
    """A float wherever that means no wait for a device, since Python's arithmetic is far faster than a tensor's."""
    if not isinstance(value, Tensor):
        return float(value)
    return value.item() if value.is_cpu else value.detach().double()


def floats(numbers: list[Scalar]) -> list[float]:
    """All those that are on a device come back together."""
    tensors = [number for number in numbers if isinstance(number, Tensor)]
    values = iter(torch.stack(tensors).tolist() if tensors else ())
    return [float(next(values) if isinstance(number, Tensor) else number) for number in numbers]
