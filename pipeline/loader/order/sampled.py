"""A sampler's batches, checked, shared among the ranks and turned into an order that the pool can read."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.boxes import Ints
from pipeline.batch_sizes import BatchSize
from pipeline.errors import ConfigError
from pipeline.loader.order.blocks import Blocks
from pipeline.loader.order.lanes import ListedOrder
from pipeline.loader.order.shuffle import mix
from pipeline.loader.sampler import Population, Sampler
from pipeline.loader.variables import GROUP, Variables


class Sampled:
    def __init__(
        self, sampler: Sampler, variables: Variables, blocks: Blocks, batch_size: BatchSize, seed: int
    ) -> None:
        self._sampler, self._blocks = sampler, blocks
        block = np.repeat(np.arange(len(blocks.counts)), blocks.counts)
        number = np.arange(len(block)) - (np.cumsum(blocks.counts) - blocks.counts)[block]
        rows = blocks.locate(block, number, mix(0)).row
        population = Population(rows, batch_size, seed, partial(_row_labels, variables))
        sampler.check(population)
        self.groups = sampler.groups(population)
        if self.groups is not None:
            if GROUP in variables.names:
                message = f"the variable '{GROUP}' has the name of a batch's own entry"
                raise ConfigError(message, hint="rename it, or leave it out of `variables`")
            self.groups = np.asarray(self.groups, np.int64)
            if self.groups.shape != rows.shape or self.groups.min() < 0:
                raise self._fault(f"groups must give a number from 0 for each of the {len(rows)} samples")
        self._population = replace(population, groups=self.groups)
        samples, sizes = self._epoch(0)
        self.steps, self.largest = len(sizes), int(sizes.max())
        self.digest = hashlib.sha256(samples.astype("<i8").tobytes() + sizes.astype("<i8").tobytes()).hexdigest()
        """Of the first epoch."""

    def order(self, epoch: int, rank: int, world_size: int) -> ListedOrder:
        """One rank's stretch of each batch. The first ranks take what does not divide."""
        samples, sizes = self._epoch(epoch)
        if len(sizes) != self.steps:
            raise self._fault(f"epoch gives {self.steps} batches for epoch 0, but {len(sizes)} for epoch {epoch}")
        even, rest = np.divmod(sizes, world_size)
        own, firsts = even + (rank < rest), np.cumsum(sizes) - sizes + rank * even + np.minimum(rank, rest)
        places = np.repeat(firsts - (np.cumsum(own) - own), own) + np.arange(own.sum())
        return ListedOrder(self._blocks, samples[places], own, self._population.seed, epoch)

    def _epoch(self, number: int) -> tuple[Ints, Ints]:
        batches = [np.asarray(batch) for batch in self._sampler.epoch(self._population, number)]
        if not batches or any(batch.ndim != 1 or not batch.size or batch.dtype.kind not in "iu" for batch in batches):
            raise self._fault("epoch must give a list of batches, each a list of one or more whole numbers")
        samples, count = np.concatenate(batches, dtype=np.int64, casting="unsafe"), len(self._population)
        if (outside := samples[(samples < 0) | (samples >= count)]).size:
            raise self._fault(f"epoch names sample {outside[0]}, but they are numbered from 0 to {count - 1}")
        return samples, np.array([len(batch) for batch in batches])

    def _fault(self, what: str) -> ConfigError:
        return ConfigError(f"{type(self._sampler).__name__}.{what}", field="sampler")


def _row_labels(variables: Variables, name: str) -> NDArray[Any] | None:
    return variables.group.labels(name, variables.axis)
