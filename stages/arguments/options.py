"""The types of fields that many components have."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from pipeline import ConfigError, limits


class Options(BaseModel):
    """A group of fields within a component, as frozen and as strict as that is."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, protected_namespaces=())


def _refuse_duration(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[\d.]+ ?[A-Za-z]+", value):
        hint = "it counts steps of the data: on six-hourly data, 12 hours are 2"
        raise ConfigError(f"'{value}' is a duration, not a number of steps", hint=hint)
    return value


StepCount = Annotated[PositiveInt, BeforeValidator(_refuse_duration)]
FrameCount = Annotated[limits.Frames, BeforeValidator(_refuse_duration)]
"""A number of steps that are all in each sample."""
Share = Annotated[float, Field(ge=0, le=1)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1)]


def check_heads(width: int, heads: int, field: str) -> None:
    if width % heads:
        raise ConfigError(
            f"{heads} heads do not divide a width of {width}", hint="change `width` or `heads`", field=field
        )


def check_distinct(items: Iterable[Hashable], field: str | None, hint: str = "remove one") -> None:
    if repeated := [item for item, count in Counter(items).items() if count > 1]:
        raise ConfigError(f"'{repeated[0]}' is listed twice", hint=hint, field=field)
