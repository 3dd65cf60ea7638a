"""Batch norm over the global batch.

torch's own runs on GPUs only, and cannot leave out the filler of a rank that has no samples.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from pipeline.ranks.placement import SILENCE_SECONDS, seconds
from pipeline.ranks.world import World


class SharedStatistics:
    def __init__(self) -> None:
        self.counts = True
        """Whether this rank's batch enters the statistics."""
        self._group: Any = None

    @contextlib.contextmanager
    def applied(self, module: torch.nn.Module, world: World) -> Iterator[None]:
        """Inside the block, the module's batch norm layers are synchronised. Its classes and state stay as they are."""
        # Under gloo it has a group of its own, since the gradients' reductions run at the same time, in their own
        # order. Two groups of NCCL that run at once can block each other.
        if world.device.type == "cpu":
            self._group = dist.new_group(timeout=timedelta(seconds=seconds(SILENCE_SECONDS)))
        layers = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
        for layer in layers:
            vars(layer)["forward"] = torch.compiler.disable(partial(self._forward, layer))
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["forward"]
        if self._group is not None:  # not after a failure, when the other ranks may be gone
            dist.destroy_process_group(self._group)
            self._group = None

    def _forward(self, layer: Any, batch: Tensor) -> Any:
        if not layer.training:
            return type(layer).forward(layer, batch)
        values = batch.to(torch.promote_types(batch.dtype, torch.float32))
        axes, shape = [0, *range(2, batch.ndim)], (-1, *[1] * (batch.ndim - 2))
        # Merged in float64, where taking the squared mean from the mean square loses nothing that matters.
        variance, mean = (part.double() for part in torch.var_mean(values, axes, correction=0))
        own = torch.stack([torch.ones_like(mean), mean, variance + mean * mean]) * (values[:, 0].numel() * self.counts)
        count, total, squares = _sum_over_ranks(own, self._group)
        count = count.detach().clamp(min=1)
        mean = total / count
        variance = (squares / count - mean * mean).clamp(min=0)
        if layer.track_running_stats:
            with torch.no_grad():
                layer.num_batches_tracked += 1
                share = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
                unbiased = variance * count / (count - 1).clamp(min=1)
                layer.running_mean.lerp_(mean.to(layer.running_mean.dtype), share)
                layer.running_var.lerp_(unbiased.to(layer.running_var.dtype), share)
        scale = (variance + layer.eps).rsqrt().to(values.dtype) * (1 if layer.weight is None else layer.weight)
        scaled = (values - mean.to(values.dtype).view(shape)) * scale.view(shape)
        return (scaled if layer.bias is None else scaled + layer.bias.view(shape)).to(batch.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, group: Any) -> Tensor:
        context.group, total = group, values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum_over_ranks(gradient, context.group), None


_sum_over_ranks: Any = _SumOverRanks.apply
