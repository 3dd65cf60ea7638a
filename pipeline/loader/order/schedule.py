"""One reader's part of an order, step by step: the samples of each batch, and the pieces it first needs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from pipeline.arrays.boxes import Ints
from pipeline.loader.order.blocks import Located
from pipeline.loader.order.lanes import Order

_SAMPLES_AT_ONCE = 16384  # enough to hide numpy's cost per call


@dataclass(slots=True)
class Piece:
    number: int
    box: dict[str, slice]
    first_step: int
    last_step: int


@dataclass(slots=True)
class Bundle:
    """The samples of some consecutive steps. Small batches are made and handed over several at a time."""

    steps: range
    part: slice
    """Which of its stretch's samples they are."""
    edges: list[int]
    """Where each step's samples start, and the last one's stop."""
    row: Ints
    offset: Ints
    origin: Ints
    new: range
    """Which of its stretch's new pieces it is the first to need."""
    slots: Ints = field(init=False)
    """Where samples are gathered, the slot that holds each."""
    within: dict[str, Ints] = field(init=False)
    """And by axis, where each starts in that slot."""


@dataclass(slots=True)
class Stretch:
    """Many consecutive steps, whose samples are drawn at once.

    The pieces stand in a queue, in the order of their first use. At each stretch, those at its head that are no longer
    needed leave it, and the new ones join. So a table with a row for each piece in the queue stays small.
    """

    steps: range
    edges: list[int]
    """Where each step's samples start, and the last one's stop."""
    samples: Located
    left: int
    """How many pieces have just left the queue."""
    new: list[Piece]
    piece: Ints
    """For each sample, the place of its piece in the queue."""
    corners: dict[str, Ints]
    """By axis, where the box of each piece in the queue starts."""

    def carried_on(self, table: Ints, new_rows: Ints) -> Ints:
        """A table for the queue as it was in the last stretch, brought up to date."""
        return np.concatenate([table[self.left :], new_rows])

    def bundles(self, longest: int, spare: int | None = None) -> Iterator[Bundle]:
        """Each has at most `longest` steps, and needs at most `spare` more pieces than its first step does."""
        first_steps = [piece.first_step for piece in self.new]
        needed_before = [*np.searchsorted(first_steps, self.steps).tolist(), len(self.new)]
        start = 0
        while start < len(self.steps):
            stop = min(start + longest, len(self.steps))
            while spare is not None and needed_before[stop] - needed_before[start + 1] > spare:
                stop -= 1
            part = slice(self.edges[start], self.edges[stop])
            edges = [edge - part.start for edge in self.edges[start : stop + 1]]
            places = self.samples.row[part], self.samples.offset[part], self.samples.origin[part]
            yield Bundle(self.steps[start:stop], part, edges, *places, range(needed_before[start], needed_before[stop]))
            start = stop


def schedule(order: Order, steps: range, lanes: range, longest: int) -> Iterator[Stretch]:
    """It begins at any step, and names no piece that only the skipped ones need.

    All stretches but the last have a multiple of `longest` steps.
    """
    turns = np.zeros(order.piece_count, np.int64)  # at which each piece joined the queue; 0 until it has
    head, next_turn = 1, 1
    last_steps = nothing = np.empty(0, np.int64)
    corners: dict[str, Ints] = {}
    count = max(_SAMPLES_AT_ONCE // len(lanes) // longest, 1) * longest
    for first in range(0, len(steps), count):
        numbers = steps[first : first + count]
        step, lane = np.repeat(numbers, len(lanes)), np.tile(np.arange(lanes.start, lanes.stop), len(numbers))
        if not (real := order.holds(step, lane)).all():
            step, lane = step[real], lane[real]
        piece, samples = order.draw(step, lane)

        unknown = np.flatnonzero(turns[piece] == 0)
        first_uses = np.sort(unknown[np.unique(piece[unknown], return_index=True)[1]])
        joining = piece[first_uses]
        turns[joining] = next_turn + np.arange(len(joining))
        next_turn += len(joining)
        left = int(np.append(last_steps >= numbers[0], True).argmax())
        head += left

        pieces = order.pieces(joining, lanes)
        boxes = order.blocks.boxes(pieces.block, pieces.start, pieces.stop, order.key)
        last_steps = np.append(last_steps[left:], pieces.last_step)
        corners = {dim: np.append(corners.get(dim, nothing)[left:], start) for dim, (start, _) in boxes.items()}
        new = map(Piece, joining.tolist(), _each_box(boxes), step[first_uses].tolist(), pieces.last_step.tolist())
        edges = [*np.searchsorted(step, numbers).tolist(), len(step)]
        yield Stretch(numbers, edges, samples, left, list(new), turns[piece] - head, corners)


def _each_box(boxes: dict[str, tuple[Ints, Ints]]) -> Iterator[dict[str, slice]]:
    by_axis = [map(slice, start.tolist(), stop.tolist()) for start, stop in boxes.values()]
    return map(dict, map(zip, itertools.repeat(boxes), zip(*by_axis, strict=True)))
