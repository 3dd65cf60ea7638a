"""Zarr v3 shards, encoded directly.

A shard is its inner chunks (each compressed, then followed by its CRC-32C) and, at the end, an index
of their offsets and lengths. zarr-python writes the same bytes, but several times slower.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numcodecs import blosc
from numpy.typing import NDArray

from pipeline.storage.checksums import checksum, is_sealed, seal_of
from pipeline.zarr.encoding import Encoding

blosc.use_threads = False  # callers bring their own threads, and blosc's pool does not survive a fork

_ABSENT = 2**64 - 1
_LEVELS = {"lz4": 5, "zstd": 1}
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}


@dataclass(frozen=True)
class ShardFormat:
    """How one array is stored. A shard is one object, and a whole number of chunks, each of which decodes alone."""

    dtype: np.dtype[Any]
    shard: tuple[int, ...]
    chunk: tuple[int, ...]
    codec: str = "lz4"

    @cached_property
    def encoding(self) -> Encoding:
        """What a reader needs to know of it."""
        return Encoding.of(self.metadata(self.shard, (), {}), self.dtype, 0)

    def metadata(self, shape: tuple[int, ...], dims: tuple[str, ...], attrs: Mapping[str, Any]) -> dict[str, Any]:
        """The array's `zarr.json`."""
        codecs: list[dict[str, Any]] = [_LITTLE_ENDIAN, {"name": "crc32c"}]
        if self.codec != "none":
            settings = {"cname": self.codec, "clevel": _LEVELS[self.codec], "shuffle": "shuffle"}
            settings |= {"typesize": self.dtype.itemsize, "blocksize": 0}
            codecs.insert(1, {"name": "blosc", "configuration": settings})
        sharding = {
            "chunk_shape": list(self.chunk),
            "codecs": codecs,
            "index_codecs": [_LITTLE_ENDIAN, {"name": "crc32c"}],
            "index_location": "end",
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(shape),
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(self.shard)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": {"f": "NaN", "b": False, "c": ["NaN", "NaN"]}.get(self.dtype.kind, 0),
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "attributes": dict(attrs),
            "dimension_names": list(dims),
        }

    @cached_property
    def grid(self) -> tuple[int, ...]:
        """Chunks along each axis of a shard."""
        return tuple(whole // part for whole, part in zip(self.shard, self.chunk, strict=True))

    def key(self, *place: int) -> str:
        """Where a shard lies below its array, given its number along the first axes. Along the others it is 0."""
        return "c/" + "/".join(map(str, place)) + "/0" * (len(self.shard) - len(place))

    def place_of(self, corner: Sequence[int]) -> list[int]:
        """The numbers of the shard whose first axes start at `corner`."""
        if any(start % length for start, length in zip(corner, self.shard, strict=False)):
            raise ValueError(f"{tuple(corner)} is no corner of a shard of {self.shard}, so writers would collide")
        return [start // length for start, length in zip(corner, self.shard, strict=False)]

    def encode(self, values: NDArray[Any]) -> Iterator[tuple[bytes, bytes]]:
        """The shard of some values, piece by piece: each chunk and then the index, with the checksum that follows it.

        Every chunk that holds a value is written, fill or not.
        """
        index = np.full((*self.grid, 2), _ABSENT, dtype="<u8")
        counts = [-(-length // step) for length, step in zip(values.shape, self.chunk, strict=True)]
        places = list(itertools.product(*map(range, counts)))
        if len(counts) > 2:
            places.sort(key=lambda place: (place[0], place[-2]))  # a row's band of latitudes is one range of bytes
        offset = 0
        for place in places:
            box = tuple(slice(i * step, (i + 1) * step) for i, step in zip(place, self.chunk, strict=True))
            data = self._compress(values[box])
            yield data, seal_of(data)
            index[place] = offset, len(data) + 4
            offset += len(data) + 4
        table = index.tobytes()
        yield table, seal_of(table)

    def digest(self, shard: bytes) -> int | None:
        """The checksum of a shard's own checksums, in order. None if it is damaged.

        A CRC of all its bytes would not do: it is the same for all sound shards whose chunks have the same lengths.
        """
        try:
            extents = self.encoding.decode_index(shard[-self.encoding.index_bytes :]).tolist()
        except ValueError:
            return None
        data = np.frombuffer(shard, np.uint8)
        chunks = [data[offset : offset + length] for offset, length in sorted(extents) if offset >= 0]
        if not all(map(is_sealed, chunks)):
            return None
        return checksum(b"".join(part[-4:].tobytes() for part in (*chunks, data)))

    def _compress(self, values: NDArray[Any]) -> bytes:
        if values.shape != self.chunk:
            padded = np.full(self.chunk, np.nan if self.dtype.kind in "fc" else 0, self.dtype)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        values = np.ascontiguousarray(values, self.dtype)
        if self.codec == "none":
            return values.tobytes()
        return bytes(blosc.compress(values, self.codec.encode(), _LEVELS[self.codec], blosc.SHUFFLE))
