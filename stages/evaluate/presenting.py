"""A scorecard as flat figures, a CSV file, tables for the terminal, and pictures for the report."""

from __future__ import annotations

import csv
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pipeline import ConfigError, JobContext, Outcome, pictures
from stages.evaluate.contest import Contest, Difference, Row, lead_order
from stages.evaluate.drawing import evenly_picked, lead_positions
from stages.evaluate.results import text_of

_MARKS = {"better": " \N{BLACK UP-POINTING TRIANGLE}", "worse": " \N{BLACK DOWN-POINTING TRIANGLE}", "differs": " *"}
_OTHER_POINTS = "\N{DAGGER}"
_TERMINAL_LEADS, _TERMINAL_ROWS, _MOST_CHARTS, _MOST_FLAT_ROWS = 8, 60, 24, 5000
_SECTION = "Scorecard"


def present(contest: Contest, failed: Sequence[str], context: JobContext) -> Outcome:
    rows = list(contest.rows())
    if not rows:
        hint = "add `rmse`, `accuracy` or another score that has an interval to the evaluations' `metrics`"
        raise ConfigError("none of the evaluations' scores can be resampled, so none can be compared", hint=hint)
    context.write("scorecard.csv", _csv(rows))
    overall = [row for row in rows if row.place is None]
    in_detail = [row for row in rows if row.place]
    summary = _overall(overall, contest, _notes(contest, rows, failed))
    in_report, in_terminal = [summary], [summary]
    if in_detail:
        in_report.append(_by_place(in_detail, contest, None))
        in_terminal.append(_by_place(in_detail, contest, _TERMINAL_LEADS))
    pictures.save(context, [*in_report, *itertools.islice(_charts(in_detail, contest), _MOST_CHARTS)])
    flat = {key: value for row in [*overall, *in_detail][:_MOST_FLAT_ROWS] for key, value in _figures(row)}
    details = {"against": contest.against, "tables": [_shortened(table) for table in in_terminal]}
    return Outcome(flat, {**details, "left_out": list(failed)} if failed else details)


def _shortened(table: pictures.Table) -> dict[str, Any]:
    """A table as plain data, for the terminal."""
    note = table.caption
    if more := len(table.rows[_TERMINAL_ROWS:]):
        note = f"{note} {more:,} more rows are in scorecard.csv."
    return {"title": table.title, "columns": list(table.columns), "rows": table.rows[:_TERMINAL_ROWS], "note": note}


def _figures(row: Row) -> Iterator[tuple[str, float]]:
    lead, levels = row.place or (None, ())
    where = [*([] if lead is None else [("lead", lead)]), *levels]
    key = "/".join([row.contender, row.variable, *(f"{dim}={text_of(label)}" for dim, label in where), row.score])
    for suffix, value in _numbers(row).items():
        if not math.isnan(value):
            yield key if suffix == "value" else f"{key}_{suffix}", value


def _numbers(row: Row) -> dict[str, float]:
    return {
        "value": row.value,
        "low": row.interval[0],
        "high": row.interval[1],
        "spread": row.spread,
        "difference": row.difference.value,
        "difference_low": row.difference.interval[0],
        "difference_high": row.difference.interval[1],
        "p": row.difference.p,
    }


def _csv(rows: Sequence[Row]) -> bytes:
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    head = ["variable", "level", "lead", "score", "forecaster", "runs", "units", "same_points"]
    writer.writerow([*head, *_numbers(rows[0]), "verdict"])
    for row in rows:
        lead = row.place[0] if row.place else None
        numbers = ["" if math.isnan(number) else number for number in _numbers(row).values()]
        place = [_levels(row), "" if lead is None else text_of(lead)]
        facts = [row.score, row.contender, row.runs, row.units, row.same_points]
        writer.writerow([row.variable, *place, *facts, *numbers, row.difference.verdict])
    return file.getvalue().encode()


def _notes(contest: Contest, rows: Sequence[Row], failed: Sequence[str]) -> str:
    level, group = contest.confidence.level, contest.confidence.group
    kind = "initial times" if contest.in_sequence else f"groups of '{group}'" if group else "rows"
    drawn = {
        f"{own.units:,} {kind}" + (f" in blocks of {own.block}" if own.block > 1 else "")
        for own in contest.blocks.values()
    }
    notes = [
        f"{100 * level:g}% intervals, from {' or '.join(sorted(drawn))}.",
        f"{_MARKS['better']} better,{_MARKS['worse']} worse than {contest.against}: p < {1 - level:.2g},",
        "with no correction for the number of comparisons.",
    ]
    if any(row.runs > 1 for row in rows):
        notes.append("± is the standard deviation over seeds or folds, which the intervals do not include.")
    if not all(row.same_points for row in rows):
        notes.append(f"{_OTHER_POINTS} Scored on other points, and so not compared.")
    if failed:
        notes.append(f"Failed, and left out: {', '.join(failed)}.")
    return " ".join(note.strip() for note in notes)


