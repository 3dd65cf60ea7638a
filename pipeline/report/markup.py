"""HTML and SVG, safe by construction: every string is text unless `tag` made it."""

from __future__ import annotations

import html
import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from pipeline import secrets
from pipeline.units import format_number, plural

MISSING = "\N{EN DASH}"
_VOID = {"img", "meta"}
# Control characters, lone surrogates (from file names that are not UTF-8), and what would reverse the text after it.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_LONGEST = 2000


@dataclass(frozen=True)
class Markup:
    """Source that goes into the page as it is."""

    source: str


Content = Markup | str | None | Iterable["Content"]


def tag(name: str, /, *children: Content, **attributes: str | float | None) -> Markup:
    """An element. `class_` and `aria_label` name the attributes `class` and `aria-label`; None leaves one out."""
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(_spell(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{spelled}>" + ("" if name in _VOID else f"{join(children).source}</{name}>"))


def join(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return Markup(html.escape(shorten(content)))
    return Markup("".join(join(part).source for part in content or ()))


def shorten(text: str, most: int = _LONGEST) -> str:
    """Text fit to be shown. Secrets go first, since half of one would no longer be recognised."""
    text = UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", secrets.mask(text))
    return text if len(text) <= most else text[: most - 1] + "…"


def number(value: float | None) -> Markup:
    return Markup(MISSING if value is None or math.isnan(value) else format_number(value))


def note(text: str) -> Markup | None:
    return tag("p", text, class_="note") if text else None


def left_out(count: int, noun: str) -> Markup | None:
    return note(f"{plural(count, f'more {noun}')} left out, to keep the page small." if count > 0 else "")


def legend(names: Sequence[str], swatches: Iterable[Markup]) -> Markup | None:
    """Each name beside a sample of what it is drawn with."""
    keys = [tag("li", swatch, name) for name, swatch in zip(names, swatches, strict=True)]
    return tag("ul", keys, class_="legend") if any(names) else None


def folded(summary: Content, *content: Content, shown: bool = False) -> Markup:
    return tag("details", tag("summary", summary), content, open="" if shown else None)


def table(columns: Sequence[str], rows: Iterable[Sequence[Content]], numeric: Collection[int] = ()) -> Markup:
    """Columns whose position is in `numeric` are set flush right."""

    def line(kind: str, cells: Sequence[Content]) -> Markup:
        return tag("tr", (tag(kind, cell, class_="n" if i in numeric else None) for i, cell in enumerate(cells)))

    body = tag("tbody", (line("td", row) for row in rows))
    return tag("div", tag("table", tag("thead", line("th", columns)), body), class_="scroll")


def _spell(value: str | float) -> str:
    return value if isinstance(value, str) else f"{round(value, 1):g}"
