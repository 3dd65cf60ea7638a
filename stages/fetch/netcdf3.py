"""Classic netCDF (CDF-1, 2 and 5), by range requests.

The libraries are no use here: they read a truncated file without complaint, hold one lock for all
threads, and download a remote file whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, DataError, Entry, Storage
from stages.fetch.reader import Reader

T = TypeVar("T")

_TYPES = dict(enumerate(["i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"], start=1))
_LARGEST_REQUEST = 1 << 25
_CHEAP_GAP = 1 << 18  # other variables' bytes that are quicker to read than to skip
_AGAIN = "download or write the file again"


class ClassicNetCDF(Reader):
    def __init__(self, storage: Storage, entry: Entry) -> None:
        self._storage, self._url = storage, entry.url
        with storage.open(entry.url, entry.size) as file:
            header = _Header(file, entry.size)
            records = header.number()
            dims = header.items(lambda: (header.name(), header.number()))
            self.attrs = header.attrs()
            variables = header.items(lambda: header.variable(len(dims)))
        self._starts = {name: start for name, _, _, _, start in variables}
        steps = {name: math.prod(dims[i][1] for i in ids[1:]) * dtype.itemsize for name, ids, _, dtype, _ in variables}
        recorded = [name for name, ids, *_ in variables if ids and dims[ids[0]][1] == 0]
        # A record holds one step of every record variable, each padded to 4 bytes unless it is alone.
        record = sum(steps[name] + (-steps[name] % 4 if len(recorded) > 1 else 0) for name in recorded)
        if records == header.unknown:  # written as a stream, so the length alone tells
            records = (entry.size - min(self._starts[name] for name in recorded)) // record if recorded else 0
        self._strides = {name: record if name in recorded else step for name, step in steps.items()}
        self.arrays = {
            name: ArrayInfo(tuple(dims[i][0] for i in ids), tuple(dims[i][1] or records for i in ids), dtype, attrs)
            for name, ids, attrs, dtype, _ in variables
        }
        counts = {name: (*array.shape, 1)[0] for name, array in self.arrays.items()}
        ends = [self._starts[n] + (count - 1) * self._strides[n] + steps[n] for n, count in counts.items() if count]
        if max(ends, default=0) > entry.size:
            raise DataError(
                f"it is truncated: its header implies {max(ends):,} bytes, and it has {entry.size:,}",
                hint=_AGAIN,
            )

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return head[:4] in (b"CDF\x01", b"CDF\x02", b"CDF\x05")

    def read(self, name: str, box: tuple[slice, ...]) -> NDArray[Any]:
        array, stride = self.arrays[name], self._strides[name]
        steps = range(box[0].start, box[0].stop) if box else range(1)
        inner = array.shape[1:]
        size = math.prod(inner) * array.dtype.itemsize
        out = np.empty([len(steps), *(part.stop - part.start for part in box[1:])], array.dtype.newbyteorder("="))
        together = max(_LARGEST_REQUEST // max(stride, 1), 1) if stride - size <= _CHEAP_GAP else 1
        for first in range(0, len(steps), together):
            count, start = min(together, len(steps) - first), self._starts[name] + steps[first] * stride
            length = (count - 1) * stride + size
            data = self._storage.read(self._url, start, start + length)
            if len(data) < length:
                raise DataError(f"it is truncated within '{name}'", hint=_AGAIN)
            flat = np.ndarray((count, math.prod(inner)), array.dtype, data, strides=(stride, array.dtype.itemsize))
            out[first : first + count] = flat.reshape(count, *inner)[(slice(None), *box[1:])]
        return out if box else out.reshape(())


class _Header:
    """The grammar of the header, from the netCDF classic format specification."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        version = self._take(4)[3]
        self._width, self._offset_width = (8 if version == 5 else 4), (4 if version == 1 else 8)
        self.unknown = 2 ** (8 * self._width) - 1

    def number(self, width: int | None = None) -> int:
        return int.from_bytes(self._take(width or self._width), "big")

    def name(self) -> str:
        return self._padded(self.number()).decode(errors="replace")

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
            raise DataError(f"its header is damaged at '{name}'", hint=_AGAIN)
        return name, ids, attrs, dtype, self.number(self._offset_width)

    def _type(self) -> np.dtype[Any]:
        if (code := self.number(4)) not in _TYPES:
            raise DataError(f"its header is damaged: there is no netCDF type {code}", hint=_AGAIN)
        return np.dtype(_TYPES[code])

    def _value(self) -> Any:
        dtype = self._type()
        data = self._padded(self.number() * dtype.itemsize)
        if dtype.kind == "S":
            return data.rstrip(b"\0").decode(errors="replace")
        values = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
        return values[0] if len(values) == 1 else values

    def _padded(self, length: int) -> bytes:
        return self._take(length + -length % 4)[:length]

    def _take(self, length: int) -> bytes:
        if self._file.tell() + length > self._size:
            raise DataError("it is truncated within its header", hint=_AGAIN)
        return self._file.read(length)
