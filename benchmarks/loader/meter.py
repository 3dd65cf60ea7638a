"""A worker, and what it uses. All is counted from outside, in Linux's /proc, and with the worker's children."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import re
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks.loader.workloads import Workload

ROOT = Path(__file__).resolve().parents[2]
_PATIENCE_SECONDS = 90
_SPY_RATE, _SPY_SECONDS = 250, 2


class ContenderError(Exception):
    """It crashed, hung or delivered the wrong thing."""


class Metered:
    def __init__(self, python: str, name: str, workload: Workload, paths: Sequence[Path] = ()) -> None:
        quiet = [] if name == "chunkline" else ["-W", "ignore"]  # chunkline warns when it takes a slower way
        command = [python, *quiet, "-m", "benchmarks.loader.worker", name]
        command += [json.dumps(dataclasses.asdict(workload)), *map(str, paths)]
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = subprocess.Popen(command, cwd=ROOT, text=True, **pipes)
        self._pids: list[int] = []
        self._listed_at = -math.inf
        self.peak = 0
        """The most memory that it was seen to hold."""

    def close(self) -> None:
        for pid in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
        self._process.communicate()
        self._log.close()

    def send(self, method: str, *arguments: Any) -> None:
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)

    def receive(self, watch: bool = True) -> Any:
        """Watches the memory while it waits, which takes at most 2% of a core."""
        deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.0
        while not select.select([self._process.stdout], [], [], pause)[0] and self._process.poll() is None:
            if time.monotonic() > deadline:
                raise ContenderError(f"no answer in {_PATIENCE_SECONDS} s")
            started = time.thread_time()
            if watch:
                self.peak = max(self.peak, self.memory())
            pause = max(50 * (time.thread_time() - started), 0.02)
        if self._process.poll() is not None or not (line := self._process.stdout.readline()):
            raise ContenderError(self.last_words() or "it ended without a word")
        return json.loads(line)

    def last_words(self) -> str:
        """The end of what it has printed."""
        self._log.seek(0)
        return "\n".join(self._log.read().splitlines()[-12:])

    def ask(self, method: str, *arguments: Any, watch: bool = True) -> Any:
        self.send(method, *arguments)
        return self.receive(watch)

    def time(self, seconds: float) -> dict[str, float]:
        before = self._counters()
        timing = self.ask("time", seconds)
        return timing | {name: value - before[name] for name, value in self._counters().items()}

    def gil_share(self) -> float:
        """The share of py-spy's glimpses in which a thread held the GIL. One that it failed to read counts as such."""
        command = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking", "--format", "raw"]
        command += ["--pid", self._process.pid, "--rate", _SPY_RATE, "--duration", _SPY_SECONDS, "--output", os.devnull]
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
        return 1024 * _sum_of(family, "smaps_rollup", "Pss_Anon|Pss_Shmem")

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
            if self._process.poll() is None:
                children = psutil.Process(self._process.pid).children(recursive=True)
                self._pids = [self._process.pid, *(child.pid for child in children)]
        return self._pids


def _sum_of(pids: Sequence[int], file: str, fields: str) -> int:
    total = 0
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            text = Path(f"/proc/{pid}/{file}").read_text()
            total += sum(map(int, re.findall(rf"^(?:{fields}):\s*(\d+)", text, re.MULTILINE)))
    return total
