"""PDEBench's metrics. Each is found for a channel and a step of time over all samples, and then averaged.

Their sums are kept by step, so that unlike PDEBench's own code they do not depend on the batch size.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import PositiveFloat, PositiveInt, model_validator

from pipeline import Comparison, ConfigError, Metric, axes, pictures

Floats = NDArray[np.float64]
Sums = Mapping[str, Floats]


class _Frames(NamedTuple):
    """Arrays `(frame, *space)`."""

    error: Floats
    truth: Floats
    weights: Floats


class _ByStep(Metric):
    """By default, the mean over samples of `_of_samples`. The sums of a step are the count and then the totals."""

    ideal = 0

    averaged: ClassVar[bool] = True
    _parts_trajectories: ClassVar[bool] = True

    def sums(self, case: Comparison) -> Sums | None:
        frames, steps = self._frames(case)
        with np.errstate(invalid="ignore", divide="ignore"):
            values = self._of_samples(frames)
        if values is None:
            return None
        counted = _flat(frames.weights).any(axis=1)
        rows = np.column_stack([np.ones(len(values)), values])
        return {str(step): self._gather(rows[counted & (steps == step)]) for step in np.unique(steps[counted])}

    def merge(self, a: Sums, b: Sums) -> Sums:
        return {**a, **b, **{step: self._gather(np.stack([a[step], b[step]])) for step in a.keys() & b.keys()}}

    def score(self, sums: Sums) -> Any:
        return float(self._over_steps(sums)[0]) if sums else math.nan

    def _frames(self, case: Comparison) -> tuple[_Frames, NDArray[Any]]:
        """The fields in space, and the step of time that each is at."""
        arrays, samples = [case.error, case.truth.values, case.weights.values], len(case.truth)
        # Samples that start at other times within their trajectories are at other steps.
        steps = np.asarray(case.batch.get("offset", np.zeros(samples, int)))
        sizes = dict(list(case.truth.sizes.items())[1:])
        if axes.TIME in sizes and self._parts_trajectories:  # a map to whole trajectories
            arrays = [np.moveaxis(array, case.truth.dims.index(axes.TIME), 1) for array in arrays]
            steps = (steps[:, None] + np.arange(sizes.pop(axes.TIME))).ravel()
        space = [size for size in sizes.values() if size > 1]  # on an axis of one cell, all would be boundary
        return _Frames(*(array.reshape(len(steps), *space) for array in arrays)), steps

    def _over_steps(self, sums: Sums) -> Floats:
        return np.asarray(np.mean([self._figure(sums[step][1:], sums[step][0]) for step in sorted(sums)], axis=0))

    def _of_samples(self, frames: _Frames) -> Floats | None:
        raise NotImplementedError

    def _gather(self, rows: Floats) -> Floats:
        return np.asarray(rows.sum(axis=0))

    def _figure(self, totals: Floats, count: float) -> Floats:
        return totals / count


class SampleRMSE(_ByStep):
    """PDEBench's RMSE: the mean over samples of each one's root mean square error. `rmse` takes one root of all."""

    def _of_samples(self, frames: _Frames) -> Floats:
        return np.sqrt(_mean(frames.error**2, frames.weights))


class NRMSE(_ByStep):
    """The mean over samples of each one's root mean square error over that of its truth."""

    def _of_samples(self, frames: _Frames) -> Floats:
        return np.sqrt(_mean(frames.error**2, frames.weights) / _mean(frames.truth**2, frames.weights))


class RelativeL2Error(NRMSE):
    """The mean over samples of the error's norm over the truth's: `nrmse`, as papers on operators name it.

    As they do, it takes one norm over space and time where a target is a whole trajectory.
    """

    _parts_trajectories: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return "relative_l2"


class CRMSE(_ByStep):
    """The root mean square over samples of the error's mean in space: how well the integral is conserved."""

    def _of_samples(self, frames: _Frames) -> Floats:
        return _mean(frames.error, frames.weights) ** 2

    def _figure(self, totals: Floats, count: float) -> Floats:
        return np.sqrt(totals / count)


