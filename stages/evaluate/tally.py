"""Each metric's sums, by variable, forecaster, lead, level, region and group."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import Comparison, ConfigError, DataError, Metric, axes, quantities
from stages.coordinates.areas import Region, area_weights, inside
from stages.coordinates.indexes import part_of
from stages.evaluate.labels import REGION, Grouping, names_in
from stages.evaluate.ledger import EVERYWHERE, POINTS, Cell, Labels, Ledger, Page, Unit

MODEL = "model"
SAMPLE, MEMBER, CLASS = "sample", "member", "class"
Arrays = Mapping[str, xr.DataArray]


@dataclass(frozen=True)
class Frame:
    """Some samples at one lead, in physical units, as arrays along `sample`."""

    truth: Arrays
    forecasts: Mapping[str, Arrays]
    """The model's and the baselines'. An ensemble has `member` as its second axis, a classifier `class`."""
    ids: NDArray[np.uint64]
    lead: Any = None
    climatology: Arrays = field(default_factory=dict)
    batch: Mapping[str, Any] = field(default_factory=dict)
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Labels of the samples that are not among the truth's coordinates."""
    units: Sequence[Unit] | None = None
    """Each sample's unit of the bootstrap, where intervals are wanted."""


@dataclass
class Sums:
    """What a rank has gathered. Those of several ranks merge."""

    cells: dict[tuple[str, int], dict[Cell, Mapping[str, Any]]] = field(default_factory=dict)
    """By variable and the metric's number."""
    units: dict[str, str] = field(default_factory=dict)
    level_attrs: dict[str, Mapping[Any, Any]] = field(default_factory=dict)
    classified: set[str] = field(default_factory=set)
    points: Counter[tuple[str, str]] = field(default_factory=Counter)
    squares: dict[tuple[str, str], float] = field(default_factory=dict)
    """The sum of the truth's square there. With their count, it tells whether two scores have the same points."""
    samples: int = 0
    ledger: Ledger = field(default_factory=Ledger)

    def put(self, variable: str, number: int, cell: Cell, sums: Mapping[str, Any], metric: Metric) -> None:
        cells = self.cells.setdefault((variable, number), {})
        cells[cell] = metric.merge(cells[cell], sums) if cell in cells else sums

    def applied(self, metrics: Sequence[Metric], asked: bool) -> list[int]:
        """The numbers of the metrics that have sums of the model. Unless they were `asked` for, not all need to."""
        found = {number for (_, number), cells in self.cells.items() if any(cell.who == MODEL for cell in cells)}
        for number, metric in enumerate(metrics):
            if number not in found and (asked or not found):
                hint = "remove it; docs/evaluation.md says what each needs, such as an ensemble or a grid"
                raise ConfigError(f"{metric.name} applies to nothing that is predicted", hint=hint, field="metrics")
        return sorted(found)

    @classmethod
    def merged(cls, shares: Sequence[Sums], metrics: Sequence[Metric]) -> Sums:
        whole = cls()
        short = _shortened({cell.group for share in shares for cells in share.cells.values() for cell in cells})
        for share in shares:
            for (variable, number), cells in share.cells.items():
                for cell, sums in cells.items():
                    renamed = cell._replace(group=short.get(cell.group, cell.group))
                    whole.put(variable, number, renamed, sums, metrics[number])
            whole.units |= share.units
            whole.level_attrs |= share.level_attrs
            whole.classified |= share.classified
            whole.points.update(share.points)
            whole.squares |= {key: whole.squares.get(key, 0) + own for key, own in share.squares.items()}
            whole.ledger.absorb(share.ledger, short)
            whole.samples += share.samples
        return whole


