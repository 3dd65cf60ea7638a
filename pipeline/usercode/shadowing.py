"""A user's own `stages/` folder or `stages.py`, beside the installed package of that name.

Their files are loaded under a private package. Each import of theirs that says `stages` is pointed there if their
folder has what it asks for, and is otherwise left to find the installed package.
"""

from __future__ import annotations

import ast
from pathlib import Path

NAME = "stages"


def holds(folder: Path, module: str) -> bool:
    """Whether `module` is `stages` or lies below it, and the user's folder has it."""
    parts = module.split(".")
    stem = folder.joinpath(*parts)
    return parts[0] == NAME and (Path(f"{stem}.py").is_file() or stem.is_dir())


class Redirect(ast.NodeTransformer):
    def __init__(self, folder: Path, package: str, importer: Path) -> None:
        self._folder, self._package = folder, package
        files = [folder / NAME / "__init__.py", folder / f"{NAME}.py"]
        # In these files themselves, `from stages import Fetch` can only mean the installed one.
        top_file = next((file for file in files if file.is_file() and file != importer), None)
        self._names = _bound_names(top_file) if top_file else set()

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt | list[ast.stmt]:
        module = node.module or ""
        if node.level or not holds(self._folder, module):
            return node
        return [
            ast.copy_location(ast.ImportFrom(self._home(module, alias.name), [alias], 0), node) for alias in node.names
        ]

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        for alias in node.names:
            if not holds(self._folder, alias.name) or (alias.name == NAME and not self._names):
                statements.append(ast.Import([alias]))
                continue
            statements.append(ast.Import([ast.alias(f"{self._package}.{alias.name}", alias.asname)]))
            if not alias.asname:
                statements.append(ast.ImportFrom(self._package, [ast.alias(NAME)], 0))
        return [ast.copy_location(statement, node) for statement in statements]

    def _home(self, module: str, name: str) -> str:
        theirs = module != NAME or bool({name, "*"} & self._names) or holds(self._folder, f"{NAME}.{name}")
        return f"{self._package}.{module}" if theirs else module


def _bound_names(path: Path) -> set[str]:
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names
