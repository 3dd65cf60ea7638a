"""One data stage's store: writing its partitions, committing it, and reading rows back."""

from __future__ import annotations

import json
import threading
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline.arrays import moments, serial
from pipeline.arrays.schema import Index, Schema
from pipeline.cache.cache import Cache, Record, marker_name
from pipeline.cache.inventory import INVENTORY, Inventory
from pipeline.conventions.axes import SPLIT
from pipeline.storage.access import Entry
from pipeline.zarr.chunking import Layout
from pipeline.zarr.marks import AXIS_ATTR, FORMAT, FORMAT_ATTR, seal_group
from pipeline.zarr.sharded import ShardedArray
from pipeline.zarr.shards import ShardFormat, checksum

GROUP = "data.zarr"
_LABEL_CHUNK_ROWS = 1 << 20
_WRITERS = 4


@dataclass(frozen=True)
class Store:
    """A store's place and shape. Each object in it has one writer: the first to create it."""

    cache: Cache
    folder: str
    family: str
    schema: Schema
    layout: Layout

    @classmethod
    def committed(cls, cache: Cache, folder: str, family: str, index: Index) -> Store:
        """A finished store, in the layout that it was written in."""
        record = cache.get(f"{folder}/schema.json")
        formats = stored_formats(record)
        return cls(cache, folder, family, Schema(index, record["template"]), Layout(record["rows"], formats))

    @property
    def url(self) -> str:
        return f"{self.cache.url}/{self.folder}/{GROUP}"

    def read(self, rows: range) -> xr.Dataset:
        values = {}
        for name, variable in self.schema.row_variables.items():
            values[name] = np.empty((len(rows), *variable.shape[1:]), self.layout.formats[name].dtype)
            box = (slice(rows.start, rows.stop), *(slice(0, length) for length in variable.shape[1:]))
            self._arrays[name].read_into(box, values[name])
        return self.schema.assemble(rows, values)

    def write_partition(self, number: int, fingerprint: str, data: xr.Dataset) -> Record:
        """Write the shards, then the marker that vouches for them."""
        writes = {}
        # Waiting for the disk or for S3 overlaps with encoding the next variable, and with the moments.
        with ThreadPoolExecutor(_WRITERS) as pool:
            for name, form in self.layout.formats.items():
                shard = _Shard(form, data.variables[name].values)
                writes[name] = pool.submit(self._write_shard, name, number, shard)
                shard.encoded.wait()  # a worker keeps to one core
            summary = moments.summarize_rows(data, self.schema.axis)
        objects = {name: write.result()[0] for name, write in writes.items()}
        if not all(write.result()[1] for write in writes.values()):
            first = number * self.layout.partition_rows
            stored = self.read(range(first, first + data.sizes[self.schema.axis]))
            summary = moments.summarize_rows(stored, self.schema.axis)
        stat = self.cache.storage.stat
        versions = {name: stat(self._shard_url(self.folder, name, number)).version for name in objects}
        return self._mark(fingerprint, {"objects": objects, "moments": summary}, number, versions)

    def _write_shard(self, name: str, number: int, shard: _Shard) -> tuple[list[int], bool]:
        """The size and digest of the shard that stands, and whether it is this one."""
        storage, url = self.cache.storage, self._shard_url(self.folder, name, number)
        try:
            created = storage.create_from(url, shard.pieces)
        finally:
            shard.encoded.set()
        if not created:
            there = storage.read(url)
            if (digest := shard.form.digest(there)) is not None:  # other values, if the stage is not deterministic
                return [len(there), digest], [len(there), digest] == shard.facts
            storage.write(url, b"".join(shard.pieces()))
        return shard.facts, True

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
        storage, form = self.cache.storage, self.layout.formats[name]
        untouched = bool(shard.version) and shard.version == marker["versions"][name]
        return bool(shard.size == size and (untouched or form.digest(storage.read(shard.url)) == digest))

    def commit(self, inventory: Inventory, manifest: Record) -> Record:
        """Write the metadata, then the group's own, which lets zarr open it, and the manifest last."""
        objects = self._metadata_objects()
        arrays = [key for key in objects if key != "zarr.json"]
        with ThreadPoolExecutor(_WRITERS) as pool:
            objects.update(zip(arrays, pool.map(self._settle, arrays, [objects[key] for key in arrays]), strict=True))
        objects["zarr.json"] = self._settle("zarr.json", objects["zarr.json"])
        inventory.objects = {key: [len(data), checksum(data)] for key, data in objects.items()}
        self.cache.create(f"{self.folder}/{INVENTORY}", vars(inventory))
        shape = {
            "template": self.schema.template,
            "rows": self.layout.partition_rows,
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

    def _settle(self, key: str, ours: bytes) -> bytes:
        """Create a small object, and return what stands: a committed run's version of it, else ours."""
        storage, url = self.cache.storage, f"{self.url}/{key}"
        if storage.create(url, ours) or (there := storage.read(url)) == ours:
            return ours
        if storage.exists(f"{self.cache.url}/{self.folder}/{INVENTORY}"):
            return there
        storage.write(url, ours)
        return ours

    @cached_property
    def _arrays(self) -> dict[str, ShardedArray]:
        storage = self.cache.storage
        return {name: ShardedArray(storage, f"{self.url}/{name}", form) for name, form in self.layout.formats.items()}

    @cached_property
    def _formats(self) -> dict[str, list[Any]]:
        return {
            name: [form.dtype.name, list(form.shard), list(form.chunk), form.codec]
            for name, form in self.layout.formats.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_arrays"}

    def _shard_url(self, folder: str, name: str, number: int) -> str:
        return f"{self.cache.url}/{folder}/{GROUP}/{name}/{self.layout.formats[name].key(number)}"

    def _mark(self, fingerprint: str, marker: Record, number: int, versions: Mapping[str, str]) -> Record:
        # It names the newest store that holds the partition, since older ones are deleted first.
        marker = {**marker, "store": self.folder, "number": number, "formats": self._formats, "versions": versions}
        self.cache.put(marker_name(self.family, fingerprint), marker)
        return marker

    def _metadata_objects(self) -> dict[str, bytes]:
        """Every object but the shards: coordinates and static variables, as xarray encodes them."""
        from zarr.storage import MemoryStore

        schema = self.schema
        small = schema.template.drop_vars(list(schema.row_variables)).assign_coords(schema.index.coords)
        small = small.drop_encoding().copy()
        encoding: dict[str, dict[str, Any]] = {}
        for key, variable in small.variables.items():
            variable.attrs = serial.plain_attrs(variable.attrs)
            encoding[str(key)] = {"compressors": _checked_compressors()}
            if variable.dims == (schema.axis,):
                encoding[str(key)]["chunks"] = (min(schema.index.size, _LABEL_CHUNK_ROWS),)
            if variable.dtype.kind == "U" or key == SPLIT:
                small[key] = variable.astype(object)  # only variable-length text is standard zarr
        buffers: dict[str, Any] = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            small.to_zarr(
                MemoryStore(buffers),
                zarr_format=3,
                consolidated=False,
                encoding=encoding,
                write_empty_chunks=True,
            )
        objects = {key: bytes(buffer.to_bytes()) for key, buffer in buffers.items()}
        for name, variable in schema.row_variables.items():
            shape, dims = (schema.index.size, *variable.shape[1:]), tuple(map(str, variable.dims))
            metadata = self.layout.formats[name].metadata(shape, dims, serial.plain_attrs(variable.attrs))
            objects[f"{name}/zarr.json"] = json.dumps(metadata).encode()
        objects["zarr.json"] = self._group_metadata(objects)
        return objects

    def _group_metadata(self, objects: Mapping[str, bytes]) -> bytes:
        data = self.schema.empty()
        attrs = {**serial.plain_attrs(data.attrs), FORMAT_ATTR: FORMAT, AXIS_ATTR: self.schema.axis}
        if labels := sorted(str(name) for name in data.coords if name not in data.dims):
            attrs["coordinates"] = " ".join(labels)
        arrays = {
            key.removesuffix("/zarr.json"): json.loads(text)
            for key, text in sorted(objects.items())
            if key.endswith("/zarr.json")
        }
        consolidated = {"kind": "inline", "must_understand": False, "metadata": arrays}
        group = {
            "zarr_format": 3,
            "node_type": "group",
            "attributes": attrs,
            "consolidated_metadata": consolidated,
        }
        return seal_group(group)


class _Shard:
    """A shard that is encoded as it is written, so that its chunks never leave the processor's cache."""

    def __init__(self, form: ShardFormat, values: NDArray[Any]) -> None:
        self.form, self._values = form, values
        self.encoded = threading.Event()
        self.facts: list[int] = []
        """Its size and `ShardFormat.digest`, once it is encoded."""

    def pieces(self) -> Iterator[bytes]:
        size, checks = 0, []
        for data, check in self.form.encode(self._values):
            yield from (data, check)
            size += len(data) + len(check)
            checks.append(check)
        self.facts = [size, checksum(b"".join(checks))]
        self.encoded.set()


def stored_formats(schema: Record) -> dict[str, ShardFormat]:
    """Each variable's format, from a store's `schema.json`."""
    return {
        name: ShardFormat(np.dtype(dtype), tuple(shard), tuple(chunk), codec)
        for name, (dtype, shard, chunk, codec) in schema["formats"].items()
    }


def _checked_compressors() -> tuple[Any, ...]:
    from zarr.codecs import Crc32cCodec, ZstdCodec

    return ZstdCodec(level=3), Crc32cCodec()
