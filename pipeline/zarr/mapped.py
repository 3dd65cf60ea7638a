"""Uncompressed local shards, memory-mapped, so that samples are copied straight from the page cache."""

from __future__ import annotations

import math
import mmap
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.boxes import Box, BoxReader, Wait, at_once
from pipeline.storage.failures import attempt
from pipeline.zarr.marks import damaged
from pipeline.zarr.sharded import Place, ShardedArray
from pipeline.zarr.shards import is_whole
from pipeline.zarr.tiles import Bounds, copy_box, interleave, touched

_KEPT_SHARDS = 8192
_TOUCH_BYTES = 1 << 12  # often enough that numpy finds the copy long, and releases the GIL


@dataclass(frozen=True)
class _Shard:
    shape: tuple[int, ...]
    """`(*chunks, *chunk)`."""
    strides: tuple[int, ...]
    size: int
    checked: NDArray[np.bool_]


class MappedArray:
    """Each chunk's checksum is checked when it is first mapped."""

    def __init__(self, array: ShardedArray) -> None:
        self._array = array
        self._shards: dict[Place, _Shard] = {}

    def map(self, box: Box) -> MappedBox:
        """Bring a box into memory. Its pages are let go with the result."""
        shards = {}
        for place, inside, _ in self._array.shards_of(box):
            try:
                shards[place] = self._map_shard(place, inside)
            except FileNotFoundError as error:
                raise damaged(self._array.shard_url(*place), "it is missing") from error
        return MappedBox(self._array, shards)

    def _map_shard(self, place: Place, bounds: Bounds) -> NDArray[Any]:
        array, form, path = self._array, self._array.form, self._array.shard_url(*place)
        if (shard := self._shards.get(place)) is None:
            if len(self._shards) > _KEPT_SHARDS:
                self._shards.clear()
            shard = self._shards[place] = self._describe(place)
        data = attempt("read", path, lambda: _map_file(path))
        if len(data) < shard.size:
            raise damaged(path, "it is cut short")
        chunks = np.ndarray(shard.shape, form.dtype, data, strides=shard.strides)
        wanted = touched(bounds, form.chunk)
        if any(part.stop > count for part, count in zip(wanted, shard.shape, strict=False)):
            raise damaged(path, "it lacks a chunk")
        # Touched here by numpy, which lets go of the GIL while the disk answers. The checksum does not.
        values = chunks[wanted]
        values.reshape(*values.shape[: len(bounds)], -1)[..., :: _TOUCH_BYTES // form.dtype.itemsize].copy()
        if not shard.checked[wanted].all():
            octets = np.frombuffer(data, np.uint8)
            for offset, length in array.index(*place)[wanted][~shard.checked[wanted]].tolist():
                if not is_whole(octets[offset : offset + length]):
                    raise damaged(path, f"the chunk at byte {offset} fails its checksum")
            shard.checked[wanted] = True
        return interleave(chunks)

    def _describe(self, place: Place) -> _Shard:
        """Uncompressed chunks are of one length, and are written in a regular order, so strides reach them all."""
        form, offsets = self._array.form, self._array.index(*place)[..., 0]
        counts = np.argwhere(offsets >= 0).max(axis=0, initial=-1) + 1  # chunks beyond the array's end are absent
        offsets = offsets[tuple(map(slice, counts))]
        steps = [int(np.moveaxis(offsets, axis, -1).flat[1]) if n > 1 else 0 for axis, n in enumerate(offsets.shape)]
        if not offsets.size or not np.array_equal(offsets, np.tensordot(steps, np.indices(offsets.shape), axes=1)):
            raise damaged(self._array.shard_url(*place), "it lacks a chunk, or was rewritten by another program")
        inner = [math.prod(form.chunk[axis:]) * form.dtype.itemsize for axis in range(len(form.chunk) + 1)]
        size = int(offsets.max()) + inner[0]
        return _Shard((*offsets.shape, *form.chunk), (*steps, *inner[1:]), size, np.zeros(form.grid, bool))


class MappedBox(BoxReader):
    def __init__(self, array: ShardedArray, shards: dict[Place, NDArray[Any]]) -> None:
        self._array, self._shards, self.dtype = array, shards, array.dtype

    def read_into(self, box: Box, out: NDArray[Any], wait: Wait = at_once) -> None:
        """Copy part of what was mapped."""
        wait()
        for place, inside, in_box in self._array.shards_of(box):
            copy_box(self._shards[place], inside, out[in_box])


def _map_file(path: str) -> mmap.mmap:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    finally:
        os.close(descriptor)
