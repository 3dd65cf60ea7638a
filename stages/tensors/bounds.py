"""Bounds in physical units, as limits in the space that a model works in; and the way back from that space.

They are found by sending fields of the bounds' values through the transforms before the model. So they hold for any
transform that changes each value by itself: by level, by point, by month, or through a logarithm.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import Chain, ConfigError, DataError, Schema, axes, times
from stages.tensors.channels import Layout
from stages.tokenize import TOKEN

if TYPE_CHECKING:
    from torch import Tensor

Floats = NDArray[np.float64]
Refusal = Callable[[str, str], ConfigError]
"""Makes the error for a variable and a reason."""
_MOST_NUDGES = 8
_VARIES_IN_TIME = "a stage before the model changes it differently from one step to another"
_FAR = 1024.0  # so far from 0 that the rounding of a shift does not blur the scale


def representable(low: float | None, high: float | None) -> tuple[float, float]:
    """The nearest bounds within these that float32 holds exactly, so that no rounding of a result leaves them."""
    found = []
    for bound, outward in ((low, -math.inf), (high, math.inf)):
        exact = outward if bound is None else bound
        near = np.float32(exact)
        is_outside = (float(near) - exact) * outward > 0
        found.append(float(np.nextafter(near, np.float32(-outward)) if is_outside else near))
    return found[0], found[1]


def limits(
    name: str, bounds: Sequence[float], layout: Layout, grid: Sequence[str], schema: Schema, chain: Chain
) -> dict[str, Any]:
    """Plain data for a spec: the variable's `physical_name`, and a `table` `(month, 2, channel, *grid)`.

    An axis along which the table does not vary has the length 1.
    """
    probes = [_Probe(name, schema, chain, place, _refusal) for place in _places(schema)]
    months = [probe.month for probe in probes]
    answers = [probe.at_one for probe in probes]
    if all(np.array_equal(answer, answers[0], equal_nan=True) for answer in answers):
        table = probes[0].limits(bounds)[None]
    else:
        table = np.full((12, 2, *layout.values()), np.nan, np.float32)
        for month, answer in zip(months, answers, strict=True):
            if month is None or not np.array_equal(answer, answers[months.index(month)], equal_nan=True):
                raise _refusal(name, _VARIES_IN_TIME)
        for month in set(months):
            table[month] = probes[months.index(month)].limits(bounds)
    table = _by_channel(table, layout, grid)
    unlimited = np.array([-np.inf, np.inf], np.float32).reshape(2, *[1] * (table.ndim - 2))
    return {"physical_name": probes[0].physical_name, "table": np.where(np.isnan(table), unlimited, table)}


def rescaling(
    name: str, layout: Layout, grid: Sequence[str], schema: Schema, chain: Chain, refusal: Refusal
) -> NDArray[np.float32]:
    """`(2, channel, *grid)`: the scale and the shift that take a variable from the model's space to physical units.

    An axis of the grid along which they do not vary has the length 1.
    """
    probes = [_Probe(name, schema, chain, place, refusal) for place in _places(schema)]
    if not all(np.array_equal(probe.at_one, probes[0].at_one, equal_nan=True) for probe in probes):
        raise refusal(name, _VARIES_IN_TIME)
    with np.errstate(all="ignore"):
        shift = probes[0].physical(0.0).astype(np.float64)
        scale = (probes[0].physical(_FAR) - shift) / _FAR
        missed = np.abs(probes[0].physical(-1.0) - (shift - scale))
    if np.isinf(scale).any() or (missed > 1e-5 * (np.abs(shift) + np.abs(scale))).any():
        raise refusal(name, "a stage before the model does more than scale and shift it")
    if any(dim.endswith(TOKEN) for dim in layout):
        raise refusal(name, "it is cut into tokens")
    table = np.stack([scale, shift]).reshape(1, 2, *layout.values()).astype(np.float32)
    return np.asarray(np.nan_to_num(_by_channel(table, layout, grid))[0], np.float32)


def _by_channel(table: NDArray[Any], layout: Layout, grid: Sequence[str]) -> NDArray[Any]:
    """From `(month, 2, *layout)` to `(month, 2, channel, *grid)`, with one point along the axes that change nothing."""
    order = [*(dim for dim in layout if dim not in grid), *grid]
    table = table.transpose(0, 1, *(2 + list(layout).index(dim) for dim in order))
    table = table.reshape(len(table), 2, -1, *(layout[dim] for dim in grid))
    for axis in range(3, table.ndim):  # padding is NaN, and does not count
        least, greatest = (extreme.reduce(table, axis, keepdims=True) for extreme in (np.fmin, np.fmax))
        table = least if np.array_equal(least, greatest, equal_nan=True) else table
    return table


def clamped(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The gradient passes as if there were no limits, so a point that is held at one can still learn to leave it."""
    values = values.float()
    return values.detach().clamp(low, high) + (values - values.detach())


