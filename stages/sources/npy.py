"""The header of NumPy's `.npy`, which other formats embed. Object arrays are refused, as they are pickles."""

from __future__ import annotations

import io
import tokenize

import numpy as np

from pipeline import ArrayInfo, DataError
from stages.sources.ranges import Bytes, Strided
from stages.sources.reader import UNNAMED, damaged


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
    if min(shape, default=0) < 0:
        raise damaged(f"its .npy header is damaged: it gives the shape {shape}")
    place = Strided.packed(start, dtype, shape, fortran)
    return ArrayInfo((UNNAMED,) * len(shape), shape, dtype, {}), place if objects_allowed else refusing_objects(place)


def refusing_objects(place: Strided) -> Strided:
    if place.dtype.hasobject:
        raise DataError(
            "it holds Python objects, which are stored as a pickle, and a pickle can run any code",
            hint="save arrays of numbers or text: np.savez(path, **arrays)",
        )
    return place
