"""Hashing the top level of users' files: the statements that a definition can reach, and the modules they import."""

from __future__ import annotations

import ast
import contextlib
import inspect
import sys
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from pipeline.usercode import imported, modules, owners, syntax

Identity = dict[str, str]
"""Digests or versions, by the file or package that each stands for."""

Statements = dict[Path, list[ast.stmt]]
"""The statements that were hashed, by file."""


class Hashed(NamedTuple):
    identity: Identity
    sources: dict[Path, bytes]
    """The files that went into it, as they were run."""
    statements: Statements


_snapshots: weakref.WeakKeyDictionary[Any, Hashed] = weakref.WeakKeyDictionary()


def hash_definition(target: Any) -> Hashed | None:
    """Hash a class or function at the top level of a user's file. It gives None for any other."""
    module, path = sys.modules.get(target.__module__), owners.defined_in(target)
    with contextlib.suppress(OSError, SyntaxError):
        if known := _snapshots.get(target):
            if getattr(module, target.__name__, None) is not target:  # a reload has replaced it, but not its code
                return known
            if all(imported.source_of(f, module if f == path else None) == s for f, s in known.sources.items()):
                modules.hashed_files.update(known.sources)
                return known
        if path and owners.is_users_own(target):
            tree = imported.parse(imported.source_of(path, module))
            if _is_top_level(target, tree):
                _snapshots[target] = _hash(path, target.__name__, module)
    return _snapshots.get(target)


def hash_file(path: Path) -> Hashed:
    """Hash all of a file, and the user's modules that it imports."""
    return _hash(path, None, None)


def _hash(path: Path, name: str | None, module: ModuleType | None) -> Hashed:
    """Hash what `name` in a file can reach, or without a name all of the file."""
    sources = {path: imported.source_of(path, module)}
    tree = imported.parse(sources[path])

    def is_own(statement: ast.stmt) -> bool:
        return isinstance(statement, ast.Import | ast.ImportFrom) and any(_imported([statement], path))

    hashed = {path: syntax.reachable(tree, name, is_own) if name else tree.body}
    pending = [path]
    while pending:
        importer = pending.pop()
        for file in _imported(hashed[importer], importer):
            if file not in sources:
                sources[file] = imported.source_of(file)
            whole = imported.parse(sources[file]).body
            if hashed.get(file) != whole:
                hashed[file] = whole
                pending.append(file)
    modules.hashed_files.update(sources)
    digests: dict[str, list[str]] = {}
    for file, statements in hashed.items():
        label = f"{file.parent.name}/{file.name}" if file.name == "__init__.py" else file.name
        digests.setdefault(label, []).append(syntax.digest(statements))
    return Hashed({label: "+".join(sorted(digests[label])) for label in sorted(digests)}, sources, hashed)


def hash_imports(names: Iterable[str]) -> Identity:
    """Hash those of some modules that are the user's, for code that has no file of its own."""
    statements: list[ast.stmt] = [ast.Import([ast.alias(name)]) for name in names]
    files = dict.fromkeys(_imported(statements, Path.cwd() / "__main__.py"))
    return {label: digest for file in files for label, digest in hash_file(file).identity.items()}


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
        *modules.search_folders(),
        *(Path(entry).absolute() for entry in sys.path),
    ]
    for dots, dotted in syntax.imports(statements):
        parts = dotted.split(".")
        bases = [importer.parents[min(dots, len(importer.parents)) - 1]] if dots else folders
        if not dots and (known := owners.file_of(sys.modules.get(parts[0]))) and owners.is_users(known):
            bases = [known.parents[known.name == "__init__.py"], *bases]
        for base in bases:
            stems = [base.joinpath(*parts[: depth + 1]) for depth in range(len(parts))]
            files = [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py"))]
            files += [base / "__init__.py"] if dots else []
            if present := [file for file in files if file.is_file()]:  # as in Python, it hides any further on
                users_files = [file for file in present if owners.is_users(file)]
                if users_files and not dots:
                    modules.hashed_roots.pop(base, None)
                    modules.hashed_roots[base] = None
                yield from users_files
                break
