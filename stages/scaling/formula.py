"""How one variable is scaled: `(warp(x) - centre) / spread`, where two figures give the centre and the spread."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import DataError, View, axes, extents, moments
from stages.scaling import percentiles

Method = Literal["zscore", "minmax", "log", "signed_log", "percentile"]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Formula:
    name: str
    """The name of the variable."""
    method: Method
    epsilon: float
    percentiles: tuple[float, float]
    clip: bool

    @property
    def has_range(self) -> bool:
        """Whether it maps a range to 0..1."""
        return self.method in ("minmax", "percentile")

    @property
    def is_warped(self) -> bool:
        return self.method in ("log", "signed_log")

    @property
    def keys(self) -> tuple[str, str]:
        """The names of its two figures."""
        return ("min", "max") if self.has_range else ("mean", "std")

    def summarize(self, data: xr.Dataset, keep: Collection[str]) -> Floats:
        """What `figures` needs to know of some rows. The axes in `keep` have separate figures."""
        variable = data.variables[self.name]
        values = variable.values
        if values.dtype.kind != "f" and (lengths := extents.of(data.coords.variables, variable.sizes)):
            values = values.astype(np.float64)
            extents.blank(values, variable.dims, lengths)
        variable = xr.Variable(variable.dims, self._warp(values))
        return percentiles.count(variable, keep) if self.method == "percentile" else moments.summarize(variable, keep)

    def merge(self, a: Floats, b: Floats) -> Floats:
        return percentiles.merge(a, b) if self.method == "percentile" else moments.merge(a, b)

    def is_empty(self, summary: Floats) -> bool:
        return not (summary.size if self.method == "percentile" else summary[0].any())

    def figures(self, summary: Floats, shape: Sequence[int]) -> list[Floats]:
        """`shape` is that of the kept axes. Where there was no value, as over land, they leave the data as it is."""
        if self.method == "percentile":
            low, high = percentiles.percentiles(summary, self.percentiles, shape)
            return [np.where(np.isnan(low), 0.0, low), np.where(np.isnan(high), 1.0, high)]
        count, mean, _, low, high = summary
        if self.has_range:
            return [np.where(count > 0, low, 0.0), np.where(count > 0, high, 1.0)]
        spread = moments.deviation(summary)
        return [np.where(low == high, low, mean), np.where(spread > 0, spread, 1.0)]

    def apply(self, values: NDArray[Any], figures: Sequence[Floats], dtype: np.dtype[Any]) -> NDArray[Any]:
        """The figures broadcast against the values."""
        values, (centre, spread) = self._warp(values), self._centre_and_spread(figures)
        # float32 input stays float32, for speed. The centre is taken off in two parts, to keep its rounding.
        work = np.result_type(values.dtype, dtype)
        coarse = centre.astype(work)
        out = np.asarray(np.subtract(values, coarse, dtype=work))
        out -= (centre - coarse).astype(work)
        out /= spread.astype(work)
        return self._clipped(out.astype(dtype, copy=False))

    def view(self, view: View, figures: Sequence[Floats], dtype: np.dtype[Any]) -> View:
        """What `apply` gives, as a view."""
        view = view.map(self._warp, np.dtype(np.float64)) if self.is_warped else view
        view = view.standardized(*self._centre_and_spread(figures), dtype)
        return view.map(self._clipped, dtype) if self.clip else view

    def invert(self, values: Any, figures: Sequence[Floats]) -> Any:
        centre, spread = self._centre_and_spread(figures)
        values = values * spread + centre
        if self.method == "log":
            return np.exp(values) - self.epsilon
        return np.sign(values) * np.expm1(np.abs(values)) * self.epsilon if self.method == "signed_log" else values

    def _centre_and_spread(self, figures: Sequence[Floats]) -> tuple[Floats, Floats]:
        first, second = figures
        return (first, np.where(second > first, second - first, 1.0)) if self.has_range else (first, second)

    def _clipped(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.clip(values, 0, 1, out=values) if self.clip else values

    def _warp(self, values: NDArray[Any]) -> NDArray[Any]:
        if not self.is_warped:
            return values
        values = values.astype(np.float64)
        if self.method == "signed_log":
            return np.asarray(np.sign(values) * np.log1p(np.abs(values) / self.epsilon))
        if (values <= -self.epsilon).any():
            hint = "set `epsilon` to a small amount in its units, or use `signed_log`"
            message = f"'{self.name}' falls to {np.nanmin(values):g}, so it has no logarithm"
            raise DataError(message, hint=hint, field="method")
        return np.asarray(np.log(values + self.epsilon))


def scaled_type(array: xr.DataArray) -> np.dtype[Any]:
    return np.dtype(np.float64 if array.attrs.get(axes.FLOAT64) else np.float32)
