"""`pipeline plan`."""

from __future__ import annotations

from typing import Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import CATALOG, COMMON, RUNNING, STAGES, Request


@click.command(params=[CATALOG, STAGES, *RUNNING, *COMMON])
def plan(**options: Any) -> None:
    """Say what `run` would do, and why. Nothing is computed."""
    from pipeline.cli.tables import print_plan
    from pipeline.execution.schedulers import check_choice

    request = Request(**options)
    with replying(request.as_json, request.debug, {"stages": {}}) as report:
        settings = request.loaded.settings
        check_choice(request.scheduler or settings.scheduler)
        results = request.plan(to_run=True).expected
        report["stages"] = {name: result.to_json() for name, result in results.items()}
    if not request.as_json:
        print_plan(results)
