"""Reading a zarr array, ours or another tool's: from transfers to the spans that the core decodes."""

from __future__ import annotations

import array
import contextlib
import functools
import itertools
import math
import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline import core
from pipeline.arrays.boxes import HELD_BYTES, REQUEST_BYTES, Cost, Download, OneJob, Provider, Read, Wait, at_once
from pipeline.arrays.transfers import Transfer, cells, too_large
from pipeline.core import tables
from pipeline.core.tables import File, Job, Layout, Reply, Target
from pipeline.storage import urls, web
from pipeline.storage.descriptors import OpenFile
from pipeline.storage.direct import Part, RangeReader
from pipeline.storage.failures import explain
from pipeline.zarr import frames
from pipeline.zarr.encoding import Encoding
from pipeline.zarr.frames import Spans
from pipeline.zarr.marks import damaged
from pipeline.zarr.versions import Versions, box_of

_GAP_BYTES = 1 << 19  # are downloaded sooner than another request is made
_KEPT_TABLE_BYTES = 32_000_000
_OBJECT_BYTES = 1000
_SAMPLED_OBJECTS = 4
_MANY_TARGETS = 32
_INDEX = -1
_MISSING = -(2**63)

Place = tuple[int, ...]
"""An object's number along each axis."""


@dataclass(slots=True)
class _Object:
    """What is known of one object."""

    place: Place
    url: str
    layout: Layout
    tables: dict[int, Spans]
    """By a chunk's number, the spans of its blocks; and at `_INDEX`, those of all the chunks of a shard."""
    lock: threading.Lock


@dataclass(slots=True)
class _Visit:
    """The read of what some transfers want of one object."""

    array: ChunkedArray
    object: _Object
    targets: tuple[Target, ...]
    costs: list[Cost] | None = None
    """Where this is a list, what would be decoded is only noted in it."""

    def __call__(self, wait: Wait) -> Sequence[Read]:
        return self.array._step(self.array._visit, self, wait)


class _PlainVisit(_Visit, OneJob):
    """To one of our shards on a disk. The core is left to pick the chunks."""

    __slots__ = ()

    def job(self) -> Job:
        stored = self.object
        spans = self.array._table(stored, _INDEX, self.array._index)
        return self.array._reader.open(stored.url), 0, spans, stored.layout, self.targets


class _FileVisit(_Visit, OneJob):
    """To another tool's file that is one chunk. The core opens it, and notes its version."""

    __slots__ = ("_changed_at",)

    def job(self) -> Job:
        self._changed_at = array.array("q", [_MISSING])
        file = File(os.fsencode(self.object.url), self._changed_at)
        return file, 0, self.array._whole_span, self.object.layout, self.targets

    def is_settled(self) -> bool:
        if self._changed_at[0] == _MISSING:
            return False
        assert self.array._versions
        self.array._versions.check(self.object.url, str(self._changed_at[0]))
        return True


class _Range(NamedTuple):
    """What one request brings: some spans, and the gaps between them."""

    spans: Spans
    start: int
    stop: int
    longest: int
    """Of the spans."""


class _Download(Download):
    __slots__ = ("client", "held", "size", "visit", "wanted")

    def __init__(self, visit: _Visit, client: web.Client, wanted: _Range) -> None:
        self.visit, self.client, self.wanted = visit, client, wanted
        self.size, self.held = wanted.stop - wanted.start, wanted.longest

    def job(self) -> Job | None:
        stored, (spans, start, stop, _) = self.visit.object, self.wanted
        request = self.client.request(stored.url, start, None if self.visit.array._is_read_whole else stop)
        return request and (request, 0, spans, stored.layout, self.visit.targets)

    def settle(self, reply: Reply | None, wait: Wait) -> Sequence[Read]:
        return self.visit.array._step(self.visit.array._settle, self.visit, self, reply, wait)


