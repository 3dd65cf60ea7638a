"""The identity of a component's code.

| Where it is defined | What stands for it |
|---|---|
| in this package | its explicit `version` |
| in an installed package | its own `version`, else the package's |
| at the top level of a user's file | the statements it can reach, and the user's modules they import |
| in a notebook, a script or a function | its functions, and the values they refer to |
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import sys
from pathlib import Path
from types import FunctionType
from typing import Any

from pipeline.errors import ConfigError
from pipeline.usercode import live, modules, namesakes, owners
from pipeline.usercode.files import Identity, hash_definition


def identify(target: Any) -> Identity:
    """Identify a class or a function."""
    path = owners.defined_in(target)
    if owners.is_users_own(target):
        hashed = hash_definition(target)
        return hashed.identity if hashed else {target.__name__: live.digest(target)}
    package = target.__module__.partition(".")[0]
    if path is not None and owners.is_builtin(path):
        return {"version": str(getattr(target, "version", 1))}
    home = namesakes.home_of(target)
    if isinstance(vars(target).get("version"), int):
        return {home: str(target.version)}
    if package.startswith(modules.PREFIX):  # it lies in a catalog's folder, and was named by its file
        home = package = target.__module__.split(".")[1]
    identity = {home: _package_version(package, path)}
    if isinstance(target, FunctionType) and "." in target.__qualname__:  # it lies in a class, or a function made it
        identity[target.__qualname__] = live.digest(target)
    return identity


def snapshot(target: Any) -> None:
    """Hash a definition's files as it is loaded, so that a later edit cannot stand for it."""
    with contextlib.suppress(ConfigError):  # raised again when a key is made
        hash_definition(target)


@functools.cache
def _package_version(package: str, path: Path | None) -> str:
    version = getattr(sys.modules.get(package), "__version__", None)
    if version is None and package not in sys.stdlib_module_names:
        if names := importlib.metadata.packages_distributions().get(package):
            version = importlib.metadata.version(names[0])
        elif path and (distribution := owners.distribution_of(path)):  # a catalog's folder is not on `sys.path`
            version = distribution.version
    return str(version).partition("+")[0]  # a CPU and a CUDA build of torch are one version
