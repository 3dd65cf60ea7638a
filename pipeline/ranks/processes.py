"""A rank as a child process. Its parent computes nothing, and so can end it even inside a collective."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError, StageError
from pipeline.graph.stage import Resources
from pipeline.ranks.placement import STORAGE_WAIT, Placement
from pipeline.ranks.signals import STOPS

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_EXIT_SECONDS = 10.0


@dataclass(frozen=True)
class Assignment:
    """What every rank of one job is told."""

    work: bytes
    resources: Resources
    path: Sequence[str]
    folders: Sequence[Path]
    """Where the user's modules are."""
    meeting: str
    """A file for ranks on one machine; under a launcher, a prefix in its store."""
    storage_wait: float = field(default_factory=STORAGE_WAIT.get)


@dataclass(frozen=True)
class Failure:
    error: PipelineError
    trace: str = ""
    doubtful: bool = False
    """Whether it may be only the echo of another rank's death."""
    waited: bool = False
    """Whether the rank gave up waiting for another."""


def send(channel: Connection[Any, Any], kind: str, value: Any = None) -> None:
    """A peer that is gone is noticed by whoever reads from it."""
    with contextlib.suppress(OSError):
        channel.send_bytes(pickle.dumps((kind, value)))


def receive(channel: Connection[Any, Any]) -> tuple[str, Any]:
    """The next message; of the kind `gone` if the peer is."""
    try:
        message: tuple[str, Any] = pickle.loads(channel.recv_bytes())
    except (EOFError, OSError):
        return "gone", None
    return message


class RankProcess:
    def __init__(self, place: Placement | None, threads: int, environment: dict[str, str]) -> None:
        """Without a `place` it is no rank of a group, but runs a whole job, which may start ranks in turn."""
        self.place, self.rank = place, place.rank if place else 0
        self._title = f"rank {self.rank}" if place else "its process"
        self.channel, theirs = multiprocessing.Pipe()
        settings: dict[str, Any] = {"OMP_NUM_THREADS": threads, **environment}
        if place:
            settings |= {"RANK": place.rank, "LOCAL_RANK": place.local_rank}
            settings |= {"WORLD_SIZE": place.size, "LOCAL_WORLD_SIZE": place.local_size}
        with theirs:
            self._process = subprocess.Popen(
                # -P keeps the working directory, with any `stages/` of the user's, off the path.
                [sys.executable, "-P", "-m", "pipeline.ranks.program", str(theirs.fileno())],
                env={**os.environ, **{name: str(value) for name, value in settings.items()}},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output belongs to --json
            )

    def assign(self, assignment: Assignment) -> None:
        send(self.channel, "work", (self.place, assignment))

    def receive(self) -> tuple[str, Any]:
        kind, value = receive(self.channel)
        return ("failure", self._death()) if kind == "gone" else (kind, value)

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def kill(self) -> None:
        self._process.kill()

    def end(self) -> None:
        self.kill()
        self._process.wait()
        self.channel.close()

    def _death(self) -> Failure:
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return Failure(StageError(f"{self._title} closed its connection"))
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        hint = "if the machine ran out of memory, lower `buffer` or `batch_size`" if status == -signal.SIGKILL else None
        error = StageError(f"{self._title} {how}", hint=hint)
        error.ends_run = -status in STOPS
        if status == -signal.SIGUSR1:  # a job script requeues on this status, whichever stage was running
            error.exit_status = 128 + signal.SIGUSR1
        return Failure(error)
