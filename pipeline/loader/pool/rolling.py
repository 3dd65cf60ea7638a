"""The rolling pool: threads decode pieces ahead of the batches that need them.

When each piece's memory is free follows from the schedule alone, so reads are planned many at a time, well before they
can run. Python is several times faster that way than it is in short bursts between the core's calls, each of which
empties the processor's caches.
"""

from __future__ import annotations

import bisect
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from pipeline.arrays.boxes import Read, at_once, in_one_thread
from pipeline.loader.order.schedule import Bundle
from pipeline.loader.pool.holding import START, Holding, Load
from pipeline.loader.pool.threads import Results, Threads, WorkItem

Batch = TypeVar("Batch")
Copy = Callable[[], None]
Assemble = Callable[[Bundle], tuple[Sequence[Copy], Callable[[], list[Batch]]]]
"""The copies that make a bundle, which may run together, and what then gives its batches."""

BUNDLES_AHEAD = 2
_PLANNED_BUNDLES = 1024
_PLANNED_RESIDENT_BUNDLES = 16
_PLANNED_AT_ONCE = 24  # reads, or bundles


@dataclass(slots=True)
class _Pending:
    """A bundle on its way to the consumer."""

    bundle: Bundle = field(init=False)
    unfinished: int = 0
    """The reads of its new pieces, and later its copies."""
    batches: Callable[[], list[Any]] = list


@dataclass(slots=True)
class _Load:
    """A piece on its way into memory that holds others until the step `free_after` is gathered."""

    turn: int
    free_after: int
    needed_by: _Pending


_Plan = tuple[list[tuple[_Load, Sequence[Read]]], list[_Pending]]
"""Some pieces with their first reads, and the bundles whose pieces are all planned by now."""


class _Vacancy:
    """What a read waits for, if it was begun before its memory was free."""

    def __init__(self) -> None:
        # Unlike an Event, it may be opened by the garbage collector in a thread that is waiting for it.
        self._tokens: queue.SimpleQueue[None] = queue.SimpleQueue()

    def open(self) -> None:
        self._tokens.put(None)

    def wait(self) -> None:
        self._tokens.get()
        self.open()


def _in_lots(plan: Iterator[Load | Bundle], counts_pieces: bool) -> Iterator[_Plan]:
    turns, read_count, pending = itertools.count(), 0, _Pending()
    loads: list[tuple[_Load, Sequence[Read]]] = []
    complete: list[_Pending] = []
    for item in plan:
        if isinstance(item, Bundle):
            pending.bundle = item
            complete.append(pending)
            pending = _Pending()
        else:
            loads.append((_Load(next(turns), item.free_after, pending), item.reads))
            read_count += 1 if counts_pieces else len(item.reads)
        if max(read_count, len(complete)) >= _PLANNED_AT_ONCE:
            yield loads, complete
            loads, complete, read_count = [], [], 0
    yield loads, complete


