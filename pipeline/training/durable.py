"""The loop that can be stopped and resumed: it writes checkpoints and a log."""

from __future__ import annotations

import contextlib
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch

from pipeline.events import CheckpointSaved
from pipeline.graph.job import JobContext
from pipeline.models import folder
from pipeline.models.checkpoints import Checkpoints
from pipeline.models.task import Spec
from pipeline.ranks import signals
from pipeline.ranks.world import World
from pipeline.training.feed import Feed
from pipeline.training.loop import Loop

if TYPE_CHECKING:
    from pipeline.training.training import Training

_LOG_SECONDS = 30.0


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
        self._signals: list[int] = []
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

    @contextlib.contextmanager
    def stoppable(self) -> Iterator[None]:
        """Inside the block, a scheduler's signal makes all ranks save at one step and raise `Stopped`."""
        with signals.handling(signals.STOPS, self._signals.append):
            yield
            # A signal during the last step must still end the command, and a rerun has nothing left to train.
            if late := [number for caught in self.world.gather(self._signals) for number in caught]:
                raise signals.Stopped.by(late[0], self.state.step)

    def votes(self) -> list[float]:
        minutes = self._settings.every_minutes
        late = bool(minutes and time.monotonic() - self._saved_at > 60 * minutes)
        return [late, *(number in self._signals for number in signals.STOPS)]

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
            self._write_files()

    def _write_files(self) -> None:
        folder.save_log(self._context, self.state.log)
        for name, text in self.training.task.log_files(self.state.log).items():
            self._context.write(name, text.encode())

    def _save(self) -> None:
        step = self.state.step
        if self._saved != (step, self.state.closed):
            state: dict[str, Any] = {**self.state_dict(), "run": self.run_id, "data": self.feed.order}
            state["spec"] = asdict(self.spec)  # for `init_from` a checkpoint
            if self.world.rank == 0:
                url = self._checkpoints.save(step, self.steps, state)
                self._checkpoints.prune(self._settings.keep, self.state.best_step if self._settings.best else None)
                self.world.emit(CheckpointSaved(self.name, step, url))
        self._saved, self._saved_at, self._due = (step, self.state.closed), time.monotonic(), False
