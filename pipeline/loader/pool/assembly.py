"""From a bundle's samples in the pool to batches of tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.arrays.boxes import Ints
from pipeline.loader.epochs import Batch
from pipeline.loader.order.samples import Samples
from pipeline.loader.order.schedule import Bundle
from pipeline.loader.pool.memory import Recycler, as_tensor
from pipeline.loader.pool.slots import Slots, pick
from pipeline.loader.variables import Variables

_BUNDLE_BYTES = 4_000_000
_LONGEST_BUNDLE = 8
_BYTES_A_THREAD = 3_000_000  # less is copied sooner than another thread wakes


class Assembler:
    def __init__(
        self,
        variables: Variables,
        samples: Samples,
        held: Mapping[str, NDArray[Any]],
        crop_order: Sequence[str],
        share: int,
        threads: int,
        pinned: bool,
    ) -> None:
        self._variables, self._samples, self._held = variables, samples, held
        self._origin_columns = [[axis.dim for axis in samples.crop].index(dim) for dim in crop_order]
        size = share * sum(
            math.prod(samples.shape_of(v)) * v.dtype.itemsize for v in (*variables.pooled, *variables.held)
        )
        self.longest = min(max(_BUNDLE_BYTES // size, 1), _LONGEST_BUNDLE)
        """How many batches are worth gathering at once."""
        self._parts = max(min(size // _BYTES_A_THREAD, threads, share), 1)
        self._recyclers = {
            v.name: Recycler((self.longest * share, *samples.shape_of(v)), v.dtype, pinned) for v in variables.pooled
        }

    def assemble(
        self, slots: Slots, where: Ints, bundle: Bundle
    ) -> tuple[list[Callable[[], None]], Callable[[], list[Batch]]]:
        """The copies that make a bundle, and what gives its batches after them. `where` is each sample's slot."""
        count = len(where)
        pooled = {name: recycler.take(count) for name, recycler in self._recyclers.items()}
        others: dict[str, NDArray[Any]] = {}

        def copy(nth: int) -> None:
            part = slice(count * nth // self._parts, count * (nth + 1) // self._parts)
            for name, array in pooled.items():
                slots.gather(name, where, bundle, part, array)
            if not nth:
                others.update(self._describe(bundle))

        def batches() -> list[Batch]:
            arrays = [*pooled.items(), *others.items()]
            return [
                {name: as_tensor(array, start, stop) for name, array in arrays}
                for start, stop in itertools.pairwise(bundle.edges)
            ]

        return [partial(copy, nth) for nth in range(self._parts)], batches

    def _describe(self, bundle: Bundle) -> dict[str, NDArray[Any]]:
        """What comes with the samples' data: static variables, coordinates, and where each sample lies."""
        found = {v.name: pick(self._samples, v, self._held[v.name], bundle) for v in self._variables.held}
        found["index"] = bundle.row.copy()
        if self._samples.inside:
            found["offset"] = bundle.offset.copy()
        if self._samples.crop:
            found["origin"] = np.ascontiguousarray(bundle.origin[:, self._origin_columns])
        return found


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
