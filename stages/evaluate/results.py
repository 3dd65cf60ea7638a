"""From sums to scores: flat figures, labelled arrays, and the files that hold them."""

from __future__ import annotations

import functools
import json
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from pipeline import ConfigError, DataError, GroupWriter, JobContext, Metric, Outcome
from stages.evaluate.bootstrap import Bootstrap, Confidence, longest_memory
from stages.evaluate.labels import REGION
from stages.evaluate.ledger import EVERYWHERE, FILE, Cell, Labels, Page, named_scores
from stages.evaluate.tally import CLASS, MODEL, SAMPLE, Sums

FORECASTER, LEAD = "forecaster", "lead"
ENDS = ("_low", "_high")
"""What follows a score's name in the names of its interval's ends."""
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
    """Gives the ends of the intervals of the scores of some cells together."""

    @functools.cached_property
    def arrays(self) -> xr.Dataset:
        """By forecaster, lead, level and region."""
        return self._arrays([cell for cell in self.cells if not cell.group])

    def grouped(self) -> dict[str, xr.Dataset]:
        """For each grouping of the samples: by forecaster, lead, level and its labels."""
        groupings: dict[str, list[Cell]] = {}
        for cell in self.cells:
            if cell.group:
                groupings.setdefault("_".join(label for label, _ in cell.group), []).append(cell)
        return {by: self._arrays(cells) for by, cells in groupings.items()}

    @functools.cached_property
    def pooled(self) -> dict[tuple[str, Labels], Scores]:
        """For each forecaster: over everything, and at each lead, level, region or group over all else."""
        has_leads = len({cell.lead for cell in self.cells}) > 1
        found: dict[tuple[str, Labels], list[Cell]] = {}
        for cell in self.cells:
            places: list[Labels] = [()] if cell.is_whole else [cell.group or ((REGION, cell.region),)]
            if cell.is_whole and has_leads:
                places.append(((LEAD, cell.lead),))
            if cell.is_whole and cell.levels:
                places.append(cell.levels)
            for place in places:
                found.setdefault((cell.who, place), []).append(cell)
        return {key: self._pool(found[key]) for key in sorted(found, key=_model_and_leads_first)}

    def overall_sums(self) -> Mapping[str, Any]:
        return self._merged(cell for cell in self.cells if cell.who == MODEL and cell.is_whole)

    def _merged(self, cells: Iterable[Cell]) -> Mapping[str, Any]:
        return functools.reduce(self.metric.merge, (self.cells[cell] for cell in cells))

    def _pool(self, cells: Sequence[Cell]) -> Scores:
        if not self.metric.averaged:
            return self._score(self._merged(cells)) | self.intervals(cells)
        each = [self._score(self.cells[cell]) for cell in cells]
        return {name: sum(own[name] for own in each) / len(each) for name in each[0]} | self.intervals(cells)

    def _score(self, sums: Mapping[str, Any]) -> Scores:
        with np.errstate(invalid="ignore", divide="ignore"):
            named = named_scores(self.metric, sums)
        for name, value in named.items():
            if np.ndim(value) and not isinstance(value, xr.DataArray):
                hint = "return an xarray.DataArray, so that its axes have names"
                raise ConfigError(f"the score '{name}' is a bare array", hint=hint, field="metrics")
        return {name: value if np.ndim(value) else float(value) for name, value in named.items()}

    def _arrays(self, cells: Sequence[Cell]) -> xr.Dataset:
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

    @functools.cache
    def bootstrap_of(who: str) -> Bootstrap:
        """A baseline's errors may last much longer than the model's, as those of a climatology do."""
        series = (own for name in sums.units for own in ledger.series(name, who, metrics))
        return Bootstrap(len(units), confidence, longest_memory(series) if ledger.in_sequence else None)

    def intervals(result: Scored, cells: Sequence[Cell]) -> Scores:
        pages = [Page(result.variable, metrics.index(result.metric), cell) for cell in cells]
        if not all(page in ledger.rows for page in pages):
            return {}
        bootstrap = bootstrap_of(cells[0].who)
        resampled = ledger.scores(result.metric, pages, units, bootstrap.sample_and_counts)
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
    flat, rows = _flat(sums, results), _summary(sums, results)
    for (name, who), count in sums.points.items():
        if count != (all_points := sums.points[name, MODEL]):
            counts = f"{count:,} of the {all_points:,} points of '{name}'"
            warnings.warn(f"{who} has a value at only {counts}, so its scores are not the model's peers", stacklevel=1)
    if own:
        rows.append({"variable": "task", "units": "", "by": MODEL, "figures": _finite(own)})
    outcome = Outcome({**own, **flat}, {"space": space, "scores": rows, "store": "scores.zarr"})
    data = _dataset(sums, results)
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


