"""The rolling pool: pieces are decoded into slots ahead of the batches that are gathered from them."""

from __future__ import annotations

import heapq
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from pipeline.arrays.boxes import Ints, Read, Wait, at_once
from pipeline.loader.order.schedule import Bundle, Piece
from pipeline.loader.pool.slots import Slots
from pipeline.loader.pool.threads import Threads, WorkItem

Batch = TypeVar("Batch")
Copy = Callable[[], None]
Assemble = Callable[[Ints, Bundle], tuple[Sequence[Copy], Callable[[], list[Batch]]]]
"""From each sample's slot: the copies that make a bundle, which may run together, and what then gives its batches."""

_BUNDLES_AHEAD = 2
_PLANNED_BUNDLES = 1024
_PLANNED_RESIDENT_BUNDLES = 16


@dataclass(slots=True)
class _Gathering(Generic[Batch]):
    last_step: int
    copies: int
    batches: Callable[[], list[Batch]]


class _Vacancy:
    """A slot that is promised to a piece, and holds another until `last_step` is gathered."""

    def __init__(self, last_step: int) -> None:
        self.last_step = last_step
        # Unlike an Event, it may be opened by the garbage collector in a thread that is waiting for it.
        self._tokens: queue.SimpleQueue[None] = queue.SimpleQueue()

    def open(self) -> None:
        self._tokens.put(None)

    def wait(self) -> None:
        self._tokens.get()
        self.open()


