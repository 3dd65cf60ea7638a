"""Starting the ranks of a job on this machine, and relaying their events, result and errors."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pipeline.errors import PipelineError, StageError
from pipeline.events import Listener
from pipeline.graph import usercode
from pipeline.graph.stage import Resources
from pipeline.units import cores

if TYPE_CHECKING:
    from pipeline.training.world import World

T = TypeVar("T")

_EXIT_SECONDS = 10.0
_GRACE_SECONDS = 0.5


@dataclass(frozen=True)
class Failure:
    """A rank's error, and when it struck: the first is the cause, and the others only lost their peer."""

    error: PipelineError
    trace: str
    time: float


class RankTraceback(Exception):
    """The traceback of an error in another process."""


def launch(work: Callable[[World], T], resources: Resources | None, emit: Listener) -> T:
    """Run `work` on every rank, and return rank 0's result. A single rank runs in this process."""
    resources = resources or Resources()
    if resources.ranks == 1:
        return _in_process(work, resources, emit)
    with tempfile.TemporaryDirectory(prefix="chunkline-") as folder:
        setup = (sys.path, list(usercode.search_folders()), resources, usercode.dumps(work))
        Path(folder, "work").write_bytes(pickle.dumps(setup))
        ranks: list[_Rank] = []
        try:
            ranks += (_Rank(number, resources, folder) for number in range(resources.ranks))
            result: T = _supervise(ranks, emit)
            for rank in ranks:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    rank.process.wait(_EXIT_SECONDS)
            return result
        finally:
            for rank in ranks:
                rank.end()


def _in_process(work: Callable[[World], T], resources: Resources, emit: Listener) -> T:
    import torch

    from pipeline.training.world import World, choose_device

    device, threads = choose_device(resources, 0), torch.get_num_threads()
    torch.set_num_threads(resources.threads or threads)
    try:
        # The caller's random numbers go on as if nothing had drawn any.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return work(World(0, 1, device, emit))
    finally:
        torch.set_num_threads(threads)


class _Rank:
    def __init__(self, number: int, resources: Resources, folder: str) -> None:
        self.number = number
        self.channel, theirs = multiprocessing.Pipe()
        threads = str(resources.threads or max(cores() // resources.ranks, 1))
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        place = {
            "RANK": number,
            "LOCAL_RANK": number,
            "WORLD_SIZE": resources.ranks,
            "LOCAL_WORLD_SIZE": resources.ranks,
        }
        environment = {
            **os.environ,
            **{name: str(value) for name, value in place.items()},
            "OMP_NUM_THREADS": threads,
        }
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        with theirs:
            self.process = subprocess.Popen(
                # -P keeps the working directory, with any `stages/` of the user's, off the path.
                [sys.executable, "-P", "-m", "pipeline.training.rank", folder, str(theirs.fileno())],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output belongs to --json
            )

    def death(self) -> Failure:
        noticed, status = time.time(), self.process.wait()
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        hint = "if the machine ran out of memory, lower `buffer` or `batch_size`" if status == -signal.SIGKILL else None
        # Its peers may have reported losing it before its own end was noticed.
        return Failure(StageError(f"rank {self.number} {how}", hint=hint), "", noticed - 3600)

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.channel.close()


def _supervise(ranks: list[_Rank], emit: Listener) -> Any:
    running: dict[Any, _Rank] = {rank.channel: rank for rank in ranks}
    failures: list[Failure] = []
    result, deadline = None, None
    while running and (deadline is None or time.monotonic() < deadline):
        for channel in multiprocessing.connection.wait(list(running), timeout=0.2):
            rank = running[channel]
            try:
                kind, value = pickle.loads(rank.channel.recv_bytes())
            except (EOFError, ConnectionError):
                kind, value = "failure", rank.death()
            if kind == "event":
                emit(value)
                continue
            del running[channel]
            if kind == "failure":
                failures.append(value)
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
            elif rank.number == 0:
                result = value
    if failures:
        first = min(failures, key=lambda failure: failure.time)
        raise first.error from RankTraceback(first.trace)
    return result
