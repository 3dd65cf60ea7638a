"""`pipeline runs`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import CATALOG, COMMON, STAGES, Request
from pipeline.errors import PipelineError
from pipeline.units import format_minute, format_number, plural

if TYPE_CHECKING:
    from pipeline.execution.past import Past

_MOST_FIGURES = 4


@click.command(params=[CATALOG, STAGES, *COMMON])
def runs(stages: Sequence[str], **options: Any) -> None:
    """List a catalog's past results, with the settings that differ and their scores.

    Without stages, it lists the scores, the failures, and the jobs that have led to nothing further.
    """
    from pipeline.execution.past import differing
    from pipeline.report.scores import scores_of

    request = Request(**options)
    with replying(request.as_json, request.debug, {"runs": []}) as report:
        named = {stage._origin.name for name in stages for stage in request.loaded.select(name) if stage._origin}
        current = _current(request)
        found = everything = request.past(current)
        if stages:
            found = [past for past in found if past.stage in stages or past.name in named]
        else:
            found = [past for past in found if not past.folder.startswith("stores/") or past.tags]
            used = {folder for past in found if past.folder for folder in past.sources}
            found = [past for past in found if past.tags or past.folder not in used or scores_of(past.result)]
        states = {past: "current" if past.folder in current else "past" if past.folder else "failed" for past in found}
        report["runs"] = [_entry(past, state) for past, state in states.items()]
    if request.as_json:
        return
    for stage in dict.fromkeys(past.stage for past in found):
        # A failure is told from the stage's successes, also where those are listed only by their scores.
        own = [past for past in found if past.stage == stage]
        peers = own if stages else [past for past in everything if past.stage == stage]
        _print_runs(own, differing(peers), states)
    print(f"{plural(len(found), 'result')}. Name one as STAGE@ID to show, compare, tag or publish it.")


def _current(request: Request) -> set[str]:
    """The past can be listed even where the catalog's sources are gone."""
    try:
        return {node.folder for node in request.plan().nodes if node.manifest}
    except PipelineError as error:
        warnings.warn(f"which results are current is not known: {error}", stacklevel=1)
        return set()


def _entry(past: Past, state: str) -> dict[str, Any]:
    known = {name: value for name, value in past.result.to_json().items() if name in ("key", "url", "metrics", "error")}
    facts = {"id": past.id, "name": past.name, "state": state, "created": past.manifest["created"]}
    return {**facts, "tags": list(past.tags), **known, "settings": past.settings}


def _print_runs(results: Sequence[Past], settings: Sequence[str], states: Mapping[Past, str]) -> None:
    from pipeline.cli.tables import print_table
    from pipeline.report.scores import MODEL, PointSets, scores_of

    scored = {past: [row for row in scores_of(past.result) if row.by == MODEL] for past in results}
    sets = PointSets([row for rows in scored.values() for row in rows])
    figures: dict[Past, dict[str, str]] = {}
    for past, rows in scored.items():
        figures[past] = {f"{r.variable} {name}": text + sets.mark(r) for r in rows for name, text in r.shown.items()}
        if not rows and "tables" not in past.result.details:
            figures[past] = {name: format_number(value) for name, value in past.result.metrics.items()}
    columns = list(dict.fromkeys(name for own in figures.values() for name in own))[:_MOST_FIGURES]
    lines = [
        [
            f"{past.stage}@{past.id}",
            states[past],
            format_minute(past.manifest["created"]),
            ", ".join(past.tags),
            *(past.settings.get(name, "default") for name in settings),
            *(figures[past].get(name, "") for name in columns),
        ]
        for past in results
    ]
    print_table(["result", "state", "finished (UTC)", "tags", *settings, *columns], lines, right=set(columns))
    if sets.note:
        print(sets.note)
