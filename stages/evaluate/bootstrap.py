"""The block bootstrap: how much a score would vary had the test period been another like it.

A *unit* is what is drawn: an initial time, a trajectory, a patient. Neighbouring times have like errors, so they are
drawn in blocks, around a circle. A resample is then just a count for each unit, by which that unit's sums are
multiplied. Two forecasts that are given the same counts are compared in pairs.

Few blocks make the resamples too alike, short ones cut correlations off, and both leave the spread uncertain. The
spread is corrected for the first two, and the interval takes Student's t with the degrees of freedom that are left.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from stages.arguments.options import Options

Floats = NDArray[np.float64]
_FEWEST_BLOCKS = 4
_ANGLES = 20_001


class Confidence(Options):
    """How the intervals are found."""

    level: Annotated[float, Field(gt=0.5, lt=1)] = 0.95
    group: str | None = None
    """A label whose samples are drawn together: `patient`, `time.year`. By default initial times, else rows."""
    block: PositiveInt | None = None
    """How many successive initial times are drawn together. By default it follows from the scores' autocorrelation."""
    resamples: Annotated[int, Field(ge=100, le=100_000)] = 1000
    seed: NonNegativeInt = 0


class Bootstrap:
    def __init__(self, units: int, confidence: Confidence, memory: float | None = None) -> None:
        """`memory` is that of successive units' scores; None for units that are independent."""
        # A block lies between the memory and the whole: it is two thirds of their geometric mean.
        fitting = 1 if memory is None else min(round(math.sqrt(units * memory) * 2 / 3), units // _FEWEST_BLOCKS)
        self.block = max(min(confidence.block or fitting, units // 2), 1)
        self.units, self.memory, self._confidence = units, memory, confidence
        # Overlapping blocks tell half as much again as separate ones would.
        self._freedom = max((1.5 if self.block > 1 else 1) * (units / self.block - 1), 1)

    @cached_property
    def counts(self) -> Floats:
        """`(resample, unit)`: how often each unit is drawn."""
        units, resamples = self.units, self._confidence.resamples
        random = np.random.Generator(np.random.PCG64(self._confidence.seed))
        starts = random.integers(units, size=(resamples, -(-units // self.block), 1))
        drawn = ((starts + np.arange(self.block)) % units).reshape(resamples, -1)[:, :units]
        return np.stack([np.bincount(own, minlength=units) for own in drawn]).astype(np.float64)

    @cached_property
    def sample_and_counts(self) -> Floats:
        """`counts`, after a first row that stands for the sample itself."""
        return np.vstack([np.ones(self.units), self.counts])

    def interval(self, value: float, resampled: Floats) -> tuple[float, float]:
        angles, within = self._student
        reach = self._error(resampled) * math.sqrt(self._freedom)
        reach *= math.tan(np.interp(self._confidence.level, within, angles))
        return value - reach, value + reach

    def p_value(self, difference: float, resampled: Floats) -> float:
        """The chance of so large a difference, either way, between forecasts that are equally good."""
        error, (angles, within) = self._error(resampled), self._student
        if math.isnan(error + difference):
            return math.nan
        return 1 - float(np.interp(math.atan2(abs(difference), error * math.sqrt(self._freedom)), angles, within))

    def _error(self, resampled: Floats) -> float:
        """The standard error. A score may be undefined in a resample, as one of events is where it holds none."""
        known = resampled[np.isfinite(resampled)]
        if self.units < 2 or 2 * len(known) < len(resampled):
            return math.nan
        # This share of the variance lies across the ends of blocks, where the memory fades evenly from step to step.
        across = 0 if self.memory is None else min((self.memory - 1 / self.memory) / (2 * self.block), 0.5)
        return float(known.std(ddof=1)) / math.sqrt((1 - self.block / self.units) * (1 - across))

    @cached_property
    def _student(self) -> tuple[Floats, Floats]:
        """P(|t| < √freedom tan(angle)) at many angles. Over the angle, t has the density cos ** (freedom - 1)."""
        angles = np.linspace(0, np.pi / 2, _ANGLES)
        within = np.append(0, np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (self._freedom - 1)))
        return angles, within / within[-1]


def longest_memory(series: Iterable[Floats]) -> float:
    return max(map(_memory, series), default=1.0)


def _memory(series: Floats) -> float:
    """How many steps are worth one independent value: the autocorrelations' sum, as far as it is more than noise."""
    known = series[np.isfinite(series)]
    if len(known) < _FEWEST_BLOCKS or not known.std():
        return 1.0
    covariances = np.fft.irfft(np.abs(np.fft.rfft(known - known.mean(), 2 * len(known))) ** 2)[: len(known)]
    sums = 2 * np.cumsum(covariances / covariances[0]) - 1
    # It looks a week of six-hourly steps ahead at least, since a daily cycle hides the memory at the first lags.
    enough = np.flatnonzero(np.arange(len(known)) >= 3 * sums + min(28, len(known) // 10))
    return float(max(sums[: enough[0] + 1 if len(enough) else None].max(), 1))
