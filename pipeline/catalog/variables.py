"""`${var}`, `${env:NAME}` and `--set`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import yaml
from pydantic_core import to_jsonable_python

from pipeline.catalog import tree as trees
from pipeline.catalog.tree import MOST_BYTES, MOST_VALUES, Items, Scalar, Table, Tree
from pipeline.errors import ConfigError, Location, suggest

_REFERENCE = re.compile(r"\$\{([^{}]*)\}")
SECTIONS = ("vars", "storage", "compute", "cache", "stages")


def override(root: Table, settings: Mapping[str, Any], problems: list[ConfigError]) -> Table:
    """Apply `--set`: each key is a var, or a dotted path such as `stages.model.epochs`."""
    paths = {key: _path_of(key) for key in settings}
    for key in sorted(settings, key=lambda key: paths[key][0] != "vars"):  # the others may lead through a var
        at, path = Location(f"--set {key}"), paths[key]
        section = root.entries.get(path[0])
        known = section.entries if isinstance(section, Table) else {}
        try:
            if path[0] in ("vars", "stages") and path[1] not in known:
                stages = root.entries.get("stages")
                hint = suggest(path[1], known, path[0])
                if isinstance(stages, Table) and key.partition(".")[0] in stages.entries and "." in key:
                    hint = f"write --set stages.{key}=..."
                raise ConfigError(f"the catalog has no {path[0][:-1]} '{path[1]}'", hint=hint, at=at)
            value = setting(settings[key], at, problems)
            root = _written_out(root, path[:-1])
            root = cast("Table", trees.assign(_over_sweep(root, path, value), path, value))
        except ConfigError as error:
            problems.append(error)
    return root


def _path_of(key: str) -> list[str]:
    path = key.split(".")
    return path if len(path) > 1 and path[0] in SECTIONS else ["vars", key]


def _written_out(root: Table, path: list[str]) -> Table:
    """The catalog in which each `${var}` along a path is replaced by the list or mapping that it stands for."""
    section = root.entries.get("vars")
    variables = section.entries if isinstance(section, Table) else {}
    tree: Tree | None = root
    for depth, key in enumerate(path, 1):
        if isinstance(tree, Items):
            written = tree.items[int(key)] if key.isdigit() and int(key) < len(tree.items) else None
        else:
            written = tree.entries.get(key) if isinstance(tree, Table) else None
        tree = written
        for _ in variables:  # one var may name another, and even itself
            if not (isinstance(tree, Scalar) and (reference := _REFERENCE.fullmatch(tree.text))):
                break
            tree = variables.get(reference[1].strip())
        if isinstance(written, Scalar) and isinstance(tree, Table | Items):
            root = cast("Table", trees.assign(root, path[:depth], tree))
    return root


def _over_sweep(root: Table, path: list[str], value: Tree) -> Tree:
    """A sweep must not overwrite a field that is set. It is no longer swept, or is set last in each swept value."""
    root = _written_out(root, [*path[:2], "sweep"])
    sweep: Tree | None = root
    for key in (*path[:2], "sweep"):
        sweep = sweep.entries.get(key) if isinstance(sweep, Table) else None
    if path[0] != "stages" or not isinstance(sweep, Table):
        return root
    field = ".".join(path[2:])
    sweep = sweep.without(*(key for key in sweep.entries if f"{key}.".startswith(f"{field}.")))
    if any(field.startswith(f"{key}.") for key in sweep.entries):
        sweep = sweep.with_entry(field, Items([value], value.at))
    return trees.assign(root, [*path[:2], "sweep"], sweep)


def setting(given: Any, at: Location, problems: list[ConfigError]) -> Tree:
    if not isinstance(given, str | os.PathLike):
        try:
            given = to_jsonable_python(given, fallback=lambda value: value.tolist())  # numpy's, for a sweep in Python
        except (AttributeError, ValueError) as error:
            raise ConfigError(
                "a catalog cannot hold this value", hint="give numbers, text, lists or dicts", at=at
            ) from error
        given = yaml.safe_dump(given, default_flow_style=True, sort_keys=False).removesuffix("...\n")
        return trees.parse(given, at, Path.cwd(), problems)
    text = os.fspath(given)
    if text.startswith(("[", "{", '"', "'")):
        return trees.parse(text, at, Path.cwd(), problems)
    return Scalar(text, False, at, Path.cwd())  # as typed: a path may hold `#` or `: `


class Substitution:
    """Replaces references. Each one that cannot be replaced goes to `problems`."""

    def __init__(self, variables: Mapping[str, Tree], problems: list[ConfigError]) -> None:
        self._variables, self._problems = variables, problems
        self._open: list[str] = []
        self._budget = MOST_VALUES

    def resolve(self, tree: Tree) -> Tree | None:
        """The tree without references; None if some could not be replaced."""
        before = len(self._problems)
        resolved = self._walk(tree)
        return resolved if len(self._problems) == before else None

    def _walk(self, tree: Tree) -> Tree:
        self._budget -= 1
        if self._budget < 0:
            raise ConfigError(f"with its vars expanded, the catalog has over {MOST_VALUES:,} values", at=tree.at)
        if isinstance(tree, Items):
            return Items([self._walk(item) for item in tree.items], tree.at)
        if isinstance(tree, Table):
            names = {key: self._text(Scalar(key, True, tree.lines[key], Path())).text for key in tree.entries}
            first: dict[str, str] = {}
            for key, name in names.items():
                if name and first.setdefault(name, key) != key:
                    message = f"'{name}' is given twice (first at {tree.lines[first[name]]}), once vars are filled in"
                    self._problems.append(ConfigError(message, hint="remove or rename one", at=tree.lines[key]))
            entries = {names[key]: self._walk(value) for key, value in tree.entries.items()}
            return Table(entries, {names[key]: tree.lines[key] for key in tree.entries}, tree.at)
        if whole := _REFERENCE.fullmatch(tree.text):
            value = self._lookup(whole[1], tree)  # it may be a list or a mapping
            return replace(value, at=tree.at) if isinstance(value, Scalar) else value
        return self._text(tree)

    def _text(self, scalar: Scalar) -> Scalar:
        base = scalar.base

        def fill(match: re.Match[str]) -> str:
            nonlocal base
            value = self._lookup(match[1], scalar)
            if not isinstance(value, Scalar):
                self._problems.append(ConfigError(f"{match[0]} is a list or mapping, inside text", at=scalar.at))
                return ""
            if match.start() == 0:
                base = value.base
            doubles_slash = scalar.text[match.end() :].startswith("/") and not value.text.endswith("://")
            return value.text.removesuffix("/") if doubles_slash else value.text

        if "${" in _REFERENCE.sub("", scalar.text):
            self._problems.append(ConfigError("a `${` is never closed", hint="write ${name}", at=scalar.at))
        text = _REFERENCE.sub(fill, scalar.text)
        if len(text) > MOST_BYTES:
            raise ConfigError(f"with its vars expanded, this value has over {MOST_BYTES:,} characters", at=scalar.at)
        return replace(scalar, text=text, base=base)

    def _lookup(self, name: str, user: Scalar) -> Tree:
        name = name.strip()
        if name.startswith("env:"):
            if (text := os.environ.get(name[4:])) is not None:
                return Scalar(text, False, user.at, user.base)
            message, hint = f"the environment variable {name[4:]} is not set", f"export {name[4:]}=..."
        elif name in self._open:
            message = f"vars refer to each other: {' -> '.join([*self._open, name])}"
            hint = "give one a plain value"
        elif name not in self._variables:
            message, hint = f"there is no var '{name}'", suggest(name, self._variables, "vars")
        elif isinstance(value := self._variables[name], Scalar) and not value.text and not value.quoted:
            message, hint = f"the var '{name}' has no value", f"pass --set {name}=..."
        else:
            self._open.append(name)
            try:
                return self._walk(value)
            finally:
                self._open.pop()
        self._problems.append(ConfigError(message, hint=hint, at=user.at))
        return replace(user, text="")
