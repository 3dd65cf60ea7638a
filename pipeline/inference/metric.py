"""A metric, and what it is given: a forecast beside its truth, as labelled arrays in physical units."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline.errors import ConfigError
from pipeline.graph.adapter import Adaptable, Adapter

if TYPE_CHECKING:
    from pipeline.pictures import Picture

Score = float | xr.DataArray


@dataclass(frozen=True, eq=False)
class Comparison:
    """Some samples of one variable, at one lead and one level.

    The arrays are float64, with the axes `(sample, *grid)` and the data's coordinates. A point that does
    not count has the weight 0 and the value 0 in all of them. They are shared: do not change them in place.
    """

    predicted: xr.DataArray
    """An ensemble's mean; a classifier's likeliest class."""
    truth: xr.DataArray
    """Its `name` is the variable's."""
    weights: xr.DataArray
    """The cells' areas where the grid tells them, else 1."""
    ids: NDArray[np.uint64]
    """A random number for each sample, the same in any batch: keep the smallest for a fair subsample."""
    members: xr.DataArray | None = None
    """`(sample, member, *grid)`, for an ensemble."""
    probabilities: xr.DataArray | None = None
    """`(sample, class, *grid)`, for a classifier. The truth then counts from 0 along `class`. A mask's truth lists its
    classes in the attribute `class_values`, and comes without these if all metrics have `needs = "masks"`."""
    climatology: xr.DataArray | None = None
    """If a metric `needs_climatology`. It is NaN where it is not known."""
    batch: Mapping[str, Any] = field(default_factory=dict)
    """These samples as the loader gave them."""

    @property
    def error(self) -> NDArray[np.float64]:
        """Prediction minus truth."""
        return np.asarray(self.predicted.values - self.truth.values)

    def mean_of(self, values: NDArray[Any]) -> dict[str, float]:
        """The sums whose ratio is the weighted mean of some finite values."""
        weights = self.weights.values
        return {"total": float((weights * values).sum()), "weight": float(weights.sum())}


class Metric(Adaptable):
    """A score that is built from sums, so that it depends on neither the batch size nor the ranks.

    A function of the arrays `(predicted, truth)` serves as one: it gives a value at each point, to be averaged.
    """

    entry_points: ClassVar[str] = "metrics"
    supplied: ClassVar[tuple[str, ...]] = ("predicted", "truth")
    needs_climatology: ClassVar[bool] = False
    ideal: ClassVar[float | None] = None
    """The score of a perfect forecast. By it, a scorecard tells better from worse."""
    averaged: ClassVar[bool] = False
    """Whether its figure for several leads or levels is the mean of theirs, and not that of their merged sums."""
    records: ClassVar[tuple[str, ...]] = ()
    """Those of its sums that are lists, as of each sample's counts. For an interval it gets only the others."""

    @classmethod
    def adapter(cls) -> type[Adapter]:
        return _MetricFunction

    @property
    def name(self) -> str:
        """Its key among the scores: `max_error` for a class `MaxError`."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.definition()[0].__name__).lower()

    def sums(self, case: Comparison) -> Mapping[str, Any] | None:
        """Numbers or arrays that sum up some samples. None where it does not apply, as spread without members."""
        raise NotImplementedError

    def merge(self, a: Mapping[str, Any], b: Mapping[str, Any]) -> Mapping[str, Any]:
        """The sums of two sets of samples together, in whichever order. By default they are added."""
        return {name: a[name] + b[name] for name in a}

    def score(self, sums: Mapping[str, Any]) -> Score | Mapping[str, Score]:
        """A number, a labelled array, or several of them by name. By default `total` over `weight`."""
        return float(sums["total"] / sums["weight"]) if sums["weight"] else math.nan

    def pictures(self, scores: xr.Dataset, sums: Mapping[str, Any]) -> Iterable[Picture]:
        """What to show of one variable in the report, besides its numbers by lead.

        `scores` has this metric's results along `forecaster`, and any of `lead`, levels and `region`, and the
        attributes `variable` and `units`. `sums` are the model's, over everything.
        """
        return ()


class _MetricFunction(Metric, Adapter):
    def sums(self, case: Comparison) -> Mapping[str, Any]:
        with np.errstate(invalid="ignore", divide="ignore"):  # missing points hold zeros
            values = np.asarray(self.call(case.predicted.values.copy(), case.truth.values.copy()), np.float64)
        if values.shape != case.truth.shape:
            raise ConfigError(
                f"{self.name} returned the shape {values.shape} for arrays of {case.truth.shape}",
                hint="return a value at each point, or derive a class from pipeline.Metric",
                field="metrics",
            )
        return case.mean_of(np.where(case.weights.values > 0, values, 0))
