"""The arithmetic of a scorecard.

A *contender* is a model or a baseline. It has a *run* for each seed or fold, and its score is the mean of theirs. All
are scored on the units where all of them have the very same points, and are resampled with the same counts. One that
shares too few of those with the reference keeps its own points, and is compared with nothing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline import ConfigError, Metric
from stages.evaluate.bootstrap import Bootstrap, Confidence, Floats, longest_memory
from stages.evaluate.ledger import POINTS, Cell, Labels, Ledger, Page
from stages.evaluate.tally import MODEL
from stages.metrics import mean_of_known

Place = tuple[Any, Labels]
"""A lead and some levels."""
_ROUNDING = 1e-4  # truths that have passed through different normalisations differ by less
_LEAST_SHARED = 0.5


@dataclass(frozen=True, eq=False)
class Entry:
    """One evaluation."""

    model: str
    ledger: Ledger
    metrics: Sequence[Metric]


@dataclass(frozen=True, eq=False)
class Run:
    """One forecaster of one evaluation."""

    entry: Entry
    who: str


@dataclass(frozen=True)
class Difference:
    """A contender's score less the reference's. By default there is none."""

    value: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    p: float = math.nan
    verdict: str = ""
    """`better`, `worse` or `differs` where it is significant."""


class Resampled(NamedTuple):
    """One score of one run."""

    values: Floats
    """For the sample itself, and then for each resample."""
    ideal: float | None
    """What a perfect forecast scores, if that is known."""


@dataclass(frozen=True)
class Row:
    variable: str
    score: str
    place: Place | None
    """None for all leads and levels together."""
    contender: str
    is_model: bool
    runs: int
    units: int
    same_points: bool
    value: float
    interval: tuple[float, float]
    spread: float
    """The standard deviation over the runs."""
    difference: Difference


class Contest:
    def __init__(self, entries: Sequence[Entry], against: str, region: str, confidence: Confidence) -> None:
        self.against, self.confidence = against, confidence
        self._cells: dict[tuple[Entry, str, str], dict[Place, Cell]] = {}
        for entry in entries:
            for variable, metric, cell in entry.ledger.rows:
                if (metric, cell.region, cell.group) == (POINTS, region, ()):
                    self._cells.setdefault((entry, cell.who, variable), {})[cell.lead, cell.levels] = cell
        units = {unit for entry in entries for unit in entry.ledger.units}
        self._units = sorted(units, key=lambda unit: (isinstance(unit, str), unit))
        self.in_sequence = all(entry.ledger.in_sequence for entry in entries)
        self.contenders: dict[str, list[Run]] = {}
        for entry in entries:
            self.contenders.setdefault(entry.model, []).append(Run(entry, MODEL))
        self._models = list(self.contenders)
        self._references: dict[str, str] = {}
        """Where a baseline differs from model to model, as `linear` does with the history, each has its own."""
        self._twins: dict[Run, list[Run]] = {}
        """For a run of a baseline, the like ones of other models, which may have further metrics."""
        for who in dict.fromkeys(page.cell.who for e in entries for page in e.ledger.rows if page.cell.who != MODEL):
            self._add_baseline(who)
        if len(self.contenders) < 2 and len(entries) < 2:
            hint = "give it more evaluations, or give those `baselines`"
            raise ConfigError("there is nothing to compare the model with", hint=hint, field="of")
        self.variables = list(dict.fromkeys(page.variable for entry in entries for page in entry.ledger.rows))
        self.blocks: dict[str, Bootstrap] = {}
        """For each variable, the bootstrap that it was first given."""

    def rows(self) -> Iterator[Row]:
        for variable in self.variables:
            present = {
                name: runs for name, runs in self.contenders.items() if all(self._places(run, variable) for run in runs)
            }
            of_runs = [self._places(run, variable) for runs in present.values() for run in runs]
            places = list(dict.fromkeys(place for own in of_runs for place in own))
            places.sort(key=lambda place: (place[1], lead_order(place[0])))
            if shared := [place for place in places if all(place in own for own in of_runs)]:
                yield from self._rows(variable, present, shared, None)
            if len(places) == 1:
                continue
            for place in places:
                there = {
                    name: runs
                    for name, runs in present.items()
                    if all(place in self._places(run, variable) for run in runs)
                }
                if there:
                    yield from self._rows(variable, there, [place], place)

    def _add_baseline(self, who: str) -> None:
        """Runs that found the same are one: seeds share their baselines, and folds do not."""
        kinds: list[tuple[list[Run], list[str]]] = []
        for model in self._models:
            if not (runs := self._distinct_runs(model, who)):
                continue
            for known, models in kinds:
                if len(known) == len(runs) and all(map(_are_alike, known, runs)):
                    models.append(model)
                    for run, twin in zip(known, runs, strict=True):
                        self._twins.setdefault(run, []).append(twin)
                    break
            else:
                kinds.append((runs, [model]))
        for runs, models in kinds:
            name = who if len(kinds) == 1 else f"{who} of {models[0]}"
            self.contenders[name] = runs
            if who == self.against:
                self._references.setdefault(self.against, name)
                self._references |= dict.fromkeys(models, name)

    def _distinct_runs(self, model: str, who: str) -> list[Run]:
        """The runs of a baseline in one model's evaluations."""
        runs: list[Run] = []
        for of_model in self.contenders[model]:
            run = Run(of_model.entry, who)
            has_it = any(page.cell.who == who for page in run.entry.ledger.rows)
            if has_it and not any(_are_alike(run, other) for other in runs):
                runs.append(run)
        return runs

    def _places(self, run: Run, variable: str) -> dict[Place, Cell]:
        return self._cells.get((run.entry, run.who, variable), {})

    def _reference(self, contender: str) -> str:
        return self._references.get(contender, self._references.get(self.against, self.against))

    def _rows(
        self, variable: str, contenders: dict[str, list[Run]], places: Sequence[Place], place: Place | None
    ) -> Iterator[Row]:
        points = {name: self._points(runs, variable, places) for name, runs in contenders.items()}
        paired, common = self._paired(points)
        found, bootstraps = {}, {}
        for name, runs in contenders.items():
            kept = common if name in paired else points[name][:, 0] > 0
            units = list(itertools.compress(self._units, kept))
            bootstraps[name] = self._bootstrap(variable, len(units))
            counts = bootstraps[name].sample_and_counts
            found[name] = [self._scores(run, variable, places, units, counts) for run in runs]
        for score in dict.fromkeys(score for runs in found.values() for score in runs[0]):
            by_run = {
                name: np.stack([run[score].values for run in runs])
                for name, runs in found.items()
                if all(score in run for run in runs)
            }
            # A resample may hold none of a small fold's units.
            means = {name: mean_of_known(values, axis=0) for name, values in by_run.items()}
            for name, mean in means.items():
                if math.isnan(mean[0]):
                    continue
                bootstrap, reference, difference = bootstraps[name], self._reference(name), Difference()
                if reference != name and reference in means and {name, reference} <= paired:
                    difference = self._compare(mean, means[reference], found[name][0][score].ideal, bootstrap)
                scored_runs = int(np.isfinite(by_run[name][:, 0]).sum())
                yield Row(
                    variable=variable,
                    score=score,
                    place=place,
                    contender=name,
                    is_model=name in self._models,
                    runs=scored_runs,
                    units=bootstrap.units,
                    same_points=name in paired,
                    value=float(mean[0]),
                    interval=bootstrap.interval(mean[0], mean[1:]),
                    spread=float(np.nanstd(by_run[name][:, 0], ddof=1)) if scored_runs > 1 else math.nan,
                    difference=difference,
                )

    def _paired(self, points: Mapping[str, Floats]) -> tuple[set[str], NDArray[np.bool_]]:
        """The contenders that can be compared, and for each unit whether all of those have the same points there."""
        standard = points.get(self._reference(self.against), next(iter(points.values())))
        paired, common = set(), np.ones(len(standard), bool)
        for name, own in points.items():
            same = (own[:, 0] > 0) & np.isclose(own, standard, rtol=_ROUNDING, atol=0).all(axis=1)
            scored_units = max(np.count_nonzero(own[:, 0]), np.count_nonzero(standard[:, 0]))
            if same.sum() >= _LEAST_SHARED * scored_units:
                paired.add(name)
                common &= same
        return paired if common.any() else set(), common

    def _compare(self, ours: Floats, theirs: Floats, ideal: float | None, bootstrap: Bootstrap) -> Difference:
        # What is only rounding would be the same in every resample, and so seem significant.
        differences = np.where(np.isclose(ours, theirs, rtol=1e-6, atol=0), 0, ours - theirs)
        p = bootstrap.p_value(differences[0], differences[1:])
        verdict = ""
        if p < 1 - self.confidence.level:
            verdict = _verdict(ours[0], theirs[0], ideal)
        return Difference(float(differences[0]), bootstrap.interval(differences[0], differences[1:]), p, verdict)

    def _points(self, runs: Sequence[Run], variable: str, places: Sequence[Place]) -> Floats:
        """`(unit, 2)`: the pages `POINTS` of some places together, averaged over the runs that have each unit."""
        each = []
        for run in runs:
            cells = self._places(run, variable)
            each.append(sum(run.entry.ledger.matrix(Page(variable, POINTS, cells[at]), self._units) for at in places))
        stacked = np.array(each)
        return np.asarray(stacked.sum(axis=0) / (stacked[..., :1] > 0).sum(axis=0).clip(min=1))

    def _scores(
        self, run: Run, variable: str, places: Sequence[Place], units: Sequence[Any], counts: Floats
    ) -> dict[str, Resampled]:
        cells, found, done = self._places(run, variable), {}, list[Metric]()
        for entry in [own.entry for own in (run, *self._twins.get(run, ()))]:
            if entry is not run.entry and not set(units) <= set(entry.ledger.units):
                continue
            for number, metric in enumerate(entry.metrics):
                pages = [Page(variable, number, cells[place]) for place in places]
                if metric not in done and all(page in entry.ledger.rows for page in pages):
                    done.append(metric)
                    for name, values in entry.ledger.scores(metric, pages, units, counts).items():
                        found[name] = Resampled(values, None if name == "spread" else metric.ideal)
        return found

    def _bootstrap(self, variable: str, units: int) -> Bootstrap:
        """One estimate of the memory serves all of a variable's scores."""
        if variable not in self.blocks:
            runs = [run for runs in self.contenders.values() for run in runs]
            each = (run.entry.ledger.series(variable, run.who, run.entry.metrics) for run in runs)
            memory = longest_memory(series for own in each for series in own) if self.in_sequence else None
            self.blocks[variable] = Bootstrap(units, self.confidence, memory)
        known = self.blocks[variable]
        return known if known.units == units else Bootstrap(units, self.confidence, known.memory)


