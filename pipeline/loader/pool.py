"""The rolling pool: reader threads decode pieces into slots ahead of a thread that gathers the batches."""

from __future__ import annotations

import heapq
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import numpy as np

from pipeline.loader.schedule import Piece, Step
from pipeline.loader.shuffle import Ints
from pipeline.loader.slots import Slots

Batch = TypeVar("Batch")

BATCHES_AHEAD = 2
_STEPS_AHEAD = 4096


class _Stopped(Exception):
    pass


class Pool(Generic[Batch]):
    """One pass over a schedule.

    With `kept`, a piece's slot is its number and it is never evicted: the set says which are there
    already, and outlives the pass.
    """

    def __init__(
        self,
        slots: Slots,
        steps: Iterator[Step],
        assemble: Callable[[Ints, Step, Executor], Batch],
        threads: int,
        kept: set[int] | None,
    ) -> None:
        self._slots, self._steps, self._assemble, self._kept = slots, steps, assemble, kept
        self._readers = ThreadPoolExecutor(threads, thread_name_prefix="chunkline-reader")
        self._gatherers = ThreadPoolExecutor(threads, thread_name_prefix="chunkline-gatherer")
        self._results: queue.SimpleQueue[Batch | BaseException | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(BATCHES_AHEAD)
        self._stopping = False
        self.finished = False
        """Whether every thread has let go of the slots."""
        self._free = list(range(slots.count))[::-1]
        self._slot_of: dict[int, int] = {}
        self._expiry: list[tuple[int, int]] = []
        self._upcoming: deque[Step] = deque()
        self._waiting: deque[Piece] = deque()
        self._loading: dict[int, Future[None]] = {}

    def batches(self) -> Generator[Batch, None, None]:
        """Each step's batch. Closing the generator ends every thread."""
        producer = threading.Thread(target=self._produce, name="chunkline-batches", daemon=True)
        producer.start()
        try:
            while (result := self._results.get()) is not None:
                if isinstance(result, BaseException):
                    raise result
                self._room.release()
                handed = [result]
                del result  # or this frame would keep the batch from being recycled
                yield handed.pop()
        finally:
            self._stopping = True
            self._room.release()
            if not threading.current_thread().name.startswith("chunkline-"):  # as when garbage is collected there
                producer.join()

    def _produce(self) -> None:
        try:
            self._read_ahead()
            while self._upcoming:
                step = self._upcoming.popleft()
                self._evict(before=step.number)
                self._read_ahead()
                for piece in step.new:
                    if (future := self._loading.pop(piece.number, None)) is not None:
                        future.result()
                slots = step.piece
                if self._kept is None:
                    slots = np.fromiter(map(self._slot_of.__getitem__, slots.tolist()), np.int64, len(slots))
                self._room.acquire()
                if self._stopping:
                    break
                self._results.put(self._assemble(slots, step, self._gatherers))
            self._results.put(None)
        except BaseException as error:
            self._results.put(error)
        finally:
            self._stopping = True
            self._readers.shutdown(cancel_futures=True)
            self._gatherers.shutdown()
            self.finished = True

    def _evict(self, before: int) -> None:
        while self._expiry and self._expiry[0][0] < before:
            self._free.append(self._slot_of.pop(heapq.heappop(self._expiry)[1]))

    def _read_ahead(self) -> None:
        """Start reading pieces in the order that they will be needed, while there are slots for them."""
        while True:
            while self._waiting and (self._free or self._kept is not None):
                self._start(self._waiting.popleft())
            looked_enough = self._waiting or len(self._upcoming) >= (_STEPS_AHEAD if self._kept is None else 64)
            if (self._upcoming and looked_enough) or (step := next(self._steps, None)) is None:
                return
            self._upcoming.append(step)
            self._waiting += step.new

    def _start(self, piece: Piece) -> None:
        if self._kept is None:
            self._slot_of[piece.number] = slot = self._free.pop()
            heapq.heappush(self._expiry, (piece.last_step, piece.number))
        elif (slot := piece.number) in self._kept:
            return
        self._loading[piece.number] = self._readers.submit(self._read, piece, slot)

    def _read(self, piece: Piece, slot: int) -> None:
        if self._stopping:
            raise _Stopped
        try:
            self._slots.fill(slot, piece.box)
        except BaseException as error:
            self._results.put(error)  # now, rather than when its step comes
            raise
        if self._kept is not None:
            self._kept.add(piece.number)
