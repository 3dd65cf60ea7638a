"""The statistics that a source gives of its own variables. They travel in attributes, where `normalize` finds them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

_PREFIX = "source_statistics_"
_DATES = ("start", "end")


def as_attrs(figures: Mapping[str, Any], start: str | None, end: str | None) -> dict[str, Any]:
    """From some of `mean`, `std`, `min` and `max`, and the first and last date that they were computed from."""
    found: dict[str, Any] = {key: float(value) for key, value in figures.items() if math.isfinite(value)}
    if found and start and end:
        found |= {"start": str(start), "end": str(end)}
    return {_PREFIX + key: value for key, value in found.items()}


def from_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """What `as_attrs` was given, with the dates as `start` and `end`."""
    found = {key.removeprefix(_PREFIX): value for key, value in attrs.items() if key.startswith(_PREFIX)}
    return {key: value for key, value in found.items() if isinstance(value, str if key in _DATES else int | float)}


def without(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attrs.items() if not key.startswith(_PREFIX)}


def converted(attrs: Mapping[str, Any], scale: float, offset: float) -> dict[str, Any]:
    """The attributes of a variable after it has become `scale * variable + offset`."""
    given = from_attrs(attrs)
    figures: dict[str, Any] = {key: given[key] * scale + offset for key in ("mean", "min", "max") if key in given}
    if scale < 0:
        figures = {{"min": "max", "max": "min"}.get(key, key): value for key, value in figures.items()}
    if "std" in given:
        figures["std"] = given["std"] * abs(scale)
    return without(attrs) | as_attrs(figures, given.get("start"), given.get("end"))
