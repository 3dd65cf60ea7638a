"""`run` and `plan`, as Python calls them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pipeline.cache.cache import Cache
from pipeline.errors import ConfigError
from pipeline.events import Event, Listener
from pipeline.execution.plan import Plan, make_plan
from pipeline.execution.result import Result
from pipeline.execution.runner import Runner
from pipeline.execution.schedulers import make_executor
from pipeline.graph.stage import Settings, Stage
from pipeline.ranks.cluster import together
from pipeline.storage.access import Options, Storage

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
    """
    settings = _settings(stage)
    with together() as leading:  # under torchrun or srun, the other ranks go on once everything is cached
        planned = _plan(stage, cache, storage, force if leading else ())
        results = execute(planned, scheduler or settings.scheduler, workers or settings.workers, list(listeners))
    return replace(results[planned.targets[0].name], stages=results)


def plan(
    stage: Stage,
    *,
    cache: str | os.PathLike[str] | None = None,
    storage: Options | None = None,
    force: Stage | Collection[Stage] = (),
) -> dict[str, Result]:
    """What `run` would do with each stage, and why. Nothing is computed."""
    return {node.name: result for node, result in _plan(stage, cache, storage, force).results.items()}


def execute(
    planned: Plan, scheduler: str | Client | None, workers: int | None, listeners: Sequence[Listener]
) -> dict[str, Result]:
    def emit(event: Event) -> None:
        for listener in listeners:
            listener(event)

    executor = make_executor(scheduler, workers, _settings(planned.targets[0].stage).slurm, planned.cache)
    runner = Runner(planned, executor, emit)
    try:
        runner.run()
    finally:
        executor.close()
    return runner.results


def _settings(stage: Stage) -> Settings:
    if not isinstance(stage, Stage):
        raise ConfigError(f"a {type(stage).__name__} is not a stage", hint='pass one stage: run(catalog["scores"])')
    origins = (part._origin for part in (stage, *stage.upstream()))
    return next((origin.settings for origin in origins if origin), Settings())


def _plan(
    stage: Stage,
    cache: str | os.PathLike[str] | None,
    storage: Options | None,
    force: Stage | Collection[Stage],
) -> Plan:
    settings = _settings(stage)
    url = os.fspath(cache or settings.cache or DEFAULT_CACHE)
    forced: list[Any] = list(force) if isinstance(force, Collection) and not isinstance(force, str) else [force]
    if not all(isinstance(item, Stage) for item in forced):
        raise ConfigError(
            "`force` takes stages, not names or flags", hint='pass force=catalog["raw"], or a list of stages'
        )
    return make_plan([stage], Cache(url, Storage({**settings.storage, **(storage or {})})), force=forced)
