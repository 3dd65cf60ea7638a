"""Zarr groups, version 2 or 3."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping

from pipeline import Entry, Storage, ZarrGroup, serial, urls
from stages.sources.files import is_zarr
from stages.sources.reader import POINTERS, Contents, Reader, Version

_ALL_ROWS = (0, 2**62)


class Zarr(Reader):
    """A zarr group."""

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        group = ZarrGroup(storage, entry.url)
        inherited = _inherited(storage, group)
        arrays = {**group.arrays, **{n: own.arrays[n] for n, own in inherited.items()}} if inherited else group.arrays
        versions = functools.partial(_versions, storage, group)
        yield Contents(arrays, lambda name, box: inherited.get(name, group).read(name, box), group.attrs, versions)


def _inherited(storage: Storage, group: ZarrGroup) -> dict[str, ZarrGroup]:
    """The coordinates that a group within a store takes from its parents, each with the parent that has it."""
    found: dict[str, ZarrGroup] = {}
    url = group.url
    while ".zarr/" in url or (urls.is_local(url) and not group.ours):
        url = url.rpartition("/")[0]
        if not url or not is_zarr(storage, url):
            break
        parent = ZarrGroup(storage, url)
        sizes = {dim: n for info in group.arrays.values() for dim, n in zip(info.dims, info.shape, strict=True)}
        named = {n for info in group.arrays.values() for key in POINTERS for n in str(info.attrs.get(key, "")).split()}
        for name in sorted({*sizes, *named}):
            if name in parent.arrays and name not in group.arrays and name not in found:
                info = parent.arrays[name]
                if all(sizes.get(dim) == n for dim, n in zip(info.dims, info.shape, strict=True)):
                    found[name] = parent
                    bounds = info.attrs.get("bounds", "")
                    found |= {bounds: parent} if bounds in parent.arrays and bounds not in group.arrays else {}
    return found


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
    for name, axis in [(name, axis) for name, axis in axes.items() if name in group.arrays]:
        metadata = {key: value for key, value in group.metadata(name).items() if key != "shape"}
        sums[_ALL_ROWS] += int(serial.digest([name, metadata]), 16)
        folder = f"{group.url}/{name}"
        for entry in storage.scan(folder):
            key = entry.url[len(folder) + 1 :]
            if box := group.object_of(name, key):
                rows = (box[axis].start, box[axis].stop) if axis >= 0 else _ALL_ROWS
                sums[rows] += int(serial.digest(f"{name} {key} {entry.size} {entry.version}"), 16)
    return [(start, stop, f"{total:x}") for (start, stop), total in sorted(sums.items())]
