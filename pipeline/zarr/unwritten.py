"""Rows of another tool's store that were never written. They read as fill, which must not pass for data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pipeline.arrays.boxes import Ints
from pipeline.zarr.group import ZarrGroup


class UnwrittenRows:
    """Whenever a chunk turns out to be absent, it looks whether any array has anything of that row.

    That finds what no listing has: a store need not be listed, and a shard that is there may be half empty.

    Args:
        axes: The arrays that are read, each with the position of its axis of rows.
        rows: Those that are read, in ascending order.
        complain: Is given a row of which nothing is there.
    """

    def __init__(self, group: ZarrGroup, axes: Mapping[str, int], rows: Ints, complain: Callable[[int], None]) -> None:
        self._group, self._axes, self._rows, self._complain = group, axes, rows, complain
        self._filled: set[int] = set()
        for name, axis in axes.items():
            group.versions(name).on_absent = functools.partial(self._check, axis)

    def _check(self, axis: int, box: Sequence[range]) -> None:
        absent = box[axis]
        first = int(np.searchsorted(self._rows, absent.start))
        if first == len(self._rows) or (row := int(self._rows[first])) not in absent or row in self._filled:
            return
        if not any(self._group.has_any(name, own, row) for name, own in self._axes.items()):
            self._complain(row)
        self._filled.add(row)
