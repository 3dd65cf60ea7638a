"""The training loop: the same for every task, and on any number of ranks."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from pipeline.errors import ConfigError, PipelineError
from pipeline.events import EpochFinished, Progress
from pipeline.graph.job import JobContext, Outcome
from pipeline.loader.dataset import Batch, ShardedDataset
from pipeline.training import folder
from pipeline.training.training import Training
from pipeline.training.world import World

_CALIBRATION_BATCH = 16
_REPORT_SECONDS = 0.2


class Loop:
    """One rank's part of a run."""

    def __init__(self, training: Training, context: JobContext, world: World) -> None:
        self.training, self.context, self.world = training, context, world
        split, validation = training.splits(context.data["input"].schema.index)
        self.data = self._dataset(split, "task")
        self.held_out = self._dataset(validation, "validation") if validation else None
        spec = training.task.spec(context.data["input"].schema)
        if world.rank == 0:
            spec = training.task.calibrate(spec, iter(self._sample(split, _CALIBRATION_BATCH)))
        self.spec = world.share(spec)
        self.total_steps = training.steps or (training.epochs or 1) * len(self.data)

        torch.manual_seed(training.seed)
        self.module = training.model.build(self.spec).to(world.device)
        if not any(parameter.requires_grad for parameter in self.module.parameters()):
            raise ConfigError("the model has no parameters to train", field="model")
        self.model = self.module
        if world.size > 1:
            self.model = DistributedDataParallel(self.module, [world.device] if world.device.type == "cuda" else None)
            torch.manual_seed(training.seed + 1 + world.rank)  # or every rank would drop the same units
        self.optimizer = training.optimizer.build(self.module.parameters())
        self.scheduler = training.scheduler and training.scheduler.build(self.optimizer, self.total_steps)

        self.step = 0
        self.log: list[dict[str, float]] = []
        self._spare: Batch | None = None
        self._waited = self._trained = self._reported = 0.0

    def run(self) -> Outcome:
        while self.step < self.total_steps:
            epoch = self.step // len(self.data)
            figures = {"train/loss": self._train_epoch(epoch)}
            if self.held_out is not None:
                figures["val/loss"] = self._validate(self.held_out)
            self.log.append({"epoch": epoch + 1, "step": self.step, **figures})
            self.world.emit(EpochFinished(self.context.name, epoch + 1, figures))
        if self.world.rank == 0:
            folder.save_model(self.context, self.module, self.spec)
            self.context.write(folder.LOG, "".join(json.dumps(line) + "\n" for line in self.log).encode())
        waiting = max(self.world.gather(self._waited / self._trained))
        parameters = sum(parameter.numel() for parameter in self.module.parameters())
        return Outcome({"steps": self.step, **figures, "parameters": parameters, "data_wait": waiting})

    def _train_epoch(self, epoch: int) -> float:
        self.model.train()
        self.data.set_epoch(epoch)
        total = weight = 0.0
        started = time.perf_counter()
        for batch in self._timed(self.data):
            loss, count = self._train_step(batch)
            total, weight = total + loss, weight + count
            self._report(total / weight if weight else math.nan)
            if self.step == self.total_steps:
                break
        self._trained += time.perf_counter() - started
        if not weight and self.step >= len(self.data):
            raise PipelineError(f"no sample of epoch {epoch + 1} has a target", hint="check the data for NaN")
        return total / weight if weight else math.nan

    def _train_step(self, batch: Batch) -> tuple[float, float]:
        """One optimizer step. Returns the loss sum and the count of the global batch."""
        world, rows = self.world, batch["index"]
        # A rank without samples still joins the step, which DDP needs, with a batch that counts for nothing.
        share = 1.0 if len(rows) else 0.0
        self._spare = batch if len(rows) else self._spare or self._any_batch()
        loss, count = self.training.task.training_step(self.model, world.place(self._spare), self.spec)
        own = torch.stack([loss.detach().double(), torch.as_tensor(count, device=loss.device).double()])
        total, weight = world.sum(own * share).tolist()
        if not math.isfinite(total):
            culprits = sorted(row for part in world.gather(rows.tolist()) for row in part)
            raise PipelineError(
                f"the loss is {total} at step {self.step + 1}, on the samples that start at rows {culprits}",
                hint="lower the learning rate, set `clip_norm`, or check those rows for extreme values",
            )
        self.optimizer.zero_grad(set_to_none=True)
        # DDP averages over ranks; this makes it the mean over the global batch, however that is shared.
        (loss * (share * world.size / weight if weight else 0.0)).backward()
        if self.training.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.module.parameters(), self.training.clip_norm)
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()
        self.step += 1
        return total, weight

    @torch.no_grad()
    def _validate(self, data: ShardedDataset) -> float:
        self.module.eval()
        sums = torch.zeros(2, dtype=torch.float64, device=self.world.device)
        data.set_epoch(0)
        for batch in data:
            if len(batch["index"]):
                loss, count = self.training.task.training_step(self.module, self.world.place(batch), self.spec)
                sums[0] += loss
                sums[1] += count
        total, weight = self.world.sum(sums).tolist()
        return float(total / weight) if weight else math.nan

    def _dataset(self, split: str | None, field: str, **overrides: Any) -> ShardedDataset:
        training, stored, world = self.training, self.context.data["input"], self.world
        arguments = {
            "batch_size": training.batch_size,
            "seed": training.seed,
            "buffer": training.buffer,
            "rank": world.rank,
            "world_size": world.size,
            "pin_memory": world.device.type == "cuda",
            **training.task.sampling(stored.schema),
            **overrides,
        }
        try:
            return ShardedDataset(stored.url, split=split, storage=self.context.storage, **arguments)
        except ConfigError as error:
            error.field = field
            raise

    def _sample(self, split: str | None, batch_size: int) -> ShardedDataset:
        """Training samples that are the same on every rank, and that need no pool to be filled."""
        return self._dataset(split, "task", batch_size=batch_size, rank=0, world_size=1, buffer=1)

    def _any_batch(self) -> Batch:
        split, _ = self.training.splits(self.context.data["input"].schema.index)
        return next(iter(self._sample(split, 2)))

    def _timed(self, data: ShardedDataset) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in data:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def _report(self, loss: float) -> None:
        if time.monotonic() - self._reported > _REPORT_SECONDS or self.step == self.total_steps:
            self._reported = time.monotonic()
            self.world.emit(Progress(self.context.name, "steps", self.step, self.total_steps, {"loss": loss}))
