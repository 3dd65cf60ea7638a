"""A rank's view of the job that it is part of."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pipeline import devices
from pipeline.events import Event, Listener
from pipeline.graph.stage import Resources
from pipeline.ranks.placement import Placement, TooFewGpus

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
    gpus = 0 if resources.device == "cpu" else usable_gpus()
    if not gpus and resources.device != "cuda":
        return torch.device("cpu")
    if place.local_size > gpus and not (gpus == 1 and place.has_own_gpu):
        fewer = f"start {gpus} a machine, or " if gpus else ""
        message = f"{place.local_size} ranks need a GPU each, and this machine has {gpus}"
        error = TooFewGpus(message, hint=fewer + "set resources: {device: cpu}", field="resources")
        error.gpus = gpus
        raise error
    if place.local_size > gpus:
        warnings.warn(
            "SLURM shows each rank only its own GPU, and NCCL often fails then with 'invalid device ordinal'; "
            "ask for --gpus-per-node instead of --gpus-per-task, or add --gpu-bind=none",
            stacklevel=1,
        )
    device = torch.device("cuda", place.local_rank % gpus)
    torch.cuda.set_device(device)
    return device


def usable_gpus() -> int:
    """torch also counts GPUs on which CUDA cannot start."""
    count = torch.cuda.device_count()
    if count and not torch.cuda.is_available():
        cause = "the driver may be too old for this build of torch"
        warnings.warn(f"this machine has a GPU, but CUDA cannot start, so it is not used: {cause}", stacklevel=1)
        return 0
    return count


def release_memory(device: torch.device) -> None:
    """Hand back what torch keeps for reuse, since the ranks of a later stage are other processes."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
