"""Means and deviations that stay exact over terabytes: centred float64 moments, merged in a fixed order."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pipeline.conventions.axes import level_axes

if TYPE_CHECKING:
    import xarray as xr

Moments = NDArray[np.float64]
"""Shape `(5, *kept axes)`: count, mean, sum of squared deviations, minimum, maximum; of finite values."""

_BLOCK = 1 << 18  # values summarised at once, so that their float64 copy stays in the processor's cache
_RUN = 1 << 10  # values in one call of BLAS: too few for it to start threads, or for rounding to build up
_ONES = np.ones(_RUN)
_MOST_CANCELLED = 1 << 10  # of float64's 53 bits, 10 may cancel before the values are centred in a second pass


def summarize(variable: xr.Variable, keep: Collection[str] = ()) -> Moments:
    """Moments over every axis but those in `keep`, which stay in the variable's order."""
    kept = [axis for axis, dim in enumerate(variable.dims) if dim in keep]
    values = np.moveaxis(variable.values, kept, range(len(kept)))
    shape = values.shape[: len(kept)]
    flat = values.reshape(math.prod(shape), math.prod(values.shape[len(kept) :]))
    width = max(_BLOCK // max(len(flat), 1), 64)
    total = _of_block(flat[:, :width])
    for start in range(width, flat.shape[1], width):
        total = merge(total, _of_block(flat[:, start : start + width]))
    return total.reshape(5, *shape)


def summarize_rows(data: xr.Dataset, axis: str) -> dict[str, Moments]:
    """Moments of each variable that runs along `axis`, by level: what a partition's marker records."""
    keep = level_axes(data) - {axis}
    return {
        str(name): summarize(array.variable, keep)
        for name, array in data.data_vars.items()
        if axis in array.dims and array.dtype.kind in "biuf"
    }


def merge(a: Moments, b: Moments) -> Moments:
    """The moments of two sets of values together (Chan, Golub and LeVeque's update)."""
    count = a[0] + b[0]
    share = b[0] / np.maximum(count, 1)
    delta = b[1] - a[1]
    squares = a[2] + b[2] + delta * delta * a[0] * share
    return np.array([count, a[1] + delta * share, squares, np.minimum(a[3], b[3]), np.maximum(a[4], b[4])])


def deviation(moments: Moments) -> NDArray[np.float64]:
    """The population standard deviation; exactly 0 where the values are constant or there are none."""
    spread = np.sqrt(moments[2] / np.maximum(moments[0], 1))
    return np.where(moments[3] < moments[4], spread, 0.0)


def _of_block(block: NDArray[Any]) -> Moments:
    values = block.astype(np.float64, order="C")
    with np.errstate(invalid="ignore", over="ignore"):
        total, raw_squares = _dot(values, None), _dot(values, values)
    if values.shape[1] and np.isfinite(raw_squares).all():
        count = np.full(len(values), float(values.shape[1]))
        low, high = block.min(axis=1), block.max(axis=1)
        mean = total / count
        squares = raw_squares - total * mean
        if (squares * _MOST_CANCELLED < raw_squares).any():
            values -= mean[:, None]
            squares = _dot(values, values)
    else:
        absent = ~np.isfinite(values)
        count = values.shape[1] - np.count_nonzero(absent, axis=1)
        np.copyto(values, np.nan, where=absent)
        low, high = np.fmin.reduce(values, axis=1, initial=np.inf), np.fmax.reduce(values, axis=1, initial=-np.inf)
        np.copyto(values, 0.0, where=absent)
        mean = _dot(values, None) / np.maximum(count, 1)
        values -= mean[:, None]
        np.copyto(values, 0.0, where=absent)
        squares = _dot(values, values)
    return np.array([count, mean, squares, low, high], dtype=np.float64)


def _dot(a: NDArray[np.float64], b: NDArray[np.float64] | None) -> NDArray[np.float64]:
    """Row by row; with ones if `b` is None, which is several times as fast as `sum`."""
    runs, rest = divmod(a.shape[1], _RUN)
    cut, shape = runs * _RUN, (len(a), runs, _RUN)
    left, right = (_ONES, _ONES[:rest]) if b is None else (b[:, :cut].reshape(shape), b[:, cut:])
    total: NDArray[np.float64] = np.vecdot(a[:, :cut].reshape(shape), left).sum(axis=1) + np.vecdot(a[:, cut:], right)
    return total
