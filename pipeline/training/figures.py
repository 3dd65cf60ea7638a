"""Combining the figures of batches, so that neither the batch size nor the ranks change them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pipeline.errors import ConfigError
from pipeline.events import Table
from pipeline.models.task import Reducer
from pipeline.ranks.world import World


class Figures:
    """One rank's figures so far. They stay on their device until they are asked for."""

    def __init__(self, reducers: Mapping[str, Reducer] | None = None) -> None:
        self._reducers = reducers or {}
        self._parts: dict[str, Any] = {}
        self._tables: dict[str, list[Table]] = {}
        for name, reducer in self._reducers.items():
            if not (callable(reducer) or reducer in ("mean", "sum", "min", "max")):
                hint = "use mean, sum, min, max, or a function of all the values"
                raise ConfigError(f"'{name}' has the unknown reducer {reducer!r}", hint=hint, field="task")

    def add(self, figures: Mapping[str, Any], samples: int) -> None:
        for name, figure in figures.items():
            if isinstance(figure, Mapping):
                self._tables.setdefault(name, []).append({title: _listed(column) for title, column in figure.items()})
                continue
            reducer, so_far = self._reducers.get(name, "mean"), self._parts.get(name)
            values = _tensor(figure[0] if isinstance(figure, tuple) else figure)
            if callable(reducer):
                self._parts.setdefault(name, []).append(np.atleast_1d(values.cpu().numpy()))
            elif reducer == "mean":
                if isinstance(figure, tuple):
                    total, count = values.sum(), _tensor(figure[1])
                elif values.ndim:
                    total, count = values.sum(), _tensor(values.numel())
                else:
                    total, count = values * samples, _tensor(samples)
                self._parts[name] = (total, count) if so_far is None else (so_far[0] + total, so_far[1] + count)
            elif values.numel():
                part = getattr(values, reducer)()
                self._parts[name] = part if so_far is None else getattr(torch.stack([so_far, part]), reducer)()

    def take_sums(self, world: World) -> dict[str, list[float]]:
        """The sum and count of each mean over all ranks, and a fresh start."""
        return {name: np.sum(parts, axis=0).tolist() for name, parts in self._take(world).items()}

    def take(self, world: World) -> dict[str, float]:
        """Each figure over all ranks, and a fresh start."""
        found = {}
        for name, parts in self._take(world).items():
            reducer = self._reducers.get(name, "mean")
            if callable(reducer):
                found[name] = float(reducer(np.concatenate([values for part in parts for values in part])))
            else:
                found[name] = mean(*np.sum(parts, axis=0)) if reducer == "mean" else float(getattr(np, reducer)(parts))
        return found

    def take_tables(self, world: World) -> dict[str, Table]:
        """Each table with the rows of all ranks, in the order of its first column."""
        parts: dict[str, list[Table]] = {}
        for share in world.gather(self._tables):
            for name, own in share.items():
                parts.setdefault(name, []).extend(own)
        self._tables = {}
        tables: dict[str, Table] = {}
        for name, own in parts.items():
            rows = [row for part in own for row in zip(*part.values(), strict=True)]
            rows.sort(key=lambda row: row[0])
            tables[name] = {title: [row[place] for row in rows] for place, title in enumerate(own[0])}
        return tables

    def _take(self, world: World) -> dict[str, list[Any]]:
        own = {name: _on_host(part) for name, part in self._parts.items()}
        self._parts, self._tables = {}, {}
        found: dict[str, list[Any]] = {}
        for share in world.gather(own):
            for name, part in share.items():
                found.setdefault(name, []).append(part)
        return found


def mean(total: float, count: float) -> float:
    return float(total / count) if count else math.nan


def _on_host(part: Any) -> Any:
    """A figure so far is a list of arrays for a function to reduce, a mean's sum and count, or one tensor."""
    if isinstance(part, list):
        return part
    return tuple(map(float, part)) if isinstance(part, tuple) else float(part)


def _listed(column: Any) -> list[Any]:
    return list(column.tolist() if hasattr(column, "tolist") else column)


def _tensor(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64).detach()
