"""A worker, and what it uses. All is counted from outside, in Linux's /proc, and with the worker's children."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_SECONDS = 90
_SPY_RATE, _SPY_SECONDS = 250, 2


class ContenderError(Exception):
    """It crashed, hung or delivered the wrong thing."""


class OverLimit(ContenderError):
    """It took more time or memory than it was allowed."""


class Launcher:
    """A process that has imported a contender's libraries. It runs one worker at a time."""

    def __init__(self, python: str, name: str, modules: Sequence[str], paths: Sequence[Path]) -> None:
        quiet = [] if name == "chunkline" else ["-W", "ignore"]  # chunkline warns when it takes a slower way
        command = [python, *quiet, "-m", "benchmarks.loader.worker", name, ",".join(modules), *map(str, paths)]
        self.log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.control, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(command, cwd=ROOT, stdin=theirs, stdout=self.log, stderr=self.log)

    def close(self) -> None:
        self.control.close()
        self.process.kill()
        self.process.wait()
        self.log.close()


class Metered:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._pid = launcher, launcher.process.pid
        self._pids: list[int] = []
        self._listed_at = -math.inf
        self.peak = 0
        """The most memory that it was seen to hold."""
        self.most_memory = math.inf
        self._socket, theirs = socket.socketpair()
        self._answers = self._socket.makefile()
        with theirs, contextlib.suppress(ConnectionError):  # the launcher's last words then say why
            socket.send_fds(launcher.control, [b"."], [theirs.fileno()])
        self._pid, self.version = self.ask("identify", watch=False)

    def close(self) -> None:
        for pid in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(self._pid).wait()
        self._answers.close()
        self._socket.close()
        self._launcher.log.seek(0)
        self._launcher.log.truncate()

    def send(self, method: str, *arguments: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports it
            self._socket.sendall(f"{json.dumps([method, arguments])}\n".encode())

    def receive(self, watch: bool = True, patience: float = PATIENCE_SECONDS) -> Any:
        """Watches the memory while it waits, which takes at most 2% of a core."""
        deadline, pause = time.monotonic() + patience, 0.0
        while not select.select([self._socket], [], [], pause)[0] and psutil.pid_exists(self._pid):
            if time.monotonic() > deadline:
                raise OverLimit(f"no answer in {patience:.1f} s")
            started = time.thread_time()
            if watch:
                self.peak = max(self.peak, self.memory())
            if self.peak > self.most_memory:
                raise OverLimit("over the limit on memory")
            pause = max(50 * (time.thread_time() - started), 0.02)
        with contextlib.suppress(ConnectionError):
            if psutil.pid_exists(self._pid) and (line := self._answers.readline()):
                return json.loads(line)
        raise ContenderError(self.last_words() or "it ended without a word")

    def last_words(self) -> str:
        """The end of what it has printed."""
        self._launcher.log.seek(0)
        return "\n".join(self._launcher.log.read().splitlines()[-12:])

    def ask(self, method: str, *arguments: Any, watch: bool = True, patience: float = PATIENCE_SECONDS) -> Any:
        self.send(method, *arguments)
        return self.receive(watch, patience)

    def time(self, seconds: float, patience: float) -> dict[str, float]:
        before = self._counters()
        timing = self.ask("time", seconds, patience=patience)
        return timing | {name: value - before[name] for name, value in self._counters().items()}

    def gil_share(self) -> float:
        """The share of py-spy's glimpses in which a thread held the GIL. One that it failed to read counts as such."""
        command = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking", "--format", "raw"]
        command += ["--pid", self._pid, "--rate", _SPY_RATE, "--duration", _SPY_SECONDS, "--output", os.devnull]
        with subprocess.Popen(map(str, command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as spy:
            self.send("time", 1.25 * _SPY_SECONDS / 0.7)
            report = spy.communicate()[0]
        self.receive(watch=False)
        if not (found := re.search(r"Samples: (\d+) Errors: (\d+)", report)):
            raise ContenderError(f"py-spy, which needs the right to trace a process, said: {report}")
        return sum(map(int, found.groups())) / (_SPY_RATE * _SPY_SECONDS)

    def memory(self) -> int:
        """Bytes that no file backs: the page cache counts against nobody. Pages that workers share count once."""
        family = self._family(max_age=0.3)
        if len(family) == 1:  # this is a hundred times cheaper to read
            return 1024 * _sum_of(family, "status", "RssAnon|RssShmem")
        # They share pages with the launcher too. Those count in full, and what it alone holds does not count.
        launcher = [self._launcher.process.pid]
        with_launcher = _sum_of(family + launcher, "smaps_rollup", "Pss_Anon|Pss_Shmem")
        return 1024 * (with_launcher - _sum_of(launcher, "smaps_rollup", "Private_Dirty"))

    def _counters(self) -> dict[str, float]:
        family = self._family()
        return {
            "cpu_seconds": sum(sum(psutil.Process(pid).cpu_times()[:4]) for pid in family),
            "disk_bytes": _sum_of(family, "io", "rchar"),
            "network_bytes": psutil.net_io_counters(pernic=True)["lo"].bytes_recv,
        }

    def _family(self, max_age: float = 0.0) -> list[int]:
        """Finding children takes a pass over all of /proc, so the watch on the memory does that less often."""
        if time.monotonic() - self._listed_at >= max_age:
            self._listed_at, self._pids = time.monotonic(), []
            with contextlib.suppress(psutil.NoSuchProcess):
                children = psutil.Process(self._pid).children(recursive=True)
                self._pids = [self._pid, *(child.pid for child in children)]
        return self._pids


def _sum_of(pids: Sequence[int], file: str, fields: str) -> int:
    total = 0
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            text = Path(f"/proc/{pid}/{file}").read_text()
            total += sum(map(int, re.findall(rf"^(?:{fields}):\s*(\d+)", text, re.MULTILINE)))
    return total
