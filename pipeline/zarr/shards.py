"""Zarr v3 shards, encoded and decoded directly.

A shard is its inner chunks (each compressed, then followed by its CRC-32C) and, at the end, an index
of their offsets and lengths. zarr-python reads and writes the same bytes, but several times slower,
and it cannot decode into memory that the caller owns or tell a missing chunk from an empty one.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import blosc
from numpy.typing import NDArray

from pipeline.storage.direct import HEADROOM

blosc.use_threads = False  # callers bring their own threads, and blosc's pool does not survive a fork

_FRAME_HEAD = struct.Struct("<4sII")  # versions, flags and item size; bytes decoded; bytes in a block
_BLOSC_FORMAT, _STORED_RAW = 2, 0x2
_ABSENT = 2**64 - 1
_LEVELS = {"lz4": 5, "zstd": 1}
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}


def checksum(data: bytes | NDArray[np.uint8]) -> int:
    return int(google_crc32c.value(data))


def is_whole(chunk: NDArray[np.uint8]) -> bool:
    """Whether a chunk ends with the checksum of what comes before."""
    # The CRC of any message followed by its own CRC is one constant, which spares slicing the two apart.
    return len(chunk) > 4 and google_crc32c.value(chunk) == 0x48674BC7


@dataclass(frozen=True)
class ShardFormat:
    """How one array is stored. A shard is one object, and a whole number of chunks, each of which decodes alone."""

    dtype: np.dtype[Any]
    shard: tuple[int, ...]
    chunk: tuple[int, ...]
    codec: str = "lz4"

    @classmethod
    def parse(cls, metadata: Mapping[str, Any]) -> ShardFormat | None:
        """The format of a zarr array that is laid out as ours are; None for any other."""
        try:
            (sharding,) = metadata["codecs"]
            config = sharding["configuration"]
            inner = [codec["name"] for codec in config["codecs"]]
            shard = tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"])
            keys = metadata["chunk_key_encoding"]
            known = (
                sharding["name"] == "sharding_indexed"
                and config.get("index_location", "end") == "end"
                and [codec["name"] for codec in config["index_codecs"]] == ["bytes", "crc32c"]
                and inner in (["bytes", "crc32c"], ["bytes", "blosc", "crc32c"])
                and config["codecs"][0].get("configuration", {}).get("endian", "little") == "little"
                and keys["name"] == "default"
                and keys.get("configuration", {}).get("separator", "/") == "/"
            )
            codec = config["codecs"][1]["configuration"]["cname"] if "blosc" in inner else "none"
            dtype = np.dtype(metadata["data_type"])
        except (KeyError, TypeError, ValueError):
            return None
        return cls(dtype, shard, tuple(config["chunk_shape"]), codec) if known else None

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

    @property
    def index_bytes(self) -> int:
        return 16 * math.prod(self.grid) + 4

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
            yield data, checksum(data).to_bytes(4, "little")
            index[place] = offset, len(data) + 4
            offset += len(data) + 4
        table = index.tobytes()
        yield table, checksum(table).to_bytes(4, "little")

    def digest(self, shard: bytes) -> int | None:
        """The checksum of a shard's own checksums, in order. None if it is damaged.

        A CRC of all its bytes would not do: it is the same for all sound shards whose chunks have the same lengths.
        """
        try:
            extents = self.decode_index(shard[-self.index_bytes :]).reshape(-1, 2).tolist()
        except ValueError:
            return None
        data = np.frombuffer(shard, np.uint8)
        chunks = [data[offset : offset + length] for offset, length in sorted(extents) if offset >= 0]
        if not all(map(is_whole, chunks)):
            return None
        return checksum(b"".join(part[-4:].tobytes() for part in (*chunks, data)))

    def decode_index(self, tail: bytes) -> NDArray[np.int64]:
        """Shape `(*grid, 2)`: each chunk's offset and length, or -1. Raises ValueError on damage."""
        if len(tail) != self.index_bytes or checksum(tail[:-4]) != int.from_bytes(tail[-4:], "little"):
            raise ValueError("its index is cut short or fails its checksum")
        return np.frombuffer(tail[:-4], "<i8").reshape(*self.grid, 2)

    def decode_chunks(self, buffer: NDArray[np.uint8], lengths: Sequence[int], out: NDArray[Any]) -> None:
        """Decode chunks that lie end to end, after `HEADROOM` spare bytes, into contiguous memory of their size.

        Raises ValueError on damage.
        """
        starts = list(itertools.accumulate(lengths, initial=HEADROOM))
        chunks = [buffer[start:stop] for start, stop in itertools.pairwise(starts)]
        if len(buffer) < starts[-1] or not all(map(is_whole, chunks)):
            raise ValueError("a chunk is cut short or fails its checksum")
        if self.codec != "none" and (frame := _one_frame(buffer, starts)) is not None:
            blosc.decompress(frame, out)
            return
        for chunk, target in zip(chunks, out.reshape(len(chunks), -1), strict=True):
            if self.codec == "none":
                target[:] = chunk[:-4].view(self.dtype)
            else:
                blosc.decompress(chunk, target)  # its header gives its length, so the checksum may trail

    def _compress(self, values: NDArray[Any]) -> bytes:
        if values.shape != self.chunk:
            padded = np.full(self.chunk, np.nan if self.dtype.kind in "fc" else 0, self.dtype)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        values = np.ascontiguousarray(values, self.dtype)
        if self.codec == "none":
            return values.tobytes()
        return bytes(blosc.compress(values, self.codec.encode(), _LEVELS[self.codec], blosc.SHUFFLE))


def _one_frame(buffer: NDArray[np.uint8], starts: list[int]) -> NDArray[np.uint8] | None:
    """Several blosc frames as one, so that a single call, and a single wait for the GIL, decodes them all.

    A frame is a 16-byte header, the offset of each block, and the blocks, which are independent. So where
    each frame is one block, a new header and offsets in front of them make a frame of them all.
    """
    count, view = len(starts) - 1, buffer.data
    kind, size, block = _FRAME_HEAD.unpack_from(view, starts[0])
    first, head = starts[0] - 16 - 4 * count, view[starts[0] : starts[0] + _FRAME_HEAD.size]
    if first < 0 or size != block or kind[0] != _BLOSC_FORMAT or kind[2] & _STORED_RAW:
        return None
    if any(view[start : start + _FRAME_HEAD.size] != head for start in starts[1:-1]):
        return None
    offsets = [start + 20 - first for start in starts[:-1]]
    struct.pack_into(f"<4s{3 + count}I", view, first, kind, size * count, block, starts[-1] - first, *offsets)
    return buffer[first:]
