"""A catalog's results of any time: finding them in a cache, naming them, and telling how they differ.

`model@3f2a1c9e` names one by the start of its id or its key, and `model@paper` by a tag. The id or the tag may be that
of a result further on, such as the model's scores.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.cache import contents, tags
from pipeline.cache.cache import Cache, Record, recipe_name
from pipeline.cache.lineage import whole_lineage
from pipeline.errors import ConfigError, suggest
from pipeline.execution.result import Result
from pipeline.graph.recipe import written_fields
from pipeline.graph.stage import unswept
from pipeline.units import format_setting

_SHORTEST_ID = 4


@dataclass(frozen=True, eq=False)
class Past:
    """A result; or, without a `folder`, the record of a failure."""

    cache: Cache
    folder: str
    manifest: Record
    tags: Sequence[str] = ()

    @property
    def id(self) -> str:
        return result_id(self.folder or self.manifest["key"])

    @property
    def name(self) -> str:
        return str(self.manifest["name"])

    @property
    def stage(self) -> str:
        return unswept(self.name)

    @cached_property
    def lineage(self) -> list[Record]:
        """An early result recorded none, but the cache has its own recipe."""
        if "lineage" in self.manifest:
            return whole_lineage(self.cache, self.manifest)
        recipe = self.cache.get(recipe_name(self.manifest["key"])) or {"use": "", "fields": {}, "code": {}}
        link = {"name": self.name, "key": self.manifest["key"], "inputs": {}, "use": recipe["use"]}
        return [{**link, "fields": written_fields(recipe), "code": recipe["code"]}]

    @property
    def sources(self) -> set[str]:
        """The folders of the results that it was made from."""
        return {link["folder"] for link in self.lineage[:-1] if "folder" in link}

    @cached_property
    def settings(self) -> dict[str, str]:
        """The fields of the stage and all before it that are not at their defaults, with its code and its data."""
        found: dict[str, str] = {}
        for link in self.lineage:
            stage = unswept(link["name"])
            own = {"use": link["use"], **dict(_flat(link["fields"]))}
            own |= {f"code of {name}": digest[:6] for name, digest in link.get("users_code", {}).items()}
            if "source_files" in link:
                own["data"] = f"{link['rows']:,} rows, {link['key'][:6]}"
            for field, text in own.items():  # a stage that gathers a sweep has several values of one field
                known = found.setdefault(f"{stage}.{field}", text).split(" | ")
                found[f"{stage}.{field}"] = " | ".join(dict.fromkeys([*known, text]))
        return found

    @property
    def result(self) -> Result:
        manifest = self.manifest
        if not self.folder:
            return Result(self.name, "failed", manifest["key"], details={"error": manifest["error"]})
        url = f"{self.cache.url}/{self.folder}/{manifest['path']}"
        details = manifest.get("details", {} if "files" in manifest else {"store": "."})
        facts = {"stored_bytes": manifest["bytes"], "storage": self.cache.storage, "_files": manifest.get("files")}
        return Result(self.name, "cached", manifest["key"], url, manifest["metrics"], details=details, **facts)


def result_id(folder: str) -> str:
    """Results of one key differ in their folders' suffixes."""
    return folder.rpartition("/")[2].rpartition("-")[2][:8]


def past_results(cache: Cache, catalog: str, stages: Collection[str], current: Collection[str] = ()) -> list[Past]:
    """The results of a catalog's stages, oldest first. The `current` folders count whichever catalog made them."""
    contents.require_cache(cache)
    tagged, held = tags.by_name(cache), [item for item in contents.results(cache) if item.manifest]
    found = [
        Past(cache, item.folder, item.manifest or {}, [name for name in tagged if tagged[name] == item.folder])
        for item in held
    ]
    succeeded = {item.key for item in held}
    failures = (record for name in cache.names("failures") if (record := cache.get(name)))
    found += [Past(cache, "", record) for record in failures if record["key"] not in succeeded]
    own = (
        past
        for past in found
        if past.folder in current
        or past.tags
        or (past.stage in stages and past.manifest.get("catalog", catalog) == catalog)
    )
    return sorted(own, key=lambda past: (past.manifest["created"], len(past.manifest.get("lineage", ())), past.name))


def find(results: Sequence[Past], reference: str) -> Past:
    """The result that `stage@id` or `stage@tag` names. Without a stage, it is the one that has the id or the tag."""
    stage, _, name = reference.rpartition("@")
    results = [past for past in results if past.folder]
    named = [past for past in results if name in past.tags]
    if not named and len(name) >= _SHORTEST_ID:
        named = [past for past in results if past.id.startswith(name) or past.manifest["key"].startswith(name)]
    if not named:
        known = [tag for past in results for tag in past.tags]
        hint = "`pipeline runs CATALOG` lists the ids" + (f"; {suggest(name, known, 'tags')}" if known else "")
        raise ConfigError(f"no result has the id or the tag '{name}'", hint=hint)
    matching = [past for past in named if not stage or stage in (past.name, past.stage)]
    if not matching:
        sources = {folder for past in named for folder in past.sources}
        matching = [past for past in results if past.folder in sources and stage in (past.name, past.stage)]
    if not matching:
        raise ConfigError(f"'{name}' is a result of '{named[0].name}', and no stored result of '{stage}' led to it")
    if matching[1:]:
        listed = ", ".join(f"{past.stage}@{past.id}" for past in matching)
        raise ConfigError(f"'{reference}' fits several results", hint=f"name one of {listed}")
    return matching[0]


def differing(results: Sequence[Past]) -> list[str]:
    """The settings that are not the same for all."""
    names = dict.fromkeys(name for past in results for name in past.settings)
    return [name for name in names if len({past.settings.get(name) for past in results}) > 1]


def _flat(fields: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, Mapping) and value:
            yield from _flat(value, f"{path}{name}.")
        else:
            yield f"{path}{name}", format_setting(value)
