"""Garbage collection: removing what no given catalog and no running job needs.

Beside current results it keeps the stores whose partitions a next run would reuse, last models, tagged results and
the models behind them, the catalogs' checkpoints, whatever is leased, `tracking/`, and files that are not the cache's
own.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.arrays import serial
from pipeline.cache import contents, leases, tags
from pipeline.cache.cache import Cache, Record, marker_name, pointer_name, recipe_name
from pipeline.cache.contents import Held
from pipeline.cache.inventory import Inventory, Shards
from pipeline.cache.store import GROUP
from pipeline.graph.stage import unswept
from pipeline.storage import local, s3, urls
from pipeline.storage.entries import Entry

_MODEL = "model.json"
"""The file that tells a model's folder from any other job's."""


@dataclass
class Needs:
    """What must stay. Folders and records are named relative to the cache."""

    folders: set[str] = field(default_factory=set)
    keys: set[str] = field(default_factory=set)
    """The keys of results whose folder is not known yet: every folder of such a key stays."""
    records: set[str] = field(default_factory=set)
    families: set[str] = field(default_factory=set)
    """The families whose summaries may serve a later fit."""
    untrained: set[tuple[str, str]] = field(default_factory=set)
    """The catalog and the name of each job that has no current result. If it has had a model, the last one stays."""
    jobs: set[tuple[str, str]] = field(default_factory=set)
    """The catalog and the name of every job. The last model of any other stage stays too."""
    last_models: bool = True
    """Whether the last models stay at all."""


@dataclass(frozen=True)
class Garbage:
    results: list[Held]
    kept: list[Held]
    last_models: list[Held]
    """Those of `kept` that are not current in the given catalogs."""
    leftovers: list[Entry]
    """Records that nothing needs, drafts, and the files of attempts that lost a race or were killed."""
    freed_bytes: int
    live_runs: int


class _Marker(NamedTuple):
    """As much of a marker as deciding its fate takes, since a cache may have millions."""

    store: str
    shards: str
    """A digest of its shards' sizes and digests."""


def collect(cache: Cache, needs: Needs, *, delete: bool) -> Garbage:
    """Find the garbage, and with `delete` remove it."""
    contents.require_cache(cache)
    with leases.holding(cache, {"collecting": True}) if delete else contextlib.nullcontext():
        live = leases.live(cache)
        runs = [lease for lease in live.values() if not lease.get("collecting") and "reading" not in lease]
        held = contents.results(cache, ("stores", "jobs", "checkpoints"))
        records = contents.records(cache)
        markers = _markers(cache, records)
        wanted = _wanted(held, needs, runs, markers) | tags.kept_folders(cache)
        wanted |= {folder for lease in live.values() for folder in lease.get("reading", ())}
        last_models = [item for item in _last_models(cache, held, needs) if item.folder not in wanted]
        wanted |= {item.folder for item in last_models}
        kept = [item for item in held if item.folder in wanted]
        doomed = [item for item in held if item.folder not in wanted]
        moved, orphans = _redirect(cache, markers, kept, {item.folder for item in doomed}, busy=bool(runs))
        leftovers = [records[name] for name in orphans]
        if not runs:  # a run's drafts, and the records that it has yet to make, cannot be told from litter
            spared = {*_needed_records(cache, records, needs, kept), *markers, *live}
            leftovers += [entry for name, entry in records.items() if name not in spared]
            leftovers += [entry for item in kept for entry in _litter(cache, item)]
        garbage = Garbage(doomed, kept, last_models, leftovers, _freed(cache, doomed, leftovers), len(runs))
        if delete:
            contents.for_each(cache, lambda name: cache.put(name, {**cache.get(name), **moved[name]}), moved)
            _delete(cache, doomed, leftovers)
            if urls.is_local(cache.url):
                emptied = {item.folder for item in doomed} if runs else {*(item.folder for item in held), "partitions"}
                for folder in emptied:
                    local.prune(f"{cache.url}/{folder}")
    return garbage


def _markers(cache: Cache, records: Iterable[str]) -> dict[str, _Marker]:
    names = [name for name in records if name.startswith("partitions/") and name.endswith(".json")]
    markers = zip(names, contents.in_parallel(cache, cache.get, names), strict=True)
    return {name: _Marker(sys.intern(m["store"]), _digest(m["objects"])) for name, m in markers if m}


def _digest(shards: Shards) -> str:
    return serial.digest(sorted(shards.items()))


def _wanted(held: list[Held], needs: Needs, runs: list[Record], markers: Mapping[str, _Marker]) -> set[str]:
    keys = needs.keys.union(*(run["keys"] for run in runs))
    families = {family for run in runs for family in run["families"]}
    wanted = {*needs.folders, *(item.folder for item in held if item.key in keys)}
    wanted |= {marker.store for name, marker in markers.items() if name.split("/")[1] in families}
    for item in held:
        if item.folder in wanted and item.manifest and "checkpoints" in item.manifest:
            wanted.add(item.manifest["checkpoints"])  # a longer run continues from them
        elif item.area == "checkpoints" and runs:
            wanted.add(item.folder)
    return wanted


