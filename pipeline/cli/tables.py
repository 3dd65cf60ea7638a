"""Tables on the terminal, and those with which `plan` and `run` end."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Collection, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pipeline.cli.terminal import exact_output, printable
from pipeline.execution.result import Result
from pipeline.graph.stage import unswept
from pipeline.report.scores import MODEL, PointSets, Score, scores_of, space_warning, tables_of
from pipeline.units import format_bytes, format_number, format_seconds, plural

_STYLES = {"ran": "green", "run": "yellow", "cached": "cyan", "fused": "dim", "failed": "red", "current": "green"}
_MOST_FIGURES = 6
_MOST_LEADS = 8
_CAUSE_WIDTH = 70


def print_plan(results: Mapping[str, Result]) -> None:
    rows = []
    for name, result in results.items():
        if not result.is_listed:
            continue
        work = result.details.get("estimated_bytes", {}) if result.status == "run" else {}
        amounts = ", ".join(f"{verb} {format_bytes(size)}" for verb, size in work.items() if size)
        why = f"to fit: {result.reason}" if result.reason and result.status == "fused" else result.reason or ""
        rows.append([name, result.status, _partitions(result, "to compute"), amounts, why])
    print_table(["stage", "plan", "partitions", "about", "why"], rows)
    for name, result in results.items():
        for kind, sources in result.details.get("sources", {}).items():
            print(f"{name}: {kind}: {', '.join(url.rpartition('/')[2] for url in sources)}")
    _print_advice(results)
    count = sum(result.status == "run" for result in results.values())
    print(f"{plural(count, 'stage')} to run." if count else "Nothing to run.")


def print_run(results: Mapping[str, Result], seconds: float) -> None:
    rows = []
    for name, result in results.items():
        if not result.is_listed:
            continue
        time = "" if result.seconds is None else format_seconds(result.seconds)
        size = format_bytes(result.stored_bytes) if result.stored_bytes else ""
        rows.append([name, result.status, time, size, _summary(result)])
    print_table(["stage", "status", "time", "size", ""], rows, right={"time", "size"})
    _print_advice(results)
    scored = [result for result in results.values() if scores_of(result)]
    _print_scores(scored)
    if not any("[" in result.name for result in scored):
        _print_variants([result for result in results.values() if "[" in result.name and result.metrics])
    for result in results.values():
        print_tables(result)
    ending = f"Finished in {format_seconds(seconds)}"
    if failures := sum(result.status == "failed" for result in results.values()):
        ending += f", but {plural(failures, 'stage')} failed"
    places = {name: result.details.get("written") or result.to_json().get("url") for name, result in results.items()}
    last_place = next((f" '{name}' is in {place}" for name, place in reversed(places.items()) if place), "")
    print(f"{ending}.{last_place}")


def print_tables(result: Result) -> None:
    for table in tables_of(result):
        print(f"{result.name}: {table.title}")
        print_table(table.columns, table.rows, right=set(table.columns[2:]))
        if table.note:
            print(f"{table.note}\n")


def _print_advice(results: Mapping[str, Result]) -> None:
    for name, result in results.items():
        if "stored_because" in result.details:
            print(f"'{name}' needs a store, because {result.details['stored_because']}.")
        if size := result.details.get("fit_bytes"):
            print(f"'{name}' is fitted on {format_bytes(size)} of values, which it reads once.")
        if epoch := result.details.get("epoch_reads"):
            when = "once, since the data fit in the buffer" if epoch["once"] else "each epoch"
            amount = f"{format_bytes(epoch['bytes'])} in {plural(epoch['requests'], 'request')}"
            print(f"'{name}' reads about {amount}, {when}.")
        if "advice" in result.details:
            print(f"advice on '{name}': {result.details['advice']}")


def _print_variants(results: Sequence[Result]) -> None:
    """A sweep that ends without scores is compared by the metrics of its last stage."""
    stages = [unswept(result.name) for result in results]
    last = [result for result, stage in zip(results, stages, strict=True) if stage == stages[-1]]
    columns = list(dict.fromkeys(name for result in last for name in result.metrics))[: 2 * _MOST_FIGURES]
    rows = [[r.name, *(format_number(r.metrics[name]) if name in r.metrics else "" for name in columns)] for r in last]
    print_table(["variant", *columns], rows if len(rows) > 1 else [], right=set(columns))


def _partitions(result: Result, verb: str) -> str:
    counts = result.partitions
    return f"{counts['computed']:,} {verb}, {counts['reused']:,} reused" if counts else ""


def _summary(result: Result) -> str:
    if result.status == "skipped":
        return "it needs a stage that failed"
    if result.status == "failed":  # the whole message follows the table
        cause = result.details["error"].partition(f"stage '{result.name}': ")[2].partition("\n")[0]
        return textwrap.shorten(cause, _CAUSE_WIDTH, placeholder=" ...")
    if tables_of(result):
        return ""
    if scores_of(result):
        return plural(int(result.metrics.get("samples", 0)), "sample")
    figures = [f"{name} {format_number(value)}" for name, value in result.metrics.items()]
    if len(figures) > _MOST_FIGURES:
        figures[_MOST_FIGURES:] = ["..."]
    shown, details = ", ".join(figures), result.details
    if isinstance(counts := details.get("samples"), dict) and counts.get("reused") and result.status == "ran":
        shown += f" ({counts['computed']:,} computed, {counts['reused']:,} reused)"
    parts = [
        result.partitions and f"partitions: {_partitions(result, 'computed')}",
        "kept" in details and f"kept from {details['kept']['from']}",
        shown,
        "written" in details and f"wrote {details['written']}",
    ]
    return "; ".join(part for part in parts if part)


def _print_scores(results: Sequence[Result]) -> None:
    """One table for all of them, so that a sweep's variants stand side by side."""
    entries = [(result, row) for result in results for row in scores_of(result)]
    columns = list(dict.fromkeys(name for _, row in entries for name in row.figures))
    leads = list(dict.fromkeys(lead for _, row in entries for lead in row.by_lead))
    count = min(len(leads), _MOST_LEADS)  # evenly spread, with the last among them
    leads = [leads[i * (len(leads) - 1) // max(count - 1, 1)] for i in range(count)]
    overall: dict[tuple[str, str], list[str]] = {}
    by_lead, sets = [], PointSets([row for _, row in entries])
    for result, row in sorted(entries, key=lambda entry: (entry[1].variable, entry[1].by != MODEL)):
        who = (_who(result, row, entries) if len(results) > 1 else row.by) + sets.mark(row)
        cells = [row.shown.get(name, "") + row.reach(name) for name in columns]
        overall.setdefault((row.title, who), [row.title, who, *cells])
        if row.by_lead:
            figures = (format_number(row.by_lead[lead]) if lead in row.by_lead else "" for lead in leads)
            by_lead.append((f"{row.variable} {next(iter(row.figures))}", who, *figures))
    # The variants of a sweep share their baselines.
    print_table(["variable", "by", *columns], list(overall.values()), right=set(columns))
    if any(row.intervals for _, row in entries):
        print("± is half the width of a confidence interval.")
    print_table(["by lead", "", *leads], list(dict.fromkeys(by_lead)), right=set(leads))
    if sets.note:
        print(f"{sets.note}\n")
    for result in results:
        if warning := space_warning(result):
            print(f"'{result.name}' is in {warning}")


def _who(result: Result, row: Score, entries: Sequence[tuple[Result, Score]]) -> str:
    """Among several stages, a model is named by its stage; so is a baseline, where another found other figures."""
    if row.by == MODEL:
        return result.name
    peers = [other for _, other in entries if (other.variable, other.by) == (row.variable, row.by)]
    return f"{result.name}: {row.by}" if any(other.shown != row.shown for other in peers) else row.by


def print_table(headers: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[str] = ()) -> None:
    """Columns whose header is in `right` are set flush right. One that is empty throughout is left out."""
    if not rows:
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    shown = [i for i in range(len(headers)) if any(row[i] for row in rows)]
    for i in shown:
        table.add_column(
            Text(printable(headers[i])), justify="right" if headers[i] in right else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(row[i]), style=_STYLES.get(row[i], "") if i == 1 else "") for i in shown))
    console = Console(file=exact_output(), width=None if sys.stdout.isatty() else 200)
    console.print()
    console.print(table)
    console.print()