class ChunkedArray(Provider):
    """Its axes are in the order of `encoding`.

    Without `versions` it is ours: every chunk was written and has a checksum, so a missing one is damage. Other
    tools may leave out a chunk that is all fill, and only an object's version tells that it has changed.
    """

    def __init__(
        self, reader: RangeReader, url: str, encoding: Encoding, shape: Sequence[int], versions: Versions | None = None
    ) -> None:
        self._reader, self._versions = reader, versions
        self.url, self.encoding, self.dtype = url, encoding, encoding.dtype
        self.is_remote = reader.is_remote(url)
        self._turn = reader.decoding if self.is_remote else contextlib.nullcontext()
        self._has_blocks = frames.has_blocks(encoding)
        self._has_checksums = bool(encoding.flags & tables.CHECKSUM)
        self._is_read_whole = encoding.index_at is None and not self._has_blocks
        self._whole_span = np.array([[0, encoding.chunk_bytes, 0, encoding.codec, 0, encoding.chunk_bytes]], np.int64)
        has_small_spans = self._has_blocks or encoding.chunk_bytes <= HELD_BYTES
        self.reply_bytes = HELD_BYTES if has_small_spans else encoding.chunk_bytes
        # Large chunks are downloaded first and decoded in turns, since each takes its size again for that.
        self._client = reader.client_for(url) if self.is_remote and has_small_spans else None
        self._visit_type = _Visit
        if reader.is_file(url) and not self._has_blocks:
            if versions and self._is_read_whole:
                self._visit_type = _FileVisit
            elif not versions and encoding.index_at:
                self._visit_type = _PlainVisit
        lengths = map(operator.mul, encoding.chunk, encoding.grid)
        self._cut_axes = [(axis, n) for axis, n in enumerate(lengths) if n < shape[encoding.order[axis]]]
        """Those with several objects, each with an object's length."""
        self._objects: dict[Place, _Object] = {}
        self._kept_bytes = 0

    def reads(self, transfers: Sequence[Transfer]) -> list[Read]:
        visits = self._visits(transfers)
        if not self._client:
            return [*visits]
        return [read for visit in visits for read in self._downloads(visit, self._client) or [visit]]

    def _downloads(self, visit: _Visit, client: web.Client) -> list[Read] | None:
        """Those of a visit, if they can be told without a request for a table."""
        if self._is_read_whole:
            size = self.encoding.chunk_bytes
            return [_Download(visit, client, _Range(self._whole_span, 0, size, size))]
        if self._has_blocks and self.encoding.index_at:
            return None
        if (known := visit.object.tables.get(0 if self._has_blocks else _INDEX)) is None:
            return None
        spans = _wanted(visit, known)
        return self._reads_of(visit, spans) if len(spans) and spans[0, tables.OFFSET] >= 0 else None

    def cost(self, transfers: Sequence[Transfer]) -> Cost:
        """From the tables of a few objects, which stand for all."""
        costs, visits = list[Cost](), self._visits(transfers)
        for visit in (sample := visits[:: -(-len(visits) // _SAMPLED_OBJECTS)]):
            visit.costs = costs
            reads = list(visit(at_once))
            while reads:
                reads += reads.pop()(at_once)
        return sum(costs, Cost()) * (len(visits) / len(sample))

    def has_any(self, transfers: Sequence[Transfer]) -> bool:
        """Whether any of the wanted chunks was written."""
        for visit in self._visits(transfers):
            with contextlib.suppress(FileNotFoundError):
                if self.encoding.index_at is None:
                    return bool(self._part(visit.object, 0, 1))
                if (_wanted(visit, self._table(visit.object, _INDEX, self._index))[:, tables.OFFSET] >= 0).any():
                    return True
        return False

    def _visits(self, transfers: Sequence[Transfer]) -> list[_Visit]:
        found: dict[Place, list[Target]] = {}
        numbers: list[Iterable[int]] = [(0,)] * len(self.encoding.chunk)
        for transfer in transfers:
            for axis, length in self._cut_axes:
                numbers[axis] = cells(transfer.axes[axis], length)
            target = transfer.target(self.dtype)
            for place in itertools.product(*numbers):
                found.setdefault(place, []).append(target)
        visit, known = self._visit_type, self._objects
        return [visit(self, known.get(at) or self._object(at), tuple(targets)) for at, targets in found.items()]

    def _object(self, place: Place) -> _Object:
        encoding, axes = self.encoding, list[int]()
        for length, count, number in zip(encoding.chunk, encoding.grid, place, strict=True):
            axes += length, count, number * count * length
        layout = Layout(tables.table(axes), encoding.flags, encoding.fill)
        self._kept_bytes += _OBJECT_BYTES
        if self._kept_bytes > _KEPT_TABLE_BYTES:
            self._objects, self._kept_bytes = {}, 0
        new = _Object(place, f"{self.url}/{encoding.key(place)}", layout, {}, threading.Lock())
        return self._objects.setdefault(place, new)

    def _step(self, step: Callable[..., Sequence[Read]], visit: _Visit, *arguments: Any) -> Sequence[Read]:
        """Take one step of a visit, and say which object is at fault if it fails."""
        url = visit.object.url
        try:
            return step(visit, *arguments)
        except FileNotFoundError as error:
            if self._versions is None:
                raise damaged(url, "it is missing") from error
            self._versions.check(url, None)
            nothing = np.full((math.prod(self.encoding.grid), 2), -1)
            return self._fill(visit, _wanted(visit, self._chunk_spans(nothing)), arguments[-1])
        except OSError as error:
            raise explain("read", url, error) from error
        except ValueError as error:
            raise damaged(url, str(error), ours=self._versions is None) from error
        except OverflowError as error:
            raise too_large(urls.redact(url)) from error

    def _visit(self, visit: _Visit, wait: Wait) -> Sequence[Read]:
        if self.encoding.index_at is None:
            return self._read_blocks(visit, 0, 0, None, wait) if self._has_blocks else self._read_whole(visit, wait)
        spans = self._table(visit.object, _INDEX, self._index)
        spans = _wanted(visit, spans)
        if spans[0, tables.OFFSET] < 0:
            if self._versions is None:
                raise ValueError("it lacks a chunk, or was rewritten by another program")
            is_absent = spans[:, tables.OFFSET] < 0
            self._fill(visit, spans[is_absent], wait)
            spans = spans[~is_absent]
        if not self._has_blocks:
            return self._read_spans(visit, spans, wait)
        chunks = spans[:, [tables.CHUNK, tables.OFFSET, tables.LENGTH]].tolist()
        return [functools.partial(self._step, self._read_blocks, visit, *chunk) for chunk in chunks]

    def _read_whole(self, visit: _Visit, wait: Wait) -> Sequence[Read]:
        """An object that is one small chunk."""
        encoding = self.encoding
        part = self._part(visit.object, 0, encoding.longest + 1 if visit.costs is None else 1)
        if visit.costs is not None:
            visit.costs.append(Cost(part.size, 1, encoding.chunk_bytes))
            return ()
        wait()
        with self._turn:
            _decode(visit, part, np.array([[0, part.size, 0, encoding.codec, 0, encoding.chunk_bytes]], np.int64))
        return ()

    def _read_blocks(self, visit: _Visit, chunk: int, offset: int, length: int | None, wait: Wait) -> Sequence[Read]:
        def read_table(stored: _Object) -> Spans:
            head = self._part(stored, offset, offset + frames.head_bytes(self.encoding))
            if (needed := frames.head_bytes(self.encoding, head.data)) > len(head.data):
                head = self._part(stored, offset, offset + needed)
            return frames.blocks_of(self.encoding, head.data, offset, length or head.size, chunk)

        spans = self._table(visit.object, chunk, read_table)
        # The core picks the wanted blocks in any case. Doing so beforehand as well is dear for many variables.
        if self.is_remote or visit.costs is not None or len(visit.targets) < _MANY_TARGETS:
            spans = _wanted(visit, spans)
        return self._read_spans(visit, spans, wait)

    def _read_spans(self, visit: _Visit, spans: Spans, wait: Wait) -> Sequence[Read]:
        """If one request brings them, it is made at once."""
        if visit.costs is not None:
            for wanted in _requests(spans, HELD_BYTES if self.is_remote and not self._client else REQUEST_BYTES):
                visit.costs.append(Cost(wanted.stop - wanted.start, 1, int(wanted.spans[:, tables.SIZE].sum())))
            return ()
        reads = self._reads_of(visit, spans)
        return reads[0](wait) if len(reads) == 1 else reads

    def _reads_of(self, visit: _Visit, spans: Spans) -> list[Read]:
        if self._client:
            return [_Download(visit, self._client, wanted) for wanted in _requests(spans, REQUEST_BYTES)]
        return self._step_by_step(visit, spans)

    def _step_by_step(self, visit: _Visit, spans: Spans) -> list[Read]:
        """Reads that each get some bytes, and then have them decoded."""
        lots = (wanted.spans for wanted in _requests(spans, HELD_BYTES)) if self.is_remote else _shares(spans)
        return [functools.partial(self._step, self._read_lot, visit, lot) for lot in lots]

    def _read_lot(self, visit: _Visit, spans: Spans, wait: Wait) -> Sequence[Read]:
        part = self._reader.part_holding(visit.object.url, spans, self._has_checksums)
        wait()
        try:
            with self._turn:
                _decode(visit, part, spans)
        finally:  # a change is the likelier cause of any damage
            if self._versions:
                self._versions.check(visit.object.url, part.version)
        return ()

    def _settle(self, visit: _Visit, download: _Download, reply: Reply | None, wait: Wait) -> Sequence[Read]:
        """What went wrong in the core is tried again step by step, which either works or tells why it cannot."""
        url = visit.object.url
        if reply and download.client.accepts(url, reply):
            if self._versions:
                self._versions.check(url, web.version_of(reply))
            return ()
        if self._is_read_whole:
            return [visit]
        return self._step_by_step(visit, download.wanted.spans)

    def _fill(self, visit: _Visit, spans: Spans, wait: Wait) -> Sequence[Read]:
        """Chunks that are absent."""
        encoding, size = self.encoding, len(spans) * self.encoding.chunk_bytes
        if visit.costs is not None:  # as if they were there, so that a store can be planned on its metadata
            visit.costs.append(Cost(size, 1, size))
            return ()
        if self._versions and self._versions.on_absent:
            first = np.multiply(visit.object.place, encoding.grid)
            for place in (first + np.transpose(np.unravel_index(spans[:, tables.CHUNK], encoding.grid))).tolist():
                box = box_of(place, encoding.chunk)
                self._versions.on_absent([box[encoding.order.index(axis)] for axis in range(len(box))])
        wait()
        _decode(visit, Part(b"", 0, 0, ""), spans)
        return ()

    def _part(self, stored: _Object, start: int, stop: int | None) -> Part:
        part = self._reader.part(stored.url, start, stop)
        if self._versions:
            self._versions.check(stored.url, part.version)
        return part

    def _index(self, stored: _Object) -> Spans:
        size = self.encoding.index_bytes
        part = self._part(stored, 0, size) if self.encoding.index_at == "start" else self._part(stored, -size, None)
        return self._chunk_spans(self.encoding.decode_index(part.data))

    def _chunk_spans(self, extents: NDArray[np.int64]) -> Spans:
        spans = np.empty((len(extents), 6), np.int64)
        spans[:] = 0, 0, 0, self.encoding.codec, 0, self.encoding.chunk_bytes
        spans[:, :2], spans[:, tables.CHUNK] = extents, np.arange(len(extents))
        if self._versions:  # in ours, the core finds an absent chunk's length impossible
            spans[extents[:, 0] < 0, tables.CODEC] = tables.ABSENT
        return spans

    def _table(self, stored: _Object, number: int, read: Callable[[_Object], Spans]) -> Spans:
        """Spans in the order that they are stored in. They are read once however many threads want them."""
        if number not in stored.tables:
            with stored.lock if number <= 0 else contextlib.nullcontext():
                if number not in stored.tables:
                    spans = read(stored)
                    stored.tables[number] = spans[spans[:, tables.OFFSET].argsort()]
                    self._kept_bytes += spans.nbytes
        return stored.tables[number]


def _wanted(visit: _Visit, spans: Spans) -> Spans:
    wanted = core.engine().select((b"", 0, spans, visit.object.layout, visit.targets))
    return np.frombuffer(wanted, np.int64).reshape(-1, 6)


def _decode(visit: _Visit, part: Part | OpenFile, spans: Spans) -> None:
    shift = max(-part.start, 0)
    if shift:  # the object lies within a larger file, and `part` is all of that file
        spans = spans.copy()
        spans[:, tables.OFFSET] += shift
    if problem := core.engine().decode((part.data, part.start + shift, spans, visit.object.layout, visit.targets)):
        offset, cause = problem[0] - shift, problem[1]
        raise ValueError(f"at byte {offset}, {cause}" if offset >= 0 else "it lacks a chunk")


def _shares(spans: Spans) -> Iterator[Spans]:
    """Spans on a disk, in amounts that are each worth a thread."""
    if len(spans):
        count = max(2 * REQUEST_BYTES // int(spans[0, tables.SIZE]), 1)
        yield from (spans[start : start + count] for start in range(0, len(spans), count))


def _requests(spans: Spans, most_bytes: int) -> Iterator[_Range]:
    """Remote spans as the requests that bring them."""
    first = start = end = longest = 0
    for number, (offset, length) in enumerate(spans[:, :2].tolist()):
        if number and (not 0 <= offset - end <= _GAP_BYTES or offset + length - start > most_bytes):
            yield _Range(spans[first:number], start, end, longest)
            first, longest = number, 0
        if number == first:
            start = offset
        end, longest = offset + length, max(longest, length)
    if len(spans):
        yield _Range(spans[first:], start, end, longest)
