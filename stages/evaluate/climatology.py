"""The climatology baseline: the training split's mean at each point, by calendar month and hour of day."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray

from pipeline import World, axes, times

_ALL = -1


class Climatology:
    """Without dates, or for a month and hour that training never saw, it is the mean over all times."""

    def __init__(self, parts: Iterable[xr.Dataset], axis: str, world: World) -> None:
        """`parts` is this rank's share of the training data, in physical units."""
        self._axis = axis
        sums: dict[tuple[str, int], NDArray[np.float64]] = {}
        for data in parts:
            groups = self._groups(data)
            for name, array in data.data_vars.items():
                if axis in array.dims:
                    values = array.transpose(axis, ...).values
                    known = np.isfinite(values)
                    pairs = np.stack([np.where(known, values, 0), known], axis=1)
                    for group in np.unique(groups).tolist():
                        sums[str(name), group] = sums.get((str(name), group), 0) + pairs[groups == group].sum(axis=0)
        shapes = {
            key: shape for part in world.gather({k: v.shape for k, v in sums.items()}) for key, shape in part.items()
        }
        self._sums = {
            key: world.sum(torch.from_numpy(sums.pop(key, np.zeros(shapes[key])))).numpy() for key in sorted(shapes)
        }
        for name in {name for name, _ in shapes}:
            self._sums[name, _ALL] = functools.reduce(
                np.add, (self._sums[key] for key in sorted(shapes) if key[0] == name)
            )

    def like(self, truth: xr.Dataset) -> xr.Dataset:
        """The climatology at the times and points of `truth`."""
        groups, found = self._groups(truth).tolist(), {}
        for name, array in truth.data_vars.items():
            if self._axis in array.dims:
                means = {group: self._mean(str(name), group) for group in set(groups)}
                rows_first = array.transpose(self._axis, ...)
                found[name] = rows_first.copy(data=np.stack([means[group] for group in groups])).transpose(*array.dims)
        return xr.Dataset(found)

    def _mean(self, name: str, group: int) -> NDArray[np.float64]:
        overall = self._sums[name, _ALL]
        own = self._sums.get((name, group), overall)
        total, count = np.where(own[1] > 0, own, overall)
        return np.where(count > 0, total / np.maximum(count, 1), np.nan)

    def _groups(self, data: xr.Dataset) -> NDArray[np.int64]:
        rows = data.sizes[self._axis]
        if axes.TIME not in data.coords or not times.is_time(data[axes.TIME].values):
            return np.zeros(rows, np.int64)
        dates = data[axes.TIME].dt
        return np.broadcast_to(dates.month.values * 24 + dates.hour.values, rows)
