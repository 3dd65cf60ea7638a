"""The training loop: the same for every task, and on any number of ranks.

It counts steps and epochs, validates and keeps the log. The rest is left to those that it works with: a `Feed` gives
batches, a `Stepper` takes each step, `Replicas` keep the ranks alike, and an `Overseer` saves and stops it.
"""

from __future__ import annotations

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pipeline.errors import ConfigError, PipelineError, StorageError, suggest
from pipeline.events import EpochFinished, Progress, StepsLogged, Table
from pipeline.loader.dataset import Batch
from pipeline.models.checkpoints import detached
from pipeline.models.task import Spec, Step, Task
from pipeline.ranks.world import World
from pipeline.training.feed import Feed
from pipeline.training.figures import Figures, mean
from pipeline.training.objective import Objective
from pipeline.training.optimization import Average, OptimizerSettings, Scheduled, build_optimizers
from pipeline.training.replicas import replicate
from pipeline.training.settings import EarlyStopping
from pipeline.training.stepper import Stepper, StepSettings, seed_everything

_REPORT_SECONDS = 0.2


@dataclass(frozen=True)
class LoopSettings:
    task: Task
    seed: int
    sync_batch_norm: bool
    ema: float | None
    monitor: str
    maximize: bool
    early_stopping: EarlyStopping | None
    saves_best: bool
    log_every: int
    optimizing: OptimizerSettings
    stepping: StepSettings


@dataclass
class State:
    """How far a run has come. It is the same on every rank."""

    step: int = 0
    closed: int = 0
    """The step at which the last epoch was validated."""
    epoch_sums: dict[str, list[float]] = field(default_factory=dict)
    recent_sums: dict[str, list[float]] = field(default_factory=dict)
    """Each figure's sum and count, since the epoch began and since the last line of the log."""
    figures: dict[str, float] = field(default_factory=dict)
    """The last epoch's."""
    best_step: int | None = None
    best_figures: dict[str, float] = field(default_factory=dict)
    bar: float = math.inf
    """What early stopping wants to see beaten."""
    stale_epochs: int = 0
    log: list[dict[str, float]] = field(default_factory=list)


class Overseer:
    """It is called on all ranks together, at each point where a loop could be saved. This one does nothing."""

    def votes(self) -> list[float]:
        """This rank's wishes: to save, then to stop for each reason. Their sums reach `between_batches`."""
        return []

    def between_batches(self, loop: Loop, votes: list[float]) -> None:
        """Called after each step, and during a validation once a rank wishes to stop."""

    def data_failed(self, loop: Loop) -> None:
        """Called on one rank alone, between two steps, before the error of a batch that cannot be read ends the run."""

    def keep_tables(self, loop: Loop, epoch: int, tables: Mapping[str, Table]) -> None:
        """Called after each validation, with what the task has logged of its samples."""

    def after_epoch(self, loop: Loop) -> None:
        """Called once a whole epoch has been validated."""

    def at_end(self, loop: Loop) -> None:
        """Called after the last step."""


