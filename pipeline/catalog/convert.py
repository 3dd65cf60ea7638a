"""From a tree of text to validated objects, each scalar read by the type of its field."""

from __future__ import annotations

import contextlib
import inspect
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from pipeline.catalog import tree as trees
from pipeline.catalog.tree import Items, Scalar, Table, Tree
from pipeline.errors import ConfigError, Location, suggest
from pipeline.graph import registry
from pipeline.graph.component import Component, Role
from pipeline.graph.data import DataStage
from pipeline.graph.description import short_name
from pipeline.graph.stage import Stage, name_of
from pipeline.graph.transform import Transform
from pipeline.storage import urls

Kind = TypeVar("Kind", bound=Component)
Fields = TypeVar("Fields", bound=BaseModel)

_SEQUENCES = (list, tuple, set, frozenset, Sequence)
_MAPPINGS = (dict, Mapping)


class Invalid(Exception):
    """A value could not be built. Its problems have been recorded."""


class StageNames:
    """Finds the stages that a catalog's entry names. This base knows none."""

    def has(self, name: Scalar) -> bool:
        return False

    def gathers(self, name: Scalar) -> bool:
        """Whether it stands for several variants of a sweep together, as `model[*]` does."""
        return False

    def stages(self, name: Scalar, alone_in_list: bool = False) -> list[Stage]:
        """One stage, unless the name gathers several."""
        raise Invalid


