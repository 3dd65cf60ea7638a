"""Where decoded pieces wait for their batches. There are two ways, with one set of batches as their result.

`Slots` hold each piece as it is stored, and samples are gathered from there. `Seating` writes each sample straight
to its place in a batch that is still to come, which spares a copy where samples share no values.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from pipeline.arrays.boxes import BoxReader, Errand, Read, Wait
from pipeline.arrays.transfers import Transfer
from pipeline.arrays.views import Kept
from pipeline.core.tables import Copy
from pipeline.loader.order.blocks import Blocks
from pipeline.loader.order.lanes import Order
from pipeline.loader.order.schedule import Bundle
from pipeline.loader.pool.memory import Recycler
from pipeline.loader.variables import Variable, Variables

START = -1
"""The step after which memory is free that nothing has used yet."""
_NARROW_SHARE = 0.1  # of the pool, that narrow variables may add to it
_ONE_THREAD_BYTES = 1 << 24  # a larger piece is shared between threads, even from a disk


class Load(NamedTuple):
    """A piece's first reads. They may be kept for long, and may write once the step `free_after` is made."""

    free_after: int
    reads: Sequence[Read]


class Holding(ABC):
    """It has the memory of `count` whole pieces, and serves one pass at a time. `recyclers` give that of batches."""

    def __init__(
        self, variables: Variables, blocks: Blocks, count: int, recyclers: Mapping[str, Recycler], longest: int
    ) -> None:
        """`longest` is the number of steps that a bundle has room for."""
        self.count, self.blocks, self._longest = count, blocks, longest
        self._recyclers = [recyclers[variable.name] for variable in variables.pooled]
        self._readers = [self._reader(variables, variable) for variable in variables.pooled]
        self.pieces_a_thread = 0 if variables.is_remote else _ONE_THREAD_BYTES // max(blocks.slot_bytes, 1)
        """How many whole pieces one thread may read in one go. With none, each piece is shared between threads."""
        self._plans_early = True

    @abstractmethod
    def plan(self, order: Order, steps: range, lanes: range) -> Iterator[Load | Bundle]:
        """A pass. Each bundle follows the loads of the pieces that it is the first to need."""

    @abstractmethod
    def take(self, bundle: Bundle) -> tuple[list[NDArray[Any]], list[Copy]]:
        """For the next bundle, once its pieces are loaded: each variable's array, and the copies that complete them."""

    def end_pass(self) -> None:
        """No thread works for the pass any longer."""
        return

    def _reads(self, transfers: list[Transfer]) -> Sequence[Read]:
        """Those of a piece, given a transfer for each variable."""
        if self._plans_early:
            errand = self._errand(transfers)
            if not errand.afterwards:
                return errand.reads()
            self._plans_early = False  # such an errand holds memory for its values
        return [partial(self._plan_late, transfers)]

    def _plan_late(self, transfers: list[Transfer], _: Wait) -> Sequence[Read]:
        return self._errand(transfers).reads()

    def _errand(self, transfers: list[Transfer]) -> Errand:
        errand = Errand()
        for reader, transfer in zip(self._readers, transfers, strict=True):
            reader.ask(transfer, errand)
        return errand

    def _reader(self, variables: Variables, variable: Variable) -> BoxReader:
        reader, samples = variables.reader(variable), self.blocks.samples
        spare_bytes = self.count * self.blocks.slot_bytes * _NARROW_SHARE / len(variables.pooled)
        if self.blocks.resident or variable.bytes_of({samples.axis: len(samples.rows)}) > spare_bytes:
            return reader
        shape = tuple(variable.sizes.values())
        return Kept(reader, variable.delivered, shape, samples.rows, variable.chunks[samples.axis])
