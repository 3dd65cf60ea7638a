"""Telling an outage from a wrong address.

A server that has never answered may not exist, so its requests fail within seconds. One that has answered, or that says
it is busy, is waited for. The wait counts from the start of the outage and not of each request, so that a run which
meets a dead server in ten places does not wait ten times.
"""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pipeline.units import seconds_from_environment

OUTAGE_SECONDS = "PIPELINE_OUTAGE_SECONDS"
NOTICE_SECONDS = 5.0
"""How long an outage lasts before the user is told of it."""
_DEFAULT_SECONDS = 600.0
_BRIEF_SECONDS = 2.0
_FORGOTTEN_SECONDS = 60.0
"""After so long without a request, the server may have been back meanwhile, and a failure starts a new outage."""

_IS_BRIEF: ContextVar[Callable[[], bool]] = ContextVar("_IS_BRIEF", default=lambda: False)


class OutageWarning(UserWarning):
    """An outage has begun or ended. Processes word it alike, so that it is shown once however many there are."""


@contextlib.contextmanager
def briefly(when: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Inside the block, this thread's requests wait for no outage. It is for work that can be made up for later.

    `when` is asked after each failed try, so it can end a wait whose result is no longer wanted.
    """
    token = _IS_BRIEF.set(when)
    try:
        yield
    finally:
        _IS_BRIEF.reset(token)


class Outages:
    """What is known of the servers of one `Storage`. Ranks and workers get a copy, with the user's setting."""

    def __init__(self) -> None:
        self.seconds = seconds_from_environment(OUTAGE_SECONDS, _DEFAULT_SECONDS)
        """How long an outage is waited for. Lowering it also ends the waits that are under way."""
        self._servers: dict[tuple[str, str], Server] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_servers": self._servers.copy()}  # another thread may add one meanwhile

    def server(self, name: str, options_prefix: str) -> Server:
        """The same bucket under other options may lie at another address."""
        key = name, options_prefix
        return self._servers.get(key) or self._servers.setdefault(key, Server(name, self))

    @property
    def longest_wait(self) -> float:
        """How long a request may be held up. It is 0 where all storage has been local."""
        return self.seconds if self._servers else 0.0


@dataclass
class _Outage:
    began: float
    last_failure: float
    announced_as: str | None = None


class Server:
    """A bucket or a web server. Times are those of `time.monotonic`."""

    def __init__(self, name: str, outages: Outages) -> None:
        self.name, self._outages = name, outages
        self.is_known = False
        """Whether it has answered, so that its address is right."""
        self._outage: _Outage | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_outage": None}  # another machine has another clock

    @property
    def is_down(self) -> bool:
        return self._outage is not None

    @property
    def patience(self) -> float:
        """How long this thread waits for it, once it is known."""
        is_brief = _IS_BRIEF.get()
        return min(_BRIEF_SECONDS, self._outages.seconds) if is_brief() else self._outages.seconds

    def note_answer(self) -> None:
        self.is_known = True
        outage, self._outage = self._outage, None
        if outage and outage.announced_as:
            warnings.warn(f"{self.name} works again, after failing since {outage.announced_as}", OutageWarning, 1)

    def note_failure(self, since: float, now: float) -> float:
        """Count a request that has been failing `since` then. Returns when the outage began."""
        outage = self._outage
        if outage is None or now - outage.last_failure > _FORGOTTEN_SECONDS:
            outage = self._outage = _Outage(since, now)
        outage.last_failure = now
        return outage.began

    def announce(self, waited: float) -> None:
        """Tell the user that a request is held up, once for each outage that lasts."""
        outage = self._outage
        if outage is None or outage.announced_as or waited < NOTICE_SECONDS:
            return
        outage.announced_as = time.strftime("%H:%M", time.localtime(time.time() - waited))
        wait = f"whatever needs it waits for up to {self._outages.seconds:g} s ({OUTAGE_SECONDS})"
        warnings.warn(f"{self.name} has been failing since {outage.announced_as}; {wait}", OutageWarning, 1)
