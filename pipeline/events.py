"""What happens during a run. Progress bars, logs and tests all listen to this one stream."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Table = Mapping[str, Sequence[Any]]
"""Columns of one length, by name."""


@dataclass(frozen=True)
class Event:
    stage: str


@dataclass(frozen=True)
class StageStarted(Event):
    reason: str


@dataclass(frozen=True)
class Progress(Event):
    """`done` of `total` units (partitions, steps, batches) of the stage's current phase."""

    unit: str
    done: int
    total: int
    figures: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class PartitionWritten(Event):
    index: int
    stored_bytes: int
    reused: bool


@dataclass(frozen=True)
class Tabulated(Event):
    """A few rows for the user to see before a long computation, such as what a training draws its batches from."""

    table: Table


@dataclass(frozen=True)
class TrainingStarted(Event):
    run: str
    """The run's id, which resuming keeps."""
    steps: int
    resumed_from: int | None


@dataclass(frozen=True)
class StepsLogged(Event):
    """The means over the steps since the last such event, and the learning rate."""

    step: int
    figures: Mapping[str, float]


@dataclass(frozen=True)
class EpochFinished(Event):
    epoch: int
    step: int
    figures: Mapping[str, float]
    tables: Mapping[str, Table] = field(default_factory=dict)
    """What the task has logged of each validation sample."""


@dataclass(frozen=True)
class CheckpointSaved(Event):
    step: int
    url: str


@dataclass(frozen=True)
class StageFinished(Event):
    """A stage ran, failed, was found in the cache, or is fused."""

    result: Any
    """Its `pipeline.Result`."""


Listener = Callable[[Event], None]
