"""The catalog's graph as SVG, in layers: across a wide screen, and down a narrow one."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from statistics import fmean

from pipeline.execution.node import Node
from pipeline.graph.stage import Stage
from pipeline.report.facts import CatalogEntry
from pipeline.report.markup import Content, Markup, shorten, tag
from pipeline.units import format_bytes, format_seconds

_WIDTH, _HEIGHT = 144, 60  # of a box
_GAP, _MARGIN = 26, 8
_LANE = 6  # the room for an arrow that passes between boxes

Place = tuple[str, int]
"""A stage's name and a layer: its own, or one that arrows from it pass through."""


def draw(entries: Sequence[CatalogEntry]) -> Content:
    names = {variant.node: entry.name for entry in entries for variant in entry.variants}
    sources = {
        entry.name: list(dict.fromkeys(names[s] for v in entry.variants for s in _inputs(v.node) if s in names))
        for entry in entries
    }
    depths: dict[str, int] = {}
    for name, inputs in sources.items():
        depths[name] = 1 + max((depths.get(source, -1) for source in inputs), default=-1)
    for name in reversed(sources):  # a stage stands just before its first consumer, so that arrows are short
        depths[name] = min((depths[user] - 1 for user in sources if name in sources[user]), default=depths[name])
    before: dict[Place, list[Place]] = {}
    for name, inputs in sources.items():
        before[name, depths[name]] = [(source, depths[name] - 1) for source in inputs]
        for source in inputs:
            before |= {(source, depth): [(source, depth - 1)] for depth in range(depths[source] + 1, depths[name])}
    boxes = {(entry.name, depths[entry.name]): entry for entry in entries}
    return tag("div", _svg(boxes, before, across=True), _svg(boxes, before, across=False), class_="graph scroll")


def _inputs(node: Node) -> list[Node]:
    """Those that the catalog names, and those that a stage adds by itself, unless other arrows lead there anyway."""
    named = {id(stage) for stage in Stage.inputs(node.stage).values()}
    if all(id(source.stage) in named for source in node.inputs.values()):
        return list(node.inputs.values())
    further = {id(stage) for source in node.inputs.values() for stage in source.stage.upstream()}
    return [source for source in node.inputs.values() if id(source.stage) in named or id(source.stage) not in further]


def _offsets(before: Mapping[Place, list[Place]], sizes: Mapping[Place, float]) -> dict[Place, float]:
    """Where each place's centre lies within its layer: as near to those that feed it as its neighbours allow."""
    offsets: dict[Place, float] = {}
    for _, layer in itertools.groupby(sorted(before, key=lambda place: place[1]), lambda place: place[1]):
        wishes = {place: fmean([offsets.get(source, 0) for source in before[place]] or [0]) for place in layer}
        edge = -float("inf")
        for place in sorted(wishes, key=lambda place: (not before[place], wishes[place])):
            offsets[place] = max(wishes[place], edge + sizes[place] / 2)
            edge = offsets[place] + sizes[place] / 2 + _GAP / 2
        if fed := [place for place in wishes if before[place]]:
            shift = fmean(wishes[place] - offsets[place] for place in fed)
            offsets |= {place: offsets[place] + shift for place in wishes}
    low = min(offsets[place] - sizes[place] / 2 for place in offsets)
    return {place: offset - low + _MARGIN for place, offset in offsets.items()}


def _svg(boxes: Mapping[Place, CatalogEntry], before: Mapping[Place, list[Place]], across: bool) -> Markup:
    length, breadth = (_WIDTH, _HEIGHT) if across else (_HEIGHT, _WIDTH)
    sizes = {place: breadth if place in boxes else _LANE for place in before}
    offsets = _offsets(before, sizes)

    def start(place: Place) -> float:
        return _MARGIN + place[1] * (length + _GAP)

    def point(along: float, aside: float) -> tuple[float, float]:
        return (along, aside) if across else (aside, along)

    def path(command: str, *points: tuple[float, float]) -> str:
        return command + " ".join("{:.0f} {:.0f}".format(*point(*pair)) for pair in points)

    wires, tips = list[str](), list[str]()
    for place, feeders in before.items():
        end, here = start(place), offsets[place]
        for there in (offsets[source] for source in feeders if source in offsets):
            bend = end - _GAP / 2 - 3
            wires += path("M", (end - _GAP, there)), path("C", (bend, there), (bend, here), (end - 6, here))
        if place not in boxes:
            wires.append(path("M", (end - 6, here), (end + length, here)))
        elif feeders:
            tips.append(path("M", (end - 7, here - 4), (end - 1, here), (end - 7, here + 4)) + "Z")
    width, height = point(
        max(map(start, before)) + length + _MARGIN, max(offsets[place] + sizes[place] / 2 for place in before) + _MARGIN
    )
    return tag(
        "svg",
        tag("path", d="".join(wires), class_="wire"),
        tag("path", d="".join(tips), class_="tip"),
        (_box(entry, *point(start(place), offsets[place] - breadth / 2)) for place, entry in boxes.items()),
        viewBox=f"0 0 {width:.0f} {height:.0f}",
        style=f"--width:{width:.0f}px",
        class_="across" if across else "down",
        aria_label="The stages and their inputs",
    )


def _box(entry: CatalogEntry, x: float, y: float) -> Markup:
    size, seconds, count = entry.size, entry.seconds, len(entry.variants)
    cost = [format_bytes(size or 0), *([] if seconds is None else [format_seconds(seconds)])]
    use = shorten(entry.use, 14) + f" \N{MULTIPLICATION SIGN}{count}" if count > 1 else shorten(entry.use, 20)
    shape = {"width": _WIDTH, "height": _HEIGHT, "rx": 8}
    return tag(
        "a",
        tag("title", entry.name),
        tag("rect", x=x + 4, y=y + 4, **shape) if count > 1 else None,
        tag("rect", x=x, y=y, **shape),
        tag("text", shorten(entry.name, 16), x=x + 10, y=y + 19, class_="title"),
        tag("text", use, x=x + 10, y=y + 35),
        tag("text", " · ".join(cost) if entry.state == "done" else entry.state, x=x + 10, y=y + 51, class_="cost"),
        href=f"#{entry.anchor}",
        class_=entry.style,
    )
