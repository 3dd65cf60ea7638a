"""`pipeline report`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from pipeline.cli.reply import replying, write_file
from pipeline.cli.request import CACHE, CATALOG, DEBUG, SET, STAGES, Request
from pipeline.errors import ConfigError
from pipeline.storage import urls
from pipeline.units import format_bytes, plural

_DEFAULT = "report.html"
_OUTPUT = click.Option(
    ["-o", "--output"], metavar="FILE", help=f"Where to write it; - prints it.  [default: {_DEFAULT}]"
)


@click.command(params=[CATALOG, STAGES, _OUTPUT, SET, CACHE, DEBUG])
def report(output: str | None, **options: Any) -> None:
    """Write one HTML page of a catalog's results. Nothing is computed."""
    from pipeline.report import page

    request = Request(**options)
    target = urls.absolute(output or _DEFAULT)
    with replying(False, request.debug):
        catalog = request.loaded
        if output != "-" and urls.is_local(target):
            check_target(Path(target), Path(request.catalog or ""), chosen=bool(output))
        plan = request.plan()
        html = page.render(plan, catalog.settings.name).encode()
        if not urls.is_local(target):
            plan.cache.storage.write(target, html)
        elif output != "-":
            write_file(Path(target), html)
    if output == "-":
        sys.stdout.buffer.write(html)
        return
    waiting = sum(bool(result.reason) for result in plan.expected.values())
    remark = f" {plural(waiting, 'stage')} of {len(plan.expected)} still to run." if waiting else ""
    print(f"Wrote {urls.redact(output or _DEFAULT)} ({format_bytes(len(html))}).{remark}")


def check_target(file: Path, catalog: Path, chosen: bool) -> None:
    from pipeline.report.page import GENERATOR

    hint = "name another file with --output"
    if file.is_dir():
        raise ConfigError(f"{file} is a folder", hint=hint)
    if file.is_file() and file.samefile(catalog):
        raise ConfigError(f"{file} is the catalog itself", hint=hint)
    if file.is_file() and not chosen and GENERATOR.encode() not in file.read_bytes():
        raise ConfigError(f"{file} exists, and is not a report", hint=f"{hint}, or this one to replace it")