def lead_order(lead: Any) -> Any:
    """A key by which leads can be sorted, though a variable without any has None."""
    return 0 if lead is None else lead


def _verdict(ours: float, theirs: float, ideal: float | None) -> str:
    if ideal is None:
        return "differs"
    return "better" if abs(ours - ideal) < abs(theirs - ideal) else "worse"


def _are_alike(a: Run, b: Run) -> bool:
    """Whether two runs of a baseline share most units, and have the same sums there for the metrics that both have."""
    first, second = a.entry.ledger, b.entry.ledger
    units = list(set(first.units) & set(second.units))
    if len(units) <= _LEAST_SHARED * max(len(first.units), len(second.units)):
        return False
    numbers = {POINTS: POINTS}
    numbers |= {i: b.entry.metrics.index(own) for i, own in enumerate(a.entry.metrics) if own in b.entry.metrics}
    ours = [page for page in first.rows if page.cell.who == a.who and page.metric in numbers and _is_carded(page)]
    theirs = [page._replace(metric=numbers[page.metric]) for page in ours]
    expected = {p for p in second.rows if p.cell.who == a.who and p.metric in numbers.values() and _is_carded(p)}
    if len(numbers) == 1 or set(theirs) != expected:
        return False
    return all(
        np.allclose(first.matrix(own, units), second.matrix(other, units), 10 * _ROUNDING, 1e-9)
        for own, other in zip(ours, theirs, strict=True)
    )


def _is_carded(page: Page) -> bool:
    """A scorecard leaves out the groups of `by`."""
    return not page.cell.group
