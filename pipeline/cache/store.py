"""One data stage's store: writing its partitions, committing it, and reading rows back."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from pipeline import limits
from pipeline.arrays import moments
from pipeline.arrays.boxes import whole_box
from pipeline.arrays.schema import Index, Schema
from pipeline.cache.cache import Cache, Record, marker_name
from pipeline.cache.inventory import INVENTORY, Inventory
from pipeline.storage.checksums import checksum
from pipeline.storage.direct import RangeReader
from pipeline.storage.entries import Entry
from pipeline.zarr.chunked import ChunkedArray
from pipeline.zarr.chunking import Chunking
from pipeline.zarr.shards import ShardFormat
from pipeline.zarr.writer import GroupWriter

GROUP = "data.zarr"
_WRITERS = 4


@dataclass(frozen=True)
class Store:
    """A store's place and shape. Each object in it has one writer: the first to create it."""

    cache: Cache
    folder: str
    family: str
    schema: Schema
    chunking: Chunking

    def __post_init__(self) -> None:
        size = min(self.chunking.partition_rows, self.schema.index.size) * self.schema.row_bytes
        limits.check_bytes(size, "a partition", "make the rows smaller, or lower `partition_rows`")

    @classmethod
    def committed(cls, cache: Cache, folder: str, family: str, index: Index) -> Store:
        """A finished store, cut as it was when it was written."""
        record = cache.get(f"{folder}/schema.json")
        formats = stored_formats(record)
        return cls(cache, folder, family, Schema(index, record["template"]), Chunking(record["rows"], formats))

    @property
    def url(self) -> str:
        return f"{self.cache.url}/{self.folder}/{GROUP}"

    def read(self, rows: range) -> xr.Dataset:
        values = {}
        for name, variable in self.schema.row_variables.items():
            values[name] = self._arrays[name].read((slice(rows.start, rows.stop), *whole_box(variable.shape[1:])))
        return self.schema.assemble(rows, values)

    def array(self, name: str, reader: RangeReader) -> ChunkedArray:
        """A reader of one of its row variables."""
        shape = (self.schema.index.size, *self.schema.row_variables[name].shape[1:])
        return ChunkedArray(reader, f"{self.url}/{name}", self.chunking.formats[name].encoding, shape)

    def write_partition(self, number: int, fingerprint: str, data: xr.Dataset) -> Record:
        """Write the shards, then the marker that vouches for them."""
        first, writes = number * self.chunking.partition_rows, {}
        # Waiting for the disk or for S3 overlaps with encoding the next variable, and with the moments.
        with ThreadPoolExecutor(_WRITERS) as pool:
            for name in self.chunking.formats:
                encoded = threading.Event()
                writes[name] = pool.submit(self._writer.write, name, [first], data.variables[name].values, encoded.set)
                writes[name].add_done_callback(lambda _, encoded=encoded: encoded.set())  # type: ignore[misc]
                encoded.wait()  # a worker keeps to one core
            summary = moments.summarize_rows(data, self.schema.axis)
        shards = {name: write.result() for name, write in writes.items()}
        if not all(shard.as_given for shard in shards.values()):
            stored = self.read(range(first, first + data.sizes[self.schema.axis]))
            summary = moments.summarize_rows(stored, self.schema.axis)
        objects = {name: [shard.size, shard.digest] for name, shard in shards.items()}
        stat = self.cache.storage.stat
        versions = {name: stat(self._shard_url(self.folder, name, number)).version for name in objects}
        return self._mark(fingerprint, {"objects": objects, "moments": summary}, number, versions)

    def reuse_partition(self, number: int, fingerprint: str) -> Record | None:
        """Link or copy a partition that some store has already. None if none has it whole."""
        storage = self.cache.storage
        marker: Record | None = self.cache.get(marker_name(self.family, fingerprint))
        if marker is None or marker["formats"] != self._formats:
            return None
        place, versions = (marker["store"], marker["number"]), {}
        try:
            sources = {name: storage.stat(self._shard_url(place[0], name, place[1])) for name in marker["objects"]}
            if not all(self._matches(entry, name, marker) for name, entry in sources.items()):
                return None
            if place == (self.folder, number):
                return marker
            for name, source in sources.items():
                url = self._shard_url(self.folder, name, number)
                if (version := storage.copy(source.url, url, source.size)) is None:
                    if not self._matches(there := storage.stat(url), name, marker):
                        return None
                    version = there.version
                versions[name] = version
        except FileNotFoundError:  # that store has been deleted
            return None
        return self._mark(fingerprint, marker, number, versions)

    def _matches(self, shard: Entry, name: str, marker: Record) -> bool:
        """Whether a shard is what a marker says. It is read only if something has touched it since."""
        size, digest = marker["objects"][name]
        storage, form = self.cache.storage, self.chunking.formats[name]
        untouched = bool(shard.version) and shard.version == marker["versions"][name]
        return bool(shard.size == size and (untouched or form.digest(storage.read(shard.url)) == digest))

    def commit(self, inventory: Inventory, manifest: Record) -> Record:
        """Finish the group, and write the manifest last."""
        objects = self._writer.finish(lambda: self.cache.storage.exists(f"{self.cache.url}/{self.folder}/{INVENTORY}"))
        inventory.objects = {key: [len(data), checksum(data)] for key, data in objects.items()}
        self.cache.create(f"{self.folder}/{INVENTORY}", vars(inventory))
        shape = {
            "template": self.schema.template,
            "rows": self.chunking.partition_rows,
            "formats": self._formats,
        }
        self.cache.create(f"{self.folder}/schema.json", shape)
        facts = {
            "path": GROUP,
            "family": self.family,
            "rows": self.schema.index.size,
            "partitions": len(inventory.fingerprints),
            "bytes": inventory.bytes,
        }
        return self.cache.commit(self.folder, {**manifest, **facts})

    @cached_property
    def _writer(self) -> GroupWriter:
        schema = self.schema
        labels = xr.Coordinates(schema.index.coords, indexes={})  # an index would be a copy of them
        data = schema.template.drop_vars(list(schema.row_variables)).assign_coords(labels).drop_encoding()
        for name, variable in schema.row_variables.items():
            blank = np.broadcast_to(np.zeros((), variable.dtype), (schema.index.size, *variable.shape[1:]))
            holder = data.coords if name in schema.template.coords else data
            holder[name] = xr.Variable(variable.dims, blank, variable.attrs)
        return GroupWriter(self.cache.storage, self.url, data, self.chunking.formats, schema.axis)

    @cached_property
    def _arrays(self) -> dict[str, ChunkedArray]:
        reader = RangeReader(self.cache.storage)
        return {name: self.array(name, reader) for name in self.chunking.formats}

    @cached_property
    def _formats(self) -> dict[str, list[Any]]:
        return {
            name: [form.dtype.name, list(form.shard), list(form.chunk), form.codec]
            for name, form in self.chunking.formats.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_arrays", "_writer")}

    def _shard_url(self, folder: str, name: str, number: int) -> str:
        return f"{self.cache.url}/{folder}/{GROUP}/{name}/{self.chunking.formats[name].key(number)}"

    def _mark(self, fingerprint: str, marker: Record, number: int, versions: Mapping[str, str]) -> Record:
        # It names the newest store that holds the partition, since older ones are deleted first.
        marker = {**marker, "store": self.folder, "number": number, "formats": self._formats, "versions": versions}
        self.cache.put(marker_name(self.family, fingerprint), marker)
        return marker


def stored_formats(schema: Record) -> dict[str, ShardFormat]:
    """Each variable's format, from a store's `schema.json`."""
    return {
        name: ShardFormat(np.dtype(dtype), tuple(shard), tuple(chunk), codec)
        for name, (dtype, shard, chunk, codec) in schema["formats"].items()
    }
