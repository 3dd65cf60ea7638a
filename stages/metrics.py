"""Error scores, pooled over all samples and points, and the parity plot."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import Comparison, Metric

if TYPE_CHECKING:
    from pipeline import pictures

Sums = Mapping[str, Any]
_PARITY_POINTS = 2000


class Bias(Metric):
    """The weighted mean of prediction minus truth."""

    ideal = 0

    def sums(self, case: Comparison) -> Sums:
        return case.mean_of(case.error)


class MAE(Metric):
    """The weighted mean absolute error."""

    ideal = 0

    def sums(self, case: Comparison) -> Sums:
        return case.mean_of(np.abs(case.error))


class RMSE(Metric):
    """The root of the weighted mean squared error."""

    ideal = 0

    def sums(self, case: Comparison) -> Sums:
        return case.mean_of(np.square(case.error))

    def score(self, sums: Sums) -> float:
        return math.sqrt(sums["total"] / sums["weight"])


class Parity(Metric):
    """No score, but a picture of prediction against truth, from a random sample of the points."""

    def sums(self, case: Comparison) -> Sums:
        counts = case.weights.values.reshape(len(case.ids), -1) > 0
        # Scrambled, so that the smallest belong to neither a few samples nor the same points of each.
        keys = case.ids[:, None] + np.arange(counts.shape[1], dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        keys = (keys ^ (keys >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
        pairs = np.stack([array.values.reshape(counts.shape)[counts] for array in (case.truth, case.predicted)], axis=1)
        return _smallest(keys[counts], pairs, len(pairs))

    def merge(self, a: Sums, b: Sums) -> Sums:
        keys, pairs = (np.concatenate([a[name], b[name]]) for name in ("keys", "pairs"))
        return _smallest(keys, pairs, a["count"] + b["count"])

    def score(self, sums: Sums) -> dict[str, float]:
        return {}

    def pictures(self, scores: xr.Dataset, sums: Sums) -> Iterator[pictures.Picture]:
        from pipeline import pictures

        units = f" ({scores.attrs['units']})" if scores.attrs["units"] else ""
        points = pictures.Points(x=sums["pairs"][:, 0], y=sums["pairs"][:, 1], total=sums["count"])
        yield pictures.Scatter(
            title=f"Parity of {scores.attrs['variable']}",
            section="Prediction against truth",
            parity=True,
            points=[points],
            x=f"truth{units}",
            y=f"prediction{units}",
        )


def mean_of_known(values: NDArray[Any], axis: int | None = None) -> Any:
    """The mean of the finite values. Where there is none it is NaN, without numpy's warning."""
    known = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        return np.where(known, values, 0).sum(axis=axis) / known.sum(axis=axis)


def _smallest(keys: Any, pairs: Any, count: int) -> Sums:
    if len(keys) > _PARITY_POINTS:
        near = keys <= np.partition(keys, _PARITY_POINTS)[_PARITY_POINTS]
        keys, pairs = keys[near], pairs[near]
    kept = np.lexsort((pairs[:, 0], keys))[:_PARITY_POINTS]  # levels share their keys
    return {"keys": keys[kept], "pairs": pairs[kept], "count": count}
