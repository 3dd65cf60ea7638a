"""Lazy exports, read from the imports that a package shows to type checkers, so that there is one list."""

from __future__ import annotations

import ast
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def lazy_exports(package: str, file: str) -> tuple[list[str], Callable[[str], Any]]:
    """A package's `__all__` and `__getattr__`, from its indented `from module import X as X` lines."""
    nodes = ast.walk(ast.parse(Path(file).read_bytes()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.col_offset]
    homes = {alias.name: str(node.module) for node in imports for alias in node.names if alias.asname == alias.name}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module '{package}' has no attribute '{name}'")
        home = importlib.import_module(homes[name])
        # Another package may export it lazily in turn. Otherwise, what its home lacks is a module.
        is_member = name in vars(home) or (name in vars(home).get("__all__", ()) and home.__name__ != package)
        value = getattr(home, name) if is_member else importlib.import_module(f"{homes[name]}.{name}")
        setattr(sys.modules[package], name, value)
        return value

    return sorted(homes), find
