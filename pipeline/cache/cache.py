"""The cache's folders and records. docs/cache.md describes the format."""

from __future__ import annotations

import datetime
import json
import uuid
from typing import Any

from pipeline.arrays import serial
from pipeline.arrays.group import FORMAT
from pipeline.errors import ConfigError, DataError
from pipeline.storage import urls
from pipeline.storage.access import Storage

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
        if self.get("chunkline.json") is None:
            self.create("chunkline.json", {"format": FORMAT})

    def get(self, name: str) -> Any:
        """A record; None only if it is definitely absent."""
        text = self.storage.read_if_present(f"{self.url}/{name}")
        try:
            return None if text is None else serial.loads(text)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise DataError(
                f"{urls.redact(self.url)}/{name} is damaged: {error}",
                hint="delete it; the next run rebuilds it",
            ) from error

    def put(self, name: str, record: Any) -> None:
        self.storage.write(f"{self.url}/{name}", serial.dumps(record))

    def create(self, name: str, record: Any) -> Any:
        """Store a record unless another run has; returns the one that stands."""
        text = serial.dumps(record)
        return serial.loads(text) if self.storage.create(f"{self.url}/{name}", text) else self.get(name)

    def manifest(self, folder: str) -> Record | None:
        """Without one, whatever the folder holds does not exist."""
        record: Record | None = self.get(f"{folder}/manifest.json")
        return record

    def commit(self, folder: str, manifest: Record) -> Record:
        """Publish a result. Of two racing runs the first wins, and both go on with its manifest."""
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        record: Record = self.create(f"{folder}/manifest.json", {"format": FORMAT, "created": now, **manifest})
        return record

    def marked(self, family: str) -> set[str]:
        """The fingerprints of the finished partitions of a family of stages."""
        entries = self.storage.walk(f"{self.url}/partitions/{family}")
        return {entry.url.rpartition("/")[2].removesuffix(".json") for entry in entries}

    def generation(self, lineage: str) -> str:
        """What tells a stage's forced results from earlier ones; empty if it was never forced."""
        return str((self.get(f"generations/{lineage}.json") or {}).get("generation", ""))

    def set_generation(self, lineage: str, generation: str) -> None:
        self.put(f"generations/{lineage}.json", {"generation": generation})


def marker_name(family: str, fingerprint: str) -> str:
    return f"partitions/{family}/{fingerprint}.json"


def unique_name() -> str:
    return uuid.uuid4().hex[:12]
