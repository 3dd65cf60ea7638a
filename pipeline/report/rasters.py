"""Fields, images and matrices. Pixels are a PNG; ticks and colour bars are HTML, whose text keeps its size."""

from __future__ import annotations

import base64
import itertools
import struct
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline import pictures
from pipeline.report import scales
from pipeline.report.markup import Content, Markup, left_out, legend, note, number, shorten, tag
from pipeline.report.scales import Scale, Ticks, Values, drawable

# Viridis (van der Walt and Smith, CC0), and blue to red through white.
_PALETTES = {
    "sequential": "440154 472d7b 3b528b 2c728e 21918c 28ae80 5ec962 addc30 fde725",
    "diverging": "123f7d 3277b8 7fb5d9 cbe1ee f7f7f5 f9d3bd ec9572 c9483c 7f1024",
    "grey": "000000 ffffff",
}
_LEVELS = 255  # odd, so that zero has a colour of its own; one more index means missing
_TALLEST = 280  # pixels
_MOST_CELLS = 24  # along a matrix that still has room for its numbers
_MOST_VALUES = 2_000_000  # in one picture; each takes a byte at most
_LEAST_COST = 10_000  # of a panel, however small


def panels(picture: pictures.Panels) -> Content:
    rows = []
    room = _MOST_VALUES
    left = 0
    for row, title in itertools.zip_longest(picture.rows, picture.row_titles):
        costs = list(itertools.accumulate(max(panel.values.size, _LEAST_COST) for panel in row))
        if shown := [panel for panel, cost in zip(row, costs, strict=True) if cost <= room]:
            rows.append([title and tag("h5", title), tag("div", _row(shown, picture), class_="row")])
        room -= max(costs, default=0)
        left += len(row) - len(shown)
    gaps = any(not drawable(panel.values).all() for row in picture.rows for panel in row)
    swatches = [tag("i", class_="fill", style=f"--c:#{colour}") for colour in picture.legend.values()]
    remarks = note("Hatched: missing." if gaps else ""), left_out(left, "panel")
    return rows, legend(list(picture.legend), swatches), remarks


def _row(row: Sequence[pictures.Panel], picture: pictures.Panels) -> list[Markup]:
    """Neighbours that share a scale stand above one colour bar."""

    def key(panel: pictures.Panel) -> tuple[str, str, int]:
        return panel.label, panel.colours, panel.values.ndim

    groups = []
    for (label, colours, axes), neighbours in itertools.groupby(row, key):
        members = list(neighbours)
        scale = _scale([panel.values for panel in row if key(panel) == key(members[0])], colours)
        barred = axes == 2 and bool(label or colours != "grey")
        widest = round(_TALLEST * _aspect(members[0])) + 40 if barred or members[0].x is not None else 0
        sizes = f"--n:{len(members)};--most:{widest or min(max(members[0].values.shape[1], 104), 300)}px"
        drawn = tag("div", (_panel(panel, scale, picture) for panel in members), class_="panels")
        bar = _colour_bar(scale, colours, label) if barred else None
        groups.append(tag("div", drawn, bar, class_="shared" if widest else "shared thumbs", style=sizes))
    return groups


def _scale(arrays: Sequence[Values], colours: str) -> Scale:
    values = np.concatenate([array.ravel() for array in arrays])
    return scales.covering(np.r_[values, -values] if colours == "diverging" else values, count=4, margin=0)


def _panel(panel: pictures.Panel, scale: Scale, picture: pictures.Panels) -> Markup:
    values, (x, y) = panel.values, _coordinates(panel)
    if x is not None and (np.diff(x) < 0).all():
        values, x = values[:, ::-1], x[::-1]
    if y is not None and (np.diff(y) < 0).all():
        values, y = values[::-1], y[::-1]
    png = _png(values if y is None else values[::-1], scale, panel.colours)
    source = "data:image/png;base64," + base64.b64encode(png).decode()
    image = tag(
        "img", src=source, alt=shorten(panel.title or picture.title), style=f"aspect-ratio:{_aspect(panel):.3f}"
    )
    across, up = _coordinate_ticks(x, 5), _coordinate_ticks(y, 4 if _aspect(panel) < 2.5 else 3)
    gutter = max((len(label) for _, label in up), default=0)
    return tag(
        "div",
        tag("h6", panel.title),
        tag("span", shorten(picture.y, 40), class_="y") if picture.y else None,
        tag("div", image, _marks(across, "left"), _marks(up, "bottom"), class_="plot ticked" if across else "plot"),
        tag("span", picture.x, class_="x") if picture.x else None,
        class_="panel",
        style=f"--gutter:{gutter + 1 if gutter else 0}ch",
    )


def _coordinates(panel: pictures.Panel) -> list[Values | None]:
    return [axis if axis is not None and drawable(axis).all() else None for axis in (panel.x, panel.y)]


def _aspect(panel: pictures.Panel) -> float:
    """Width over height: true to the coordinates where those are alike in extent, or else to the cells."""
    (rows, columns), (x, y) = panel.values.shape[:2], _coordinates(panel)
    if x is not None and y is not None and rows > 1 and columns > 1:
        width, height = (float(np.median(np.abs(np.diff(axis)))) * len(axis) for axis in (x, y))
        if 0 < height / 3 < width < height * 3:
            return width / height
    return min(max(columns / rows, 0.5), 3.0)


