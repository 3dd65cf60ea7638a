"""Every name that commit 1afb7a3 offered is still there: exports, members, parameters, fields, flags and entry points.

`names.txt` is what `public_names` gave at that commit. More may be added to the product, and none taken away.
"""

import dataclasses
import importlib
import importlib.metadata
import inspect
import json
import re
from pathlib import Path

import click
from helpers import ROOT
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from pipeline import Component
from pipeline.cli.main import main

PACKAGES = ["pipeline", "stages", "stages.atoms", "stages.pde", "stages.vision", "stages.weather"]


def parameters(name, function):
    """A parameter that may be given by position has its position too."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        position = f" at {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        plain = isinstance(parameter.default, int | float | str | None)
        yield f"{name}({parameter.name}{f'={parameter.default!r}' if plain else ''}){position}"


def plain(value):
    if isinstance(value, Component):
        return {"use": type(value).__name__, **{name: plain(item) for name, item in value if item is not None}}
    return [plain(item) for item in value] if isinstance(value, tuple) else to_jsonable_python(value)


def fields(name, kind):
    """With the defaults and the version, since keys leave out the first and hold the second."""
    if issubclass(kind, Component):
        yield f"{name} is {kind.__name__} of version {kind.version}"
    for field, info in kind.model_fields.items():
        default = "required" if info.is_required() else json.dumps(plain(info.get_default(call_default_factory=True)))
        yield f"{name}.{field}: {default}"


def members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith(("pipeline.", "stages."))]
    for member in sorted({member for base in ours for member in vars(base)}):
        if member == "__init__" and not issubclass(kind, BaseModel):
            yield from parameters(name, kind.__init__)
        elif not member.startswith(("_", "model_")):
            yield f"{name}.{member}"
            if inspect.isfunction(function := inspect.getattr_static(kind, member)):
                yield from parameters(f"{name}.{member}", function)
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind) if not field.name.startswith("_"))


def described(name, value, with_members):
    yield name
    if inspect.isfunction(value):
        yield from parameters(name, value)
    if inspect.isclass(value) and issubclass(value, BaseModel):
        yield from fields(name, value)
    if inspect.isclass(value) and with_members:
        yield from members(name, value)


def exports():
    listed = dict(re.findall(r"^- `(\w+)`: (.*)$", (ROOT / "docs/extending.md").read_text(), re.M))
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value = getattr(package, name)
            extended = package.__name__ == "pipeline" or not (inspect.isclass(value) and issubclass(value, Component))
            yield from described(f"{package.__name__}.{name}", value, extended or name == "Reader")
            for member in re.findall(r"`(\w+)`", listed[name]) if inspect.ismodule(value) else ():
                yield from described(f"{package.__name__}.{name}.{member}", getattr(value, member), True)


def entry_points():
    for point in importlib.metadata.distribution("chunkline").entry_points:
        yield f"{point.group} {point.name} = {point.value}"
        yield from described(point.value, point.load(), with_members=False)


def flags():
    for name, command in main.commands.items():
        for parameter in command.params:
            spellings = [*parameter.opts, *parameter.secondary_opts] if isinstance(parameter, click.Option) else [""]
            yield from (f"command {name} {spelling}".rstrip() for spelling in spellings)


def public_names():
    return {*exports(), *entry_points(), *flags()}


def extends(now, then):
    """Whether a default is the released one, but for further entries in a mapping."""
    if isinstance(now, dict) and isinstance(then, dict):
        return all(key in now and extends(now[key], value) for key, value in then.items())
    return now == then


def still_holds(line, names):
    """A parameter that was required may have gained a default, and a group of settings a further one."""
    if required := re.fullmatch(r"(.*\(\w+)(\).*)", line):
        return any(name.startswith(f"{required[1]}=") and name.endswith(required[2]) for name in names)
    field, _, default = line.partition(": ")
    defaults = [name.partition(": ")[2] for name in names if name.startswith(f"{field}: {{")]
    return default.startswith("{") and any(extends(json.loads(now), json.loads(default)) for now in defaults)


def test_no_released_name_is_gone_or_changed():
    released, names = set(Path(__file__).with_name("names.txt").read_text().splitlines()), public_names()
    assert len(released) > 2000
    assert [line for line in sorted(released - names) if not still_holds(line, names)] == []
