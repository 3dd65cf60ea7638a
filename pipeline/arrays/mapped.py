"""Uncompressed local shards, memory-mapped, so that samples are copied straight from the page cache."""

from __future__ import annotations

import itertools
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.sharded import Box, ShardedArray
from pipeline.arrays.shards import is_whole
from pipeline.storage.failures import attempt

_KEPT_CHECKS = 8192


class MappedArray:
    """Each chunk's checksum is checked when it is first mapped."""

    def __init__(self, array: ShardedArray) -> None:
        self._array = array
        self._checked: dict[int, NDArray[np.bool_]] = {}

    def map(self, box: Box) -> MappedBox:
        """Bring a box into memory. Its pages are let go with the result."""
        shards = {}
        for number, inside, _ in self._array.shards_of(box):
            try:
                shards[number] = self._map_shard(number, inside)
            except FileNotFoundError as error:
                raise self._array.damaged(number, "it is missing") from error
        return MappedBox(self._array, shards)

    def _map_shard(self, number: int, box: Box) -> NDArray[Any]:
        """The shard with every axis split in two: the chunk, and the place within it."""
        array, form = self._array, self._array.form
        index, path = array.index(number), array.shard_url(number)
        with attempt("read", path, lambda: open(path, "rb")) as file:
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        if len(self._checked) > _KEPT_CHECKS:
            self._checked.clear()
        checked = self._checked.setdefault(number, np.zeros(form.grid, bool))
        touched = tuple(
            slice(part.start // step, -(-part.stop // step)) for part, step in zip(box, form.chunk, strict=True)
        )
        extents = index[touched].reshape(-1, 2)
        if extents.min() < 0:
            raise array.damaged(number, "a chunk is missing")
        chunks = self._strided(number, data, index)
        # Touched by numpy, which lets go of the GIL while the disk answers. The checksum does not.
        pages = chunks[touched].reshape(*chunks[touched].shape[: len(box)], -1)[
            ..., :: mmap.PAGESIZE * 4 // form.dtype.itemsize
        ]
        pages.copy()
        for offset, length in extents[~checked[touched].ravel()].tolist():
            if not is_whole(data[offset : offset + length]):
                raise array.damaged(number, f"the chunk at byte {offset} fails its checksum")
        checked[touched] = True
        return chunks.transpose([axis + half for axis in range(len(box)) for half in (0, len(box))])

    def _strided(self, number: int, data: NDArray[np.uint8], index: NDArray[np.int64]) -> NDArray[Any]:
        """Shape `(*chunks, *chunk)`. Uncompressed chunks are of one length, and are written in a regular order."""
        form = self._array.form
        offsets = index[..., 0]
        offsets = offsets[: np.count_nonzero(offsets.reshape(len(offsets), -1)[:, 0] >= 0)]
        steps = [
            int(np.moveaxis(offsets, axis, -1).flat[1]) if count > 1 else 0 for axis, count in enumerate(offsets.shape)
        ]
        regular = np.tensordot(steps, np.indices(offsets.shape), axes=1)
        if not np.array_equal(offsets, regular) or offsets.max() + math.prod(form.chunk) * form.dtype.itemsize > len(
            data
        ):
            raise self._array.damaged(number, "it is cut short, or was rewritten by another program")
        inner = [math.prod(form.chunk[axis + 1 :]) * form.dtype.itemsize for axis in range(len(form.chunk))]
        return np.ndarray((*offsets.shape, *form.chunk), form.dtype, data.data, strides=(*steps, *inner))


class MappedBox:
    def __init__(self, array: ShardedArray, shards: dict[int, NDArray[Any]]) -> None:
        self._array, self._shards = array, shards

    def read_into(self, box: Box, out: NDArray[Any]) -> None:
        """Copy part of what was mapped, in as few strided copies as the chunks allow."""
        for number, inside, rows in self._array.shards_of(box):
            shard, target = self._shards[number], out[rows]
            for parts in itertools.product(*map(_stretches, inside, self._array.form.chunk)):
                source = shard[tuple([index for part in parts for index in part[0]])]
                # Splitting axes never copies, whatever the strides.
                target[tuple([part[1] for part in parts])].reshape(source.shape)[...] = source


def _stretches(part: slice, step: int) -> list[tuple[tuple[slice, slice], slice]]:
    """A slice as a head, whole chunks and a tail: each as (chunks, within a chunk), and within the slice."""
    found, start = [], part.start
    while start < part.stop:
        number, within = divmod(start, step)
        count = (part.stop - start) // step if not within else 0
        stop = start + count * step if count else min(part.stop, start - within + step)
        chunks = (slice(number, number + (count or 1)), slice(within, step if count else within + stop - start))
        found.append((chunks, slice(start - part.start, stop - part.start)))
        start = stop
    return found
