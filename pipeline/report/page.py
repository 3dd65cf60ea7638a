"""The page: an overview, then what the jobs found, then the data that they rest on.

It holds no script. A stage's time leaves out earlier, interrupted runs, and the first making of partitions that were
reused. A fused stage's time is that of its fit; its other work counts towards its consumers.
"""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

from pipeline import __version__
from pipeline.cache.cache import Record
from pipeline.execution.plan import Plan
from pipeline.graph.recipe import written_fields
from pipeline.pictures import Picture
from pipeline.report import facts, graph, results
from pipeline.report.charts import COLOURS, swatches
from pipeline.report.facts import CatalogEntry, Variant
from pipeline.report.gallery import Gallery
from pipeline.report.markup import Content, Markup, folded, left_out, legend, note, number, table, tag
from pipeline.storage import urls
from pipeline.units import format_bytes, format_minute, format_seconds, format_setting, plural

GENERATOR = "chunkline report"
PICTURE_BYTES = 4_000_000
"""What the jobs' pictures share. A job may overstep its share by one picture."""
# Should text ever slip through unescaped, the browser still runs and fetches nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"
_MOST_DESCRIBED = 8  # variants of a data stage
_MOST_FILES = 20
_TO_THE_MINUTE = re.compile(r"^(\d+-\d\d-\d\d)[T ](\d\d:\d\d):00$")
_STATISTICS = ("mean", "std", "min", "max", "missing")


def render(plan: Plan, title: str) -> str:
    entries = facts.entries(plan)
    jobs = [entry for entry in reversed(entries) if entry.is_job]
    room = PICTURE_BYTES
    sections = []
    for position, entry in enumerate(jobs):
        share = room // (len(jobs) - position)
        gallery = Gallery(share)
        sections.append(_section(entry, results.draw(entry.variants, gallery)))
        room -= share - max(gallery.room, 0)
    sections += [_section(entry, _data(entry, plan)) for entry in entries if not entry.is_job]
    now = datetime.datetime.now(datetime.UTC).isoformat()
    origin = f"From {urls.redact(plan.cache.url)}, at {_moment(now)}, by chunkline {__version__}"
    return _document(title, tag("main", _overview(title, entries, plan), sections, tag("footer", origin)))


def render_pictures(title: str, drawn: Sequence[Picture]) -> str:
    header = tag("header", tag("h1", title))
    return _document(title, tag("main", header, tag("section", Gallery(PICTURE_BYTES).draw(drawn))))


