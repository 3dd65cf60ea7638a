"""What a cache holds, as found by listing it. Only names of the cache's own form are ever reported."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from pipeline.cache.cache import Cache, Record
from pipeline.errors import ConfigError, DataError
from pipeline.storage import urls
from pipeline.storage.access import Entry
from pipeline.units import cores

Item = TypeVar("Item")
Value = TypeVar("Value")

RECORD_AREAS = ("partitions", "fits", "summaries", "templates", "notes", "recipes", "names", "generations", "runs")

_KEY, _DRAFT = "[0-9a-f]{32}", r"(\.[0-9a-f]{12}\.partial)?"
_FOLDER = rf"{_KEY}(?:-[0-9a-f]{{12}})?"
_OWNED = {
    "stores": re.compile(rf"(stores/{_FOLDER})/(data\.zarr/.+|(manifest|inventory|schema)\.json{_DRAFT})"),
    "jobs": re.compile(rf"(jobs/{_FOLDER})/([0-9a-f]{{12}}/.+|manifest\.json{_DRAFT})"),
    "checkpoints": re.compile(rf"(checkpoints/{_KEY})/[0-9a-f]{{12}}/.+"),
}
_RECORD = re.compile(rf"\w+/({_KEY}/)?({_KEY}|(\d{{6}}-)?[0-9a-f]{{12}})\.json{_DRAFT}")


@dataclass(frozen=True)
class Held:
    """A store, a job's folder or a series of checkpoints."""

    folder: str
    files: dict[str, Entry]
    """By their names within the folder."""
    manifest: Record | None
    """None if it is unfinished, or if its manifest cannot be read."""

    @property
    def area(self) -> str:
        return self.folder.partition("/")[0]

    @property
    def key(self) -> str:
        return self.folder.partition("/")[2].partition("-")[0]

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files.values())


def require_cache(cache: Cache) -> None:
    if cache.get("chunkline.json") is None:
        raise ConfigError(
            f"there is no cache at {urls.redact(cache.url)}",
            hint="check --cache; a cache has a chunkline.json from its first run on",
        )
    cache.check_format()


def results(cache: Cache, areas: Iterable[str] = ("stores", "jobs")) -> list[Held]:
    folders: dict[str, dict[str, Entry]] = {}
    for area in areas:
        for name, entry in _list(cache, area).items():
            if match := _OWNED[area].fullmatch(name):
                folders.setdefault(match[1], {})[name[len(match[1]) + 1 :]] = entry

    def look(folder: str) -> Held:
        try:
            manifest = cache.manifest(folder) if "manifest.json" in folders[folder] else None
        except DataError:
            manifest = None
        return Held(folder, folders[folder], manifest)

    return in_parallel(cache, look, folders)


def records(cache: Cache) -> dict[str, Entry]:
    """The small records outside any result's folder, with the drafts of them that a kill left."""
    listed = {name: entry for area in RECORD_AREAS for name, entry in _list(cache, area).items()}
    return {name: entry for name, entry in listed.items() if _RECORD.fullmatch(name)}


def in_parallel(cache: Cache, task: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    pool = ThreadPoolExecutor(min(cores(), 8) if urls.is_local(cache.url) else 8)
    try:
        return list(pool.map(task, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _list(cache: Cache, area: str) -> dict[str, Entry]:
    entries = cache.storage.walk(f"{cache.url}/{area}", literal=True)
    return {entry.url[len(cache.url) + 1 :]: entry for entry in entries}
