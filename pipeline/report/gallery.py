"""Pictures as figures under their headings, for as long as the page has room."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.report import charts, pictures, rasters
from pipeline.report.markup import Content, Markup, note, number, table, tag
from pipeline.report.pictures import Picture
from pipeline.units import plural

_MOST_COLUMNS = 40


class Gallery:
    """Draws pictures until they have taken `room` bytes."""

    def __init__(self, room: int) -> None:
        self.room = room

    def draw(self, found: Sequence[Picture]) -> Content:
        sections: dict[str, list[Markup]] = {}
        drawn = 0
        for picture in found:
            if self.room <= 0:
                break
            sections.setdefault(picture.section, []).append(markup := figure(picture))
            self.room -= len(markup.source)
            drawn += 1
        # Those without a heading come first, or they would seem to belong to another's.
        ordered = sorted(sections.items(), key=lambda section: bool(section[0]))
        left = len(found) - drawn
        return (
            [(heading and tag("h3", heading), tag("div", parts, class_="figures")) for heading, parts in ordered],
            note(f"{plural(left, 'more picture')} left out, to keep the page small." if left else ""),
        )


def figure(picture: Picture) -> Markup:
    wide = False
    match picture:
        case pictures.Lines():
            body = charts.lines(picture)
        case pictures.Bars():
            body = charts.bars(picture)
        case pictures.Scatter():
            body = charts.scatter(picture)
        case pictures.Panels():
            body, wide = rasters.panels(picture), any(len(row) > 1 for row in picture.rows)
        case pictures.Matrix():
            body, wide = rasters.matrix(picture), len(picture.columns) > 10
        case pictures.Table():
            body, wide = _table(picture), len(picture.columns) > 3
    title = tag("figcaption", picture.title)
    return tag("figure", title, body, note(picture.caption), class_="wide" if wide else None)


def _table(picture: pictures.Table) -> Content:
    columns = picture.columns[:_MOST_COLUMNS]
    rows = [[cell if isinstance(cell, str) else number(cell) for cell in row[:_MOST_COLUMNS]] for row in picture.rows]
    numeric = [i for i in range(len(columns)) if not any(isinstance(row[i], str) and row[i] for row in rows)]
    cut = {"row": picture.omitted, "column": len(picture.columns) - len(columns)}
    notes = [note(f"{plural(count, 'more ' + noun)} left out.") for noun, count in cut.items() if count]
    return table(columns, rows, numeric), notes
