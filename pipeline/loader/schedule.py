"""One reader's part of an order, step by step: the samples of each batch, and the pieces it first needs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.loader.order import Order
from pipeline.loader.shuffle import Ints

_SAMPLES_AT_ONCE = 8192  # enough to hide numpy's cost per call


@dataclass(slots=True)
class Piece:
    number: int
    box: dict[str, slice]
    last_step: int


@dataclass(slots=True)
class Step:
    number: int
    piece: Ints
    row: Ints
    offset: Ints
    origin: Ints
    within: dict[str, Ints]
    """By axis, where each sample starts in its piece's box."""
    new: list[Piece]
    """The pieces that no earlier step of this schedule needed."""


def schedule(order: Order, steps: range, lanes: range) -> Iterator[Step]:
    """Begins at any step, and names no piece that only the skipped ones need."""
    samples = order.blocks.samples
    known: dict[int, int] = {}
    count = max(_SAMPLES_AT_ONCE // len(lanes), 1)
    for first in range(0, len(steps), count):
        numbers = np.array(steps[first : first + count])
        step, lane = np.repeat(numbers, len(lanes)), np.tile(np.arange(lanes.start, lanes.stop), len(numbers))
        real = step * order.batch_size + lane < order.size
        step, lane = step[real], lane[real]
        piece, found = order.draw(step, lane)
        unique, first_use, which = np.unique(piece, return_index=True, return_inverse=True)
        pieces = order.pieces(unique)
        boxes = order.blocks.boxes(pieces.block, pieces.start, pieces.stop, order.key)
        places = {samples.window_axis: found.offset, samples.axis: found.row}
        within = {dim: place - boxes[dim][0][which] for dim, place in places.items()}
        for i, axis in enumerate(samples.crop):
            start = boxes[axis.dim][0][which] if axis.dim in boxes else 0
            within[axis.dim] = (found.origin[:, i] - start) % axis.length
        new: dict[int, list[Piece]] = {}
        limits = {dim: (start.tolist(), stop.tolist()) for dim, (start, stop) in boxes.items()}
        needs = zip(unique.tolist(), step[first_use].tolist(), pieces.last_step.tolist(), strict=True)
        for i, (number, first_step, last_step) in enumerate(needs):
            if number not in known:
                known[number] = last_step
                box = {dim: slice(start[i], stop[i]) for dim, (start, stop) in limits.items()}
                new.setdefault(first_step, []).append(Piece(number, box, last_step))
        edges = [*np.searchsorted(step, numbers).tolist(), len(step)]
        for i, number in enumerate(numbers.tolist()):
            part = slice(edges[i], edges[i + 1])
            inside = {dim: place[part] for dim, place in within.items()}
            yield Step(
                number,
                piece[part],
                found.row[part],
                found.offset[part],
                found.origin[part],
                inside,
                new.get(number, []),
            )
        if not order.blocks.resident:
            known = {piece_number: last for piece_number, last in known.items() if last > number}
