"""`pipeline gc`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click

from pipeline.cli.ls import describe_held, print_held
from pipeline.cli.reply import replying
from pipeline.cli.request import COMMON, Request
from pipeline.errors import ConfigError
from pipeline.storage import urls
from pipeline.units import format_bytes, plural

_CATALOGS = click.Argument(["catalogs"], nargs=-1, type=click.Path(), metavar="[CATALOG]...")
_DELETE = click.Option(["--delete/--dry-run"], help="Delete, or only say what would go.  [default: dry-run]")
_LAST_MODELS = click.Option(
    ["--last-models"], is_flag=True, help="Also take each stage's last model, unless it is current in these catalogs."
)


@click.command(params=[_CATALOGS, _DELETE, _LAST_MODELS, *COMMON])
def gc(catalogs: Sequence[str], delete: bool, last_models: bool, **options: Any) -> None:
    """Delete what neither these catalogs nor a running job needs."""
    from pipeline.cache.collect import collect
    from pipeline.execution.needs import needs_of

    request = Request(**options)
    with replying(request.as_json, request.debug) as report:
        if not catalogs and not request.cache:
            hint = "name every catalog whose results must stay; or give --cache alone, to empty that cache"
            raise ConfigError("gc needs to know what to keep", hint=hint)
        plans = [replace(request, catalog=path).plan() for path in catalogs]
        cache = plans[0].cache if plans else request.open_cache()
        if len(places := {urls.redact(plan.cache.url) for plan in plans}) > 1:
            message = f"the catalogs use different caches: {', '.join(sorted(places))}"
            raise ConfigError(message, hint="collect each cache by itself, or choose one with --cache")
        needs = replace(needs_of(plans), last_models=bool(plans) and not last_models)
        garbage = collect(cache, needs, delete=delete)
        report |= {
            "deleted": delete,
            "garbage": [describe_held(cache, item) for item in garbage.results],
            "kept": [describe_held(cache, item) for item in garbage.kept],
            "last_models": [describe_held(cache, item) for item in garbage.last_models],
            "leftover_files": len(garbage.leftovers),
            "freed_bytes": garbage.freed_bytes,
            "live_runs": garbage.live_runs,
        }
    if request.as_json:
        return
    print_held(report["garbage"])
    for entry in report["last_models"]:
        print(
            f"The last model of '{entry['name']}' is kept, though it is not current here; --last-models takes it too."
        )
    what = f"{plural(len(garbage.results), 'result')} and {plural(len(garbage.leftovers), 'leftover file')}"
    running = f", some for {plural(garbage.live_runs, 'run')} in progress" if garbage.live_runs else ""
    kept = f"{plural(len(garbage.kept), 'result')} kept{running}"
    size = format_bytes(garbage.freed_bytes)
    if not garbage.results and not garbage.leftovers:
        print(f"Nothing to delete; {kept}.")
    elif delete:
        print(f"Deleted {what}, freeing {size}; {kept}.")
    else:
        print(f"Would delete {what}, freeing {size}; {kept}.\nThis was a dry run. Add --delete to do it.")
