"""A rank's view of the job that it is part of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pipeline.errors import ConfigError
from pipeline.events import Event, Listener
from pipeline.graph.stage import Resources

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    listener: Listener

    def emit(self, event: Event) -> None:
        """Report an event. Only rank 0's are heard."""
        if self.rank == 0:
            self.listener(event)

    def place(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks, on every rank. May reuse the memory of `values`."""
        if self.size == 1:
            return values
        total = values.to(self.device)
        dist.all_reduce(total)
        return total.to(values.device)

    def share(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in order, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values


def choose_device(resources: Resources, local_rank: int) -> torch.device:
    gpus = torch.cuda.device_count()
    if resources.device == "cpu" or (resources.device == "auto" and not gpus):
        return torch.device("cpu")
    if resources.ranks > gpus:
        raise ConfigError(
            f"{resources.ranks} ranks need a GPU each, and this machine has {gpus}",
            hint=f"set resources: {{ranks: {gpus}}}, or {{device: cpu}}" if gpus else "set resources: {device: cpu}",
            field="resources",
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
