"""The pool's memory: equal slots that pieces are decoded into, and batches gathered from."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.loader.blocks import Blocks
from pipeline.loader.schedule import Step
from pipeline.loader.shuffle import Ints
from pipeline.loader.source import Source, Variable


class Slots:
    def __init__(self, source: Source, blocks: Blocks, count: int) -> None:
        self._source, self._samples, self.count = source, blocks.samples, count
        extents = blocks.extents
        self._arrays = {
            v.name: np.empty((count, *(extents.get(dim, size) for dim, size in v.sizes.items())), v.dtype)
            for v in source.pooled
        }
        window = self._samples.window
        self._frames = np.array(window.frames if window else [0])
        self._crop = {axis.dim: axis.size for axis in self._samples.crop}

    def fill(self, slot: int, box: Mapping[str, slice]) -> None:
        """Read a piece's box into the start of a slot."""
        for variable in self._source.pooled:
            cut = {dim: part for dim, part in box.items() if dim in variable.sizes}
            for pairs in itertools.product(*(_unwrapped(part, variable.sizes[dim]) for dim, part in cut.items())):
                stored = {dim: pair[0] for dim, pair in zip(cut, pairs, strict=True)}
                placed = {dim: pair[1] for dim, pair in zip(cut, pairs, strict=True)}
                target = self._arrays[variable.name][slot][
                    tuple(placed.get(dim, slice(None)) for dim in variable.sizes)
                ]
                self._source.read_into(variable, stored, target)

    def sample_shape(self, variable: Variable) -> tuple[int, ...]:
        samples = self._samples
        rest = [
            self._crop.get(dim, size)
            for dim, size in variable.sizes.items()
            if dim not in (samples.axis, samples.window_axis)
        ]
        return (len(self._frames), *rest) if samples.window and samples.window_axis in variable.sizes else tuple(rest)

    def gather(self, variable: Variable, slot: Ints, step: Step, out: NDArray[Any]) -> None:
        """Copy a batch of one variable out of the slots."""
        samples, array = self._samples, self._arrays[variable.name]
        leading = 3 if samples.inside and samples.window_axis in variable.sizes else 2
        place = slot * array.shape[1] + step.within[samples.axis]
        if leading == 3:
            place = place * array.shape[2] + step.within[samples.window_axis]
        steps = array.reshape(-1, *array.shape[leading:])
        if samples.window and samples.window_axis in variable.sizes:
            place = place[:, None] + self._frames
        dims = list(variable.sizes)[leading - 1 :]
        if not self._crop.keys() & set(dims):
            np.take(steps, place, axis=0, out=out, mode="clip")  # the default mode would copy twice
            return
        starts = {dim: step.within[dim].tolist() for dim in dims if dim in self._crop}
        for i, frames in enumerate(place.tolist()):
            if isinstance(frames, list) and frames == list(range(frames[0], frames[0] + len(frames))):
                frames = slice(frames[0], frames[-1] + 1)
            parts = [
                _unwrapped(slice(starts[dim][i], starts[dim][i] + self._crop[dim]), size)
                if dim in starts
                else [(slice(None), slice(None))]
                for dim, size in zip(dims, steps.shape[1:], strict=True)
            ]
            for pairs in itertools.product(*parts):
                place_in_batch: Any = (i, ..., *(pair[1] for pair in pairs))
                out[place_in_batch] = steps[(frames, *(pair[0] for pair in pairs))]

    def pick(self, variable: Variable, values: NDArray[Any], step: Step) -> NDArray[Any]:
        """A batch of a static variable or coordinate, windowed and cropped as the samples are."""
        samples, count = self._samples, len(step.row)
        windowed = samples.window is not None
        places = {samples.window_axis: step.offset, samples.axis: step.row}
        origins = dict(zip(self._crop, step.origin.T, strict=True))
        if not variable.sizes.keys() & {*places, *origins}:
            return np.broadcast_to(values, (count, *values.shape)).copy()
        keys = []
        for position, (dim, size) in enumerate(variable.sizes.items()):
            if dim in places:
                key = places[dim][:, None] + (self._frames if windowed and dim == samples.window_axis else 0)
            elif dim in origins:
                key = (origins[dim][:, None] + np.arange(self._crop[dim])) % size
            else:
                key = np.arange(size)[None]
            keys.append(np.expand_dims(key, [i + 1 for i in range(values.ndim) if i != position]))
        picked: NDArray[Any] = values[tuple(keys)].reshape(count, *self.sample_shape(variable))
        return picked


def _unwrapped(part: slice, size: int) -> list[tuple[slice, slice]]:
    """A slice that may run past the end of a circular axis, as pairs of (on the axis, within the slice)."""
    length, head = part.stop - part.start, size - part.start
    if length <= head:
        return [(part, slice(0, length))]
    return [(slice(part.start, size), slice(0, head)), (slice(0, length - head), slice(head, length))]
