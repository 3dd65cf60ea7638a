"""`pipeline verify`, `gc` and `publish`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipeline.cache import collect, contents, publish, verify
from pipeline.cli import tables
from pipeline.cli.looking import describe_held
from pipeline.cli.reply import replying
from pipeline.cli.request import Request, not_stored, only_target
from pipeline.errors import ConfigError
from pipeline.execution.needs import needs_of
from pipeline.storage import urls
from pipeline.units import format_bytes, plural

_FILE_SUFFIXES = (".nc", ".nc4", ".h5", ".hdf5", ".csv", ".npy", ".npz", ".pt", ".pt2", ".safetensors", ".zip")


def verify_cache(request: Request, repair: bool) -> None:
    with replying(request.as_json, request.debug) as report:
        catalog = request.load() if request.catalog else None
        cache = request.open_cache(catalog)
        contents.require_cache(cache)
        held, checked = contents.results(cache), []
        if (damages := verify.check_records(cache, held)) and repair:
            verify.repair(cache, damages, held)
            held = contents.results(cache)
        if repair or not damages:
            needed = needs_of([request.plan(catalog)]).folders if catalog else {item.folder for item in held}
            checked = [item for item in held if item.manifest and item.folder in needed]
            found = verify.check_results(cache, checked)
            if repair:
                verify.repair(cache, found, held)
            damages += found
        report["checked"] = {"results": len(checked), "bytes": sum(item.size for item in checked)}
        report["damage"] = [_describe_damage(cache.url, damage) for damage in damages]
        report["repaired"] = repair and bool(damages)
    if not request.as_json:
        _print_verdict(report)
    if damages and not repair:
        sys.exit(1)


def _describe_damage(root: str, damage: verify.Damage) -> dict[str, Any]:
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


def collect_garbage(request: Request, catalogs: Sequence[str], delete: bool) -> None:
    with replying(request.as_json, request.debug) as report:
        if not catalogs and not request.cache:
            hint = "name every catalog whose results must stay; or give --cache alone, to empty that cache"
            raise ConfigError("gc needs to know what to keep", hint=hint)
        requests = [replace(request, catalog=path) for path in catalogs]
        plans = [one.plan(one.load()) for one in requests]
        cache = plans[0].cache if plans else request.open_cache(None)
        if len(places := {urls.redact(plan.cache.url) for plan in plans}) > 1:
            message = f"the catalogs use different caches: {', '.join(sorted(places))}"
            raise ConfigError(message, hint="collect each cache by itself, or choose one with --cache")
        garbage = collect.collect(cache, needs_of(plans), delete=delete)
        report |= {
            "deleted": delete,
            "garbage": [describe_held(cache, item) for item in garbage.results],
            "kept": [describe_held(cache, item) for item in garbage.kept],
            "leftover_files": len(garbage.leftovers),
            "freed_bytes": garbage.freed_bytes,
            "live_runs": garbage.live_runs,
        }
    if request.as_json:
        return
    if garbage.results:
        tables.print_held(report["garbage"])
    what = f"{plural(len(garbage.results), 'result')} and {plural(len(garbage.leftovers), 'leftover file')}"
    running = f", some for {plural(garbage.live_runs, 'run')} in progress" if garbage.live_runs else ""
    kept, size = f"{plural(len(garbage.kept), 'result')} kept{running}", format_bytes(garbage.freed_bytes)
    if not garbage.results and not garbage.leftovers:
        print(f"Nothing to delete; {kept}.")
    elif delete:
        print(f"Deleted {what}, freeing {size}; {kept}.")
    else:
        print(f"Would delete {what}, freeing {size}; {kept}.\nThis was a dry run. Add --delete to do it.")


def publish_result(request: Request, destination: str) -> None:
    with replying(request.as_json, request.debug) as report:
        plan = request.plan(request.load())
        node, url = only_target(plan), urls.absolute(destination)
        if url.lower().endswith(_FILE_SUFFIXES):
            hint = "name a folder, such as out.zarr; for netCDF, then call xarray.open_zarr(folder).to_netcdf(file)"
            raise ConfigError(f"{urls.redact(destination)} names a file, but a result is a folder", hint=hint)
        if not node.manifest:
            raise not_stored(node, plan)
        size = publish.publish(plan.cache, node.folder, node.manifest, url)
        report |= {"stage": node.name, "key": node.key, "url": urls.redact(url), "bytes": size}
    if not request.as_json:
        print(f"Published '{node.name}' ({format_bytes(size)}) to {report['url']}")
