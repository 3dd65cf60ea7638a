"""`pipeline run` and `pipeline plan`."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.cache.cache import Cache
from pipeline.catalog.catalog import Catalog
from pipeline.cli import tables
from pipeline.cli.progress import progress_display
from pipeline.errors import CatalogError, ConfigError, PipelineError, StageError
from pipeline.events import Event, StageFinished
from pipeline.execution.api import DEFAULT_CACHE, execute
from pipeline.execution.plan import Plan, make_plan
from pipeline.execution.result import Result
from pipeline.storage.access import Storage
from pipeline.training.cluster import together

_INTERRUPTED = 130


@dataclass(frozen=True)
class Request:
    catalog: str
    stages: Sequence[str]
    settings: Sequence[str]
    cache: str | None
    force: Sequence[str]
    scheduler: str | None
    workers: int | None
    as_json: bool
    debug: bool

    def load(self) -> Catalog:
        if bad := [text for text in self.settings if not text.partition("=")[0] or "=" not in text]:
            raise ConfigError(f"--set {bad[0]} is not KEY=VALUE", hint="write it like --set data=./ncep")
        return Catalog.load(self.catalog, dict(text.split("=", 1) for text in self.settings))

    def plan(self, catalog: Catalog) -> Plan:
        targets = [stage for name in self.stages for stage in catalog.select(name)] or catalog.leaves()
        force = [stage for name in self.force for stage in catalog.select(name)]
        cache = Cache(self.cache or catalog.settings.cache or DEFAULT_CACHE, Storage(catalog.settings.storage))
        return make_plan(targets, cache, force=force, complete=not self.stages)


def plan_catalog(request: Request) -> None:
    results: dict[str, Result] = {}
    with _reporting(request, results):
        results.update((node.name, result) for node, result in request.plan(request.load()).results.items())
    if not request.as_json:
        tables.print_plan(results)


def run_catalog(request: Request) -> None:
    results: dict[str, Result] = {}
    started = time.perf_counter()

    def collect(event: Event) -> None:
        if isinstance(event, StageFinished):
            results[event.stage] = event.result

    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) != "0":
        request = replace(request, as_json=False)
    with _reporting(request, results), together() as leading:
        if not leading:  # another rank under torchrun or srun: it has done its share, and only rank 0 reports
            sys.exit(0)
        catalog = request.load()
        planned, settings = request.plan(catalog), catalog.settings
        with progress_display() as display:
            execute(
                planned,
                request.scheduler or settings.scheduler,
                request.workers or settings.workers,
                [collect, display],
            )
    if not request.as_json:
        tables.print_run(results, time.perf_counter() - started)


@contextlib.contextmanager
def _reporting(request: Request, results: Mapping[str, Result]) -> Iterator[None]:
    """Turn errors into messages and exit statuses, and print the JSON whatever happens."""
    report: dict[str, Any] = {}
    status, failed = 0, {}
    try:
        # What users' code prints must not get into the JSON.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    except KeyboardInterrupt:
        status, report["error"] = _INTERRUPTED, "interrupted"
        print("interrupted: finished work is kept, and the same command continues from there", file=sys.stderr)
    except Exception as cause:
        error = cause if isinstance(cause, PipelineError) else StageError(f"{type(cause).__name__}: {cause}")
        status, report["error"] = error.exit_status, str(error)
        if error.stage and status == 1:
            failed[error.stage] = {"status": "failed", "error": str(error)}
        _print_error(error, request.debug)
    if request.as_json:
        stages = {**failed, **{name: result.to_json() for name, result in results.items()}}
        print(json.dumps({"stages": stages, **report}, indent=2))
    if status:
        sys.exit(status)


def _print_error(error: PipelineError, debug: bool) -> None:
    if debug:
        traceback.print_exc()
    for problem in error.problems if isinstance(error, CatalogError) else [error]:
        print(f"error: {problem}", file=sys.stderr)
    if isinstance(error, StageError) and not debug:
        print("  --debug shows the traceback", file=sys.stderr)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
