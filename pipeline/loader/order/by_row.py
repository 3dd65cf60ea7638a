"""Crops that are placed row by row: inside each row's own extent, and in part around favoured places.

A row gives about as many crops as it has room for, and at least one. Along each axis its origins are cut into equal
shares, and each sample draws from one combination of those, so that an epoch covers the row evenly.

A block is some whole rows, if they fit in a slot. Otherwise it is a *patch* of one row: crops of neighbouring shares,
which all draw alike, and so lie in a lattice that decodes few chunks for its number of crops.

    shares    | 0 | 1 | 2 | 3 | 4 |
            --+---+---+---+---+---+
            0 | a   a | b   b | c |       patches of 2 x 2
            1 | a   a | b   b | c |
            2 | d   d | e   e | f |
"""

from __future__ import annotations

import math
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
    """A patch of one crop is a sample, so those are numbered alike: by row, then by window, then by place."""

    samples: RowSamples

    def __init__(
        self, samples: RowSamples, variables: Sequence[Variable], batch_size: int, buffer: int, shuffle: bool
    ) -> None:
        self._in_patches = False
        self._patch = np.ones(len(samples.crop), np.int64)
        """The most crops that a patch has along each axis."""
        self._places = samples.places if shuffle else None
        super().__init__(samples, variables, batch_size, buffer, shuffle)
        self.staggered = True  # no two crops are known to lie side by side

    def stagger(self, wanted: bool) -> None:
        """There is only one way to place these crops."""

    @property
    def blocks_per_cell(self) -> int:
        return 1

    @property
    def lattice(self) -> tuple[int, ...] | None:
        return tuple(self._patch.tolist()) if self._in_patches else None

    def locate(self, block: Ints, number: Ints, key: Keys) -> Located:
        samples = self.samples
        patch, number = (block, number) if self._in_patches else (self._firsts[block] + number, np.zeros_like(number))
        nth_row, window, first, shape = self._describe(patch)
        row, origins, strata = samples.starts[nth_row], samples.origins[nth_row], samples.strata[nth_row]
        key = mix(key, row, patch - self._edges[nth_row])
        origin, nth_crop = np.empty_like(origins), np.empty_like(origins)
        for i in reversed(range(len(samples.crop))):
            number, nth_crop[:, i] = np.divmod(number, shape[:, i])
            share = first[:, i] + nth_crop[:, i]
            origin[:, i] = (share * origins[:, i] + below(mix(key, i), origins[:, i])) // strata[:, i]
        if self._places:
            self._favour(self._places, row, samples.extents[nth_row], key, origin)
        return Located(row, samples.offsets[window], origin, nth_crop)

    def _describe(self, patch: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """For some patches: the row's place among `starts`, the window, and by axis the first share and how many."""
        nth_row = np.searchsorted(self._edges, patch, "right") - 1
        rest, strata = patch - self._edges[nth_row], self.samples.strata[nth_row]
        first = np.empty_like(strata)
        for i, most in reversed(list(enumerate(self._patch))):
            rest, nth = np.divmod(rest, -(-strata[:, i] // most))
            first[:, i] = nth * most
        return nth_row, rest, first, np.minimum(strata - first, self._patch)

    def boxes(self, block: Ints, start: Ints, stop: Ints, key: Keys) -> dict[str, tuple[Ints, Ints]]:
        samples, zeros = self.samples, np.zeros_like(block)
        if self._in_patches:
            first, last = self.locate(block, zeros, key), self.locate(block, self.counts[block] - 1, key)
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
        self._in_patches = self._bytes({samples.axis: 1}) > slot
        if self._in_patches and not self._places:  # a favoured crop may lie anywhere, so each is read alone
            self._grow_patch(slot)
        self._cut(min(slot, LARGE_BLOCK))
        affordable = int(buffer / (self.slot_bytes * batch_size * (1 + SPARE)))
        self.tracks_per_lane = max(self.tracks_per_lane, affordable)

    def _grow_patch(self, slot: int) -> None:
        """Add a layer of crops at a time, while they fit, on the side that saves the most decoding for its memory."""
        samples, widest = self.samples, max(self._variables, key=lambda variable: variable.bytes_of({}))
        one = {samples.axis: 1, samples.window_axis: self._steps_held(1), **{a.dim: a.size for a in samples.crop}}
        most = np.where([axis.wraps for axis in samples.crop], 1, samples.strata.max(axis=0))

        def decoded(patch: Ints) -> float:
            sides = zip(samples.crop, patch.tolist(), strict=True)
            return math.prod(min(n * a.size + widest.chunks.get(a.dim, 1) - 1, a.length) / n for a, n in sides)

        def saving(patch: Ints) -> float:
            return math.log(decoded(self._patch) / decoded(patch)) / math.log(patch.prod() / self._patch.prod())

        while True:
            larger = [own for own in self._patch + np.eye(len(most), dtype=np.int64)[::-1] if (own <= most).all()]
            if not (fitting := [own for own in larger if own.prod() * self._bytes(one) <= slot]):
                return
            self._patch = max(fitting, key=saving)

    def _cut(self, slot: int) -> None:
        samples = self.samples
        rows = 1 if self._in_patches else max(slot // self._bytes({samples.axis: 1}), 1)
        self._rows = Cells.of(samples.starts, rows)
        self._offsets = Cells.of(samples.offsets, 1 if self._in_patches else int(samples.offsets[-1]) + 1)

    def _count(self) -> Ints:
        samples = self.samples
        patches = samples.row_windows * (-(-samples.strata // self._patch)).prod(axis=1)
        self._edges = np.append(0, np.cumsum(patches))
        if self._in_patches:
            return np.asarray(self._describe(np.arange(self._edges[-1]))[3].prod(axis=1))
        self._firsts = self._edges[self._rows.bounds]
        self._reach = np.maximum.reduceat(samples.extents, self._rows.bounds[:-1])
        return np.diff(self._firsts)

    def _crop_extents(self) -> dict[str, int]:
        crop = () if self.resident else self.samples.crop
        if self._in_patches:
            return {a.dim: min(int(count) * a.size, a.length) for a, count in zip(crop, self._patch, strict=True)}
        return {axis.dim: axis.length for axis in crop}
