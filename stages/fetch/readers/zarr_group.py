"""Zarr groups, version 2 or 3."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping

from pipeline import Entry, Storage, ZarrGroup, serial, urls
from stages.sources.reader import Contents, Reader, Version

_ALL_ROWS = (0, 2**62)


class Zarr(Reader):
    """A zarr group."""

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        group = ZarrGroup(storage, entry.url)
        yield Contents(group.arrays, group.read, group.attrs, functools.partial(_versions, storage, group))


def _versions(storage: Storage, group: ZarrGroup, axes: Mapping[str, int]) -> list[Version]:
    """Ranges of rows, each with a digest of the objects that hold it.

    The shape is left out, so that appending changes nothing for the rows that were there.
    """
    if urls.scheme(group.url) in ("http", "https"):
        warnings.warn(
            f"{urls.redact(group.url)} cannot be listed, so a changed chunk will go unnoticed; "
            "`immutable: true` on fetch accepts that",
            stacklevel=1,
        )
        return [(*_ALL_ROWS, "unlisted")]
    # Sums of digests, so that millions of chunks are neither held nor sorted.
    sums = Counter[tuple[int, int]]()
    for name, axis in axes.items():
        metadata = {key: value for key, value in group.metadata(name).items() if key != "shape"}
        sums[_ALL_ROWS] += int(serial.digest([name, metadata]), 16)
        folder = f"{group.url}/{name}"
        for entry in storage.scan(folder):
            key = entry.url[len(folder) + 1 :]
            if box := group.object_of(name, key):
                rows = (box[axis].start, box[axis].stop) if axis >= 0 else _ALL_ROWS
                sums[rows] += int(serial.digest(f"{name} {key} {entry.size} {entry.version}"), 16)
    return [(start, stop, f"{total:x}") for (start, stop), total in sorted(sums.items())]
