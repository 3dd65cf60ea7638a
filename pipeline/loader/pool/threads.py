"""Threads that each ask for their next job, so that none sleeps while there is work."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import NamedTuple

_NAME = "chunkline-loader"


class Job(NamedTuple):
    run: Callable[[], None]
    done: Callable[[], None]
    """Called after `run`, under the crew's lock."""


class Crew:
    """Up to `threads` threads, started as they are needed. `next_job` is called under `lock`, and may have none.

    Unlike in an executor, no thread coordinates: whichever finishes a job works out what that has made possible.
    On a few cores that matters, since waking a thread costs as much as decoding a chunk.
    """

    def __init__(
        self, threads: int, next_job: Callable[[], Job | None], on_error: Callable[[BaseException], None]
    ) -> None:
        self._most, self._next_job, self._on_error = threads, next_job, on_error
        self.lock = threading.Lock()
        self.stopped = False
        self._threads: list[tuple[threading.Thread, queue.SimpleQueue[Job | None]]] = []
        self._idle: list[queue.SimpleQueue[Job | None]] = []  # a stack: the last to work has the warmest memory

    def dispatch(self) -> None:
        """Hand out all the jobs that there are threads for. Hold `lock`."""
        while not self.stopped and (self._idle or len(self._threads) < self._most) and (job := self._next_job()):
            (self._idle.pop() if self._idle else self._hire()).put(job)

    def close(self, wait: bool) -> None:
        """Begin no more jobs. Each thread ends after the one that it has."""
        self.stopped = True
        if wait:
            with self.lock:  # a thread may be half hired
                pass
        for _, inbox in self._threads:
            inbox.put(None)
        for thread, _ in self._threads if wait else []:
            thread.join()

    def _hire(self) -> queue.SimpleQueue[Job | None]:
        inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        thread = threading.Thread(target=self._work, args=(inbox,), name=_NAME, daemon=True)
        thread.start()
        self._threads.append((thread, inbox))
        if self.stopped:
            inbox.put(None)
        return inbox

    def _work(self, inbox: queue.SimpleQueue[Job | None]) -> None:
        try:
            while job := inbox.get():
                while job and not self.stopped:
                    job.run()
                    with self.lock:
                        job.done()
                        if job := self._next_job():
                            self.dispatch()
                        else:
                            self._idle.append(inbox)
        except BaseException as error:
            self._on_error(error)
            self.stopped = True
