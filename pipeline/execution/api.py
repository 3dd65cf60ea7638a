"""`run` and `plan`, as Python calls them."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pipeline.arrays.groups import ArrayGroup
from pipeline.cache import leases
from pipeline.cache.cache import Cache
from pipeline.errors import ConfigError
from pipeline.events import Event, Listener
from pipeline.execution import notebook
from pipeline.execution.node import DataNode
from pipeline.execution.plan import Plan, make_plan
from pipeline.execution.result import Result, Results
from pipeline.execution.runner import Runner
from pipeline.execution.schedulers import make_executor
from pipeline.graph.data import DataStage, GivesRows
from pipeline.graph.stage import Settings, Stage
from pipeline.ranks.cluster import current_leader, together
from pipeline.storage.access import Options, Storage
from pipeline.storage.quota import DiskCache

if TYPE_CHECKING:
    from distributed import Client

DEFAULT_CACHE = ".pipeline"


def run(
    stage: Stage,
    *,
    cache: str | os.PathLike[str] | None = None,
    storage: Options | None = None,
    scheduler: str | Client | None = None,
    workers: int | None = None,
    force: Stage | Collection[Stage] = (),
    listeners: Iterable[Listener] = (),
    jobs: int = 1,
) -> Result:
    """Store a stage's result, computing only what the cache lacks.

    A stage from a catalog brings the catalog's cache, storage options and scheduler as the defaults.
    For any other, the cache is `.pipeline` in the working directory.

    Args:
        storage: fsspec options by URL prefix.
        scheduler: `"threads"`, `"local"` (a Dask cluster of processes), `"slurm"`, a scheduler's address or a `Client`.
        workers: Threads or local processes, by default one a core; or SLURM jobs, by default one.
        force: Stages to run again although they are cached, with all that depends on them.
        listeners: Callables that are given every event.
        jobs: How many independent stages may run side by side.
    """
    settings = _settings(stage)
    with together() as leading:  # under torchrun or srun, the other ranks go on once everything is cached
        planned = make_plan([stage], open_cache(settings, cache, storage), force=_forced(force if leading else ()))
        with running(planned, scheduler, workers, [*listeners, *notebook.progress()], jobs) as runner:
            runner.run()
    return replace(runner.results[runner.plan.graph[stage].name], stages=Results(runner.results))


def plan(
    stage: Stage,
    *,
    cache: str | os.PathLike[str] | None = None,
    storage: Options | None = None,
    force: Stage | Collection[Stage] = (),
) -> dict[str, Result]:
    """What `run` would do with each stage, and why. Nothing is computed."""
    planned = make_plan([stage], open_cache(_settings(stage), cache, storage), force=_forced(force))
    return Results(planned.expected)


def open_stage(
    stage: Any,
    cache: str | os.PathLike[str] | None,
    storage: Options | Storage | None,
    disk_cache: DiskCache | None,
    reader: object,
) -> ArrayGroup:
    """A data stage's arrays, after storing and fitting whatever they cannot be read without."""
    stage = stage.as_data_stage() if isinstance(stage, GivesRows) else stage
    if not isinstance(stage, DataStage):
        hint = "give a data stage, or the URL of a zarr group"
        raise ConfigError(f"a {type(stage).__name__} is not a URL or a data stage", hint=hint)
    settings = _settings(stage)
    with together():
        planned = make_plan([stage], open_cache(settings, cache, storage), for_a_loader=True)
        with running(planned) as runner:
            runner.run()
    planned = runner.plan
    leases.hold_for(reader, planned.cache.storage, [node.url for node in planned.nodes if node.url])
    node = planned.graph[stage]
    assert isinstance(node, DataNode)
    return planned.resolver.data(node, may_be_unstored=True).open(planned.cache.storage, disk_cache)


@contextlib.contextmanager
def running(
    planned: Plan,
    scheduler: str | Client | None = None,
    workers: int | None = None,
    listeners: Sequence[Listener] = (),
    jobs: int = 1,
) -> Iterator[Runner]:
    """A runner, whose executor lasts as long as the block. By default it is the one that the catalog asks for."""

    def emit(event: Event) -> None:
        for listener in listeners:
            listener(event)

    if jobs > 1 and current_leader():
        raise ConfigError("under torchrun or srun, every job takes all the ranks", hint="leave out --jobs")
    settings = _settings(planned.graph.targets[0])
    scheduler, workers = scheduler or settings.scheduler, workers or settings.workers
    executor = make_executor(scheduler, workers, settings.slurm, planned.cache)
    with contextlib.closing(executor):
        yield Runner(planned, executor, emit, jobs)


def open_cache(
    settings: Settings, cache: str | os.PathLike[str] | None, storage: Options | Storage | None = None
) -> Cache:
    """The cache that is given, or else a catalog's, or else the default."""
    storage = storage if isinstance(storage, Storage) else Storage({**settings.storage, **(storage or {})})
    return Cache(os.fspath(cache or settings.cache or DEFAULT_CACHE), storage)


def _settings(stage: Stage) -> Settings:
    """The settings of the nearest stage that comes from a catalog."""
    if not isinstance(stage, Stage):
        raise ConfigError(f"a {type(stage).__name__} is not a stage", hint='pass one stage: run(catalog["scores"])')
    origins = (part._origin for part in itertools.chain([stage], stage.upstream()))
    return next((origin.settings for origin in origins if origin), Settings())


def _forced(force: Stage | Collection[Stage]) -> list[Stage]:
    forced: list[Any] = list(force) if isinstance(force, Collection) and not isinstance(force, str) else [force]
    if not all(isinstance(item, Stage) for item in forced):
        hint = 'pass force=catalog["raw"], or a list of stages'
        raise ConfigError("`force` takes stages, not names or flags", hint=hint)
    return forced
