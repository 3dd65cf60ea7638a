"""`pipeline path`."""

from __future__ import annotations

from typing import Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import CACHE, CATALOG, DEBUG, SET, STAGE, Request, planned_targets, require_stored
from pipeline.storage import urls


@click.command(params=[CATALOG, STAGE, SET, CACHE, DEBUG])
def path(**options: Any) -> None:
    """Print the URL of a stage's current result."""
    request = Request(**options)
    with replying(False, request.debug):
        plan = request.plan()
        for node in planned_targets(plan):
            require_stored(node, plan)
    for node in plan.targets:
        print(urls.redact(node.url or ""))
