"""Garbage collection: removing what no given catalog and no running job needs."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pipeline.cache import contents, leases
from pipeline.cache.cache import Cache, Record, marker_name
from pipeline.cache.contents import Held
from pipeline.storage import local, urls
from pipeline.storage.access import Entry


@dataclass
class Needs:
    """What must stay. Folders and records are named relative to the cache."""

    folders: set[str] = field(default_factory=set)
    keys: set[str] = field(default_factory=set)
    """Of results whose folder is not known yet: every folder of such a key stays."""
    records: set[str] = field(default_factory=set)
    families: set[str] = field(default_factory=set)
    """Those whose summaries may serve a later fit."""


@dataclass(frozen=True)
class Garbage:
    results: list[Held]
    kept: list[Held]
    leftovers: list[Entry]
    """Records that nothing needs, drafts, and the files of attempts that lost a race or were killed."""
    freed_bytes: int
    live_runs: int


def collect(cache: Cache, needs: Needs, *, delete: bool) -> Garbage:
    """Find the garbage, and with `delete` remove it."""
    contents.require_cache(cache)
    with leases.holding(cache, {"collecting": True}) if delete else contextlib.nullcontext():
        live = leases.live(cache)
        runs = [lease for lease in live.values() if not lease.get("collecting")]
        held, records = contents.results(cache, ("stores", "jobs", "checkpoints")), contents.records(cache)
        names = [name for name in records if name.startswith("partitions/") and name.endswith(".json")]
        found = zip(names, contents.in_parallel(cache, cache.get, names), strict=True)
        markers = {name: marker for name, marker in found if marker}
        wanted = _wanted(held, needs, runs, markers)
        kept, doomed = [h for h in held if h.folder in wanted], [h for h in held if h.folder not in wanted]
        moved, orphans = _rehouse(cache, markers, kept, {item.folder for item in doomed}, busy=bool(runs))
        leftovers = [records[name] for name in orphans]
        if not runs:  # a run's drafts, and the records that it has yet to make, cannot be told from litter
            spared = {*_needed_records(cache, records, needs, kept), *markers, *live}
            leftovers += [entry for name, entry in records.items() if name not in spared]
            leftovers += [entry for item in kept for entry in _litter(item)]
        files = [*leftovers, *(entry for item in doomed for entry in item.files.values())]
        garbage = Garbage(doomed, kept, leftovers, _freed(files), len(runs))
        if delete:
            contents.in_parallel(cache, lambda name: cache.put(name, moved[name]), moved)
            # A result stops existing, for the engine and then for zarr, before any of its data goes.
            for last in ("/manifest.json", "/data.zarr/zarr.json", ""):
                contents.in_parallel(cache, cache.storage.delete, [e.url for e in files if e.url.endswith(last)])
                files = [entry for entry in files if not entry.url.endswith(last)]
            if urls.is_local(cache.url):
                emptied = {item.folder for item in doomed} if runs else {*(item.folder for item in held), "partitions"}
                for folder in emptied:
                    local.prune(f"{cache.url}/{folder}")
    return garbage


def _wanted(held: list[Held], needs: Needs, runs: list[Record], markers: Mapping[str, Record]) -> set[str]:
    keys = needs.keys.union(*(run["keys"] for run in runs))
    families = {family for run in runs for family in run["families"]}
    wanted = {*needs.folders, *(item.folder for item in held if item.key in keys)}
    wanted |= {marker["store"] for name, marker in markers.items() if name.split("/")[1] in families}
    for item in held:
        if item.folder in wanted and item.manifest and "checkpoints" in item.manifest:
            wanted.add(item.manifest["checkpoints"])  # a longer run continues from them
        elif item.area == "checkpoints" and runs:
            wanted.add(item.folder)
    return wanted


def _rehouse(
    cache: Cache, markers: Mapping[str, Record], kept: list[Held], doomed: set[str], busy: bool
) -> tuple[dict[str, Record], list[str]]:
    """Markers pointed at a store that stays, and those of partitions that no such store has."""
    staying = {item.folder for item in kept}
    # While runs go on, a marker may name a store that is newer than the listing.
    homeless = {n: m for n, m in markers.items() if m["store"] in doomed or (not busy and m["store"] not in staying)}
    families, moved = {name.split("/")[1] for name in homeless}, {}
    for item in kept:
        if item.manifest and item.manifest.get("family") in families:
            inventory = cache.get(f"{item.folder}/inventory.json") or {}
            for number, partition in enumerate(inventory.get("partitions", ())):
                name = marker_name(item.manifest["family"], partition["fingerprint"])
                if name in homeless and homeless[name]["objects"] == partition["objects"]:
                    moved[name] = {**homeless[name], "store": item.folder, "number": number}
    return moved, [name for name in homeless if name not in moved]


def _needed_records(cache: Cache, records: Iterable[str], needs: Needs, kept: list[Held]) -> set[str]:
    whole = [name for name in records if name.endswith(".json")]
    # Without its generation, a forced stage would go back to the results that it was forced to replace.
    prefixes = ("generations/", "names/", *(f"summaries/{family}/" for family in needs.families))
    pointers = contents.in_parallel(cache, cache.get, [name for name in whole if name.startswith("names/")])
    keys = {*(pointer["key"] for pointer in pointers if pointer), *(item.key for item in kept)}
    return {*needs.records, *(n for n in whole if n.startswith(prefixes)), *(f"recipes/{key}.json" for key in keys)}


def _litter(item: Held) -> list[Entry]:
    names = [name for name in item.files if name.endswith(local.PARTIAL)]
    if item.area == "jobs" and item.manifest:
        names += [name for name in item.files if "/" in name and not name.startswith(f"{item.manifest['path']}/")]
    return [item.files[name] for name in dict.fromkeys(names)]


def _freed(files: list[Entry]) -> int:
    """A hard-linked file frees its space only with its last name."""
    total, seen = 0, collections.Counter[int]()
    for entry in files:
        if not urls.is_local(entry.url):
            total += entry.size
            continue
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(entry.url)
            seen[status.st_ino] += 1
            total += status.st_size if seen[status.st_ino] == status.st_nlink else 0
    return total
