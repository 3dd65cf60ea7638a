"""Whose code a file or a definition is: ours, an installed package's, or the user's."""

from __future__ import annotations

import csv
import functools
import importlib.machinery
import importlib.metadata
import os
import site
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

HOME = Path(__file__).resolve().parents[2]
"""The folder that holds our two packages."""


def is_builtin(path: Path) -> bool:
    return any(path.resolve().is_relative_to(HOME / package) for package in ("pipeline", "stages"))


@functools.cache
def is_users(path: Path) -> bool:
    """Whether a file is neither ours, nor Python's, nor an installed package's."""
    paths = sysconfig.get_paths()
    roots = [*(paths[key] for key in ("stdlib", "purelib", "platlib")), *site.getsitepackages()]
    if {"site-packages", "dist-packages"} & set(path.parts) or is_builtin(path):
        return False
    is_pythons = any(path.resolve().is_relative_to(Path(root).resolve()) for root in roots)
    return not is_pythons and distribution_of(path) is None


def distribution_of(path: Path) -> importlib.metadata.Distribution | None:
    """The package that an installer put a file in place for, in whichever folder: see `pip install --target`.

    The sources of an editable install are in no installer's record, and so stay the user's.
    """
    for folder in path.parents:
        for record in folder.glob("*.dist-info/RECORD"):
            if path.relative_to(folder).as_posix() in _recorded_files(record):
                return importlib.metadata.Distribution.at(record.parent)
    return None


@functools.cache
def _recorded_files(record: Path) -> frozenset[str]:
    try:
        lines = record.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:  # another user's, in a folder above the project
        return frozenset()
    return frozenset(row[0] for row in csv.reader(lines) if row)


def file_of(module: ModuleType | None) -> Path | None:
    name = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(name) if isinstance(name, str) and os.path.isabs(name) else None


def defined_in(target: Any) -> Path | None:
    """The file of a class or function; None in a script or a notebook."""
    module = getattr(target, "__module__", None)
    return None if module in ("__main__", "__mp_main__") else file_of(sys.modules.get(module or ""))


def is_users_own(target: Any) -> bool:
    """Whether a class or function is the user's own, and so may be edited at any time."""
    name = getattr(target, "__module__", None) or "builtins"
    path = defined_in(target)
    return is_users(path) if path else name.partition(".")[0] not in sys.stdlib_module_names


def is_installed(name: str) -> bool:
    spec = importlib.machinery.PathFinder.find_spec(name)
    return bool(spec and spec.origin and not is_users(Path(spec.origin)))


def describe_error(error: BaseException) -> str:
    """An exception in a line, with the last place in the user's own code that it passed through."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}:{error.lineno})"
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        if file == "<dynamic-code>":  # cloudpickle's name for code that came by value; its globals keep the real one
            file = frame.f_globals.get("__file__") or ""
        if file.endswith(".py") and is_users(Path(file)):
            place = f" ({file}:{line}, in {frame.f_code.co_name})"
    return f"{type(error).__name__}: {error}{place}"
