"""`pipeline import`."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli.reply import replying, write_file
from pipeline.cli.request import DEBUG, JSON, pairs
from pipeline.cli.terminal import tell
from pipeline.errors import CatalogError, ConfigError, Location

if TYPE_CHECKING:
    from pipeline.catalog.importer import Imported, Importer

_PARAMETERS = (
    click.Argument(["kind"], metavar="FORMAT"),
    click.Argument(["file"], type=click.Path(exists=True, dir_okay=False, path_type=Path)),
    click.Option(
        ["-o", "--output"],
        type=click.Path(dir_okay=False, path_type=Path),
        default="catalog.yaml",
        show_default=True,
        help="The catalog to write.",
    ),
    click.Option(
        ["--data"], metavar="URL", help="Where the data lies, if not where FILE says. It becomes the var `data`."
    ),
    click.Option(
        ["--ranks"], type=click.IntRange(min=1), help="Fix the batch and the learning rate as on so many workers."
    ),
    click.Option(
        ["--set", "settings"], multiple=True, metavar="K=V", help="An option of the importer: dipole=dw.json."
    ),
    click.Option(["--overwrite"], is_flag=True, help="Replace files that exist."),
)


@click.command("import", params=[*_PARAMETERS, JSON, DEBUG])
def import_(kind: str, file: Path, output: Path, settings: Sequence[str], overwrite: bool, **options: Any) -> None:
    """Write a catalog from another program's input: pipeline import deepmd input.json

    Every key that the catalog does not follow is named, here and in its comments.
    """
    from pipeline.catalog.catalog import Catalog

    with replying(options["as_json"], options["debug"]) as report:
        given = [f"{name}={options[name]}" for name in ("data", "ranks") if options[name] is not None]
        imported = _importer(kind, [*settings, *given]).convert(file)
        folder = Path(os.path.abspath(output)).parent
        imported = replace(imported, vars={name: _near(value, folder) for name, value in imported.vars.items()})
        written = _write(imported, f"Imported from {file.name} by `pipeline import {kind}`.", output, overwrite)
        report |= {"catalog": str(output), "not_honoured": dict(imported.not_honoured), "notes": list(imported.notes)}
        for note in imported.notes:
            tell(f"warning: {note}")
        for key, reason in imported.not_honoured.items():
            tell(f"not honoured: {key}: {reason}")
        tell(f"Wrote {', '.join(map(str, written))}")
        Catalog.load(output)  # a bad value in the input is reported at its line in the catalog
        print(f"Next: pipeline run {shlex.quote(str(output))}")


def _importer(kind: str, settings: Sequence[str]) -> Importer:
    """The importer of a format, with its fields read from text as a catalog's are."""
    from pipeline.catalog import variables
    from pipeline.catalog.convert import Converter, Invalid
    from pipeline.catalog.importer import Importer
    from pipeline.catalog.tree import Scalar, Table

    problems: list[ConfigError] = []
    at = Location("pipeline import")
    table = Table({"use": Scalar(kind, True, at, Path.cwd())}, {"use": at}, at)
    for key, text in pairs(settings).items():
        table = table.with_entry(key, variables.setting(text, Location(f"--set {key}"), problems))
    try:
        return Converter(Path.cwd(), problems).component(Importer, table)
    except Invalid:
        raise CatalogError(problems) from None


def _near(value: object, folder: Path) -> object:
    """A path near the catalog becomes relative, so that the two can be moved together."""
    near = isinstance(value, str) and os.path.isabs(value) and folder.parent != Path(folder.anchor)
    return os.path.relpath(str(value), folder) if near and Path(str(value)).is_relative_to(folder.parent) else value


def _write(imported: Imported, title: str, output: Path, overwrite: bool) -> list[Path]:
    texts = {output: imported.text(title), **{output.with_name(name): text for name, text in imported.files.items()}}
    for path, text in texts.items():
        if not overwrite and path.exists() and path.read_bytes() not in (b"", text.encode()):
            hint = "name another catalog with -o, or add --overwrite"
            raise ConfigError(f"{path} exists already, and nothing was written", hint=hint)
    for path, text in texts.items():
        write_file(path, text.encode())
    return list(texts)
