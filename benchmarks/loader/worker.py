"""A contender in a process of its own. It reads a request a line, as JSON, and answers in the same way.

Importing a library takes longer than a trial, so a launcher does that once, and forks a worker for each socket that it
is sent. The launcher never uses the library, so each worker starts as a new process would.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import importlib.util
import json
import math
import os
import socket
import sys
import time
import traceback
from typing import Any

import numpy as np

from benchmarks.loader.contenders import CONTENDERS, Batch, Location
from benchmarks.loader.workloads import Workload

FEWEST_BATCHES = 4
_POOL_SECONDS = 1.2  # to touch all of a pool's pages, which can halve the speed of a first epoch
_PROBES, _POINTS = 12, 64


class Worker:
    def __init__(self, name: str) -> None:
        self._contender = CONTENDERS[name]
        self._rng = np.random.default_rng(0)
        self._rate = 0.0
        self._last: Batch | None = None

    def identify(self) -> tuple[int, str]:
        """Its process, and the contender's version."""
        return os.getpid(), importlib.metadata.version(self._contender.package)

    def open(self, workload: dict[str, Any], location: list[Any], settings: dict[str, Any]) -> None:
        fields = {key: tuple(value) if isinstance(value, list) else value for key, value in workload.items()}
        self._workload = Workload(**fields)
        at = Location(*location)
        if at.endpoint:  # zarr-beluga prefers this variable to its own option, and the one inherited is MinIO's
            os.environ["AWS_ENDPOINT_URL"] = at.endpoint
        self._serve = self._contender.open(self._workload, at, **settings)

    def warm_up(self, seconds: float) -> None:
        """Workers start, connections open, and pools and caches fill."""
        if self._contender.whole_epochs:
            deadline = time.perf_counter() + _POOL_SECONDS
            with contextlib.closing(self._serve(self._workload.draw(self._rng, 0))) as batches:
                for _ in batches:
                    if time.perf_counter() > deadline:
                        break
        else:
            self.time(seconds)

    def time(self, seconds: float) -> dict[str, float]:
        """Whole passes, for about this long."""
        self._last, samples, elapsed = None, 0, 0.0
        while elapsed < 0.7 * seconds:
            wanted = math.ceil(self._rate * (seconds - elapsed) / self._workload.batch)
            count = 0 if self._contender.whole_epochs else max(wanted, FEWEST_BATCHES)
            starts = self._workload.draw(self._rng, count)
            delivered, started = 0, time.perf_counter()
            for batch in self._serve(starts):
                delivered += batch.rows.shape[0]
                self._last = batch
            spent = time.perf_counter() - started
            expected = count * self._workload.batch or self._workload.samples
            if delivered != expected:
                raise ValueError(f"a pass delivered {delivered} samples, not {expected}")
            self._rate = delivered / spent
            samples += delivered
            elapsed += spent
        return {"samples": samples, "seconds": elapsed}

    def probe(self) -> list[dict[str, Any]]:
        """Random points of random fields of the last batch, for `values.check`."""
        workload, batch, rng, probes = self._workload, self._last, self._rng, []
        assert batch is not None
        height, width = workload.sample_shape[-2:]
        for number in range(_PROBES):
            variable = workload.variables[number % len(workload.variables)]
            sizes = [len(batch.rows), workload.frames, len(workload.wanted_levels)]
            sample, step, level = rng.integers(0, sizes).tolist()
            frame = np.asarray(batch.frame(variable, sample, step))
            ys, xs = rng.integers(0, height, _POINTS), rng.integers(0, width, _POINTS)
            corner = (0, 0) if batch.corners is None else batch.corners[sample]
            probes.append(
                {"variable": variable, "frame": step, "level": level, "ys": ys.tolist(), "xs": xs.tolist()}
                | {"start": [int(batch.rows[sample]), *map(int, corner)]}
                | {"label": None if batch.labels is None else int(batch.labels[sample])}
                | {"dtype": frame.dtype.name, "shape": frame.shape}
                | {"values": frame.reshape(-1, height, width)[level, ys, xs].tolist()}
            )
        return probes


def serve(name: str, descriptor: int) -> None:
    try:
        worker, channel = Worker(name), socket.socket(fileno=descriptor).makefile("rw")
        for line in channel:
            method, arguments = json.loads(line)
            print(json.dumps(getattr(worker, method)(*arguments)), file=channel, flush=True)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def main(name: str, modules: str, *paths: str) -> None:
    """`paths` come first on the import path, which is how an older commit is run."""
    sys.path[:0] = paths
    if paths and not importlib.util.find_spec("pipeline").origin.startswith(paths):
        raise SystemExit(f"`pipeline` would not be imported from {paths[0]}: delete that folder, and run again")
    for module in modules.split(","):
        importlib.import_module(module)
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if not (worker := os.fork()):
            serve(name, descriptors[0])
        os.close(descriptors[0])
        os.waitpid(worker, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
