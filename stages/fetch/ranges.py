"""Arrays that lie uncompressed in a file or a stream, read by as few and as small byte ranges as will do."""

from __future__ import annotations

import contextlib
import gzip
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from pipeline import Entry, Storage
from stages.fetch.reader import Box, damaged

Bytes = Callable[[int, int], bytes]
"""Gives the bytes from a start to a stop."""

GZIP = b"\x1f\x8b"
CHEAP_GAP = 1 << 18
"""Unwanted bytes that are quicker to read than to skip."""
_LARGEST_REQUEST = 1 << 25


@dataclass(frozen=True)
class Strided:
    """Where an array's elements lie."""

    start: int
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    """In bytes."""

    @classmethod
    def packed(cls, start: int, dtype: np.dtype[Any], shape: Sequence[int], fortran: bool = False) -> Strided:
        inner = [shape[:axis] if fortran else shape[axis + 1 :] for axis in range(len(shape))]
        return cls(start, dtype, tuple(int(np.prod(part, dtype=object)) * dtype.itemsize for part in inner))

    def span(self, shape: Sequence[int]) -> int:
        """The bytes from the first element of a box of this shape to the end of its last."""
        reach = sum((length - 1) * stride for length, stride in zip(shape, self.strides, strict=True))
        return reach + self.dtype.itemsize if all(shape) else 0

    def read(self, source: Bytes, box: Box) -> NDArray[Any]:
        out = np.empty([part.stop - part.start for part in box], self.dtype.newbyteorder("="))
        if out.size:
            self._fill(source, self.start + sum(p.start * s for p, s in zip(box, self.strides, strict=True)), out)
        return out

    def _fill(self, source: Bytes, start: int, out: NDArray[Any]) -> None:
        span = self.span(out.shape)
        if axes := [axis for axis, length in enumerate(out.shape) if length > 1 and self.strides[axis]]:
            outer = max(axes, key=self.strides.__getitem__)
            stride, steps = self.strides[outer], out.shape[outer]
            sparse = stride - out.nbytes // steps > CHEAP_GAP
            together = 1 if sparse else max(_LARGEST_REQUEST // stride, 1)
            if together < steps:
                for first in range(0, steps, together):
                    part = out[(*[slice(None)] * outer, slice(first, first + together))]
                    self._fill(source, start + first * stride, part)
                return
        data = source(start, start + span)
        if len(data) != span:
            raise damaged(f"it is truncated: bytes {start:,} to {start + span:,} are not there")
        out[...] = np.ndarray(out.shape, self.dtype, data, strides=self.strides)


def of_file(storage: Storage, entry: Entry) -> Bytes:
    return lambda start, stop: storage.read(entry.url, start, stop)


def of_stream(stream: IO[bytes]) -> Bytes:
    """A compressed stream is unpacked up to the start, in bounded memory."""

    def read(start: int, stop: int) -> bytes:
        stream.seek(start)
        return stream.read(stop - start)

    return read


@contextlib.contextmanager
def unpacked(storage: Storage, entry: Entry) -> Iterator[tuple[Bytes, Callable[[int], bool]]]:
    """A file that may be gzipped: its bytes, and a test of whether there are exactly so many."""
    if storage.read(entry.url, 0, 2) != GZIP:
        yield of_file(storage, entry), lambda size: size == entry.size
        return
    with storage.open(entry.url, entry.size) as file, gzip.GzipFile(fileobj=file) as stream, _unpacking():
        source = of_stream(cast("IO[bytes]", stream))
        trailer = int.from_bytes(storage.read(entry.url, entry.size - 4, entry.size), "little")
        # The trailer counts the last member only, and modulo 2**32; where it disagrees, unpack and see.
        yield source, lambda size: size % 2**32 == trailer or len(source(size - 1, size + 1)) == 1


@contextlib.contextmanager
def archive(storage: Storage, entry: Entry) -> Iterator[tuple[zipfile.ZipFile, Callable[[str], Bytes]]]:
    """A zip file, and the bytes of each member. Stored members are read in place."""
    with contextlib.ExitStack() as stack, _unpacking():
        zipped = stack.enter_context(zipfile.ZipFile(stack.enter_context(storage.open(entry.url, entry.size))))
        sources: dict[str, Bytes] = {}

        def member(name: str) -> Bytes:
            info = zipped.getinfo(name)
            if name not in sources and info.compress_type != zipfile.ZIP_STORED:
                sources[name] = of_stream(stack.enter_context(zipped.open(name)))
            elif name not in sources:
                lengths = storage.read(entry.url, info.header_offset + 26, info.header_offset + 30)
                base = info.header_offset + 30 + sum(struct.unpack("<HH", lengths))
                sources[name] = lambda a, b: storage.read(entry.url, base + a, base + max(min(b, info.file_size), a))
            return sources[name]

        yield zipped, member


@contextlib.contextmanager
def _unpacking() -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise damaged(f"it is truncated or damaged: {error}") from error
