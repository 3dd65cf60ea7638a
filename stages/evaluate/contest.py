"""The arithmetic of a scorecard.

A *contender* is a model or a baseline. It has a *run* for each seed or fold, and its score is the mean of theirs. All
are scored on the units where all of them have the very same points, and are resampled with the same counts. One that
shares too few of those with the reference keeps its own points, and is compared with nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline import ConfigError, Metric
from stages.evaluate.bootstrap import Bootstrap, Confidence, Floats, longest_memory
from stages.evaluate.ledger import POINTS, Cell, Labels, Ledger, Page
from stages.evaluate.tally import MODEL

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
    entry: Entry
    who: str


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
    difference: float = math.nan
    """From the reference, whose own value this is less."""
    difference_interval: tuple[float, float] = (math.nan, math.nan)
    p: float = math.nan
    verdict: str = ""
    """`better`, `worse` or `differs` where the difference is significant."""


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
        """By variable."""

    def rows(self) -> Iterator[Row]:
        for variable in self.variables:
            present = {n: runs for n, runs in self.contenders.items() if all(self._places(r, variable) for r in runs)}
            each = [self._places(run, variable) for runs in present.values() for run in runs]
            places = list(dict.fromkeys(place for own in each for place in own))
            places.sort(key=lambda place: (place[1], place[0] is not None and place[0]))
            shared = [place for place in places if all(place in own for own in each)]
            if shared:
                yield from self._rows(variable, present, shared, None)
            for place in places if len(places) > 1 else ():
                there = {
                    n: runs for n, runs in present.items() if all(place in self._places(r, variable) for r in runs)
                }
                yield from self._rows(variable, there, [place], place)

    def _add_baseline(self, who: str) -> None:
        """Runs that found the same are one: seeds share their baselines, and folds do not."""
        kinds: list[tuple[list[Run], list[str]]] = []
        for model in self._models:
            runs: list[Run] = []
            for run in (Run(own.entry, who) for own in self.contenders[model]):
                has_it = any(page.cell.who == who for page in run.entry.ledger.rows)
                if has_it and not any(_are_alike(run, other) for other in runs):
                    runs.append(run)
            same = [k for k in kinds if len(k[0]) == len(runs) and all(map(_are_alike, k[0], runs))]
            if same:
                same[0][1].append(model)
                for run, twin in zip(same[0][0], runs, strict=True):
                    self._twins.setdefault(run, []).append(twin)
            elif runs:
                kinds.append((runs, [model]))
        for runs, models in kinds:
            name = who if len(kinds) == 1 else f"{who} of {models[0]}"
            self.contenders[name] = runs
            if who == self.against:
                self._references |= {self.against: self._references.get(self.against, name)} | dict.fromkeys(
                    models, name
                )

    def _places(self, run: Run, variable: str) -> dict[Place, Cell]:
        return self._cells.get((run.entry, run.who, variable), {})

    def _reference(self, contender: str) -> str:
        return self._references.get(contender, self._references.get(self.against, self.against))

    def _rows(
        self, variable: str, contenders: dict[str, list[Run]], places: Sequence[Place], place: Place | None
    ) -> Iterator[Row]:
        if not contenders:
            return
        points = {name: self._points(runs, variable, places) for name, runs in contenders.items()}
        standard = points.get(self._reference(self.against), next(iter(points.values())))
        same = {name: (own[:, 0] > 0) & np.isclose(own, standard, _ROUNDING, 0).all(1) for name, own in points.items()}
        largest = {
            name: max(np.count_nonzero(own[:, 0]), np.count_nonzero(standard[:, 0])) for name, own in points.items()
        }
        paired = [name for name in contenders if same[name].sum() >= _LEAST_SHARED * largest[name]]
        common = np.logical_and.reduce([same[name] for name in paired])
        if not common.any():
            paired = []
        found, bootstraps = {}, {}
        for name, runs in contenders.items():
            kept = common if name in paired else points[name][:, 0] > 0
            units = [unit for unit, keep in zip(self._units, kept, strict=True) if keep]
            bootstraps[name] = bootstrap = self._bootstrap(variable, len(units))
            counts = np.vstack([np.ones(len(units)), bootstrap.counts])  # the first resample is the sample itself
            found[name] = [self._scores(run, variable, places, units, counts) for run in runs]
        for score in dict.fromkeys(score for runs in found.values() for score in runs[0]):
            having = {name: runs for name, runs in found.items() if all(score in run for run in runs)}
            values = {name: np.stack([run[score][0] for run in runs]) for name, runs in having.items()}
            for name, own in values.items():
                mean, bootstrap = _mean(own), bootstraps[name]
                if math.isnan(mean[0]):
                    continue
                count = int(np.isfinite(own[:, 0]).sum())
                spread = float(np.nanstd(own[:, 0], ddof=1)) if count > 1 else math.nan
                facts = (name, name in self._models, count, bootstrap.units, name in paired, float(mean[0]))
                compared: tuple[Any, ...] = ()
                if (other := self._reference(name)) != name and other in values and {name, other} <= set(paired):
                    compared = self._compare(mean, _mean(values[other]), having[name][0][score][1], bootstrap)
                yield Row(variable, score, place, *facts, bootstrap.interval(mean[0], mean[1:]), spread, *compared)

    def _compare(self, ours: Floats, theirs: Floats, ideal: float | None, bootstrap: Bootstrap) -> tuple[Any, ...]:
        # What is only rounding would be the same in every resample, and so seem significant.
        difference = np.where(np.isclose(ours, theirs, 1e-6, 0), 0, ours - theirs)
        p, verdict = bootstrap.p_value(difference[0], difference[1:]), ""
        if p < 1 - self.confidence.level:
            is_nearer = ideal is not None and abs(ours[0] - ideal) < abs(theirs[0] - ideal)
            verdict = "differs" if ideal is None else "better" if is_nearer else "worse"
        return float(difference[0]), bootstrap.interval(difference[0], difference[1:]), p, verdict

    def _points(self, runs: Sequence[Run], variable: str, places: Sequence[Place]) -> Floats:
        """For each unit, what tells which points the runs that have it were scored on."""
        each = []
        for run in runs:
            cells = self._places(run, variable)
            each.append(sum(run.entry.ledger.matrix(Page(variable, POINTS, cells[at]), self._units) for at in places))
        stacked = np.array(each)
        return np.asarray(stacked.sum(axis=0) / (stacked[..., :1] > 0).sum(axis=0).clip(min=1))

    def _scores(
        self, run: Run, variable: str, places: Sequence[Place], units: Sequence[Any], counts: Floats
    ) -> dict[str, tuple[Floats, float | None]]:
        """By name, for each resample; with the value that a perfect forecast has, if that is known."""
        cells, found, done = self._places(run, variable), {}, list[Metric]()
        for entry in [own.entry for own in (run, *self._twins.get(run, ()))]:
            if entry is not run.entry and not set(units) <= set(entry.ledger.units):
                continue
            for number, metric in enumerate(entry.metrics):
                pages = [Page(variable, number, cells[place]) for place in places]
                if metric not in done and all(page in entry.ledger.rows for page in pages):
                    done.append(metric)
                    for name, values in entry.ledger.scores(metric, pages, units, counts).items():
                        found[name] = values, None if name == "spread" else metric.ideal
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


def _mean(runs: Floats) -> Floats:
    """Over the runs that have a score. A resample may hold none of a small fold's units."""
    known = np.isfinite(runs)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.where(known, runs, 0).sum(axis=0) / known.sum(axis=0))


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
