"""The source that a user's module was run from, which an edit on disk does not change.

A key made from the edited file would name the old code's results after the new code, for good.
"""

from __future__ import annotations

import ast
import dis
import functools
import importlib.machinery
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pipeline.errors import ConfigError
from pipeline.usercode import modules, owners

_SCALARS = (str, bytes, bool, int, float)
_first_seen: dict[Path, tuple[Any, bytes]] = {}
"""For modules that Python's own loader imported: their spec, which a reload replaces, and their source."""


def source_of(path: Path, module: ModuleType | None = None) -> bytes:
    """What runs when this file's code is called. Raises if that is neither the file nor any version seen of it."""
    module = module or _module_of(path)
    if module is None:
        return path.read_bytes()
    if (loaded := modules.loaded_source(module)) is not None:
        return loaded
    spec, source = _first_seen.get(path, (None, b""))
    if spec is None or spec is not module.__spec__:
        source = path.read_bytes()
        if _edited_lately(path) and not _agrees(module, path, source):
            raise _stale(f"{path.name} has changed since it was imported", module)
        _first_seen[path] = module.__spec__, source
    _check_borrowed_names(module, path, source)
    return source


@functools.lru_cache(maxsize=256)
def parse(source: bytes) -> ast.Module:
    return ast.parse(source)


def bytecode(block: CodeType) -> Any:
    """What a function does, without its lines and docstring. It holds for one Python version only."""

    def argument(value: Any) -> Any:
        if isinstance(value, CodeType):
            return bytecode(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    steps = [step for step in dis.get_instructions(block) if step.opname != "NOP"]
    return [block.co_varnames, [(step.opname, argument(step.argval)) for step in steps]]


def _module_of(path: Path) -> ModuleType | None:
    text = str(path)
    candidates = [m for m in list(sys.modules.values()) if type(m) is ModuleType and vars(m).get("__file__") == text]
    return min((m for m in candidates if m.__spec__), key=lambda m: m.__name__.startswith(modules.PREFIX), default=None)


def _edited_lately(path: Path) -> bool:
    return path.is_file() and path.stat().st_mtime > _started() - 2  # the start is known to a second


@functools.cache
def _started() -> float:
    import psutil  # type: ignore[import-untyped, unused-ignore]

    return float(psutil.Process().create_time())


def _agrees(module: ModuleType, path: Path, source: bytes) -> bool:
    """Whether a module's functions and plain constants are those of a source."""
    if type(module.__spec__ and module.__spec__.loader) is not importlib.machinery.SourceFileLoader:
        return True  # another loader, such as pytest's, may rewrite the code
    written = list(blocks_in(compile(source, path, "exec", dont_inherit=True)))
    for function in _functions(module):
        block = function.__code__
        namesakes = (bytecode(other) for other in written if other.co_qualname == block.co_qualname)
        if block.co_filename == str(path) and bytecode(block) not in namesakes:
            return False
    tree = parse(source)
    for statement in tree.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=value)):
                if _assignments(tree, name) == 1 and repr(vars(module).get(name, value)) != repr(value):
                    return False
    return True


def _check_borrowed_names(module: ModuleType, path: Path, source: bytes) -> None:
    """After `from helpers import f`, reloading `helpers` leaves the old `f` behind."""
    tree = parse(source)
    for statement in (node for node in tree.body if isinstance(node, ast.ImportFrom) and not node.level):
        lender = sys.modules.get(statement.module or "")
        file = owners.file_of(lender)
        if lender is None or file is None or not owners.is_users(file) or not _edited_lately(file):
            continue
        for alias in statement.names:
            name, now = alias.asname or alias.name, vars(lender).get(alias.name)
            held = vars(module).get(name, now)
            moved = held != now if isinstance(held, _SCALARS) else callable(held) and held is not now
            if moved and not _assignments(tree, name):
                raise _stale(f"{path.name} still has the '{name}' that {file.name} had before its reload", module)


def _assignments(tree: ast.Module, name: str) -> int:
    stores = (node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return sum(node.id == name for node in stores)


def _functions(module: ModuleType) -> Iterator[FunctionType]:
    for value in list(vars(module).values()):
        defined_here = inspect.isclass(value) and value.__module__ == module.__name__
        members = vars(value).values() if defined_here else [value]
        for member in members:
            function = member.__func__ if defined_here and isinstance(member, staticmethod | classmethod) else member
            if isinstance(function, FunctionType) and inspect.isfunction(inspect.unwrap(function)):
                yield inspect.unwrap(function)


def blocks_in(block: CodeType) -> Iterator[CodeType]:
    yield block
    for constant in block.co_consts:
        if isinstance(constant, CodeType):
            yield from blocks_in(constant)


def _stale(message: str, module: ModuleType) -> ConfigError:
    return ConfigError(message, hint=f"run importlib.reload({module.__name__}), or restart Python")
