"""Pictures as figures under their headings, for as long as the page has room."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pipeline import pictures
from pipeline.pictures import Picture
from pipeline.report import charts, rasters
from pipeline.report.markup import Content, Markup, left_out, note, number, table, tag

_COLUMNS = 3  # of figures, on a wide screen; sections with fewer stand side by side
_NARROW = 42  # characters across one column
_MOST_COLUMNS = 40  # of a table


class Gallery:
    """Draws pictures until they have taken `room` bytes."""

    def __init__(self, room: int) -> None:
        self.room = room

    def draw(self, offered: Sequence[Picture]) -> Content:
        sections: dict[str, list[Markup]] = {}
        columns = Counter[str]()
        for picture in offered:
            if self.room <= 0:
                break
            markup = figure(picture)
            sections.setdefault(picture.section, []).append(markup)
            columns[picture.section] += _COLUMNS if _is_wide(picture) else 1
            self.room -= len(markup.source)
        parts = [
            tag(
                "div",
                tag("h3", heading or "More") if heading or position else None,
                tag("div", figures, class_="figures"),
                class_=f"span{min(columns[heading], _COLUMNS)}",
            )
            for position, (heading, figures) in enumerate(sections.items())
        ]
        remark = left_out(len(offered) - sum(map(len, sections.values())), "picture")
        return tag("div", parts, class_="gallery") if parts else None, remark


def figure(picture: Picture) -> Markup:
    match picture:
        case pictures.Lines():
            body = charts.lines(picture)
        case pictures.Bars():
            body = charts.bars(picture)
        case pictures.Scatter():
            body = charts.scatter(picture)
        case pictures.Panels():
            body = rasters.panels(picture)
        case pictures.Matrix():
            body = rasters.matrix(picture)
        case pictures.Table():
            body = _table(picture)
    title = tag("figcaption", picture.title)
    return tag("figure", title, body, note(picture.caption), class_="wide" if _is_wide(picture) else None)


def _is_wide(picture: Picture) -> bool:
    match picture:
        case pictures.Panels():
            return any(len(row) > 1 for row in picture.rows)
        case pictures.Matrix():
            return len(picture.columns) > 10
        case pictures.Table():
            rows = [picture.columns, *([_cell(cell) for cell in row] for row in picture.rows)]
            return sum(max(map(len, column)) + 3 for column in zip(*rows, strict=True)) > _NARROW
    return False


def _cell(value: str | float | None) -> str:
    return value if isinstance(value, str) else number(value).source


def _table(picture: pictures.Table) -> Content:
    columns = picture.columns[:_MOST_COLUMNS]
    rows = [[cell if isinstance(cell, str) else number(cell) for cell in row[:_MOST_COLUMNS]] for row in picture.rows]
    numeric = [i for i in range(len(columns)) if not any(isinstance(row[i], str) and row[i] for row in rows)]
    hidden = len(picture.columns) - len(columns)
    return table(columns, rows, numeric), left_out(picture.omitted, "row"), left_out(hidden, "column")
