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

from pipeline.usercode import imported, modules, syntax

Identity = dict[str, str]
"""Digests or versions, by the file or package that each stands for."""

Statements = dict[Path, list[ast.stmt]]
"""Those that were hashed, by file."""


class _Hashed(NamedTuple):
    identity: Identity
    sources: dict[Path, bytes]
    statements: Statements


_snapshots: weakref.WeakKeyDictionary[Any, _Hashed] = weakref.WeakKeyDictionary()


def hash_definition(target: Any) -> Identity | None:
    """The identity of a class or function at the top level of a user's file; None for any other."""
    module, path = sys.modules.get(target.__module__), modules.defined_in(target)
    with contextlib.suppress(OSError, SyntaxError):
        if target in _snapshots:
            identity, sources, _ = _snapshots[target]
            replaced = getattr(module, target.__name__, None) is not target  # by a reload; it keeps its own identity
            if replaced or all(imported.source_of(f, module if f == path else None) == s for f, s in sources.items()):
                modules.hashed_files.update({} if replaced else sources)
                return identity
        if (
            path
            and modules.is_users_own(target)
            and _is_top_level(target, imported.parse(imported.source_of(path, module)))
        ):
            _snapshots[target] = _hash(path, target.__name__, module)
    return _snapshots[target].identity if target in _snapshots else None


def statements_of(target: Any) -> Statements | None:
    """Those behind `hash_definition`."""
    return _snapshots[target].statements if hash_definition(target) else None


def statements_in(path: Path) -> Statements:
    """Those behind `hash_files`."""
    return _hash(path, None, None).statements


def hash_files(path: Path) -> Identity:
    """Hash a file, and the user's modules that it imports."""
    return _hash(path, None, None).identity


def sources_of(path: Path) -> dict[Path, bytes]:
    """A file, and the user's modules that it imports, as they were run."""
    return _hash(path, None, None).sources


def _hash(path: Path, name: str | None, module: ModuleType | None) -> _Hashed:
    """The identity of what `name` in a file can reach (or of all of it), and the sources that went into it."""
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
    return _Hashed({label: "+".join(sorted(digests[label])) for label in sorted(digests)}, sources, hashed)


def hash_imports(names: Iterable[str]) -> Identity:
    """Hash those of some modules that are the user's, for code that has no file of its own."""
    statements: list[ast.stmt] = [ast.Import([ast.alias(name)]) for name in names]
    files = dict.fromkeys(_imported(statements, Path.cwd() / "__main__.py"))
    return {label: digest for file in files for label, digest in hash_files(file).items()}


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
        if not dots and (known := modules.file_of(sys.modules.get(parts[0]))) and modules.is_users(known):
            bases = [known.parents[known.name == "__init__.py"], *bases]
        for base in bases:
            stems = [base.joinpath(*parts[: depth + 1]) for depth in range(len(parts))]
            files = [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py"))]
            files += [base / "__init__.py"] if dots else []
            if present := [file for file in files if file.is_file()]:  # as in Python, it hides any further on
                users_files = [file for file in present if modules.is_users(file)]
                if users_files and not dots:
                    modules.hashed_roots.pop(base, None)
                    modules.hashed_roots[base] = None
                yield from users_files
                break
