"""Threads that each ask for their next item of work, so that none sleeps while there is work."""

from __future__ import annotations

import os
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


class _Bell:
    """Wakes threads through a pipe.

    A woken thread often takes the core of the one that woke it. With `queue` that one would still hold the GIL.
    """

    def __init__(self) -> None:
        self._ear, self._clapper = map(OpenFile, os.pipe())

    def ring(self, times: int = 1) -> None:
        os.write(self._clapper, bytes(times))

    def wait(self) -> None:
        os.read(self._ear, 1)


class Results(Generic[Result]):
    """A queue for one consumer."""

    def __init__(self) -> None:
        self._items: deque[Result | BaseException] = deque()
        self._bell = _Bell()
        self._is_awaited = False

    def put(self, item: Result | BaseException) -> None:
        self._items.append(item)

    def announce(self) -> None:
        if self._items and self._is_awaited:
            self._is_awaited = False
            self._bell.ring()

    def get(self) -> Result:
        """Raises what was put, if that is an error."""
        while not self._items:
            self._is_awaited = True
            if not self._items:
                self._bell.wait()
        if isinstance(item := self._items.popleft(), BaseException):
            raise item
        return item


class Threads:
    """Up to `threads` threads, started as they are needed. `next_item` is called under a lock, and may have none.

    Unlike in an executor, no thread coordinates: whichever finishes an item works out what that has made possible.
    On a few cores that matters, since waking a thread costs as much as decoding a chunk.
    """

    def __init__(self, threads: int, next_item: Callable[[], WorkItem | None], results: Results[Any]) -> None:
        """`results` is announced after each item, and gets the error of one that fails."""
        self._most, self._next_item, self._results = threads, next_item, results
        self._lock = threading.Lock()
        self.stopped = False
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._handed_out: deque[WorkItem] = deque()
        self._bell = _Bell()  # it rings once for each of those

    def after(self, change: Callable[[], object]) -> None:
        """Make a change under the lock, and hand out the items that it makes possible."""
        with self._lock:
            change()
            count = self._hand_out()
        if count:
            self._bell.ring(count)

    def close(self, wait: bool) -> None:
        """Begin no more items. Each thread ends after the one that it has."""
        self.stopped = True
        if wait:
            with self._lock:  # a thread may be half started
                pass
        self._bell.ring(self._most)
        if wait:
            for thread in self._threads:
                thread.join()
            self._handed_out.clear()

    def _hand_out(self) -> int:
        """All the items that there are threads for. Returns their number."""
        count = 0
        while not self.stopped and (self._idle or len(self._threads) < self._most) and (item := self._next_item()):
            if not self._idle:
                self._start_thread()
            self._idle -= 1
            self._handed_out.append(item)
            count += 1
        return count

    def _start_thread(self) -> None:
        work = outages.briefly(lambda: self.stopped)(self._work)  # or Ctrl-C would wait for an outage to end
        thread = threading.Thread(target=work, name=_NAME, daemon=True)
        thread.start()
        self._threads.append(thread)
        self._idle += 1

    def _work(self) -> None:
        try:
            while not self.stopped:
                self._bell.wait()
                item: WorkItem | None = None if self.stopped else self._handed_out.popleft()
                while item and not self.stopped:
                    item = self._finish(item, item.run())
        except BaseException as error:
            self._results.put(error)
            self.stopped = True
            self._results.announce()

    def _finish(self, item: WorkItem, result: Any) -> WorkItem | None:
        """Returns this thread's next item."""
        with self._lock:
            item.done(result)
            following = self._next_item()
            count = self._hand_out() if following else 0
            self._idle += following is None
        if count:
            self._bell.ring(count)
        self._results.announce()
        return following
