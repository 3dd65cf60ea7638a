"""From sums to scores: flat figures, labelled arrays, and the files that hold them."""

from __future__ import annotations

import functools
import json
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from pipeline import ConfigError, DataError, GroupWriter, JobContext, Metric, Outcome
from stages.evaluate.bootstrap import Bootstrap, Confidence, longest_memory
from stages.evaluate.labels import REGION
from stages.evaluate.ledger import EVERYWHERE, FILE, Cell, Labels, Page
from stages.evaluate.tally import CLASS, MODEL, SAMPLE, Sums

FORECASTER, LEAD = "forecaster", "lead"
ENDS = ("_low", "_high")
"""Follow a score's name, for the ends of its interval."""
_MOST_IN_JSON = 100_000
_MOST_FLAT_LABELS = 100
Scores = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Scored:
    """One metric's results for one variable."""

    variable: str
    units: str
    metric: Metric
    cells: Mapping[Cell, Mapping[str, Any]]
    intervals: Callable[[Sequence[Cell]], Scores] = lambda cells: {}
    """The ends of those of the scores of some cells together."""

    @functools.cached_property
    def arrays(self) -> xr.Dataset:
        """By forecaster, lead, level and region."""
        return self._arrays(lambda cell: not cell.group)

    def grouped(self) -> Iterator[tuple[str, xr.Dataset]]:
        """For each grouping of the samples: by forecaster, lead, level and its labels."""

        def name(cell: Cell) -> str:
            return "_".join(label for label, _ in cell.group)

        for by in dict.fromkeys(name(cell) for cell in self.cells if cell.group):
            yield by, self._arrays(lambda cell, by=by: name(cell) == by)  # type: ignore[misc]

    @functools.cached_property
    def pooled(self) -> dict[tuple[str, Labels], Scores]:
        """For each forecaster: over everything, and at each lead, level, region or group over all else."""
        several = len({cell.lead for cell in self.cells}) > 1
        found: dict[tuple[str, Labels], list[Cell]] = {}
        for cell in self.cells:
            places: list[Labels] = [cell.group or ((REGION, cell.region),)]
            if not cell.group and cell.region == EVERYWHERE:
                places = [(), *([((LEAD, cell.lead),)] if several else []), *([cell.levels] if cell.levels else [])]
            for place in places:
                found.setdefault((cell.who, place), []).append(cell)
        order = sorted(found, key=lambda key: (key[0] != MODEL, [_rank(*pair) for pair in key[1]]))
        return {key: self._pool(found[key]) for key in order}

    def overall_sums(self) -> Mapping[str, Any]:
        return self._merged(c for c in self.cells if c.who == MODEL and c.region == EVERYWHERE and not c.group)

    def _merged(self, cells: Iterable[Cell]) -> Mapping[str, Any]:
        return functools.reduce(self.metric.merge, (self.cells[cell] for cell in cells))

    def _pool(self, cells: Sequence[Cell]) -> Scores:
        if not self.metric.averaged:
            return self._score(self._merged(cells)) | self.intervals(cells)
        each = [self._score(self.cells[cell]) for cell in cells]
        return {name: sum(own[name] for own in each) / len(each) for name in each[0]} | self.intervals(cells)

    def _score(self, sums: Mapping[str, Any]) -> Scores:
        with np.errstate(invalid="ignore", divide="ignore"):
            found = self.metric.score(sums)
        named = found if isinstance(found, Mapping) else {self.metric.name: found}
        for name, value in named.items():
            if np.ndim(value) and not isinstance(value, xr.DataArray):
                hint = "return an xarray.DataArray, so that its axes have names"
                raise ConfigError(f"the score '{name}' is a bare array", hint=hint, field="metrics")
        return {str(name): value if np.ndim(value) else float(value) for name, value in named.items()}

    def _arrays(self, chosen: Callable[[Cell], bool]) -> xr.Dataset:
        cells = [cell for cell in self.cells if chosen(cell)]
        regional = any(cell.region != EVERYWHERE for cell in cells)
        places = [
            {FORECASTER: cell.who}
            | ({} if cell.lead is None else {LEAD: cell.lead})
            | dict(cell.levels + cell.group)
            | ({REGION: cell.region} if regional else {})
            for cell in cells
        ]
        labels = {dim: list(dict.fromkeys(place[dim] for place in places)) for dim in places[0]}
        labels = {dim: own if dim in (FORECASTER, REGION) else sorted(own) for dim, own in labels.items()}
        numbers = {dim: {label: i for i, label in enumerate(own)} for dim, own in labels.items()}
        found: dict[str, xr.DataArray] = {}
        for cell, place in zip(cells, places, strict=True):
            for name, value in self._pool([cell]).items():
                is_by_sample = SAMPLE in getattr(value, "dims", ())
                if is_by_sample and cell.group:  # a group would only repeat some of them
                    continue
                if is_by_sample and name in found:  # a region may miss some samples
                    value = value.reindex({SAMPLE: found[name][SAMPLE]})
                if name not in found:
                    like = value if isinstance(value, xr.DataArray) else xr.DataArray(value)
                    blank = np.full((*map(len, labels.values()), *like.shape), np.nan)
                    coords: dict[Any, Any] = {**labels, **{dim: like[dim].variable for dim in like.dims}}
                    found[name] = xr.DataArray(blank, coords, (*labels, *like.dims), attrs=like.attrs)
                found[name].values[tuple(numbers[dim][label] for dim, label in place.items())] = value
        return xr.Dataset(found, attrs={"variable": self.variable, "units": self.units})