class Tally:
    """Cuts frames into the pieces that metrics see."""

    def __init__(
        self, metrics: Sequence[Metric], regions: Mapping[str, Region], by: Sequence[Grouping], cropped: bool = False
    ) -> None:
        self._metrics, self._regions, self._by = metrics, regions, by
        self._regions_checked = cropped  # a crop may well miss a region
        self._metrics_checked = False
        self.sums = Sums()

    def add(self, frame: Frame) -> None:
        if not self._regions_checked:
            self._check_regions(frame.truth)
        for name, truth in frame.truth.items():
            self.sums.units[name] = str(truth.attrs.get("units", ""))
            classified = is_classified(frame.forecasts[MODEL][name], truth)
            if classified:
                self.sums.classified.add(name)
            for levels, chosen in self._levels(truth):
                self._add_level(frame, name, levels, chosen, classified)

    def check_metrics(self) -> None:
        """Refuse a metric that applies to nothing, as soon as every variable has had a truth to try it on."""
        sums = self.sums
        if not self._metrics_checked and sums.units and all(sums.points[name, MODEL] for name in sums.units):
            sums.applied(self._metrics, asked=True)
            self._metrics_checked = True

    def _add_level(self, frame: Frame, name: str, levels: Labels, chosen: Mapping[str, int], classified: bool) -> None:
        truth = frame.truth[name].isel(chosen)
        weights = np.where(truth.values >= 0 if classified else np.isfinite(truth.values), area_weights(truth), 0.0)
        normal = frame.climatology[name].isel(chosen) if name in frame.climatology else None
        areas = {region: inside(truth, bounds) for region, bounds in self._regions.items()}
        groups = [(by, _groups(by, truth, frame)) for by in self._by]
        for who, forecasts in frame.forecasts.items():
            if name not in forecasts:
                continue
            second = _second_axes(forecasts[name], frame.truth[name])
            forecast = forecasts[name].isel(chosen).transpose(SAMPLE, *second, *truth.dims[1:])
            finite = np.isfinite(forecast.values)
            known = (weights > 0) & (finite.all(axis=1) if second else finite)
            # A baseline has no value where its own input is missing. A model may not skip points.
            if who == MODEL and (skipped := np.count_nonzero(weights) - np.count_nonzero(known)):
                message = f"the model predicts NaN or infinity at {skipped:,} points of '{name}' that have a truth"
                raise DataError(message)
            self.sums.points[name, who] += int(np.count_nonzero(known))
            squares = float(np.square(truth.values[known]).sum())
            self.sums.squares[name, who] = self.sums.squares.get((name, who), 0) + squares
            regional = {region: known & area for region, area in areas.items() if area is not None}
            for region, area in {EVERYWHERE: known, **regional}.items():
                if not area.any():
                    continue
                case = _comparison(frame, truth, forecast, np.where(area, weights, 0.0), normal)
                self._measure(name, Cell(who, frame.lead, levels, region, ()), case, frame.units)
                for group, samples in _groups_in(region, groups):
                    if area[samples].any():
                        units = frame.units and [frame.units[sample] for sample in samples]
                        cell = Cell(who, frame.lead, levels, EVERYWHERE, group)
                        self._measure(name, cell, _some(case, samples), units)

    def _measure(self, name: str, cell: Cell, case: Comparison, units: Sequence[Unit] | None) -> None:
        with_pages = {}
        for number, metric in enumerate(self._metrics):
            if (sums := metric.sums(case)) is None:
                continue
            if not isinstance(sums, Mapping):
                hint = 'return them by name: {"total": ..., "weight": ...}'
                raise ConfigError(f"the sums of {metric.name} are no dict", hint=hint, field="metrics")
            self.sums.put(name, number, cell, sums, metric)
            if units and Ledger.takes(metric, _without_records(metric, sums)):
                with_pages[number] = metric
        for unit, samples in _places_by_label(units or ()).items():
            part = _some(case, samples)
            if not part.weights.values.any():
                continue
            self.sums.ledger.add(Page(name, POINTS, cell), unit, _points(part))
            for number, metric in with_pages.items():
                if (sums := metric.sums(part)) is not None:
                    self.sums.ledger.add(Page(name, number, cell), unit, _without_records(metric, sums))

    def _levels(self, truth: xr.DataArray) -> Iterator[tuple[Labels, dict[str, int]]]:
        found = axes.level_axes(truth.to_dataset(name="__truth__"))
        dims = [str(dim) for dim in truth.dims if dim in found]
        self.sums.level_attrs |= {dim: truth[dim].attrs for dim in dims}
        for place in itertools.product(*(range(truth.sizes[dim]) for dim in dims)):
            chosen = dict(zip(dims, place, strict=True))
            yield tuple((dim, _plain(truth[dim].values[i])) for dim, i in chosen.items()), chosen

    def _check_regions(self, truth: Arrays) -> None:
        for name, region in self._regions.items():
            areas = [area for array in truth.values() if (area := inside(array, region)) is not None]
            if not any(area.any() for area in areas):
                coords = {
                    str(n): c for array in truth.values() for n, c in array.coords.items() if c.dtype.kind in "iuf"
                }
                spans = ", ".join(f"{n} from {float(c.min()):g} to {float(c.max()):g}" for n, c in coords.items())
                hint = f"the data has {spans or 'no numeric coordinates'}"
                raise ConfigError(f"no point lies in the region '{name}'", hint=hint, field=f"regions.{name}")
        self._regions_checked = True


Group = tuple[Labels, NDArray[np.intp]]
"""Its labels, and its samples."""


def _groups(by: Grouping, truth: xr.DataArray, frame: Frame) -> list[Group]:
    names = names_in([by])
    columns = [frame.columns[name] if name in frame.columns else _labels(truth, name) for name in names]
    labels = [
        tuple((name.rpartition(".")[2], _plain(column[sample])) for name, column in zip(names, columns, strict=True))
        for sample in range(len(truth))
    ]
    return list(_places_by_label(labels).items())


