"""Blocks: groups of neighbouring samples that are read and decoded together.

Their size follows from the buffer, the global batch and the chunk shape, never from the hardware.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.arrays.boxes import Ints
from pipeline.loader.order.samples import Samples
from pipeline.loader.order.shuffle import Keys, below, mix
from pipeline.loader.variables import Variable

MIXED_BLOCKS = 48
"""At least this many blocks are open at once. Fewer cost accuracy on data sorted by class."""
SPARE = 1 / 4
"""Blocks on their way in, as a share of the open ones."""
LARGE_BLOCK = 8_000_000
"""Larger blocks read no faster, so a larger buffer mixes more of them instead."""
_EFFICIENT_BLOCK = 4_000_000
"""Smaller blocks pay for their requests, so the lanes of a large batch share blocks of up to this size."""
_FEWEST_SHARED_SAMPLES = 16  # for each lane, or too many steps would straddle two blocks
_RESIDENT_BLOCK = 2_000_000


@dataclass(frozen=True)
class Located:
    """Some samples."""

    row: Ints
    offset: Ints
    origin: Ints
    """Shape (samples, crop axes)."""
    nth_crop: Ints
    """Of the same shape: each one's place in its block's `lattice`."""


@dataclass(frozen=True)
class Cells:
    """Ascending positions, grouped by the multiple of `step` that each falls after."""

    positions: Ints
    bounds: Ints

    @classmethod
    def of(cls, positions: Ints, step: int) -> Cells:
        firsts = np.flatnonzero(np.diff(positions // step, prepend=-1))
        return cls(positions, np.append(firsts, len(positions)))

    @property
    def counts(self) -> Ints:
        return np.diff(self.bounds)

    def extents(self, span: int) -> Ints:
        """The steps that each cell's samples cover."""
        return self.positions[self.bounds[1:] - 1] - self.positions[self.bounds[:-1]] + span


