"""Whether the name of a package and the name of a definition are enough to tell which definition is meant.

Released keys hold only those two, so `scipy.signal.convolve` and `scipy.ndimage.convolve` had one key. Of several
definitions with one name, the one with the shortest public path keeps that key, as `torch.nn.Linear` does beside
`torch.ao.nn.quantized.Linear`. The others are known by their modules, and after a tie all of them are.

The package's files are searched, rather than its imported modules, so that a key does not depend on what is imported.
"""

from __future__ import annotations

import ast
import functools
import re
import sys
from pathlib import Path
from typing import Any

from pipeline.usercode import modules, owners

_DEFINITION = re.compile(rb"\n(?:def|class) (\w+)")


def home_of(target: Any) -> str:
    """What stands beside an installed definition's name in a key: its package where that is enough, else its module."""
    module: str = target.__module__
    package, path = module.partition(".")[0], owners.defined_in(target)
    if path is None or package == module or package.startswith(modules.PREFIX) or owners.is_builtin(path):
        return package
    foremost = _foremost_files(package, target.__qualname__.partition(".")[0])
    # A definition may give a subpackage that exports it as its module.
    own = path.parent if path.name == "__init__.py" else path
    return package if len(foremost) < 2 and all(file.is_relative_to(own) for file in foremost) else module


@functools.cache
def _foremost_files(package: str, name: str) -> list[Path]:
    """Of the package's files that define a name, those that give it the shortest public path."""
    ranks = {}
    for root in map(Path, getattr(sys.modules.get(package), "__path__", ())):
        for file in _files_by_name(root).get(name.encode(), ()):
            parts = _exporter(root, file, name).relative_to(root).parts
            is_private = any(part.startswith("_") for part in parts)
            ranks[file] = (is_private, len(parts))
    return [file for file, rank in ranks.items() if rank == min(ranks.values())]


@functools.cache
def _files_by_name(root: Path) -> dict[bytes, list[Path]]:
    """For each name, the files in a folder that define it at their top level."""
    found: dict[bytes, list[Path]] = {}
    for file in root.rglob("*.py"):
        if "tests" not in file.parts[len(root.parts) :]:
            for name in _DEFINITION.findall(b"\n" + file.read_bytes()):
                found.setdefault(name, []).append(file)
    return found


def _exporter(root: Path, file: Path, name: str) -> Path:
    """The outermost module or folder to which a name is handed up: `nn` for `Linear` in `nn/modules/linear.py`."""
    place = file.parent if file.name == "__init__.py" else file
    for folder in [folder for folder in place.parents if folder.is_relative_to(root)]:
        ending = "." + ".".join(place.relative_to(folder).with_suffix("").parts)
        sources = [module for module, taken in _imports(folder / "__init__.py") if taken in (name, "*")]
        if any(f".{module}".endswith(ending) for module in sources):
            place = folder
    return place


@functools.cache
def _imports(file: Path) -> set[tuple[str, str]]:
    """Each name that a file imports, after the module that it comes from."""
    nodes = ast.walk(ast.parse(file.read_bytes())) if file.is_file() else ()
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return {(str(node.module), alias.name) for node in imports for alias in node.names}
