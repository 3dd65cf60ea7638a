"""A run's data, as one rank sees it."""

from __future__ import annotations

import copy
import itertools
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pipeline.errors import ConfigError
from pipeline.graph.job import StoredData
from pipeline.loader.dataset import Batch, ShardedDataset
from pipeline.loader.sampler import InTurn, Sampler
from pipeline.ranks.world import World
from pipeline.storage.access import Storage

if TYPE_CHECKING:
    from pipeline.training.training import Training

_ALONE: dict[str, Any] = {"rank": 0, "world_size": 1, "buffer": 1, "device": None}


class Feed:
    def __init__(self, training: Training, stored: StoredData, storage: Storage, world: World) -> None:
        self._training, self._stored, self._storage, self._world = training, stored, storage, world
        self._split, self._validation = training.splits(stored.schema.index)
        self.batches = self._dataset(self._split, "task", drop_last=training.drop_last, sampler=training.drawn_by)
        self.held_out: ShardedDataset | None = None
        if self._validation:
            batch_size = -(-training.held_out_batch // world.size) * world.size
            self.held_out = self._dataset(self._validation, "validation", batch_size=batch_size, shuffle=False)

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
        """Training samples that are the same on every rank, and that need no pool to be filled.

        Where the task's sampler has groups, each batch is of one of them, and they take turns.
        """
        own = self._training.task.sampler()
        if own and type(own).groups is not Sampler.groups and overrides.get("shuffle", True):
            overrides = {"sampler": InTurn(of=own), **overrides}
        return self._dataset(self._split, "task", **{**_ALONE, "batch_size": batch_size, **overrides})

    @cached_property
    def glimpse(self) -> list[Batch]:
        """This rank's share of `log_validation` batches, drawn at random from the validation split."""
        training, world = self._training, self._world
        data = self._dataset(self._validation, "validation", batch_size=training.held_out_batch, **_ALONE)
        return [
            {name: tensor.tensor_split(world.size)[world.rank].clone() for name, tensor in batch.items()}
            for batch in itertools.islice(data, training.log_validation)
        ]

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
            error.field = error.field if str(error.field).startswith(("sampler", "batch_size")) else field
            raise