def scored(sums: Sums, metrics: Sequence[Metric], asked: bool, confidence: Confidence | None = None) -> list[Scored]:
    """In the order of the variables, then of the metrics."""
    if not any(count for (_, who), count in sums.points.items() if who == MODEL):
        raise DataError("no point of any sample has a truth, so there is nothing to score")
    applied = sums.applied(metrics, asked)
    keys = [(name, number) for name in sums.units for number in applied]
    found = [
        Scored(name, sums.units[name], metrics[i], sums.cells[name, i]) for name, i in keys if (name, i) in sums.cells
    ]
    if confidence is None:
        return found
    ledger, units = sums.ledger, sums.ledger.units
    if len(units) < 2:
        hint = "score more samples, or name a `group` that has several values among them"
        raise ConfigError("an interval needs at least two initial times, rows or groups", hint=hint, field="confidence")
    series = (own for name in sums.units for own in ledger.series(name, MODEL, metrics))
    bootstrap = Bootstrap(len(units), confidence, longest_memory(series) if ledger.in_sequence else None)
    counts = np.vstack([np.ones(len(units)), bootstrap.counts])  # the first resample is the sample itself

    def intervals(result: Scored, cells: Sequence[Cell]) -> Scores:
        pages = [Page(result.variable, metrics.index(result.metric), cell) for cell in cells]
        resampled = ledger.scores(result.metric, pages, units, counts) if ledger.rows.keys() >= set(pages) else {}
        ends = {name: bootstrap.interval(values[0], values[1:]) for name, values in resampled.items()}
        return {name + end: float(own[i]) for name, own in ends.items() for i, end in enumerate(ENDS)}

    return [replace(result, intervals=functools.partial(intervals, result)) for result in found]


def is_end(name: str, names: Collection[Any]) -> bool:
    """Whether a figure is one end of the interval of another among `names`."""
    return any(name.endswith(end) and name.removesuffix(end) in names for end in ENDS)


def publish(
    context: JobContext, sums: Sums, results: Sequence[Scored], space: str, own: Mapping[str, float]
) -> Outcome:
    """Write `scores.json` and `scores.zarr`. `own` are the figures of a task's evaluation step."""
    flat, rows = _flat(sums, results)
    for (name, who), count in sums.points.items():
        if count != (all_points := sums.points[name, MODEL]):
            counts = f"{count:,} of the {all_points:,} points of '{name}'"
            warnings.warn(f"{who} has a value at only {counts}, so its scores are not the model's peers", stacklevel=1)
    if own:
        rows.append({"variable": "task", "units": "", "by": MODEL, "figures": _finite(own)})
    outcome, data = (
        Outcome({**own, **flat}, {"space": space, "scores": rows, "store": "scores.zarr"}),
        _dataset(sums, results),
    )
    arrays = {name: _json(array) for name, array in data.data_vars.items() if array.size <= _MOST_IN_JSON}
    record = {"metrics": _finite(outcome.metrics), **outcome.details, "arrays": arrays}
    context.write("scores.json", json.dumps(record, allow_nan=False).encode())
    if sums.ledger.rows:
        context.write(FILE, sums.ledger.dumps())
    data.attrs = {"space": space, "samples": sums.samples}
    GroupWriter(context.storage, f"{context.folder}/scores.zarr", data).finish()
    return outcome


