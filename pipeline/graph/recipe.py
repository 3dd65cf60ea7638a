"""A component as canonical data: what its key is made of, and what a change is explained from."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import inspect
import os
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import xarray as xr
from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo

from pipeline.arrays import serial
from pipeline.errors import ConfigError
from pipeline.graph.component import Component, Role
from pipeline.graph.stage import Stage, stages_in
from pipeline.storage import urls
from pipeline.usercode import identity, live
from pipeline.usercode.owners import is_users_own

_TOO_DEEP = (
    "it holds a stage that is not an input. An input is a field of the stage itself, or an item of its list or dict"
)


def recipe(component: Component, without: Collection[Role] = (), files: list[str] | None = None) -> dict[str, Any]:
    """A component's name, code and fields; not its inputs, nor fields with a role in `without`.

    The paths and URLs among those fields are added to `files`.
    """
    files = [] if files is None else files
    target, fields = component.definition()
    bases = [base for base in getattr(target, "__mro__", ())[1:] if issubclass(base, Component)]
    code = identity.identify(target)
    if is_users_own(target):  # what it inherits from an installed component counts too
        versions = [vars(base)["version"] for base in bases if "version" in vars(base) and not is_users_own(base)]
        code = {**code, "version": ".".join(map(str, versions))}
    # An installed component's defaults are covered by its version; a user's are spelled out.
    defaults = is_users_own(target) and fields is component
    return {"use": target.__name__, "code": code, "fields": _fields(fields, without, defaults, files)}


def is_recipe(part: Any) -> bool:
    """Whether part of a recipe stands for a component, a class or a function."""
    return isinstance(part, Mapping) and "use" in part and "code" in part


def users_code(part: Any) -> dict[str, str]:
    """The digests of the user's files in a recipe, by file and by what it defines: `net.py:Net`."""
    found = {}
    if is_recipe(part):
        found = {f"{file}:{part['use']}": own for file, own in part["code"].items() if file.endswith(".py")}
    if isinstance(part, Mapping | list):
        for inner in part.values() if isinstance(part, Mapping) else part:
            found |= users_code(inner)
    return found


def written_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's fields as a catalog would write them."""
    return {name: written(value) for name, value in record.get("fields", {}).items()}


def written(value: Any) -> Any:
    """The value of a recipe's field as a catalog would write it."""
    if is_recipe(value):
        return {"use": value["use"], **written_fields(value)}
    if isinstance(value, Mapping):
        return {str(key): written(item) for key, item in (value["pairs"] if _is_pairs(value) else value.items())}
    return [written(item) for item in value] if isinstance(value, list) else value


def _is_pairs(value: Mapping[str, Any]) -> bool:
    """Whether it stands for a mapping, rather than for a group of settings with a field that is called `pairs`."""
    pairs = value.get("pairs")
    return len(value) == 1 and isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs)


def _fields(model: BaseModel, without: Collection[Role], defaults: bool, files: list[str]) -> dict[str, Any]:
    """Fields that are at their default are left out, unless the `defaults` are to be spelled out."""
    found = {}
    for name, value in sorted(model, key=lambda item: item[0]):
        info = type(model).model_fields.get(name)
        roles = [role for role in (info.metadata if info else ()) if isinstance(role, Role)]
        if Role.OPERATIONAL in roles or set(roles) & set(without) or isinstance(value, SecretStr):
            continue
        if isinstance(model, Stage) and name in ("cache", "resources"):
            continue
        if isinstance(model, Stage) and stages_in(value):
            value = _without_inputs(value, keep_names=defaults)
            if not value:
                continue
        optional = info is not None and not info.is_required()
        default = info.get_default(call_default_factory=True) if info and optional else None
        if optional and value is default and (value is None or not defaults):
            continue
        walk = _Walk(files, info is not None and holds_urls(info))
        try:
            plain = walk.canonical(value, Role.UNORDERED in roles)
            usual = _Walk([], walk.texts_are_urls).canonical(default, Role.UNORDERED in roles)
        except TypeError as error:
            raise ConfigError(f"'{name}' cannot be part of a key: {error}", field=name) from error
        if defaults or not optional or serial.dumps(plain) != serial.dumps(usual):
            found[name] = plain
    return found


def _without_inputs(value: Any, keep_names: bool) -> dict[Any, Any]:
    """What else a field holds that has stages in it, by name or by position."""
    if isinstance(value, Stage):
        return {}
    if keep_names and isinstance(value, dict):  # a user's code may go by their order, which is nowhere else
        return {key: None if isinstance(item, Stage) else item for key, item in value.items()}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: item for key, item in items if not isinstance(item, Stage)}


def holds_urls(info: FieldInfo) -> bool:
    """Whether the texts in a field are paths or URLs."""
    return any(map(_mentions_url, [*info.metadata, info.annotation]))


def _mentions_url(annotation: Any) -> bool:
    return annotation is Role.URL or any(map(_mentions_url, typing.get_args(annotation)))


@dataclasses.dataclass(frozen=True)
class _Walk:
    files: list[str]
    texts_are_urls: bool

    def canonical(self, value: Any, unordered: bool = False) -> Any:
        match value:
            case enum.Enum():
                return self.canonical(value.value)
            case float() if value.is_integer():
                return int(value)  # 1.0 and 1 are one value, whichever the field's type made of it
            case SecretStr():
                return None
            case Stage():
                raise TypeError(_TOO_DEEP)
            case Component():
                return recipe(value, files=self.files)
            case BaseModel() if is_users_own(type(value)):  # it may have methods, and a twin with the same fields
                return {**self.canonical(type(value)), "fields": _fields(value, (), True, self.files)}
            case BaseModel():
                return _fields(value, (), False, self.files)
            case xr.Dataset() if live.has_more_than_variables(value):
                return live.digest(value)
            case Mapping():
                names = _Walk([], texts_are_urls=False)
                pairs = [[names.canonical(key), self.canonical(item)] for key, item in value.items()]
                return {"pairs": sorted(pairs, key=serial.dumps) if unordered else pairs}
            case list() | tuple() | set() | frozenset():
                items = [self.canonical(item) for item in value]
                return sorted(items, key=serial.dumps) if unordered or isinstance(value, set | frozenset) else items
            case Path():
                self.files.append(os.path.abspath(value))
                return self.files[-1]
            case str() if self.texts_are_urls and urls.is_hub_model(value):
                return value
            case str() if self.texts_are_urls and (os.path.isabs(value) or not urls.is_local(value)):
                self.files.append(value)
                return urls.identity(value)
            case datetime.date() | datetime.time() | datetime.timedelta() | range() | slice() | bytes():
                return repr(value)
        if inspect.isclass(value) or inspect.isfunction(value):
            return {"use": value.__name__, "code": identity.identify(value)}
        if callable(value) or dataclasses.is_dataclass(value):
            return live.digest(value)
        encoded = serial.encode(value)
        return serial.digest(value) if isinstance(encoded, dict) else encoded