class Blocks:
    """A block is a cell of rows, a cell of offsets, a band, and a group of that band's columns.

    Samples are numbered block by block, and within one by row, then offset, then column.
    """

    def __init__(
        self, samples: Samples, variables: Sequence[Variable], batch_size: int, buffer: int, shuffle: bool
    ) -> None:
        self.samples, self._variables = samples, variables
        self._row_span = 1 if samples.inside else samples.span
        self._group = samples.columns
        self.staggered = shuffle and self.could_stagger
        """Whether a band's columns overlap a little, so that they reach every origin. Else they lie side by side."""
        self.waste, self.ample_buffer = 1.0, buffer
        """How many times its crops' size a block must decode, and the buffer at which that is 1."""
        self.resident = True
        """Whether all the samples fit in the buffer, so that blocks are decoded once and kept."""
        self._cut(
            max(
                _RESIDENT_BLOCK,
                8 * self._bytes({samples.window_axis: samples.span, samples.axis: self._row_span}),
            )
        )
        # Each block holds its own edge rows. Where windows lie close, those add an eighth, which is let pass.
        held = int(self._rows.extents(self._row_span).sum())
        covered = int(self._rows.extents(1).sum()) + self._row_span - 1
        self.resident = self._bytes({samples.axis: max(covered, held * 7 // 8)}) <= buffer
        self.tracks_per_lane = self.lanes_per_track = 1
        if not self.resident:
            self._size_for_streaming(batch_size, buffer, shuffle)
        self.counts = self._count()
        """Samples in each block."""
        if len(self.counts) == len(samples):
            self.tracks_per_lane = 1  # the blocks' order is a full shuffle already

    def stagger(self, wanted: bool) -> None:
        self.staggered = wanted and self.could_stagger

    @property
    def could_stagger(self) -> bool:
        """Whether columns that lie side by side would miss origins: 64 of 256 would start only at 0, 64, 128, 192."""
        if self.samples.columns == 1:
            return False
        last = self.samples.crop[-1]
        return not last.wraps and last.length % last.size < last.size - 1

    @property
    def extents(self) -> dict[str, int]:
        """The size of the largest block's box, along the axes on which it is not whole."""
        samples = self.samples
        extents = {samples.axis: int(self._rows.extents(1).max()), **self._crop_extents()}
        if samples.sampling.frames:
            extents[samples.window_axis] = self._steps_held(self._starts_held)
        return extents

    @property
    def segments(self) -> list[tuple[int, int, int]]:
        """The stretches of time that a slot holds, for a piece of one window: each one's distance, length and place.

        That is the window's whole span, unless its frames lie so far apart that each run is better held alone.
        """
        samples, starts = self.samples, self._starts_held
        if self._steps_held(starts) == starts + samples.span - 1:
            return [(0, samples.span, 0)]
        return [(distance, count, place + i * (starts - 1)) for i, (distance, count, place) in enumerate(samples.runs)]

    @property
    def _starts_held(self) -> int:
        return int((self._offsets if self.samples.inside else self._rows).extents(1).max())

    def _steps_held(self, starts: int) -> int:
        """The steps of time that hold the windows of some consecutive starts."""
        together, apart = (
            starts + self.samples.span - 1,
            len(self.samples.frames) + len(self.samples.runs) * (starts - 1),
        )
        return together if self.resident else min(together, apart)

    @property
    def windows_overlap(self) -> bool:
        """Whether a block has several windows of one series, which may share frames."""
        return bool(self.samples.sampling.frames) and self._starts_held > 1

    @property
    def lattice(self) -> tuple[int, ...] | None:
        """Along each crop axis, the most origins that a block has; None unless its crops are their combinations."""
        crop = self.samples.crop
        return (*[1] * (len(crop) - 1), self._group) if crop else ()

    @property
    def slot_bytes(self) -> int:
        return self._bytes(self.extents)

    @property
    def blocks_per_cell(self) -> int:
        """Consecutive blocks that differ only in their band and columns."""
        return self._radix[2] * self._radix[3]

    def locate(self, block: Ints, number: Ints, key: Keys) -> Located:
        """Sample `number` of each block. `key` stands for the seed and the epoch."""
        if not self.samples.crop and not self.samples.inside:
            row = self._rows.positions[self._rows.bounds[block] + number]
            uncropped = np.empty((len(row), 0), np.int64)
            return Located(row, np.zeros_like(row), uncropped, uncropped)
        row_cell, offset_cell, band, group = np.unravel_index(block, self._radix)
        rest, column = np.divmod(number, self._columns[group])
        nth_row, nth_offset = np.divmod(rest, self._offsets.counts[offset_cell])
        row = self._rows.positions[self._rows.bounds[row_cell] + nth_row]
        offset = self._offsets.positions[self._offsets.bounds[offset_cell] + nth_offset]
        crop = self.samples.crop
        origin = np.empty((len(block), len(crop)), np.int64)
        nth_crop = np.zeros_like(origin)
        if crop:
            nth_crop[:, -1] = column
            # A streamed block reads one band, so its windows share it; kept in memory, each has its own.
            key = mix(key, row, offset, band) if self.resident else mix(key, row_cell, offset_cell, band)
            strata = np.unravel_index(band, self.samples.bands) if crop[:-1] else ()
            for i, (axis, count) in enumerate(zip(crop[:-1], self.samples.bands, strict=True)):
                low, high = ((strata[i] + end) * axis.origins // count for end in (0, 1))
                origin[:, i] = low + below(mix(key, i), high - low)
            last, column = crop[-1], group * self._group + column
            if self.staggered:  # each column draws from its own share of the origins, and all draw alike
                origin[:, -1] = (column * last.origins + below(key, last.origins)) // self.samples.columns
            else:
                shift = below(key, last.length if last.wraps else last.length % last.size + 1)
                origin[:, -1] = (shift + column * last.size) % last.length
        return Located(row, offset, origin, nth_crop)

    def boxes(self, block: Ints, start: Ints, stop: Ints, key: Keys) -> dict[str, tuple[Ints, Ints]]:
        """By axis, the start and stop of what samples `start:stop` of each block need.

        A stop beyond the end of a periodic axis continues from its beginning.
        """
        samples = self.samples
        first, last = self.locate(block, start, key), self.locate(block, stop - 1, key)
        boxes = {samples.axis: (first.row, last.row + self._row_span)}
        whole = [self.locate(block, number, key) for number in (np.zeros_like(block), self.counts[block] - 1)]
        if samples.inside:
            one_row = first.row == last.row
            low, high = (
                np.where(one_row, first.offset, whole[0].offset),
                np.where(one_row, last.offset, whole[1].offset),
            )
            boxes[samples.window_axis] = (low, high + samples.span)
        extents = self._crop_extents()
        for i, axis in enumerate(samples.crop):
            if axis.dim in extents:
                low = whole[0].origin[:, i]
                boxes[axis.dim] = (low, low + (whole[1].origin[:, i] - low) % axis.length + axis.size)
        return boxes

    def _count(self) -> Ints:
        samples = self.samples
        self._columns = np.diff(np.append(np.arange(0, samples.columns, self._group), samples.columns))
        factors = self._rows.counts, self._offsets.counts, np.ones(math.prod(samples.bands), np.int64), self._columns
        self._radix = tuple(map(len, factors))
        if all(factor.max() == 1 for factor in factors):  # then there may be tens of millions
            return np.broadcast_to(np.int64(1), math.prod(self._radix))
        return np.asarray(np.einsum("i,j,k,l->ijkl", *factors).ravel())

    def _size_for_streaming(self, batch_size: int, buffer: int, shuffle: bool) -> None:
        samples = self.samples
        self.tracks_per_lane = -(-MIXED_BLOCKS // batch_size)
        tracks = batch_size * self.tracks_per_lane
        smallest = {samples.axis: 1, samples.window_axis: self._steps_held(1)}
        band = self._bytes({**smallest, **self._crop_extents()})
        slot = int(buffer / (tracks * (1 + SPARE)))
        # Part of a band costs as much to decode as all of it, so the spare room goes first.
        if band * tracks > buffer:
            self._group = max(samples.columns * slot // band, 1)
            if samples.crop:
                last = samples.crop[-1]
                chunk = max(variable.chunks.get(last.dim, 1) for variable in self._variables)
                self.waste = max(min(chunk // last.size, samples.columns) / self._group, 1)
                self.ample_buffer = math.ceil(band * tracks * (1 + SPARE))
        if shuffle and slot >= _FEWEST_SHARED_SAMPLES * band:
            most = max(min(batch_size // MIXED_BLOCKS, _EFFICIENT_BLOCK // slot), 1)
            self.lanes_per_track = next(lanes for lanes in range(most, 0, -1) if batch_size % lanes == 0)
        if self.lanes_per_track > 1:
            self._cut(slot * self.lanes_per_track)
            return
        self._cut(0 if samples.crop and not shuffle else min(slot, max(LARGE_BLOCK, 8 * band)))
        affordable = int(buffer / (self.slot_bytes * batch_size * (1 + SPARE)))
        self.tracks_per_lane = max(self.tracks_per_lane, affordable)

    def _cut(self, slot: int) -> None:
        """Make the cells as large as fit in `slot` bytes, on chunk boundaries where they can be."""
        samples, extents = self.samples, self._crop_extents()
        widest = max(self._variables, key=lambda variable: variable.bytes_of({}))

        def fitting(dim: str, span: int, others: dict[str, int]) -> int:
            fixed = self._bytes({**extents, **others, dim: 0})
            room = (slot - fixed) // (self._bytes({**extents, **others, dim: 1}) - fixed)
            steps = room - (span - 1)
            if span > 1 and not self.resident:
                steps = max(steps, (room - len(samples.frames)) // len(samples.runs) + 1)
            chunk = widest.chunks.get(dim, 1)
            return max(steps - steps % chunk if steps >= chunk else steps, 1)

        offsets = int(samples.offsets[-1]) + 1
        if samples.inside and self._bytes({**extents, samples.axis: 1}) > slot:
            offsets = fitting(samples.window_axis, samples.span, {samples.axis: 1})
        self._rows = Cells.of(samples.starts, fitting(samples.axis, self._row_span, {}))
        self._offsets = Cells.of(samples.offsets, offsets)

    def _crop_extents(self) -> dict[str, int]:
        crop = () if self.resident else self.samples.crop
        extents = {axis.dim: axis.size for axis in crop[:-1]}
        if crop:
            extents[crop[-1].dim] = self._group * crop[-1].size
        return extents

    def _bytes(self, extents: dict[str, int]) -> int:
        return sum(variable.bytes_of(extents) for variable in self._variables)
