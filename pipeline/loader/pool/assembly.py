"""From a bundle's samples in the pool to batches of tensors."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from pipeline import core, devices
from pipeline.loader.epochs import Batch
from pipeline.loader.order.samples import Samples
from pipeline.loader.order.schedule import Bundle
from pipeline.loader.pool.columns import Held
from pipeline.loader.pool.holding import Holding
from pipeline.loader.pool.memory import Recycler, cut
from pipeline.loader.pool.rolling import BUNDLES_AHEAD
from pipeline.loader.variables import Variables

_BUNDLE_BYTES = 8_000_000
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
        self._held = {v.name: Held(v, samples, held[v.name]) for v in variables.held}
        dims = [axis.dim for axis in samples.crop]
        self._origin_columns = None if dims == list(crop_order) else [dims.index(dim) for dim in crop_order]
        entries = {v.name: (samples.shape_of(v), v.delivered) for v in (*variables.pooled, *variables.held)}
        size = share * sum(math.prod(shape) * dtype.itemsize for shape, dtype in entries.values())
        self.longest = min(max(_BUNDLE_BYTES // size, 1), _LONGEST_BUNDLE)
        """How many batches are worth making at once."""
        self._parts = max(min(size // _BYTES_A_THREAD, math.ceil(threads / BUNDLES_AHEAD), share), 1)
        self.recyclers = {
            name: Recycler((self.longest * share, *shape), dtype, pinned) for name, (shape, dtype) in entries.items()
        }
        self._held_recyclers = [self.recyclers[name] for name in self._held]
        self._place_names, self._pinned = list(place_entries(samples)), pinned

    def assemble(self, holding: Holding, bundle: Bundle) -> tuple[list[Callable[[], None]], Callable[[], list[Batch]]]:
        """The copies that make a bundle, which may run together, and what gives its batches after them."""
        count = len(bundle.row)
        pooled, copies = holding.take(bundle)
        others = [recycler.take(count) for recycler in self._held_recyclers]
        arrays = dict(zip(self.recyclers, pooled + others, strict=True))
        copies += [held.copy(bundle, arrays[name]) for name, held in self._held.items()]
        edges = [count * nth // self._parts for nth in range(self._parts + 1)] if copies else []
        gather = functools.partial(core.engine().gather, tuple(copies))

        def batches() -> list[Batch]:
            tensors = [recycler.tensors(arrays[name], bundle.edges) for name, recycler in self.recyclers.items()]
            tensors += self._places(bundle)
            names = [*arrays, *self._place_names]
            return [dict(zip(names, batch, strict=True)) for batch in zip(*tensors, strict=True)]

        return [functools.partial(gather, *part) for part in itertools.pairwise(edges)], batches

    def _places(self, bundle: Bundle) -> list[Iterable[torch.Tensor]]:
        """Each of `place_entries`, batch by batch."""
        origin = bundle.origin if self._origin_columns is None else bundle.origin.take(self._origin_columns, axis=1)
        places = {"index": bundle.row, "offset": bundle.offset, "origin": origin}
        tensors = [cut(places[name], bundle.edges) for name in self._place_names]
        return [map(torch.Tensor.pin_memory, own) for own in tensors] if self._pinned else tensors


def place_entries(samples: Samples) -> dict[str, tuple[int, ...]]:
    """The entries of a batch that say where each sample lies, with their shapes for one sample."""
    entries: dict[str, tuple[int, ...]] = {"index": ()}
    entries |= {"offset": ()} if samples.inside else {}
    return entries | ({"origin": (len(samples.crop),)} if samples.crop else {})


@functools.cache
def _copy_stream(process: int, index: int) -> torch.cuda.Stream:
    """One for all epochs, since torch keeps the memory that each stream has used for that stream alone."""
    return torch.cuda.Stream(index)


def uploader(device: torch.device) -> Callable[[Batch], Callable[[], Batch]]:
    """Copies to a device in two halves: one starts the copy ahead of time, and its result awaits it.

    On a GPU the copy runs on a stream of its own, beside the step before.
    """
    stream = None
    if device.type == "cuda":
        stream = _copy_stream(os.getpid(), torch.cuda.current_device() if device.index is None else device.index)

    def start(batch: Batch) -> Callable[[], Batch]:
        if stream is None:
            moved = batch if device.type == "cpu" else {name: devices.send(own, device) for name, own in batch.items()}
            return lambda: moved
        torch.cuda.set_device(stream.device)  # or this thread would make a context on the first GPU
        with torch.cuda.stream(stream):
            moved = {name: devices.send(tensor, stream.device) for name, tensor in batch.items()}
        copied = stream.record_event()

        def finish() -> Batch:
            current = torch.cuda.current_stream(stream.device)
            current.wait_event(copied)
            for tensor in moved.values():
                tensor.record_stream(current)  # or its memory could be reused while the step still reads it
            return moved

        return finish

    return start
