"""Classic netCDF (CDF-1, 2 and 5), by range requests.

The libraries are no use here: they read a truncated file without complaint, hold one lock for all
threads, and download a remote file whole.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

import numpy as np

from pipeline import ArrayInfo, Entry, Storage
from stages.sources import ranges
from stages.sources.ranges import Strided
from stages.sources.reader import Contents, Reader, damaged

T = TypeVar("T")

_TYPES = dict(enumerate(["i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"], start=1))


class NetCDF3(Reader):
    """Classic netCDF, with 32-bit or 64-bit offsets."""

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return head[:4] in (b"CDF\x01", b"CDF\x02", b"CDF\x05")

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        with storage.open(entry.url, entry.size) as file:
            header = _Header(file, entry.size)
            records = header.number()
            # An axis must keep the name of its coordinate, in which `declare.flat` leaves no backslash.
            dims = header.items(lambda: (header.name().replace("\\", "_"), header.number()))
            attrs = header.attrs()
            variables = header.items(lambda: header.variable(len(dims)))
        starts = {name: start for name, _, _, _, start in variables}
        steps = {name: math.prod(dims[i][1] for i in ids[1:]) * dtype.itemsize for name, ids, _, dtype, _ in variables}
        recorded = [name for name, ids, *_ in variables if ids and dims[ids[0]][1] == 0]
        # A record holds one step of every record variable, each padded to 4 bytes unless it is alone.
        record = sum(steps[name] + (-steps[name] % 4 if len(recorded) > 1 else 0) for name in recorded)
        if records == header.unknown:  # written as a stream, so the length alone tells
            records = max(entry.size - min(starts[name] for name in recorded), 0) // record if record else 0
        arrays, places = {}, {}
        for name, ids, variable_attrs, dtype, start in variables:
            shape = tuple(dims[i][1] or records for i in ids)
            arrays[name] = ArrayInfo(tuple(dims[i][0] for i in ids), shape, dtype, variable_attrs)
            strides = Strided.packed(start, dtype, shape).strides
            places[name] = Strided(start, dtype, (record, *strides[1:]) if name in recorded else strides)
        end = max((starts[n] + places[n].span(a.shape) for n, a in arrays.items() if all(a.shape)), default=0)
        if end > entry.size:
            raise damaged(f"it is truncated: its header implies {end:,} bytes, and it has {entry.size:,}")
        yield Contents(arrays, lambda name, box: places[name].read(ranges.of_file(storage, entry), box), attrs)


class _Header:
    """The grammar of the header, from the netCDF classic format specification."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        if not NetCDF3.recognises(magic := self._take(4), ""):
            raise damaged(f"it is not classic netCDF: it starts with {magic!r}")
        version = magic[3]
        self._width, self._offset_width = (8 if version == 5 else 4), (4 if version == 1 else 8)
        self.unknown = 2 ** (8 * self._width) - 1

    def number(self, width: int | None = None) -> int:
        return int.from_bytes(self._take(width or self._width), "big")

    def name(self) -> str:
        return self._padded(self.number()).decode(errors="backslashreplace")

    def items(self, item: Callable[[], T]) -> list[T]:
        self.number(4)  # which kind of list follows
        return [item() for _ in range(self.number())]

    def attrs(self) -> dict[str, Any]:
        return dict(self.items(lambda: (self.name(), self._value())))

    def variable(self, dims: int) -> tuple[str, list[int], dict[str, Any], np.dtype[Any], int]:
        name, ids = self.name(), [self.number() for _ in range(self.number())]
        attrs, dtype = self.attrs(), self._type()
        self.number()  # its size, which overflows for large variables and follows from the shape
        if any(i >= dims for i in ids):
            raise damaged(f"its header is damaged at '{name}'")
        return name, ids, attrs, dtype, self.number(self._offset_width)

    def _type(self) -> np.dtype[Any]:
        if (code := self.number(4)) not in _TYPES:
            raise damaged(f"its header is damaged: there is no netCDF type {code}")
        return np.dtype(_TYPES[code])

    def _value(self) -> Any:
        dtype = self._type()
        data = self._padded(self.number() * dtype.itemsize)
        if dtype.kind == "S":
            return data.rstrip(b"\0").decode(errors="backslashreplace")
        values = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
        return values[0] if len(values) == 1 else values

    def _padded(self, length: int) -> bytes:
        return self._take(length + -length % 4)[:length]

    def _take(self, length: int) -> bytes:
        if self._file.tell() + length > self._size:
            raise damaged("it is truncated within its header")
        return self._file.read(length)
