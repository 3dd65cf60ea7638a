"""How a zarr array of version 2 or 3 is stored, for the arrays that the core can decode."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.core import tables
from pipeline.storage.checksums import is_sealed

_COMPRESSORS = {"blosc": tables.BLOSC, "zstd": tables.ZSTD, "gzip": tables.DEFLATE, "zlib": tables.DEFLATE}
_LARGEST_CHUNK = 2**31 - 64

Codecs = list[tuple[str, Mapping[str, Any]]]


class Unsupported(Exception):
    """Its text names what the core cannot decode."""


@dataclass(frozen=True)
class Encoding:
    """An *object* is what has a key: a shard of several chunks, or else one chunk.

    Shapes have their axes in the order of a decoded chunk's memory. `order` has the array's axis for each of those.
    """

    dtype: np.dtype[Any]
    """Of decoded values, which have this machine's byte order."""
    chunk: tuple[int, ...]
    grid: tuple[int, ...]
    """Chunks along each axis of an object."""
    codec: int
    flags: int
    fill: bytes
    order: tuple[int, ...]
    key_prefix: str
    key_separator: str
    index_at: str | None = None
    """`start` or `end`, for shards."""
    index_has_checksum: bool = False

    @classmethod
    def of(cls, metadata: Mapping[str, Any], dtype: np.dtype[Any], fill: Any) -> Encoding:
        """From an array's metadata, and the type and fill value that zarr finds in them. Raises `Unsupported`."""
        if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
            raise Unsupported(f"the type {dtype}")
        index: dict[str, Any] = {}
        if metadata["zarr_format"] == 2:
            shape = chunk = metadata["chunks"]
            keys = "", metadata.get("dimension_separator") or "."
            codecs = _codecs_of_version_2(metadata, dtype)
        else:
            if metadata["chunk_grid"]["name"] != "regular" or metadata.get("storage_transformers"):
                raise Unsupported("an irregular grid of chunks")
            shape = chunk = metadata["chunk_grid"]["configuration"]["chunk_shape"]
            keys = _keys(*_named([metadata["chunk_key_encoding"]])[0])
            codecs = _named(metadata["codecs"])
            if [name for name, _ in codecs] == ["sharding_indexed"]:
                sharding = codecs[0][1]
                chunk, codecs, index = sharding["chunk_shape"], _named(sharding["codecs"]), _index(sharding)
        order = tuple(codecs.pop(0)[1]["order"] if codecs[0][0] == "transpose" else range(len(shape)))
        if not shape or math.prod(chunk) * dtype.itemsize > _LARGEST_CHUNK:
            raise Unsupported("chunks of over 2 GB" if shape else "no axis")
        native = dtype.newbyteorder("=")
        filled = np.array(0 if fill is None else fill, native).tobytes()
        chunks, grid = tuple(chunk[a] for a in order), tuple(shape[a] // chunk[a] for a in order)
        return cls(native, chunks, grid, *_chain(codecs, dtype), filled, order, *keys, **index)

    @cached_property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk) * self.dtype.itemsize

    @property
    def longest(self) -> int:
        """No codec makes more bytes of a chunk than this."""
        return 2 * self.chunk_bytes + 65536

    @cached_property
    def index_bytes(self) -> int:
        return 16 * math.prod(self.grid) + 4 * self.index_has_checksum

    def key(self, place: Sequence[int]) -> str:
        """That of the object with these numbers."""
        numbers = [str(place[self.order.index(axis)]) for axis in range(len(place))]
        return self.key_prefix + self.key_separator.join(numbers)

    def decode_index(self, data: Any) -> NDArray[np.int64]:
        """A row for each chunk of a shard: its offset and length, or -1 twice. Raises ValueError on damage."""
        data, size = bytes(data), 16 * math.prod(self.grid)
        if len(data) != self.index_bytes or (self.index_has_checksum and not is_sealed(data)):
            raise ValueError("its index is cut short or fails its checksum")
        as_stored = [self.grid[self.order.index(axis)] for axis in range(len(self.grid))]
        index = np.frombuffer(data[:size], "<i8").reshape(*as_stored, 2).transpose(*self.order, -1).reshape(-1, 2)
        offsets, lengths = index.T
        is_sound = (offsets >= 0) & (offsets < 2**48) & (lengths > 0) & (lengths <= self.longest)
        if not (is_sound | ((offsets == -1) & (lengths == -1))).all():
            raise ValueError("its index gives a chunk an impossible place")
        return index


def _named(codecs: Sequence[Any]) -> Codecs:
    entries: list[Any] = [{"name": codec} if isinstance(codec, str) else codec for codec in codecs]
    return [(entry["name"].removeprefix("numcodecs."), entry.get("configuration") or {}) for entry in entries]


def _codecs_of_version_2(metadata: Mapping[str, Any], dtype: np.dtype[Any]) -> Codecs:
    """In the words of version 3."""
    codecs: Codecs = [("bytes", {"endian": "big" if dtype.byteorder == ">" else "little"})]
    if metadata["order"] == "F":
        codecs.insert(0, ("transpose", {"order": range(len(metadata["chunks"]))[::-1]}))
    return codecs + [(codec["id"], codec) for codec in (*(metadata["filters"] or ()), metadata["compressor"]) if codec]


def _keys(name: str, settings: Mapping[str, Any]) -> tuple[str, str]:
    if name not in ("default", "v2"):
        raise Unsupported(f"chunk keys of the kind '{name}'")
    separator = settings.get("separator", "/" if name == "default" else ".")
    return f"c{separator}" if name == "default" else "", separator


def _index(sharding: Mapping[str, Any]) -> dict[str, Any]:
    codecs = _named(sharding["index_codecs"])
    if [name for name, _ in codecs] not in (["bytes"], ["bytes", "crc32c"]) or codecs[0][1].get("endian") == "big":
        raise Unsupported("an unusual index of shards")
    return {"index_at": sharding.get("index_location", "end"), "index_has_checksum": len(codecs) == 2}


def _chain(codecs: Codecs, dtype: np.dtype[Any]) -> tuple[int, int]:
    """The codec and the flags that stand for: bytes, perhaps a shuffle, perhaps a compressor, perhaps a checksum."""
    (name, settings), *rest = codecs
    is_swapped = settings.get("endian") == "big" and dtype.itemsize > 1
    if name != "bytes" or (is_swapped and dtype.kind == "c"):
        raise Unsupported(f"the codec '{name}'")
    codec, flags = tables.RAW, tables.SWAPPED * is_swapped
    if rest and rest[0][0] == "shuffle" and rest[0][1].get("elementsize", 4) == dtype.itemsize:
        flags, rest = flags | tables.SHUFFLED, rest[1:]
    if rest and rest[0][0] in _COMPRESSORS and rest[0][1].get("cname") != "snappy":
        codec, rest = _COMPRESSORS[rest[0][0]], rest[1:]
    if rest and rest[0] == ("crc32c", {}):
        flags, rest = flags | tables.CHECKSUM, rest[1:]
    if rest:
        raise Unsupported(f"the codec '{rest[0][0]}'")
    return codec, flags
