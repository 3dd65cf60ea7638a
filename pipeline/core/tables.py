"""The tables that make a plan. Every number in them is an int64.

A plan has *spans*, which say what to decode, and *targets*, which say where the decoded values go.

A span is a row of six numbers, and stands for a chunk or for one block of a chunk:

    offset, length   where its stored bytes lie in their object
    chunk            the number of its chunk in the object's grid of chunks, counted as C counts
    codec            one of those below; for a block, the first four bytes of its frame follow, shifted by eight bits
    first, size      which bytes of the decoded chunk it holds

A target has some `Run`s for each axis of the array, and wants every combination of their steps. A span that no
target wants anything of is not read, so a plan may simply have all the spans of an object.
"""

from __future__ import annotations

import array
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

OFFSET, LENGTH, CHUNK, CODEC, FIRST, SIZE = range(6)
RAW, BLOSC, BLOSC_BLOCK, ZSTD, DEFLATE, ABSENT = range(6)
"""The codecs. An absent span has no bytes, and reads as the fill value."""
CHECKSUM, SWAPPED, SHUFFLED = 1, 2, 4
"""The flags: a CRC-32C follows each span; the values are big-endian; they were shuffled before they were compressed."""

BFLOAT16 = np.dtype("V2")
"""numpy has no such type, so this stands for it."""
TYPES: list[np.dtype[Any]] = [
    *map(np.dtype, ("V0", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8")),
    BFLOAT16,
]
"""Tables name a type by its place here."""
BYTES = 0
"""As the type to work in: the values are only copied."""


class Run(NamedTuple):
    """Evenly spaced steps of one axis."""

    start: int
    count: int  # type: ignore[assignment]
    step: int
    """At least 1. To reverse an axis, make `out_step` negative."""
    out: int
    """What the first step adds to the address of its destination, in bytes."""
    out_step: int
    figure: int = 0
    """What the first step adds to the number of its row of figures."""
    figure_step: int = 0


class Layout(NamedTuple):
    """How the chunks of one object are stored."""

    axes: bytes
    """For each axis: a chunk's length, the number of chunks in the object, and the step at which the object starts."""
    flags: int
    fill: bytes
    """One item."""


class Seats(NamedTuple):
    """Stands for an array of samples, each of which lies somewhere else: in its seat in a batch that is still to come.

    Runs address the samples as if they lay end to end. A run either stays inside one, or steps over whole ones.
    """

    seats: NDArray[np.int64]
    """For each sample, 2**32 times the number of its home, plus its place there. A negative one is not wanted."""
    homes: NDArray[np.int64]
    """The address of each home, which the caller keeps alive; or 0. It may be filled in after the plan is made."""
    places: int
    """The samples that a home has room for."""
    sample_bytes: int
    itemsize: int
    dtype: np.dtype[Any]


class Target(NamedTuple):
    """Unless `work` is `BYTES`, each value is converted to that type, and then:

    1. It becomes NaN if it equals a marker.
    2. It is multiplied by `scale`, and `offset` is added, both in float64.
    3. The first two numbers of its row of figures are taken off it, and it is divided by the third.
    """

    runs: bytes
    """The number of runs of each axis, and then all the runs."""
    out: NDArray[Any] | Seats
    stored: int
    work: int
    out_type: int
    scale: float = 1.0
    offset: float = 0.0
    markers: bytes = b""
    """float64."""
    figures: NDArray[Any] | bytes = b""
    """Of the type `work`."""


class File(NamedTuple):
    """As a job's source, a file that is all one span, whatever offset and length that is given."""

    path: bytes
    changed_at: array.array[int]
    """Gets the file's time in nanoseconds, once it is decoded. If the file is missing, nothing happens."""


class Request(NamedTuple):
    """For `download`, which only the compiled core has. That takes up to `MOST_DOWNLOADS` requests or jobs at once.

    Given alone, its bytes are returned. As a job's source, each span is decoded as it arrives, after one call of `wait`
    unless that is None. The spans must ascend; if the request is for a whole object, that is all one span.
    """

    options: tuple[tuple[int, int | bytes | None], ...]
    """libcurl's, with the address. All requests must set the same ones, since connections are used again."""
    headers: tuple[bytes, ...]
    start: int
    """If it is negative, the object's last bytes are meant."""
    stop: int
    """-1 for the object's end."""


MOST_DOWNLOADS = 8
COMPLETE, UNDECODED, BROKEN_OFF, OTHER_BYTES, REFUSED, UNANSWERED = range(6)
"""How a request can end."""


class Reply(NamedTuple):
    outcome: int
    status: int
    error: int
    """libcurl's."""
    error_text: bytes
    version: bytes
    """The header ETag, or else Last-Modified."""
    region: bytes
    """The bucket's, where a refusal names it."""
    body: bytes
    """The wanted bytes, unless they were decoded; or the start of a refusal."""
    start: int
    size: int
    """Of the whole object."""
    skipped: int
    """How many bytes arrived before the wanted ones."""


Job = tuple[Any, int, Any, Layout, tuple[Target, ...]]
"""The plan for one object: its source, `base`, spans, layout and targets.

The source is a descriptor, a `File`, a `Request`, or the bytes of the object from its byte `base`.
"""


class Copy(NamedTuple):
    """Samples to gather from a pool into `out`, whose first axis counts them. Every axis of the pool wraps round."""

    pool: NDArray[Any]
    shape: bytes
    """For each leading axis of the pool, its length and number of runs. Then each run's distance and length."""
    origins: list[NDArray[np.int64] | None]
    """For each of those axes, where each sample starts; None for 0."""
    out: NDArray[Any]


def table(numbers: Iterable[int]) -> bytes:
    listed = tuple(numbers)
    return struct.pack(f"{len(listed)}q", *listed)