class Converter:
    """Builds the objects of one catalog entry, recording every problem and every field's line."""

    def __init__(self, folder: Path, problems: list[ConfigError], names: StageNames | None = None) -> None:
        self._folder, self._problems, self._names = folder, problems, names or StageNames()
        self.lines: dict[str, Location] = {}

    def component(self, kind: type[Kind], tree: Tree, path: str = "") -> Kind:
        """`{use: name, **fields}`, or the name alone."""
        tree = trees.spelled_out(tree)
        use = tree.entries.get("use") if isinstance(tree, Table) else None
        if not isinstance(tree, Table) or not isinstance(use, Scalar):
            names = ", ".join(sorted(registry.installed(kind.entry_points)))
            hint = f"add `use:` with one of {names}, or file.py:Name"
            raise self._fail(f"{_name(path, 'the stage')} does not say what it uses", hint, tree.at)
        try:
            target = registry.resolve(kind.entry_points, use.text, use.base if ":" in use.text else self._folder)
            if kind is not Stage and _derives(target, Stage):
                raise ConfigError(f"{target.__name__} is a stage, not one of the {kind.entry_points}")
            schema = schema_for(kind, target)
        except ConfigError as error:
            error.at = use.at
            self._problems.append(error)
            raise Invalid from error
        return kind.create(target, self.model(schema, tree.without("use"), path, use.text))

    def model(
        self, schema: type[Fields], table: Table, path: str, title: str, given: Mapping[str, Any] | None = None
    ) -> Fields:
        """The table's entries as the fields of `schema`, on top of any values that are `given` already."""
        if not schema.__pydantic_complete__:
            schema.model_rebuild()
        values, failed = dict(given or {}), set()
        for name, tree in table.entries.items():
            inner = f"{path}.{name}".lstrip(".")
            self.lines[inner] = table.lines[name]
            info = schema.model_fields.get(name)
            try:
                if info is None and schema.model_config.get("extra") != "allow":
                    hint = suggest(name, schema.model_fields, "fields")
                    raise self._fail(f"`{title}` has no field '{name}'", hint, table.lines[name])
                values[name] = self._field(tree, info, inner) if info else self._value(tree, Any, inner)
            except Invalid:
                failed.add(name)
        try:
            built = schema.model_validate(values)
        except ValidationError as error:
            reported = {*failed}
            for detail in error.errors():
                name = str(detail["loc"][0]) if detail["loc"] else ""
                # A check across fields cannot be trusted while one of them is missing.
                if name not in reported and (name or not failed):
                    reported.add(name)
                    self._problems.append(_explain(detail, table, path, title))
            raise Invalid from error
        except TypeError as error:
            hint = "declare fields as annotated attributes, as in `offset: float = 0`"
            raise self._fail(f"`{title}` cannot be built: {error}", hint, table.at) from error
        if failed:
            raise Invalid
        return built

    def _field(self, tree: Tree, info: FieldInfo, path: str) -> Any:
        """Where the default is a component, a table without `use` changes its fields: `optimizer: {lr: 1e-4}`."""
        default = info.default
        is_component = isinstance(default, Component) and not isinstance(default, Stage)
        if not is_component or not isinstance(tree, Table) or "use" in tree.entries:
            return self._value(tree, Annotated[info.annotation, None, *info.metadata], path)
        target, fields = default.definition()
        given = {name: value for name, value in fields if name in fields.model_fields_set}
        return default.create(target, self.model(type(fields), tree, path, short_name(default), given))

    def _value(self, tree: Tree, annotation: Any, path: str) -> Any:
        if isinstance(tree, Scalar):
            return self._from_scalar(tree, annotation, path)
        if isinstance(tree, Items):
            return self._from_list(tree, annotation, path)
        return self._from_table(tree, annotation, path)

    def _from_scalar(self, tree: Scalar, annotation: Any, path: str) -> Any:
        kinds = [kind for kind, _ in members(annotation)]
        if tree.is_null and (type(None) in kinds or Any in kinds):
            return None
        if str in kinds and "/" in tree.text:  # a path: a stage's name has no slash
            return tree.guess() if Any in kinds else _scalar(tree, annotation)
        if _stage_kinds(annotation) and self._is_text(tree, annotation):
            return tree.text
        for kind, arguments in members(annotation):
            if kind in _MAPPINGS and (held := _stage_kinds(_argument(arguments, 1))) and self._names.gathers(tree):
                return {name_of(stage): stage for stage in self._stages(tree, held, path)}
            if _derives(kind, Stage):
                return self._stage(tree, _stage_kinds(annotation), path)
            if _derives(kind, Component):
                return self.component(kind, tree, path)
        if Any in kinds:
            return tree.guess()
        if tree.is_null:
            raise self._fail(f"'{path}' has no value", "give it one, or remove the line", tree.at)
        if set(kinds) & set(_SEQUENCES) and all(kind in (*_SEQUENCES, *_MAPPINGS, type(None)) for kind in kinds):
            return self._from_list(Items([tree], tree.at), annotation, path)  # one value stands for a list of one
        return _scalar(tree, annotation)

    def _from_list(self, tree: Items, annotation: Any, path: str) -> Any:
        for kind, arguments in members(annotation):
            if kind not in _SEQUENCES:
                continue
            item = _argument(arguments, 0)
            has_fixed_length = kind is tuple and ... not in arguments
            if not has_fixed_length and _stage_kinds(item):
                return self._with_stages(tree, item, path)
            each = arguments if has_fixed_length and len(arguments) == len(tree.items) else [item] * len(tree.items)
            return list(self._all(dict(enumerate(zip(tree.items, each, strict=True))), path).values())
        return trees.plain(tree)

    def _from_table(self, tree: Table, annotation: Any, path: str) -> Any:
        for kind, arguments in members(annotation):
            if kind in _MAPPINGS:
                return self._all({key: (value, _argument(arguments, 1)) for key, value in tree.entries.items()}, path)
            if _derives(kind, Stage):
                raise self._fail(f"'{path}' names a stage", "define it under `stages`, and give its name here", tree.at)
            if _derives(kind, Component):
                return self.component(kind, tree, path)
            if _derives(kind, BaseModel):
                return self.model(kind, tree, path, path)
        return trees.plain(tree)

    def _all(self, children: dict[Any, tuple[Tree, Any]], path: str) -> dict[Any, Any]:
        values = {}
        for key, (tree, annotation) in children.items():
            self.lines[f"{path}.{key}"] = tree.at
            with contextlib.suppress(Invalid):  # the other children's problems are wanted too
                values[key] = self._value(tree, annotation, f"{path}.{key}")
        if len(values) < len(children):
            raise Invalid
        return values

    def _is_text(self, tree: Scalar, annotation: Any) -> bool:
        """Where a field takes a word or a stage, its own words come first, and any text that names no such stage."""
        options = _options(annotation)
        if any(typing.get_origin(option) is Literal and tree.text in typing.get_args(option) for option, _ in options):
            return True
        if not any(option is str and Role.URL not in marks for option, marks in options):
            return False
        return not self._names.has(tree)

    def _with_stages(self, tree: Items, annotation: Any, path: str) -> list[Any]:
        """A list that may hold stages, in which `model[*]` is all its variants."""
        kinds = _stage_kinds(annotation)
        gathered = {
            place: self._stages(item, kinds, f"{path}.{place}")
            for place, item in enumerate(tree.items)
            if isinstance(item, Scalar) and self._names.gathers(item)
        }
        only = tree.items[0] if len(tree.items) == 1 and len(kinds) == len(members(annotation)) else None
        if isinstance(only, Scalar) and self._names.has(only):
            self._names.stages(only, alone_in_list=True)
        others = self._all({i: (item, annotation) for i, item in enumerate(tree.items) if i not in gathered}, path)
        return [value for i in range(len(tree.items)) for value in (gathered[i] if i in gathered else [others[i]])]

    def _stage(self, tree: Scalar, kinds: list[type[Stage]], path: str) -> Stage:
        if self._names.gathers(tree):
            hint = "name one variant, or leave the brackets out to run this stage for each; a star belongs in a list"
            raise self._fail(f"'{path}' takes one stage, and '{tree.text}' stands for several", hint, tree.at)
        return self._stages(tree, kinds, path)[0]

    def _stages(self, tree: Scalar, kinds: list[type[Stage]], path: str) -> list[Stage]:
        stages = self._names.stages(tree)
        if DataStage in kinds:
            stages = [stage if isinstance(stage, tuple(kinds)) else DataStage.coerce(stage) for stage in stages]
        if others := [stage for stage in stages if not isinstance(stage, tuple(kinds))]:
            wanted = " or ".join(f"a {kind.__name__.lower().removesuffix('stage')} stage" for kind in kinds)
            message = f"'{path}' must be {wanted}, but '{tree.text}' is a {type(others[0]).__name__.lower()} stage"
            raise self._fail(message, f"name {wanted} here", tree.at)
        return stages

    def _fail(self, message: str, hint: str, at: Location) -> Invalid:
        self._problems.append(ConfigError(message, hint=hint, at=at))
        return Invalid()


