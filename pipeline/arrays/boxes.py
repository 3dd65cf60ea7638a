"""The one way to read part of an array. Our shards, other tools' chunks, memory, and views of those all offer it.

A view passes a `Transfer` on to the array beneath it, until that reaches a `Provider`, which has the values.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pipeline import core
from pipeline.arrays.transfers import Transfer, core_casts, covering
from pipeline.core.tables import MOST_DOWNLOADS, Job, Reply
from pipeline.storage import web

Ints = NDArray[np.int64]
Box = tuple[slice, ...]
"""One slice an axis, each with its start and stop, and no step."""
Wait = Callable[[], object]
"""Returns once a read may write to its memory. The request is made before that, which hides its latency."""

REQUEST_BYTES = 1 << 23
"""More is quicker over several connections, or on several cores."""
HELD_BYTES = 1 << 21
"""What a thread may hold of its replies, unless one chunk is larger."""
_REQUESTS = 16
_JOBS_A_CALL = 12  # each may hold a file open
_ENDLESS = 1 << 60


class Read(Protocol):
    """Some work, with at most one request. It returns the reads that it has made possible; all may run together."""

    def __call__(self, wait: Wait, /) -> Sequence[Read]: ...


class OneJob:
    """A read that is a single job for the core, from a disk or from memory, so that several can share a call.

    If that call fails, each is called by itself, and then says what is wrong.
    """

    __slots__ = ()

    def job(self) -> Job:
        raise NotImplementedError

    def is_settled(self) -> bool:
        """Asked after a call that did not fail. If it is not, it too is called by itself."""
        return True

    def __call__(self, wait: Wait) -> Sequence[Read]:
        job = self.job()
        wait()
        problem = core.engine().decode(job)
        assert problem is None, problem
        return ()


def in_one_thread(reads: Sequence[Read], wait: Wait) -> Sequence[Read]:
    """Carry out some reads, and all that they make possible."""
    together = [read for read in reads if isinstance(read, OneJob)]
    pending = [read for read in reads if not isinstance(read, OneJob)]
    for start in range(0, len(together), _JOBS_A_CALL):
        some = together[start : start + _JOBS_A_CALL]
        wait()
        try:
            has_failed = core.engine().decode(*[read.job() for read in some])
        except (OSError, ValueError, OverflowError):
            has_failed = True
        pending += [read for read in some if has_failed or not read.is_settled()]
    for read in pending:  # it grows meanwhile
        pending += read(wait)
    return ()


class Download:
    """A read that is a single request, whose reply the core decodes as it arrives. Several can share a call."""

    __slots__ = ()
    size: int
    """The bytes that it asks for."""
    held: int
    """The most of them that are in memory at once."""

    def job(self) -> Job | None:
        """None if the request cannot be made now."""
        raise NotImplementedError

    def settle(self, reply: Reply | None, wait: Wait) -> Sequence[Read]:
        """Returns whatever is left to do."""
        raise NotImplementedError

    def __call__(self, wait: Wait) -> Sequence[Read]:
        return _download([self], wait)


def _download(reads: Sequence[Download], wait: Wait) -> Sequence[Read]:
    jobs = [read.job() for read in reads]
    replies = iter(web.download(tuple(filter(None, jobs)), None if wait is at_once else wait))
    further: list[Read] = []
    for read, job in zip(reads, jobs, strict=True):
        further += read.settle(next(replies) if job else None, wait)
    return further


def _in_few_calls(reads: list[Read]) -> list[Read]:
    """Small downloads share calls. So a few threads have many requests under way, and take the GIL less often."""
    calls: list[list[Download]] = []
    others, size, held = list[Read](), 0, 0
    for read in reads:
        if not isinstance(read, Download):
            others.append(read)
            continue
        size, held = size + read.size, held + read.held
        if not calls or len(calls[-1]) == MOST_DOWNLOADS or size > REQUEST_BYTES or held > HELD_BYTES:
            calls.append([])
            size, held = read.size, read.held
        calls[-1].append(read)
    return [*(functools.partial(_download, call) for call in calls), *others]


@dataclass(frozen=True)
class Cost:
    bytes: float = 0
    requests: float = 0
    decoded: float = 0
    """The bytes that these become."""

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.bytes + other.bytes, self.requests + other.requests, self.decoded + other.decoded)

    def __mul__(self, times: float) -> Cost:
        return Cost(self.bytes * times, self.requests * times, self.decoded * times)


def at_once() -> None:
    """The `Wait` for memory that is free already."""


def whole_box(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, length) for length in shape)


class BoxReader(ABC):
    """Reads boxes of one array, from any number of threads."""

    dtype: np.dtype[Any]

    @abstractmethod
    def ask(self, transfer: Transfer, errand: Errand) -> None:
        """Add to an errand whatever carries out a transfer."""

    def read_into(self, box: Box, out: NDArray[Any]) -> None:
        """Fill `out`, which has the box's shape, converting to its type."""
        if not box or not core_casts(self.dtype, out.dtype):
            out[...] = self.read(box)
        elif out.size:
            errand = Errand()
            self.ask(Transfer.of(box, out), errand)
            errand.run()

    def read(self, box: Box) -> NDArray[Any]:
        out = np.empty([part.stop - part.start for part in box], self.dtype)
        self.read_into(box, out)
        return out


