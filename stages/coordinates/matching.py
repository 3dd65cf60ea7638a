"""Comparing coordinates, but for rounding, direction and turns of longitude."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import DataError, axes, grids, times


def comparable(labels: NDArray[Any]) -> tuple[NDArray[Any], str | None]:
    """Labels as an array that sorts and subtracts, with their calendar if they are dates."""
    return times.to_ticks(labels) if times.is_time(labels) else (labels, None)


def show(label: Any) -> str:
    """A label as a catalog would name it."""
    if isinstance(label, np.timedelta64):
        return f"{label / np.timedelta64(1, 'h'):g}h"
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "s"))
    return str(label.isoformat() if hasattr(label, "isoformat") else label)


def close(a: Any, b: Any, slack: float = 0.0) -> bool:
    """Equal within the rounding of float32."""
    a, b = np.asarray(a), np.asarray(b)
    kinds = a.dtype.kind + b.dtype.kind
    if a.shape != b.shape or "f" not in kinds or not set(kinds) <= set("fiu"):
        try:
            return bool(a.shape == b.shape and (a == b).all())
        except TypeError:  # dates of two calendars
            return False
    # A grid that was computed in float32 is as wrong near zero as at its ends.
    floor = 1e-6 * float(np.ptp(a[np.isfinite(a)])) if a.size > 1 and np.isfinite(a).any() else 0.0
    return bool(np.allclose(a, b, rtol=1e-6, atol=max(floor / 4, slack), equal_nan=True))


def finest_step(labels: NDArray[Any]) -> float:
    steps = np.diff(np.unique(labels.astype(np.float64)))
    return float(steps[steps > 0].min(initial=np.inf))


def same_axis(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Equal but for rounding. Far from zero, as with metres north or Julian days, `close` alone spans whole steps."""
    if not close(a, b):
        return False
    return "f" not in a.dtype.kind + b.dtype.kind or not (np.abs(a - b) > finest_step(a) / 4).any()


def order_like(ours: NDArray[Any], theirs: NDArray[Any]) -> NDArray[np.int64] | None:
    """The steps of `theirs` that give `ours`, if they are one axis in any order."""
    if same_axis(ours, theirs):
        return np.arange(len(ours))
    if ours.shape != theirs.shape:
        return None
    order = np.argsort(theirs)[np.argsort(np.argsort(ours))]
    return order if same_axis(ours, theirs[order]) else None


def matching_points(labels: xr.DataArray, wanted: NDArray[Any]) -> NDArray[np.int64] | None:
    """Where some labels lie along an axis, but for rounding and turns of longitude. None if one is not there."""
    if labels.dtype.kind not in "iuf" or wanted.dtype.kind not in "iuf":
        places = {label: i for i, label in enumerate(labels.values.tolist())}
        return np.array([places[label] for label in wanted.tolist()]) if set(wanted.tolist()) <= places.keys() else None
    ours, theirs = labels.values.astype(np.float64), wanted.astype(np.float64)
    rounding = axes.rounding(ours) if "f" in (labels.dtype.kind, wanted.dtype.kind) else 0
    if ours.shape == theirs.shape and (np.abs(ours - theirs) <= rounding).all():
        return np.arange(len(ours))  # also where a meridian is there twice
    if axes.is_longitude(str(labels.name), labels.attrs):
        ours, theirs = (((degrees + rounding) % 360 - rounding) for degrees in (ours, theirs))
    order = np.argsort(ours, kind="stable")
    places = order[np.searchsorted(ours[order], theirs - rounding).clip(max=len(ours) - 1)]
    return places if (np.abs(ours[places] - theirs) <= rounding).all() else None


def on_grid(model: xr.Dataset, data: xr.Dataset, axis: str, field: str) -> xr.Dataset:
    """`data` in the order of `model`'s grid, which must be the same but for direction and rounding."""
    hint = "`regrid` or `select` one of them first, or `rename` an axis that is not meant to be shared"
    if difference := grids.mapping_difference(model, data):
        message = f"the grid mapping has {difference[0]} in one stage, and {difference[1]} in another"
        raise DataError(message, hint="reproject one of them first", field=field)
    for dim in [dim for dim in data.dims if dim in model.dims and dim != axis]:
        labelled = dim in data.coords and dim in model.coords
        order = order_like(model[dim].values, data[dim].values) if labelled else np.arange(data.sizes[dim])
        if order is None or len(order) != model.sizes[dim]:
            a, b = (
                f"{d.sizes[dim]} steps from {show(d[dim].values[0])} to {show(d[dim].values[-1])}"
                for d in (model, data)
            )
            raise DataError(f"'{dim}' has {a} in one stage, and {b} in another", hint=hint, field=field)
        if (np.diff(order) != 1).any():
            data = data.isel({dim: order})
    for name, coord in data.coords.items():
        other = model.coords.get(name)
        if other is None or not coord.dims or axis in coord.dims or name in grids.areas(data):
            continue
        if set(other.dims) != set(coord.dims) or not close(other.values, coord.transpose(*other.dims).values):
            raise DataError(f"the stages disagree on the coordinate '{name}'", hint=hint, field=field)
    return data


def steps_on_grid(model: xr.Dataset, data: xr.Dataset, axis: str, field: str) -> dict[str, NDArray[np.int64]]:
    """The steps of each axis that `on_grid` takes."""
    dims = [str(dim) for dim in data.dims if dim != axis]
    numbered = data.assign({f"step of {dim}": (dim, np.arange(data.sizes[dim])) for dim in dims})
    ordered = on_grid(model, numbered, axis, field)
    return {dim: ordered[f"step of {dim}"].values for dim in dims}
