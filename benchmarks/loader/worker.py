"""A contender in a process of its own. It reads a request a line, and answers with samples a second."""

from __future__ import annotations

import contextlib
import importlib
import json
import sys
import time

from benchmarks.loader import contenders
from benchmarks.loader.workloads import WORKLOADS


def rate(stream: contenders.Stream, seconds: float) -> float:
    """Timed from the start of a pass to its close, so that what is read ahead is both paid for and counted."""
    started, samples = time.perf_counter(), 0
    with contextlib.closing(stream()) as batches:
        for count in batches:
            samples += count
            if time.perf_counter() - started >= seconds:
                break
    return samples / (time.perf_counter() - started)


def main() -> None:
    current, stream = None, None
    for line in sys.stdin:
        request = json.loads(line)
        seconds = request.pop("seconds")
        if request != current:
            current, stream = dict(request), None
            name = request.pop("contender")
            make = getattr(importlib.import_module("benchmarks.loader.limit") if name == "limit" else contenders, name)
            stream = make(WORKLOADS[request.pop("workload")], **request)
            if name not in ("chunkline", "insitubatch"):  # which are timed over whole epochs
                rate(stream, 0.5)  # workers start, connections open and caches fill
        print(rate(stream, seconds), flush=True)


if __name__ == "__main__":
    main()
