"""The copies of a model, one on each rank, and all that they tell each other in a step.

The loop and its stepper speak only to `Replicas`, and so read the same for one rank as for many.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from pipeline.loader.dataset import Batch
from pipeline.models.task import Step
from pipeline.ranks.world import World
from pipeline.training.batchnorm import SharedStatistics
from pipeline.training.feed import Feed
from pipeline.training.objective import Objective, Scalar, scalar

_MOST_SUMS = 8  # the loss, its count, and the votes


class Replicas:
    """A model on one rank, which has nobody to agree with."""

    def __init__(self, objective: Objective, world: World) -> None:
        self.objective, self.world = objective, world

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """Steps are taken inside this block."""
        yield

    def share_buffers(self) -> None:
        """Give every copy the running statistics of rank 0, since each has seen its own last batch."""

    def clear_gradients(self) -> None:
        self.objective.zero_grad(set_to_none=True)

    def accumulating(self) -> contextlib.AbstractContextManager[None]:
        """Inside the block, gradients stay on this rank, since another part of its share will follow."""
        return contextlib.nullcontext()

    def forward(self, part: Batch, step: Step) -> tuple[Tensor, Any, Mapping[str, Any]]:
        """The loss's sum, its count and the task's figures, for a part of this rank's share of a batch."""
        return self.objective.forward(part if len(part["index"]) else None, step)

    def backward(self, loss: Tensor, sums: Sequence[Scalar]) -> list[Scalar]:
        """Take a step's last backward pass, which averages the ranks' gradients. Returns `sums` over all ranks."""
        loss.backward()
        return list(sums)

    def total(self, number: Scalar) -> Scalar:
        """The sum over all ranks, for which they wait on each other."""
        return number


class DataParallel(Replicas):
    """A model on several ranks, under torch's DDP."""

    def __init__(self, objective: Objective, world: World, feed: Feed, sync_batch_norm: bool) -> None:
        super().__init__(objective, world)
        self._feed = feed
        self._statistics = SharedStatistics() if sync_batch_norm else None
        self._tallied = _Tallied(objective).to(world.device)
        self._wrapped: Any = None
        self._carrier: Any = None

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._statistics:
                stack.enter_context(self._statistics.applied(self.objective.model, self.world))
            # Looking for unused parameters also keeps DDP from regrouping them after its first step,
            # which would change the order of sums, and so the bits, of a resumed run.
            self._wrapped = DistributedDataParallel(self._tallied, find_unused_parameters=True)
            stack.callback(setattr, self, "_wrapped", None)  # its hooks leave the parameters with it
            yield

    def share_buffers(self) -> None:
        for buffer in self.objective.model.buffers():
            dense = buffer.contiguous()  # NCCL refuses any other, and gloo would copy the wrong elements
            dist.broadcast(dense, 0)
            if dense is not buffer:
                buffer.copy_(dense)

    def clear_gradients(self) -> None:
        self._tallied.zero_grad(set_to_none=True)

    def accumulating(self) -> contextlib.AbstractContextManager[None]:
        unsynchronised: contextlib.AbstractContextManager[None] = self._wrapped.no_sync()
        return unsynchronised

    def forward(self, part: Batch, step: Step) -> tuple[Tensor, Any, Mapping[str, Any]]:
        has_samples = len(part["index"]) > 0
        given = part if has_samples else None
        if self._statistics:
            # Running the model marks its parameters as used, so a rank without samples does it only for batch norm.
            self._statistics.counts = has_samples
            given = part if has_samples else self._feed.filler
        loss, count, figures, self._carrier = self._wrapped(given, step)
        return loss, count, figures

    def backward(self, loss: Tensor, sums: Sequence[Scalar]) -> list[Scalar]:
        """The sums travel as the gradient of the tally, so that they need no collective of their own."""
        tally = self._tallied.tally
        shares = [number * self.world.size for number in sums]  # DDP takes their mean
        padded = self._vector([*shares, *[0.0] * (len(tally) - len(sums))])
        torch.autograd.backward([loss, self._carrier], [None, padded.to(tally.dtype)])
        self._carrier = None
        assert tally.grad is not None
        totals = tally.grad.tolist() if tally.is_cpu else list(tally.grad.double())
        return totals[: len(sums)]

    def total(self, number: Scalar) -> Scalar:
        return scalar(self.world.sum(self._vector([number]))[0])

    def _vector(self, numbers: list[Scalar]) -> Tensor:
        """On a GPU some are tensors, and neither reading those nor copying the others there may stall it."""
        device = self.world.device
        if device.type == "cpu":
            return torch.tensor(numbers, dtype=torch.float64)
        return torch.stack([torch.zeros((), dtype=torch.float64, device=device) + number for number in numbers])


def replicate(objective: Objective, world: World, feed: Feed, sync_batch_norm: bool) -> Replicas:
    if world.size == 1:
        return Replicas(objective, world)
    return DataParallel(objective, world, feed, sync_batch_norm)


class _Tallied(torch.nn.Module):
    """An objective with one more parameter, whose gradient carries a step's sums between the ranks."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective
        # Being of the model's type, it shares a bucket with the model's gradients.
        self.tally = torch.nn.Parameter(torch.zeros(_MOST_SUMS, dtype=objective.float_type))

    def forward(self, batch: Batch | None, step: Step) -> tuple[Tensor, Any, Mapping[str, Any], Tensor]:
        """DDP must find the tally among the outputs."""
        return *self.objective.forward(batch, step), self.tally.clone()
