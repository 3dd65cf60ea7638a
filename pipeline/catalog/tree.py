"""A catalog as a tree of untyped text, each value with its line.

YAML's own typing is never used: it reads `1e-3` as text, `NO` as false and `010` as 8.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pipeline.errors import ConfigError, Location

MOST_BYTES = 1_000_000
MOST_DEPTH = 40
MOST_VALUES = 200_000
"""Values are counted after aliases are expanded."""

_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*)")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_WORDS = {"true": True, "false": False, ".inf": float("inf"), "-.inf": float("-inf"), ".nan": float("nan")}


@dataclass(frozen=True)
class Scalar:
    text: str
    quoted: bool
    at: Location
    base: Path
    """Where it starts, if it is a relative path."""

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.text in ("", "~", "null", "Null", "NULL")

    def guess(self) -> Any:
        """The value where no type says what it is. Only unmistakable numbers and flags are not text."""
        if self.quoted:
            return self.text
        if _INTEGER.fullmatch(self.text):
            return int(self.text)
        if _FLOAT.fullmatch(self.text):
            return float(self.text)
        return None if self.is_null else _WORDS.get(self.text.lower(), self.text)


@dataclass(frozen=True)
class Items:
    items: list[Tree]
    at: Location


@dataclass(frozen=True)
class Table:
    entries: dict[str, Tree]
    lines: dict[str, Location]
    """Where each key stands."""
    at: Location

    def with_entry(self, key: str, value: Tree) -> Table:
        return Table({**self.entries, key: value}, {**self.lines, key: value.at}, self.at)

    def without(self, *keys: str) -> Table:
        return Table({key: value for key, value in self.entries.items() if key not in keys}, self.lines, self.at)


Tree = Scalar | Items | Table


class _Loader(yaml.SafeLoader):
    """Refuses deep nesting as it scans, where the scanner's work would grow with the square of the depth."""

    def fetch_flow_collection_start(self, kind: Any) -> None:
        if self.flow_level > MOST_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(kind)


def _without_tabs(text: str) -> str:
    """PyYAML takes no tab for white space. In JSON every tab is that; in YAML, one that ends a line is."""
    if text.lstrip().startswith("{"):
        return text.replace("\t", " ")
    spaces = r"^( *(?:- )*[\w.-]+:)\t|\t(?=[ \t]{0,80}(?:\r?$|#))"  # also after a key, and before a comment
    return re.sub(spaces, lambda match: f"{match[1] or ''} ", text, flags=re.MULTILINE)


def parse(source: bytes | str, origin: Location, base: Path, problems: list[ConfigError]) -> Tree:
    """Parse a file (`origin.line` is 1) or an option's value (it is None). Duplicate keys go to `problems`."""

    def at(mark: Any) -> Location:
        return Location(origin.file, mark.line + 1) if origin.line and mark else origin

    if len(source) > MOST_BYTES:
        raise ConfigError(f"a catalog holds at most {MOST_BYTES:,} bytes", hint="match files with a glob", at=origin)
    try:
        text = source if isinstance(source, str) else source.decode(json.detect_encoding(source))
        root = yaml.compose(_without_tabs(text), Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        message = ", ".join(part for part in (error.context, error.problem) if part)
        hint = "check the indentation and brackets here and on the line above"
        if "'\\t'" in message:
            hint = "indent with spaces: YAML does not allow tabs"
        elif "flow" in message and "'{'" in message:
            hint = 'inside { } or [ ], quote a value that holds a variable: "${name}"'
        raise ConfigError(f"this is not valid YAML: {message}", hint=hint, at=at(error.problem_mark)) from error
    except (yaml.YAMLError, UnicodeError) as error:
        message = str(error).splitlines()[0]
        raise ConfigError(f"this is not YAML text: {message}", hint="save it as UTF-8", at=origin) from error
    except RecursionError:
        raise ConfigError(f"it nests deeper than {MOST_DEPTH} levels", at=origin) from None
    budget = MOST_VALUES

    def walk(node: yaml.Node, depth: int) -> Tree:
        nonlocal budget
        budget -= 1
        here = at(node.start_mark)
        if depth > MOST_DEPTH or budget < 0:
            limit = f"nests deeper than {MOST_DEPTH} levels" if budget >= 0 else f"has over {MOST_VALUES:,} values"
            raise ConfigError(f"with its aliases expanded, the catalog {limit}", at=here)
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise ConfigError(f"the tag {node.tag} is not supported", hint="use ${var} or ${env:NAME}", at=here)
        if isinstance(node, yaml.ScalarNode):
            return Scalar(node.value, node.style is not None, here, base)
        if isinstance(node, yaml.SequenceNode):
            return Items([walk(item, depth + 1) for item in node.value], here)
        table, inherited = Table({}, {}, here), list[Tree]()
        for key, value in node.value:
            line, child = at(key.start_mark), walk(value, depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigError("a key must be a plain name", hint='write a variable as "${name}"', at=line)
            if key.tag.endswith(":merge"):
                inherited += child.items if isinstance(child, Items) else [child]
            elif key.value in table.entries:
                message = f"'{key.value}' is given twice (first at {table.lines[key.value]})"
                problems.append(ConfigError(message, hint="remove or rename one of them", at=line))
            else:
                table.entries[key.value], table.lines[key.value] = child, line
        for parent in inherited:
            if not isinstance(parent, Table):
                raise ConfigError("`<<` merges mappings only", at=parent.at)
            for name in [name for name in parent.entries if name not in table.entries]:
                table.entries[name], table.lines[name] = parent.entries[name], parent.lines[name]
        return table

    return Scalar("", False, origin, base) if root is None else walk(root, 0)


def plain(tree: Tree) -> Any:
    """A tree as Python values, where no type says what they are."""
    if isinstance(tree, Scalar):
        return tree.guess()
    if isinstance(tree, Items):
        return [plain(item) for item in tree.items]
    return {key: plain(value) for key, value in tree.entries.items()}


def texts(tree: Tree) -> Iterator[str]:
    """Every scalar in a tree."""
    if isinstance(tree, Scalar):
        yield tree.text
        return
    for child in tree.items if isinstance(tree, Items) else tree.entries.values():
        yield from texts(child)


def spelled_out(tree: Tree) -> Tree:
    """A component's long form: `optimizer: adamw` is short for `optimizer: {use: adamw}`."""
    if isinstance(tree, Scalar) and not tree.is_null:
        return Table({"use": tree}, {"use": tree.at}, tree.at)
    return tree


def assign(tree: Tree | None, path: list[str], value: Tree) -> Tree:
    """A copy of a tree with the value at a path replaced or added."""
    if not path:
        return value
    key, rest = path[0], path[1:]
    if isinstance(tree, Items):
        if not key.isdigit() or int(key) >= len(tree.items):
            raise ConfigError(f"'{key}' is not a position in a list of {len(tree.items)}", at=value.at)
        return Items(
            [assign(item, rest, value) if i == int(key) else item for i, item in enumerate(tree.items)],
            tree.at,
        )
    tree = tree and spelled_out(tree)
    table = tree if isinstance(tree, Table) else Table({}, {}, value.at)
    changed = table.with_entry(key, assign(table.entries.get(key), rest, value))
    if rest and key in table.lines:
        changed.lines[key] = table.lines[key]
    return changed
