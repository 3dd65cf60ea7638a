"""Checking every stored byte against what was committed, and retracting what is damaged."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from pipeline.cache import contents
from pipeline.cache.cache import Cache, Record, marker_name
from pipeline.cache.contents import Held
from pipeline.cache.inventory import INVENTORY, Inventory
from pipeline.cache.store import GROUP, stored_formats
from pipeline.errors import DataError
from pipeline.storage import urls
from pipeline.storage.checksums import checksum
from pipeline.zarr.marks import REPAIR
from pipeline.zarr.shards import ShardFormat


@dataclass(frozen=True)
class Item:
    """One object of a result, as it was committed."""

    name: str
    """Its path within the result's folder."""
    size: int
    check: int | str
    """A shard's digest, another object's CRC-32C, or a SHA-256 as text."""
    partition: int | None = None
    fingerprint: str = ""
    form: ShardFormat | None = None

    def fault(self, data: bytes | None) -> str | None:
        if data is None or len(data) != self.size:
            return self.size_fault(None if data is None else len(data))
        return None if self._check_of(data) == self.check else "fails its checksum"

    def size_fault(self, size: int | None) -> str | None:
        if size is None:
            return "is missing"
        if size != self.size:
            return f"is {'short' if size < self.size else 'too long'}: {size:,} bytes, not {self.size:,}"
        return None

    def _check_of(self, data: bytes) -> int | str | None:
        if self.form:
            return self.form.digest(data)
        return checksum(data) if isinstance(self.check, int) else hashlib.sha256(data).hexdigest()


@dataclass(frozen=True)
class Damage:
    name: str
    """The object, relative to the cache."""
    problem: str
    result: Held | None = None
    item: Item | None = None


def items(cache: Cache, folder: str, manifest: Record) -> Iterator[Item]:
    """Everything that a manifest vouches for. Raises `DataError` if a store's own records are damaged."""
    if "files" in manifest:
        yield from (Item(f"{manifest['path']}/{name}", *facts) for name, facts in manifest["files"].items())
        return
    inventory, schema = Inventory.of(cache, folder), cache.get(f"{folder}/schema.json")
    if not inventory or not schema:
        raise DataError(f"{urls.redact(cache.url)}/{folder} has lost its inventory or its schema", hint=REPAIR)
    formats = stored_formats(schema)
    for number, fingerprint in enumerate(inventory.fingerprints):
        for variable, (size, digest) in inventory.shards(number).items():
            form = formats[variable]
            yield Item(f"{GROUP}/{variable}/{form.key(number)}", size, digest, number, fingerprint, form)
    yield from (Item(f"{GROUP}/{key}", size, check) for key, (size, check) in inventory.objects.items())


def first_lost(cache: Cache, folder: str, manifest: Record) -> Damage | None:
    """An object of a result that is gone or has another size. It takes one listing, and reads no data."""
    root = f"{cache.url}/{folder}"
    sizes = {entry.url[len(root) + 1 :]: entry.size for entry in cache.storage.scan(f"{root}/{manifest['path']}")}
    for item in items(cache, folder, manifest):
        if problem := item.size_fault(sizes.get(item.name)):
            return Damage(f"{folder}/{item.name}", problem, item=item)
    return None


def check_records(cache: Cache, held: list[Held]) -> list[Damage]:
    """The records that cannot be read. A plan would stop at them, so they come first."""
    names: dict[str, Held | None] = {name: None for name in sorted(contents.records(cache)) if name.endswith(".json")}
    for result in held:
        own = ["manifest.json", *([INVENTORY, "schema.json"] if result.area == "stores" else [])]
        names |= {f"{result.folder}/{name}": result for name in own}

    def look(name: str) -> Damage | None:
        result = names[name]
        try:
            lost = cache.get(name) is None and result and result.manifest
        except DataError:
            return Damage(name, "cannot be read", result)
        return Damage(name, "is missing", result) if lost else None

    return [damage for damage in contents.in_parallel(cache, look, names) if damage]


def check_results(cache: Cache, held: list[Held]) -> list[Damage]:
    """Read all that some finished results hold."""
    verdicts: dict[tuple[int, int | str], str | None] = {}

    def fault(url: str, item: Item) -> str | None:
        """Stores on a disk share their partitions by hard links, and each is read once."""
        if not (urls.is_local(url) and os.path.exists(url) and (status := os.stat(url)).st_nlink > 1):
            return item.fault(cache.storage.read_if_present(url))
        if (shared := (status.st_ino, item.check)) not in verdicts:
            verdicts[shared] = item.fault(cache.storage.read_if_present(url))
        return verdicts[shared]

    def look(work: tuple[Held, Item]) -> Damage | None:
        result, item = work
        problem = fault(f"{cache.url}/{result.folder}/{item.name}", item)
        return Damage(f"{result.folder}/{item.name}", problem, result, item) if problem else None

    work = ((result, item) for result in held for item in items(cache, result.folder, result.manifest or {}))
    return [damage for damage in contents.in_parallel(cache, look, work) if damage]


def repair(cache: Cache, damages: Collection[Damage], held: list[Held]) -> None:
    """Drop what is damaged, so that the next run makes that again and reuses the rest."""
    markers = {
        marker_name(damage.result.manifest["family"], damage.item.fingerprint)
        for damage in damages
        if damage.result and damage.result.manifest and damage.item and damage.item.fingerprint
    }
    copies = list(_copies(cache, markers, held))
    results = {damage.result.folder: damage.result for damage in damages if damage.result}
    for result in (results | {result.folder: result for result, _ in copies}).values():
        # The manifest goes first, and the group's metadata next, so that nothing opens a store with a hole in it.
        doomed = ["manifest.json"]
        if result.area == "stores":
            doomed += [f"{GROUP}/zarr.json", INVENTORY, "schema.json"]
        elif result.manifest:
            attempt = f"{result.manifest['path']}/"
            doomed += [name for name, _ in contents.files(cache, result.folder) if name.startswith(attempt)]
        for name in doomed:
            cache.delete(f"{result.folder}/{name}")
    shards = [f"{result.folder}/{item.name}" for result, item in copies]
    for name in dict.fromkeys([*markers, *shards, *(damage.name for damage in damages)]):
        cache.delete(name)


def _copies(cache: Cache, markers: set[str], held: list[Held]) -> Iterator[tuple[Held, Item]]:
    """The shards of some partitions in every store: linked files share their damage."""
    families = {name.split("/")[1] for name in markers}
    for result in held:
        if result.manifest and (family := result.manifest.get("family")) in families:
            for item in items(cache, result.folder, result.manifest):
                if marker_name(family, item.fingerprint) in markers:
                    yield result, item
