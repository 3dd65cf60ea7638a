"""`regrid`: from one rectilinear grid to another. The weights are separable, so each axis is done in turn."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, model_validator

from pipeline import ConfigError, Context, DataError, DataStage, Role, Rows, Transform, axes, suggest
from stages.arguments.options import Options, Share
from stages.coordinates.picks import longitude_box

Floats = NDArray[np.float64]


class Steps(Options):
    """Evenly spaced points, from `start` towards `end`; by default over the input's own extent."""

    step: PositiveFloat
    start: float | None = None
    end: float | None = None

    def over(self, label: xr.DataArray) -> Floats:
        source, longitude = label.values.astype(np.float64), axes.is_longitude(str(label.name), label.attrs)
        source = np.unwrap(source, period=360) if longitude else source
        start, end = source[0] if self.start is None else self.start, source[-1] if self.end is None else self.end
        if longitude and self.start is not None and self.end is not None:
            start, end = longitude_box(start, end)
        count = int(abs(end - start) / self.step + 1e-6) + 1
        return np.asarray(np.round(start + np.copysign(self.step, end - start) * np.arange(count), 10))


class Regrid(Transform):
    """Longitude wraps round on a global grid. Points beyond the input's extent are missing."""

    keeps_units = True

    to: Annotated[dict[str, Steps | Annotated[tuple[float, ...], Field(min_length=1)]], Role.UNORDERED] = Field(
        default_factory=dict
    )
    """The new points of each axis: `{lat: {step: 1.5}, lon: {start: 0, end: 358.5, step: 1.5}}`, or lists."""
    like: DataStage | None = None
    """Take the latitudes and longitudes of this stage instead."""
    method: Literal["bilinear", "conservative"] = "bilinear"
    """`conservative` averages by the area of overlap, with cells' edges half way between points."""
    missing: Share = 0.5
    """The share of a point's weight that may lie on missing values before it is missing too."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.to) == (self.like is not None):
            raise ConfigError("regrid takes either `to` or `like`", hint="e.g. to: {lat: {step: 2}, lon: {step: 2}}")
        return self

    @property
    def has_fit(self) -> bool:
        return False  # the fit below learns nothing from `input`

    def fit_rows(self, context: Context) -> tuple[str, Rows] | None:
        """The grid of `like` is kept as fitted state, so that a model's folder has it too."""
        return ("like", range(1)) if self.like else None

    def fit(self, data: xr.Dataset) -> xr.Dataset:
        return xr.Dataset(coords={dim: data.variables[dim] for dim in list(data.dims) if dim in data.coords})

    def finish_fit(self, summary: xr.Dataset, template: xr.Dataset) -> xr.Dataset:
        return self.fit(template)

    def output_template(self, context: Context) -> xr.Dataset:
        state = self.fit(context.templates["like"]) if self.like else None
        return self.bound(replace(context, state=state)).apply(context.templates["input"])

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        targets = self._targets(data)
        weights = {dim: _weights(self.method, dim, data.variables[dim], points) for dim, points in targets.items()}
        moved = {
            name: _apply(array.variable, weights, self.missing)
            for name, array in data.data_vars.items()
            if set(array.dims) & set(weights)
        }
        coords = {dim: (dim, points, data.variables[dim].attrs) for dim, points in targets.items()}
        return data.drop_dims(list(weights)).assign(moved).assign_coords(coords)

    def _targets(self, data: xr.Dataset) -> dict[str, Floats]:
        known = [
            str(d) for d in data.dims if d in data.coords and d != self.sample_axis and data[d].dtype.kind in "iuf"
        ]
        for dim in self.to:
            if dim not in known:
                hint = suggest(dim, known, "axes with numeric labels") + "; curvilinear grids cannot be regridded"
                raise ConfigError(f"there is no axis '{dim}'", hint=hint, field=f"to.{dim}")
        if self.like is None:
            return {
                dim: given.over(data[dim]) if isinstance(given, Steps) else np.array(given)
                for dim, given in self.to.items()
            }
        targets = {}
        for test, word in ((axes.is_latitude, "latitude"), (axes.is_longitude, "longitude")):
            ours, theirs = ([str(d) for d in own.dims if test(str(d), own[d].attrs)] for own in (data, self.state))
            if not ours or not theirs or not self.state.sizes[theirs[0]]:
                raise ConfigError(
                    f"both stages need an axis of {word} within their rows",
                    hint="give the points in `to`",
                    field="like",
                )
            targets[ours[0]] = self.state[theirs[0]].values.astype(np.float64)
        return targets