def _overall(rows: Sequence[Row], contest: Contest, notes: str) -> pictures.Table:
    cells: list[list[Any]] = []
    for row in rows:
        spread = "" if math.isnan(row.spread) else f"± {row.spread:.2g} ({row.runs})"
        who = row.contender if row.same_points else f"{row.contender} {_OTHER_POINTS}"
        alone = [f"{row.value:.5g}", _span(*row.interval, 4), spread]
        cells.append([f"{row.variable} {row.score}", who, *alone, *_compared(row.difference)])
    columns = ["score", "by", "value", "interval", "runs", "difference", "interval", "p"]
    title = f"Against {contest.against}"
    return pictures.Table(title=title, section=_SECTION, columns=columns, rows=cells, caption=notes)


def _compared(difference: Difference) -> list[str]:
    """The cells of a difference, its interval and its p-value."""
    value = "" if math.isnan(difference.value) else f"{difference.value:+.3g}{_MARKS.get(difference.verdict, '')}"
    p = "< 0.001" if difference.p < 0.001 else f"{difference.p:.3f}"
    return [value, _span(*difference.interval, 3), "" if math.isnan(difference.p) else p]


def _by_place(rows: Sequence[Row], contest: Contest, most_leads: int | None) -> pictures.Table:
    leads = sorted({row.place[0] for row in rows if row.place}, key=lead_order)
    if most_leads and len(leads) > most_leads:
        leads = evenly_picked(leads, most_leads)
    lines: dict[tuple[str, str], dict[Any, str]] = {}
    for row in rows:
        assert row.place
        difference, mark = row.difference.value, _MARKS.get(row.difference.verdict, "")
        reference = row.value - difference
        share = f" ({difference / abs(reference):+.1%})" if reference and not math.isnan(reference) else ""
        text = f"{row.value:.4g}{share}{mark}" + ("" if row.same_points else _OTHER_POINTS)
        title = " ".join(filter(None, [row.variable, _levels(row), row.score]))
        lines.setdefault((title, row.contender), {})[row.place[0]] = text
    order = list(dict.fromkeys(title for title, _ in lines))
    names = sorted(lines, key=lambda name: order.index(name[0]))
    cells: list[list[Any]] = [[*name, *(lines[name].get(lead, "") for lead in leads)] for name in names]
    columns = ["score", "by", *("value" if lead is None else text_of(lead) for lead in leads)]
    title = f"By {'level' if leads == [None] else 'lead'}, with the change from {contest.against}"
    return pictures.Table(title=title, section=_SECTION, columns=columns, rows=cells)


def _charts(rows: Sequence[Row], contest: Contest) -> Iterator[pictures.Picture]:
    curves: dict[str, dict[str, list[Row]]] = {}
    for row in rows:
        if row.is_model and row.place and row.place[0] is not None and not math.isnan(row.difference.value):
            title = " ".join(filter(None, [row.score, "of", row.variable, _levels(row)]))
            curves.setdefault(title, {}).setdefault(row.contender, []).append(row)
    for title, by_model in curves.items():
        # All are converted together, so that the lines share their unit.
        leads = list({row.place[0] for own in by_model.values() for row in own if row.place})
        positions, x = lead_positions(np.array(leads))
        lines = []
        for name, own in by_model.items():
            places = positions[[leads.index(row.place[0]) for row in own if row.place]]
            differences = np.array([row.difference.value for row in own])
            low, high = np.transpose([row.difference.interval for row in own])
            lines.append(pictures.Line(name=name, x=places, y=differences, low=low, high=high))
        if any(len(line.x) > 1 for line in lines):
            y = f"difference from {contest.against}"
            yield pictures.Lines(title=title, section="Differences by lead", lines=lines, x=x, y=y, reference=0)


def _levels(row: Row) -> str:
    return " ".join(f"{dim}={text_of(label)}" for dim, label in (row.place[1] if row.place else ()))


def _span(low: float, high: float, digits: int) -> str:
    return "" if math.isnan(low) else f"{low:.{digits}g} to {high:.{digits}g}"
