"""`regrid`: from one rectilinear grid to another. The weights are separable, so each axis is done in turn."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, model_validator

from pipeline import (
    ConfigError,
    Context,
    DataError,
    DataStage,
    Role,
    Rows,
    Transform,
    axes,
    grids,
    limits,
    quantities,
    suggest,
)
from stages.arguments.options import Options, Share
from stages.coordinates import globe
from stages.coordinates.indexes import source_grid
from stages.coordinates.picks import longitude_box

Floats = NDArray[np.float64]


class Steps(Options):
    """Evenly spaced points, from `start` towards `end`; by default over the input's own extent."""

    step: PositiveFloat
    start: float | None = None
    end: float | None = None

    def over(self, label: xr.DataArray) -> Floats:
        source, longitude = label.values.astype(np.float64), axes.is_longitude(str(label.name), label.attrs)
        source = globe.unwrapped(source) if longitude else source
        start, end = source[0] if self.start is None else self.start, source[-1] if self.end is None else self.end
        if longitude and self.start is not None and self.end is not None:
            start, end = longitude_box(start, end)
        steps = abs(float(end - start)) / self.step
        if not steps < limits.REGRID_STEPS:
            raise ConfigError(
                f"a step of {self.step:g} from {start:g} to {end:g} makes {steps + 1:,.0f} points of '{label.name}', "
                f"and the limit is {limits.REGRID_STEPS:,}",
                hint="`step` is in the axis's own unit, such as degrees",
                field=f"to.{label.name}",
            )
        count = int(steps + 1e-6) + 1
        return np.asarray(np.round(start + np.copysign(self.step, end - start) * np.arange(count), 10))


class Regrid(Transform):
    """A global grid wraps round, and reaches the poles. Other points beyond the input's extent are missing.

    Both grids must be rectilinear. Cells' edges come from the source's bounds, or else lie half way between points.
    Each pole gets the mean of the row around it. The `weights` of `fetch` go to the cells that cover them.
    """

    keeps_units = True

    to: Annotated[dict[str, Steps | Annotated[tuple[float, ...], Field(min_length=1)]], Role.UNORDERED] = Field(
        default_factory=dict
    )
    """The new points of each axis: `{lat: {step: 1.5}, lon: {start: 0, end: 358.5, step: 1.5}}`, or lists."""
    like: DataStage | None = None
    """Take the latitudes and longitudes of this stage instead."""
    method: Literal["bilinear", "conservative", "nearest"] = "bilinear"
    """`conservative` averages by the area of overlap. Classes are never mixed: they get the nearest point's,
    or with `conservative` the one that covers most."""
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

    def input_labels(self, own: frozenset[Any]) -> list[Any]:
        return [(name, "averaged") for name, _ in own]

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

    def identify_rows(self, rows: range, context: Context) -> Any:
        """Released keys left a grid's shape out, so it enters just where it has come to change the result."""
        grid, shapes = source_grid(context.indexes["input"]), []
        lat, lon = grid.get("latitude"), grid.get("longitude")
        if lon is not None and globe.has_inner_hole(lon):
            shapes.append("pieces")
        if lat is not None and lon is not None and globe.open_poles(lat, lon):
            wanted = [source_grid(context.indexes["like"]).get("latitude", np.zeros(0))] if self.like else []
            for dim, given in self.to.items():
                if not axes.is_longitude(dim, {}):
                    wanted.append(np.array([given.start or 0, given.end or 0] if isinstance(given, Steps) else given))
            if any(((own < lat.min()) | (own > lat.max())).any() for own in wanted):
                shapes.append("poles")
        own = super().identify_rows(rows, context)
        return [own, shapes] if shapes else own

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        targets = self._targets(data)
        _check_size(data, targets)
        lat, lon = _find_axis(data, axes.is_latitude), _find_axis(data, axes.is_longitude)
        poles = globe.open_poles(data[lat].values, data[lon].values) if lat in targets and lon else []

        @functools.cache
        def weights(method: str) -> dict[str, Floats]:
            return {
                dim: _weights(method, dim, data, points, poles if dim == lat else []) for dim, points in targets.items()
            }

        moved = {}
        for name, variable in data.data_vars.variables.items():
            if not set(variable.dims) & set(targets):
                continue
            kind, attrs = quantities.kind_of(variable.attrs), variable.attrs
            if kind == "class" and self.method == "conservative":
                values = _most_covering(variable, weights(self.method), self.missing)
            elif kind in ("class", "index") or self.method == "nearest":
                values = _picked(variable, weights("nearest"))
            else:
                plain = variable
                if kind == "direction":
                    plain = variable.copy(data=quantities.to_vectors(variable.values, attrs))
                if poles and self.method == "bilinear" and lat in variable.dims:
                    plain = _with_poles(plain, data[lat].values, lat, lon, poles)
                values = _spread(plain, weights(self.method), self.missing)
                values = quantities.from_vectors(values, attrs) if kind == "direction" else values
                values = values.astype(np.result_type(variable.dtype, np.float32))
            moved[name] = xr.Variable(variable.dims, values, attrs)
        coords = {dim: (dim, points, data.variables[dim].attrs) for dim, points in targets.items()}
        shared_out = {
            name: _shared_out(own, data, targets)
            for name, own in grids.areas(data).items()
            if lat not in targets or grids.is_given(own)  # new rows of latitude have their own areas
        }
        return data.drop_dims(list(targets)).assign(moved).assign_coords(coords | shared_out)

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
            ours, theirs = _find_axis(data, test), _find_axis(self.state, test)
            if not ours or not theirs or not self.state.sizes[theirs]:
                raise ConfigError(
                    f"both stages need an axis of {word} within their rows",
                    hint="give the points in `to`",
                    field="like",
                )
            targets[ours] = self.state[theirs].values.astype(np.float64)
        return targets