def _places_by_label(labels: Iterable[Any]) -> dict[Any, NDArray[np.intp]]:
    """Where each label occurs, in the order in which they first do."""
    found: dict[Any, list[int]] = {}
    for place, label in enumerate(labels):
        found.setdefault(label, []).append(place)
    return {label: np.array(places) for label, places in found.items()}


def _labels(truth: xr.DataArray, name: str) -> Any:
    whole, _, part = name.partition(".")
    return truth[name].values if name in truth.coords else part_of(truth[whole].values, part, truth[whole].attrs)


def _groups_in(region: str, groupings: Sequence[tuple[Grouping, list[Group]]]) -> Iterator[Group]:
    """Only a grouping that is crossed with the regions is scored in each. The region is then its first label."""
    for by, groups in groupings:
        if not isinstance(by, str) and REGION in by:
            yield from ((((REGION, region), *labels), samples) for labels, samples in groups)
        elif region == EVERYWHERE:
            yield from groups


def _without_records(metric: Metric, sums: Mapping[str, Any]) -> Mapping[str, Any]:
    return {name: own for name, own in sums.items() if name not in metric.records}


def _points(case: Comparison) -> dict[str, float]:
    return {"weight": case.weights.values.sum(), "squares": (case.weights.values * case.truth.values**2).sum()}


def _shortened(groups: Collection[Labels]) -> dict[Labels, Labels]:
    """Labels that are paths lose the folder that they share, so that a score has one key on every machine."""
    paths = [pair for group in groups for pair in group if re.match(r"/|\w+://", str(pair[1]))]
    found: dict[tuple[str, Any], tuple[str, Any]] = {}
    for by in dict(paths):
        parts = [path.split("/") for own, path in paths if own == by]
        alike = [len(set(names)) == 1 for names in zip(*parts, strict=False)]
        shared = [*alike[:-1], False].index(False)
        found |= {(by, "/".join(own)): (by, "/".join(own[shared:])) for own in parts}
    return {group: tuple(found.get(pair, pair) for pair in group) for group in groups}


def is_classified(forecast: xr.DataArray, truth: xr.DataArray) -> bool:
    return CLASS in _second_axes(forecast, truth) or quantities.CLASS_VALUES in truth.attrs


def _second_axes(forecast: xr.DataArray, truth: xr.DataArray) -> list[str]:
    return [dim for dim in (MEMBER, CLASS) if dim in forecast.dims and dim not in truth.dims]


def _plain(label: Any) -> Any:
    if isinstance(label, np.floating):
        return float(str(label))  # 0.1 in float32 stays 0.1
    if isinstance(label, np.datetime64 | np.timedelta64):
        return label
    return label.item() if isinstance(label, np.generic) else label


def _comparison(
    frame: Frame, truth: xr.DataArray, forecast: xr.DataArray, weights: NDArray[Any], normal: xr.DataArray | None
) -> Comparison:
    counts, everywhere = weights > 0, bool(weights.all())
    if quantities.kind_of(truth.attrs) == "direction":  # 359 degrees miss 1 degree by 2
        beside = truth.values if forecast.ndim == truth.ndim else truth.values[:, None]
        forecast = forecast.copy(deep=False, data=quantities.nearest_turn(forecast.values, beside, truth.attrs))

    def zeroed(array: xr.DataArray) -> xr.DataArray:
        mask = counts if array.ndim == counts.ndim else counts[:, None]
        return array if everywhere else array.copy(deep=False, data=np.where(mask, array.values, 0.0))

    forecast, second = zeroed(forecast), _second_axes(forecast, truth)
    values = forecast.values
    if second:
        values = values.mean(axis=1) if second == [MEMBER] else values.argmax(axis=1).astype(np.float64)
    return Comparison(
        truth.copy(deep=False, data=values),
        zeroed(truth),
        truth.copy(deep=False, data=weights),
        frame.ids,
        members=forecast if second == [MEMBER] else None,
        probabilities=forecast if second == [CLASS] else None,
        climatology=None if normal is None else zeroed(normal),
        batch=frame.batch,
    )


def _some(case: Comparison, samples: NDArray[np.intp]) -> Comparison:
    if len(samples) == len(case.ids):
        return case
    is_run = samples[-1] - samples[0] + 1 == len(samples)
    taken = slice(int(samples[0]), int(samples[-1]) + 1) if is_run else samples  # which is quicker, and copies nothing
    arrays = {name: None if a is None else a[taken] for name, a in vars(case).items() if name != "batch"}
    return Comparison(**arrays, batch={name: part[taken] for name, part in case.batch.items()})  # type: ignore[arg-type]
