"""Sample orders: which sample each lane holds at each step of an epoch.

A global batch has one sample from each of `batch_size` **lanes**, and a rank owns whole lanes, so no
order depends on the number of ranks. An order also says what to read: each sample lies in a
**piece**, a run of one block's samples that is decoded together.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.boxes import Ints
from pipeline.loader.order.blocks import Blocks, Located
from pipeline.loader.order.shuffle import SmallPermutations, mix, permute

NEVER = np.iinfo(np.int64).max
_MOST_SORTED_SAMPLES = 1 << 22  # sorting them takes about a second an epoch, on every rank
_GOLDEN_RATIO = 0.6180339887498949


@dataclass(frozen=True)
class Pieces:
    """Samples `start:stop` of `block`, needed until `last_step`."""

    block: Ints
    start: Ints
    stop: Ints
    last_step: Ints


class Order(ABC):
    """One epoch."""

    piece_count: int

    def __init__(self, blocks: Blocks, batch_size: int, seed: int, epoch: int) -> None:
        self.blocks, self.batch_size = blocks, batch_size
        self.size = len(blocks.samples)
        self.key = mix(np.uint64(seed % 2**64), epoch)

    def holds(self, steps: Ints, lanes: Ints) -> NDArray[np.bool_]:
        """For pairs of a step and a lane: whether there is a sample."""
        return steps * self.batch_size + lanes < self.size

    @abstractmethod
    def draw(self, steps: Ints, lanes: Ints) -> tuple[Ints, Located]:
        """For pairs of a step and a lane: the piece that holds the sample, and the sample."""

    @abstractmethod
    def pieces(self, numbers: Ints, lanes: range) -> Pieces:
        """Describe pieces that `draw` has named, as far as these lanes need them."""

    def open_pieces(self, lanes: range) -> int:
        """The most pieces that these lanes need at once, unless all are kept."""
        return len(lanes)

    @property
    def longest_use(self) -> int:
        """The most steps from the first use of a piece to its last, unless all are kept."""
        return 0


class ResidentOrder(Order):
    """For data that fit in the buffer: a full shuffle, or none. Pieces are the same in every epoch."""

    def __init__(self, blocks: Blocks, batch_size: int, seed: int, epoch: int, shuffle: bool) -> None:
        super().__init__(blocks, batch_size, seed, epoch)
        self._shuffle, self.piece_count = shuffle, len(blocks.counts) // blocks.blocks_per_cell
        self._bounds = _bounds(blocks.counts)

    def draw(self, steps: Ints, lanes: Ints) -> tuple[Ints, Located]:
        position = steps * self.batch_size + lanes
        if self._shuffle:
            position = permute(position, self.size, self.key)
        block = _find(self._bounds, position)
        return block // self.blocks.blocks_per_cell, self.blocks.locate(block, position - self._bounds[block], self.key)

    def pieces(self, numbers: Ints, lanes: range) -> Pieces:
        block = numbers * self.blocks.blocks_per_cell  # kept in memory, a box spans the whole grid
        return Pieces(block, np.zeros_like(block), self.blocks.counts[block], np.full_like(block, NEVER))


class ListedOrder(ResidentOrder):
    """Samples by their numbers, `sizes` of them at each step. Unless all fit in the buffer, each is read alone."""

    def __init__(self, blocks: Blocks, samples: Ints, sizes: Ints, seed: int, epoch: int) -> None:
        super().__init__(blocks, max(int(sizes.max()), 1), seed, epoch, shuffle=False)
        self._listed, self._sizes, self._edges = samples, sizes, _bounds(sizes)
        if not blocks.resident:
            self.piece_count = len(samples)

    def at(self, step: int) -> Ints:
        return self._listed[self._edges[step] : self._edges[step + 1]]

    def holds(self, steps: Ints, lanes: Ints) -> NDArray[np.bool_]:
        return np.asarray(lanes < self._sizes[steps])

    def draw(self, steps: Ints, lanes: Ints) -> tuple[Ints, Located]:
        place = self._edges[steps] + lanes
        block, number = self._in_block(place)
        piece = block // self.blocks.blocks_per_cell if self.blocks.resident else place
        return piece, self.blocks.locate(block, number, self.key)

    def pieces(self, numbers: Ints, lanes: range) -> Pieces:
        if self.blocks.resident:
            return super().pieces(numbers, lanes)
        block, number = self._in_block(numbers)
        return Pieces(block, number, number + 1, _find(self._edges, numbers))

    def _in_block(self, place: Ints) -> tuple[Ints, Ints]:
        block = _find(self._bounds, self._listed[place])
        return block, self._listed[place] - self._bounds[block]


class SequentialOrder(Order):
    """The samples as they are stored. With `share`, pieces end at every multiple of it, so that a rank
    which takes that many samples of each batch reads no others."""

    def __init__(self, blocks: Blocks, batch_size: int, seed: int, epoch: int, share: int | None) -> None:
        super().__init__(blocks, batch_size, seed, epoch)
        self._bounds = _bounds(blocks.counts)
        self._cuts = np.union1d(self._bounds, np.arange(0, self.size, share or self.size))
        self.piece_count = len(self._cuts) - 1

    @property
    def longest_use(self) -> int:
        return int(((self._cuts[1:] - 1) // self.batch_size - self._cuts[:-1] // self.batch_size).max())

    def draw(self, steps: Ints, lanes: Ints) -> tuple[Ints, Located]:
        position = steps * self.batch_size + lanes
        block = _find(self._bounds, position)
        return _find(self._cuts, position), self.blocks.locate(block, position - self._bounds[block], self.key)

    def pieces(self, numbers: Ints, lanes: range) -> Pieces:
        start, stop = self._cuts[numbers], self._cuts[numbers + 1]
        block = _find(self._bounds, start)
        return Pieces(block, start - self._bounds[block], stop - self._bounds[block], (stop - 1) // self.batch_size)


class SampleShuffle(Order):
    """A full shuffle, where each block is one sample. It needs no table, and knows only these `lanes`."""

    def __init__(self, blocks: Blocks, batch_size: int, seed: int, epoch: int, lanes: range) -> None:
        super().__init__(blocks, batch_size, seed, epoch)
        self._lanes, self.piece_count = lanes, -(-self.size // batch_size) * len(lanes)

    def draw(self, steps: Ints, lanes: Ints) -> tuple[Ints, Located]:
        numbers = steps * len(self._lanes) + lanes - self._lanes.start
        pieces = self.pieces(numbers, self._lanes)
        return numbers, self.blocks.locate(pieces.block, pieces.start, self.key)

    def pieces(self, numbers: Ints, lanes: range) -> Pieces:
        steps, seats = np.divmod(numbers, len(self._lanes))
        block = permute(steps * self.batch_size + self._lanes.start + seats, self.size, self.key)
        return Pieces(block, np.zeros_like(block), np.ones_like(block), steps)


class BlockShuffle(Order):
    """Permuted blocks, laid end to end and cut into **tracks**. Each piece is served in its own random order.

        blocks, permuted   |7 7 7 7 7 7|2 2 2 2 2 2|9 9 9 9 9 9|4 4 4 4 4 4|
        tracks             |   of lane 0   |   of lane 1   |   of lane 2   |
        pieces             |7 7 7 7 7 7|2 2|2 2 2 2|9 9 9 9|9 9|4 4 4 4 4 4|

    So that enough blocks are open for a small batch, a lane takes from several tracks in turn. So that
    blocks are large enough for a large batch, neighbouring lanes share a track: each has its own stretch of
    every piece, and a rank reads only the stretches of its lanes. It knows only the pieces of these `lanes`.
    """

    def __init__(self, blocks: Blocks, batch_size: int, seed: int, epoch: int, lanes: range) -> None:
        super().__init__(blocks, batch_size, seed, epoch)
        self._tracks = tracks = blocks.tracks_per_lane
        self._width = width = blocks.lanes_per_track
        order = np.argsort(mix(self.key, 1, np.arange(len(blocks.counts))))  # no two hashes are equal
        bounds = _bounds(blocks.counts[order])
        samples_by_lane = (self.size - np.arange(batch_size) + batch_size - 1) // batch_size
        samples_by_neighbours = samples_by_lane.reshape(-1, width).sum(axis=1)
        self._lengths = ((samples_by_neighbours[:, None] - np.arange(tracks) + tracks - 1) // tracks).ravel()
        self._edges = _bounds(self._lengths)
        self._turns = self._stagger(bounds)
        # Pieces end where a block ends, where a track ends, and where a track is entered.
        low, high = self._edges[[lanes.start // width * tracks, -(-lanes.stop // width) * tracks]]
        block_ends = bounds[slice(*np.searchsorted(bounds, [low, high]))]
        cuts = np.concatenate([block_ends, self._edges, self._edges[:-1] + self._turns])
        self._cuts = np.unique(cuts[(low <= cuts) & (cuts <= high)])
        self.piece_count = len(self._cuts) - 1
        places, self._track = _find(bounds, self._cuts[:-1]), _find(self._edges, self._cuts[:-1])
        self._block = order[places]
        # A track deals its samples to its lanes as cards are dealt. Piece `p` has the deals `_firsts[p]:_ends[p]`.
        entered_at = (self._edges[:-1] + self._turns)[self._track]
        self._firsts = (self._cuts[:-1] - entered_at) % self._lengths[self._track]
        self._ends = self._firsts + np.diff(self._cuts)
        start_in_block = self._cuts[:-1] - bounds[places]
        self._stretches = start_in_block[:, None] + _dealt(self._ends, width) - _dealt(self._firsts, width)
        """By piece, the samples of its block at which each lane's stretch starts, and the last one stops."""
        sizes = np.diff(self._stretches).ravel().clip(min=1)
        self._within = SmallPermutations(sizes, mix(self.key, 2, self._cuts[:-1, None], np.arange(width)).ravel())

    def draw(self, steps: Ints, lanes: Ints) -> tuple[Ints, Located]:
        nth, which = np.divmod(steps, self._tracks)
        group, seat = np.divmod(lanes, self._width)
        track, turn = group * self._tracks + which, nth * self._width + seat
        piece = _find(self._cuts, self._edges[track] + (turn + self._turns[track]) % self._lengths[track])
        inside = self._within.apply(piece * self._width + seat, (turn - self._firsts[piece]) // self._width)
        return piece, self.blocks.locate(self._block[piece], self._stretches[piece, seat] + inside, self.key)

    def pieces(self, numbers: Ints, lanes: range) -> Pieces:
        first_lane = self._track[numbers] // self._tracks * self._width
        start, stop = (
            self._stretches[numbers, np.clip(lane - first_lane, 0, self._width)] for lane in (lanes.start, lanes.stop)
        )
        return Pieces(self._block[numbers], start, stop, self._step(numbers, self._ends[numbers] - 1))

    def open_pieces(self, lanes: range) -> int:
        numbers = np.arange(self.piece_count)
        opened, closed = np.sort(self._step(numbers, self._firsts)), np.sort(self._step(numbers, self._ends - 1))
        return int((numbers + 1 - np.searchsorted(closed, opened)).max(initial=1))

    @property
    def longest_use(self) -> int:
        return int(((self._ends - 1) // self._width - self._firsts // self._width).max(initial=0)) * self._tracks

    def _step(self, numbers: Ints, turns: Ints) -> Ints:
        return np.asarray(turns // self._width * self._tracks + self._track[numbers] % self._tracks)

    def _stagger(self, bounds: Ints) -> Ints:
        """How far into itself each track starts; it wraps round to finish.

        The tracks' first pieces get evenly spread lengths, so that blocks are replaced at a steady
        rate rather than all at one step, and a few spare slots keep the pool full.
        """
        firsts, usual = self._edges[:-1], int(self.blocks.counts.max())
        wanted = 1 + (np.arange(len(firsts)) * _GOLDEN_RATIO % 1 * usual).astype(np.int64)
        ends = bounds[np.minimum(np.searchsorted(bounds, firsts + wanted), len(bounds) - 1)]
        turns = ends - wanted - firsts
        return np.where((turns > 0) & (turns < self._lengths), turns, 0)


def shuffled(blocks: Blocks, batch_size: int, seed: int, epoch: int, lanes: range) -> Order:
    """The default order."""
    if blocks.resident:
        return ResidentOrder(blocks, batch_size, seed, epoch, shuffle=True)
    many_single = len(blocks.counts) == len(blocks.samples) > _MOST_SORTED_SAMPLES
    return (SampleShuffle if many_single else BlockShuffle)(blocks, batch_size, seed, epoch, lanes)


def _dealt(deals: Ints, width: int) -> Ints:
    """Of so many deals to `width` lanes, how many went to the first 0, 1, ... `width` of them."""
    rounds, rest = np.divmod(deals[:, None], width)
    lanes = np.arange(width + 1)
    return np.asarray(rounds * lanes + np.minimum(rest, lanes))


def _bounds(counts: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(counts)])


def _find(bounds: Ints, positions: Ints) -> Ints:
    return np.asarray(np.searchsorted(bounds, positions, side="right") - 1)