def _find_axis(data: xr.Dataset, is_it: Callable[[str, Mapping[Any, Any]], bool]) -> str:
    """The first axis with labels that passes a test; the empty string if none does."""
    return next((dim for dim in map(str, data.dims) if dim in data.coords and is_it(dim, data[dim].attrs)), "")


def _check_size(data: xr.Dataset, targets: Mapping[str, Floats]) -> None:
    """A field on the new grid, and the weights of each axis, are held in double precision."""
    hint, counts = "take a larger `step`, or a smaller region", {dim: len(points) for dim, points in targets.items()}
    limits.check_bytes(8 * math.prod(counts.values()), f"one field on a grid of {counts}", hint)
    for dim, count in counts.items():
        limits.check_bytes(
            8 * count * data.sizes[dim], f"the matrix from {data.sizes[dim]:,} to {count:,} points of '{dim}'", hint
        )


def _shared_out(weights: xr.Variable, data: xr.Dataset, targets: Mapping[str, Floats]) -> xr.Variable:
    """The new cells' weights in scores and losses. Each old cell's goes to the new ones that cover it."""
    values = weights.values.astype(np.float64)
    for dim, points in targets.items():
        if dim in weights.dims:
            shares = _weights("shares" if len(points) > 1 else "nearest", dim, data, points, [])
            values = _along(weights.get_axis_num(dim), shares, values)
    return xr.Variable(weights.dims, (values / (values.max() or 1)).astype(np.float32), weights.attrs)


def _with_poles(variable: xr.Variable, labels: NDArray[Any], lat: str, lon: str, poles: list[float]) -> xr.Variable:
    """With a further row for each pole, which has the mean of the row around it."""
    rows = []
    for pole in poles:
        row = variable.isel({lat: [int(np.abs(labels - pole).argmin())]})
        rows.append(row.mean(lon).set_dims(dict(row.sizes)) if lon in row.dims and row.size else row)
    longer: xr.Variable = xr.Variable.concat([variable, *rows], lat)
    return longer


def _weights(method: str, dim: str, data: xr.Dataset, target: Floats, poles: list[float]) -> Floats:
    """`(target, source)`. A row adds up to 1, or to 0 for a point that the source does not reach.

    For `bilinear`, the source has a further column for each of the `poles`. For `shares`, an entry is the part of the
    source's cell that lies in the target's, and it is the columns that add up to 1.
    """
    label = data.variables[dim]
    source, longitude = label.values.astype(np.float64), axes.is_longitude(dim, label.attrs)
    target = np.unwrap(target, period=360) if longitude else target
    _check_points(np.unique(source) if longitude else source, f"the input's '{dim}'", least=2)
    _check_points(target, f"the new '{dim}'", least=2 if method == "conservative" else 1)
    source = np.append(source, poles) if method == "bilinear" else source
    pieces, circular = globe.pieces(source) if longitude else ([(np.sort(source), np.argsort(source))], False)
    out = np.zeros((len(target), len(source)))
    for points, columns in [piece for piece in pieces if len(piece[0]) > 1]:
        # Copies a turn to either side serve a global grid's seam, and any other numbering of degrees.
        near = target - 360 * np.round((target.mean() - points.mean()) / 360) if longitude else target
        if circular:
            points, columns = np.concatenate([points - 360, points, points + 360]), np.tile(columns, 3)
        cells = _cells(points)
        if dim + grids.BELOW in data.coords and method != "bilinear":
            below, above = (data[dim + ending].values[columns] for ending in (grids.BELOW, grids.ABOVE))
            cells = np.array([points - below, points + above])
        for turn in (-360, 0, 360) if longitude and not circular else (0,):
            if method in ("conservative", "shares"):
                old, new = (_by_area(own, axes.is_latitude(dim, label.attrs)) for own in (cells, _cells(near + turn)))
                part = _overlaps(old, new) / (old[1] - old[0] if method == "shares" else 1)
            else:
                part = _linear(points, near + turn) if method == "bilinear" else _containing(cells, near + turn)
            np.add.at(out.T, columns, part.T)
    for pole in poles:  # the outermost cells reach the pole
        outer = int(np.abs(source - pole).argmin())
        is_in_cap = (np.abs(target - pole) <= abs(source[outer] - pole)) & (np.abs(target) <= 90)
        out[is_in_cap & ~out.any(axis=1), outer] = 1
    totals = out.sum(axis=1, keepdims=True)
    if not totals.any():
        raise DataError(f"the new '{dim}' lies wholly outside the input's {source.min()} to {source.max()}")
    return out if method == "shares" else np.asarray(out / np.where(totals > 0, totals, 1))


