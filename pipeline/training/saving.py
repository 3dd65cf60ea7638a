"""What lets a loop be stopped and resumed: checkpoints, the log, and the signals of a scheduler.

Training does not wait for an outage on their account. A checkpoint goes to a local disk, and the log is written later.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from pipeline.errors import StorageError
from pipeline.events import CheckpointSaved, Table
from pipeline.graph.job import JobContext
from pipeline.models.checkpoints import Checkpoints, without_log, write_state
from pipeline.ranks import signals
from pipeline.ranks.world import World
from pipeline.storage import outages
from pipeline.storage.outbox import Outbox
from pipeline.training.feed import Feed
from pipeline.training.loop import Loop, Overseer
from pipeline.training.settings import Checkpointing
from pipeline.training.tables import restore_tables, save_tables

_LOG_SECONDS = 30.0
"""The usual pause between writes of the log. The first are shorter, so that a young run has a curve to show."""
_LOG_LINES_A_SECOND = 200
"""An object store cannot append, so the log is written whole. A long one is written so seldom as to keep to this."""
_STOP_SECONDS = 10.0
"""How long an outage is still waited for once a signal has come."""


class Saver(Overseer):
    """Every rank has one. That of rank 0 reads and writes."""

    def __init__(
        self,
        settings: Checkpointing,
        context: JobContext,
        world: World,
        write_log: Callable[[Sequence[Mapping[str, float]]], None],
        may_save: Callable[[], bool] = lambda: True,
    ) -> None:
        """All ranks ask `may_save` together. Where it says no, a checkpoint is passed over."""
        self._settings, self._context, self._world = settings, context, world
        self._write_log, self._may_save = write_log, may_save
        self._checkpoints = Checkpoints(context.storage, context.checkpoints, context.attempt)
        self._outboxes = [self._checkpoints.outbox] if world.rank == 0 else []
        """That of the checkpoints, and then that of the archive, if there is one."""
        self.run_id = context.attempt
        self._signals: list[int] = []
        self._due = False
        self._saved = (0, 0)
        self._saved_at = self._logged_at = time.monotonic()
        self._log_pause = 0.0
        self._logged_lines: int | None = None

    def furthest(self, feed: Feed, any_length: bool) -> dict[str, Any] | None:
        """The state to resume from, on all ranks. The feed takes up the order of its samples."""
        is_first = self._world.rank == 0
        state: dict[str, Any] | None = self._checkpoints.newest(feed.steps, any_length) if is_first else None
        if (state := self._world.share(state)) is None:
            return None
        if not feed.batches.follows(state["data"]):
            if is_first:
                warnings.warn("starting afresh: the checkpoint's samples came in another order", stacklevel=1)
            return None
        return state

    def resume(self, loop: Loop, state: Mapping[str, Any] | None) -> int | None:
        """Put a loop into the state that `furthest` gave, if it gave one, and return its step."""
        if state is None:
            return None
        loop.load_state_dict(state)
        self.run_id = state["run"]
        self._saved = loop.state.step, loop.state.closed
        if self._world.rank == 0:
            restore_tables(self._context, self.run_id, loop.state.closed // len(loop.feed.batches))
        return loop.state.step

    @contextlib.contextmanager
    def stoppable(self, loop: Loop) -> Iterator[None]:
        """Inside the block, a scheduler's signal makes all ranks save at one step and raise `Stopped`."""
        self._open_archive(loop)
        waiting = self._context.storage.outages
        patience = waiting.seconds

        def on_signal(number: int) -> None:
            self._signals.append(number)
            waiting.seconds = min(patience, _STOP_SECONDS)

        try:
            with signals.handling(signals.STOPS, on_signal):
                yield
                # A signal during the last step must still end the command, and a rerun has nothing left to train.
                if late := [number for caught in self._world.gather(self._signals) for number in caught]:
                    raise signals.Stopped.by(late[0], loop.state.step)
        except StorageError as error:
            if not self._signals:
                raise
            # The exit status must be the signal's, or a job script would not requeue.
            stopped = signals.Stopped.by(self._signals[0], self._saved[0])
            stopped.message += f", while waiting for storage: {error.message}"
            raise stopped from error
        finally:
            waiting.seconds = patience

    def votes(self) -> list[float]:
        minutes = self._settings.every_minutes
        late = bool(minutes and time.monotonic() - self._saved_at > 60 * minutes)
        return [late, *(number in self._signals for number in signals.STOPS)]

    def between_batches(self, loop: Loop, votes: list[float]) -> None:
        late, *stops = votes
        step, every = loop.state.step, self._settings.every_steps
        is_within_epoch = step % len(loop.feed.batches) != 0  # at an epoch's end, saving waits for the validation
        if is_within_epoch:
            self._archive(loop)
        if any(stops):
            self._save(loop)
            self.finish(loop)
            self._world.gather(None)  # the first error ends every rank, so none may come before rank 0 has written
            raise signals.Stopped.by(next(itertools.compress(signals.STOPS, stops)), step)
        self._due = self._due or bool(late) or bool(every and not step % every)
        if self._due and is_within_epoch:
            self._save(loop)
        pause = max(self._log_pause, (self._logged_lines or 0) / _LOG_LINES_A_SECOND)
        if loop.state.log and time.monotonic() - self._logged_at >= pause:
            self.write_log(loop)
        for outbox in reversed(self._outboxes):
            outbox.retry()

    def data_failed(self, loop: Loop) -> None:
        # Other ranks would be in the middle of the next step, and a checkpoint needs them all.
        if self._world.size == 1 and loop.state.step:
            self._save(loop)

    def keep_tables(self, loop: Loop, epoch: int, tables: Mapping[str, Table]) -> None:
        if self._world.rank == 0:
            whole = loop.state.step % len(loop.feed.batches) == 0
            save_tables(self._context, self.run_id, epoch, tables, whole)

    def after_epoch(self, loop: Loop) -> None:
        self._archive(loop)
        every, state = self._settings.every_epochs, loop.state
        periodic = every and not state.step // len(loop.feed.batches) % every
        if self._due or periodic or (self._settings.best and state.best_step == state.step):
            self._save(loop)

    def at_end(self, loop: Loop) -> None:
        self._save(loop)

    def write_log(self, loop: Loop) -> None:
        """Write the log so far, unless that means waiting."""
        with outages.briefly():
            self._write_new_log(loop)
        self._logged_at = time.monotonic()
        self._log_pause = min(2 * self._log_pause + 1, _LOG_SECONDS)

    def finish(self, loop: Loop) -> None:
        """Make up for what an outage has put off, and wait for that."""
        for outbox in reversed(self._outboxes):
            with _as_warning("a later run will see to it"):
                outbox.send()
        self._write_new_log(loop)

    def _write_new_log(self, loop: Loop) -> None:
        log = loop.state.log
        if self._world.rank == 0 and len(log) != self._logged_lines:
            with _as_warning("the log is behind, and the run goes on"):
                self._write_log(log)
                self._logged_lines = len(log)

    def _save(self, loop: Loop) -> None:
        place = loop.state.step, loop.state.closed
        if self._may_save() and self._saved != place:
            state = self._state(loop)
            if self._world.rank == 0:
                url = self._checkpoints.save(loop.state.step, loop.steps, state)
                self._checkpoints.prune(self._settings.keep, loop.state.best_step if self._settings.best else None)
                self._world.emit(CheckpointSaved(loop.name, loop.state.step, url))
        self._saved = place
        self._saved_at = time.monotonic()
        self._due = False

    def _state(self, loop: Loop) -> dict[str, Any]:
        whence = {"run": self.run_id, "data": loop.feed.batches.signature(), "spec": asdict(loop.spec)}
        return {**loop.state_dict(), **whence}

    def _open_archive(self, loop: Loop) -> None:
        """Say whose checkpoints these are. A place that cannot be written thus fails now, and not ten epochs later."""
        if self._settings.archive and self._world.rank == 0:
            record = {"stage": loop.name, "run": self.run_id, "steps": loop.steps}
            self._context.storage.write(f"{self._archive_url(loop)}/run.json", json.dumps(record, indent=2).encode())
            self._outboxes.append(Outbox(self._context.storage, self._archive_url(loop)))
            self._outboxes[-1].send()

    def _archive(self, loop: Loop) -> None:
        """It comes before the ordinary checkpoint of its step, so that no run resumes beyond one that is missing."""
        archive, step = self._settings.archive, loop.state.step
        if archive is None:
            return
        epoch, rest = divmod(step, len(loop.feed.batches))
        names = []
        if archive.every_epochs and rest == 0 and epoch % archive.every_epochs == 0:
            names.append(f"epoch-{epoch:04d}")
        if archive.every_steps and step % archive.every_steps == 0:
            names.append(f"step-{step:09d}")
        for name in names:
            state = self._state(loop)
            if self._world.rank == 0:
                write_state(self._outboxes[-1], f"{self._archive_url(loop)}/{name}", without_log(state), step=step)

    def _archive_url(self, loop: Loop) -> str:
        assert self._settings.archive is not None
        # The brackets of a sweep's variant would make a pattern of the URL, and its values may hold slashes.
        stage = re.sub(r"[^\w.=]+", "-", loop.name).strip("-")
        return f"{self._settings.archive.url}/{stage}-{self.run_id}"


@contextlib.contextmanager
def _as_warning(consequence: str) -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        warnings.warn(f"{error.message}; {consequence}", stacklevel=1)