class MaxError(_ByStep):
    """The largest absolute error over samples and space."""

    def _of_samples(self, frames: _Frames) -> Floats:
        return np.asarray(_flat(np.abs(frames.error)).max(axis=1))

    def _gather(self, rows: Floats) -> Floats:
        return np.asarray(rows.max(axis=0))  # which leaves a count of 1


class BRMSE(_ByStep):
    """The mean over samples of the root mean square error on the boundary. A corner counts for each of its sides."""

    def _of_samples(self, frames: _Frames) -> Floats | None:
        if frames.error.ndim < 2:
            return None
        error, weights = (
            np.hstack([_flat(values.take([0, -1], axis)) for axis in range(1, values.ndim)])
            for values in (frames.error, frames.weights)
        )
        return np.sqrt(_mean(error**2, weights))


class FRMSE(_ByStep):
    """The error's spectrum, averaged over a low, a middle and a high band of wavenumbers."""

    middle: PositiveInt = 4
    """The first wavenumber of the middle band."""
    high: PositiveInt = 12
    """The first wavenumber of the high band, which is left out if the grid has none such."""
    volume: PositiveFloat = 1.0
    """The domain's length, area or volume. PDEBench leaves it at 1."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.high <= self.middle:
            raise ConfigError("the high band must start after the middle one", hint="raise `high`", field="high")
        return self

    def score(self, sums: Sums) -> Mapping[str, Any]:
        if not sums:
            return {}
        spectrum = self._over_steps(sums)
        bands = zip(("low", "middle", "high"), np.split(spectrum, [self.middle, self.high]), strict=True)
        means = {f"frmse_{name}": band.mean() for name, band in bands if band.size}
        return {**means, "frmse_spectrum": xr.DataArray(spectrum, {"shell": np.arange(len(spectrum))})}

    def pictures(self, scores: xr.Dataset, sums: Sums) -> Iterable[pictures.Picture]:
        spectra = scores["frmse_spectrum"]
        spectra = spectra.mean([dim for dim in spectra.dims if dim not in ("forecaster", "shell")])
        lines = [
            pictures.Line(name=str(name), x=spectra["shell"], y=spectra.sel(forecaster=name), baseline=name != "model")
            for name in spectra["forecaster"].values
        ]
        yield pictures.Lines(
            title=f"Spectrum of the error of {scores.attrs['variable']}",
            section="Spectra",
            caption=f"The middle band starts at wavenumber {self.middle}, and the high one at {self.high}.",
            x="wavenumber",
            y="fRMSE",
            log_y=True,
            lines=lines,
        )

    def _of_samples(self, frames: _Frames) -> Floats | None:
        error, grid = frames.error, frames.error.shape[1:]
        if not grid:
            return None
        power = np.abs(np.fft.rfftn(error, axes=range(1, error.ndim), norm="forward")) ** 2
        if len(grid) == 1:
            return np.asarray(power)
        shells, count = _shells(grid), min(grid) // 2
        quadrant = _flat(power[(slice(None), *(slice(n // 2) for n in grid))])
        return np.stack([np.bincount(shells, sample, count)[:count] for sample in quadrant])

    def _figure(self, totals: Floats, count: float) -> Floats:
        return np.sqrt(totals / count) * self.volume


PDEBENCH = (SampleRMSE(), NRMSE(), CRMSE(), BRMSE(), MaxError(), FRMSE())


def _flat(values: Floats) -> Floats:
    return values.reshape(len(values), -1)


def _mean(values: Floats, weights: Floats) -> Floats:
    """The weighted mean of each sample."""
    return np.asarray(_flat(values * weights).sum(axis=1) / _flat(weights).sum(axis=1))


@functools.lru_cache(maxsize=8)
def _shells(grid: tuple[int, ...]) -> NDArray[np.int64]:
    """The whole part of the radius of each mode in the first quadrant, flattened."""
    return np.asarray(np.sqrt((np.indices([n // 2 for n in grid]) ** 2).sum(axis=0)).astype(np.int64).ravel())
