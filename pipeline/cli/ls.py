"""`pipeline ls`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import COMMON, OPTIONAL_CATALOG, Request
from pipeline.storage import urls
from pipeline.units import format_bytes, format_minute, format_number, plural

if TYPE_CHECKING:
    from pipeline.cache.cache import Cache, Record
    from pipeline.cache.contents import Held

_KINDS = {"stores": "store", "jobs": "job", "checkpoints": "checkpoints"}


@click.command(params=[OPTIONAL_CATALOG, *COMMON])
def ls(**options: Any) -> None:
    """List what a cache holds, marking a catalog's current results."""
    from pipeline.cache import contents, leases, tags

    request = Request(**options)
    with replying(request.as_json, request.debug, {"results": []}) as report:
        cache = request.open_cache()
        cache.check_format()
        nodes = request.plan().nodes if request.catalog else []
        current = {node.folder: node.name for node in nodes if node.manifest}
        tagged = tags.by_name(cache)
        running = leases.running(cache)
        for item in contents.results(cache, _KINDS):
            entry = describe_held(cache, item)
            if item.folder in current:
                entry |= {"name": current[item.folder], "state": "current"}
            elif not item.manifest and item.key in running:
                entry |= {"name": running[item.key], "state": "running"}
            if own_tags := [name for name, folder in tagged.items() if folder == item.folder]:
                entry["tags"] = own_tags
            report["results"].append(entry)
        order = [node.name for node in nodes]
        report["results"].sort(key=lambda e: (e["created"] or "~", order.index(e["name"]) if e["name"] in order else 0))
    if not request.as_json:
        print_held(report["results"])
        print(f"{plural(len(report['results']), 'result')} in {urls.redact(cache.url)}")


def describe_held(cache: Cache, item: Held) -> Record:
    """One entry of the JSON that `ls` and `gc` print."""
    manifest = item.manifest or {}
    return {
        "name": manifest.get("name"),
        "kind": _KINDS[item.area],
        "key": item.key,
        "state": "stored" if manifest or item.area == "checkpoints" else "unfinished",
        "rows": manifest.get("rows"),
        "bytes": item.size,
        "created": manifest.get("created"),
        "url": urls.redact(f"{cache.url}/{item.folder}/{manifest.get('path', '')}".removesuffix("/")),
    }


def print_held(entries: Sequence[Record]) -> None:
    from pipeline.cli.tables import print_table

    rows = []
    for entry in entries:
        count = "" if entry["rows"] is None else format_number(entry["rows"])
        size = format_bytes(entry["bytes"])
        created = format_minute(entry["created"] or "")
        rows.append([entry["name"] or "", entry["state"], entry["kind"], entry["key"][:12], count, size, created])
        rows[-1].append(", ".join(entry.get("tags", ())))
    print_table(
        ["stage", "state", "kind", "key", "rows", "size", "created (UTC)", "tags"], rows, right={"rows", "size"}
    )
