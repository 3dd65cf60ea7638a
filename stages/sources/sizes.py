"""The sizes that a file claims, checked against the limits before anything of such a size is made."""

from __future__ import annotations

import math

from pipeline import ArrayInfo, DataError, limits

MOST_DEFLATED = 1032
"""No deflated stream unpacks to more than so many times its size."""
_HINT = "if the header is damaged, download or write the file again; else cut the file up, or list other `variables`"


def check_array(name: str, info: ArrayInfo) -> None:
    """Formats that leave unwritten chunks out can claim any shape in a few bytes."""
    title = f"'{name}' {info.shape}"
    if (longest := max(info.shape, default=0)) > limits.AXIS_STEPS:
        raise DataError(f"{title} has an axis of {longest:,} steps, and the limit is {limits.AXIS_STEPS:,}", hint=_HINT)
    if info.chunks and all(info.chunks):
        count = math.prod(-(-length // step) for length, step in zip(info.shape, info.chunks, strict=True))
        if count > limits.CHUNKS:
            raise DataError(f"{title} has {count:,} chunks, and the limit is {limits.CHUNKS:,}", hint=_HINT)
        check_values(f"a chunk of {title}", math.prod(info.chunks), info)


def check_values(what: str, count: int, info: ArrayInfo) -> None:
    """Refuse to hold so many of an array's values at once, if they are too many."""
    limits.check_bytes(count * info.dtype.itemsize, what, _HINT)


def check_text(packed: int, unpacked: int) -> None:
    """Refuse text that unpacks to far more than any real table does, since parsing takes memory for all of it."""
    if unpacked > limits.TEXT_FOLD * packed + limits.TEXT_BYTES:
        raise DataError(
            f"{packed:,} bytes of it unpack to {unpacked:,}, and the limit is {limits.TEXT_FOLD} times as many",
            hint="if it really holds that much, unpack it, and fetch the copy",
        )
