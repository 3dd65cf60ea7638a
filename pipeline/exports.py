"""Lazy exports, read from the imports that a package shows to type checkers, so that there is one list."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def lazy_exports(package: str, file: str) -> tuple[list[str], Callable[[str], Any]]:
    """A package's `__all__` and `__getattr__`, from its indented `from module import X as X` lines."""
    lines = re.findall(r"^ +from ([\w.]+) import (\w+) as \2$", Path(file).read_text(encoding="utf-8"), re.MULTILINE)
    homes = {name: module for module, name in lines}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module '{package}' has no attribute '{name}'")
        home = importlib.import_module(homes[name])
        value = vars(home)[name] if name in vars(home) else importlib.import_module(f"{homes[name]}.{name}")
        setattr(sys.modules[package], name, value)
        return value

    return sorted(homes), find