class Pool(Generic[Batch]):
    """One pass over a schedule. Any of its threads does any work: planning, reading a piece, or gathering.

    With `kept`, a piece's slot is its number and it is never evicted: the set says which are there
    already, and outlives the pass. At most `readers` of the `threads` read at once.

    Where there are more threads than readers, reads are taken to wait for a network. Then, while the consumer
    goes without, pieces are asked for even before their slots are free.
    """

    def __init__(
        self,
        slots: Slots,
        schedule: Iterator[list[Bundle]],
        pieces: int,
        assemble: Assemble[Batch],
        kept: set[int] | None,
        threads: int,
        readers: int,
    ) -> None:
        self._slots, self._schedule, self._assemble, self._kept = slots, schedule, assemble, kept
        self._results: queue.SimpleQueue[list[Batch] | BaseException | None] = queue.SimpleQueue()
        self._threads = threads
        self._may_plan, self._all_planned = True, False
        self._planned: deque[Bundle] = deque()
        self._waiting_for_slot: deque[Piece] = deque()
        self._free = list(range(slots.count))[::-1]
        self._slot_of = np.zeros(pieces, np.int64)
        self._expiry: list[tuple[int, int]] = []
        self._reads: list[tuple[int, int, WorkItem]] = []
        """A heap. The pieces that are needed first are read first, since later ones may be waiting for their slots."""
        self._tickets = itertools.count()
        self._idle_readers, self._asks_early = readers, threads > readers
        self._vacancies: deque[_Vacancy] = deque()
        self._unread: dict[int, int] = {}
        """The planned pieces that are not in their slots yet, with the reads that each lacks."""
        self._room = _BUNDLES_AHEAD
        self._copies: deque[WorkItem] = deque()
        self._gathering: deque[_Gathering[Batch]] = deque()
        self.finished = False
        """Whether every thread has let go of the slots."""

    def batches(self) -> Generator[Batch, None, None]:
        """Each step's batch. Closing the generator ends every thread."""
        # A reader's error goes to the consumer at once, rather than when its step comes.
        threads, consumer = Threads(self._threads, self._next_item, self._results.put), threading.current_thread()
        try:
            with threads.lock:
                threads.dispatch()
            while (result := self._results.get()) is not None:
                if isinstance(result, BaseException):
                    raise result
                with threads.lock:
                    self._room += 1
                    threads.dispatch()
                result.reverse()
                while result and not threads.stopped:
                    yield result.pop()
                    consumer = threading.current_thread()
        finally:
            threads.stopped = True
            for vacancy in list(self._vacancies):  # what is gathered from now on reaches nobody
                vacancy.open()
            # The garbage collector may get here in any thread, even in one that a reader is waiting for.
            self.finished = threading.current_thread() is consumer
            threads.close(wait=self.finished)
            if self.finished:  # these refer to the pool, which would keep its slots until the collector next runs
                self._reads.clear()
                self._copies.clear()

    def _next_item(self) -> WorkItem | None:
        horizon = _PLANNED_BUNDLES if self._kept is None else _PLANNED_RESIDENT_BUNDLES
        if self._may_plan and not self._waiting_for_slot and len(self._planned) < horizon:
            self._may_plan = False
            return WorkItem(partial(next, self._schedule, []), self._add)
        if self._room and self._planned and not any(piece.number in self._unread for piece in self._planned[0].new):
            self._gather(self._planned.popleft())
        if self._copies:
            return self._copies.popleft()
        starved = self._room == _BUNDLES_AHEAD  # a slow consumer would only leave connections to time out
        if (
            self._asks_early
            and starved
            and self._idle_readers
            and self._waiting_for_slot
            and self._expiry
            and not self._reads
        ):
            last_step, slot = heapq.heappop(self._expiry)
            self._vacancies.append(vacancy := _Vacancy(last_step))
            self._assign_slot(self._waiting_for_slot.popleft(), slot, vacancy.wait)
        if self._reads and self._idle_readers:
            self._idle_readers -= 1
            return heapq.heappop(self._reads)[-1]
        return None

    def _add(self, bundles: list[Bundle]) -> None:
        self._may_plan, self._all_planned = bool(bundles), not bundles
        self._planned += bundles
        for bundle in bundles:
            self._waiting_for_slot += bundle.new
            self._unread.update((piece.number, 0) for piece in bundle.new)
        self._advance()

    def _assign_slot(self, piece: Piece, slot: int, wait: Wait) -> None:
        if self._kept is None:
            heapq.heappush(self._expiry, (piece.last_step, slot))
        self._slot_of[piece.number] = slot
        if self._kept is not None and slot in self._kept:
            del self._unread[piece.number]
            return
        self._add_reads(piece.number, next(self._tickets), wait, [partial(self._slots.fill, slot, piece.box)])

    def _add_reads(self, piece: int, turn: int, wait: Wait, reads: Sequence[Read]) -> None:
        self._unread[piece] += len(reads)
        for read in reads:
            item = WorkItem(partial(read, wait), partial(self._was_read, piece, turn, wait))
            heapq.heappush(self._reads, (turn, next(self._tickets), item))

    def _was_read(self, piece: int, turn: int, wait: Wait, further: Sequence[Read]) -> None:
        self._idle_readers += 1
        self._add_reads(piece, turn, wait, further)
        self._unread[piece] -= 1
        if not self._unread[piece]:
            del self._unread[piece]
            if self._kept is not None:
                self._kept.add(piece)

    def _gather(self, bundle: Bundle) -> None:
        self._room -= 1
        copies, batches = self._assemble(self._slot_of[bundle.piece], bundle)
        # A DataLoader's worker skips the others' steps, and the pieces that end at those must expire too.
        last_step = bundle.steps[-1] + bundle.steps.step - 1
        self._gathering.append(gathering := _Gathering(last_step, len(copies), batches))
        self._copies += (WorkItem(copy, partial(self._was_copied, gathering)) for copy in copies)

    def _was_copied(self, gathering: _Gathering[Batch], _: None) -> None:
        gathering.copies -= 1
        self._advance()

    def _advance(self) -> None:
        """Hand over what is finished, in order, and give the slots that this frees to the pieces needed next."""
        while self._gathering and not self._gathering[0].copies:
            finished = self._gathering.popleft()
            self._results.put(finished.batches())
            while self._vacancies and self._vacancies[0].last_step <= finished.last_step:
                self._vacancies.popleft().open()
            while self._expiry and self._expiry[0][0] <= finished.last_step:
                self._free.append(heapq.heappop(self._expiry)[1])
        while self._waiting_for_slot and (self._free or self._kept is not None):
            piece = self._waiting_for_slot.popleft()
            self._assign_slot(piece, self._free.pop() if self._kept is None else piece.number, at_once)
        if self._all_planned and not self._planned and not self._gathering:
            self._results.put(None)