def _last_models(cache: Cache, held: list[Held], needs: Needs) -> list[Held]:
    if not needs.last_models:
        return []
    models = [item for item in held if item.manifest and _MODEL in item.manifest.get("files", ())]
    last = _last_of_untrained(models, needs.untrained) | _last_of_others(cache, models, needs.jobs)
    return [item for item in models if item.folder in last]


def _last_of_untrained(models: list[Held], untrained: Iterable[tuple[str, str]]) -> set[str]:
    """After a change to a stage's sweep or to its catalog's name, that is the last of the nearest name."""
    last: set[str] = set()
    for catalog, name in sorted(untrained):
        ranked = [
            ((made.get("catalog", catalog) == catalog, made["name"] == name, made["created"]), item)
            for item in models
            if (made := item.manifest) and unswept(made["name"]) == unswept(name)
        ]
        best = max((rank for rank, _ in ranked), default=None)
        last |= {item.folder for rank, item in ranked if rank == best}  # times are known to a second
    return last


def _last_of_others(cache: Cache, models: list[Held], jobs: set[tuple[str, str]]) -> set[str]:
    """The models that last ran under any other name: in another catalog, in Python, or in a stage that is gone."""
    stages = {(catalog, unswept(name)) for catalog, name in jobs}
    catalogs, trained = {catalog for catalog, _ in jobs}, {item.manifest["name"] for item in models if item.manifest}
    variants = {(catalog, name) for catalog in catalogs for name in trained if (catalog, unswept(name)) in stages}
    others = set(cache.names("names")) - {pointer_name(*job) for job in jobs | variants}
    return {pointer["folder"] for pointer in contents.in_parallel(cache, cache.get, others) if pointer}


def _redirect(
    cache: Cache, markers: Mapping[str, _Marker], kept: list[Held], doomed: set[str], busy: bool
) -> tuple[dict[str, Record], list[str]]:
    """Point markers whose store goes at an equal partition that stays. Returns those changes, and the other markers."""
    staying = {item.folder for item in kept}
    # While runs go on, a marker may name a store that is newer than the listing.
    orphans = {n: m for n, m in markers.items() if m.store in doomed or (not busy and m.store not in staying)}
    families = {name.split("/")[1] for name in orphans}
    moved = {}
    for item in kept:
        if item.manifest and item.manifest.get("family") in families:
            inventory = Inventory.of(cache, item.folder) or Inventory()
            for number, fingerprint in enumerate(inventory.fingerprints):
                name = marker_name(item.manifest["family"], fingerprint)
                if name in orphans and orphans[name].shards == _digest(inventory.shards(number)):
                    moved[name] = {"store": item.folder, "number": number}
    return moved, [name for name in orphans if name not in moved]


def _needed_records(cache: Cache, records: Iterable[str], needs: Needs, kept: list[Held]) -> set[str]:
    whole = [name for name in records if name.endswith(".json")]
    # Without its generation, a forced stage would go back to the results that it was forced to replace.
    prefixes = ("generations/", "names/", *(f"summaries/{family}/" for family in needs.families))
    prefixes += ("files/",) if kept or needs.families else ()  # all keys of local files rest on these
    pointers = contents.in_parallel(cache, cache.get, [name for name in whole if name.startswith("names/")])
    keys = {*(pointer["key"] for pointer in pointers if pointer), *(item.key for item in kept)}
    return {*needs.records, *(n for n in whole if n.startswith(prefixes)), *map(recipe_name, keys)}


def _litter(cache: Cache, item: Held) -> Iterator[Entry]:
    """Drafts, which only a disk has, and the files of a finished job's other attempts."""
    winner = f"{item.manifest['path']}/" if item.area == "jobs" and item.manifest else ""
    if not winner and not urls.is_local(cache.url):
        return
    for name, entry in contents.files(cache, item.folder):
        if name.endswith(local.PARTIAL) or ("/" in name and not name.startswith(winner)):
            yield entry


def _files(cache: Cache, doomed: list[Held], leftovers: list[Entry]) -> Iterator[Entry]:
    yield from leftovers
    yield from (entry for item in doomed for _, entry in contents.files(cache, item.folder))


def _freed(cache: Cache, doomed: list[Held], leftovers: list[Entry]) -> int:
    """A hard-linked file frees its space only with its last name."""
    if not urls.is_local(cache.url):
        return sum(item.size for item in doomed) + sum(entry.size for entry in leftovers)
    total, seen = 0, collections.Counter[int]()
    for entry in _files(cache, doomed, leftovers):
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(entry.url)
            seen[status.st_ino] += 1
            total += status.st_size if seen[status.st_ino] == status.st_nlink else 0
    return total


def _delete(cache: Cache, doomed: list[Held], leftovers: list[Entry]) -> None:
    # A result stops existing, for the engine and then for zarr, before any of its data goes.
    contents.for_each(cache, cache.delete, [f"{h.folder}/manifest.json" for h in doomed if h.area != "checkpoints"])
    contents.for_each(cache, cache.delete, [f"{h.folder}/{GROUP}/zarr.json" for h in doomed if h.area == "stores"])
    left = (entry.url for entry in _files(cache, doomed, leftovers))
    batches = iter(lambda: list(itertools.islice(left, s3.MOST_DELETED)), [])
    contents.for_each(cache, cache.storage.delete_all, batches)
