"""Each metric's sums for each unit of the bootstrap, from which its score for any resample follows."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pipeline import Metric, Storage, serial
from stages.evaluate.bootstrap import Floats

EVERYWHERE = "all"
FILE = "units.npz"
_MOST_VALUES = 1024
Labels = tuple[tuple[str, Any], ...]
Unit = int | str


class Cell(NamedTuple):
    """What a set of sums is about."""

    who: str
    lead: Any
    levels: Labels
    region: str
    group: Labels
    """No pair for all samples, else each label that they are grouped by, with its value."""

    @property
    def is_whole(self) -> bool:
        """Whether it is about all samples and the whole grid."""
        return self.region == EVERYWHERE and not self.group


class Page(NamedTuple):
    variable: str
    metric: int
    """Its number; or `POINTS`."""
    cell: Cell


POINTS = -1
"""The page that tells which points were scored: their weight, and the weighted sum of their truth's square."""


@dataclass
class Ledger:
    """A page has a row of numbers for each unit. Only sums that are merged by adding, and are few, have one."""

    in_sequence: bool = False
    """Whether the units are successive times, and not independent of each other."""
    forms: dict[Page, Mapping[str, Any]] = field(default_factory=dict)
    """Some sums of each page, to show their names and shapes."""
    rows: dict[Page, dict[Unit, Floats]] = field(default_factory=dict)

    @staticmethod
    def takes(metric: Metric, sums: Mapping[str, Any]) -> bool:
        """Whether such sums can have a page."""
        arrays = [np.asarray(part) for part in sums.values()]
        are_numbers = all(array.dtype.kind in "biuf" for array in arrays)
        return type(metric).merge is Metric.merge and are_numbers and sum(a.size for a in arrays) <= _MOST_VALUES

    def add(self, page: Page, unit: Unit, sums: Mapping[str, Any]) -> None:
        form = self.forms.setdefault(page, sums)
        self._add(page, unit, np.concatenate([np.ravel(sums[name]) for name in form], dtype=np.float64))

    def absorb(self, other: Ledger, renamed: Mapping[Labels, Labels]) -> None:
        """Add another rank's ledger, some of whose groups are `renamed`."""
        self.in_sequence = other.in_sequence
        for theirs, rows in other.rows.items():
            page = theirs._replace(cell=theirs.cell._replace(group=renamed.get(theirs.cell.group, theirs.cell.group)))
            self.forms.setdefault(page, other.forms[theirs])
            for unit, row in rows.items():
                self._add(page, unit, row)

    @property
    def units(self) -> list[Unit]:
        return sorted({unit for page, rows in self.rows.items() if page.metric == POINTS for unit in rows})

    def matrix(self, page: Page, units: Sequence[Unit]) -> Floats:
        """`(unit, value)`, with zeros for a unit that has nothing there."""
        rows = self.rows[page]
        blank = np.zeros_like(next(iter(rows.values())))
        return np.stack([rows.get(unit, blank) for unit in units])

    def scores(self, metric: Metric, pages: Sequence[Page], units: Sequence[Unit], counts: Floats) -> dict[str, Floats]:
        """The metric's single numbers, pooled over some pages, for each row of `counts` of the units."""
        matrices = [self.matrix(page, units) for page in pages]
        if not metric.averaged:
            matrices = [np.sum(matrices, axis=0)]
        each = [self._scores(metric, pages[0], counts @ matrix) for matrix in matrices]
        unknown = np.full(len(counts), np.nan)
        return {name: np.mean([scores.get(name, unknown) for scores in each], axis=0) for name in each[0]}

    def series(self, variable: str, who: str, metrics: Sequence[Metric]) -> Iterator[Floats]:
        """A forecaster's scores unit by unit, over all leads and levels together."""
        units = self.units
        for number, metric in enumerate(metrics):
            pages = [page for page in self.rows if (page.variable, page.metric) == (variable, number)]
            pages = [page for page in pages if page.cell.who == who and page.cell.is_whole]
            if pages:
                totals = np.sum([self.matrix(page, units) for page in pages], axis=0)
                yield from self._scores(metric, pages[0], totals).values()

    def dumps(self) -> bytes:
        units, pages = self.units, list(self.rows)
        described = [[page.variable, page.metric, _plain(page.cell), self.forms[page]] for page in pages]
        head = serial.dumps({"in_sequence": self.in_sequence, "units": units, "pages": described})
        file, matrices = io.BytesIO(), [self.matrix(page, units) for page in pages]
        np.savez_compressed(file, *matrices, head=np.frombuffer(head, np.uint8))
        return file.getvalue()

    @classmethod
    def read(cls, storage: Storage, folder: str) -> Ledger:
        stored = np.load(io.BytesIO(storage.read(f"{folder}/{FILE}")), allow_pickle=False)
        head = serial.loads(stored["head"].tobytes())
        ledger = cls(head["in_sequence"])
        for number, (variable, metric, cell, form) in enumerate(head["pages"]):
            page = Page(variable, metric, _cell(*cell))
            ledger.forms[page] = form
            ledger.rows[page] = dict(zip(head["units"], stored[f"arr_{number}"], strict=True))
        return ledger

    def _add(self, page: Page, unit: Unit, row: Floats) -> None:
        rows = self.rows.setdefault(page, {})
        rows[unit] = rows[unit] + row if unit in rows else row

    def _scores(self, metric: Metric, page: Page, totals: Floats) -> dict[str, Floats]:
        found: dict[str, Floats] = {}
        with np.errstate(all="ignore"):
            for number, sums in enumerate(self._unpacked(page, totals)):
                if not totals[number].any():
                    continue
                for name, value in named_scores(metric, sums).items():
                    if not np.ndim(value):
                        found.setdefault(name, np.full(len(totals), np.nan))[number] = value
                if not found:  # it gives only arrays
                    break
        return found

    def _unpacked(self, page: Page, totals: Floats) -> Iterator[dict[str, Any]]:
        form, columns, start = self.forms[page], {}, 0
        for name, like in form.items():
            columns[name] = totals[:, start : start + np.size(like)].reshape(-1, *np.shape(like))
            start += np.size(like)
        labelled = {name: like for name, like in form.items() if isinstance(like, xr.DataArray)}
        for parts in zip(*columns.values(), strict=True):
            sums = dict(zip(columns, parts, strict=True))
            yield sums | {name: like.copy(data=sums[name]) for name, like in labelled.items()}


def named_scores(metric: Metric, sums: Mapping[str, Any]) -> dict[str, Any]:
    """What a metric makes of some sums. A single score has the metric's name."""
    found = metric.score(sums)
    return {str(name): value for name, value in found.items()} if isinstance(found, Mapping) else {metric.name: found}


def _plain(cell: Cell) -> list[Any]:
    """Leads may be durations, which JSON has as nanoseconds."""
    is_duration = isinstance(cell.lead, np.timedelta64)
    lead = int(cell.lead.astype("m8[ns]").astype(np.int64)) if is_duration else cell.lead
    return [cell.who, lead, is_duration, cell.levels, cell.region, [(by, str(label)) for by, label in cell.group]]


def _cell(who: str, lead: Any, is_duration: bool, levels: Any, region: str, group: Any) -> Cell:
    lead = np.timedelta64(lead, "ns") if is_duration else lead
    return Cell(who, lead, tuple(map(tuple, levels)), region, tuple(map(tuple, group)))
