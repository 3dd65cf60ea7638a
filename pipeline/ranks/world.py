"""A rank's view of the job that it is part of."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pipeline import devices
from pipeline.errors import ConfigError
from pipeline.events import Event, Listener
from pipeline.graph.stage import Resources
from pipeline.ranks.placement import Placement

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
        return {name: devices.send(tensor, self.device) for name, tensor in batch.items()}

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks, on every rank. May reuse the memory of `values`."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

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


def choose_device(resources: Resources, place: Placement) -> torch.device:
    gpus = torch.cuda.device_count()
    if resources.device == "cpu" or (resources.device == "auto" and not gpus):
        return torch.device("cpu")
    # With --gpus-per-task, SLURM shows each rank only its own.
    bound = gpus == 1 and ("SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", ""))
    if place.local_size > gpus and not (bound and place.port):
        fewer = f"start {gpus} a machine, or " if gpus else ""
        message = f"{place.local_size} ranks need a GPU each, and this machine has {gpus}"
        raise ConfigError(message, hint=fewer + "set resources: {device: cpu}", field="resources")
    device = torch.device("cuda", place.local_rank % gpus)
    torch.cuda.set_device(device)
    return device
