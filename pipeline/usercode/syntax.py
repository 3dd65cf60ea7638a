"""Python source reduced to what it does: no comments, docstrings or layout, alike on every Python version."""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_REFLECTION = {"globals", "eval", "exec", "modules", "__subclasses__", "__init_subclass__", "metaclass"}


def digest(statements: list[ast.stmt]) -> str:
    return hashlib.sha256(ascii(_canonical(statements)).encode()).hexdigest()[:32]


def reachable(module: ast.Module, name: str, is_own: Callable[[ast.stmt], bool]) -> list[ast.stmt]:
    """The top-level statements that can affect `name`, so that editing a model spares the stage beside it.

    Only plain definitions, constants and imports of installed packages are ever left out, and none
    of those in a module that looks names up at run time. `is_own` tells imports of the user's modules.
    """
    body = [statement for statement in module.body if not _is_main_guard(statement)]
    if _REFLECTION & set(_mentions(module)):
        return body
    binds = [set() if is_own(statement) else _removable_names(statement) for statement in body]
    kept = {i for i, names in enumerate(binds) if not names or name in names}
    pending = list(kept)
    while pending:
        used = set(_mentions(body[pending.pop()]))
        reached = [i for i, names in enumerate(binds) if i not in kept and names & used]
        kept.update(reached)
        pending += reached
    used = {word for i in kept for word in _mentions(body[i])} | {name}
    return [_narrow(body[i], used) if binds[i] else body[i] for i in sorted(kept)]


def imports(statements: list[ast.stmt]) -> Iterator[tuple[int, str]]:
    """Every module that the statements may import, with its number of leading dots."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)
        elif isinstance(node, ast.Call) and "import_module" in set(_mentions(node.func)):
            yield from ((0, str(name.value)) for name in node.args[:1] if isinstance(name, ast.Constant))


def name_in(node: ast.AST) -> str | None:
    """The name, the attribute or the imported name that a node is."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
            return name
    return None


def _removable_names(statement: ast.stmt) -> set[str]:
    """The names that a statement binds, if binding them is all that it does."""
    if isinstance(statement, _DEFINITIONS):
        harmless = {"dataclass", "dataclasses", "final", "typing", "torch", "no_grad", "frozen"}
        decorators = {word for decorator in statement.decorator_list for word in _mentions(decorator)}
        return {statement.name} if decorators <= harmless else set()
    if isinstance(statement, ast.Import | ast.ImportFrom):
        names = set(map(_bound, statement.names))
        return set() if "*" in names else names
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        calls = any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(statement))
        if not calls and all(isinstance(target, ast.Name) for target in targets):
            return {word for target in targets for word in _mentions(target)}
    return set()


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _narrow(statement: ast.stmt, used: set[str]) -> ast.stmt:
    """`from library import a, b` without the names that only other code in the file needs."""
    if not isinstance(statement, ast.ImportFrom):
        return statement
    names = sorted((alias for alias in statement.names if _bound(alias) in used), key=_bound)
    return ast.ImportFrom(statement.module, names, statement.level)


def _mentions(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute) and node.attr in (*_REFLECTION, "import_module"):
            yield node.attr
        elif isinstance(node, ast.FunctionDef) and node.name in _REFLECTION:
            yield node.name
        elif isinstance(node, ast.keyword) and node.arg == "metaclass":
            yield node.arg


def _is_main_guard(statement: ast.stmt) -> bool:
    return (
        isinstance(statement, ast.If)
        and not statement.orelse
        and ast.unparse(statement.test) == "__name__ == '__main__'"
    )


def _is_filler(node: Any) -> bool:
    """Docstrings and `pass`."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _canonical(node: Any) -> Any:
    if isinstance(node, list):
        return [_canonical(item) for item in node if not _is_filler(item)]
    if isinstance(node, ast.Constant):
        return type(node.value).__name__, node.value
    if isinstance(node, ast.JoinedStr):
        pieces = [part for part in node.values if not (isinstance(part, ast.Constant) and part.value == "")]
        return "JoinedStr", _canonical(pieces)
    if not isinstance(node, ast.AST):
        return node
    # Newer versions add fields, which are empty for code that older ones can parse.
    fields = ((name, _canonical(value)) for name, value in sorted(ast.iter_fields(node)) if name != "ctx")
    return type(node).__name__, [(name, value) for name, value in fields if value is not None and value != []]
