"""Error scores, pooled over all samples and points."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline import Metric

Floats = NDArray[np.float64]


class _MeanError(Metric):
    """The weighted mean of some function of the error."""

    def sums(self, predicted: Floats, truth: Floats, weights: Floats) -> Sequence[float]:
        return float((weights * self._of_error(predicted - truth)).sum()), float(weights.sum())

    def _of_error(self, error: Floats) -> Floats:
        raise NotImplementedError


class Bias(_MeanError):
    """The weighted mean of prediction minus truth."""

    def _of_error(self, error: Floats) -> Floats:
        return error


class MAE(_MeanError):
    """The weighted mean absolute error."""

    def _of_error(self, error: Floats) -> Floats:
        return np.abs(error)


class RMSE(_MeanError):
    """The root of the weighted mean squared error."""

    def _of_error(self, error: Floats) -> Floats:
        return error * error

    def score(self, sums: Sequence[float]) -> float:
        return math.sqrt(super().score(sums))
