"""Running one function over many partitions on Dask: threads, a local cluster, or a given one."""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
import queue
import socket
import threading
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from pipeline import limits
from pipeline.cache.cache import Cache
from pipeline.errors import ConfigError, PipelineError, StorageError
from pipeline.execution import clusters
from pipeline.storage import urls
from pipeline.units import cores
from pipeline.usercode import shipping

if TYPE_CHECKING:
    from distributed import Client, Future

Item = TypeVar("Item")
Value = TypeVar("Value")

_WAVE = 2048  # tasks known to Dask at once, so that neither it nor the client grows with the data
_MOST_TASKS = 16384  # of one map on a cluster, whose scheduler spends milliseconds on each; further items share them
_LAST_KEY = 10**12 - 1
_THREAD_NAME = "chunkline-worker"
_PATIENCE_SECONDS = 10.0
_ITEMS_A_RETRY, _MOST_RETRIES = 1000, 6


class Executor(Protocol):
    """Runs tasks where the user's `scheduler` setting says: on threads, or on a Dask cluster."""

    def map(self, task: Callable[[Item], Value], items: Sequence[Item], done: Callable[[int, Value], None]) -> None:
        """Run `task` on every item, calling `done(position, value)` in this thread as each finishes."""

    def close(self) -> None: ...


