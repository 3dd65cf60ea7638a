"""The rolling pool: pieces are decoded into slots ahead of the batches that are gathered from them."""

from __future__ import annotations

import heapq
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Generic, TypeVar

import numpy as np

from pipeline.loader.crew import Crew
from pipeline.loader.schedule import Piece, Step
from pipeline.loader.shuffle import Ints
from pipeline.loader.slots import Slots

Batch = TypeVar("Batch")

_BUNDLES_AHEAD = 2
_STEPS_AHEAD = 4096
_RESIDENT_STEPS_AHEAD = 64


class Pool(Generic[Batch]):
    """One pass over a schedule, made by a thread of its own and `readers` more.

    With `kept`, a piece's slot is its number and it is never evicted: the set says which are there
    already, and outlives the pass. With `local`, reads are brief, so the pass's own thread does some.
    Batches are handed over `bundle` at a time, since waking the consumer costs more than gathering a small one.
    """

    def __init__(
        self,
        slots: Slots,
        steps: Iterator[Step],
        assemble: Callable[[Ints, Step, Crew], Batch],
        kept: set[int] | None,
        readers: int,
        local: bool,
        pieces: int,
        bundle: int,
    ) -> None:
        self._bundle = bundle
        self._slots, self._steps, self._assemble, self._kept, self._local = slots, steps, assemble, kept, local
        self._results: queue.SimpleQueue[deque[Batch] | BaseException | None] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[bool] = queue.SimpleQueue()
        # A reader's error goes to the consumer at once, rather than when its step comes.
        self._crew = Crew(readers, self._results.put)
        self._free = list(range(slots.count))[::-1]
        self._slot_of = np.zeros(pieces, np.int64)
        self._expiry: list[tuple[int, int]] = []
        self._upcoming: deque[Step] = deque()
        self._waiting: deque[Piece] = deque()
        self._tickets: dict[int, list[int]] = {}
        self.finished = False
        """Whether every thread has let go of the slots."""

    def batches(self) -> Generator[Batch, None, None]:
        """Each step's batch. Closing the generator ends every thread."""
        for _ in range(_BUNDLES_AHEAD):
            self._room.put(True)
        producer = threading.Thread(target=self._produce, name="chunkline-batches", daemon=True)
        producer.start()
        try:
            while (result := self._results.get()) is not None:
                if isinstance(result, BaseException):
                    raise result
                self._room.put(True)
                while result and not self._crew.failed:
                    yield result.popleft()
        finally:
            self._crew.abort(GeneratorExit())
            self._room.put(False)
            if not threading.current_thread().name.startswith("chunkline-"):  # as when garbage is collected there
                producer.join()

    def _produce(self) -> None:
        try:
            ready, wanted = deque[Batch](), 1
            self._read_ahead()
            while self._upcoming:
                step = self._upcoming.popleft()
                while self._expiry and self._expiry[0][0] < step.number:
                    self._free.append(heapq.heappop(self._expiry)[1])
                self._read_ahead()
                tickets = [ticket for piece in step.new for ticket in self._tickets.pop(piece.number)]
                self._crew.wait(tickets, do_any=self._local)
                if self._kept is not None:
                    self._kept.update(piece.number for piece in step.new)
                if not ready and not self._room.get():
                    break
                ready.append(self._assemble(self._slot_of[step.piece], step, self._crew))
                if len(ready) == wanted or not self._upcoming:
                    self._results.put(ready)
                    ready, wanted = deque(), min(2 * wanted, self._bundle)
            self._results.put(None)
        except BaseException as error:
            self._results.put(error)
        finally:
            self._crew.close()
            self.finished = True

    def _read_ahead(self) -> None:
        """Start reading pieces in the order that they will be needed, while there are slots for them."""
        horizon = _STEPS_AHEAD if self._kept is None else _RESIDENT_STEPS_AHEAD
        while True:
            while self._waiting and (self._free or self._kept is not None):
                self._start(self._waiting.popleft())
            looked_enough = self._waiting or len(self._upcoming) >= horizon
            if (self._upcoming and looked_enough) or (step := next(self._steps, None)) is None:
                return
            self._upcoming.append(step)
            self._waiting += step.new

    def _start(self, piece: Piece) -> None:
        slot = piece.number
        if self._kept is None:
            slot = self._free.pop()
            heapq.heappush(self._expiry, (piece.last_step, slot))
        self._slot_of[piece.number] = slot
        there = self._kept is not None and slot in self._kept
        self._tickets[piece.number] = [] if there else list(map(self._crew.submit, self._slots.reads(slot, piece.box)))
