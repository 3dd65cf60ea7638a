"""In a notebook: progress while `run` works, and plans and results as tables. pandas escapes all their text."""

from __future__ import annotations

import html
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline import secrets
from pipeline.events import Event, Listener, Progress, StageFinished, StageStarted
from pipeline.units import format_bytes, format_number, format_seconds

_REDRAW_SECONDS = 0.25
_MOST_FIGURES = 40


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Columns that are empty throughout are left out."""
    import pandas as pd

    frame = pd.DataFrame(secrets.mask(list(rows)), dtype=object).fillna("")
    return str(frame.loc[:, (frame != "").any()].to_html(index=False, border=0, justify="left")) if rows else ""


def stages_html(results: Mapping[str, Any]) -> str:
    def row(result: Any) -> dict[str, str]:
        counts = result.partitions
        return {
            "stage": result.name,
            "status": result.status,
            "partitions": f"{counts['computed']:,} computed, {counts['reused']:,} reused" if counts else "",
            "time": "" if result.seconds is None else format_seconds(result.seconds),
            "size": "" if result.stored_bytes is None else format_bytes(result.stored_bytes),
            "why": result.details.get("error") or result.reason or "",
        }

    return table([row(result) for result in results.values() if result.is_listed])


def result_html(result: Any) -> str:
    """The stages of its run; then its own tables, or else its figures."""
    parts = [stages_html(result.stages or {result.name: result})]
    for own in result.details.get("tables", ()):
        columns = [name + " " * number for number, name in enumerate(own["columns"])]  # two may have one name
        parts += [_text(own.get("title", "")), table([dict(zip(columns, row, strict=True)) for row in own["rows"]])]
        parts.append(_text(own.get("note", "")))
    if "tables" not in result.details:
        figures = [{"figure": name, "value": format_number(value)} for name, value in result.metrics.items()]
        parts.append(table(figures[:_MOST_FIGURES]))
        parts.append(_text(f"{len(figures) - _MOST_FIGURES:,} more are in .metrics") if figures[_MOST_FIGURES:] else "")
    return "".join([*parts, _text(result.to_json().get("url", ""))])


def _text(text: str) -> str:
    return f"<p>{html.escape(secrets.mask(text))}</p>" if text else ""


def progress() -> list[Listener]:
    """A listener that draws it, if this is a notebook's kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return [_Progress()] if hasattr(shell, "kernel") else []


class _Progress:
    """One output, which is redrawn. It appears when the first stage starts, so a cached run shows nothing."""

    def __init__(self) -> None:
        self._lines: dict[str, str] = {}
        self._output: Any = None
        self._drawn = 0.0

    def __call__(self, event: Event) -> None:
        if isinstance(event, StageStarted):
            line = f"<progress></progress> {html.escape(event.reason)}"
        elif isinstance(event, Progress):
            figures = "".join(f", {name} {value:.4g}" for name, value in event.figures.items())
            words = html.escape(f"{event.done:,}/{event.total:,} {event.unit}{figures}")
            line = f'<progress value="{event.done}" max="{event.total}"></progress> {words}'
        elif isinstance(event, StageFinished) and event.stage in self._lines:
            seconds = event.result.seconds
            line = event.result.status if seconds is None else f"done in {format_seconds(seconds)}"
        else:
            return
        self._lines[event.stage] = f"<div><b>{html.escape(event.stage)}</b> {line}</div>"
        if not isinstance(event, Progress) or time.monotonic() > self._drawn + _REDRAW_SECONDS:
            self._draw()

    def _draw(self) -> None:
        shown, self._drawn = {"text/html": "".join(self._lines.values())}, time.monotonic()
        if self._output is None:
            self._output = sys.modules["IPython"].display.display(shown, raw=True, display_id=True)
        else:
            self._output.update(shown, raw=True)
