"""Reading boxes of one of our arrays: few range requests, decoded straight into the caller's memory."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.boxes import Box, BoxReader, Take, Wait, at_once
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.storage.direct import Bytes, RangeReader
from pipeline.zarr.marks import damaged
from pipeline.zarr.shards import ShardFormat
from pipeline.zarr.tiles import Bounds, copy_box, interleave, stretches, touched

_RUN_BYTES = 1 << 21  # decoded in one call: each call waits for the GIL, and more would leave the cache
_REMOTE_RUN_BYTES = 1 << 20  # each of many threads holds one
_KEPT_INDEX_BYTES = 16_000_000

Place = tuple[int, ...]
"""A shard's number along each axis."""


class ShardedArray(BoxReader):
    """An array whose every chunk was written, so that a missing one is damage and never fill."""

    def __init__(self, storage: Storage | RangeReader, url: str, form: ShardFormat) -> None:
        self._reader = RangeReader(storage) if isinstance(storage, Storage) else storage
        self.url, self.form, self.dtype = url, form, form.dtype
        self._run_bytes = _RUN_BYTES if urls.is_local(url) else _REMOTE_RUN_BYTES
        self._indexes: dict[Place, NDArray[np.int64]] = {}
        self._local = threading.local()
        self._locks = [threading.Lock() for _ in range(64)]

    def read_into(self, box: Box, out: NDArray[Any], wait: Wait = at_once) -> None:
        def deliver(in_box: Box, run: _Run, data: Bytes, lengths: list[int]) -> None:
            wait()
            target = out[in_box][run.placed]
            if run.in_place and target.dtype == self.form.dtype and target.flags.c_contiguous:
                self.form.decode_chunks(data, lengths, target)
            else:
                copy_box(interleave(self._decoded(run, data, lengths)), run.inside, target)

        self._read(box, deliver)

    def read_parts(self, box: Box, take: Take) -> None:
        """Each part is handed over while it is in the processor's cache."""

        def deliver(in_box: Box, run: _Run, data: Bytes, lengths: list[int]) -> None:
            chunks = self._decoded(run, data, lengths)
            # A view, unless the chunks lie side by side along an inner axis.
            values = interleave(chunks).reshape(run.extent)[run.wanted]
            pairs = zip(in_box, run.placed, strict=True)
            take(tuple([slice(outer.start + part.start, outer.start + part.stop) for outer, part in pairs]), values)

        self._read(box, deliver)

    def shards_of(self, box: Box) -> Iterator[tuple[Place, Bounds, Box]]:
        """The shards that a box touches: each one's place, the box within it, and where that lies within the box."""
        along = [_shards_along(part.start, part.stop, step) for part, step in zip(box, self.form.shard, strict=True)]
        for parts in itertools.product(*along):
            place, in_shard, in_box = zip(*parts, strict=True)
            yield place, in_shard, in_box

    def index(self, *place: int) -> NDArray[np.int64]:
        """A shard's index, which is read once however many threads want it."""
        if (index := self._indexes.get(place)) is not None:
            return index
        with self._locks[sum(place) % len(self._locks)]:
            if (index := self._indexes.get(place)) is None:
                try:
                    index = self.form.decode_index(self._reader.read(self.shard_url(*place), -self.form.index_bytes))
                except ValueError as error:
                    raise damaged(self.shard_url(*place), str(error)) from error
                if len(self._indexes) * (index.nbytes + 400) > _KEPT_INDEX_BYTES:
                    self._indexes.clear()
                self._indexes[place] = index
        return index

    def shard_url(self, *place: int) -> str:
        return f"{self.url}/{self.form.key(*place)}"

    def _read(self, box: Box, deliver: _Deliver) -> None:
        for place, in_shard, in_box in self.shards_of(box):
            try:
                self._read_shard(place, in_shard, in_box, deliver)
            except FileNotFoundError as error:
                raise damaged(self.shard_url(*place), "it is missing") from error

    def _read_shard(self, place: Place, bounds: Bounds, in_box: Box, deliver: _Deliver) -> None:
        form, index, url = self.form, self.index(*place), self.shard_url(*place)
        # One list of runs serves every box that lies alike within its first chunk of rows, and its first band.
        skips = [0] * len(bounds)
        for axis in (0, -2) if len(bounds) > 2 else (0,):
            skips[axis] = bounds[axis][0] // form.chunk[axis]
        shifted = [
            (a - skip * step, b - skip * step) for (a, b), skip, step in zip(bounds, skips, form.chunk, strict=True)
        ]
        runs = _runs_of(tuple(shifted), form.chunk, form.grid, self._run_bytes // form.dtype.itemsize)
        index = index[tuple([slice(skip, None) for skip in skips])]
        requests: list[tuple[int, list[list[int]], list[_Run]]] = []
        end = -1
        for run in runs:
            extents = index[run.chunks].ravel().tolist()
            start, lengths = extents[0], extents[1::2]
            if min(lengths) < 0 or extents[0::2] != list(itertools.accumulate(lengths[:-1], initial=start)):
                raise damaged(url, "it lacks a chunk, or was rewritten by another program")
            if start != end:
                requests.append((start, [], []))
            requests[-1][1].append(lengths)
            requests[-1][2].append(run)
            end = extents[-2] + extents[-1]
        for start, groups, members in requests:
            with contextlib.closing(self._reader.pieces(url, start, groups)) as pieces:
                for data, lengths, run in zip(pieces, groups, members, strict=True):
                    try:
                        deliver(in_box, run, data, lengths)
                    except ValueError as error:
                        row = place[0] * form.shard[0] + (skips[0] + run.chunks[0].start) * form.chunk[0]
                        raise damaged(url, f"from row {row}, {error}") from error

    def _decoded(self, run: _Run, data: Bytes, lengths: list[int]) -> NDArray[Any]:
        """Shape `(*chunks, *chunk)`, in memory that this thread uses again."""
        size = math.prod(run.shape)
        scratch: NDArray[Any] | None = getattr(self._local, "scratch", None)
        if scratch is None or len(scratch) < size:
            scratch = self._local.scratch = np.empty(size, self.form.dtype)
        self.form.decode_chunks(data, lengths, scratch[:size])
        return scratch[:size].reshape(run.shape)


@dataclass(frozen=True)
class _Run:
    """Chunks that lie end to end in a shard, and are decoded in one call."""

    chunks: Box
    shape: tuple[int, ...]
    """`(*chunks, *chunk)`."""
    inside: Bounds
    """What is wanted of them."""
    placed: Box
    """Where that goes in the whole box."""
    in_place: bool
    """Whether all of them is wanted, in the order that it is decoded in."""

    @functools.cached_property
    def extent(self) -> tuple[int, ...]:
        return tuple(count * step for count, step in zip(self.shape, self.shape[len(self.chunks) :], strict=False))

    @functools.cached_property
    def wanted(self) -> Box:
        return tuple(slice(*limits) for limits in self.inside)


_Deliver = Callable[[Box, _Run, Bytes, list[int]], None]


@functools.lru_cache(maxsize=8192)
def _shards_along(first: int, last: int, step: int) -> list[tuple[int, tuple[int, int], slice]]:
    """Steps `first:last` of an axis, shard by shard: its number, the steps within it, and those among all."""
    parts = []
    for number in range(first // step, -(-last // step)):
        edge = number * step
        start, stop = max(first, edge), min(last, edge + step)
        parts.append((number, (start - edge, stop - edge), slice(start - first, stop - first)))
    return parts


@functools.lru_cache(maxsize=2048)
def _runs_of(whole: Bounds, chunk: tuple[int, ...], grid: tuple[int, ...], run_size: int) -> list[_Run]:
    """Cut a box into runs, in the shard's order: by rows, then by band of latitude, then by the other axes in turn."""
    band = max(len(chunk) - 2, 0)
    order = list(dict.fromkeys([0, band, *range(len(chunk))]))
    # A run is decoded in the order of the axes, which a shard's departs from where bands and levels are both cut.
    alone = {0, band} if grid[band] > 1 and math.prod(grid[1:band]) > 1 else set()
    widened = next((axis for axis, step in enumerate(chunk) if step > 1), len(chunk))
    most = max(run_size // math.prod(chunk), 1)

    def cut(bounds: Bounds) -> Iterator[Bounds]:
        chunks = touched(bounds, chunk)
        counts = [part.stop - part.start for part in chunks]
        axis = next((axis for axis in order if counts[axis] > 1), None)
        if axis is None:
            yield bounds
            return
        inner = order[order.index(axis) + 1 :]
        adjacent = axis not in alone and all(counts[other] == grid[other] for other in inner)
        count = max(most // math.prod(counts[other] for other in inner), 1) if adjacent else 1
        first, last = bounds[axis]
        # Chunks that are wanted in part are set apart where the whole ones between them can be decoded in place.
        apart = [part for *_, part in stretches(first, last, chunk[axis])] if axis <= widened else []
        for part in apart or [slice(0, last - first)]:
            low, high = (first + part.start) // chunk[axis], -(-(first + part.stop) // chunk[axis])
            parts = -(-(high - low) // count)
            edges = [(low + (high - low) * i // parts) * chunk[axis] for i in range(parts + 1)]
            edges[0], edges[-1] = first + part.start, first + part.stop
            for limits in itertools.pairwise(edges):
                smaller = (*bounds[:axis], limits, *bounds[axis + 1 :])
                yield from [smaller] if count > 1 else cut(smaller)

    runs: list[_Run] = []
    if any(start == stop for start, stop in whole):
        return []
    for bounds in cut(whole):
        chunks = touched(bounds, chunk)
        counts = [part.stop - part.start for part in chunks]
        inside = tuple((a - c.start * n, b - c.start * n) for (a, b), c, n in zip(bounds, chunks, chunk, strict=True))
        placed = tuple(slice(a - origin, b - origin) for (a, b), (origin, _) in zip(bounds, whole, strict=True))
        all_wanted = all(limits == (0, count * step) for limits, count, step in zip(inside, counts, chunk, strict=True))
        runs.append(
            _Run(chunks, (*counts, *chunk), inside, placed, all_wanted and math.prod(counts[widened + 1 :]) == 1)
        )
    return runs
