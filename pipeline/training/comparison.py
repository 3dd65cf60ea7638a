"""What a metric is given: a forecast beside its truth, as labelled arrays in physical units."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray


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
    """cos(latitude) where there is one, else 1."""
    ids: NDArray[np.uint64]
    """A random number for each sample, the same in any batch: keep the smallest for a fair subsample."""
    members: xr.DataArray | None = None
    """`(sample, member, *grid)`, for an ensemble."""
    probabilities: xr.DataArray | None = None
    """`(sample, class, *grid)`, for a classifier. The truth then counts from 0 along `class`."""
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
