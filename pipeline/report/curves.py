"""Charts that the report makes itself: loss curves from a log, and a sweep's curves laid over each other."""

from __future__ import annotations

import io
import json
from array import array
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.pictures import Line, Lines, Picture

_SECTION = "Training"
_KINDS = {"train": "training", "val": "validation", "batch": "training batches", "val_batch": "validation batches"}
_LOG_RANGE = 10  # a figure that spans this factor gets a logarithmic axis


def from_log(log: bytes, *, apart: bool) -> list[Picture]:
    """A chart for each figure of a `metrics.jsonl`. Training and validation share one, unless they are `apart`."""
    columns: dict[str, tuple[array[float], array[float]]] = {}
    for position, text in enumerate(filter(bytes.strip, io.BytesIO(log))):
        if not isinstance(line := json.loads(text), dict):
            raise ValueError(f"line {position + 1} is not an object")
        step = line["step"] if isinstance(line.get("step"), int | float) else position
        for name, value in line.items():
            if name not in ("step", "epoch") and isinstance(value, int | float | None):
                steps, values = columns.setdefault(name, (array("d"), array("d")))
                steps.append(step)
                values.append(np.nan if value is None else value)
    by_figure: dict[str, dict[str, Line]] = {}
    for name, (steps, values) in columns.items():
        kind, _, figure = name.partition("/")
        kind, figure = (kind, figure) if kind in _KINDS else ("", name)
        by_figure.setdefault(figure, {})[kind] = Line(name=_KINDS.get(kind, ""), x=steps, y=values)
    charts: list[Picture] = []
    for figure in sorted(by_figure, key=lambda figure: (figure == "lr", figure != "loss")):
        kinds, label = by_figure[figure], "learning rate" if figure == "lr" else figure
        if "batch" in kinds and "train" in kinds and len(kinds["batch"].x) <= len(kinds["train"].x):
            del kinds["batch"]  # logged no more often than the epochs end, it says nothing new
        lines = [kinds[kind] for kind in (*_KINDS, "") if kind in kinds]
        for group in [[line] for line in lines] if apart else [lines]:
            title = f"{label}: {group[0].name}" if apart and group[0].name else label
            log_y = _spans_decades(group) and (figure != "lr" or _falls_evenly(group[0]))
            charts.append(Lines(title=title, section=_SECTION, lines=group, x="step", y=label, log_y=log_y))
    return charts


def _spans_decades(lines: Sequence[Line]) -> bool:
    values = np.concatenate([line.y[np.isfinite(line.y)] for line in lines])
    return bool(values.size and 0 < values.min() * _LOG_RANGE < values.max())


def _falls_evenly(line: Line) -> bool:
    """Whether a curve suits a logarithmic axis. Exponential decay does; a cosine's last steps would fill it."""
    return bool(np.nanmedian(line.y) < np.nanmax(line.y) / 3)


def overlay(by_variant: Mapping[str, Sequence[Picture]]) -> tuple[list[Picture], dict[str, list[Picture]]]:
    """Merge the variants' line charts where they are alike. Returns those, and each variant's other pictures."""
    alike: dict[tuple[str, ...], list[tuple[str, Lines]]] = {}
    others: dict[str, list[Picture]] = {}
    for label, drawn in by_variant.items():
        for picture in drawn:
            if isinstance(picture, Lines):
                alike.setdefault((picture.section, picture.title, picture.x, picture.y), []).append((label, picture))
            else:
                others.setdefault(label, []).append(picture)
    return [_merged(charts) for charts in alike.values()], others


def _merged(charts: Sequence[tuple[str, Lines]]) -> Lines:
    lines: list[Line] = []
    baselines: dict[str, list[tuple[str, Line]]] = {}
    for label, chart in charts:
        solid = [line for line in chart.lines if not line.baseline]
        lines += [line.model_copy(update={"name": f"{label}: {line.name}" if solid[1:] else label}) for line in solid]
        for line in filter(lambda line: line.baseline, chart.lines):
            distinct = baselines.setdefault(line.name, [])
            if not any(_same(line, other) for _, other in distinct):
                distinct.append((label, line))
    for name, distinct in baselines.items():  # a baseline differs where the sweep changes the data
        lines += [
            line.model_copy(update={"name": f"{label}: {name}" if distinct[1:] else name}) for label, line in distinct
        ]
    signed = any((line.y <= 0).any() for _, chart in charts if not chart.log_y for line in chart.lines)
    return charts[0][1].model_copy(update={"lines": lines, "log_y": any(c.log_y for _, c in charts) and not signed})


def _same(a: Line, b: Line) -> bool:
    return np.array_equal(a.x, b.x) and np.allclose(a.y, b.y, rtol=1e-6, atol=0, equal_nan=True)
