"""Reading boxes of one of our arrays: few range requests, decoded straight into the caller's memory."""

from __future__ import annotations

import contextlib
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
from pipeline.storage.direct import RangeReader

Box = tuple[slice, ...]
"""One slice an axis, each with its start and stop, and no step."""

REPAIR = "run `pipeline verify CATALOG --repair`; the next run then computes only what is damaged"
_KEPT_INDEX_BYTES = 16_000_000


class ShardedArray:
    """An array whose every chunk was written, so that a missing one is damage and never fill."""

    def __init__(self, storage: Storage | RangeReader, url: str, form: ShardFormat) -> None:
        self._reader = RangeReader(storage) if isinstance(storage, Storage) else storage
        self.url, self.form = url, form
        self._indexes: dict[int, NDArray[np.int64]] = {}
        self._locks = [threading.Lock() for _ in range(64)]

    def read_into(self, box: Box, out: NDArray[Any]) -> None:
        """Fill `out`, which has the box's shape, converting to its type."""
        for number, inside, rows in self.shards_of(box):
            try:
                self._read_shard(number, inside, out[rows])
            except FileNotFoundError as error:
                raise self.damaged(number, "it is missing") from error

    def shards_of(self, box: Box) -> Iterator[tuple[int, Box, slice]]:
        """The shards that a box touches: each one's number, the box within it, and its rows within the box."""
        for number, inside, rows in zip(*overlaps(box[0], self.form.shard[0]), strict=True):
            yield number, (inside, *box[1:]), rows

    def index(self, number: int) -> NDArray[np.int64]:
        """A shard's index, which is read once however many threads want it."""
        if (index := self._indexes.get(number)) is not None:
            return index
        with self._locks[number % len(self._locks)]:
            if (index := self._indexes.get(number)) is None:
                try:
                    index = self.form.decode_index(self._reader.read(self.shard_url(number), -self.form.index_bytes))
                except ValueError as error:
                    raise self.damaged(number, str(error)) from error
                if len(self._indexes) * (index.nbytes + 400) > _KEPT_INDEX_BYTES:
                    self._indexes.clear()
                self._indexes[number] = index
        return index

    def shard_url(self, number: int) -> str:
        return f"{self.url}/{self.form.key(number)}"

    def damaged(self, number: int, cause: str) -> DataError:
        return DataError(
            f"{urls.redact(self.shard_url(number))} is damaged: {cause}",
            hint=REPAIR,
        )

    def _read_shard(self, number: int, box: Box, out: NDArray[Any]) -> None:
        form = self.form
        numbers, insides, outsides = zip(*map(overlaps, box, form.chunk), strict=True)
        if not all(numbers):
            return
        extents = self.index(number)[tuple(slice(axis.start, axis.stop) for axis in numbers)].reshape(-1, 2).tolist()
        chunks = sorted(
            zip(
                extents,
                itertools.product(*insides),
                itertools.product(*outsides),
                itertools.product(*numbers),
                strict=True,
            )
        )
        if chunks[0][0][0] < 0:
            raise self.damaged(number, f"its chunk {chunks[0][3]} is missing")
        shape, same_type, url = form.chunk, out.dtype == form.dtype, self.shard_url(number)
        scratch = None
        for start, lengths, group in _requests(chunks):
            with contextlib.closing(self._reader.pieces(url, start, lengths)) as pieces:
                for data, (_, inside, outside, place) in zip(pieces, group, strict=True):
                    target = out[outside]
                    try:
                        if same_type and target.shape == shape and target.flags.c_contiguous:
                            form.decode_chunk(data, target)
                        else:
                            scratch = np.empty(shape, form.dtype) if scratch is None else scratch
                            form.decode_chunk(data, scratch)
                            target[...] = scratch[inside]
                    except ValueError as error:
                        raise self.damaged(number, f"chunk {place}: {error}") from error


_Chunk = tuple[list[int], Box, Box, tuple[int, ...]]


def overlaps(part: slice, step: int) -> tuple[range, list[slice], list[slice]]:
    """Along one axis: the chunks that a slice touches, its part within each, and each one's part within it."""
    first, last = part.start, part.stop
    numbers, insides, outsides = range(first // step, -(-last // step)), [], []
    for edge in range(numbers.start * step, last, step):
        start, stop = edge if edge > first else first, edge + step if edge + step < last else last
        insides.append(slice(start - edge, stop - edge))
        outsides.append(slice(start - first, stop - first))
    return numbers, insides, outsides


def _requests(chunks: list[_Chunk]) -> Iterator[tuple[int, list[int], list[_Chunk]]]:
    """Group chunks that lie end to end into one range of bytes each: its start, and their lengths."""
    first, stop = 0, chunks[0][0][0]
    lengths = [chunk[0][1] for chunk in chunks]
    for i, chunk in enumerate(chunks):
        if chunk[0][0] != stop:
            yield chunks[first][0][0], lengths[first:i], chunks[first:i]
            first = i
        stop = chunk[0][0] + lengths[i]
    yield chunks[first][0][0], lengths[first:], chunks[first:]
