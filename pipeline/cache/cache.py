"""The cache's folders and records. docs/architecture.md describes the format."""

from __future__ import annotations

import contextlib
import datetime
import functools
import importlib.metadata
import platform
import re
import uuid
from collections.abc import Callable
from typing import Any

from pipeline import __version__
from pipeline.arrays import serial
from pipeline.errors import ConfigError, DataError, StorageError
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.storage.failures import NEEDS_CONDITIONAL_WRITES
from pipeline.zarr.marks import FORMAT

Record = dict[str, Any]


class Cache:
    """A folder, on any storage, whose objects are created once and never changed in place."""

    def __init__(self, url: str, storage: Storage) -> None:
        self.url = urls.absolute(url)
        self.storage = storage

    def check_format(self) -> None:
        record = self.get("chunkline.json")
        if record and record["format"] > FORMAT:
            raise ConfigError(
                f"the cache {urls.redact(self.url)} has format {record['format']}; this release reads up to {FORMAT}",
                hint="upgrade chunkline, or give another --cache",
            )

    def claim(self) -> None:
        """Mark the folder as a cache, before the first write."""
        if self.get("chunkline.json") is not None:
            return
        url, marker = f"{self.url}/chunkline.json", serial.dumps({"format": FORMAT})
        self.storage.create(url, marker)
        if urls.is_s3(url) and self.storage.create(url, marker):  # of two racing runs, both would think they had won
            self.storage.delete(url)
            message = f"the server of {urls.redact(self.url)} overwrites an object when it is told not to"
            raise StorageError(message, hint=NEEDS_CONDITIONAL_WRITES)

    def get(self, name: str) -> Any:
        """A record; None only if it is definitely absent."""
        text = self.storage.read_if_present(f"{self.url}/{name}")
        try:
            return None if text is None else serial.unseal(text)
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"{urls.redact(self.url)}/{name} is damaged: {error}",
                hint="run `pipeline verify --cache URL --repair`; the next run rebuilds it",
            ) from error

    def put(self, name: str, record: Any) -> None:
        self.storage.write(f"{self.url}/{name}", serial.seal(record))

    def create(self, name: str, record: Any) -> Any:
        """Store a record unless another run has; returns the one that stands."""
        text = serial.seal(record)
        return serial.unseal(text) if self.storage.create(f"{self.url}/{name}", text) else self.get(name)

    def delete(self, name: str) -> None:
        self.storage.delete(f"{self.url}/{name}")

    def names(self, folder: str) -> list[str]:
        """The records below a folder, in order."""
        entries = self.storage.walk(f"{self.url}/{folder}")
        return [entry.url[len(self.url) + 1 :] for entry in entries if entry.url.endswith(".json")]

    def manifest(self, folder: str) -> Record | None:
        """Without one, whatever the folder holds does not exist."""
        record: Record | None = self.get(f"{folder}/manifest.json")
        return record

    def commit(self, folder: str, manifest: Record) -> Record:
        """Publish a result. Of two racing runs the first wins, and both go on with its manifest."""
        facts = {"format": FORMAT, "created": timestamp(), "versions": _versions()}
        record: Record = self.create(f"{folder}/manifest.json", {**facts, **manifest})
        return record

    def marked(self, family: str) -> set[str]:
        """The fingerprints of the finished partitions of a family of stages."""
        entries = self.storage.scan(f"{self.url}/partitions/{family}")
        return {entry.url.rpartition("/")[2].removesuffix(".json") for entry in entries}

    def generation(self, scope: str, sources: Callable[[], set[str]]) -> str:
        """What tells forced results from earlier ones; empty unless something in scope with a shared source was."""
        for name in reversed(self.names(f"generations/{scope}")):
            forced = self.get(name)
            if forced and (not forced["sources"] or not sources().isdisjoint(forced["sources"])):
                return str(forced["generation"])
        return ""

    def start_generation(self, scope: str, generation: str, sources: set[str]) -> None:
        number = len(self.names(f"generations/{scope}"))
        record = {"generation": generation, "sources": sorted(sources)}
        self.put(f"generations/{scope}/{number:06}-{unique_name()}.json", record)


@functools.cache
def _versions() -> dict[str, str]:
    found = {"chunkline": __version__, "python": platform.python_version()}
    for package in ("numpy", "xarray", "zarr", "dask", "torch"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def marker_name(family: str, fingerprint: str) -> str:
    return f"partitions/{family}/{fingerprint}.json"


def pointer_name(catalog: str, stage: str) -> str:
    """The record of what last ran under a stage's name."""
    return f"names/{serial.digest([catalog, stage])}.json"


def recipe_name(key: str) -> str:
    """The record of what a key was made of."""
    return f"recipes/{key}.json"


def timestamp() -> str:
    """The present time, as records have it."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def unique_name() -> str:
    return uuid.uuid4().hex[:12]


def is_unique_name(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{12}", text) is not None
