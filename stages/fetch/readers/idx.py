"""IDX, the format of MNIST."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator

import numpy as np

from pipeline import ArrayInfo, Entry, Storage
from stages.sources import ranges
from stages.sources.ranges import Strided
from stages.sources.reader import UNNAMED, Contents, Reader, damaged

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_USUAL = {1: ("label", ("sample",)), 3: ("image", ("sample", "row", "column"))}


class Idx(Reader):
    """One array, gzipped or not: `label` if it has one axis, `image` if three, else named after its file."""

    samples_first = True

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return len(head) >= 8 and head[:2] == b"\0\0" and head[2] in _TYPES and 1 <= head[3] <= 8

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        with ranges.unpacked(storage, entry) as (source, has_size):
            head = source(0, 36)
            if not self.recognises(head, "") or len(head) < 4 + 4 * head[3]:
                raise damaged("its IDX header is truncated or damaged")
            shape, dtype = struct.unpack_from(f">{head[3]}I", head, 4), np.dtype(_TYPES[head[2]])
            place = Strided.packed(4 + 4 * len(shape), dtype, shape)
            if not has_size(end := place.start + place.span(shape)):
                raise damaged(f"it is truncated or too long: its header implies {end:,} bytes")
            name, dims = _USUAL.get(len(shape), (UNNAMED, (UNNAMED,) * len(shape)))
            yield Contents({name: ArrayInfo(dims, shape, dtype, {})}, lambda _, box: place.read(source, box))