def _document(title: str, body: Markup) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="generator", content=GENERATOR),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", title),
        tag("style", Markup(resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8"))),
    )
    return "<!doctype html>\n" + tag("html", head, tag("body", body), lang="en").source + "\n"


def _overview(title: str, entries: Sequence[CatalogEntry], plan: Plan) -> Content:
    states = [variant.state for entry in entries for variant in entry.variants]
    times = [entry.seconds for entry in entries if entry.seconds]
    waiting = states.count("not run")
    summary = [
        plural(len(states), "stage") + (f", {waiting:,} not run" if waiting else ""),
        f"{format_bytes(sum(entry.size or 0 for entry in entries))} stored",
        f"{format_seconds(sum(times))} of work",
    ]
    longest = max(times, default=1)
    rows: list[list[Content]] = [
        [
            tag("a", entry.name, href=f"#{entry.anchor}"),
            entry.use,
            _state(entry),
            _extent(entry, plan),
            "" if entry.size is None else format_bytes(entry.size),
            "" if entry.seconds is None else (format_seconds(entry.seconds), results.meter(entry.seconds / longest)),
        ]
        for entry in entries
    ]
    listed = table(["stage", "use", "state", "holds", "size", "time"], rows, (4, 5))
    header = tag("header", tag("h1", title), tag("p", " · ".join(summary)))
    return header, tag("section", graph.draw(entries), listed, class_="overview")


def _state(entry: CatalogEntry) -> Markup:
    return tag("span", entry.state, class_=f"state {entry.style}")


def _extent(entry: CatalogEntry, plan: Plan) -> str:
    first = entry.variants[0]
    if first.label:
        return plural(len(entry.variants), "variant")
    if entry.is_job:
        counts = [(name, value) for name, value in first.result.metrics.items() if isinstance(value, int)]
        return _pairs(dict(counts[:3])) or (plural(len(first.manifest["files"]), "file") if first.manifest else "")
    return _pairs(_sizes(facts.describe_data(first.node, plan)))


def _section(entry: CatalogEntry, content: Content) -> Markup:
    first = entry.variants[0]
    heading = tag("h2", entry.name, " ", tag("small", entry.use), " ", _state(entry))
    waiting = [variant for variant in entry.variants if variant.state == "not run"]
    why = "; ".join(dict.fromkeys(variant.result.reason or "" for variant in waiting))
    which = f"{plural(len(waiting), 'variant')} not run" if first.label else "Not run"
    record = _record(first) if not first.label else _variants(entry.variants)
    return tag(
        "section",
        heading,
        tag("p", f"{which} yet: {why}.", class_="warning") if waiting else None,
        [tag("p", f"Failed: {own.result.reason}", class_="warning") for own in entry.variants if own.state == "failed"],
        content,
        folded("Settings and provenance", record),
        id=entry.anchor,
    )


def _data(entry: CatalogEntry, plan: Plan) -> Content:
    parts: list[Content] = []
    for variant in entry.variants[:_MOST_DESCRIBED]:
        data = facts.describe_data(variant.node, plan)
        source = next(iter(variant.node.data_inputs.values()), None)
        before = facts.describe_data(source, plan) if source else {}
        parts.append(tag("h3", variant.label) if variant.label else None)
        if variant.state == "fused":
            parts.append(note("Computed on the way into the stages that use it, and not stored."))
        if data and data["sample_axis"] != before.get("sample_axis"):
            axis = data["sample_axis"]
            span = " to ".join(_TO_THE_MINUTE.sub(r"\1 \2", axis[end]) for end in ("first", "last"))
            parts.append(note(f"{plural(data['sizes'][axis['name']], 'row')} along {axis['name']}, from {span}."))
        if data.get("splits") and data["splits"] != before.get("splits"):
            parts.append(_splits(data["splits"]))
        if data and (variant.manifest or _layout(data) != _layout(before)):
            parts.append(_variables(data["variables"]))
    more = len(entry.variants) - _MOST_DESCRIBED
    return parts, left_out(more, "variant"), results.metrics(entry.variants)


def _layout(data: Record) -> Record:
    return {
        name: [entry[key] for key in ("shape", "units", "dtype")] for name, entry in data.get("variables", {}).items()
    }


def _sizes(data: Record) -> Record:
    """The length of each axis, with the sample axis first."""
    return {data["sample_axis"]["name"]: 0, **data["sizes"]} if data else {}


def _splits(splits: Mapping[str, int]) -> Content:
    shown = list(splits.items())[: results.MOST_ROWS]
    colours = [f"c{i % COLOURS}" for i in range(len(shown))]
    parts = [tag("i", class_=f"fill {colours[i]}", style=f"flex:{rows}") for i, (_, rows) in enumerate(shown)]
    labels = [f"{name} {rows:,}" for name, rows in shown]
    return tag("div", tag("div", parts), legend(labels, swatches("fill", colours)), class_="splits")


def _variables(variables: Mapping[str, Record]) -> Content:
    columns = _STATISTICS if any("mean" in variable for variable in variables.values()) else ()
    rows: list[list[Content]] = [
        [
            tag("b", name),
            _pairs(dict(zip(variable["dims"], variable["shape"], strict=True))),
            variable["dtype"],
            variable["units"],
            *(number(variable[column]) if column in variable else "" for column in columns),
        ]
        for name, variable in list(variables.items())[: results.MOST_ROWS]
    ]
    more = len(variables) - len(rows)
    drawn = table(["variable", "axes", "type", "units", *columns], rows, range(4, 9))
    return drawn, left_out(more, "variable")


def _record(variant: Variant) -> Markup:
    manifest, node = variant.manifest, variant.node
    fields = {name: source.name for name, source in node.inputs.items()} | written_fields(node.recipe)
    files = [f"{name} ({format_bytes(size)})" for name, size in facts.file_sizes(manifest).items()]
    if len(files) > _MOST_FILES:
        files[_MOST_FILES:] = [f"and {len(files) - _MOST_FILES:,} more"]
    reused = f", {manifest['reused']:,} of them reused" if manifest.get("reused") else ""
    known = {
        "key": variant.result.key,
        "url": urls.redact(variant.result.url),
        "finished": _moment(manifest["created"]) if manifest else "",
        "partitions": f"{manifest['partitions']:,}{reused}" if "partitions" in manifest else "",
        "resumed at step": str(variant.result.details.get("resumed_from", "")),
        "files": ", ".join(files),
        "versions": ", ".join(f"{name} {version}" for name, version in manifest.get("versions", {}).items()),
    }
    settings = [(name, format_setting(value)) for name, value in fields.items()]
    return tag("div", _terms(settings), _terms(item for item in known.items() if item[1]))


def _variants(variants: Sequence[Variant]) -> Content:
    rows = [
        [
            variant.label,
            variant.state,
            variant.result.key,
            format_bytes(variant.manifest["bytes"]) if variant.manifest else "",
            "" if variant.seconds is None else format_seconds(variant.seconds),
        ]
        for variant in variants[: results.MOST_ROWS]
    ]
    listed = table(["variant", "state", "key", "size", "time"], rows, (3, 4))
    return listed, left_out(len(variants) - len(rows), "variant"), tag("h3", variants[0].label), _record(variants[0])


def _terms(items: Iterable[tuple[str, str]]) -> Markup:
    return tag("dl", ((tag("dt", name), tag("dd", text)) for name, text in items), class_="terms")


def _pairs(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}\N{NO-BREAK SPACE}{size:,}" for name, size in sizes.items())


def _moment(iso: str) -> str:
    return f"{format_minute(iso)} UTC"