def months_of(seconds: Tensor, calendar: str) -> list[int]:
    """The months, counted from 0, of times as the loader gives them."""
    return [date.month - 1 for date in times.cftime_from_ticks(seconds.numpy() * 10**6, calendar)]


class _Probe:
    """One frame of the data, in which one variable is set to what is to be converted."""

    def __init__(self, name: str, schema: Schema, chain: Chain, place: int, refusal: Refusal) -> None:
        along, row = schema.window_axis, place
        if along != schema.axis:
            schema, row = Schema(schema.index, schema.template.isel({along: [place]})), 0
        self._name, self._schema, self._rows = name, schema, np.array([row])
        self._frame = {along: 0, schema.axis: 0}
        undone = list(itertools.takewhile(lambda step: step[1].invertible, reversed(chain.steps)))
        self._chain = replace(chain, steps=undone[::-1])
        inverted = self._chain.invert(self._dataset({name: 1.0}))
        found = [str(own) for own, array in inverted.data_vars.items() if schema.axis in array.dims]
        if len(found) != 1 or any(step.lossy for _, step in undone):
            raise refusal(name, "the model does not predict it value by value")
        self.physical_name, self.at_one = found[0], inverted[found[0]].values
        if "physical_units" in inverted[found[0]].attrs:
            raise refusal(name, f"its scaling cannot be undone, since '{chain.stops_at}' comes after it")
        dates = inverted[axes.TIME].values.ravel() if axes.TIME in inverted.coords else np.zeros(1)
        self.month = int(inverted[axes.TIME].dt.month.values.ravel()[0]) - 1 if times.is_time(dates) else None

    def physical(self, values: float | Floats) -> Floats:
        """What a frame of the model's becomes."""
        return np.asarray(self._chain.invert(self._dataset({self._name: values}))[self.physical_name].values)

    def limits(self, bounds: Sequence[float]) -> NDArray[np.float32]:
        """`(2, *layout)`: the least and the greatest values of the model's that lie within the bounds."""
        # Where a transform turns the order round, a greater physical value is a smaller one for the model.
        falls = self._prepared(np.maximum(self.physical(0.0), self.at_one)) < 0.5
        found = [
            self._limit(bound, side, np.where(falls, -side, side)) for bound, side in zip(bounds, (1, -1), strict=True)
        ]
        return np.stack([np.where(falls, found[1], found[0]), np.where(falls, found[0], found[1])])

    def _limit(self, bound: float, side: int, inward: Floats) -> NDArray[np.float32]:
        """`side` is 1 for a lower bound and -1 for an upper one. `inward` is the same in the model's space."""
        if math.isinf(bound):
            return (-inward * np.inf).astype(np.float32)
        try:
            limit = self._prepared(bound).astype(np.float32)
        except DataError:  # no value can reach it, as none falls to 0 behind a logarithm
            return (-inward * np.inf).astype(np.float32)
        for _ in range(_MOST_NUDGES):
            if not (side * (self.physical(limit.astype(np.float64)) - bound) < 0).any():
                return limit
            limit = np.nextafter(limit, (inward * np.inf).astype(np.float32))
        # Near 0 in the model's space, a float's steps are finer than the transforms' rounding.
        return (limit + inward * 1e-6).astype(np.float32)

    def _prepared(self, physical: float | Floats) -> Floats:
        """What the model is given of physical values."""
        source = self._source.copy(deep=True)  # a stage may change what it is given
        array = source[self.physical_name]
        source[self.physical_name] = array.copy(data=np.broadcast_to(physical, array.shape).copy())
        return np.asarray(self._chain.apply(source)[self._name].isel(self._frame).values, np.float64)

    @cached_property
    def _source(self) -> xr.Dataset:
        return self._chain.invert(self._dataset(dict.fromkeys(self._schema.row_variables, 0.0)))

    def _dataset(self, values: dict[str, Any]) -> xr.Dataset:
        filled = {}
        for name, own in values.items():
            variable = self._schema.row_variables[name]
            shape = (1, *variable.shape[1:])
            full = np.reshape(own, shape) if np.ndim(own) else np.full(shape, own)
            filled[name] = full if name == self._name or variable.dtype.kind == "f" else full.astype(variable.dtype)
        return self._schema.assemble(self._rows, filled)


def _places(schema: Schema) -> list[int]:
    """The first and the last step of each month, or of data without dates."""
    along = schema.window_axis
    labels = schema.labels_along(along).get(axes.TIME)
    if labels is None or not times.is_time(labels.values):
        return [0, (schema.index.size if along == schema.axis else schema.template.sizes[along]) - 1]
    months = xr.DataArray(labels.values).dt.month.values
    return [int(place) for month in np.unique(months) for place in np.flatnonzero(months == month)[[0, -1]]]


def _refusal(name: str, reason: str) -> ConfigError:
    hint = "put `normalize` and `tokenize` last, after any stage that cannot be inverted"
    return ConfigError(f"the bounds of '{name}' cannot be kept: {reason}", hint=hint, field=f"task.bounds.{name}")
