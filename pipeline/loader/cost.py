"""What an epoch will take from storage, estimated from the chunks behind a few of its pieces."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pipeline.arrays.boxes import Cost, Errand
from pipeline.arrays.groups import ArrayGroup
from pipeline.arrays.sampling import Sampling
from pipeline.loader.order.by_row import blocks_of
from pipeline.loader.order.lanes import shuffled
from pipeline.loader.order.samples import find_samples
from pipeline.loader.pool.columns import Column
from pipeline.loader.variables import Variables

_COMPARED_PIECES = 100_000
_SAMPLED_PIECES = 10


@dataclass(frozen=True)
class EpochCost:
    cost: Cost
    wanted: float
    """The bytes that the pieces hold, which is about what an epoch would decode of a copy."""
    is_once: bool
    """Whether the data fit in the buffer, so that later epochs read nothing."""
    caveats: list[str]


def epoch_cost(group: ArrayGroup, sampling: Sampling, split: str | None, batch_size: int, buffer: int) -> EpochCost:
    variables = Variables(group, sampling)
    sampling = replace(sampling, favour=sampling.favour and replace(sampling.favour, share=0))  # a plan reads no masks
    blocks = blocks_of(find_samples(variables, split, sampling), variables.pooled, batch_size, buffer, shuffle=True)
    columns = [(variables.reader(variable), Column(variable, blocks, 1)) for variable in variables.pooled]
    order = shuffled(blocks, batch_size, 0, 0, lanes := range(batch_size))
    pieces = order.pieces(np.arange(min(order.piece_count, _COMPARED_PIECES)), lanes)
    count = min(order.piece_count, _SAMPLED_PIECES)
    by_size = np.argsort(pieces.stop - pieces.start, kind="stable")
    chosen = by_size[(2 * np.arange(count) + 1) * len(by_size) // (2 * count)]
    boxes = blocks.boxes(pieces.block[chosen], pieces.start[chosen], pieces.stop[chosen], order.key)
    cost, wanted = Cost(), 0
    for number in range(count):
        box, errand = {dim: slice(int(a[number]), int(b[number])) for dim, (a, b) in boxes.items()}, Errand()
        for reader, column in columns:
            reader.ask(column.transfer(0, box), errand)
        cost += errand.cost()
        extents = {dim: min(part.stop - part.start, blocks.extents.get(dim, part.stop)) for dim, part in box.items()}
        wanted += sum(variable.bytes_of(extents) for variable in variables.pooled)
    times = order.piece_count / count
    return EpochCost(cost * times, wanted * times, blocks.resident, variables.caveats())
