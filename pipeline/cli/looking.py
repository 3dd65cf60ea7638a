"""`pipeline ls`, `show`, `path` and `graph`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from pipeline.cache import contents, leases
from pipeline.cache.cache import Cache, Record
from pipeline.cli import tables
from pipeline.cli.reply import replying
from pipeline.cli.request import Request, not_stored, only_target
from pipeline.execution import reasons
from pipeline.execution.node import DataNode, Node
from pipeline.execution.plan import Plan
from pipeline.graph.description import short_name
from pipeline.graph.stage import Stage
from pipeline.report.facts import describe_data, file_sizes
from pipeline.storage import urls
from pipeline.units import format_bytes, format_number, plural

_KINDS = {"stores": "store", "jobs": "job", "checkpoints": "checkpoints"}


def describe_held(cache: Cache, item: contents.Held) -> Record:
    manifest = item.manifest or {}
    return {
        "name": manifest.get("name"),
        "kind": _KINDS[item.area],
        "key": item.key,
        "state": "stored" if manifest or item.area == "checkpoints" else "unfinished",
        "rows": manifest.get("rows"),
        "bytes": item.size,
        "created": manifest.get("created"),
        "url": urls.redact(f"{cache.url}/{item.folder}/{manifest.get('path', '')}".removesuffix("/")),
    }


def list_cache(request: Request) -> None:
    with replying(request.as_json, request.debug, {"results": []}) as report:
        catalog = request.load() if request.catalog else None
        cache = request.open_cache(catalog)
        cache.check_format()
        nodes = request.plan(catalog).nodes if catalog else []
        current = {node.folder: node.name for node in nodes if node.manifest}
        running = {key for lease in leases.live(cache).values() for key in lease.get("keys", ())}
        for item in contents.results(cache, _KINDS):
            entry = describe_held(cache, item)
            if item.folder in current:
                entry |= {"name": current[item.folder], "state": "current"}
            elif not item.manifest and item.key in running:
                entry["state"] = "running"
            report["results"].append(entry)
        order = [node.name for node in nodes]
        report["results"].sort(key=lambda e: (e["created"] or "~", order.index(e["name"]) if e["name"] in order else 0))
    if not request.as_json:
        if report["results"]:
            tables.print_held(report["results"])
        print(f"{plural(len(report['results']), 'result')} in {urls.redact(cache.url)}")


def print_path(request: Request) -> None:
    with replying(False, request.debug):
        plan = request.plan(request.load())
        if absent := [node for node in plan.targets if not node.manifest]:
            raise not_stored(absent[0], plan)
    for node in plan.targets:
        print(urls.redact(node.url or ""))


def show_stage(request: Request) -> None:
    with replying(request.as_json, request.debug) as report:
        plan = request.plan(request.load())
        report |= _describe(only_target(plan), plan)
    if not request.as_json:
        _print_stage(report)


def _describe(node: Node, plan: Plan) -> Record:
    manifest = node.manifest or {}
    report = {"name": node.name, **plan.results[node].to_json()}
    report |= {name: manifest[name] for name in ("created", "versions", "format") if name in manifest}
    report |= describe_data(node, plan)
    if "files" in manifest:
        report["files"] = file_sizes(manifest)
    report["lineage"] = [_describe_link(link) for link in dict.fromkeys(_ancestry(node))]
    return report


def _ancestry(node: Node) -> Iterator[Node]:
    for source in dict.fromkeys(node.inputs.values()):
        yield from _ancestry(source)
    yield node


def _describe_link(node: Node) -> Record:
    link = {
        "name": node.name,
        "use": short_name(node.stage),
        "key": node.key,
        "inputs": {field: source.name for field, source in node.inputs.items()},
        "fields": reasons.plain(node.recipe["fields"]),
        "code": node.recipe["code"],
    }
    sources = node.stage.source_versions(node.context) if isinstance(node, DataNode) else {}
    return {**link, "source_files": len(sources)} if sources else link


def _print_stage(report: Record) -> None:
    def pairs(mapping: dict[str, Any]) -> str:
        return ", ".join(f"{name} {value}" for name, value in mapping.items())

    axis = report.get("sample_axis")
    facts = {
        "stage": report["name"],
        "status": "stored" if report["status"] == "cached" else f"not stored ({report.get('reason')})",
        "key": report["key"],
        "url": report.get("url"),
        "size": report.get("bytes") and format_bytes(report["bytes"]),
        "created": report.get("created"),
        "versions": pairs(report.get("versions", {})),
        "shape": pairs(report.get("sizes", {})),
        "rows": axis and f"{axis['name']} from {axis['first']} to {axis['last']}",
        "splits": pairs(report.get("splits", {})),
        "files": pairs({name: format_bytes(size) for name, size in report.get("files", {}).items()}),
    }
    print("\n".join(f"{name:9} {value}" for name, value in facts.items() if value))
    columns, rows = ["mean", "std", "min", "max", "missing"], []
    for name, found in report.get("variables", {}).items():
        figures = [format_number(found[column]) if column in found else "" for column in columns]
        rows.append([name, ", ".join(found["dims"]), found["dtype"], found["units"], *figures])
    tables.print_table(["variable", "axes", "type", "units", *columns], rows, right=set(columns))
    metrics = [[name, format_number(value)] for name, value in report.get("metrics", {}).items()]
    tables.print_table(["metric", "value"], metrics, right={"value"})
    rows = []
    for link in report["lineage"]:
        fields = json.dumps(link["fields"], ensure_ascii=False).replace('"', "")[1:-1]
        fields += f" ({plural(link['source_files'], 'file')})" if "source_files" in link else ""
        code = pairs({name: version[:8] for name, version in link["code"].items() if version})
        inputs = ", ".join(dict.fromkeys(link["inputs"].values()))
        rows.append([link["name"], link["use"], inputs, link["key"][:12], code, fields])
    tables.print_table(["lineage", "use", "from", "key", "code", "fields"], rows)


def print_graph(request: Request, form: str) -> None:
    with replying(False, request.debug):
        catalog = request.load()
        names = {id(stage): name for name, stage in catalog.items()}
        uses = {name: stage.definition()[0].__name__ for name, stage in catalog.items()}
        edges = {
            name: [names[id(source)] for source in Stage.inputs(stage).values()] for name, stage in catalog.items()
        }
    numbers = {name: f"n{i}" for i, name in enumerate(edges)}
    arrows = [(numbers[source], numbers[name]) for name, sources in edges.items() for source in dict.fromkeys(sources)]
    if form == "dot":
        labels = {name: json.dumps(f"{name}\n{uses[name]}", ensure_ascii=False) for name in edges}
        lines = [f"{numbers[name]} [label={labels[name]}];" for name in edges] + [f"{a} -> {b};" for a, b in arrows]
        print("digraph {\n  node [shape=box];\n  " + "\n  ".join(lines) + "\n}")
    elif form == "mermaid":
        lines = [f'{numbers[name]}["{name.replace(chr(34), "#quot;")}<br>{uses[name]}"]' for name in edges]
        print("flowchart TD\n  " + "\n  ".join(lines + [f"{a} --> {b}" for a, b in arrows]))
    else:
        for root in (name for name, sources in edges.items() if not sources):
            print("\n".join(_tree(root, edges, uses)))


def _tree(name: str, edges: dict[str, list[str]], uses: dict[str, str]) -> Iterator[str]:
    """Each stage hangs below its first input, and names its others."""
    others = f"  <- also {', '.join(edges[name][1:])}" if edges[name][1:] else ""
    yield f"{name} ({uses[name]}){others}"
    children = [child for child, sources in edges.items() if sources[:1] == [name]]
    for child in children:
        first, rest = ("`- ", "   ") if child == children[-1] else ("|- ", "|  ")
        yield from ((rest if i else first) + line for i, line in enumerate(_tree(child, edges, uses)))
