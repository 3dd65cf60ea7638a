"""What a `use` refers to: an entry point's name, `package.module:Name`, or `file.py:Name`."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
from pathlib import Path
from typing import Any

from pipeline.errors import ConfigError, PipelineError, suggest
from pipeline.usercode import modules, owners

_TORCH_HOMES = {"optimizers": ("torch.optim", "Optimizer"), "schedulers": ("torch.optim.lr_scheduler", "LRScheduler")}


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
        if use not in names and group in _TORCH_HOMES:
            return _from_torch(group, use)
        if use not in names:
            hint = f"name the class too: {use}:Name" if use.endswith(".py") else suggest(use, names, group)
            raise ConfigError(f"'{use}' is not one of the {group}", hint=hint)
        source, _, name = names[use].partition(":")
        return getattr(importlib.import_module(source), name)
    source, _, name = use.rpartition(":")
    try:
        module = modules.load(source, folder or Path.cwd())
    except PipelineError:
        raise
    except (Exception, SystemExit) as error:  # a script's argparse exits
        raise ConfigError(f"importing {source} failed: {owners.describe_error(error)}") from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__]
        moved = "it was defined in a script or notebook: move it to a file of its own, and import it from there"
        hint = moved if source == "__main__" else suggest(name, own, "names it defines")
        raise ConfigError(f"{source} has no '{name}'", hint=hint) from None


def _from_torch(group: str, use: str) -> Any:
    """`MultiStepLR`, `multi_step_lr` and `multi_step` are one name."""

    def plain(name: str) -> str:
        return name.lower().replace("_", "").removesuffix("lr")

    if own := [name for name in installed(group) if name == use.lower()]:
        return resolve(group, own[0])
    module = importlib.import_module(_TORCH_HOMES[group][0])
    base = getattr(module, _TORCH_HOMES[group][1])
    found = {name: item for name, item in vars(module).items() if isinstance(item, type) and base in item.__mro__[1:]}
    found = {name: item for name, item in found.items() if not name.startswith("_")}
    for name, item in found.items():
        if plain(name) == plain(use):
            return item
    names = {*installed(group), *(name for name in found if name.lower() not in installed(group))}
    raise ConfigError(f"'{use}' is not one of the {group}", hint=suggest(use, names, group))
