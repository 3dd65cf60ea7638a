"""An evaluation's pictures for the report."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import axes, pictures
from stages.evaluate.labels import REGION
from stages.evaluate.ledger import EVERYWHERE
from stages.evaluate.results import ENDS, FORECASTER, LEAD, Scored, is_end, text_of
from stages.evaluate.tally import CLASS, MEMBER, MODEL, Frame, is_classified

_MOST_OF_A_KIND = 24
_MOST_LEVELS = 3
_WIDEST_LINEAR = 20  # beyond this ratio, a good model would be a flat line on the axis
_SHORTEST_SIDE, _SHORTEST_LINE = 4, 16  # anything smaller is a vector's components, not a grid


class Examples:
    """The first sample of each variable on a grid, at its first and its last frame."""

    def __init__(self) -> None:
        self._kept: dict[str, list[tuple[str, xr.DataArray, xr.DataArray]]] = {}

    def add(self, frame: Frame) -> None:
        """Only for frames whose first sample is the first of all."""
        for name, truth in frame.truth.items():
            forecast = frame.forecasts[MODEL][name]
            if is_classified(forecast, truth):
                truth = truth.where(truth >= 0)
            if CLASS in forecast.dims and CLASS not in truth.dims:
                forecast = forecast.copy(data=np.nan_to_num(forecast.values)).argmax(CLASS)
            if (chosen := _plane(truth[0])) is None or not np.isfinite(truth[0].isel(chosen).values).any():
                continue
            timed = axes.TIME in truth.coords and axes.TIME not in truth.dims
            prefix = "time " if timed and truth[axes.TIME].dtype.kind not in "MO" else ""
            when = [prefix + text_of(truth[axes.TIME].values[0])] if timed else []
            when += [] if frame.lead is None else [f"lead {text_of(frame.lead)}"]
            when += [f"{dim} {text_of(truth[dim].values[i])}" for dim, i in chosen.items()]
            latest = ", ".join(when), truth[0].isel(chosen).copy(), forecast[0].isel(chosen).copy()
            self._kept[name] = [*self._kept.get(name, [])[:1], latest]

    def pictures(self, without: Container[str]) -> Iterator[pictures.Picture]:
        for name, kept in self._kept.items():
            if name not in without:
                yield _maps(name, kept) if kept[0][1].ndim == 2 else _profile(name, *kept[-1])


def draw(results: Sequence[Scored], examples: Examples) -> list[pictures.Picture]:
    """An evaluation's pictures, the most important first."""
    own = (
        picture
        for result in results
        if any(cell.who == MODEL for cell in result.cells)
        for picture in result.metric.pictures(result.arrays, result.overall_sums())
    )
    overlaid = {result.variable for result in results if result.metric.name == "overlays"}
    kinds = (itertools.chain(*map(_against_baselines, results)), examples.pictures(overlaid), own, _tables(results))
    return [picture for kind in kinds for picture in itertools.islice(kind, _MOST_OF_A_KIND)]


def with_units(text: str, units: Any) -> str:
    return f"{text} ({units})" if units and units != "1" else text


def lead_positions(leads: NDArray[Any]) -> tuple[NDArray[Any], str]:
    """Leads as numbers along a chart's axis, and that axis's label."""
    if leads.dtype.kind != "m":
        return leads, "lead (steps)"
    if leads.max() > np.timedelta64(5, "D"):
        return leads / np.timedelta64(1, "D"), "lead (days)"
    return leads / np.timedelta64(1, "h"), "lead (h)"


def evenly_picked(items: Sequence[Any], most: int) -> list[Any]:
    """At most so many of the items, from the first to the last."""
    return [items[i] for i in np.unique(np.linspace(0, len(items) - 1, most).round().astype(int))]


def _against_baselines(result: Scored) -> Iterator[pictures.Picture]:
    data = result.arrays.sel({REGION: EVERYWHERE}, drop=True) if REGION in result.arrays.dims else result.arrays
    levels = [dim for dim, _ in next(iter(result.cells)).levels]
    for name, array in data.data_vars.items():
        if set(array.dims) - {FORECASTER, LEAD, *levels} or is_end(str(name), data.data_vars):
            continue
        title, y = f"{name} of {result.variable}", with_units(str(name), result.units if _has_units(array) else "")
        if array.sizes.get(LEAD, 1) > 1:
            places = list(itertools.product(*(array[dim].values for dim in levels)))
            for place in evenly_picked(places, _MOST_LEVELS):
                chosen = dict(zip(levels, place, strict=True))
                where = "".join(f", {dim} {text_of(label)}" for dim, label in chosen.items())
                ends = [data[f"{name}{end}"].sel(chosen) for end in ENDS if f"{name}{end}" in data]
                yield _by_lead(array.sel(chosen), ends, title + where, y)
        elif array.sizes[FORECASTER] > 1 or len(levels) == 1:
            array = array.isel({LEAD: 0}, missing_dims="ignore")
            if len(levels) == 1:
                labels = list(map(text_of, array[levels[0]].values))
                series = {str(who): array.sel({FORECASTER: who}).values for who in array[FORECASTER].values}
            else:
                labels = list(map(str, array[FORECASTER].values))
                series = {str(name): np.array([result.pooled[who, ()][str(name)] for who in labels])}
            x = levels[0] if len(levels) == 1 else ""
            yield pictures.Bars(title=title, section="Scores against baselines", labels=labels, series=series, x=x, y=y)


def _has_units(array: xr.DataArray) -> bool:
    return array.name in ("rmse", "mae", "bias", "crps", "crps_fair", "spread")


