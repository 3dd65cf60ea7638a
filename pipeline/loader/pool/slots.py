"""Equal slots that pieces are decoded into, and batches gathered from.

Each piece takes the slot whose last piece expires first. Where the data fit in the buffer, a piece's slot is its
number, and it stays there for all later passes.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.boxes import Ints, Read, Wait
from pipeline.arrays.transfers import Transfer
from pipeline.core.tables import Copy
from pipeline.loader.order.blocks import Blocks
from pipeline.loader.order.lanes import Order
from pipeline.loader.order.schedule import Bundle, Piece, Stretch, schedule
from pipeline.loader.pool.columns import Column, aligned
from pipeline.loader.pool.holding import START, Holding, Load
from pipeline.loader.pool.memory import Recycler
from pipeline.loader.pool.shared import SharedSlots
from pipeline.loader.variables import Variables


class Slots(Holding):
    def __init__(
        self,
        variables: Variables,
        blocks: Blocks,
        count: int,
        recyclers: Mapping[str, Recycler],
        longest: int,
        shared_as: str | None,
    ) -> None:
        """With `shared_as`, they are those of every process of this machine that gives the same name."""
        super().__init__(variables, blocks, count, recyclers, longest)
        self._shared = None
        if shared_as:
            self._shared = SharedSlots.join(shared_as, count, blocks.slot_bytes, len(variables.pooled))
        allocate = self._shared.allocate if self._shared else aligned
        self._columns = [Column(variable, blocks, count, allocate) for variable in variables.pooled]
        self._filled = np.zeros(count, bool)
        """Those that hold their piece for good."""

    def plan(self, order: Order, steps: range, lanes: range) -> Iterator[Load | Bundle]:
        # Half the spare slots may go to the later steps of a bundle; the rest keep reading ahead.
        spare = None if self.blocks.resident else (self.count - order.open_pieces(lanes)) // 2
        expiries = [(START, slot) for slot in range(self.count)]  # a heap
        slot_of_piece = np.empty(0, np.int64)
        for stretch in schedule(order, steps, lanes, self._longest):
            claims = [self._claim(piece, expiries) for piece in stretch.new]
            slot_of_piece = stretch.carried_on(slot_of_piece, np.array([slot for _, slot in claims], np.int64))
            slots, within = slot_of_piece[stretch.piece], self._within(stretch)
            for bundle in stretch.bundles(self._longest, spare):
                for number in bundle.new:
                    free_after, slot = claims[number]
                    if not self._filled[slot]:
                        yield Load(free_after, self._reads_into(slot, stretch.new[number].box))
                bundle.slots = slots[bundle.part]
                bundle.within = {dim: start[bundle.part] for dim, start in within.items()}
                yield bundle

    def take(self, bundle: Bundle) -> tuple[list[NDArray[Any]], list[Copy]]:
        if self.blocks.resident and bundle.new:
            self._filled[bundle.slots] = True
        arrays = [recycler.take(len(bundle.row)) for recycler in self._recyclers]
        return arrays, [column.copy(bundle, out) for column, out in zip(self._columns, arrays, strict=True)]

    def _claim(self, piece: Piece, expiries: list[tuple[int, int]]) -> tuple[int, int]:
        """The step after which the piece's slot is free, and that slot."""
        if self.blocks.resident:
            return START, piece.number
        return heapq.heapreplace(expiries, (piece.last_step, expiries[0][1]))

    def _within(self, stretch: Stretch) -> dict[str, Ints]:
        """By axis, where each sample starts in its piece's box."""
        samples, drawn = self.blocks.samples, stretch.samples
        places = {samples.window_axis: drawn.offset, samples.axis: drawn.row}
        within = {dim: place - stretch.corners[dim][stretch.piece] for dim, place in places.items()}
        for i, axis in enumerate(samples.crop):
            corner = stretch.corners[axis.dim][stretch.piece] if axis.dim in stretch.corners else 0
            within[axis.dim] = (drawn.origin[:, i] - corner) % axis.length
        return within

    def _reads_into(self, slot: int, box: Mapping[str, slice]) -> Sequence[Read]:
        transfers = [column.transfer(slot, box) for column in self._columns]
        return [partial(self._fill_shared, slot, transfers)] if self._shared else self._reads(transfers)

    def _fill_shared(self, slot: int, transfers: list[Transfer], wait: Wait) -> Sequence[Read]:
        assert self._shared
        self._shared.fill_once(slot, lambda: self._errand(transfers).run(wait))
        return ()
