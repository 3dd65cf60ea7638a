"""The identity of a component's code.

| Where it is defined | What stands for it |
|---|---|
| in this package | its explicit `version` |
| in an installed package | its own `version`, else the package's |
| at the top level of a user's file | the statements it can reach, and the user's modules they import |
| in a notebook, a script or a function | its functions, and the values they refer to |
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.metadata
import inspect
import sys
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.errors import ConfigError
from pipeline.graph import loaded, syntax, usercode

Identity = dict[str, str]
"""Digests or versions, by the file or package that each stands for."""

_snapshots: weakref.WeakKeyDictionary[Any, tuple[Identity, dict[Path, bytes]]] = weakref.WeakKeyDictionary()


def identify(target: Any) -> Identity:
    """Identify a class or a function."""
    from pipeline.graph import live

    path = _file(target)
    if is_users(target):
        return hash_definition(target) or {target.__name__: live.digest(target)}
    package = target.__module__.partition(".")[0]
    if path is not None and usercode.is_builtin(path):
        return {"version": str(getattr(target, "version", 1))}
    if isinstance(vars(target).get("version"), int):
        return {package: str(target.version)}
    return {package: _package_version(package)}


def is_users(target: Any) -> bool:
    """Whether a class or function is the user's own, and so may be edited at any time."""
    name = getattr(target, "__module__", None) or "builtins"
    path = _file(target)
    return usercode.is_users(path) if path else name.partition(".")[0] not in sys.stdlib_module_names


def snapshot(target: Any) -> None:
    """Hash a definition's files as it is loaded, so that a later edit cannot stand for it."""
    with contextlib.suppress(ConfigError):  # raised again when a key is made
        hash_definition(target)


def hash_definition(target: Any) -> Identity | None:
    """The identity of a class or function at the top level of a user's file; None for any other."""
    module, path = sys.modules.get(target.__module__), _file(target)
    with contextlib.suppress(OSError, SyntaxError):
        if target in _snapshots:
            identity, sources = _snapshots[target]
            replaced = getattr(module, target.__name__, None) is not target  # by a reload; it keeps its own identity
            if replaced or all(loaded.source_of(f, module if f == path else None) == s for f, s in sources.items()):
                usercode.hashed_files.update({} if replaced else sources)
                return identity
        if path and is_users(target) and _is_top_level(target, loaded.parse(loaded.source_of(path, module))):
            _snapshots[target] = _hash(path, target.__name__, module)
    return _snapshots[target][0] if target in _snapshots else None


def hash_files(path: Path) -> Identity:
    """Hash a file, and the user's modules that it imports."""
    return _hash(path, None, None)[0]


def _hash(path: Path, name: str | None, module: ModuleType | None) -> tuple[Identity, dict[Path, bytes]]:
    """The identity of what `name` in a file can reach (or of all of it), and the sources that went into it."""
    sources = {path: loaded.source_of(path, module)}
    tree = loaded.parse(sources[path])

    def is_own(statement: ast.stmt) -> bool:
        return isinstance(statement, ast.Import | ast.ImportFrom) and any(_imported([statement], path))

    found = {path: syntax.reachable(tree, name, is_own) if name else tree.body}
    pending = [path]
    while pending:
        importer = pending.pop()
        for file in _imported(found[importer], importer):
            if file not in sources:
                sources[file] = loaded.source_of(file)
            whole = loaded.parse(sources[file]).body
            if found.get(file) != whole:
                found[file] = whole
                pending.append(file)
    usercode.hashed_files.update(sources)
    digests: dict[str, list[str]] = {}
    for file, statements in found.items():
        label = f"{file.parent.name}/{file.name}" if file.name == "__init__.py" else file.name
        digests.setdefault(label, []).append(syntax.digest(statements))
    return {label: "+".join(sorted(digests[label])) for label in sorted(digests)}, sources


def hash_imports(modules: Iterable[str]) -> Identity:
    """Hash those of some modules that are the user's, for code that has no file of its own."""
    statements: list[ast.stmt] = [ast.Import([ast.alias(name)]) for name in modules]
    files = dict.fromkeys(_imported(statements, Path.cwd() / "__main__.py"))
    return {label: digest for file in files for label, digest in hash_files(file).items()}


def _file(target: Any) -> Path | None:
    module = getattr(target, "__module__", None)
    return None if module in ("__main__", "__mp_main__") else usercode.file_of(sys.modules.get(module or ""))


def _is_top_level(target: Any, tree: ast.Module) -> bool:
    """Whether a statement of its file defines it, rather than a call that could take any arguments."""
    kinds = ast.ClassDef if inspect.isclass(target) else ast.FunctionDef
    defined = any(isinstance(node, kinds) and node.name == target.__name__ for node in tree.body)
    return defined and bool(target.__qualname__ == target.__name__)


def _imported(statements: list[ast.stmt], importer: Path) -> Iterator[Path]:
    """The user's files that the statements import, found without running them."""
    root = importer.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    folders = [
        importer.parent,
        root,
        *usercode.search_folders(),
        *(Path(entry).absolute() for entry in sys.path),
    ]
    for dots, dotted in syntax.imports(statements):
        parts = dotted.split(".")
        bases = [importer.parents[min(dots, len(importer.parents)) - 1]] if dots else folders
        if not dots and (known := usercode.file_of(sys.modules.get(parts[0]))) and usercode.is_users(known):
            bases = [known.parents[known.name == "__init__.py"], *bases]
        for base in bases:
            stems = [base.joinpath(*parts[: depth + 1]) for depth in range(len(parts))]
            files = [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py"))]
            files += [base / "__init__.py"] if dots else []
            if own := [file for file in files if file.is_file() and usercode.is_users(file)]:
                if not dots:
                    usercode.hashed_roots.pop(base, None)
                    usercode.hashed_roots[base] = None
                yield from own
                break


@functools.cache
def _package_version(package: str) -> str:
    version = getattr(sys.modules.get(package), "__version__", None)
    if version is None and package not in sys.stdlib_module_names:
        names = importlib.metadata.packages_distributions().get(package, [])
        version = importlib.metadata.version(names[0]) if names else None
    return str(version).partition("+")[0]  # a CPU and a CUDA build of torch are one version
