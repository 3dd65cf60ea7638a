"""`--jobs`: independent stages at the same time.

Each running stage has a thread, but the threads take turns: only one at a time touches the plan and the listeners. A
thread gives up its turn while it waits, either for Dask or for a job. A job runs in a process of its own, so that it
shares no random numbers with another, and sees only its own GPUs and its share of the cores.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from pipeline.errors import PipelineError
from pipeline.events import Event, Listener
from pipeline.execution.node import JobNode, Node
from pipeline.execution.schedulers import Executor, Item, Value
from pipeline.graph.job import JobContext, Outcome
from pipeline.graph.stage import Resources
from pipeline.ranks import signals
from pipeline.ranks.launch import run_in_process
from pipeline.ranks.processes import RankProcess
from pipeline.units import CORES, cores

_POLL_SECONDS = 0.2


class SideBySide:
    """It stands in for the executor, and runs the jobs."""

    def __init__(self, count: int, executor: Executor) -> None:
        self._count, self._executor = count, executor
        self._turn = threading.Condition(threading.Lock())
        self._running: dict[Node, list[str]] = {}
        """The nodes that are running, each with its GPUs."""
        self._gpus: list[str] = []
        self._processes: set[RankProcess] = set()
        self._errors: list[BaseException] = []
        self._signals: list[int] = []
        self._abandoned = False

    def run(self, nodes: Sequence[Node], finish: Callable[[Node], None]) -> None:
        """Call `finish` for each node, after its inputs. An error from that starts no further one, and is raised."""
        pending = list(nodes)
        self._gpus = _visible_gpus() if any(isinstance(n, JobNode) and not n.manifest for n in nodes) else []
        try:
            with signals.handling(signals.STOPS, self._forward), self._turn:
                while self._processes or not self._signals:
                    while not (self._errors or self._signals) and (node := self._next(pending)):
                        pending.remove(node)
                        self._running[node] = self._free_gpus()[: self._gpus_wanted(node)]
                        threading.Thread(target=self._work, args=[node, finish], daemon=True).start()
                    if not self._running:
                        break
                    self._turn.wait(_POLL_SECONDS)
        finally:
            self._abandoned = bool(self._running)
            for process in list(self._processes):
                process.kill()
        if self._errors:
            raise self._errors[0]
        if self._signals:
            error = signals.Stopped("stopped by a signal", hint="the same command continues from what was finished")
            error.exit_status = 128 + self._signals[0]
            raise error

    def run_job(self, node: JobNode, context: JobContext, emit: Listener) -> Outcome:
        def relay(event: Event) -> None:
            with self._turn:
                emit(event)

        share = max(cores() // self._count, 1)
        environment = {CORES: str(share), "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(share))}
        if self._gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self._running[node])
        process = RankProcess(None, share, environment)
        self._processes.add(process)
        try:
            with self._waiting():
                return run_in_process(process, partial(node.stage.run, context), relay)
        finally:
            self._processes.remove(process)
            process.end()

    def map(self, task: Callable[[Item], Value], items: Sequence[Item], done: Callable[[int, Value], None]) -> None:
        def in_turn(position: int, value: Value) -> None:
            if self._abandoned:
                raise PipelineError("the run was interrupted")
            with self._turn:
                done(position, value)

        with self._waiting():
            self._executor.map(task, items, in_turn)

    def close(self) -> None:
        self._executor.close()

    def _next(self, pending: list[Node]) -> Node | None:
        """Two variants of a sweep may have one key. The second waits, and finds the first one's result."""
        if len(self._running) >= self._count:
            return None
        unfinished, busy_keys = {*pending, *self._running}, {node.key for node in self._running}
        for node in pending:
            is_ready = unfinished.isdisjoint(node.inputs.values()) and node.key not in busy_keys
            if is_ready and self._gpus_wanted(node) <= len(self._free_gpus()):
                return node
        return None

    def _gpus_wanted(self, node: Node) -> int:
        if not isinstance(node, JobNode) or node.manifest:
            return 0
        resources = node.stage.used_resources or Resources()
        return 0 if resources.device == "cpu" else min(resources.ranks, len(self._gpus))

    def _free_gpus(self) -> list[str]:
        return [gpu for gpu in self._gpus if not any(gpu in taken for taken in self._running.values())]

    def _work(self, node: Node, finish: Callable[[Node], None]) -> None:
        with self._turn:
            try:
                finish(node)
            except BaseException as error:
                self._errors.append(error)
            del self._running[node]
            self._turn.notify()

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()
            if self._abandoned:
                raise signals.Stopped("the run was interrupted")

    def _forward(self, number: int) -> None:
        self._signals.append(number)
        for process in list(self._processes):
            process.signal(number)


def _visible_gpus() -> list[str]:
    """The GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")][:count] if named else [str(number) for number in range(count)]