class Loop:
    """One rank's part of a run of `steps`."""

    def __init__(
        self,
        settings: LoopSettings,
        module: torch.nn.Module,
        spec: Spec,
        feed: Feed,
        world: World,
        *,
        name: str,
        steps: int,
        patch_loss: Callable[[Tensor], Tensor] | None = None,
        overseer: Overseer | None = None,
    ) -> None:
        self._overseer = overseer or Overseer()
        self.settings, self.module, self.feed, self.world = settings, module, feed, world
        self.name, self.steps, self._per_epoch = name, steps, len(feed.batches)
        self.optimizers = build_optimizers(settings.optimizing, module, steps, -(-steps // self._per_epoch))
        self._replicas = replicate(Objective(module, settings.task, patch_loss), world, feed, settings.sync_batch_norm)
        self.stepper = Stepper(settings.stepping, self._replicas, self.optimizers, feed.batches.batch_size)
        self.average = Average(module, settings.ema) if settings.ema else None
        self.state = State()
        self.best_weights: dict[str, Tensor] | None = None
        self.spec = spec
        self._waited = self._trained = self._reported = 0.0

    @property
    def first_optimizer(self) -> Scheduled:
        """The one whose rate is logged, and around whose steps an evaluator's tasks run."""
        return next(iter(self.optimizers.values()))

    @property
    def data_wait(self) -> float:
        """The share of this rank's training time that went to waiting for batches."""
        return self._waited / self._trained if self._trained else 0.0

    @property
    def stopped_early(self) -> bool:
        stopping = self.settings.early_stopping
        return stopping is not None and self.state.stale_epochs >= stopping.patience

    def run(self) -> None:
        """Train, and leave in the model the weights to keep: the last or the best, averaged or not."""
        with self.stepper.ready():
            while True:
                if self.state.step > self.state.closed and not self.state.step % self._per_epoch:
                    self._close_epoch()
                    self._overseer.after_epoch(self)
                if self.state.step == self.steps or self.stopped_early:
                    break
                self._train_epoch()
            self.stepper.check_weights(self.state.step)
            self._overseer.at_end(self)  # before a part of an epoch is validated, which a longer run would not do
            if self.state.step > self.state.closed:
                self._close_epoch()
        with self._averaged():
            weights = self.best_weights or (detached(self.module.state_dict()) if self.average else None)
        if weights:
            self.module.load_state_dict(weights)

    def state_dict(self) -> dict[str, Any]:
        """All ranks call it together."""
        self._collect()
        self.stepper.check_weights(self.state.step)
        return {
            "progress": vars(self.state),
            "model": self.module.state_dict(),
            "optimizers": {name: scheduled.state_dict() for name, scheduled in self.optimizers.items()},
            "scaler": self.stepper.scaler.state_dict(),
            "counts": self.stepper.counts,
            "average": self.average.values if self.average else None,
            "best": self.best_weights,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.state, self.best_weights = State(**state["progress"]), state["best"]
        self.module.load_state_dict(state["model"])
        for name, scheduled in self.optimizers.items():
            scheduled.load_state_dict(state["optimizers"][name])
        self.stepper.scaler.load_state_dict(state["scaler"])
        self.stepper.counts = state["counts"]
        if self.average:
            self.average.load(state["average"])

    def validate(self, part: list[Batch] | None = None) -> dict[str, float]:
        """The task's figures on the validation split, each sample counted once; or on a `part` of its batches."""
        return self._validated(part)[0]

    def _validated(self, part: list[Batch] | None = None) -> tuple[dict[str, float], dict[str, Table]]:
        data, task, world = self.feed.held_out, self.settings.task, self.world
        if data is None:
            return {}, {}
        self.module.eval()
        self._replicas.share_buffers()
        seed_everything(world, self.settings.seed, -1)
        figures, step = Figures(task.reducers()), self._step(training=False)
        data.set_epoch(0)
        votes: list[float] = []
        with self._averaged(), torch.set_grad_enabled(task.needs_gradients):
            for batch in part or data:
                if samples := len(batch["index"]):
                    given = task.training_batch(world.place(batch), step)
                    with self.stepper.autocast():
                        figures.add(task.evaluation_step(self.module, given, step), samples)
                # A validation may outlast the notice that a scheduler gives.
                if not part and (wishes := self._overseer.votes()):
                    votes = world.sum(torch.tensor(wishes).double()).tolist()
                    if any(votes[1:]):
                        break
        if any(votes[1:]):
            self._overseer.between_batches(self, votes)
        tables = {} if part else figures.take_tables(world)
        return figures.take(world), tables

    def _train_epoch(self) -> None:
        state, data = self.state, self.feed.batches
        epoch, done = divmod(state.step, self._per_epoch)
        data.load_state_dict({"epoch": epoch, "step": done})
        self.module.train()
        for batch in self._timed(self._read(data)):
            step = self._step(training=True)
            rate = self.first_optimizer.rate(state.step)
            if not (state.step + 1) % self._per_epoch:  # an epoch's last batch may be short
                self.stepper.counts = {}
            losses, votes = self.stepper.step(batch, step, self._overseer.votes())
            state.step += 1
            self._add({"loss": losses[0]})
            if len(losses) > 1:
                self._add({f"{name}/loss": loss for name, loss in zip(self.optimizers, losses, strict=True)})
            for scheduled, loss in zip(self.optimizers.values(), losses, strict=True):
                scheduled.record(*loss)
                scheduled.advance("step")
                if self.settings.task.advances_schedule(step):
                    scheduled.advance("manual")
            if self.average:
                self.average.update()
            self._report(rate)
            self._overseer.between_batches(self, votes)
            if state.step == self.steps:
                break

    def _close_epoch(self) -> None:
        state, settings = self.state, self.settings
        self._collect()
        epoch, whole = -(-state.step // self._per_epoch), not state.step % self._per_epoch
        if whole and not any(count for _, count in state.epoch_sums.values()):
            raise PipelineError(f"no sample of epoch {epoch} has a target", hint="check the data for NaN")
        figures = {f"train/{name}": mean(*sums) for name, sums in state.epoch_sums.items()}
        with self._reading():
            validated, tables = self._validated()
        figures |= {f"val/{name}": value for name, value in validated.items()}
        self._overseer.keep_tables(self, epoch, tables)
        state.figures = figures
        state.epoch_sums = {}
        state.closed = state.step
        if settings.monitor in figures or settings.saves_best or settings.early_stopping:
            self._judge(self._monitored())
        if whole:
            for scheduled in self.optimizers.values():
                scheduled.advance("epoch", self._monitored)
        state.log.append({"epoch": epoch, "step": state.step, **figures})
        self.world.emit(EpochFinished(self.name, epoch, state.step, figures, tables))

    def _monitored(self) -> float:
        name, figures = self.settings.monitor, self.state.figures
        if name not in figures:
            raise ConfigError(f"there is no figure '{name}'", hint=suggest(name, figures, "figures"), field="monitor")
        return figures[name]

    def _judge(self, value: float) -> None:
        state, settings = self.state, self.settings
        sign = -1 if settings.maximize else 1
        if math.isnan(value):
            reason = "no sample has a target, or the model gives NaN"
            warnings.warn(f"'{settings.monitor}' is NaN, so this epoch cannot be the best: {reason}", stacklevel=1)
        if sign * value < sign * state.best_figures.get(settings.monitor, sign * math.inf):
            state.best_step, state.best_figures = state.step, state.figures
            if settings.saves_best:
                with self._averaged():
                    self.best_weights = detached(self.module.state_dict())
        if settings.early_stopping:
            if sign * value < state.bar - settings.early_stopping.min_delta:
                state.bar, state.stale_epochs = sign * value, 0
            else:
                state.stale_epochs += 1

    def _step(self, training: bool) -> Step:
        number = self.state.step
        rate = self.first_optimizer.share(number)
        epoch = (number if training else max(number - 1, 0)) // self._per_epoch
        return Step(self.spec, self.settings.seed, training, epoch, number, rate, next(iter(self.optimizers)))

    def _averaged(self) -> contextlib.AbstractContextManager[None]:
        return self.average.applied() if self.average else contextlib.nullcontext()

    def _add(self, figures: Mapping[str, list[float]]) -> None:
        for sums in (self.state.epoch_sums, self.state.recent_sums):
            for name, (total, count) in figures.items():
                before = sums.get(name, (0.0, 0.0))
                sums[name] = [before[0] + total, before[1] + count]

    def _collect(self) -> None:
        self._add(self.stepper.figures.take_sums(self.world))

    def _report(self, rate: float) -> None:
        state = self.state
        if not state.step % self.settings.log_every:
            self._collect()
            figures = {**{f"batch/{name}": mean(*sums) for name, sums in state.recent_sums.items()}, "lr": rate}
            if self.feed.held_out is not None and (batches := self.feed.logged_batches):
                figures |= {f"val_batch/{name}": value for name, value in self.validate(batches).items()}
                self.module.train()
            state.log.append({"step": state.step, **figures})
            state.recent_sums = {}
            self.world.emit(StepsLogged(self.name, state.step, figures))
        if time.monotonic() - self._reported > _REPORT_SECONDS or state.step == self.steps:
            self._reported = time.monotonic()
            loss = mean(*state.epoch_sums["loss"])
            self.world.emit(Progress(self.name, "steps", state.step, self.steps, {"loss": loss}))

    def _read(self, data: Iterable[Batch]) -> Iterator[Batch]:
        with self._reading():
            yield from data

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            self._overseer.data_failed(self)
            raise

    def _timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            given = time.perf_counter()
            self._waited += given - asked
            self._trained += given - asked
            try:
                yield batch
            finally:
                asked = time.perf_counter()
                self._trained += asked - given
