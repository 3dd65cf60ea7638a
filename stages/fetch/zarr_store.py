"""Zarr groups, version 2 or 3."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from pipeline import Entry, Storage, ZarrGroup, serial
from stages.fetch.reader import Reader


class Zarr(Reader):
    def __init__(self, storage: Storage, entry: Entry) -> None:
        self._storage = storage
        self._group = ZarrGroup(storage, entry.url)
        self.arrays = self._group.arrays
        self.attrs = {name: value for name, value in self._group.attrs.items() if not name.startswith("chunkline_")}

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return False  # a folder has no first bytes

    def read(self, name: str, box: tuple[slice, ...]) -> NDArray[Any]:
        return self._group.read(name, box)

    def chunk_versions(self, axes: Mapping[str, int]) -> list[tuple[int, int, str]]:
        """Ranges of rows, each with a digest of the objects that hold it. `axes` gives each array's row axis.

        The shape is left out, so that appending changes nothing for the rows that were there.
        """
        found: dict[tuple[int, int], list[Any]] = {}
        for name, axis in axes.items():
            metadata = {key: value for key, value in self._group.metadata(name).items() if key != "shape"}
            found.setdefault((0, 2**62), []).append([name, metadata])
            folder = f"{self._group.url}/{name}"
            for entry in self._storage.walk(folder):
                key = entry.url[len(folder) + 1 :]
                if box := self._group.object_of(name, key):
                    found.setdefault((box[axis].start, box[axis].stop), []).append(
                        [name, key, entry.size, entry.version]
                    )
        return [(start, stop, serial.digest(objects)) for (start, stop), objects in sorted(found.items())]
