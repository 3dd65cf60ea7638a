"""A few threads that share a queue of tasks with the thread that hands them out."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Collection

Task = Callable[[], None]


class Crew:
    """Unlike an executor, it lets a thread that waits for a task do the next one instead of sleeping.

    On a few cores that matters: waking a thread costs as much as decoding a chunk.
    """

    def __init__(self, threads: int, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._urgent: deque[tuple[int, Task]] = deque()
        self._later: deque[tuple[int, Task]] = deque()
        self._calls: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[int | BaseException] = queue.SimpleQueue()
        self._open: set[int] = set()
        self._tickets = 0
        self.failed = False
        self._threads = [
            threading.Thread(target=self._work, name="chunkline-reader", daemon=True) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, task: Task, *, urgent: bool = False) -> int:
        """Returns the task's ticket."""
        self._tickets += 1
        self._open.add(self._tickets)
        (self._urgent if urgent else self._later).append((self._tickets, task))
        self._calls.put(True)
        return self._tickets

    def wait(self, tickets: Collection[int], *, do_any: bool) -> None:
        """Return once these tasks are done, doing urgent ones meanwhile, or any. Raises the error of any task."""
        while not self._finished.empty() or not self._open.isdisjoint(tickets):
            if self._finished.empty() and (self._run(self._urgent) or (do_any and self._run(self._later))):
                continue
            if isinstance(outcome := self._finished.get(), BaseException):
                raise outcome
            self._open.remove(outcome)

    def abort(self, error: BaseException) -> None:
        """Drop the tasks that have not begun, and make `wait` raise. From any thread."""
        self._urgent.clear()
        self._later.clear()
        self._finished.put(error)

    def close(self) -> None:
        self._urgent.clear()
        self._later.clear()
        for _ in self._threads:
            self._calls.put(False)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while self._calls.get():
            if not self._run(self._urgent):
                self._run(self._later)

    def _run(self, tasks: deque[tuple[int, Task]]) -> bool:
        try:
            ticket, task = tasks.popleft()
        except IndexError:
            return False
        try:
            task()
        except BaseException as error:
            self._on_error(error)
            self.failed = True
            self.abort(error)
        else:
            self._finished.put(ticket)
        return True
