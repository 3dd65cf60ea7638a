"""The pool's memory: equal slots that pieces are decoded into, and batches gathered from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from pipeline.arrays.boxes import BoxReader, Errand, Read, Wait, in_one_thread
from pipeline.arrays.views import Kept
from pipeline.loader.order.blocks import Blocks
from pipeline.loader.pool.columns import Column, aligned
from pipeline.loader.pool.shared import SharedSlots
from pipeline.loader.variables import Variable, Variables

_NARROW_SHARE = 0.1  # of the pool, that narrow variables may add to it
_ONE_THREAD_BYTES = 1 << 24  # a larger piece is shared between threads, even from a disk


class Slots:
    """With `shared_as`, they are those of every process of this machine that gives the same name."""

    def __init__(self, variables: Variables, blocks: Blocks, count: int, shared_as: str | None = None) -> None:
        self.count = count
        self._shared = None
        if shared_as:
            self._shared = SharedSlots.join(shared_as, count, blocks.slot_bytes, len(variables.pooled))
        allocate = self._shared.allocate if self._shared else aligned
        self.columns = {variable.name: Column(variable, blocks, count, allocate) for variable in variables.pooled}
        self._readers = [self._reader(variables, variable, blocks) for variable in variables.pooled]
        self._in_one_go = not variables.is_remote and blocks.slot_bytes <= _ONE_THREAD_BYTES
        self._plans_early = not self._shared

    def reads(self, slot: int, box: Mapping[str, slice]) -> Sequence[Read]:
        """The first of the reads that make a slot hold a piece's box. They may be kept long before they run."""
        if self._plans_early:
            errand = self._errand(slot, box)
            if not errand.afterwards:
                return self._reads_of(errand)
            self._plans_early = False  # such an errand holds memory for its values
        return [partial(self._plan_late, slot, box)]

    def _plan_late(self, slot: int, box: Mapping[str, slice], wait: Wait) -> Sequence[Read]:
        if self._shared:
            self._shared.fill_once(slot, lambda: self._errand(slot, box).run(wait))
            return ()
        return self._reads_of(self._errand(slot, box))

    def _reads_of(self, errand: Errand) -> Sequence[Read]:
        return [partial(in_one_thread, errand.reads())] if self._in_one_go else errand.reads()

    def _errand(self, slot: int, box: Mapping[str, slice]) -> Errand:
        errand = Errand()
        for reader, column in zip(self._readers, self.columns.values(), strict=True):
            reader.ask(column.transfer(slot, box), errand)
        return errand

    def _reader(self, variables: Variables, variable: Variable, blocks: Blocks) -> BoxReader:
        reader, samples = variables.reader(variable), blocks.samples
        spare_bytes = self.count * blocks.slot_bytes * _NARROW_SHARE / len(variables.pooled)
        if blocks.resident or variable.bytes_of({samples.axis: len(samples.rows)}) > spare_bytes:
            return reader
        shape = tuple(variable.sizes.values())
        return Kept(reader, variable.delivered, shape, samples.rows, variable.chunks[samples.axis])
