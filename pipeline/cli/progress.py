"""Progress on standard error: bars on a terminal, plain lines elsewhere."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping

from pipeline.cli.terminal import printable, tell
from pipeline.events import (
    EpochFinished,
    Event,
    Listener,
    Progress,
    StageFinished,
    StageStarted,
    Table,
    Tabulated,
    TrainingStarted,
)

_LINE_SECONDS = 10.0


@contextlib.contextmanager
def progress_display() -> Iterator[Listener]:
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield _Lines()
        return
    bars = _Bars()
    with bars.display:
        yield bars


def _figures(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in figures.items())


def _how_far(event: Progress) -> str:
    return f"{event.done:,}/{event.total:,} {event.unit}  {_figures(event.figures)}".rstrip()


def _columns(table: Table) -> str:
    """Text is set to the left, and numbers to the right."""
    columns = []
    for title, values in table.items():
        cells = [title, *(f"{value:.4g}" if isinstance(value, float) else str(value) for value in values)]
        align = str.ljust if any(isinstance(value, str) for value in values) else str.rjust
        width = max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    return "\n".join("  " + "  ".join(row) for row in zip(*columns, strict=True))


def _line(event: Event) -> str | None:
    match event:
        case StageStarted():
            return f"{event.stage}: started ({event.reason})"
        case TrainingStarted(resumed_from=int(step)):
            return f"{event.stage}: resuming from step {step:,} of {event.steps:,}"
        case Tabulated():
            return f"{event.stage}:\n{_columns(event.table)}"
        case EpochFinished():
            return f"{event.stage}: epoch {event.epoch}: {_figures(event.figures)}"
        case StageFinished(result=result) if result.seconds is not None:
            return f"{event.stage}: {'fitted' if result.status == 'fused' else 'done'} in {result.seconds:.1f} s"
        case StageFinished(result=result) if result.is_listed:
            return f"{event.stage}: {result.status}"
    return None


class _Lines:
    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, event: Event) -> None:
        line = _line(event)
        if isinstance(event, Progress) and time.monotonic() - self._last > _LINE_SECONDS:
            line = f"{event.stage}: {_how_far(event)}"
        if line:
            self._last = time.monotonic()
            tell(line)


class _Bars:
    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self.display = progress.Progress(
            progress.TextColumn("{task.description}", style="bold", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[note]}", markup=False),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
        )
        self._bars: dict[str, progress.TaskID] = {}
        self._units: dict[str, str] = {}

    def __call__(self, event: Event) -> None:
        stage = event.stage
        if isinstance(event, StageStarted | Progress) and stage not in self._bars:
            self._bars[stage] = self.display.add_task(
                printable(stage), total=None, note=printable(getattr(event, "reason", ""))
            )
        if isinstance(event, Progress):
            if self._units.get(stage) != event.unit:
                self._units[stage] = event.unit
                self.display.reset(self._bars[stage], total=event.total)
            note = printable(_how_far(event))
            self.display.update(self._bars[stage], completed=event.done, total=event.total, note=note)
        elif not isinstance(event, StageStarted) and (line := _line(event)):
            self.display.console.print(printable(line), markup=False, highlight=False)
        if isinstance(event, StageFinished) and stage in self._bars:
            self.display.remove_task(self._bars.pop(stage))
