"""`pipeline run`."""

from __future__ import annotations

import sys
import time
from typing import Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import CATALOG, COMMON, RUNNING, STAGES, Request


@click.command(params=[CATALOG, STAGES, *RUNNING, *COMMON])
def run(**options: Any) -> None:
    """Run a catalog's stages, or only those named and what they need."""
    from pipeline.cli.progress import progress_display
    from pipeline.cli.tables import print_run
    from pipeline.events import Event, StageFinished
    from pipeline.execution.api import execute
    from pipeline.ranks.cluster import together
    from pipeline.ranks.placement import is_follower

    def record(event: Event) -> None:
        """The report is filled as stages finish, so that it has them even if a later one fails."""
        if isinstance(event, StageFinished):
            report["stages"][event.stage] = event.result.to_json()

    request = Request(**options)
    started = time.perf_counter()
    with (
        replying(request.as_json and not is_follower(), request.debug, {"stages": {}}) as report,
        together() as leading,
    ):
        if not leading:  # another rank under torchrun or srun: it has done its share, and only rank 0 reports
            sys.exit(0)
        plan = request.plan()
        scheduler = request.scheduler or request.loaded.settings.scheduler
        workers = request.workers or request.loaded.settings.workers
        with progress_display() as display:
            results = execute(plan, scheduler, workers, [record, display])
    if not request.as_json:
        print_run(results, time.perf_counter() - started)
