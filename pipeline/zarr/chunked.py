"""Reading a zarr array, ours or another tool's: from transfers to the spans that the core decodes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import core
from pipeline.arrays.boxes import Cost, Provider, Read, Wait, at_once
from pipeline.arrays.transfers import Footprint, Stretches, Transfer, covering, footprints
from pipeline.core import tables
from pipeline.core.tables import Layout, Target
from pipeline.errors import DataError
from pipeline.storage import urls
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
_KEPT_TABLE_BYTES = 16_000_000
_SAMPLED_OBJECTS = 4

Place = tuple[int, ...]
"""An object's number along each axis."""


@dataclass(slots=True)
class _Visit:
    """What some transfers want of one object."""

    place: Place
    url: str
    chunks: NDArray[np.int64]
    wanted: Sequence[Footprint]
    targets: tuple[Target, ...]
    costs: list[Cost] | None = None
    """Where this is a list, what would be decoded is only noted in it."""


class ChunkedArray(Provider):
    """Its axes are in the order of `encoding`.

    Without `versions` it is ours: every chunk was written and has a checksum, so a missing one is damage. Other
    tools may leave out a chunk that is all fill, and only an object's version tells that it has changed.
    """

    def __init__(self, reader: RangeReader, url: str, encoding: Encoding, versions: Versions | None = None) -> None:
        self._reader, self._versions = reader, versions
        self.url, self.encoding, self.dtype = url, encoding, encoding.dtype
        self.is_remote = reader.is_remote(url)
        self._has_blocks = frames.has_blocks(encoding)
        self._tables: dict[tuple[Place, int], NDArray[np.int64]] = {}
        self._table_bytes = 0
        self._locks: dict[tuple[Place, int], threading.Lock] = {}

    def reads(self, transfers: Sequence[Transfer]) -> list[Read]:
        targets = tuple([transfer.target(self.dtype) for transfer in transfers])
        return [functools.partial(self._step, self._visit, visit) for visit in self._visits(transfers, targets)]

    def cost(self, transfers: Sequence[Transfer]) -> Cost:
        """From the tables of a few objects, which stand for all."""
        costs, visits = list[Cost](), self._visits(transfers, ())
        for visit in (sample := visits[:: -(-len(visits) // _SAMPLED_OBJECTS)]):
            visit.costs = costs
            reads = list(self._step(self._visit, visit, at_once))
            while reads:
                reads += reads.pop()(at_once)
        return sum(costs, Cost()) * (sum(len(v.chunks) for v in visits) / sum(len(v.chunks) for v in sample))

    def has_any(self, transfers: Sequence[Transfer]) -> bool:
        """Whether any of the wanted chunks was written."""
        for visit in self._visits(transfers, ()):
            with contextlib.suppress(FileNotFoundError):
                if self.encoding.index_at is None:
                    return bool(self._part(visit, 0, 1))
                if (self._table(visit, -1, self._index)[visit.chunks] >= 0).any():
                    return True
        return False

    def _visits(self, transfers: Sequence[Transfer], targets: tuple[Target, ...]) -> list[_Visit]:
        encoding, wanted = self.encoding, footprints(transfers)
        found: dict[Place, NDArray[np.int64]] = {}
        for footprint in wanted:
            for parts in itertools.product(*map(_chunks_along, footprint, encoding.chunk, encoding.grid)):
                place, inside = zip(*parts, strict=True)
                chunks = _chunk_numbers(inside, encoding.grid)
                found[place] = np.union1d(found[place], chunks) if place in found else chunks
        return [_Visit(at, f"{self.url}/{encoding.key(at)}", chunks, wanted, targets) for at, chunks in found.items()]

    def _step(self, step: Callable[..., Sequence[Read]], visit: _Visit, *arguments: Any) -> Sequence[Read]:
        """Take one step of a visit, and say which object is at fault if it fails."""
        try:
            return step(visit, *arguments)
        except FileNotFoundError as error:
            if self._versions is None:
                raise damaged(visit.url, "it is missing") from error
            self._versions.check(visit.url, None)
            return self._fill(visit, visit.chunks, arguments[-1])
        except OSError as error:
            raise explain("read", visit.url, error) from error
        except ValueError as error:
            raise damaged(visit.url, str(error), ours=self._versions is None) from error
        except OverflowError as error:
            hint = "normalize the data, or use bfloat16"
            raise DataError(f"{urls.redact(visit.url)}: {error}", hint=hint) from error

    def _visit(self, visit: _Visit, wait: Wait) -> Sequence[Read]:
        encoding = self.encoding
        if encoding.index_at is None:
            return self._read_blocks(visit, 0, 0, None, wait) if self._has_blocks else self._read_whole(visit, wait)
        spans = np.empty((len(visit.chunks), 6), np.int64)
        spans[:] = 0, 0, 0, encoding.codec, 0, encoding.chunk_bytes
        spans[:, :2], spans[:, tables.CHUNK] = self._table(visit, -1, self._index)[visit.chunks], visit.chunks
        spans = spans[spans[:, tables.OFFSET].argsort()]
        if spans[0, tables.OFFSET] < 0:
            if self._versions is None:
                raise ValueError("it lacks a chunk, or was rewritten by another program")
            is_absent = spans[:, tables.OFFSET] < 0
            self._fill(visit, spans[is_absent, tables.CHUNK], wait)
            spans = spans[~is_absent]
        if not self._has_blocks:
            return self._read_spans(visit, spans, wait)
        chunks = spans[:, [tables.CHUNK, tables.OFFSET, tables.LENGTH]].tolist()
        return [functools.partial(self._step, self._read_blocks, visit, *chunk) for chunk in chunks]

    def _read_whole(self, visit: _Visit, wait: Wait) -> Sequence[Read]:
        """An object that is one small chunk."""
        part = self._part(visit, 0, self.encoding.longest + 1 if visit.costs is None else 1)
        spans = np.array([[0, part.size, 0, self.encoding.codec, 0, self.encoding.chunk_bytes]], np.int64)
        if visit.costs is not None:
            visit.costs.append(Cost(part.size, 1, self.encoding.chunk_bytes))
            return ()
        wait()
        self._decode(visit, part.data, 0, spans)
        return ()

    def _read_blocks(self, visit: _Visit, chunk: int, offset: int, length: int | None, wait: Wait) -> Sequence[Read]:
        encoding = self.encoding

        def read_table(visit: _Visit) -> Spans:
            head = self._part(visit, offset, offset + frames.head_bytes(encoding))
            if (needed := frames.head_bytes(encoding, head.data)) > len(head.data):
                head = self._part(visit, offset, offset + needed)
            return frames.blocks_of(encoding, head.data, offset, length or head.size, chunk)

        corner = list(map(operator.mul, self._chunk_place(visit, chunk), encoding.chunk))
        spans = frames.wanted_blocks(self._table(visit, chunk, read_table), encoding, corner, visit.wanted)
        return self._read_spans(visit, spans[spans[:, tables.OFFSET].argsort()], wait)

    def _read_spans(self, visit: _Visit, spans: Spans, wait: Wait) -> Sequence[Read]:
        """Spans in the order that they are stored in. If one request brings them, it is made at once."""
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
        is_checked = bool(self.encoding.flags & tables.CHECKSUM)
        with contextlib.closing(self._reader.parts(visit.url, groups, is_checked)) as parts:
            for part, spans in zip(parts, groups, strict=True):
                wait()
                try:
                    self._decode(visit, part.data, part.start, spans)
                finally:  # a change is the likelier cause of any damage
                    if self._versions:
                        self._versions.check(visit.url, part.version)
        return ()

    def _fill(self, visit: _Visit, chunks: NDArray[np.int64], wait: Wait) -> Sequence[Read]:
        """Chunks that are absent."""
        encoding, size = self.encoding, self.encoding.chunk_bytes
        if visit.costs is not None:  # as if they were there, so that a store can be planned on its metadata
            visit.costs.append(Cost(len(chunks) * size, 1, len(chunks) * size))
            return ()
        if self._versions and self._versions.on_absent:
            for chunk in chunks.tolist():
                box = box_of(self._chunk_place(visit, chunk), encoding.chunk)
                self._versions.on_absent([box[encoding.order.index(axis)] for axis in range(len(box))])
        spans = np.array([[0, 0, chunk, tables.ABSENT, 0, size] for chunk in chunks.tolist()], np.int64)
        wait()
        self._decode(visit, b"", 0, spans)
        return ()

    def _chunk_place(self, visit: _Visit, chunk: int) -> list[int]:
        """The numbers that a chunk of an object has in the whole array."""
        place = []
        for number, count in zip(visit.place[::-1], self.encoding.grid[::-1], strict=True):
            chunk, inside = divmod(chunk, count)
            place.append(number * count + inside)
        return place[::-1]

    def _decode(self, visit: _Visit, source: Any, base: int, spans: Spans) -> None:
        encoding, axes = self.encoding, list[int]()
        for length, count, number in zip(encoding.chunk, encoding.grid, visit.place, strict=True):
            axes += length, count, number * count * length
        layout = Layout(tables.table(axes), encoding.flags, encoding.fill)
        if problem := core.engine().decode(source, base, spans, layout, visit.targets):
            number, cause = problem
            raise ValueError(f"at byte {spans[number, tables.OFFSET]}, {cause}")

    def _part(self, visit: _Visit, start: int, stop: int | None) -> Part:
        part = self._reader.part(visit.url, start, stop)
        if self._versions:
            self._versions.check(visit.url, part.version)
        return part

    def _index(self, visit: _Visit) -> NDArray[np.int64]:
        size = self.encoding.index_bytes
        part = self._part(visit, 0, size) if self.encoding.index_at == "start" else self._part(visit, -size, None)
        return self.encoding.decode_index(part.data)

    def _table(self, visit: _Visit, chunk: int, read: Callable[[_Visit], NDArray[np.int64]]) -> NDArray[np.int64]:
        """The blocks of a chunk, or for chunk -1 a shard's index. It is read once however many threads want it."""
        if (table := self._tables.get(key := (visit.place, chunk))) is not None:
            return table
        try:
            with self._locks.setdefault(key, threading.Lock()):
                if (table := self._tables.get(key)) is None:
                    table = read(visit)
                    self._table_bytes += table.nbytes + 400
                    if self._table_bytes > _KEPT_TABLE_BYTES:
                        self._tables, self._table_bytes = {}, table.nbytes
                    self._tables[key] = table
                return table
        finally:
            self._locks.pop(key, None)


@functools.lru_cache(maxsize=4096)
def _chunks_along(stretches: Stretches, length: int, per_object: int) -> list[tuple[int, tuple[int, ...]]]:
    """The objects that hold some steps of one axis: each one's number, and which of its chunks hold them."""
    chunks = (i for start, stop in covering(stretches, length) for i in range(start // length, -(-stop // length)))
    by_object = itertools.groupby(chunks, lambda chunk: chunk // per_object)
    return [(number, tuple([chunk % per_object for chunk in own])) for number, own in by_object]


@functools.lru_cache(maxsize=1024)
def _chunk_numbers(inside: tuple[tuple[int, ...], ...], grid: tuple[int, ...]) -> NDArray[np.int64]:
    numbers = [0]
    for along, count in zip(inside, grid, strict=True):
        numbers = [number * count + chunk for number in numbers for chunk in along]
    return np.array(numbers, np.int64)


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