def _stage_kinds(annotation: Any) -> list[type[Stage]]:
    return [kind for kind, _ in members(annotation) if _derives(kind, Stage)]


def _derives(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


def _argument(arguments: tuple[Any, ...], place: int) -> Any:
    """One of a container's type arguments. A bare `list` or `dict` holds anything."""
    return arguments[place] if place < len(arguments) else Any


def schema_for(kind: type[Component], target: Any) -> type[BaseModel]:
    """The model of the fields that a catalog may give `target`. As a stage, a plain function is a transform."""
    return (Transform if kind is Stage and inspect.isfunction(target) else kind).schema_of(target)


def members(annotation: Any) -> list[tuple[Any, tuple[Any, ...]]]:
    """The types that a union allows, each with its arguments: `list[int] | str` is `(list, (int,))` and `(str, ())`."""
    return [(typing.get_origin(member) or member, typing.get_args(member)) for member, _ in _options(annotation)]


def _options(annotation: Any, marks: tuple[Any, ...] = ()) -> list[tuple[Any, tuple[Any, ...]]]:
    """The members of a union, each with the marks that `Annotated` put on it."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _options(arguments[0], (*marks, *arguments[1:]))
    if origin in (typing.Union, types.UnionType):
        return [option for member in arguments for option in _options(member, marks)]
    return [(annotation, marks)]


def _scalar(scalar: Scalar, annotation: Any) -> Any:
    """The value to hand to pydantic, which parses numbers and flags from text itself."""
    guess = scalar.guess()
    kinds = [kind for kind, _ in members(annotation)]
    for (option, marks), kind in zip(_options(annotation), kinds, strict=True):
        if kind is Literal:
            for choice in typing.get_args(option):
                if choice == scalar.text or (type(choice) is type(guess) and choice == guess):
                    return choice
        elif _derives(kind, PurePath) or (kind is str and any(mark is Role.URL for mark in marks)):
            return urls.absolute(scalar.text, scalar.base)
    if type(guess) in kinds or (type(guess) is int and float in kinds):
        return guess
    whole = isinstance(guess, float) and int in kinds and guess.is_integer() and str not in kinds
    return int(guess) if whole else scalar.text


def _name(path: str, otherwise: str) -> str:
    return f"'{path}'" if path else otherwise


def _explain(detail: ErrorDetails, table: Table, path: str, title: str) -> ConfigError:
    cause = detail.get("ctx", {}).get("error")
    parts = [
        *map(str, detail["loc"]),
        *((cause.field or "").split(".") if isinstance(cause, ConfigError) else ()),
    ]
    tree: Tree = table
    steps = [path] if path else []
    for part in parts:  # pydantic also puts the names of a union's members in the path
        if isinstance(tree, Table) and part in tree.entries:
            tree = tree.entries[part]
            steps.append(part)
        elif isinstance(tree, Items) and part.isdigit() and int(part) < len(tree.items):
            tree = tree.items[int(part)]
            steps.append(part)
    if isinstance(cause, ConfigError):
        overridden = any(place.file.startswith("--set") for place in table.lines.values())
        clearing = "; --set stages.STAGE.FIELD=null clears a field" if overridden and not detail["loc"] else ""
        return ConfigError(cause.message, hint=cause.hint and cause.hint + clearing, at=tree.at)
    if detail["type"] == "missing":
        return ConfigError(f"`{title}` needs the field '{parts[-1]}'", hint=f"add `{parts[-1]}: ...`", at=tree.at)
    given = f"'{tree.text}'" if isinstance(tree, Scalar) else "this list" if isinstance(tree, Items) else "this mapping"
    rule = str(cause) if cause else detail["msg"].replace("Input should", "it should").partition(", unable to")[0]
    rule = rule.partition(" or instance of")[0].partition(" or object to")[0]
    rule = rule.replace("valid tuple", "list").replace("valid dictionary", "mapping").replace("valid string", "text")
    rule = rule.replace("Tuple", "the list").replace("Dictionary", "the mapping").replace(" after validation", "")
    return ConfigError(f"{_name('.'.join(steps), f'`{title}`')} cannot be {given}", hint=rule, at=tree.at)
