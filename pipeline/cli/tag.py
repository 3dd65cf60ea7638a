"""`pipeline tag`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import CATALOG, COMMON, Request
from pipeline.errors import PipelineError

_WORDS = click.Argument(["words"], nargs=-1, required=True, metavar="STAGE NAME")
_DELETE = click.Option(["--delete"], is_flag=True, help="Remove a tag, given its NAME alone.")


@click.command(params=[CATALOG, _WORDS, _DELETE, *COMMON])
def tag(words: tuple[str, ...], delete: bool, **options: Any) -> None:
    """Name a result, as STAGE@NAME from then on, and keep it and its models from gc.

    STAGE is the current result, or STAGE@ID a past one.
    """
    from pipeline.cache import leases, tags

    if len(words) != (1 if delete else 2):
        raise click.UsageError("give a stage and a name; or with --delete, a name alone")
    request, name = Request(**options), words[-1]
    with replying(request.as_json, request.debug, {"tag": name}) as report:
        cache = request.open_cache()
        if delete:
            tags.remove(cache, name)
        else:
            past = replace(request, stages=words[:1]).result()
            with leases.holding(cache, {"keys": [past.result.key], "families": []}):
                leases.wait_for_collection(cache)
                if not cache.manifest(past.folder):
                    raise PipelineError(f"'{past.name}' has just been removed from the cache", hint="run it again")
                tags.add(cache, name, past.folder)
            report |= {"stage": past.name, "id": past.id}
    if not request.as_json:
        print(f"Removed the tag '{name}'." if delete else f"{past.stage}@{past.id} is now also {past.stage}@{name}.")
