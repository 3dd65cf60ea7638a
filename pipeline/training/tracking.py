"""Trackers: listeners that follow one training run, such as TensorBoard."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pipeline.events import Event, Listener, TrainingStarted
from pipeline.graph.adapter import Adaptable, Adapter
from pipeline.graph.description import describe
from pipeline.graph.job import JobContext
from pipeline.graph.stage import Stage
from pipeline.storage import urls


@dataclass(frozen=True)
class Run:
    """What a tracker is told of a training run."""

    id: str
    """It stays the same when the run is resumed or continued."""
    stage: str
    resumed_from: int | None
    config: dict[str, Any]
    """The train stage's fields."""
    folder: str
    """A local folder for this run's files."""


class Tracker(Adaptable):
    """A recipe for a listener to one training run. Any class with `__call__(event)` serves as one.

    Its constructor receives `run` if it asks for it, and its `close()` is called however the run ends.
    """

    entry_points: ClassVar[str] = "trackers"
    supplied: ClassVar[tuple[str, ...]] = ("run",)

    @classmethod
    def adapter(cls) -> type[Adapter]:
        return _ListenerClass

    def check(self) -> None:
        """Raise `ConfigError` if it cannot work here. Called when the run is planned."""

    def open(self, run: Run) -> Listener:
        raise NotImplementedError


class _ListenerClass(Tracker, Adapter):
    def open(self, run: Run) -> Listener:
        listener: Listener = self.call(run=run)
        return listener


@contextlib.contextmanager
def tracking(trackers: Sequence[Tracker], stage: Stage, context: JobContext, emit: Listener) -> Iterator[Listener]:
    """A listener that also feeds the trackers. One that fails later is dropped, rather than the run."""
    listeners: list[Listener] = []

    def listen(event: Event) -> None:
        emit(event)
        if isinstance(event, TrainingStarted):
            home = context.cache if urls.is_local(context.cache) else os.getcwd()
            run = Run(event.run, event.stage, event.resumed_from, describe(stage), f"{home}/tracking/{event.run}")
            for tracker in trackers:
                listeners.append(tracker.open(run))
                stack.callback(_quietly, getattr(listeners[-1], "close", lambda: None))
        listeners[:] = [listener for listener in listeners if _quietly(listener, event)]

    with contextlib.ExitStack() as stack:
        yield listen


def _quietly(call: Any, *arguments: Any) -> bool:
    try:
        call(*arguments)
    except Exception as error:
        warnings.warn(f"a tracker failed, and is given nothing more: {type(error).__name__}: {error}", stacklevel=1)
        return False
    return True
