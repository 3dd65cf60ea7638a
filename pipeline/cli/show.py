"""`pipeline show`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli.reply import replying, write_file
from pipeline.cli.request import CATALOG, COMMON, STAGE, Request, only_target
from pipeline.errors import ConfigError
from pipeline.units import format_bytes, format_number, format_setting, plural

if TYPE_CHECKING:
    from pipeline.execution.result import Result


_DRAWN = "batch.html"
_BATCH = click.Option(["--batch"], is_flag=True, help="For a train stage: what its model will be given.")
_OUTPUT = click.Option(["-o", "--output"], metavar="FILE", help="Where --batch is drawn.  [default: batch.html]")


@click.command(params=[CATALOG, STAGE, _BATCH, _OUTPUT, *COMMON])
def show(batch: bool, output: str | None, **options: Any) -> None:
    """Show a stage's shape, statistics, lineage and versions. STAGE@ID or STAGE@TAG names a past result."""
    from pipeline.cli.tables import print_tables
    from pipeline.report.facts import describe_past, describe_stage

    request = Request(**options)
    with replying(request.as_json, request.debug) as report:
        if batch:
            result = _first_batch(request, output)
            report |= {**result.details, "drawn": output or _DRAWN}
        elif request.names_past:
            past = request.result()
            result, description = past.result, describe_past(past)
            report |= description
        else:
            plan = request.plan()
            result = plan.results[only_target(plan)]
            report |= describe_stage(only_target(plan), plan)
    if request.as_json:
        return
    if not batch:
        _print_stage(report)
    print_tables(result)
    if batch:
        print(f"Drawn in {report['drawn']}")


def _first_batch(request: Request, output: str | None) -> Result:
    """It runs the data stages that the batch comes from, as training would."""
    from pipeline import pictures
    from pipeline.cli.progress import progress_display
    from pipeline.cli.report import check_target
    from pipeline.execution.api import run
    from pipeline.report import page
    from pipeline.training.preview import FirstBatch
    from pipeline.training.training import Training

    training = request.loaded.select(request.stages[0])[0]
    if not isinstance(training, Training):
        raise ConfigError(f"'{request.stages[0]}' is no train stage", hint="--batch shows what a model is given")
    file = Path(output or _DRAWN)
    check_target(file, Path(request.catalog or ""), chosen=bool(output))
    with progress_display() as display:
        result = run(FirstBatch(of=training), cache=request.cache, listeners=[display])
    drawn = pictures.parse(result.storage.read(f"{result.url}/{pictures.FILE}"))
    write_file(file, page.render_pictures(f"The first batch of {request.stages[0]}", drawn).encode())
    return result


def _print_stage(report: Mapping[str, Any]) -> None:
    from pipeline.cli.tables import print_table

    def pairs(mapping: dict[str, Any]) -> str:
        return ", ".join(f"{name} {value}" for name, value in mapping.items())

    axis = report.get("sample_axis")
    facts = {
        "stage": report["name"],
        "status": "stored" if report["status"] == "cached" else f"not stored ({report.get('reason', 'it is fused')})",
        "key": report["key"],
        "id": report.get("id"),
        "kept": "kept" in report and f"from {report['kept']['from']}, though {'; '.join(report['kept']['changes'])}",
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
    print_table(["metric", "value"], [] if "tables" in report else metrics, right={"value"})
    rows = []
    for link in report["lineage"]:
        fields = format_setting(link["fields"])[1:-1]
        fields += f" ({plural(link['source_files'], 'file')})" if "source_files" in link else ""
        code = pairs({name: version[:8] for name, version in link["code"].items() if version})
        inputs = ", ".join(dict.fromkeys(link["inputs"].values()))
        rows.append([link["name"], link["use"], inputs, link["key"][:12], code, fields])
    print_table(["lineage", "use", "from", "key", "code", "fields"], rows)
