"""What a local path is called in keys: by the name that it had when the cache first met it.

A cache remembers every place that it has been at. Once `/old/.pipeline` has become `/new/.pipeline`, the folder
`/new/data` lies where `/old/data` lay as seen from the cache, and so takes that name. A name says nothing of what a
file holds; `ledger.py` does that.
"""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from pipeline.arrays import serial
from pipeline.cache import contents
from pipeline.cache.cache import Cache
from pipeline.storage import urls

_RECORD = f"files/{serial.digest('places')}.json"


class Places:
    """Each of its tables only ever gains entries, so a path keeps the name that it was once given."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._saved = b""

    def table(self, name: str) -> dict[str, Any]:
        """A part of the record, which `save` stores."""
        return self._tables.setdefault(name, {})

    def of_folder(self, folder: str, url: str) -> str:
        """The name of the folder that a path or pattern starts in. It outlasts a move together with the cache."""
        known = self.table("folders")
        if folder not in known:
            self._find_earlier_home(url)
            guesses = list(_as_seen_from(folder, self._cache.url, self.table("homes")))
            exact = (known[guess] for guess in guesses if guess in known)
            near = (guess for guess in guesses if any(_overlap(guess, other) for other in known))
            known[folder] = next(exact, None) or next(near, folder)
        if _project_of(folder, self._cache.url):
            self.table("homes").setdefault(self._cache.url, None)
        name: str = known[folder]
        return name

    def of_field(self, url: str, project: str) -> str:
        """The name of a path whose content is in the key too. It also outlasts a move without the cache."""
        known, folder = self.table("fields"), folder_of(url)
        if url not in known:
            name = rebased(url, folder, self.of_folder(folder, url))
            if name == url and url not in self.table("earlier"):
                guesses = _as_seen_from(url, project, self.table("projects"))
                name = next((known[guess] for guess in guesses if guess in known), url)
            known[url] = name
        if project:
            self.table("projects").setdefault(project, None)
        return str(known[url])

    def save(self) -> None:
        """Add what is new to the record, to which another run may have added meanwhile."""
        if not self._saved or serial.dumps(self._filled()) == self._saved:
            return
        for name, theirs in (self._cache.get(_RECORD) or {}).items():
            self._tables[name] = {**theirs, **self.table(name)}
        self._cache.put(_RECORD, self._filled())
        self._saved = serial.dumps(self._filled())

    def _filled(self) -> dict[str, dict[str, Any]]:
        return {name: table for name, table in sorted(self._tables.items()) if table}

    @cached_property
    def _tables(self) -> dict[str, dict[str, Any]]:
        stored: dict[str, dict[str, Any]] = self._cache.get(_RECORD) or {}
        self._saved = serial.dumps(stored)
        return stored or self._from_recipes()

    def _from_recipes(self) -> dict[str, dict[str, Any]]:
        """A cache of an earlier release has no record, but its recipes have the paths that its keys were made from."""
        recipes = contents.in_parallel(self._cache, self._cache.get, self._cache.names("recipes"))
        paths = dict.fromkeys(path for recipe in recipes if recipe for path in _paths_in(recipe["fields"]))
        starts = [_start_of(path) for path in paths]
        folders = {folder: folder for start in starts for folder in (start, os.path.dirname(start))}
        return {"earlier": paths, "folders": folders, "copies": dict(folders)}

    def _find_earlier_home(self, url: str) -> None:
        """Where such a cache was, if it has moved: a path of those recipes ends as `url` does within the project."""
        if not (project := _project_of(url, self._cache.url)):
            return
        for path in self.table("earlier"):
            before = path.removesuffix(url[len(project) :])
            if not path.endswith(url[len(project) :]) or not before or urls.contains(project, before):
                continue
            home = rebased(self._cache.url, project, before)
            # Data that is still there, with no cache beside it, is another dataset of the same name.
            if not os.path.exists(_start_of(path)) or os.path.exists(f"{home}/chunkline.json"):
                self.table("homes").setdefault(home, None)


def folder_of(url: str) -> str:
    """The folder that a path or a pattern names, or else the one that it starts in."""
    start = url if os.path.exists(url) else _start_of(url)
    return start if start != url or os.path.isdir(url) else os.path.dirname(url)


def rebased(path: str, old: str, new: str) -> str:
    """What a path in or at `old` becomes when that moves to `new`."""
    return path if old == new else (new.rstrip("/") + path[len(old.rstrip("/")) :] or "/")


def _start_of(pattern: str) -> str:
    """The part of a pattern before its first wildcard. Folders that exist are taken literally, brackets and all."""
    while glob.has_magic(pattern) and not os.path.isdir(pattern):
        pattern = os.path.dirname(pattern)
    return pattern


def _as_seen_from(path: str, anchor: str, former_anchors: Iterable[str]) -> Iterator[str]:
    """Where a path was, if it has moved together with `anchor`."""
    if not _project_of(path, anchor):
        return
    way = os.path.relpath(path, anchor)
    for former in former_anchors:
        if (guess := os.path.normpath(os.path.join(former, way))) != path:
            yield guess


def _project_of(path: str, anchor: str) -> str:
    """The folder that holds both; empty if none does. A cache behind a link is not held, as projects may share it."""
    if not os.path.isabs(anchor) or (project := os.path.commonpath([path, anchor])) == "/":
        return ""
    return project if os.path.realpath(anchor) == rebased(anchor, project, os.path.realpath(project)) else ""


def _overlap(a: str, b: str) -> bool:
    return urls.contains(a, b) or urls.contains(b, a)


def _paths_in(part: Any) -> Iterator[str]:
    if isinstance(part, str) and os.path.isabs(part):
        yield part
    elif isinstance(part, Mapping | list):
        for inner in part.values() if isinstance(part, Mapping) else part:
            yield from _paths_in(inner)