def _weights(method: str, dim: str, label: xr.Variable, target: Floats) -> Floats:
    """`(target, source)`. A row adds up to 1, or to 0 for a point that the source does not reach."""
    source, longitude = label.values.astype(np.float64), axes.is_longitude(dim, label.attrs)
    if longitude:
        source, target = (np.unwrap(points, period=360) for points in (source, target))
    for points, whose in ((source, "the input's"), (target, "the new")):
        least = 1 if points is target and method == "bilinear" else 2
        if len(points) < least or not ((np.diff(points) > 0).all() or (np.diff(points) < 0).all()):
            raise DataError(f"{whose} '{dim}' must have at least {least} points, which all rise or all fall")
    order = np.argsort(source)
    points, columns = source[order], order
    if longitude:  # copies a turn to either side serve a global grid's seam, and any other numbering of degrees
        kept = points < points[0] + 360 - 1e-6
        points, columns = points[kept], columns[kept]
        target = target - 360 * np.round((target.mean() - points.mean()) / 360)
    circular = longitude and points[0] + 360 - points[-1] < 1.5 * np.diff(points).max()
    if circular:
        points, columns = np.concatenate([points - 360, points, points + 360]), np.tile(columns, 3)
    out = np.zeros((len(target), len(source)))
    for turn in (-360, 0, 360) if longitude and not circular else (0,):
        if method == "bilinear":
            part = _linear(points, target + turn)
        else:
            part = _overlaps(points, target + turn, axes.is_latitude(dim, label.attrs))
        np.add.at(out.T, columns, part.T)
    totals = out.sum(axis=1, keepdims=True)
    if not totals.any():
        raise DataError(f"the new '{dim}' lies wholly outside the input's {source.min()} to {source.max()}")
    return np.asarray(out / np.where(totals > 0, totals, 1))


def _linear(points: Floats, target: Floats) -> Floats:
    left = np.clip(np.searchsorted(points, target) - 1, 0, len(points) - 2)
    share = (target - points[left]) / (points[left + 1] - points[left])
    share = np.where(np.abs(share - np.round(share)) < 1e-5, np.round(share), share)  # the same point, rounded
    rows, out = np.flatnonzero((share >= 0) & (share <= 1)), np.zeros((len(target), len(points)))
    out[rows, left[rows]], out[rows, left[rows] + 1] = 1 - share[rows], share[rows]
    return out


def _overlaps(points: Floats, target: Floats, latitude: bool) -> Floats:
    def cells(centres: Floats) -> Floats:
        middles = (centres[1:] + centres[:-1]) / 2
        edges = np.concatenate([[2 * centres[0] - middles[0]], middles, [2 * centres[-1] - middles[-1]]])
        edges = np.sin(np.radians(edges.clip(-90, 90))) if latitude else edges  # area on a sphere
        return np.sort([edges[:-1], edges[1:]], axis=0)

    (low, high), (start, stop) = cells(points), cells(target)
    shared = np.minimum(stop[:, None], high) - np.maximum(start[:, None], low)
    return np.where(shared > 1e-9 * (stop - start)[:, None], shared, 0.0)


def _apply(variable: xr.Variable, weights: Mapping[str, Floats], missing: float) -> xr.Variable:
    dtype = np.result_type(variable.dtype, np.float32)
    own = {variable.get_axis_num(dim): matrix for dim, matrix in weights.items() if dim in variable.dims}

    def spread(values: NDArray[Any]) -> NDArray[Any]:
        for axis, matrix in own.items():
            values = np.moveaxis(np.moveaxis(values, axis, -1) @ matrix.T, -1, axis)
        return values

    values = variable.values.astype(np.result_type(dtype, np.float64))
    holes = ~np.isfinite(values)
    values[holes] = 0
    everywhere = np.ones([length if axis in own else 1 for axis, length in enumerate(values.shape)])
    present = spread(1.0 - holes if holes.any() else everywhere)
    enough = present > max(1 - missing - 1e-9, 1e-9)
    return xr.Variable(
        variable.dims, (spread(values) / np.where(enough, present, np.nan)).astype(dtype), variable.attrs
    )
