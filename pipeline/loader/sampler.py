"""`Sampler`: an order of the samples that replaces the loader's own shuffle. Describing one does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.arrays.boxes import Ints
from pipeline.batch_sizes import BatchSize, check_plain
from pipeline.errors import ConfigError
from pipeline.events import Table
from pipeline.graph.component import Component
from pipeline.loader.order.shuffle import interleave, mix, permute


@dataclass(frozen=True, eq=False)
class Population:
    """The samples that a sampler draws from, numbered from 0, and random numbers that no hardware changes."""

    rows: Ints
    """The first row of each sample."""
    batch_size: BatchSize
    seed: int
    read: Callable[[str], NDArray[Any] | None]
    """A coordinate or variable with one value for each row of the store, if there is one."""
    groups: Ints | None = None
    """What `Sampler.groups` gave."""
    _labels: dict[str, NDArray[Any]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def label(self, name: str) -> NDArray[Any]:
        """For each sample, its first row's value of a coordinate or variable that has one value a row."""
        if name not in self._labels:
            if (values := self.read(name)) is None:
                hint = "a sampler can use coordinates and variables that lie along the sample axis alone"
                raise ConfigError(f"the data has no '{name}' with one value a row", hint=hint, field="sampler")
            self._labels[name] = values[self.rows]
        return self._labels[name]

    def uniform(self, count: int, *keys: int) -> NDArray[np.float64]:
        """Numbers in [0, 1) that depend on the seed and the keys, such as the epoch, alone."""
        return np.asarray((mix(self._key(*keys), np.arange(count)) >> np.uint64(11)) / 2.0**53)

    def shuffled(self, samples: ArrayLike, *keys: int) -> Ints:
        """Some samples in an order that depends on the seed and the keys alone."""
        given = np.asarray(samples, np.int64)
        return given[permute(np.arange(len(given)), len(given), self._key(*keys))]

    @cached_property
    def group_sizes(self) -> Ints:
        """The samples in each group."""
        assert self.groups is not None, "the sampler must define groups"
        return np.bincount(self.groups)

    def draw(self, shares: ArrayLike, sizes: ArrayLike, steps: range) -> list[Ints]:
        """Some steps of an endless run, each of which takes the next `sizes[g]` samples of one group `g`.

        Groups come in proportion to `shares`: at random, but exactly over any long stretch. Each goes
        through one shuffle of its samples after another, leaving out what does not fill a batch. A group
        that is smaller than its batch comes whole.
        """
        weights, counts = np.asarray(shares, np.float64), self.group_sizes
        used = np.flatnonzero(weights > 0)
        chosen, nth = interleave(weights[used] / weights.sum(), self.seed % 2**63, steps)
        group = used[chosen]
        size = np.minimum(np.broadcast_to(sizes, counts.shape), counts)[group]
        shuffle, nth = np.divmod(nth, counts[group] // size)
        ends = np.cumsum(size)
        places = np.repeat(nth * size - (ends - size), size) + np.arange(ends[-1])
        return np.split(self._member(np.repeat(group, size), places, np.repeat(shuffle, size)), ends[:-1])

    def in_turn(self, size: int) -> list[Ints]:
        """Every sample once: up to `size` of the first group, then of the second, and so on, round after round."""
        counts = self.group_sizes
        group = np.repeat(np.arange(len(counts)), counts)
        places = np.arange(len(group)) - (np.cumsum(counts) - counts)[group]
        batch = places // size * len(counts) + group
        order = np.argsort(batch, kind="stable")
        return np.split(self._member(group, places, 0)[order], np.flatnonzero(np.diff(batch[order])) + 1)

    def _member(self, group: Ints, place: Ints, shuffle: ArrayLike) -> Ints:
        counts = self.group_sizes
        within = permute(place, counts[group], mix(self._key(), group, shuffle))
        return np.asarray(self._by_group[(np.cumsum(counts) - counts)[group] + within])

    @cached_property
    def _by_group(self) -> Ints:
        assert self.groups is not None
        return np.argsort(self.groups, kind="stable")

    def _key(self, *keys: int) -> NDArray[np.uint64]:
        return mix(np.uint64(self.seed % 2**64), *keys)


class Sampler(Component):
    """Says which samples make up each global batch. Define `epoch`, as a pure function of its arguments.

    The loader shares each batch among the ranks, so a run is the same on any number of them, and resumes
    anywhere. Batches may differ in size, and may be smaller than the number of ranks.
    """

    entry_points: ClassVar[str] = "samplers"

    def epoch(self, population: Population, number: int) -> Sequence[ArrayLike]:
        """The samples of each batch of an epoch. All epochs have as many batches; samples may repeat."""
        raise NotImplementedError(f"{type(self).__name__} must define epoch(self, population, number)")

    def groups(self, population: Population) -> Ints | None:
        """A number from 0 for each sample, for `Population.draw`. Batches then carry it as `group`."""
        return None

    def check(self, population: Population) -> None:
        """Raise `ConfigError` for unfit data or `batch_size`. In a plan, only coordinates are known as labels."""
        check_plain(population.batch_size)

    def summary(self, population: Population) -> Table | None:
        """What it draws from, to be shown before training. It knows the same labels as `check`."""
        return None


class InTurn(Sampler):
    """Another sampler's groups, evenly: what statistics of the training data are taken from."""

    of: Sampler

    def groups(self, population: Population) -> Ints | None:
        return self.of.groups(population)

    def epoch(self, population: Population, number: int) -> Sequence[ArrayLike]:
        return population.in_turn(check_plain(population.batch_size))
