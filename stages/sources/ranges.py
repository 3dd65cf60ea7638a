"""Arrays that lie uncompressed in a file or a stream, read by as few and as small byte ranges as will do."""

from __future__ import annotations

import contextlib
import struct
import sys
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pipeline import Entry, Storage
from stages.sources.inflating import Inflating
from stages.sources.reader import Box, damaged, damaged_on
from stages.sources.sizes import MOST_DEFLATED

Bytes = Callable[[int, int], bytes]
"""Gives the bytes from a start to a stop."""

GZIP = b"\x1f\x8b"
CHEAP_GAP = 1 << 18
"""Unwanted bytes that are quicker to read than to skip."""
_LARGEST_REQUEST = 1 << 24  # glibc reuses memory of this size; from 32 MB it maps fresh pages each time
_LARGEST_CHECKED = 10**9
"""Of the stored members of a zip file. Testing one means that a single task reads all of it once more."""
_UNPACKING_ERRORS = (EOFError, zlib.error, zipfile.BadZipFile)
_sound_members: deque[object] = deque(maxlen=256)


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


def outer_index(steps: Sequence[NDArray[np.int64]]) -> tuple[Any, ...]:
    """An index for the product of some steps of each axis. It has slices where it can, as those copy nothing."""
    slices = []
    for along in steps:
        stride = int(along[1] - along[0]) if len(along) > 1 else 1
        stop = int(along[-1]) + stride
        is_even = stride and (np.diff(along) == stride).all()
        slices.append(slice(int(along[0]), stop if stop >= 0 else None, stride) if is_even else None)
    if slices.count(None) > 1:
        return np.ix_(*steps)
    return (*(along if part is None else part for along, part in zip(steps, slices, strict=True)), ...)


def of_file(storage: Storage, entry: Entry) -> Bytes:
    """Reads past the end are short, as an object store would refuse one that starts there."""
    return lambda start, stop: storage.read(entry.url, start, stop) if not 0 < entry.size <= start else b""


def of_stream(stream: IO[bytes]) -> Bytes:
    def read(start: int, stop: int) -> bytes:
        stream.seek(start)
        return stream.read(stop - start)

    return read


@contextlib.contextmanager
def unpacked(storage: Storage, entry: Entry, is_text: bool = False) -> Iterator[tuple[Bytes, Callable[[int], bool]]]:
    """A file that may be gzipped: its bytes, and a test of whether there are exactly so many."""
    if storage.read(entry.url, 0, 2) != GZIP:
        yield of_file(storage, entry), lambda size: size == entry.size
        return
    with storage.open(entry.url, entry.size) as file, damaged_on(*_UNPACKING_ERRORS):
        tail = storage.read(entry.url, max(entry.size - 8, 0), entry.size)
        source = Inflating((entry, tail), of_stream(file), is_text)
        trailer = int.from_bytes(tail[-4:], "little")

        def has_size(size: int) -> bool:
            if size > MOST_DEFLATED * entry.size:
                return False
            # The trailer counts the last member only, and modulo 2**32; where it disagrees, unpack and see.
            return size % 2**32 == trailer or len(source(size - 1, size + 1)) == 1

        yield source, has_size


def unpacked_text(data: bytes) -> bytes:
    """All of a text file that may be gzipped."""
    if not data.startswith(GZIP):
        return data
    with damaged_on(*_UNPACKING_ERRORS):
        return Inflating(object(), lambda start, stop: data[start:stop], is_text=True)(0, sys.maxsize)


@contextlib.contextmanager
def archive(storage: Storage, entry: Entry) -> Iterator[tuple[zipfile.ZipFile, Callable[[str], Bytes]]]:
    """A zip file, and the bytes of each member. Stored members are read in place."""
    with contextlib.ExitStack() as stack, damaged_on(*_UNPACKING_ERRORS):
        file = stack.enter_context(storage.open(entry.url, entry.size))
        try:
            zipped = stack.enter_context(zipfile.ZipFile(file))
        except (UnicodeError, NotImplementedError) as error:
            raise zipfile.BadZipFile(error) from error
        sources: dict[str, Bytes] = {}

        def open_member(info: zipfile.ZipInfo) -> Bytes:
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                try:
                    return of_stream(stack.enter_context(zipped.open(info)))
                except RuntimeError as error:  # a compression that is not known, or a password
                    raise zipfile.BadZipFile(error) from error
            if not 0 <= info.header_offset <= entry.size - 30:
                raise zipfile.BadZipFile(f"'{info.filename}' lies outside it")
            lengths = storage.read(entry.url, info.header_offset + 26, info.header_offset + 30)
            base = info.header_offset + 30 + sum(struct.unpack("<HH", lengths))
            if info.compress_type == zipfile.ZIP_STORED:
                return _checked(entry, info, lambda start, stop: storage.read(entry.url, base + start, base + stop))
            return Inflating((entry, base, info.CRC), _as_gzip(of_stream(file), base, info))

        def member(name: str) -> Bytes:
            if name not in sources:
                sources[name] = open_member(zipped.getinfo(name))
            return sources[name]

        yield zipped, member


def _checked(entry: Entry, info: zipfile.ZipInfo, source: Bytes) -> Bytes:
    """A stored member. As with a deflated one, the read that reaches the end tests the checksum of all of it."""
    size, member = info.file_size, (entry, info.header_offset, info.CRC)

    def read(start: int, stop: int) -> bytes:
        stop = max(min(stop, size), start)
        # torch.save can be told to write 0 for every checksum.
        if not start < stop == size <= _LARGEST_CHECKED or not info.CRC or member in _sound_members:
            return source(start, stop)
        first = 0 if start <= CHEAP_GAP else start
        checksum = 0
        for earlier in range(0, first, _LARGEST_REQUEST):
            checksum = zlib.crc32(source(earlier, min(earlier + _LARGEST_REQUEST, first)), checksum)
        data = source(first, stop)
        if zlib.crc32(data, checksum) != info.CRC:
            raise zipfile.BadZipFile(f"'{info.filename}' does not match its checksum")
        if first:
            _sound_members.append(member)
        return data[start - first :]

    return read


def _as_gzip(source: Bytes, base: int, info: zipfile.ZipInfo) -> Bytes:
    """A deflated member between gzip's header and trailer, so that zlib tests its checksum. Reads may be short."""
    head, tail = GZIP + b"\x08" + bytes(7), struct.pack("<II", info.CRC, info.file_size % 2**32)

    def read(start: int, stop: int) -> bytes:
        if (first := start - len(head)) < 0:
            return head[start:]
        if first >= info.compress_size:
            return tail[first - info.compress_size :]
        return source(base + first, base + min(stop - len(head), info.compress_size))

    return read
