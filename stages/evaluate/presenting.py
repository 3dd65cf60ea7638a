"""A scorecard as flat figures, a CSV file, tables for the terminal, and pictures for the report."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pipeline import JobContext, Outcome, pictures
from stages.evaluate.contest import Contest, Row
from stages.evaluate.results import text_of

_MARKS = {"better": " \N{BLACK UP-POINTING TRIANGLE}", "worse": " \N{BLACK DOWN-POINTING TRIANGLE}", "differs": " *"}
_OTHER_POINTS = "\N{DAGGER}"
_TERMINAL_LEADS, _TERMINAL_ROWS, _MOST_CHARTS, _MOST_FLAT_ROWS = 8, 60, 24, 5000
_SECTION = "Scorecard"


def present(contest: Contest, failed: Sequence[str], context: JobContext) -> Outcome:
    rows = list(contest.rows())
    overall, in_detail = [row for row in rows if row.place is None], [row for row in rows if row.place]
    context.write("scorecard.csv", _csv(rows))
    notes = _notes(contest, rows, failed)
    tables = [_overall(overall, contest, notes), *([_by_place(in_detail, contest, None)] if in_detail else [])]
    pictures.save(context, [*tables, *list(_charts(in_detail, contest))[:_MOST_CHARTS]])
    tables[1:] = [_by_place(in_detail, contest, _TERMINAL_LEADS)] if in_detail else []
    shown = [
        {"title": own.title, "columns": list(own.columns), "rows": own.rows[:_TERMINAL_ROWS], "note": own.caption}
        for own in tables
    ]
    for table, whole in zip(shown, tables, strict=True):
        if more := len(whole.rows[_TERMINAL_ROWS:]):
            table["note"] = f"{table['note']} {more:,} more rows are in scorecard.csv."
    flat = {key: value for row in [*overall, *in_detail][:_MOST_FLAT_ROWS] for key, value in _figures(row)}
    return Outcome(
        flat, {"against": contest.against, "tables": shown, **({"left_out": list(failed)} if failed else {})}
    )


def _figures(row: Row) -> Iterator[tuple[str, float]]:
    lead, levels = row.place or (None, ())
    where = [*([] if lead is None else [("lead", lead)]), *levels]
    key = "/".join([row.contender, row.variable, *(f"{dim}={text_of(label)}" for dim, label in where), row.score])
    for suffix, value in _numbers(row).items():
        if not math.isnan(value):
            yield key if suffix == "value" else f"{key}_{suffix}", value


def _numbers(row: Row) -> dict[str, float]:
    numbers = {"value": row.value, "low": row.interval[0], "high": row.interval[1], "spread": row.spread}
    low, high = row.difference_interval
    return numbers | {"difference": row.difference, "difference_low": low, "difference_high": high, "p": row.p}


def _csv(rows: Sequence[Row]) -> bytes:
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    head = ["variable", "level", "lead", "score", "forecaster", "runs", "units", "same_points"]
    writer.writerow([*head, *(_numbers(rows[0]) if rows else ()), "verdict"])
    for row in rows:
        lead, numbers = row.place and row.place[0], ("" if math.isnan(own) else own for own in _numbers(row).values())
        place = [_levels(row), "" if lead is None else text_of(lead)]
        facts = [row.score, row.contender, row.runs, row.units, row.same_points]
        writer.writerow([row.variable, *place, *facts, *numbers, row.verdict])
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
        difference = "" if math.isnan(row.difference) else f"{row.difference:+.3g}{_MARKS.get(row.verdict, '')}"
        p = "" if math.isnan(row.p) else "< 0.001" if row.p < 0.001 else f"{row.p:.3f}"
        who, value = row.contender + ("" if row.same_points else f" {_OTHER_POINTS}"), f"{row.value:.5g}"
        compared = [difference, _span(*row.difference_interval, 3), p]
        cells.append([f"{row.variable} {row.score}", who, value, _span(*row.interval, 4), spread, *compared])
    columns = ["score", "by", "value", "interval", "runs", "difference", "interval", "p"]
    title = f"Against {contest.against}"
    return pictures.Table(title=title, section=_SECTION, columns=columns, rows=cells, caption=notes)


def _by_place(rows: Sequence[Row], contest: Contest, most_leads: int | None) -> pictures.Table:
    leads = sorted({row.place[0] for row in rows if row.place}, key=lambda lead: lead is not None and lead)
    if most_leads and len(leads) > most_leads:
        leads = [leads[i] for i in np.linspace(0, len(leads) - 1, most_leads).round().astype(int)]
    lines: dict[tuple[str, str], dict[Any, str]] = {}
    for row in rows:
        assert row.place
        reference = row.value - row.difference
        share = f" ({row.difference / abs(reference):+.1%})" if reference and not math.isnan(reference) else ""
        text = f"{row.value:.4g}{share}{_MARKS.get(row.verdict, '')}" + ("" if row.same_points else _OTHER_POINTS)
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
        if row.is_model and row.place and row.place[0] is not None and not math.isnan(row.difference):
            title = " ".join(filter(None, [row.score, "of", row.variable, _levels(row)]))
            curves.setdefault(title, {}).setdefault(row.contender, []).append(row)
    for title, by_model in curves.items():
        lines, unit = [], "steps"
        for name, own in by_model.items():
            leads = np.array([row.place[0] for row in own if row.place])
            if leads.dtype.kind == "m":
                leads, unit = leads / np.timedelta64(1, "h"), "h"
            low, high = np.transpose([row.difference_interval for row in own])
            lines.append(pictures.Line(name=name, x=leads, y=np.array([r.difference for r in own]), low=low, high=high))
        if any(len(line.x) > 1 for line in lines):
            y = f"difference from {contest.against}"
            yield pictures.Lines(
                title=title, section="Differences by lead", lines=lines, x=f"lead ({unit})", y=y, reference=0
            )


def _levels(row: Row) -> str:
    return " ".join(f"{dim}={text_of(label)}" for dim, label in (row.place[1] if row.place else ()))


def _span(low: float, high: float, digits: int) -> str:
    return "" if math.isnan(low) else f"{low:.{digits}g} to {high:.{digits}g}"
