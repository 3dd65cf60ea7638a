"""One reader's part of an order, step by step: the samples of each batch, and the pieces it first needs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.arrays.boxes import Ints
from pipeline.loader.order.lanes import Order

_SAMPLES_AT_ONCE = 16384  # enough to hide numpy's cost per call


@dataclass(slots=True)
class Piece:
    number: int
    box: dict[str, slice]
    last_step: int


@dataclass(slots=True)
class Bundle:
    """The samples of some consecutive steps. Small batches are gathered and handed over several at a time."""

    steps: range
    edges: list[int]
    """Where each step's samples start, and the last one's stop."""
    piece: Ints
    row: Ints
    offset: Ints
    origin: Ints
    within: dict[str, Ints]
    """By axis, where each sample starts in its piece's box."""
    new: list[Piece]
    """The pieces that no earlier bundle of this schedule needed."""


def schedule(order: Order, steps: range, lanes: range, longest: int, spare: int) -> Iterator[list[Bundle]]:
    """Many bundles at a time. It begins at any step, and names no piece that only the skipped ones need.

    A bundle has at most `longest` steps, and needs at most `spare` more pieces than its first step does.
    """
    samples = order.blocks.samples
    known, first_use = np.zeros(order.piece_count, bool), np.zeros(order.piece_count, np.int64)
    count = max(_SAMPLES_AT_ONCE // len(lanes) // longest, 1) * longest
    for first in range(0, len(steps), count):
        numbers = steps[first : first + count]
        step, lane = np.repeat(numbers, len(lanes)), np.tile(np.arange(lanes.start, lanes.stop), len(numbers))
        real = order.holds(step, lane)
        step, lane = step[real], lane[real]
        piece, found = order.draw(step, lane)
        # As np.unique would, but without a sort.
        first_use[piece] = len(piece)
        np.minimum.at(first_use, piece, np.arange(len(piece)))
        uses = np.flatnonzero(first_use[piece] == np.arange(len(piece)))
        unique = piece[uses]
        first_use[unique] = np.arange(len(unique))
        which = first_use[piece]
        pieces = order.pieces(unique, lanes)
        boxes = order.blocks.boxes(pieces.block, pieces.start, pieces.stop, order.key)
        places = {samples.window_axis: found.offset, samples.axis: found.row}
        within = {dim: place - boxes[dim][0][which] for dim, place in places.items()}
        for i, axis in enumerate(samples.crop):
            start = boxes[axis.dim][0][which] if axis.dim in boxes else 0
            within[axis.dim] = (found.origin[:, i] - start) % axis.length
        new: dict[int, list[Piece]] = {}
        fresh = np.flatnonzero(~known[unique])
        known[unique] = True
        limits = {
            dim: list(map(slice, start[fresh].tolist(), stop[fresh].tolist())) for dim, (start, stop) in boxes.items()
        }
        needs = zip(unique[fresh].tolist(), step[uses[fresh]].tolist(), pieces.last_step[fresh].tolist(), strict=True)
        for i, (number, first_step, last_step) in enumerate(needs):
            new.setdefault(first_step, []).append(
                Piece(number, {dim: parts[i] for dim, parts in limits.items()}, last_step)
            )
        edges = [*np.searchsorted(step, numbers).tolist(), len(step)]
        bundles = []
        for start, stop, needed in _runs([new.get(number, []) for number in numbers], longest, spare):
            part = slice(edges[start], edges[stop])
            bundles.append(
                Bundle(
                    numbers[start:stop],
                    [edge - part.start for edge in edges[start : stop + 1]],
                    piece[part],
                    found.row[part],
                    found.offset[part],
                    found.origin[part],
                    {dim: place[part] for dim, place in within.items()},
                    needed,
                )
            )
        yield bundles


def _runs(new: list[list[Piece]], longest: int, spare: int) -> Iterator[tuple[int, int, list[Piece]]]:
    """Cut steps, given by their new pieces, into bundles: the start and stop of each, and its new pieces."""
    start, later = 0, list[Piece]()
    for step, pieces in enumerate(new[1:], 1):
        if step - start < longest and len(later) + len(pieces) <= spare:
            later += pieces
        else:
            yield start, step, new[start] + later
            start, later = step, []
    yield start, len(new), new[start] + later
