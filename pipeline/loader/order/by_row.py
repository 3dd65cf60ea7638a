"""Crops that are placed row by row: inside each row's own extent, and in part around favoured places.

A row gives about as many crops as it has room for, and at least one. They lie in bands, as on a shared grid: a band
is one place on all the cropped axes but the last, along which each of its columns draws from its own share.

    a row's samples    | window 0                          | window 1 ...
                       | band 0          | band 1          |
                       | 0 | 1 | 2 | 3 | 4 | 0 | 1 | 2 | 3 | 4 |      columns
    its blocks         |   .   |   .   | . |   .   |   .   | . |      or several whole rows, if they fit in a slot
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pipeline.arrays.boxes import Ints
from pipeline.loader.order.blocks import LARGE_BLOCK, MIXED_BLOCKS, SPARE, Blocks, Cells, Located
from pipeline.loader.order.favoured import Places
from pipeline.loader.order.samples import RowSamples, Samples
from pipeline.loader.order.shuffle import Keys, below, mix
from pipeline.loader.variables import Variable

_CHANCES = 1 << 30
_FAVOURED, _PLACE, _SHIFT = 101, 102, 103


def blocks_of(samples: Samples, variables: Sequence[Variable], batch_size: int, buffer: int, shuffle: bool) -> Blocks:
    if isinstance(samples, RowSamples):
        return RowBlocks(samples, variables, batch_size, buffer, shuffle)
    return Blocks(samples, variables, batch_size, buffer, shuffle)


class RowBlocks(Blocks):
    """Samples are numbered row by row, and a block is a run of them."""

    samples: RowSamples

    def __init__(
        self, samples: RowSamples, variables: Sequence[Variable], batch_size: int, buffer: int, shuffle: bool
    ) -> None:
        self._in_bands = False
        """Whether a row is too large for a slot, so that a block is some columns of one band."""
        self._places = samples.places if shuffle else None
        super().__init__(samples, variables, batch_size, buffer, shuffle)
        self.staggered = True  # no two crops are known to lie side by side

    def stagger(self, wanted: bool) -> None:
        """There is only one way to place these crops."""

    @property
    def blocks_per_cell(self) -> int:
        return 1

    def locate(self, block: Ints, number: Ints, key: Keys) -> Located:
        samples = self.samples
        sample = self._firsts[block] + number
        nth_row = np.searchsorted(samples.edges, sample, "right") - 1
        row, extents, columns = samples.starts[nth_row], samples.extents[nth_row], samples.row_columns[nth_row]
        band, column = np.divmod(sample - samples.edges[nth_row], columns)
        offset = samples.offsets[band // samples.row_bands[nth_row]]
        # The crops of a block that is one band lie in line. Any others are drawn each by itself.
        key = mix(key, row, band, column // self._group if self._in_bands else column)
        origin = np.empty_like(extents)
        for i, axis in enumerate(samples.crop):
            origins = axis.length if axis.wraps else np.maximum(extents[:, i] - axis.size + 1, 1)
            origin[:, i] = below(mix(key, i), origins)
        if samples.crop:
            origin[:, -1] = (column * origins + origin[:, -1]) // columns
        if self._places:
            self._favour(self._places, row, extents, key, origin)
        return Located(row, offset, origin)

    def boxes(self, block: Ints, start: Ints, stop: Ints, key: Keys) -> dict[str, tuple[Ints, Ints]]:
        samples, zeros = self.samples, np.zeros_like(block)
        if self._in_bands:
            first, last = self.locate(block, start, key), self.locate(block, stop - 1, key)
            boxes = {samples.window_axis: (first.offset, first.offset + samples.span)}
            boxes[samples.axis] = first.row, first.row + 1
            return boxes | {a.dim: (first.origin[:, i], last.origin[:, i] + a.size) for i, a in enumerate(samples.crop)}
        rows = samples.starts[np.searchsorted(samples.edges, self._firsts[block] + [start, stop - 1], "right") - 1]
        boxes = {samples.window_axis: (zeros, zeros + samples.offsets[-1] + samples.span)}
        boxes[samples.axis] = rows[0], rows[1] + 1
        # Padding that no crop reaches is not read.
        return boxes | {a.dim: (zeros, self._reach[block, i].clip(min=a.size)) for i, a in enumerate(samples.crop)}

    def _favour(self, places: Places, row: Ints, extents: Ints, key: Keys, origin: Ints) -> None:
        """Move a share of the crops, so that a favoured place lies in their middle half, as far as their rows allow."""
        chosen = np.flatnonzero(below(mix(key, _FAVOURED), _CHANCES) < places.share * _CHANCES)
        found = places.draw(row[chosen], extents[chosen], mix(key[chosen], _PLACE))
        chosen, found = chosen[found[:, 0] >= 0], found[found[:, 0] >= 0]
        for i, axis in enumerate(self.samples.crop):
            start = found[:, i] - axis.size // 4 - below(mix(key[chosen], _SHIFT, i), (axis.size + 1) // 2)
            last = np.maximum(extents[chosen, i] - axis.size, 0)
            origin[chosen, i] = start % axis.length if axis.wraps else start.clip(0, last)

    def _size_for_streaming(self, batch_size: int, buffer: int, shuffle: bool) -> None:
        samples = self.samples
        self.tracks_per_lane = -(-MIXED_BLOCKS // batch_size)
        slot = int(buffer / (batch_size * self.tracks_per_lane * (1 + SPARE)))
        self._in_bands = self._bytes({samples.axis: 1}) > slot
        if self._in_bands:
            one = {samples.axis: 1, samples.window_axis: self._steps_held(1), **{a.dim: a.size for a in samples.crop}}
            is_in_line = samples.crop and not samples.crop[-1].wraps and not self._places
            self._group = min(max(slot // self._bytes(one), 1), samples.columns) if is_in_line else 1
        self._cut(min(slot, LARGE_BLOCK))
        affordable = int(buffer / (self.slot_bytes * batch_size * (1 + SPARE)))
        self.tracks_per_lane = max(self.tracks_per_lane, affordable)

    def _cut(self, slot: int) -> None:
        samples = self.samples
        rows = 1 if self._in_bands else max(slot // self._bytes({samples.axis: 1}), 1)
        self._rows = Cells.of(samples.starts, rows)
        self._offsets = Cells.of(samples.offsets, 1 if self._in_bands else int(samples.offsets[-1]) + 1)

    def _count(self) -> Ints:
        samples = self.samples
        if self._in_bands:
            columns = np.repeat(samples.row_columns, np.diff(samples.edges) // samples.row_columns)
            groups = -(-columns // self._group)
            counts = np.full(groups.sum(), self._group)
            counts[np.cumsum(groups) - 1] = columns - (groups - 1) * self._group
        else:
            counts = np.diff(samples.edges[self._rows.bounds])
            self._reach = np.maximum.reduceat(samples.extents, self._rows.bounds[:-1])
        self._firsts = np.cumsum(counts) - counts
        return counts

    def _crop_extents(self) -> dict[str, int]:
        if self._in_bands:
            return super()._crop_extents()
        return {} if self.resident else {axis.dim: axis.length for axis in self.samples.crop}
