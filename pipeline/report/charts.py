"""Lines, bars and points as SVG. Colours are classes, so that the style sheet can follow the reader's theme."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline import pictures
from pipeline.report import scales
from pipeline.report.markup import MISSING, Content, Markup, left_out, legend, note, number, shorten, tag
from pipeline.report.scales import Scale, Values, drawable
from pipeline.units import plural

COLOURS = 8
_MOST_SERIES = 2 * COLOURS  # the second round of colours is dotted or pale
_BASELINE_STYLES = 4
_WIDTH, _HEIGHT = 360, 240
_LETTER = 6.4  # the width of a tick's character
_MOST_MARKED = 24  # a line with more points has no dots
_MOST_LABELLED = 6  # so few bars lie flat, with their values beside them
_MOST_DRAWN = 4000  # points in one chart


@dataclass(frozen=True)
class _Frame:
    """The plotting area, in the units of the SVG."""

    x: Scale
    y: Scale
    left: float
    bottom: float
    height: float
    right: float = _WIDTH - 14
    top: float = 8

    @classmethod
    def around(cls, chart: Any, x: Scale, y: Scale, height: float = _HEIGHT) -> _Frame:
        left = 12 + 16 * bool(chart.y) + _LETTER * max((len(label) for _, label in y.ticks), default=1)
        return cls(x, y, left, height - (38 if chart.x else 22), height)

    def across(self, values: Any) -> Any:
        return self.left + self.x.share(values) * (self.right - self.left)

    def up(self, values: Any) -> Any:
        return self.bottom - self.y.share(values) * (self.bottom - self.top)

    def level(self, value: float | None, style: str) -> Markup | None:
        """A rule across the whole width."""
        if value is None or not self.y.low <= value <= self.y.high:
            return None
        return tag("path", d=f"M{self.left:.1f} {self.up(value):.1f}H{self.right}", class_=style)

    def svg(self, title: str, x: str, y: str, *marks: Content, upright_grid: bool = False) -> Markup:
        if upright_grid:
            grid = "".join(f"M{self.across(value):.1f} {self.top}V{self.bottom}" for value, _ in self.x.ticks)
        else:
            grid = "".join(f"M{self.left:.1f} {self.up(value):.1f}H{self.right}" for value, _ in self.y.ticks)
        notches = "".join(f"M{self.across(value):.1f} {self.bottom}v4" for value, _ in self.x.ticks)
        middle = (self.top + self.bottom) / 2
        return tag(
            "svg",
            tag("path", d=grid, class_="grid"),
            tag("path", d=f"M{self.left:.1f} {self.bottom}H{self.right}{notches}", class_="axis"),
            (tag("text", label, x=self.across(value), y=self.bottom + 16) for value, label in self._legible()),
            (
                tag("text", label, x=self.left - 6, y=self.up(value) + 3.5, class_="end")
                for value, label in self.y.ticks
            ),
            tag("text", shorten(x, 52), x=(self.left + self.right) / 2, y=self.height - 5, class_="name"),
            tag("text", shorten(y, 36), transform=f"translate(12 {middle:.0f}) rotate(-90)", class_="name"),
            marks,
            viewBox=f"0 0 {_WIDTH} {self.height:.0f}",
            class_="chart",
            role="img",
            aria_label=shorten(title),
        )

    def _legible(self) -> scales.Ticks:
        """As many labels as fit side by side."""
        places = [self.across(value) for value, _ in self.x.ticks]
        gap = min((b - a for a, b in itertools.pairwise(places)), default=_WIDTH)
        widest = max((len(label) for _, label in self.x.ticks), default=0) * _LETTER + 6
        return self.x.ticks[:: math.ceil(widest / max(gap, 1))]


def lines(chart: pictures.Lines) -> Content:
    shown = sorted(chart.lines, key=lambda line: line.baseline)
    del shown[_MOST_SERIES - _BASELINE_STYLES : -_BASELINE_STYLES]  # of too many, the first stay, and the baselines
    known = [drawable(line.x, chart.log_x) & drawable(line.y, chart.log_y) for line in shown]
    if not any(mask.any() for mask in known):
        return _nothing()
    bands = [edge for line in shown for edge in (line.low, line.high) if edge is not None]
    heights = _pooled([*(line.y[mask] for line, mask in zip(shown, known, strict=True)), *bands], chart.reference)
    if not chart.log_y and 0 < np.nanmin(heights) < np.nanmax(heights) / 3:
        heights = np.append(heights, 0)
    places = _pooled(line.x[mask] if chart.log_x else line.x for line, mask in zip(shown, known, strict=True))
    frame = _Frame.around(chart, scales.stepped(places, log=chart.log_x), scales.covering(heights, log=chart.log_y))
    solid = sum(not line.baseline for line in shown)
    styles = [_style(i) if i < solid else f"dashed b{(i - solid) % _BASELINE_STYLES}" for i in range(len(shown))]
    curves = [_curve(frame, *parts, _MOST_DRAWN // len(shown)) for parts in zip(shown, known, styles, strict=True)]
    absent = sum(int((~mask).sum()) for mask in known)
    why = "missing or not positive" if chart.log_x or chart.log_y else "missing"
    rules = frame.level(0, "axis"), frame.level(chart.reference, "reference")
    # Dense lines lie beneath and dashes on top, so that none hides another.
    beneath = sorted(range(len(shown)), key=lambda i: (shown[i].baseline, -len(shown[i].x)))
    return (
        frame.svg(chart.title, chart.x, chart.y, rules, (curves[i] for i in beneath)),
        legend([line.name for line in shown], swatches("stroke", styles)),
        note(f"{plural(absent, 'point')} {why}." if absent else ""),
        left_out(len(chart.lines) - len(shown), "line"),
    )


def _curve(frame: _Frame, line: pictures.Line, known: Any, style: str, most: int) -> Markup:
    kept = pictures.extremes(np.where(known, line.y, np.nan), most) if len(known) > most else np.arange(len(known))
    x, y, known = line.x[kept], line.y[kept], known[kept]
    marks = []
    if line.low is not None and line.high is not None:
        low, high = line.low[kept], line.high[kept]
        for run in _runs(known & drawable(low, frame.y.log) & drawable(high, frame.y.log)):
            outline = _path(frame, np.r_[x[run], x[run][::-1]], np.r_[low[run], high[run][::-1]])
            marks.append(tag("path", d=f"{outline}Z", class_="band"))
    runs = list(_runs(known))
    marks.append(tag("path", tag("title", line.name), d="".join(_path(frame, x[run], y[run]) for run in runs)))
    is_short = len(x) <= _MOST_MARKED
    dotted = [run for run in runs if is_short or len(run) == 1]  # a lone point has no line to show it
    for i in itertools.chain(*dotted):
        tip = tag("title", line.name, ": ", number(y[i]), " at ", number(x[i])) if is_short else None
        marks.append(tag("circle", tip, cx=frame.across(x[i]), cy=frame.up(y[i]), r=2 if line.baseline else 2.5))
    return tag("g", marks, class_=f"curve {style}{' fine' if len(x) > 100 else ''}")


def bars(chart: pictures.Bars) -> Content:
    series = dict(itertools.islice(chart.series.items(), _MOST_SERIES))
    if not any(drawable(values).any() for values in series.values()):
        return _nothing()
    size = scales.covering(_pooled([*series.values(), np.zeros(1)], chart.reference))
    count = len(chart.labels)
    longest = max(map(len, chart.labels))
    few = count * len(series) <= _MOST_LABELLED
    upright = longest <= 3 or (not few and (longest * _LETTER + 6) * count < _WIDTH - 70)
    if upright:
        frame = _Frame.around(chart, Scale(-0.5, count - 0.5, list(enumerate(chart.labels))), size)
    else:
        prefix = f"{chart.x} " if chart.x and count <= 5 else ""  # a low chart has no room for it at the side
        names = Scale(count - 0.5, -0.5, [(i, _tail(prefix + label, 22)) for i, label in enumerate(chart.labels)])
        chart = chart.model_copy(update={"x": chart.y, "y": "" if prefix else chart.x})
        frame = _Frame.around(chart, size, names, 46 + count * (9 + (17 if few else 8) * len(series)))
        frame = replace(frame, right=frame.right - 48 * few)
    marks: list[Content] = []
    for position, (name, values) in enumerate(series.items()):
        starts = np.arange(count) + 0.8 * (position / len(series) - 0.5)
        lengths = np.where(drawable(values), values, np.nan)
        parts = [
            _bar(frame, upright, start, 0.76 / len(series), length, f"{name}, {label}: ")
            for start, length, label in zip(starts, lengths, chart.labels, strict=True)
        ]
        marks.append(tag("g", parts, class_=f"bars {_style(position)}"))
        if few and not upright:
            for i in np.flatnonzero(drawable(values)):
                x, y = frame.across(max(values[i], 0)), frame.up(starts[i] + 0.38 / len(series))
                marks.append(tag("text", number(values[i]), x=x + 5, y=y + 3.5, class_="start"))
    for value, style in ((0, "axis"), (chart.reference, "reference")):
        if upright:
            marks.append(frame.level(value, style))
        elif value is not None:
            marks.append(tag("path", d=f"M{frame.across(value):.1f} {frame.top}V{frame.bottom}", class_=style))
    return (
        frame.svg(chart.title, chart.x, chart.y, marks, upright_grid=not upright),
        legend(list(series), swatches("fill", map(_style, range(len(series))))) if len(series) > 1 else None,
        left_out(chart.omitted, "label"),
        left_out(len(chart.series) - len(series), "set"),
    )


def _bar(frame: _Frame, upright: bool, start: float, width: float, value: float, tip: str) -> Markup:
    ends = np.array([start, start + width]), np.array([0, 0 if math.isnan(value) else value])
    xs, ys = frame.across(ends[not upright]), frame.up(ends[upright])
    title = tag("title", tip, number(value))
    if math.isnan(value):
        return tag("text", MISSING, title, x=xs.mean() + (0 if upright else 8), y=ys.mean() + (-3 if upright else 3))
    return tag("rect", title, x=xs.min(), y=ys.min(), width=np.ptp(xs), height=np.ptp(ys))


def scatter(chart: pictures.Scatter) -> Content:
    sets = chart.points[:_MOST_SERIES]
    known = [np.flatnonzero(drawable(part.x) & drawable(part.y)) for part in sets]
    if not any(map(len, known)):
        return _nothing()
    known = [kept[:: math.ceil(len(kept) * len(sets) / _MOST_DRAWN) or 1] for kept in known]
    xs, ys = (_pooled(getattr(part, axis)[kept] for part, kept in zip(sets, known, strict=True)) for axis in "xy")
    if chart.parity:
        both = scales.covering(np.r_[xs, ys])
        room = _Frame.around(chart, both, both)
        frame = _Frame.around(chart, both, both, room.right - room.left + room.top + room.height - room.bottom)
        rule = tag("path", d=f"M{frame.left:.1f} {frame.bottom:.1f}L{frame.right} {frame.top}", class_="reference")
    else:
        frame, rule = _Frame.around(chart, scales.covering(xs), scales.covering(ys)), None
    # A path is no darker where it covers itself. Several show the density, and keep one set from hiding the others.
    layers = [
        tag("path", d=_dots(frame, part.x[some], part.y[some]), class_=_style(position))
        for layer in range(8)
        for position, (part, kept) in enumerate(zip(sets, known, strict=True))
        if len(some := kept[layer::8])
    ]
    total = sum(part.total for part in chart.points)
    cloud = tag("g", layers, class_="cloud" if len(xs) > 300 else "cloud sparse")
    return (
        frame.svg(chart.title, chart.x, chart.y, cloud, rule),
        legend([part.name for part in sets], swatches("dot", map(_style, range(len(sets))))),
        note(f"{len(xs):,} of {total:,} points are shown." if len(xs) < total else ""),
    )


def _pooled(parts: Iterable[Values], also: float | None = None) -> Values:
    return np.concatenate([*parts, [] if also is None else [also]])


def _runs(known: Any) -> Iterator[Any]:
    """The positions in each unbroken stretch of known values."""
    positions = np.flatnonzero(known)
    return filter(len, np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1))


def _path(frame: _Frame, x: Values, y: Values) -> str:
    return "M" + " ".join(f"{a:.1f} {b:.1f}" for a, b in zip(frame.across(x), frame.up(y), strict=True))


def _dots(frame: _Frame, x: Values, y: Values) -> str:
    return "".join(f"M{a:.1f} {b:.1f}h0" for a, b in zip(frame.across(x), frame.up(y), strict=True))


def _style(position: int) -> str:
    return f"c{position % COLOURS}" + (" again" if position >= COLOURS else "")


def _tail(label: str, most: int) -> str:
    """Long labels, such as paths, differ at their ends."""
    label = shorten(label)
    return label if len(label) <= most else "…" + label[1 - most :]


def swatches(shape: str, styles: Iterable[str]) -> Iterator[Markup]:
    """For a legend. `shape` is `stroke`, `fill` or `dot`."""
    return (tag("i", class_=f"{shape} {style}") for style in styles)


def _nothing() -> Markup:
    return tag("p", "No value to draw.", class_="nothing")
