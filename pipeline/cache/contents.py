"""What a cache holds, as found by listing it. Only names of the cache's own form are ever reported."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from pipeline.cache.cache import Cache, Record
from pipeline.errors import ConfigError, DataError
from pipeline.storage import urls
from pipeline.storage.entries import Entry
from pipeline.units import cores

Item = TypeVar("Item")
Value = TypeVar("Value")

RECORD_AREAS = (
    "partitions",
    "fits",
    "summaries",
    "templates",
    "notes",
    "files",
    "recipes",
    "names",
    "generations",
    "runs",
    "failures",
)
_LOCAL_THREADS, _REMOTE_THREADS = 8, 16

_KEY, _DRAFT = "[0-9a-f]{32}", r"(\.[0-9a-f]{12}\.partial)?"
_FOLDER = re.compile(rf"{_KEY}(-[0-9a-f]{{12}})?")
_OWNED = {
    "stores": re.compile(rf"data\.zarr/.+|(manifest|inventory|schema)\.json{_DRAFT}"),
    "jobs": re.compile(rf"[0-9a-f]{{12}}/.+|manifest\.json{_DRAFT}"),
    "checkpoints": re.compile(r"[0-9a-f]{12}/.+"),
}
_RECORD = re.compile(rf"\w+/({_KEY}/)?({_KEY}|(\d{{6}}-)?[0-9a-f]{{12}})\.json{_DRAFT}")


@dataclass(frozen=True)
class Held:
    """A store, a job's folder or a series of checkpoints."""

    folder: str
    manifest: Record | None
    """None if it is unfinished, or if its manifest cannot be read."""
    size: int

    @property
    def area(self) -> str:
        return self.folder.partition("/")[0]

    @property
    def key(self) -> str:
        return self.folder.partition("/")[2].partition("-")[0]


def require_cache(cache: Cache) -> None:
    if cache.get("chunkline.json") is None:
        raise ConfigError(
            f"there is no cache at {urls.redact(cache.url)}",
            hint="check --cache; a cache has a chunkline.json from its first run on",
        )
    cache.check_format()


def results(cache: Cache, areas: Iterable[str] = ("stores", "jobs")) -> list[Held]:
    """A finished result is described by its manifest, so that its objects, which may be millions, are not listed."""

    def look(folder: str) -> Held | None:
        try:
            manifest = cache.manifest(folder)
        except DataError:
            manifest = None
        if manifest:
            return Held(folder, manifest, manifest["bytes"])
        sizes = [entry.size for _, entry in files(cache, folder)]
        return Held(folder, None, sum(sizes)) if sizes else None

    names = ((area, name) for area in areas for name in cache.storage.folders(f"{cache.url}/{area}"))
    folders = [f"{area}/{name}" for area, name in names if _FOLDER.fullmatch(name)]
    return [held for held in in_parallel(cache, look, folders) if held]


def folder_of_run(cache: Cache, run: str) -> str:
    """The URL of a finished training's model. A run that was made longer keeps its id, and the longest counts."""
    require_cache(cache)
    finished = [(held.folder, held.manifest) for held in results(cache, ["jobs"]) if held.manifest]
    found = [(folder, manifest) for folder, manifest in finished if manifest["details"].get("run") == run]
    if not found:
        hint = "give the `cache` that it ran with; of a run that has not finished there are only checkpoints"
        raise ConfigError(f"no finished run in {urls.redact(cache.url)} has the id {run}", hint=hint)
    folder, manifest = max(found, key=lambda own: own[1]["metrics"].get("steps", 0))
    return f"{cache.url}/{folder}/{manifest['path']}"


def files(cache: Cache, folder: str) -> Iterator[tuple[str, Entry]]:
    """A result's files and drafts, with their names within its folder."""
    root, owned = f"{cache.url}/{folder}", _OWNED[folder.partition("/")[0]]
    for entry in cache.storage.scan(root, literal=True):
        if owned.fullmatch(name := entry.url[len(root) + 1 :]):
            yield name, entry


def records(cache: Cache) -> dict[str, Entry]:
    """The small records outside any result's folder, with the drafts of them that a kill left."""
    entries = (entry for area in RECORD_AREAS for entry in cache.storage.scan(f"{cache.url}/{area}", literal=True))
    return {name: entry for entry in entries if _RECORD.fullmatch(name := entry.url[len(cache.url) + 1 :])}


def in_parallel(cache: Cache, task: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
    """The values in order, as they are asked for. Only a few items are taken ahead, however many there are."""
    threads = min(cores(), _LOCAL_THREADS) if urls.is_local(cache.url) else _REMOTE_THREADS
    pool, started = ThreadPoolExecutor(threads), collections.deque[Future[Value]]()
    try:
        for item in items:
            started.append(pool.submit(task, item))
            if len(started) > 4 * threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def for_each(cache: Cache, task: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Run a task on every item, in parallel."""
    for _ in in_parallel(cache, task, items):
        pass
