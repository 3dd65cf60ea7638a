"""Tags: names that a user gives to results. `gc` keeps a tagged result, and the models that it was made from."""

from __future__ import annotations

import re

from pipeline.arrays import serial
from pipeline.cache.cache import Cache
from pipeline.cache.lineage import whole_lineage
from pipeline.errors import ConfigError, suggest


def by_name(cache: Cache) -> dict[str, str]:
    """The folder that each tag names."""
    records = (cache.get(name) for name in cache.names("tags"))
    return {record["name"]: record["folder"] for record in records if record}


def kept_folders(cache: Cache) -> set[str]:
    kept = set(by_name(cache).values())
    links = (link for folder in kept for link in whole_lineage(cache, cache.manifest(folder) or {}))
    return kept | {link["folder"] for link in links if link.get("folder", "").startswith("jobs/")}


def add(cache: Cache, name: str, folder: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ConfigError(f"'{name}' cannot be a tag", hint="use letters, digits, dots, dashes and underscores")
    if cache.create(_record(name), {"name": name, "folder": folder})["folder"] != folder:
        raise ConfigError(f"the tag '{name}' names another result", hint="choose another, or remove it with --delete")


def remove(cache: Cache, name: str) -> None:
    if name not in (known := by_name(cache)):
        raise ConfigError(f"there is no tag '{name}'", hint=suggest(name, known, "tags"))
    cache.delete(_record(name))


def _record(name: str) -> str:
    return f"tags/{serial.digest(name)}.json"
