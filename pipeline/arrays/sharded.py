"""Reading boxes of one of our arrays: few range requests, decoded straight into the caller's memory."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.shards import ShardFormat
from pipeline.errors import DataError
from pipeline.storage import urls
from pipeline.storage.access import Storage

Box = tuple[slice, ...]
"""One slice an axis, each with its start and stop, and no step."""

_KEPT_INDEX_BYTES = 16_000_000
_LARGEST_REQUEST = 8_000_000


class ShardedArray:
    """An array whose every chunk was written, so that a missing one is damage and never fill."""

    def __init__(self, storage: Storage, url: str, form: ShardFormat) -> None:
        self._storage, self._url, self._form = storage, url, form
        self._indexes: dict[int, NDArray[np.int64]] = {}
        self._lock = threading.Lock()

    def read_into(self, box: Box, out: NDArray[Any]) -> None:
        """Fill `out`, which has the box's shape, converting to its type."""
        rows = self._form.shard[0]
        for number in range(box[0].start // rows, -(-box[0].stop // rows)):
            start, stop = max(box[0].start, number * rows), min(box[0].stop, (number + 1) * rows)
            inside = (slice(start - number * rows, stop - number * rows), *box[1:])
            try:
                self._read_shard(number, inside, out[start - box[0].start : stop - box[0].start])
            except FileNotFoundError as error:
                raise self._damaged(number, "it is missing") from error

    def _read_shard(self, number: int, box: Box, out: NDArray[Any]) -> None:
        form = self._form
        overlaps = [_overlaps(part, step) for part, step in zip(box, form.chunk, strict=True)]
        if not all(overlaps):
            return
        touched = tuple(slice(axis[0][0], axis[-1][0] + 1) for axis in overlaps)
        extents = self._index(number)[touched].reshape(-1, 2).tolist()
        chunks = sorted(zip(extents, itertools.product(*overlaps), strict=True), key=lambda pair: pair[0])
        scratch = None
        for start, stop, group in _requests(chunks):
            if start < 0:
                raise self._damaged(number, f"its chunk {_place(group[0][1])} is missing")
            data = np.frombuffer(self._storage.read(self._shard_url(number), start, stop), np.uint8)
            for (offset, length), parts in group:
                target = out[tuple(part[2] for part in parts)]
                direct = target.shape == form.chunk and target.dtype == form.dtype and target.flags.c_contiguous
                if not direct and scratch is None:
                    scratch = np.empty(form.chunk, form.dtype)
                decoded = target if direct or scratch is None else scratch
                try:
                    form.decode_chunk(data[offset - start : offset - start + length], decoded)
                except ValueError as error:
                    raise self._damaged(number, f"chunk {_place(parts)}: {error}") from error
                if not direct:
                    target[...] = decoded[tuple(part[1] for part in parts)]

    def _index(self, number: int) -> NDArray[np.int64]:
        index = self._indexes.get(number)
        if index is None:
            try:
                tail = self._storage.read(self._shard_url(number), -self._form.index_bytes)
                index = self._form.decode_index(tail)
            except ValueError as error:
                raise self._damaged(number, str(error)) from error
            with self._lock:
                if self._indexes and len(self._indexes) * (index.nbytes + 400) > _KEPT_INDEX_BYTES:
                    del self._indexes[next(iter(self._indexes))]
                self._indexes[number] = index
        return index

    def _shard_url(self, number: int) -> str:
        return f"{self._url}/{self._form.key(number)}"

    def _damaged(self, number: int, cause: str) -> DataError:
        return DataError(
            f"{urls.redact(self._shard_url(number))} is damaged: {cause}",
            hint="rebuild the store with `--force STAGE`",
        )


_Overlap = tuple[int, slice, slice]
_Chunk = tuple[list[int], tuple[_Overlap, ...]]


def _overlaps(part: slice, step: int) -> list[_Overlap]:
    """Along one axis, for each chunk that a slice touches: its number, the part within it, and within the slice."""
    found = []
    for number in range(part.start // step, -(-part.stop // step)):
        start, stop = max(part.start, number * step), min(part.stop, (number + 1) * step)
        inside = slice(start - number * step, stop - number * step)
        found.append((number, inside, slice(start - part.start, stop - part.start)))
    return found


def _place(parts: tuple[_Overlap, ...]) -> tuple[int, ...]:
    return tuple(part[0] for part in parts)


def _requests(chunks: list[_Chunk]) -> Iterator[tuple[int, int, list[_Chunk]]]:
    """Group chunks that lie end to end into one range of bytes each."""
    start, stop, group = 0, 0, list[_Chunk]()
    for chunk in chunks:
        offset, length = chunk[0]
        if group and (offset != stop or stop - start > _LARGEST_REQUEST):
            yield start, stop, group
            group = []
        if not group:
            start = offset
        group.append(chunk)
        stop = offset + length
    yield start, stop, group