def _by_lead(array: xr.DataArray, ends: Sequence[xr.DataArray], title: str, y: str) -> pictures.Lines:
    leads, x = lead_positions(array[LEAD].values)
    band: dict[str, Any] = {
        end: own.sel({FORECASTER: MODEL}).values for end, own in zip(("low", "high"), ends, strict=False)
    }
    lines = [
        pictures.Line(name=str(who), x=leads, y=own.values, baseline=who != MODEL, **(band if who == MODEL else {}))
        for who, own in zip(array[FORECASTER].values, array, strict=True)
        if np.isfinite(own.values).any()
    ]
    known = array.values[np.isfinite(array.values)]
    return pictures.Lines(
        title=title,
        section="Scores by lead",
        lines=lines,
        x=x,
        y=y,
        log_y=bool(known.size and known.max() > _WIDEST_LINEAR * known.min() > 0),
        reference=1.0 if array.name == "spread_skill" else None,
    )


def _tables(results: Sequence[Scored]) -> Iterator[pictures.Table]:
    """The model's figures in each region, and in each group of samples."""
    tables: dict[tuple[str, ...], dict[tuple[str, ...], dict[str, float]]] = {}
    for result in results:
        groups = {cell.group or ((REGION, cell.region),) for cell in result.cells}
        for (who, place), scores in result.pooled.items():
            if who == MODEL and place in groups:
                dims, labels = zip(*place, strict=True)
                row = tables.setdefault(dims, {}).setdefault(tuple(map(text_of, labels)), {})
                for name, value in scores.items():
                    if isinstance(value, float):
                        units = result.units if _has_units(result.arrays[name]) else ""
                        row[with_units(f"{result.variable} {name}", units)] = value
    for dims, table in tables.items():
        if columns := list(dict.fromkeys(name for row in table.values() for name in row)):
            rows: list[list[Any]] = [[*labels, *map(row.get, columns)] for labels, row in table.items()]
            title = f"Scores by {' and '.join(dims)}"
            yield pictures.Table(title=title, section="Scores by group", columns=[*dims, *columns], rows=rows)


def _plane(array: xr.DataArray) -> dict[str, int] | None:
    """The middle of what has values along every axis but the one or two to draw; None if the array is not on a grid."""
    levels = axes.level_axes(array.to_dataset(name="__array__"))
    free = [dim for dim in array.dims if dim not in levels and array.sizes[dim] > 1]
    drawn = free[-2:]
    if not drawn or min(array.sizes[dim] for dim in drawn) < (_SHORTEST_SIDE if drawn[1:] else _SHORTEST_LINE):
        return None
    chosen: dict[str, int] = {}
    for dim in [str(dim) for dim in array.dims if dim not in drawn]:
        # A task may predict only some levels.
        steps = array.isel(chosen).transpose(dim, ...).values.reshape(array.sizes[dim], -1)
        known = np.flatnonzero(np.isfinite(steps).any(axis=1))
        chosen[dim] = int(known[len(known) // 2]) if len(known) else 0
    return chosen


def _positions(array: xr.DataArray, dim: Any) -> Any:
    values = array[dim].values
    if dim not in array.coords or values.dtype.kind not in "iuf":
        return None
    # A crop may cross the meridian.
    return np.unwrap(values, period=360) if axes.is_longitude(str(dim), array[dim].attrs) else values


def _axis_label(array: xr.DataArray, dim: Any) -> str:
    units = str(array[dim].attrs.get("units", ""))
    return with_units(str(dim), {"degrees_north": "°N", "degrees_east": "°E"}.get(units, units))


def _maps(name: str, kept: Sequence[tuple[str, xr.DataArray, xr.DataArray]]) -> pictures.Panels:
    first = kept[0][1]
    down, across = first.dims
    if down == "x" or axes.is_longitude(str(down), first[down].attrs):
        down, across = across, down
    units, rows = first.attrs.get("units"), []
    place = {"x": _positions(first, across), "y": _positions(first, down)}
    for _, truth, forecast in kept:
        true = truth.transpose(down, across).values
        members = forecast.transpose(..., down, across).values.reshape(-1, *true.shape)
        guess = np.where(np.isfinite(true), members.mean(axis=0), np.nan)
        title = "ensemble mean" if MEMBER in forecast.dims else "prediction"
        label, error_label = with_units(name, units), with_units("error", units)
        row = [
            pictures.Panel(title="truth", values=true, label=label, **place),
            pictures.Panel(title=title, values=guess, label=label, **place),
            pictures.Panel(title="error", values=guess - true, label=error_label, colours="diverging", **place),
        ]
        if len(members) > 1:
            spread = np.where(np.isfinite(true), members.std(axis=0, ddof=1), np.nan)
            row.append(pictures.Panel(title="spread", values=spread, label=with_units("spread", units), **place))
        rows.append(row)
    return pictures.Panels(
        title=f"Truth, prediction and error of {name}",
        section="The first sample",
        rows=rows,
        row_titles=[when for when, _, _ in kept],
        x=_axis_label(first, across),
        y=_axis_label(first, down),
    )


def _profile(name: str, when: str, truth: xr.DataArray, forecast: xr.DataArray) -> pictures.Lines:
    x = _positions(truth, truth.dims[0])
    x = np.arange(truth.size) if x is None else x
    members = forecast.values.reshape(-1, truth.size)
    band = {"low": members.min(axis=0), "high": members.max(axis=0)} if len(members) > 1 else {}
    return pictures.Lines(
        title=f"Truth and prediction of {name}",
        section="The first sample",
        caption=when,
        lines=[
            pictures.Line(name="prediction", x=x, y=members.mean(axis=0), **band),
            pictures.Line(name="truth", x=x, y=truth.values, baseline=True),
        ],
        x=_axis_label(truth, truth.dims[0]),
        y=with_units(name, truth.attrs.get("units")),
    )