def _coordinate_ticks(coordinate: Values | None, count: int) -> Ticks:
    """Labels by their share of the way along. Cells are drawn equally wide, so uneven coordinates get uneven ticks."""
    if coordinate is None:
        return []
    centres = (np.arange(len(coordinate)) + 0.5) / len(coordinate)
    if len(coordinate) > 1 and (np.diff(coordinate) > np.finfo(float).tiny).all():
        ticks = scales.round_ticks(coordinate[0], coordinate[-1], count)
        marks = [(float(np.interp(value, coordinate, centres)), label) for value, label in ticks]
    else:  # such as longitudes that wrap
        cells = np.unique(np.linspace(0, len(coordinate) - 1, count).round().astype(int))
        marks = [(float(centres[cell]), f"{coordinate[cell]:.4g}") for cell in cells]
    return _apart(marks)


def _apart(marks: Ticks) -> Ticks:
    kept = marks[:1]
    for share, label in marks[1:]:
        if share - kept[-1][0] > max(0.11, 0.035 * len(label)):
            kept.append((share, label))
    return kept


def _marks(ticks: Ticks, side: str) -> list[Markup]:
    return [tag("span", label, class_=side, style=f"{side}:{share:.1%}") for share, label in ticks]


def _colour_bar(scale: Scale, colours: str, label: str) -> Markup:
    stops = ",".join(f"#{colour}" for colour in _PALETTES[colours].split())
    ticks = [(float(scale.share(value)), text) for value, text in scale.ticks]
    if len(_apart(ticks)) < len(ticks):
        ticks = ticks[len(ticks) // 2 % 2 :: 2]  # the middle one stays, which on a diverging scale is zero
    ramp = tag("div", _marks(ticks, "left"), style=f"background:linear-gradient(90deg,{stops})")
    return tag("div", ramp, label, class_="colours")


def _png(values: Values, scale: Scale, colours: str) -> bytes:
    """An image whose missing pixels are transparent."""
    known, values = drawable(values), values.astype(np.float64)
    if values.ndim == 3:
        channels = np.dstack([np.where(known, values, 0).clip(0, 1), known.all(axis=2)])
        return _encode((channels * 255).round().astype(np.uint8), 6, {})
    anchors = np.array([list(bytes.fromhex(colour)) for colour in _PALETTES[colours].split()])
    places = np.linspace(0, len(anchors) - 1, _LEVELS)
    palette = np.stack([np.interp(places, np.arange(len(anchors)), channel) for channel in anchors.T], axis=1)
    levels = np.where(known, (scale.share(values).clip(0, 1) * (_LEVELS - 1)).round(), _LEVELS).astype(np.uint8)
    chunks = {b"PLTE": palette.round().astype(np.uint8).tobytes() + bytes(3), b"tRNS": b"\xff" * _LEVELS + b"\0"}
    return _encode(levels, 3, chunks)


def _encode(pixels: NDArray[np.uint8], colour_type: int, chunks: dict[bytes, bytes]) -> bytes:
    lines = pixels.reshape(len(pixels), -1)
    # Filter 2 stores each line's difference from the one above, which is small in a smooth field.
    filtered = np.insert(np.diff(lines, axis=0, prepend=np.uint8(0)), 0, 2, axis=1)
    header = struct.pack(">2I5B", pixels.shape[1], len(pixels), 8, colour_type, 0, 0, 0)
    parts = {b"IHDR": header, **chunks, b"IDAT": zlib.compress(filtered.tobytes(), 9), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in parts.items()
    )


def matrix(picture: pictures.Matrix) -> Content:
    values = np.where(drawable(picture.values), picture.values, np.nan)
    cut = left_out(picture.omitted, "label")
    if values.size and max(values.shape) > _MOST_CELLS:
        colours = "diverging" if (values < 0).any() else "sequential"
        field = pictures.Panel(values=values, label=picture.label, colours=colours)
        order = ", ".join(picture.rows) + ("" if picture.rows == picture.columns else "; " + ", ".join(picture.columns))
        drawn = panels(pictures.Panels(title=picture.title, x=picture.x, y=picture.y, rows=[[field]]))
        return drawn, note(f"From the top left: {order}."), cut
    largest = float(np.nanmax(np.abs(values), initial=0)) or 1.0

    def cell(value: float) -> Markup:
        shade = 0 if np.isnan(value) else (abs(value) / largest) ** 0.5  # the root keeps rare confusions visible
        text = number(int(value) if value.is_integer() and abs(value) < 1e15 else float(f"{value:.3g}"))
        applies = {"below": value < 0, "deep": shade > 0.62, "zero": not shade}
        kinds = " ".join(kind for kind in applies if applies[kind])
        return tag("td", text, class_=kinds or None, style=f"--shade:{shade:.2f}")

    turned = "turned" if sum(map(len, picture.columns)) > 36 else None
    head = [
        tag("tr", tag("td"), tag("th", picture.x, colspan=len(picture.columns), class_="name")),
        tag(
            "tr",
            tag("th", picture.y, class_="name"),
            (tag("th", tag("span", n), class_=turned) for n in picture.columns),
        ),
    ]
    body = [tag("tr", tag("th", name), map(cell, row)) for name, row in zip(picture.rows, values.tolist(), strict=True)]
    side = min(max(240 // max(*values.shape, 1), 28), 64)
    grid = tag("table", tag("thead", head), tag("tbody", body), class_="matrix", style=f"--cell:{side}px")
    return tag("div", grid, class_="scroll"), note(picture.label and f"Cells: {picture.label}."), cut
