"""What a job found: its scores beside their baselines, its other figures, its curves and its pictures."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection, Sequence

from pydantic import ValidationError

from pipeline import pictures
from pipeline.models.folder import LOG
from pipeline.pictures import Picture
from pipeline.report import charts, curves
from pipeline.report.facts import Variant
from pipeline.report.gallery import Gallery
from pipeline.report.markup import Content, Markup, folded, left_out, note, number, table, tag
from pipeline.report.scores import MODEL, PointSets, Score, scores_of, space_warning, tables_of
from pipeline.units import plural

MOST_ROWS = 200
_MOST_COLUMNS = 24
_MOST_TILES = 12


def draw(variants: Sequence[Variant], gallery: Gallery) -> Content:
    scores = [(variant, row) for variant in variants for row in scores_of(variant.result)]
    shown = {
        name
        for _, row in scores[:MOST_ROWS]
        for figure in list(row.figures)[:_MOST_COLUMNS]
        for name in (f"{row.variable}/{figure}", f"{row.by}/{row.variable}/{figure}")
    }
    spaces = dict.fromkeys(space_warning(variant.result) for variant in variants)
    if any(tables_of(variant.result) for variant in variants):  # its pictures have all that its figures tell
        return _pictures(variants, gallery)
    return (
        _score_table(scores) if scores else None,
        [note(f"In {space}") for space in spaces if space],
        metrics(variants, without=shown),
        _pictures(variants, gallery),
    )


def _score_table(scores: Sequence[tuple[Variant, Score]]) -> Content:
    """Each variable's rows together. A bar beside each figure shows its size among them."""
    by_variable: dict[str, list[tuple[Variant, Score]]] = {}
    for variant, row in sorted(scores, key=lambda pair: pair[1].by != MODEL):
        group = by_variable.setdefault(row.title, [])
        # A sweep's variants share their baselines.
        if row.by == MODEL or all((row.by, row.shown) != (other.by, other.shown) for _, other in group):
            group.append((variant, row))
    # Variables that are scored in other ways get a table of their own, rather than columns of blanks.
    tables: dict[tuple[str, ...], list[list[Content]]] = {}
    room, sets = MOST_ROWS, PointSets([row for _, row in scores])
    for variable, group in by_variable.items():
        columns = tuple(dict.fromkeys(name for _, row in group for name in row.figures))[:_MOST_COLUMNS]
        peers = {name: [_size(row.figures[name]) for _, row in group if name in row.figures] for name in columns}
        names = [row.by for _, row in group]
        spared = min(len(names) - names.count(MODEL), room // 2)  # a large sweep must not crowd out its baselines
        kept = group if len(group) <= room else [*group[: room - spared], *group[len(group) - spared :]]
        for position, (variant, row) in enumerate(kept):
            is_model = row.by == MODEL
            shared = row.by if names.count(row.by) == 1 else f"{variant.label}: {row.by}"
            who = tag("b", variant.label or MODEL) if is_model else shared, sets.mark(row)
            cells = [
                _measured(row.figures[c], row.reach(c), peers[c], is_model) if c in row.figures else "" for c in columns
            ]
            tables.setdefault(columns, []).append(["" if position else variable, who, *cells])
        room -= len(group)
        if room <= 0:
            break
    drawn = [table(["variable", "", *columns], rows, range(2, 2 + len(columns))) for columns, rows in tables.items()]
    more = left_out(sum(map(len, by_variable.values())) - MOST_ROWS, "row")
    return tag("div", drawn, class_="scores"), note(sets.note), more


def _size(value: float | None) -> float:
    return abs(value) if value is not None and math.isfinite(value) else 0.0


def _measured(value: float | None, reach: str, peers: Sequence[float], is_model: bool) -> Content:
    compared = len(peers) > 1 and max(peers) > 0
    bar = meter(_size(value) / max(peers), not is_model) if compared else tag("i", class_="meter blank")
    return number(value), reach, bar


def meter(share: float, muted: bool = False) -> Markup:
    return tag("i", class_="meter muted" if muted else "meter", style=f"--share:{share:.0%}")


def metrics(variants: Sequence[Variant], without: Collection[str] = ()) -> Content:
    """Flat figures: tiles for one stage, and a row each for a sweep's variants."""
    having = [variant for variant in variants if variant.result.metrics]
    names = [name for name in dict.fromkeys(n for v in having for n in v.result.metrics) if name not in without]
    if not names:
        return None
    if variants[0].label:
        columns = names[:_MOST_COLUMNS]
        rows: list[list[Content]] = [
            [v.label, *(number(v.result.metrics.get(name)) for name in columns)] for v in having[:MOST_ROWS]
        ]
        notes = left_out(len(names) - len(columns), "figure"), left_out(len(having) - len(rows), "variant")
        listed = table(["variant", *columns], rows, range(1, 1 + len(columns))), notes
        return folded(plural(len(names), "more figure"), listed) if without else listed
    figures = having[0].result.metrics
    pairs = [tag("div", tag("dt", name), tag("dd", number(figures[name]))) for name in names[: 2 * MOST_ROWS]]
    if len(names) <= _MOST_TILES:
        return tag("dl", pairs, class_="tiles")
    summary = plural(len(names), "more figure" if without else "figure")
    remark = left_out(len(names) - len(pairs), "figure")
    return folded(summary, tag("dl", pairs, class_="list"), remark, shown=not without)


def _pictures(variants: Sequence[Variant], gallery: Gallery) -> Content:
    swept = bool(variants[0].label)
    faults: list[Markup] = []

    def load(variant: Variant, name: str, parse: Callable[[bytes], list[Picture]]) -> list[Picture]:
        try:
            data = variant.read(name) if variant.manifest or name != LOG else variant.read_unfinished(name)
            return [] if data is None else parse(data)
        except ValueError as error:
            cause = "it is not as `pictures.save` writes it" if isinstance(error, ValidationError) else error
            message = f"{name} of '{variant.node.name}' is not drawn: {cause}"
            warnings.warn(message, stacklevel=1)
            faults.append(tag("p", message, class_="warning"))
            return []

    by_variant: dict[str, list[Picture]] = {}
    unread = list(variants)
    while unread and len(by_variant) < charts.COLOURS:
        variant = unread.pop(0)
        logged = load(variant, LOG, lambda log: curves.from_log(log, apart=swept))
        if not variant.manifest:
            logged = [
                picture.model_copy(update={"section": picture.section if swept else "Training so far"})
                for picture in logged
            ]
        if drawn := logged + load(variant, pictures.FILE, pictures.parse):
            by_variant[variant.label + (" (unfinished)" if swept and not variant.manifest else "")] = drawn
    if not swept:
        return faults, gallery.draw(by_variant.get("", []))
    merged, others = curves.overlay(by_variant)
    overlaid = gallery.draw(merged)  # first, since the room may run out
    more = sum(bool(variant.manifest) for variant in unread)
    remark = f"The pictures leave out {plural(more, 'more variant')}. To see those, name them on the command line."
    folds = [
        folded(f"Pictures of {label}", gallery.draw(drawn), shown=not i)
        for i, (label, drawn) in enumerate(others.items())
    ]
    return faults, overlaid, folds, note(remark if more else "")
