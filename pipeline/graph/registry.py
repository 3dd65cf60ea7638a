"""What a `use` refers to: an entry point's name, `package.module:Name`, or `file.py:Name`."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
from pathlib import Path
from typing import Any

from pipeline.errors import ConfigError, PipelineError, suggest
from pipeline.graph import usercode


@functools.cache
def installed(group: str) -> dict[str, str]:
    """The names of one kind of component, and the `module:Name` of each."""
    return {point.name: point.value for point in _entry_points().select(group=f"chunkline.{group}")}


@functools.cache
def _entry_points() -> Any:
    return importlib.metadata.entry_points()


def resolve(group: str, use: str, folder: Path | None = None) -> Any:
    """The class or function that `use` names. Files and modules are looked for in `folder` too."""
    if ":" not in use:
        names = installed(group)
        if use not in names:
            hint = f"name the class too: {use}:Name" if use.endswith(".py") else suggest(use, names, group)
            raise ConfigError(f"'{use}' is not one of the {group}", hint=hint)
        source, _, name = names[use].partition(":")
        return getattr(importlib.import_module(source), name)
    source, _, name = use.rpartition(":")
    try:
        module = usercode.load(source, folder or Path.cwd())
    except PipelineError:
        raise
    except Exception as error:
        raise ConfigError(f"importing {source} failed: {usercode.describe(error)}") from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__]
        raise ConfigError(f"{source} has no '{name}'", hint=suggest(name, own, "names it defines")) from None
