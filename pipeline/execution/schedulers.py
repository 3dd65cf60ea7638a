"""Running one function over many partitions on Dask: threads, a local cluster, or a given one."""

from __future__ import annotations

import contextlib
import itertools
import logging
import pickle
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from pipeline.errors import ConfigError
from pipeline.graph import usercode
from pipeline.units import cores

if TYPE_CHECKING:
    from distributed import Client

Item = TypeVar("Item")
Value = TypeVar("Value")

_WAVE = 2048  # tasks known to Dask at once, so that neither it nor the client grows with the data
_LAST_KEY = 10**12 - 1


class Scheduler(Protocol):
    def map(self, task: Callable[[Item], Value], items: Sequence[Item], done: Callable[[int, Value], None]) -> None:
        """Run `task` on every item, calling `done(position, value)` in this thread as each finishes."""

    def close(self) -> None: ...


def make_scheduler(choice: str | Client | None, workers: int | None) -> Scheduler:
    """Nothing is started or connected until the first task."""
    if choice is None or choice == "threads":
        return _Threads(workers or cores())
    if isinstance(choice, str) and choice != "local" and ":" not in choice:
        raise ConfigError(
            f"'{choice}' is not a scheduler",
            hint="give `threads`, `local`, or an address like tcp://host:8786",
        )
    return _Distributed(choice, workers or cores())


class _Threads:
    def __init__(self, workers: int) -> None:
        self._workers = workers

    def map(self, task: Callable[[Item], Value], items: Sequence[Item], done: Callable[[int, Value], None]) -> None:
        import dask.threaded

        def boxed(item: Item) -> list[Value]:
            return [task(item)]

        def finished(key: tuple[str, int], box: list[Value], *_: Any) -> None:
            done(_LAST_KEY - key[1], box.pop())  # emptied, or Dask would hold every value until the end

        pool = ThreadPoolExecutor(self._workers, thread_name_prefix="chunkline-worker")
        try:
            for start in range(0, len(items), _WAVE):
                # Dask starts from the key whose text sorts last. This way sources are read from front to back.
                graph = {
                    ("rows", _LAST_KEY - i): (partial(boxed, items[i]),)
                    for i in range(start, min(start + _WAVE, len(items)))
                }
                dask.threaded.get(graph, list(graph), pool=pool, callbacks=[(None, None, None, finished, None)])
        finally:
            pool.shutdown(cancel_futures=True)

    def close(self) -> None:
        pass


class _Distributed:
    def __init__(self, choice: str | Client, workers: int) -> None:
        self._choice, self._workers = choice, workers
        self._client: Client | None = None
        self._owned = contextlib.ExitStack()

    def map(self, task: Callable[[Item], Value], items: Sequence[Item], done: Callable[[int, Value], None]) -> None:
        from distributed import as_completed

        if not items:
            return
        client, name = self._connect(), uuid.uuid4().hex
        # A task rather than scattered data: it is sent once, and survives the loss of a worker.
        shared = client.submit(partial(pickle.loads, usercode.dumps(task)), key=f"stage-{name}")
        waiting, running = iter(range(len(items))), {}
        stream = as_completed(loop=client.loop)

        def submit(count: int) -> None:
            for i in itertools.islice(waiting, count):
                future = client.submit(_call, shared, pickle.dumps(items[i]), key=f"rows-{name}-{i}", priority=-i)
                running[future] = i
                stream.add(future)

        try:
            submit(_WAVE)
            for future in stream:
                done(running.pop(future), future.result())
                submit(1)
        finally:
            client.cancel([*running, shared])

    def close(self) -> None:
        self._owned.close()

    def _connect(self) -> Client:
        from distributed import Client, LocalCluster

        if self._client is not None:
            return self._client
        if not isinstance(self._choice, str):
            self._client = self._choice
            return self._client
        address: Any = self._choice
        if address == "local":
            address = LocalCluster(
                n_workers=self._workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
                silence_logs=logging.CRITICAL,
            )
            self._owned.callback(address.close)
        try:
            self._client = Client(address, timeout=20, set_as_default=False)
        except OSError as error:
            hint = "start it with `dask scheduler`, or use `--scheduler threads`"
            raise ConfigError(f"no Dask scheduler answers at {self._choice}", hint=hint) from error
        self._owned.callback(self._client.close)
        return self._client


def _call(task: Callable[[Any], Value], item: bytes) -> Value:
    return task(pickle.loads(item))
