"""Scores of forecasts beyond their error: anomaly correlation, an ensemble's calibration, and power spectra."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import Comparison, Metric, axes
from stages.metrics import Sums
from stages.trained.outputs import Output

if TYPE_CHECKING:
    from pipeline import pictures

_FEWEST_FOR_SPECTRUM = 4


class ACC(Metric):
    """The weighted correlation of the predicted and the true anomalies from climatology."""

    ideal = 1

    needs_climatology: ClassVar[bool] = True

    centered: bool = False
    """Take the anomalies' own means off first."""
    pooled: bool = True
    """Correlate over all samples and points together. Otherwise it is the mean of each sample's correlation."""

    @property
    def name(self) -> str:
        return "acc" + "_centered" * self.centered + "_mean" * (not self.pooled)

    def sums(self, case: Comparison) -> Sums | None:
        if case.climatology is None:
            return None
        normal = case.climatology.values
        weights = np.where(np.isfinite(normal), case.weights.values, 0).reshape(len(normal), -1)
        f, o = (np.nan_to_num(array.values - normal).reshape(weights.shape) for array in (case.predicted, case.truth))
        moments = np.stack([(weights * part).sum(axis=1) for part in (1, f, o, f * o, f * f, o * o)])
        if self.pooled:
            return {"moments": moments.sum(axis=1)}
        each = self._correlation(moments)
        return {"total": np.nansum(each), "weight": np.isfinite(each).sum()}

    def score(self, sums: Sums) -> Any:
        return float(self._correlation(sums["moments"])) if self.pooled else super().score(sums)

    def _correlation(self, moments: NDArray[np.float64]) -> Any:
        weight, f, o, fo, ff, oo = moments
        with np.errstate(invalid="ignore", divide="ignore"):
            if self.centered:
                fo, ff, oo = fo - f * o / weight, ff - f * f / weight, oo - o * o / weight
            return np.where(ff * oo > 0, fo / np.sqrt(ff * oo), np.nan)


class CRPS(Metric):
    """The continuous ranked probability score of the members. For a single forecast it is the MAE."""

    ideal = 0

    fair: bool = False
    """Score the distribution that the members are drawn from, rather than the members as they are."""

    @property
    def name(self) -> str:
        return "crps_fair" if self.fair else "crps"

    def sums(self, case: Comparison) -> Sums:
        if case.members is None:
            return case.mean_of(np.abs(case.error))
        errors = np.sort(np.moveaxis(case.members.values, 1, -1) - case.truth.values[..., None])
        count = errors.shape[-1]
        pairs = count * (count - 1 if self.fair and count > 1 else count)
        # Among the distances between pairs, the i-th smallest is added i times and taken off count - 1 - i times.
        return case.mean_of(np.abs(errors).mean(axis=-1) - errors @ np.arange(1.0 - count, count, 2) / pairs)


class SpreadSkill(Metric):
    """The `spread`, which is the root of the members' mean variance, and its ratio to the RMSE of their mean."""

    ideal = 1

    needs: ClassVar[Output] = "members"

    corrected: bool = False
    """Multiply the ratio by √((M + 1) / M), so that a calibrated ensemble of any size M has 1."""

    def sums(self, case: Comparison) -> Sums | None:
        if case.members is None or (count := case.members.shape[1]) < 2:
            return None
        variance = case.mean_of(case.members.values.var(axis=1, ddof=1))
        factor = (count + 1) / count if self.corrected else 1
        return {**variance, "scaled": factor * variance["total"], "error": case.mean_of(np.square(case.error))["total"]}

    def score(self, sums: Sums) -> dict[str, float]:
        ratio = math.sqrt(sums["scaled"] / sums["error"]) if sums["error"] else math.nan
        return {"spread": math.sqrt(sums["total"] / sums["weight"]), self.name: ratio}


class RankHistogram(Metric):
    """How often the truth has each number of members below it. Ties share their count; points are not weighted."""

    needs: ClassVar[Output] = "members"

    def sums(self, case: Comparison) -> Sums | None:
        if case.members is None:
            return None
        members, truth = case.members.values, case.truth.values[:, None]
        counted = case.weights.values > 0
        below, equal = (members < truth).sum(axis=1)[counted], (members == truth).sum(axis=1)[counted]
        bins = members.shape[1] + 1
        found = np.zeros(bins)
        for ties in np.unique(equal).tolist():
            lowest_ranks = np.bincount(below[equal == ties], minlength=bins - ties)
            found += np.convolve(lowest_ranks, np.ones(ties + 1) / (ties + 1))
        return {"counts": found}

    def score(self, sums: Sums) -> xr.DataArray:
        return xr.DataArray(sums["counts"] / sums["counts"].sum(), {"rank": np.arange(len(sums["counts"]))})

    def pictures(self, scores: xr.Dataset, sums: Sums) -> Iterator[pictures.Picture]:
        from pipeline import pictures

        shares = self.score(sums)
        yield pictures.Bars(
            title=f"Rank histogram of {scores.attrs['variable']}",
            section="Calibration",
            caption="Flat if the truth is like any member; U-shaped if the spread is too small, sloped if biased.",
            labels=shares["rank"].values.tolist(),
            series={"model": shares.values},
            reference=1 / shares.size,
            x="members below the truth",
            y="share of points",
        )