def _model_and_leads_first(key: tuple[str, Labels]) -> Any:
    who, place = key
    return who != MODEL, [(dim != LEAD, dim, label) for dim, label in place]


def _flat(sums: Sums, results: Sequence[Scored]) -> dict[str, float]:
    """Each figure under a key such as `persistence/air/lead=6h/rmse`. A classifier's only label is left out."""
    flat: dict[str, float] = {"samples": sums.samples}
    for result in results:
        variable = [] if {result.variable} == sums.classified == set(sums.units) else [result.variable]
        for (who, place), scores in result.pooled.items():
            forecaster = [] if who == MODEL else [who]
            where = [f"{dim}={text_of(label)}" for dim, label in place]
            for name, value in _figures(scores, who).items():
                key = "/".join([*forecaster, *variable, *where, name])
                if key in flat:
                    raise ConfigError(f"two metrics give '{key}'", hint="remove one", field="metrics")
                flat[key] = value
    return flat


def _summary(sums: Sums, results: Sequence[Scored]) -> list[dict[str, Any]]:
    """A row of the run's closing table for each variable and forecaster. Only its first figure is shown by lead."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for result in results:
        for (who, place), scores in result.pooled.items():
            key = result.variable, who
            figures = _figures({name: value for name, value in scores.items() if isinstance(value, float)}, who)
            if not place and (shown := {name: value for name, value in figures.items() if "/" not in name}):
                head = {"variable": result.variable, "units": result.units, "by": who, "figures": {}}
                row = rows.setdefault(key, {**head, "points": sums.points[key], "squares": sums.squares[key]})
                row["figures"] |= _finite({name: value for name, value in shown.items() if not is_end(name, shown)})
                for name in shown:
                    if math.isfinite(shown.get(name + ENDS[0], math.nan)):
                        row.setdefault("intervals", {})[name] = [shown[name + end] for end in ENDS]
            elif place and place[0][0] == LEAD and key in rows:
                first = next(iter(rows[key]["figures"]))
                if first in figures:
                    rows[key].setdefault("by_lead", {})[text_of(place[0][1])] = _finite(figures)[first]
    return list(rows.values())


def _figures(scores: Scores, who: str) -> dict[str, float]:
    """The single numbers among some scores, and those of the short arrays along classes or other names."""
    found = {}
    for name, value in scores.items():
        if isinstance(value, float):
            found[name] = value
        elif value.ndim == 1 and value.size <= _MOST_FLAT_LABELS and _names_things(value[value.dims[0]]):
            for label, figure in zip(value[value.dims[0]].values, value.values.tolist(), strict=True):
                found[f"{value.dims[0]}={label}/{name}"] = figure
    # A baseline may have no such score, as climatology has no anomaly to correlate.
    return {name: value for name, value in found.items() if who == MODEL or not math.isnan(value)}


def _names_things(labels: xr.DataArray) -> bool:
    return labels.name == CLASS or labels.dtype.kind in "UOT"


def _dataset(sums: Sums, results: Sequence[Scored]) -> xr.Dataset:
    arrays = []
    for result in results:
        grouped = {f"_by_{by}": data for by, data in result.grouped().items()}
        for suffix, data in {"": result.arrays, **grouped}.items():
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
