"""`pipeline import`."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.catalog import variables
from pipeline.catalog.catalog import Catalog
from pipeline.catalog.convert import Converter, Invalid
from pipeline.catalog.importer import Imported, Importer
from pipeline.catalog.tree import Scalar, Table
from pipeline.cli.reply import replying, write_file
from pipeline.cli.request import pairs
from pipeline.errors import CatalogError, ConfigError, Location
from pipeline.graph.stage import Stage


def import_input(
    kind: str,
    file: Path,
    output: Path,
    data: str | None,
    ranks: int | None,
    settings: Sequence[str],
    overwrite: bool,
    as_json: bool,
    debug: bool,
) -> None:
    with replying(as_json, debug) as report:
        given = [f"{name}={value}" for name, value in (("data", data), ("ranks", ranks)) if value is not None]
        found = _importer(kind, [*settings, *given]).convert(file)
        folder = Path(os.path.abspath(output)).parent
        found = replace(found, vars={name: _near(value, folder) for name, value in found.vars.items()})
        written = _write(found, f"Imported from {file.name} by `pipeline import {kind}`.", output, overwrite)
        report |= {"catalog": str(output), "not_honoured": dict(found.not_honoured), "notes": list(found.notes)}
        for note in found.notes:
            print(f"warning: {note}", file=sys.stderr)
        for key, reason in found.not_honoured.items():
            print(f"not honoured: {key}: {reason}", file=sys.stderr)
        print(f"Wrote {', '.join(map(str, written))}")
        Catalog.load(output)  # a bad value in the input is reported at its line in the catalog
        print(f"Next: pipeline run {shlex.quote(str(output))}")


def _importer(kind: str, settings: Sequence[str]) -> Importer:
    """Its fields are read from text as a catalog's are."""

    def no_stage(name: Scalar) -> Stage:
        raise ConfigError("an importer has no stages for inputs", at=name.at)

    problems, at = list[ConfigError](), Location("pipeline import")
    table = Table({"use": Scalar(kind, True, at, Path.cwd())}, {"use": at}, at)
    for key, text in pairs(settings).items():
        table = table.with_entry(key, variables.setting(text, Location(f"--set {key}"), problems))
    try:
        importer = Converter(Path.cwd(), problems, no_stage).component(Importer, table)
    except Invalid:
        raise CatalogError(problems) from None
    assert isinstance(importer, Importer)
    return importer


def _near(value: object, folder: Path) -> object:
    """A path near the catalog becomes relative, so that the two can be moved together."""
    near = isinstance(value, str) and os.path.isabs(value) and folder.parent != Path(folder.anchor)
    return os.path.relpath(str(value), folder) if near and Path(str(value)).is_relative_to(folder.parent) else value


def _write(found: Imported, title: str, output: Path, overwrite: bool) -> list[Path]:
    texts = {output: found.text(title), **{output.with_name(name): text for name, text in found.files.items()}}
    for path, text in texts.items():
        if not overwrite and path.exists() and path.read_bytes() not in (b"", text.encode()):
            hint = "name another catalog with -o, or add --overwrite"
            raise ConfigError(f"{path} exists already, and nothing was written", hint=hint)
    for path, text in texts.items():
        write_file(path, text.encode())
    return list(texts)
