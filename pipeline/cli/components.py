"""The installed components and their fields, as `pipeline stages` and `pipeline schema` describe them."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import json
import textwrap
import typing
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from pipeline.catalog.convert import members, schema_for
from pipeline.catalog.importer import Importer
from pipeline.errors import ConfigError, suggest
from pipeline.graph import registry
from pipeline.graph.component import Component
from pipeline.graph.description import short_name
from pipeline.graph.stage import Stage

Kinds = dict[type[Component], dict[str, Any]]
"""For each kind of component and each name: the class or function, or its description."""

_WORDS = {str: "text", int: "integer", float: "number", bool: "true or false", type(None): "null", Any: "any"}


def installed() -> Kinds:
    """The engine's own kinds, and those that importing their components reveals."""
    loaded: Kinds = {}
    unnamed: list[type[Component]] = [Importer]  # no stage has a field of this kind
    while kinds := [kind for kind in dict.fromkeys([*_kinds(Component), *unnamed]) if kind not in loaded]:
        for kind in sorted(kinds, key=lambda kind: kind is not Stage):
            loaded[kind] = {}
            for name in sorted(registry.installed(kind.entry_points)):
                try:
                    target = registry.resolve(kind.entry_points, name)
                    schema_for(kind, target)
                    loaded[kind][name] = target
                except Exception as error:  # one broken plugin must not hide the rest
                    warnings.warn(f"'{name}' of the {kind.entry_points} cannot be loaded: {error}", stacklevel=1)
    return loaded


def _kinds(base: type[Component]) -> Iterator[type[Component]]:
    for kind in base.__subclasses__():
        yield from [kind] if "entry_points" in vars(kind) else _kinds(kind)


def fields_of(model: type[BaseModel]) -> dict[str, FieldInfo]:
    if not model.__pydantic_complete__:
        model.model_rebuild()
    return dict(sorted(model.model_fields.items(), key=lambda item: item[0] in Stage.model_fields))


@functools.cache
def field_docs(model: type[BaseModel]) -> dict[str, str]:
    """The docstring below each field. They are read here, since pydantic would parse them at every import."""
    docs = {}
    for base in reversed([base for base in model.__mro__ if issubclass(base, BaseModel) and base is not BaseModel]):
        try:
            body = typing.cast("ast.ClassDef", ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]).body
        except (OSError, TypeError, SyntaxError):  # made from a signature, or in a notebook
            continue
        for field, below in itertools.pairwise(body):
            match field, below:
                case ast.AnnAssign(target=target), ast.Expr(value=ast.Constant(value=text)):
                    docs[ast.unparse(target)] = " ".join(str(text).split())
    return docs | {name: info.description for name, info in model.model_fields.items() if info.description}


def described(names: Sequence[str]) -> Kinds:
    """The docstring and fields of the components named, or else of all, by kind."""
    kinds = installed()
    for name in names:
        if ":" in name:
            target = registry.resolve("stages", name)
            kind = next((k for k in kinds if isinstance(target, type) and issubclass(target, k)), Stage)
            kinds[kind][name] = target
        elif not any(name in targets for targets in kinds.values()):
            known = {known for targets in kinds.values() for known in targets}
            raise ConfigError(f"there is no component '{name}'", hint=suggest(name, known, "components"))
    descriptions = {
        kind: {name: _describe(kind, target) for name, target in targets.items() if name in names or not names}
        for kind, targets in kinds.items()
    }
    return {kind: components for kind, components in descriptions.items() if components}


def _describe(kind: type[Component], target: Any) -> dict[str, Any]:
    return {"doc": inspect.cleandoc(target.__doc__ or ""), "fields": _describe_fields(schema_for(kind, target))}


def _describe_fields(model: type[BaseModel], outer: tuple[type[BaseModel], ...] = ()) -> dict[str, Any]:
    """A group of settings is followed by its own fields: `checkpoint`, then `checkpoint.keep`."""
    fields = {}
    for name, info in fields_of(model).items():
        fields[name] = {"type": _type_name(info.annotation), "doc": field_docs(model).get(name, "")}
        if not info.is_required():
            default = info.get_default(call_default_factory=True)
            fields[name]["default"] = json.dumps(default, default=_default_name, ensure_ascii=False).replace('"', "")
        for step, group in _groups(info.annotation):
            if group not in outer:
                inner = _describe_fields(group, (*outer, group))
                fields |= {f"{name}{step}.{key}": field for key, field in inner.items()}
    return fields


def _groups(annotation: Any) -> Iterator[tuple[str, type[BaseModel]]]:
    """The groups of settings in a type, each with the way to it: directly, in a list, or under a name."""
    for kind, arguments in members(annotation):
        if not isinstance(kind, type) or issubclass(kind, Component):
            continue
        if issubclass(kind, BaseModel):
            yield "", kind
        elif arguments:
            step, inner = (".NAME", arguments[-1]) if issubclass(kind, Mapping) else ("[]", arguments[0])
            yield from ((step + rest, group) for rest, group in _groups(inner))


def _default_name(value: Any) -> Any:
    if not isinstance(value, Component):
        return value.model_dump(exclude_defaults=True) if isinstance(value, BaseModel) else str(value)
    use, fields = short_name(value), value.definition()[1]
    given = fields.model_fields_set
    return {"use": use, **{name: item for name, item in fields if name in given}} if given else use


def _type_name(annotation: Any) -> str:
    words = []
    for kind, arguments in members(annotation):
        if kind is Literal:
            words += [json.dumps(choice).strip('"') for choice in arguments]
        elif kind in _WORDS or not isinstance(kind, type):
            words.append(_WORDS.get(kind, "any"))
        elif issubclass(kind, Component):
            words.append("a stage's name" if issubclass(kind, Stage) else f"one of the {kind.entry_points}")
        elif issubclass(kind, BaseModel):
            words.append("{" + ", ".join(kind.model_fields) + "}")
        elif arguments:
            inner = _type_name(arguments[-1] if issubclass(kind, Mapping) else arguments[0])
            words.append(f"{{name: {inner}}}" if issubclass(kind, Mapping) else f"[{inner}]")
        else:
            words.append(kind.__name__.lower())
    return " | ".join(dict.fromkeys(words))
