"""The settings of a run. Each part of training declares the few that it needs, and gets them from the train stage."""

from __future__ import annotations

import dataclasses
import typing
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from pipeline.errors import ConfigError
from pipeline.graph.component import Url

S = TypeVar("S")


class Archive(BaseModel):
    """Checkpoints that are kept for good, outside the cache, as `<url>/<stage>-<run id>/epoch-0010`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    url: Url
    every_epochs: PositiveInt | None = None
    every_steps: PositiveInt | None = None
    """These are named `step-000010000`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.every_epochs or self.every_steps):
            raise ConfigError("nothing says which checkpoints to archive", hint="add `every_epochs` or `every_steps`")
        return self


class Checkpointing(BaseModel):
    """When a run saves its state. It also does so at its end, and when a signal stops it."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    every_steps: PositiveInt | None = None
    every_epochs: PositiveInt | None = None
    every_minutes: PositiveFloat | None = 15
    keep: PositiveInt = 2
    """How many of the latest are kept. With two, a damaged one has another behind it."""
    best: bool = True
    """Also save and keep the epoch with the best `monitor`."""
    archive: Archive | None = None


class EarlyStopping(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    patience: PositiveInt
    """Epochs in a row without an improvement of `monitor`, after which the run ends."""
    min_delta: NonNegativeFloat = 0.0
    """The least change that counts as one."""


def settings_from(stage: object, kind: type[S]) -> S:
    """A dataclass whose fields are the stage's of the same names. One that is such a dataclass is filled in turn."""
    values: dict[str, Any] = {}
    for name, hint in typing.get_type_hints(kind).items():
        is_nested = isinstance(hint, type) and dataclasses.is_dataclass(hint)
        values[name] = settings_from(stage, hint) if is_nested else getattr(stage, name)
    return kind(**values)
