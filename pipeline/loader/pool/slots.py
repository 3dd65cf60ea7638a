"""The pool's memory: equal slots that pieces are decoded into, and batches gathered from."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.boxes import Ints, Wait
from pipeline.loader.order.blocks import Blocks
from pipeline.loader.order.samples import Samples
from pipeline.loader.order.schedule import Bundle
from pipeline.loader.pool.columns import Column, Cropped, Decoded, Mapped, Narrow, Read
from pipeline.loader.pool.shared import SharedSlots
from pipeline.loader.variables import Variable, Variables
from pipeline.storage import descriptors, urls
from pipeline.zarr.mapped import MappedArray
from pipeline.zarr.sharded import ShardedArray

_SMALLEST_MAPPED_SAMPLE = 1 << 17  # smaller ones are quicker to gather all at once, from a copy
_NARROW_SHARE = 0.1  # of the pool, that narrow variables may add to it
_MAPS_A_SLOT = 2  # a piece may straddle two shards, and each map holds a file descriptor


class Slots:
    """With `shared_as`, they are those of every process of this machine that gives the same name."""

    def __init__(self, variables: Variables, blocks: Blocks, count: int, shared_as: str | None = None) -> None:
        self.count = count
        self._local = urls.is_local(variables.group.url)
        self._shared = None
        if shared_as:
            self._shared = SharedSlots.join(shared_as, count, blocks.slot_bytes, len(variables.pooled))
        self._columns = {variable.name: self._column(variables, variable, blocks) for variable in variables.pooled}

    def _column(self, variables: Variables, variable: Variable, blocks: Blocks) -> Column:
        reader, samples, count = variables.reader(variable), blocks.samples, self.count
        if blocks.resident:
            return Decoded(reader, variable, blocks, count, self._shared.allocate if self._shared else np.empty)
        cut_axes = {samples.window_axis, *(axis.dim for axis in samples.crop)} - {samples.axis}
        spare_bytes = count * blocks.slot_bytes * _NARROW_SHARE / len(variables.pooled)
        if not cut_axes & variable.sizes.keys() and variable.bytes_of({samples.axis: len(samples.rows)}) <= spare_bytes:
            return Narrow(reader, variable, samples)
        if self._local and isinstance(reader, ShardedArray) and reader.form.codec == "none":
            large = math.prod(samples.shape_of(variable)) * variable.dtype.itemsize >= _SMALLEST_MAPPED_SAMPLE
            if large and len(blocks.segments) == 1 and descriptors.reserve(self, count * _MAPS_A_SLOT):
                return Mapped(MappedArray(reader), variable, samples, count)
        if samples.crop and samples.crop[-1].dim in variable.sizes and not blocks.staggered:
            return Cropped(reader, variable, blocks, count)
        return Decoded(reader, variable, blocks, count)

    def reads(self, slot: int, box: Mapping[str, slice]) -> list[Read]:
        """The reads that make a slot hold a piece's box. They may run at the same time."""
        if shared := self._shared:
            return [lambda wait: shared.fill_once(slot, partial(self._fill, slot, box, wait))]
        if self._local:
            return [partial(self._fill, slot, box)]
        # A request takes long whatever its size, so each gets a thread.
        return [read for column in self._columns.values() for read in column.requests(slot, box)]

    def _fill(self, slot: int, box: Mapping[str, slice], wait: Wait) -> None:
        wait()
        for column in self._columns.values():
            column.fill(slot, box)

    def gather(self, name: str, slots: Ints, bundle: Bundle, part: slice, out: NDArray[Any]) -> None:
        """Copy some of a batch's samples of one variable into their places in `out`."""
        self._columns[name].gather(slots, bundle, part, out)


def pick(samples: Samples, variable: Variable, values: NDArray[Any], bundle: Bundle) -> NDArray[Any]:
    """A batch of a static variable or coordinate, windowed and cropped as the samples are."""
    places = {samples.window_axis: bundle.offset, samples.axis: bundle.row}
    origins = {axis.dim: (origin, axis.size) for axis, origin in zip(samples.crop, bundle.origin.T, strict=True)}
    if not variable.sizes.keys() & {*places, *origins}:
        return np.broadcast_to(values, (len(bundle.row), *values.shape)).copy()
    keys = []
    for position, (dim, size) in enumerate(variable.sizes.items()):
        if dim in places:
            key = places[dim][:, None] + (samples.frames if dim == samples.window_axis else 0)
        elif dim in origins:
            key = (origins[dim][0][:, None] + np.arange(origins[dim][1])) % size
        else:
            key = np.arange(size)[None]
        keys.append(np.expand_dims(key, [i + 1 for i in range(values.ndim) if i != position]))
    picked: NDArray[Any] = values[tuple(keys)].reshape(len(bundle.row), *samples.shape_of(variable))
    return picked
