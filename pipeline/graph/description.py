"""Components as a catalog would write them, and back."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from pipeline import secrets
from pipeline.errors import ConfigError
from pipeline.graph import registry
from pipeline.graph.component import Component, Role
from pipeline.graph.stage import Stage
from pipeline.usercode import owners
from pipeline.usercode.owners import is_users_own


def describe(
    component: Component, name_of: Callable[[Stage], str] | None = None, *, to_rebuild: bool = False
) -> dict[str, Any]:
    """`{"use": ..., **fields}`, with defaults spelled out, and without secrets or fields that change no result.

    An input is written as `name_of` names it, and left out without that. Where the description is `to_rebuild` the
    component from, a field is not masked for its value alone if it is built in or has its default: neither is secret.
    """

    def fields(model: BaseModel, given_only: bool = False) -> dict[str, Any]:
        found = {}
        for name, value in model:
            info = type(model).model_fields.get(name)
            if info and (Role.OPERATIONAL in info.metadata or (value is None and info.default is None)):
                continue
            if not (given_only and name not in model.model_fields_set) and (name_of or not isinstance(value, Stage)):
                found[name] = plain(value)
        return found

    def plain(value: Any) -> Any:
        match value:
            case Stage():
                return name_of(value) if name_of else None
            case Component():
                return whole(value)
            case BaseModel():
                return fields(value)
            case Mapping():
                return {key: plain(item) for key, item in value.items()}
            case list() | tuple():
                return [plain(item) for item in value]
            case float():
                return float(value)
        return value.tolist() if hasattr(value, "tolist") else to_jsonable_python(value, fallback=repr)

    def whole(part: Component) -> dict[str, Any]:
        target, model = part.definition()
        # A plain class's defaults may be any object, and are its own business.
        described = {"use": reference(target, part.entry_points), **fields(model, given_only=model is not part)}
        built_in = target.__module__.startswith("stages.") and not is_users_own(target)
        for name, value in described.items():
            info = type(model).model_fields.get(name)
            harmless = built_in or (info is not None and isinstance(info.default, str) and info.default == value)
            described[name] = secrets.mask({name: value}, by_value=not (to_rebuild and harmless))[name]
        return described

    return whole(component)


def reference(target: Any, group: str) -> str:
    """The `use` that names a class or function."""
    dotted = f"{target.__module__}:{target.__qualname__}"
    names = [name for name, value in registry.installed(group).items() if value == dotted]
    if names or not is_users_own(target):
        return names[0] if names else dotted
    file = getattr(sys.modules.get(target.__module__), "__file__", None)
    # Importing a script would run it again.
    return dotted if target.__module__ == "__main__" or not file else f"{Path(file).absolute()}:{target.__qualname__}"


def with_classes(description: Any, classes: Mapping[str, Any]) -> Any:
    """A description in which `classes` stand for the `use`s of their names, ready to be validated."""
    if isinstance(description, list):
        return [with_classes(item, classes) for item in description]
    if not isinstance(description, dict):
        return description
    found = {name: with_classes(value, classes) for name, value in description.items()}
    if isinstance(use := found.get("use"), str) and ":" in use:
        source, _, path = use.rpartition(":")
        name = path.rpartition(".")[2]
        known = getattr(sys.modules["__main__"], name, None) if source == "__main__" else None
        if name in classes or inspect.isclass(known) or inspect.isfunction(known):
            found["use"] = classes.get(name, known)
        elif source == "__main__" or "<locals>" in path or (source.endswith(".py") and not Path(source).is_file()):
            where = "a script or notebook" if source == "__main__" else source
            raise ConfigError(f"{name} was defined in {where}, out of reach here", hint=f"pass classes=[{name}]")
        elif source.endswith(".py"):
            found["use"] = _already_imported(Path(source), name) or use
    return found


def _already_imported(file: Path, name: str) -> Any:
    """A module that the program imported by itself is not run a second time."""
    module = sys.modules.get(file.stem)
    return getattr(module, name, None) if owners.file_of(module) == file else None


def short_name(component: Component) -> str:
    """What `use` calls it, without a file or a module."""
    return reference(component.definition()[0], component.entry_points).rpartition(":")[2]
