"""The pool's memory: equal slots that pieces are decoded into, and batches gathered from."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.loader.order.blocks import Blocks
from pipeline.loader.order.samples import Samples
from pipeline.loader.order.schedule import Bundle
from pipeline.loader.order.shuffle import Ints
from pipeline.loader.pool.columns import Column, Cropped, Decoded, Mapped, Narrow, Read
from pipeline.loader.variables import Source, Variable
from pipeline.storage import urls
from pipeline.zarr.mapped import MappedArray
from pipeline.zarr.sharded import Wait

_SMALLEST_MAPPED_SAMPLE = 1 << 17  # smaller ones are quicker to gather all at once, from a copy
_NARROW_SHARE = 0.1  # of the pool, that narrow variables may add to it
_MOST_MAPS = 256  # each holds a file descriptor


class Slots:
    def __init__(self, source: Source, blocks: Blocks, count: int) -> None:
        self.count, self._local = count, urls.is_local(source.url)
        self._columns: dict[str, Column] = {}
        rows = blocks.samples.rows
        narrow = count * blocks.slot_bytes * _NARROW_SHARE / len(source.pooled)
        for variable in source.pooled:
            array = source.group.direct(variable.name)
            size = np.prod(blocks.samples.shape_of(variable)) * variable.dtype.itemsize
            mappable = not blocks.resident and self._local and count * len(source.pooled) <= _MOST_MAPS
            plain = (
                len(blocks.segments) == 1 and variable.packing is None and variable.stored_dims == tuple(variable.sizes)
            )
            simple = not variable.sizes.keys() & (
                {blocks.samples.window_axis, *(a.dim for a in blocks.samples.crop)} - {source.axis}
            )
            if simple and not blocks.resident and variable.bytes_of({source.axis: len(rows)}) <= narrow:
                self._columns[variable.name] = Narrow(source, variable, blocks.samples)
            elif array and array.form.codec == "none" and mappable and plain and size >= _SMALLEST_MAPPED_SAMPLE:
                self._columns[variable.name] = Mapped(MappedArray(array), variable, blocks.samples, count)
            elif not blocks.resident and blocks.samples.crop and blocks.samples.crop[-1].dim in variable.sizes:
                self._columns[variable.name] = Cropped(source, variable, blocks, count)
            else:
                self._columns[variable.name] = Decoded(source, variable, blocks, count)

    def reads(self, slot: int, box: Mapping[str, slice]) -> list[Read]:
        """The tasks that make a slot hold a piece's box. They may run at the same time."""
        if self._local:
            return [partial(self._fill, slot, box)]
        # A request takes long whatever its size, so each gets a task.
        return [task for column in self._columns.values() for task in column.requests(slot, box)]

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
