"""`pipeline run` and `pipeline plan`."""

from __future__ import annotations

import sys
import time

from pipeline.cli import tables
from pipeline.cli.progress import progress_display
from pipeline.cli.reply import replying
from pipeline.cli.request import Request
from pipeline.events import Event, StageFinished
from pipeline.execution.api import execute
from pipeline.execution.result import Result
from pipeline.execution.schedulers import check_choice
from pipeline.ranks.cluster import together
from pipeline.ranks.placement import is_follower


def plan_catalog(request: Request) -> None:
    with replying(request.as_json, request.debug, {"stages": {}}) as report:
        catalog = request.load()
        check_choice(request.scheduler or catalog.settings.scheduler)
        results = {node.name: result for node, result in request.plan(catalog).results.items()}
        report["stages"] = {name: result.to_json() for name, result in results.items()}
    if not request.as_json:
        tables.print_plan(results)


def run_catalog(request: Request) -> None:
    results: dict[str, Result] = {}
    started = time.perf_counter()

    def collect(event: Event) -> None:
        if isinstance(event, StageFinished):
            results[event.stage] = event.result
            report["stages"][event.stage] = event.result.to_json()

    with (
        replying(request.as_json and not is_follower(), request.debug, {"stages": {}}) as report,
        together() as leading,
    ):
        if not leading:  # another rank under torchrun or srun: it has done its share, and only rank 0 reports
            sys.exit(0)
        catalog = request.load()
        planned, settings = request.plan(catalog), catalog.settings
        with progress_display() as display:
            scheduler, workers = request.scheduler or settings.scheduler, request.workers or settings.workers
            execute(planned, scheduler, workers, [collect, display])
    if not request.as_json:
        tables.print_run(results, time.perf_counter() - started)
