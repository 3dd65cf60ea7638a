"""Scores of events, such as rain of at least 1 mm: ETS, the fractions skill score, and the Brier score."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, PositiveInt

from pipeline import Comparison, Metric

Sums = Mapping[str, Any]


class _OfEvents(Metric):
    thresholds: Annotated[tuple[FiniteFloat, ...], Field(min_length=1)]
    """In physical units. An event is a value of at least that. Each gives a score, such as `ets_0.5`."""
    below: bool = False
    """An event is a value of at most that instead, as frost is."""
    variables: tuple[str, ...] | None = None
    """Those that the thresholds are meant for; by default all."""

    @property
    def name(self) -> str:
        return self._title + "".join(f"_{name}" for name in self.variables or ())

    @property
    def _title(self) -> str:
        return type(self).__name__.lower() + "_below" * self.below

    def sums(self, case: Comparison) -> Sums | None:
        if self.variables is not None and case.truth.name not in self.variables:
            return None
        each = [self._sums(case, threshold) for threshold in self.thresholds]
        return None if each[0] is None else {"sums": np.array(each)}

    def score(self, sums: Sums) -> dict[str, float]:
        pairs = zip(self.thresholds, sums["sums"], strict=True)
        return {f"{self._title}_{threshold:g}": float(self._score(*own)) for threshold, own in pairs}

    def _events(self, values: NDArray[Any], threshold: float) -> NDArray[np.bool_]:
        # Undoing a normalisation in float32 may leave a value that equals the threshold just beside it.
        slack = 2e-7 * abs(threshold)
        return np.asarray(values <= threshold + slack if self.below else values >= threshold - slack)

    def _sums(self, case: Comparison, threshold: float) -> list[float] | None:
        raise NotImplementedError

    def _score(self, *sums: float) -> float:
        raise NotImplementedError


class ETS(_OfEvents):
    """The equitable threat score: hits over hits, misses and false alarms, each less the hits of chance."""

    ideal = 1

    def _sums(self, case: Comparison, threshold: float) -> list[float]:
        forecast, seen = (self._events(array.values, threshold) for array in (case.predicted, case.truth))
        weights = case.weights.values
        return [weights[forecast & seen].sum(), weights[forecast].sum(), weights[seen].sum(), weights.sum()]

    def _score(self, *sums: float) -> float:
        hits, forecast, seen, total = sums
        by_chance = forecast * seen / total
        either = forecast + seen - hits - by_chance
        return (hits - by_chance) / either if either > 1e-12 * total else math.nan


class FSS(_OfEvents):
    """The fractions skill score: how alike the shares of events are in every square that lies within the grid."""

    ideal = 1

    window: PositiveInt = 3
    """The side of the squares, in points along the last two axes. It is in the score's name: `fss3_0.5`."""

    @property
    def _title(self) -> str:
        return f"fss{self.window}" + "_below" * self.below

    def _sums(self, case: Comparison, threshold: float) -> list[float] | None:
        if case.truth.ndim < 3 or min(case.truth.shape[-2:]) < self.window:
            return None
        counts = case.weights.values > 0
        points = self._in_squares(counts).clip(min=1)
        forecast, seen = (
            self._in_squares(self._events(array.values, threshold) & counts) / points
            for array in (case.predicted, case.truth)
        )
        weights = self._in_squares(case.weights.values).clip(min=0)
        return [(weights * (forecast - seen) ** 2).sum(), (weights * (forecast**2 + seen**2)).sum()]

    def _score(self, *sums: float) -> float:
        return 1 - sums[0] / sums[1] if sums[1] else math.nan

    def _in_squares(self, values: NDArray[Any]) -> NDArray[Any]:
        side, before = self.window, [(0, 0)] * (values.ndim - 2) + [(1, 0)] * 2
        table = np.pad(values, before).cumsum(axis=-1).cumsum(axis=-2)
        lines = table[..., side:, :] - table[..., :-side, :]
        return np.asarray(lines[..., side:] - lines[..., :-side])


class Brier(_OfEvents):
    """The mean squared error of the event's probability, which is the share of the members that have it."""

    ideal = 0

    fair: bool = False
    """Score the distribution that the members are drawn from, rather than the members as they are."""

    @property
    def _title(self) -> str:
        return super()._title + "_fair" * self.fair

    def _sums(self, case: Comparison, threshold: float) -> list[float]:
        members = case.predicted.values[:, None] if case.members is None else case.members.values
        chance, count = self._events(members, threshold).mean(axis=1), members.shape[1]
        errors = (chance - self._events(case.truth.values, threshold)) ** 2
        if self.fair and count > 1:
            errors -= chance * (1 - chance) / (count - 1)
        return list(case.mean_of(errors).values())

    def _score(self, *sums: float) -> float:
        return sums[0] / sums[1]
