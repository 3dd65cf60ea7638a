"""A run's data, as one rank sees it."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch

from pipeline.arrays.schema import Index
from pipeline.batch_sizes import BatchSize
from pipeline.errors import ConfigError
from pipeline.graph.component import overrides
from pipeline.graph.job import StoredData
from pipeline.loader.dataset import Batch, ShardedDataset
from pipeline.loader.sampler import InTurn, Sampler
from pipeline.models.task import Spec, Step, Task
from pipeline.ranks.world import World
from pipeline.storage.access import Storage
from pipeline.storage.quota import DiskCache

_ALONE: dict[str, Any] = {"rank": 0, "world_size": 1, "buffer": 1, "device": None}


@dataclass(frozen=True)
class FeedSettings:
    task: Task
    splits: Callable[[Index], tuple[str | None, str | None]]
    batch_size: BatchSize
    held_out_batch: int
    drawn_by: Sampler | None
    drop_last: bool
    seed: int
    buffer: int
    disk_cache: str | None
    disk_cache_size: int | None
    epochs: int | None
    steps: int | None
    log_validation: int


class Feed:
    def __init__(self, settings: FeedSettings, stored: StoredData, storage: Storage, world: World) -> None:
        self._settings, self._world, self.schema = settings, world, stored.schema
        self._group = stored.open(storage, DiskCache.of(settings.disk_cache, settings.disk_cache_size))
        self._split, self._validation = settings.splits(stored.schema.index)
        self.batches = self._dataset(self._split, "task", drop_last=settings.drop_last, sampler=settings.drawn_by)
        self.held_out: ShardedDataset | None = None
        if self._validation:
            batch_size = -(-settings.held_out_batch // world.size) * world.size
            self.held_out = self._dataset(self._validation, "validation", batch_size=batch_size, shuffle=False)

    @property
    def steps(self) -> int:
        """The configured length of the run."""
        return self._settings.steps or (self._settings.epochs or 1) * len(self.batches)

    def without_validation(self) -> Feed:
        other = copy.copy(self)
        other.held_out = None
        return other

    def sample(self, batch_size: int, **changes: Any) -> ShardedDataset:
        """Training samples that are the same on every rank, and that need no pool to be filled.

        Where the task's sampler has groups, each batch is of one of them, and they take turns.
        """
        sampler = self._settings.task.sampler()
        if sampler and overrides(sampler, Sampler, "groups") and changes.get("shuffle", True):
            changes = {"sampler": InTurn(of=sampler), **changes}
        return self._dataset(self._split, "task", **{**_ALONE, "batch_size": batch_size, **changes})

    def whole(self, split: Literal["training", "validation"], batch_size: int) -> Iterable[Batch]:
        """Every sample of a split, shuffled, on each rank."""
        if split == "training":
            return self.sample(batch_size)
        alone = {**_ALONE, "batch_size": batch_size}
        return self._dataset(self._validation, "validation", **alone) if self._validation else ()

    @cached_property
    def logged_batches(self) -> list[Batch]:
        """This rank's share of `log_validation` batches, drawn at random from the validation split."""
        if self.held_out is None or not self._settings.log_validation:
            return []
        settings, world = self._settings, self._world
        data = self._dataset(self._validation, "validation", batch_size=settings.held_out_batch, **_ALONE)
        return [
            {name: tensor.tensor_split(world.size)[world.rank].clone() for name, tensor in batch.items()}
            for batch in itertools.islice(data, settings.log_validation)
        ]

    @cached_property
    def filler(self) -> Batch:
        """Two samples, for when the model must run and its result does not count."""
        return self._world.place(next(iter(self.sample(2))))

    def try_model(self, module: torch.nn.Module, spec: Spec) -> None:
        """Put a model into its mode of evaluation, and have the task call it on the filler."""
        task, step = self._settings.task, Step(spec, self._settings.seed)
        task.training_step(module.eval(), task.training_batch(self.filler, step), step)

    def _dataset(self, split: str | None, field: str, **changes: Any) -> ShardedDataset:
        settings, world = self._settings, self._world
        arguments = {
            "batch_size": settings.batch_size,
            "seed": settings.seed,
            "buffer": settings.buffer,
            "rank": world.rank,
            "world_size": world.size,
            "device": world.device,
            **settings.task.training_sampling(self.schema),
            **changes,
        }
        try:
            return ShardedDataset(self._group, split=split, **arguments)
        except ConfigError as error:
            error.field = error.field if str(error.field).startswith(("sampler", "batch_size")) else field
            raise
