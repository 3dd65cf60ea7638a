"""`pipeline init`: an example catalog, with the files that it names."""

from __future__ import annotations

import filecmp
import shlex
from pathlib import Path

import click

from pipeline.cli.reply import replying, write_file
from pipeline.errors import ConfigError, suggest


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option("--example", default="quickstart", show_default=True, help="The shipped catalog to start from.")
def init(folder: Path, example: str) -> None:
    """Write a catalog.yaml to start from, with its data if that ships here.

    The default one runs as it is. An unknown --example lists them all.
    """
    import yaml

    with replying(as_json=False, debug=False):
        catalog, *others = _copy(folder, example)
    unset = [name for name, value in yaml.safe_load(catalog.read_bytes()).get("vars", {}).items() if value is None]
    print("Wrote " + ", ".join(map(str, [catalog, *others])))
    print(f"Next: pipeline run {shlex.quote(str(catalog))}" + "".join(f" --set {name}=..." for name in unset))


def _copy(folder: Path, example: str) -> list[Path]:
    """Copy an example into `folder`. Returns the catalog's path, then the others."""
    # The wheel has the examples beside the package as `chunkline_catalogs`; a checkout as `catalogs`.
    root = Path(__file__).resolve().parents[2]
    home = root / "chunkline_catalogs" if (root / "chunkline_catalogs").is_dir() else root / "catalogs"
    known = {path.stem: path for path in home.glob("*.yaml")}
    if example not in known:
        raise ConfigError(f"there is no example '{example}'", hint=suggest(example, known, "examples"))
    text = known[example].read_text(encoding="utf-8").replace(f"catalogs/{example}.yaml", "catalog.yaml")
    files = [path for path in sorted(home.rglob("*")) if path.is_file() and path.suffix != ".yaml"]
    named = [path for path in files if path.relative_to(home).as_posix() in text]
    notices = [path for path in files if path.name == "README.md" and path.parent in {p.parent for p in named} - {home}]
    copies = {folder / path.relative_to(home): path for path in named + notices}
    catalog = folder / "catalog.yaml"
    in_the_way = [
        new for new, old in copies.items() if old in named and new.exists() and not filecmp.cmp(new, old, False)
    ]
    if catalog.exists() or in_the_way:
        taken = catalog if catalog.exists() else in_the_way[0]
        raise ConfigError(f"{taken} exists already, and nothing was written", hint="move it, or name another folder")
    for new, old in copies.items():
        if not new.exists():
            write_file(new, old.read_bytes())
    write_file(catalog, text.encode())
    return [catalog, *copies]
