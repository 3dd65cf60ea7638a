"""`pipeline path`."""

from __future__ import annotations

from typing import Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import CACHE, CATALOG, DEBUG, SET, STAGE, Request, planned_targets, require_stored
from pipeline.cli.terminal import exact_output
from pipeline.storage import urls


@click.command(params=[CATALOG, STAGE, SET, CACHE, DEBUG])
def path(**options: Any) -> None:
    """Print the URL of a stage's current result, or of a past one: STAGE@ID or STAGE@TAG."""
    request = Request(**options)
    with replying(False, request.debug):
        if request.names_past:
            found = [request.result().result.url]
        else:
            plan = request.plan()
            for node in planned_targets(plan):
                require_stored(node, plan)
            found = [node.url or "" for node in plan.targets]
    print("\n".join(map(urls.redact, found)), file=exact_output())
