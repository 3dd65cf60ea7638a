"""Comparing and cutting coordinates and indexes, for the stages that join or pick."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import ConfigError, Index, suggest, times


@dataclass(frozen=True, eq=False)
class SourceIndex(Index):
    """An index that knows its source's class labels, so that rows can be picked by them while planning."""

    known: Mapping[str, NDArray[Any]] = field(default_factory=dict)


def known_values(index: Index) -> dict[str, NDArray[Any]]:
    """Everything with one value a row that is known before any stage runs."""
    variables = index.known if isinstance(index, SourceIndex) else {}
    return {**variables, **{name: label.values for name, label in index.coords.items()}}


def with_known(index: Index, known: Mapping[str, NDArray[Any]]) -> SourceIndex:
    variables = {name: values for name, values in known.items() if name not in index.coords}
    return SourceIndex(index.axis, index.size, index.coords, index.partition_rows, index.codec, variables)


def take(index: Index, rows: NDArray[np.int64]) -> SourceIndex:
    known = {name: values[rows] for name, values in known_values(index).items()}
    return with_known(replace(index, size=len(rows), coords=index.labels(rows)), known)


def as_ranges(rows: NDArray[np.int64]) -> list[range]:
    """Rows in their order, as runs of consecutive ones."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return [range(int(run[0]), int(run[-1]) + 1) for run in runs if run.size]


def comparable(labels: NDArray[Any]) -> tuple[NDArray[Any], str | None]:
    """Labels as an array that sorts and subtracts, with their calendar if they are dates."""
    return times.to_ticks(labels) if times.is_time(labels) else (labels, None)


def show(label: Any) -> str:
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "s"))
    return str(label.isoformat() if hasattr(label, "isoformat") else label)


def close(a: Any, b: Any, slack: float = 0.0) -> bool:
    """Equal within the rounding of float32."""
    a, b = np.asarray(a), np.asarray(b)
    kinds = a.dtype.kind + b.dtype.kind
    if a.shape != b.shape or "f" not in kinds or not set(kinds) <= set("fiu"):
        try:
            return bool(a.shape == b.shape and (a == b).all())
        except TypeError:  # dates of two calendars
            return False
    # A grid that was computed in float32 is as wrong near zero as at its ends.
    floor = 1e-6 * float(np.ptp(a[np.isfinite(a)])) if a.size > 1 and np.isfinite(a).any() else 0.0
    return bool(np.allclose(a, b, rtol=1e-6, atol=max(floor / 4, slack), equal_nan=True))


def finest_step(labels: NDArray[Any]) -> float:
    steps = np.diff(np.unique(labels.astype(np.float64)))
    return float(steps[steps > 0].min(initial=np.inf))


def same_axis(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Equal but for rounding. Far from zero, as with metres north or Julian days, `close` alone spans whole steps."""
    if not close(a, b):
        return False
    return "f" not in a.dtype.kind + b.dtype.kind or not (np.abs(a - b) > finest_step(a) / 4).any()


def order_like(ours: NDArray[Any], theirs: NDArray[Any]) -> NDArray[np.int64] | None:
    """The steps of `theirs` that give `ours`, if they are one axis in any order."""
    if same_axis(ours, theirs):
        return np.arange(len(ours))
    if ours.shape != theirs.shape:
        return None
    order = np.argsort(theirs)[np.argsort(np.argsort(ours))]
    return order if same_axis(ours, theirs[order]) else None


def check_variables(names: Iterable[str], data: xr.Dataset, field: str = "variables") -> None:
    for name in names:
        if name not in data.data_vars:
            hint = suggest(name, map(str, data.data_vars), "variables")
            raise ConfigError(f"there is no variable '{name}'", hint=hint, field=field)