def _check_points(points: Floats, title: str, least: int) -> None:
    steps = np.diff(points)
    if len(points) < least or not ((steps > 0).all() or (steps < 0).all()):
        raise DataError(f"{title} must have at least {least} points, which all rise or all fall")


def _linear(points: Floats, target: Floats) -> Floats:
    left = np.clip(np.searchsorted(points, target) - 1, 0, len(points) - 2)
    share = (target - points[left]) / (points[left + 1] - points[left])
    share = np.where(np.abs(share - np.round(share)) < 1e-5, np.round(share), share)  # the same point, rounded
    rows, out = np.flatnonzero((share >= 0) & (share <= 1)), np.zeros((len(target), len(points)))
    out[rows, left[rows]], out[rows, left[rows] + 1] = 1 - share[rows], share[rows]
    return out


def _cells(centres: Floats) -> Floats:
    """`(2, cell)`: the lower and the upper edges, half way between points."""
    middles = (centres[1:] + centres[:-1]) / 2
    edges = np.concatenate([[2 * centres[0] - middles[0]], middles, [2 * centres[-1] - middles[-1]]])
    return np.sort([edges[:-1], edges[1:]], axis=0)


def _containing(cells: Floats, target: Floats) -> Floats:
    """A point on an edge takes the lower cell."""
    inside = (target[:, None] >= cells[0] - 1e-9) & (target[:, None] <= cells[1] + 1e-9)
    return np.asarray(inside & (np.cumsum(inside, axis=1) == 1), np.float64)


def _by_area(edges: Floats, latitude: bool) -> Floats:
    """Edges on a scale where equal lengths are equal areas on the sphere."""
    return np.sin(np.radians(edges.clip(-90, 90))) if latitude else edges


def _overlaps(source: Floats, target: Floats) -> Floats:
    (low, high), (start, stop) = source, target
    shared = np.minimum(stop[:, None], high) - np.maximum(start[:, None], low)
    return np.where(shared > 1e-9 * (stop - start)[:, None], shared, 0.0)


def _along(axis: int, matrix: Floats, values: NDArray[Any]) -> NDArray[Any]:
    """The product of a `(target, source)` matrix with the values along one of their axes."""
    product: NDArray[Any] = np.moveaxis(values, axis, -1) @ matrix.T
    return np.moveaxis(product, -1, axis)


def _spread(variable: xr.Variable, weights: Mapping[str, Floats], missing: float) -> NDArray[Any]:
    """The weighted means of the values that are there, in double precision."""
    own = {variable.get_axis_num(dim): matrix for dim, matrix in weights.items() if dim in variable.dims}

    def spread(values: NDArray[Any]) -> NDArray[Any]:
        for axis, matrix in own.items():
            values = _along(axis, matrix, values)
        return values

    values = variable.values.astype(np.result_type(variable.dtype, np.float64))
    holes = ~np.isfinite(values)
    values[holes] = 0
    everywhere = np.ones([length if axis in own else 1 for axis, length in enumerate(values.shape)])
    present = spread(1.0 - holes if holes.any() else everywhere)
    enough = present > max(1 - missing - 1e-9, 1e-9)
    with np.errstate(invalid="ignore"):
        return np.asarray(spread(values) / np.where(enough, present, np.nan))


def _picked(variable: xr.Variable, weights: Mapping[str, Floats]) -> NDArray[Any]:
    """Each point's value from the one point that has its weight. The type stays, unless some points are missing."""
    own = {dim: matrix for dim, matrix in weights.items() if dim in variable.dims}
    picked = variable.isel({dim: matrix.argmax(axis=1) for dim, matrix in own.items()})
    for dim, matrix in own.items():
        if not matrix.any(axis=1).all():
            picked = picked.astype(np.result_type(picked.dtype, np.float32)).where(xr.Variable(dim, matrix.any(axis=1)))
    return picked.values


def _most_covering(variable: xr.Variable, weights: Mapping[str, Floats], missing: float) -> NDArray[Any]:
    """The class that has the most weight at each point; of equal ones, the smallest."""
    values, out = variable.values, _picked(variable, weights)
    known = values == values
    largest = np.zeros(out.shape)
    for code in np.unique(values[known]):
        share = _spread(variable.copy(data=np.where(known, values == code, np.nan)), weights, missing)
        wins = share > largest + 1e-9
        out[wins], largest[wins] = code, share[wins]
    return np.where(largest > 0, out, np.nan).astype(out.dtype) if out.dtype.kind == "f" else out