class Pool(Generic[Batch]):
    """One pass. Any of its threads does any work: planning, reading a piece, or gathering.

    At most `readers` of the `threads` read at once. Where there are more threads than readers, reads are taken to wait
    for a network. Then, while the consumer goes without, pieces are asked for even before their memory is free.
    """

    def __init__(
        self, holding: Holding, plan: Iterator[Load | Bundle], assemble: Assemble[Batch], threads: int, readers: int
    ) -> None:
        self._plans, self._assemble = _in_lots(plan, holding.pieces_a_thread > 0), assemble
        self._horizon = _PLANNED_RESIDENT_BUNDLES if holding.blocks.resident else _PLANNED_BUNDLES
        self._pieces_a_thread = holding.pieces_a_thread
        self._results: Results[list[Batch] | None] = Results()
        self._threads = threads
        self._may_plan, self._all_planned = True, False
        self._planned: deque[_Pending] = deque()
        self._reads: list[tuple[int, int, Sequence[Read], _Load]] = []
        """Sorted. The pieces that are needed first are read first, since later ones may be waiting for memory."""
        self._tickets = itertools.count()
        self._idle_readers, self._asks_early = readers, threads > readers
        self._vacancies: dict[int, _Vacancy] = {}
        """By the step that they wait for."""
        self._room = BUNDLES_AHEAD - 1
        """For more bundles than are made or being made. The consumer adds one whenever it is ready for the next."""
        self._copies: deque[WorkItem] = deque()
        self._gathering: deque[_Pending] = deque()
        self._gathered = START
        self.finished = False
        """Whether every thread has let go of the pool's memory."""

    def batches(self) -> Generator[Batch, None, None]:
        """Each step's batch. Closing the generator ends every thread."""
        # A reader's error goes to the consumer at once, rather than when its step comes.
        threads, consumer = Threads(self._threads, self._next_item, self._results), threading.current_thread()
        try:
            threads.after(self._make_room)
            while (result := self._results.get()) is not None:
                threads.after(self._make_room)
                result.reverse()
                while result and not threads.stopped:
                    yield result.pop()
                    consumer = threading.current_thread()
        finally:
            threads.stopped = True
            for vacancy in list(self._vacancies.values()):  # what is gathered from now on reaches nobody
                vacancy.open()
            # The garbage collector may get here in any thread, even in one that a reader is waiting for.
            may_wait = threading.current_thread() is consumer
            threads.close(wait=may_wait)
            if may_wait:
                self._copies.clear()  # they refer to the pool, which would then wait for the garbage collector
                self.finished = True

    def _make_room(self) -> None:
        self._room += 1

    def _next_item(self) -> WorkItem | None:
        if self._may_plan and len(self._reads) < _PLANNED_AT_ONCE and len(self._planned) < self._horizon:
            self._may_plan = False
            return WorkItem(partial(next, self._plans, None), self._was_planned)
        while self._room and self._planned and not self._planned[0].unfinished and not self._copies:
            self._gather(self._planned.popleft())
        if self._copies:
            return self._copies.popleft()
        return self._next_read() if self._reads and self._idle_readers else None

    def _next_read(self) -> WorkItem | None:
        _, _, reads, load = self._reads[0]
        is_free = load.free_after <= self._gathered
        starved = self._room == BUNDLES_AHEAD  # a slow consumer would only leave connections to time out
        if not is_free and not (self._asks_early and starved):
            return None
        self._idle_readers -= 1
        if self._pieces_a_thread:
            return self._next_pieces()
        wait = at_once if is_free else self._vacancies.setdefault(load.free_after, _Vacancy()).wait
        del self._reads[0]
        return WorkItem(partial(reads[0], wait), partial(self._was_read, [load]))

    def _next_pieces(self) -> WorkItem:
        """Several for one thread, if that leaves as many for each of the others. It then takes the GIL less often."""
        free = 0
        for entry in self._reads[: self._pieces_a_thread * self._threads]:
            if entry[3].free_after > self._gathered:
                break
            free += 1
        reads, loads = list[Read](), list[_Load]()
        for _ in range(max(free // self._threads, 1)):
            _, _, own, load = self._reads.pop(0)
            reads += own
            loads.append(load)
        return WorkItem(partial(in_one_thread, reads, at_once), partial(self._was_read, loads))

    def _was_planned(self, plan: _Plan | None) -> None:
        self._may_plan, self._all_planned = plan is not None, plan is None
        loads, bundles = plan or ([], [])
        for load, reads in loads:
            self._add_reads(load, reads)
        self._planned += bundles
        self._hand_over()

    def _add_reads(self, load: _Load, reads: Sequence[Read]) -> None:
        for lot in [reads] if self._pieces_a_thread else zip(reads):
            load.needed_by.unfinished += 1
            bisect.insort(self._reads, (load.turn, next(self._tickets), lot, load))

    def _was_read(self, loads: list[_Load], further: Sequence[Read]) -> None:
        self._idle_readers += 1
        if further:
            self._add_reads(loads[0], further)
        for load in loads:
            load.needed_by.unfinished -= 1

    def _gather(self, pending: _Pending) -> None:
        self._room -= 1
        copies, pending.batches = self._assemble(pending.bundle)
        pending.unfinished = len(copies)
        self._gathering.append(pending)
        self._copies += [WorkItem(copy, partial(self._was_copied, pending)) for copy in copies]
        if not copies:
            self._hand_over()

    def _was_copied(self, pending: _Pending, _: None) -> None:
        pending.unfinished -= 1
        self._hand_over()

    def _hand_over(self) -> None:
        """Give the consumer what is finished, in order. That frees the memory of the pieces that end there."""
        while self._gathering and not self._gathering[0].unfinished:
            finished = self._gathering.popleft()
            batches, finished.batches = finished.batches(), list  # an idle thread may still refer to `finished`
            self._results.put(batches)
            # A DataLoader's worker skips the others' steps, and the pieces that end at those must expire too.
            steps = finished.bundle.steps
            self._gathered = steps[-1] + steps.step - 1
            for step in [step for step in self._vacancies if step <= self._gathered]:
                self._vacancies.pop(step).open()
        if self._all_planned and not self._planned and not self._gathering:
            self._results.put(None)
