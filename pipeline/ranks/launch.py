"""Running a job on all its ranks, and relaying their events, result and errors."""

from __future__ import annotations

import contextlib
import multiprocessing.connection
import os
import random
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from pipeline import devices
from pipeline.errors import StageError
from pipeline.events import Listener
from pipeline.graph.stage import Resources
from pipeline.ranks import cluster, signals
from pipeline.ranks.placement import SILENCE_SECONDS, Placement, TooFewGpus, name_ranks, seconds
from pipeline.ranks.processes import LOOPBACK, Assignment, Failure, RankProcess
from pipeline.units import cores
from pipeline.usercode import modules, shipping

if TYPE_CHECKING:
    import torch

    from pipeline.ranks.world import World

T = TypeVar("T")

DEBUGGING = ContextVar("DEBUGGING", default=False)
"""While it is set, a job has one rank, in this process, so that a debugger can reach its frames."""
_GRACE_SECONDS = 2.0
_GPU_TURN = threading.Lock()


class RankTraceback(Exception):
    """The traceback of an error in another process."""


def launch(work: Callable[[World], T], resources: Resources | None, emit: Listener) -> T:
    """Run `work` on every rank, and return rank 0's result.

    Under torchrun or srun the ranks are the launcher's. Otherwise `resources.ranks` are started on this
    machine, and a single one runs in this process. Under `device: auto` there are no more of those than GPUs.
    """
    resources = resources or Resources()
    leader = cluster.current_leader()
    if leader is None and (resources.ranks == 1 or DEBUGGING.get()):
        return _in_process(work, resources, emit)
    try:
        return _on_ranks(work, resources, leader, emit)
    except TooFewGpus as error:  # the ranks count them, so that this process need not load torch
        if leader or resources.device != "auto":
            raise
        gpus = error.gpus
    # A batch that the ranks could share equally can be shared so by any divisor of their number.
    ranks = max(count for count in range(1, gpus + 1) if not resources.ranks % count)
    has = "one GPU" if gpus == 1 else f"{gpus} GPUs"
    warnings.warn(f"this machine has {has}, so the work of {resources.ranks} ranks is done by {ranks}", stacklevel=1)
    return launch(work, resources.model_copy(update={"ranks": ranks}), emit)


def _on_ranks(work: Callable[[World], T], resources: Resources, leader: cluster.Leader | None, emit: Listener) -> T:
    with contextlib.ExitStack() as stack:
        children: list[RankProcess] = []
        followers: Sequence[cluster.Follower] = ()
        if leader:
            assignment = _assignment(work, resources, leader.new_meeting())
            followers = stack.enter_context(leader.working(assignment))
            children.append(cluster.start_rank(leader.place, resources, leader.address))
            stack.callback(children[0].end)
        else:
            # A file, because torch's TCP store listens on every interface.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="chunkline-"))
            assignment = _assignment(work, resources, f"{folder}/rendezvous")
            size = resources.ranks
            interfaces = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
            for rank in range(size):
                threads = resources.threads or max(cores() // size, 1)
                children.append(RankProcess(Placement(rank, size, rank, size), threads, interfaces))
                stack.callback(children[-1].end)

        def forward(number: int) -> None:
            for process in children:
                process.signal(number)

        stack.enter_context(signals.handling(signals.STOPS, forward))
        for process in children:
            process.assign(assignment)
        result: T = _supervise([*children, *followers], emit)
        return result


def run_in_process(process: RankProcess, work: Callable[[Listener], T], emit: Listener) -> T:
    """Have a process that is no rank run `work`, and return its result."""
    process.assign(_assignment(work, Resources(), ""))
    result: T = _supervise([process], emit)
    return result


def _assignment(work: Callable[..., Any], resources: Resources, meeting: str) -> Assignment:
    return Assignment(shipping.dumps(work), resources, sys.path, list(modules.search_folders()), meeting)


@contextlib.contextmanager
def borrowed_device(resources: Resources | None) -> Iterator[torch.device]:
    """The device for a data stage's work on one block. Threads take turns on a GPU, and processes spread over all."""
    from pipeline.ranks.world import choose_device, release_memory

    device = choose_device(resources or Resources(), Placement(0, 1, os.getpid(), 1))
    if device.type == "cpu":
        yield device
        return
    with _GPU_TURN, devices.precision():
        try:
            yield device
        finally:
            release_memory(device)


def _in_process(work: Callable[[World], T], resources: Resources, emit: Listener) -> T:
    import torch

    from pipeline.ranks.world import World, choose_device, release_memory

    device, threads = choose_device(resources, Placement(0, 1, 0, 1)), torch.get_num_threads()
    torch.set_num_threads(resources.threads or threads)
    # The caller's random numbers go on as if nothing had drawn any.
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), devices.precision():
            return work(World(0, 1, device, emit))
    finally:
        release_memory(device)
        torch.set_num_threads(threads)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _supervise(ranks: Sequence[RankProcess | cluster.Follower], emit: Listener) -> Any:
    running: dict[Any, RankProcess | cluster.Follower] = {rank.channel: rank for rank in ranks}
    failures: list[Failure] = []
    result, deadline = None, float("inf")
    patience, heard = seconds(SILENCE_SECONDS), time.monotonic()
    while running:
        # Once the job has failed, what was already sent is still heard.
        ready = multiprocessing.connection.wait(list(running), timeout=0 if time.monotonic() > deadline else 0.2)
        if not ready and time.monotonic() > deadline:
            break
        # A rank that has finished waits in no collective, so nothing else would notice that another hangs.
        if not ready and not failures and len(running) < len(ranks) and time.monotonic() > heard + patience:
            raise _silence(running.values())
        for channel in ready:
            heard = time.monotonic()
            kind, value = running[channel].receive()
            if kind == "event":
                emit(value)
            elif kind == "warning":
                warnings.warn(value, stacklevel=1)
            elif kind == "failure":
                del running[channel]
                failures.append(value)
                deadline = min(deadline, time.monotonic() + (_GRACE_SECONDS if value.doubtful else 0))
            elif running.pop(channel) is ranks[0]:
                result = value
    if failures:
        cause = min(failures, key=lambda failure: (failure.doubtful, not failure.waited))
        raise (_silence(running.values()) if cause.waited and running else cause.error) from RankTraceback(cause.trace)
    return result


def _silence(ranks: Iterable[RankProcess | cluster.Follower]) -> StageError:
    who = name_ranks(sorted(rank.rank for rank in ranks))
    return StageError(
        f"{who} kept the others waiting for over {seconds(SILENCE_SECONDS):g} s",
        hint=f"look for code that hangs, or that only some ranks run; if it is only slow, raise {SILENCE_SECONDS}",
    )
