"""What lets a source be read where it lies: a group of chunked arrays, and the versions of their chunks."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pipeline import BoxReader, Listing, ZarrGroup, serial, urls

Version = tuple[int, int, str]
"""A range of rows, and a name that changes whenever their values may have."""

ALL_ROWS = (0, 2**62)


@dataclass(frozen=True)
class ChunkedStore:
    group: ZarrGroup
    reader: Callable[[str], BoxReader]
    """Of one of the arrays that the format shows."""
    origins: Mapping[str, str] = field(default_factory=dict)
    """For those that are part of an array of the group, its name. Their rows lie along the same axis as its own."""
    listings: dict[str, Listing] = field(default_factory=dict)
    """What `versions` has found, by the group's names."""

    def in_group(self, axes: Mapping[str, int]) -> dict[str, int]:
        """From the position of the axis of rows in some arrays, to the same for the group's arrays behind them."""
        named = {self.origins.get(name, name): axis for name, axis in axes.items()}
        return {name: axis for name, axis in named.items() if name in self.group.arrays}

    def with_values(self, axes: Mapping[str, int]) -> dict[str, int]:
        """Of those, the ones that tell whether a row was written. Labels often are where nothing else is."""
        along = {name: axis for name, axis in self.in_group(axes).items() if axis >= 0}
        return {name: axis for name, axis in along.items() if len(self.group.arrays[name].dims) > 1} or along

    def versions(self, axes: Mapping[str, int]) -> list[Version]:
        """Ranges of rows, each with a digest of the objects that hold it.

        The shape is left out, so that appending changes nothing for the rows that were there.
        """
        group = self.group
        if not group.can_be_listed:
            warnings.warn(
                f"{urls.redact(group.url)} cannot be listed, so a changed chunk will go unnoticed; "
                "`immutable: true` on fetch accepts that",
                stacklevel=1,
            )
            return [(*ALL_ROWS, "unlisted")]
        # Sums of digests, so that millions of chunks are neither held nor sorted.
        sums = Counter[tuple[int, int]]()
        for name, axis in self.in_group(axes).items():
            metadata = {key: value for key, value in group.metadata(name).items() if key != "shape"}
            sums[ALL_ROWS] += int(serial.digest([name, metadata]), 16)
            listing = self.listings[name] = group.empty_listing(name)
            for key, entry, version in group.objects_in_keys(name):
                if box := listing.add(key, entry.version):
                    rows = (box[axis].start, box[axis].stop) if axis >= 0 else ALL_ROWS
                    sums[rows] += int(serial.digest(f"{name} {key} {entry.size} {version}"), 16)
        return [(start, stop, f"{total:x}") for (start, stop), total in sorted(sums.items())]

    def written_rows(self, axes: Mapping[str, int], count: int) -> NDArray[np.bool_] | None:
        """For each row, whether the listings have anything of it; None if there are none."""
        found = [self.listings[n].has_any(a)[:count] for n, a in self.with_values(axes).items() if n in self.listings]
        return np.logical_or.reduce(found) if found else None
