"""A run's data, as one rank sees it."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any

from pipeline.errors import ConfigError
from pipeline.graph.job import StoredData
from pipeline.loader.dataset import Batch, ShardedDataset
from pipeline.storage.access import Storage
from pipeline.training.training import Training
from pipeline.training.world import World


class Feed:
    def __init__(self, training: Training, stored: StoredData, storage: Storage, world: World) -> None:
        self._training, self._stored, self._storage, self._world = training, stored, storage, world
        self._split, validation = training.splits(stored.schema.index)
        self.batches = self._dataset(self._split, "task", drop_last=training.drop_last)
        self.held_out = self._dataset(validation, "validation", shuffle=False) if validation else None

    @property
    def steps(self) -> int:
        """The configured length of the run."""
        return self._training.steps or (self._training.epochs or 1) * len(self.batches)

    @cached_property
    def order(self) -> str:
        """Names the order of the samples, which a release of the loader may change."""
        return str(self.batches.state_dict(step=0)["order"])

    def without_validation(self) -> Feed:
        other = copy.copy(self)
        other.held_out = None
        return other

    def sample(self, batch_size: int, **overrides: Any) -> ShardedDataset:
        """Training samples that are the same on every rank, and that need no pool to be filled."""
        alone = {"batch_size": batch_size, "rank": 0, "world_size": 1, "buffer": 1, "device": None}
        return self._dataset(self._split, "task", **{**alone, **overrides})

    @cached_property
    def filler(self) -> Batch:
        """Two samples, for when the model must run and its result does not count."""
        return self._world.place(next(iter(self.sample(2))))

    def _dataset(self, split: str | None, field: str, **overrides: Any) -> ShardedDataset:
        training, world = self._training, self._world
        arguments = {
            "batch_size": training.batch_size,
            "seed": training.seed,
            "buffer": training.buffer,
            "rank": world.rank,
            "world_size": world.size,
            "device": world.device,
            "disk_cache": training.disk_cache,
            **training.task.sampling(self._stored.schema),
            **overrides,
        }
        try:
            return ShardedDataset(self._stored.url, split=split, storage=self._storage, **arguments)
        except ConfigError as error:
            error.field = field
            raise
