"""`pipeline compare`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import CATALOG, COMMON, Request
from pipeline.units import format_number


@click.command(params=[CATALOG, click.Argument(["first"]), click.Argument(["second"]), *COMMON])
def compare(first: str, second: str, **options: Any) -> None:
    """Show two results side by side: the settings that differ, and their figures.

    Each is a stage's current result, STAGE@ID or STAGE@TAG.
    """
    from pipeline.cli.tables import print_table
    from pipeline.execution.past import differing
    from pipeline.report.scores import MODEL, PointSets, scores_of

    request = Request(**options)
    with replying(request.as_json, request.debug) as report:
        pair = [replace(request, stages=[name]).result() for name in (first, second)]
        metrics = [past.result.to_json().get("metrics", {}) for past in pair]
        sets = PointSets([row for past in pair for row in scores_of(past.result) if row.by == MODEL])
        report["results"] = [{"name": past.name, "id": past.id, "key": past.result.key} for past in pair]
        report["settings"] = {name: [past.settings.get(name) for past in pair] for name in differing(pair)}
        report["metrics"] = {name: [own.get(name) for own in metrics] for name in {**metrics[0], **metrics[1]}}
        report["same_points"] = not sets.note
    if request.as_json:
        return
    names = [f"{past.stage}@{past.id}" for past in pair]
    settings = [[name, *(value or "default" for value in values)] for name, values in report["settings"].items()]
    print_table(["setting", *names], settings)
    if not settings:
        print("Their settings are the same.")
    rows = []
    for name, (a, b) in report["metrics"].items():
        change = "" if a is None or b is None or a == b or sets.note else f"{b - a:+.4g}"
        rows.append([name, *("" if value is None else format_number(value) for value in (a, b)), change])
    print_table(["figure", *names, "difference"], rows, right={*names, "difference"})
    if sets.note:
        print("They were scored on different points, so no difference is shown; a `scorecard` takes those they share.")
