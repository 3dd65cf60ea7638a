"""Hashing code that has no file of its own to hash: a notebook's cells, a script, a function's locals."""

from __future__ import annotations

import ast
import dis
import functools
import hashlib
import inspect
import io
import pickle
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xarray as xr
from pydantic import BaseModel

from pipeline.arrays import serial
from pipeline.usercode import files, imported, namesakes, owners, syntax
from pipeline.usercode.owners import is_users_own

_BOOKKEEPING = ("__annotate", "_abc_", "model_config", "model_post_init", "model_fields", "model_computed_fields")
"""Members that are no code. Python 3.14's `__annotate_func__` refers to the whole class, its caches included."""


def digest(target: Any) -> str:
    """Hash a class or function with every function, class and value that it refers to, as they are now."""
    return serial.digest(_Walk(target).describe(target))


def reached(target: Any) -> list[Any]:
    """The functions, classes, modules and other objects that go into its digest."""
    walk = _Walk(target)
    walk.describe(target)
    return list(walk.seen.values())


def has_more_than_variables(data: xr.Dataset) -> bool:
    """Whether its items as a mapping leave something out: its attributes, or coordinates that no variable has."""
    attached = {name for array in data.data_vars.values() for name in array.coords}
    return bool(data.attrs or data.coords.keys() - attached)


class _Walk:
    def __init__(self, root: Any) -> None:
        self._root = root
        self.seen: dict[int, Any] = {}

    def describe(self, value: Any) -> Any:
        if value is None or isinstance(value, str | bool | int | float):
            return value
        if isinstance(value, tuple):
            return [self.describe(item) for item in value]
        if id(value) in self.seen:
            return ["again", list(self.seen).index(id(value))]
        self.seen[id(value)] = value
        match value:
            case list():
                return ["list", *map(self.describe, value)]
            case set() | frozenset():
                return ["set", *sorted(serial.digest(_Walk(None).describe(item)) for item in value)]
            case xr.Dataset() if has_more_than_variables(value):
                return ["dataset", self.describe((dict(value.data_vars), dict(value.coords), value.attrs))]
            case Mapping():
                return ["mapping", *map(self.describe, value.items())]
            case np.ndarray() | xr.DataArray() if value.dtype != "O":
                return serial.digest(value)
            case ModuleType():
                path = owners.file_of(value)
                return files.hash_file(path).identity if path and owners.is_users(path) else value.__name__
            case staticmethod() | classmethod():
                return self.describe(value.__func__)
            case MethodType():
                return self.describe((value.__func__, value.__self__))
            case property():
                return self.describe((value.fget, value.fset))
            case functools.cached_property():
                return self.describe(value.func)
            case functools.partial():
                return self.describe((value.func, value.args, value.keywords))
            case type() | FunctionType():
                return self._definition(value)
        return self._instance(value)

    def _definition(self, target: Any) -> Any:
        if not is_users_own(target):
            name = [namesakes.home_of(target), target.__qualname__]
            cells = target.__closure__ if _is_made_by_a_library(target) else None
            return [*name, self.describe(tuple(map(_contents, cells)))] if cells else name
        if target is not self._root and (hashed := files.hash_definition(target)):
            return hashed.identity
        if isinstance(target, type):
            members = {
                name: member
                for name, member in vars(target).items()
                if not name.startswith(_BOOKKEEPING) and (not name.endswith("__") or _is_written(member))
            }
            return [
                target.__name__,
                self.describe(target.__bases__),
                self.describe(dict(sorted(members.items()))),
            ]
        if target.__module__ != target.__globals__.get("__name__") and hasattr(target, "__wrapped__"):
            return self.describe(target.__wrapped__)  # a library's decorator
        scope = {name: target.__globals__[name] for name in _globals(target.__code__) if name in target.__globals__}
        for name, cell in zip(target.__code__.co_freevars, target.__closure__ or (), strict=True):
            scope[name] = _contents(cell)
        defaults = (target.__defaults__, target.__kwdefaults__)
        parts = [_body(target), self.describe(defaults), self.describe(dict(sorted(scope.items())))]
        return [*parts, files.hash_imports(_imports(target.__code__))]

    def _instance(self, value: Any) -> Any:
        if isinstance(value, BaseModel):
            return self.describe((type(value), dict(value)))
        if hasattr(value, "detach") and hasattr(value, "numpy"):  # a tensor's pickle holds its address
            return self.describe(value.detach().cpu().double().numpy())
        if hasattr(value, "__wrapped__"):
            return self.describe(value.__wrapped__)
        if hasattr(value, "__dict__") and (is_users_own(type(value)) or hasattr(value, "state_dict")):
            return self.describe((type(value), vars(value)))
        return self._pickled(value)

    def _pickled(self, value: Any) -> str:
        """The digest of a library's object, which may hold functions and classes of the user's."""
        stream = io.BytesIO()
        try:
            _Pickler(stream, self).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:  # a lock, a file, a connection
            kind = type(value)
            holds_no_value = kind.__module__ in ("_thread", "threading") or inspect.isdatadescriptor(value)
            if not holds_no_value:
                warnings.warn(
                    f"your code uses a {kind.__module__}.{kind.__qualname__} that cannot be part of a key ({error}), "
                    "so a change to it reruns nothing; make it inside your code, from fields of the stage",
                    stacklevel=1,
                )
            return kind.__qualname__
        return hashlib.sha256(stream.getvalue()).hexdigest()


class _Pickler(pickle.Pickler):
    """Pickle writes a function or a class as its name. This writes its digest where the name does not tell its code."""

    def __init__(self, stream: io.BytesIO, walk: _Walk) -> None:
        super().__init__(stream, protocol=4)
        self._walk = walk

    def persistent_id(self, value: Any) -> str | None:
        if not isinstance(value, type | FunctionType):
            return None
        is_yet_to_be_described = is_users_own(value) and id(value) not in self._walk.seen
        has_no_name = "<" in value.__qualname__  # `<lambda>` or `<locals>`
        return serial.digest(self._walk.describe(value)) if is_yet_to_be_described or has_no_name else None


def _is_made_by_a_library(target: Any) -> bool:
    """Whether it is a function that an installed one has returned. All of those have one name."""
    path = owners.defined_in(target)
    return (
        isinstance(target, FunctionType)
        and "<locals>" in target.__qualname__
        and not (path and owners.is_builtin(path))
    )


def _is_written(member: Any) -> bool:
    return isinstance(member, FunctionType) and is_users_own(member)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _globals(block: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(block):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals(instruction.argval)


def _imports(block: CodeType) -> Iterator[str]:
    module = ""
    for instruction in dis.get_instructions(block):
        if instruction.opname == "IMPORT_NAME" and (module := instruction.argval):
            yield module
        elif instruction.opname == "IMPORT_FROM" and module:
            yield f"{module}.{instruction.argval}"
        elif isinstance(instruction.argval, CodeType):
            yield from _imports(instruction.argval)


@functools.lru_cache(maxsize=1024)
def _source_digest(block: CodeType) -> str | None:
    try:
        statements = ast.parse(textwrap.dedent(inspect.getsource(block))).body
    except (OSError, SyntaxError, TypeError):
        return None
    named = isinstance(statements[0], ast.FunctionDef) and statements[0].name == block.co_name
    return syntax.digest(statements) if named else None


def _body(function: FunctionType) -> Any:
    """The source where there is any; else the bytecode, which holds for one Python version only."""
    return _source_digest(function.__code__) or imported.bytecode(function.__code__)
