"""The program that each launched rank runs. It never exits by itself: its parent ends it, or is gone."""

from __future__ import annotations

import gc
import os
import pickle
import re
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

from pipeline import devices
from pipeline.errors import PipelineError, StageError
from pipeline.ranks.placement import JOIN_SECONDS, SILENCE_SECONDS, STORAGE_WAIT, Placement, seconds
from pipeline.ranks.processes import Assignment, Failure, receive, send
from pipeline.storage.outages import OutageWarning
from pipeline.usercode import modules, owners

_TIMEOUT = re.compile(r"Timed out waiting \d+ms|wait timeout after|Timeout waiting for key")


def main(descriptor: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends the ranks
    gc.set_threshold(20_000)  # as the command does: it takes a quarter off the time that importing torch takes
    channel = Connection(int(descriptor))
    os.set_inheritable(channel.fileno(), False)
    kind, order = receive(channel)
    if kind == "gone":
        return
    watcher = threading.Thread(target=_die_with_parent, args=[channel])
    watcher.start()
    place, assignment = order
    sending = threading.Lock()

    def report(kind: str, value: Any) -> None:
        with sending:
            send(channel, kind, value)

    def relay(message: Warning | str, *_: Any, **__: Any) -> None:
        """The other ranks would only repeat rank 0, but any one of them may be alone in waiting for a server."""
        if place is None or place.rank == 0 or isinstance(message, OutageWarning):
            report("warning", str(message))

    warnings.showwarning = relay
    try:
        last = "result", _work(place, assignment, report)
    except BaseException as cause:
        error = cause
        if not isinstance(error, PipelineError):
            error = StageError((f"rank {place.rank}: " if place else "") + owners.describe_error(cause))
        # torch reports a lost peer as a RuntimeError, and a silent one too.
        doubtful = isinstance(cause, RuntimeError)
        waited = doubtful and bool(_TIMEOUT.search(str(cause)))
        last = "failure", Failure(error, traceback.format_exc(), doubtful, waited)
    sys.stdout.flush()
    sys.stderr.flush()
    report(*last)
    watcher.join()  # were it to exit, its peers would fail too, and bury the cause


def _work(place: Placement | None, assignment: Assignment, report: Callable[[str, Any], None]) -> Any:
    sys.path[:] = assignment.path
    modules.use_folders(assignment.folders)
    STORAGE_WAIT.set(assignment.storage_wait)
    if place is None:
        return pickle.loads(assignment.work)(lambda event: report("event", event))

    import torch.distributed as dist
    from torch.distributed import FileStore, PrefixStore, TCPStore  # type: ignore[attr-defined]

    from pipeline.ranks.world import World, choose_device

    device, timeout = choose_device(assignment.resources, place), timedelta(seconds=seconds(SILENCE_SECONDS))
    patience = max(timeout, timedelta(seconds=seconds(JOIN_SECONDS)))  # for a rank that is still importing torch
    store: Any
    if place.port:
        store = PrefixStore(assignment.meeting, TCPStore(place.address, place.port, timeout=patience))
    else:
        store = FileStore(assignment.meeting, place.size)
        store.set_timeout(patience)
    if store.add("arrived", 1) == place.size:
        store.set("all arrived", "")
    store.wait(["all arrived"], patience)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=timeout)
    world = World(place.rank, place.size, device, lambda event: report("event", event))
    work = pickle.loads(assignment.work)
    with devices.precision():
        result = work(world)
    return result if place.rank == 0 else None


def _die_with_parent(channel: Connection[Any, Any]) -> None:
    receive(channel)  # the parent sends nothing more, so this returns when it is gone
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
