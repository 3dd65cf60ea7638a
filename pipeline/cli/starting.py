"""`pipeline init`: an example catalog, with the files that it names."""

from __future__ import annotations

import filecmp
import shlex
import shutil
from pathlib import Path

import click
import yaml

from pipeline.errors import suggest


def examples_folder() -> Path:
    """The wheel has them beside the package as `chunkline_catalogs`; a checkout as `catalogs`."""
    home = Path(__file__).resolve().parents[2]
    return home / "chunkline_catalogs" if (home / "chunkline_catalogs").is_dir() else home / "catalogs"


def write_example(folder: Path, example: str) -> None:
    home = examples_folder()
    known = {path.stem: path for path in home.glob("*.yaml")}
    if example not in known:
        raise click.UsageError(f"there is no example '{example}'; {suggest(example, known, 'examples')}")
    text = known[example].read_text(encoding="utf-8").replace(f"catalogs/{example}.yaml", "catalog.yaml")
    files = [path for path in sorted(home.rglob("*")) if path.is_file() and path.suffix != ".yaml"]
    named = [path for path in files if path.relative_to(home).as_posix() in text]
    notices = [path for path in files if path.name == "README.md" and path.parent in {p.parent for p in named} - {home}]
    copies = {folder / path.relative_to(home): path for path in named + notices}
    catalog = folder / "catalog.yaml"
    in_the_way = [
        new for new, old in copies.items() if old in named and new.exists() and not filecmp.cmp(new, old, False)
    ]
    if taken := [catalog] if catalog.exists() else in_the_way:
        raise click.UsageError(f"{taken[0]} exists already, and nothing was written; move it, or name another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for new, old in copies.items():
            if not new.exists():
                new.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(old, new)
        catalog.write_text(text, encoding="utf-8")
    except OSError as error:
        raise click.ClickException(f"cannot write {error.filename}: {error.strerror}") from error
    unset = [name for name, value in yaml.safe_load(text).get("vars", {}).items() if value is None]
    print("Wrote " + ", ".join(map(str, [catalog, *copies])))
    print(f"Next: pipeline run {shlex.quote(str(catalog))}" + "".join(f" --set {name}=..." for name in unset))
