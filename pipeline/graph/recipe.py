"""A component as canonical data: what its key is made of, and what a change is explained from."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import inspect
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pipeline.arrays import serial
from pipeline.errors import ConfigError
from pipeline.graph import code, live
from pipeline.graph.component import Component, Role
from pipeline.graph.stage import Stage, stages_in
from pipeline.storage import urls


def recipe(component: Component, without: Collection[Role] = ()) -> dict[str, Any]:
    """A component's name, code and fields; not its inputs, nor fields with a role in `without`."""
    target, fields = component.definition()
    bases = [base for base in getattr(target, "__mro__", ())[1:] if issubclass(base, Component)]
    identity = code.identify(target)
    if code.is_users(target):  # what it inherits from an installed component counts too
        versions = [vars(base)["version"] for base in bases if "version" in vars(base) and not code.is_users(base)]
        identity = {**identity, "version": ".".join(map(str, versions))}
    # An installed component's defaults are covered by its version; a user's are spelled out.
    defaults = code.is_users(target) and fields is component
    return {"use": target.__name__, "code": identity, "fields": _fields(fields, without, defaults)}


def _fields(model: BaseModel, without: Collection[Role], defaults: bool) -> dict[str, Any]:
    found = {}
    for name, value in sorted(model, key=lambda item: item[0]):
        info = type(model).model_fields.get(name)
        roles = [role for role in (info.metadata if info else ()) if isinstance(role, Role)]
        if Role.OPERATIONAL in roles or set(roles) & set(without) or stages_in(value):
            continue
        if isinstance(model, Stage) and name in ("cache", "resources"):
            continue
        optional = info is not None and not info.is_required()
        default = info.get_default(call_default_factory=True) if info and optional else None
        if optional and (value is default and (value is None or not defaults)):
            continue
        try:
            plain = _canonical(value, Role.UNORDERED in roles)
            at_default = optional and _same(plain, _canonical(default, Role.UNORDERED in roles))
        except TypeError as error:
            raise ConfigError(f"'{name}' cannot be part of a key: {error}", field=name) from error
        if defaults or not at_default:
            found[name] = plain
        if isinstance(value, str) and Role.URL in roles:
            found[name] = _canonical(Path(value)) if urls.is_local(value) else urls.redact(value)
    return found


def _same(a: Any, b: Any) -> bool:
    return serial.dumps(a) == serial.dumps(b)


def _canonical(value: Any, unordered: bool = False) -> Any:
    match value:
        case enum.Enum():
            return _canonical(value.value)
        case float() if value.is_integer():
            return int(value)  # 1.0 and 1 are one value, whichever the field's type made of it
        case Component():
            return recipe(value)
        case BaseModel():
            return _fields(value, (), defaults=code.is_users(type(value)))
        case Mapping():
            pairs = [[_canonical(key), _canonical(item)] for key, item in value.items()]
            return {"pairs": sorted(pairs, key=serial.dumps) if unordered else pairs}
        case list() | tuple() | set() | frozenset():
            items = [_canonical(item) for item in value]
            return sorted(items, key=serial.dumps) if unordered or isinstance(value, set | frozenset) else items
        case Path():  # a file that a stage reads for itself is one of its inputs
            status = value.stat() if value.is_file() else None
            return [os.path.abspath(value), *([status.st_size, status.st_mtime_ns] if status else [])]
        case datetime.date() | datetime.time() | datetime.timedelta() | range() | slice() | bytes():
            return repr(value)
    if inspect.isclass(value) or inspect.isfunction(value):
        return {"use": value.__name__, "code": code.identify(value)}
    if callable(value) or dataclasses.is_dataclass(value):
        return live.digest(value)
    encoded = serial.encode(value)
    return serial.digest(value) if isinstance(encoded, dict) else encoded
