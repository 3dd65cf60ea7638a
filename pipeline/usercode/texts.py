"""The texts in a user's code, among which are the names of the files and the variables that it reads."""

from __future__ import annotations

import ast
import os
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from pipeline.usercode import files, imported, live, owners, syntax

_ENVIRONMENT = {"environ", "getenv", "expandvars"}
_WRITERS = {"save", "savefig", "savetxt", "savez", "savez_compressed", "to_csv", "to_json", "to_netcdf", "to_parquet"}


@dataclass(frozen=True)
class Texts:
    texts: frozenset[str] = frozenset()
    folders: frozenset[Path] = frozenset()
    """The folders that the code lies in."""
    reads_environment: bool = False

    def __or__(self, other: Texts) -> Texts:
        reads_environment = self.reads_environment or other.reads_environment
        return Texts(self.texts | other.texts, self.folders | other.folders, reads_environment)


def texts_of(target: Any) -> Texts:
    """The texts in all the code that stands for a class or a function of the user's in its key."""
    if hashed := files.hash_definition(target):
        return _in_files(hashed.statements)
    found = Texts()
    for value in live.reached(target):
        if isinstance(value, ModuleType) and (path := owners.file_of(value)) and owners.is_users(path):
            found |= _in_files(files.hash_file(path).statements)
        elif isinstance(value, type | FunctionType) and owners.is_users_own(value):
            hashed = files.hash_definition(value)
            found |= _in_files(hashed.statements) if hashed else _in_function(value)
    return found


def _in_files(statements: files.Statements) -> Texts:
    nodes = [node for own in statements.values() for statement in own for node in ast.walk(statement)]
    destinations = {inner for node in nodes for place in _destinations(node) for inner in ast.walk(place)}
    constants = (node for node in nodes if isinstance(node, ast.Constant) and node not in destinations)
    texts = {node.value for node in constants if isinstance(node.value, str)}
    # `Path(__file__).with_suffix(".yaml")` names a file after the module.
    texts |= {path.stem + text for path in statements for text in texts if text.startswith(".")}
    names = {syntax.name_in(node) for node in nodes}
    return Texts(frozenset(texts), frozenset(path.parent for path in statements), bool(names & _ENVIRONMENT))


def _destinations(node: ast.AST) -> list[ast.expr]:
    """If it is a call that overwrites a file, the expression that names the file. Such a file is no setting."""
    if not isinstance(node, ast.Call):
        return []
    name, owner = syntax.name_in(node.func), [node.func.value] if isinstance(node.func, ast.Attribute) else []
    if name in ("write_text", "write_bytes"):
        return owner
    if name == "save" and list(map(syntax.name_in, owner)) == ["torch"]:
        return node.args[1:2]
    if name == "open":
        modes = [*node.args[1:2], *(keyword.value for keyword in node.keywords if keyword.arg == "mode")]
        overwrites = any(isinstance(mode, ast.Constant) and mode.value in ("w", "wb", "wt") for mode in modes)
        return node.args[:1] if overwrites else []
    return node.args[:1] if name in _WRITERS else []


def _in_function(function: Any) -> Texts:
    """The texts in a function of a notebook or a script. A class there has no code but its functions."""
    if not isinstance(function, FunctionType):
        return Texts()
    blocks = list(imported.blocks_in(function.__code__))
    names = {name for block in blocks for name in block.co_names}
    values = [constant for block in blocks for constant in block.co_consts]
    values += [function.__globals__.get(name) for name in names]
    texts = frozenset(str(value) for value in values if isinstance(value, str | Path))
    folder = Path(os.path.abspath(function.__code__.co_filename)).parent
    return Texts(texts, frozenset([folder]), bool(names & _ENVIRONMENT))
