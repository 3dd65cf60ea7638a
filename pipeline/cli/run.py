"""`pipeline run`."""

from __future__ import annotations

import contextlib
import sys
import time
from dataclasses import replace
from typing import Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import CATALOG, COMMON, RUNNING, STAGES, Request
from pipeline.cli.terminal import tell
from pipeline.errors import PipelineError

_PDB = click.Option(["--pdb"], is_flag=True, help="Stop at a failure, in the debugger. All runs in this process.")


@click.command(params=[CATALOG, STAGES, *RUNNING, _PDB, *COMMON])
def run(pdb: bool, **options: Any) -> None:
    """Run a catalog's stages, or only those named and what they need.

    A stage that fails stops only the stages that depend on it.
    """
    from pipeline.cli.debugger import debugging
    from pipeline.cli.progress import progress_display
    from pipeline.cli.tables import print_run
    from pipeline.events import Event, Listener, StageFinished
    from pipeline.execution.api import running
    from pipeline.ranks.cluster import together
    from pipeline.ranks.placement import is_follower

    def record(event: Event) -> None:
        """The report is filled as stages finish, so that it has them even if a later one fails."""
        if isinstance(event, StageFinished):
            report["stages"][event.stage] = event.result.to_json()

    request = Request(**options)
    if pdb:
        request = replace(request, scheduler="threads", jobs=1)
    started, output = time.perf_counter(), sys.stdout
    with (
        replying(request.as_json and not is_follower(), request.debug, {"stages": {}}) as report,
        debugging() if pdb else contextlib.nullcontext(),
        together() as leading,
    ):
        if not leading:  # another rank under torchrun or srun: it has done its share, and only rank 0 reports
            sys.exit(0)
        plan = request.plan(to_run=True)
        listeners: list[Listener] = [record]
        with running(plan, request.scheduler, request.workers, listeners, request.jobs) as runner:
            try:
                with progress_display() as display:
                    listeners.append(display)
                    runner.run()
            except PipelineError as raised:
                if not request.as_json and runner.results:
                    with contextlib.redirect_stdout(output):
                        print_run(runner.results, time.perf_counter() - started)
                for error in runner.errors:
                    if error is not raised:
                        tell(f"error: {error}")
                raise
    if not request.as_json:
        print_run(runner.results, time.perf_counter() - started)
