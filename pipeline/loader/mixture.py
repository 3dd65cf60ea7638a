"""Several datasets as one, each drawn from by weight."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import torch

from pipeline.errors import ConfigError
from pipeline.loader.epochs import Batch, Epochs
from pipeline.loader.order.shuffle import interleave, mix

_BLENDED_STEPS = 8


class Mixable(Epochs):
    """What a mixture needs to know of its datasets. `ShardedDataset` describes each of these."""

    rank: int
    world_size: int
    batch_size: int
    sampler: object

    @property
    @abstractmethod
    def samples(self) -> int: ...

    @property
    @abstractmethod
    def layout(self) -> dict[str, tuple[str, tuple[int, ...]]]: ...


class Mixture(Epochs):
    """See `ShardedDataset.mix`.

    Each step draws one dataset's next full batch. Then, a few steps at a time, every lane shuffles its
    own samples among those steps: that blends the datasets within batches, alike on any number of ranks.
    """

    def __init__(
        self, datasets: Sequence[Mixable], weights: Sequence[float], steps: int | None, seed: int, blend: bool
    ) -> None:
        super().__init__(shuffle=True)
        if len(weights) != len(datasets) or not datasets or not all(0 < weight < math.inf for weight in weights):
            raise ConfigError(f"{len(datasets)} datasets need as many positive weights, not {list(weights)}")
        if len({(data.rank, data.world_size) for data in datasets}) > 1:
            raise ConfigError("the datasets of a mixture must have the same rank and world_size")
        self._lengths = [len(data) if data.sampler else data.samples // data.batch_size for data in datasets]
        for i, data in enumerate(datasets):
            if not self._lengths[i]:
                message = f"dataset {i} has {data.samples} samples, fewer than its batch of {data.batch_size}"
                raise ConfigError(message, hint="lower its batch_size")
            if "source" in data.layout:
                hint = "rename it, or leave it out of `variables`"
                raise ConfigError(
                    f"dataset {i} has a variable 'source', which is the name of a batch's own entry", hint=hint
                )
            if blend and data.sampler:
                message = f"dataset {i} has a sampler, whose batches cannot be blended with others"
                raise ConfigError(message, hint="pass blend=False to take each batch whole from one dataset")
            if blend and (data.batch_size, data.layout) != (datasets[0].batch_size, datasets[0].layout):
                raise ConfigError(
                    f"dataset {i} gives batches of {data.batch_size} x {data.layout}, "
                    f"and dataset 0 of {datasets[0].batch_size} x {datasets[0].layout}",
                    hint="make them alike, or pass blend=False to take each batch whole from one of them",
                )
        if steps is not None and steps < 1:
            raise ConfigError(f"an epoch needs at least 1 step, not {steps}")
        self._datasets, self._seed, self._cycle = list(datasets), seed % 2**63, _BLENDED_STEPS if blend else 1
        self._steps = steps or sum(self._lengths)
        self._shares = np.array(weights, np.float64) / sum(weights)

    def __len__(self) -> int:
        return self._steps

    def signature(self) -> str:
        parts = [self._steps, self._seed, self._cycle, self._shares.tolist(), [d.signature() for d in self._datasets]]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def _stagger(self, staggered: bool) -> None:
        for data in self._datasets:
            data._stagger(staggered)

    def batches(self, epoch: int, steps: range) -> Generator[Batch, None, None]:
        if not steps:
            return
        sources, nth = interleave(self._shares, self._seed, range(epoch * self._steps, (epoch + 1) * self._steps))
        first = steps[0] - steps[0] % self._cycle
        drawn_from, firsts = np.unique(sources[first:], return_index=True)
        taken = dict(zip(drawn_from.tolist(), nth[first + firsts].tolist(), strict=True))
        with contextlib.ExitStack() as stack:
            streams = {i: stack.enter_context(contextlib.closing(self._stream(i, n))) for i, n in taken.items()}
            for start in range(first, steps[-1] + 1, self._cycle):
                drawn = [next(streams[source]) for source in sources[start : start + self._cycle]]
                for step, batch in enumerate(self._blend(drawn, epoch, start), start):
                    if step in steps:
                        yield batch

    def _stream(self, source: int, taken: int) -> Generator[Batch, None, None]:
        """A dataset's full batches, through one of its own epochs after another."""
        first_epoch, step = divmod(taken, self._lengths[source])
        for epoch in itertools.count(first_epoch):
            steps = range(step if epoch == first_epoch else 0, self._lengths[source])
            with contextlib.closing(self._datasets[source].batches(epoch, steps)) as batches:
                for batch in batches:
                    yield {**batch, "source": torch.full_like(batch["index"], source)}

    def _blend(self, drawn: list[Batch], epoch: int, start: int) -> Iterator[Batch]:
        if len(drawn) == 1:
            yield drawn[0]
            return
        share = len(drawn[0]["index"])
        lanes = self._datasets[0].rank * share + np.arange(share)
        for picks in np.argsort(mix(self._seed, epoch, start + np.arange(len(drawn))[:, None], lanes), axis=0):
            batch = {name: torch.empty_like(tensor) for name, tensor in drawn[0].items()}
            for nth in np.unique(picks):
                chosen = torch.from_numpy(np.flatnonzero(picks == nth))
                for name, tensor in batch.items():
                    tensor[chosen] = drawn[nth][name][chosen]
            yield batch
