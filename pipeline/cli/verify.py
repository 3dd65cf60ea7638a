"""`pipeline verify`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import COMMON, OPTIONAL_CATALOG, STAGES, Request
from pipeline.storage import urls
from pipeline.units import format_bytes, plural

if TYPE_CHECKING:
    from pipeline.cache.verify import Damage

_REPAIR = click.Option(["--repair"], is_flag=True, help="Drop what is damaged, so that the next run makes it again.")


@click.command(params=[OPTIONAL_CATALOG, STAGES, _REPAIR, *COMMON])
def verify(repair: bool, **options: Any) -> None:
    """Check every byte of a catalog's results, or of a whole cache.

    Exits with 1 if it finds damage and does not repair it.
    """
    from pipeline.cache import contents
    from pipeline.cache import verify as checks
    from pipeline.execution.needs import needs_of

    request = Request(**options)
    with replying(request.as_json, request.debug) as report:
        cache = request.open_cache()
        contents.require_cache(cache)
        held = contents.results(cache)
        damages = checks.check_records(cache, held)
        if damages and repair:
            checks.repair(cache, damages, held)
            held = contents.results(cache)
        checked = []
        if repair or not damages:  # a plan would stop at a damaged record
            needed = needs_of([request.plan()]).folders if request.catalog else {item.folder for item in held}
            checked = [item for item in held if item.manifest and item.folder in needed]
            damaged_files = checks.check_results(cache, checked)
            if repair:
                checks.repair(cache, damaged_files, held)
            damages += damaged_files
        report["checked"] = {"results": len(checked), "bytes": sum(item.size for item in checked)}
        report["damage"] = [_describe_damage(cache.url, damage) for damage in damages]
        report["repaired"] = repair and bool(damages)
    if not request.as_json:
        _print_verdict(report)
    if damages and not repair:
        sys.exit(1)


def _describe_damage(root: str, damage: Damage) -> dict[str, Any]:
    manifest = (damage.result and damage.result.manifest) or {}
    return {
        "stage": manifest.get("name"),
        "partition": damage.item.partition if damage.item else None,
        "url": urls.redact(f"{root}/{damage.name}"),
        "problem": damage.problem,
    }


def _print_verdict(report: dict[str, Any]) -> None:
    for damage in report["damage"]:
        stage = f"stage '{damage['stage']}'" if damage["stage"] else "the cache"
        partition = "" if damage["partition"] is None else f", partition {damage['partition']}"
        print(f"{stage}{partition}: {damage['url']} {damage['problem']}")
    checked = f"Checked {plural(report['checked']['results'], 'result')} ({format_bytes(report['checked']['bytes'])})"
    count = plural(len(report["damage"]), "damaged object")
    if report["repaired"]:
        print(f"{checked}, and dropped {count}. The next run makes them again, and reuses the rest.")
    elif report["damage"]:
        print(f"Found {count}. Drop them with --repair; the next run then makes them again.")
    else:
        print(f"{checked}: no damage.")
