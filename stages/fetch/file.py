"""One file or store of a source, as it was found when the run was planned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import Entry, Listing, Storage, urls
from stages.fetch.header import Header, version_of
from stages.sources.reader import Version


@dataclass(frozen=True)
class File:
    entry: Entry
    known_as: str
    """Its name in keys, which a move does not change."""
    header: Header
    template: xr.Dataset
    versions: Sequence[Version]
    split: str = ""
    """The split that `url` puts it in."""
    listings: Mapping[str, Listing] = field(default_factory=dict)
    """Of the arrays of a chunked store."""
    written: NDArray[np.bool_] | None = None
    """For each row of such a store, whether any chunk of it is there."""

    @cached_property
    def name(self) -> str:
        return urls.identity(self.entry.url)

    def is_unchanged(self, storage: Storage) -> bool:
        """A store's chunks are checked one by one instead, as they are read."""
        try:
            return self.entry.is_folder or version_of(storage.stat(self.entry.url)) == version_of(self.entry)
        except FileNotFoundError:
            return False

    def versions_of(self, rows: range | NDArray[np.int64]) -> list[str]:
        """The versions that cover some rows. A zarr group has one for each chunk, so they are searched."""
        if len(self.versions) == 1:
            return [self.versions[0][2]]
        covering: set[int] = set()
        lows, highs = np.array([[rows[0]], [rows[-1]]]) if isinstance(rows, range) else (rows, rows)
        for length, (starts, numbers) in self._by_length.items():
            firsts, stops = np.searchsorted(starts, lows - length, "right"), np.searchsorted(starts, highs, "right")
            for first, stop in set(zip(firsts.tolist(), stops.tolist(), strict=True)):
                covering.update(numbers[first:stop].tolist())
        return [self.versions[number][2] for number in sorted(covering)]

    @cached_property
    def _by_length(self) -> dict[int, NDArray[np.int64]]:
        """For the versions that cover equally many rows: their first rows in rising order, and their numbers."""
        groups: dict[int, list[tuple[int, int]]] = {}
        for number, (start, stop, _) in enumerate(self.versions):
            if stop > start:
                groups.setdefault(stop - start, []).append((start, number))
        return {length: np.array(sorted(pairs)).T.copy() for length, pairs in groups.items()}