class Provider(BoxReader):
    """An array that has its values, rather than being a view of another."""

    is_remote = False
    """Whether its reads mostly wait, so that many should run at once."""
    reply_bytes = 0
    """The most that one of those reads holds while it waits."""
    caveat: str | None = None
    """Why it is slow, for its user to hear."""

    def ask(self, transfer: Transfer, errand: Errand) -> None:
        errand.transfers.setdefault(self, []).append(transfer)

    @abstractmethod
    def reads(self, transfers: Sequence[Transfer]) -> list[Read]:
        """What carries out some transfers. What several of them want is read once."""

    def cost(self, transfers: Sequence[Transfer]) -> Cost:
        """What `reads` would take from storage."""
        return Cost()


class Errand:
    """Transfers that are carried out together."""

    def __init__(self) -> None:
        self.transfers: dict[Provider, list[Transfer]] = {}
        self.afterwards: list[Callable[[], None]] = []
        """What is left to do, in order, once the providers have delivered."""

    @property
    def is_remote(self) -> bool:
        return any(provider.is_remote for provider in self.transfers)

    def reads(self) -> Sequence[Read]:
        reads = [read for provider, transfers in self.transfers.items() for read in provider.reads(transfers)]
        if self.is_remote:
            reads = _in_few_calls(reads)
        return _followed(reads, self._finish) if self.afterwards else reads

    def cost(self) -> Cost:
        return sum((provider.cost(transfers) for provider, transfers in self.transfers.items()), Cost())

    def run(self, wait: Wait = at_once) -> None:
        reads = self.reads()
        while len(reads) == 1:
            reads = reads[0](wait)
        while reads and self.is_remote:
            with ThreadPoolExecutor(_REQUESTS) as pool:
                reads = list(itertools.chain(*pool.map(lambda read: read(wait), reads)))
        in_one_thread(reads, wait)

    def _finish(self, wait: Wait) -> Sequence[Read]:
        wait()
        for step in self.afterwards:
            step()
        return ()


def _followed(reads: Sequence[Read], last: Read) -> Sequence[Read]:
    """The same reads. Whichever ends last, of them and all that they make possible, makes `last` possible."""
    lock, unfinished = threading.Lock(), [len(reads)]
    return [_Counted(read, lock, unfinished, last) for read in reads] or [last]


@dataclass
class _Counted:
    read: Read
    lock: threading.Lock
    unfinished: list[int]
    last: Read

    def __call__(self, wait: Wait) -> Sequence[Read]:
        further = self.read(wait)
        with self.lock:
            self.unfinished[0] += len(further) - 1
            if not self.unfinished[0]:
                return [self.last]
        return [_Counted(read, self.lock, self.unfinished, self.last) for read in further]


class Fetched(Provider):
    """An array whose boxes come from a function, such as the indexing of an array in memory.

    `chunks` is the shape of the parts that the function decodes whole. No box is asked for that spans an unwanted one.
    """

    def __init__(self, fetch: Callable[[Box], Any], dtype: np.dtype[Any], chunks: Sequence[int] | None = None) -> None:
        self._fetch, self._chunks = fetch, chunks
        self.dtype = dtype

    def reads(self, transfers: Sequence[Transfer]) -> list[Read]:
        return [functools.partial(self._deliver, box, transfers) for box in self._boxes(transfers)]

    def read(self, box: Box) -> NDArray[Any]:
        return np.asarray(self._fetch(box))

    def cost(self, transfers: Sequence[Transfer]) -> Cost:
        if not self._chunks:
            return Cost()
        count = sum(
            math.prod(-(-part.stop // n) - part.start // n for part, n in zip(box, self._chunks, strict=True))
            for box in self._boxes(transfers)
        )
        size = count * math.prod(self._chunks) * self.dtype.itemsize
        return Cost(size, count, size)

    def _boxes(self, transfers: Sequence[Transfer]) -> list[Box]:
        cells = self._chunks or itertools.repeat(_ENDLESS)
        by_axis = [
            list(itertools.chain(*runs)) for runs in zip(*(transfer.axes for transfer in transfers), strict=True)
        ]
        return [tuple(itertools.starmap(slice, ranges)) for ranges in itertools.product(*map(covering, by_axis, cells))]

    def _deliver(self, box: Box, transfers: Sequence[Transfer], wait: Wait) -> Sequence[Read]:
        values = self.read(box)
        wait()
        for transfer in transfers:
            transfer.fill_from(values, [part.start for part in box])
        return ()