class Spectrum(Metric):
    """Power by wavenumber along longitude, else along the last axis: of the forecast, the truth and the error.

    It is the weighted mean over the lines of the grid that have no missing point, and over members. The
    wavenumber counts waves in a line's length, and the powers add up to the line's mean square.
    """

    taper: bool | None = None
    """Fade each line's departures from its mean out at both ends, with a Hann window. By default this is done
    for longitudes that do not close the circle, where the jump between the ends would swamp the small scales."""

    def sums(self, case: Comparison) -> Sums | None:
        truth = case.truth
        zonal = [dim for dim in truth.dims if axes.is_longitude(str(dim), truth[dim].attrs)]
        dim = (zonal or truth.dims)[-1]
        if truth.ndim < 2 or truth.sizes[dim] < _FEWEST_FOR_SPECTRUM:
            return None
        axis = truth.get_axis_num(dim) - truth.ndim
        weights = case.weights.values.mean(axis) * (case.weights.values > 0).all(axis)
        taper = self.taper
        if taper is None:
            taper = bool(zonal) and not axes.closes_circle(truth[dim].values)
        members = case.predicted.values[:, None] if case.members is None else case.members.values
        fields = {"": members, "truth_": truth.values[:, None], "error_": case.error[:, None]}
        powers = {name: _power(np.moveaxis(field, axis, -1), taper).mean(axis=1) for name, field in fields.items()}
        return {"weight": weights.sum(), **{n: np.tensordot(weights, p, weights.ndim) for n, p in powers.items()}}

    def score(self, sums: Sums) -> dict[str, xr.DataArray]:
        coords = {"wavenumber": np.arange(len(sums[""]))}
        return {f"{n}spectrum": xr.DataArray(sums[n] / sums["weight"], coords) for n in ("", "truth_", "error_")}

    def pictures(self, scores: xr.Dataset, sums: Sums) -> Iterator[pictures.Picture]:
        from pipeline import pictures

        own = scores.sel(forecaster="model").isel(wavenumber=slice(1, None)).isel(region=0, missing_dims="ignore")
        levels = {dim: size // 2 for dim, size in own.sizes.items() if dim not in ("lead", "wavenumber")}
        own, waves = own.isel(levels), own["wavenumber"].values
        leads = {"": own}
        if own.sizes.get("lead", 1) > 1:
            leads = {", first lead": own.isel(lead=0), ", last lead": own.isel(lead=-1)}
        lines = [
            pictures.Line(name=name + when, x=waves, y=at[key].values.ravel())
            for name, key in (("model", "spectrum"), ("error", "error_spectrum"))
            for when, at in leads.items()
        ]
        truth = next(iter(leads.values()))["truth_spectrum"].values.ravel()
        units = scores.attrs["units"]
        yield pictures.Lines(
            title=f"Power spectrum of {scores.attrs['variable']}" + "".join(f", {d} {own[d].item()}" for d in levels),
            section="Spectra",
            caption="Where the model falls below the truth, it is too smooth.",
            lines=[*lines, pictures.Line(name="truth", x=waves, y=truth, baseline=True)],
            x="wavenumber",
            y="power" + (f" ({units}²)" if units.isalpha() else f" (({units})²)" if units else ""),
            log_x=True,
            log_y=True,
        )


def _power(lines: NDArray[np.float64], taper: bool) -> NDArray[np.float64]:
    length = lines.shape[-1]
    if taper:
        window, mean = np.hanning(length + 2)[1:-1], lines.mean(axis=-1, keepdims=True)
        lines = mean + (lines - mean) * (window / np.sqrt(np.mean(window**2)))
    waves = np.fft.rfft(lines, norm="forward")
    power = waves.real**2 + waves.imag**2
    power[..., 1 : (length + 1) // 2] *= 2  # each stands for its mirror image too
    return np.asarray(power)
