"""A train stage on one rank: its model, its loop with checkpoints, and the files that it leaves."""

from __future__ import annotations

import json
import math
import random
import signal
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from pipeline.events import CheckpointSaved, TrainingStarted
from pipeline.graph.job import JobContext, Outcome
from pipeline.training import folder, records, signals
from pipeline.training.checkpoints import Checkpoints
from pipeline.training.feed import Feed
from pipeline.training.loop import Loop
from pipeline.training.parts import Model
from pipeline.training.task import Spec, Step
from pipeline.training.training import Training
from pipeline.training.world import World

_CALIBRATION_BATCH = 16
_LOG_SECONDS = 30.0


def fit(training: Training, context: JobContext, world: World) -> Outcome:
    feed = Feed(training, context.data["input"], context.storage, world)
    module, spec = _initial_model(training, context, feed, world)
    loop = DurableLoop(training, module, spec, feed, world, context)
    resumed_from = loop.resume()
    facts = {"run": loop.run_id, **({} if resumed_from is None else {"resumed_from": resumed_from})}
    records.save_surroundings(context, world, facts)
    world.emit(TrainingStarted(context.name, loop.run_id, loop.steps, resumed_from))
    with signals.handling(signals.STOPS, loop.signals.append):
        try:
            loop.run()
        finally:
            loop.write_log()
        if world.rank == 0:
            folder.save_model(context, module.state_dict(), spec)
        waiting = max(world.gather(loop.data_wait))
        # A signal during the last step must still end the command, and a rerun has nothing left to train.
        if late := [number for caught in world.gather(loop.signals) for number in caught]:
            raise signals.Stopped.by(late[0], loop.state.step)
    state, best = loop.state, loop.best_weights is not None
    metrics = {
        "steps": state.step,
        **(state.best_figures if best else state.figures),
        **({"best_step": state.best_step or 0} if best else {}),
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "data_wait": waiting,
    }
    return Outcome(metrics, {**facts, **({"stopped_early": True} if state.step < loop.steps else {})})


def _initial_model(training: Training, context: JobContext, feed: Feed, world: World) -> tuple[torch.nn.Module, Spec]:
    source = training.init_from if isinstance(training.init_from, str) else context.folders.get("init_from")
    spec = training.task.spec(context.data["input"].schema)
    if world.rank == 0:
        stored, described = folder.read_spec(context.storage, source) if source else None, spec.extras
        reading = {"batch_size": _CALIBRATION_BATCH, **training.task.calibration(context.data["input"].schema)}
        spec = training.task.calibrate(spec, iter(feed.sample(**reading)))
        if type(training.model).calibrate is not Model.calibrate:
            spec = training.model.calibrate(spec, iter(feed.sample(_CALIBRATION_BATCH)))
        if stored and stored.same_input(spec):  # weights belong with the statistics that they were trained with
            training.model.check_start(stored, spec)
            statistics = {name: value for name, value in stored.extras.items() if name not in described}
            spec = replace(spec, extras={**spec.extras, **statistics})
    spec = world.share(spec)
    torch.manual_seed(training.seed)
    np.random.seed(training.seed % 2**32)
    random.seed(training.seed)
    module = training.model.build(spec)
    if source:
        folder.load_weights(module, context.storage, source, "init_from")
    module.to(world.device)
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):  # they get their shapes from a first batch
        training.task.training_step(module.eval(), feed.filler, Step(spec, training.seed))
    return module, spec


class DurableLoop(Loop):
    """The loop, with checkpoints and a log. Rank 0 reads and writes them."""

    def __init__(
        self,
        training: Training,
        module: torch.nn.Module,
        spec: Spec,
        feed: Feed,
        world: World,
        context: JobContext,
        patch_loss: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        super().__init__(
            training, module, spec, feed, world, name=context.name, steps=feed.steps, patch_loss=patch_loss
        )
        self._context, self._settings = context, training.checkpoint
        self._checkpoints = Checkpoints(context.storage, context.checkpoints, context.attempt)
        self.run_id = context.attempt
        self.signals: list[int] = []
        self._due = False
        self._saved = (0, 0)
        self._saved_at = self._logged_at = time.monotonic()

    def resume(self) -> int | None:
        """Take up the furthest checkpoint, and return its step."""
        scheduler, state = self.training.scheduler, None
        if self.world.rank == 0:
            state = self._checkpoints.newest(self.steps, any_length=not (scheduler and scheduler.spans_run))
            if state and state["data"] != self.feed.order:
                warnings.warn("starting afresh: the checkpoint's samples came in another order", stacklevel=1)
                state = None
        if (state := self.world.share(state)) is None:
            return None
        self.load_state_dict(state)
        self.run_id, self._saved = state["run"], (self.state.step, self.state.closed)
        return self.state.step

    def votes(self) -> list[float]:
        minutes = self._settings.every_minutes
        late = bool(minutes and time.monotonic() - self._saved_at > 60 * minutes)
        return [late, *(number in self.signals for number in signals.STOPS)]

    def between_batches(self, votes: list[float]) -> None:
        (late, *stops), every = votes, self._settings.every_steps
        if any(stops):
            self._save()
            self.write_log()
            self.world.gather(None)  # the first error ends every rank, so none may be raised before rank 0 has written
            raise signals.Stopped.by(signal.SIGUSR1 if not stops[0] else signal.SIGTERM, self.state.step)
        self._due = self._due or bool(late) or bool(every and not self.state.step % every)
        if self._due and self.state.step % len(self.feed.batches):  # at an epoch's end, after its validation
            self._save()
        elif time.monotonic() - self._logged_at > _LOG_SECONDS:
            self.write_log()

    def after_epoch(self) -> None:
        every, state = self._settings.every_epochs, self.state
        periodic = every and not state.step // len(self.feed.batches) % every
        if self._due or periodic or (self._settings.best and state.best_step == state.step):
            self._save()

    def at_end(self) -> None:
        self._save()

    def write_log(self) -> None:
        self._logged_at = time.monotonic()
        if self.world.rank == 0:
            lines = ({k: v if math.isfinite(v) else None for k, v in line.items()} for line in self.state.log)
            self._context.write(folder.LOG, "".join(json.dumps(line) + "\n" for line in lines).encode())
            for name, text in self.training.task.log_files(self.state.log).items():
                self._context.write(name, text.encode())

    def _save(self) -> None:
        step = self.state.step
        if self._saved != (step, self.state.closed):
            state: dict[str, Any] = {**self.state_dict(), "run": self.run_id, "data": self.feed.order}
            state["spec"] = asdict(self._first.spec)  # for `init_from` a checkpoint
            if self.world.rank == 0:
                url = self._checkpoints.save(step, self.steps, state)
                self._checkpoints.prune(self._settings.keep, self.state.best_step if self._settings.best else None)
                self.world.emit(CheckpointSaved(self.name, step, url))
        self._saved, self._saved_at, self._due = (step, self.state.closed), time.monotonic(), False
