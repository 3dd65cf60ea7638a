"""From a step's samples in the pool to a batch of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray

from pipeline.loader.crew import Crew
from pipeline.loader.epochs import Batch
from pipeline.loader.memory import Recycler
from pipeline.loader.samples import Samples
from pipeline.loader.schedule import Step
from pipeline.loader.shuffle import Ints
from pipeline.loader.slots import Slots, pick
from pipeline.loader.source import Source

_BUNDLE_BYTES = 4_000_000
_BYTES_A_THREAD = 3_000_000  # less is copied sooner than another thread wakes


class Assembler:
    def __init__(
        self,
        source: Source,
        samples: Samples,
        held: Mapping[str, NDArray[Any]],
        crop_order: Sequence[str],
        share: int,
        threads: int,
        pinned: bool,
    ) -> None:
        self._source, self._samples, self._held = source, samples, held
        self._origin_columns = [[axis.dim for axis in samples.crop].index(dim) for dim in crop_order]
        self._recyclers = {v.name: Recycler((share, *samples.shape_of(v)), v.dtype, pinned) for v in source.pooled}
        size = share * sum(math.prod(samples.shape_of(v)) * v.dtype.itemsize for v in source.pooled)
        self.bundle = min(max(_BUNDLE_BYTES // size, 1), 8)
        """How many batches are worth handing over at once."""
        self._parts = max(min(size // _BYTES_A_THREAD, threads, share), 1)

    def assemble(self, slots: Slots, where: Ints, step: Step, crew: Crew) -> Batch:
        """`where` is each sample's slot. A large batch is shared out among the crew."""
        count = len(where)
        taken = {name: recycler.take(count) for name, recycler in self._recyclers.items()}

        def gather(nth: int) -> None:
            part = slice(count * nth // self._parts, count * (nth + 1) // self._parts)
            for name, (array, _) in taken.items():
                slots.gather(name, where, step, part, array)

        others = [crew.submit(partial(gather, nth), urgent=True) for nth in range(1, self._parts)]
        gather(0)
        crew.wait(others, do_any=False)
        batch = {name: tensor for name, (_, tensor) in taken.items()}
        for variable in self._source.held:
            batch[variable.name] = torch.from_numpy(pick(self._samples, variable, self._held[variable.name], step))
        batch["index"] = torch.from_numpy(step.row.copy())
        if self._samples.inside:
            batch["offset"] = torch.from_numpy(step.offset.copy())
        if self._samples.crop:
            batch["origin"] = torch.from_numpy(step.origin[:, self._origin_columns].copy())
        return batch


def uploader(device: torch.device) -> Callable[[Batch], Callable[[], Batch]]:
    """Copies to a device in two halves: one starts the copy ahead of time, and its result awaits it.

    On a GPU the copy runs on a stream of its own, beside the step before.
    """
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(batch: Batch) -> Callable[[], Batch]:
        if stream is None:
            moved = batch if device.type == "cpu" else {name: tensor.to(device) for name, tensor in batch.items()}
            return lambda: moved
        with torch.cuda.stream(stream):
            moved = {name: tensor.to(stream.device, non_blocking=True) for name, tensor in batch.items()}
        copied = stream.record_event()

        def finish() -> Batch:
            current = torch.cuda.current_stream(stream.device)
            current.wait_event(copied)
            for tensor in moved.values():
                tensor.record_stream(current)  # or its memory could be reused while the step still reads it
            return moved

        return finish

    return start
