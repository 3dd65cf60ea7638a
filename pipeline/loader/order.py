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

from pipeline.loader.blocks import Blocks, Located
from pipeline.loader.shuffle import Ints, SmallPermutations, mix, permute

NEVER = np.iinfo(np.int64).max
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
    def pieces(self, numbers: Ints) -> Pieces:
        """Describe pieces that `draw` has named."""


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

    def pieces(self, numbers: Ints) -> Pieces:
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

    def pieces(self, numbers: Ints) -> Pieces:
        if self.blocks.resident:
            return super().pieces(numbers)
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

    def draw(self, steps: Ints, lanes: Ints) -> tuple[Ints, Located]:
        position = steps * self.batch_size + lanes
        block = _find(self._bounds, position)
        return _find(self._cuts, position), self.blocks.locate(block, position - self._bounds[block], self.key)

    def pieces(self, numbers: Ints) -> Pieces:
        start, stop = self._cuts[numbers], self._cuts[numbers + 1]
        block = _find(self._bounds, start)
        return Pieces(block, start - self._bounds[block], stop - self._bounds[block], (stop - 1) // self.batch_size)


class BlockShuffle(Order):
    """Permuted blocks, laid end to end and cut into lanes whose lengths differ by at most one.

    A lane is cut again into **tracks**, which it takes from in turn, so that enough blocks are open even
    for a small batch. Each piece is served in its own random order.
    """

    def __init__(self, blocks: Blocks, batch_size: int, seed: int, epoch: int) -> None:
        super().__init__(blocks, batch_size, seed, epoch)
        self._tracks = tracks = blocks.tracks_per_lane
        self._order = np.argsort(mix(self.key, 1, np.arange(len(blocks.counts))), kind="stable")
        self._bounds = _bounds(blocks.counts[self._order])
        lanes = (self.size - np.arange(batch_size) + batch_size - 1) // batch_size
        self._lengths = ((lanes[:, None] - np.arange(tracks) + tracks - 1) // tracks).ravel()
        self._edges = _bounds(self._lengths)
        self._turns = self._stagger()
        self._cuts = np.unique(np.concatenate([self._bounds, self._edges, self._edges[:-1] + self._turns]))
        self.piece_count = len(self._cuts) - 1
        self._places = _find(self._bounds, self._cuts[:-1])
        self._within = SmallPermutations(np.diff(self._cuts), mix(self.key, 2, np.arange(self.piece_count)))

    def draw(self, steps: Ints, lanes: Ints) -> tuple[Ints, Located]:
        nth, turn = np.divmod(steps, self._tracks)
        track = lanes * self._tracks + turn
        position = self._edges[track] + (nth + self._turns[track]) % self._lengths[track]
        piece = _find(self._cuts, position)
        start, place = self._cuts[piece], self._places[piece]
        position = start + self._within.apply(piece, position - start)
        return piece, self.blocks.locate(self._order[place], position - self._bounds[place], self.key)

    def pieces(self, numbers: Ints) -> Pieces:
        start, stop = self._cuts[numbers], self._cuts[numbers + 1]
        place, track = self._places[numbers], _find(self._edges, start)
        nth = (stop - 1 - self._edges[track] - self._turns[track]) % self._lengths[track]
        first = self._bounds[place]
        return Pieces(self._order[place], start - first, stop - first, nth * self._tracks + track % self._tracks)

    def _stagger(self) -> Ints:
        """How far into itself each track starts; it wraps round to finish.

        The tracks' first pieces get evenly spread lengths, so that blocks are replaced at a steady
        rate rather than all at one step, and a few spare slots keep the pool full.
        """
        firsts, usual = self._edges[:-1], int(self.blocks.counts.max())
        wanted = 1 + (np.arange(len(firsts)) * _GOLDEN_RATIO % 1 * usual).astype(np.int64)
        ends = self._bounds[np.minimum(np.searchsorted(self._bounds, firsts + wanted), len(self._bounds) - 1)]
        turns = ends - wanted - firsts
        return np.where((turns > 0) & (turns < self._lengths), turns, 0)


def _bounds(counts: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(counts)])


def _find(bounds: Ints, positions: Ints) -> Ints:
    return np.asarray(np.searchsorted(bounds, positions, side="right") - 1)
