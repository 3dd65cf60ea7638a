"""Reading a zarr array, ours or another tool's: from transfers to the spans that the core decodes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import core
from pipeline.arrays.boxes import Cost, OneJob, Provider, Read, Wait, at_once
from pipeline.arrays.transfers import Transfer, cells, too_large
from pipeline.core import tables
from pipeline.core.tables import Job, Layout, Target
from pipeline.storage import urls
from pipeline.storage.descriptors import OpenFile
from pipeline.storage.direct import Part, RangeReader
from pipeline.storage.failures import explain
from pipeline.zarr import frames
from pipeline.zarr.encoding import Encoding
from pipeline.zarr.frames import Spans
from pipeline.zarr.marks import damaged
from pipeline.zarr.versions import Versions, box_of

_GAP_BYTES = 1 << 19  # are downloaded sooner than another request is made
_REQUEST_BYTES = 1 << 23  # more is quicker over several connections, or on several cores
_GROUP_BYTES = 1 << 20  # of a reply, that are held and decoded at once
_KEPT_TABLE_BYTES = 32_000_000
_OBJECT_BYTES = 1000
_SAMPLED_OBJECTS = 4
_MANY_TARGETS = 32
_INDEX = -1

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
        array, stored = self.array, self.object
        spans = array._table(stored, _INDEX, array._index)
        return array._reader.open(stored.url), 0, spans, stored.layout, self.targets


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
        self.reply_bytes = _GROUP_BYTES if self._has_blocks else max(encoding.chunk_bytes, _GROUP_BYTES)
        self._has_checksums = bool(encoding.flags & tables.CHECKSUM)
        is_ours_on_a_disk = urls.is_local(url) and not (self.is_remote or versions)
        self._visit_type = _PlainVisit if is_ours_on_a_disk and encoding.index_at and not self._has_blocks else _Visit
        lengths = map(operator.mul, encoding.chunk, encoding.grid)
        self._cut_axes = [(axis, n) for axis, n in enumerate(lengths) if n < shape[encoding.order[axis]]]
        """Those with several objects, each with an object's length."""
        self._objects: dict[Place, _Object] = {}
        self._kept_bytes = 0

    def reads(self, transfers: Sequence[Transfer]) -> list[Read]:
        return [*self._visits(transfers)]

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
            for request in _requests(spans):
                size = request[-1][-1, :2].sum() - request[0][0, tables.OFFSET]
                visit.costs.append(Cost(int(size), 1, sum(int(group[:, tables.SIZE].sum()) for group in request)))
            return ()
        requests = list(_requests(spans) if self.is_remote else _shares(spans))
        if len(requests) == 1:
            return self._request(visit, requests[0], wait)
        return [functools.partial(self._step, self._request, visit, groups) for groups in requests]

    def _request(self, visit: _Visit, groups: Sequence[Spans], wait: Wait) -> Sequence[Read]:
        with contextlib.closing(self._reader.parts(visit.object.url, groups, self._has_checksums)) as parts:
            for spans in groups:
                self._place(visit, next(parts), spans, wait)
        return ()

    def _place(self, visit: _Visit, part: Part | OpenFile, spans: Spans, wait: Wait) -> None:
        wait()
        try:
            with self._turn:
                _decode(visit, part, spans)
        finally:  # a change is the likelier cause of any damage
            if self._versions:
                self._versions.check(visit.object.url, part.version)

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


def _shares(spans: Spans) -> Iterator[list[Spans]]:
    """Spans on a disk, in amounts that are each worth a thread."""
    if len(spans):
        count = max(2 * _REQUEST_BYTES // int(spans[0, tables.SIZE]), 1)
        yield from ([spans[start : start + count]] for start in range(0, len(spans), count))


def _requests(spans: Spans) -> Iterator[list[Spans]]:
    """Remote spans as the requests that bring them. Each is a list of groups, which are decoded as they arrive."""
    groups: list[Spans] = []
    first = request_start = group_start = end = 0
    for number, (offset, length) in enumerate(spans[:, :2].tolist()):
        is_apart = not 0 <= offset - end <= _GAP_BYTES or offset + length - request_start > _REQUEST_BYTES
        if number and (is_apart or offset + length - group_start > _GROUP_BYTES):
            groups.append(spans[first:number])
            first, group_start = number, offset
            if is_apart:
                yield groups
                groups = []
        if not number or is_apart:
            request_start = group_start = offset
        end = offset + length
    if len(spans):
        yield [*groups, spans[first:]]