def text_of(label: Any) -> str:
    if isinstance(label, np.timedelta64):
        return f"{label / np.timedelta64(1, 'h'):g}h"
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "m"))
    return f"{label:.10g}" if isinstance(label, float) else str(label)


def _rank(dim: str, label: Any) -> tuple[bool, str, Any]:
    return dim != LEAD, dim, label


def _flat(sums: Sums, results: Sequence[Scored]) -> tuple[dict[str, float], list[dict[str, Any]]]:
    flat: dict[str, float] = {"samples": sums.samples}
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for result in results:
        variable = [] if {result.variable} == sums.classified == set(sums.units) else [result.variable]
        for (who, place), scores in result.pooled.items():
            head = [*([] if who == MODEL else [who]), *variable, *(f"{dim}={text_of(label)}" for dim, label in place)]
            figures = dict(_figures(scores))
            # A baseline may have no such score, as climatology has no anomaly to correlate.
            figures = {name: value for name, value in figures.items() if who == MODEL or not math.isnan(value)}
            for name, value in figures.items():
                if (key := "/".join([*head, name])) in flat:
                    raise ConfigError(f"two metrics give '{key}'", hint="remove one", field="metrics")
                flat[key] = value
            if not place and (shown := {name: value for name, value in figures.items() if "/" not in name}):
                row: dict[str, Any] = {"variable": result.variable, "units": result.units, "by": who, "figures": {}}
                row |= {"points": sums.points[result.variable, who], "squares": sums.squares[result.variable, who]}
                row = rows.setdefault((result.variable, who), row)
                row["figures"] |= _finite({name: value for name, value in shown.items() if not is_end(name, shown)})
                for name in [name for name in shown if math.isfinite(shown.get(name + ENDS[0], math.nan))]:
                    row.setdefault("intervals", {})[name] = [shown[name + end] for end in ENDS]
            row = rows.get((result.variable, who), {})
            # The closing table shows one figure by lead: the first.
            if place and place[0][0] == LEAD and (first := next(iter(row.get("figures", ())), "")) in figures:
                row.setdefault("by_lead", {})[text_of(place[0][1])] = _finite(figures)[first]
    return flat, list(rows.values())


def _figures(scores: Scores) -> Iterator[tuple[str, float]]:
    for name, value in scores.items():
        if isinstance(value, float):
            yield name, value
        elif value.ndim == 1 and value.size <= _MOST_FLAT_LABELS and _names_things(value[value.dims[0]]):
            for label, figure in zip(value[value.dims[0]].values, value.values.tolist(), strict=True):
                yield f"{value.dims[0]}={label}/{name}", figure


def _names_things(labels: xr.DataArray) -> bool:
    return labels.name == CLASS or labels.dtype.kind in "UOT"


def _dataset(sums: Sums, results: Sequence[Scored]) -> xr.Dataset:
    arrays = []
    for result in results:
        for suffix, data in [("", result.arrays), *((f"_by_{by}", data) for by, data in result.grouped())]:
            for name, array in data.data_vars.items():
                attrs = {"variable": result.variable, "variable_units": result.units, "metric": name, **array.attrs}
                arrays.append(array.assign_attrs(attrs).rename(f"{result.variable}_{name}{suffix}".replace("/", "_")))
    for dim in (FORECASTER, REGION):  # a join would sort them
        order = list(dict.fromkeys(label for array in arrays if dim in array.dims for label in array[dim].values))
        arrays = [array.reindex({dim: order}) if dim in array.dims else array for array in arrays]
    data = xr.merge(arrays, join="outer", compat="no_conflicts", combine_attrs="override")
    for dim in sums.level_attrs.keys() & data.coords.keys():
        data[dim].attrs = dict(sums.level_attrs[dim])
    return data


def _finite(figures: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}


def _json(array: xr.DataArray) -> dict[str, Any]:
    coords = {
        dim: array[dim].values.tolist() if array[dim].dtype.kind in "biuf" else list(map(text_of, array[dim].values))
        for dim in array.dims
    }
    values = np.where(np.isfinite(array.values), array.values.astype(object), np.array(None)).tolist()
    return {"dims": list(array.dims), "coords": coords, "values": values}