def map_in_order(
    executor: Executor,
    task: Callable[[Item], Value],
    items: Sequence[Item],
    fold: Callable[[int, Value], None],
    done: Callable[[int, Value], None],
) -> None:
    """As `Executor.map`, but each value also goes to `fold` in the items' order, so that rounding never varies.

    Among millions of requests some will outlast their own retries, so a task of a large map is tried again.
    """
    early: dict[int, Value] = {}
    folded = 0

    def arrived(position: int, value: Value) -> None:
        nonlocal folded
        early[position] = value
        while folded in early:
            fold(folded, early.pop(folded))
            folded += 1
        done(position, value)

    executor.map(partial(_persist, task, min(len(items) // _ITEMS_A_RETRY, _MOST_RETRIES)), items, arrived)


def _persist(task: Callable[[Item], Value], retries: int, item: Item) -> Value:
    for _ in range(retries):
        try:
            return task(item)
        except StorageError as error:
            warnings.warn(f"{error.message}; trying that partition again", stacklevel=1)
    return task(item)


def make_executor(choice: str | Client | None, workers: int | None, slurm: Mapping[str, Any], cache: Cache) -> Executor:
    """Nothing is started or connected until the first task."""
    if workers and workers > limits.PROCESSES:
        raise ConfigError(f"{workers:,} workers are asked for, and the limit is {limits.PROCESSES:,}")
    if choice is None or choice == "threads":
        return _Threads(workers or cores())
    check_choice(choice)
    return _Distributed(clusters.connect(choice, workers, slurm), cache)


def check_choice(choice: str | Client | None) -> None:
    if isinstance(choice, str) and choice not in ("threads", "local", "slurm") and ":" not in choice:
        raise ConfigError(
            f"'{choice}' is not a scheduler",
            hint="give `threads`, `local`, `slurm`, or an address like tcp://host:8786",
        )


def threads_at_work() -> bool:
    """Whether an interrupted run has left tasks behind, which Python would wait for at its exit."""
    return any(thread.name.startswith(_THREAD_NAME) for thread in threading.enumerate())


class _Threads:
    def __init__(self, workers: int) -> None:
        self._workers = workers

    def map(self, task: Callable[[Item], Value], items: Sequence[Item], done: Callable[[int, Value], None]) -> None:
        import dask.threaded

        def boxed(item: Item) -> list[Value]:
            return [task(item)]

        def finished(key: tuple[str, int], box: list[Value], *_: Any) -> None:
            done(_LAST_KEY - key[1], box.pop())  # emptied, or Dask would hold every value until the end

        pool = ThreadPoolExecutor(self._workers, thread_name_prefix=_THREAD_NAME)
        interrupted = False
        try:
            for start in range(0, len(items), _WAVE):
                # Dask starts from the key whose text sorts last. This way sources are read from front to back.
                graph = {
                    ("rows", _LAST_KEY - i): (partial(boxed, items[i]),)
                    for i in range(start, min(start + _WAVE, len(items)))
                }
                dask.threaded.get(graph, list(graph), pool=pool, callbacks=[(None, None, None, finished, None)])
        except KeyboardInterrupt:
            interrupted = True  # a task may take minutes, and abandoning one is as safe as a kill
            raise
        finally:
            pool.shutdown(wait=not interrupted, cancel_futures=True)

    def close(self) -> None:
        pass


class _Distributed:
    def __init__(self, reach: contextlib.AbstractContextManager[clusters.Cluster], cache: Cache) -> None:
        self._reach, self._cache = reach, cache
        self._cluster: clusters.Cluster | None = None
        self._owned, self._connecting = contextlib.ExitStack(), threading.Lock()

    def map(self, task: Callable[[Item], Value], items: Sequence[Item], done: Callable[[int, Value], None]) -> None:
        if not items:
            return
        with self._connecting:
            cluster = self._cluster = self._cluster or self._owned.enter_context(self._reach)
        client = cluster.client
        name = uuid.uuid4().hex
        finished: queue.SimpleQueue[Future[list[Value]]] = queue.SimpleQueue()
        # A task rather than scattered data: it is sent once, and survives the loss of a worker.
        # Its value is bytes, since workers could not pass users' classes among themselves.
        shared = client.submit(partial(bytes, shipping.dumps((task, self._cache))), key=f"stage-{name}")
        size = math.ceil(len(items) / _MOST_TASKS)
        waiting = iter(range(0, len(items), size))
        running: dict[Any, tuple[int, Future[list[Value]]]] = {}

        def submit(count: int) -> None:
            for i in itertools.islice(waiting, count):
                key = f"rows-{name}-{i}"
                future = client.submit(_call, shared, name, pickle.dumps(items[i : i + size]), key=key, priority=-i)
                running[key] = i, future
                future.add_done_callback(finished.put)

        fetcher = ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME)
        try:
            submit(_WAVE)
            while running:
                first, future = running.pop(_next(finished, cluster).key)
                for position, value in enumerate(_fetch(future, fetcher, cluster), first):
                    done(position, value)
                if cluster.jobs:
                    cluster.jobs.note_progress()
                submit(1)
        finally:
            fetcher.shutdown(wait=False)
            if client.status == "running":
                client.cancel([*(future for _, future in running.values()), shared])

    def close(self) -> None:
        self._owned.close()


def _next(finished: queue.SimpleQueue[Item], cluster: clusters.Cluster) -> Item:
    """Wait for an item, and meanwhile replace the jobs that have ended."""
    client, warned = cluster.client, False
    while True:
        if cluster.jobs:
            cluster.jobs.tend()
        with contextlib.suppress(queue.Empty):
            return finished.get(timeout=_PATIENCE_SECONDS)
        if client.status != "running":
            raise _lost_scheduler()
        if not warned and not client.nthreads():
            warnings.warn("the Dask scheduler has no workers; waiting for one", stacklevel=1)
            warned = True


def _fetch(future: Future[Value], fetcher: ThreadPoolExecutor, cluster: clusters.Cluster) -> Value:
    """A finished value is lost if its worker ends before handing it over. Computing it again may need a new job."""
    fetched: queue.SimpleQueue[object] = queue.SimpleQueue()
    fetching = fetcher.submit(_result, future)
    fetching.add_done_callback(fetched.put)
    _next(fetched, cluster)
    return fetching.result()


def _result(future: Future[Value]) -> Value:
    from distributed import KilledWorker

    try:
        value: Value = future.result()
    except KilledWorker as error:
        raise PipelineError(
            "every worker that took one of its partitions died, most likely for want of memory",
            hint="give the workers more memory or fewer threads, or lower `partition_rows`; finished work is kept",
        ) from error
    except CancelledError as error:
        raise _lost_scheduler() from error
    return value


def _lost_scheduler() -> PipelineError:
    return PipelineError("the Dask scheduler was lost, or cancelled the work", hint="run again: finished work is kept")


_unpacked: dict[str, Callable[[Any], Any]] = {}
_unpacking = threading.Lock()


def _call(parcel: bytes, name: str, items: bytes) -> list[Any]:
    """Runs on a worker, which unpacks each map's task once."""
    with _unpacking:
        if name not in _unpacked:
            task, cache = pickle.loads(parcel)
            # Otherwise it would write to a disk of its own, and the store would be committed without its shards.
            if cache.get("chunkline.json") is None:
                raise ConfigError(
                    f"the worker on {socket.gethostname()} cannot see the cache {urls.redact(cache.url)}",
                    hint="put the cache on S3, or on a disk that every worker has at the same path",
                )
            _unpacked.clear()
            _unpacked[name] = task
        task = _unpacked[name]
    return [task(item) for item in pickle.loads(items)]
