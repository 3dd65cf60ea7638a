"""NumPy's `.npy` and `.npz`, by range requests. Object arrays are refused, as they are pickles."""

from __future__ import annotations

import contextlib
import io
import tokenize
from collections.abc import Iterator

import numpy as np

from pipeline import ArrayInfo, DataError, Entry, Storage
from stages.fetch import ranges
from stages.fetch.ranges import Bytes, Strided
from stages.fetch.reader import UNNAMED, Contents, Reader, damaged


class Npy(Reader):
    """One array, gzipped or not."""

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
    """Several arrays, compressed or not."""

    samples_first = True

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return head.startswith(b"PK\x03\x04") and head[30:][: int.from_bytes(head[26:28], "little")].endswith(b".npy")

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        with ranges.archive(storage, entry) as (zipped, member):
            arrays, places = {}, {}
            for name in [name.removesuffix(".npy") for name in zipped.namelist() if name.endswith(".npy")]:
                arrays[name], places[name] = describe(member(f"{name}.npy"), objects_allowed=True)
            yield Contents(arrays, lambda name, box: _refusing_objects(places[name]).read(member(f"{name}.npy"), box))


def describe(source: Bytes, objects_allowed: bool = False) -> tuple[ArrayInfo, Strided]:
    """The array whose header these bytes start with."""
    head = source(0, 12)
    short = head[6:7] == b"\x01"
    start = (10 if short else 12) + int.from_bytes(head[8 : 10 if short else 12], "little")
    file = io.BytesIO(source(0, min(start, 1 << 16)))
    try:
        np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise damaged(f"its .npy header is truncated or damaged: {error}") from error
    place = Strided.packed(start, dtype, shape, fortran)
    return ArrayInfo((UNNAMED,) * len(shape), shape, dtype, {}), place if objects_allowed else _refusing_objects(place)


def _refusing_objects(place: Strided) -> Strided:
    if place.dtype.hasobject:
        raise DataError(
            "it holds Python objects, which are stored as a pickle, and a pickle can run any code",
            hint="save arrays of numbers or text: np.savez(path, **arrays)",
        )
    return place
