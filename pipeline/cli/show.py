"""`pipeline show`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import CATALOG, COMMON, STAGE, Request, only_target
from pipeline.units import format_bytes, format_number, plural


@click.command(params=[CATALOG, STAGE, *COMMON])
def show(**options: Any) -> None:
    """Show a stage's shape, statistics, lineage and versions."""
    from pipeline.report.facts import describe_stage

    request = Request(**options)
    with replying(request.as_json, request.debug) as report:
        plan = request.plan()
        report |= describe_stage(only_target(plan), plan)
    if not request.as_json:
        _print_stage(report)


def _print_stage(report: Mapping[str, Any]) -> None:
    from pipeline.cli.tables import print_table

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
    columns = ["mean", "std", "min", "max", "missing"]
    rows = []
    for name, variable in report.get("variables", {}).items():
        figures = [format_number(variable[column]) if column in variable else "" for column in columns]
        rows.append([name, ", ".join(variable["dims"]), variable["dtype"], variable["units"], *figures])
    print_table(["variable", "axes", "type", "units", *columns], rows, right=set(columns))
    metrics = [[name, format_number(value)] for name, value in report.get("metrics", {}).items()]
    print_table(["metric", "value"], metrics, right={"value"})
    rows = []
    for link in report["lineage"]:
        fields = json.dumps(link["fields"], ensure_ascii=False).replace('"', "")[1:-1]
        fields += f" ({plural(link['source_files'], 'file')})" if "source_files" in link else ""
        code = pairs({name: version[:8] for name, version in link["code"].items() if version})
        inputs = ", ".join(dict.fromkeys(link["inputs"].values()))
        rows.append([link["name"], link["use"], inputs, link["key"][:12], code, fields])
    print_table(["lineage", "use", "from", "key", "code", "fields"], rows)
