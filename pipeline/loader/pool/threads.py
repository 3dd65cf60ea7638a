"""Threads that each ask for their next item of work, so that none sleeps while there is work."""

from __future__ import annotations

import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from pipeline.storage import outages
from pipeline.storage.descriptors import OpenFile

Result = TypeVar("Result")

_NAME = "chunkline-loader"


class WorkItem(NamedTuple):
    run: Callable[[], Any]
    done: Callable[[Any], None]
    """Called with what `run` returned, under the lock of the `Threads`."""


class Results(Generic[Result]):
    """A queue for one consumer, which is woken through a pipe.

    A woken thread often takes the core of the one that woke it. With `queue` that one would still hold the GIL.
    """

    def __init__(self) -> None:
        self._items: deque[Result | BaseException] = deque()
        self._ear, self._bell = map(OpenFile, os.pipe())
        self._is_awaited = False

    def put(self, item: Result | BaseException) -> None:
        self._items.append(item)

    def announce(self) -> None:
        if self._items and self._is_awaited:
            self._is_awaited = False
            os.write(self._bell, b".")

    def get(self) -> Result:
        """Raises what was put, if that is an error."""
        while not self._items:
            self._is_awaited = True
            if not self._items:
                os.read(self._ear, 4096)
        if isinstance(item := self._items.popleft(), BaseException):
            raise item
        return item


class Threads:
    """Up to `threads` threads, started as they are needed. `next_item` is called under `lock`, and may have none.

    Unlike in an executor, no thread coordinates: whichever finishes an item works out what that has made possible.
    On a few cores that matters, since waking a thread costs as much as decoding a chunk.
    """

    def __init__(self, threads: int, next_item: Callable[[], WorkItem | None], results: Results[Any]) -> None:
        """`results` is announced after each item, and gets the error of one that fails."""
        self._most, self._next_item, self._results = threads, next_item, results
        self.lock = threading.Lock()
        self.stopped = False
        self._threads: list[tuple[threading.Thread, queue.SimpleQueue[WorkItem | None]]] = []
        self._idle: list[queue.SimpleQueue[WorkItem | None]] = []  # a stack: the last to work has the warmest memory

    def dispatch(self) -> None:
        """Hand out all the items that there are threads for. Hold `lock`."""
        while not self.stopped and (self._idle or len(self._threads) < self._most) and (item := self._next_item()):
            (self._idle.pop() if self._idle else self._start_thread()).put(item)

    def close(self, wait: bool) -> None:
        """Begin no more items. Each thread ends after the one that it has."""
        self.stopped = True
        if wait:
            with self.lock:  # a thread may be half started
                pass
        for _, inbox in self._threads:
            inbox.put(None)
        if wait:
            for thread, _ in self._threads:
                thread.join()

    def _start_thread(self) -> queue.SimpleQueue[WorkItem | None]:
        inbox: queue.SimpleQueue[WorkItem | None] = queue.SimpleQueue()
        work = outages.briefly(lambda: self.stopped)(self._work)  # or Ctrl-C would wait for an outage to end
        thread = threading.Thread(target=work, args=(inbox,), name=_NAME, daemon=True)
        thread.start()
        self._threads.append((thread, inbox))
        if self.stopped:
            inbox.put(None)
        return inbox

    def _work(self, inbox: queue.SimpleQueue[WorkItem | None]) -> None:
        try:
            while item := inbox.get():
                while item and not self.stopped:
                    result = item.run()
                    with self.lock:
                        item.done(result)
                        if item := self._next_item():
                            self.dispatch()
                        else:
                            self._idle.append(inbox)
                    self._results.announce()
        except BaseException as error:
            self._results.put(error)
            self.stopped = True
            self._results.announce()
