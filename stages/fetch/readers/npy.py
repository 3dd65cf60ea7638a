"""NumPy's `.npy` and `.npz`, by range requests."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pipeline import Entry, Storage
from stages.sources import ranges
from stages.sources.npy import describe, refusing_objects
from stages.sources.reader import UNNAMED, Contents, Reader, damaged


class Npy(Reader):
    """One array, gzipped or not.

    It is named after the file, less numbers and the names of splits, or else after its folder. Each process unpacks a
    gzipped array from its start, up to the last row that it needs.
    """

    samples_first = True

    name: str | None = None
    """The variable's name. By default it comes from the file's."""

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return head.startswith(b"\x93NUMPY")

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        with ranges.unpacked(storage, entry) as (source, has_size):
            info, place = describe(source)
            if not has_size(end := place.start + place.span(info.shape)):
                raise damaged(f"it is truncated or has more than one array: its header implies {end:,} bytes")
            yield Contents({self.name or UNNAMED: info}, lambda _, box: place.read(source, box))


class Npz(Reader):
    """Several arrays, compressed or not.

    An array's checksum is tested when its end is read, unless it is uncompressed and over 1 GB.
    """

    samples_first = True

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return head.startswith(b"PK\x03\x04") and head[30:][: int.from_bytes(head[26:28], "little")].endswith(b".npy")

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        with ranges.archive(storage, entry) as (zipped, member):
            arrays, places = {}, {}
            for name in [name.removesuffix(".npy") for name in zipped.namelist() if name.endswith(".npy")]:
                info, place = describe(member(f"{name}.npy"), objects_allowed=True)
                arrays[name], places[name] = info, place
                end, size = place.start + place.span(info.shape), zipped.getinfo(f"{name}.npy").file_size
                if end > size and not info.dtype.hasobject:
                    raise damaged(f"'{name}' is truncated: its header implies {end:,} bytes, and it has {size:,}")
            yield Contents(arrays, lambda name, box: refusing_objects(places[name]).read(member(f"{name}.npy"), box))
