"""Indexes that know their rows' class labels, for the stages that join, pick or deal out rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import Index

PERIOD_LENGTH = "period_seconds"
"""The known value that says how long a period each row covers, where a source's bounds give unequal ones."""


@dataclass(frozen=True, eq=False)
class SourceIndex(Index):
    """An index that knows its source's class labels, so that rows can be picked by them while planning."""

    known: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    grid: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """The source's axes `latitude` and `longitude`, for a stage whose key depends on their shape."""


def known_values(index: Index) -> dict[str, NDArray[Any]]:
    """Everything with one value a row that is known before any stage runs."""
    variables = index.known if isinstance(index, SourceIndex) else {}
    return {**variables, **{name: label.values for name, label in index.coords.items()}}


def with_known(index: Index, known: Mapping[str, NDArray[Any]]) -> SourceIndex:
    variables = {name: values for name, values in known.items() if name not in index.coords}
    grid = source_grid(index)
    return SourceIndex(index.axis, index.size, index.coords, index.partition_rows, index.codec, variables, grid)


def source_grid(index: Index) -> Mapping[str, NDArray[Any]]:
    return index.grid if isinstance(index, SourceIndex) else {}


def take_rows(index: Index, rows: NDArray[np.int64]) -> SourceIndex:
    known = {name: values[rows] for name, values in known_values(index).items()}
    return with_known(replace(index, size=len(rows), coords=index.labels(rows)), known)


def as_ranges(rows: NDArray[np.int64]) -> list[range]:
    """Rows in their order, as runs of consecutive ones."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return [range(int(run[0]), int(run[-1]) + 1) for run in runs if run.size]
